"""The copy engine: threaded staging between ordinary host memory and the device."""

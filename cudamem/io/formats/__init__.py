"""Reading and writing the files that people keep arrays in."""

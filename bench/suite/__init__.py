"""The benchmark suite behind `bench/run.py`."""

"""The allocator under the pools. It runs on any thread, and never needs the GIL."""

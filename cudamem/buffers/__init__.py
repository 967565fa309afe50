"""Buffers, the order of operations on them, and their exchange with other libraries."""

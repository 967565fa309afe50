"""Sharing device memory with other processes and other APIs."""

"""The CUDA driver: declarations, lazy loading, and errors."""

"""Other libraries' allocators, and the C API that they are built on."""

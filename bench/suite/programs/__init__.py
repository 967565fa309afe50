"""The drop-in group's programs. Each library's module imports it, and knows nothing of cudamem."""

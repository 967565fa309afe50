"""Programs that take turns. Each module imports its library, and knows nothing of cudamem."""

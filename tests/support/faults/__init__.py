"""Every public operation, in short programs that check themselves, and ways to make them fail."""

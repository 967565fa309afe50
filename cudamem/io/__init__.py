"""Loading and saving arrays."""

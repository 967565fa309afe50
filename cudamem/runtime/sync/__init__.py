"""Tracking queued work: when it finishes, what it touches, and what waits for it."""

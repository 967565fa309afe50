"""Running Python code, and waking coroutines, when queued work finishes."""

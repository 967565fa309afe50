"""Nested state."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Say which of many arrays an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{label}: {error}") from None

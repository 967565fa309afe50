"""Feeding a GPU from arrays and files."""

from cudamem.data.documents import Documents
from cudamem.data.loader import Loader
from cudamem.data.mixing import Mix
from cudamem.data.packing import Packed, Padded
from cudamem.data.prefetching import prefetch
from cudamem.data.sources import Rows, Tokens

__all__ = ["Documents", "Loader", "Mix", "Packed", "Padded", "Rows", "Tokens", "prefetch"]

"""The flags of pinned host memory."""

from enum import IntFlag


class HostFlags(IntFlag):
    """How a PinnedHostBuffer was made. The first three have the values of cuMemHostAlloc's."""

    PORTABLE = 1
    MAPPED = 2
    WRITE_COMBINED = 4
    READ_ONLY = 8
    IO_MEMORY = 16

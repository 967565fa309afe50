"""What scenarios are made of.

Each takes a Kit, and must be right or raise CudaError, whichever driver call fails under it.
"""

import inspect

import numpy as np

import cudamem as cm
from support import KIB, MIB, random_bytes
from support.kernels import HEADER, entry

NOISE = random_bytes(114 * MIB)
SMALL, MEDIUM = NOISE[: 4 * KIB], NOISE[: 512 * KIB]
ROWS = NOISE[: 192 * KIB].reshape(12, -1)
PTX = HEADER + ".visible .global .align 4 .b32 counter;\n" + entry("empty", "u64")
SCENARIOS = {}
exported = {}  # handles from another process, by kind


class Kit:
    """Two streams, and a buffer of SMALL whose upload is still queued on the first."""

    def __init__(self):
        self.first, self.second = cm.Stream(), cm.Stream()
        self.buf = cm.DeviceBuffer.from_host_async(SMALL, stream=self.first)


def scenario(function):
    """Add one. If it is a generator, nothing fails before its `yield`."""
    SCENARIOS[function.__name__] = function
    return function


def same(got, wanted):
    got = got.to_host() if isinstance(got, cm.DeviceBuffer) else np.asarray(got)
    assert np.array_equal(got, wanted), "wrong data"


def look_at(thing):
    """Read every public property."""
    for name, _ in inspect.getmembers(type(thing), inspect.isdatadescriptor):
        if not name.startswith("_"):
            getattr(thing, name)
    repr(thing)


def round_trip(buf):
    buf.copy_from(SMALL)
    same(buf, SMALL)

"""Sample arrays, busy streams and a stand-in for another library's GPU array."""

import contextlib
import gc
import mmap
import threading
import time

import ml_dtypes
import numpy as np

import cudamem as cm
from support import random_bytes

PACKED = np.dtype([("id", "u2"), ("position", "f4", (3,)), ("tag", "S3")])
PADDED = np.dtype([("flag", "u1"), ("value", "f8"), ("count", "i2")], align=True)
NUMBERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NUMBERS += ["float16", "float32", "float64", "complex64", "complex128"]
SMALL_FLOATS = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
DTYPES = [
    *map(np.dtype, [*NUMBERS, *SMALL_FLOATS, "M8[ns]", "m8[s]", "S5", "U3", "V7"]),
    PACKED,
    PADDED,
]


def sample(shape, dtype="uint8", seed=0):
    """An array of random bits."""
    array = np.empty(shape, dtype)
    bits = random_bytes(array.nbytes, seed)
    array.reshape(-1).view(np.uint8)[:] = bits & 1 if array.dtype == bool else bits
    return array


def whole_pages(nbytes):
    """Zeroed bytes that share no page with anything else, and so are safe to register."""
    return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)


def assert_same(actual, expected):
    """Compare dtype, shape and bits, so that NaNs count and the padding of records does not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for name in actual.dtype.names or ():
        assert_same(actual[name], expected[name])
    if actual.dtype.names is None:
        got, wanted = (np.ascontiguousarray(a).reshape(-1).view("u1") for a in (actual, expected))
        if not np.array_equal(got, wanted):
            wrong = got != wanted
            raise AssertionError(f"{wrong.sum()} of {got.size} bytes differ, from {wrong.argmax()}")


def values(array):
    """The distinct values in a buffer or a host array."""
    if isinstance(array, cm.DeviceBuffer):
        array = array.to_host()
    return set(np.unique(np.asarray(array)).tolist())


def new_streams(count):
    """Make these before any hold: on a GPU, making a stream can wait for held ones."""
    return [cm.Stream() for _ in range(count)]


def settle():
    """Finish all work, and let go of whatever was waiting for it."""
    gc.collect()
    cm.Device(0).synchronize()


def _drains(stream, polls):
    for _ in range(polls):
        if stream.query():
            return True
        time.sleep(0.001)
    return False


def finishes(stream):
    """Whether `stream` runs dry although another one is held."""
    return _drains(stream, 3000)


def is_stuck(stream):
    """Give `stream` the chance to run ahead of a held one, and say that it did not."""
    return not _drains(stream, 3)


@contextlib.contextmanager
def held_briefly(stream, seconds=0.02):
    """Hold `stream`, and let go from another thread, for a block that is meant to wait for it.

    Yields an event that is set just before the stream goes on.
    """
    released = threading.Event()
    with contextlib.ExitStack() as hold:
        hold.enter_context(cm.testing.hold(stream))
        hold.callback(released.set)
        timer = threading.Timer(seconds, hold.close)
        timer.start()
        try:
            yield released
        finally:
            timer.join()


class Foreign:
    """Another library's GPU array, with only the CUDA array interface."""

    def __init__(self, ptr, shape, dtype="uint8", *, readonly=False, keep=None, **entries):
        self.keep = keep
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "data": (ptr, readonly),
            "version": 3,
            **entries,
        }

    @classmethod
    def over(cls, buf, **entries):
        """One that shares a buffer's memory without cudamem's knowing."""
        return cls(buf.ptr, buf.shape, buf.dtype, keep=buf, **entries)


class StreamOwner:
    """Another library's stream object."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle

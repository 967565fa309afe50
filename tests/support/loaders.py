"""What the loader's tests share."""

import os
import time

import numpy as np

import cudamem as cm
from cudamem.data.orders import Shuffled
from support.buffers import assert_same


def numbered(rows, width=None, dtype="int32"):
    """Rows that hold their own number."""
    numbers = np.arange(rows, dtype=dtype)
    return numbers if width is None else np.repeat(numbers[:, None], width, axis=1)


def saved(path, array):
    np.save(path, array)
    return path


def rows_at(rows, seed, epoch, first, count):
    return Shuffled(rows, seed, epoch).rows(first, count)


def order(rows, seed=0, epoch=0):
    """The rows of a whole epoch. A seed of None keeps them in order."""
    return list(range(rows)) if seed is None else rows_at(rows, seed, epoch, 0, rows)


def lists(batches):
    return [batch.to_host().tolist() for batch in batches]


def joined(batches):
    return np.concatenate([batch.to_host() for batch in batches])


def assert_serves(source, expected, batch_size=7):
    """Check an epoch in order and a shuffled one against NumPy."""
    expected = expected.astype(expected.dtype.newbyteorder("="))
    for seed in (None, 5):
        with cm.data.Loader(source, batch_size, shuffle=seed is not None, seed=5) as loader:
            assert_same(joined(loader), expected[order(len(expected), seed)])


def copy_stream(loader):
    """The stream that a Loader or a prefetcher uploads on."""
    return getattr(loader, "_pipeline", loader)._stream


def live_blocks():
    """How many device and pinned blocks are in use."""
    return cm.get_pool().stats().allocations, cm.pinned_pool().stats().allocations


def open_files(folder):
    """How many descriptors this process has for files in `folder`."""
    with os.scandir("/proc/self/fd") as entries:
        return sum(os.path.realpath(entry).startswith(str(folder)) for entry in entries)


def eventually(condition):
    """Whether another thread makes `condition` true."""
    for _ in range(10_000):
        if condition():
            return True
        time.sleep(0.001)
    return False

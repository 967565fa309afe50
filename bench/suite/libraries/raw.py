"""The driver's own bulk copies: the pinned link as the limit, pageable memory as the baseline."""

import functools
from typing import Any

import numpy as np

from suite import checks, driver
from suite.libraries.base import Library, Way

# These are measured in cudamem's process.
LINKS = {
    "upload": Way("upload", "upload(buf, a)", "link", "limit", "a = pinned_copy(a)"),
    "download": Way("download", "download(buf, a)", "link", "limit", "a = pinned(n)"),
}


# The few buffers of a process are shared by its cases, and go when it ends.
@functools.cache
def _device(nbytes: int) -> int:
    return driver.fetch("cuMemAlloc_v2", nbytes)


_pinned = functools.cache(driver.pinned_array)


def _pinned_copy(array: np.ndarray) -> np.ndarray:
    return checks.copy_host(_pinned(array.nbytes), array)


def _upload(address: int, array: np.ndarray) -> None:
    driver.call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, 0)
    driver.call("cuStreamSynchronize", 0)


def _download(address: int, array: np.ndarray) -> np.ndarray:
    driver.call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, 0)
    driver.call("cuStreamSynchronize", 0)
    return array


class RawDriver(Library):
    """The driver through ctypes, whose few microseconds matter little to a bulk copy."""

    name = "driver"
    module = "ctypes"
    role = "baseline"
    simulates = True
    ways = (
        Way("upload", "upload(buf, a)", "pageable"),
        Way("upload_strided", "upload(buf, np.ascontiguousarray(a))", "pageable"),
        Way("download", "download(buf, a)", "pageable"),
        Way("download_new", "download(buf, np.empty(n, np.uint8))", "pageable"),
    )

    def load(self) -> str:
        return ""

    def names(self) -> dict[str, Any]:
        return {
            "np": np,
            "upload": _upload,
            "download": _download,
            "pinned": _pinned,
            "pinned_copy": _pinned_copy,
        }

    def device(self, nbytes: int) -> int:
        return _device(nbytes)

    def address(self, memory: int) -> int:
        return memory

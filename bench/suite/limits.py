"""Builds and calls `limits.cpp`, the raw driver with no Python in the loop."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from suite import driver
from suite.model import Settings
from suite.timing import Timer


def compile_limits(folder: Path) -> Path | None:
    """Return the library built in `folder`, or None, with a warning, if it cannot be built."""
    source, output = Path(__file__).with_suffix(".cpp"), folder / "limits.so"
    flags = ["-O2", "-std=c++17", "-shared", "-fPIC"]
    try:
        subprocess.run(["g++", *flags, source, "-o", output, "-ldl"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"The raw driver's timings are left out: {error}", file=sys.stderr)
        return None
    return output


def limit_timers(settings: Settings, function: str, *arguments: int) -> list[Timer]:
    """Return the timer of one function of `limits.cpp`, or none if that was not built."""
    if settings.limits is None:
        return []
    library = ctypes.CDLL(str(settings.limits))
    if not library.open_driver(os.fsencode(driver.path())):
        raise RuntimeError(f"{driver.path()} lacks a function that the limits need")
    native = getattr(library, function)
    native.restype, native.argtypes = ctypes.c_double, [ctypes.c_uint64] * len(arguments)

    def timer() -> float:
        seconds = native(*arguments)
        if seconds < 0:
            raise RuntimeError(f"the raw {function} failed with status {-seconds:.0f}")
        return seconds

    return [timer]

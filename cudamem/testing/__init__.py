"""Tools for testing GPU code. All but `hold` need the simulator (CUDAMEM_DRIVER=sim)."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, SupportsIndex

from cudamem.driver import loader
from cudamem.driver.errors import CudaError, NotSupportedError
from cudamem.runtime.device import Device
from cudamem.runtime.options import parse_integer
from cudamem.testing import gate

if TYPE_CHECKING:
    from cudamem.runtime.stream import _StreamLike

__all__ = ["Fault", "calls", "crash", "fail", "handles", "hold", "is_simulated", "races"]


_open = functools.cache(ctypes.CDLL)


def _library() -> ctypes.CDLL:
    return _open(loader.library_path())


def is_simulated() -> bool:
    """Return whether the driver in use is the simulator."""
    return hasattr(_library(), "cudamem_sim_fail")


def _simulator() -> ctypes.CDLL:
    if not is_simulated():
        raise NotSupportedError("this needs the simulator; set CUDAMEM_DRIVER=sim")
    return _library()


def _lines(function: str) -> list[str]:
    ask = getattr(_simulator(), function)
    ask.restype = ctypes.c_char_p
    text: bytes = ask()
    return text.decode().splitlines()


def _counts(function: str) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, _lines(function))}


def calls() -> dict[str, int]:
    """Return how often each driver function has been called so far."""
    return _counts("cudamem_sim_calls")


def handles() -> dict[str, int]:
    """Return how many of each kind of driver object are alive, and the bytes that they hold."""
    return _counts("cudamem_sim_handles")


def races() -> list[str]:
    """Take the races, and other undefined behaviour, that have been found so far."""
    return _lines("cudamem_sim_races")


@contextlib.contextmanager
def hold(stream: "_StreamLike", *, timeout: float = 20.0) -> Iterator[None]:
    """Keep `stream` busy: work queued on it inside the block starts only when the block ends.

    Waiting for that work inside the block would never end, so after `timeout` seconds the stream
    is let go, and the block raises TimeoutError at its end.
    """
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not 0 < timeout <= threading.TIMEOUT_MAX:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
    leaving = threading.Event()
    expired = []
    key = gate.shut(stream)

    def let_go() -> None:
        try:
            if not leaving.wait(timeout):
                expired.append(True)
        finally:
            gate.open(key)

    keeper = threading.Thread(target=let_go, name="cudamem-hold", daemon=True)
    try:
        keeper.start()
    except BaseException:
        gate.open(key)
        raise
    try:
        yield
    finally:
        leaving.set()
        if not sys.is_finalizing():  # by when the thread is frozen
            keeper.join()
    if expired:
        raise TimeoutError(f"the stream was held for {timeout} s: did something wait for it?")


@dataclass
class Fault:
    """What `fail` yields. Once the block has ended, `count` is the number of calls that failed."""

    count: int = 0


@functools.cache
def _named_status(error: str) -> int:
    wanted = b"CUDA_ERROR_" + error.upper().removeprefix("CUDA_ERROR_").encode()
    name, ask = ctypes.c_char_p(), _simulator().cuGetErrorName
    for code in range(1, 1000):
        if ask(code, ctypes.byref(name)) == 0 and name.value == wanted:
            return code
    raise ValueError(f"{error!r} is not the name of a driver status")


def _status(error: SupportsIndex | str | Enum | type[CudaError]) -> int:
    if isinstance(error, type):
        if not issubclass(error, CudaError):
            raise TypeError(f"error must be a driver status or a CudaError class, not {error}")
        return error.code
    if isinstance(error, str):
        return _named_status(error)
    code = parse_integer(error.value if isinstance(error, Enum) else error, "error")
    if not 0 < code < 1000:
        raise ValueError(f"error must be a driver status from 1 to 999, not {code}")
    return code


@contextlib.contextmanager
def fail(
    function: str,
    nth: int = 1,
    error: SupportsIndex | str | Enum | type[CudaError] = "unknown",
    *,
    count: int | None = 1,
    sticky: bool = False,
) -> Iterator[Fault]:
    """Make the `nth` call to a driver function inside the block fail, with no effect.

    `function` is a name such as "cuMemCreate", or "*" for any. `error` is a status, by number or
    name, or a CudaError class. `count` calls in a row fail; None means all from there on.
    With `sticky`, the calling thread's device suffers a `crash` just before that call instead.
    """
    simulator = _simulator()
    if not isinstance(function, str):
        raise TypeError(f"function must be a str, not {type(function).__name__}")
    for name, number in (("nth", nth), ("count", 1 if count is None else count)):
        if not 0 < parse_integer(number, name) < 2**62:
            raise ValueError(f"{name} must be at least 1, not {number}")
    rule = simulator.cudamem_sim_fail(
        function.encode(),
        ctypes.c_long(nth),
        ctypes.c_long(count or -1),
        _status(error),
        bool(sticky),
    )
    if rule < 0:
        raise ValueError(f"the simulator has no function {function!r}")
    fault = Fault()
    try:
        yield fault
    finally:
        fault.count = simulator.cudamem_sim_unfail(rule)


def crash(
    device: Device | SupportsIndex | None = None,
    error: SupportsIndex | str | Enum | type[CudaError] = "illegal_address",
) -> None:
    """Give a device's primary context a sticky error, as a faulty kernel would.

    Its queued work is dropped, host functions included, and every call in it fails with `error`
    until the device is reset.
    """
    simulator, status = _simulator(), _status(error)
    target = device if isinstance(device, Device) else Device(device)
    if not target.context or simulator.cudamem_sim_crash(target.ordinal, status) != 0:
        raise ValueError(f"device {target.ordinal} has no active primary context")

"""Runs a generator in a forked process, so that a crash or a hang costs only that process."""

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from suite.model import WrongBytesError

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """The child raised, died or fell silent."""

    def __init__(self, message: str, wrong_bytes: bool = False) -> None:
        super().__init__(message)
        self.wrong_bytes = wrong_bytes


def explain(error: Exception) -> tuple[str, bool]:
    """Print the error being handled; return it on one line, and whether it means wrong bytes."""
    traceback.print_exc(limit=-2)
    return " ".join(f"{type(error).__name__}: {error}".split()), isinstance(error, WrongBytesError)


def _serve(produce: Callable[[], Iterable[Any]], pipe: Connection) -> None:
    # An orphan would keep the GPU busy under the next library's measurements.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # gigabytes of test data
    faulthandler.enable(sys.__stderr__, all_threads=False)
    try:
        for item in produce():
            pipe.send(("item", item))
        message = ("end", None)
    except Exception as error:
        message = ("error", explain(error))
    sys.stdout.flush()
    pipe.send(message)


def in_child(produce: Callable[[], Iterable[T]], timeout: float) -> Generator[T, None, None]:
    """Yield what `produce()` yields in a child, waiting at most `timeout` seconds for each item.

    The child is gone by the time the generator ends or is closed.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_serve, args=(produce, sender))
    child.start()
    sender.close()
    try:
        while True:
            if not receiver.poll(timeout):
                os.kill(child.pid, signal.SIGABRT)  # faulthandler then prints where it is stuck
                child.join(1)
                raise ChildError(f"no answer within {timeout:g} s")
            try:
                kind, payload = receiver.recv()
            except EOFError:
                child.join(timeout)
                code = child.exitcode or 0
                cause = signal.strsignal(-code) if code < 0 else f"status {code}"
                raise ChildError(f"the process died: {cause}") from None
            if kind == "end":
                return
            if kind == "error":
                raise ChildError(*payload)
            yield payload
    finally:
        child.kill()
        child.join()
        receiver.close()

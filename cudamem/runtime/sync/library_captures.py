"""Learning when PyTorch and CuPy begin and end a graph capture, by wrapping their methods.

Other captures are noticed only once they have begun, and their ends not at all.
"""

import sys
import weakref
from contextlib import suppress
from functools import wraps
from typing import Any

from cudamem.driver.runtime_lock import fork_safe
from cudamem.runtime.sync.capture_probe import after_capture, before_capture, before_capture_end

# By module: the class, and its methods that begin and end a capture.
_unwrapped = {
    "torch.cuda.graphs": ("CUDAGraph", "capture_begin", "capture_end"),
    "cupy.cuda.stream": ("_BaseStream", "begin_capture", "end_capture"),
}
fork_safe(_unwrapped)
_ENDING = "_cudamem_end_capture"


def _wrap(kind: type, begin_name: str, end_name: str) -> None:
    begin, end = getattr(kind, begin_name), getattr(kind, end_name)

    @wraps(begin)
    def begin_capture(self: Any, *args: Any, **kwargs: Any) -> Any:
        ending = weakref.finalize(self, after_capture)  # for a capture that is abandoned
        before_capture()
        try:
            result = begin(self, *args, **kwargs)
        except BaseException:
            ending()
            raise
        vars(self)[_ENDING] = ending
        return result

    @wraps(end)
    def end_capture(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            before_capture_end()
            return end(self, *args, **kwargs)
        finally:
            if ending := vars(self).pop(_ENDING, None):
                ending()

    setattr(kind, end_name, end_capture)
    setattr(kind, begin_name, begin_capture)


def watch_captures() -> None:
    """Wrap the libraries that have been imported since the last call."""
    for module, (name, *methods) in list(_unwrapped.items()):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and _unwrapped.pop(module, None) is not None:
            with suppress(AttributeError, TypeError):  # a release whose class is different
                _wrap(kind, *methods)

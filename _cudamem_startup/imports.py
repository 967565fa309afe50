"""An import hook that calls a function once some modules have finished executing."""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_waiting: dict[tuple[str, ...], Callable[[], object]] = {}
_executing: set[str] = set()
_finding: set[tuple[int, str]] = set()  # a thread, and the module that it is looking for


class _Loader:
    """Stands in for a module's loader until the module runs, and then steps aside."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            # Without this frame, the traceback reads as it would without the hook.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            _executing.discard(name)
        parent, _, child = name.rpartition(".")
        if parent in sys.modules and name in sys.modules:
            # The import system does this next, but the function may need it now.
            setattr(sys.modules[parent], child, sys.modules[name])
        for modules in list(_waiting):
            if name in modules:
                _call_if_ready(modules)


class _Finder:
    """Has the other finders find a module that is waited for, and wraps its loader."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = get_ident(), name
        # Numba-CUDA's finder asks all the others in turn, as this one does.
        if search in _finding or not any(name in modules for modules in list(_waiting)):
            return None
        _finding.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            _finding.discard(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def _call_if_ready(modules: tuple[str, ...]) -> None:
    ready = sys.modules.get(modules[0]) is not None and _executing.isdisjoint(modules)
    if ready and (function := _waiting.pop(modules, None)):
        function()


def after(modules: Sequence[str], function: Callable[[], object]) -> None:
    """Call `function` once the first of `modules` is imported and none of them is executing.

    That may be now. It takes the place of any function that waits for the same modules.
    """
    _waiting[tuple(modules)] = function
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _call_if_ready(tuple(modules))


def cancel(modules: Sequence[str]) -> None:
    """Forget the function that waits for `modules`, if there is one."""
    _waiting.pop(tuple(modules), None)

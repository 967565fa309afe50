"""`cudamem run`: run an untouched program with its GPU libraries on cudamem's pool."""

import atexit
import builtins
import contextlib
import gc
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

from cudamem.adapters import registry
from cudamem.memory.pool import get_pool
from cudamem.memory.pool_base import Pool
from cudamem.runtime.options import parse_size

BY_DEFAULT = ("cupy", "numba", "torch")


class _Loader:
    """Stands in for a module's loader until the module runs, and then steps aside."""

    def __init__(self, spec: ModuleSpec, installer: "_Installer") -> None:
        self._spec, self._installer = spec, installer
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = module.__loader__ = self._loader
        self._installer.executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            self._installer.executing.discard(name)
        parent, _, child = name.rpartition(".")
        if parent:  # the import system does this next, but an adapter needs it now
            setattr(sys.modules[parent], child, sys.modules[name])
        self._installer.install_imported()


class _Installer:
    """An import hook that installs each library once its module has finished executing.

    A program may import an adapter, which imports its library, so adapters are waited for too.
    """

    def __init__(self, names: Sequence[str], required: bool) -> None:
        self.executing: set[str] = set()
        self._finding: set[str] = set()
        self._required = required
        self._waiting = {
            name: (registry.LIBRARIES[name], f"cudamem.adapters.{name.replace('.', '_')}")
            for name in names
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Numba-CUDA's finder asks all the others in turn, as this one does.
        if name in self._finding or not any(name in pair for pair in [*self._waiting.values()]):
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def install_imported(self) -> None:
        for name, modules in list(self._waiting.items()):
            library = sys.modules.get(modules[0])
            if library and self.executing.isdisjoint(modules) and self._waiting.pop(name, None):
                self._install(name, library)

    def _install(self, name: str, library: ModuleType) -> None:
        if name == "torch" and getattr(getattr(library, "version", None), "cuda", None) is None:
            return
        try:
            registry.install(name)
        except Exception as error:
            # Raised from the program's import, it could be taken for a missing library.
            if self._required:
                raise SystemExit(f"cudamem: cannot install into {name}: {error}") from None
            print(f"cudamem: {name} keeps its own allocator: {error}", file=sys.stderr)


def _at_exit(function: Callable[[], None]) -> None:
    """Call `function` after the program's threads and exit handlers, but not in its forks."""
    process = os.getpid()
    atexit.register(lambda: function() if os.getpid() == process else None)


def _report() -> None:
    # Asking the collector finds the program's own pools too, and loads no driver.
    gc.unfreeze()
    reports = []
    for pool in [item for item in gc.get_objects() if issubclass(type(item), Pool)]:
        with contextlib.suppress(ValueError):  # it is closed
            if pool.stats().total_allocations:
                reports.append(pool.report())
    print("\n".join(sorted(reports)) or "cudamem: no pool was used", file=sys.stderr)


def _recorded(program: Callable[[], None], path: str) -> Callable[[], None]:
    """Record from now until exit. Return `program`, made to tell the recording if it fails."""
    recording = get_pool(0).record(path)
    recording.__enter__()
    failed = True

    def run() -> None:
        nonlocal failed
        try:
            program()
            failed = False
        except SystemExit as ending:
            failed = ending.code not in (None, 0)
            raise

    def finish() -> None:
        try:
            if failed:  # with no allocation, that leaves an earlier trace as it was
                recording.__exit__(SystemExit, SystemExit(1), None)
            else:
                recording.__exit__(None, None, None)
        except OSError as error:
            print(f"cudamem: {error}", file=sys.stderr)

    _at_exit(finish)
    return run


def _run_file(path: str, source: bytes) -> None:
    main = sys.modules["__main__"]
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _find_program(target: str, is_module: bool) -> Callable[[], None]:
    """Set sys.path as `python` would, and return what runs the program in `__main__`."""
    # What `python -m` calls. The public functions undo `__main__` before threads and exit handlers.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.join(os.getcwd(), target)
    safe_path = getattr(sys.flags, "safe_path", sys.flags.isolated)
    if not safe_path:
        del sys.path[0]
    if not is_module and pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        return partial(run_module, "__main__", False)
    if not safe_path:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    if is_module:
        return partial(run_module, target)
    with open(target, "rb") as file:
        return partial(_run_file, path, file.read())


def _programs_frames(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback is not None:
        module = traceback.tb_frame.f_globals.get("__name__")
        if module not in (__name__, "importlib._bootstrap", "_frozen_importlib"):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _start(program: Callable[[], None]) -> None:
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's other name for it
        sys.modules["__mp_main__"] = main
    try:
        program()
    except SystemExit:
        raise
    except BaseException as error:
        # The interpreter must see the error, since only it can end the process as Ctrl-C does.
        hook, frames = sys.excepthook, _programs_frames(error.__traceback__)

        def show(kind: type[BaseException], value: BaseException, _: object) -> None:
            sys.excepthook = hook
            hook(kind, value.with_traceback(frames), frames)

        sys.excepthook = show
        raise


def prepare(
    command: Sequence[str],
    *,
    is_module: bool = False,
    names: str | None = None,
    max_size: str | None = None,
    record: str | None = None,
    report: bool = False,
) -> Callable[[], None]:
    """Check the options and give this process over to a program. Return what starts it.

    `command` is a script or module and its arguments. Only `record` loads the driver.
    """
    target, *arguments = command
    chosen = BY_DEFAULT if names is None else tuple(name.strip() for name in names.split(","))
    registry.check_names(chosen)
    if max_size is not None:
        os.environ["CUDAMEM_MAX_SIZE"] = str(parse_size(max_size, "--max-size"))
    program = _find_program(target, is_module)
    for name in () if names is None else chosen:
        if not registry.is_present(name):
            raise ModuleNotFoundError(f"{name} is not installed", name=name)
    if record is not None:
        program = _recorded(program, record)
    if report:
        _at_exit(_report)
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    installer = _Installer(chosen, required=names is not None)
    sys.meta_path.insert(0, installer)
    installer.install_imported()
    return partial(_start, program)

"""What `CUDAMEM_INSTALL` does as Python starts. `cudamem.pth` or `site/sitecustomize.py` calls it.

This package is outside `cudamem` because importing that imports NumPy, and programs set variables
such as OMP_NUM_THREADS first. It imports `cudamem` only once the program has a GPU library.
"""

import atexit
import os
import sys
from importlib import import_module

from _cudamem_startup import imports, libraries

# How `cudamem run` passes `--record` and `--report` on.
RECORD = "_CUDAMEM_RECORD"  # the absolute path of the trace
REPORT = "_CUDAMEM_REPORT"
MAIN = "_CUDAMEM_MAIN"  # the id of the main process
LEDGER = "_CUDAMEM_LEDGER"  # a temporary file, where each process notes that it had a pool

options: dict[str, str] = {}  # those variables as they were at the start
_started = False
_real_exit = os._exit


def is_main() -> bool:
    """Return whether this is the process that `cudamem run` itself started."""
    return options[MAIN] == str(os.getpid())


def _finish() -> None:
    if is_main() or "cudamem" in sys.modules:
        import_module("cudamem.cli.outputs").finish()


def _finish_and_exit(status: int) -> None:
    try:
        _finish()
    finally:
        _real_exit(status)


def _prepare_outputs() -> None:
    options.update({name: os.environ.get(name, "") for name in (RECORD, REPORT, MAIN, LEDGER)})
    if is_main():
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.close(os.open(options[LEDGER], os.O_CREAT | os.O_EXCL, 0o600))
        except OSError:  # as when the program has replaced itself
            pass
    imports.after(["cudamem"], lambda: import_module("cudamem.cli.outputs").begin())
    atexit.register(_finish)  # the first to be registered runs last
    # A fork, such as multiprocessing's, ends through os._exit, which runs no exit handlers.
    os.register_at_fork(after_in_child=lambda: setattr(os, "_exit", _finish_and_exit))


def start() -> None:
    """Do what the environment asks for. Only the first call counts."""
    global _started
    value = os.environ.get("CUDAMEM_INSTALL", "").strip()
    if _started or not value:
        return
    _started = True
    try:
        chosen = libraries.parse(value)
    except ValueError as error:
        libraries.say(f"cudamem: CUDAMEM_INSTALL is ignored: {error}")
        return
    if os.environ.get(MAIN):
        _prepare_outputs()
    for name, required in chosen.items():
        for adapter in libraries.LIBRARIES[name]:
            adapter.install_on_import(required=required)

"""`cudamem run`: check the options, put them in the environment, and become the program.

The program starts in a new interpreter, just as its children do, and `_cudamem_startup` does the
rest in each. So nothing of cudamem's, NumPy included, is imported before the program needs it.
"""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import _cudamem_startup as startup
from _cudamem_startup import libraries
from cudamem.adapters.registry import check_present
from cudamem.cli import children
from cudamem.driver import loader
from cudamem.memory.recording import check_destination
from cudamem.runtime.options import parse_size


def _is_python(target: str) -> bool:
    """Return whether `target` is for Python to run. If not, it is a command."""
    if os.path.isdir(target):  # a project may well have a folder named `python` or `accelerate`
        return os.path.exists(os.path.join(target, "__main__.py")) or not shutil.which(target)
    if not os.path.exists(target):
        if not shutil.which(target):
            raise FileNotFoundError(errno.ENOENT, "No such file or command", target)
        return False
    if target.endswith(".py") or not (os.path.isfile(target) and os.access(target, os.X_OK)):
        return True
    with open(target, "rb") as file:
        line = file.readline(256)
    return b"python" in line if line.startswith(b"#!") else not line.startswith(b"\x7fELF")


def _this_python() -> list[str]:
    """Return the command for this interpreter, with the options that it was given."""
    if sys.flags.no_site or (sys.flags.ignore_environment and not children.reads_pth_file()):
        raise ValueError("under -S, -E or -I, Python cannot load cudamem as it starts; drop that")
    options: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.__stdout__, "write_through", False) else []
    return [sys.executable, *options, *unbuffered]


def _output_variables(record: str | None, report: bool) -> dict[str, str]:
    if record is None and not report:
        return {}
    if record is not None:
        check_destination(record)
    return {
        startup.RECORD: "" if record is None else os.path.join(os.getcwd(), record),
        startup.REPORT: "1" if report else "",
        startup.MAIN: str(os.getpid()),
        startup.LEDGER: os.path.join(tempfile.gettempdir(), f"cudamem-run-{os.urandom(8).hex()}"),
    }


def run(
    command: Sequence[str],
    *,
    is_module: bool = False,
    names: str = "all",
    max_size: str | None = None,
    record: str | None = None,
    report: bool = False,
    copies: bool = True,
) -> NoReturn:
    """Replace this process with a script, a module or a command, which `command` starts with."""
    target = command[0]
    chosen = libraries.parse(names)
    variables = children.variables(names) | _output_variables(record, report)
    if not copies:
        variables["CUDAMEM_NO_COPIES"] = "1"
    if max_size is not None:
        variables["CUDAMEM_MAX_SIZE"] = str(parse_size(max_size, "--max-size"))
    if "PYTHONPATH" in variables and Path(loader.__file__).parents[2] == Path(sys.path[0]):
        variables["PYTHONPATH"] += os.pathsep + sys.path[0]  # `python -m` found cudamem there

    if is_module or _is_python(target):
        command = [*_this_python(), "-m" if is_module else "--", *command]
        executable = sys.executable
        # Only here is it known where the program will look for libraries.
        path = os.path.realpath(target)
        sys.path[:0] = [os.getcwd()] if is_module else [path, os.path.dirname(path)]
        for name, required in chosen.items():
            if required:
                check_present(name)
    else:
        executable = target if os.path.isfile(target) else shutil.which(target) or target

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve(executable, list(command), os.environ | variables)

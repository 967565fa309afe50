"""What each process of a `cudamem run` leaves for `--record` and `--report`.

A trace starts when a default pool is made, which is when the program loads the driver anyway. A
library gets a pool on every device at once, so the traces that stay empty are removed at exit.
Processes that are killed cannot do that. Each notes its traces in the ledger, and the main process
tidies up. The ledger also tells it whether any process had a pool.
"""

import contextlib
import errno
import gc
import itertools
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import cast

from _cudamem_startup import LEDGER, RECORD, REPORT, is_main, options
from _cudamem_startup.libraries import say
from cudamem.adapters.routing import routed
from cudamem.driver.errors import CudaError
from cudamem.memory.default_pool import default_pool_watchers
from cudamem.memory.pool import MemPool
from cudamem.memory.pool_base import Pool
from cudamem.memory.recording import Recorder, empty_trace, has_rows, recording
from cudamem.runtime.options import format_size

_driver_process = 0  # the process that made a default pool; a fork of it can use no pool
_finished_process = 0
_stops: list[Callable[[], None]] = []
_main_pool: MemPool | None = None  # the one that is meant for the very path that was given


def _identity() -> list[tuple[str, str]]:
    """What tells this process from the others. A rank's own children inherit its number."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    return [("rank", rank)] * rank.isdecimal() + [("pid", str(os.getpid()))]


def _note(trace: str | None = None) -> None:
    with contextlib.suppress(OSError):  # the main process has ended, or is not Python
        descriptor = os.open(options[LEDGER], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w") as ledger:
            ledger.write(json.dumps([os.getpid(), trace]) + "\n")


def _create_trace_file(device: int) -> str:
    """Create a file beside the main trace, under a name that nothing else has had."""
    stem, suffix = re.findall(r"(?is)^(.*?)((?:\.csv|\.txt)?(?:\.gz)?)\Z", options[RECORD])[0]
    label = ".".join([*map("".join, _identity()), f"gpu{device}"])
    for number in itertools.count(1):  # pools are made again after a reset, and ids recur
        path = f"{stem}.{label}{f'.{number}' if number > 1 else ''}{suffix}"
        with contextlib.suppress(FileExistsError), open(path, "x"):
            break
    return path


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        if not has_rows(path):
            os.unlink(path)


def _record(pool: MemPool, path: str) -> None:
    stack = contextlib.ExitStack()
    stack.enter_context(recording(cast(Recorder, pool), path, even_if_empty=False))
    _stops.append(stack.close)


def _start_trace(pool: MemPool) -> None:
    global _main_pool
    path, device = options[RECORD], pool.device.ordinal
    if is_main() and device == 0 and _main_pool is None:
        _main_pool = pool
        try:
            return _record(pool, path)
        except OSError as error:
            if error.errno != errno.EBUSY:  # as when a launcher starts `cudamem run` for each rank
                raise
    if os.path.isfile(path) or not os.path.exists(path):  # a pipe has nothing beside it
        path = _create_trace_file(device)
        _note(path)
        try:
            _record(pool, path)
        finally:
            _stops.append(partial(_remove_if_empty, path))


def _watch(pool: MemPool) -> None:
    global _driver_process
    _driver_process = os.getpid()
    _note()
    if options[RECORD]:
        try:
            _start_trace(pool)
        except OSError as error:  # the program's allocation is not at fault
            say(f"cudamem: device {pool.device.ordinal} is not recorded: {error}")


def begin() -> None:
    """Watch for this process's default pools."""
    default_pool_watchers.append(_watch)


def _allocations(pool: Pool) -> int | None:
    try:
        return pool.stats().total_allocations
    except (ValueError, CudaError):  # it is closed, or a parent's
        return None


def _routing_report() -> list[str]:
    rows = [
        f"  {way:<10}{format_size(nbytes):>12} in {copies:,} {'copy' if copies == 1 else 'copies'}"
        f", at {nbytes / seconds / 1e9:.1f} GB/s"
        for way, (copies, nbytes, seconds) in zip(("uploads", "downloads"), routed(), strict=True)
        if copies
    ]
    return ["\n".join(["Routed copies", *rows])] if rows else []


def _report() -> bool:
    """Print the statistics of each pool that was used, and return whether there was one."""
    # Asking the collector finds the program's own pools too, and loads no driver.
    gc.unfreeze()
    pools = [item for item in gc.get_objects() if issubclass(type(item), Pool)]
    reports = sorted(pool.report() for pool in pools if _allocations(pool)) + _routing_report()
    if reports:
        identity = _identity()
        label = ", ".join(map(" ".join, identity))
        prefix = "" if is_main() and len(identity) == 1 else f"[{label}] "
        say("\n".join(prefix + report for report in reports))
        _note()
    return bool(reports)


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _close_ledger() -> bool:
    """Remove the empty traces of killed processes. Return whether another process had a pool."""
    entries = []
    with contextlib.suppress(OSError, ValueError), open(options[LEDGER]) as ledger:
        os.unlink(options[LEDGER])
        entries = [json.loads(line) for line in ledger]
    for process, trace in entries:
        if trace and _has_ended(process):
            _remove_if_empty(trace)
    return any(process != os.getpid() for process, _ in entries)


def _account_for_main_trace(only_a_launcher: bool) -> None:
    """Leave no doubt about what the path holds, if this run has written no row to it."""
    path = options[RECORD]
    if _main_pool is not None and _allocations(_main_pool) != 0:
        return
    if os.path.isfile(path) and has_rows(path):
        say(f"cudamem: the main process recorded nothing in {path}, which holds another run")
    elif _main_pool is None and not only_a_launcher and not os.path.exists(path):
        with open(path, "xb") as file:
            file.write(empty_trace(path))


def _attempt(step: Callable[[], None]) -> None:
    try:
        step()
    except OSError as error:
        say(f"cudamem: {error}")


def finish() -> None:
    """End this process's traces, and print its report. Only the first call counts."""
    global _finished_process
    process = os.getpid()
    if _finished_process == process or _driver_process not in (0, process):
        return
    _finished_process = process
    reported = bool(options[REPORT]) and _report()
    for stop in _stops:
        _attempt(stop)
    if is_main():
        others = _close_ledger()
        if options[REPORT] and not (reported or others):
            say("cudamem: no pool was used")
        if options[RECORD]:
            _attempt(partial(_account_for_main_trace, only_a_launcher=others))

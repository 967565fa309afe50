"""Running a scenario with each of its driver calls failing in turn, in a process of its own."""

import contextlib
import faulthandler
import gc
import inspect
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter

import cudamem as cm
from cudamem.runtime.callbacks import dispatch
from cudamem.runtime.spare_streams import drop_spares
from support import rawcuda
from support.faults.kit import SCENARIOS, SMALL, Kit, same

# What the driver will not take back is lost, whatever we do.
RELEASES = re.compile("Destroy|Free|Release|Unmap|Unregister|Unload|Close|EndCapture")
NEEDS_ROOM = re.compile("Alloc|Create|Register|Map|Reserve|Load|Instantiate|Import|Open|SetAccess")
INFALLIBLE = re.compile("GetError|PopCurrent|ExchangeStreamCaptureMode")
OUT_OF_MEMORY, ILLEGAL_ADDRESS, UNKNOWN = 2, 700, 999
REPEATS = 12  # of one function that are failed, from each end: those between are a loop's


def in_a_child(function, *args, **environment):
    """Return what `function` raised in a forked child, as text. The driver must be unused here."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # NumPy has threads
            child = os.fork()
        if child == 0:
            try:
                os.dup2(log.fileno(), 2)
                os.chdir(folder)
                os.environ.update(environment)
                faulthandler.enable(2)
                faulthandler.register(signal.SIGALRM, 2, chain=True)
                signal.alarm(50)
                gc.freeze()
                function(*args)
            except BaseException:
                traceback.print_exc()
            sys.stderr.flush()
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        log.seek(0)
        return log.read() + (f"wait status {status}" if status else "")


def play(scenario, kit, fault):
    """Run a scenario inside `fault`. Returns the calls that it made, and its CudaError as text."""
    steps = scenario(kit) if inspect.isgeneratorfunction(scenario) else None
    if steps is not None:
        next(steps)
    before, error = Counter(cm.testing.calls()), None
    with fault:
        try:
            scenario(kit) if steps is None else next(steps, None)
        except cm.CudaError as raised:
            error = repr(raised)
    return Counter(cm.testing.calls()) - before, error


def settle():
    """Return what is alive once everything has been let go of."""
    for _ in range(2000):
        gc.collect()
        for ordinal in (1, 0, 0):
            cm.Device(ordinal).synchronize()
        pools = cm.get_pool(0), cm.get_pool(1), cm.pinned_pool()
        calling_back = dispatch.handlers or dispatch._queues
        if not calling_back and not any(pool.stats().allocations for pool in pools):
            break
        time.sleep(0.001)  # for a thread that is about to let go
    for pool in pools:
        pool._audit()
        assert pool.stats().allocations == 0, f"blocks are left in {pool}"
    races = cm.testing.races()
    assert not races, races
    drop_spares()
    alive = Counter({kind: n for kind, n in cm.testing.handles().items() if "bytes" not in kind})
    alive.update(descriptors=len(os.listdir("/proc/self/fd")), threads=threading.active_count())
    return alive


def attempt(scenario, *fault, **options):
    """Run it with a fault, and see that what it used still works. Returns what is alive then."""
    kit = Kit()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", RuntimeWarning)  # how a destructor tells of a failure
        play(scenario, kit, cm.testing.fail(*fault, **options))
        if options.get("sticky"):
            gc.collect()
            for ordinal in (0, 1):
                if is_broken(ordinal):
                    cm.Device(ordinal).reset()
                    kit = Kit()
        elif kit.second.is_capturing:  # the driver would not end it
            end_capture(kit.second)
        kit.buf.copy_from(SMALL, kit.second)
        same(kit.buf.copy(), SMALL)
        del kit
        return settle(), bool(warned)


def is_broken(ordinal):
    try:
        cm.Device(ordinal).memory_info()
    except cm.CudaError:
        return True
    return False


def end_capture(stream):
    cuda = rawcuda.driver()
    cuda.call("cuGraphDestroy", cuda.get("cuStreamEndCapture", stream.handle))


def keeps_growing(scenario, fault, options, alive):
    """What leaks each time, as opposed to filling a cache."""
    for _ in range(3):
        before = alive
        for _ in range(4):
            alive, _ = attempt(scenario, *fault, **options)
        grown = {kind: n for kind, n in (alive - before).items() if n >= 4}
        if not grown:
            break
    return grown


def faults_for(calls):
    """Yield the arguments and options of `fail`, and whether nothing may leak."""
    calls = {name: count for name, count in calls.items() if not INFALLIBLE.search(name)}
    each = [
        (name, nth)
        for name, count in calls.items()
        for nth in range(1, count + 1)
        if not REPEATS < nth <= count - REPEATS
    ]
    for name, nth in each:
        yield (name, nth, UNKNOWN), {}, not RELEASES.search(name)
        if NEEDS_ROOM.search(name):
            yield (name, nth, OUT_OF_MEMORY), {}, True
            yield (name, nth, OUT_OF_MEMORY), {"count": None}, True
    # Last, since these lose what the driver would not take back.
    for nth in range(1, sum(calls.values()) + 1):
        yield ("*", nth, UNKNOWN), {"count": None}, False
    for name, nth in each:
        if not name.startswith("cuCtxGet"):  # which a device error does not affect
            yield (name, nth, ILLEGAL_ADDRESS), {"sticky": True}, False


def work_once(scenario):
    calls, error = play(scenario, Kit(), contextlib.nullcontext())
    assert error is None, error
    return calls


def sweep(name):
    """Fail each driver call of a scenario: alone, with all that follow, and with the device."""
    scenario = SCENARIOS[name]
    warnings.simplefilter("ignore", RuntimeWarning)  # another thread's may come after an attempt
    settle()
    calls = work_once(scenario) | work_once(scenario)  # cold and warm
    assert calls, "it never calls the driver"
    most = settle()
    for fault, options, tight in faults_for(calls):
        try:
            alive, warned = attempt(scenario, *fault, **options)
            if tight and not warned and alive - most:
                assert not (leak := keeps_growing(scenario, fault, options, alive)), leak
                alive = settle()
            most |= alive
        except BaseException:
            print("with fail:", fault, options, file=sys.stderr)
            raise
    work_once(scenario)

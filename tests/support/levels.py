"""What the soaks share: running for a time, and seeing that memory and the like end level."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import sys
import threading
import time
import traceback
import warnings
from itertools import pairwise

import numpy as np

import cudamem as cm
from cudamem.runtime.spare_streams import drop_spares
from support import MIB, rawcuda
from support.files import release_snapshots

QUARTERS = 4
IDLE_COMPLETION_THREADS = 4  # as many as may stay, however few there were before
# What the driver and the C library keep for themselves varies a little. All else is exact.
ALLOWED = {"device memory": 64 * MIB, "host memory": 64 * MIB}
# These may rise while caches fill. To rise by this much in every quarter is a leak.
STEADY_RISE = {"malloc memory": MIB, "Python objects": 1000}
MANAGED_BATCH, PAGE = 128 * MIB, 2 * MIB
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
libc = ctypes.CDLL(None)


def start_everything(libraries):
    """Have the copy engine pin all of its staging and start its threads, as it would some day."""
    data = np.zeros(33 * MIB, np.uint8)
    streams = [cm.Stream() for _ in range(14)]
    buffers = [cm.DeviceBuffer(len(data), stream=stream) for stream in streams]
    buffers[0].copy_from(data)
    buffers[0].to_host()
    with contextlib.suppress(TimeoutError), contextlib.ExitStack() as holds:
        for number, buf in enumerate(buffers):
            holds.enter_context(cm.testing.hold(buf.stream, timeout=5))
            size = MIB if number < 10 else len(data)
            buf[:size].copy_from_async(data[:size])
    for library in libraries.values():
        library.cuda.Stream().synchronize()


def host_memory():
    """Resident bytes that no file backs, pinned ones included."""
    with open("/proc/self/status") as status:
        fields = dict(line.partition(":")[::2] for line in status)
    names = ["RssAnon", "RssShmem"] if "RssShmem" in fields else ["VmRSS"]
    return 1024 * sum(int(fields[name].split()[0]) for name in names)


class MallocInfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_uint * 10)]


def malloc_memory():
    """Bytes that malloc has handed out. Unlike resident memory, they show a small leak."""
    libc.mallinfo.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = libc.mallinfo().fields
    return mapped + in_arenas


def device_memory():
    """Bytes in use on the device, without the freed managed memory that the driver still counts.

    It returns that in batches, so this frees a whole batch by pages and takes the lowest reading.
    """
    cuda, readings = rawcuda.driver(), []
    for _ in range(MANAGED_BATCH // PAGE + 1):
        page = cuda.create("cuMemAllocManaged", PAGE, 1)
        cuda.memset(page, 0, PAGE)
        cuda.synchronize()
        cuda.free(page)
        free, total = cuda.mem_info()
        readings.append(total - free)
    return min(readings)


def measure(device_pools, libraries):
    """Empty every cache, and count what is left."""
    device, pools = cm.Device(), [*device_pools, cm.pinned_pool()]
    for _ in range(3):  # what one library lets go of may hold another's memory
        gc.collect()
        device.synchronize()
        if "cupy" in libraries:
            libraries["cupy"].get_default_memory_pool().free_all_blocks()
            libraries["cupy"].cuda.alloc_pinned_memory(1)  # only now does it drop its last upload's
        if "torch" in libraries:
            libraries["torch"].cuda.empty_cache()
        release_snapshots()
        for pool in pools:
            pool.trim_to(0)
    drop_spares()
    libc.malloc_trim(0)
    for pool in pools:
        pool._audit()
    idle = sum(thread.name == "cudamem-completion" for thread in threading.enumerate())
    found = {
        "device memory": device_memory(),
        "host memory": host_memory(),
        "malloc memory": malloc_memory(),
        "Python objects": sys.getallocatedblocks(),
        "pinned pool memory": cm.pinned_pool().stats().reserved_current,
        "device pool memory": sum(pool.stats().reserved_current for pool in device_pools),
        "live blocks": sum(pool.stats().allocations for pool in pools),
        "threads": len(os.listdir("/proc/self/task")) - min(idle, IDLE_COMPLETION_THREADS),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }
    if cm.testing.is_simulated():
        found["races"] = len(races := cm.testing.races())
        sys.stderr.writelines(race + "\n" for race in races[:10])
    return found


def grown(before, after):
    levelled = [name for name in before if name not in STEADY_RISE]
    return [name for name in levelled if after[name] - before[name] > ALLOWED.get(name, 0)]


def rising(readings):
    return [
        name
        for name, rise in STEADY_RISE.items()
        if all(later[name] - earlier[name] > rise for earlier, later in pairwise(readings))
    ]


def run_threads(works, seconds, failures):
    """Call each work with a function that says whether to go on.

    The first gets this thread, and `seconds`. The others go on for as long as it does.
    """

    def guarded(work, going):
        try:
            work(lambda: going() and not failures)
        except BaseException:
            failures.append(traceback.format_exc())

    deadline, over = time.monotonic() + seconds, threading.Event()
    faulthandler.dump_traceback_later(seconds + 120, exit=True)  # a hang must show where
    threads = [
        threading.Thread(target=guarded, args=(work, lambda: not over.is_set()))
        for work in works[1:]
    ]
    for thread in threads:
        thread.start()
    guarded(works[0], lambda: time.monotonic() < deadline)
    over.set()
    for thread in threads:
        thread.join()
    time.sleep(0.1)  # the system lists a thread for a moment after it has been joined


def report(readings):
    titles = ["before", *(f"{n}/{QUARTERS}" for n in range(1, QUARTERS)), "after"]
    print(f"{'':20}", *(f"{title:>12}" for title in titles))
    for name in readings[0]:
        show = (lambda n: f"{n / MIB:.1f} MiB") if "memory" in name else str
        print(f"{name:20}", *(f"{show(reading[name]):>12}" for reading in readings))


def soak(first_works, works, seconds, pools, libraries):
    """Warm up with `first_works`, run `works` for `seconds`, and return what went wrong."""
    failures = []
    faulthandler.enable()
    # Or each thread's arena keeps up to 64 MiB that is free, out of malloc_trim's reach.
    libc.mallopt(M_MMAP_THRESHOLD, MIB)
    libc.mallopt(M_TRIM_THRESHOLD, MIB // 8)
    sys.unraisablehook = lambda lost: failures.append(f"{lost.exc_value!r} in {lost.object!r}")
    warnings.filterwarnings("error", category=RuntimeWarning)  # how a destructor tells of a failure
    start_everything(libraries)
    # The real driver's own use of the device takes some seconds to level off.
    run_threads(first_works, min(seconds / 10, 10) if cm.testing.is_simulated() else 10, failures)
    readings = [measure(pools, libraries)]
    for _ in range(QUARTERS):
        run_threads(works, seconds / QUARTERS, failures)
        readings.append(measure(pools, libraries))
    before, after = readings[0], readings[-1]
    if grown(before, after):  # the driver returns some things a moment later
        time.sleep(2)
        after |= {name: n for name, n in measure(pools, libraries).items() if name != "races"}
    faulthandler.cancel_dump_traceback_later()
    report(readings)
    failures += [f"more {name} than before" for name in grown(before, after)]
    failures += [f"more {name} after every quarter" for name in rising(readings)]
    return failures + ["races"] * any(reading.get("races") for reading in readings)

"""Uses CuPy's default pools and hooks as programs do, and prints what it saw as JSON.

It knows nothing of cudamem, so that it can be run with and without. Arguments name the checks.
"""

import gc
import io
import json
import sys
import threading
import warnings

import cupy
import numpy as np
from cupy.cuda import memory_hooks

MIB = 2**20
pool, pinned = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()


def empty(nbytes):
    return cupy.empty(nbytes, "uint8")


def figures():
    return [pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks()]


def outcome(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (MemoryError, ValueError) as error:
        return f"{type(error).__module__}.{type(error).__name__}: {error}"
    return "ok"


def the_variable():
    """First, since a limit that the program sets replaces it."""
    limit = pool.get_limit()
    # In this order, since CuPy 14.2's own pool has refused the small one after the large one.
    return [limit, outcome(empty, MIB), pool.free_all_blocks(), outcome(empty, limit + 1)]


def the_objects():
    return [
        isinstance(pool, cupy.cuda.MemoryPool),
        isinstance(pinned, cupy.cuda.PinnedMemoryPool),
        cupy.cuda.get_allocator() == pool.malloc,
        cupy.cuda.get_allocator().__self__ is pool,
    ]


def statistics():
    seen = [figures()]
    small, large = empty(400), empty(64 * MIB + 1)
    seen += [figures(), small.data.mem.size, small.data.mem.identity]
    del large
    seen.append(figures())
    pool.free_all_blocks()
    seen.append(figures())
    small.data.mem.free()
    seen.append(figures())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pool.free_all_free()
    return [*seen, figures()]


def malloc():
    cupy.cuda.set_allocator(pool.malloc)
    kept = [pool.malloc(1000), pool.malloc(0), empty(1)]
    with cupy.cuda.using_allocator(pool.malloc):
        kept.append(empty(1))
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        kept.append(empty(MIB))
    return [figures(), kept[1].ptr]


def one_stream():
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        empty(MIB)
    before = figures()
    pool.free_all_blocks(stream=stream)
    return [before, figures()]


def limits():
    pool.set_limit(size=256 * MIB)
    seen = [pool.get_limit(), outcome(empty, 1024 * MIB)]
    kept = empty(200 * MIB)
    seen += [outcome(empty, 57 * MIB), outcome(empty, 56 * MIB), figures()]
    cycle = [kept]
    cycle.append(cycle)
    del kept, cycle
    seen += [outcome(empty, 256 * MIB), figures()]
    pool.set_limit(fraction=0.5)
    seen += [pool.get_limit(), outcome(empty, pool.get_limit() + 1), outcome(empty, 512 * MIB)]
    for wrong in ({"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 0.5}):
        seen.append(outcome(pool.set_limit, **wrong))
    pool.set_limit()
    return [*seen, pool.get_limit()]


def pinned_memory():
    pointer = pinned.malloc(1000)
    seen = [pinned.n_free_blocks(), len(np.frombuffer(pointer, "uint8", 1000))]
    del pointer
    seen.append(pinned.n_free_blocks())
    pinned.free_all_blocks()
    return [*seen, pinned.n_free_blocks()]


def debug_print_hook():
    text = io.StringIO()
    with memory_hooks.DebugPrintHook(file=text):
        array = empty(24)
        names = {array.data.ptr: "its address", hex(id(array.data.mem)): "its id"}
        del array
        first = text.getvalue().splitlines()
        empty(24)
        empty(0)
        thread = threading.Thread(target=empty, args=(0,))
        thread.start()
        thread.join()
    empty(24)
    return [
        [{key: names.get(got, got) for key, got in json.loads(line).items()} for line in first],
        [json.loads(line)["hook"] for line in text.getvalue().splitlines()],
    ]


def line_profile_hook():
    with memory_hooks.LineProfileHook() as hook:
        kept = [empty(1000)]
        empty(MIB)
        kept.append(empty(MIB))
    text = io.StringIO()
    hook.print_report(file=text)
    lines = text.getvalue().splitlines()
    return [lines[0], *(line.strip() for line in lines if "cupy_checks" in line)]


def transforms():
    cache = cupy.fft.config.get_plan_cache()
    signal = cupy.asarray(np.arange(10007, dtype="float64") % 7)  # a prime, so it needs a work area
    back = cupy.fft.ifft(cupy.fft.fft(signal)).real.get().round()
    seen = [float(back.sum()), cache.get_curr_memsize(), pool.used_bytes()]
    cache.clear()
    return [*seen, pool.used_bytes()]


CHECKS = [
    the_variable,
    the_objects,
    statistics,
    malloc,
    one_stream,
    limits,
    pinned_memory,
    debug_print_hook,
    line_profile_hook,
    transforms,
]

if __name__ == "__main__":
    results = {}
    gc.disable()
    for check in CHECKS:
        if check.__name__ in sys.argv[1:]:
            results[check.__name__] = check()
            gc.collect()
            pool.free_all_blocks()
            pinned.free_all_blocks()
    print(json.dumps(results))

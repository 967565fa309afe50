"""Processes that fork or exit while they have one of everything."""

import asyncio
import ctypes
import gc
import itertools
import os
import sys
import threading
import time
import types
import warnings
import weakref
from collections import deque

import numpy as np

import cudamem as cm
from cudamem.adapters.client import client
from support import KIB, MIB
from support.buffers import whole_pages
from support.kernels import ONE, empty_kernel

ROWS = np.arange(64 * KIB).reshape(64, -1)
WEAK_TABLES = weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # for forking beside threads
        return os.fork()


class Endless:
    def __iter__(self):
        return itertools.repeat(ROWS[0])

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def everything():
    """Live objects of every kind, with work queued on many."""
    device, stream, other = cm.Device(), cm.Stream(), cm.Stream()
    pool, slabs, debug = cm.MemPool(), cm.MemPool(backing="slabs"), cm.MemPool(debug=True)
    driver_pool, asleep = cm.DriverMemPool(), cm.MemPool(initial_size=1)
    dormant = asleep.allocate(8)
    asleep.sleep(pinned=True)
    buf = cm.DeviceBuffer.from_host(ROWS, pool=pool, stream=stream)
    view, imported = buf[2:], cm.from_dlpack(buf, stream=other)
    slab, guarded, block = (each.allocate(8, other) for each in (slabs, debug, driver_pool))
    unpooled, managed = cm.DeviceBuffer.unpooled(8), cm.ManagedBuffer.zeros(8)
    pin, combined = cm.PinnedHostBuffer(buf.nbytes), cm.PinnedHostBuffer(8, write_combined=True)
    registered = cm.PinnedHostBuffer.register(whole_pages(4 * KIB))
    lent, capsule, array = client("library").allocate(8), buf.__dlpack__(), combined.numpy()
    kernel = empty_kernel("u64")
    kernel.launch(ONE, slab, stream=other)
    with cm.Graph.capture(other) as graph:
        kernel.launch(ONE, slab.copy(), stream=other)
    handle, event = buf.ipc_handle(), cm.Event(interprocess=True)
    event_handle = event.ipc_handle()
    loader, prefetcher = cm.data.Loader(ROWS, 8), cm.data.prefetch(itertools.repeat(ROWS[0]))
    packed = cm.data.Packed(cm.data.Documents(ROWS[:8]), 100)
    mixer = cm.data.Loader(cm.data.Mix([packed[::2], packed], [1, 2]), 4, shuffle="blocks")
    resumable = cm.data.prefetch(Endless())
    loops = iter(loader), iter(prefetcher), iter(mixer), iter(resumable)
    batches = [next(loop) for loop in loops]
    graph.launch()
    buf.copy_to_async(pin)
    event.record(stream)
    futures = stream.on_done(int), other.launch_host_function(int)
    cm.DeviceBuffer(8)  # the cache could serve a child without the driver
    return types.SimpleNamespace(**locals())


def keep_busy(*works):
    """Start a daemon thread that repeats each, and wait until they are under way."""

    def repeat(work, started):
        work()
        started.set()
        while True:
            work()

    for work in works:
        threading.Thread(target=repeat, args=(work, up := threading.Event()), daemon=True).start()
        assert up.wait(60)


def leave_in_a_hurry(number):
    own = everything()
    own.cycle, data = own, np.zeros(MIB, np.uint8)
    state, name = [own.buf, data], f"state {number}"
    epochs = cm.data.Loader(ROWS, 16, shuffle=True)
    works = [
        lambda: [batch.stream.synchronize() for batch in epochs],
        lambda: (own.slabs.allocate(MIB, own.stream)[:64].to_host(), own.slabs.trim_to(0)),
        lambda: cm.DeviceBuffer.from_host_async(data, stream=own.other).copy_to(data),
        lambda: own.stream.on_done(int).add_done_callback(id) or time.sleep(0.001),
        lambda: (own.graph.launch(), own.other.synchronize()),
        lambda: cm.save_async(name, state),
        lambda: cm.save(name, state),
        lambda: cm.load("tree", dtype="float16"),
    ]
    keep_busy(works[0], works[1 + number % 7])
    cm.save_async(f"last {number}", [own.view[0]])
    own.buf.copy_to_async(ROWS.copy())
    own.other.launch_host_function(int)
    own.graph.launch()
    if number % 2:  # then it dies after the modules' globals have been cleared
        sys.kept = own, list(sys.modules.values())
    print("leaving")


def exit_many_times(count, at_once):
    """Each run is a child of this process, which has not used the driver, and exits as usual."""
    running, statuses = 0, []
    for name in cm.__all__:  # so that no child has to import them
        getattr(cm, name)
    in_a_child(lambda: cm.save("tree", {"x": cm.DeviceBuffer.zeros(MIB // 8, "f4"), "y": [ROWS]}))
    gc.freeze()
    for number in range(count):
        if running == at_once:
            statuses.append(os.wait()[1])
            running -= 1
        if fork() == 0:
            return leave_in_a_hurry(number)
        running += 1
    statuses += [os.wait()[1] for _ in range(running)]
    assert statuses == [0] * count, statuses
    for number in range(count):
        assert np.array_equal(cm.load(f"last {number}")[0].to_host(), ROWS[2])


def in_a_child(function):
    if (child := fork()) == 0:
        function()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


def use_the_gpu():
    assert cm.DeviceBuffer.full(2, 7, "int32").to_host().tolist() == [7, 7]


def inherit(own):
    assert not cm.is_available()
    uses = [
        *(cm.Stream, cm.Event, cm.MemPool, cm.DriverMemPool, empty_kernel, use_the_gpu),
        *(own.buf.to_host, own.buf.zero, own.view.copy, own.imported.to_host, own.buf.ipc_handle),
        *(own.buf.__dlpack__, own.unpooled.detach, own.managed.numpy, own.pin.numpy),
        *(own.stream.synchronize, own.stream.query, own.stream.record, own.stream.fork),
        *(own.event.query, own.event.synchronize, own.event.record, own.graph.launch),
        *(own.device.synchronize, own.device.memory_info, own.device.reset),
        *(own.pool.trim_to, own.pool.sleep, own.asleep.wake, own.driver_pool.trim_to),
        *(own.debug.check, own.handle.open, own.loops[0].__next__, own.loops[1].__next__),
        lambda: cm.DeviceBuffer(8),
        lambda: cm.PinnedHostBuffer(8),
        lambda: cm.ManagedBuffer(8),
        lambda: own.pool.allocate(8),
        lambda: own.driver_pool.allocate(8),
        lambda: client("library").allocate(8),
        lambda: own.event_handle.open().query(),
        lambda: own.kernel.launch(ONE, own.slab),
        lambda: own.stream.on_done(int),
        lambda: asyncio.run(asyncio.wait_for(own.stream, 20)),
        lambda: cm.save("saved.npy", own.buf),
        lambda: cm.save_async("saved", [own.buf]).result(),
        lambda: cm.load("rows.npy"),
        lambda: cm.load("rows.npy", out=own.buf),
        lambda: own.asleep.sleep(pinned=True),
        *(own.loops[2].__next__, own.loops[3].__next__),
        lambda: cm.testing.hold(own.stream).__enter__(),
    ]
    for number, use in enumerate(uses):
        try:
            use()
        except cm.CudaError as error:
            assert "fork" in str(error), (number, use, error)
        else:
            raise AssertionError(f"use {number}, {use}, worked")


def save_host_arrays(own):
    """As a DataLoader's worker may. The parent's saves are not the child's to wait for."""
    cm.save_async("child", [ROWS]).result(60)
    cm.save("child", [ROWS])
    assert own.resumable.state_dict() == {} and own.mixer.state_dict()["position"] == 4


def close_all(own):
    del own.array  # a child may lack the driver's memory, and NumPy would not know
    for thing in vars(own).values():
        repr(thing)
        getattr(thing, "close", int)()


def fork_with_every_table_locked():
    """Without a GIL, a container has a lock, which a thread that the child lacks may hold."""

    def each_mutex(function):
        for table in tables:
            function(ctypes.c_void_p(id(table) + 10))  # where `ob_mutex` is

    np.save("rows.npy", ROWS)
    own = everything()
    cm.save_async("parent", [own.buf]).result()
    modules = [module for name, module in sys.modules.items() if name.startswith("cudamem.")]
    variables = {
        id(value): value
        for owner in [*modules, sys.modules["cudamem.ipc.server"].server()]
        for name, value in vars(owner).items()
        if name.islower() and not name.startswith("__")
    }.values()
    weak = [value.data for value in variables if isinstance(value, WEAK_TABLES)]
    tables = [*weak, *(value for value in variables if isinstance(value, dict | set | deque))]
    assert len(tables) > len(weak) > 5
    shared = own.loops[1]._own.producer  # between the loop and its thread
    tables += [shared._ready, shared._room._rings, shared._news._rings]
    del variables, shared
    gc.disable()  # a collection could need one of the locks
    os.register_at_fork(
        before=lambda: each_mutex(ctypes.pythonapi.PyMutex_Lock),
        after_in_parent=lambda: each_mutex(ctypes.pythonapi.PyMutex_Unlock),
    )
    for act in (inherit, save_host_arrays, close_all, lambda own: vars(own).clear()):
        in_a_child(lambda: (act(own), gc.collect()))  # noqa: B023
    in_a_child(lambda: [table.clear() for table in weak])  # any drop may remove an entry


def fork_with_everything():
    np.save("rows.npy", ROWS)
    in_a_child(use_the_gpu)  # so far cudamem has only been imported
    own = everything()
    # It may hold some lock at the moment of a fork.
    keep_busy(lambda: (own.pool.allocate(KIB, own.stream).copy().to_host(), own.pool.stats()))
    epochs = cm.data.Loader("rows.npy", 16, shuffle="blocks")
    keep_busy(lambda: cm.save_async("parent", [own.buf]), lambda: (list(epochs), cm.load("parent")))
    for act in (inherit, save_host_arrays, close_all, lambda own: vars(own).clear(), id):
        in_a_child(lambda: act(own))  # noqa: B023
    assert np.array_equal(cm.load("parent")[0].to_host(), ROWS)
    assert [future.result(60) for future in own.futures] == [0, 0]
    assert np.array_equal(own.pin.numpy().view(ROWS.dtype), ROWS.ravel())
    assert np.array_equal(own.handle.open().to_host(), ROWS)
    assert np.array_equal(next(own.loops[0]).to_host(), ROWS[8:16])
    assert np.array_equal(next(own.loops[1]).to_host(), ROWS[0])
    own.graph.launch()
    use_the_gpu()

"""Scenarios for pools, kernels, sharing and files."""

import ctypes
import os
from pathlib import Path
from unittest import mock

import numpy as np

import cudamem as cm
from cudamem.adapters.client import LASTING_STREAMS, SLABS, UNKNOWN_STREAMS, client
from cudamem.data import boundaries
from cudamem.io import snapshots, writing
from cudamem.ipc import handle as handles
from support import KIB, MIB, rawcuda
from support.buffers import Foreign
from support.faults.kit import (
    MEDIUM,
    NOISE,
    PTX,
    ROWS,
    SCENARIOS,
    SMALL,
    exported,
    look_at,
    round_trip,
    same,
    scenario,
)
from support.kernels import ONE
from support.torch_support import MAY_WAIT, NEVER_WAIT, SYNCHRONOUS, Library, support


@scenario
def pools(kit):
    pool = cm.MemPool(initial_size=MIB, release_threshold=0)
    with pool.record("trace.csv"):
        pool.set_access(1, "read_write")
        assert pool.access(1) == cm.Access.READ_WRITE
        round_trip(pool.allocate(len(SMALL), kit.second))
    look_at(pool)
    pool.report()
    cm.set_pool(cm.get_pool())
    kit.second.synchronize()  # or a trim would give the work a quarter of a second
    pool.trim_to(0)
    pool.close()


@scenario
def a_debug_pool(kit):
    pool = cm.MemPool(debug=True)
    round_trip(buf := pool.allocate(len(SMALL), kit.second))
    pool.check()
    assert [each[0] for each in pool.live_buffers()] == [buf.ptr]


@scenario
def a_sleeping_pool(kit):
    pool = cm.MemPool()
    buf = cm.DeviceBuffer.from_host(SMALL, pool=pool)
    yield
    pool.sleep()
    pool.wake()
    same(buf, SMALL)


@scenario
def a_pool_asleep_in_pinned_memory(kit):
    pool = cm.MemPool()
    buf = cm.DeviceBuffer.from_host(SMALL, pool=pool)
    yield
    pool.sleep(pinned=True)
    pool.wake()
    same(buf, SMALL)


@scenario
def a_chosen_pool(kit):
    with cm.use_pool(cm.MemPool(initial_size=MIB)) as pool:
        twin, lent = kit.buf.copy(), client("chooser").allocate(8, kit.second.handle)
    assert pool.stats().used_current == twin.nbytes + lent.size
    same(twin, SMALL)


@scenario
def driver_pools(kit):
    pool = cm.DriverMemPool(max_size=64 * MIB)
    buf = pool.allocate(len(SMALL), kit.second)
    buf.copy_from(kit.buf, kit.first)
    buf.close()
    round_trip(pool.allocate(len(SMALL), kit.first.handle))


@scenario
def trimming_a_driver_pool(kit):
    pool = cm.DriverMemPool(initial_size=MIB)
    pool.trim_to(0)
    pool.close()


@scenario
def driver_pool_settings(kit):
    pool = cm.DriverMemPool.borrow(cm.DriverMemPool.default().handle)
    pool.set_attribute("reuse_allow_opportunistic", pool.attribute("reuse_allow_opportunistic"))
    pool.set_access(1, pool.access(1))
    pool.reset_used_high()
    pool.reset_reserved_high()
    assert pool.stats().allocations == 0
    look_at(pool)


@scenario
def a_host_driver_pool(kit):
    round_trip(cm.DriverMemPool(location=cm.Location.numa(0)).allocate(len(SMALL)))


@scenario
def a_library_on_the_pool(kit):
    for flags in (0, LASTING_STREAMS, UNKNOWN_STREAMS | SLABS):
        block = client(f"library {flags}", flags).allocate(len(SMALL), kit.second.handle)
        block.record_stream(kit.first.handle)
        block.free()
    assert cm.install() is not None
    cm.uninstall()


@scenario
def a_librarys_copies(kit):
    """One that is not routed, for whatever reason, is the library's to make."""
    library, stream = Library("copier"), kit.second.handle
    buf, data = cm.DeviceBuffer(3 * MIB, stream=kit.second), NOISE[: 3 * MIB]
    for waiting in (MAY_WAIT, SYNCHRONOUS, NEVER_WAIT):
        data, back = np.roll(data, 1), np.empty_like(data)
        if library.upload(buf.ptr, data, stream, waiting):
            buf.copy_from(data)
        if library.download(back, buf.ptr, stream):
            buf.copy_to(back)
        same(back, data)


@scenario
def a_librarys_pinned_memory(kit):
    library = Library("copier")
    status, block = library.allocate_pinned(MIB)
    if status == 0:
        library.free_pinned(block, kit.first.handle, 0)
    support.trim_pinned()


@scenario
def modules(kit):
    with open("kernel.ptx", "w") as file:
        file.write(PTX)
    with cm.Module.from_file("kernel.ptx") as module:
        counter = cm.Module.borrow(module.handle, module).variable("counter", "int32")
        counter.fill(3)
        same(counter.reshape(1), [3])
        look_at(module)
    cm.Module.from_bytes(PTX.encode()).close()
    del counter
    cm.Device().synchronize()


@scenario
def launches(kit):
    kernel = cm.Module.from_ptx(PTX).function("empty")
    kernel.launch(ONE, kit.buf, stream=kit.second)
    kernel.launch(cm.LaunchConfig(2, 1, cluster=2), Foreign.over(kit.buf))
    kernel.close()
    same(kit.buf, SMALL)


@scenario
def kernel_settings(kit):
    own = cm.Module.from_ptx(PTX).function("empty")
    yield
    kernel, clustered = cm.Function.borrow(own.handle, own), cm.LaunchConfig(2, 32, cluster=2)
    kernel.set_attribute("max_dynamic_shared_size_bytes", 1024)
    assert kernel.attribute("max_dynamic_shared_size_bytes") == 1024
    kernel.set_cache_config("prefer_l1")
    assert kernel.max_active_blocks(32) and kernel.available_dynamic_smem(1, 32)
    assert all(kernel.max_potential_block_size(lambda block: block))
    assert kernel.max_active_clusters(clustered) and kernel.max_potential_cluster_size(clustered)
    look_at(kernel)


@scenario
def graphs(kit):
    kernel, out = cm.Module.from_ptx(PTX).function("empty"), cm.DeviceBuffer(len(SMALL))
    yield
    with cm.Graph.capture(kit.second) as graph:
        temporary = kit.buf.copy(kit.second)
        kernel.launch(ONE, temporary, stream=kit.second)
        out.copy_from(temporary, kit.second)
        del temporary
    graph.launch(kit.first)
    look_at(graph)
    graph.close()
    same(out, SMALL)


@scenario
def exporting(kit):
    shareable = cm.DriverMemPool(handle_type="posix_file_descriptor")
    buffers = kit.buf, shareable.allocate(8), cm.DeviceBuffer.unpooled(8)
    yield
    for buf in buffers:
        assert buf.ipc_handle().open().ptr == buf.ptr
    cm.Event(interprocess=True).ipc_handle().open().record()


@scenario
def lending_pages(kit):
    handle = kit.buf.ipc_handle()
    yield
    with mock.patch.object(handles, "server_at", lambda address: None):  # so it asks our server
        same(handle.open(stream=kit.second), SMALL)


def importing(kind):
    def open_handle(kit):
        same(exported[kind].open(stream=kit.second), SMALL)
        cm.Device().synchronize()

    SCENARIOS[f"importing_{kind}"] = open_handle


for _kind in ("pages", "a_slab", "a_driver_pools_block"):
    importing(_kind)


@scenario
def importing_an_event(kit):
    kit.first.wait(exported["event"].open())


@scenario
def external_memory(kit):
    cuda = rawcuda.driver()
    properties = rawcuda.page_properties(handle_types=1)
    page = cuda.create("cuMemCreate", 2 * MIB, properties, 0)
    descriptor = cuda.create("cuMemExportToShareableHandle", page, 1, 0, kind=ctypes.c_int)
    cuda.call("cuMemRelease", page)
    try:
        yield
        with cm.ExternalMemory.from_fd(descriptor, 2 * MIB) as memory:
            look_at(memory)
            round_trip(memory.map(0, len(SMALL), stream=kit.second))
            memory.close()
        cm.Device().synchronize()
    finally:
        os.close(descriptor)


@scenario
def saving(kit):
    np.save("saved.npy", SMALL)
    try:
        cm.save("saved.npy", kit.buf)
    finally:  # a failed save leaves the former file, and no other
        same(np.load("saved.npy"), SMALL)
        assert [name for name in os.listdir() if "saved" in name] == ["saved.npy"]


@scenario
def saving_in_the_background(kit):
    column = Foreign(kit.buf.ptr, (4,), "u1", strides=(8,))
    for tree in ([kit.buf], [kit.buf[:40], kit.buf[20:]], [column]):
        cm.save_async("state", tree).result()
    same(cm.load("state")[0], SMALL[:32:8])


@scenario
def saving_through_pinned_memory(kit):
    with mock.patch.object(snapshots, "_SPARE_BYTES", 2**60):  # so the GPU has no room
        cm.save_async("state", kit.buf).result()
    same(np.load("state"), SMALL)


@scenario
def saving_on_several_threads(kit):
    tree = {"whole": kit.buf, "columns": Foreign(kit.buf.ptr, (KIB, 2), "u1", strides=(4, 1))}
    with mock.patch.object(writing, "PIECE_BYTES", KIB):
        cm.save("state", tree)
    columns = SMALL.reshape(-1, 4)[:, :2]
    assert Path("state").read_bytes().endswith(SMALL.tobytes() + columns.tobytes())


@scenario
def loading_trees_and_archives(kit):
    if not os.path.exists("tree"):
        cm.save("tree", {"whole": kit.buf, "parts": [kit.buf[8:16], SMALL]})
        np.savez_compressed("archive.npz", x=np.ones((2, 3)).T)
    yield
    tree = cm.load("tree", stream=kit.second)
    same(tree["parts"][0], tree["parts"][1][8:16])
    same(cm.load("archive.npz", dtype="float16")["x"], np.ones((3, 2)))


@scenario
def loading(kit):
    if not os.path.exists("model"):
        cm.save("model", {"medium": MEDIUM, "small": SMALL[::-1]})
        np.save("columns.npy", ROWS.T)
        np.save("floats.npy", np.ones((4, 2)))
    yield
    model = cm.load("model", names=["medium", "small"], out={"small": kit.buf}, stream=kit.second)
    same(model["medium"][-KIB:], MEDIUM[-KIB:])
    same(kit.buf, SMALL[::-1])
    same(cm.load("columns.npy")[-8:], ROWS.T[-8:])
    wide = cm.DeviceBuffer.zeros((4, 4), "f2")
    cm.load("floats.npy", out=Foreign(wide.ptr, (4, 2), "f2", strides=(8, 2)), dtype="out")
    same(wide, np.pad(np.ones((4, 2), "f2"), [(0, 0), (0, 2)]))


@scenario
def a_loader(kit):
    if not os.path.exists("rows.npy"):
        np.save("rows.npy", ROWS)
    with cm.data.Loader("rows.npy", 3, prefetch=1, stream=kit.second) as loader:
        same(np.concatenate([batch.to_host() for batch in loader]), ROWS)
        loader.close()


@scenario
def padded_batches(kit):
    docs = cm.data.Documents([[1], [2, 3], [4, 5, 6]])  # each wider than the staging before it
    with cm.data.Loader(cm.data.Padded(docs), 1, prefetch=0, stream=kit.second) as loader:
        same(np.concatenate([batch["input_ids"].to_host()[0] for batch in loader]), np.arange(1, 7))


@scenario
def packed_batches(kit):
    with mock.patch.object(boundaries, "_SCANNED_AT_ONCE", 2):  # so that it wants threads
        docs = cm.data.Documents(np.array([9, 1, 9, 2, 3, 9, 4, 9]), eos=9)[[0, 1, 2]]
    mix = cm.data.Mix([cm.data.Packed(docs, 3, split=False)], [1])
    with cm.data.Loader(mix, 2, shuffle="blocks", prefetch=1, stream=kit.second) as loader:
        same(np.sort([batch["input_ids"].to_host() for batch in loader], None), [1, 2, 3, 9, 9, 9])


@scenario
def prefetching(kit):
    with cm.data.prefetch(np.split(ROWS, 2), stream=kit.second) as batches:
        same(np.concatenate([batch.to_host() for batch in batches]), ROWS)

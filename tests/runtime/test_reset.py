"""Resetting a device, by cudamem or behind its back. Each case has a process, and none a GPU."""

import textwrap

import pytest
from support import run_script
from support.sharing import POOLS

pytestmark = pytest.mark.sim

PRELUDE = """
import gc, sys, types, warnings
import pytest
from support import rawcuda
warnings.simplefilter("error")
cuda = rawcuda.driver()
# So many and so uneven that some address is given out again after a reset, wherever they start.
SIZES = (np.random.default_rng(0).integers(1, 4, 100) << 21).tolist()
PTX = ".version 7.0\\n.target sm_70\\n.address_size 64\\n.visible .entry nothing() { ret; }"

def ours(ordinal=0):
    cm.Device(ordinal).reset()

def theirs(ordinal=0):
    cuda.call("cuDevicePrimaryCtxReset", ordinal)

def theirs_and_reopened(ordinal=0):
    theirs(ordinal)
    cuda.make_current()

def refused(*uses):
    for use in uses:
        with pytest.raises(cm.CudaError, match="has been reset") as caught:
            use()
        assert caught.value.name == "CUDA_ERROR_CONTEXT_IS_DESTROYED"

def everything():
    stream, pool, slabs = cm.Stream(), cm.MemPool(), cm.MemPool(backing="slabs")
    driver_pool, event = cm.DriverMemPool(), cm.Event()
    data = np.arange(1 << 20)
    buffers = [
        cm.DeviceBuffer.from_host(data),
        cm.DeviceBuffer.from_host_async(data, stream=stream, pool=pool),
        cm.DeviceBuffer.from_host(data, pool=slabs),
        cm.DeviceBuffer.from_host(data, pool=driver_pool),
        cm.DeviceBuffer.unpooled(data.shape, data.dtype),
        cm.ManagedBuffer.from_host(data),
    ]
    pins = [
        cm.PinnedHostBuffer.from_host(data),
        cm.PinnedHostBuffer.from_host(data, write_combined=True),
        cm.PinnedHostBuffer.register(data.copy()),
    ]
    buffers[4].copy_from_async(pins[0], stream=stream)
    function = cm.Module.from_ptx(PTX).function("nothing")
    function.launch(cm.LaunchConfig(1, 1), stream=stream)
    with cm.Graph.capture(stream) as graph:
        buffers[1].copy_from(buffers[0])
    graph.launch()
    with cm.testing.hold(stream):
        event.record(stream)
    assert stream.on_done(lambda: 7).result() == 7
    assert all((buf.to_host() == data).all() for buf in buffers)
    cm.Stream().close()
    return types.SimpleNamespace(**locals())
"""
EPILOGUE = """
gc.collect()
cm.Device(0).synchronize()
assert cm.testing.races() == []
"""
RESETS = ["ours", "theirs", "theirs_and_reopened"]


def run(source, **env):
    return run_script(PRELUDE + textwrap.dedent(source) + EPILOGUE, **env)


@pytest.mark.parametrize("reset", RESETS)
def test_old_objects_raise_and_new_ones_work(reset):
    run(f"""
        for _ in range(3):
            old = everything()
            view, default = old.buffers[0][:4], cm.get_pool()
            {reset}()
            refused(*(buf.to_host for buf in old.buffers), *(buf.zero for buf in old.buffers))
            refused(*(pin.numpy for pin in old.pins), lambda: view.ptr, view.__dlpack__)
            refused(old.stream.synchronize, old.stream.query, old.event.query, old.event.record)
            refused(old.graph.launch, lambda: old.function.launch(cm.LaunchConfig(1, 1)))
            for pool in (default, old.pool, old.slabs, old.driver_pool):
                refused(lambda: pool.allocate(1), pool.stats, lambda: cm.set_pool(pool))
            new = everything()
            refused(
                lambda: new.buffers[0].copy_from(old.buffers[0]),
                lambda: new.buffers[0].copy_from(old.pins[0]),
                lambda: new.buffers[0].zero(stream=old.stream),
                lambda: new.stream.wait(old.event),
            )
            for thing in (*old.buffers, *old.pins, old.stream, old.event, old.graph, old.pool,
                          old.slabs, old.driver_pool):
                repr(thing)
                thing.close()
            assert (new.buffers[0].to_host() == new.data).all()
    """)


@pytest.mark.parametrize("reset", RESETS)
def test_whatever_comes_first_is_safe(reset):
    run(f"""
        firsts = [
            lambda: cm.DeviceBuffer.zeros(4).to_host(),
            lambda: cm.DeviceBuffer.from_host([1, 2]).to_host(),
            lambda: cm.DeviceBuffer(4, device=0).zero(),
            lambda: cm.Stream().synchronize(),
            lambda: cm.Event().record(),
            lambda: cm.Device().synchronize(),
            lambda: cm.get_pool().allocate(1).zero(),
            lambda: cm.ManagedBuffer.zeros(4).numpy(),
            lambda: refused(old.stream.query),
            lambda: refused(old.event.synchronize),
            lambda: refused(old.buffers[1].zero),
            lambda: refused(old.buffers[2].zero),
            lambda: vars(old).clear(),
        ]
        for first in firsts:
            old = everything()
            {reset}()
            first()
            del old
    """)


@pytest.mark.parametrize("reset", RESETS)
def test_a_call_that_repeats_the_last_notices(reset):
    run(f"""
        for call in (lambda: buf.memset(1), lambda: buf.copy_from_async(pin)):
            buf, pin = cm.DeviceBuffer(64), cm.PinnedHostBuffer.zeros(64)
            for _ in range(3):
                call()
            {reset}()
            refused(call)
    """)


def test_with_numba_loaded_even_a_warm_allocation_notices():
    run("""
        sys.modules["numba.cuda"] = types.ModuleType("numba.cuda")
        for make in (cm.DeviceBuffer, cm.PinnedHostBuffer):
            everything()
            theirs_and_reopened()
            fresh = make(8)
            cm.DeviceBuffer.zeros(8).copy_to(fresh)
    """)


def test_a_library_on_the_pool_goes_on_with_new_memory():
    run("""
        from cudamem.adapters.client import client
        library = client("library")
        library.use(cm.MemPool())
        before = library.allocate(1000)
        ours()
        after = library.allocate(2000)
        assert cm.get_pool().stats().by_owner == {"library": 2000}
        assert before.ptr != after.ptr
        before.free()
    """)


def test_the_memory_returns_at_once_and_nothing_piles_up():
    run("""
        free = cm.Device().memory_info()[0]
        kept = cm.DeviceBuffer(1 << 30)
        ours()
        assert cm.Device().memory_info()[0] == free
        del kept
        counts = []
        for _ in range(3):
            old = everything()
            ours()
            cm.Device().synchronize()
            del old
            gc.collect()
            cm.Device().synchronize()
            counts.append(cm.testing.handles())
        assert counts[0] == counts[2], counts
        assert cm.Device().memory_info()[0] == free
    """)


def test_it_clears_a_device_error():
    run("""
        device, old = cm.Device(), everything()
        cm.testing.crash()
        with pytest.raises(cm.CudaError, match="ILLEGAL_ADDRESS"):
            old.buffers[0].to_host()
        device.reset()
        assert device == cm.Device() and cm.Stream(device).device == device
        everything()
    """)


def test_arrays_over_pinned_memory_stay_readable_and_others_hold_it_off():
    run("""
        pinned = cm.PinnedHostBuffer.from_host([1, 2]).numpy()
        for make in (cm.ManagedBuffer.zeros,
                     lambda size: cm.PinnedHostBuffer.zeros(size, write_combined=True)):
            array = make(4).numpy()[1:]
            with pytest.raises(BufferError, match="drop them first"):
                ours()
            assert not array.any()
            del array
        ours()
        assert cm.DeviceBuffer.from_host(pinned).to_host().tolist() == [1, 2]
    """)


def test_a_clients_old_block_may_share_its_address_with_a_new_one():
    run("""
        from cudamem.adapters.client import SLABS, client
        library = client("library", SLABS)
        old = [library.allocate(size) for size in SIZES]
        ours()
        library.bind()
        new = [library.allocate(size) for size in SIZES[::-1]]
        live = {block.ptr for block in new}
        assert live & {block.ptr for block in old}
        old.clear()
        assert cm.get_pool().stats().allocations == len(SIZES)
        assert library.allocate(2 << 20).ptr not in live
        new.clear()
        assert cm.get_pool().stats().allocations == 0
    """)


def test_dropping_an_old_buffer_leaves_the_order_of_a_new_one_at_its_address():
    run("""
        old = [cm.DeviceBuffer.unpooled(size) for size in SIZES]
        addresses = {buf[:8].zero() or buf.ptr for buf in old}
        ours()
        busy, reader = cm.Stream(), cm.Stream()
        made = [cm.DeviceBuffer.unpooled(size)[:8] for size in SIZES[::-1]]
        new, pin = next(buf for buf in made if buf.ptr in addresses), cm.PinnedHostBuffer(8)
        with cm.testing.hold(busy):
            new.memset(5, busy)
            old.clear()
            new.copy_to_async(pin, reader)
            assert not any(reader.query() for _ in range(10))
        assert (pin.numpy() == 5).all()
    """)


def test_a_closed_stream_is_not_opened_again_for_an_old_graph():
    run("""
        with cm.Stream() as stream:
            buf = cm.DeviceBuffer(4, stream=stream)
            with cm.Graph.capture(stream) as graph:
                buf.zero()
        theirs_and_reopened()
        refused(lambda: buf.stream, lambda: graph.stream, graph.launch, buf.ipc_handle)
    """)


def test_an_array_that_could_not_be_unpinned_is_kept_until_a_reset():
    run("""
        import weakref
        from support.buffers import whole_pages
        pin = cm.PinnedHostBuffer.register(array := whole_pages(1 << 16))
        alive = weakref.ref(array)
        del array
        with cm.testing.fail("cuMemHostUnregister"), pytest.warns(RuntimeWarning, match="unpin"):
            pin.close()
        cm.PinnedHostBuffer.register(whole_pages(1 << 16)).close()
        assert alive() is not None
        ours()
        cm.PinnedHostBuffer.register(whole_pages(1 << 16)).close()
        assert alive() is None
    """)


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("kind", POOLS)
def test_imported_memory_is_given_back_although_it_may_outlast_a_reset(reset, kind):
    run(f"""
        from support.peer import Peer
        def imported():
            gc.collect()
            cm.Device().synchronize()
            kinds = "pools", "pool_allocations", "imports", "mappings"
            return [cm.testing.handles()[kind] for kind in kinds]

        with Peer() as other:
            other('''buf = {POOLS[kind]}.allocate(100)''')
            before, buf = imported(), other("buf.ipc_handle()").open()
            assert imported() != before
            {reset}()
            del buf
            assert imported() == before
    """)


def test_a_refused_reset_changes_nothing():
    run("""
        buf, stream = cm.DeviceBuffer.full(2, 5), cm.Stream()
        with cm.testing.fail("cuDevicePrimaryCtxReset"), pytest.raises(cm.CudaError):
            ours()
        with cm.Graph.capture(stream), pytest.raises(cm.CudaError, match="being captured"):
            ours()
        with pytest.raises(cm.CudaError, match="NOT_PERMITTED"):
            stream.launch_host_function(ours).result()
        context = cuda.create("cuCtxCreate", 0, 0)
        with pytest.raises(ValueError, match="borrowed"):
            cm.Device.borrow(context, owner=cuda).reset()
        assert buf.to_host().tolist() == [5, 5]
    """)


def test_other_devices_go_on():
    run(
        """
        first, second = (cm.DeviceBuffer.full(1 << 20, n, device=n) for n in (0, 1))
        pin = cm.PinnedHostBuffer.from_host(first.to_host())
        second.copy_from_async(first)
        ours(1)
        refused(second.to_host)
        first.copy_from(pin)
        second = cm.DeviceBuffer.full(1 << 20, 1, device=1)
        ours(0)
        refused(first.to_host, pin.numpy)
        assert second.to_host().all() and second.to_host(pinned=True).all()
        """,
        CUDAMEM_SIM_DEVICES=2,
    )


def test_a_reset_waits_for_other_devices_that_use_its_memory():
    script = """
        stream, near = cm.Stream(0), cm.DeviceBuffer(8, device=0)
        far = cm.DeviceBuffer.full(8, 7, "u1", device=1)
        near.copy_from(far, stream)
        cm.Device(1).reset()
        print(near.to_host()[0], cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "7 []\n"

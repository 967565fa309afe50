"""Buffers in two processes: what can be shared, what is seen, and how long the memory lives."""

import copy
import gc
import pickle

import numpy as np
import pytest
from support import KIB, MIB, ROOT, run_python
from support.buffers import DTYPES, Foreign, assert_same, held_briefly, new_streams, sample, values
from support.peer import Peer, eventually, is_empty, leases, other  # noqa: F401

import cudamem as cm

# ruff: noqa: F811

EXAMPLE = ROOT / "examples" / "shared_slice.py"


@pytest.fixture(params=["pages", "slabs", "driver"])
def any_pool(request):
    if request.param == "driver":
        made = cm.DriverMemPool(handle_type="posix_file_descriptor")
    else:
        made = cm.MemPool(backing=request.param)
    with made:
        yield made


def stitched(pool):
    """A buffer over pages that lie apart, starting inside one, and the buffers between them."""
    parts = [pool.allocate(size * MIB) for size in (1, 3, 2, 2, 2, 2)]
    home, kept = parts[0].ptr, parts[::2]
    del parts
    buf = pool.allocate(7 * MIB)
    assert not home <= buf.ptr < home + 12 * MIB
    return buf, kept


def check_both_ways(other, buf):
    """The other process reads the middle of `buf` and writes to it, and to nothing else."""
    data = sample(buf.shape, buf.dtype)
    buf.copy_from(data)
    start, stop = len(buf) // 3 + 1, len(buf) - 5
    other("part = handle.open()", handle=buf[start:stop].ipc_handle())
    assert_same(other("part.to_host()"), data[start:stop])
    other("part.fill(7); part.stream.synchronize()")
    data[start:stop] = 7
    assert_same(buf.to_host(), data)


class TestWhatCanBeShared:
    @pytest.mark.parametrize("count", [100, 3 * MIB])
    def test_a_slice_from_any_pool(self, other, any_pool, count):
        before = cm.DeviceBuffer.zeros(1000, pool=any_pool)
        check_both_ways(other, cm.DeviceBuffer(count, "int16", pool=any_pool))
        assert values(before) == {0}

    def test_the_default_pool(self, other):
        check_both_ways(other, cm.DeviceBuffer((50, 3), "float32"))

    def test_a_debug_pool(self, other):
        with cm.MemPool(debug=True) as pool:
            buf = pool.allocate(1000)
            check_both_ways(other, buf)
            pool.check()

    def test_a_stitched_block(self, other, pool):
        buf, _between = stitched(pool)
        check_both_ways(other, buf)
        assert_same(other("handle.open().to_host()", handle=buf.ipc_handle()), buf.to_host())

    def test_unpooled_memory(self, other):
        check_both_ways(other, cm.DeviceBuffer.unpooled(1000))

    def test_adopted_memory(self, other, cuda):
        check_both_ways(other, cm.DeviceBuffer.adopt(cuda.alloc(1000), 1000))

    def test_part_of_another_librarys_allocation(self, other, cuda):
        whole = cm.DeviceBuffer.adopt(cuda.alloc(4096), 4096)
        check_both_ways(other, cm.DeviceBuffer.from_ptr(whole.ptr + 100, 1000, owner=whole))

    def test_a_pools_memory_under_another_name(self, other, any_pool):
        check_both_ways(other, cm.asbuffer(Foreign.over(any_pool.allocate(5 * MIB)[1000:])))

    def test_a_stitched_block_under_another_name(self, other, pool):
        buf, _between = stitched(pool)
        check_both_ways(other, cm.asbuffer(Foreign.over(buf)))

    @pytest.mark.gpu
    def test_a_cupy_array(self, other):
        cupy = pytest.importorskip("cupy")
        check_both_ways(other, cm.asbuffer(cupy.empty(2000, "int32")[500:]))

    def test_every_dtype(self, other):
        for dtype in DTYPES:
            data = sample((4, 3), dtype)
            buf = cm.DeviceBuffer.from_host(data)
            assert_same(other("handle.open().to_host()", handle=buf[1:].ipc_handle()), data[1:])

    @pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
    def test_no_dimensions_or_no_items(self, other, shape):
        buf = cm.DeviceBuffer.full(shape, 5, "int32")
        seen = other("handle.open().to_host()", handle=buf.ipc_handle())
        assert_same(seen, np.full(shape, 5, "int32"))

    def test_a_read_only_view_stays_so(self, other):
        buf = cm.DeviceBuffer.full(10, 3, "uint8")
        handle = buf.as_readonly().ipc_handle()
        other("buf = handle.open()", handle=handle)
        with pytest.raises(ValueError, match="read-only"):
            other("buf.zero()")
        assert handle.open().readonly and other("buf.ipc_handle()").readonly
        assert values(other("buf.to_host()")) == {3}

    def test_more_pages_than_the_importer_may_open_files(self, other, pool):
        buf = pool.allocate(200 * MIB)  # a hundred pages
        buf[-1:].fill(9)
        limit = """
            import resource
            before = resource.getrlimit(resource.RLIMIT_NOFILE)
            room = len(os.listdir("/proc/self/fd")) + 48
            resource.setrlimit(resource.RLIMIT_NOFILE, (room, before[1]))
            try:
                buf = handle.open()
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, before)
        """
        other("cm.DeviceBuffer.zeros(1).to_host()")
        other(limit, handle=buf.ipc_handle())
        assert values(other("buf[-1:].to_host()")) == {9}

    def test_an_import_can_be_passed_on(self, other, any_pool):
        other("mine = cm.DeviceBuffer.from_host(np.arange(100))")
        first = other("mine[10:50].ipc_handle()").open()
        second = cm.asbuffer(Foreign.over(first[20:]))
        assert other("handle.open().ptr - mine.ptr", handle=second.ipc_handle()) == 30 * 8
        assert second.ipc_handle().open().to_host().tolist() == list(range(30, 50))


class TestWhatCannot:
    def test_managed_memory(self):
        with pytest.raises(cm.NotSupportedError, match="managed"):
            cm.ManagedBuffer(100).ipc_handle()

    def test_host_memory(self):
        pin = cm.PinnedHostBuffer(100, mapped=True)
        with pytest.raises(cm.NotSupportedError, match="host memory"):
            cm.DeviceBuffer.from_ptr(pin.device_ptr, 100, owner=pin).ipc_handle()

    def test_another_librarys_pages(self, scope):
        address = scope.mapping(scope.reservation(2 * MIB), 2 * MIB, scope.page(2 * MIB))
        with pytest.raises(cm.NotSupportedError, match=r"another library.*copy\(\)"):
            cm.DeviceBuffer.from_ptr(address, 100).ipc_handle()

    def test_more_than_was_allocated(self, scope):
        with pytest.raises(cm.NotSupportedError, match="not inside one"):
            cm.DeviceBuffer.from_ptr(scope.memory(2 * MIB), 3 * MIB).ipc_handle()

    def test_a_driver_pool_without_descriptors(self):
        with cm.DriverMemPool() as pool, pytest.raises(cm.NotSupportedError, match="handle_type"):
            pool.allocate(100).ipc_handle()

    def test_a_closed_buffer(self):
        buf = cm.DeviceBuffer(10)
        buf.close()
        for closed in (buf, cm.DeviceBuffer.__new__(cm.DeviceBuffer)):
            with pytest.raises(ValueError, match="closed"):
                closed.ipc_handle()

    def test_a_sleeping_pool_until_it_wakes(self, other, pool):
        buf = cm.DeviceBuffer.full(10, 4, "uint8", pool=pool)
        handle = buf.ipc_handle()
        pool.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            buf.ipc_handle()
        with pytest.raises(RuntimeError, match="asleep"):
            other("handle.open()", handle=handle)
        pool.wake()
        assert values(other("handle.open().to_host()")) == {4}

    def test_a_buffer_whose_stream_is_being_captured(self, cuda):
        stream = cm.Stream()
        buf = cm.DeviceBuffer(10, stream=stream)
        with cuda.capture(stream.handle) as graph, pytest.raises(cm.CudaError, match="captured"):
            buf.ipc_handle()
        graph.destroy()

    @pytest.mark.sim
    def test_pages_where_the_system_refuses_descriptors(self, pool):
        with cm.testing.fail("cuMemCreate", error="not_permitted") as fault:
            buf = cm.DeviceBuffer.full(5 * MIB, 1, "uint8", pool=pool)
        assert (fault.count, values(buf)) == (1, {1})
        with pytest.raises(cm.NotSupportedError, match="backing='slabs'"):
            buf.ipc_handle()


class TestOrder:
    @pytest.mark.parametrize("how", ["own stream", "another stream", "recorded stream"])
    def test_work_queued_before_the_handle_is_seen(self, other, cuda, how):
        stream = cm.Stream()
        buf = cm.DeviceBuffer.zeros(100, stream=stream if how == "own stream" else None)
        buf.ipc_handle()
        with held_briefly(stream) as released:
            if how == "another stream":
                buf.fill(6, stream=stream)
            else:
                cuda.memset(buf.ptr, 6, 100, stream.handle)
            if how == "recorded stream":
                buf.record_stream(stream)
            handle = buf.ipc_handle()
            assert released.is_set()
        assert values(other("handle.open().to_host()", handle=handle)) == {6}

    def test_an_event_orders_later_work(self, other):
        buf, event = cm.DeviceBuffer.zeros(100), cm.Event(interprocess=True)
        other("buf, event = a.open(), b.open()", a=buf.ipc_handle(), b=event.ipc_handle())
        buf.fill(8)
        event.record(buf.stream)
        other("buf.stream.wait(event)")
        assert values(other("buf.to_host()")) == {8}

    def test_handles_of_one_buffer_open_at_one_address(self, other, any_pool):
        buf = cm.DeviceBuffer.zeros(9 * MIB, pool=any_pool)
        handles = [part.ipc_handle() for part in (buf[5 * MIB : 6 * MIB], buf, buf)]
        other("part, whole, again = [handle.open() for handle in handles]", handles=handles)
        assert other("part.ptr - whole.ptr, again.ptr - whole.ptr") == (5 * MIB, 0)
        other("part.fill(1, stream=cm.Stream()); part.close(); again.close()")
        assert other("int(whole.to_host().sum())") == MIB

    def test_neighbours_close_independently(self, other, any_pool):
        bufs = [cm.DeviceBuffer.full(100, n, "uint8", pool=any_pool) for n in (1, 2)]
        alias = cm.asbuffer(Foreign.over(bufs[1]))
        other("bufs = [h.open() for h in hs]", hs=[b.ipc_handle() for b in (*bufs, alias)])
        other("del bufs[:2]; cm.Device().synchronize()")
        assert values(other("bufs[0].to_host()")) == {2}

    def test_the_stream_given_is_the_buffers_own(self, other):
        buf, stream = cm.DeviceBuffer(10), cm.Stream()
        other("stream = cm.Stream()", handle=buf.ipc_handle())
        assert other("handle.open(stream=stream).stream == stream")
        assert buf.ipc_handle().open(stream=stream).stream == stream

    def test_sharing_waits_for_the_oldest_of_very_many_recorded_streams(self, cuda, pool):
        streams, buf = new_streams(20), cm.DeviceBuffer.zeros(KIB, pool=pool)
        buf.ipc_handle()
        with held_briefly(streams[0]) as released:
            cuda.memset(buf.ptr, 1, KIB, streams[0].handle)
            for stream in streams:
                buf.record_stream(stream)
            buf.ipc_handle()
            assert released.is_set()


class TestLifetime:
    def test_an_import_holds_the_memory_until_it_is_gone(self, other, any_pool):
        buf = cm.DeviceBuffer.full(MIB, 1, "uint8", pool=any_pool)
        other("buf = handle.open()[1:]", handle=buf.ipc_handle())
        buf.close()
        cm.DeviceBuffer.full(MIB, 2, "uint8", pool=any_pool).to_host()
        any_pool.trim_to(0)
        assert values(other("buf.to_host()")) == {1}
        assert any_pool.stats().allocations == 1
        other("del buf; cm.Device().synchronize()")
        assert is_empty(any_pool)

    def test_and_until_its_queued_work_is_over(self, other, any_pool):
        buf = cm.DeviceBuffer.zeros(100, pool=any_pool)
        other("stream = cm.Stream(); buf = handle.open()", handle=buf.ipc_handle())
        other("""
            buf.fill(4, stream=stream)  # on a GPU, a first fill waits for held streams
            hold = cm.testing.hold(stream)
            hold.__enter__()
            buf.fill(5, stream=stream)
            buf.close()
        """)
        try:
            assert not other("stream.query()") and leases() == 1
        finally:
            other("hold.__exit__(None, None, None); cm.Device().synchronize()")
        assert eventually(lambda: leases() == 0)
        assert values(buf) == {5}

    def test_an_import_in_a_cycle_is_released_by_the_collector(self, other, pool):
        buf = pool.allocate(100)
        other("cycle = [handle.open()]; cycle.append(cycle)", handle=buf.ipc_handle())
        del buf
        other("import gc; del cycle; gc.collect(); cm.Device().synchronize()")
        assert is_empty(pool)

    def test_many_imports_cost_one_descriptor(self, other, pool):
        bufs = [pool.allocate(100, backing="slabs") for _ in range(600)]
        other("first = handles[0].open()", handles=[buf.ipc_handle() for buf in bufs])
        count = "len(os.listdir('/proc/self/fd'))"
        before = other(count)
        other("rest = [handle.open() for handle in handles[1:]]")
        assert (other(count), leases()) == (before, 600)
        other("del rest")
        assert eventually(lambda: other("cm.Device().synchronize()") or leases() == 1)

    @pytest.mark.parametrize("how", ["dropped", "closed"])
    def test_a_handle_does_not_outlive_its_buffer(self, other, pool, how):
        buf = pool.allocate(100)
        handle, address = buf.ipc_handle(), buf.ptr
        if how == "closed":
            buf.close()
        else:
            del buf
        successor = pool.allocate(100)
        assert successor.ptr == address
        with pytest.raises(ValueError, match="is gone"):
            other("handle.open()", handle=handle)
        with pytest.raises(ValueError, match="is gone"):
            handle.open()

    def test_any_view_keeps_it_valid(self, other):
        buf = cm.DeviceBuffer.from_host(np.arange(10))
        handle, _view = buf[:3].ipc_handle(), buf[8:]
        buf.close()
        assert other("handle.open().to_host().tolist()", handle=handle) == [0, 1, 2]
        assert handle.open().to_host().tolist() == [0, 1, 2]
        assert buf.closed

    def test_a_pool_cannot_sleep_under_an_importer(self, other, pool):
        buf = cm.DeviceBuffer.zeros(100, pool=pool)
        other("buf = handle.open()", handle=buf.ipc_handle())
        with pytest.raises(RuntimeError, match="another process"):
            pool.sleep()
        other("buf.fill(2); del buf; cm.Device().synchronize()")
        assert eventually(lambda: leases() == 0) and values(buf) == {2}
        pool.sleep()
        assert pool.asleep

    def test_a_pool_can_sleep_as_soon_as_the_importer_has_let_go(self, other, pool):
        buffers = [cm.DeviceBuffer.zeros(100, pool=pool) for _ in range(100)]
        other("held = [h.open() for h in handles]", handles=[buf.ipc_handle() for buf in buffers])
        other("del held; cm.Device().synchronize()")
        pool.sleep()
        assert pool.asleep

    def test_a_shared_allocation_cannot_be_detached(self, other):
        buf = cm.DeviceBuffer.unpooled(100)
        other("buf = handle.open()", handle=buf.ipc_handle())
        with pytest.raises(ValueError, match="cannot be detached"):
            buf.detach()

    def test_a_killed_process_frees_what_it_held_and_its_pages_live_on(self, pool):
        with Peer() as doomed:
            mine = pool.allocate(100)
            doomed("held = handle.open()", handle=mine.ipc_handle())
            del mine
            doomed("buf = cm.DeviceBuffer.full(100, 3, 'uint8', pool=cm.MemPool(backing='pages'))")
            handle = doomed("buf.ipc_handle()")
            theirs = handle.open()
            doomed.kill()
        assert is_empty(pool)
        assert values(theirs) == {3}
        for _ in ("through the old connection", "through a new one"):
            with pytest.raises(ConnectionError, match="has exited"):
                handle.open()
            theirs.close()
            gc.collect()
            cm.Device().synchronize()


class TestHandle:
    def test_in_the_exporter_it_opens_as_a_view(self, pool):
        buf = cm.DeviceBuffer.zeros((4, 2), "int32", pool=pool)
        view = pickle.loads(pickle.dumps(buf[1:3].ipc_handle())).open()
        assert (view.ptr, view.shape, view.pool) == (buf.ptr + 8, (2, 2), pool)
        buf.close()
        assert values(view) == {0}

    def test_is_a_small_value_that_keeps_its_token_to_itself(self):
        buf = cm.DeviceBuffer((MIB, 2), "float32")
        handle = buf.ipc_handle()
        assert isinstance(handle, cm.IpcHandle) and len(pickle.dumps(handle)) < 400
        assert {handle} == {copy.deepcopy(handle), buf.ipc_handle()} != {buf[1:].ipc_handle()}
        assert (handle.shape, handle.dtype, handle.nbytes) == (buf.shape, buf.dtype, buf.nbytes)
        assert repr(handle) == f"<IpcHandle (1048576, 2) float32 on GPU-{buf.device.uuid}>"

    def test_comes_only_from_a_buffer(self):
        with pytest.raises(TypeError, match="ipc_handle"):
            cm.IpcHandle()

    def test_another_format_or_an_unseen_gpu_is_named(self):
        restore, (version, uuid, *rest) = cm.DeviceBuffer(0).ipc_handle().__reduce__()
        with pytest.raises(ValueError, match="format 2"):
            restore(version + 1, uuid, *rest)
        with pytest.raises(ValueError, match="GPU-0000.*CUDA_VISIBLE_DEVICES"):
            restore(version, "0000", *rest).open()

    @pytest.mark.parametrize(
        ("options", "error"),
        [({"timeout": 0}, ValueError), ({"timeout": "1"}, TypeError), ({"stream": ""}, TypeError)],
    )
    def test_bad_arguments_are_named(self, options, error):
        buf = cm.DeviceBuffer(1)
        with pytest.raises(error, match=next(iter(options))):
            buf.ipc_handle().open(**options)


def test_the_example_runs():
    done = run_python(EXAMPLE)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert "[0, 1, 2, 30, 40, 50, 60, 7, 8, 9]" in done.stdout

"""A pool during another library's graph capture, and while that graph can be replayed."""

import contextlib
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FREE_THREADED, MIB, rawcuda
from support.driver import RawMemory

import cudamem as cm

MARK = 256
SIZE = 8 * MIB
MODES = {"global": rawcuda.GLOBAL, "local": rawcuda.THREAD_LOCAL, "relaxed": rawcuda.RELAXED}


class Theirs:
    """Another library's stream object."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


class Capturer:
    """The other library. `stream` is its stream, as it is passed to cudamem."""

    def __init__(self, own, kind, mode):
        self.cuda, self.mode, self.graphs = rawcuda.driver(), mode, []
        self.result = own.memory(MARK)
        self.stream = cm.Stream() if kind == "ours" else Theirs(own.stream(kind == "blocking"))
        self.handle = self.stream.handle
        if kind == "bare":
            self.stream = self.handle
        own.callback(self.destroy)

    @contextlib.contextmanager
    def capture(self):
        with self.cuda.capture(self.handle, self.mode) as graph:
            self.graphs.append(graph)
            yield

    def compute(self, scratch, value):
        """Produces `value` by way of both ends of `scratch`."""
        last = scratch.ptr + scratch.nbytes - MARK
        self.cuda.memset(scratch.ptr, value, MARK, self.handle)
        self.cuda.copy(last, scratch.ptr, MARK, self.handle)
        self.cuda.copy(self.result, last, MARK, self.handle)

    def replay(self, index=-1):
        self.cuda.memset(self.result, 0, MARK, self.handle)
        self.graphs[index].launch(self.handle)
        return set(self.cuda.download(self.result, MARK, self.handle))

    def destroy(self):
        for graph in self.graphs:
            graph.destroy()


@pytest.fixture(params=["pages", "slabs"])
def pool(request):
    with cm.MemPool(backing=request.param) as made:
        made._audit(always=True)
        yield made
        made._audit()


@pytest.fixture(params=["ours", "object", "bare", "blocking"])
def library(request, own):
    """In global mode, which forbids the most."""
    return Capturer(own, request.param, rawcuda.GLOBAL)


def replay_among_sentinels(library, pool):
    """Fills all that the pool will hand out, replays, and returns the graph's result."""
    cm.Device().synchronize()
    count = pool.stats().reserved_current // SIZE + 1
    sentinels = [pool.allocate(SIZE, s) for s in (library.stream, None) for _ in range(count)]
    ends = [end for buf in sentinels for end in (buf[:MARK], buf[-MARK:])]
    for end in ends:
        end.memset(255)
    cm.Device().synchronize()
    result = library.replay()
    assert all((end.to_host() == 255).all() for end in ends)
    return result


def drains(pool):
    """Whether the pool can return everything. The driver tells of a graph's end in its own time."""
    for _ in range(200):
        cm.Device().synchronize()
        pool.trim_to(0)
        if pool.stats().reserved_current == 0:
            return True
        time.sleep(0.01)
    return False


class TestReplays:
    @pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
    def test_a_temporary_belongs_to_the_graph_until_it_is_gone(self, library, pool, mode):
        library.mode = mode
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 1)
        pool.trim_to(0)
        assert replay_among_sentinels(library, pool) == {1}
        library.destroy()
        assert drains(pool)

    def test_so_does_a_buffer_that_is_freed_after_the_capture(self, library, pool):
        with library.capture():
            scratch = pool.allocate(SIZE, library.stream)
            library.compute(scratch, 2)
        del scratch
        assert replay_among_sentinels(library, pool) == {2}

    def test_so_does_an_older_buffer_that_is_freed_during_it(self, library, pool):
        scratch = pool.allocate(SIZE, library.stream)
        with library.capture():
            if isinstance(library.stream, int):  # a bare handle cannot be asked at the free
                scratch.record_stream(library.stream)
            library.compute(scratch, 3)
            del scratch
        assert replay_among_sentinels(library, pool) == {3}

    def test_so_does_another_streams_buffer_that_cudamem_wrote_in_it(self, library, pool):
        scratch = pool.allocate(SIZE)
        cm.Device().synchronize()
        with library.capture():
            scratch[:MARK].memset(4, library.stream)
            library.cuda.copy(library.result, scratch.ptr, MARK, library.handle)
        del scratch
        assert replay_among_sentinels(library, pool) == {4}

    def test_the_executable_alone_keeps_the_memory(self, library, pool):
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 5)
        library.replay()
        (graph,) = library.graphs
        library.cuda.call("cuGraphDestroy", graph.handle)
        graph.handle = None
        assert replay_among_sentinels(library, pool) == {5}

    def test_temporaries_of_one_capture_share_memory(self, library, pool):
        with library.capture():
            for value in range(50):
                library.compute(pool.allocate(SIZE, library.stream), value)
        assert library.replay() == {49}
        assert pool.stats().reserved_high <= 2 * SIZE

    def test_two_graphs_do_not(self, library, pool):
        addresses = set()
        for value in (6, 7):
            with library.capture(), pool.allocate(SIZE, library.stream) as scratch:
                library.compute(scratch, value)
                addresses.add(scratch.ptr)
        assert len(addresses) == 2
        assert (library.replay(0), library.replay(1)) == ({6}, {7})

    def test_a_graph_does_not_keep_the_rest_of_the_cache(self, library, pool):
        pool.max_size = 8 * SIZE
        pool.allocate(8 * SIZE).close()
        cm.Device().synchronize()
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 8)
        assert pool.allocate(7 * SIZE).nbytes == 7 * SIZE

    def test_a_graph_outlives_the_pool(self, library):
        with library.capture(), cm.MemPool() as pool:
            library.compute(pool.allocate(SIZE, library.stream), 9)
        del pool
        cm.Device().synchronize()
        assert library.replay() == {9}

    def test_scattered_pages_serve_a_capture(self, library):
        with cm.MemPool(max_size=8 * SIZE) as pool:
            buffers = [pool.allocate(SIZE) for _ in range(8)]
            del buffers[::2]
            cm.Device().synchronize()
            with library.capture():
                library.compute(pool.allocate(4 * SIZE, library.stream), 10)
            pool.max_size = None
            pool.trim_to(0)
            assert replay_among_sentinels(library, pool) == {10}

    def test_memory_that_the_stream_freed_just_before_serves_its_capture(self, library, pool):
        pool.max_size = SIZE
        library.compute(pool.allocate(SIZE, library.stream), 0)  # the usual warm-up run
        library.cuda.synchronize(library.handle)
        if not isinstance(library.stream, cm.Stream):
            # A bare handle may be a dead stream's, so the pool must see that work finish.
            cm.Device().synchronize()
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 11)
        assert library.replay() == {11}

    def test_an_abandoned_capture_keeps_nothing(self, library, pool):
        with pytest.raises(KeyError), library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 12)
            raise KeyError
        assert drains(pool)

    def test_a_ruined_capture_keeps_nothing(self, library, pool):
        with pytest.raises(rawcuda.DriverError), library.capture():
            scratch = pool.allocate(SIZE, library.stream)
            library.cuda.status("cuStreamQuery", library.handle)
            del scratch
        assert drains(pool)


def grow_elsewhere(pool, stream):
    pool.allocate(8 * SIZE, stream)


def grow_in_a_thread(pool, stream):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(grow_elsewhere, pool, stream).result()


def trim(pool, stream):
    pool.trim_to(0)


def run_out(pool, stream):
    pool.max_size = 8 * SIZE
    with contextlib.suppress(cm.OutOfMemoryError):
        pool.allocate(7 * SIZE, stream)
    pool.max_size = None


def drop_another_pool(pool, stream):
    cm.MemPool(backing=pool.backing, initial_size=SIZE).report()


def pin_memory(pool, stream):
    cm.PinnedHostBuffer(3 * MIB).close()
    cm.pinned_pool().trim_to(0)


def try_to_sleep(pool, stream):
    with pytest.raises(cm.CudaError, match="(?i)capture"):
        pool.sleep()


class TestTheCaptureSurvives:
    @pytest.mark.parametrize(
        "disturb",
        [
            grow_elsewhere,
            grow_in_a_thread,
            trim,
            run_out,
            drop_another_pool,
            pin_memory,
            try_to_sleep,
        ],
    )
    @pytest.mark.parametrize("kind", ["ours", "blocking"])
    def test_whatever_else_the_pool_is_asked(self, own, pool, kind, disturb):
        library, other = Capturer(own, kind, rawcuda.GLOBAL), cm.Stream()
        # One freed block of each sort whose fate only a question to the driver can settle.
        freed = [pool.allocate(SIZE, s) for s in (None, library.stream, other, own.stream(), None)]
        assert freed[-1].__cuda_array_interface__
        freed.clear()
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 1)
            disturb(pool, other)
        assert replay_among_sentinels(library, pool) == {1}

    @pytest.mark.parametrize("disturb", [grow_elsewhere, grow_in_a_thread, trim, drop_another_pool])
    def test_even_if_cudamem_has_never_seen_its_stream(self, own, pool, disturb):
        library, other = Capturer(own, "bare", rawcuda.GLOBAL), cm.Stream()
        scratch = pool.allocate(SIZE)
        pool.allocate(SIZE, other).close()
        with library.capture():
            library.compute(scratch, 2)
            disturb(pool, other)
        assert library.replay() == {2}

    def test_freeing_exported_memory(self, library, pool):
        scratch = pool.allocate(SIZE)
        assert scratch.__cuda_array_interface__
        with library.capture():
            pool.allocate(MARK, library.stream)
            library.compute(scratch, 3)
            del scratch
            pool.allocate(4 * SIZE, library.stream)
        assert replay_among_sentinels(library, pool) == {3}

    @pytest.mark.parametrize("disturb", [grow_elsewhere, grow_in_a_thread, trim])
    def test_letting_go_of_an_owner_that_frees_its_memory(self, cuda, library, pool, disturb):
        other, owner = cm.Stream(), RawMemory(cuda)
        freed = owner.freed
        with cm.testing.hold(other):
            cm.DeviceBuffer.from_ptr(owner.ptr, MARK, owner=owner, stream=other).memset(0)
            del owner
        cuda.synchronize()
        assert not freed
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 5)
            disturb(pool, other)
        if FREE_THREADED:  # there, an owner outlasts the capture
            other.synchronize()
        assert freed == [rawcuda.Status.SUCCESS]
        assert library.replay() == {5}

    def test_letting_go_of_a_borrowed_pools_owner(self, cuda, library):
        other, owner, lender = cm.Stream(), RawMemory(cuda), cm.DriverMemPool()
        freed = owner.freed
        with cm.testing.hold(other), cm.DriverMemPool.borrow(lender.handle, owner) as borrowed:
            borrowed.allocate(MARK, other).zero()
        del owner, borrowed
        assert not freed
        with library.capture():
            other.synchronize()
        assert freed == [rawcuda.Status.SUCCESS]
        lender.close()

    def test_collecting_garbage_that_frees_memory(self, cuda, library, pool):
        other, owner = cm.Stream(), RawMemory(cuda)
        owner.cycle, freed = owner, owner.freed
        blocker = pool.allocate(2 * SIZE, other)
        gc.collect()  # so that only a full collection finds it
        del owner
        with library.capture():
            library.compute(pool.allocate(SIZE, library.stream), 6)
            run_out(pool, other)
        del blocker
        assert freed == [rawcuda.Status.SUCCESS]
        assert library.replay() == {6}

    def test_a_debug_pool(self, library):
        with cm.MemPool(debug=True) as pool:
            older = pool.allocate(MARK, cm.Stream())
            with library.capture():
                library.compute(pool.allocate(MIB, library.stream), 4)
                del older
            assert library.replay() == {4}
            library.destroy()
            assert drains(pool)


@pytest.mark.gpu
def test_cupys_capture(pool):
    cupy = pytest.importorskip("cupy")
    stream, count = cupy.cuda.Stream(non_blocking=True), SIZE // 4

    def step():
        scratch = cupy.from_dlpack(cm.DeviceBuffer(count, "float32", stream=stream, pool=pool))
        cupy.add(source, source, out=scratch)
        cupy.add(scratch, source, out=result)

    with stream:
        source, result = cupy.ones(count, "float32"), cupy.zeros(count, "float32")
        step()  # compiles the kernel
        stream.synchronize()
        pool.trim_to(0)
        stream.begin_capture()
        try:
            step()
        finally:
            graph = stream.end_capture()
        sentinels = [cm.DeviceBuffer.zeros(SIZE, stream=s, pool=pool) for s in (stream, None) * 2]
        source.fill(2)
        graph.launch(stream)
        assert (result.get() == 6).all()
    assert not any(buf.to_host().any() for buf in sentinels)
    del graph, sentinels
    assert drains(pool)

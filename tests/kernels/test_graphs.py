"""Capturing graphs, and the order and lifetimes of their replays."""

import contextlib
import gc
import pickle
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import KIB, MIB, run_script
from support.buffers import (
    Foreign,
    StreamOwner,
    finishes,
    held_briefly,
    is_stuck,
    new_streams,
    settle,
    values,
)
from support.kernels import ONE, eventually, pointer_kernel

import cudamem as cm

MODES = ["global", "thread_local", "relaxed"]


@pytest.fixture
def stream():
    return cm.Stream()


def copying(stream, source, target):
    """A graph of one copy, which has run once: on a GPU, a first launch may wait for holds."""
    with cm.Graph.capture(stream) as graph:
        target.copy_from_async(source, stream)
    graph.launch()
    settle()
    return graph


def is_usable(stream):
    return not stream.is_capturing and values(cm.DeviceBuffer.full(4, 3, stream=stream)) == {3}


def is_empty(pool):
    pool.trim_to(0)
    return pool.stats().reserved_current == 0


class TestCapture:
    @pytest.mark.parametrize("mode", MODES)
    def test_work_runs_at_each_replay_and_not_before(self, stream, mode):
        source, result = cm.DeviceBuffer.zeros(64), cm.PinnedHostBuffer.zeros(64)
        with cm.Graph.capture(stream, mode) as graph:
            assert graph.is_capturing
            assert stream.is_capturing
            source[:1].fill(9, stream)
            source.copy(stream).copy_to_async(result)
        assert not graph.is_capturing
        assert values(source) == values(result) == {0}
        for value in (1, 2):
            source.fill(value)
            graph.launch()
            assert result.numpy().tolist() == [9] + [value] * 63

    @pytest.mark.parametrize("wrap", [int, StreamOwner])
    def test_another_librarys_stream(self, scope, wrap):
        theirs, buf = wrap(scope.stream()), cm.DeviceBuffer.zeros(8)
        with cm.Graph.capture(theirs) as graph:
            buf.fill(4, theirs)
        graph.launch()
        assert values(buf) == {4}

    def test_a_forks_work_is_ordered_too(self, stream):
        buf, other = cm.DeviceBuffer.zeros(64), cm.Stream()
        with cm.Graph.capture(stream) as graph, stream.fork() as fork:
            buf[:32].fill(1, stream)
            buf[16:].fill(2, fork)
            stream.wait(fork)
        graph.launch(other)
        assert buf[32:].to_host().tolist() == [2] * 32
        assert buf.to_host().tolist() == [1] * 16 + [2] * 48

    def test_temporaries_share_their_memory(self, stream, pool):
        with cm.Graph.capture(stream):
            for _ in range(20):
                pool.allocate(MIB, stream).zero()
        assert pool.stats().used_high == MIB

    def test_an_exception_leaves_the_stream_usable_and_nothing_reserved(self, stream, pool):
        kernel, fork = pointer_kernel(1), cm.Stream()
        with pytest.raises(KeyError, match="mine"), cm.Graph.capture(stream) as graph:
            kernel.launch(ONE, pool.allocate(MIB, stream))
            fork.wait(stream)
            kernel.launch(ONE, None, stream=fork)
            raise KeyError("mine")
        assert is_usable(stream)
        assert is_usable(fork)
        assert eventually(lambda: is_empty(pool))
        with pytest.raises(ValueError, match="closed"):
            graph.launch()

    def test_what_cannot_be_captured_raises_and_the_capture_goes_on(self, stream):
        buf = cm.DeviceBuffer.zeros(8, stream=stream)
        other = copying(stream, buf, buf.copy())
        with cm.Graph.capture(stream) as graph:
            for call, why in [
                (buf.to_host, "blocking copy cannot be captured"),
                (lambda: buf.copy_from_async(np.zeros(8, "u1")), "not pinned"),
                (stream.synchronize, "CAPTURE_UNSUPPORTED"),
                (cm.Device().synchronize, "CAPTURE_UNSUPPORTED"),
                (other.launch, "a graph inside a capture"),
            ]:
                with pytest.raises(cm.CudaError, match=why):
                    call()
            with pytest.raises(ValueError, match="do not nest"), cm.Graph.capture(stream):
                pass
            with pytest.raises(ValueError, match="still being captured"):
                graph.launch()
            buf.fill(5)
        graph.launch()
        assert values(buf) == {5}

    @pytest.mark.parametrize("legacy", [None, 0, 1])
    def test_the_legacy_stream_is_refused(self, legacy):
        with pytest.raises(ValueError, match="legacy default stream"), cm.Graph.capture(legacy):
            pass

    def test_a_fork_must_be_joined(self, stream):
        buf, fork = cm.DeviceBuffer(8), cm.Stream()
        with pytest.raises(cm.CudaError, match=r"stream.wait\(fork\)"), cm.Graph.capture(stream):
            fork.wait(stream)
            buf.zero(fork)
        assert is_usable(stream)
        assert is_usable(fork)

    @pytest.mark.parametrize("mode", MODES)
    def test_the_mode_says_whose_unsafe_calls_ruin_it(self, stream, cuda, mode):
        event = cm.Stream().record()

        def unsafe():
            cuda.make_current()
            return cuda.status("cuEventQuery", event.handle)

        def survives(call):
            try:
                with cm.Graph.capture(stream, mode):
                    call()
            except cm.CudaError as error:
                assert "ruined" in str(error)
                return False
            return True

        with ThreadPoolExecutor(1) as thread:
            assert survives(lambda: thread.submit(unsafe).result()) == (mode != "global")
        assert survives(unsafe) == (mode == "relaxed")
        assert is_usable(stream)

    def test_closing_inside_the_block(self, stream):
        buf = cm.DeviceBuffer.zeros(8)
        with cm.Graph.capture(stream) as graph:
            buf.fill(1, stream)
            graph.close()
        assert repr(graph) == "<Graph closed>"
        with cm.Graph.capture(stream) as graph:
            buf.fill(2, stream)
            stream.close()
        graph.launch()
        assert values(buf) == {2}

    def test_dropping_a_graph_and_a_module_does_not_ruin_another_capture(self, stream, pool):
        buf = cm.DeviceBuffer.zeros(8)
        things = [copying(cm.Stream(), pool.allocate(8), pool.allocate(8)), pointer_kernel(0)]
        with cm.Graph.capture(stream, "global") as graph:
            things.clear()
            buf.fill(1, stream)
        graph.launch()
        assert values(buf) == {1}
        assert eventually(lambda: is_empty(pool))

    def test_another_threads_fences_never_ruin_its_start(self, stream, pool):
        done, buf = threading.Event(), cm.DeviceBuffer.zeros(8)

        def export_and_drop():
            while not done.is_set():
                assert pool.allocate(8, other).__cuda_array_interface__
                pool.trim_to(0)

        other = cm.Stream()
        with ThreadPoolExecutor(1) as thread:
            churning = thread.submit(export_and_drop)
            try:
                for _ in range(500):
                    with cm.Graph.capture(stream) as graph:
                        buf.fill(1, stream)
            finally:
                done.set()
        churning.result()
        graph.launch()
        assert values(buf) == {1}

    @pytest.mark.sim
    def test_after_the_first_none_makes_or_destroys_a_stream(self, stream):
        def capture():
            with cm.Graph.capture(stream):
                pass
            settle()
            return [n for name, n in cm.testing.calls().items() if re.match(making, name)]

        making = "cuStream(Create|Destroy)"
        assert capture() == capture()

    def test_is_a_resource(self, stream):
        with cm.Graph.capture(stream) as graph:
            assert "capturing" in repr(graph)
        with graph:
            graph.launch()
            assert (graph.stream, graph.device) == (stream, stream.device)
            assert hex(graph.handle) in repr(graph)
            with pytest.raises(TypeError, match="pickled"):
                pickle.dumps(graph)
        for closed in (graph, cm.Graph.__new__(cm.Graph)):
            closed.close()
            with pytest.raises(ValueError, match="closed"):
                closed.launch()
        with pytest.raises(TypeError, match="Graph.capture"):
            cm.Graph()
        with pytest.raises(ValueError, match="not a CaptureMode"):
            cm.Graph.capture(stream, "loose")

    @pytest.mark.sim
    @pytest.mark.parametrize(
        "function",
        [
            "cuStreamBeginCapture",
            "cuUserObjectCreate",
            "cuGraphInstantiateWithFlags",
            "cuGraphLaunch",
        ],
    )
    def test_a_driver_failure_raises_and_leaks_nothing(self, stream, pool, function):
        settle()
        before = cm.testing.handles()["graphs"]
        with cm.testing.fail(function), pytest.raises(cm.CudaError, match="UNKNOWN"):
            copying(stream, pool.allocate(8), pool.allocate(8))
        settle()
        assert is_usable(stream)
        assert is_empty(pool)
        assert cm.testing.handles()["graphs"] == before


class TestReplay:
    def test_follows_writes_to_its_input_and_reads_of_its_output(self, stream):
        source, target, seen = (cm.DeviceBuffer.zeros(64) for _ in range(3))
        graph, busy = copying(stream, source, target), cm.Stream()
        for work in (lambda: source.fill(1, busy), lambda: seen.copy_from(target, busy)):
            for _ in range(3):  # replays in a row on one stream take a faster path
                graph.launch()
            with cm.testing.hold(busy):
                work()
                graph.launch()
                assert is_stuck(stream)
            assert values(target) == {1}

    def test_later_work_follows_it_unless_both_only_read(self, stream):
        source, target, seen = (cm.DeviceBuffer.full(64, n, "uint8") for n in (1, 2, 3))
        graph, (reader, writer, user) = copying(stream, source, target), new_streams(3)
        for _ in range(3):
            graph.launch()
            stream.synchronize()
        with cm.testing.hold(stream):
            graph.launch()
            seen.copy_from(source, reader)
            source.fill(7, writer)
            seen.copy_from(target, user)
            assert finishes(reader)
            assert is_stuck(writer)
            assert is_stuck(user)
        assert values(seen) == {1}

    @pytest.mark.sim
    @pytest.mark.parametrize("dropped", [False, True])
    def test_follows_first_contents_on_another_stream(self, stream, dropped):
        fork, other = new_streams(2)
        target = cm.DeviceBuffer(64)
        with cm.testing.hold(fork):
            source = cm.DeviceBuffer.full(64, 6, "uint8", stream=fork)
            with cm.Graph.capture(stream) as graph:
                fork.wait(stream)
                target.copy_from(source, fork)
                stream.wait(fork)
            if dropped:
                source.close()
            graph.launch(other)
            assert is_stuck(other)
        assert values(target) == {6}

    def test_follows_a_read_of_an_output_that_was_made_inside_and_dropped(self, stream):
        source, seen, busy = cm.DeviceBuffer.full(64, 1), cm.DeviceBuffer(64, int), cm.Stream()
        with cm.Graph.capture(stream) as graph:
            output = source.copy(stream)
        graph.launch()
        source.fill(2)
        with cm.testing.hold(busy):
            seen.copy_from(output, busy)
            output.close()
            graph.launch()
            assert is_stuck(stream)
        assert values(seen) == {1}

    def test_an_export_inside_the_capture_counts_as_a_write(self, stream, cuda):
        buf = cm.DeviceBuffer.zeros(8, stream=stream)
        with cm.Graph.capture(stream) as graph:
            cuda.memset(buf.__cuda_array_interface__["data"][0], 8, 8, stream.handle)
        graph.launch(cm.Stream())
        assert values(buf) == {8}

    def test_dropping_everything_while_it_is_queued(self, stream, pool):
        source, target = cm.DeviceBuffer.full(MIB, 1, "uint8", pool=pool), cm.DeviceBuffer(MIB)
        graph = copying(stream, source, target)
        target.zero()
        pool.allocate(4 * MIB)
        with cm.testing.hold(stream):
            graph.launch()
            del graph, source
            sentinel = cm.DeviceBuffer.full(MIB, 2, "uint8", pool=pool)
            assert not stream.query()
        assert (values(target), values(sentinel)) == ({1}, {2})
        del sentinel
        assert eventually(lambda: is_empty(pool))

    def test_keeps_kernels_foreign_arrays_and_pinned_arrays(self, stream, scope):
        kernel, buf = pointer_kernel(1), cm.DeviceBuffer(8)
        array, pinned = Foreign(scope.memory(8), (8,)), cm.PinnedHostBuffer.zeros(8).numpy()
        pinned[:] = 5
        alive = [weakref.ref(array), weakref.ref(pinned)]
        with cm.Graph.capture(stream) as graph:
            kernel.launch(ONE, array, stream=stream)
            buf.copy_from_async(pinned, stream)
        del kernel, array, pinned
        settle()
        graph.launch()
        assert values(buf) == {5}
        assert all(thing() is not None for thing in alive)
        graph.close()
        assert eventually(lambda: all(thing() is None for thing in alive))

    def test_capturing_again_and_again_reuses_the_last_graphs_memory(self, stream, pool):
        pool.max_size = 24 * MIB
        for _ in range(20):
            with cm.Graph.capture(stream) as graph:
                pool.allocate(16 * MIB, stream).zero()
            graph.launch()
            graph.close()
            stream.synchronize()
        assert pool.stats().total_allocations == 20

    def test_one_that_is_dropped_inside_the_next_capture_gives_its_memory_back(self, stream, pool):
        pool.max_size = 40 * MIB
        for _ in range(20):
            with cm.Graph.capture(stream) as graph:  # this drops the last one
                pool.allocate(16 * MIB, stream).zero()
            graph.launch()
            stream.synchronize()
        assert pool.stats().total_allocations == 20

    @pytest.mark.parametrize("whose", ["ours", "discarded", "theirs"])
    def test_one_never_launched_leaves_a_busy_block_busy(self, stream, pool, cuda, whose):
        pool.max_size, other, result = 4 * MIB, cm.Stream(), cm.PinnedHostBuffer.zeros(8)
        busy = cm.DeviceBuffer.full(4 * MIB, 1, "uint8", stream=stream, pool=pool)
        copying(stream, cm.DeviceBuffer(8), cm.DeviceBuffer(8))  # the first capture makes a stream
        with held_briefly(stream, 0.3):
            busy[:8].copy_to_async(result)
            del busy
            capture = cuda.capture(stream.handle) if whose == "theirs" else cm.Graph.capture(stream)
            with contextlib.suppress(KeyError), capture as graph:
                pool.allocate(4 * MIB, stream).zero()
                if whose == "discarded":
                    raise KeyError
            graph.destroy() if whose == "theirs" else graph.close()
            with contextlib.suppress(cm.OutOfMemoryError):  # if the driver's word is late
                pool.allocate(4 * MIB, other).memset(3)
                other.synchronize()
        assert values(result.numpy()) == {1}
        assert eventually(lambda: is_empty(pool))

    @pytest.mark.sim
    def test_one_closed_in_anothers_capture_serves_a_later_shortage(self, stream, pool, cuda):
        pool.max_size, other = 4 * MIB, cm.Stream()
        with cm.Graph.capture(stream) as graph:
            pool.allocate(4 * MIB, stream).zero()
        assert graph.handle
        with cuda.capture(other.handle) as theirs:
            assert other.is_capturing
            graph.close()
        theirs.destroy()
        assert pool.allocate(4 * MIB).nbytes == pool.stats().used_high

    def test_memory_outlives_a_launch_that_was_made_with_the_handle(self, stream, pool, cuda):
        with cm.Graph.capture(stream) as graph:
            pool.allocate(MIB, stream).memset(1)
        graph.launch()
        settle()
        with cm.testing.hold(stream):
            cuda.call("cuGraphLaunch", graph.handle, stream.handle)
            graph.close()
            sentinels = [cm.DeviceBuffer.zeros(MIB, pool=pool) for _ in range(4)]
        settle()
        assert all(values(buf) == {0} for buf in sentinels)

    def test_one_in_a_cycle_is_collected(self, stream, pool):
        cycle = [copying(stream, pool.allocate(8), pool.allocate(8))]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert eventually(lambda: is_empty(pool))

    def test_a_sleeping_pool_is_refused(self, stream, pool):
        target = cm.DeviceBuffer(8)
        graph = copying(stream, cm.DeviceBuffer.full(8, 4, "uint8", pool=pool), target)
        target.zero()
        pool.sleep()
        with pytest.raises(Exception, match="asleep"):
            graph.launch()
        pool.wake()
        graph.launch()
        assert values(target) == {4}

    def test_from_many_threads_while_it_is_closed(self, stream):
        target = cm.DeviceBuffer(8)
        graph = copying(stream, cm.DeviceBuffer.full(8, 4, "uint8"), target)

        def replay(on):
            with pytest.raises(ValueError, match="Graph is closed"):
                for _ in range(50):
                    graph.launch(on)
                graph.close()
                graph.launch(on)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(replay, new_streams(4)))
        assert values(target) == {4}

    @pytest.mark.parametrize("when", ["inside", "after"])
    def test_a_replay_follows_outside_work_on_a_block_that_the_graph_owns(self, pool, when):
        stream, other = new_streams(2)
        result = cm.PinnedHostBuffer.zeros(KIB)

        def read_elsewhere(buf):
            buf.memset(7, other)
            buf.copy_to_async(result, other)

        with cm.testing.hold(other):
            with cm.Graph.capture(stream) as graph:
                temporary = cm.DeviceBuffer.zeros(KIB, stream=stream, pool=pool)
                if when == "inside":
                    read_elsewhere(temporary)
                del temporary
                kept = pool.allocate(KIB, stream)  # the graph is never told of it
            if when == "after":
                read_elsewhere(kept)
            del kept
            graph.launch()
            assert is_stuck(stream)
        assert values(result) == {7}

    @pytest.mark.sim
    @pytest.mark.parametrize(
        "made", ["DeviceBuffer.zeros", "DeviceBuffer.unpooled", "ManagedBuffer"]
    )
    def test_a_graph_refuses_to_replay_on_memory_that_another_device_lost(self, made):
        script = f"""
            stream, near, far = cm.Stream(0), cm.DeviceBuffer(8, device=0), cm.{made}(8, device=1)
            with cm.Graph.capture(stream) as graph:
                near.copy_from(far, stream)
            with cm.Graph.capture(stream) as local:
                near.memset(3, stream)
            graph.launch()
            stream.synchronize()
            cm.Device(1).reset()
            try:
                graph.launch()
            except cm.CudaError as error:
                print("reset" in str(error))
            local.launch()
            print(near.to_host()[0], cm.testing.races())
        """
        assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "True\n3 []\n"


@pytest.mark.parametrize("mode", MODES)
def test_a_capture_beside_a_loader_keeps_its_temporaries(stream, mode):
    rows = np.arange(64 * 1024).reshape(64, -1)
    kernel, source, result = pointer_kernel(1), cm.DeviceBuffer(MIB), cm.DeviceBuffer(MIB)
    turns = threading.Barrier(2, timeout=20)

    def load():
        with cm.data.Loader(rows, 8, stream=cm.Stream()) as loader:
            batches = []
            for batch in loader:
                turns.wait()
                batches.append(batch.to_host())
            return np.concatenate(batches)

    with ThreadPoolExecutor(1) as thread:
        loaded = thread.submit(load)
        turns.wait()
        with cm.Graph.capture(stream, mode) as graph:
            temporary = source
            for _ in range(7):
                temporary = temporary.copy(stream)
                kernel.launch(ONE, temporary)
                turns.wait()
            result.copy_from(temporary, stream)
            del temporary
        assert np.array_equal(loaded.result(), rows)
    sentinels = [cm.DeviceBuffer.full(MIB, 9, "uint8", stream=on) for on in (stream, None) * 4]
    for value in (1, 2):
        source.fill(value)
        graph.launch()
        assert values(result) == {value}
    assert all(values(sentinel) == {9} for sentinel in sentinels)

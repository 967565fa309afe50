"""What the simulator reports about unordered work, and what it lets pass."""

import ctypes
import mmap

import pytest
from support import rawcuda
from support.driver import PAGE, reports
from support.rawcuda import LEGACY_STREAM, Status

from cudamem.testing import races

pytestmark = pytest.mark.sim


def through_third_stream(cuda, own, first, second):
    third = own.stream()
    cuda.order(first, third)
    cuda.order(third, second)


def through_context_event(cuda, own, first, second):
    event = own.event()
    cuda.call("cuCtxRecordEvent", cuda.context, event)
    cuda.call("cuStreamWaitEvent", second, event, 0)


def through_queries(cuda, own, first, second):
    while cuda.status("cuStreamQuery", first) == Status.NOT_READY:
        pass


class TestRaces:
    @pytest.fixture
    def memory(self, own):
        return own.memory(4096)

    @pytest.fixture
    def streams(self, own):
        return own.stream(), own.stream()

    def test_report_names_functions_streams_and_range(self, cuda, memory, streams):
        cuda.memset(memory, 0, 32, streams[0])
        cuda.upload(memory + 16, bytes(32), streams[1])
        first, second = (cuda.get("cuStreamGetId", stream) for stream in streams)
        assert races() == [
            f"race: cuMemcpyHtoDAsync on stream {second} writes "
            f"[{memory + 16:#x}, {memory + 32:#x}), "
            f"unordered with cuMemsetD8Async on stream {first}, which writes it"
        ]

    @pytest.mark.parametrize("first_writes", [False, True])
    @pytest.mark.parametrize("second_writes", [False, True])
    @pytest.mark.parametrize("offset", [63, 64])
    @pytest.mark.parametrize("kind", ["memory", "pinned"])
    def test_needs_a_shared_byte_and_a_write(
        self, cuda, own, streams, first_writes, second_writes, offset, kind
    ):
        shared = getattr(own, kind)(128)
        for stream, start, writes in zip(
            streams, (0, offset), (first_writes, second_writes), strict=True
        ):
            if writes:
                cuda.memset(shared + start, 0, 64, stream)
            else:
                cuda.copy(own.memory(64), shared + start, 64, stream)
        assert len(races()) == (offset < 64 and (first_writes or second_writes))

    @pytest.mark.parametrize(
        "order",
        [
            lambda cuda, own, first, second: cuda.order(first, second),
            lambda cuda, own, first, second: cuda.synchronize(first),
            lambda cuda, own, first, second: cuda.synchronize(),
            through_third_stream,
            through_context_event,
            through_queries,
        ],
    )
    def test_ordered_work_is_not_reported(self, cuda, own, memory, streams, order):
        cuda.memset(memory, 1, 8, streams[0])
        order(cuda, own, *streams)
        assert cuda.download(memory, 8, streams[1]) == b"\1" * 8
        assert races() == []

    def test_event_covers_only_earlier_work(self, cuda, memory, streams):
        cuda.order(*streams)
        for stream in streams:
            cuda.memset(memory, 0, 8, stream)
        assert len(races()) == 1

    def test_work_that_ran_unobserved_still_races(self, cuda, memory, streams):
        cuda.memset(memory, 0, 8, streams[0])
        for _ in range(1100):
            cuda.memset(memory + 8, 0, 8, streams[0])
        cuda.memset(memory, 0, 8, streams[1])
        assert len(races()) == 1

    def test_write_must_follow_every_reader(self, cuda, own, memory, streams):
        for stream in streams:
            cuda.copy(own.memory(64), memory, 64, stream)
        cuda.memset(memory + 8, 0, 8, streams[1])
        assert len(races()) == 1

    @pytest.mark.parametrize("blocking", [False, True])
    def test_legacy_stream_orders_blocking_streams(self, cuda, own, memory, blocking):
        destroyed = cuda.create_stream(blocking)
        cuda.memset(memory, 0, 8, destroyed)
        cuda.destroy_stream(destroyed)
        for stream in (LEGACY_STREAM, own.stream(blocking)):
            cuda.memset(memory, 0, 8, stream)
        assert len(races()) == (0 if blocking else 2)

    def test_rows_of_a_fill_leave_their_gaps_free(self, cuda, memory, streams):
        cuda.call("cuMemsetD2D8Async", memory, 16, 0, 8, 4, streams[0])
        cuda.call("cuMemsetD2D8Async", memory + 8, 16, 0, 8, 4, streams[1])
        assert races() == []
        cuda.memset(memory + 48, 0, 1, streams[1])
        assert len(races()) == 1

    def test_aliases_of_one_page(self, cuda, own, streams):
        base, page = own.reservation(2 * PAGE), own.page(PAGE)
        for index, stream in enumerate(streams):
            cuda.memset(own.mapping(base + index * PAGE, PAGE, page), 0, 8, stream)
        assert len(races()) == 1

    @pytest.mark.parametrize(("used", "count"), [(0, 1), (PAGE, 0)])
    def test_unmapping_an_address_in_use(self, cuda, own, streams, used, count):
        base, page = own.reservation(2 * PAGE), own.page(PAGE)
        own.mapping(base + PAGE, PAGE, page)
        cuda.call("cuMemMap", base, PAGE, 0, page, 0)
        cuda.set_access(base, PAGE)
        cuda.memset(base + used, 0, 8, streams[0])
        cuda.call("cuMemUnmap", base, PAGE)
        assert ["cuMemUnmap" in line for line in races()] == [True] * count

    @pytest.mark.parametrize("ordered", [False, True])
    def test_free_async_is_a_write(self, cuda, memory, streams, ordered):
        doomed = cuda.alloc(8)
        cuda.copy(memory, doomed, 8, streams[0])
        if ordered:
            cuda.order(*streams)
        cuda.call("cuMemFreeAsync", doomed, streams[1])
        assert len(races()) == (not ordered)

    def test_copy_onto_itself(self, cuda, memory):
        cuda.copy(memory + 8, memory, 8)
        assert races() == []
        cuda.copy(memory + 7, memory, 8)
        assert reports() == ["overlap"]

    @pytest.mark.parametrize("size", [8, 1 << 20])
    def test_pinned_source_changed_in_flight(self, cuda, own, size):
        pinned = own.pinned(size)
        cuda.copy(own.memory(size), pinned, size)
        ctypes.memset(pinned + size - 1, 1, 1)
        cuda.synchronize()
        assert reports() == ["changed in flight"]

    @pytest.mark.parametrize("by_host", [False, True])
    def test_pinned_source_filled_by_earlier_work(self, cuda, own, memory, streams, by_host):
        pinned = own.pinned(8)
        function = rawcuda.HostFunction(lambda address: ctypes.memset(address, 5, 8))
        if by_host:
            cuda.call("cuLaunchHostFunc", streams[0], function, pinned)
        else:
            cuda.memset(pinned, 5, 8, streams[0])
        cuda.order(*streams)
        cuda.copy(memory, pinned, 8, streams[1])
        assert cuda.download(memory, 8, streams[1]) == b"\5" * 8
        assert races() == []

    def test_stale_handles(self, cuda):
        stream, event = cuda.create_stream(), cuda.create_event()
        cuda.destroy_stream(stream)
        cuda.destroy_event(event)
        assert cuda.status("cuStreamQuery", stream) == Status.INVALID_HANDLE
        assert cuda.status("cuEventQuery", event) == Status.INVALID_HANDLE
        assert reports() == ["stale handle"] * 2

    def test_branches_of_a_graph(self, cuda, memory, streams):
        with cuda.capture(streams[0]) as graph:
            cuda.order(*streams)
            for stream in streams:
                cuda.memset(memory, 0, 8, stream)
            cuda.order(*reversed(streams))
        assert races() == []
        graph.launch(streams[0])
        graph.destroy()
        assert len(races()) == 1

    def test_graph_whose_memory_is_gone(self, cuda, streams):
        doomed = cuda.alloc(8)
        with cuda.capture(streams[0]) as graph:
            cuda.memset(doomed, 0, 8, streams[0])
        cuda.free(doomed)
        with pytest.raises(rawcuda.DriverError, match="status 700"):
            graph.launch(streams[0])
        graph.destroy()
        cuda.synchronize()
        assert reports() == ["use after free"]

    def test_long_chain_of_short_lived_streams(self, cuda, own, memory):
        event = own.event()
        for index in range(3000):
            stream = cuda.create_stream()
            cuda.call("cuStreamWaitEvent", stream, event, 0)
            cuda.memset(memory, index % 256, 1, stream)
            cuda.call("cuEventRecord", event, stream)
            cuda.destroy_stream(stream)
        cuda.call("cuEventSynchronize", event)
        assert cuda.download(memory, 1) == bytes([2999 % 256])


def test_host_memory_freed_while_registered_is_reported_when_its_address_is_reused(cuda, own):
    with mmap.mmap(-1, 256 * PAGE) as host:
        address = ctypes.addressof(ctypes.c_char.from_buffer(host))
        cuda.call("cuMemHostRegister", address, len(host), 0)
    for _ in range(2):  # the system gives out the first hole that fits, as it did before
        own.pinned(255 * PAGE)
    assert reports() == ["use after free"]

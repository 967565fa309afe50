"""Rules of the driver that hold on a GPU and on the simulator alike.

Where the two differ, the simulator is wrong.
"""

import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64
from types import SimpleNamespace

import pytest
import rawcuda
from rawcuda import GLOBAL, LEGACY_STREAM, PER_THREAD_STREAM, RELAXED, THREAD_LOCAL, Status

PAGE = 2 << 20
NOT_CAPTURING, CAPTURING, RUINED = 0, 1, 2


@pytest.fixture
def host():
    """The address of 64 KiB of page-aligned, pageable memory."""
    memory = mmap.mmap(-1, 1 << 16, flags=mmap.MAP_PRIVATE)
    yield ctypes.addressof(ctypes.c_char.from_buffer(memory))
    memory.close()


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def finishes(cuda, function, handle):
    return any(cuda.status(function, handle) == Status.SUCCESS for _ in range(2000))


def attributes(cuda, address, *numbers):
    values = [c_uint64() for _ in numbers]
    pointers = (ctypes.c_void_p * len(numbers))(*map(ctypes.addressof, values))
    count = len(numbers)
    cuda.call("cuPointerGetAttributes", count, (c_int * count)(*numbers), pointers, address)
    return [value.value for value in values]


class TestEntryPoints:
    def look_up(self, cuda, name, version):
        address = ctypes.c_void_p()
        return cuda.status("cuGetProcAddress", name, byref(address), version, 1, 0), address.value

    def test_unknown_function_is_null(self, cuda):
        assert self.look_up(cuda, b"cuNoSuchFunction", 12000) == (Status.SUCCESS, None)

    def test_function_newer_than_the_request_is_null(self, cuda):
        assert self.look_up(cuda, b"cuCtxRecordEvent", 12000) == (Status.SUCCESS, None)

    def test_version_above_the_drivers_is_an_error(self, cuda):
        version = cuda.get("cuDriverGetVersion", kind=c_int)
        assert self.look_up(cuda, b"cuInit", version + 1000)[0] == Status.INVALID_VALUE

    def test_error_names(self, cuda):
        assert cuda.get("cuGetErrorName", 2, kind=ctypes.c_char_p) == b"CUDA_ERROR_OUT_OF_MEMORY"
        assert cuda.status("cuGetErrorName", 12345, byref(c_uint64())) == Status.INVALID_VALUE

    def test_bad_device_and_attribute(self, cuda):
        assert cuda.status("cuDeviceGet", byref(c_int()), 99) == Status.INVALID_DEVICE
        assert cuda.status("cuDeviceGetAttribute", byref(c_int()), 9999, 0) == Status.INVALID_VALUE


class TestContexts:
    @pytest.mark.parametrize(
        ("function", "arguments", "expected"),
        [
            ("cuMemAlloc", lambda t: (byref(c_uint64()), 256), Status.INVALID_CONTEXT),
            ("cuStreamCreate", lambda t: (byref(c_uint64()), 0), Status.INVALID_CONTEXT),
            ("cuEventCreate", lambda t: (byref(c_uint64()), 0), Status.INVALID_CONTEXT),
            ("cuCtxSynchronize", lambda t: (), Status.INVALID_CONTEXT),
            ("cuCtxPopCurrent", lambda t: (byref(c_uint64()),), Status.INVALID_CONTEXT),
            ("cuStreamQuery", lambda t: (LEGACY_STREAM,), Status.INVALID_CONTEXT),
            ("cuMemsetD8Async", lambda t: (t.memory, 0, 8, t.stream), Status.SUCCESS),
            ("cuStreamSynchronize", lambda t: (t.stream,), Status.SUCCESS),
            ("cuStreamGetId", lambda t: (t.stream, byref(c_uint64())), Status.SUCCESS),
            ("cuStreamWaitEvent", lambda t: (t.stream, t.event, 0), Status.SUCCESS),
            ("cuEventRecord", lambda t: (t.event, t.stream), Status.SUCCESS),
            ("cuEventQuery", lambda t: (t.event,), Status.SUCCESS),
        ],
    )
    def test_call_without_a_context(self, cuda, own, function, arguments, expected):
        things = SimpleNamespace(memory=own.memory(8), stream=own.stream(), event=own.event())
        assert on_new_thread(lambda: cuda.status(function, *arguments(things))) == expected

    def test_each_thread_has_a_stack(self, cuda):
        def push_and_pop():
            before = cuda.get("cuCtxGetCurrent")
            cuda.call("cuCtxPushCurrent", cuda.context)
            return before, cuda.get("cuCtxPopCurrent"), cuda.get("cuCtxGetCurrent")

        assert on_new_thread(push_and_pop) == (0, cuda.context, 0)

    def test_event_is_recorded_in_its_own_context_but_awaited_anywhere(self, cuda, own):
        event = own.event()
        cuda.call("cuEventRecord", event, own.stream())
        other = cuda.create("cuCtxCreate", 0, 0)
        try:
            assert cuda.get("cuStreamGetCtx", LEGACY_STREAM) == other
            assert cuda.status("cuEventRecord", event, LEGACY_STREAM) == Status.INVALID_HANDLE
            assert cuda.status("cuStreamWaitEvent", LEGACY_STREAM, event, 0) == Status.SUCCESS
        finally:
            cuda.call("cuCtxDestroy", other)
        assert cuda.get("cuCtxGetCurrent") == cuda.context


class TestMemory:
    def test_bad_sizes(self, cuda):
        assert cuda.status("cuMemAlloc", byref(c_uint64()), 0) == Status.INVALID_VALUE
        assert cuda.status("cuMemAlloc", byref(c_uint64()), 1 << 46) == Status.OUT_OF_MEMORY

    def test_free_needs_the_base(self, cuda, own):
        assert cuda.status("cuMemFree", own.memory(1024) + 512) == Status.INVALID_VALUE

    def test_free_async_takes_an_ordinary_allocation(self, cuda, own):
        stream = own.stream()
        assert cuda.status("cuMemFreeAsync", cuda.alloc(PAGE), stream) == Status.SUCCESS
        cuda.synchronize(stream)

    def test_work_past_the_end(self, cuda, own):
        small, large = own.memory(PAGE), own.memory(2 * PAGE)
        assert cuda.status("cuMemsetD8Async", small, 0, PAGE + 1, 0) == Status.INVALID_VALUE
        assert cuda.status("cuMemcpyDtoDAsync", large, small, PAGE + 1, 0) == Status.INVALID_VALUE

    def test_misaligned_fill(self, cuda, own):
        assert cuda.status("cuMemsetD32Async", own.memory(64) + 1, 0, 2, 0) == Status.INVALID_VALUE

    def test_fills(self, cuda, own):
        memory = own.memory(32)
        cuda.memset(memory, ord("."), 32)
        cuda.call("cuMemsetD16Async", memory + 2, 0x6261, 3, 0)
        cuda.call("cuMemsetD2D8Async", memory + 9, 3, ord("x"), 2, 2, 0)
        cuda.call("cuMemsetD2D32Async", memory + 16, 8, 0x34333231, 1, 2, 0)
        assert cuda.download(memory, 32) == b"..ababab.xx.xx..1234....1234...."

    def test_pointer_attributes(self, cuda, own):
        memory, pinned = own.memory(PAGE), own.pinned(4096)
        found = attributes(cuda, memory + 8, 1, 2, 3, 4, 8, 9, 10, 11, 12)
        assert found == [cuda.context, 2, memory + 8, 0, 0, 0, 1, memory, PAGE]
        assert attributes(cuda, pinned + 8, 2, 3, 4, 11) == [1, pinned + 8, pinned + 8, pinned]

    def test_attributes_of_pageable_memory(self, cuda, host):
        assert attributes(cuda, host, 1, 2, 3, 8) == [0, 0, 0, 0]
        status = cuda.status("cuPointerGetAttribute", byref(c_uint64()), 2, host)
        assert status == Status.INVALID_VALUE
        assert cuda.status("cuMemGetAddressRange", byref(c_uint64()), 0, host) == Status.NOT_FOUND

    def test_registration(self, cuda, own, host):
        memory = own.memory(1 << 16)
        assert cuda.status("cuMemHostUnregister", host) == Status.NOT_REGISTERED
        cuda.call("cuMemHostRegister", host, 8192, 3)
        try:
            overlap = cuda.status("cuMemHostRegister", host + 4096, 8192, 3)
            past_the_end = cuda.status("cuMemcpyHtoDAsync", memory, host + 4096, 8192, 0)
            cuda.memset(cuda.create("cuMemHostGetDevicePointer", host, 0), 7, 4)
            cuda.synchronize()
        finally:
            cuda.call("cuMemHostUnregister", host)
        assert (overlap, past_the_end) == (Status.ALREADY_REGISTERED, Status.INVALID_VALUE)
        assert ctypes.string_at(host, 4) == b"\7" * 4

    @pytest.mark.parametrize("size", [16, 1 << 20])
    def test_pageable_source_is_free_once_the_call_returns(self, cuda, own, size):
        memory, stream = own.memory(size), own.stream()
        source = ctypes.create_string_buffer(b"a" * size, size)
        cuda.call("cuMemcpyHtoDAsync", memory, source, size, stream)
        ctypes.memset(source, 0, size)
        cuda.call("cuMemcpyDtoHAsync", source, memory, size, stream)
        assert source.raw == b"a" * size


class TestMapping:
    def test_sizes_are_multiples_of_the_granularity(self, cuda):
        properties, out = rawcuda.page_properties(), byref(c_uint64())
        assert cuda.create("cuMemGetAllocationGranularity", properties, 0) == PAGE
        assert cuda.status("cuMemCreate", out, PAGE // 2, properties, 0) == Status.INVALID_VALUE
        assert cuda.status("cuMemAddressReserve", out, PAGE // 2, 0, 0, 0) == Status.INVALID_VALUE

    @pytest.mark.parametrize("offset", [0, PAGE])
    def test_part_of_a_page(self, cuda, own, offset):
        base, page = own.reservation(2 * PAGE), own.page(2 * PAGE)
        assert cuda.status("cuMemMap", base, PAGE, offset, page, 0) == Status.NOT_SUPPORTED

    @pytest.mark.parametrize(
        ("function", "arguments"),
        [
            ("cuMemMap", lambda base, page: (base, 2 * PAGE, 0, page, 0)),
            ("cuMemUnmap", lambda base, page: (base, PAGE)),
            ("cuMemAddressFree", lambda base, page: (base, PAGE)),
            ("cuMemsetD8Async", lambda base, page: (base + PAGE, 0, 2 * PAGE, 0)),
            ("cuMemSetAccess", lambda base, page: (base, 4 * PAGE, (c_int * 3)(1, 0, 3), 1)),
        ],
    )
    def test_range_that_does_not_fit_the_mapping(self, cuda, own, function, arguments):
        base, page = own.reservation(4 * PAGE), own.page(2 * PAGE)
        own.mapping(base, 2 * PAGE, page)
        assert cuda.status(function, *arguments(base, page)) == Status.INVALID_VALUE

    def test_new_mapping_is_inaccessible(self, cuda, own):
        base = own.mapping(own.reservation(PAGE), PAGE, own.page(PAGE), rawcuda.NO_ACCESS)
        assert cuda.status("cuMemcpyHtoDAsync", base, b"data", 4, 0) == Status.INVALID_VALUE

    def test_calls_span_adjacent_mappings(self, cuda, own):
        base = own.reservation(2 * PAGE)
        for address in (base, base + PAGE):
            cuda.call("cuMemMap", address, PAGE, 0, own.page(PAGE), 0)
        cuda.set_access(base, 2 * PAGE)
        cuda.upload(base + PAGE - 3, b"abcdef")
        found = cuda.download(base + PAGE - 2, 4)
        cuda.call("cuMemUnmap", base, 2 * PAGE)
        assert found == b"bcde"

    def test_page_keeps_its_data_when_it_moves(self, cuda, own):
        base, page = own.reservation(2 * PAGE), own.page(PAGE)
        with rawcuda.Scope(cuda) as briefly:
            cuda.upload(briefly.mapping(base, PAGE, page), b"kept")
            own.mapping(base + PAGE, PAGE, page)
        assert cuda.download(base + PAGE, 4) == b"kept"

    def test_memory_returns_when_released_and_unmapped(self, cuda, own):
        size = 128 * PAGE
        base = own.reservation(size)
        page = cuda.create("cuMemCreate", size, rawcuda.page_properties(), 0)
        cuda.call("cuMemMap", base, size, 0, page, 0)
        cuda.call("cuMemRelease", page)
        while_mapped = cuda.mem_info()[0]
        cuda.call("cuMemUnmap", base, size)
        assert cuda.mem_info()[0] - while_mapped == pytest.approx(size, rel=0.1)

    def test_attributes_of_a_mapping(self, cuda, own):
        base = own.reservation(4 * PAGE)
        mapped = own.mapping(base + PAGE, PAGE, own.page(PAGE))
        assert attributes(cuda, mapped, 1, 2, 9, 10, 11, 12) == [0, 2, 0, 0, base, 4 * PAGE]
        start, size = c_uint64(), c_uint64()
        cuda.call("cuMemGetAddressRange", byref(start), byref(size), mapped + 8)
        assert (start.value, size.value) == (mapped, PAGE)


class TestStreams:
    def test_handles_are_reused_but_ids_are_not(self, cuda, own):
        first = cuda.create_stream()
        first_id = cuda.get("cuStreamGetId", first)
        cuda.destroy_stream(first)
        second = own.stream()
        assert second == first
        assert cuda.get("cuStreamGetId", second) != first_id

    def test_default_stream_ids(self, cuda):
        def ids():
            cuda.make_current()
            return [cuda.get("cuStreamGetId", s) for s in (0, LEGACY_STREAM, PER_THREAD_STREAM)]

        here, there = ids(), on_new_thread(ids)
        assert here[0] == here[1] == there[1]
        assert len({here[1], here[2], there[2]}) == 3

    @pytest.mark.parametrize("blocking", [False, True])
    def test_legacy_stream_waits_for_blocking_streams_only(self, cuda, own, blocking):
        event = own.event()
        with cuda.hold(own.stream(blocking)):
            assert finishes(cuda, "cuStreamQuery", LEGACY_STREAM) != blocking
            cuda.call("cuEventRecord", event, LEGACY_STREAM)
            assert finishes(cuda, "cuEventQuery", event) != blocking

    @pytest.mark.parametrize("blocking", [False, True])
    def test_only_blocking_streams_wait_for_the_legacy_stream(self, cuda, own, blocking):
        stream, event = own.stream(blocking), own.event()
        with cuda.hold(LEGACY_STREAM):
            cuda.call("cuEventRecord", event, stream)
            assert finishes(cuda, "cuEventQuery", event) != blocking

    def test_context_event_waits_for_a_destroyed_stream(self, cuda, own):
        stream, event = cuda.create_stream(), own.event()
        with cuda.hold(stream):
            cuda.destroy_stream(stream)
            cuda.call("cuCtxRecordEvent", cuda.context, event)
            assert not finishes(cuda, "cuEventQuery", event)
        assert cuda.status("cuEventSynchronize", event) == Status.SUCCESS

    def test_elapsed_time(self, cuda, own):
        start, end, untimed = own.event(timing=True), own.event(timing=True), own.event()
        memory, out = own.memory(PAGE), byref(ctypes.c_float())
        assert cuda.status("cuEventElapsedTime", out, start, end) == Status.INVALID_HANDLE
        for event in (start, untimed, end):
            cuda.memset(memory, 1, PAGE)
            cuda.call("cuEventRecord", event, 0)
        cuda.synchronize()
        assert cuda.create("cuEventElapsedTime", start, end, kind=ctypes.c_float) > 0
        assert cuda.status("cuEventElapsedTime", out, start, untimed) == Status.INVALID_HANDLE

    @pytest.mark.sim  # cuda.h forbids it, but a GPU lets it pass
    def test_host_function_may_not_call_the_driver(self, cuda, own):
        stream, other, found = own.stream(), own.stream(), []
        function = rawcuda.HostFunction(lambda _: found.append(cuda.status("cuStreamQuery", other)))
        cuda.call("cuLaunchHostFunc", stream, function, 0)
        cuda.synchronize(stream)
        assert found == [Status.NOT_PERMITTED]


def allocation_status(cuda, allocate, arguments, free, own):
    result = c_uint64()
    status = cuda.status(allocate, byref(result), *arguments)
    if status == Status.SUCCESS:
        own.callback(cuda.call, free, result)
    return status


def registration_status(t):
    status = t.cuda.status("cuMemHostRegister", t.host, 4096, 0)
    if status == Status.SUCCESS:
        t.own.callback(t.cuda.call, "cuMemHostUnregister", t.host)
    return status


def mapping_status(t):
    page = t.own.page(PAGE)
    t.cuda.call("cuMemMap", t.reserved, PAGE, 0, page, 0)
    t.cuda.set_access(t.reserved, PAGE)
    return t.cuda.status("cuMemUnmap", t.reserved, PAGE)


UNSAFE = {
    "alloc": lambda t: allocation_status(t.cuda, "cuMemAlloc", [256], "cuMemFree", t.own),
    "pin": lambda t: allocation_status(t.cuda, "cuMemHostAlloc", [256, 0], "cuMemFreeHost", t.own),
    "register": registration_status,
    "query event": lambda t: t.cuda.status("cuEventQuery", t.event),
    "wait for event": lambda t: t.cuda.status("cuEventSynchronize", t.event),
    "query other stream": lambda t: t.cuda.status("cuStreamQuery", t.other),
    "wait for other stream": lambda t: t.cuda.status("cuStreamSynchronize", t.other),
}
ILLEGAL = {
    "stream flags": lambda t: t.cuda.status("cuStreamGetFlags", t.stream, byref(c_int())),
    "stream id": lambda t: t.cuda.status("cuStreamGetId", t.stream, byref(c_uint64())),
    "query stream": lambda t: t.cuda.status("cuStreamQuery", t.stream),
    "wait for stream": lambda t: t.cuda.status("cuStreamSynchronize", t.stream),
    "wait for context": lambda t: t.cuda.status("cuCtxSynchronize"),
    "context event": lambda t: t.cuda.status("cuCtxRecordEvent", t.cuda.context, t.event),
}
HARMLESS = {
    "other stream id": lambda t: t.cuda.status("cuStreamGetId", t.other, byref(c_uint64())),
    "stream context": lambda t: t.cuda.status("cuStreamGetCtx", t.stream, byref(c_uint64())),
    "stream priority": lambda t: t.cuda.status("cuStreamGetPriority", t.stream, byref(c_int())),
    "record elsewhere": lambda t: t.cuda.status("cuEventRecord", t.event, t.other),
    "legacy stream": lambda t: t.cuda.status("cuMemsetD8Async", t.memory, 0, 8, LEGACY_STREAM),
    "memory info": lambda t: t.cuda.status("cuMemGetInfo", byref(c_uint64()), byref(c_uint64())),
    "map and unmap": mapping_status,
}
FINE = (Status.SUCCESS, Status.SUCCESS)
REFUSED = (Status.CAPTURE_UNSUPPORTED, Status.CAPTURE_INVALIDATED)


class TestCapture:
    @pytest.fixture
    def t(self, cuda, host, own):
        things = SimpleNamespace(cuda=cuda, own=own, host=host, event=own.event())
        things.stream, things.other = own.stream(), own.stream()
        things.memory, things.reserved = own.memory(64), own.reservation(PAGE)
        cuda.call("cuEventRecord", things.event, things.other)
        cuda.synchronize()
        return things

    def outcome(self, t, action, mode=GLOBAL):
        """Return what `action` gives during a capture, and the status that ends the capture."""
        graph = c_uint64()
        t.cuda.call("cuStreamBeginCapture", t.stream, mode)
        try:
            result = action(t)
        finally:
            ending = t.cuda.status("cuStreamEndCapture", t.stream, byref(graph))
            if ending == Status.SUCCESS:
                t.cuda.call("cuGraphDestroy", graph)
        return result, ending

    @pytest.mark.parametrize("name", UNSAFE)
    @pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
    def test_unsafe_call(self, t, name, mode):
        assert self.outcome(t, UNSAFE[name], mode) == (FINE if mode == RELAXED else REFUSED)

    @pytest.mark.parametrize("name", UNSAFE)
    def test_unsafe_call_from_a_relaxed_thread(self, t, name):
        mode = c_int(RELAXED)
        t.cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            assert self.outcome(t, UNSAFE[name]) == FINE
        finally:
            t.cuda.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    @pytest.mark.parametrize(("mode", "expected"), [(GLOBAL, REFUSED), (THREAD_LOCAL, FINE)])
    def test_unsafe_call_from_another_thread(self, t, mode, expected):
        def query():
            t.cuda.make_current()
            return t.cuda.status("cuEventQuery", t.event)

        assert self.outcome(t, lambda t: on_new_thread(query), mode) == expected

    @pytest.mark.parametrize("name", ILLEGAL)
    def test_call_illegal_in_every_mode(self, t, name):
        assert self.outcome(t, ILLEGAL[name], RELAXED) == REFUSED

    @pytest.mark.parametrize("name", HARMLESS)
    def test_harmless_call(self, t, name):
        assert self.outcome(t, HARMLESS[name]) == FINE

    def test_ruined_capture_says_so_and_takes_no_work(self, t):
        def ruin_then_fill(t):
            states = [t.cuda.get("cuStreamIsCapturing", t.stream, kind=c_int)]
            t.cuda.status("cuStreamQuery", t.stream)
            states.append(t.cuda.get("cuStreamIsCapturing", t.stream, kind=c_int))
            return states, t.cuda.status("cuMemsetD8Async", t.memory, 0, 8, t.stream)

        result, _ = self.outcome(t, ruin_then_fill)
        assert result == ([CAPTURING, RUINED], Status.CAPTURE_INVALIDATED)
        assert t.cuda.get("cuStreamIsCapturing", t.stream, kind=c_int) == NOT_CAPTURING

    def test_legacy_stream_while_a_blocking_stream_captures(self, t):
        t.stream = t.own.stream(blocking=True)
        asked = self.outcome(t, lambda t: t.cuda.status("cuStreamIsCapturing", 0, byref(c_int())))
        used = self.outcome(t, HARMLESS["legacy stream"])
        assert asked == (Status.CAPTURE_IMPLICIT, Status.SUCCESS)
        assert used == (Status.CAPTURE_IMPLICIT, Status.CAPTURE_INVALIDATED)

    def test_waiting_across_the_boundary(self, t):
        found = self.outcome(t, lambda t: t.cuda.status("cuStreamWaitEvent", t.stream, t.event, 0))
        assert found == (Status.CAPTURE_ISOLATION, Status.CAPTURE_INVALIDATED)

    def test_querying_a_captured_event(self, t):
        def record_and_query(t):
            t.cuda.call("cuEventRecord", t.event, t.stream)
            return t.cuda.status("cuEventQuery", t.event)

        found = self.outcome(t, record_and_query, RELAXED)
        assert found == (Status.CAPTURED_EVENT, Status.CAPTURE_INVALIDATED)

    @pytest.mark.parametrize(
        ("function", "arguments"),
        [
            ("cuEventQuery", lambda t: (t.event,)),
            ("cuStreamWaitEvent", lambda t: (t.other, t.event, 0)),
        ],
    )
    def test_event_from_a_capture_that_has_ended(self, t, function, arguments):
        self.outcome(t, lambda t: t.cuda.call("cuEventRecord", t.event, t.stream))
        assert t.cuda.status(function, *arguments(t)) == Status.INVALID_VALUE

    @pytest.mark.parametrize(
        ("size", "expected"), [(8, Status.CAPTURE_UNJOINED), (0, Status.SUCCESS)]
    )
    def test_branch_that_does_not_rejoin(self, t, size, expected):
        def branch(t):
            t.cuda.order(t.stream, t.other)
            if size:
                t.cuda.memset(t.memory, 0, size, t.other)

        assert self.outcome(t, branch)[1] == expected

    def test_bad_beginnings_and_endings(self, t):
        status = t.cuda.status
        assert status("cuStreamBeginCapture", LEGACY_STREAM, GLOBAL) == Status.CAPTURE_UNSUPPORTED
        assert status("cuStreamEndCapture", t.stream, byref(c_uint64())) == Status.ILLEGAL_STATE
        again, _ = self.outcome(t, lambda t: status("cuStreamBeginCapture", t.stream, GLOBAL))
        assert again == Status.ILLEGAL_STATE

    def test_work_runs_at_each_launch_and_not_before(self, t):
        cuda, pinned = t.cuda, t.own.pinned(4)
        cuda.upload(t.memory, b"........", t.stream)
        with cuda.capture(t.stream) as graph:
            cuda.copy(t.memory, pinned, 4, t.stream)
            cuda.order(t.stream, t.other)
            cuda.copy(t.memory + 4, t.memory, 4, t.other)
            cuda.order(t.other, t.stream)
        t.own.callback(graph.destroy)
        assert cuda.download(t.memory, 8, t.stream) == b"........"
        for text in (b"abcd", b"efgh"):
            ctypes.memmove(pinned, text, 4)
            graph.launch(t.stream)
            assert cuda.download(t.memory, 8, t.stream) == text * 2

    def test_user_object_outlives_graph_executable_and_launch(self, t):
        cuda, destroyed = t.cuda, threading.Event()
        # Never collected: the driver's thread may still be returning from it when the test ends.
        destructor = rawcuda.HostFunction(lambda _: destroyed.set())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(destructor))
        with cuda.capture(t.stream) as graph:
            cuda.memset(t.memory, 0, 8, t.stream)
            handle = c_uint64()
            cuda.call("cuStreamGetCaptureInfo", t.stream, byref(c_int()), 0, byref(handle), 0, 0)
            user_object = cuda.create("cuUserObjectCreate", 0, destructor, 1, 1)
            cuda.call("cuGraphRetainUserObject", handle, user_object, 1, 1)
        graph.launch(t.stream)
        cuda.synchronize(t.stream)
        with cuda.hold(t.stream):
            graph.launch(t.stream)
            graph.destroy()
            assert not destroyed.is_set()
        cuda.synchronize(t.stream)
        assert destroyed.wait(30)

"""Rules for contexts, memory and streams that hold on a GPU and on the simulator alike.

Where the two differ, the simulator is wrong. The same goes for every file in this folder.
"""

import ctypes
from ctypes import byref, c_int, c_uint64
from types import SimpleNamespace

import pytest
from support import rawcuda
from support.driver import PAGE, attributes, finishes, on_new_thread, other_context
from support.rawcuda import LEGACY_STREAM, PER_THREAD_STREAM, Status


@pytest.fixture
def host(own):
    return own.pageable(1 << 16)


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

    def test_ids_are_never_repeated(self, cuda):
        ids = [cuda.get("cuCtxGetId", 0)]
        assert cuda.get("cuCtxGetId", cuda.context) == ids[0]
        for _ in range(2):
            with other_context(cuda):
                ids.append(cuda.get("cuCtxGetId", 0))
        assert len(set(ids)) == 3
        status = on_new_thread(lambda: cuda.status("cuCtxGetId", 0, byref(c_uint64())))
        assert status == Status.INVALID_CONTEXT

    def test_flags(self, cuda):
        with other_context(cuda):
            cuda.call("cuCtxSetFlags", 4)
            assert cuda.get("cuCtxGetFlags", kind=c_int) & 7 == 4
            assert cuda.status("cuCtxSetFlags", 1 << 20) == Status.INVALID_VALUE

    def test_event_is_recorded_in_its_own_context_but_awaited_anywhere(self, cuda, own):
        event = own.event()
        cuda.call("cuEventRecord", event, own.stream())
        with other_context(cuda) as other:
            assert cuda.get("cuStreamGetCtx", LEGACY_STREAM) == other
            assert cuda.status("cuEventRecord", event, LEGACY_STREAM) == Status.INVALID_HANDLE
            assert cuda.status("cuStreamWaitEvent", LEGACY_STREAM, event, 0) == Status.SUCCESS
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

    @pytest.mark.parametrize("source", ["memory", "pinned", "managed", "pageable"])
    @pytest.mark.parametrize("target", ["memory", "pinned", "managed", "pageable"])
    def test_one_call_copies_in_every_direction(self, cuda, own, source, target):
        first, second, found = getattr(own, source)(8), getattr(own, target)(8), own.pageable(8)
        for to, origin in ((first, b"anywhere"), (second, first), (found, second)):
            cuda.copy(to, origin, 8)
            cuda.synchronize()
        assert ctypes.string_at(found, 8) == b"anywhere"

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
    def test_handles_are_reused_but_ids_are_not(self, cuda):
        handles, ids = set(), set()
        for _ in range(100):  # a handle is from the heap, so not always the last one freed
            stream = cuda.create_stream()
            handles.add(stream)
            ids.add(cuda.get("cuStreamGetId", stream))
            cuda.destroy_stream(stream)
        assert len(handles) < len(ids) == 100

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

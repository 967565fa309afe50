"""The driver's rules for stream capture and graphs."""

import ctypes
import re
import threading
from ctypes import byref, c_int, c_uint64
from types import SimpleNamespace

import pytest
from support import rawcuda
from support.driver import PAGE, on_new_thread
from support.rawcuda import GLOBAL, LEGACY_STREAM, RELAXED, THREAD_LOCAL, Status

NOT_CAPTURING, CAPTURING, RUINED = 0, 1, 2


def allocation_status(cuda, allocate, arguments, free, own):
    result = c_uint64()
    status = cuda.status(allocate, byref(result), *arguments)
    if status == Status.SUCCESS:
        own.callback(cuda.call, free, result)
    return status


def free_status(t):
    status = t.cuda.status("cuMemFree", t.spare)
    if status == Status.SUCCESS:
        t.spare = 0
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
    "managed": lambda t: allocation_status(t.cuda, "cuMemAllocManaged", [8, 1], "cuMemFree", t.own),
    "free": free_status,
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
    def t(self, cuda, own):
        things = SimpleNamespace(cuda=cuda, own=own, host=own.pageable(4096), event=own.event())
        things.stream, things.other = own.stream(), own.stream()
        things.memory, things.reserved = own.memory(64), own.reservation(PAGE)
        things.spare = cuda.alloc(64)
        own.callback(lambda: things.spare and cuda.free(things.spare))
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

    def test_nodes_are_the_work_and_not_the_events(self, t):
        with t.cuda.capture(t.stream) as graph:
            t.cuda.memset(t.memory, 0, 8, t.stream)
            t.cuda.order(t.stream, t.other)
            t.cuda.memset(t.memory, 0, 8, t.other)
            t.cuda.order(t.other, t.stream)
        t.own.callback(graph.destroy)
        assert t.cuda.get("cuGraphGetNodes", graph.handle, 0) == 2
        nodes, count = (c_uint64 * 3)(1, 1, 1), c_uint64(3)
        t.cuda.call("cuGraphGetNodes", graph.handle, nodes, byref(count))
        assert (count.value, len(set(nodes)), nodes[2]) == (2, 3, 0)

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


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_a_relaxed_free_waits_for_every_stream_and_spares_a_capture(cuda, own, mode, blocking):
    capturing, busy, target = own.stream(blocking), own.stream(), own.memory(8)

    def free_something():
        cuda.make_current()
        cuda.call("cuThreadExchangeStreamCaptureMode", byref(c_int(RELAXED)))
        cuda.free(cuda.alloc(1))
        return cuda.status("cuStreamQuery", busy)

    with cuda.hold(busy) as release, cuda.capture(capturing, mode) as graph:
        cuda.memset(target, 1, 8, capturing)
        threading.Timer(0.05, release).start()
        assert on_new_thread(free_something) == Status.SUCCESS
    graph.destroy()


def test_graphs_are_numbered_in_sequence_and_a_capture_takes_a_number(cuda, own, tmp_path):
    def number():
        made = cuda.create("cuGraphCreate", 0)
        cuda.call("cuGraphDebugDotPrint", made, bytes(tmp_path / "graph"), 0)
        cuda.call("cuGraphDestroy", made)
        return int(re.search(r"graph_(\d+)", (tmp_path / "graph").read_text())[1])

    stream, first = own.stream(), number()
    assert number() == first + 1
    with cuda.capture(stream) as graph:
        assert number() == first + 3
    graph.destroy()

"""Resets and sticky errors, on a copy of the simulator that cudamem knows nothing of."""

import ctypes
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint64

import pytest
from support import rawcuda
from support.driver import PAGE, function_of, kernel, launch, ptx
from support.rawcuda import Status

pytestmark = pytest.mark.sim


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copy(rawcuda.library_path(), tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def cuda(copy):
    driver = rawcuda.Driver(str(copy))
    driver.make_current()
    yield driver
    assert lines(driver, "races") == []
    driver.call("cuDevicePrimaryCtxReset", 0)


def lines(cuda, name):
    function = cuda.library[f"cudamem_sim_{name}"]
    function.restype = ctypes.c_char_p
    return function().decode().splitlines()


def reset(cuda):
    cuda.call("cuDevicePrimaryCtxReset", 0)
    assert cuda.create("cuDevicePrimaryCtxRetain", 0) == cuda.context


def crash(cuda):
    assert cuda.library.cudamem_sim_crash(0, Status.ILLEGAL_ADDRESS) == 0


class TestReset:
    def test_context_is_unusable_until_it_is_retained_again(self, cuda):
        before = cuda.get("cuCtxGetId", 0), cuda.get("cuStreamGetId", 0)
        cuda.call("cuDevicePrimaryCtxSetFlags", 0, 4)
        assert cuda.get("cuCtxGetFlags") == 4
        cuda.call("cuDevicePrimaryCtxReset", 0)
        flags, active = c_int(), c_int()
        cuda.call("cuDevicePrimaryCtxGetState", 0, byref(flags), byref(active))
        assert (flags.value, active.value, cuda.get("cuCtxGetCurrent")) == (0, 0, cuda.context)
        assert cuda.status("cuMemAlloc", byref(c_uint64()), 8) == Status.CONTEXT_IS_DESTROYED
        assert cuda.status("cuCtxGetId", 0, byref(c_uint64())) == Status.CONTEXT_IS_DESTROYED
        reset(cuda)
        assert cuda.get("cuCtxGetId", 0) != before[0]
        assert cuda.get("cuStreamGetId", 0) != before[1]

    def test_what_the_context_held_is_freed(self, cuda, own):
        host, before = own.pageable(8), lines(cuda, "handles")
        cuda.create_event()
        cuda.create("cuMemAllocManaged", 8, 1)
        cuda.create("cuModuleLoadDataEx", ptx(".global .u32 v;"), 0, 0, 0)
        cuda.call("cuMemHostRegister", host, 8, 0)
        cuda.copy(cuda.alloc(8), cuda.alloc_host(8), 8, cuda.create_stream())
        reset(cuda)
        assert lines(cuda, "handles") == before

    def test_pages_and_pools_survive(self, cuda, own):
        addresses = (
            own.mapping(own.reservation(PAGE), PAGE, own.page(PAGE)),
            own.block(own.pool(), 4),
        )
        for address in addresses:
            cuda.upload(address, b"kept")
        reset(cuda)
        assert [cuda.download(address, 4) for address in addresses] == [b"kept"] * 2

    def test_old_handles_are_stale(self, cuda):
        stream, event = cuda.create_stream(), cuda.create_event()
        function = function_of(cuda, cuda.create("cuModuleLoadDataEx", ptx(kernel()), 0, 0, 0))
        with cuda.capture(stream) as graph:
            launch(cuda, function, stream=stream)
        graph.launch(stream)
        reset(cuda)
        assert cuda.create_stream() != stream
        assert cuda.status("cuStreamQuery", stream) == Status.INVALID_HANDLE
        assert cuda.status("cuEventQuery", event) == Status.INVALID_HANDLE
        assert launch(cuda, function) == Status.INVALID_HANDLE
        assert cuda.status("cuGraphLaunch", graph.executable, 0) == Status.INVALID_VALUE
        assert [line.split(":")[0] for line in lines(cuda, "races")] == ["stale handle"] * 4
        cuda.call("cuGraphDestroy", graph.handle)


class TestCrash:
    def test_every_call_fails_until_a_reset(self, cuda):
        stream, event, memory = cuda.create_stream(), cuda.create_event(), cuda.alloc(8)
        calls = [
            ("cuCtxSynchronize",),
            ("cuMemFree", memory),
            ("cuMemsetD8Async", memory, 0, 8, stream),
            ("cuMemAddressReserve", byref(c_uint64()), PAGE, 0, 0, 0),
            ("cuStreamQuery", stream),
            ("cuStreamDestroy", stream),
            ("cuEventQuery", event),
        ]
        crash(cuda)
        assert {cuda.status(*call) for call in calls} == {Status.ILLEGAL_ADDRESS}
        assert cuda.get("cuCtxGetDevice") == 0
        reset(cuda)
        cuda.upload(memory := cuda.alloc(4), b"well")
        assert cuda.download(memory, 4) == b"well"

    def test_queued_work_is_dropped(self, cuda, own):
        memory, ran = own.mapping(own.reservation(PAGE), PAGE, own.page(PAGE)), []
        function = rawcuda.HostFunction(ran.append)
        cuda.memset(memory, 1, 1)
        cuda.call("cuLaunchHostFunc", 0, function, 0)
        crash(cuda)
        reset(cuda)
        assert (ran, cuda.download(memory, 1)) == ([], b"\0")

    def test_thread_that_waits_for_a_held_stream_gets_the_error(self, cuda):
        stream, waiting = cuda.create_stream(), threading.Event()
        function = rawcuda.HostFunction(lambda _: waiting.set())
        cuda.call("cuLaunchHostFunc", stream, function, 0)
        cuda.call("cuStreamWaitValue32", stream, cuda.alloc_host(4), 1, 1)
        with ThreadPoolExecutor(1) as pool:
            status = pool.submit(cuda.status, "cuStreamSynchronize", stream)
            assert waiting.wait(60)
            crash(cuda)
            assert status.result() == Status.ILLEGAL_ADDRESS

"""What the simulator does that a GPU does not: settings, deferral, faults and counters."""

import contextlib
import ctypes
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_long, c_uint64

import pytest
from support import ROOT, rawcuda
from support.driver import PAGE, output, ptx, run
from support.rawcuda import PER_THREAD_STREAM, Status

from cudamem.testing import calls, handles

pytestmark = pytest.mark.sim

DRIVER_TABLE = ROOT / "include" / "cudamem" / "driver_table.hpp"


def control(name, result, *arguments):
    function = ctypes.CDLL(rawcuda.library_path())[f"cudamem_sim_{name}"]
    function.restype = result
    return function(*arguments)


class TestSettings:
    def test_has_every_function_of_the_runtime(self):
        wanted = re.findall(r"X\((?:\w+, )?(cu\w+), (\d+)", DRIVER_TABLE.read_text())
        assert {("cuInit", "2000"), ("cuMemAdvise", "8000")} < set(wanted)
        source = f"""
            for name, version in {wanted}:
                address = (ctypes.c_uint64 * 1)()
                cuda.call("cuGetProcAddress", name.encode(), address, int(version), 1, 0)
                if not address[0]:
                    print(name)
        """
        assert output(source, version="13020") == []

    @pytest.mark.parametrize(("version", "expected"), [("", "801 801"), ("13020", "1 ran 0")])
    def test_host_function_with_a_mode_needs_a_new_driver(self, version, expected):
        source = """
            cuda.make_current()
            function = rawcuda.HostFunction(lambda _: print("ran"))
            print(cuda.status("cuLaunchHostFunc_v2", 0, function, 0, 2))
            status = cuda.status("cuLaunchHostFunc_v2", 0, function, 0, 1)
            cuda.synchronize()
            print(status)
        """
        assert output(source, version=version) == expected.split()

    @pytest.mark.parametrize(
        ("text", "size"),
        [("", 80 << 30), ("1.5GiB", 3 << 29), ("500 mb", 500_000_000), ("4096", 4096)],
    )
    def test_memory(self, text, size):
        assert (
            output("cuda.make_current(); print(*cuda.mem_info())", memory=text) == [f"{size}"] * 2
        )

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("memory", "8 pints"),
            ("memory", "-1"),
            ("devices", "x"),
            ("vmm", "2"),
            ("version", "13"),
        ],
    )
    def test_malformed_value(self, name, value):
        result = run("print(cuda.status('cuInit', 0))", **{name: value})
        assert int(result.stdout) == Status.INVALID_VALUE
        assert f"CUDAMEM_SIM_{name.upper()}" in result.stderr

    def test_no_device(self):
        source = "print(cuda.status('cuInit', 0), cuda.status('cuCtxSynchronize'))"
        assert output(source, devices="0") == ["100", "3"]

    def test_no_virtual_memory(self):
        source = """
            cuda.make_current()
            print(cuda.create("cuDeviceGetAttribute", 102, 0))
            print(cuda.status("cuMemAddressReserve", (ctypes.c_uint64 * 1)(), 2 << 20, 0, 0, 0))
        """
        assert output(source, vmm="0") == ["0", "801"]

    def test_old_driver_lacks_new_functions(self):
        source = """
            address = (ctypes.c_uint64 * 1)(1)
            for version in (12040, 12050):
                print(cuda.status("cuGetProcAddress", b"cuCtxRecordEvent", address, version, 1, 0))
            print(address[0])
        """
        assert output(source, version="12040") == ["0", "1", "0"]

    def test_two_devices(self):
        source = """
            cuda.make_current()
            first = cuda.alloc(512)
            cuda.upload(first, b"peer")
            cuda.synchronize()
            cuda.call("cuCtxSetCurrent", other := cuda.create("cuDevicePrimaryCtxRetain", 1))
            free, total = cuda.mem_info()
            second = cuda.alloc(512)
            cuda.call("cuMemcpyPeerAsync", second, other, first, cuda.context, 4, 0)
            print(total - free, cuda.download(second, 4).decode())
            print(cuda.status("cuMemsetD8Async", first, 0, 4, 0))
            cuda.call("cuCtxEnablePeerAccess", cuda.context, 0)
            print(cuda.status("cuMemsetD8Async", first, 0, 4, 0))
        """
        assert output(source, devices="2") == ["0", "peer", "1", "0"]


class TestMemory:
    def test_device_address_faults_on_the_host(self):
        result = run("cuda.make_current(); ctypes.string_at(cuda.alloc(64), 1)")
        assert result.returncode == -signal.SIGSEGV

    def test_whole_device_costs_no_host_memory(self):
        source = """
            def resident_mib():
                return int(open("/proc/self/statm").read().split()[1]) // 256

            cuda.make_current()
            before, size, page = resident_mib(), 80 << 30, 8 << 20
            with rawcuda.Scope(cuda) as own:
                base = own.reservation(4 * size)
                for offset in range(0, size, page):
                    own.mapping(base + offset, page, own.page(page))
                cuda.memset(base, 1, 256 << 20)
                cuda.upload(base + size - 3, b"end")
                print(cuda.download(base + size - 3, 3).decode(), cuda.mem_info()[0])
                print(resident_mib() - before)
            print(resident_mib() - before)
        """
        text, free, in_use, afterwards = output(source)
        assert (text, free) == ("end", "0")
        assert 256 <= int(in_use) < 384
        assert int(afterwards) < 128

    def test_large_fill_with_zeros_keeps_its_neighbours(self, cuda, own):
        memory = own.memory(4 * PAGE)
        cuda.memset(memory, 1, 4 * PAGE)
        cuda.memset(memory + 1, 0, 4 * PAGE - 2)
        assert cuda.download(memory, 4 * PAGE) == b"\1" + bytes(4 * PAGE - 2) + b"\1"

    def test_free_async_returns_memory_in_stream_order(self, cuda, own):
        stream, before = own.stream(), cuda.mem_info()[0]
        cuda.call("cuMemFreeAsync", cuda.alloc(PAGE), stream)
        assert cuda.mem_info()[0] == before - PAGE
        cuda.synchronize(stream)
        assert cuda.mem_info()[0] == before


class TestDeferral:
    @pytest.fixture
    def flags(self, own):
        return (ctypes.c_uint8 * 2).from_address(own.pinned(2))

    def test_wait_runs_only_what_it_needs(self, cuda, own, flags):
        stream, other, event = own.stream(), own.stream(), own.event()
        cuda.memset(ctypes.addressof(flags), 1, 1, stream)
        cuda.call("cuEventRecord", event, stream)
        cuda.memset(ctypes.addressof(flags) + 1, 1, 1, stream)
        cuda.synchronize(other)
        assert list(flags) == [0, 0]
        cuda.call("cuStreamWaitEvent", other, event, 0)
        cuda.synchronize(other)
        assert list(flags) == [1, 0]

    @pytest.mark.parametrize("function", ["cuStreamQuery", "cuEventQuery"])
    def test_second_query_runs_the_work(self, cuda, own, flags, function):
        stream, event = own.stream(), own.event()
        handle = stream if function == "cuStreamQuery" else event
        cuda.call("cuEventRecord", event, stream)
        assert cuda.status(function, handle) == Status.SUCCESS
        for value in (1, 2):
            cuda.memset(ctypes.addressof(flags), value, 1, stream)
            cuda.call("cuEventRecord", event, stream)
            assert (cuda.status(function, handle), flags[0]) == (Status.NOT_READY, value - 1)
            assert (cuda.status(function, handle), flags[0]) == (Status.SUCCESS, value)

    @pytest.mark.parametrize("held", [False, True])
    def test_long_queue_runs_its_oldest_work_if_it_can(self, cuda, own, flags, held):
        stream, memory = own.stream(), own.memory(8)
        with cuda.hold(stream) if held else contextlib.nullcontext():
            cuda.memset(ctypes.addressof(flags), 1, 1, stream)
            for _ in range(1100):
                cuda.memset(memory, 0, 8, stream)
            assert flags[0] == (0 if held else 1)

    def test_held_stream_does_not_stop_the_one_that_frees_it(self, cuda, own, flags):
        held, other = own.stream(), own.stream()
        with cuda.hold(held) as release:
            function = rawcuda.HostFunction(lambda _: release())
            cuda.memset(ctypes.addressof(flags), 1, 1, held)
            cuda.call("cuLaunchHostFunc", other, function, 0)
            cuda.synchronize()
            assert flags[0] == 1

    def test_host_function_runs_once_and_without_the_lock(self, cuda, own):
        stream, entered, leave, runs = own.stream(), threading.Event(), threading.Event(), []

        @rawcuda.HostFunction
        def function(_):
            entered.set()
            runs.append(leave.wait(60))

        cuda.call("cuLaunchHostFunc", stream, function, 0)
        with ThreadPoolExecutor(2) as pool:
            waits = [pool.submit(cuda.synchronize, stream) for _ in range(2)]
            assert entered.wait(60)
            busy = [cuda.status("cuStreamQuery", stream) for _ in range(3)]
            leave.set()
            for wait in waits:
                wait.result()
        assert (busy, runs) == ([Status.NOT_READY] * 3, [True])

    def test_many_threads(self, cuda, own):
        size, threads = 512 << 10, 16
        memory, pinned = own.memory(threads * size), own.pinned(threads * size)

        def work(index):
            cuda.make_current()
            staging, target = pinned + index * size, memory + index * size
            for value in range(index, index + 20):
                ctypes.memset(staging, value, size)
                cuda.copy(target, staging, size, PER_THREAD_STREAM)
                cuda.synchronize(PER_THREAD_STREAM if value % 2 else None)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        expected = b"".join(bytes([index + 19]) * size for index in range(threads))
        assert cuda.download(memory, threads * size) == expected


class TestControl:
    def fail(self, function, nth, count, code):
        return control("fail", c_int, function.encode(), c_long(nth), c_long(count), code, 0)

    def test_failed_calls_have_no_effect(self, cuda, own):
        memory = own.memory(4)
        cuda.memset(memory, 0, 4)
        rule = self.fail("cuMemsetD8Async", 2, 2, 999)
        codes = [cuda.status("cuMemsetD8Async", memory + i, 1, 1, 0) for i in range(4)]
        assert control("unfail", c_long, rule) == 2
        assert (codes, cuda.download(memory, 4)) == ([0, 999, 999, 0], b"\1\0\0\1")

    def test_wildcard_spares_error_handling(self, cuda):
        rule = self.fail("*", 1, -1, 4)
        codes = [
            cuda.status("cuCtxSynchronize"),
            cuda.status("cuGetErrorName", 4, byref(c_uint64())),
            cuda.status("cuDriverGetVersion", byref(c_int())),
        ]
        assert control("unfail", c_long, rule) == 2
        assert codes == [4, 0, 4]

    def test_unknown_function(self):
        assert self.fail("cuMemAlloc_v2", 1, 1, 2) == -1

    def test_calls_are_counted(self, cuda):
        before = calls().get("cuMemAlloc", 0)
        cuda.free(cuda.alloc(8))
        assert calls()["cuMemAlloc"] == before + 1

    def test_handles_are_counted(self, cuda):
        before = handles()
        with rawcuda.Scope(cuda) as own:
            own.stream()
            own.event()
            own.memory(PAGE)
            own.pinned(100)
            own.managed(PAGE)
            own.pool()
            own.module(ptx())
            own.mapping(own.reservation(4 * PAGE), PAGE, own.page(PAGE))
            change = {kind: count - before[kind] for kind, count in handles().items()}
        assert handles() == before
        assert {kind: count for kind, count in change.items() if count} == {
            "streams": 1,
            "events": 1,
            "allocations": 1,
            "pages": 1,
            "mappings": 1,
            "reservations": 1,
            "reserved_address_bytes": 4 * PAGE,
            "device_bytes": 2 * PAGE,
            "host_allocations": 1,
            "pinned_bytes": 100,
            "managed_allocations": 1,
            "pools": 1,
            "modules": 1,
        }

    def test_destroying_a_context_frees_what_it_holds(self, cuda):
        before = handles()
        context = cuda.create("cuCtxCreate", 0, 0)
        cuda.create_event()
        cuda.copy(cuda.alloc(8), cuda.alloc_host(8), 8, cuda.create_stream())
        cuda.call("cuCtxDestroy", context)
        assert handles() == before

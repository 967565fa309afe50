"""How the simulator shares memory and events, and what it refuses that a GPU might not."""

import os
import tempfile
from ctypes import byref, c_uint64

import pytest
from support import rawcuda
from support.driver import PAGE, finishes, output, reports, start
from support.rawcuda import DESCRIPTOR, Opaque, Status

pytestmark = pytest.mark.sim


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def import_status(cuda, descriptor):
    return cuda.status("cuMemImportFromShareableHandle", byref(c_uint64()), descriptor, DESCRIPTOR)


class TestMemory:
    def test_only_exported_pages_cost_descriptors(self, cuda):
        before = open_descriptors()
        with rawcuda.Scope(cuda) as own:
            pages = [own.page(PAGE, DESCRIPTOR) for _ in range(2000)]
            assert open_descriptors() == before
            own.descriptor("cuMemExportToShareableHandle", pages[0])
            assert open_descriptors() == before + 2
        assert open_descriptors() == before

    def test_queued_work_and_large_clears_reach_an_exported_page(self, cuda, own):
        page = own.page(4 * PAGE, DESCRIPTOR)
        address = own.mapping(own.reservation(4 * PAGE), 4 * PAGE, page)
        cuda.memset(address, 1, 4 * PAGE)
        descriptor = own.descriptor("cuMemExportToShareableHandle", page)
        cuda.memset(address + 1, 0, 4 * PAGE - 1)
        cuda.synchronize()
        assert os.pread(descriptor, 4 * PAGE, 0) == b"\1" + bytes(4 * PAGE - 1)

    def test_races_are_found_through_an_import(self, cuda, own):
        page = own.page(PAGE, DESCRIPTOR)
        descriptor = own.descriptor("cuMemExportToShareableHandle", page)
        twin = cuda.create("cuMemImportFromShareableHandle", descriptor, DESCRIPTOR)
        own.callback(cuda.call, "cuMemRelease", twin)
        for handle in (page, twin):
            cuda.memset(own.mapping(own.reservation(PAGE), PAGE, handle), 0, 8, own.stream())
        assert reports() == ["race"]

    def test_descriptor_of_something_else(self, cuda, own):
        pool = own.descriptor("cuMemPoolExportToShareableHandle", own.pool(handle_types=DESCRIPTOR))
        with tempfile.TemporaryFile() as file:
            file.truncate(PAGE)
            descriptor = file.fileno()
            found = [import_status(cuda, descriptor), import_status(cuda, pool)]
        assert found == [Status.INVALID_VALUE] * 2
        assert import_status(cuda, descriptor) == Status.OPERATING_SYSTEM

    def test_legacy_handle_needs_the_base_of_a_live_allocation(self, cuda, own):
        freed = cuda.alloc(1024)
        handle = cuda.export("cuIpcGetMemHandle", freed)
        assert cuda.status("cuIpcGetMemHandle", byref(Opaque()), freed + 8) == Status.INVALID_VALUE
        cuda.free(freed)
        cuda.export("cuIpcGetMemHandle", own.memory(1024))  # takes the descriptor's number
        source = f"""
            cuda.make_current()
            handle = rawcuda.opaque({handle})
            print(cuda.status("cuIpcOpenMemHandle", (ctypes.c_uint64 * 1)(), handle, 1))
        """
        assert output(source) == ["1"]

    def test_external_memory_closes_its_descriptor_and_ends_its_buffers(self, cuda, own):
        page = own.page(PAGE, DESCRIPTOR)
        descriptor = os.dup(own.descriptor("cuMemExportToShareableHandle", page))
        with pytest.raises(rawcuda.DriverError):
            cuda.create("cuImportExternalMemory", (c_uint64 * 13)(1, descriptor, 0, 2 * PAGE))
        external = cuda.create("cuImportExternalMemory", (c_uint64 * 13)(1, descriptor, 0, PAGE))
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptor)
        buffer = cuda.create("cuExternalMemoryGetMappedBuffer", external, (c_uint64 * 11)(0, PAGE))
        cuda.memset(buffer, 0, 8)
        cuda.call("cuDestroyExternalMemory", external)
        assert reports() == ["race"]
        assert cuda.status("cuMemsetD8Async", buffer, 0, 8, 0) == Status.INVALID_VALUE
        cuda.free(buffer)


class TestEvents:
    @pytest.fixture
    def held(self, cuda, own):
        """A process that has recorded an event on a held stream, and that event."""
        source = """
            import os
            cuda.make_current()
            event = cuda.create("cuEventCreate", 6)
            with cuda.hold(0) as release:
                cuda.call("cuEventRecord", event, 0)
                print(cuda.export("cuIpcGetEventHandle", event).hex())
                while order := input():
                    release() if order == "release" else cuda.synchronize()
                    print("done")
                os._exit(0)
        """
        with start(source) as process:
            handle = rawcuda.opaque(bytes.fromhex(process.stdout.readline()))
            event = cuda.create("cuIpcOpenEventHandle", handle)
            own.callback(cuda.destroy_event, event)
            yield process, event

    def tell(self, process, order):
        print(order, file=process.stdin, flush=True)
        return process.stdout.readline()

    def test_wait_ends_when_the_other_process_could_get_there(self, cuda, held):
        process, event = held
        assert not finishes(cuda, "cuEventQuery", event)
        assert self.tell(process, "release") == "done\n"
        assert cuda.status("cuEventSynchronize", event) == Status.SUCCESS

    def test_work_that_it_has_waited_for_is_finished_at_once(self, cuda, held):
        process, event = held
        self.tell(process, "release")
        self.tell(process, "synchronize")
        assert cuda.status("cuEventQuery", event) == Status.SUCCESS

    def test_wait_ends_when_the_other_process_does(self, cuda, held):
        process, event = held
        self.tell(process, "")
        assert cuda.status("cuEventSynchronize", event) == Status.SUCCESS

"""The driver's rules for sharing memory and events with another process."""

import os
from ctypes import byref, c_int, c_uint64

import pytest
from support import rawcuda
from support.driver import PAGE, output
from support.rawcuda import DESCRIPTOR, Opaque, Status


def test_another_process_reads_and_writes_each_kind_of_memory(cuda, own):
    page, pool = own.page(PAGE, DESCRIPTOR), own.pool(handle_types=DESCRIPTOR)
    own.block(pool, 8)  # so that the shared one is not at the start
    addresses = own.mapping(own.reservation(PAGE), PAGE, page), own.memory(8), own.block(pool, 8)
    for address, text in zip(addresses, (b"page", b"slab", b"pool"), strict=True):
        cuda.upload(address, text)
    cuda.synchronize()
    descriptors = (
        own.descriptor("cuMemExportToShareableHandle", page),
        own.descriptor("cuMemPoolExportToShareableHandle", pool),
    )
    source = f"""
        cuda.make_current()
        own = rawcuda.Scope(cuda)
        page = cuda.create("cuMemImportFromShareableHandle", {descriptors[0]}, 1)
        pool = cuda.create("cuMemPoolImportFromShareableHandle", {descriptors[1]}, 1, 0)
        handle = rawcuda.opaque({cuda.export("cuIpcGetMemHandle", addresses[1])})
        block = rawcuda.opaque({cuda.export("cuMemPoolExportPointer", addresses[2])})
        addresses = (
            own.mapping(own.reservation({PAGE}), {PAGE}, page),
            cuda.create("cuIpcOpenMemHandle", handle, 1),
            cuda.create("cuMemPoolImportPointer", pool, ctypes.byref(block)),
        )
        print(cuda.create("cuIpcOpenMemHandle", handle, 1) == addresses[1])
        cuda.call("cuIpcCloseMemHandle", addresses[1])
        for address in addresses:
            print(cuda.download(address, 4).decode())
            cuda.upload(address, b"!")
        cuda.synchronize()
        print(cuda.status("cuMemAllocFromPoolAsync", (ctypes.c_uint64 * 1)(), 8, pool, 0) != 0)
        cuda.call("cuIpcCloseMemHandle", addresses[1])
        cuda.free(addresses[2])
    """
    assert output(source, descriptors=descriptors) == ["True", "page", "slab", "pool", "True"]
    assert [cuda.download(address, 4) for address in addresses] == [b"!age", b"!lab", b"!ool"]


def test_event_orders_work_that_nobody_here_waits_for(cuda, own):
    memory, stream, event = own.memory(4), own.stream(), cuda.create("cuEventCreate", 6)
    own.callback(cuda.destroy_event, event)
    cuda.upload(memory, b"sent", stream)
    cuda.call("cuEventRecord", event, stream)
    source = f"""
        cuda.make_current()
        handle = rawcuda.opaque({cuda.export("cuIpcGetMemHandle", memory)})
        memory = cuda.create("cuIpcOpenMemHandle", handle, 1)
        handle = rawcuda.opaque({cuda.export("cuIpcGetEventHandle", event)})
        event = cuda.create("cuIpcOpenEventHandle", handle)
        cuda.call("cuStreamWaitEvent", 0, event, 0)
        print(cuda.download(memory, 4).decode())
        cuda.upload(memory, b"back")
        cuda.call("cuEventRecord", event, 0)
        cuda.synchronize()
    """
    assert output(source) == ["sent"]
    other = own.stream()
    cuda.call("cuStreamWaitEvent", other, event, 0)
    cuda.memset(memory, ord("p"), 1, other)
    assert cuda.download(memory, 4, other) == b"pack"


def test_descriptor_keeps_the_memory_alive(cuda, own):
    with rawcuda.Scope(cuda) as briefly:
        page = briefly.page(PAGE, DESCRIPTOR)
        descriptor = own.descriptor("cuMemExportToShareableHandle", page)
        cuda.upload(briefly.mapping(briefly.reservation(PAGE), PAGE, page), b"kept")
    page = cuda.create("cuMemImportFromShareableHandle", descriptor, DESCRIPTOR)
    own.callback(cuda.call, "cuMemRelease", page)
    assert cuda.download(own.mapping(own.reservation(PAGE), PAGE, page), 4) == b"kept"


def test_export_must_be_asked_for_at_creation(cuda, own):
    for function, handle in (
        ("cuMemExportToShareableHandle", own.page(PAGE)),
        ("cuMemPoolExportToShareableHandle", own.pool()),
    ):
        assert cuda.status(function, byref(c_int()), handle, DESCRIPTOR, 0) == Status.INVALID_VALUE
    assert cuda.status("cuIpcGetEventHandle", byref(Opaque()), own.event()) != Status.SUCCESS


def test_legacy_handles_are_for_plain_allocations(cuda, own):
    for address in (own.mapping(own.reservation(PAGE), PAGE, own.page(PAGE)), own.managed(8)):
        assert cuda.status("cuIpcGetMemHandle", byref(Opaque()), address) == Status.INVALID_VALUE


def test_exporter_cannot_open_its_own_handle(cuda, own):
    handle = rawcuda.opaque(cuda.export("cuIpcGetMemHandle", own.memory(8)))
    assert cuda.status("cuIpcOpenMemHandle", byref(c_uint64()), handle, 1) == Status.INVALID_CONTEXT


def test_external_memory_takes_the_descriptor_and_shows_the_bytes(cuda, own):
    page = own.page(2 * PAGE, DESCRIPTOR)
    original = own.mapping(own.reservation(2 * PAGE), 2 * PAGE, page)
    cuda.upload(original + PAGE, b"seen")
    descriptor = os.dup(own.descriptor("cuMemExportToShareableHandle", page))
    external = cuda.create("cuImportExternalMemory", (c_uint64 * 13)(1, descriptor, 0, 2 * PAGE))
    own.callback(cuda.call, "cuDestroyExternalMemory", external)
    buffer = cuda.create("cuExternalMemoryGetMappedBuffer", external, (c_uint64 * 11)(PAGE, PAGE))
    own.callback(cuda.free, buffer)
    assert cuda.download(buffer, 4) == b"seen"
    with pytest.raises(rawcuda.DriverError):
        cuda.create("cuExternalMemoryGetMappedBuffer", external, (c_uint64 * 11)(PAGE, 2 * PAGE))

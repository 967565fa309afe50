"""The CUDA array interface, out and in."""

import gc
import weakref

import numpy as np
import pytest
from support import KIB, rawcuda, run_script
from support.buffers import (
    NUMBERS,
    PACKED,
    PADDED,
    SMALL_FLOATS,
    Foreign,
    assert_same,
    held_briefly,
    is_stuck,
    new_streams,
    sample,
    settle,
    values,
)

import cudamem as cm

SIZE = 4 * KIB


class InterfaceOnly:
    """Passes on a buffer's interface, and hides everything else about it."""

    def __init__(self, buf):
        self.keep, self.__cuda_array_interface__ = buf, buf.__cuda_array_interface__


def test_an_export_follows_version_3():
    buf = cm.DeviceBuffer((4, 3), "float32")
    interface = buf[1:].__cuda_array_interface__
    assert type(interface) is dict
    assert interface == {
        "shape": (3, 3),
        "typestr": "<f4",
        "data": (buf.ptr + 12, False),
        "strides": None,
        "stream": 1,
        "version": 3,
    }
    assert interface["data"][1] is False
    assert buf[0][0].__cuda_array_interface__["shape"] == ()


def test_a_consumer_cannot_spoil_the_next_export():
    buf = cm.DeviceBuffer(2, PACKED)
    first = buf.__cuda_array_interface__
    first["descr"].clear()
    first.clear()
    assert buf.__cuda_array_interface__["descr"] == PACKED.descr


@pytest.mark.parametrize("dtype", [*NUMBERS, "M8[ns]", "S5", "U3", "V7", PACKED, PADDED], ids=str)
def test_a_dtype_survives_the_interface(dtype):
    data = sample((2, 3), dtype)
    buf = cm.DeviceBuffer.from_host(data)
    assert buf.__cuda_array_interface__["typestr"] == data.dtype.str
    imported = cm.asbuffer(InterfaceOnly(buf))
    assert imported.ptr == buf.ptr
    assert_same(imported.to_host(), data)


def test_records_whose_fields_are_out_of_order_are_exported():
    dtype = np.dtype("i4,f8")[["f1", "f0"]]
    assert cm.DeviceBuffer(2, dtype).__cuda_array_interface__["typestr"] == "|V12"


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_small_floats_are_opaque_rather_than_ieee(dtype):
    buf = cm.DeviceBuffer.full(2, 1.5, dtype)
    exporter = InterfaceOnly(buf)
    assert np.dtype(exporter.__cuda_array_interface__["typestr"]).kind == "V"
    assert cm.asbuffer(exporter).dtype == np.dtype(f"V{buf.dtype.itemsize}")
    exporter.dtype = buf.dtype  # as a CuPy array has
    assert_same(cm.asbuffer(exporter).to_host(), np.full(2, 1.5, dtype))


def test_empty_buffers_and_slices_export_pointer_0_and_come_back():
    whole = cm.DeviceBuffer((4, 3), "int16")
    for buf in (cm.DeviceBuffer((0, 3), "int16"), whole[2:2], whole[4:], whole[3:1]):
        assert buf.__cuda_array_interface__["data"] == (0, False)
        imported = cm.asbuffer(InterfaceOnly(buf))
        imported.copy_from(InterfaceOnly(buf))
        buf.copy_to_async(InterfaceOnly(imported))
        assert (imported.ptr, imported.copy().to_host().shape) == (0, (0, 3))
    assert cm.asbuffer(Foreign(whole.ptr, (0,), strides=(7,))).ptr == 0


def test_readonly_survives_import_and_export():
    buf = cm.DeviceBuffer.zeros(8)
    imported = cm.asbuffer(InterfaceOnly(cm.asbuffer(InterfaceOnly(buf.as_readonly()))[2:]))
    assert imported.readonly and imported.__cuda_array_interface__["data"] == (buf.ptr + 2, True)
    for write in (imported.zero, lambda: cm.DeviceBuffer(6).copy_to(InterfaceOnly(imported))):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert buf.__cuda_array_interface__["data"] == (buf.ptr, False)


@pytest.mark.parametrize("own", ["default", "stream", "closed stream"])
def test_the_exported_stream_covers_work_on_every_stream(cuda, own):
    stream, busy = new_streams(2)
    buf = cm.DeviceBuffer.zeros(SIZE, stream=None if own == "default" else stream)
    if own == "closed stream":
        stream.close()
    for value in (1, 2):
        with held_briefly(busy):
            buf.memset(value, stream=busy)
            interface = buf.__cuda_array_interface__
            assert cuda.download(buf.ptr, SIZE, interface["stream"]) == bytes([value]) * SIZE


def test_exporting_does_not_wait_and_a_writing_consumer_follows_reads(cuda):
    own, busy = new_streams(2)
    buf, result = cm.DeviceBuffer.full(SIZE, 1, "uint8", stream=own), cm.PinnedHostBuffer(SIZE)
    with cm.testing.hold(busy):
        buf.copy_to_async(result, stream=busy)
        cuda.memset(buf.ptr, 2, SIZE, buf.__cuda_array_interface__["stream"])
        assert is_stuck(own)
    assert (values(result), values(buf)) == ({1}, {2})


@pytest.mark.parametrize("exporter", ["buffer", "view"])
def test_exported_memory_is_safe_from_reuse_whatever_stream_reads_it(cuda, scope, pool, exporter):
    unknown = scope.stream()
    buf, result = cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool), cm.DeviceBuffer.zeros(SIZE)
    address, _ = (buf if exporter == "buffer" else buf[:]).__cuda_array_interface__["data"]
    settle()
    with cm.testing.hold(unknown):
        cuda.copy(result.ptr, address, SIZE, unknown)
        del buf
        successor = cm.DeviceBuffer.full(SIZE, 2, "uint8", pool=pool)
        successor.stream.query()
    cuda.synchronize(unknown)
    assert (values(result), values(successor)) == ({1}, {2})


def test_a_consumer_that_holds_the_object_keeps_the_memory_past_close(cuda, pool):
    with cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool) as buf:
        consumer = InterfaceOnly(buf)
    del buf
    settle()
    with cm.DeviceBuffer.zeros(SIZE, pool=pool):
        assert values(cm.asbuffer(consumer)) == {1}
    del consumer
    settle()
    assert pool.stats().allocations == 0


def test_an_import_shares_the_memory_and_keeps_the_exporter(cuda, scope):
    address = scope.memory(24)
    cuda.upload(address, np.arange(6, dtype="int32"))
    foreign = Foreign(address, (2, 3), "int32")
    reference = weakref.ref(foreign)
    row = cm.asbuffer(foreign)[1]
    del foreign
    gc.collect()
    assert reference() is not None
    assert (row.ptr, row.pool, row.to_host().tolist()) == (address + 12, None, [3, 4, 5])
    row.zero()
    assert cuda.download(address + 12, 12) == bytes(12)
    del row
    settle()
    assert reference() is None


@pytest.mark.parametrize("use", ["asbuffer", "asbuffer on a stream", "copy_from_async"])
@pytest.mark.parametrize("named", ["handle", 1, 2, None, 0])
def test_an_array_that_a_busy_stream_is_filling_is_read_whole(cuda, scope, named, use):
    address, ours = scope.memory(SIZE), cm.Stream()
    theirs = scope.stream() if named == "handle" else named or rawcuda.LEGACY_STREAM
    result = cm.DeviceBuffer.zeros(SIZE, stream=ours)
    cuda.memset(address, 1, SIZE, theirs)
    settle()
    with cm.testing.hold(theirs):
        cuda.memset(address, 7, SIZE, theirs)
        source = Foreign(address, (SIZE,), stream=theirs if named == "handle" else named)
        if use != "copy_from_async":
            source = cm.asbuffer(source, stream=None if use == "asbuffer" else ours)
        result.copy_from_async(source)
        assert is_stuck(ours)
    assert values(result) == {7}


def test_the_producers_stream_is_not_used_after_the_import(cuda, scope):
    address, theirs = scope.memory(SIZE), cuda.create_stream()
    cuda.memset(address, 7, SIZE, theirs)
    buf = cm.asbuffer(Foreign(address, (SIZE,), stream=theirs))
    cuda.destroy_stream(theirs)
    assert values(buf) == {7} and buf.__cuda_array_interface__["stream"] == 1


def test_a_blocking_copy_to_a_foreign_array_has_landed_for_any_stream(cuda, scope):
    address, theirs, ours = scope.memory(SIZE), scope.stream(), cm.Stream()
    with held_briefly(ours):
        buf = cm.DeviceBuffer.full(SIZE, 3, "uint8", stream=ours)
        buf.copy_to(Foreign(address, (SIZE,), stream=theirs))
        assert cuda.download(address, SIZE, theirs) == bytes([3]) * SIZE


def test_asbuffer_of_a_buffer_is_a_view_on_the_stream_given():
    stream, buf = cm.Stream(), cm.DeviceBuffer(3, PADDED)
    alias = cm.asbuffer(buf, stream=stream)
    assert (alias.ptr, alias.dtype, alias.stream) == (buf.ptr, buf.dtype, stream)
    assert alias.__cuda_array_interface__["stream"] == stream.handle
    alias.close()
    assert not buf.closed and buf.stream != stream


@pytest.mark.parametrize(
    "entries",
    [
        {"version": 0},
        {"version": 2},
        {"strides": (12, 12, 4)},
        {"strides": [12, 0, 4]},
        {"strides": None, "mask": None, "stream": None, "descr": [("", "<f4")]},
        {"shape": [np.int64(2), 1, 3]},
    ],
    ids=str,
)
def test_every_legal_spelling_is_accepted(entries):
    foreign = Foreign.over(cm.DeviceBuffer.full((2, 1, 3), 2, "float32"))
    foreign.__cuda_array_interface__.update(entries)
    assert_same(cm.asbuffer(foreign).to_host(), np.full((2, 1, 3), 2, "float32"))


@pytest.mark.parametrize("strides", [(4, 8), (24, 8), (16, 4), (0, 4), (-12, 4)], ids=str)
def test_an_array_that_is_not_c_contiguous_is_refused_with_advice(strides):
    foreign = Foreign.over(cm.DeviceBuffer((2, 3), "float32"), strides=strides)
    with pytest.raises(ValueError, match="C-contiguous.*ascontiguousarray"):
        cm.asbuffer(foreign)


@pytest.mark.parametrize(
    "entries",
    [
        *({key: ...} for key in ("shape", "typestr", "data", "version")),
        *({"shape": shape} for shape in (None, 4, (-4,), (4.0,), (2**62, 4), (2**45,))),
        *({"typestr": typestr} for typestr in (None, 4, "", "x9", "|O", ">f4", "|V0", "(2,")),
        *({"data": data} for data in (None, 4096, (), (0, False), (-1, False), (2**64, False))),
        *({"data": data} for data in (("0", False), (None, False), (4096, False))),
        *({"strides": strides} for strides in (4, (), (4, 4), (4.0,))),
        *({"stream": stream} for stream in (-1, 3, "1", 1.5, 2**64)),
        *({"version": version} for version in (None, "3", -1, 4)),
        *({"typestr": "|V4", "descr": descr} for descr in (4, [("a", "<f8")], [("a",)], [4])),
        {"mask": object()},
    ],
    ids=lambda entries: "mask" if "mask" in entries else str(entries),
)
def test_a_malformed_interface_raises_before_anything_is_written(entries):
    memory, source = cm.DeviceBuffer.zeros(4, "float32"), cm.DeviceBuffer.full(4, 1, "float32")
    foreign = Foreign.over(memory)
    merged = {**foreign.__cuda_array_interface__, **entries}
    foreign.__cuda_array_interface__ = {k: v for k, v in merged.items() if v is not ...}
    for use in (cm.asbuffer, source.copy_to):
        with pytest.raises((TypeError, ValueError)):
            use(foreign)
    assert values(memory) == {0}


def test_an_interface_must_be_a_dict_about_gpu_memory():
    array = np.zeros(8, "uint8")
    foreign = Foreign(array.ctypes.data, (8,))
    with pytest.raises(ValueError, match="no GPU can reach"):
        cm.asbuffer(foreign)
    for interface in (None, [], "shape"):
        foreign.__cuda_array_interface__ = interface
        with pytest.raises(TypeError, match="dict"):
            cm.asbuffer(foreign)


def test_asbuffer_points_host_data_to_from_host():
    for source in (np.zeros(4), b"abcd", None, [1], cm.PinnedHostBuffer(4)):
        with pytest.raises(TypeError, match="from_host"):
            cm.asbuffer(source)


def test_an_error_from_the_exporter_is_passed_on():
    class Failing:
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("requires grad")

    for use in (cm.asbuffer, cm.DeviceBuffer(4).copy_from):
        with pytest.raises(RuntimeError, match="requires grad"):
            use(Failing())


@pytest.mark.sim
def test_an_import_is_on_the_device_of_its_pointer():
    script = """
        import pytest
        from support.buffers import Foreign
        there = cm.DeviceBuffer.full(4, 7, "uint8", device=1)
        here = cm.DeviceBuffer(4, stream=cm.Stream(0))
        here.copy_from(Foreign.over(there))
        for buf in (cm.asbuffer(Foreign.over(there)), cm.DeviceBuffer.from_ptr(there.ptr, 4), here):
            print(buf.device.ordinal, buf.to_host()[0])
        pytest.raises(ValueError, cm.asbuffer, Foreign.over(there), stream=here.stream)
        pytest.raises(ValueError, cm.DeviceBuffer.from_ptr, there.ptr, 4, stream=here.stream)
        print(cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "1 7\n1 7\n0 7\n[]\n"

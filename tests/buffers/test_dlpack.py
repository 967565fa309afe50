"""DLPack, out and in, against a ctypes peer and NumPy."""

import gc
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import KIB, rawcuda, run_script
from support.buffers import (
    NUMBERS,
    PACKED,
    Foreign,
    assert_same,
    held_briefly,
    is_stuck,
    new_streams,
    sample,
    settle,
    values,
)
from support.rawdlpack import (
    CODES,
    CPU,
    CUDA,
    CUDA_MANAGED,
    IS_COPIED,
    READ_ONLY,
    Consumed,
    Producer,
    capsule_name,
)

import cudamem as cm
from cudamem.runtime.spare_streams import drop_spares

SIZE = 4 * KIB
V1 = (1, 0)
TYPE_CODES = {name: CODES[np.dtype(name).kind] for name in NUMBERS}
TYPE_CODES |= {"bfloat16": 4, "float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9}
TYPE_CODES |= {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12}
TYPE_CODES |= {"float8_e5m2fnuz": 13, "float8_e8m0fnu": 14}

both_kinds = pytest.mark.parametrize("version", [None, V1], ids=["legacy", "versioned"])
new_numpy = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.2.5", reason="needs DLPack 1.0 in NumPy"
)


@both_kinds
def test_an_export_describes_the_buffer(version):
    buf = cm.DeviceBuffer((5, 3, 2), "float32")
    assert buf.__dlpack_device__() == (CUDA, 0)
    with Consumed(buf[1:].__dlpack__(max_version=version)) as tensor:
        assert (tensor.ptr, tensor.byte_offset, tensor.device) == (buf.ptr + 24, 0, (CUDA, 0))
        assert (tensor.shape, tensor.strides, tensor.dtype) == ((4, 3, 2), (6, 2, 1), (2, 32, 1))
        assert not tensor.flags


def test_the_capsule_is_the_newest_kind_that_the_consumer_knows():
    buf = cm.DeviceBuffer(4)
    for version in (None, (0, 8)):
        assert capsule_name(buf.__dlpack__(max_version=version)) == b"dltensor"
    for version in (V1, (1, 3), (2, 0)):
        with Consumed(buf.__dlpack__(max_version=version)) as tensor:
            assert tensor.version[0] == 1


@pytest.mark.parametrize(("name", "code"), TYPE_CODES.items())
def test_each_dtype_has_its_own_code_both_ways(name, code):
    data = sample(6, name)
    buf, bits = cm.DeviceBuffer.from_host(data), 8 * data.itemsize
    with Consumed(buf.__dlpack__(max_version=V1)) as tensor:
        assert tensor.dtype == (code, bits, 1)
    assert_same(cm.from_dlpack(Producer(buf.ptr, (6,), code=code, bits=bits)).to_host(), data)


@pytest.mark.parametrize("dtype", [PACKED, "S4", "M8[s]", "longdouble", ml_dtypes.int4], ids=str)
def test_a_dtype_without_a_code_is_refused(dtype):
    with pytest.raises(BufferError, match="no type"):
        cm.DeviceBuffer(4, dtype).__dlpack__(max_version=V1)


@both_kinds
def test_empty_and_0d_buffers_go_both_ways(version):
    whole = cm.DeviceBuffer.full((4, 3), 5, "int16")
    for buf in (cm.DeviceBuffer((0, 3), "int16"), whole[2:2], whole[1][2]):
        with Consumed(buf.__dlpack__(max_version=version)) as tensor:
            assert (tensor.ptr, tensor.shape) == (buf.ptr if buf.size else 0, buf.shape)
        for source in (buf.__dlpack__(max_version=version), Producer.over(buf, version=version)):
            assert_same(cm.from_dlpack(source).copy().to_host(), np.full(buf.shape, 5, "int16"))
        buf.copy_from(Producer.over(buf, version=version))


def test_readonly_survives_import_and_export():
    buf = cm.DeviceBuffer.zeros(8)
    imported = cm.from_dlpack(Producer.over(buf, flags=READ_ONLY))
    again = cm.from_dlpack(imported[2:].__dlpack__(max_version=V1))
    with Consumed(again.__dlpack__(max_version=V1)) as tensor:
        assert tensor.flags == READ_ONLY
    for write in (again.zero, lambda: buf.copy_to(Producer.over(buf.copy(), flags=READ_ONLY))):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(BufferError, match="read-only"):
        again.__dlpack__()


def test_a_legacy_producer_is_readonly_if_its_array_interface_says_so():
    buf = cm.DeviceBuffer(8)
    producer = Producer.over(buf, version=None)
    assert not cm.from_dlpack(producer).readonly
    producer.__cuda_array_interface__ = buf.as_readonly().__cuda_array_interface__
    assert cm.from_dlpack(producer).readonly


def test_copy_is_made_only_when_asked_for(cuda):
    buf = cm.DeviceBuffer.from_host(b"abcd").as_readonly()
    for copy in (None, False):
        with Consumed(buf.__dlpack__(max_version=V1, copy=copy, dl_device=(CUDA, 0))) as tensor:
            assert (tensor.ptr, tensor.flags) == (buf.ptr, READ_ONLY)
    with Consumed(buf.__dlpack__(max_version=V1, copy=True)) as tensor:
        assert tensor.ptr != buf.ptr and tensor.flags == IS_COPIED
        assert cuda.download(tensor.ptr, 4) == b"abcd"


@new_numpy
def test_numpy_gets_a_device_buffer_only_as_a_copy():
    data = sample((2, 3), "int32")
    buf = cm.DeviceBuffer.from_host(data)
    assert_same(np.from_dlpack(buf, device="cpu"), data)
    with pytest.raises(BufferError):
        np.from_dlpack(buf, device="cpu", copy=False)
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(buf)
    with pytest.raises(BufferError):
        buf.__dlpack__(dl_device=(CUDA, 1))


@new_numpy
@pytest.mark.parametrize("dtype", NUMBERS)
def test_numpy_shares_a_pinned_buffer(dtype):
    data = sample((2, 3), dtype)
    pin = cm.PinnedHostBuffer.from_host(data)
    assert pin.__dlpack_device__() == (CPU, 0)
    array = np.from_dlpack(pin)
    assert_same(array, data)
    assert array.ctypes.data == pin.ptr and array.flags.writeable
    assert not np.from_dlpack(pin.as_readonly()).flags.writeable
    assert not np.shares_memory(np.from_dlpack(pin, copy=True), array)


def test_bad_export_arguments_raise_and_hold_nothing(pool):
    with cm.DeviceBuffer(4, pool=pool) as buf:
        bad = [{"stream": stream} for stream in (0, -2, 3, "1", 1.5)]
        for arguments in [*bad, {"max_version": 1}, {"dl_device": 2}]:
            with pytest.raises((TypeError, ValueError)):
                buf.__dlpack__(**arguments)
    assert pool.stats().allocations == 0


@both_kinds
@pytest.mark.parametrize("end", ["dropped", "consumed", "other thread", "imported"])
def test_an_export_holds_the_memory_once_until_its_deleter_runs(pool, version, end):
    buf = cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool)
    references = sys.getrefcount(buf)
    export, view = buf.__dlpack__(max_version=version), buf[:]
    buf.close()
    if end != "dropped":
        export = cm.from_dlpack(export) if end == "imported" else Consumed(export)
    if end == "consumed":
        export.delete()
    elif end == "other thread":
        thread = threading.Thread(target=export.delete)
        thread.start()
        thread.join()
    del export
    settle()
    assert pool.stats().allocations == 1 and values(view) == {1}
    export = view.__dlpack__(max_version=version)
    del view
    assert pool.stats().allocations == 1
    del export
    assert pool.stats().allocations == 0 and sys.getrefcount(buf) == references


def test_a_capsule_can_die_while_an_exception_unwinds(pool):
    with pytest.raises(ZeroDivisionError):
        print(cm.DeviceBuffer(4, pool=pool).__dlpack__(), 1 / 0)
    assert pool.stats().allocations == 0


@both_kinds
def test_an_imports_deleter_runs_once_after_its_views_and_its_work(version):
    stream = cm.Stream()
    producer = Producer.over(cm.DeviceBuffer(SIZE), version=version)
    view = cm.from_dlpack(producer)[8:]
    settle()
    assert (producer.unconsumed, producer.deletions) == (0, 0)
    with cm.testing.hold(stream):
        view.memset(1, stream=stream)
        del view
        assert is_stuck(stream) and producer.deletions == 0
    stream.synchronize()
    assert producer.deletions == 1
    settle()
    assert producer.deletions == 1


def test_ten_thousand_exchanges_leak_nothing(pool):
    stream = cm.Stream()

    def exchange(count):
        for turn in range(count):
            buf = cm.DeviceBuffer(256, pool=pool)
            capsule = buf.__dlpack__(stream=stream.handle, max_version=V1 if turn & 1 else None)
            if turn & 2:
                cm.from_dlpack(capsule, stream=stream)
        del buf, capsule
        settle()
        return tracemalloc.get_traced_memory()[0]

    pool._audit(always=False)
    tracemalloc.start()
    try:
        before = exchange(500)
        assert exchange(10_000) - before < 50 * KIB
    finally:
        tracemalloc.stop()
    assert pool.stats().allocations == 0


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("named", ["handle", None, 1, 2])
def test_the_consumers_stream_waits_for_queued_work(cuda, scope, named, copy):
    own, busy = new_streams(2)
    stream = scope.stream() if named == "handle" else named
    buf = cm.DeviceBuffer.zeros(SIZE, stream=own)
    cuda.synchronize(stream or 1)
    with cm.testing.hold(busy):
        buf.memset(7, stream=busy)
        tensor = Consumed(buf.__dlpack__(stream=stream, max_version=V1, copy=copy))
        assert is_stuck(cm.Stream.borrow(stream or 1))
    with tensor:
        assert cuda.download(tensor.ptr, SIZE, stream or 1) == bytes([7]) * SIZE


@pytest.mark.parametrize("told", [True, False], ids=["stream named", "stream -1"])
def test_memory_is_not_reused_under_a_consumers_queued_work(cuda, scope, pool, told):
    theirs = scope.stream()
    buf, result = cm.DeviceBuffer.full(SIZE, 1, "uint8", pool=pool), cm.DeviceBuffer.zeros(SIZE)
    settle()
    with cm.testing.hold(theirs):
        with Consumed(buf.__dlpack__(stream=theirs if told else -1)) as tensor:
            cuda.copy(result.ptr, tensor.ptr, SIZE, theirs)
        del buf
        successor = cm.DeviceBuffer.full(SIZE, 2, "uint8", pool=pool)
        successor.stream.query()
    cuda.synchronize(theirs)
    assert (values(result), values(successor)) == ({1}, {2})


def test_a_consumer_may_destroy_its_stream_before_the_memory_is_freed(cuda, pool):
    theirs, buf = cuda.create_stream(), cm.DeviceBuffer.zeros(SIZE, pool=pool)
    with Consumed(buf.__dlpack__(stream=theirs)) as tensor:
        cuda.memset(tensor.ptr, 1, SIZE, theirs)
        cuda.destroy_stream(theirs)
        assert values(buf) == {1}
    del buf
    assert values(cm.DeviceBuffer.zeros(SIZE, pool=pool)) == {0}


@pytest.mark.parametrize("home", ["default", "stream"])
@pytest.mark.parametrize("consumer", ["default", "stream"])
def test_to_host_sees_what_a_consumer_has_queued(cuda, scope, home, consumer):
    theirs = scope.stream() if consumer == "stream" else rawcuda.LEGACY_STREAM
    buf = cm.DeviceBuffer.zeros(SIZE, stream=cm.Stream() if home == "stream" else None)
    with Consumed(buf.__dlpack__(stream=theirs)) as tensor, held_briefly(theirs):
        cuda.memset(tensor.ptr, 9, SIZE, theirs)
        assert values(buf) == {9}


def test_the_producer_is_told_the_stream_and_never_0_or_2():
    stream, producer = cm.Stream(), Producer.over(cm.DeviceBuffer(4))
    for given in (None, 0, 2, stream):
        cm.from_dlpack(producer, stream=given)
    assert cm.asbuffer(producer, stream=stream).stream == stream
    assert producer.streams == [1, 1, 1, stream.handle, stream.handle]


def test_a_tensor_that_a_busy_stream_is_filling_is_read_whole(cuda, scope):
    address, theirs, (first, second) = scope.memory(SIZE), scope.stream(), new_streams(2)
    result = cm.PinnedHostBuffer.zeros(SIZE)

    class Busy(Producer):
        def __dlpack__(self, *, stream):  # from before DLPack 1.0
            cuda.order(theirs, stream)
            return super().__dlpack__(stream=stream)

    with cm.testing.hold(theirs):
        cuda.memset(address, 7, SIZE, theirs)
        cm.from_dlpack(Busy(address, (SIZE,)), stream=first).copy_to_async(result, stream=second)
        assert is_stuck(second)
    assert values(result) == {7}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"strides": (3, 3, 1)},
        {"strides": (3, 99, 1)},
        {"device": (CUDA_MANAGED, 0)},
        {"has_deleter": False},
        {"version": (1, 99)},
        {"version": None},
    ],
    ids=str,
)
def test_every_legal_tensor_is_imported_at_its_byte_offset(fields):
    data = sample(8, "uint32")
    memory = cm.DeviceBuffer.from_host(data)
    producer = Producer(memory.ptr, (2, 1, 3), bits=32, byte_offset=8, keep=memory, **fields)
    with cm.from_dlpack(producer) as buf:
        assert (buf.ptr, buf.pool, buf.readonly) == (memory.ptr + 8, None, False)
        assert_same(buf.to_host(), data[2:].reshape(2, 1, 3))
    settle()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"strides": (1, 2)}, "ascontiguousarray"),
        ({"strides": (6, 2)}, "C-contiguous"),
        ({"version": (2, 0)}, "DLPack 2"),
        ({"lanes": 4}, "vector"),
        ({"code": 3}, "code 3"),
        ({"code": 17, "bits": 4}, "packs its float4"),
        ({"ndim": -1}, "malformed"),
        ({"shape": (2, -3)}, "negative"),
        ({"shape": (2**40, 2**40)}, "too large"),
        ({"data": 0}, "no data"),
        ({"device": (CPU, 0)}, "from_host"),
        ({"device": (10, 0)}, "not on a CUDA device"),
        ({"device": (CUDA, 999)}, "device"),
    ],
    ids=str,
)
def test_a_refused_tensor_is_given_back_exactly_once(fields, reason):
    memory = cm.DeviceBuffer(64)
    producer = Producer(**{"data": memory.ptr, "shape": (2, 3), **fields})
    with pytest.raises((BufferError, ValueError), match=reason):
        cm.from_dlpack(producer)
    gc.collect()
    producer.drop_unconsumed()
    assert producer.deletions == len(producer.capsules)


def test_a_capsule_is_consumed_only_once():
    capsule = cm.DeviceBuffer.from_host(b"ab").__dlpack__()
    buf = cm.from_dlpack(capsule)
    assert capsule_name(capsule) == b"used_dltensor"
    with pytest.raises(ValueError, match="consumed"):
        cm.from_dlpack(capsule)
    assert buf.to_host().tobytes() == b"ab"


def test_from_dlpack_refuses_other_objects():
    for source in (None, b"ab", Foreign.over(cm.DeviceBuffer(4))):
        with pytest.raises(TypeError, match="DLPack"):
            cm.from_dlpack(source)
    for source in (np.zeros(4), cm.PinnedHostBuffer(4)):
        with pytest.raises(ValueError, match="from_host"):
            cm.from_dlpack(source)


def test_asbuffer_falls_back_on_the_array_interface():
    class Records(Foreign):
        def __dlpack_device__(self):
            return CUDA, 0

        def __dlpack__(self, **options):
            raise BufferError("no such type")

    records = Records.over(cm.DeviceBuffer(3, PACKED), descr=PACKED.descr)
    assert cm.asbuffer(records).dtype == PACKED


@pytest.mark.sim
def test_the_device_id_goes_both_ways():
    script = """
        import pytest
        from support.rawdlpack import Consumed
        buf = cm.DeviceBuffer.zeros(4, device=1)
        with Consumed(buf.__dlpack__()) as tensor:
            back = cm.from_dlpack(buf.__dlpack__())
            print(buf.__dlpack_device__(), tensor.device, back.device.ordinal)
        pytest.raises(ValueError, cm.from_dlpack, buf.__dlpack__(), stream=cm.Stream(0))
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "(2, 1) (2, 1) 1\n"


class DLPackView:
    """Another library's view of a buffer."""

    def __init__(self, buf):
        self.__dlpack__, self.__dlpack_device__ = buf.__dlpack__, buf.__dlpack_device__


def test_closing_during_a_copy_from_a_foreign_array_raises():
    buf, source = cm.DeviceBuffer(8, stream=cm.Stream()), DLPackView(cm.DeviceBuffer.zeros(8))
    source.__dlpack_device__ = lambda: buf.close() or (2, 0)
    with pytest.raises(ValueError, match="closed"):
        buf.copy_from(source)


@pytest.mark.sim
def test_streams_that_took_a_buffer_do_not_pile_up():
    drop_spares()
    buf, before = cm.DeviceBuffer.zeros(8), cm.testing.handles()["streams"]
    for _ in range(200):
        with cm.Stream() as stream:
            buf.__dlpack__(stream=stream)
    drop_spares()
    assert cm.testing.handles()["streams"] < before + 20

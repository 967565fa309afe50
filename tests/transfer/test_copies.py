"""What a copy accepts as its other side, and that the right bytes arrive."""

import array as stdlib_array
import ctypes
import mmap

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KIB, MIB, run_script
from support.buffers import DTYPES, PACKED, PADDED, Foreign, assert_same, sample, values
from support.rawdlpack import Producer

import cudamem as cm

LAYOUTS = {
    "contiguous": lambda a: a,
    "rows": lambda a: a[::2],
    "columns": lambda a: a[..., 1::2],
    "window": lambda a: a[1:5, 2:4, 1:7],
    "reversed": lambda a: a[::-1, :, ::-1],
    "fortran": lambda a: a.T,
    "swapped axes": lambda a: a.swapaxes(0, 1),
    "one column": lambda a: a[:, 3, 2],
    "unit axes": lambda a: a[None, 2:3, :, None, 4:5],
    "0-d": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0, ::2],
}


class Direction:
    """Copies that have finished on return, made in the blocking or the queued way."""

    def __init__(self, blocking):
        self.suffix = "" if blocking else "_async"

    def _copy(self, name, buf, other):
        getattr(buf, name + self.suffix)(other)
        if self.suffix:
            buf.stream.synchronize()

    def into(self, buf, source):
        self._copy("copy_from", buf, source)

    def out_of(self, buf, target):
        self._copy("copy_to", buf, target)

    def new(self, source):
        return getattr(cm.DeviceBuffer, "from_host" + self.suffix)(source)


@pytest.fixture(params=["blocking", "async"])
def copy(request):
    return Direction(request.param == "blocking")


def check_both_ways(copy, whole, select):
    """Upload a part of `whole`; then download over that part, and over nothing else."""
    part = select(whole)
    native = part.dtype.newbyteorder("=")
    buf = copy.new(part)
    assert_same(buf.to_host(), part.astype(native))
    news = sample(part.shape, native, seed=1)
    expected = whole.copy()
    select(expected)[...] = news
    copy.into(buf, news)
    copy.out_of(buf, part)
    assert_same(whole, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_there_and_back(copy, dtype):
    check_both_ways(copy, sample((4, 5), dtype), lambda a: a)
    check_both_ways(copy, sample((4, 5), dtype), lambda a: a.T[::2])


@pytest.mark.parametrize("select", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_goes_there_and_back(copy, select):
    for dtype in ("uint8", "float32", ">i8", "S3"):
        check_both_ways(copy, sample((6, 5, 8), dtype), select)


def test_views_of_pinned_memory_in_any_layout(copy):
    whole = cm.PinnedHostBuffer.from_host(sample((6, 5, 8), "int16")).numpy()
    for select in LAYOUTS.values():
        check_both_ways(copy, whole, select)


def test_broadcast_overlapping_and_unaligned_sources(copy):
    row = sample(9, "int32")
    sources = [
        np.broadcast_to(row, (4, 9)),
        np.broadcast_to(row[:, None], (9, 4)),
        np.broadcast_to(row[0], (3, 3)),
        np.lib.stride_tricks.sliding_window_view(row, 3),
        sample(41)[1:].view("float64"),
        sample(7, PACKED)["position"],
    ]
    for source in sources:
        assert_same(copy.new(source).to_host(), source)


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (0, 3), (3, 0)], ids=str)
def test_a_stride_that_is_never_taken_is_ignored(copy, shape):
    whole = sample(3, "int32")
    strides = [4 if length == 3 else -(2**40) for length in shape]
    source = np.lib.stride_tricks.as_strided(whole, shape, strides)
    target = np.lib.stride_tricks.as_strided(np.zeros_like(whole), shape, strides)
    copy.out_of(copy.new(source), target)
    assert_same(target, source)


def test_a_result_of_broadcast_arrays_is_not_downloaded_into(copy):
    target, source = np.broadcast_arrays(np.zeros(3), np.ones((2, 3)))
    with pytest.raises(ValueError, match="read-only"):
        copy.out_of(copy.new(source), target)
    assert not target.any()


def test_a_dtype_that_was_resized_in_place_has_its_new_size(copy):
    for name in "abcdefghijklmnop":  # where it lies in a hash table must not matter
        dtype, whole = np.dtype([(name, "V64")]), np.ones(64, "uint8")
        buf = cm.DeviceBuffer.zeros(1, dtype).view(dtype)
        dtype.__setstate__(np.dtype([(name, "V1")]).__reduce__()[2])
        with pytest.raises(ValueError, match="sizes that differ"):
            copy.out_of(buf, np.ndarray(1, dtype, whole))
        assert whole.all()


def test_big_endian_floats_arrive_as_numbers(copy):
    source = np.array([1, 2, 3], ">f4")
    buf = copy.new(source)
    assert buf.dtype == np.float32
    assert buf.view("uint8").to_host().tobytes() == np.array([1, 2, 3], "=f4").tobytes()
    assert source.tolist() == [1, 2, 3]
    target = np.zeros(3, ">f4")
    copy.out_of(buf, target)
    assert target.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "dtype",
    [
        *(">" + code for code in ("u2", "i4", "f2", "f8", "c8", "c16", "M8[s]", "U3")),
        PACKED.newbyteorder(">"),
        PADDED.newbyteorder(">"),
        [("big", ">i4"), ("little", "<i4"), ("text", "S2")],
        [("grid", ">u2", (2, 3)), ("byte", "u1")],
        [("outer", [("a", ">f4"), ("b", "<u2")], (2,)), ("z", ">c8")],
    ],
    ids=str,
)
def test_another_byte_order_is_converted(copy, dtype):
    check_both_ways(copy, sample((4, 6), dtype), lambda a: a)
    check_both_ways(copy, sample((4, 6), dtype), lambda a: a[::-1, ::2])


def test_bytes_can_be_uploaded_but_not_downloaded_into(copy):
    data = bytes(range(8))
    buf = cm.DeviceBuffer(2, "int32")
    copy.into(buf, data)
    assert buf.to_host().tobytes() == copy.new(data).to_host().tobytes() == data
    target = bytes(8)
    frozen = np.zeros(2, "int32")
    frozen.flags.writeable = False
    pin = cm.PinnedHostBuffer.zeros(8).as_readonly()
    for readonly in (target, memoryview(target), frozen, np.int64(0), pin):
        with pytest.raises(ValueError, match="read-only"):
            copy.out_of(buf.view("uint8"), readonly)
        assert not np.frombuffer(readonly, "uint8").any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(24),
        lambda: mmap.mmap(-1, 24),
        lambda: stdlib_array.array("i", [0] * 6),
        lambda: (ctypes.c_int32 * 3 * 2)(),
        lambda: memoryview(bytearray(24)).cast("i", (2, 3)),
        lambda: memoryview(bytearray(48))[::2],
        lambda: ctypes.create_string_buffer(24),
    ],
    ids=["bytearray", "mmap", "array", "ctypes", "memoryview", "strided", "ctypes string"],
)
def test_buffer_protocol_objects(copy, make):
    data, other = sample((2, 3), "int32"), make()
    copy.out_of(cm.DeviceBuffer.from_host(data), other)
    assert memoryview(other).tobytes() == data.tobytes()
    buf = cm.DeviceBuffer.zeros((2, 3), "int32")
    copy.into(buf, other)
    assert_same(buf.to_host(), data)


def test_array_subclasses_and_mapped_files(copy, tmp_path):
    data = sample((3, 4), "float32")
    np.save(tmp_path / "a.npy", data)
    for source in (np.load(tmp_path / "a.npy", mmap_mode="r"), np.ma.array(data)):
        assert_same(copy.new(source).to_host(), data)
    target = np.memmap(tmp_path / "b", "float32", "w+", shape=(3, 4))
    copy.out_of(copy.new(data), target)
    target.flush()
    assert (tmp_path / "b").read_bytes() == data.tobytes()
    with pytest.raises(TypeError, match="mask"):
        copy.new(np.ma.array([1, 2], mask=[True, False]))


def test_a_cpu_tensor_that_offers_only_dlpack(copy):
    class Tensor:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    data = sample((3, 4), "int16").T
    buf = cm.DeviceBuffer((4, 3), "int16")
    copy.into(buf, Tensor(data))
    assert_same(buf.to_host(), data)
    assert_same(copy.new(Tensor(data)).to_host(), data)


def test_a_bfloat16_cpu_tensor(copy):
    data = np.array([1.5, -2], ml_dtypes.bfloat16)
    tensor = Producer(data.ctypes.data, (2,), code=4, bits=16, device=(1, 0))
    assert_same(copy.new(tensor).to_host(), data)


def test_from_host_takes_lists_and_numbers(copy):
    for source in ([[1, 2], [3, 4]], (1.5, 2.5), range(3), 7, 2.5, True, []):
        assert_same(copy.new(source).to_host(), np.asarray(source))


def test_from_host_refuses_what_is_not_host_data(copy):
    for source in (None, "text", object(), [None], np.array([{}])):
        with pytest.raises(TypeError):
            copy.new(source)
    for source in (cm.DeviceBuffer(4), Foreign.over(cm.DeviceBuffer(4))):
        with pytest.raises(TypeError, match="asbuffer"):
            copy.new(source)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (cm.PinnedHostBuffer, lambda buf: buf),
        (cm.DeviceBuffer, lambda buf: buf),
        (cm.DeviceBuffer, Foreign.over),
        (cm.DeviceBuffer, Producer.over),
    ],
    ids=["pinned", "device", "array interface", "dlpack"],
)
def test_buffers_and_foreign_gpu_arrays(copy, kind, wrap):
    data = sample((3, 4), "float32")
    other, back = kind.zeros((5, 4), "float32"), cm.DeviceBuffer((5, 4), "float32")
    copy.out_of(cm.DeviceBuffer.from_host(data), wrap(other[1:4]))
    copy.into(back, wrap(other))
    assert_same(back.to_host(), np.pad(data, [(1, 1), (0, 0)]))


def test_to_host_gives_a_new_writable_array():
    data = sample((3, 4), "int64")
    buf = cm.DeviceBuffer.from_host(data)
    for pinned in (False, True):
        result = buf.as_readonly().to_host(pinned=pinned)
        assert type(result) is np.ndarray and result.flags.c_contiguous
        assert_same(result, data)
        result[...] = 0
    assert_same(buf.to_host(), data)


def test_copy_is_independent_and_from_the_same_pool(pool):
    stream = cm.Stream()
    buf = cm.DeviceBuffer.full((2, 3), 4, "int16", pool=pool)
    twin = buf.copy(stream=stream)
    buf.zero()
    assert_same(twin.to_host(), np.full((2, 3), 4, "int16"))
    assert (twin.pool, twin.stream, buf[0].copy().stream) == (pool, stream, buf.stream)


SIDES = {
    "array": lambda array: array,
    "pinned": cm.PinnedHostBuffer.from_host,
    "device": cm.DeviceBuffer.from_host,
    "foreign": lambda array: Foreign.over(cm.DeviceBuffer.from_host(array)),
}


@pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)
def test_a_flat_side_needs_only_the_size_and_plain_bytes_only_the_length(copy, side):
    forms = [((2, 3), "f4"), ((6,), "f4"), ((24,), "u1")]
    for mine in forms:
        for theirs in forms:
            data, buf = sample(*theirs), cm.DeviceBuffer.zeros(*mine)
            copy.into(buf, side(data))
            assert buf.to_host().tobytes() == data.tobytes()


@pytest.mark.parametrize("side", SIDES.values(), ids=SIDES)
def test_nothing_is_cast_cut_or_broadcast(copy, side):
    buf = cm.DeviceBuffer.zeros((2, 3), "float32")
    wrong = [((2, 3), "i4", "dtypes"), ((3,), "f8", "dtypes"), ((24,), "i1", "dtypes")]
    wrong += [((2, 12), "u1", "dtypes"), ((3, 2), "f4", "shapes"), ((1, 2, 3), "f4", "shapes")]
    wrong += [((), "f4", "shapes"), ((5,), "f4", "sizes"), ((7,), "f4", "sizes")]
    wrong += [((0,), "f4", "sizes"), ((23,), "u1", "sizes"), ((25,), "u1", "sizes")]
    for shape, dtype, reason in wrong:
        other = side(np.ones(shape, dtype))
        for move in (copy.into, copy.out_of):
            with pytest.raises(TypeError if reason == "dtypes" else ValueError, match=reason):
                move(buf, other)
        check = cm.DeviceBuffer(shape, dtype)
        check.copy_from(other)
        assert values(check) <= {1}
    assert values(buf) == {0}


def test_dtypes_of_one_size_are_not_mixed_up(copy):
    pairs = [(ml_dtypes.bfloat16, "float16"), (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
    pairs += [("M8[s]", "M8[ms]"), ("i4,f4", "f4,i4"), ("bool", "int8")]
    for mine, theirs in pairs:
        with pytest.raises(TypeError, match="dtypes"):
            copy.into(cm.DeviceBuffer(4, mine), np.zeros(4, theirs))


def test_the_other_side_must_be_an_array(copy):
    buf = cm.DeviceBuffer(8)
    for other in (None, 8, "12345678", object(), np.array([None])):
        for move in (copy.into, copy.out_of):
            with pytest.raises(TypeError):
                move(buf, other)
    with pytest.raises(TypeError, match="list"):
        copy.out_of(buf, [0] * 8)


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_overlapping_copies_act_like_memmove(copy, size):
    expected = sample(2 * size)
    buf = cm.DeviceBuffer.from_host(expected)
    for to, start in [(0, 0), (1, 0), (0, 1), (size - 1, 0), (size, 0), (7, size // 2)]:
        copy.into(buf[to : to + size], buf[start : start + size])
        expected[to : to + size] = expected[start : start + size].copy()
        assert_same(buf.to_host(), expected)
    copy.out_of(buf[:size], Foreign.over(buf[3 : size + 3]))
    expected[3 : size + 3] = expected[:size].copy()
    assert_same(buf.to_host(), expected)


@st.composite
def selections(draw):
    shape = draw(st.lists(st.integers(1, 24), min_size=1, max_size=4))
    slices = []
    for length in shape:
        low = draw(st.integers(0, length - 1))
        slices.append(slice(low, draw(st.integers(low + 1, length))))
    steps = [slice(None, None, draw(st.sampled_from([1, 1, 2, 3, -1, -2]))) for _ in shape]
    return shape, tuple(slices), tuple(steps), draw(st.permutations(range(len(shape))))


@given(
    selection=selections(),
    dtype=st.sampled_from(["u1", "i2", ">i2", "f4", ">f8", ">c16", "S3", PACKED.newbyteorder()]),
    blocking=st.booleans(),
)
def test_any_selection_matches_numpy(selection, dtype, blocking):
    shape, window, steps, axes = selection
    whole = sample(shape, dtype)
    check_both_ways(Direction(blocking), whole, lambda a: a[window][steps].transpose(axes))


@pytest.mark.sim
def test_copies_between_devices_are_ordered_on_a_stream_of_either():
    script = """
        import pytest
        streams = [cm.Stream(0), cm.Stream(1)]
        here, there = (cm.DeviceBuffer(1000, stream=stream) for stream in streams)
        for value, stream in enumerate([None, *streams]):
            with cm.testing.hold(streams[0]):
                here.memset(value)
                there.copy_from(here, stream=stream)
                here.memset(99)
            assert set(there.to_host().tolist()) == {value}
            there.copy_to(here, stream=stream)
            assert set(here.to_host().tolist()) == {value}
        pytest.raises(ValueError, here.copy_to, there, stream=cm.Stream(2)).match("device")
        big = np.arange(3_000_000)[::-1]
        assert (cm.DeviceBuffer.from_host_async(big, device=1).to_host() == big).all()
        assert (cm.DeviceBuffer.from_host_async(big, device=0).to_host() == big).all()
        print(cm.testing.races())
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=3) == "[]\n"


@pytest.mark.parametrize("shift", [-100, 100])
@pytest.mark.parametrize("method", ["copy_from", "copy_from_async", "copy_to", "copy_to_async"])
@pytest.mark.parametrize("kind", ["managed", "mapped"])
def test_a_copy_may_overlap_its_own_memory_as_the_host_sees_it(kind, method, shift):
    expected = np.arange(KIB, dtype="int32")
    if kind == "managed":
        buf = cm.ManagedBuffer.from_host(expected)
        host = buf.numpy()
    else:
        host = cm.PinnedHostBuffer.from_host(expected, mapped=True)
        buf = cm.DeviceBuffer.from_ptr(host.device_ptr, KIB, "int32", owner=host)
    ours, theirs = slice(200, 700), slice(200 + shift, 700 + shift)
    getattr(buf[ours], method)(host[theirs])
    target, source = (ours, theirs) if "from" in method else (theirs, ours)
    expected[target] = expected[source].copy()
    assert buf.to_host().tolist() == expected.tolist()


def test_copying_managed_memory_onto_itself_needs_no_other():
    buf = cm.ManagedBuffer.from_host(np.arange(KIB))
    before = cm.get_pool().stats().total_allocations
    buf.copy_from(buf.numpy())
    buf.copy_to(buf.numpy())
    assert buf.numpy().tolist() == list(range(KIB))
    assert cm.get_pool().stats().total_allocations == before

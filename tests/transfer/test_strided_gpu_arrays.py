"""Copies with other libraries' strided GPU arrays, which are played by views of buffers."""

import gc
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support.buffers import Foreign, assert_same, is_stuck, new_streams, sample, settle
from support.rawdlpack import Producer
from support.strided import Twins, broadcast, windows

import cudamem as cm

IS_PADDED = 4  # a DLPack flag
KINDS = [cm.DeviceBuffer, cm.ManagedBuffer]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def random_view(random, array, repeats):
    """Slice, reverse and transpose. With `repeats`, also add broadcast axes and sliding windows."""
    cuts = []
    for length in array.shape:
        start, stop = pick(random, [(0, length)] * 4 + [(1, length), (0, length - 1)])
        cuts.append(slice(start, stop, pick(random, [1, 1, 1, 2, 3])))
    array = array[tuple(cuts)]
    array = np.flip(array, [axis for axis in range(array.ndim) if random.random() < 0.3])
    if repeats and array.shape[-1] > 2 and random.random() < 0.3:
        array = np.lib.stride_tricks.sliding_window_view(array, 3, axis=-1)
    while repeats and array.size < 2000 and random.random() < 0.5:
        axis = random.integers(array.ndim + 1)
        shape = (*array.shape[:axis], pick(random, [1, 2, 7, 21]), *array.shape[axis:])
        array = np.broadcast_to(np.expand_dims(array, axis), shape)
    return array.transpose(random.permutation(array.ndim)) if random.random() < 0.5 else array


def random_twins(random, repeats):
    shape = [pick(random, [1, 2, 3, 4, 6]) for _ in range(random.integers(4))]
    shape.insert(random.integers(len(shape) + 1), pick(random, [5, 16, 37, 200]))
    dtype = pick(random, ["uint8", "int16", "float32", "int64", "complex128", "S3"])
    dlpack = dtype != "S3" and random.random() < 0.5
    return Twins(shape, dtype, lambda whole: random_view(random, whole, repeats), dlpack=dlpack)


@pytest.mark.parametrize("seed", range(8))
def test_random_views_are_read_as_numpy_reads_them(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        method = pick(random, ["copy_from", "copy_from_async"])
        random_twins(random, repeats=True).check_reading(method)


@pytest.mark.parametrize("seed", range(8, 16))
def test_random_views_are_written_as_numpy_writes_them(seed):
    random = np.random.default_rng(seed)
    for _ in range(25):
        method = pick(random, ["copy_to", "copy_to_async"])
        random_twins(random, repeats=False).check_writing(method)


# The whole array's shape, the view, and the most driver calls that a copy of it may take.
VIEWS = {
    "columns": ((100, 32), lambda a: a[:, :8], 1),
    "every other item": ((1000,), lambda a: a[::2], 1),
    "axes that merge": ((5, 6, 7, 8), lambda a: a[..., :4], 1),
    "a box": ((9, 10, 12), lambda a: a[:, :7, :5], 1),
    "tall transpose": ((500, 3), lambda a: a.T, 3),
    "wide transpose": ((3, 500), lambda a: a.T, 3),
    "channels last": ((8, 6, 7, 3), lambda a: a.transpose(0, 3, 1, 2), 3),
    "reversed channels": ((20, 30, 3), lambda a: a[..., ::-1], 3),
    "very tall": ((70_000, 2), lambda a: a[:, 0], 2),
    "reversed": ((10_007,), lambda a: a[::-1], 220),
    "reversed rows": ((2_503, 4), lambda a: a[::-1, :3], 110),
    "reversed twice": ((100, 200), lambda a: a[::-1, ::-3], 200),
}
SOURCES = {
    **VIEWS,
    "broadcast item": ((1,), broadcast(100_000), 18),
    "broadcast rows and planes": ((5, 1, 3), broadcast(30, 5, 60, 3), 12),
    "windows": ((1000,), windows(3), 3),
}


@pytest.mark.parametrize("name", SOURCES)
def test_common_views(name):
    shape, select, _ = SOURCES[name]
    twins = Twins(shape, "float32", select)
    twins.check_reading()
    if name in VIEWS:
        twins.check_writing()


@pytest.mark.sim
@pytest.mark.parametrize("name", SOURCES)
def test_common_views_take_few_driver_calls(name):
    def copies():
        return sum(n for function, n in cm.testing.calls().items() if "Memcpy" in function)

    shape, select, most = SOURCES[name]
    twins = Twins(shape, "float32", select)
    buf = cm.DeviceBuffer(twins.view.shape, "float32")
    for copy in (buf.copy_from, buf.copy_to) if name in VIEWS else (buf.copy_from,):
        before = copies()
        copy(twins.array)
        assert 0 < copies() - before <= most


@pytest.mark.parametrize("name", ["columns", "a box", "reversed rows"])
@pytest.mark.parametrize(("ours", "theirs"), [KINDS, KINDS[::-1]])
def test_managed_memory_on_either_side(name, ours, theirs):
    shape, select, _ = VIEWS[name]
    twins = Twins(shape, "int16", select, kind=theirs)
    twins.check_reading(kind=ours)
    twins.check_writing(kind=ours)


def test_an_array_in_mapped_pinned_memory():
    whole = sample((6, 5, 4), "int32")
    pin, view = cm.PinnedHostBuffer.from_host(whole, mapped=True), whole[:, :3, :2]
    array = Foreign(pin.device_ptr, view.shape, "int32", strides=view.strides, keep=pin)
    buf = cm.DeviceBuffer(view.shape, "int32")
    buf.copy_from(array)
    assert_same(buf.to_host(), view)
    buf.zero()
    buf.copy_to(array)
    view[...] = 0
    assert_same(pin.numpy(), whole)


def test_rows_further_apart_than_the_largest_pitch(scope):
    pitch = cm.Device().attribute("max_pitch") + 1
    memory = cm.DeviceBuffer.from_ptr(scope.memory(pitch + 4), pitch + 4)
    array, data = Foreign(memory.ptr, (2, 4), strides=(pitch, 1)), sample((2, 4))
    cm.DeviceBuffer.from_host(data).copy_to(array)
    assert_same(memory[pitch:].to_host(), data[1])
    back = cm.DeviceBuffer((2, 4))
    back.copy_from(array)
    assert_same(back.to_host(), data)


def test_strides_that_are_not_whole_items():
    twins = Twins(50, [("tag", "u1"), ("value", "f4")], lambda records: records["value"])
    twins.check_reading()
    twins.check_writing()


def test_cupys_own_strides_overrule_those_in_its_capsule(monkeypatch):
    memory = cm.DeviceBuffer.from_host(data := sample(4, "int32"))
    array = Producer(memory.ptr + 12, (4,), code=0, bits=32, strides=[2**62 - 1], keep=memory)
    array.strides = (-4,)
    buf = cm.DeviceBuffer(4, "int32")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Producer))
        buf.copy_from(array)
    assert_same(buf.to_host(), data[::-1])


def test_items_of_under_a_byte_must_be_padded():
    memory = cm.DeviceBuffer.from_host(data := np.arange(8, dtype="uint8"))
    fields = {"code": 17, "bits": 4, "strides": [2], "keep": memory}
    buf = cm.DeviceBuffer(4, ml_dtypes.float4_e2m1fn)
    buf.copy_from(Producer(memory.ptr, (4,), flags=IS_PADDED, **fields))
    assert_same(buf.view("uint8").to_host(), data[::2])
    with pytest.raises(BufferError, match="packs"):
        buf.copy_from(packed := Producer(memory.ptr, (4,), **fields))
    packed.drop_unconsumed()


def test_the_strides_of_single_and_empty_axes_mean_nothing():
    memory = cm.DeviceBuffer.from_host(data := sample(8))
    buf = cm.DeviceBuffer((1, 4, 1))
    buf.copy_from(Foreign(memory.ptr, (1, 4, 1), strides=(2**70, 2, -(2**70))))
    assert_same(buf.to_host().ravel(), data[::2])
    cm.DeviceBuffer((3, 0)).copy_to(Foreign(memory.ptr, (3, 0), strides=(0, 5)))
    assert_same(memory.to_host(), data)


def test_shapes_and_dtypes_match_as_for_any_array():
    twins = Twins((4, 6), "int32", np.transpose)
    for buf in (cm.DeviceBuffer(24, "int32"), cm.DeviceBuffer(96)):
        buf.copy_from(twins.array)
        assert buf.to_host().tobytes() == twins.view.tobytes()
    with pytest.raises(ValueError, match="shapes"):
        cm.DeviceBuffer((4, 6), "int32").copy_from(twins.array)
    with pytest.raises(ValueError, match="sizes"):
        cm.DeviceBuffer(25, "int32").copy_to(twins.array)
    with pytest.raises(TypeError, match="dtypes"):
        cm.DeviceBuffer((6, 4), "float32").copy_from(twins.array)


@pytest.mark.parametrize("strides", [(0, 1), (1, 0), (1, 1), (2, 1), (3, 2), (-3, 1)], ids=str)
def test_a_destination_whose_items_overlap_is_refused(strides):
    memory = cm.DeviceBuffer.zeros(64)
    with pytest.raises(ValueError, match="share one place"):
        cm.DeviceBuffer.full((3, 4), 1, "uint8").copy_to(
            Foreign(memory.ptr + 32, (3, 4), strides=strides)
        )
    assert not memory.to_host().any()


def test_a_read_only_destination_is_refused():
    memory, buf = cm.DeviceBuffer(8), cm.DeviceBuffer(4)
    array = Foreign(memory.ptr, (4,), strides=(2,), readonly=True)
    for copy in (buf.copy_to, buf.as_readonly().copy_from):
        with pytest.raises(ValueError, match="read-only"):
            copy(array)


@pytest.mark.parametrize("stride", [2**50, -(2**50), 2**64, -(2**63)])
def test_strides_that_lead_nowhere_are_refused(stride):
    memory = cm.DeviceBuffer(8)
    with pytest.raises(ValueError, match="no GPU can reach|outside the address space"):
        cm.DeviceBuffer(3).copy_from(Foreign(memory.ptr, (3,), strides=(stride,)))


@pytest.mark.parametrize("select", [np.transpose, np.flip])
def test_an_array_may_overlap_the_buffer(select):
    twins = Twins((30, 30), "int32", select)
    twins.memory.copy_from(twins.array)
    assert_same(twins.memory.to_host(), twins.view)
    twins.memory.copy_to(twins.array)
    assert_same(twins.memory.to_host(), twins.whole)


@pytest.mark.parametrize("select", [np.transpose, np.flip])
def test_copies_are_ordered_with_other_work_on_any_of_the_items(select):
    first, second, third = new_streams(3)
    twins = Twins((30, 30), "int32", select)
    buf = cm.DeviceBuffer((30, 30), "int32", stream=second)
    buf.copy_from(twins.array)  # so that the pool need not grow during the hold
    with cm.testing.hold(first):
        twins.memory[0].zero(first)
        buf.copy_from_async(twins.array)
        twins.memory[29].zero(third)
        assert is_stuck(second) and is_stuck(third)
    twins.whole[0] = 0
    assert_same(buf.to_host(), twins.view)


@pytest.mark.parametrize("method", ["copy_from_async", "copy_to_async"])
def test_the_array_lives_until_the_copy_has_run(method):
    stream, array = cm.Stream(), Twins((4, 4), "int32", np.transpose).array
    buf, alive = cm.DeviceBuffer.zeros((4, 4), "int32", stream=stream), weakref.ref(array)
    getattr(buf, method)(array)  # the first such copy may load the driver's own code
    settle()
    with cm.testing.hold(stream):
        getattr(buf, method)(array)
        del array
        gc.collect()
        assert alive() is not None
    settle()
    assert alive() is None


def test_a_blocking_copy_is_over_when_it_returns(cuda, scope):
    twins = Twins((4, 4), "uint8", np.transpose)
    cm.DeviceBuffer.full((4, 4), 7, "uint8", stream=cm.Stream()).copy_to(twins.array)
    assert cuda.download(twins.memory.ptr, 16, scope.stream()) == bytes([7] * 16)


@pytest.mark.parametrize("name", ["columns", "channels last", "reversed rows"])
def test_a_graph_copies_what_is_there_at_each_launch(name):
    shape, select, _ = VIEWS[name]
    stream, source, target = cm.Stream(), *(Twins(shape, "int32", select) for _ in range(2))
    buf = cm.DeviceBuffer(source.view.shape, "int32", stream=stream)
    settle()
    with cm.Graph.capture(stream) as graph:
        buf.copy_from_async(source.array)
        buf.copy_to_async(target.array)
    with graph:
        for seed in (1, 2):
            source.whole[...] = sample(shape, "int32", seed)
            source.memory.copy_from(source.whole)
            graph.launch(stream)
            target.view[...] = source.view
            assert_same(target.memory.to_host(), target.whole)

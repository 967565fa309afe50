"""Making device buffers, what they say about themselves, their views, and closing them."""

import copy
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import KIB, rawcuda, run_script
from support.buffers import DTYPES, PACKED, StreamOwner, assert_same, sample, values

import cudamem as cm

CONSTRUCTORS = {
    "plain": cm.DeviceBuffer,
    "zeros": cm.DeviceBuffer.zeros,
    "full": lambda shape, *dtype, **where: cm.DeviceBuffer.full(shape, 1, *dtype, **where),
    "unpooled": cm.DeviceBuffer.unpooled,
    "pinned": cm.PinnedHostBuffer,
    "pinned zeros": cm.PinnedHostBuffer.zeros,
}
each_constructor = pytest.mark.parametrize("make", CONSTRUCTORS.values(), ids=CONSTRUCTORS)


class Index:
    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def test_a_size_alone_gives_bytes_on_the_default_stream_and_pool():
    buf = cm.DeviceBuffer(100)
    assert (buf.shape, buf.dtype, buf.ndim, len(buf)) == ((100,), np.uint8, 1, 100)
    assert (buf.size, buf.nbytes, buf.readonly, buf.closed) == (100, 100, False, False)
    assert buf.ptr != 0 and buf.ptr % 256 == 0
    assert buf.device == cm.Device(0)
    assert buf.stream == cm.Device(0).default_stream
    assert buf.pool is cm.get_pool()


@each_constructor
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0, 2), (2, 3, 4)], ids=str)
def test_attributes_match_numpy(make, shape):
    buf, array = make(shape, "int16"), np.empty(shape, "int16")
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(buf, name) == getattr(array, name)
    assert (buf.ptr == 0) == (array.size == 0)


def test_a_shape_is_made_of_anything_with_index():
    for shape in (6, np.int8(6), Index(6), np.array(6), [6], (np.uint64(6),)):
        assert cm.DeviceBuffer(shape).shape == (6,)
    for shape in ([2, 3], np.array([2, 3]), (Index(2), np.int32(3))):
        made = cm.DeviceBuffer(shape=shape).shape
        assert made == (2, 3) and {type(length) for length in made} == {int}


def test_a_dtype_is_named_as_in_numpy():
    for spec in ("float32", "f4", np.float32, np.dtype("f4"), float, PACKED.descr, "i2,f8"):
        assert cm.DeviceBuffer(2, spec).dtype == np.dtype(spec)
    assert cm.DeviceBuffer(2, ">f4").dtype == np.float32


def test_small_floats_are_named_without_importing_ml_dtypes():
    script = "print(*(cm.DeviceBuffer(2, name).dtype for name in ('bfloat16', 'float8_e5m2')))"
    assert run_script(script) == "bfloat16 float8_e5m2\n"


def test_similar_dtypes_are_kept_apart():
    dtypes = [*DTYPES, *map(np.dtype, ["V1", "V2", "M8[s]", ml_dtypes.float8_e4m3fnuz])]
    assert [str(cm.DeviceBuffer(1, dtype).dtype) for dtype in dtypes] == list(map(str, dtypes))


def test_every_constructor_takes_a_stream_a_pool_and_a_device(pool):
    stream = cm.Stream()
    where = {"stream": stream, "pool": pool, "device": 0}
    buffers = [
        cm.DeviceBuffer(4, **where),
        cm.DeviceBuffer.zeros(4, **where),
        cm.DeviceBuffer.full(4, 1, **where),
        cm.DeviceBuffer.from_host(np.ones(4), **where),
        cm.DeviceBuffer.from_host_async(np.ones(4), **where),
    ]
    assert [(buf.stream, buf.pool) for buf in buffers] == [(stream, pool)] * 5
    assert pool.stats().allocations == 5


def test_a_stream_is_given_in_any_form():
    from cuda.bindings.driver import CUstream

    stream = cm.Stream()
    for form in (stream, stream.handle, StreamOwner(stream.handle), CUstream(stream.handle)):
        with cm.DeviceBuffer.zeros(8, stream=form) as buf:
            buf[4:].memset(3, stream=form)
            assert buf.stream.handle == stream.handle
            assert buf.to_host(stream=form).tolist() == [0] * 4 + [3] * 4


@each_constructor
def test_sizes_never_wrap_around(make):
    for shape in (-1, (2, -3), (-2, -3), (0, -1), -(2**64) + 4, np.int64(-1)):
        with pytest.raises(ValueError, match="negative"):
            make(shape, "uint8")
    overflowing = [(2**63, "u1"), (2**64 + 4, "u1"), (2**61 + 1, "f8"), ((2**32, 2**32), "u1")]
    overflowing += [((2**16,) * 4, "u1"), ((2**62, 4, 0), "u1"), (np.uint64(2**63), "u2")]
    for shape, dtype in overflowing:
        with pytest.raises(ValueError, match="too large"):
            make(shape, dtype)


@each_constructor
def test_a_size_beyond_any_memory_is_a_memory_error(make):
    with pytest.raises(cm.OutOfMemoryError):
        make(2**50, "uint8")


@pytest.mark.parametrize("ordinal", [-1, 2**31, 2**32, 2**64])
def test_a_device_ordinal_never_wraps_around(ordinal):
    with pytest.raises(ValueError, match="device"):
        cm.DeviceBuffer(4, device=ordinal)


@each_constructor
def test_bad_shapes_and_dtypes_are_refused(make):
    for shape in (None, 2.0, "3", (2, None), (2, 1.5), ((2, 3),), np.array([2.0])):
        with pytest.raises(TypeError, match="integer"):
            make(shape, "uint8")
    with pytest.raises(ValueError, match="dimensions"):
        make((1,) * 100, "uint8")
    for dtype in (object, [("a", "i4"), ("b", object)], "no such type", "S", "(2,)f4", 4):
        with pytest.raises(TypeError):
            make(4, dtype)


def test_bad_places_are_refused():
    for name in ("stream", "pool", "device"):
        with pytest.raises(TypeError, match=name):
            cm.DeviceBuffer(4, **{name: 1.5})
    for name, place in (("stream", cm.Stream()), ("pool", cm.MemPool())):
        place.close()
        with pytest.raises(ValueError, match="closed"):
            cm.DeviceBuffer(4, **{name: place})
    with pytest.raises(TypeError):
        cm.DeviceBuffer()
    with pytest.raises(TypeError):
        cm.DeviceBuffer(4, "uint8", cm.Stream())


def test_indexing_and_slicing_match_numpy():
    array = sample((6, 3), "int32")
    buf = cm.DeviceBuffer.from_host(array)
    bounds = [None, 0, 2, 6, -1, -7, 2**70, np.int64(4)]
    for index in [*range(-6, 6), Index(2), *(slice(a, b) for a in bounds for b in bounds)]:
        view, expected = buf[index], array[index]
        assert_same(view.to_host(), expected)
        offset = expected.ctypes.data - array.ctypes.data
        assert view.ptr == (buf.ptr + offset if expected.size else 0)
    assert_same(buf[1:][2:4][1][2].to_host(), array[4, 2, ...])
    assert [row.to_host().tolist() for row in buf] == array.tolist()


def test_bad_indices_are_refused():
    buf = cm.DeviceBuffer((4, 2))
    for index in (4, -5, 2**64):
        with pytest.raises(IndexError):
            buf[index]
    for index in (slice(None, None, 2), slice(None, None, -1), slice(None, None, 0)):
        with pytest.raises(ValueError, match="step"):
            buf[index]
    for index in (1.0, None, "0", True, [0, 1], (0, 1), slice(0.5, 2)):
        with pytest.raises(TypeError):
            buf[index]


def test_views_share_memory_stream_and_pool(pool):
    stream = cm.Stream()
    buf = cm.DeviceBuffer.zeros(8, "uint16", stream=stream, pool=pool)
    view = buf[2:].reshape(3, 2)[1].view("uint8")
    view.fill(1)
    assert buf.to_host().tolist() == [0, 0, 0, 0, 257, 257, 0, 0]
    assert (view.stream, view.pool, view.device) == (stream, pool, buf.device)
    assert pool.stats().total_allocations == 1


def test_reshape_matches_numpy():
    array = sample(24, "int16")
    buf = cm.DeviceBuffer.from_host(array)
    for shape in [(24,), (-1,), (2, 12), ((2, 3, 4),), ([4, -1],), (np.array([6, 4]),), (-1, 1, 2)]:
        assert_same(buf.reshape(*shape).to_host(), array.reshape(*shape))
    assert buf[:1].reshape(()).shape == ()
    assert buf[0].reshape(1, 1).shape == (1, 1)
    assert buf[:0].reshape(3, 0).shape == (3, 0)
    assert buf[:0].reshape(-1, 3).shape == (0, 3)
    for shape in (23, (5, -1), (-1, -1), (-2, -12), (0, -1), (), (2**63 + 12, 2)):
        with pytest.raises(ValueError):
            buf.reshape(shape)


def test_view_reinterprets_bytes_like_numpy():
    array = sample((3, 8), "float32")
    buf = cm.DeviceBuffer.from_host(array)
    for dtype in ("uint8", "int32", "complex128", ml_dtypes.bfloat16, "S8", "i2,u2"):
        assert buf.can_view(dtype)
        assert buf.view(dtype).ptr == buf.ptr
        assert_same(buf.view(dtype).to_host(), array.view(dtype))


def test_a_view_that_does_not_divide_the_rows_is_flat():
    assert cm.DeviceBuffer((4, 3)).view("int32").shape == (3,)
    assert cm.DeviceBuffer((), "int32").view("uint8").shape == (4,)
    assert cm.DeviceBuffer((), "int32").view("float32").shape == ()
    assert cm.DeviceBuffer(0).view("float64").shape == (0,)


@pytest.mark.parametrize(
    ("start", "stop", "dtype", "reason"),
    [
        (0, 6, "int32", "whole number"),
        (2, 10, "int32", "address"),
        (4, 12, "complex64", "address"),
        (0, 8, ">i4", "byte order"),
    ],
)
def test_view_needs_the_length_and_the_address_to_suit(start, stop, dtype, reason):
    part = cm.DeviceBuffer(16)[start:stop]
    assert not part.can_view(dtype)
    with pytest.raises(ValueError, match=reason):
        part.view(dtype)


def test_a_readonly_view_and_its_views_refuse_writes():
    buf = cm.DeviceBuffer.full(8, 5, "uint8")
    frozen = buf.as_readonly()
    for view in (frozen, frozen[:], frozen.reshape(2, 4), frozen.view("u1"), cm.asbuffer(frozen)):
        assert view.readonly and view.ptr == buf.ptr
        writes = [(view.fill, 1), (view.memset, 1), (view.zero, None), (buf.copy_to, view)]
        writes += [(view.copy_from, bytes(8)), (view.copy_from_async, cm.PinnedHostBuffer(8))]
        for write, argument in writes:
            with pytest.raises(ValueError, match="read-only"):
                write(argument)
    assert values(frozen) == {5}
    assert not buf.readonly and not frozen.copy().readonly


def test_a_0d_buffer_holds_one_item():
    buf = cm.DeviceBuffer.from_host(np.float32(2.5))
    assert_same(buf.copy().to_host(), np.array(2.5, "float32"))
    buf.fill(4)
    assert_same(buf.to_host(pinned=True), np.array(4, "float32"))
    for use, error in ((len, TypeError), (iter, TypeError), (lambda b: b[0], IndexError)):
        with pytest.raises(error, match="0-d"):
            use(buf)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)], ids=str)
def test_an_empty_buffer_does_everything_and_takes_no_memory(pool, shape):
    array = np.empty(shape, "float32")
    buf = cm.DeviceBuffer.from_host(array, pool=pool)
    buf.fill(1.5)
    buf.zero()
    buf.record_stream(cm.Stream())
    for other in (array, b"", buf.copy(), cm.PinnedHostBuffer(shape, "float32")):
        buf.copy_from(other)
        buf.copy_from_async(other)
    buf.copy_to(array)
    buf.copy_to_async(array)
    assert_same(buf.to_host(), array)
    assert_same(buf[:].to_host(pinned=True), array)
    assert pool.stats().reserved_current == 0


def test_numpy_is_pointed_to_to_host():
    for convert in (np.asarray, np.array, np.ones(4).__add__):
        with pytest.raises(TypeError, match="to_host"):
            convert(cm.DeviceBuffer(4))
    with pytest.raises(TypeError):
        memoryview(cm.DeviceBuffer(4))


def test_close_is_repeatable_and_with_closes(pool):
    with pytest.raises(KeyError), cm.DeviceBuffer(8, pool=pool) as buf:
        raise KeyError
    assert buf.closed and pool.stats().allocations == 0
    buf.close()
    buf.close(stream=cm.Stream())
    assert pool.stats().allocations == 0


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("how", ["closed", "closed view", "never initialised"])
def test_every_use_after_close_raises(how, size):
    live = cm.DeviceBuffer(size)
    buf = live[:] if how == "closed view" else cm.DeviceBuffer(size)
    buf.close()
    if how == "never initialised":
        buf = cm.DeviceBuffer.__new__(cm.DeviceBuffer)
    names = "ptr shape dtype ndim size nbytes device stream pool readonly __cuda_array_interface__"
    uses = [(getattr, buf, name) for name in names.split()]
    uses += [(use, buf) for use in (len, iter, copy.copy, copy.deepcopy, cm.asbuffer)]
    uses += [(use, buf) for use in (cm.from_dlpack, live.copy_from, live.copy_to_async)]
    names = "copy zero to_host as_readonly detach __enter__ __dlpack__ __dlpack_device__ __reduce__"
    uses += [(getattr(buf, name),) for name in names.split()]
    uses += [(use, 1) for use in (buf.fill, buf.memset, buf.record_stream, buf.to_host)]
    uses += [(buf.reshape, -1), (buf.view, "u1"), (buf.can_view, "u1"), (buf.__getitem__, 0)]
    uses += [
        (buf.copy_from, bytes(size)),
        (buf.copy_to, live),
        (buf.copy_to_async, bytearray(size)),
    ]
    for use, *arguments in uses:
        with pytest.raises(ValueError, match="closed"):
            use(*arguments)
    assert repr(buf) == "<DeviceBuffer closed>"


def test_a_buffer_closed_by_its_own_arguments_raises():
    class Closing:
        def __index__(self):
            buf.close()
            return 1

        def __cuda_stream__(self):
            return 0, self.__index__()

    uses = [
        lambda: buf[Closing()],
        lambda: buf[Closing() :],
        lambda: buf.reshape(Closing(), -1),
        lambda: buf.memset(Closing()),
        lambda: buf.zero(stream=Closing()),
        lambda: buf.copy(stream=Closing()),
        lambda: buf.to_host(stream=Closing()),
        lambda: buf.copy_from(cm.DeviceBuffer(8), stream=Closing()),
        lambda: buf.record_stream(Closing()),
        lambda: buf.__dlpack__(stream=Closing()),
        lambda: cm.asbuffer(buf, stream=Closing()),
    ]
    for use in uses:
        buf = cm.DeviceBuffer(8)
        with pytest.raises(ValueError, match="closed"):
            use()


def test_repr_gives_shape_dtype_address_and_device():
    buf = cm.DeviceBuffer((2, 3), "float32")
    assert repr(buf) == f"<DeviceBuffer (2, 3) float32 at {buf.ptr:#x} on device 0>"
    assert "read-only" in repr(buf.as_readonly())


def test_buffers_are_hashable_and_weakly_referable():
    buf = cm.DeviceBuffer(4)
    assert len({buf, buf, buf[:]}) == 2
    reference = weakref.ref(buf)
    del buf
    assert reference() is None


@pytest.mark.parametrize("base", [cm.DeviceBuffer, cm.PinnedHostBuffer])
def test_a_subclass_has_its_own_init_and_keeps_its_type(base):
    class Image(base):
        def __init__(self, side):
            super().__init__((side, side), "float32")
            self.side = side

    image = Image(3)
    assert (image.side, image.shape, image.dtype) == (3, (3, 3), np.float32)
    assert repr(image).startswith("<Image (3, 3)")
    made = [image[0], image.reshape(9), image.copy(), Image.zeros(2), Image.from_host(b"ab")]
    assert {type(buf) for buf in made} == {Image}
    image.row = image[0]  # a cycle, which the leak check must see collected


@pytest.mark.parametrize("kind", [cm.DeviceBuffer, cm.PinnedHostBuffer])
def test_a_buffer_cannot_be_initialised_twice_or_changed(kind):
    buf = kind(8)
    for target in (buf, buf[2:]):
        with pytest.raises(TypeError, match="already"):
            target.__init__(1000)
    for name in ("ptr", "shape", "dtype", "nbytes", "readonly"):
        with pytest.raises(AttributeError):
            setattr(buf, name, getattr(buf, name))
    assert buf.nbytes == 8


def test_ptr_is_an_address_that_the_driver_accepts():
    buf = cm.DeviceBuffer.from_host(b"abcdef")
    assert rawcuda.driver().download(buf[2:].ptr, 3) == b"cde"


@pytest.mark.sim
def test_the_device_follows_the_stream_or_pool_and_cannot_be_mixed():
    script = """
        import pytest
        stream, pool = cm.Stream(1), cm.MemPool(1)
        for where in ({"device": 1}, {"device": cm.Device(1)}, {"stream": stream}, {"pool": pool}):
            buf = cm.DeviceBuffer.zeros(4, **where)
            print(buf.device.ordinal, buf.stream.device.ordinal, buf.pool.device.ordinal)
        for where in ({"device": 0, "stream": stream}, {"device": 0, "pool": pool},
                      {"stream": cm.Stream(0), "pool": pool}):
            pytest.raises(ValueError, cm.DeviceBuffer, 4, **where).match("device")
        pytest.raises(ValueError, buf.zero, stream=cm.Stream(0)).match("device")
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "1 1 1\n" * 4


def test_a_view_keeps_its_own_stream():
    buf, stream = cm.DeviceBuffer(8), cm.Stream()
    buf.__dlpack__(stream=stream.handle)
    view = cm.asbuffer(buf, stream=stream)[4:]
    stream.close()
    view.memset(5)
    assert view.to_host().tolist() == [5] * 4


def test_a_subclass_cannot_widen_a_view_by_its_own_idea_of_shape():
    class Image(cm.DeviceBuffer):
        shape = (KIB, KIB)

    image = Image(KIB)
    assert (image[:].nbytes, image[KIB - 1].nbytes, image.view("u4")[:].nbytes) == (KIB, 1, KIB)

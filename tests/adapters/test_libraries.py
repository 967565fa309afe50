"""CuPy, Numba, PyTorch and JAX compute on cudamem's memory, and cudamem works on theirs.

Buffers come from the `pool` fixture, because a library may let go of one only after the test.
Every kernel is loaded before a stream is held, since loading waits for the whole device.
"""

import gc

import ml_dtypes
import numpy as np
import pytest
from support.buffers import assert_same, is_stuck, settle
from support.libraries import DATA, SMALL_FLOATS, CuPy, Numba, Torch, load

import cudamem as cm

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[CuPy, Torch, Numba])
def library(request):
    """Each library that has streams and can write in place."""
    return load(request.param)


@pytest.fixture
def cupy():
    return load(CuPy).module


@pytest.fixture
def torch():
    return load(Torch).module


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return module


def test_a_library_computes_on_a_buffer_in_place(library, pool):
    buf = cm.DeviceBuffer.from_host(np.tile(DATA, (3, 1)), pool=pool)
    array = library.share(buf[1])
    assert library.address(array) == buf[1].ptr
    library.add_one(array)
    assert_same(buf.to_host(), np.stack([DATA, DATA + 1, DATA]))


def test_cudamem_works_on_a_librarys_array_in_place(library):
    array = library.upload(DATA.reshape(4, 256))
    buf = cm.asbuffer(array)
    assert (buf.ptr, buf.readonly) == (library.address(array), False)
    assert_same(buf.to_host(), DATA.reshape(4, 256))
    buf[1:].fill(2.5)
    expected = np.where(DATA < 256, DATA, np.float32(2.5))
    assert_same(library.download(array), expected.reshape(4, 256))


def test_a_librarys_array_is_either_side_of_a_copy(library, pool):
    array, buf = library.upload(DATA), cm.DeviceBuffer(1024, "float32", pool=pool)
    buf.copy_from(array, stream=cm.Stream())
    assert_same(buf.to_host(), DATA)
    buf.fill(3)
    buf.copy_to(array, stream=cm.Stream())
    assert_same(library.download(array), np.full(1024, 3, "float32"))


def test_each_side_keeps_the_others_memory_alive(library, pool):
    ours = library.share(cm.DeviceBuffer.from_host(DATA, pool=pool))
    theirs = cm.asbuffer(library.upload(DATA))
    settle()
    others = cm.DeviceBuffer.zeros(1024, "float32", pool=pool), library.upload(-DATA)
    assert_same(library.download(ours), DATA)
    assert_same(theirs.to_host(), DATA)
    del ours, others
    settle()
    assert pool.stats().allocations == 0


def test_streams_are_accepted_in_both_directions(library, pool):
    ours, theirs = cm.Stream(), library.new_stream()
    for own, used in ((theirs, theirs), (ours, library.wrap_stream(ours))):
        buf = cm.DeviceBuffer.from_host_async(DATA, stream=own, pool=pool)
        assert buf.stream.handle == used.__cuda_stream__()[1]
        with library.using(used):
            library.add_one(library.share(buf))
        assert_same(buf.to_host(), DATA + 1)


def test_a_library_waits_for_our_busy_stream(library, pool):
    ours, theirs = cm.Stream(), library.new_stream()
    buf = cm.DeviceBuffer.zeros(1024, "float32", pool=pool)
    source = cm.DeviceBuffer.from_host(DATA, pool=pool)
    settle()
    with library.using(theirs), cm.testing.hold(ours):
        buf.copy_from(source, stream=ours)
        library.add_one(library.share(buf))
        assert is_stuck(cm.Stream.borrow(theirs))
    assert_same(buf.to_host(), DATA + 1)


def test_we_wait_for_a_librarys_busy_stream(library):
    ours, theirs = cm.Stream(), library.new_stream()
    result = cm.PinnedHostBuffer.zeros(1024, "float32")
    with library.using(theirs):
        array = library.upload(DATA)
        settle()
        with cm.testing.hold(theirs):
            library.add_one(array)
            cm.asbuffer(array, stream=ours).copy_to_async(result)
            assert is_stuck(ours)
    assert_same(result.numpy(), DATA + 1)


def test_memory_is_not_reused_under_a_librarys_queued_kernel(library, pool):
    theirs = library.new_stream()
    buf = cm.DeviceBuffer.from_host(DATA, pool=pool)
    settle()
    with library.using(theirs), cm.testing.hold(theirs):
        library.add_one(library.share(buf))
        del buf
        gc.collect()
        successor = cm.DeviceBuffer.zeros(1024, "float32", pool=pool)
    settle()
    assert not successor.to_host().any()


def test_a_transposed_array_is_refused_with_advice(library):
    data = DATA.reshape(4, 256)
    array = library.upload(data.T) if isinstance(library, Numba) else library.upload(data).T
    with pytest.raises(ValueError, match="C-contiguous"):
        cm.asbuffer(array)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)], ids=str)
@pytest.mark.parametrize("kind", [CuPy, Torch])
def test_empty_and_0d_arrays_go_both_ways(kind, shape, pool):
    library, data = load(kind), np.full(shape, 2, "float32")
    array = library.share(cm.DeviceBuffer.from_host(data, pool=pool))
    assert_same(np.asarray(library.download(array)), data)
    assert_same(cm.asbuffer(library.upload(data)).to_host(), data)


def test_cupy_takes_the_array_interface(cupy, pool):
    buf = cm.DeviceBuffer.from_host_async(DATA, stream=cm.Stream(), pool=pool)
    array = cupy.asarray(buf)
    assert array.data.ptr == buf.ptr
    assert_same(array.get(), DATA)


def test_cupy_computes_on_mapped_host_memory(cupy):
    pin = cm.PinnedHostBuffer.from_host(DATA, mapped=True)
    load(CuPy).add_one(cupy.asarray(pin))
    cm.Device().synchronize()
    assert_same(pin.numpy(), DATA + 1)


def test_cupy_shares_bfloat16(cupy, pool):
    buf = cm.DeviceBuffer.full(4, 1.5, "bfloat16", pool=pool)
    array = cupy.from_dlpack(buf)
    for result in (array.get(), cm.asbuffer(array).to_host()):
        assert_same(result, np.full(4, 1.5, ml_dtypes.bfloat16))


def test_pytorch_takes_the_array_interface(torch, pool):
    buf = cm.DeviceBuffer.from_host(DATA, pool=pool)
    tensor = torch.as_tensor(buf, device="cuda")
    assert tensor.data_ptr() == buf.ptr
    assert_same(tensor.cpu().numpy(), DATA)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_reach_pytorch_as_themselves_and_come_back(torch, pool, name):
    expected = np.full(4, 1.5, name)
    tensor = torch.from_dlpack(cm.DeviceBuffer.full(4, 1.5, name, pool=pool))
    assert tensor.dtype == getattr(torch, name)
    assert tensor.cpu().float().tolist() == [1.5] * 4
    on_host = torch.full((4,), 1.5).to(tensor.dtype)
    assert_same(cm.asbuffer(on_host.cuda()).to_host(), expected)
    assert_same(cm.DeviceBuffer.from_host(on_host, pool=pool).to_host(), expected)


def test_pytorch_sees_a_pinned_buffer_as_a_pinned_tensor(torch):
    pin = cm.PinnedHostBuffer.from_host(DATA)
    tensor = torch.from_dlpack(pin)
    assert (tensor.device.type, tensor.data_ptr(), tensor.is_pinned()) == ("cpu", pin.ptr, True)
    assert_same(tensor.to("cuda", non_blocking=True).cpu().numpy(), DATA)


@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
def test_a_cpu_tensor_is_either_side_of_a_copy(torch, pool, pinned):
    tensor = torch.zeros((256, 4), pin_memory=pinned)
    buf = cm.DeviceBuffer.from_host(DATA.reshape(4, 256), pool=pool)
    buf.copy_to(tensor.T)
    assert_same(tensor.numpy(), DATA.reshape(4, 256).T)
    assert_same(cm.DeviceBuffer.from_host_async(tensor, pool=pool).to_host(), tensor.numpy())


def test_a_tensor_that_needs_gradients_says_so(torch):
    with pytest.raises((BufferError, RuntimeError), match="grad"):
        cm.asbuffer(torch.from_numpy(DATA).cuda().requires_grad_())


def test_jax_computes_on_a_buffer_without_a_copy(jax, pool):
    data = np.arange(2**23, dtype="float32")
    buf = cm.DeviceBuffer.zeros(data.shape, "float32", stream=cm.Stream(), pool=pool)
    assert float(jax.numpy.from_dlpack(buf.copy())[-1] + 1) == 1  # compiles
    buf.copy_from_async(data)  # still running when JAX takes over
    array = jax.numpy.from_dlpack(buf)
    assert float(array[-1] + 1) == data.size
    assert array.unsafe_buffer_pointer() == buf.ptr


def test_cudamem_reads_a_jax_array_in_place_and_will_not_write_to_it(jax, pool):
    array = jax.numpy.asarray(DATA) + 1
    buf = cm.asbuffer(array, stream=cm.Stream())
    assert (buf.ptr, buf.readonly) == (array.unsafe_buffer_pointer(), True)
    twin = cm.DeviceBuffer(1024, "float32", pool=pool)
    twin.copy_from(array)
    with pytest.raises(ValueError, match="read-only"):
        twin.copy_to(array)
    del array
    assert_same(buf.to_host(), DATA + 1)
    assert_same(twin.to_host(), DATA + 1)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_jax_shares_small_floats(jax, pool, name):
    expected = np.full(4, 1.5, name)
    array = jax.numpy.from_dlpack(cm.DeviceBuffer.from_host(expected, pool=pool))
    assert_same(np.asarray(array), expected)
    imported = cm.from_dlpack(jax.device_put(expected))
    assert_same(imported.to_host(), expected)
    assert imported.readonly

"""Copies with strided arrays of CuPy and PyTorch. Views need none of their kernels."""

import numpy as np
import pytest
from support.buffers import assert_same, sample

import cudamem as cm

pytestmark = pytest.mark.gpu

SHAPE = (6, 50, 12)
VIEWS = {
    "columns": lambda a: a[:, :, :8],
    "box": lambda a: a[1:, 3:40, 2:7],
    "stepped": lambda a: a[::2, ::3, ::5],
    "transposed": lambda a: a.reshape(300, 12).T,
    "swapped": lambda a: a.swapaxes(0, 2),
}
REVERSED = {
    "reversed": lambda a: a.reshape(-1)[::-1],
    "reversed columns": lambda a: a[:, 1:, ::-1],
}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return module


def check_both_ways(whole, theirs, select, download):
    view = select(whole)
    buf = cm.DeviceBuffer(view.shape, view.dtype)
    buf.copy_from(select(theirs))
    assert_same(buf.to_host(), view)
    view[...] = sample(view.shape, view.dtype, seed=1)
    buf.copy_from(view)
    buf.copy_to(select(theirs))
    assert_same(download(theirs), whole)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize("name", VIEWS | REVERSED)
def test_cupy_views(cupy, name, dtype):
    whole = sample(SHAPE, dtype)
    check_both_ways(whole, cupy.asarray(whole), (VIEWS | REVERSED)[name], cupy.asnumpy)


def test_a_cupy_view_whose_strides_dlpack_cannot_express(cupy):
    def select(array):
        return array[:, :4].view("complex64")

    whole = sample((7, 5), "float32")
    check_both_ways(whole, cupy.asarray(whole), select, cupy.asnumpy)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", VIEWS)
def test_pytorch_views(torch, name, dtype):
    whole = sample(SHAPE, dtype)
    tensor = torch.from_numpy(whole).cuda()
    check_both_ways(whole, tensor, VIEWS[name], lambda tensor: tensor.cpu().numpy())


def test_channels_last(torch):
    data = np.arange(4 * 3 * 5 * 6, dtype="float32").reshape(4, 3, 5, 6)
    tensor = torch.empty(data.shape, device="cuda", memory_format=torch.channels_last)
    cm.DeviceBuffer.from_host(data).copy_to(tensor)
    assert_same(tensor.cpu().numpy(), data)
    buf = cm.DeviceBuffer(data.shape, "float32")
    buf.copy_from_async(tensor)
    assert_same(buf.to_host(), data)


def test_an_expanded_tensor_is_only_a_source(torch):
    column = sample((5, 1), "int64")
    tensor = torch.from_numpy(column).cuda().expand(3, 5, 1000)
    buf = cm.DeviceBuffer((3, 5, 1000), "int64")
    buf.copy_from(tensor)
    assert_same(buf.to_host(), np.broadcast_to(column, buf.shape))
    with pytest.raises(ValueError, match="share one place"):
        buf.copy_to(tensor)


def test_a_lazy_view_is_refused(torch):
    tensor = torch.from_numpy(sample((3, 4), "complex64")).cuda().mH
    with pytest.raises(ValueError, match="lazily"):
        cm.DeviceBuffer((4, 3), "complex64").copy_from(tensor)


def test_an_array_that_spans_many_of_a_pools_pages(cupy, pool):
    whole = sample((4, 3000, 1024), "float32")
    theirs = cupy.from_dlpack(cm.DeviceBuffer.from_host(whole, pool=pool))
    for select in (lambda a: a[:, :, 8:520], lambda a: a[:, 5:2900, :600]):
        check_both_ways(whole, theirs, select, cupy.asnumpy)

"""Arrays whose bytes are not simply their values give those values, or a refusal, everywhere."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.buffers import Foreign, assert_same
from support.kernels import ONE, pointer_kernel
from support.rawdlpack import Consumed, Producer

import cudamem as cm
from cudamem.data import Loader, prefetch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

REFUSALS = (TypeError, ValueError, BufferError)
DTYPES = ["uint8", "int64", "float32", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def without_storage(tensor, keep=0):
    """As FSDP leaves a parameter between uses."""
    tensor.untyped_storage().resize_(keep)
    return tensor


VIEWS = {
    "transposed": lambda t: t.T,
    "strided": lambda t: t[::2],
    "columns": lambda t: t[:, 1:],
    "offset": lambda t: t[1:],
    "broadcast": lambda t: t[:1].expand(3, -1),
    "windows": lambda t: t.as_strided((2, 2), (1, 1)) if t.is_contiguous() and t.numel() > 2 else t,
    "conjugated": lambda t: t.conj(),
    "imaginary": lambda t: t.imag if t.is_complex() else t,
    "negated": lambda t: t._neg_view() if t.dtype in (torch.float32, torch.complex64) else t,
}


# Tensors are made inside the tests, since printing one that has no storage crashes PyTorch.
RECIPES = st.tuples(
    st.sampled_from([*DTYPES, "complex64", "complex64"]),
    st.lists(st.sampled_from(sorted(VIEWS)), max_size=3),
    st.sampled_from([None] * 8 + [0, 1]),
)


def awkward(device, name, views, bytes_kept):
    """A tensor, its values in NumPy, and whether it must be read right, refused, or either."""
    tensor = torch.arange(1.0, 31.0).reshape(6, 5)
    tensor = tensor * (1 + 2j) if name == "complex64" else tensor.to(getattr(torch, name))
    tensor = tensor.to(device)
    for view in views:
        tensor = VIEWS[view](tensor)
    dtype = cm.DeviceBuffer(0, str(tensor.dtype).removeprefix("torch.")).dtype
    wide = tensor.resolve_conj().resolve_neg().cpu().to(torch.complex64).clone().numpy()
    expected = (wide if tensor.is_complex() else wide.real).astype(dtype)
    lazy = tensor.is_conj() or tensor.is_neg()
    if bytes_kept is not None and tensor.numel():
        return without_storage(tensor, bytes_kept), expected, "refused"
    sound = not lazy and (device == "cpu" or tensor.is_contiguous())
    return tensor, expected, "right" if sound else "either"


def like(expected):
    return cm.DeviceBuffer.zeros(expected.shape, expected.dtype)


def copied_in(method):
    def read(tensor, expected, folder):
        getattr(buf := like(expected), method)(tensor)
        return buf.to_host()

    return read


def through_a_file(tensor, expected, folder):
    cm.save(folder / "x.safetensors", {"x": tensor})
    return cm.load(folder / "x.safetensors")["x"].to_host()


def prefetched(tensor, expected, folder):
    [batch] = prefetch([tensor])
    return batch.to_host()


def loaded(tensor, expected, folder):
    return np.concatenate([expected[:0], *(batch.to_host() for batch in Loader(tensor, 2))])


EITHER_SIDE = [copied_in("copy_from"), copied_in("copy_from_async"), through_a_file]
READERS = {
    "cpu": [
        *EITHER_SIDE,
        prefetched,
        lambda tensor, *_: cm.DeviceBuffer.from_host(tensor).to_host(),
        lambda tensor, *_: cm.DeviceBuffer.from_host_async(tensor).to_host(),
        lambda tensor, *_: cm.PinnedHostBuffer.from_host(tensor).numpy().copy(),
        lambda tensor, *_: cm.ManagedBuffer.from_host(tensor).to_host(),
        loaded,
    ],
    "cuda": [
        *EITHER_SIDE,
        lambda tensor, *_: cm.asbuffer(tensor).to_host(),
        lambda tensor, *_: cm.from_dlpack(tensor).to_host(),
    ],
}


def loaded_into(tensor, new, folder):
    cm.save(folder / "x.safetensors", {"x": new})
    cm.load(folder / "x.safetensors", out={"x": tensor})


WRITERS = [
    lambda tensor, new, _: cm.DeviceBuffer.from_host(new).copy_to(tensor),
    lambda tensor, new, _: cm.DeviceBuffer.from_host(new).copy_to_async(tensor),
    loaded_into,
]


@pytest.mark.parametrize("device", DEVICES)
@given(recipe=RECIPES)
@settings(max_examples=150)
def test_reading(device, recipe):
    tensor, expected, outcome = awkward(device, *recipe)
    with tempfile.TemporaryDirectory() as folder:
        for number, read in enumerate(READERS[device]):
            try:
                got = read(tensor, expected, Path(folder))
            except REFUSALS:
                assert outcome != "right", number
            else:
                assert outcome != "refused", number
                assert_same(got, expected)


@pytest.mark.parametrize("device", DEVICES)
@given(recipe=RECIPES, write=st.sampled_from(WRITERS))
@settings(max_examples=150)
def test_writing(device, recipe, write):
    tensor, old, outcome = awkward(device, *recipe)
    new = np.arange(old.size).reshape(old.shape).astype("f4") % 7
    new = (new * (1 - 1j) if old.dtype.kind == "c" else new).astype(old.dtype)
    expected = old
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(*REFUSALS):
        write(tensor, new, Path(folder))
        expected = new
    cm.Device().synchronize()
    if outcome == "refused":
        assert expected is old
    else:
        got = tensor.resolve_conj().resolve_neg().cpu().to(torch.complex64).numpy()
        assert np.array_equal(got, expected.astype("c8"))


@given(
    strides=st.tuples(st.sampled_from([0, 4, 12, 24, -12]), st.sampled_from([0, 4, 8, 16])),
    dlpack=st.booleans(),
)
def test_a_gpu_array_of_any_strides(strides, dlpack):
    data = np.arange(64, dtype="int32")
    buf = cm.DeviceBuffer.from_host(data)[32:]
    expected = np.lib.stride_tricks.as_strided(data[32:], (2, 3), strides)
    array = Foreign(buf.ptr, (2, 3), "int32", keep=buf, strides=strides)
    if dlpack:
        array = Producer(buf.ptr, (2, 3), code=0, bits=32, strides=[s // 4 for s in strides])
    copied = like(expected)
    copied.copy_from(array)
    assert_same(copied.to_host(), expected)
    if strides == (12, 4):
        assert_same(cm.asbuffer(array).to_host(), expected)
    else:
        with pytest.raises(ValueError, match="contiguous"):
            cm.asbuffer(array)


@pytest.mark.parametrize("device", DEVICES)
def test_a_lazy_view_is_saved_as_its_values(tmp_path, device):
    conjugated = torch.tensor([1 + 2j, 3 + 4j], device=device).conj()
    for tensor, expected in [(conjugated, [1 - 2j, 3 - 4j]), (conjugated.imag, [-2, -4])]:
        cm.save(tmp_path / "x.npy", tensor)
        assert np.load(tmp_path / "x.npy").tolist() == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", ["offset", "negated"])
def test_a_tensor_without_memory_is_named(device, view):
    tensor = without_storage(VIEWS[view](torch.ones(4096, device=device)[1024:]))
    with pytest.raises(ValueError, match="freed|lazily"):
        (cm.DeviceBuffer.from_host if device == "cpu" else cm.asbuffer)(tensor)


@pytest.mark.gpu
def test_a_kernel_is_given_neither():
    kernel, values = pointer_kernel(1), torch.ones(4096, dtype=torch.complex64, device="cuda")
    for tensor in (values.conj(), without_storage(values.clone()[1024:])):
        with pytest.raises(ValueError, match="lazily|freed"):
            kernel.launch(ONE, tensor)


def test_an_address_that_is_no_memory_is_refused():
    with pytest.raises(ValueError, match="no GPU can reach"):
        cm.asbuffer(Producer(0x1000, (3072,)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "described"), [("float4_e2m1fn_x2", (17, 4, 2)), ("complex32", (5, 32, 1))]
)
def test_pytorchs_narrowest_types(device, name, described):
    if name == "complex32" and not hasattr(pytest.importorskip("ml_dtypes"), name):
        pytest.skip("needs a newer ml_dtypes")
    raw = torch.arange(8, dtype=torch.uint8, device=device)
    tensor = raw.view(getattr(torch, name))
    buf = cm.DeviceBuffer.from_host(tensor) if device == "cpu" else cm.asbuffer(tensor)
    assert (buf.shape, buf.to_host().tobytes()) == (tensor.shape, bytes(range(8)))
    with Consumed(buf.__dlpack__()) as exported:
        assert exported.dtype == described
    if device == "cuda":
        [batch] = prefetch([tensor.cpu()], output="torch")
        assert batch.dtype == tensor.dtype and torch.equal(batch.view(torch.uint8), raw)


def test_fp4_goes_through_safetensors(tmp_path):
    library = pytest.importorskip("safetensors.torch")
    raw = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    library.save_file({"x": raw.view(torch.float4_e2m1fn_x2)}, tmp_path / "theirs.safetensors")
    cm.save(tmp_path / "ours.safetensors", cm.load(tmp_path / "theirs.safetensors"))
    assert torch.equal(library.load_file(tmp_path / "ours.safetensors")["x"].view(torch.uint8), raw)


@pytest.mark.parametrize(
    ("name", "code", "bits"),
    [("float6_e2m3fn", 15, 6), ("float6_e3m2fn", 16, 6), ("float4_e2m1fn", 17, 4)],
)
def test_dlpack_has_fp6_and_fp4_in_a_byte_each(name, code, bits):
    buf = cm.DeviceBuffer.full(4, 1.5, name)
    with Consumed(buf.__dlpack__(max_version=(1, 1))) as exported:
        assert (exported.dtype, exported.flags) == ((code, bits, 1), 4)
    padded = Producer(buf.ptr, (4,), code=code, bits=bits, flags=4)
    assert_same(cm.from_dlpack(padded).to_host(), buf.to_host())
    with pytest.raises(BufferError, match="packs"):
        cm.from_dlpack(Producer(buf.ptr, (4,), code=code, bits=bits))

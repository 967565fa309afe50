"""cm.load into arrays of any layout, on the GPU and on the host, from files of any layout."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, run_script
from support.buffers import held_briefly, settle
from support.files import assert_same, sample, torch_on_gpu, write_npy, write_safetensors
from support.strided import Twins

import cudamem as cm
from cudamem.io import reading
from cudamem.io.strides import slabs

VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "columns": lambda a: a[:, 1:4],
    "stepped": lambda a: a[::2, :, ::3].transpose(1, 0, 2),
    "reversed": lambda a: a[::-1, :, ::-1],
    "vector": lambda a: a[:, 2, 3],
    "item": lambda a: a[1, 2, 3, ...],
    "nothing": lambda a: a[:, :0],
}


def write(path, form, data):
    """Return the path, and the keywords of `load` for a target."""
    if form.startswith("compressed"):
        with open(path, "wb") as file:
            np.savez_compressed(file, x=np.asarray(data, order=form[-1]))
        return lambda target: {"path": path, "out": {"x": target}}
    data = data.astype(data.dtype.newbyteorder()) if form == "swapped" else data
    write_npy(path, np.asarray(data, order="F" if form == "F" else "C"))
    return lambda target: {"path": path, "out": target}


@pytest.fixture(params=[1, 256], ids=["any width", "wide"])
def small_slabs(monkeypatch, request):
    monkeypatch.setattr(reading, "LEAST_WIDTH", request.param)
    monkeypatch.setattr(reading, "SLAB_BYTES", 200)
    monkeypatch.setattr(reading, "INFLATED_BYTES", 150)


@pytest.mark.parametrize("stored", ["f4", "f2"])
@pytest.mark.parametrize("form", ["C", "F", "swapped", "compressed C", "compressed F"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_filled_and_nothing_beside_it(tmp_path, small_slabs, view, form, stored):
    twins = Twins((4, 5, 7), "f4", VIEWS[view])
    host = twins.whole.copy()
    data = sample(twins.view.shape, stored, seed=5)
    keywords = write(tmp_path / "a", form, data)
    for target in (twins.array, VIEWS[view](host)):
        cm.load(**keywords(target), dtype="out")
    twins.view[...] = data
    assert_same(twins.memory.to_host(), twins.whole)
    assert_same(host, twins.whole)


def test_many_pieces_reach_host_arrays(tmp_path):
    tensors = {"a": sample(3, "u1"), "b": np.arange(MIB + 1), "c": sample((5, 3), "f2")}
    out = {name: np.zeros_like(array) for name, array in tensors.items()}
    assert cm.load(write_safetensors(tmp_path / "a", tensors), out=out) is out
    for name, array in tensors.items():
        assert_same(out[name], array)


def test_a_host_array_of_the_other_byte_order_gets_the_values(tmp_path):
    data, out = sample((3, 4)), np.zeros((3, 4), ">f4")
    cm.load(write_npy(tmp_path / "a", data), out=out)
    assert np.array_equal(out, data)


@pytest.mark.parametrize("step", [1, 2])
def test_pinned_memory_is_filled_after_the_copies_that_read_it(tmp_path, step):
    path = write_npy(tmp_path / "a", np.full(100 // step, 2, "u1"))
    pinned, before, busy = cm.PinnedHostBuffer(100), cm.DeviceBuffer(100), cm.Stream()
    array = pinned.numpy()
    array[:] = 1
    settle()
    with held_briefly(busy):
        before.copy_from_async(pinned, stream=busy)
        cm.load(path, out=pinned if step == 1 else array[::step])
    assert set(before.to_host()) == {1} and set(array[::step]) == {2}


@pytest.mark.parametrize("shape", [(4096, 8192), (2**23, 4)], ids=str)
def test_a_transposed_file_is_mapped_a_part_at_a_time(tmp_path, shape):
    if "VmHWM:" not in Path("/proc/self/status").read_text():
        pytest.skip("this system does not give a process's peak memory")
    script = f"""
        from cudamem.io import reading
        def peak():
            return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
        reading.SLAB_BYTES, out = 2**22, np.ones({shape}, "f4")
        np.save("small.npy", out[:2, :2].copy("F"))
        cm.load("small.npy", out=out[:2, :2])
        before = peak()
        cm.load({str(tmp_path / "a.npy")!r}, out=out)
        print(peak() - before, out.any())
    """
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", shape, fortran_order=True)
    kibibytes, left_over = run_script(script).split()
    assert int(kibibytes) < 48 * 1024 and left_over == "False"


def test_a_broadcast_is_refused(tmp_path):
    path = write_npy(tmp_path / "a", sample((3, 4)))
    twins = Twins(4, "f4", lambda a: np.lib.stride_tricks.as_strided(a, (3, 4), (0, 4)))
    for out in (twins.array, twins.view):
        with pytest.raises(ValueError, match="out: several of its items share one place"):
            cm.load(path, out=out)


class TestOverlaps:
    def test_columns_of_one_matrix_do_not_overlap(self, tmp_path):
        data, whole = sample((5, 6)), np.zeros((5, 6), "f4")
        path = write_safetensors(tmp_path / "a", {"q": data[:, :2], "k": data[:, 2:]})
        cm.load(path, out={"q": whole[:, :2], "k": whole[:, 2:]})
        assert_same(whole, data)
        with pytest.raises(ValueError, match=r"out\['q'\] and out\['k'\] overlap"):
            cm.load(path, out={"q": whole[:, :2], "k": whole[:, 1:5]})

    @pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
    def test_a_weight_tied_to_its_transpose_must_agree_with_it(self, tmp_path, save):
        data, weight = sample((5, 6)), np.zeros((5, 6), "f4")
        out = {"embed": weight, "head": weight.T}
        save(tmp_path / "a.npz", embed=data, head=data.T.copy())
        cm.load(tmp_path / "a.npz", out=out)
        assert_same(weight, data)
        save(tmp_path / "a.npz", embed=data, head=data.reshape(6, 5))
        with pytest.raises(ValueError, match="are the same memory, but .* differ"):
            cm.load(tmp_path / "a.npz", out=out)


@settings(max_examples=100)
@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 3), st.integers(1, 300))
def test_slabs_cover_an_array_in_order_and_keep_to_the_limit(shape, step, limit):
    array = np.arange(np.prod(shape, dtype=int) * step, dtype="i4")[::step].reshape(shape)
    parts = [np.asarray(array[box]) for box in slabs(array.shape, array.strides, 4, limit)]
    assert list(itertools.chain(*(part.flat for part in parts))) == list(array.flat)
    assert all(4 * (part.max() - part.min() + 1) <= max(limit, 4) for part in parts)


class TestOtherLibraries:
    def test_cpu_parameters(self, tmp_path):
        torch = pytest.importorskip("torch")
        conv = torch.nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        tensors = {"weight": sample((4, 3, 2, 2)), "bias": sample(4)}
        out = dict(conv.named_parameters())
        cm.load(write_safetensors(tmp_path / "a", tensors), out=out, dtype="out")
        for name, array in tensors.items():
            assert_same(out[name].detach().float().numpy(), array)

    def test_gpu_tensors_with_strides(self, tmp_path):
        torch = torch_on_gpu()
        tensors = {"last": sample((4, 3, 2, 5)), "columns": sample((6, 2), seed=1)}
        last, wide = torch.zeros(4, 2, 5, 3).cuda(), torch.zeros(6, 5).cuda()
        out = {"last": torch.nn.Parameter(last.permute(0, 3, 1, 2)), "columns": wide[:, 1:3]}
        cm.load(write_safetensors(tmp_path / "a", tensors), out=out)
        assert_same(last.cpu().numpy().transpose(0, 3, 1, 2), tensors["last"])
        assert_same(wide.cpu().numpy(), np.pad(tensors["columns"], [(0, 0), (1, 2)]))

    @pytest.mark.gpu
    @pytest.mark.parametrize("view", VIEWS)
    def test_cupy_views(self, tmp_path, view):
        cupy = pytest.importorskip("cupy")
        expected = sample((4, 5, 7))
        whole, data = cupy.asarray(expected), sample(VIEWS[view](expected).shape, seed=5)
        cm.load(write_npy(tmp_path / "a", data), out=VIEWS[view](whole))
        VIEWS[view](expected)[...] = data
        assert_same(whole.get(), expected)

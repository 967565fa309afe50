"""cm.load of what torch.save wrote, against torch.load."""

import argparse
import json
import os
import random
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
from support.files import assert_same, open_descriptors, torch_on_gpu, values_of

import cudamem as cm
from cudamem.io import reading
from cudamem.io.trees import leaves

torch = pytest.importorskip("torch")


def rezip(path, change=lambda name, data: data, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in reversed(members.items()):
            if (data := change(name.partition("/")[2], data)) is not None:
                archive.writestr(name, data)


def save_compressed(value, path):
    torch.save(value, path)
    rezip(path, method=zipfile.ZIP_DEFLATED)


def save_unchecked(value, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(value, path)
    finally:
        torch.serialization.set_crc32_options(True)


SAVES = {
    "zip": torch.save,
    "old": partial(torch.save, _use_new_zipfile_serialization=False),
    "compressed": save_compressed,
    "no checksums": save_unchecked,
}


def tensors():
    whole = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "whole": whole,
        "tied": whole.detach(),
        "part": whole[1],
        "column": whole[:, :, 2],
        "transposed": whole.clone().permute(3, 1, 0, 2),
        "last": whole.contiguous(memory_format=torch.channels_last),
        "lone column": whole.clone()[0, 0, :, 1],
        "broadcast": torch.arange(3).expand(4, 3),
        "parameter": torch.nn.Parameter(whole[0].bfloat16()),
        "fp8": whole[0, 0].to(torch.float8_e4m3fn),
        "mask": whole[0, 0] > 7,
        "one": torch.tensor(2.5 + 1j),
        "nothing": torch.zeros(0, 3),
    }


def assert_equal(got, expected):
    got, expected = leaves(got), leaves(expected)
    assert list(got) == list(expected)
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert_same(values_of(got[path]), values_of(value))
        else:
            assert got[path] == value


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


@pytest.mark.parametrize("form", SAVES)
def test_a_flat_dict_goes_to_the_gpu(path, form):
    saved = tensors()
    if form == "old":
        del saved["fp8"]
    SAVES[form](saved, path)
    loaded = cm.load(path)
    assert all(isinstance(buf, cm.DeviceBuffer) for buf in loaded.values())
    assert_equal(loaded, saved)
    assert loaded["tied"].ptr == loaded["whole"].ptr == loaded["part"].ptr - 240


@pytest.mark.parametrize("form", ["zip", "compressed"])
def test_in_place_with_a_cast(path, form):
    saved = tensors()
    SAVES[form](saved, path)
    cast = {name: t.double() if t.is_floating_point() else t for name, t in saved.items()}
    out = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in cast.items()}
    assert_equal(cm.load(path, out=out, dtype="out"), cast)


@pytest.mark.parametrize("own_pool", [False, True])
def test_tensors_keep_their_strides_and_their_sharing(path, pool, own_pool):
    torch_on_gpu()
    saved = tensors()
    torch.save(saved, path)
    loaded = cm.load(path, output="torch", pool=pool if own_pool else None)
    assert_equal(loaded, saved)
    for name in saved.keys() - {"lone column", "nothing"}:
        assert loaded[name].is_cuda and loaded[name].stride() == saved[name].stride(), name
    assert loaded["column"].data_ptr() == loaded["whole"].data_ptr() + 40
    assert loaded["lone column"].untyped_storage().nbytes() == 16


@pytest.mark.parametrize("form", ["zip", "compressed"])
def test_random_views_of_one_storage(path, form, monkeypatch):
    monkeypatch.setattr(reading, "SLAB_BYTES", 64)
    monkeypatch.setattr(reading, "INFLATED_BYTES", 64)
    monkeypatch.setattr(reading, "LEAST_WIDTH", 8)
    chance, storage = random.Random(0), torch.arange(200.0)

    def view():
        shape = [chance.randint(1, 4) for _ in range(chance.randint(0, 3))]
        strides = [chance.choice([0, 1, 1, 2, 3, 4, 12]) for _ in shape]
        return storage.as_strided(shape, strides, chance.randint(0, 60))

    for _ in range(40):
        saved = {str(number): view() for number in range(chance.randint(1, 4))}
        SAVES[form](saved, path)
        assert_equal(cm.load(path), saved)
        out = {name: np.zeros(t.shape[::-1], "f4").T for name, t in saved.items()}
        assert_equal(cm.load(path, out=out), saved)
        SAVES[form]([saved], path)
        assert_equal(cm.load(path, dtype="f8"), [{name: t.double() for name, t in saved.items()}])


def test_one_tensor_is_one_array(path):
    torch.save(torch.arange(6).reshape(2, 3).T, path)
    assert_same(cm.load(path).to_host(), np.arange(6).reshape(2, 3).T)


def trained(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 4).to(device)).square().sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return model, optimizer, state | {"rng": torch.get_rng_state(), "notes": [b"a", {1}, 2j]}


@pytest.mark.parametrize("form", ["zip", "old"])
def test_a_training_checkpoint(path, form):
    *_, state = trained("cpu")
    SAVES[form](state, path)
    loaded = cm.load(path)
    assert_equal(loaded, state)
    assert type(loaded["rng"]) is np.ndarray
    assert loaded["model"]._metadata == state["model"]._metadata


@pytest.mark.gpu
def test_training_resumes_from_it(path):
    torch_on_gpu()
    *_, state = trained("cuda")
    torch.save(state, path)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    loaded = cm.load(path, names=list(state), out={"model": model.state_dict()}, output="torch")
    optimizer.load_state_dict(loaded["optimizer"])
    torch.set_rng_state(loaded["rng"])
    moments = loaded["optimizer"]["state"][0]
    assert moments["exp_avg"].is_cuda and not moments["step"].is_cuda
    assert_equal(model.state_dict(), state["model"])
    assert_equal(optimizer.state_dict(), state["optimizer"])


def test_the_other_byte_order(path):
    saved = {"f": torch.arange(6.0).reshape(2, 3).T, "b": torch.arange(5).bfloat16()}

    def swap(name, data):
        width = {"data/0": "u4", "data/1": "u2"}.get(name)
        swapped = np.frombuffer(data, width).byteswap().tobytes() if width else data
        return b"big" if name == "byteorder" else swapped

    torch.save(saved, path)
    rezip(path, swap)
    assert_equal(cm.load(path), saved)


class TestFolders:
    def test_one_file(self, tmp_path):
        torch.save(tensors(), tmp_path / "pytorch_model.bin")
        torch.save(argparse.Namespace(), tmp_path / "training_args.bin")
        assert_equal(cm.load(tmp_path), tensors())

    def test_shards(self, tmp_path):
        saved, files = tensors(), {}
        for number, names in enumerate([list(saved)[:5], list(saved)[5:]], 1):
            shard = f"pytorch_model-0000{number}-of-00002.bin"
            torch.save({name: saved[name] for name in names}, tmp_path / shard)
            files |= dict.fromkeys(names, shard)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
        assert_equal(cm.load(tmp_path), saved)
        torch.save(saved, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match="both pytorch_model.bin and .*index.json"):
            cm.load(tmp_path)


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class TestRefusals:
    @pytest.mark.parametrize("form", ["zip", "old"])
    def test_no_code_runs(self, path, form, monkeypatch):
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        trap = Trap(path.with_name("sprung"))
        SAVES[form]({"x": torch.zeros(1), "trap": trap}, path)
        with pytest.raises(ValueError, match="a.pt: .*more than tensors and plain values.*mkdir"):
            cm.load(path)
        assert not os.path.exists(trap.path)

    def test_a_class_can_be_allowed_but_not_to_hide_tensors(self, path):
        with torch.serialization.safe_globals([argparse.Namespace]):
            torch.save({"args": argparse.Namespace(lr=1)}, path)
            assert cm.load(path)["args"].lr == 1
            torch.save({"args": argparse.Namespace(lr=torch.ones(1))}, path)
            with pytest.raises(ValueError, match=r"\['args'\] is a Namespace with tensors in it"):
                cm.load(path)

    @pytest.mark.filterwarnings("ignore:.*[Ss]parse")
    @pytest.mark.parametrize(
        ("make", "cause"),
        [
            (lambda: torch.eye(2).to_sparse(), "sparse"),
            (lambda: torch.zeros(2, device="meta"), "meta"),
            (lambda: torch.tensor([1j]).conj(), "conjugated"),
        ],
    )
    def test_a_tensor_without_plain_values_is_named_and_can_be_skipped(self, path, make, cause):
        torch.save({"odd": [make()], "step": 1}, path)
        with pytest.raises(ValueError, match=rf"a.pt: .*\['odd'\]\[0\].*{cause}"):
            cm.load(path)
        assert cm.load(path, names="step") == {"step": 1}
        assert not torch._utils._sparse_tensors_to_validate

    @pytest.mark.parametrize("kept", [None, 8])
    def test_a_storage_that_is_missing_or_short(self, path, kept):
        torch.save({"a": torch.ones(3), "b": torch.ones(3)}, path)
        rezip(path, lambda name, data: data if name != "data/1" else kept and data[:kept])
        out = {"a": torch.zeros(3), "b": torch.zeros(3)}
        with pytest.raises(ValueError, match="a.pt: tensor 'b' is damaged"):
            cm.load(path, out=out)
        assert not out["a"].any()

    def test_a_view_outside_its_storage(self, path):
        torch.save(torch.ones(77)[:55], path)
        rezip(path, lambda name, data: data.replace(b"K7\x85", b"K\xf0\x85"))
        with pytest.raises(ValueError, match="a.pt: the tensor is damaged: it reaches outside"):
            cm.load(path)

    @pytest.mark.parametrize(
        "wrapping", [b"\x85" * 500_000, b"q\7h\7\x86" * 64], ids=["deep", "doubling"]
    )
    def test_a_key_that_could_not_be_hashed(self, path, wrapping):
        torch.save({7: 1}, path)
        rezip(path, lambda name, data: data.replace(b"K\7", b"K\7" + wrapping))
        with pytest.raises(ValueError, match="a.pt: .*a tuple has over"):
            cm.load(path)

    def test_a_pickled_numpy_array_is_returned_but_not_filled(self, path):
        array = np.arange(3)
        torch.save({"rng": [array]}, path)
        needed = [array.__reduce__()[0], np.ndarray, np.dtype, type(array.dtype)]
        with torch.serialization.safe_globals(needed):
            with pytest.raises(TypeError, match=r"\['rng'\]\[0\] .*pickled NumPy array.*put None"):
                cm.load(path, out={"rng": [np.zeros_like(array)]})
            assert_same(cm.load(path, out={"rng": [None]})["rng"][0], array)

    def test_a_cycle(self, path):
        loop = []
        loop.append(loop)
        torch.save({"loop": loop}, path)
        with pytest.raises(ValueError, match=r"a.pt: tree\['loop'\]\[0\] .*cycle"):
            cm.load(path)

    @pytest.mark.parametrize("form", ["zip", "old"])
    def test_a_cut_anywhere(self, path, form):
        SAVES[form]({"a": torch.ones(3), "b": [torch.ones(30)]}, path)
        data, before = path.read_bytes(), open_descriptors()
        for size in range(10, len(data), 17):
            path.write_bytes(data[:size])
            with pytest.raises(ValueError, match="a.pt: "):
                cm.load(path)
        assert open_descriptors() <= before

    @pytest.mark.filterwarnings("ignore")
    def test_damage_outside_the_values_is_harmless_or_named(self, path):
        saved = {"a": torch.full((3,), 0x5A, dtype=torch.uint8), "b": [2]}
        torch.save(saved, path)
        data, chance = path.read_bytes(), random.Random(0)
        for at in chance.sample([at for at, byte in enumerate(data) if byte != 0x5A], 300):
            path.write_bytes(
                data[:at] + bytes([data[at] ^ chance.randrange(1, 256)]) + data[at + 1 :]
            )
            try:
                loaded = cm.load(path)
            except ValueError as error:
                assert "a.pt: " in str(error)
            else:
                assert_equal(loaded, saved)

    def test_without_pytorch(self, path, monkeypatch):
        torch.save({}, path)
        monkeypatch.setitem(sys.modules, "torch", None)
        with pytest.raises(ImportError, match="a.pt was written by torch.save"):
            cm.load(path)

"""cm.load of nested state. The files are written here, without `save`."""

from collections import OrderedDict

import numpy as np
import pytest
from support.files import assert_same, entry, sample, torch_on_gpu, values_of, write_header

import cudamem as cm
from cudamem.io import trees
from cudamem.io.trees import Reference, View

TENSORS = {
    "w": sample((4, 6)),
    "conv": sample((2, 3, 2, 2), seed=1),
    "count": sample((), seed=2),
    "key": sample(5, "u4"),
    "blob": np.frombuffer(b"bytes", "u1"),
}
SKELETON = {
    "model": OrderedDict(
        embed=Reference("w", "gpu"),
        head=Reference("w", "gpu"),
        conv=Reference("conv", "gpu", order=(0, 2, 3, 1)),
    ),
    "optimizer": {"state": {0: {"step": Reference("count", "torch")}}, "groups": [{"lr": 0.1}]},
    "rng": ("MT", Reference("key", "numpy"), None),
    "best": Reference("count", "scalar"),
    "blob": Reference("blob", "bytes"),
    "step": 7,
}


def write_tree(path, skeleton, tensors=TENSORS):
    header, end = {"__metadata__": {trees.METADATA_KEY: trees.encode(skeleton)}}, 0
    for name, array in tensors.items():
        code = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name], end = entry(code, array.shape, end, end + array.nbytes), end + array.nbytes
    return write_header(path, header, b"".join(array.tobytes() for array in tensors.values()))


@pytest.fixture
def path(tmp_path):
    return write_tree(tmp_path / "a", SKELETON)


def blank():
    weight = cm.DeviceBuffer.zeros((4, 6), "f4")
    conv = np.zeros((2, 2, 2, 3), "f4").transpose(0, 3, 1, 2)
    return {
        "model": {"embed": weight, "head": weight, "conv": conv},
        "optimizer": {"state": {0: {"step": np.zeros((), "f4")}}, "groups": []},
        "rng": ["", cm.DeviceBuffer.zeros(5, "u4"), 0],
        "best": None,
        "blob": b"",
        "step": 0,
    }


def check(tree):
    assert list(tree) == list(SKELETON) and type(tree["model"]) is OrderedDict
    for name, tensor in [("embed", "w"), ("head", "w"), ("conv", "conv")]:
        assert_same(values_of(tree["model"][name]), TENSORS[tensor])
    assert_same(values_of(tree["optimizer"]["state"][0]["step"]), TENSORS["count"])
    assert_same(values_of(tree["rng"][1]), TENSORS["key"])
    assert tree["optimizer"]["groups"] == [{"lr": 0.1}] and tree["rng"][::2] == ("MT", None)
    assert (tree["best"], tree["blob"], tree["step"]) == (TENSORS["count"], b"bytes", 7)
    assert type(tree["best"]) is np.float32


class TestNewArrays:
    def test_each_comes_back_where_it_was(self, path):
        tree = cm.load(path)
        check(tree)
        assert isinstance(tree["model"]["conv"], cm.DeviceBuffer)
        assert tree["model"]["embed"].ptr == tree["model"]["head"].ptr
        for array in (tree["rng"][1], tree["optimizer"]["state"][0]["step"]):
            assert type(array) is np.ndarray and array.flags.writeable

    def test_as_pytorch_tensors(self, path):
        torch = torch_on_gpu()
        tree = cm.load(path, output="torch")
        check(tree)
        model, step = tree["model"], tree["optimizer"]["state"][0]["step"]
        assert model["conv"].is_cuda and model["conv"].stride() == (12, 1, 6, 3)
        assert model["embed"].data_ptr() == model["head"].data_ptr()
        assert step.device == torch.device("cpu") and type(tree["rng"][1]) is np.ndarray

    @pytest.mark.gpu
    def test_as_cupy_arrays(self, path):
        pytest.importorskip("cupy")
        tree = cm.load(path, output="cupy")
        check(tree)
        assert tree["model"]["conv"].strides == (48, 4, 24, 12)

    def test_a_host_array_keeps_its_order(self, tmp_path):
        (array,) = cm.load(write_tree(tmp_path / "a", [Reference("w", "numpy", order=(1, 0))]))
        assert array.flags.f_contiguous
        assert_same(array, TENSORS["w"])

    def test_names_choose_parts_and_nothing_else_is_allocated(self, path, pool):
        assert cm.load(path, names="step", pool=pool) == {"step": 7}
        assert pool.stats().reserved_current == 0
        assert list(cm.load(path, names=["step", "model"])) == ["step", "model"]
        with pytest.raises(KeyError, match="/a has no key 'modle'; did you mean 'model'"):
            cm.load(path, names="modle")

    def test_dtype_casts_arrays_and_not_numbers(self, path):
        tree = cm.load(path, dtype="float16")
        assert_same(tree["model"]["head"].to_host(), TENSORS["w"].astype("f2"))
        assert tree["rng"][1].dtype == "u4" and type(tree["best"]) is np.float32

    def test_the_only_file_of_a_folder_is_still_a_tree(self, tmp_path):
        write_tree(tmp_path / "model.safetensors", SKELETON)
        check(cm.load(tmp_path))


class TestViews:
    SELECT = {  # noqa: RUF012
        "whole": lambda w: w,
        "rows": lambda w: w[1:3],
        "transposed": lambda w: w.T,
        "reversed": lambda w: w[::-1, 2],
        "bits": lambda w: w[3].view("u1")[1:],
    }

    def write(self, path, kind):
        whole, skeleton = TENSORS["w"], {}
        for name, select in self.SELECT.items():
            part = select(whole)
            start = part.ctypes.data - whole.ctypes.data
            view = View(part.dtype.name, part.shape, part.strides, start)
            skeleton[name] = Reference("w", kind, view=view)
        return write_tree(path, skeleton)

    def check(self, tree, shared, changed):
        for name, select in self.SELECT.items():
            assert_same(values_of(tree[name]), select(changed if name in shared else TENSORS["w"]))

    @pytest.mark.parametrize(
        ("kind", "output", "apart"),
        [
            ("numpy", "cudamem", []),
            ("gpu", "cudamem", ["transposed", "reversed"]),
            ("gpu", "torch", ["reversed"]),
            ("torch", "torch", ["reversed"]),
            pytest.param("gpu", "cupy", [], marks=pytest.mark.gpu),
        ],
    )
    def test_they_come_back_shared_if_the_library_has_such_views(
        self, tmp_path, kind, output, apart
    ):
        torch_on_gpu() if output == "torch" else pytest.importorskip(output)
        tree = cm.load(self.write(tmp_path / "a", kind), output=output)
        self.check(tree, (), None)
        changed = sample((4, 6), seed=9)
        cm.DeviceBuffer.from_host(changed).copy_to(tree["whole"])
        self.check(tree, self.SELECT.keys() - apart, changed)

    def test_a_cast_keeps_those_of_one_type_shared(self, tmp_path):
        tree = cm.load(self.write(tmp_path / "a", "numpy"), dtype="f8")
        assert np.shares_memory(tree["rows"], tree["reversed"])
        for name, select in self.SELECT.items():
            expected = select(TENSORS["w"])
            assert_same(tree[name], expected if name == "bits" else expected.astype("f8"))

    def test_out_may_share_in_the_same_way(self, tmp_path):
        path, whole = self.write(tmp_path / "a", "gpu"), np.zeros((4, 6), "f4")
        out = {name: select(whole) for name, select in self.SELECT.items()}
        cm.load(path, out=out)
        assert_same(whole, TENSORS["w"])
        with pytest.raises(ValueError, match=r"out\['rows'\].* overlap in memory"):
            cm.load(path, out={**out, "rows": whole[:2]})


class TestOut:
    def test_arrays_are_filled_and_the_rest_comes_from_the_file(self, path):
        out = blank()
        tree = cm.load(path, out=out)
        check(tree)
        assert tree["model"]["conv"] is out["model"]["conv"] and tree["rng"][1] is out["rng"][1]
        assert out["step"] == 0

    def test_its_keys_choose_unless_names_do(self, path):
        out = {"model": blank()["model"]}
        assert list(cm.load(path, out=out)) == ["model"]
        tree = cm.load(path, out=out, names=list(SKELETON))
        check(tree)
        assert tree["model"]["embed"] is out["model"]["embed"]

    def test_arrays_that_were_tied_need_not_be(self, path):
        out = blank()
        out["model"]["head"] = np.zeros((4, 6), "f4")
        check(cm.load(path, out=out))

    @pytest.mark.parametrize(
        ("spoil", "error", "message"),
        [
            (lambda t: t["optimizer"]["state"].clear(), ValueError, r"no array at .*\[0\]\['step'"),
            (lambda t: t["rng"].insert(0, 1), TypeError, r"\['rng'\]\[2\] is an array, but"),
            (lambda t: t["model"].update(covn=np.zeros(1)), KeyError, r"\['covn'\].*mean 'conv'"),
            (lambda t: t["model"].update(conv=np.zeros(3, "f4")), ValueError, r"'conv'\]: .*shape"),
            (lambda t: t["model"].update(conv=np.zeros(3)), TypeError, r"\['conv'\]: .*float64"),
            (lambda t: t["model"].update(conv=None), ValueError, r"no array at .*\['conv'\]"),
            (lambda t: t.update(epoch=1), KeyError, "has no key 'epoch'"),
            (lambda t: t["rng"].append(t["rng"]), ValueError, "cycle"),
        ],
    )
    def test_nothing_is_written_unless_all_match(self, path, spoil, error, message):
        out = blank()
        spoil(out)
        with pytest.raises(error, match=message):
            cm.load(path, out=out)
        assert not out["model"]["embed"].to_host().any()

    def test_autograd_sees_that_a_tensor_has_changed(self, tmp_path):
        torch = pytest.importorskip("torch")
        layer = torch.nn.LayerNorm(3)
        with torch.inference_mode():
            untracked = torch.ones(3)
        state = [layer.state_dict(), untracked]
        cm.save(tmp_path / "state", state)
        loss = layer.weight.square().sum()
        cm.load(tmp_path / "state", out=state)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    def test_a_list_takes_a_list_and_no_names(self, tmp_path):
        path = write_tree(tmp_path / "a", (Reference("key", "gpu"), 1))
        out = [np.zeros(5, "u4")]
        assert cm.load(path, out=out)[1] == 1
        assert_same(out[0], TENSORS["key"])
        for options in ({"out": {}}, {"out": out[0]}, {"names": 0}):
            with pytest.raises(TypeError, match="/a holds a"):
                cm.load(path, **options)


@pytest.mark.parametrize(
    "reference",
    [
        Reference("absent", "gpu"),
        Reference("w", "gpu", order=(0,)),
        Reference("w", "numpy", view=View("object", (1,), (8,), 0)),
        Reference("w", "numpy", view=View("(2,", (1,), (8,), 0)),
        Reference("w", "bytes", view=View("uint8", (2**50,), (0,), 0)),
        Reference("w", "gpu", view=View("float32", (25,), (4,), 0)),
        Reference("w", "gpu", view=View("float32", (2,), (-4,), 0)),
        Reference("w", "gpu", view=View("float32", (2**62, 2**62), (0, 0), 0)),
    ],
)
def test_a_damaged_reference_is_named(tmp_path, reference):
    with pytest.raises(ValueError, match=r"/a: tree\['x'\]\[0\] (is damaged|cannot be read)"):
        cm.load(write_tree(tmp_path / "a", {"x": [reference]}))


@pytest.mark.parametrize(
    "reference",
    [
        Reference("w", "gpu", view=View("float32", (2**50,), (0,), 0)),
        Reference("w", "numpy", view=View("float32", (2**50, 2), (0, 5), 0)),  # misaligned
        Reference("w", "numpy", (0,), View("float32", (2**50,), (0,), 0)),
    ],
)
def test_a_broadcast_that_no_memory_could_hold_is_named(tmp_path, reference):
    with pytest.raises(ValueError, match="/a: .*is damaged"):
        cm.load(write_tree(tmp_path / "a", [reference]))

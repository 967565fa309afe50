"""Nested state goes out through cm.save and cm.save_async, and comes back whole."""

import collections
import gc
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, TESTS
from support.buffers import held_briefly
from support.files import assert_same, sample, torch_on_gpu, values_of
from support.strided import Twins

import cudamem as cm
from cudamem.io import trees


@pytest.fixture(params=["save", "save_async"])
def save(request):
    return cm.save if request.param == "save" else lambda *a, **k: cm.save_async(*a, **k).result()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def described(value):
    """Something to compare, which tells types, orders, signed zeros and NaN apart."""
    if isinstance(value, dict):
        return type(value), [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [described(item) for item in value]
    if isinstance(value, (cm.DeviceBuffer, np.ndarray, np.generic)):
        host = value.to_host() if isinstance(value, cm.DeviceBuffer) else value
        return type(value), host.dtype, host.shape, host.tobytes()
    return repr(value)


KEYS = st.one_of(st.sampled_from(["a", "a.0", "0", "", "__metadata__x", "\udc80"]), st.integers())
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st.sampled_from([np.float64(0.5), np.int8(-3), np.bool_(True)]),
    st.tuples(st.sampled_from([(), (0, 2), (3,), (2, 3)]), st.sampled_from(["?", "f2", "i8"])).map(
        lambda form: sample(*form)
    ),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@given(TREES)
def test_any_tree_comes_back_whole(path, save, tree):
    def to_gpu(path, leaf):
        return cm.DeviceBuffer.from_host(leaf) if isinstance(leaf, np.ndarray) else leaf

    state = {"host": [tree], "gpu": trees.map_leaves(tree, to_gpu)}
    save(path, state)
    assert described(cm.load(path)) == described(state)


def test_the_safetensors_package_opens_it(path, save):
    package = pytest.importorskip("safetensors")
    weight, twins = sample((3, 4)), Twins((4, 3), "f4", np.transpose)
    state = {"model": {"w": twins.array, "v": weight.T}, "step": 1}
    save(path, state | {"model.v": weight + 1}, metadata={"run": "7"})
    with package.safe_open(path, "numpy") as file:
        assert sorted(file.keys()) == ["model.v", "model.v#2", "model.w"]
        assert file.metadata()["run"] == "7"
        assert_same(file.get_tensor("model.v"), weight.T)
        assert_same(file.get_tensor("model.w"), twins.view)


def test_a_flat_dict_has_no_tree_and_keeps_every_name(path, save):
    weight = cm.DeviceBuffer.full(2, 7, "u1")
    save(path, {"a": weight, "b": weight})
    header = (
        b'{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},'
        b'"b":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}}       '
    )
    assert path.read_bytes() == len(header).to_bytes(8, "little") + header + b"\7" * 4


def test_the_stored_sample_opens():
    state = cm.load(TESTS / "released/tree.safetensors")
    assert list(state) == ["model", "steps", "values"]
    assert state["model"]["head"] is state["model"]["embed"]
    assert state["model"]._metadata == {"": {"version": 1}}
    assert state["model"]["embed"].to_host().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state["model"]["row"].to_host().tolist() == [3, 4, 5]
    assert state["steps"][0].tolist() == [[0, 2], [1, 3]] and state["steps"][0].flags.f_contiguous
    expected = (None, True, 2**80, -np.inf, 1j, "é", b"\0", np.int8(3), collections.Counter([4]))
    assert described(state["values"]) == described(expected)


class TestSharedMemory:
    @pytest.mark.parametrize("place", [np.asarray, cm.DeviceBuffer.from_host], ids=["host", "gpu"])
    @pytest.mark.parametrize("whole", [True, False])
    def test_it_is_stored_once_and_comes_back_shared(self, path, save, place, whole):
        data = np.arange(MIB // 4, dtype="f4")
        flat = place(data)
        parts = [flat[:-100], flat[100:], flat[100:], flat[200:300].view("u1")]
        save(path, parts + [flat] * whole)
        assert path.stat().st_size < 1.01 * MIB
        loaded = cm.load(path)
        for got, expected in zip(loaded, parts, strict=False):
            assert_same(values_of(got), values_of(expected))
        if place is np.asarray:
            loaded[0][...] = 0
        else:
            loaded[0].zero()
        assert not values_of(loaded[1])[:-100].any() and not values_of(loaded[3]).any()
        assert_same(values_of(loaded[2])[-100:], data[-100:])

    def test_views_in_any_direction(self, path, save):
        matrix = sample((6, 8))
        views = [matrix[1:].T, matrix[::-2, ::3], np.broadcast_to(matrix[2], (3, 8))]
        save(path, views)
        loaded = cm.load(path)
        for got, expected in zip(loaded, views, strict=True):
            assert_same(got, expected)
        assert np.shares_memory(loaded[0], loaded[1])

    def test_columns_that_share_nothing_take_only_their_own_bytes(self, path, save):
        twins = Twins((1024, 256), "f4", lambda a: a[:, 3])
        save(path, [twins.whole[:, 0], twins.whole[:, 1], twins.array])
        assert path.stat().st_size < 16 * 1024
        assert_same(cm.load(path)[2].to_host(), twins.view)


def nested(depth):
    tree = []
    for _ in range(depth - 1):
        tree = [tree]
    return tree


def cycle():
    tree = {"a": [1]}
    tree["a"].append(tree)
    return tree


def doubled():
    tree = [0]
    for _ in range(60):
        tree = [tree, tree]
    return tree


@pytest.mark.parametrize("call", [cm.save, cm.save_async])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (cycle, ValueError, r"tree\['a'\]\[1\] is tree again: .* cycle"),
        (lambda: nested(101), ValueError, r"\[0\] is nested past the limit of 100"),
        (doubled, ValueError, "over 1,000 values"),
        (lambda: {"a": [0, {2}]}, TypeError, r"tree\['a'\]\[1\]: set is not an array"),
        (lambda: {"a": {1.5: 0}}, TypeError, r"tree\['a'\]: the key 1.5"),
        (lambda: [np.zeros(1, "M8[s]")], TypeError, r"tree\[0\]: it is datetime64"),
    ],
)
def test_refusals_name_the_place(path, monkeypatch, call, make, error, message):
    monkeypatch.setattr(trees, "MAX_VALUES", 1000)
    with pytest.raises(error, match=message):
        call(path, make())
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("kind", ["default", "ours", "handle"])
def test_it_follows_the_users_work_on_a_buffers_own_stream(path, save, cuda, kind):
    stream = cm.Stream()
    buf = cm.DeviceBuffer.zeros(64, stream={"ours": stream, "handle": stream.handle}.get(kind))
    buf.to_host()
    with held_briefly(buf.stream):
        cuda.call("cuMemsetD8Async", buf.ptr, 7, buf.nbytes, buf.stream.handle)
        save(path, [buf])
    assert (cm.load(path)[0].to_host() == 7).all()
    buf.close()


def test_a_bytearray_is_bytes(path, save):
    tree = [bytearray(b"ab")]
    save(path, tree)
    assert cm.load(path, out=tree) == [b"ab"]


def test_the_deepest_tree(path):
    cm.save(path, nested(100))
    assert cm.load(path) == nested(100)


class TestPyTorch:
    def test_cpu_state_with_an_optimizer_and_a_scheduler(self, path, save):
        torch = pytest.importorskip("torch")

        def trainer():
            model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
            model = model.to(torch.bfloat16, memory_format=torch.channels_last)
            optimizer = torch.optim.AdamW(model.parameters())
            return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])

        parts, blank = trainer(), trainer()
        for weight in parts[0].parameters():
            weight.grad = torch.ones_like(weight)
        parts[1].step()
        parts[2].step()
        state = [part.state_dict() for part in parts]
        save(path, state)
        pointers = [weight.data_ptr() for weight in blank[0].parameters()]
        out = trees.map_leaves(state, lambda _, v: torch.zeros_like(v) if torch.is_tensor(v) else 0)
        loaded = cm.load(path, out=[blank[0].state_dict(), *out[1:]])
        for part, stored in zip(blank, loaded, strict=True):
            part.load_state_dict(stored)
        torch.testing.assert_close([p.state_dict() for p in blank[:2]], state[:2], rtol=0, atol=0)
        assert blank[2].state_dict() == state[2]
        assert pointers == [weight.data_ptr() for weight in blank[0].parameters()]

    def test_layouts_and_ties_on_the_gpu(self, path, save):
        torch = torch_on_gpu()
        conv = torch.randn(8, 6, 3, 3).to(memory_format=torch.channels_last).cuda()
        weight = torch.nn.Parameter(torch.randn(5, 7).bfloat16().cuda())
        state = {"conv": conv, "tied": [weight, weight.T, weight[1:, ::2]], "step": torch.ones(())}
        save(path, state)
        loaded = cm.load(path, output="torch")
        assert loaded["conv"].stride() == conv.stride() and loaded["step"].device.type == "cpu"
        assert len({tensor.untyped_storage().data_ptr() for tensor in loaded["tied"]}) == 1
        for place, tensor in trees.leaves(loaded).items():
            assert_same(values_of(tensor), values_of(trees.leaves(state)[place]))


def test_nothing_waits_for_the_garbage_collector(tmp_path, pool):
    gc.disable()
    try:
        cm.save(tmp_path / "a", {"x": [pool.allocate(8)]})
        cm.save_async(tmp_path / "a", {"x": [pool.allocate(8)]}).result()
        cm.load(tmp_path / "a", pool=pool)
        cm.load(tmp_path / "a", out={"x": [pool.allocate(8)]})
        assert pool.stats().allocations == 0
    finally:
        gc.enable()

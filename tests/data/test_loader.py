"""A Loader gives the rows that NumPy would, in the form of its source, or says what is wrong."""

import collections
import copy
import json
import pickle
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KIB, MIB, run_script
from support.buffers import DTYPES, PADDED, assert_same, sample
from support.loaders import assert_serves, joined, lists, numbered, order, saved

import cudamem as cm
from cudamem.data import Loader, Rows, Tokens

VIEWS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "every other row": lambda a: a[::2],
    "backwards": lambda a: a[::-1, ::-1],
    "a window": lambda a: a[3:, 1:4, 2:],
    "transposed rows": lambda a: a.transpose(0, 2, 1),
    "rows on the last axis": lambda a: a.T,
    "one item a row": lambda a: a[:, 2, 3],
    "one row": lambda a: a[:1],
    "broadcast": lambda a: np.broadcast_to(a[:, :1], a.shape),
    "big-endian": lambda a: a.astype(">i4"),
    "big-endian and strided": lambda a: a.astype(">i4")[::-3, ::2],
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


class TestContents:
    @pytest.mark.parametrize("view", VIEWS)
    def test_an_array_of_any_layout(self, view):
        array = VIEWS[view](sample((41, 5, 6), "int32"))
        assert_serves(array, array)

    @pytest.mark.parametrize("view", VIEWS)
    def test_a_memory_map_of_any_layout(self, tmp_path, view):
        path = saved(tmp_path / "a.npy", sample((41, 5, 60), "int32"))
        assert_serves(VIEWS[view](np.load(path, mmap_mode="r")), VIEWS[view](np.load(path)))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_every_dtype_from_an_array_and_a_raw_file(self, tmp_path, dtype):
        array = sample((20, 3), dtype)
        (tmp_path / "raw").write_bytes(array.tobytes())
        source = Rows([array, tmp_path / "raw"], dtype=dtype, shape=3)
        with Loader(source, 16, shuffle=True) as loader:
            assert_same(joined(loader).astype(dtype), np.tile(array, (2, 1))[order(40)])

    def test_shards_may_each_be_stored_their_own_way(self, tmp_path):
        array = sample((60, 4, 3), "int16")
        ways = [np.asarray, np.asfortranarray, lambda a: a.astype(">i2")]
        ways.append(lambda a: np.asfortranarray(a.astype(">i2")))
        for number, shard in enumerate(np.split(array, [0, 1, 9, 9, 20, 21, 30, 41, 42, 50, 59])):
            np.save(tmp_path / f"é {number}.npy", ways[number % 4](shard))
        assert_serves(tmp_path / "é *.npy", array)

    @pytest.mark.parametrize("stored", ["array", "file"])
    def test_big_endian_records(self, tmp_path, stored):
        array = np.zeros((30, 2), PADDED.newbyteorder(">"))
        array["value"], array["count"] = numbered(30, 2) / 4, -numbered(30, 2)
        source = array if stored == "array" else saved(tmp_path / "a.npy", array)
        with Loader(source, 30, shuffle=True) as loader:
            assert next(iter(loader)).to_host().tolist() == array[order(30)].tolist()

    @pytest.mark.parametrize("stored", ["array", "file", "fortran"])
    @pytest.mark.parametrize("dtype", ["u1", ">i4", [("a", ">u2"), ("b", "u1")]], ids=str)
    def test_rows_far_larger_than_a_threads_piece(self, tmp_path, stored, dtype):
        array = sample((4, 3, 80 * KIB // np.dtype(dtype).itemsize + 1), dtype)
        laid_out = np.asfortranarray(array) if stored == "fortran" else array
        assert_serves(array if stored == "array" else saved(tmp_path / "a.npy", laid_out), array, 3)

    def test_an_item_larger_than_a_piece(self):
        array = sample(5, f"V{300 * KIB + 1}")
        assert_serves(array, array, 2)

    @pytest.mark.parametrize("stored", ["array", "file"])
    def test_large_batches_of_small_rows(self, tmp_path, stored):
        array = sample((10_000, 1001))
        source = array if stored == "array" else saved(tmp_path / "a.npy", array)
        assert_serves(source, array, 9 * MIB // 1001)

    @pytest.mark.parametrize("stored", ["array", "file"])
    def test_rows_of_no_bytes(self, tmp_path, stored):
        array = np.empty((10, 0, 3), "f4")
        source = array if stored == "array" else saved(tmp_path / "a.npy", array)
        assert_serves(source, array)
        with Loader((source, numbered(10)), 6) as loader:
            assert [(a.shape, len(b)) for a, b in loader] == [((6, 0, 3), 6), ((4, 0, 3), 4)]

    def test_no_rows_make_empty_epochs(self, tmp_path):
        empty = np.empty((0, 3))
        for source in (empty, saved(tmp_path / "a.npy", empty), Tokens(numbered(4), 4)):
            with Loader(source, 4, shuffle=True) as loader:
                assert (len(loader), list(loader), list(loader), loader.epoch) == (0, [], [], 2)

    def test_offsets_past_4_gib(self, tmp_path):
        with open(tmp_path / "sparse", "wb") as file:
            file.seek(2**32 + 8)
            file.write(b"the end!")
        with Loader(Rows(tmp_path / "sparse", dtype="S8"), 2) as loader:
            loader.load_state_dict({**loader.state_dict(), "position": 2**29})
            assert lists(loader) == [[b"", b"the end!"]]

    @given(st.data())
    def test_random_views_of_random_shards(self, data):
        dtype = data.draw(st.sampled_from(["u1", "<i2", ">i2", ">c8"]))
        shape = data.draw(st.lists(st.integers(1, 5), max_size=3))
        shards = []
        for rows in data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)):
            steps = [data.draw(st.sampled_from([1, 2, -1])) for _ in range(len(shape) + 1)]
            whole = [length * abs(step) for length, step in zip([rows, *shape], steps, strict=True)]
            array = np.array(sample(whole, dtype, rows), order=data.draw(st.sampled_from("CF")))
            shards.append(array[tuple(slice(None, None, step) for step in steps)])
        assert_serves(shards, np.concatenate(shards), data.draw(st.integers(1, 12)))

    def test_a_batch_is_a_copy_of_its_own(self):
        array = numbered(4)
        with Loader(array, 4) as loader:
            next(iter(loader)).fill(9)
            assert lists(loader) == [array.tolist()] == [[0, 1, 2, 3]]

    @pytest.mark.parametrize("prefetch", [0, 1, 3, None])
    def test_every_batch_of_an_epoch_may_be_kept(self, tmp_path, prefetch):
        array = sample((400, 5 * KIB))
        with Loader(saved(tmp_path / "a.npy", array), 8, shuffle=True, prefetch=prefetch) as loader:
            kept = list(loader)
            assert sum(map(len, loader)) == 400
        assert_same(joined(kept), array[order(400)])

    def test_the_number_of_threads_changes_nothing(self):
        script = """
            from support.loaders import assert_serves, numbered
            assert_serves(numbered(3000, 500), numbered(3000, 500), 700)
        """
        for threads in (1, 5):
            assert run_script(script, CUDAMEM_THREADS=threads) == ""


def assert_windows(source, shards, length, batch_size):
    starts = [(run, at) for run in shards for at in range(0, len(run) - length, length)]
    windows = np.array([run[at : at + length + 1] for run, at in starts], np.int64)
    for seed in (None, 0):
        with Loader(source, batch_size, shuffle=seed == 0) as loader:
            inputs, targets = map(joined, zip(*loader, strict=True))
        assert_same(inputs, windows[order(len(windows), seed), :-1])
        assert_same(targets, windows[order(len(windows), seed), 1:])


class TestTokens:
    @pytest.mark.parametrize(
        "dtype", ["u1", "i1", "<u2", ">u2", "<i2", "<u4", "<i4", ">i4", "<i8", ">i8", "<u8"]
    )
    def test_each_width_becomes_int64(self, tmp_path, dtype):
        shards = [sample(size, dtype, size) for size in (101, 5, 60, 66)]
        np.save(tmp_path / "a.npy", shards[0])
        shards[2].tofile(tmp_path / "flat")
        given = [tmp_path / "a.npy", shards[1], tmp_path / "flat", np.repeat(shards[3], 2)[::2]]
        assert_windows(Tokens(given, 5, dtype=dtype), shards, 5, 4)

    @pytest.mark.parametrize("stored", ["array", "file", "map"])
    @pytest.mark.parametrize(("length", "batch_size"), [(1, 5000), (1023, 32), (20_001, 2)])
    def test_windows_of_any_length(self, tmp_path, stored, length, batch_size):
        tokens = sample(6000 if length == 1 else 70_000, "u2")
        path = saved(tmp_path / "a.npy", tokens)
        source = {"array": tokens, "file": path, "map": np.load(path, mmap_mode="r")}[stored]
        assert_windows(Tokens(source, length), [tokens], length, batch_size)


Pair = collections.namedtuple("Pair", "images labels")


class Wrapper(collections.abc.MutableMapping):
    """A mapping whose default copy shares its items."""

    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class TestForms:
    def test_a_batch_has_the_form_of_its_source_and_its_fields_stay_aligned(self, tmp_path):
        rows = numbered(20)
        shards = [saved(tmp_path / "a.npy", rows[:3]), rows[3:]]
        source = {"pair": Pair(numbered(20, 3), shards), 7: ((rows,), Tokens(numbered(21), 1))}
        for batch in Loader(source, 6, shuffle=True):
            assert (list(batch), type(batch["pair"])) == (["pair", 7], Pair)
            (alone,), (inputs, targets) = batch[7]
            expected = alone.to_host()
            assert_same(batch["pair"].labels.to_host(), expected)
            assert (expected == batch["pair"].images.to_host().T).all()
            assert (expected == inputs.to_host().T).all()
            assert (expected + 1 == targets.to_host().T).all()

    @pytest.mark.parametrize(
        ("make", "kind"),
        [
            (collections.OrderedDict, collections.OrderedDict),
            (collections.UserDict, collections.UserDict),
            (Wrapper, dict),
            (lambda **items: types.MappingProxyType(items), dict),
        ],
    )
    def test_other_mappings_are_left_as_they_were(self, make, kind):
        array = numbered(4)
        source = make(x=array)
        batches = list(Loader(source, 2))
        assert {type(batch) for batch in batches} == {kind}
        assert lists(batch["x"] for batch in batches) == [[0, 1], [2, 3]]
        assert source["x"] is array


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": None}, TypeError, "not NoneType"),
        ({"source": ()}, ValueError, "at least one source"),
        ({"source": (numbered(3), numbered(4))}, ValueError, r"equally long.*\[3, 4\]"),
        ({"source": np.array([None])}, TypeError, "object"),
        ({"source": "no such file.npy"}, FileNotFoundError, "no such file"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2**64}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"batch_size": True}, TypeError, "batch_size"),
        ({"seed": -1}, ValueError, "seed"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"seed": None}, TypeError, "seed"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"prefetch": 10**6}, ValueError, "prefetch"),
        ({"rank": 2, "world_size": 2}, ValueError, "world of 2"),
        ({"rank": 1}, ValueError, "world of 1"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"world_size": 2}, ValueError, "needs a rank"),
        ({"output": "numpy"}, ValueError, "output must be"),
        ({"output": None}, ValueError, "output must be"),
        ({"stream": "default"}, TypeError, "stream"),
        ({"device": 99}, ValueError, "99"),
        ({"pool": 1}, TypeError, "pool"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        iter(Loader(**{"source": numbered(4), "batch_size": 2, **options}))


def test_numpy_integers_and_the_largest_values_are_accepted():
    with Loader(numbered(3), 2**61, shuffle=np.True_, seed=np.uint64(2**64 - 1)) as loader:
        loader.set_epoch(np.int64(2**61))
        assert lists(loader) == [order(3, 2**64 - 1, 2**61)]
        assert json.loads(json.dumps(loader.state_dict())) == loader.state_dict()


def test_a_batch_that_cannot_fit_raises_memory_error():
    with Loader(np.broadcast_to(np.uint8(0), (2**30, 2**30)), 2**29) as loader:
        with pytest.raises(MemoryError):
            next(iter(loader))
        assert loader.state_dict()["position"] == 0


def test_a_closed_loader_says_so_and_still_gives_its_state():
    loader = Loader(numbered(10), 4, rank=1, world_size=2)
    loop = iter(loader)
    batch = next(loop)
    assert repr(loader) == "<Loader of 10 rows in 2 batches, rank 1 of 2, at row 8 of epoch 0>"
    loader.close()
    loader.close()
    state = loader.state_dict()
    assert (repr(loader), state["position"]) == ("<Loader closed>", 8)
    assert lists([batch]) == [[4, 5, 6, 7]]
    calls = [loop.__next__, loader.__iter__, loader.__enter__, lambda: loader.set_epoch(1)]
    for call in (*calls, lambda: loader.load_state_dict(state)):
        with pytest.raises(ValueError, match="Loader is closed"):
            call()


def test_a_loader_that_was_never_initialised_counts_as_closed():
    loader = Loader.__new__(Loader)
    loader.close()
    assert repr(loader) == "<Loader closed>"


def test_a_closed_stream_or_pool_is_reported():
    for name, resource in (("stream", cm.Stream()), ("pool", cm.MemPool())):
        with Loader(numbered(4), 2, **{name: resource}) as loader:
            resource.close()
            with pytest.raises(ValueError, match="closed"):
                list(loader)
        with pytest.raises(ValueError, match="closed"):
            Loader(numbered(4), 2, **{name: resource})


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_loader_refuses_to_be_pickled(duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(Loader(numbered(4), 2))

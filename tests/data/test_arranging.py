"""Subsets, mixes, weights and the order of blocks; and the states that they save."""

import ctypes
import json
import os

import numpy as np
import pytest
from support import KIB, MIB
from support.loaders import eventually, joined, lists, numbered, saved

from cudamem.data import Documents, Loader, Mix, Packed, Padded, Rows, Tokens, ordering, storage
from cudamem.data.fields import as_source


def rows_of(source, **options):
    with Loader(source, 1000, **options) as loader:
        return joined(loader).tolist() if len(loader) else []


class TestSubsets:
    @pytest.mark.parametrize(
        "picked",
        [
            np.s_[3:],
            np.s_[-4:-1],
            np.s_[::-3],
            np.s_[7:2],
            np.s_[-99:2:-1],
            np.s_[4 : 10**30 : 10**30],
            [],
            [9, -10, 9],
            range(2, 5),
            np.array([3, 1], "uint8"),
            np.array([-1, 5], ">i2"),
            np.arange(10)[::-2],
            np.arange(10) % 3 == 0,
        ],
        ids=repr,
    )
    def test_they_pick_what_numpy_does(self, picked):
        assert rows_of(Rows(numbered(10))[picked]) == numbered(10)[picked].tolist()

    def test_the_indices_are_copied(self):
        indices = np.array([2, 0])
        subset = Rows(numbered(3))[indices]
        indices[:] = 10**15
        assert rows_of(subset) == [2, 0]

    def test_a_slice_needs_no_index_list(self):
        subset = Rows(np.broadcast_to(np.int8(5), 2**61))[::2][7:]
        assert (len(subset), subset.shape, subset.dtype) == (2**60 - 7, (), np.int8)
        assert rows_of(subset[-2:]) == [5, 5]

    @pytest.mark.parametrize(
        ("picked", "error", "message"),
        [
            ([0, 10], IndexError, "index 10, at position 1, is out of range for 10 rows"),
            ([-11], IndexError, "index -11, at position 0"),
            (np.array([2**64 - 1], "u8"), IndexError, "out of range"),
            ([True], IndexError, "mask of 1"),
            (3, TypeError, r"not int; source\[\[i\]\]"),
            ([1.0], TypeError, "float64"),
            ([[1]], TypeError, "2-d"),
            ((1, 2), TypeError, "not tuple"),
            ("label", TypeError, "not str"),
        ],
    )
    def test_refusals(self, picked, error, message):
        with pytest.raises(error, match=message):
            Rows(numbered(10))[picked]


class TestMix:
    def test_by_default_it_is_just_long_enough_for_every_row(self):
        sources = [numbered(7), numbered(2) + 100, numbered(50) + 200]
        found = rows_of(Mix(sources, [0.7, 0.3, 0]))
        assert [row for row in found if row < 100] == list(range(7))
        assert [row for row in found if row >= 100] == [100, 101, 100]

    def test_every_stretch_of_it_is_in_proportion(self):
        weights = np.array([50, 1, 7, 20, 0.5, 3, 11])
        found = np.array(rows_of(Mix([np.full(3, n) for n in range(7)], weights, length=5000)))
        counts = np.cumsum(found[:, None] == np.arange(7), axis=0)
        assert np.abs(counts - np.outer(np.arange(1, 5001), weights / weights.sum())).max() < 2

    def test_a_vast_one_needs_no_index_list(self):
        mix = Mix([np.array([0]), np.array([1])], [1, 3], length=2**61)
        assert sorted(rows_of(mix[-8:])) == [0] * 2 + [1] * 6

    def test_tuples_of_files_stay_together(self, tmp_path):
        first = saved(tmp_path / "a.npy", numbered(5)), -numbered(5)
        mix = Mix([first, (numbered(9) + 5, -numbered(9) - 5)], [1, 1])
        [(x, y)] = Loader(mix, 99, shuffle=True)
        assert set(x.to_host()) == set(range(14)) and (x.to_host() == -y.to_host()).all()

    @pytest.mark.parametrize(
        ("sources", "weights", "error", "message"),
        [
            ([numbered(3)] * 2, [1, -1], ValueError, "weight 1 is -1.0"),
            ([numbered(3)] * 2, [np.nan, 1], ValueError, "weight 0 is nan"),
            ([numbered(3)] * 2, [0, 0], ValueError, "all zero"),
            ([numbered(3)] * 2, [1], ValueError, "2 sources need 2 weights"),
            ([numbered(3)] * 2, ["a", "b"], TypeError, "numbers"),
            ([numbered(3)] * 2, [1, 1e-30], ValueError, "the mix's length"),
            ([numbered(3), numbered(0)], [1, 1], ValueError, "source 1 has a weight, but no rows"),
            ([numbered(3), numbered(3, 2)], [1, 1], ValueError, r"source 1 has \(2,\) int32"),
            ([{"x": numbered(3)}, {"y": numbered(3)}], [1, 1], ValueError, "one form"),
            ([Tokens(numbered(9), 4), Rows(numbered(3, 4, "i8"))], [1, 1], ValueError, "one form"),
            ([Padded(Documents([[1]]), pad=n) for n in (0, 1)], [1, 1], ValueError, "pad=1"),
            ([], [], ValueError, "at least one"),
            (numbered(2), [1, 1], TypeError, "a list of sources"),
        ],
    )
    def test_refusals(self, sources, weights, error, message):
        with pytest.raises(error, match=message):
            Mix(sources, weights)


class TestWeights:
    def test_rows_come_as_often_as_their_weights_say(self):
        labels = np.repeat(numbered(4), [18_000, 1800, 190, 10])
        weights = np.array([1 / 18_000, 1 / 1800, 0, 2 / 10])[labels] * 1e308
        counts = np.bincount(rows_of(labels, weights=weights))
        assert counts[2] == 0 and np.abs(counts - [5000, 5000, 0, 10_000]).max() < 300

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"weights": [1, 1, -2]}, "weight 2 is -2.0"),
            ({"weights": [1, np.inf, 1]}, "weight 1 is inf"),
            ({"weights": [1, 1]}, "3 rows need 3 weights"),
            ({"weights": [1, 1, 1], "shuffle": "blocks"}, "cannot go with"),
            ({"shuffle": "block"}, "True, False or 'blocks'"),
        ],
    )
    def test_refusals(self, options, message):
        with pytest.raises(ValueError, match=message):
            Loader(numbered(3), 2, **options)


def pages_cached(path):
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-len(mapped) // os.sysconf("SC_PAGE_SIZE")), np.uint8)
    arguments = map(ctypes.c_uint64, (mapped.ctypes.data, len(mapped), pages.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return pages & 1


class TestBlocks:
    ROWS = 2**20  # of 4 KiB, which makes eight windows

    def wide(self, column):
        return column, np.broadcast_to(np.uint8(0), (len(column), 4 * KIB - column.itemsize))

    def positions(self, epoch=0):
        source = as_source(self.wide(numbered(self.ROWS)))
        return ordering.Ordering(source, "blocks", None).order(0, epoch)

    def test_its_values_never_change(self):
        """Saved states name a position, so they depend on these."""
        source = Rows(np.broadcast_to(np.uint8(0), (10**9 + 7, 4 * KIB)))
        order = ordering.Ordering(source, "blocks", None).order(3, 4)
        assert order.rows(5 * 10**8, 3) == [431222928, 214341887, 821194156]
        assert order.rows(10**9, 2) == [661278371, 640512957]

    def test_a_window_is_made_of_long_runs_and_differs_by_epoch(self):
        windows = [np.sort(self.positions(epoch).rows(2**17, 2**17)) for epoch in (0, 1)]
        assert np.count_nonzero(np.diff(windows[0]) > 1) < 512 * 1.2
        assert len(np.intersect1d(*windows)) < 2**17 / 4

    @pytest.mark.parametrize("classes", [10, 1000])
    def test_batches_of_sorted_labels_are_well_mixed(self, classes):
        labels = np.array(self.positions().rows(0, 2**16)) * classes // self.ROWS
        ideal = np.random.default_rng(0).integers(0, classes, 2**16)

        def variety(found):
            return np.mean([len(set(batch)) for batch in found.reshape(-1, 256)])

        assert variety(labels) > 0.85 * variety(ideal)

    @pytest.mark.parametrize("how", ["read", "mapped", "by the user"])
    def test_the_next_window_is_read_ahead_and_no_more(self, tmp_path, monkeypatch, how):
        monkeypatch.setattr(ordering, "LANES", 2)
        width = 4 * KIB
        if how == "read":
            monkeypatch.setattr(storage, "usable_memory", lambda: MIB)
        with open(path := tmp_path / "sparse", "wb") as file:
            file.truncate(256 * MIB)
        given = np.memmap(path, "u1", "r") if how == "by the user" else path
        source = Rows(given, dtype="u1", shape=width)
        page = os.sysconf("SC_PAGE_SIZE")
        with Loader(source, 1, shuffle="blocks", prefetch=0) as loader:
            next(loop := iter(loader))
            order = ordering.Ordering(source, "blocks", None).order(0, 0)
            wanted = np.array(order.rows(0, 4 * MIB // width)) * width // page
            if not pages_cached(path).any() or pages_cached(path).all():
                pytest.skip("this file system does not tell what it has cached")
            assert eventually(lambda: pages_cached(path)[wanted].all())
            assert pages_cached(path).mean() < 0.25
            del loop


class TestStates:
    def variants(self):
        rows, docs = Rows(numbered(12)), Documents([[1] * n for n in (1, 2, 3, 6)])
        yield rows[:6], {}
        yield rows[6:], {}
        yield rows[[0, 1, 2, 3, 5, 4]], {}
        yield Rows(numbered(6)), {}
        yield Rows(numbered(6)), {"weights": [1, 1, 1, 1, 1, 2]}
        yield Rows(numbered(6)), {"weights": [1, 1, 1, 1, 2, 1]}
        yield Mix([rows, rows], [1, 2], length=6), {}
        yield Mix([rows, rows], [2, 1], length=6), {}
        yield Packed(docs, 2), {}
        yield Packed(docs, 2, seed=1), {}
        yield Packed(docs, 2, split=False), {}

    def test_one_fits_only_the_same_arrangement(self):
        first, second = (
            [Loader(source, 2, shuffle=True, **options) for source, options in self.variants()]
            for _ in range(2)
        )
        for number, saver in enumerate(first):
            text = json.dumps(saver.state_dict())
            assert len(text) < 130
            for other, loader in enumerate(second):
                if other == number:
                    loader.load_state_dict(json.loads(text))
                    continue
                with pytest.raises(ValueError, match="another subset, mix, packing or weights"):
                    loader.load_state_dict(json.loads(text))

    def test_the_kinds_of_shuffle_do_not_stand_in_for_each_other(self):
        state = Loader(numbered(6), 2, shuffle=True).state_dict()
        with pytest.raises(ValueError, match="shuffle=True, but this loader has 'blocks'"):
            Loader(numbered(6), 2, shuffle="blocks").load_state_dict(state)

    def test_a_loop_that_has_not_begun_follows_the_sampler(self):
        with Loader(numbered(6), 2, shuffle=True) as loader:
            loader.set_epoch(3)
            expected = lists(loader)
            loop = iter(loader)
            loader.sampler.set_epoch(3)
            assert lists(loop) == expected

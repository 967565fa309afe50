"""The shuffle, how ranks share it, and going on from a saved place in it."""

import collections
import itertools
import json
import math
import sys
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.loaders import joined, lists, numbered, order, rows_at

from cudamem.data import Loader, Rows


def assert_uniform(counts, freedom=None):
    """A two-sided chi-squared test at four sigma, by Wilson and Hilferty's approximation."""
    counts = np.asarray(counts, float)
    freedom = freedom or counts.size - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    variance = 2 / (9 * freedom)
    assert abs((statistic / freedom) ** (1 / 3) - 1 + variance) < 4 * variance**0.5


def table(first, second, size):
    return np.bincount(np.ravel(first) * size + np.ravel(second), minlength=size * size)


class TestShuffle:
    def test_it_is_a_permutation_at_every_size(self):
        edges = [2**bits + step for bits in range(7, 16) for step in (-1, 0, 1)]
        for rows in [*range(1, 70), *edges]:
            assert sorted(order(rows, seed=rows, epoch=rows % 3)) == list(range(rows))

    def test_its_values_never_change(self):
        """Saved states name a position, so they depend on these."""
        assert order(10) == [1, 8, 9, 2, 3, 4, 5, 7, 6, 0]
        assert order(10, 1, 2) == [5, 4, 0, 3, 8, 1, 7, 9, 6, 2]
        assert rows_at(2**13, 3, 4, 0, 4) == [2817, 2154, 1605, 2165]
        assert rows_at(2**13 + 1, 3, 4, 0, 4) == [4417, 6591, 6962, 4439]
        assert rows_at(10**9, 2**64 - 1, 7, 10**9 - 3, 3) == [555974063, 201693400, 344021613]
        assert rows_at(2**61 + 1, 0, 2**40, 2**60, 2) == [1292521676160791179, 171851812298565680]

    @pytest.mark.parametrize("rows", [3, 4, 5])
    @pytest.mark.parametrize("varied", ["seed", "epoch"])
    def test_every_order_of_a_few_rows_is_as_likely(self, rows, varied):
        orders = collections.Counter(tuple(order(rows, **{varied: n})) for n in range(3000))
        assert len(orders) == math.factorial(rows)
        assert_uniform(list(orders.values()))

    @pytest.mark.parametrize("rows", [17, 64, 65])
    def test_any_row_is_as_likely_at_any_position_and_after_any_other(self, rows):
        orders = np.array([order(rows, epoch=epoch) for epoch in range(1500)])
        assert_uniform(table(np.indices(orders.shape)[1], orders, rows), rows * (rows - 1))
        pairs = table(orders[:, :-1], orders[:, 1:], rows).reshape(rows, rows)
        assert_uniform(pairs[~np.eye(rows, dtype=bool)])

    @pytest.mark.parametrize("rows", [2**14, 10**5, 10**9, 2**45 + 12345])
    def test_a_long_order_shows_no_pattern(self, rows):
        count = 4096
        found, later = (
            np.array([rows_at(rows, seed, epoch, 0, count) for seed in range(8)])
            for epoch in (0, 1)
        )
        positions = np.indices(found.shape)[1]
        coarse = found * 16 // rows
        assert_uniform(table(coarse, positions * 16 // count, 16), 15 * 16)
        assert_uniform(table(found % 16, positions % 16, 16), 15 * 16)
        assert_uniform(table(coarse, later * 16 // rows, 16))
        for lag in (1, 128):
            assert_uniform(np.bincount(((found[:, lag:] - found[:, :-lag]) % 256).ravel()))

    def test_seeds_and_epochs_do_not_stand_in_for_each_other(self):
        orders = {tuple(order(30, seed, epoch)) for seed in range(20) for epoch in range(20)}
        assert len(orders) == 400

    def test_epochs_differ_and_batches_of_sorted_labels_are_mixed(self):
        with Loader(np.repeat(numbered(10), 2000), 500, shuffle=True) as loader:
            epochs = [lists(loader), lists(loader)]
        assert epochs[0] != epochs[1]
        for batches in epochs:
            assert_uniform([np.bincount(batch, minlength=10) for batch in batches], 39 * 9)

    @pytest.mark.parametrize("batch_size", [1, 7, 50, 51])
    def test_the_batch_size_does_not_change_it(self, batch_size):
        with Loader(numbered(50), batch_size, shuffle=True, seed=3) as loader:
            for epoch in range(3):
                assert (loader.epoch, joined(loader).tolist()) == (epoch, order(50, 3, epoch))

    def test_a_billion_rows_are_shuffled_and_resumed_at_once(self, tmp_path):
        rows = 10**9
        with open(tmp_path / "sparse", "wb") as file:
            file.truncate(rows)
            for mark, row in enumerate(rows_at(rows, 0, 5, rows - 6, 6), 1):
                file.seek(row)
                file.write(bytes([mark]))
        source = Rows(tmp_path / "sparse", dtype="u1"), np.broadcast_to(7, rows)
        with Loader(source, 4, shuffle=True) as loader:
            assert len(loader) == rows // 4
            loader.load_state_dict({**loader.state_dict(), "epoch": 5, "position": rows - 6})
            assert list(map(lists, loader)) == [[[1, 2, 3, 4], [7] * 4], [[5, 6], [7] * 2]]


def world(rows, batch_size, size, **options):
    return [
        Loader(numbered(rows), batch_size, rank=rank, world_size=size, prefetch=1, **options)
        for rank in range(size)
    ]


def in_turn(batches_by_rank):
    """The rows of all ranks, step by step."""
    steps = itertools.zip_longest(*batches_by_rank, fillvalue=[])
    return [row for step in steps for batch in step for row in batch]


class TestRanks:
    @pytest.mark.parametrize("drop_last", [False, True])
    @pytest.mark.parametrize("even", [False, True])
    @given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 5), st.sampled_from([None, 0, 9]))
    def test_ranks_share_the_one_order(self, even, drop_last, rows, batch_size, size, seed):
        options = {"even": even, "drop_last": drop_last, "shuffle": seed is not None}
        loaders = world(rows, batch_size, size, seed=seed or 0, **options)
        for epoch in range(2):
            batches = [lists(loader) for loader in loaders]
            sizes = [list(map(len, own)) for own in batches]
            assert list(map(len, loaders)) == list(map(len, batches))
            assert all(own[:-1] == [batch_size] * (len(own) - 1) and 0 not in own for own in sizes)
            if even:
                assert sizes == sizes[:1] * size
            if drop_last:
                count = rows - rows % (batch_size * size if even else batch_size)
            else:
                count = rows + (-rows % size if even else 0)
            assert in_turn(batches) == (order(rows, seed, epoch) * size)[:count]

    @pytest.mark.parametrize(
        ("variables", "given", "expected"),
        [
            ({}, {}, (0, 1)),
            ({"WORLD_SIZE": "1"}, {}, (0, 1)),
            ({"RANK": "2", "WORLD_SIZE": "3"}, {}, (2, 3)),
            ({"RANK": "2", "WORLD_SIZE": "3"}, {"rank": 0}, (0, 3)),
            ({"RANK": "2", "WORLD_SIZE": "3"}, {"world_size": 1}, (0, 1)),
            ({"RANK": "junk"}, {"rank": 1, "world_size": 2}, (1, 2)),
            ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, {}, (0, 1)),
            ({"SLURM_NTASKS": "2"}, {"world_size": 1}, (0, 1)),
            ({"SLURM_NTASKS": "2", "RANK": "1", "WORLD_SIZE": "8"}, {}, (1, 8)),
            ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, {}, "rank=.*world_size=1"),
            ({"OMPI_COMM_WORLD_SIZE": "2"}, {}, "rank=.*world_size=1"),
            ({"PMI_SIZE": "2"}, {}, "rank=.*world_size=1"),
            ({"RANK": "1"}, {}, "RANK and WORLD_SIZE"),
            ({"WORLD_SIZE": "2"}, {}, "RANK and WORLD_SIZE"),
            ({"RANK": "-1", "WORLD_SIZE": "2"}, {}, "RANK and WORLD_SIZE"),
            ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "world of 2"),
        ],
    )
    def test_the_launchers_variables_are_the_default(self, monkeypatch, variables, given, expected):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=expected):
                iter(Loader(numbered(4), 1, **given))
        else:
            loader = Loader(numbered(4), 1, **given)
            assert (loader.rank, loader.world_size) == expected

    @pytest.mark.parametrize(("started", "expected"), [(True, (3, 4)), (False, (0, 2))])
    def test_a_process_group_comes_before_the_variables(self, monkeypatch, started, expected):
        group = types.SimpleNamespace(is_available=lambda: True, is_initialized=lambda: started)
        group.get_rank, group.get_world_size = lambda: 3, lambda: 4
        monkeypatch.setitem(sys.modules, "torch.distributed", group)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        loader = Loader(numbered(4), 1)
        assert (loader.rank, loader.world_size) == expected

    def test_ranks_are_settled_at_the_first_loop(self, monkeypatch):
        monkeypatch.setenv("SLURM_PROCID", "1")
        monkeypatch.setenv("SLURM_NTASKS", "2")
        loader = Loader(numbered(4), 1)
        assert "not yet known" in repr(loader)
        group = types.SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
        group.get_rank, group.get_world_size = lambda: 1, lambda: 2
        monkeypatch.setitem(sys.modules, "torch.distributed", group)
        assert (len(loader), lists(loader)) == (2, [[1], [3]])
        group.is_initialized = lambda: False
        assert lists(loader) == [[1], [3]]


def shuffled(**options):
    return Loader(numbered(10), 4, shuffle=True, **options)


class TestResuming:
    @pytest.mark.parametrize("prefetch", [0, 16])
    def test_it_is_exact_after_any_batch(self, prefetch):
        """The position counts the batches delivered, however many were read ahead."""
        batches, states = [], []
        with shuffled(seed=8, prefetch=prefetch) as loader:
            while loader.epoch < 3:
                states.append((len(batches), json.dumps(loader.state_dict())))
                for batch in loader:
                    batches += lists([batch])
                    states.append((len(batches), json.dumps(loader.state_dict())))
        assert len(batches) == 9
        for count, state in states:
            with shuffled(prefetch=prefetch) as resumed:
                resumed.load_state_dict(json.loads(state))
                rest = [batch for _ in range(resumed.epoch, 3) for batch in lists(resumed)]
            assert rest == batches[count:]

    @given(st.data(), st.integers(1, 60), st.booleans())
    def test_another_world_size_and_batch_size_go_on_from_there(self, data, rows, even):
        shapes = st.tuples(st.integers(1, 5), st.integers(1, 4))
        before = world(rows, *data.draw(shapes), shuffle=True, seed=4, even=even)
        steps = data.draw(st.integers(0, len(before[-1])))
        seen = in_turn([lists(itertools.islice(loader, steps)) for loader in before])
        states = [loader.state_dict() for loader in before]
        assert states == states[:1] * len(before)
        after = world(rows, *data.draw(shapes), shuffle=True, even=even)
        for loader in after:
            loader.load_state_dict(states[0])
        seen += in_turn(map(lists, after))
        assert seen[:rows] == order(rows, 4)
        assert len(seen) - rows < (max(len(before), len(after)) if even else 1)
        assert in_turn(map(lists, after))[:rows] == order(rows, 4, 1)

    def test_a_state_of_version_1_always_resumes(self):
        text = '{"version": 1, "rows": 10, "shuffle": true, "seed": 1, "epoch": 2, "position": 3}'
        with shuffled() as loader:
            loader.load_state_dict(json.loads(text))
            assert lists(loader) == [[3, 8, 1, 7], [9, 6, 2]]

    def test_a_running_loader_can_be_taken_back(self):
        with shuffled() as loader:
            loop = iter(loader)
            next(loop)
            state, rest = loader.state_dict(), lists(loop)
            next(iter(loader))
            loader.load_state_dict(state)
            assert lists(loader) == rest

    def test_set_epoch_keeps_a_loaded_position_in_that_epoch_alone(self):
        with shuffled() as loader:
            state = {**loader.state_dict(), "epoch": 2, "position": 4}
            for epoch, expected in ((2, order(10, 0, 2)[4:]), (3, order(10, 0, 3))):
                loader.load_state_dict(state)
                loader.set_epoch(epoch)
                assert joined(loader).tolist() == expected

    def test_set_epoch_repeats_an_epoch_that_was_begun_or_finished(self):
        with shuffled() as loader:
            next(iter(loader))
            for _ in range(2):
                loader.set_epoch(0)
                assert joined(loader).tolist() == order(10)

    def test_the_loop_after_one_left_early_is_the_next_epoch(self):
        with shuffled() as loader:
            iter(loader)  # delivers nothing, so it does not count
            for epoch in range(3):
                assert next(iter(loader)).to_host().tolist() == order(10, 0, epoch)[:4]
                assert (loader.epoch, loader.state_dict()["position"]) == (epoch, 4)

    @pytest.mark.parametrize("how", ["iter", "set_epoch", "load_state_dict"])
    def test_a_loop_that_was_overtaken_raises_and_disturbs_nothing(self, how):
        with shuffled() as loader:
            old = iter(loader)
            next(old)
            if how == "set_epoch":
                loader.set_epoch(1)
            elif how == "load_state_dict":
                loader.load_state_dict({**loader.state_dict(), "epoch": 1, "position": 0})
            new = iter(loader)
            first = next(new)
            with pytest.raises(RuntimeError, match="cannot go on"):
                next(old)
            assert joined([first, *new]).tolist() == order(10, 0, 1)

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"version": 3}, ValueError, "format 3.*newer"),
            ({"rows": 11}, ValueError, "rows=11"),
            ({"shuffle": False}, ValueError, "shuffle=False"),
            ({"position": 11}, ValueError, "position"),
            ({"position": -1}, ValueError, "position"),
            ({"epoch": "1"}, TypeError, "epoch"),
            ({"seed": 2**64}, ValueError, "seed"),
        ],
    )
    def test_a_state_that_does_not_fit_changes_nothing(self, change, error, message):
        with shuffled() as loader:
            state = loader.state_dict()
            with pytest.raises(error, match=message):
                loader.load_state_dict({**state, "seed": 1, "epoch": 1, **change})
            assert loader.state_dict() == state

    def test_other_things_are_not_states_or_epochs(self):
        with shuffled() as loader:
            with pytest.raises(TypeError, match="not str"):
                loader.load_state_dict("{}")
            with pytest.raises(ValueError, match="lacks version, rows"):
                loader.load_state_dict({"epoch": 1})
            with pytest.raises(ValueError, match="epoch"):
                loader.set_epoch(-1)

"""A prefetcher's state is its iterable's, as of the last batch that it delivered."""

import itertools

import numpy as np
import pytest
from support.loaders import eventually

from cudamem.data import prefetch


class Counting:
    """Gives 0 to 9, and keeps its position in a dict that it hands out and goes on changing."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        while (number := self.state["next"]) < 10:
            self.state["next"] += 1
            yield np.array(number)
        self.state["next"] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class CountingIterator(Counting):
    def __iter__(self):
        return self

    def __next__(self):
        if self.state["next"] == 10:
            raise StopIteration
        self.state["next"] += 1
        return np.array(self.state["next"] - 1)


def numbers(batches):
    return [int(batch.to_host()) for batch in batches]


@pytest.mark.parametrize("kind", [Counting, CountingIterator])
def test_what_was_read_ahead_does_not_count(kind):
    source = kind()
    with prefetch(source, depth=3) as batches:
        assert batches.state_dict() == {"next": 0}
        loop = iter(batches)
        assert numbers(itertools.islice(loop, 4)) == [0, 1, 2, 3]
        assert eventually(lambda: source.state["next"] == 7)
        saved = batches.state_dict()
        del loop
    assert saved == batches.state_dict() == {"next": 4}
    with prefetch(kind()) as resumed:
        resumed.load_state_dict(saved)
        assert resumed.state_dict() == saved
        assert numbers(resumed) == [4, 5, 6, 7, 8, 9]


def test_after_a_whole_loop_it_is_the_iterables_own():
    with prefetch(Counting()) as batches:
        assert [batches.state_dict()["next"] for _ in batches] == list(range(1, 11))
        assert batches.state_dict() == {"next": 0}


@pytest.mark.parametrize("kind", [Counting, CountingIterator])
def test_loading_drops_what_was_read_ahead(kind):
    with prefetch(kind()) as batches:
        next(loop := iter(batches))
        batches.load_state_dict({"next": 8})
        if loop is not batches:
            with pytest.raises(ValueError, match="cannot go on: load_state_dict"):
                next(loop)
        assert numbers(batches) == [8, 9]


def test_a_state_that_cannot_be_had_stops_only_those_who_ask():
    class Refusing(Counting):
        def state_dict(self):
            raise NotImplementedError("no state")

    with prefetch(Refusing()) as batches:
        for _ in batches:
            with pytest.raises(NotImplementedError, match="no state"):
                batches.state_dict()


def test_trainers_find_no_state_where_the_iterable_has_none():
    assert not hasattr(prefetch([1]), "state_dict")


def test_torchdatas_loader():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        return prefetch(stateful.StatefulDataLoader(range(12), 2, shuffle=True))

    with make() as first, make() as second:
        next(loop := iter(first))
        second.load_state_dict(first.state_dict())
        assert [x.to_host().tolist() for x in second] == [x.to_host().tolist() for x in loop]

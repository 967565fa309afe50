"""A loader settles on the faster way to write its batches, and both ways give the same values."""

import itertools
import random

import numpy as np
import pytest
from support.loaders import assert_serves, joined, numbered, order

from cudamem.data import Loader, Tokens, trials

BUFFERS = 6


class Host:
    """A clock that each transfer moves on, a cycle later, by the time that its way takes."""

    def __init__(self, monkeypatch):
        self.now, self.noise = 0.0, random.Random(0)
        self.under_way = [0.0] * BUFFERS
        monkeypatch.setattr(trials, "perf_counter", lambda: self.now)
        self.trials = trials.Trials(BUFFERS)

    def share_past_cache(self, cycles, through, past, pauses=0.0):
        chosen = []
        for _ in range(cycles * BUFFERS):
            chosen.append(self.trials.choose())
            self.under_way.append((past if chosen[-1] else through) * self.noise.uniform(0.8, 1.2))
            self.now += self.under_way.pop(0) + 1000 * (self.noise.random() < pauses)
        return np.mean(chosen)


@pytest.mark.parametrize("pauses", [0, 0.01])
def test_the_faster_way_gets_nearly_all_the_work(monkeypatch, pauses):
    assert Host(monkeypatch).share_past_cache(2000, through=1.3, past=1, pauses=pauses) > 0.95
    assert Host(monkeypatch).share_past_cache(2000, through=1, past=1.3, pauses=pauses) < 0.05


def test_the_choice_follows_a_change_in_the_host(monkeypatch):
    host = Host(monkeypatch)
    assert host.share_past_cache(5000, through=2, past=1) > 0.97
    host.share_past_cache(300, through=1, past=2)
    assert host.share_past_cache(1000, through=1, past=2) < 0.03


@pytest.mark.parametrize("ways", [[False], [True], [False, True]])
def test_the_way_changes_no_value(monkeypatch, ways):
    turns = itertools.cycle(ways)
    monkeypatch.setattr(trials.Trials, "choose", lambda self: next(turns))
    rows = numbered(300, 1501)
    for source in (rows, rows.astype(rows.dtype.newbyteorder()), np.asfortranarray(rows)):
        assert_serves(source, rows, 7)
    tokens = np.arange(20 * 5001 + 1).astype("int16")
    with Loader(Tokens(tokens, 5001), 3, shuffle=True) as loader:
        inputs, targets = map(joined, zip(*loader, strict=True))
    assert np.array_equal(inputs, tokens[:-1].reshape(20, -1)[order(20)])
    assert np.array_equal(targets, tokens[1:].reshape(20, -1)[order(20)])

"""Random sources, in each order, against a plain model: over ranks, batch sizes and resumes.

CUDAMEM_TEST_SEEDS sets the number of seeds.
"""

import json
import os
import pickle

import pytest
from support import source_model
from support.documents import assert_batch, on_host

from cudamem.data import Loader, ordering, storage
from cudamem.data.fields import as_source

SEEDS = int(os.environ.get("CUDAMEM_TEST_SEEDS", 8))
LANES, BLOCK = 4, 3


def steps(order, position, batch_size, ranks, even):
    """Yield the position after each step, and the rows of each rank that has any."""
    while position < len(order):
        left = len(order) - position
        size = min(batch_size, -(-left // ranks)) if even else batch_size
        rest = order[position:] + order * ranks * even
        position = min(position + size * ranks, len(order))
        yield position, [rest[rank * size :][:size] for rank in range(ranks)]


def check(maker, kind, how, monkeypatch):
    source, rows, collate = maker.source(kind)
    seed, count = maker.number(0, 2**62), len(rows)
    weights = [maker.number(n == 0, 4) for n in range(count)] if how == "weights" else None
    memory = maker.pick(0, 2**40)  # so that files are read, or mapped
    monkeypatch.setattr(storage, "usable_memory", lambda: memory)
    monkeypatch.setattr(ordering, "LANES", LANES)
    monkeypatch.setattr(ordering, "BLOCK_BYTES", BLOCK * max(as_source(source)._row_bytes, 1))

    def order(epoch):
        if how == "in order" or not count:
            return list(range(count))
        if how == "weights":
            return source_model.drawn(weights, seed, epoch)
        if how == "blocks":
            return source_model.in_blocks(count, seed, epoch, LANES, BLOCK)
        return source_model.shuffled(count, seed, epoch)

    state, epoch, position = None, 0, 0
    for _ in range(3):  # each time as a new job, which is stopped at some step
        batch_size, ranks = maker.pick(1, 2, 5, 16), maker.number(1, 3)
        options = {"shuffle": {"shuffled": True, "blocks": "blocks"}.get(how, False)}
        options |= {"weights": weights, "seed": 0 if state else seed, "world_size": ranks}
        options |= {"even": maker.pick(True, False), "prefetch": maker.pick(0, 2)}
        loaders = [Loader(source, batch_size, rank=rank, **options) for rank in range(ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(state))
        budget = maker.number(1, 12)
        while budget:
            loops = [iter(loader) for loader in loaders]
            planned = steps(order(epoch), position, batch_size, ranks, options["even"])
            for position, shares in planned:
                for loop, share in zip(loops, shares, strict=True):
                    if share:
                        assert_batch(on_host(next(loop)), collate([rows[n] for n in share]))
                assert loaders[0].state_dict()["position"] == position
                if not (budget := budget - 1):
                    break
            else:
                assert [list(loop) for loop in loops] == [[]] * ranks
                epoch, position, budget = epoch + 1, 0, budget - 1
        state = json.dumps(loaders[0].state_dict())
        for loader in loaders:
            loader.close()
        source = pickle.loads(pickle.dumps(source))


@pytest.mark.parametrize("how", ["in order", "shuffled", "blocks", "weights"])
@pytest.mark.parametrize("kind", ["rows", "fields", "tokens", "packed", "padded"])
def test_batches_are_the_models(kind, how, tmp_path, monkeypatch):
    for seed in range(SEEDS):
        folder = tmp_path / str(seed)
        folder.mkdir()
        maker = source_model.Maker([seed, *f"{kind} {how}".encode()], folder)
        try:
            check(maker, kind, how, monkeypatch)
        except Exception as error:
            raise AssertionError(f"with seed {seed}") from error

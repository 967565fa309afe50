"""A program that uses all of `cudamem run` at once, with every result checked.

A compiled model with CUDA graphs trains on packed documents, saves in the background, and sleeps
and wakes. Meanwhile other threads copy arrays with PyTorch and CuPy. Run it alone on the GPU.

    cd tests && cudamem run -m support.program_soak --seconds 300
"""

import argparse
import collections
import itertools
import sys
import tempfile
from pathlib import Path

import cupy
import numpy as np
import torch
from torch.nn.functional import cross_entropy

import cudamem as cm
from cudamem.adapters.routing import routed
from cudamem.runtime.options import format_size
from support import MIB, levels

VOCABULARY, WIDTH, LENGTH, ROWS = 4096, 512, 256, 16
SAVE_EVERY, SLEEP_EVERY = 40, 25  # steps
HOST = np.random.default_rng(0).integers(0, 1000, 16 * MIB, np.int32)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.positions = torch.nn.Embedding(LENGTH, WIDTH)
        self.hidden = torch.nn.Linear(WIDTH, 4 * WIDTH)
        self.head = torch.nn.Linear(4 * WIDTH, VOCABULARY)

    def forward(self, ids, positions, labels):
        state = self.hidden(self.tokens(ids) + self.positions(positions)).tanh()
        return cross_entropy(self.head(state)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def write_documents(folder):
    """Each counts up from somewhere, and skips 0. Returns them, and how often each token occurs."""
    random = np.random.default_rng(1)
    lengths = random.lognormal(4, 1, 1500).astype(int) + 2
    documents = [(random.integers(VOCABULARY) + np.arange(n)) % (VOCABULARY - 1) for n in lengths]
    tokens = np.concatenate(documents) + 1
    np.save(folder / "tokens.npy", tokens.astype("uint16"))
    source = cm.data.Documents(folder / "tokens.npy", offsets=np.append(0, lengths.cumsum()))
    return source, np.bincount(tokens, minlength=VOCABULARY)


def check_batch(ids, positions, labels):
    ids, positions, labels = (each.cpu().numpy() for each in (ids, positions, labels))
    goes_on = (positions > 0) & (ids > 0)
    assert not positions[:, 0].any()
    assert np.array_equal(labels, np.where(goes_on, ids, -100))
    assert (ids[:, 1:] == ids[:, :-1] % (VOCABULARY - 1) + 1)[goes_on[:, 1:]].all()
    assert (np.diff(positions) == 1)[goes_on[:, 1:]].all()
    return np.bincount(ids.ravel(), minlength=VOCABULARY)


class Training:
    def __init__(self, folder):
        self.pool, self.path = cm.MemPool(), folder / "state.safetensors"
        self.counts, self.saving = collections.Counter(), None
        documents, self.occurrences = write_documents(folder)
        self.packed = cm.data.Packed(documents, LENGTH, split=False)
        with cm.use_pool(self.pool):
            self.model = Model().cuda()
        self.compiled = torch.compile(self.model, mode="reduce-overhead", dynamic=False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)

    def step(self, *batch):
        """The graphs must give what the plain model does."""
        weights = list(self.model.parameters())
        expected = self.model(*batch)
        gradients = torch.autograd.grad(expected, weights)
        torch.compiler.cudagraph_mark_step_begin()
        loss = self.compiled(*batch)
        loss.backward()
        torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-4)
        torch.testing.assert_close([w.grad for w in weights], gradients, rtol=1e-2, atol=1e-4)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def on_host(self):
        return {name: value.cpu() for name, value in self.model.state_dict().items()}

    def check_save(self):
        if self.saving is not None:
            (future, step, expected), self.saving = self.saving, None
            future.result()
            state = cm.load(self.path, output="torch")
            assert state["step"] == step and state["model"].keys() == expected.keys()
            assert all(torch.equal(state["model"][name].cpu(), expected[name]) for name in expected)
            self.counts["saves"] += 1

    def save(self):
        self.check_save()
        step, expected = self.counts["steps"], self.on_host()
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        self.saving = cm.save_async(self.path, {**state, "step": step}), step, expected

    def sleep(self):
        before = self.on_host()
        self.pool.sleep(pinned=self.counts["sleeps"] % 2 == 0)
        assert self.pool.stats().reserved_current == 0
        self.pool.wake()
        assert all(torch.equal(value, before[name]) for name, value in self.on_host().items())
        self.counts["sleeps"] += 1

    def epoch(self, loader):
        seen = 0
        for batch in loader:
            arrays = batch["input_ids"], batch["position_ids"], batch["labels"]
            self.step(*arrays)
            seen += check_batch(*arrays)
            self.counts["steps"] += 1
            if self.counts["steps"] % SAVE_EVERY == 0:
                self.save()
            if self.counts["steps"] % SLEEP_EVERY == 0:
                self.sleep()
        assert np.array_equal(seen[1:], self.occurrences[1:])
        self.counts["epochs"] += 1

    def __call__(self, going):
        options = {"shuffle": True, "seed": self.counts["epochs"], "output": "torch"}
        with cm.use_pool(self.pool), cm.data.Loader(self.packed, ROWS, **options) as loader:
            # It takes three epochs to compile, warm up and record the last batch's shape.
            while going() or self.counts["epochs"] < 4:
                self.epoch(loader)
            self.check_save()


class Copying:
    """Sends parts of HOST to the GPU, computes there, and checks what comes back."""

    def __init__(self, seed, stream, round_trips):
        self.random, self.stream = np.random.default_rng(seed), stream
        self.round_trips, self.counts = itertools.cycle(round_trips), collections.Counter()

    def __call__(self, going):
        while going():
            count = 64 * int(2 ** self.random.uniform(4, 18))
            start, added = self.random.integers(len(HOST) - count + 1), self.counts.total() % 999
            source, round_trip = HOST[start : start + count].reshape(64, -1), next(self.round_trips)
            with self.stream():
                result = round_trip(source, added)
            assert np.array_equal(result, source * 3 + added), round_trip.__name__
            self.counts[round_trip.__name__] += 1


def cupy_plain(source, added):
    return cupy.asnumpy(cupy.asarray(source) * 3 + added)


def cupy_strided(source, added):
    array = cupy.empty(source.T.shape, source.dtype)
    array.set(source.T)
    return (array * 3 + added).T.get()


def torch_plain(source, added):
    return (torch.from_numpy(source).cuda() * 3 + added).cpu().numpy()


def torch_converting(source, added):
    return (torch.from_numpy(source).to("cuda", torch.int64) * 3 + added).T.cpu().T.numpy()


def torch_pinned(source, added):
    tensor = torch.from_numpy(source).pin_memory().cuda(non_blocking=True)
    return (tensor * 3 + added).cpu().numpy()


def soak(folder, seconds):
    print(cm.Device().name)
    training, side = Training(folder), torch.cuda.Stream()
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    works = [
        training,
        Copying(1, lambda: first, [cupy_plain]),
        Copying(2, lambda: second, [cupy_plain, cupy_strided]),
        Copying(3, lambda: torch.cuda.stream(side), [torch_plain, torch_converting, torch_pinned]),
    ]
    pools, libraries = [cm.get_pool(), training.pool], {"torch": torch, "cupy": cupy}
    failures = levels.soak(works, works, seconds, pools, libraries)
    counts = sum((work.counts for work in works), collections.Counter())
    print(", ".join(f"{name} {count}" for name, count in counts.items()))
    (_, up, _), (_, down, _) = routed()
    print(f"routed {format_size(up)} up and {format_size(down)} down")
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        failures.append("the model ran without graphs")
    return failures if up and down else [*failures, "no copy was routed; use `cudamem run`"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="after a warm-up")
    with tempfile.TemporaryDirectory() as folder:
        failures = soak(Path(folder), parser.parse_args().seconds)
    print(*failures or ["passed"], sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

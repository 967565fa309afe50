"""Random sources, each beside a plain list of its rows; and the orders, in plain Python."""

import math
from collections.abc import Callable
from fractions import Fraction
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import cudamem as cm
from support import documents as model
from support.files import write_npy, write_safetensors

_WORD = 2**64 - 1


def _scramble(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _random(key, index):
    return _scramble(key + (index + 1) * 0x9E3779B97F4A7C15 & _WORD)


def _epoch_key(seed, epoch):
    return _scramble(_random(seed, 0) + epoch & _WORD)


def _permutation(rows, key):
    bits = max(6, (rows - 1).bit_length())
    keys = [_random(key, index) for index in range(16 if bits < 14 else 8)]
    lows, highs = 2 ** (bits // 2), 2 ** (bits - bits // 2)

    def step(row):
        high, low = divmod(row, lows)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high = (high + _scramble(low ^ first)) % highs
            low = (low + _scramble(high ^ second)) % lows
        return high * lows + low

    steps = [step(row) for row in range(2**bits)]
    found = steps[:rows]
    while any(row >= rows for row in found):
        found = [row if row < rows else steps[row] for row in found]
    return found


def shuffled(rows, seed, epoch):
    return _permutation(rows, _epoch_key(seed, epoch))


def drawn(weights, seed, epoch):
    key, totals = _epoch_key(seed, epoch), np.cumsum(weights) / np.sum(weights)
    points = [(_random(key, position) >> 11) / 2**53 for position in range(len(weights))]
    return np.searchsorted(totals, points, "right").tolist()


def in_blocks(rows, seed, epoch, lanes, block):
    key, lanes = _epoch_key(seed, epoch), min(lanes, rows)
    rings = np.array_split(np.arange(rows), lanes)
    rings = [np.roll(ring, -(_random(key, n) % len(ring))) for n, ring in enumerate(rings)]
    whole, stride = rows // (lanes * block), rows // (lanes * block) * 618 // 1000 + 1
    while whole and math.gcd(stride, whole) > 1:
        stride += 1
    found = []
    for window in range(whole + 1):
        start = block * (window * stride % whole if window < whole else whole)
        blocks = [ring[start : start + block] for ring in rings]
        dealt = [each[index] for index in range(block) for each in blocks if index < len(each)]
        found += [dealt[at] for at in _permutation(len(dealt), _random(key, lanes + window))]
    return found


def interleaved(lists):
    """Merge lists so that each is evenly spread."""
    if len(lists) == 1:
        return lists[0]
    left, right = (
        interleaved(half) for half in (lists[: len(lists) // 2], lists[len(lists) // 2 :])
    )
    total, rests = len(left) + len(right), [iter(right), iter(left)]
    from_left = [(k * len(left) + total // 2) // max(total, 1) for k in range(total + 1)]
    return [next(rests[step]) for step in np.diff(from_left)]


class Modelled(NamedTuple):
    source: object
    rows: list
    collate: Callable = np.stack


class Maker:
    """Makes sources from a seed, with their files in a folder."""

    def __init__(self, seed, folder):
        self.rng, self._folder, self._files = np.random.default_rng(seed), folder, 0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def _path(self):
        self._files += 1
        return str(self._folder / f"{self._files}.data")

    def _stored(self, array):
        """Return the array in some container, and the column that finds it there."""
        path, kind = self._path(), self.pick("array", "npy", "npz", "safetensors", "arrow")
        if kind == "npy":
            return write_npy(path, np.asarray(array, order=self.pick("C", "F"))), None
        if kind == "npz":
            with open(path, "wb") as file:
                np.savez(file, other=np.ones(3), x=array)
        elif kind == "safetensors":
            write_safetensors(self._folder / path, {"other": np.ones(3, "u1"), "x": array})
        elif kind == "arrow" and find_spec("pyarrow"):
            import pyarrow

            values = pyarrow.array(array.ravel())
            for size in array.shape[:0:-1]:
                values = pyarrow.FixedSizeListArray.from_arrays(values, size)
            model.write_arrow(path, {"x": values}, self.number(1, 9), self.pick(True, False))
        else:
            return np.repeat(array, 2, axis=0)[::2], None
        return path, "x"

    def rows(self, count, shape=(3,), dtype="int32"):
        array = self.rng.integers(0, 10**4, (count, *shape)).astype(dtype)
        stored, column = self._stored(array)
        return Modelled(cm.data.Rows(stored, column=column), list(array))

    def tokens(self, length):
        sizes = [self.number(1, 12) * length + 1 for _ in range(self.number(1, 3))]
        shards = [self.rng.integers(0, 100, size).astype(self.pick("u1", ">i4")) for size in sizes]
        starts = [(each, at) for each in shards for at in range(0, len(each) - 1, length)]
        rows = [each[at : at + length + 1].astype("int64") for each, at in starts]
        source = cm.data.Tokens([write_npy(self._path(), each) for each in shards], length)
        return Modelled(source, rows, lambda rows: (np.stack(rows)[:, :-1], np.stack(rows)[:, 1:]))

    def fields(self):
        count = self.number(1, 40)
        x, y = self.rows(count, (2, 2), "float32"), self.rows(count, (), "int64")

        def collate(rows):
            return dict(zip("xy", map(np.stack, zip(*rows, strict=True)), strict=True))

        pairs = list(zip(x.rows, y.rows, strict=True))
        return Modelled({"x": x.source, "y": y.source}, pairs, collate)

    def documents(self):
        kind = self.pick("list", "offsets", "eos", "megatron", "arrow")
        lengths = [
            self.number(kind == "eos", self.pick(3, 9, 40)) for _ in range(self.number(0, 25))
        ]
        docs = model.make_documents([*lengths, 5], self.pick("uint16", "int32", "int64"))
        if kind in ("offsets", "eos"):
            stored, column = self._stored(np.concatenate(docs))
            ends = {"eos": model.EOS} if kind == "eos" else {"offsets": model.offsets_of(docs)}
            return Modelled(cm.data.Documents(stored, column=column, **ends), docs)
        given = docs
        if kind == "megatron":
            given = model.write_indexed(self._path(), docs, range(len(docs) + 1))
        elif kind == "arrow" and find_spec("pyarrow"):
            given = model.write_arrow(self._path(), {"ids": docs}, self.number(1, 9))
        return Modelled(cm.data.Documents(given), docs)

    def packed(self, length):
        docs, split, seed = self.arranged(self.documents), self.pick(True, False), self.pick(0, 7)
        order = shuffled(len(docs.rows), seed, 0) if seed else range(len(docs.rows))
        pack = model.joined_rows if split else model.fitted_rows
        source = cm.data.Packed(docs.source, length, split=split, pad=-3, seed=seed)
        rows = pack([docs.rows[n] for n in order], length)
        return Modelled(source, rows, lambda rows: model.packed_batch(rows, length, -3))

    def padded(self, max_length, multiple):
        docs = self.arranged(self.documents)
        source = cm.data.Padded(docs.source, max_length, pad=-3, multiple=multiple)
        return Modelled(
            source, docs.rows, lambda rows: model.padded_batch(rows, max_length, -3, multiple)
        )

    def _subset(self, whole):
        count = len(whole.rows)
        picked = self.pick(
            slice(self.number(0, count // 2), None),
            slice(None, None, self.pick(2, -1, -3)),
            self.rng.integers(-count, max(count, 1), self.number(min(count, 1), count)),
            self.rng.random(count) < 0.7,
        )
        rows = [whole.rows[n] for n in np.arange(count)[picked]]
        return whole._replace(source=whole.source[picked], rows=rows)

    def _mix(self, parts):
        parts = [each for each in parts if each.rows] or parts
        if not parts[0].rows:
            return parts[0]
        weights = [self.number(n == 0, 4) for n in range(len(parts))]
        length = self.number(1, 60)
        quotas = [Fraction(length * weight, sum(weights)) for weight in weights]
        counts = [int(quota) for quota in quotas]
        for n in sorted(range(len(parts)), key=lambda n: -(quotas[n] % 1))[: length - sum(counts)]:
            counts[n] += 1
        taken = [(each.rows * count)[:count] for each, count in zip(parts, counts, strict=True)]
        source = cm.data.Mix([each.source for each in parts], weights, length=length)
        return Modelled(source, interleaved(taken), parts[0].collate)

    def arranged(self, make, depth=2):
        """Return what `make` gives, or subsets and mixes of such."""
        kind = self.pick("plain", "subset", "mix") if depth else "plain"
        if kind == "mix":
            return self._mix([self.arranged(make, depth - 1) for _ in range(self.number(1, 3))])
        if kind == "plain":
            return make()
        inner = self.arranged(make, depth - 1)
        return inner if isinstance(inner.source, dict) else self._subset(inner)

    def source(self, kind):
        length, options = self.pick(1, 8, 16), (self.pick(None, 6), self.pick(1, 4))
        makers = {
            "rows": lambda: self.rows(self.number(1, 50)),
            "fields": self.fields,
            "tokens": lambda: self.tokens(length),
            "packed": lambda: self.packed(length),
            "padded": lambda: self.padded(*options),
        }
        return self.arranged(makers[kind], 1 if kind in ("packed", "padded") else 2)

"""Documents, the files that hold them, and a plain model of the batches that they make."""

import struct

import numpy as np
import pytest

import cudamem as cm
from support.files import MEGATRON

EOS = 1


def make_documents(lengths, dtype="uint16"):
    """Documents in which no token comes twice, but for the EOS that ends each."""
    tokens = np.arange(2, sum(lengths) + 2).astype(dtype)
    documents = np.split(tokens, np.cumsum(lengths)[:-1]) if len(lengths) else []
    for document in documents:
        document[-1:] = EOS
    return documents


def offsets_of(documents):
    return np.cumsum([0, *map(len, documents)])


def write_indexed(prefix, sequences, marks=None, legacy=False):
    """A Megatron pair, whose documents start at the sequences `marks`; or with none, fairseq's."""
    tokens, offsets, count = np.concatenate(sequences), offsets_of(sequences), len(sequences)
    code, counts = MEGATRON[tokens.dtype.name], [] if marks is None else [len(marks)]
    if legacy:
        header = [1, code, tokens.itemsize, count, count, *counts]
        words = np.concatenate([header, np.arange(count + 1), offsets, np.diff(offsets), marks])
        index = b"TNTIDX\0\0" + words.astype("<i8").tobytes()
    else:
        index = b"MMIDIDX\0\0" + struct.pack(f"<QBQ{len(counts)}Q", 1, code, count, *counts)
        index += np.diff(offsets).astype("<i4").tobytes()
        places = offsets[:-1] * tokens.itemsize
        index += np.concatenate([places, [] if marks is None else marks]).astype("<i8").tobytes()
    with open(f"{prefix}.idx", "wb") as file:
        file.write(index)
    tokens.tofile(f"{prefix}.bin")
    return prefix


def write_arrow(path, columns, rows=5, stream=True, **options):
    """An Arrow stream or file, with `rows` to a record batch."""
    arrow = pytest.importorskip("pyarrow")
    table = arrow.table(columns)
    opener = arrow.ipc.new_stream if stream else arrow.ipc.new_file
    with opener(str(path), table.schema, options=arrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def on_host(batch):
    """A batch with NumPy arrays for its buffers."""
    if isinstance(batch, dict):
        return {name: on_host(value) for name, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(on_host, batch))
    return batch.to_host() if isinstance(batch, cm.DeviceBuffer) else batch


def read_documents(docs):
    """Each document of a source, as a list."""
    with cm.data.Loader(cm.data.Padded(docs), 7, world_size=1) as loader:
        batches = [on_host(batch) for batch in loader]
    rows = (row for each in batches for row in zip(*each.values(), strict=True))
    return [ids[mask == 1].tolist() for ids, mask in rows]


def joined_rows(documents, length):
    """The pieces of documents in each row, when they are joined and cut."""
    rows, room = [], 0
    for rest in documents:
        while len(rest):
            if not room:
                rows.append([])
                room = length
            rows[-1].append(rest[:room])
            rest, room = rest[room:], room - len(rows[-1][-1])
    return rows


def fitted_rows(documents, length):
    """The same by best fit, longest first, for documents that fill fewer than 256 rows."""
    rests = {n: each[len(each) // length * length :] for n, each in enumerate(documents)}

    def room(row):
        return length - sum(len(rests[n]) for n in row)

    def fit(numbers):
        rows = []  # the one that was last added to comes first
        for n in sorted(numbers, key=lambda n: (-len(rests[n]), n)):
            row = min((row for row in rows if room(row) >= len(rests[n])), key=room, default=[])
            rows = [[*row, n], *(other for other in rows if other is not row)]
        return rows

    first = fit(n for n, rest in rests.items() if len(rest))
    full = [row for row in first if room(row) <= length // 256]
    again = fit(n for row in first if row not in full for n in row)
    rows = [((min(row), 1), [rests[n] for n in sorted(row)]) for row in full + again]
    for n, each in enumerate(documents):
        starts = range(0, len(each) - length + 1, length)
        rows += [((n, 0), [each[start : start + length]]) for start in starts]
    return [pieces for _, pieces in sorted(rows, key=lambda row: row[0])]


def packed_batch(rows, length, pad=0):
    """What a batch of such rows holds, but for the padding of `cu_seqlens`."""
    ids, labels, positions, bounds = [], [], [], [0]
    for pieces in rows:
        padding = length - sum(map(len, pieces))
        for piece in pieces:
            ids += list(piece)
            labels += [-100, *piece[1:]]
        ids += [pad] * padding
        labels += [-100] * padding
        for size in filter(None, [*map(len, pieces), padding]):
            positions += range(size)
            bounds.append(bounds[-1] + size)
    names = "input_ids", "labels", "position_ids"
    arrays = (np.array(each, "int64").reshape(-1, length) for each in (ids, labels, positions))
    batch = dict(zip(names, arrays, strict=True))
    return batch | {"cu_seqlens": np.array(bounds, "int32"), "max_seqlen": max(np.diff(bounds))}


def padded_batch(documents, max_length=None, pad=0, multiple=1):
    documents = [each[:max_length] for each in documents]
    width = -(-max(map(len, documents)) // multiple) * multiple
    ids = np.full((len(documents), width), pad, "int64")
    mask = np.zeros_like(ids)
    for row, each in enumerate(documents):
        ids[row, : len(each)], mask[row, : len(each)] = each, 1
    return {"input_ids": ids, "attention_mask": mask}


def assert_batch(got, expected, name=""):
    """Compare a batch on the host with the model's."""
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for key in expected:
            assert_batch(got[key], expected[key], key)
    elif isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            assert_batch(*pair)
    elif name == "max_seqlen":
        assert type(got) is int and got == expected
    else:
        if name == "cu_seqlens":
            expected = np.pad(expected, (0, len(got) - len(expected)), "edge")
        np.testing.assert_array_equal(got, expected, name, strict=True)

"""Writing the files that sources and checkpoints read, without cudamem's help."""

import json
import os
import struct
import sys

import numpy as np
import pytest

import cudamem as cm
from support import random_bytes

RECORD = np.dtype([("id", ">i4"), ("at", "<f8", (2,)), ("inner", [("n", ">u2"), ("tag", "S3")])])
LLMC = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
MEGATRON = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
MEGATRON |= {"uint32": 9, "uint64": 10}


def sample(shape, dtype="float32", seed=0):
    """An array of random bits; for numbers, of small values, so that none is NaN."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape))
    if dtype.type in (np.void, np.bytes_):
        return random_bytes(count * dtype.itemsize, seed).view(dtype).reshape(shape)
    return np.random.default_rng(seed).integers(0, 100, count).astype(dtype).reshape(shape)


def assert_same(got, expected):
    """`got` has the shape and bits of `expected`, in the machine's byte order."""
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def write_npy(path, array, version=None):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, array, version)
    return path


def write_llmc(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = *LLMC[tokens.dtype.name], len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def write_megatron(prefix, tokens, sequences=3, multimodal=False, fairseq=False):
    lengths = np.array([len(piece) for piece in np.array_split(tokens, sequences)], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * tokens.itemsize
    boundaries = np.arange(sequences + 1, dtype="<i8")
    header = struct.pack("<QBQQ", 1, MEGATRON[tokens.dtype.name], sequences, len(boundaries))
    body = lengths.tobytes() + offsets.tobytes() + boundaries.tobytes()
    if fairseq:  # which has no documents
        header, body = header[:-8], body[: -boundaries.nbytes]
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + header + body + bytes(sequences * multimodal))
    tokens.tofile(f"{prefix}.bin")
    return prefix


def write_header(path, header, data=b""):
    """A safetensors file with any header at all: bytes, or what JSON can hold."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write_safetensors(path, tensors):
    """Integer and float arrays, in the order given and with no care for alignment."""
    header, end = {}, 0
    for name, array in tensors.items():
        code = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = entry(code, array.shape, end, end + array.nbytes)
        end += array.nbytes
    return write_header(path, header, b"".join(array.tobytes() for array in tensors.values()))


def write_sharded(folder, shards, index=True):
    """A Hugging Face checkpoint of the dicts in `shards`. Returns all the tensors."""
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / name, tensors)
        weight_map |= dict.fromkeys(tensors, name)
    if index:
        text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (folder / "model.safetensors.index.json").write_text(text)
    return {name: array for tensors in shards for name, array in tensors.items()}


def read_column(source, index=0):
    """Every row of one output of a source, read the slow way from where its shards say."""
    column = source._columns[index]
    items = [np.empty(0, column.dtype)]
    for shard in column.shards:
        array = shard.array
        if array is None:
            with open(shard.path, "rb") as file:
                file.seek(shard.offset)
                array = np.frombuffer(file.read(shard.items * shard.dtype.itemsize), shard.dtype)
        assert (array.size, array.dtype) == (shard.items, shard.dtype)
        items.append(array.astype(column.dtype).ravel())
    return np.concatenate(items, dtype=column.dtype).reshape(len(source), *source.shape)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def torch_on_gpu():
    """PyTorch, or skip the test unless it can use the GPU."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that can use the GPU")
    return torch


def values_of(array):
    """Any library's array, of any layout and wherever it lives, as a new NumPy array."""
    if isinstance(array, np.ndarray):
        return array.copy()
    array = array.detach() if hasattr(array, "requires_grad") else array
    dtype = array.dtype
    dtype = dtype if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    with cm.DeviceBuffer(tuple(array.shape), dtype) as buf:
        buf.copy_from(array)
        return buf.to_host()


def io_count(name):
    """What this process has read: "rchar" by any call, or "read_bytes" from a disk."""
    try:
        with open("/proc/self/io") as counts:
            return int(dict(line.split(": ") for line in counts)[name])
    except (OSError, KeyError):
        pytest.skip("this system does not count a process's reads")


def release_snapshots():
    """Give back the GPU memory that `save_async` keeps for its next call."""
    for workspace in getattr(sys.modules.get("cudamem.io.snapshots"), "_workspaces", {}).values():
        if workspace.pool is not None:
            workspace.pool.trim_to(0)

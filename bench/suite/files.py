"""Files of random data, written without the libraries that read them, and the page cache."""

import contextlib
import ctypes
import io
import json
import math
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from suite import checks
from suite.model import MIB

_PIECE = 64 * MIB
_SHIFT = 8
_READ = 8 * MIB
_ITEM_BYTES = {"BF16": 2, "F32": 4}


def _write(path: Path, header: bytes, nbytes: int) -> Path:
    """Write a file unless an earlier case has. Pieces are shifted, so that no two are alike."""
    if not path.exists():
        starts = range(0, nbytes, _PIECE)
        data = checks.randomise(np.empty(min(nbytes, _PIECE) + _SHIFT * len(starts), np.uint8))
        unfinished = path.with_name("unfinished")
        with unfinished.open("wb") as file:
            file.write(header)
            for index, start in enumerate(starts):
                file.write(data[_SHIFT * index :][: min(_PIECE, nbytes - start)])
        unfinished.rename(path)
    return path


def npy(path: Path, shape: tuple[int, ...], dtype: str = "|u1") -> Path:
    """Make a `.npy` file, and return its path."""
    header = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return _write(path, header.getvalue(), math.prod(shape) * np.dtype(dtype).itemsize)


def _safetensors(path: Path, shapes: dict[str, tuple[int, ...]], code: str = "BF16") -> Path:
    entries, nbytes = {}, 0
    for name, shape in shapes.items():
        start, nbytes = nbytes, nbytes + _ITEM_BYTES[code] * math.prod(shape)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, nbytes]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    return _write(path, len(text).to_bytes(8, "little") + text, nbytes)


def safetensors(path: Path, names: list[str], nbytes: int, code: str = "BF16") -> Path:
    """Make a safetensors file with `nbytes` in all, in equal matrices of the dtype `code`."""
    items, width = nbytes // len(names) // _ITEM_BYTES[code], 4096
    return _safetensors(path, dict.fromkeys(names, (items // width, width)), code)


@contextlib.contextmanager
def llama_checkpoint(folder: Path, layers: int) -> Iterator[Path]:
    """Give a short-lived folder that transformers loads as a Llama; 3.4 GB with 24 layers."""
    width, hidden, vocabulary = 2048, 8192, 49152
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": 32,
        "num_hidden_layers": layers,
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
    }
    layer = {
        **{f"self_attn.{part}_proj": (width, width) for part in "qkvo"},
        **{f"mlp.{part}_proj": (hidden, width) for part in ("gate", "up")},
        "mlp.down_proj": (width, hidden),
        **{f"{part}_layernorm": (width,) for part in ("input", "post_attention")},
    }
    shapes = {
        "embed_tokens": (vocabulary, width),
        **{f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()},
        "norm": (width,),
    }
    folder.mkdir()
    try:
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        named = {f"model.{name}.weight": shape for name, shape in shapes.items()}
        _safetensors(folder / "model.safetensors", named)
        yield folder
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def short_lived(path: Path) -> Iterator[Path]:
    """Remove a file after use, before writing it to the disk can disturb a later measurement."""
    try:
        yield path
    finally:
        path.unlink()


def tail(path: Path, nbytes: int) -> np.ndarray:
    """Map the data that follows a file's header."""
    return np.asarray(np.memmap(path, np.uint8, "r")[-nbytes:])


def cached_share(path: Path) -> float:
    """Return the share of a file that is in the page cache."""
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    address, length, answer = map(
        ctypes.c_uint64, (mapped.ctypes.data, mapped.size, pages.ctypes.data)
    )
    if ctypes.CDLL(None, use_errno=True).mincore(address, length, answer):
        raise OSError(ctypes.get_errno(), f"mincore failed on {path}")
    return float(np.mean(pages & 1))


def evict(path: Path) -> bool:
    """Drop a file from the page cache, and return whether it really left."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cached_share(path) < 0.001


def read_through(path: Path, limit: float = math.inf) -> float:
    """Read a file from its start, for at most `limit` seconds, and return the rate in GB/s."""
    buffer, done = bytearray(_READ), 0
    with path.open("rb", buffering=0) as file:
        start = time.perf_counter()
        while count := file.readinto(buffer):
            done += count
            if time.perf_counter() - start > limit:
                break
        return done / (time.perf_counter() - start) / 1e9

"""For each format: good files, the ways to damage one, and the calls that read it.

Each function writes its files in the working folder.
"""

import json
import shutil
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cudamem as cm
from cudamem.cli.plot import history
from cudamem.data import Documents, Loader, Padded, Rows, Tokens
from cudamem.io.trees import METADATA_KEY
from cudamem.memory.trace import is_trace
from support import TESTS, bench, files
from support.files import RECORD, sample
from support.fuzzing.mutations import (
    Mutation,
    any_of,
    fields,
    in_gzip,
    in_header,
    in_member,
    in_metadata,
    json_values,
    opcodes,
    raw,
    tokens,
)
from support.kernels import CUBIN, HEADER, entry, fatbin_of

RELEASED = TESTS / "released"
TOKENS = sample(41, "uint16")
BINARY = any_of(raw, fields, fields)
TEXT = any_of(raw, tokens, tokens)
JSON = any_of(TEXT, json_values, json_values, json_values)
NPY = any_of(BINARY, *[in_header(8, "<I", TEXT)] * 3)


class Sample(NamedTuple):
    """A file, and calls that take its path. They must all work on it as it is."""

    path: str | Path
    mutation: Mutation
    readers: list[Callable[[str], object]]
    errors: tuple[type[Exception], ...] = (ValueError, OSError)
    named: str | None = None
    """What an error must mention, if that is not a file in the folder."""


FORMATS: dict[str, tuple[Callable[[], Iterator[Sample]], str]] = {}


def file_format(needs: str = "numpy") -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        FORMATS[function.__name__] = function, needs
        return function

    return add


def _batches(source: Any) -> None:
    """Native code reads wherever the parser says that the rows are."""
    with Loader(source, 3, shuffle=True, prefetch=0) as loader:
        list(islice(loader, 3))


def _rows(path: str, **options: Any) -> None:
    _batches(Rows(path, **options))


def _tokens(path: str, **options: Any) -> None:
    _batches(Tokens(path, 4, **options))


def _documents(path: str, **options: Any) -> None:
    _batches(Padded(Documents(path, **options)))


def _on_folder(reader: Callable[[str], object]) -> Callable[[str], object]:
    return lambda path: reader(str(Path(path).parent))


def _released(name: str) -> str:
    return shutil.copy(RELEASED / name, name)


@file_format()
def npy() -> Iterator[Sample]:
    matrix, write = sample((4, 3), "u1"), partial(files.write_npy, version=(2, 0))
    fill = partial(cm.load, out=np.empty((4, 3), "u1"))
    yield Sample(write("c.npy", matrix), NPY, [cm.load, _rows, _documents])
    yield Sample(write("f.npy", matrix.copy("F")), NPY, [fill], (ValueError, TypeError))
    yield Sample(write("none.npy", matrix[:0, :0]), NPY, [cm.load, _documents])
    yield Sample(write("records.npy", sample((2, 3), RECORD).T), NPY, [cm.load, _rows])
    offsets = write("offsets.npy", np.array([0, 7, 7, 41]))
    yield Sample(offsets, NPY, [lambda path: _documents(TOKENS, offsets=path)])


@file_format()
def npz() -> Iterator[Sample]:
    mutation = any_of(BINARY, in_member(".npy", any_of(raw, in_header(8, "<H", TEXT))))
    arrays = {"a": sample((4, 3), "i2"), "b": sample((2, 5)).T, "none": sample((3, 0))}
    np.savez("plain.npz", **arrays)
    np.savez_compressed("compressed.npz", **arrays)
    yield Sample("plain.npz", mutation, [cm.load, partial(_rows, column="a")])
    yield Sample("compressed.npz", mutation, [cm.load])


@file_format()
def safetensors() -> Iterator[Sample]:
    tensors = {"a": sample((4, 3), "i2"), "b": sample(5), "none": sample((3, 0), "u1")}
    cm.save("flat", tensors, metadata={"format": "pt"})
    readers = [cm.load, partial(cm.load, dtype="float16"), partial(_documents, column="a")]
    mutation = any_of(BINARY, *[in_header(0, "<Q", JSON)] * 4)
    yield Sample("flat", mutation, readers, (ValueError, TypeError))


@file_format()
def trees() -> Iterator[Sample]:
    host, buf = sample((4, 6)), cm.DeviceBuffer.zeros(16, "i4")
    model = OrderedDict(w=host, part=host[1:, ::-2], same=np.broadcast_to(host[0], (3, 6)))
    model._metadata = {"": {"version": 1}}
    plain = [2**70, float("inf"), 1j, Counter(a=1), b"bytes", np.float32(1)]
    cm.save("host", {"model": model, "turned": sample((2, 3)).T})
    cm.save("gpu", (buf, buf[2:9], buf[4:].view("u1"), plain))
    mutation = in_header(0, "<Q", any_of(json_values, *[in_metadata(METADATA_KEY, JSON)] * 6))
    for path in ("host", "gpu", _released("tree.safetensors")):
        readers = [cm.load, partial(cm.load, dtype="bfloat16")]
        yield Sample(path, mutation, readers, (ValueError, TypeError))


@file_format()
def indexes() -> Iterator[Sample]:
    files.write_sharded(Path("model"), [{"a": sample(2)}, {"b": sample(3), "c": sample(1)}])
    yield Sample("model/model.safetensors.index.json", JSON, [cm.load, _on_folder(cm.load)])


@file_format("torch")
def torch_files() -> Iterator[Sample]:
    import torch

    matrix = torch.arange(12.0).reshape(3, 4)
    flat = {"a": torch.arange(6).reshape(2, 3), "t": matrix.T, "same": matrix[1].expand(2, 4)}
    nested = {"model": torch.nn.Linear(2, 2).state_dict(), "more": [matrix[1:], matrix, {1}, b"x"]}
    loads = [cm.load, partial(cm.load, dtype="float16")]
    for number, value in enumerate([flat, nested, matrix[:, ::2]]):
        readers = loads + [partial(_rows, column="a")] * (value is flat)
        torch.save(value, path := f"{number}.pt")
        pickled = in_member("data.pkl", any_of(raw, opcodes, opcodes, opcodes))
        mutation = any_of(BINARY, in_member("", raw), pickled, pickled, pickled)
        yield Sample(path, mutation, readers, (ValueError, TypeError))
        torch.save(value, path := f"{number}.old", _use_new_zipfile_serialization=False)
        yield Sample(path, any_of(BINARY, opcodes, opcodes), readers, (ValueError, TypeError))


@file_format("pyarrow")
def arrow() -> Iterator[Sample]:
    import pyarrow as pa

    matrix = sample((4, 2), "i2")
    columns = {
        "lists": (pa.array([[1, 2], [], [3], [4, 5, 6]]), _documents),
        "fixed": (pa.array(matrix.tolist(), pa.list_(pa.int16(), 2)), _documents),
        "none": (pa.array([[]] * 4, pa.list_(pa.int16(), 0)), _rows),
        "deep": (pa.array([[[True, False]] * 2] * 4), _rows),
        "tensors": (pa.FixedShapeTensorArray.from_numpy_ndarray(matrix.reshape(4, 1, 2)), _rows),
        "times": (pa.array(range(4), pa.timestamp("s")), _rows),
    }
    for name, (column, reader) in columns.items():
        table = pa.table({name: column})
        for opener in (pa.ipc.new_file, pa.ipc.new_stream):
            with opener(path := f"{name}.{opener.__name__}", table.schema) as writer:
                writer.write_table(table, max_chunksize=3)
            yield Sample(path, BINARY, [reader])
    Path("saved").mkdir()
    shutil.copy("lists.new_stream", "saved/data.arrow")
    Path("saved/state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    yield Sample("saved/state.json", JSON, [_on_folder(_documents)])


@file_format()
def token_files() -> Iterator[Sample]:
    yield Sample(files.write_llmc(Path("llmc"), TOKENS), BINARY, [cm.load, _tokens])
    for name in ("plain", "multimodal", "fairseq"):
        files.write_megatron(name, TOKENS, **{name: True} if name != "plain" else {})
        yield Sample(f"{name}.idx", BINARY, [_tokens, _documents])
    # Its header, its documents' count, the two tables of offsets, the sizes and the documents.
    numbers = 1, 8, 2, 2, 2, 3, 0, 1, 2, 0, 20, 41, 20, 21, 0, 1, 2
    Path("lazy.idx").write_bytes(b"TNTIDX\0\0" + struct.pack("<17q", *numbers))
    TOKENS.tofile("lazy.bin")
    yield Sample("lazy.idx", BINARY, [_tokens, _documents])


def _resume(make: Callable[[], Loader], path: str) -> None:
    try:
        state = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):  # the program parses it, and not cudamem
        return
    with make() as loader:
        loader.load_state_dict(state)
        list(loader)


@file_format()
def loader_states() -> Iterator[Sample]:
    for number, options in enumerate(
        [{"shuffle": True}, {"shuffle": "blocks"}, {"weights": TOKENS}]
    ):
        make = partial(Loader, TOKENS, 16, prefetch=0, **options)
        with make() as loader:
            next(iter(loader))
            Path(path := f"{number}.json").write_text(json.dumps(loader.state_dict()))
        yield Sample(path, json_values, [partial(_resume, make)], (ValueError, TypeError), "state")


@file_format("webencodings")
def traces() -> Iterator[Sample]:
    readers = [history, is_trace]
    yield Sample(_released("trace.csv"), TEXT, readers)
    yield Sample(_released("trace.csv.gz"), any_of(BINARY, in_gzip(TEXT)), readers)
    text = 'A title\r\nop;id;nbytes;owner;seconds\r\nalloc;a;1.500;"x;y";0,5\r\nfree;a;;;1,25\r\n'
    for encoding in ("utf-8", "utf-16"):
        Path(encoding).write_bytes(text.encode(encoding))
        yield Sample(encoding, TEXT, readers)


@file_format()
def kernel_images() -> Iterator[Sample]:
    ptx = HEADER + '.file 1 "a\\"b.cu" /* and */\n' + entry("first", "u64", "f32", 24)
    images = {"ptx": ptx.encode(), "cubin": CUBIN, "fatbin": fatbin_of(CUBIN, CUBIN)}

    def read(path: str) -> None:
        try:
            cm.Module.from_file(path).close()
        except cm.CudaError:  # it is whole, so the rest is for the driver to judge
            return

    for name, image in images.items():
        Path(name).write_bytes(image)
        yield Sample(name, TEXT if name == "ptx" else BINARY, [read])


@file_format()
def benchmark_results() -> Iterator[Sample]:
    with bench.importable():
        from suite import documents

    yield Sample(_released("benchmark.json"), JSON, [lambda path: documents.read(Path(path))])

"""Parts that are columns of Arrow data: files, pyarrow's objects and Hugging Face data sets."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudamem.data.columns import Shard
from cudamem.data.parts import BLANK, Part, Use
from cudamem.io.formats import arrow
from cudamem.io.formats.files import File
from cudamem.io.formats.safetensors import read_json

_MOST_LISTED = 20


def _is_a(given: object, module: str, *names: str) -> bool:
    found = sys.modules.get(module)
    return isinstance(given, tuple(getattr(found, name) for name in names if hasattr(found, name)))


def is_table(given: object) -> bool:
    """Return whether `table_part` is the one to open or refuse `given`."""
    return _is_a(given, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array") or _is_a(
        given, "datasets", "Dataset", "Column", "DatasetDict", "IterableDataset"
    )


def choose_column(where: str, names: Sequence[str], column: str | None) -> str:
    """Return `column`, or the only name if that is None."""
    matching = [name for name in names if column in (None, name)]
    if len(matching) == 1:
        return matching[0]
    if not names:
        raise ValueError(f"{where}: it has no columns")
    listed = ", ".join(map(repr, names[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED)
    if column is None:
        raise ValueError(f"{where}: it has several columns ({listed}); choose one with column=")
    raise ValueError(
        f"{where}: it has {'more than one' if matching else 'no'} column {column!r}, among {listed}"
    )


def refuse_column(where: str, column: str | None) -> None:
    """Raise if a column is asked of a single array."""
    if column is not None:
        raise ValueError(f"{where}: it is a single array, so it has no column {column!r}")


def saved_dataset_files(path: str) -> list[str]:
    """Return the Arrow files of a folder from `save_to_disk`, or none for any other path."""
    if os.path.isfile(os.path.join(path, "dataset_dict.json")):
        raise ValueError(f"{path}: this holds several splits; give the folder of one of them")
    if not os.path.isfile(state := os.path.join(path, "state.json")):
        return []
    with File(state) as file:
        document = read_json(file, 0, file.size, "its list of files")
    try:
        names = [os.path.basename(each["filename"]) for each in document["_data_files"]]
    except (TypeError, KeyError):
        names = [""]
    if not all(name and name.isprintable() for name in names):
        raise file.error("it does not list the files of a Hugging Face data set")
    return [os.path.join(path, name) for name in names]


def _part(name: str, origin: Any, column: arrow.Flattened, shards: list[Shard]) -> Part:
    shape = column.shape if column.shape[0] else BLANK
    return Part(name, origin, column.dtype, shape, tuple(shards), offsets=column.offsets)


def arrow_file_part(file: File, use: Use, column: str | None) -> Part:
    """Return a column of an Arrow file. Its items are read from the file, and not from a map."""
    mapped = arrow.MappedFile(file)
    name = choose_column(file.path, mapped.names, column)
    where = f"{file.path}: column {name!r}"
    flat = arrow.flatten(
        where, mapped.schema.field(name).type, mapped.chunks(name), use is not Use.ROWS
    )
    shards = []
    for values in flat.values:
        if (offset := mapped.offset_of(values.ctypes.data)) is None:  # booleans, now unpacked
            shards.append(Shard(values.size, flat.dtype, values))
        else:
            shards.append(Shard(values.size, flat.dtype, None, file.path, offset, file.identity))
    part = _part(file.path, file.path, flat, shards)
    return replace(part, identity=file.identity, head=file.head)


def _dataset_of(given: Any, column: str | None) -> tuple[Any, str | None]:
    if _is_a(given, "datasets", "DatasetDict"):
        raise TypeError(f"a DatasetDict holds several splits; choose one of {list(given)}")
    if _is_a(given, "datasets", "IterableDataset"):
        raise TypeError(
            "an IterableDataset has no rows to read in place; cm.data.prefetch takes it"
        )
    if _is_a(given, "datasets", "Column"):
        if not _is_a(given.source, "datasets", "Dataset"):
            raise TypeError("this Column is a field of another; call flatten() on its Dataset")
        given, column = given.source, choose_column("the Column", [given.column_name], column)
    if given.format["type"] == "custom":
        raise ValueError(
            "the Dataset has a transform, which runs Python for each row; apply it with map(), "
            "or read the stored values through with_format(None)"
        )
    return given, column


def table_part(given: Any, place: str, use: Use, column: str | None) -> Part:
    """Return a column of a table in memory, or in a map that its library has made."""
    table, kind, files = given, "an Arrow table", []
    selection: NDArray[np.int64] | None = None
    name = f"the Arrow table{place}"
    if not _is_a(given, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array"):
        dataset, column = _dataset_of(given, column)
        table, kind, files = dataset.data.table, "a Dataset", dataset.cache_files
        name = f"the Dataset{place}" + (f" in {files[0]['filename']}" if files else "")
        if dataset._indices is not None:  # from select, shuffle, filter or train_test_split
            selection = np.array(dataset._indices.column(0), np.int64)
            if selection.size and not 0 <= selection.min() <= selection.max() < len(table):
                raise ValueError(f"{name}: its indices lie outside its {len(table)} rows")
    where = name
    if hasattr(table, "schema"):
        column = choose_column(name, table.schema.names, column)
        table, where = table.column(column), f"{name}: column {column!r}"
    else:
        refuse_column(name, column)
    chunks = getattr(table, "chunks", [table])
    flat = arrow.flatten(where, table.type, chunks, use is not Use.ROWS, selection)
    shards = [Shard(each.size, flat.dtype, each, mapped=bool(files)) for each in flat.values]
    return replace(_part(name, given, flat, shards), kind=kind, selection=selection)

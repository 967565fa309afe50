"""Results as JSON: what is saved, merged, printed as a table and drawn."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
NOT_INSTALLED = "not installed"

Document = dict[str, Any]

# The form of what is read back: an object's fields, a list's items, or the types of a value.
_NUMBER, _NULL = (int, float), type(None)
_CELL = {
    **dict.fromkeys(["library", "variant", "role", "note", "error"], str),
    "wrong_bytes": bool,
    "median": (*_NUMBER, _NULL),
}
_VERDICT = {
    "target": {"kind": str, "threshold": (*_NUMBER, _NULL), "against": str},
    "value": (*_NUMBER, _NULL),
    "met": (bool, _NULL),
    "reference": (str, _NULL),
    "incomplete": bool,
}
_ROW = {"group": str, "name": str, "unit": str, "cells": [_CELL], "verdicts": [_VERDICT]}
_DOCUMENT = {
    "date": str,
    "seconds": _NUMBER,
    "full": bool,
    "machine": dict.fromkeys(["gpu", "driver", "cpu", "cpus", "python"], object),
    "libraries": dict,
    "rows": [_ROW],
}


def _flaws(value: Any, form: Any, place: str) -> Iterator[str]:
    """Yield each way in which the value at `place` departs from `form`."""
    if not isinstance(value, type(form) if isinstance(form, dict | list) else form):
        yield f"{place} cannot be {reprlib.repr(value)}"
    elif isinstance(form, list):
        for index, item in enumerate(value):
            yield from _flaws(item, form[0], f"{place}[{index}]")
    elif isinstance(form, dict):
        for key, inner in form.items():
            field = f"{place}.{key}".lstrip(".")
            yield from _flaws(value[key], inner, field) if key in value else [f"{field} is missing"]


def read(path: Path) -> Document:
    """Return a file's results, or raise ValueError."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if version not in (None, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}; only {FORMAT_VERSION} is known")
    if version is None or not document.keys() >= _DOCUMENT.keys():
        raise ValueError(f"{path} holds no benchmark results")
    if flaw := next(_flaws(document, _DOCUMENT, ""), None):
        raise ValueError(f"{path} is damaged: {flaw}")
    return document


def write(path: Path, document: Document) -> None:
    """Replace a file in one step, as it may hold the only copy of earlier runs."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    unfinished.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
    unfinished.replace(path)


def expect_same_card(old: Document, machine: dict[str, Any]) -> None:
    """Raise ValueError unless `old` was measured on that machine's kind of GPU."""
    if (card := old["machine"]["gpu"]) != machine["gpu"]:
        raise ValueError(f"results from {card} and from {machine['gpu']} do not make one table")


def merge(old: Document, new: Document, order: list[str]) -> Document:
    """Return both runs' rows, in the `order` of their names, and then those that it lacks.

    A row is replaced whole, so its figures always come from one run.
    """
    expect_same_card(old, new["machine"])
    rows = {row["name"]: row for row in old["rows"]}
    rows.update({r["name"]: r for r in new["rows"] if r["cells"] or r["name"] not in rows})
    places = {name: place for place, name in enumerate(order)}
    libraries = dict(old["libraries"])
    for name, version in new["libraries"].items():
        if version != NOT_INSTALLED or name not in libraries:
            libraries[name] = version
    return {
        **new,
        "seconds": round(old["seconds"] + new["seconds"], 1),
        "full": old["full"] and new["full"],
        "libraries": libraries,
        "rows": sorted(rows.values(), key=lambda row: places.get(row["name"], len(places))),
    }

"""Results as JSON: what is saved, merged, printed as a table and drawn."""

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
NOT_INSTALLED = "not installed"

Document = dict[str, Any]

_KEYS = {"date", "seconds", "full", "machine", "libraries", "rows"}


def read(path: Path) -> Document:
    """Return a file's results, or raise ValueError."""
    try:
        document = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if version not in (None, FORMAT_VERSION):
        raise ValueError(f"{path} has format version {version}; only {FORMAT_VERSION} is known")
    if version is None or not document.keys() >= _KEYS:
        raise ValueError(f"{path} holds no benchmark results")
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

"""Paths and globs, as people write them."""

import os
import re
from collections import deque
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_WILDCARD = re.compile(r"[*?[]")


def _text(path: PathLike) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"expected a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    return text if os.path.lexists(text) else os.path.expanduser(text)


def absolute(path: PathLike) -> str:
    """Return a path that survives a change of folder. `..` stays, as it may follow a link."""
    return str(Path(_text(path)).absolute())


def natural(path: str) -> tuple[list[str | int], str]:
    """Return a key that sorts "shard2" before "shard10"."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def matches(pattern: PathLike) -> list[str]:
    """Return the absolute paths of the files that a path or glob names, in natural order.

    Whatever exists is taken literally, so "run[1]/*.npy" looks in the folder "run[1]".
    """
    text = _text(pattern)
    if os.path.lexists(text):
        return [absolute(text)]
    if not is_glob(text):
        return []
    folder = next(parent for parent in Path(text).parents if parent.is_dir())
    *steps, last = Path(text).relative_to(folder).parts
    if last == "**":
        steps, last = [*steps, last], "*"
    folders = [str(folder.absolute())]
    for step in steps:
        folders = _descend(folders) if step == "**" else _select(folders, step, folders=True)
    return sorted(set(_select(folders, last, folders=False)), key=natural)


def _select(parents: list[str], pattern: str, *, folders: bool) -> list[str]:
    """Return the folders or the files that match. Unlike glob, it raises if it cannot look."""
    if not _WILDCARD.search(pattern):
        paths = [os.path.join(parent, pattern) for parent in parents]
        return [path for path in paths if _exists(path) and os.path.isdir(path) == folders]
    paths = []
    for parent in parents:
        with os.scandir(parent) as entries:
            for entry in entries:
                hidden = entry.name[0] == "." != pattern[0] or entry.name == "lost+found"
                if not hidden and fnmatchcase(entry.name, pattern) and _is_folder(entry) == folders:
                    paths.append(entry.path)
    return paths


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # that raises for a loop


def _exists(path: str) -> bool:
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def _descend(roots: list[str]) -> list[str]:
    """Return these folders and all below them, each once, and by way of a link only if need be."""
    found: dict[str, str] = {}
    waiting = deque(sorted(roots, key=lambda root: (os.path.islink(root), natural(root))))
    while waiting:
        folder = waiting.popleft()
        real = os.path.realpath(folder)
        if real in found:
            continue
        found[real] = folder
        for child in sorted(_select([folder], "*", folders=True), key=natural):
            if not os.path.islink(child):
                waiting.appendleft(child)
            elif not Path(real).is_relative_to(os.path.realpath(child)):  # else it leads back up
                waiting.append(child)
    return list(found.values())


def distinct(paths: Iterable[str]) -> list[str]:
    """Return each file of a glob once, under the name that takes the fewest links to reach."""
    paths = list(dict.fromkeys(paths))
    names: dict[tuple[int, int], list[str]] = {}
    for path in paths:
        status = os.stat(path)
        names.setdefault((status.st_dev, status.st_ino), []).append(path)
    kept = {same[0] if len(same) == 1 else _original(same) for same in names.values()}
    return [path for path in paths if path in kept]


def _original(names: list[str]) -> str:
    entries = {(os.path.realpath(Path(name).parent), Path(name).name): name for name in names}
    # Caches such as Hugging Face's keep two shards that happen to be equal as links to one file.
    if len(entries) > 1 and all(map(os.path.islink, names)):
        first, second, *_ = entries.values()
        raise ValueError(
            f"{first} and {second} are links to one file, so they may be one shard or two; "
            "give a list of the files to read"
        )

    def links(name: str) -> tuple[bool, int]:
        return os.path.islink(name), sum(map(os.path.islink, Path(name).parents))

    return min(names, key=links)


def is_glob(pattern: PathLike) -> bool:
    """Return whether `pattern` has wildcards."""
    return _WILDCARD.search(_text(pattern)) is not None

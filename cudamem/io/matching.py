"""Which stored arrays a call of `load` means, and which arrays of `out` they go to."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from cudamem.io.formats.catalog import Catalog
from cudamem.io.formats.files import File, Stored
from cudamem.io.strides import Axes
from cudamem.io.targets import Target, is_array, open_target
from cudamem.io.trees import (
    Kind,
    Reference,
    TreePath,
    blaming,
    is_container,
    label,
    leaves,
    map_leaves,
)


class Place(NamedTuple):
    """A stored array, and what it was when it was saved."""

    file: File
    stored: Stored
    kind: Kind = "gpu"
    order: Axes | None = None


class Match(NamedTuple):
    """The arrays to read, by their paths in the result. Those without a target are new."""

    places: dict[TreePath, Place]
    targets: dict[TreePath, Target]
    assemble: Callable[[dict[TreePath, Any]], Any]
    """Makes the result from the new arrays."""


def match(catalog: Catalog, names: Any, out: Any, stream: object) -> Match:
    """Pair what is stored with `names` and `out`, or raise with the place where they disagree."""
    if catalog.array is not None:
        return _match_array(Place(*catalog.array), names, out, stream)
    if (skeleton := catalog.skeleton()) is not None:
        return _match_tree(catalog, skeleton, names, out, stream)
    return _match_flat(catalog, names, out, stream)


def _open(given: Mapping[TreePath, Any], stream: object) -> dict[TreePath, Target]:
    targets = {}
    for path, value in given.items():
        with blaming(f"out{label(path)}"):
            targets[path] = open_target(value, stream)
    return targets


def _listed(names: Any, kinds: tuple[type, ...], rule: str) -> list[Any]:
    chosen = [names] if isinstance(names, kinds) else list(names)
    for name in chosen:
        if not isinstance(name, kinds):
            raise TypeError(f"{rule}, not {name!r}")
    return list(dict.fromkeys(chosen))


def _absent(catalog: Catalog, what: str, name: object, present: Iterable[object]) -> KeyError:
    known = {str(other): other for other in present}
    close = get_close_matches(str(name), known, 1)
    advice = f"; did you mean {known[close[0]]!r}?" if close else ""
    return KeyError(f"{catalog.path} has no {what}{advice}")


def _match_array(place: Place, names: Any, out: Any, stream: object) -> Match:
    if names is not None or isinstance(out, Mapping):
        raise TypeError(
            f"{place.file.path} holds one array with no name, so it takes neither names nor a dict"
        )
    targets = {} if out is None else _open({(): out}, stream)
    return Match({(): place}, targets, lambda new: new.get((), out))


def _match_flat(catalog: Catalog, names: Any, out: Any, stream: object) -> Match:
    if out is not None and not isinstance(out, Mapping):
        raise TypeError(f"{catalog.path} holds named tensors, so out must be a dict")
    listed = names if names is not None else catalog.names() if out is None else out
    chosen = _listed(listed, (str,), "the name of a tensor must be a str")
    offered = {} if out is None else out
    given: dict[TreePath, Any] = {(name,): offered[name] for name in chosen if name in offered}
    targets = _open(given, stream)
    places: dict[TreePath, Place] = {
        (name,): Place(*catalog.locate(name)) for name in chosen if name in catalog.shard_of
    }
    # Of tied weights, which are one array under several names, one will do.
    if missing := [name for name in chosen if (name,) not in places]:
        filled = {target.identity for path, target in targets.items() if path in places}
        for name in missing:
            if (name,) not in targets or targets.pop((name,)).identity not in filled:
                raise _absent(catalog, f"tensor {name!r}", name, catalog.shard_of)

    def assemble(new: dict[TreePath, Any]) -> Any:
        if out is not None and names is None:
            return out
        arrays = given | new
        return {name: arrays[(name,)] for name in chosen}

    return Match(places, targets, assemble)


def _choose_parts(catalog: Catalog, skeleton: Any, names: Any, out: Any) -> tuple[Any, Any]:
    """Return the parts of the skeleton and of `out` that `names`, or else its keys, choose."""
    named = isinstance(skeleton, Mapping)
    if out is not None and not (is_container(out) and isinstance(out, Mapping) == named):
        form = "a dict" if named else "a list or a tuple"
        raise TypeError(f"{catalog.path} holds {form}, so out must be one too")
    if not named and names is not None:
        raise TypeError(f"{catalog.path} holds a {type(skeleton).__name__}, which has no names")
    if not named or (names is None and out is None):
        return skeleton, out
    chosen = _listed(out if names is None else names, (str, int), "a name must be a str or an int")
    part = type(skeleton)()
    if hasattr(skeleton, "_metadata"):
        part._metadata = skeleton._metadata
    for name in chosen:
        if name not in skeleton:
            raise _absent(catalog, f"key {name!r}", name, skeleton)
        part[name] = skeleton[name]
    return part, None if out is None else {name: out[name] for name in chosen if name in out}


def _match_tree(catalog: Catalog, skeleton: Any, names: Any, out: Any, stream: object) -> Match:
    """Only arrays have to match. Numbers and text come from the file, whatever `out` has."""
    skeleton, out = _choose_parts(catalog, skeleton, names, out)
    stored = leaves(skeleton)
    places = {}
    for path, leaf in stored.items():
        if isinstance(leaf, Reference):
            places[path] = Place(*catalog.follow(leaf, f"tree{label(path)}"), leaf.kind, leaf.order)
    given = {}
    if out is not None:
        for path, value in leaves(out, "out").items():
            with blaming(f"out{label(path)}"):
                if is_array(value):
                    given[path] = value
        for path in given:
            if path in stored and path not in places:
                kind = type(stored[path]).__name__
                if isinstance(stored[path], np.ndarray):
                    raise TypeError(
                        f"out{label(path)} cannot be filled, since {catalog.path} has a pickled "
                        "NumPy array there and not a tensor; put None in out, and the result "
                        "will have the file's array"
                    )
                raise TypeError(
                    f"out{label(path)} is an array, but {catalog.path} has {kind} there"
                )
            if path not in places:
                siblings = (other[-1] for other in places if other[:-1] == path[:-1])
                raise _absent(catalog, f"array at {label(path)}, as out does", path[-1], siblings)
        for path, place in places.items():
            expected = not isinstance(out, Mapping) or path[0] in out
            if expected and path not in given and place.kind not in ("scalar", "bytes"):
                advice = f", or leave {path[0]!r} out of out and put it in names"
                raise ValueError(
                    f"out has no array at {label(path)}, where {catalog.path} has one; "
                    f"add it{advice if isinstance(out, Mapping) else ''}"
                )

    def assemble(new: dict[TreePath, Any]) -> Any:
        return map_leaves(skeleton, (given | new).get)

    return Match(places, _open(given, stream), assemble)

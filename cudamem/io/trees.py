"""Nested state: walking it, and the JSON that records its structure in a safetensors file.

A *skeleton* is a tree with a `Reference` in place of each array. docs/checkpoints.md describes the
JSON.
"""

import json
import math
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

METADATA_KEY = "cudamem.tree"
VERSION = 1
MAX_DEPTH = 100
MAX_VALUES = 1_000_000

TreePath: TypeAlias = tuple[str | int, ...]
Kind: TypeAlias = Literal["gpu", "numpy", "torch", "scalar", "bytes"]
"""What an array was: on a GPU, a host array, a CPU tensor, a NumPy scalar, or `bytes`."""

_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}


@dataclass(frozen=True)
class View:
    """An array within the bytes of a stored tensor. The offset and strides count bytes."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Reference:
    """An array of a tree. Those that name one tensor shared their memory."""

    tensor: str
    kind: Kind
    order: tuple[int, ...] | None = None
    """The axes from slowest to fastest, if memory was not in C order. The file always is."""
    view: View | None = None
    """Unless the array is the whole tensor. Whoever reads it checks that it lies within that."""


def label(path: TreePath) -> str:
    """Return a place in a tree as subscripts, such as `['state'][0]`."""
    return "".join(f"[{key!r}]" for key in path)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Say which of many arrays an error is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{what}: {error}") from None


def is_container(value: object) -> bool:
    """Return whether `value` is a branch of a tree, and not a leaf."""
    return isinstance(value, (dict, list, tuple, Mapping))


def is_plain(value: object) -> bool:
    """Return whether `value` is a leaf that the JSON holds by itself."""
    number = isinstance(value, (int, float, complex)) and not isinstance(value, np.generic)
    return number or value is None or isinstance(value, str)


def _mapping_tag(mapping: object) -> str:
    return next((tag for tag, kind in _MAPPINGS.items() if isinstance(mapping, kind)), "dict")


class _Walk:
    """A recursive closure would be a cycle, and keep the arrays until a garbage collection."""

    def __init__(self, change: Callable[[TreePath, Any], Any], name: str) -> None:
        self._change, self._name = change, name
        self._ancestors: dict[int, TreePath] = {}
        self._seen = count(1)

    def visit(self, path: TreePath, value: Any) -> Any:
        name, ancestors = self._name, self._ancestors
        if next(self._seen) > MAX_VALUES:
            raise ValueError(
                f"{name}{label(path)}: the tree has over {MAX_VALUES:,} values, which is the "
                "limit; make long lists into arrays"
            )
        if not is_container(value):
            return self._change(path, value)
        if id(value) in ancestors:
            first = name + label(ancestors[id(value)])
            raise ValueError(f"{name}{label(path)} is {first} again: the tree has a cycle")
        if len(path) >= MAX_DEPTH:
            raise ValueError(f"{name}{label(path)} is nested past the limit of {MAX_DEPTH} levels")
        ancestors[id(value)] = path
        if isinstance(value, Mapping):
            result = _MAPPINGS[_mapping_tag(value)]()
            for key, item in value.items():
                if not isinstance(key, (str, int, np.integer)):
                    text = reprlib.repr(key)  # a file's may be vast
                    raise TypeError(f"{name}{label(path)}: the key {text} is not a str or an int")
                plain = int(key) if isinstance(key, np.integer) else key
                result[plain] = self.visit((*path, plain), item)
            # A PyTorch state dict has the versions of its modules here.
            if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
                result._metadata = value._metadata
        else:
            items = [self.visit((*path, index), item) for index, item in enumerate(value)]
            result = tuple(items) if isinstance(value, tuple) else items
        del ancestors[id(value)]
        return result


def map_leaves(tree: Any, change: Callable[[TreePath, Any], Any], name: str = "tree") -> Any:
    """Return a tree of the same form, with `change(path, leaf)` for each leaf.

    It raises for a cycle, a bad key or a tree past the limits, and calls the tree `name` then.
    """
    return _Walk(change, name).visit((), tree)


def leaves(tree: Any, name: str = "tree") -> dict[TreePath, Any]:
    """Return each leaf by its path, in order. It raises as `map_leaves` does."""
    found: dict[TreePath, Any] = {}
    map_leaves(tree, found.__setitem__, name)
    return found


def encode(skeleton: Any) -> str:
    """Return the JSON of a skeleton that `map_leaves` made."""
    return json.dumps({"version": VERSION, "root": _encode(skeleton)}, separators=(",", ":"))


def _encode(value: Any) -> Any:
    if isinstance(value, Reference):
        fields = vars(value) | {"view": value.view and vars(value.view)}
        return {"array": {name: item for name, item in fields.items() if item is not None}}
    if isinstance(value, dict):
        node = {_mapping_tag(value): [[_encode(key), _encode(item)] for key, item in value.items()]}
        if hasattr(value, "_metadata"):
            node["_metadata"] = _encode(map_leaves(value._metadata, _require_plain, "_metadata"))
        return node
    if isinstance(value, (list, tuple)):
        items = [_encode(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, complex):
        return {"complex": [_encode(value.real), _encode(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if isinstance(value, int) and value.bit_length() > 64:
        return {"int": hex(value)}
    return value


def _require_plain(path: TreePath, value: object) -> object:
    if not is_plain(value):
        raise TypeError(f"a state dict's _metadata{label(path)} is not a number or text")
    return value


def decode(text: object) -> Any:
    """Return the skeleton that `encode` recorded, or raise ValueError with the cause."""
    try:
        document = json.loads(_expect(text, str))
        if (version := document["version"]) == VERSION:
            skeleton = map_leaves(_decode(document["root"]), lambda path, leaf: leaf)
            return _expect(skeleton, (dict, list, tuple))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"its record of the tree is damaged: {error!r}") from None
    raise ValueError(f"its tree has format version {version!r}, which needs a newer cudamem")


def _expect(value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} is out of place")
    return value


def _integers(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(int(_expect(value, int)) for value in _expect(values, list))


def _decode(node: Any) -> Any:
    if isinstance(node, list):
        return [_decode(item) for item in node]
    if not isinstance(node, dict):
        return node
    versions = node.pop("_metadata", None)
    ((tag, body),) = node.items()
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]({_decode(key): _decode(item) for key, item in _expect(body, list)})
        if len(mapping) != len(body):
            raise ValueError("a key appears twice")
        if versions is not None and tag == "ordered":
            mapping._metadata = map_leaves(_decode(versions), _require_plain)
        return mapping
    match tag:
        case "array":
            return _decode_reference(**body)
        case "tuple":
            return tuple(_decode(_expect(body, list)))
        case "complex":
            return complex(*_decode(_expect(body, list)))
        case "float":
            return float(body)
        case "int":
            return int(body, 16)
    raise ValueError(f"{tag!r} is no kind of value")


def _decode_reference(tensor: str, kind: Kind, order: Any = None, view: Any = None) -> Reference:
    if kind not in get_args(Kind):
        raise ValueError(f"{kind!r} is no kind of array")
    if order is not None and sorted(order := _integers(order)) != list(range(len(order))):
        raise ValueError(f"{order} is no order of axes")
    if view is not None:
        if order is not None:
            raise ValueError("a view has strides, and so no order of axes")
        shape, strides = _integers(view["shape"]), _integers(view["strides"])
        view = View(_expect(view["dtype"], str), shape, strides, _expect(view["offset"], int))
        if len(shape) != len(strides) or min(shape, default=1) < 1:
            raise ValueError(f"{view} has no valid shape")
    return Reference(_expect(tensor, str), kind, order, view)

"""Batches as people build them: containers, nested to any depth."""

import dataclasses
import sys
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from operator import setitem
from types import SimpleNamespace
from typing import Any, TypeAlias

Builder: TypeAlias = Callable[[Iterator[Any]], Any]
# A container's items, and what makes one like it from as many others.
_Opened: TypeAlias = tuple[list[Any], Callable[[list[Any]], Any]]


def _by_key(tree: Any, items: dict[Any, Any], assign: Callable[[Any, Any, Any], None]) -> _Opened:
    # Copies keep the type and whatever else it holds. The first is because the user may refill it.
    template = copy(tree)

    def assemble(values: list[Any]) -> Any:
        twin = copy(template)
        for key, value in zip(items, values, strict=True):
            assign(twin, key, value)
        return twin

    return list(items.values()), assemble


def _open_tuple(tree: tuple[Any, ...]) -> _Opened:
    kind: Any = type(tree)
    rnn = sys.modules.get("torch.nn.utils.rnn")
    if rnn is not None and isinstance(tree, rnn.PackedSequence):
        data, sizes, *orders = tree  # PyTorch wants the sizes on the CPU
        return [data, *orders], lambda values: kind._make([values[0], sizes, *values[1:]])
    if kind is tuple or hasattr(kind, "n_sequence_fields"):  # as torch.max returns
        return list(tree), kind
    state = dict(getattr(tree, "__dict__", ()))

    def assemble(values: list[Any]) -> Any:
        twin = tuple.__new__(kind, values)
        getattr(twin, "__dict__", {}).update(state)
        return twin

    return list(tree), assemble


def _open_dict_subclass(tree: dict[Any, Any]) -> _Opened:
    """Its own methods may refuse, as a frozen one's do, or take any attribute for a key."""
    kind, items, own = type(tree), dict(tree.items()), getattr(type(tree), "__dictoffset__", 0)
    state = vars(tree) if own else {}
    is_own_state, state = state is tree, dict(state)

    def assemble(values: list[Any]) -> Any:
        twin = dict.__new__(kind)
        dict.update(twin, zip(items, values, strict=True))
        replaced = {id(old): new for old, new in zip(items.values(), values, strict=True)}
        if is_own_state:
            object.__setattr__(twin, "__dict__", twin)
        elif own:  # some mirror their items as attributes
            vars(twin).update({name: replaced.get(id(old), old) for name, old in state.items()})
        return twin

    return list(items.values()), assemble


def _open_mapping(tree: Mapping[Any, Any]) -> _Opened:
    kept_in_c = isinstance(tree, OrderedDict | defaultdict)
    if isinstance(tree, dict) and type(tree) is not dict and not kept_in_c:
        return _open_dict_subclass(tree)
    items = dict(tree.items())
    # The default copy of any other mapping would share its items with the user's.
    if kept_in_c or (isinstance(tree, MutableMapping) and hasattr(type(tree), "__copy__")):
        return _by_key(tree, items, setitem)
    keys = list(items)
    return list(items.values()), lambda values: dict(zip(keys, values, strict=True))


def _open_tensordict(tree: Any) -> _Opened:
    """Assigning to one would move each tensor back to the TensorDict's own device."""
    items: list[Any] = []

    def note(item: Any) -> Any:
        items.append(item)
        return item

    template = tree.apply(note, filter_empty=False)

    def assemble(values: list[Any]) -> Any:
        rest = iter(values)
        return template.apply(lambda _: next(rest), device=None, filter_empty=False)

    return items, assemble


def _attribute_names(tree: Any) -> list[str] | None:
    if hasattr(tree, "__dlpack__") or hasattr(type(tree), "__cuda_array_interface__"):
        return None
    if isinstance(tree, SimpleNamespace):
        return None if "__cuda_array_interface__" in vars(tree) else list(vars(tree))
    if dataclasses.is_dataclass(type(tree)):
        return [field.name for field in dataclasses.fields(tree)]
    declared = getattr(type(tree), "__attrs_attrs__", None)
    return None if declared is None else [field.name for field in declared]


def _open(tree: Any) -> _Opened | None:
    if type(tree) is list:
        return tree, list
    if isinstance(tree, tuple):
        return None if type(tree).__module__ == "torch" else _open_tuple(tree)  # torch.Size
    if isinstance(tree, list | deque | UserList):
        return _by_key(tree, dict(enumerate(tree)), setitem)
    tensordict = sys.modules.get("tensordict")
    if tensordict is not None and tensordict.is_tensor_collection(type(tree)):
        return _open_tensordict(tree)
    if isinstance(tree, Mapping):
        return _open_mapping(tree)
    if (names := _attribute_names(tree)) is None:
        return None
    items = {name: getattr(tree, name) for name in names if hasattr(tree, name)}
    return _by_key(tree, items, object.__setattr__)  # which a frozen class allows too


def _visit(
    node: Any, leaves: list[Any], leaf_types: tuple[type, ...], above: tuple[int, ...]
) -> Builder:
    opened = None if isinstance(node, leaf_types) or id(node) in above else _open(node)
    if opened is None:
        leaves.append(node)
        return next
    children, assemble = opened
    builders = [_visit(child, leaves, leaf_types, (*above, id(node))) for child in children]
    return lambda values: assemble([build(values) for build in builders])


def take_apart(tree: Any, leaf_types: tuple[type, ...] = ()) -> tuple[list[Any], Builder]:
    """Return the leaves of `tree`, and a function that puts as many others in their places."""
    leaves: list[Any] = []
    return leaves, _visit(tree, leaves, leaf_types, ())

"""Every public call, found by introspection, and fresh objects to make it with.

A new name needs nothing here, unless it is a class or has a parameter with a new name. Use this on
the simulator only, in a process of its own whose working folder is temporary.
"""

import ast
import asyncio
import contextlib
import ctypes
import enum
import gc
import inspect
import os
import re
import sys
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

import cudamem as cm
from cudamem.data.base import Subset
from cudamem.data.prefetching import Prefetcher, StatefulPrefetcher
from cudamem.runtime.spare_streams import drop_spares
from support import FREE_THREADED, MIB, rawcuda
from support.buffers import Foreign, whole_pages
from support.files import release_snapshots
from support.kernels import HEADER, ONE, entry

N = 256
PTX = HEADER + ".visible .global .align 4 .b8 table[16];\n" + entry("empty", "u64", "u32")
NOT_CALLS = {"__new__", "__init__", "__del__", "__setattr__", "__delattr__", "__class_getitem__"}
NOT_CALLS |= {"__buffer__", "__release_buffer__", "__init_subclass__", "__subclasshook__"}


class Fixed:
    """What all calls share, and none is given to close."""

    def __init__(self):
        sys.modules["rmm"] = None  # so that `install` has a known name that changes nothing
        sys.modules["tqdm.auto"] = None  # nor does `progress` print
        cm.Device(0).make_current()
        self.loose = []  # addresses that nobody may own
        self.pools = cm.get_pool(0), cm.get_pool(1)
        self.stream, self.event = cm.Stream(), cm.Event()
        self.memory = cm.DeviceBuffer.zeros(2 * N)
        with cm.testing.hold(self.stream):  # the first pins a page, which it keeps
            pass
        self.module = cm.Module.from_ptx(PTX)
        self.kernel = self.module.function("empty")
        self.driver_pool = cm.DriverMemPool()
        cm.DeviceBuffer.unpooled(1, device=1)  # for which a device makes a stream that it keeps
        cuda = rawcuda.driver()
        properties = rawcuda.page_properties(handle_types=1)
        page = cuda.create("cuMemCreate", 2 * MIB, properties, 0)
        self.fd = cuda.create("cuMemExportToShareableHandle", page, 1, 0, kind=ctypes.c_int)
        cuda.call("cuMemRelease", page)
        self.context = cuda.create("cuCtxCreate", 0, 0)
        cuda.get("cuCtxPopCurrent")
        self.checkpoints = cycle(["rows.npy", "named.safetensors", "rows.npy"])
        if not os.path.exists("tree"):  # a reset leaves them
            self.write_files()

    def write_files(self):
        np.save("rows.npy", np.arange(N, dtype="u1"))
        np.save("tokens.npy", np.arange(N, dtype="u1") % 10)  # which no call is given to overwrite
        cm.save("named.safetensors", {"x": np.zeros(N, "u1")})
        cm.save("tree", {"model": {"w": self.memory[:N], "more": [_rows(), 1]}, "own": self.memory})
        np.savez("columns.npz", x=np.zeros(N // 4, "f4"), y=np.arange(N))
        np.savez_compressed("compressed.npz", x=np.zeros(N // 4, "f8"))
        Path("kernel.ptx").write_text(PTX)
        if find_spec("pyarrow"):
            with import_module("pyarrow").ipc.new_file("lists.arrow", _table().schema) as writer:
                writer.write_table(_table())

    def restore(self):
        for pool in self.pools:
            cm.set_pool(pool)
        cm.pinned_pool().max_size, cm.pinned_pool().release_threshold = 64 * MIB, None
        cm.Device(0).make_current()


class World:
    """The objects of one call. Each is made when it is first asked for."""

    def __init__(self, fixed):
        self.fixed, self.made = fixed, []

    def own(self, made):
        self.made.append(made)
        return made

    def close_all(self):
        for made in self.made:
            if hasattr(made, "close"):
                made.close()

    def end(self):
        self.made.clear()
        vars(self).pop("stream", None)
        cm.Device(0).synchronize()
        while self.fixed.loose:
            if cm.pointer_info(address := self.fixed.loose.pop()).device is not None:
                cm.DeviceBuffer.adopt(address, 1)

    @cached_property
    def stream(self):
        return self.own(cm.Stream(0))

    def buffer(self, **options):
        return self.own(cm.DeviceBuffer.zeros(N, stream=self.stream, **options))

    def pool(self, kind=cm.MemPool, **options):
        pool = self.own(kind(0, **options))
        self.buffer(pool=pool)
        return pool

    def borrowed_device(self):
        device = cm.Device.borrow(self.fixed.context, self.fixed if FREE_THREADED else None)
        self.own(cm.DeviceBuffer.zeros(N, stream=self.own(cm.Stream(device))))
        return device

    def timed_event(self):
        return self.own(self.stream.record(cm.Event(timing=True)))

    def graph(self):
        buf = self.buffer()
        with cm.Graph.capture(self.stream) as graph:
            self.fixed.kernel.launch(ONE, buf.copy(), 1)
        return graph

    def allocation(self):
        self.fixed.loose.append(cm.DeviceBuffer.unpooled(N).detach())
        return self.fixed.loose[-1]


def _rows():
    return np.zeros((8, 4), "i4")


def _documents(w):
    return cm.data.Documents([[1, 2, 3], [], [4], [5, 6]])


def _table(w=None):
    return import_module("pyarrow").table({"ids": [[1, 2], [3, 4], [5, 6]]})


def _every_other_byte(w):
    """Another library's strided array. No call is given its memory to close."""
    return Foreign(w.fixed.memory.ptr, (N,), "u1", strides=(2,))


def _nested(w):
    buf = w.buffer()
    return {"model": {"w": buf, "part": buf[8:], "more": [w.buffer(), _rows().T, 1]}}


def _prefetcher(w):
    return cm.data.prefetch([_rows()] * 3, stream=w.stream)


class _Counting(list):
    def __init__(self):
        super().__init__([_rows()] * 3)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def _imported(w):
    return cm.asbuffer(w.buffer(), stream=w.own(cm.Stream(0)))[: N // 2].reshape(2, -1)


SPECIMENS = {
    "Device": [lambda w: cm.Device(0), World.borrowed_device],
    "DeviceBuffer": [
        World.buffer,
        lambda w: cm.DeviceBuffer.unpooled(N, stream=w.stream),
        lambda w: w.buffer(pool=w.pool(cm.DriverMemPool)),
        lambda w: cm.DeviceBuffer.from_ptr(w.fixed.memory.ptr, N, owner=[w.fixed.memory]),
        _imported,
    ],
    "Documents": [_documents, lambda w: cm.data.Documents("tokens.npy", eos=9)],
    "DriverMemPool": [
        lambda w: w.pool(cm.DriverMemPool),
        lambda w: cm.DriverMemPool.borrow(w.fixed.driver_pool.handle, w.fixed.driver_pool),
    ],
    "Event": [World.timed_event, lambda w: cm.Event(interprocess=True)],
    "EventIpcHandle": [lambda w: w.own(cm.Event(interprocess=True)).ipc_handle()],
    "ExternalMemory": [lambda w: cm.ExternalMemory.from_fd(w.fixed.fd, 2 * MIB)],
    "Function": [lambda w: w.fixed.module.function("empty")],
    "Graph": [World.graph],
    "IpcHandle": [lambda w: w.buffer().ipc_handle()],
    "LaunchConfig": [lambda w: cm.LaunchConfig(2, 32, cluster=2)],
    "Loader": [
        lambda w: cm.data.Loader((_rows(), _rows()), 2, shuffle=True, stream=w.stream),
        lambda w: cm.data.Loader(SPECIMENS["Packed"][0](w), 2, shuffle="blocks", stream=w.stream),
    ],
    "Location": [lambda w: cm.Location.host()],
    "ManagedBuffer": [lambda w: cm.ManagedBuffer.zeros(N, stream=w.stream)],
    "MemPool": [World.pool, lambda w: w.pool(backing="slabs", debug=True)],
    "Mix": [lambda w: cm.data.Mix([_rows(), _rows()], [1, 2])],
    "Module": [lambda w: cm.Module.from_ptx(PTX)],
    "Packed": [lambda w: cm.data.Packed(cm.data.Documents("tokens.npy", eos=9), 8, split=False)],
    "Padded": [lambda w: cm.data.Padded(_documents(w))],
    "PinnedHostBuffer": [
        lambda w: cm.PinnedHostBuffer.zeros(N, mapped=True),
        lambda w: cm.PinnedHostBuffer.register(whole_pages(N)),
    ],
    "PinnedPool": [lambda w: cm.pinned_pool()],
    "Prefetcher": [_prefetcher],
    "Rows": [lambda w: cm.data.Rows("rows.npy")],
    "StatefulPrefetcher": [lambda w: cm.data.prefetch(_Counting(), stream=w.stream)],
    "Stream": [lambda w: w.stream, lambda w: cm.Stream.borrow(w.own(cm.Stream(0)))],
    "Subset": [lambda w: cm.data.Rows("rows.npy")[[3, 1, 2]]],
    "Tokens": [lambda w: cm.data.Tokens("rows.npy", 4)],
}

# A good value for each parameter: by its name, or by "call.name" or "Class.call.name".
GOOD = {
    **dict.fromkeys(["shape", "nbytes", "size"], N),
    **dict.fromkeys(["array", "src", "dst"], lambda w: whole_pages(N)),
    **dict.fromkeys(["stream", "event_or_stream"], lambda w: w.stream),
    **dict.fromkeys(["device", "ordinal", "location"], lambda w: w.own(cm.Device(0))),
    **dict.fromkeys(["obj", "out", "tree", "copy_to_async.dst"], World.buffer),
    **dict.fromkeys(["ptr", "memcpy.dst"], lambda w: w.fixed.memory.ptr),
    **dict.fromkeys(["event", "end"], World.timed_event),
    **dict.fromkeys(["path", "paths", "Rows.source"], "rows.npy"),
    **dict.fromkeys(["max_size", "release_threshold", "initial_size"], 8 * MIB),
    **dict.fromkeys(["offset", "rank", "usage", "handle_type", "shared_mem", "limit"], 0),
    **dict.fromkeys(
        ["dl_device", "copy", "load.names", "load.dtype", "metadata", "exc_info"], None
    ),
    **dict.fromkeys(["debug", "interprocess", "progress", "spin", "io_memory"], False),
    **dict.fromkeys(["options", "from_source.names"], ()),
    **dict.fromkeys(["names"], ("rmm",)),
    "access": "read_write",
    "adopt.ptr": World.allocation,
    "advice": "set_read_mostly",
    "args": lambda w: (w.buffer(), 1),
    "attach": "global",
    "attach.mode": "single",
    "backing": "auto",
    "block": 32,
    "column": None,
    "config": cm.LaunchConfig(2, 32, cluster=2),
    "copy_from.src": lambda w: w.own(cm.PinnedHostBuffer.zeros(N)),
    "Device.borrow.handle": lambda w: cm.Device(0).handle,
    "docs": _documents,
    "Documents.source": lambda w: [np.arange(4, dtype="u1")],
    "DriverMemPool.attribute.attribute": "used_mem_high",
    "DriverMemPool.borrow.handle": lambda w: w.fixed.driver_pool.handle,
    "DriverMemPool.set_attribute.attribute": "reuse_allow_opportunistic",
    "dtype": "uint8",
    "eos": None,
    "error": "unknown",
    "Event.borrow.handle": lambda w: w.fixed.event.handle,
    "fd": lambda w: w.fixed.fd,
    "flags": 0,
    "fn": lambda w: int,
    "from_fd.size": 2 * MIB,
    "from_file.path": "kernel.ptx",
    "from_source.source": 'extern "C" __global__ void empty() {}',
    "function": "cuMemCreate",
    "Function.borrow.handle": lambda w: w.fixed.kernel.handle,
    "Function.set_attribute.attribute": "max_dynamic_shared_size_bytes",
    "image": PTX.encode(),
    "iterable": lambda w: [_rows()],
    "kind": "default",
    "load.path": lambda w: next(w.fixed.checkpoints),
    "max_version": (1, 0),
    "memcpy.src": lambda w: w.fixed.memory.ptr + N,
    "memo": lambda w: {},
    "mode": "relaxed",
    "Module.borrow.handle": lambda w: w.fixed.module.handle,
    "name": "empty",
    "offsets": None,
    "output": "cudamem",
    "owner": "someone",
    "PinnedHostBuffer.__dlpack__.stream": None,
    "pool": World.pool,
    "sleep.pinned": True,
    "record.path": "trace.csv",
    "reshape.shape": (-1, 2),
    "rows": slice(1, None),
    "save.path": "saved.npy",
    "set_cache_config.config": 1,
    "source": lambda w: _rows(),
    "sources": lambda w: [_rows(), _rows()],
    "state": lambda w: SPECIMENS["Loader"][0](w).state_dict(),
    "Stream.borrow.handle": lambda w: w.fixed.stream.handle,
    "text": PTX,
    "timeout": 5,
    "variable.name": "table",
    "weights": None,
    "Mix.weights": (1, 2),
}

# Further sets of good values, which take a call another way. They are always passed.
_SAVES = [{"path": "saved", "tree": _nested}, {"path": "saved", "tree": _every_other_byte}]
VARIANTS = {
    "save": _SAVES,
    "save_async": _SAVES,
    "load": [
        {
            "path": "tree",
            "names": lambda w: ["model", "own"],
            "out": lambda w: {"model": {"w": w.buffer(), "more": [_rows(), 0]}},
        },
        {"path": "columns.npz", "out": None, "dtype": "bfloat16"},
        {"path": "compressed.npz", "out": lambda w: {"x": w.buffer().view("f4")}, "dtype": "out"},
    ],
    "Documents": [{"source": "tokens.npy", "offsets": lambda w: [0, 9, N]}],
    "Loader": [
        {"weights": lambda w: [1] * 8, "shuffle": True},
        {"source": lambda w: {"x": SPECIMENS["Mix"][0](w)}, "shuffle": "blocks"},
    ],
    "Rows": [{"source": "columns.npz", "column": "y", "dtype": None, "shape": None}],
    "DeviceBuffer.copy_from": [{"src": _every_other_byte}],
    "DeviceBuffer.copy_to": [{"dst": _every_other_byte}],
}
if find_spec("pyarrow"):
    VARIANTS["Documents"] += [
        {"source": source, "column": "ids", "dtype": None} for source in (_table, "lists.arrow")
    ]


class Call(NamedTuple):
    owner: type | None
    name: str
    role: str  # function, constructor, method, get or set
    parameters: tuple[inspect.Parameter, ...]
    function: object = None
    variant: Mapping[str, object] = MappingProxyType({})

    def __str__(self):
        return ".".join(filter(None, [self.owner and self.owner.__name__, self.name]))

    @property
    def receivers(self):
        """Ways to make the object that it is called on."""
        if self.role in ("function", "constructor"):
            return [lambda w: self.owner]
        return SPECIMENS.get(self.owner.__name__, [])

    @property
    def is_possible(self):
        return bool(self.receivers) and (self.role != "set" or _is_settable(self.owner, self.name))

    def good_value(self, parameter, world):
        keys = f"{self}.{parameter.name}", f"{self.name}.{parameter.name}", parameter.name
        value = next((GOOD[key] for key in keys if key in GOOD), 1)
        value = self.variant.get(parameter.name, value)
        value = value(world) if callable(value) else value
        if parameter.kind is parameter.VAR_POSITIONAL:
            return value if isinstance(value, tuple) else (value,)
        return value

    def good_arguments(self, world, wanted):
        """Values for the parameters that have no default, and for those that are `wanted`."""
        return {
            each.name: self.good_value(each, world)
            for each in self.parameters
            if each.default is each.empty or each.name in self.variant or wanted(each.name)
        }

    def make(self, receiver, arguments):
        args, options = [], dict(arguments)
        for each in self.parameters:
            if each.name in options and each.kind is each.VAR_POSITIONAL:
                args += options.pop(each.name)
            elif each.default is each.empty and each.kind is not each.KEYWORD_ONLY:
                args.append(options.pop(each.name))
        if self.role == "get":
            return getattr(receiver, self.name)
        if self.role == "set":
            return setattr(receiver, self.name, *args)
        if self.role == "constructor":
            return receiver(*args, **options)
        return (self.function or getattr(receiver, self.name))(*args, **options)


@cache
def _is_settable(cls, name):
    try:
        setattr(cls.__new__(cls), name, object())
    except Exception as error:
        return cls is not cm.LaunchConfig and not isinstance(error, AttributeError)
    return True


def _stub_signature(cls, names):
    """For what is compiled into a type's slots, which keep no signature."""
    stub = ast.parse(Path(inspect.getfile(cls).split(".cpython")[0] + ".pyi").read_text())
    (body,) = (node.body for node in stub.body if getattr(node, "name", "") == cls.__name__)
    for node in body:
        if getattr(node, "name", "") in names:
            for argument in ast.walk(node.args):
                argument.annotation = None
            return inspect.signature(eval(f"lambda {ast.unparse(node.args)}: 0"))
    return inspect.Signature()


def _parameters(function, skip=0):
    if isinstance(function, type) and not inspect.isfunction(function.__init__):
        signature, skip = _stub_signature(function, ["__init__", "__new__"]), 1
    else:
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = _stub_signature(function.__objclass__, [function.__name__])
    found = list(signature.parameters.values())[skip:]
    return tuple(each for each in found if each.kind is not each.VAR_KEYWORD)


def _calls_of(cls):
    if issubclass(cls, enum.Enum):
        return
    yield Call(cls, "", "constructor", _parameters(cls))
    if cls.__name__ in SPECIMENS:
        yield Call(cls, "__init__", "method", _parameters(cls))
    ours = [base for base in cls.__mro__ if base.__module__.startswith("cudamem")]
    members = {name: member for base in ours[::-1] for name, member in vars(base).items()}
    for name, member in sorted(members.items()):
        if name in NOT_CALLS or (name.startswith("_") and not name.endswith("__")):
            continue
        if isinstance(member, classmethod | staticmethod | type(vars(dict)["fromkeys"])):
            yield Call(cls, name, "function", _parameters(getattr(cls, name)))
        elif inspect.isdatadescriptor(member) and name not in ("__dict__", "__weakref__"):
            yield Call(cls, name, "get", ())
            value = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
            yield Call(cls, name, "set", (value,))
        elif callable(member):
            yield Call(cls, name, "method", _parameters(member, skip=1))


def function_call(function, **variant):
    return Call(None, function.__name__, "function", _parameters(function), function, variant)


@cache
def public_calls():
    found = [getattr(m, name) for m in (cm, cm.data, cm.testing) for name in m.__all__]
    calls = []
    for each in [*found, Prefetcher, StatefulPrefetcher, Subset, type(cm.pinned_pool())]:
        if isinstance(each, type):
            if hasattr(each, "close") and each.__name__ not in SPECIMENS:
                raise LookupError(f"add a way to make a {each.__name__} to SPECIMENS")
            calls += _calls_of(each)
        elif callable(each):
            calls.append(function_call(each))
    calls += [call._replace(variant=each) for call in calls for each in VARIANTS.get(str(call), ())]
    # Users never call the constructor of a class that is not exported.
    return [c for c in calls if c.owner in (None, *found) or c.name not in ("", "__init__")]


class _Awaiting(NamedTuple):
    steps: Generator

    def __await__(self):
        return self.steps


def follow_up(call, result, fixed):
    """Do what a result is for, since much of a call's work may be left until then."""
    if call.name == "detach":
        fixed.loose.append(result)
    elif call.name == "__await__":
        asyncio.run(asyncio.wait_for(_Awaiting(result), 60))
    elif isinstance(result, contextlib.ContextDecorator):
        with result:
            pass
    elif isinstance(result, Future):
        result.result(60)
    elif isinstance(result, Iterator | cm.data.Loader | Prefetcher):
        list(islice(result, 2))
    elif isinstance(result, cm.data.Mix | cm.data.Packed | cm.data.Padded | Subset):
        with contextlib.suppress(TypeError):  # a subset of documents makes no batches
            list(islice(cm.data.Loader(result, 2), 2))
    elif type(result).__name__ in SPECIMENS:
        repr(result)


def complaint(error):
    """What is wrong with an exception, or None if a user could be expected to act on it."""
    text = str(error)
    if isinstance(error, AttributeError):
        fine = re.search("not writable|no setter|can't set|cannot assign|only a mapped", text)
    else:
        kinds = TypeError, ValueError, RuntimeError, OSError, MemoryError, IndexError, KeyError
        kinds += BufferError, OverflowError, ImportError, StopIteration
        fine = isinstance(error, kinds) and not isinstance(error, RecursionError)
    return None if fine else f"{type(error).__name__}: {text[:200]}"


def holdings(fixed):
    """What must be the same again once every object is gone."""
    for _ in range(3):
        gc.collect()
        for ordinal in (0, 1):
            cm.Device(ordinal).synchronize()
    pools = [cm.get_pool(0), cm.get_pool(1), cm.pinned_pool(), fixed.driver_pool]
    for pool in pools:
        pool._audit()
        pool.trim_to(0)
    release_snapshots()
    drop_spares()
    handles = cm.testing.handles()
    # The copy engine pins staging buffers as it needs them, and each is a multiple of this.
    handles["pinned_bytes"] %= 2 * MIB
    del handles["registrations"]
    return {
        "blocks": sum(pool.stats().allocations for pool in pools),
        "descriptors": len(os.listdir("/proc/self/fd")),
        **handles,
    }

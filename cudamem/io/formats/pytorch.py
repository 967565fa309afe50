"""The files of torch.save, in the zip format and in the one before PyTorch 1.6.

PyTorch's restricted unpickler, the one behind `weights_only=True`, rebuilds the saved object. Here
it is given storages without memory, and each tensor is then traced to its storage's bytes.
"""

import io
import pickle
import reprlib
import struct
import textwrap
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import IO, Any, NamedTuple

from cudamem.io.arrays import native_dtype
from cudamem.io.formats.files import File, Stored
from cudamem.io.formats.zips import Archive, Window
from cudamem.io.trees import (
    MAX_DEPTH,
    MAX_VALUES,
    Reference,
    TreePath,
    is_container,
    is_plain,
    label,
    map_leaves,
)

LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"
_LEGACY_VERSION = 1001
_BYTE = native_dtype("uint8")
_LEGACY_COUNT = struct.Struct("<q")
_TUPLE_OPCODES = {pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3}
_NO_VALUES = "is sparse, nested, quantized, meta or of a class of its own"


class _Storage(NamedTuple):
    """What a pickle says of a storage."""

    key: str
    nbytes: int
    itemsize: int
    on_host: bool
    start: int
    """Of the part that the tensor uses. Only the old format has parts."""
    placeholder: Any


class _TupleLimits:
    """Reads for an unpickler, and measures each tuple that it has just made.

    Hashing a tuple, as a dict's key, recurses with no limit. A deep one would overflow the stack,
    and one that repeats its parts could take years.
    """

    def __init__(self, unpickler: Any) -> None:
        self._unpickler, self._read = weakref.proxy(unpickler), unpickler.read
        self._last = b""
        self._known: dict[int, tuple[int, int, object]] = {}  # depth, values, the tuple

    def read(self, nbytes: int) -> bytes:
        if self._last in _TUPLE_OPCODES:
            for made in self._unpickler.stack[-1:]:
                if type(made) is tuple and id(made) not in self._known:
                    self._measure(made)
        data: bytes = self._read(nbytes)
        self._last = data
        return data

    def _measure(self, made: tuple[Any, ...]) -> None:
        depth, values = 1, len(made)
        for item in made:
            if type(item) is tuple and (inner := self._known.get(id(item))):
                depth, values = max(depth, inner[0] + 1), values + inner[1]
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise ValueError(f"a tuple has over {MAX_DEPTH} levels or {MAX_VALUES:,} values")
        self._known[id(made)] = depth, values, made


class Tensors:
    """The object that torch.save wrote to `archive`, or in the old format, to the whole `file`.

    The `entries` of a flat dict of tensors have its keys, and any others have their paths.
    """

    def __init__(self, file: File, archive: Archive | None) -> None:
        self.file = file
        try:
            self._torch = import_module("torch")
        except ImportError as error:
            cause = f"{file.path} was written by torch.save, so reading it needs PyTorch"
            raise ImportError(cause, name="torch") from error
        self._storages: dict[int, _Storage] = {}
        self._big_endian = False
        self._bytes_of: Callable[[_Storage, str], Stored]
        root = self._read_legacy() if archive is None else self._read_archive(archive)
        self.is_one_tensor = isinstance(root, self._torch.Tensor)
        self.entries: dict[str, Any] = {}
        self._skeleton = None
        if self.is_one_tensor:
            self.entries[""] = root
        elif isinstance(root, Mapping) and all(
            isinstance(name, str) and isinstance(value, self._torch.Tensor)
            for name, value in root.items()
        ):
            self.entries.update(root)
        elif not is_container(root):
            raise file.error(f"it holds a {type(root).__name__}, not a tensor, a dict or a list")
        else:
            try:
                self._skeleton = map_leaves(root, self._refer)
            except (TypeError, ValueError) as error:
                raise file.error(str(error)) from None

    def skeleton(self) -> Any:
        """Return the structure of a nested object, or None."""
        return self._skeleton

    def tensor(self, name: str) -> Stored:
        """Return one tensor. Only here is it checked, so unreadable ones can be skipped."""
        tensor, what = self.entries[name], f"tensor {name!r}" if name else "the tensor"
        storage = self._storage_of(tensor)
        if storage is None:
            raise self.file.error(f"{what} {_NO_VALUES}; use torch.load, or leave it out")
        if tensor.is_conj() or tensor.is_neg():
            raise self.file.error(f"{what} is a lazily conjugated or negated view; use torch.load")
        try:
            dtype = native_dtype(str(tensor.dtype).removeprefix("torch."))
        except TypeError:
            raise self.file.error(f"{what} is {tensor.dtype}, which NumPy cannot hold") from None
        if self._big_endian and dtype.itemsize > 1:
            dtype = dtype.newbyteorder(">")
        size = dtype.itemsize
        strides = tuple(stride * size for stride in tensor.stride())
        offset = storage.start + tensor.storage_offset() * size
        return self.file.view(
            self._bytes_of(storage, what), dtype, tuple(tensor.shape), strides, offset, what
        )

    def _storage_of(self, tensor: Any) -> _Storage | None:
        torch = self._torch
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        return self._storages.get(tensor.untyped_storage()._cdata)

    def _refer(self, path: TreePath, leaf: object) -> object:
        if isinstance(leaf, self._torch.Tensor):
            name = label(path)
            self.entries[name] = leaf
            storage = self._storage_of(leaf)
            return Reference(name, "torch" if storage is not None and storage.on_host else "gpu")
        if not is_plain(leaf) and self._holds_tensors(leaf):
            kind = type(leaf).__name__
            raise ValueError(f"tree{label(path)} is a {kind} with tensors in it; use torch.load")
        return leaf

    def _holds_tensors(self, value: object) -> bool:
        torch, found = self._torch, []

        class Search(pickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                if isinstance(item, torch.Tensor) or torch.is_storage(item):
                    found.append(item)
                    return 0
                return None

        try:
            Search(io.BytesIO()).dump(value)
        except (pickle.PicklingError, RecursionError) as error:
            raise ValueError(f"a {type(value).__name__} in it is damaged: {error}") from None
        return bool(found)

    def _placeholder(self, identity: tuple[Any, ...]) -> Any:
        torch = self._torch
        _, kind, key, location, count, *part = identity
        if not isinstance(key, (str, int)):
            raise TypeError("a storage has no valid key")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        size = dtype.itemsize
        start = part[0][1] * size if part and part[0] is not None else 0
        empty = torch.UntypedStorage(count * size, device="meta")
        storage = _Storage(str(key), count * size, size, location == "cpu", int(start), empty)
        self._storages[empty._cdata] = storage
        return torch.storage.TypedStorage(wrap_storage=empty, dtype=dtype, _internal=True)

    def _unpickle(self, stream: IO[bytes]) -> Any:
        restricted = import_module("torch._weights_only_unpickler")
        unpickler = restricted.Unpickler(stream, encoding="utf-8")
        unpickler.persistent_load = self._placeholder
        unpickler.read = _TupleLimits(unpickler).read
        # PyTorch's next load would check the values of the sparse tensors that are left here.
        unchecked = self._torch._utils._sparse_tensors_to_validate
        before = len(unchecked)
        try:
            return unpickler.load()
        except OSError:
            raise
        except Exception as error:  # damage can show anywhere in the functions that rebuild tensors
            cause = textwrap.shorten(str(error)[:2000], 500) or type(error).__name__
            raise self.file.error(
                f"it is damaged, or holds more than tensors and plain values: {cause}"
            ) from None
        finally:
            del unchecked[before:]

    def _read_archive(self, archive: Archive) -> Any:
        file, folder = self.file, archive.torch_folder()
        if folder is None:
            raise file.error("this zip archive was not written by torch.save")
        if f"{folder}constants.pkl" in archive.members:
            raise file.error("this is a TorchScript program; save its state_dict() with torch.save")
        if f"{folder}byteorder" in archive.members:
            with archive.stream(f"{folder}byteorder") as stream:
                order = stream.read(16)
            if order not in (b"little", b"big"):
                raise file.error(f"its byte order {order!r} is unknown")
            self._big_endian = order == b"big"
        found: dict[str, Stored] = {}

        def bytes_of(storage: _Storage, what: str) -> Stored:
            name = f"{folder}data/{storage.key}"
            if name not in archive.members or archive.members[name].file_size != storage.nbytes:
                raise file.error(
                    f"{what} is damaged: no member {name!r} has {storage.nbytes} bytes"
                )
            if name not in found:
                offset = archive.offset(name)
                inflate = partial(archive.stream, name) if offset is None else None
                found[name] = Stored(_BYTE, (storage.nbytes,), offset or 0, inflate=inflate)
            return found[name]

        self._bytes_of = bytes_of
        with archive.stream(f"{folder}data.pkl") as stream:
            buffered = io.BufferedReader(stream)  # type: ignore[type-var]
            root = self._unpickle(buffered)
            buffered.read(1)  # the end is where the checksum is compared
        return root

    def _read_legacy(self) -> Any:
        """Five pickles: a magic number, a version, the machine, the object, the storages' keys."""
        file = self.file
        stream = io.BufferedReader(Window(file, 0, file.size))
        _, version = self._unpickle(stream), self._unpickle(stream)
        if type(version) is not int or version != _LEGACY_VERSION:
            raise file.error(f"torch.save's format version {reprlib.repr(version)} is unknown")
        _, root, keys = (self._unpickle(stream) for _ in range(3))
        storages = {storage.key: storage for storage in self._storages.values()}
        listed = type(keys) is list and all(isinstance(key, (str, int)) for key in keys)
        if not listed or sorted(map(str, keys)) != sorted(storages):
            raise file.error("it is damaged: its list of storages does not match its tensors")
        found, offset = {}, stream.tell()
        for storage in (storages[str(key)] for key in keys):  # each is a count, then the items
            (count,) = _LEGACY_COUNT.unpack(file.read(offset, _LEGACY_COUNT.size, "a storage"))
            if count * storage.itemsize != storage.nbytes:
                raise file.error(f"it is damaged: storage {storage.key} has the wrong size")
            offset += _LEGACY_COUNT.size
            found[storage.key] = file.check(Stored(_BYTE, (storage.nbytes,), offset), "a storage")
            offset += storage.nbytes
        self._bytes_of = lambda storage, what: found[storage.key]
        return root

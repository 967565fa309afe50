"""Plays another library at both ends of DLPack, with the structures written out in ctypes."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPIED = 1, 2
CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}

Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def _python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
_pointer = _python_api("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)
_rename = _python_api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, c_char_p)
capsule_name = _python_api("PyCapsule_GetName", c_char_p, ctypes.py_object)

# A capsule does not copy its name, so these must last.
_NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
_USED = {kind: b"used_" + name for kind, name in _NAMES.items()}
_lent = {}


@Deleter
def _give_back(address):
    _lent.pop(address)[0].deletions += 1


class Producer:
    """Offers the memory at an address, and records what is asked of it and given back.

    Its capsules have no destructor, since a Python one could not run while an exception is
    unwinding. `unconsumed` counts those whose destructor would have called the deleter.
    """

    def __init__(self, data, shape, *, code=1, bits=8, keep=None, **fields):
        self.version, self.flags = fields.pop("version", (1, 0)), fields.pop("flags", 0)
        self.has_deleter = fields.pop("has_deleter", True)
        self.keep, self.streams, self.capsules, self.deletions = keep, [], [], 0
        fields = {"device": (CUDA, 0), "ndim": len(shape), "lanes": 1, "shape": shape, **fields}
        for name in {"shape", "strides"} & set(fields):
            fields[name] = (c_int64 * len(fields[name]))(*fields[name])
        self.tensor = Tensor(data=data, code=code, bits=bits, **fields)

    @classmethod
    def over(cls, buf, **fields):
        """One that shares a buffer's memory without cudamem's knowing."""
        code, bits = CODES[buf.dtype.kind], 8 * buf.dtype.itemsize
        return cls(buf.ptr, buf.shape, code=code, bits=bits, keep=buf, **fields)

    @property
    def unconsumed(self):
        return sum(capsule_name(capsule) in _NAMES.values() for capsule, _ in self.capsules)

    def __dlpack_device__(self):
        return tuple(self.tensor.device)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.streams.append(stream)
        if max_version is None or self.version is None:
            managed = Legacy(tensor=self.tensor)
        else:
            managed = Versioned(version=self.version, flags=self.flags, tensor=self.tensor)
        if self.has_deleter:
            managed.deleter = _give_back
            _lent[ctypes.addressof(managed)] = self, managed
        capsule = _new_capsule(ctypes.addressof(managed), _NAMES[type(managed)], None)
        self.capsules.append((capsule, managed))
        return capsule

    def drop_unconsumed(self):
        """Do what the destructors of the capsules that nobody took would."""
        for capsule, managed in self.capsules:
            if capsule_name(capsule) in _NAMES.values():
                Consumed(capsule).delete()
                assert ctypes.addressof(managed) not in _lent


class Consumed:
    """A capsule's tensor, which is ours until `delete`."""

    def __init__(self, capsule):
        name = capsule_name(capsule)
        kind = {name: kind for kind, name in _NAMES.items()}[name]
        self.managed = kind.from_address(_pointer(capsule, name))
        _rename(capsule, _USED[kind])
        tensor = self.managed.tensor
        self.ptr, self.byte_offset = tensor.data, tensor.byte_offset
        self.device, self.dtype = tuple(tensor.device), (tensor.code, tensor.bits, tensor.lanes)
        self.shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
        self.strides = tuple(tensor.strides[: len(self.shape)]) if tensor.strides else None
        self.version = tuple(self.managed.version) if kind is Versioned else None
        self.flags = self.managed.flags if kind is Versioned else None

    def delete(self):
        """Call the deleter, without the GIL."""
        self.managed.deleter(ctypes.addressof(self.managed))

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.delete()

"""The table in torch_shim/support.h, through ctypes."""

from bisect import bisect_left, bisect_right
from ctypes import CFUNCTYPE, Structure, byref, c_bool, c_int, c_size_t, c_uint64, c_void_p

from cudamem.adapters.client import API_ADDRESS, client
from cudamem.adapters.torch_support import SUPPORT_ADDRESS

Visitor = CFUNCTYPE(None, c_void_p, c_int, c_uint64, c_uint64, c_bool)


class HeldPool(Structure):
    _fields_ = (("arena", c_void_p), ("backing", c_int), ("scoped", c_bool))


class PinnedBlock(Structure):
    _fields_ = (("ptr", c_void_p), ("arena", c_void_p), ("block", c_void_p))


class DeviceStream(Structure):
    _fields_ = (("device", c_int), ("handle", c_void_p))


class Support(Structure):
    _fields_ = (
        ("reserved", CFUNCTYPE(None, c_int, c_void_p, c_void_p)),
        ("list_ranges", CFUNCTYPE(None, c_int, Visitor, c_void_p)),
        ("watch_ranges", CFUNCTYPE(None, Visitor)),
        ("notice_stream", CFUNCTYPE(None, c_void_p, c_int, c_void_p)),
        ("record_stream", CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_void_p)),
        ("hold_pool", CFUNCTYPE(HeldPool, c_void_p, c_int)),
        ("drop_pool", CFUNCTYPE(None, HeldPool)),
        ("allocate_segment", CFUNCTYPE(c_int, c_void_p, HeldPool, c_void_p, c_size_t, c_bool)),
        ("count_foreign", CFUNCTYPE(c_bool, HeldPool, c_size_t)),
        ("uncount_foreign", CFUNCTYPE(None, HeldPool, c_size_t)),
        ("allocate_pinned", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int)),
        ("free_pinned", CFUNCTYPE(None, c_void_p, PinnedBlock, c_void_p, c_size_t)),
        ("trim_pinned", CFUNCTYPE(c_int)),
        ("pinned_reserved", CFUNCTYPE(c_uint64)),
        ("advise_new_memory", c_void_p),
        ("count_routed", c_void_p),
        ("is_asleep", CFUNCTYPE(c_bool, HeldPool)),
        ("release_cache", CFUNCTYPE(c_int, c_int, c_uint64)),
    )


_COPY = c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int, c_void_p


class Api(Structure):
    _fields_ = (
        ("version", c_int),
        ("open_client", c_void_p),
        ("allocate", c_void_p),
        ("free", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("unused", c_void_p * 5),
        ("upload", CFUNCTYPE(*_COPY, c_int)),
        ("download", CFUNCTYPE(*_COPY)),
    )


MAY_WAIT, SYNCHRONOUS, NEVER_WAIT, DECLINED = 0, 1, 2, 801
api = Api.from_address(API_ADDRESS)
support = Support.from_address(SUPPORT_ADDRESS)


class Library:
    """A bound client, and the calls that give their answers through pointers."""

    def __init__(self, name, flags=0):
        self.client = client(name, flags)
        self.client.bind()
        self.address = self.client.address

    def reserved(self):
        current, high = c_uint64(), c_uint64()
        support.reserved(0, byref(current), byref(high))
        return current.value, high.value

    def allocate_segment(self, pool, nbytes, fixed=False):
        ptr = c_uint64()
        return support.allocate_segment(self.address, pool, byref(ptr), nbytes, fixed), ptr.value

    def upload(self, address, array, stream=0, waiting=MAY_WAIT):
        source = array.ctypes.data
        return api.upload(self.address, address, source, array.nbytes, 0, stream, waiting)

    def download(self, array, address, stream=0):
        return api.download(self.address, array.ctypes.data, address, array.nbytes, 0, stream)

    def allocate_pinned(self, nbytes, device=0):
        block = PinnedBlock()
        return support.allocate_pinned(self.address, byref(block), nbytes, device), block

    def free_pinned(self, block, *streams):
        users = (DeviceStream * len(streams))(*((0, stream) for stream in streams))
        support.free_pinned(self.address, block, users, len(streams))

    def free(self, ptr):
        return api.free(self.address, ptr)


class Ranges:
    """Device 0's addresses that have memory, according to what `visitor` was told."""

    def __init__(self):
        self.edges = []  # sorted; memory starts at the even ones, and ends at the odd
        self.mistakes = []  # an exception could not pass through the caller
        self.visitor = Visitor(self._visit)

    @classmethod
    def listed(cls):
        ranges = cls()
        support.list_ranges(0, ranges.visitor, None)
        return ranges

    def _is_all(self, address, size, mapped):
        index = bisect_right(self.edges, address)
        return index % 2 == mapped and index == bisect_left(self.edges, address + size)

    def _visit(self, argument, device, address, size, mapped):
        if device == 0:
            if not self._is_all(address, size, not mapped):
                self.mistakes.append((address, size, mapped))
            self.edges = sorted({*self.edges} ^ {address, address + size})

    def covers(self, address, size):
        return self._is_all(address, size, True)

    @property
    def nbytes(self):
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __eq__(self, other):
        return self.edges == other.edges and not self.mistakes + other.mistakes

    def __repr__(self):
        return f"Ranges({[hex(edge) for edge in self.edges]}, mistakes={self.mistakes})"

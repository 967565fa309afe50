"""The compiled part of the Numba plugin: an array's memory in one object, with no `__init__`."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uint64_t

from cudamem.adapters.client cimport Client, ClientMemory


@cython.no_gc_clear
cdef class Memory(ClientMemory):
    """An ClientMemory with the attributes that Numba's MemoryPointer would store."""

    cdef public object context
    cdef object _address

    @property
    def device_pointer(self):
        """The address, as the subclass's `address_type`."""
        if self._address is None:
            self._address = self.address_type(self.ptr)
        return self._address

    @property
    def handle(self):
        """The same as `device_pointer`."""
        return self.device_pointer

    @property
    def _cuda_memsize_(self):
        return self.size


@cython.final
cdef class Lender:
    """Makes instances of `kind`, a subclass of Memory, for one of Numba's contexts."""

    cdef Client client
    cdef int device
    cdef object context
    cdef object kind

    def __cinit__(self, Client client not None, int device, context, kind):
        if not issubclass(kind, Memory):
            raise TypeError(f"{kind} is not a subclass of Memory")
        self.client, self.device, self.context, self.kind = client, device, context, kind

    def lend(self, uint64_t size):
        """Return `size` bytes that any stream may use."""
        cdef tuple empty = ()
        cdef Memory memory = <Memory>(<PyTypeObject*>self.kind).tp_new(
            <type>self.kind, <PyObject*>empty, NULL)
        self.client.allocate_into(memory, max(size, <uint64_t>1), self.device, NULL)
        memory.size = size
        memory.context = self.context
        return memory

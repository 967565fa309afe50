"""What a pool's `debug=True` adds: poison, guard bytes, and where each buffer was made."""

cimport cython

from cudamem.driver.cuda cimport CUDA_SUCCESS, CUresult, CUstream
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu
from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.runtime.sync.registry cimport enter_context, enter_relaxed

import os
import sys

from cudamem.runtime.options import format_size


cdef enum:
    NEW_BYTE = 0xCD
    FREED_BYTE = 0xDD
    GUARD_BYTE = 0xFD

cdef str _PACKAGE = os.path.dirname(sys.modules["cudamem"].__file__) + os.sep


cdef str _caller():
    try:
        frame = sys._getframe(0)
    except ValueError:
        return "native code"
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


cdef CUresult _guard(uint64_t address, uint64_t nbytes, CUstream stream) noexcept nogil:
    cdef CUresult status = cu.cuMemsetD8Async(address - GUARD, GUARD_BYTE, GUARD, stream)
    status = status or cu.cuMemsetD8Async(address, NEW_BYTE, nbytes, stream)
    return status or cu.cuMemsetD8Async(address + nbytes, GUARD_BYTE, GUARD, stream)


@cython.final
@cython.no_gc
cdef class Debugger:
    """The live buffers of one pool. Each lies between two guards of GUARD bytes."""

    def __init__(self, Stream stream not None):
        cdef RuntimeLock _runtime = lock_runtime()
        self.stream = stream
        self.live = {}

    cdef int prepare(self, uint64_t address, uint64_t nbytes, Stream stream) except -1:
        cdef ContextGuard entered
        cdef CUresult status
        with nogil:
            entered = enter_context(stream._device.context)
            status = entered.status or _guard(address, nbytes, stream._handle)
        return check(status, "poisoning new memory")

    cdef int add(self, uint64_t address, uint64_t nbytes, Stream stream, bint guarded) except -1:
        if guarded:
            self.prepare(address, nbytes, stream)
        self.live[address] = (nbytes, _caller(), guarded)
        return 0

    cdef int rearm(self) except -1:
        """Poison every live buffer anew, after a sleep that lost the contents."""
        for address, (nbytes, _, _) in list(self.live.items()):
            self.prepare(address, nbytes, self.stream)
        self.stream.synchronize()
        return 0

    cdef str inspect(self, uint64_t address, bint freeing):
        """Say how a buffer's guards are damaged, if they are. Its work must be over."""
        cdef unsigned char[2 * GUARD] guards
        cdef CUstream stream = self.stream._handle
        cdef ContextGuard entered
        cdef CUresult status, waited
        size, origin, guarded = self.live.pop(address) if freeing else self.live[address]
        cdef uint64_t nbytes = size
        with nogil:
            entered = enter_relaxed(self.stream._device.context)
            status = entered.status or cu.cuMemcpyDtoHAsync(guards, address - GUARD, GUARD, stream)
            status = (status
                      or cu.cuMemcpyDtoHAsync(guards + <int>GUARD, address + nbytes, GUARD, stream))
            if status == CUDA_SUCCESS and freeing:
                status = cu.cuMemsetD8Async(address - GUARD, FREED_BYTE, nbytes + 2 * GUARD, stream)
            waited = cu.cuStreamSynchronize(stream)
        check(status or waited, "checking a buffer's guards")

        found, intact = (<char*>guards)[:2 * GUARD], bytes([GUARD_BYTE])
        before, after = len(found[:GUARD].lstrip(intact)), len(found[GUARD:].rstrip(intact))
        faults = ([f"up to {before} bytes before the start"] * (before > 0)
                  + [f"up to {after} bytes past the end"] * (after > 0))
        if not (guarded and faults):
            return None
        return (f"something wrote {' and '.join(faults)} of the buffer of {format_size(nbytes)} "
                f"at {address:#x}, made at {origin}")

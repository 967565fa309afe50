"""Page-locking host memory, for the pinned pool and the staging buffers."""

from posix.mman cimport (
    MADV_DONTFORK,
    MADV_HUGEPAGE,
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    madvise,
    mmap,
    munmap,
)

from libcpp.atomic cimport atomic

from cudamem.driver.cuda cimport (
    CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport cu
from cudamem.runtime.sync.registry cimport enter_relaxed
from cudamem.runtime.threads cimport run_shared
from cudamem.runtime.units cimport HUGE_PAGE, SMALL_PAGE, round_up


cdef extern from "<sys/syscall.h>" nogil:
    const long SYS_mbind

cdef extern from "<unistd.h>" nogil:
    long syscall(long number, ...)

cdef enum:
    MPOL_PREFERRED = 1

cdef cppclass Touching:
    char* base
    uint64_t size
    atomic[uint64_t] claimed


cdef void _touch(void* argument) noexcept nogil:
    cdef Touching* job = <Touching*>argument
    cdef uint64_t start, offset
    while True:
        start = offset = job.claimed.fetch_add(HUGE_PAGE)
        if start >= job.size:
            return
        while offset < min(start + HUGE_PAGE, job.size):
            job.base[offset] = 0
            offset += SMALL_PAGE


cdef char* _map_huge(uint64_t size, int numa_node, OnFork on_fork) noexcept nogil:
    cdef unsigned long nodes
    cdef int flags = (MAP_SHARED if on_fork == SHARED else MAP_PRIVATE) | MAP_ANONYMOUS
    cdef char* raw = <char*>mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, flags, -1, 0)
    if <void*>raw == MAP_FAILED:
        return NULL
    cdef char* base = <char*>round_up(<uint64_t>raw, HUGE_PAGE)
    if base != raw:
        munmap(raw, base - raw)
    munmap(base + size, HUGE_PAGE - (base - raw))
    if on_fork == ABSENT:
        madvise(base, size, MADV_DONTFORK)
    # Both are only advice: without them the memory is slower to pin or to reach, no more.
    madvise(base, size, MADV_HUGEPAGE)
    if 0 <= numa_node < 64:
        nodes = 1UL << numa_node
        syscall(SYS_mbind, base, size, <long>MPOL_PREFERRED, &nodes, 65L, 0L)
    return base


cdef CUresult register_memory(Context* context, char* base, uint64_t size) noexcept nogil:
    cdef ContextGuard entered = enter_relaxed(context)
    return entered.status or cu.cuMemHostRegister(
        base, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)


cdef CUresult pin_memory(
    Context* context, uint64_t size, OnFork on_fork, uint64_t* address
) noexcept nogil:
    """Get pinned memory that every context can use. `size` is a multiple of 4096.

    The driver's own call faults in small pages on one thread. Huge pages that several threads
    have touched already leave it almost nothing to do.
    """
    cdef Touching job
    job.base = _map_huge(size, context.numa_node, on_fork)
    if job.base == NULL:
        return CUDA_ERROR_OUT_OF_MEMORY
    job.size = size
    job.claimed.store(0)
    run_shared(_touch, &job, <int>min(size // HUGE_PAGE, <uint64_t>64))
    cdef CUresult status = register_memory(context, job.base, size)
    if status == CUDA_SUCCESS:
        address[0] = <uint64_t>job.base
    else:
        munmap(job.base, size)
    return status

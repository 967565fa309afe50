from posix.resource cimport RLIM_INFINITY, RLIMIT_AS, getrlimit, rlimit
from posix.unistd cimport _SC_PAGESIZE, sysconf

from libc.stdint cimport UINT64_MAX, uint64_t
from libc.stdio cimport FILE, fclose, fopen, fscanf


cdef inline uint64_t spare_addresses() noexcept nogil:
    """How many bytes of address space `ulimit -v` still allows the process; UINT64_MAX for any."""
    cdef rlimit limit
    cdef unsigned long long pages = 0
    if getrlimit(RLIMIT_AS, &limit) != 0 or limit.rlim_cur == RLIM_INFINITY:
        return UINT64_MAX
    cdef FILE* file = fopen("/proc/self/statm", "re")
    if file != NULL:
        if fscanf(file, "%llu", &pages) != 1:
            pages = 0
        fclose(file)
    cdef uint64_t allowed = limit.rlim_cur, used = pages * sysconf(_SC_PAGESIZE)
    return allowed - min(used, allowed)

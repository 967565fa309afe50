"""Reading past the page cache, with O_DIRECT, and telling when that is the quicker way."""

from posix.fcntl cimport F_GETFL, F_SETFL, O_DIRECT, fcntl
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mincore, mmap, munmap
from posix.uio cimport iovec
from posix.unistd cimport pread

from libc.errno cimport EAGAIN, EINTR, EINVAL, errno

from cudamem.runtime.units cimport round_up
from cudamem.transfer.files cimport CUT_SHORT


cdef extern from "<sys/uio.h>" nogil:
    const int RWF_NOWAIT
    Py_ssize_t preadv2(int descriptor, const iovec*, int count, long offset, int flags)

cdef enum:
    LARGEST_PAGE = 64 << 10

cdef uint64_t PAST_ANY_END = <uint64_t>1 << 50


cdef bint _seems_resident(int descriptor, uint64_t offset) noexcept nogil:
    """True also where the system does not say."""
    cdef unsigned char resident = 1
    cdef void* page = mmap(NULL, 1, PROT_READ, MAP_SHARED, descriptor,
                           offset - offset % LARGEST_PAGE)
    if page != MAP_FAILED:
        mincore(page, 1, &resident)
        munmap(page, 1)
    return resident & 1


cdef bint is_uncached(int descriptor, uint64_t offset) noexcept nogil:
    """Whether a byte of a file is known to be missing from the page cache."""
    cdef char byte
    cdef iovec target
    if not _seems_resident(descriptor, offset):
        return True
    if not _seems_resident(descriptor, PAST_ANY_END):
        return False
    # Linux calls every page resident in a file that the user may not write to. This second way
    # is not the first because it starts to read ahead, and few file systems have it.
    target.iov_base, target.iov_len = &byte, 1
    return preadv2(descriptor, &target, 1, offset, RWF_NOWAIT) < 0 and errno == EAGAIN


cdef bint set_direct(int descriptor, bint direct) noexcept nogil:
    """Switch O_DIRECT on or off, and return whether the file system took that."""
    cdef int flags = fcntl(descriptor, F_GETFL)
    return flags >= 0 and fcntl(
        descriptor, F_SETFL, flags | O_DIRECT if direct else flags & ~O_DIRECT) == 0


cdef int move_window(
    Window* window, int descriptor, uint64_t offset, uint64_t reach
) noexcept nogil:
    """Read the byte at `offset`, and as far towards `reach` as fits. Returns a reader's outcome."""
    cdef bint refused = False
    cdef Py_ssize_t count
    window.start = window.end = offset - offset % DISK_BLOCK
    reach = min(round_up(reach, DISK_BLOCK), window.start + WINDOW)
    while window.end <= offset:
        count = pread(descriptor, window.memory + (window.end - window.start), reach - window.end,
                      window.end)
        if count > 0:
            window.end += count
        elif count == 0:
            return CUT_SHORT
        elif errno == EINVAL and not refused:  # it took the flag, but wants larger blocks
            refused = True
            set_direct(descriptor, False)
        elif errno != EINTR:
            return errno
    return 0

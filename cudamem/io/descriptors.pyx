"""A loader's files, within the process's limits: kept open, mapped, or opened for each read."""

from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDONLY, open as open_path
from posix.mman cimport MADV_WILLNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap
from posix.stat cimport fstat, stat, struct_stat
from posix.unistd cimport close

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno

from cudamem.driver.runtime_lock cimport RuntimeLock, lock_runtime
from cudamem.transfer.files cimport CUT_SHORT, MODIFIED, REPLACED, read_exactly, reading_error

import os
import resource

from cudamem.runtime.host import descriptors_are_scarce


cdef extern from "<fcntl.h>" nogil:
    enum: POSIX_FADV_WILLNEED
    int posix_fadvise(int descriptor, int64_t offset, int64_t nbytes, int advice)

cdef enum:
    MAX_MAPPED = 16384  # a quarter of the mappings that Linux allows by default
    # Linux cuts a request to the device's limit, which is seldom less than this. So a range is
    # asked for whole, and then in steps, which cost little where the first request was enough.
    REQUEST_STEP = 128 << 10

cdef uint64_t _PAGE = resource.getpagesize()

# These count for all loaders.
cdef Py_ssize_t _kept_open = 0, _mapped = 0


cdef inline bint _is_unmodified(File* file, struct_stat* found) noexcept nogil:
    return (<uint64_t>found.st_size == file.first_size
            and found.st_mtim.tv_sec * 1_000_000_000 + found.st_mtim.tv_nsec == file.modified_ns)


cdef inline bint _is_same(File* file, struct_stat* found) noexcept nogil:
    return (found.st_dev == file.device and found.st_ino == file.inode) or (
        file.settled and _is_unmodified(file, found))


cdef int _open(File* file, int* descriptor, struct_stat* found) noexcept nogil:
    cdef int outcome = 0
    descriptor[0] = open_path(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
    if descriptor[0] < 0:
        return errno
    if fstat(descriptor[0], found) != 0:
        outcome = errno
    elif file.identified and not _is_same(file, found):
        outcome = REPLACED
    if outcome:
        close(descriptor[0])
        descriptor[0] = -1
    return outcome


cdef int read_file(File* file, uint64_t offset, uint64_t nbytes, char* target) noexcept nogil:
    cdef struct_stat found
    cdef int descriptor = file.descriptor
    cdef int outcome = 0 if descriptor >= 0 else _open(file, &descriptor, &found)
    if outcome == 0:
        outcome = read_exactly(descriptor, offset, nbytes, target)
    if descriptor != file.descriptor:
        close(descriptor)
    return outcome


cdef void request_file(File* file, uint64_t offset, uint64_t nbytes) noexcept nogil:
    """Have the kernel start reading into its cache. Any error is left for `read_file` to meet."""
    cdef struct_stat found
    cdef int descriptor = file.descriptor
    cdef uint64_t done = 0, step = nbytes
    if descriptor < 0 and _open(file, &descriptor, &found) != 0:
        return
    while done < nbytes:
        posix_fadvise(descriptor, offset + done, step, POSIX_FADV_WILLNEED)
        done += REQUEST_STEP
        step = min(nbytes - done, <uint64_t>REQUEST_STEP)
    if descriptor != file.descriptor:
        close(descriptor)


cdef void request_memory(char* start, uint64_t nbytes) noexcept nogil:
    """Like `request_file`, for part of a memory map."""
    cdef uint64_t lead = <uint64_t>start % _PAGE, done = 0, step = lead + nbytes
    while done < lead + nbytes:
        madvise(start - lead + done, step, MADV_WILLNEED)
        done += REQUEST_STEP
        step = min(lead + nbytes - done, <uint64_t>REQUEST_STEP)


cdef bint has_shrunk(File* file) noexcept nogil:
    cdef struct_stat found
    return (stat(file.path, &found) == 0 and _is_same(file, &found)
            and <uint64_t>found.st_size < file.size)


cdef int find_change(File* file) noexcept nogil:
    """A reader's outcome, if the file has been written to. Deleting or replacing it is no harm."""
    cdef struct_stat found
    cdef bint held = file.descriptor >= 0
    if (fstat(file.descriptor, &found) if held else stat(file.path, &found)) != 0:
        return 0
    if _is_unmodified(file, &found) or not (held or _is_same(file, &found)):
        return 0
    return CUT_SHORT if <uint64_t>found.st_size < file.first_size else MODIFIED


cdef inline void _remember(File* file, struct_stat* found) noexcept nogil:
    file.device, file.inode, file.size = found.st_dev, found.st_ino, found.st_size


@cython.final
cdef class OpenFile:
    """The file at `path`, which must still be the one with this Identity."""

    def __cinit__(self, path, identity):
        cdef RuntimeLock _runtime = lock_runtime()
        self.file.descriptor = -1
        self.path = os.fsencode(path)
        self.file.path = self.path
        if identity is not None:
            self.file.identified = True
            self.file.device, self.file.inode = identity.device, identity.inode
            self.file.first_size, self.file.modified_ns = identity.size, identity.modified_ns
            self.file.settled = identity.settled

    def __dealloc__(self):
        global _kept_open, _mapped
        cdef RuntimeLock _runtime = lock_runtime()
        if self.file.descriptor >= 0:
            close(self.file.descriptor)
            _kept_open -= 1
        if self.mapping != NULL:
            munmap(self.mapping, self.file.size)
            _mapped -= 1

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef RuntimeLock _runtime = lock_runtime()
        PyBuffer_FillInfo(view, self, self.mapping, self.file.size if self.mapping else 0, 1, flags)

    cdef int keep_open(self, bint shuffled) except -1:
        """Hold a descriptor, unless loaders have a quarter of the process's or few are left."""
        global _kept_open
        cdef struct_stat found
        cdef int outcome
        if self.file.descriptor >= 0 or (
                0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 4 * _kept_open):
            return 0
        with nogil:
            outcome = _open(&self.file, &self.file.descriptor, &found)
        if outcome:
            raise reading_error(outcome, os.fsdecode(self.path))
        if descriptors_are_scarce(self.file.descriptor):
            close(self.file.descriptor)
            self.file.descriptor = -1
            return 0
        _kept_open += 1
        if shuffled:  # reading ahead would mostly fetch rows that are not wanted yet
            os.posix_fadvise(self.file.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return 0

    cdef int map_from(self, int descriptor) noexcept:
        """Make the file this object's buffer, which holds no descriptor. Gives errno or 0."""
        global _mapped
        cdef struct_stat found
        cdef void* mapping = MAP_FAILED
        cdef int error
        with nogil:
            if fstat(descriptor, &found) == 0:
                mapping = mmap(NULL, found.st_size, PROT_READ, MAP_SHARED, descriptor, 0)
            error = errno
        if mapping == MAP_FAILED:
            return error
        self.mapping = mapping
        _remember(&self.file, &found)
        _mapped += 1
        return 0

    cdef int map(self) except -1:
        """Map the file where that is only quicker. The buffer stays empty if it cannot be."""
        cdef struct_stat found
        cdef int descriptor, outcome
        if self.mapping != NULL or _mapped >= MAX_MAPPED:
            return 0
        with nogil:
            outcome = _open(&self.file, &descriptor, &found)
        if outcome:
            raise reading_error(outcome, os.fsdecode(self.path))
        self.map_from(descriptor)
        close(descriptor)
        return 0

    cdef void note_size(self) noexcept:
        """For a file that someone else has mapped."""
        cdef struct_stat found
        if stat(self.file.path, &found) == 0:
            _remember(&self.file, &found)


def map_whole(path, int descriptor):
    """Return a read-only buffer of an open file. Unlike Python's mmap, it holds no descriptor."""
    cdef RuntimeLock _runtime = lock_runtime()
    cdef OpenFile opened = OpenFile(path, None)
    if error := opened.map_from(descriptor):
        raise reading_error(error, path)
    return opened

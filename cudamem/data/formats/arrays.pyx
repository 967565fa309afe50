"""The buffers' own rules for dtypes, shapes and host memory, for the Python modules here."""

from libc.stdint cimport uint64_t

from cudamem.buffers.host cimport HostSide, host_array, host_side, is_gpu_array
from cudamem.buffers.items cimport item_type, parse_shape
from cudamem.buffers.operation cimport host_access
from cudamem.driver.loader cimport loaded

from cudamem.buffers.tensors import untracked


def native_dtype(spec):
    """Return the dtype that a buffer of `spec` has, or raise TypeError if there can be none."""
    return item_type(spec).dtype


def checked_shape(shape, dtype):
    """Return `shape` as a tuple, or raise if no buffer of `dtype` can have it."""
    cdef uint64_t nbytes, itemsize = item_type(dtype).size
    dims = parse_shape(shape, itemsize, &nbytes)
    return (nbytes // itemsize,) if dims is None else dims


def on_gpu(source):
    """Return whether `source` is a GPU array, of any library."""
    return is_gpu_array(source)


def host_view(source):
    """Return a NumPy view of `source`, or None if it is not host memory."""
    return host_array(untracked(source))


def byte_bounds(array):
    """Return the address of a NumPy array's lowest byte, and the one after its highest."""
    cdef HostSide host = host_side(array)
    return host.layout.low, host.layout.high


def await_downloads(array):
    """Wait for the queued copies into a NumPy array, before the host reads it."""
    if loaded and array.size:
        host_access(host_side(array).range(False))

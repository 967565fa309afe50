# cython: freethreading_compatible=True
"""capi.pxd as an extension module uses it: the functions of from_c.c, each without the GIL."""

from libc.stdint cimport uint64_t, uintptr_t

from cudamem.capi cimport (
    CUDAMEM_API_VERSION,
    cudamem_api,
    cudamem_client,
    cudamem_import,
    cudamem_stats,
)

cdef const cudamem_api* api = cudamem_import()
versions = (api.version, CUDAMEM_API_VERSION)


def open_client(str owner, unsigned flags=0):
    return <uintptr_t>api.open_client(owner.encode(), flags)


def allocate(uintptr_t client, size_t nbytes, uintptr_t stream=0, int device=-1):
    cdef void* ptr = NULL
    with nogil:
        status = api.allocate(<cudamem_client*>client, &ptr, nbytes, device, <void*>stream)
    return status, <uintptr_t>ptr


def free(uintptr_t client, uintptr_t ptr):
    with nogil:
        status = api.free(<cudamem_client*>client, <void*>ptr)
    return status


def record_stream(uintptr_t client, uintptr_t ptr, uintptr_t stream):
    with nogil:
        status = api.record_stream(<cudamem_client*>client, <void*>ptr, <void*>stream)
    return status


def stats(uintptr_t client, int device=-1):
    cdef cudamem_stats found = cudamem_stats(0, 0, 0, 0, 0, 0, 0, 0, 0)
    with nogil:
        status = api.stats(<cudamem_client*>client, device, &found)
    return status, found


def reset_peaks(uintptr_t client, int device=-1):
    with nogil:
        status = api.reset_peaks(<cudamem_client*>client, device)
    return status


def set_limit(uintptr_t client, uint64_t nbytes, int device=-1):
    with nogil:
        status = api.set_limit(<cudamem_client*>client, device, nbytes)
    return status


def trim(uintptr_t client, int device=-1):
    with nogil:
        status = api.trim(<cudamem_client*>client, device)
    return status

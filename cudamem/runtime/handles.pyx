"""Addresses and handles from the caller: reading them, and asking the driver where they lead."""

from cudamem.driver.cuda cimport (
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUpointer_attribute,
    CUresult,
)
from cudamem.driver.guards cimport ContextGuard
from cudamem.driver.loader cimport check, cu, require_driver
from cudamem.runtime.sync.registry cimport enter_context

from cudamem.runtime.options import parse_integer


cdef str cuda_python_type(object value):
    """The name of `value`'s type if it is one of cuda-python's handles, else None."""
    if type(value).__module__.startswith("cuda.") and hasattr(value, "getPtr"):
        return type(value).__name__
    return None


cdef uintptr_t parse_handle(object handle, str name, str kind) except? 0:
    """An address or handle given as an integer, or as cuda-python's type called `kind`."""
    if type(handle) is not int:
        given = cuda_python_type(handle)
        if given is not None:
            if given not in (kind, f"cuda{kind[2:].title()}_t"):  # the runtime API's twin
                raise TypeError(f"{name} must be a {kind}, not a {given}")
            handle = int(handle)
        elif isinstance(handle, bool):
            raise TypeError(f"{name} must be an integer, not bool")
        else:
            handle = parse_integer(handle, name)
    if not 0 <= handle <= <uintptr_t>-1:
        raise ValueError(f"{name} must be between 0 and 2**64, not {handle}")
    return handle


cdef int device_of_pointer(uint64_t address) except -2:
    """The ordinal of the device that `address` belongs to; -1 if the driver does not know it."""
    cdef unsigned kind = 0
    cdef int ordinal = 0
    cdef CUpointer_attribute[2] asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                         CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef void* answers[2]
    answers[0], answers[1] = &kind, &ordinal
    require_driver()
    check(cu.cuPointerGetAttributes(2, asked, answers, address), "looking up an address")
    return ordinal if kind else -1


cdef int device_of_range(uint64_t address, uint64_t nbytes) except -2:
    """Like `device_of_pointer`, and -1 unless both ends agree."""
    cdef int ordinal = device_of_pointer(address)
    return ordinal if ordinal == device_of_pointer(address + nbytes - 1) else -1


cdef uint64_t address_in(Context* context, uint64_t address) except? 0:
    """Where a context's kernels find the memory at `address`; 0 if they cannot reach it."""
    cdef CUpointer_attribute asked = CU_POINTER_ATTRIBUTE_DEVICE_POINTER
    cdef uint64_t found = 0
    cdef void* answer = &found
    cdef ContextGuard entered = enter_context(context)
    cdef CUresult status = entered.status or cu.cuPointerGetAttributes(1, &asked, &answer, address)
    check(status, "looking up an address")
    return found

from libc.stdint cimport uint64_t

from cudamem.driver.cuda cimport CUmemoryPool
from cudamem.runtime.device cimport DeviceState

cdef DeviceState prepare_device(object device)
cdef tuple place_pool(object device, object location)
cdef uint64_t driver_limit(DeviceState device, object location, uint64_t limit) except? 0
cdef CUmemoryPool create_handle(
    DeviceState device, location, handle_type, usage, uint64_t limit) except NULL
cdef CUmemoryPool default_handle(DeviceState device) except NULL

from cudamem.memory.pool cimport MemPool
from cudamem.runtime.device cimport DeviceState


cdef MemPool current_pool(DeviceState device)
cdef MemPool pool_for_clients(DeviceState device)

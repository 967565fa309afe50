from cudamem.buffers.base cimport Buffer


cdef class DeviceBuffer(Buffer):
    pass

from cudamem.driver.cuda cimport CUresult
from cudamem.runtime.sync.registry cimport Context, Timeline


cdef struct StreamOptions:
    unsigned flags
    int priority

cdef CUresult open_stream(Context*, StreamOptions, Timeline** made) noexcept nogil
cdef void close_stream(Timeline*, StreamOptions) noexcept
cdef CUresult drop_spare_streams(Context*) noexcept nogil

# Scope guards, held as `cdef` locals. Each undoes its step when the function returns, the last
# declared first. Cython has no smaller scope, so a guard belongs in a short function. Assigning to
# one undoes its earlier step, after taking the new one.

from libc.stdint cimport uintptr_t
from libcpp.mutex cimport mutex

from cudamem.driver.cuda cimport (
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CUDA_SUCCESS,
    CUcontext,
    CUresult,
    CUstreamCaptureMode,
)
from cudamem.driver.loader cimport cu


cdef extern from "cudamem/light_lock.hpp" namespace "cudamem" nogil:
    cdef cppclass LightLock:
        bint try_lock()
        void lock()
        void unlock()


cdef extern from "cudamem/scope_guard.hpp" namespace "cudamem" nogil:
    cdef cppclass ScopeGuard:
        ScopeGuard()
        ScopeGuard(void (*undo)(void*) noexcept nogil, void* argument)
        bint active()
        void dismiss()
        void reset()

    cdef cppclass ContextGuard:
        ContextGuard()
        ContextGuard(CUresult status)
        ContextGuard(CUresult status, void (*pop)(void*) noexcept nogil)
        CUresult status  # success is 0, so `entered.status or call()` gives the first failure
        ScopeGuard capture_mode
        void reset()

    ScopeGuard locked(mutex&)
    ScopeGuard locked(LightLock&)
    ScopeGuard try_locked(mutex&)  # `active` says whether it got the lock
    ScopeGuard try_locked(LightLock&)
    ScopeGuard unlocked(mutex&)
    ScopeGuard unlocked(LightLock&)


cdef inline void _pop_context(void* unused) noexcept nogil:
    cdef CUcontext popped
    cu.cuCtxPopCurrent(&popped)


cdef inline ContextGuard push_context(CUcontext handle) noexcept nogil:
    cdef CUresult status = cu.cuCtxPushCurrent(handle)
    if status != CUDA_SUCCESS:
        return ContextGuard(status)
    return ContextGuard(status, _pop_context)


cdef inline void _restore_capture_mode(void* saved) noexcept nogil:
    cdef CUstreamCaptureMode mode = <CUstreamCaptureMode><uintptr_t>saved
    cu.cuThreadExchangeStreamCaptureMode(&mode)


cdef inline ScopeGuard relax_capture_mode() noexcept nogil:
    """Allow this thread the calls that would ruin somebody's capture."""
    cdef CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED
    cu.cuThreadExchangeStreamCaptureMode(&mode)
    return ScopeGuard(_restore_capture_mode, <void*><uintptr_t>mode)

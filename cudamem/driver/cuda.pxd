# Declarations against cuda.h. Nothing links to these: calls go through loader.pxd's table.

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "cuda.h" nogil:
    ctypedef unsigned long long CUdeviceptr
    ctypedef unsigned long long CUmemGenericAllocationHandle
    ctypedef int CUdevice

    cdef struct CUctx_st
    cdef struct CUstream_st
    cdef struct CUevent_st
    cdef struct CUgraph_st
    cdef struct CUgraphNode_st
    cdef struct CUuserObject_st
    ctypedef CUctx_st* CUcontext
    ctypedef CUstream_st* CUstream
    ctypedef CUevent_st* CUevent
    ctypedef CUgraph_st* CUgraph
    ctypedef CUgraphNode_st* CUgraphNode
    ctypedef CUuserObject_st* CUuserObject
    ctypedef void (*CUhostFn)(void*) noexcept nogil

    const CUstream CU_STREAM_LEGACY
    const CUstream CU_STREAM_PER_THREAD

    ctypedef struct CUuuid:
        char bytes[16]

    ctypedef enum CUresult:
        CUDA_SUCCESS
        CUDA_ERROR_INVALID_VALUE
        CUDA_ERROR_OUT_OF_MEMORY
        CUDA_ERROR_NOT_INITIALIZED
        CUDA_ERROR_DEINITIALIZED
        CUDA_ERROR_STUB_LIBRARY
        CUDA_ERROR_NO_DEVICE
        CUDA_ERROR_INVALID_CONTEXT
        CUDA_ERROR_ILLEGAL_STATE
        CUDA_ERROR_NOT_READY
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT

    ctypedef enum CUdevice_attribute:
        CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED

    ctypedef enum CUpointer_attribute:
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        CU_POINTER_ATTRIBUTE_RANGE_SIZE

    ctypedef enum CUstreamCaptureStatus:
        CU_STREAM_CAPTURE_STATUS_NONE
        CU_STREAM_CAPTURE_STATUS_ACTIVE

    ctypedef enum CUstreamCaptureMode:
        CU_STREAM_CAPTURE_MODE_RELAXED

    ctypedef enum CUmemAllocationType:
        CU_MEM_ALLOCATION_TYPE_PINNED

    ctypedef enum CUmemLocationType:
        CU_MEM_LOCATION_TYPE_DEVICE

    ctypedef enum CUmemAccess_flags:
        CU_MEM_ACCESS_FLAGS_PROT_NONE
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    ctypedef enum CUmemAllocationGranularity_flags:
        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED

    enum:
        CU_GET_PROC_ADDRESS_LEGACY_STREAM
        CU_MEMORYTYPE_HOST
        CU_STREAM_DEFAULT
        CU_STREAM_NON_BLOCKING
        CU_STREAM_WAIT_VALUE_GEQ
        CU_EVENT_BLOCKING_SYNC
        CU_EVENT_DISABLE_TIMING
        CU_EVENT_INTERPROCESS
        CU_MEMHOSTALLOC_PORTABLE
        CU_MEMHOSTALLOC_DEVICEMAP
        CU_MEMHOSTALLOC_WRITECOMBINED
        CU_MEMHOSTREGISTER_PORTABLE
        CU_MEMHOSTREGISTER_DEVICEMAP
        CU_MEMHOSTREGISTER_IOMEMORY
        CU_MEMHOSTREGISTER_READ_ONLY
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        CU_GRAPH_USER_OBJECT_MOVE

    ctypedef struct CUmemLocation:
        CUmemLocationType type
        int id

    ctypedef struct CUmemAllocationFlags:  # anonymous in the header
        unsigned char gpuDirectRDMACapable

    ctypedef struct CUmemAllocationProp:
        CUmemAllocationType type
        CUmemLocation location
        CUmemAllocationFlags allocFlags

    ctypedef struct CUmemAccessDesc:
        CUmemLocation location
        CUmemAccess_flags flags


cdef extern from "cudamem/driver_table.hpp" namespace "cudamem" nogil:
    cdef struct DriverSymbol:
        const char* name
        int version
        size_t offset

    const DriverSymbol* driver_symbols
    const size_t driver_symbol_count

    cdef cppclass DriverTable:
        CUresult cuInit(unsigned)
        CUresult cuDriverGetVersion(int*)
        CUresult cuGetErrorName(CUresult, const char**)
        CUresult cuGetErrorString(CUresult, const char**)

        CUresult cuDeviceGet(CUdevice*, int)
        CUresult cuDeviceGetCount(int*)
        CUresult cuDeviceGetName(char*, int, CUdevice)
        CUresult cuDeviceGetUuid(CUuuid*, CUdevice)
        CUresult cuDeviceTotalMem(size_t*, CUdevice)
        CUresult cuDeviceGetAttribute(int*, CUdevice_attribute, CUdevice)
        CUresult cuDeviceGetPCIBusId(char*, int, CUdevice)
        CUresult cuDeviceCanAccessPeer(int*, CUdevice, CUdevice)
        CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice)

        CUresult cuCtxGetCurrent(CUcontext*)
        CUresult cuCtxSetCurrent(CUcontext)
        CUresult cuCtxPushCurrent(CUcontext)
        CUresult cuCtxPopCurrent(CUcontext*)
        CUresult cuCtxGetDevice(CUdevice*)
        CUresult cuCtxSynchronize()
        CUresult cuCtxRecordEvent(CUcontext, CUevent)
        CUresult cuCtxEnablePeerAccess(CUcontext, unsigned)

        CUresult cuMemGetInfo(size_t*, size_t*)
        CUresult cuMemAlloc(CUdeviceptr*, size_t)
        CUresult cuMemFree(CUdeviceptr)
        CUresult cuMemFreeAsync(CUdeviceptr, CUstream)
        CUresult cuMemHostAlloc(void**, size_t, unsigned)
        CUresult cuMemFreeHost(void*)
        CUresult cuMemHostRegister(void*, size_t, unsigned)
        CUresult cuMemHostUnregister(void*)
        CUresult cuMemHostGetDevicePointer(CUdeviceptr*, void*, unsigned)
        CUresult cuPointerGetAttributes(unsigned, CUpointer_attribute*, void**, CUdeviceptr)

        CUresult cuMemGetAllocationGranularity(
            size_t*, const CUmemAllocationProp*, CUmemAllocationGranularity_flags)
        CUresult cuMemAddressReserve(CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long)
        CUresult cuMemAddressFree(CUdeviceptr, size_t)
        CUresult cuMemCreate(
            CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long)
        CUresult cuMemRelease(CUmemGenericAllocationHandle)
        CUresult cuMemMap(
            CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)
        CUresult cuMemUnmap(CUdeviceptr, size_t)
        CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t)

        CUresult cuMemcpyHtoDAsync(CUdeviceptr, const void*, size_t, CUstream)
        CUresult cuMemcpyDtoHAsync(void*, CUdeviceptr, size_t, CUstream)
        CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream)
        CUresult cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream)
        CUresult cuMemsetD8Async(CUdeviceptr, unsigned char, size_t, CUstream)
        CUresult cuMemsetD16Async(CUdeviceptr, unsigned short, size_t, CUstream)
        CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream)
        CUresult cuMemsetD2D8Async(CUdeviceptr, size_t, unsigned char, size_t, size_t, CUstream)
        CUresult cuMemsetD2D32Async(CUdeviceptr, size_t, unsigned, size_t, size_t, CUstream)

        CUresult cuStreamCreateWithPriority(CUstream*, unsigned, int)
        CUresult cuStreamDestroy(CUstream)
        CUresult cuStreamQuery(CUstream)
        CUresult cuStreamSynchronize(CUstream)
        CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned)
        CUresult cuStreamGetId(CUstream, unsigned long long*)
        CUresult cuStreamGetCtx(CUstream, CUcontext*)
        CUresult cuStreamGetPriority(CUstream, int*)
        CUresult cuStreamWaitValue32(CUstream, CUdeviceptr, uint32_t, unsigned)
        CUresult cuLaunchHostFunc(CUstream, CUhostFn, void*)

        CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*)
        CUresult cuStreamGetCaptureInfo(
            CUstream, CUstreamCaptureStatus*, uint64_t*, CUgraph*, const CUgraphNode**, size_t*)
        CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*)
        CUresult cuUserObjectCreate(CUuserObject*, void*, CUhostFn, unsigned, unsigned)
        CUresult cuUserObjectRelease(CUuserObject, unsigned)
        CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned)

        CUresult cuEventCreate(CUevent*, unsigned)
        CUresult cuEventDestroy(CUevent)
        CUresult cuEventRecord(CUevent, CUstream)
        CUresult cuEventQuery(CUevent)
        CUresult cuEventSynchronize(CUevent)
        CUresult cuEventElapsedTime(float*, CUevent, CUevent)

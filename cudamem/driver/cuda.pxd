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
    cdef struct CUgraphExec_st
    cdef struct CUmod_st
    cdef struct CUfunc_st
    cdef struct CUmemPoolHandle_st
    cdef struct CUextMemory_st
    ctypedef CUctx_st* CUcontext
    ctypedef CUstream_st* CUstream
    ctypedef CUevent_st* CUevent
    ctypedef CUgraph_st* CUgraph
    ctypedef CUgraphNode_st* CUgraphNode
    ctypedef CUuserObject_st* CUuserObject
    ctypedef CUgraphExec_st* CUgraphExec
    ctypedef CUmod_st* CUmodule
    ctypedef CUfunc_st* CUfunction
    ctypedef CUmemPoolHandle_st* CUmemoryPool
    ctypedef CUextMemory_st* CUexternalMemory
    ctypedef void (*CUhostFn)(void*) noexcept nogil
    ctypedef size_t (*CUoccupancyB2DSize)(int) noexcept nogil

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
        CUDA_ERROR_INVALID_HANDLE
        CUDA_ERROR_NOT_FOUND
        CUDA_ERROR_CONTEXT_IS_DESTROYED
        CUDA_ERROR_ILLEGAL_STATE
        CUDA_ERROR_NOT_READY
        CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
        CUDA_ERROR_NOT_PERMITTED
        CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT

    ctypedef enum CUdevice_attribute:
        CU_DEVICE_ATTRIBUTE_MAX_PITCH
        CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED

    ctypedef enum CUpointer_attribute:
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        CU_POINTER_ATTRIBUTE_HOST_POINTER
        CU_POINTER_ATTRIBUTE_IS_MANAGED
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        CU_POINTER_ATTRIBUTE_RANGE_SIZE

    ctypedef enum CUstreamCaptureStatus:
        CU_STREAM_CAPTURE_STATUS_NONE
        CU_STREAM_CAPTURE_STATUS_ACTIVE

    ctypedef enum CUstreamCaptureMode:
        CU_STREAM_CAPTURE_MODE_RELAXED

    ctypedef enum CUmemorytype:
        CU_MEMORYTYPE_UNIFIED

    ctypedef enum CUmemAllocationType:
        CU_MEM_ALLOCATION_TYPE_PINNED

    ctypedef enum CUmemLocationType:
        CU_MEM_LOCATION_TYPE_DEVICE

    ctypedef enum CUmemAllocationHandleType:
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    ctypedef enum CUexternalMemoryHandleType:
        CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD

    ctypedef enum CUjit_option:
        CU_JIT_ERROR_LOG_BUFFER
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES

    ctypedef enum CUlaunchAttributeID:
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION

    # Their values come from the public enumerations.
    ctypedef enum CUmem_advise:
        pass
    ctypedef enum CUmem_range_attribute:
        pass
    ctypedef enum CUmemPool_attribute:
        pass
    ctypedef enum CUfunction_attribute:
        pass
    ctypedef enum CUfunc_cache:
        pass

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
        CUmemAllocationHandleType requestedHandleTypes
        CUmemLocation location
        CUmemAllocationFlags allocFlags

    ctypedef struct CUmemAccessDesc:
        CUmemLocation location
        CUmemAccess_flags flags

    ctypedef struct CUmemPoolProps:
        CUmemAllocationType allocType
        CUmemAllocationHandleType handleTypes
        CUmemLocation location
        size_t maxSize
        unsigned short usage

    ctypedef struct CUDA_MEMCPY2D:
        CUmemorytype srcMemoryType, dstMemoryType
        CUdeviceptr srcDevice, dstDevice
        size_t srcPitch, dstPitch
        size_t WidthInBytes, Height

    ctypedef struct CUDA_MEMCPY3D:
        CUmemorytype srcMemoryType, dstMemoryType
        CUdeviceptr srcDevice, dstDevice
        size_t srcPitch, dstPitch
        size_t srcHeight, dstHeight
        size_t WidthInBytes, Height, Depth

    ctypedef struct CUmemPoolPtrExportData:
        unsigned char reserved[64]

    ctypedef struct CUipcMemHandle:
        char reserved[64]

    ctypedef struct CUipcEventHandle:
        char reserved[64]

    ctypedef struct CUDA_EXTERNAL_MEMORY_HANDLE_DESC:
        CUexternalMemoryHandleType type
        int fd "handle.fd"
        unsigned long long size
        unsigned flags

    ctypedef struct CUDA_EXTERNAL_MEMORY_BUFFER_DESC:
        unsigned long long offset
        unsigned long long size

    ctypedef struct CUlaunchAttribute:
        CUlaunchAttributeID id
        unsigned cluster_x "value.clusterDim.x"
        unsigned cluster_y "value.clusterDim.y"
        unsigned cluster_z "value.clusterDim.z"

    ctypedef struct CUlaunchConfig:
        unsigned gridDimX, gridDimY, gridDimZ
        unsigned blockDimX, blockDimY, blockDimZ
        unsigned sharedMemBytes
        CUstream hStream
        CUlaunchAttribute* attrs
        unsigned numAttrs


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
        CUresult cuDevicePrimaryCtxRelease(CUdevice)
        CUresult cuDevicePrimaryCtxReset(CUdevice)
        CUresult cuDevicePrimaryCtxSetFlags(CUdevice, unsigned)
        CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int*)

        CUresult cuCtxGetCurrent(CUcontext*)
        CUresult cuCtxSetCurrent(CUcontext)
        CUresult cuCtxPushCurrent(CUcontext)
        CUresult cuCtxPopCurrent(CUcontext*)
        CUresult cuCtxGetDevice(CUdevice*)
        CUresult cuCtxGetId(CUcontext, unsigned long long*)
        CUresult cuCtxGetFlags(unsigned*)
        CUresult cuCtxSetFlags(unsigned)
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

        CUresult cuMemAllocManaged(CUdeviceptr*, size_t, unsigned)
        CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUmemLocation, unsigned, CUstream)
        CUresult prefetch_by_ordinal(CUdeviceptr, size_t, CUdevice, CUstream)
        CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUmemLocation)
        CUresult advise_by_ordinal(CUdeviceptr, size_t, CUmem_advise, CUdevice)
        CUresult cuMemRangeGetAttribute(void*, size_t, CUmem_range_attribute, CUdeviceptr, size_t)

        CUresult cuMemPoolCreate(CUmemoryPool*, const CUmemPoolProps*)
        CUresult cuMemPoolDestroy(CUmemoryPool)
        CUresult cuDeviceGetDefaultMemPool(CUmemoryPool*, CUdevice)
        CUresult cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, void*)
        CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*)
        CUresult cuMemPoolGetAccess(CUmemAccess_flags*, CUmemoryPool, CUmemLocation*)
        CUresult cuMemPoolSetAccess(CUmemoryPool, const CUmemAccessDesc*, size_t)
        CUresult cuMemPoolTrimTo(CUmemoryPool, size_t)
        CUresult cuMemAllocFromPoolAsync(CUdeviceptr*, size_t, CUmemoryPool, CUstream)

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

        CUresult cuMemExportToShareableHandle(
            void*, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long)
        CUresult cuMemImportFromShareableHandle(
            CUmemGenericAllocationHandle*, void*, CUmemAllocationHandleType)
        CUresult cuMemPoolExportToShareableHandle(
            void*, CUmemoryPool, CUmemAllocationHandleType, unsigned long long)
        CUresult cuMemPoolImportFromShareableHandle(
            CUmemoryPool*, void*, CUmemAllocationHandleType, unsigned long long)
        CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData*, CUdeviceptr)
        CUresult cuMemPoolImportPointer(CUdeviceptr*, CUmemoryPool, CUmemPoolPtrExportData*)
        CUresult cuIpcGetMemHandle(CUipcMemHandle*, CUdeviceptr)
        CUresult cuIpcOpenMemHandle(CUdeviceptr*, CUipcMemHandle, unsigned)
        CUresult cuIpcCloseMemHandle(CUdeviceptr)
        CUresult cuIpcGetEventHandle(CUipcEventHandle*, CUevent)
        CUresult cuIpcOpenEventHandle(CUevent*, CUipcEventHandle)
        CUresult cuImportExternalMemory(CUexternalMemory*, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC*)
        CUresult cuExternalMemoryGetMappedBuffer(
            CUdeviceptr*, CUexternalMemory, const CUDA_EXTERNAL_MEMORY_BUFFER_DESC*)
        CUresult cuDestroyExternalMemory(CUexternalMemory)

        CUresult cuMemcpyAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream)
        CUresult cuMemcpyHtoDAsync(CUdeviceptr, const void*, size_t, CUstream)
        CUresult cuMemcpyDtoHAsync(void*, CUdeviceptr, size_t, CUstream)
        CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr, size_t, CUstream)
        CUresult cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream)
        CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D*, CUstream)
        CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D*, CUstream)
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
        CUresult cuStreamAttachMemAsync(CUstream, CUdeviceptr, size_t, unsigned)
        CUresult cuLaunchHostFunc(CUstream, CUhostFn, void*)
        CUresult launch_host_function_in_mode(CUstream, CUhostFn, void*, unsigned)

        CUresult cuStreamBeginCapture(CUstream, CUstreamCaptureMode)
        CUresult cuStreamEndCapture(CUstream, CUgraph*)
        CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*)
        CUresult cuStreamGetCaptureInfo(
            CUstream, CUstreamCaptureStatus*, uint64_t*, CUgraph*, const CUgraphNode**, size_t*)
        CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*)
        CUresult cuUserObjectCreate(CUuserObject*, void*, CUhostFn, unsigned, unsigned)
        CUresult cuUserObjectRelease(CUuserObject, unsigned)
        CUresult cuGraphCreate(CUgraph*, unsigned)
        CUresult cuGraphDebugDotPrint(CUgraph, const char*, unsigned)
        CUresult cuGraphRetainUserObject(CUgraph, CUuserObject, unsigned, unsigned)
        CUresult cuGraphInstantiateWithFlags(CUgraphExec*, CUgraph, unsigned long long)
        CUresult cuGraphLaunch(CUgraphExec, CUstream)
        CUresult cuGraphExecDestroy(CUgraphExec)
        CUresult cuGraphDestroy(CUgraph)

        CUresult cuModuleLoadDataEx(CUmodule*, const void*, unsigned, CUjit_option*, void**)
        CUresult cuModuleUnload(CUmodule)
        CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*)
        CUresult cuModuleGetGlobal(CUdeviceptr*, size_t*, CUmodule, const char*)
        CUresult cuFuncGetName(const char**, CUfunction)
        CUresult cuFuncGetParamInfo(CUfunction, size_t, size_t* offset, size_t* size)
        CUresult cuFuncGetAttribute(int*, CUfunction_attribute, CUfunction)
        CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int)
        CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache)
        CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned,
                                unsigned, unsigned, CUstream, void**, void**)
        CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**)
        CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int*, CUfunction, int, size_t)
        CUresult cuOccupancyMaxPotentialBlockSize(
            int*, int*, CUfunction, CUoccupancyB2DSize, size_t, int)
        CUresult cuOccupancyAvailableDynamicSMemPerBlock(size_t*, CUfunction, int, int)
        CUresult cuOccupancyMaxActiveClusters(int*, CUfunction, const CUlaunchConfig*)
        CUresult cuOccupancyMaxPotentialClusterSize(int*, CUfunction, const CUlaunchConfig*)

        CUresult cuEventCreate(CUevent*, unsigned)
        CUresult cuEventDestroy(CUevent)
        CUresult cuEventRecord(CUevent, CUstream)
        CUresult cuEventQuery(CUevent)
        CUresult cuEventSynchronize(CUevent)
        CUresult cuEventElapsedTime(float*, CUevent, CUevent)

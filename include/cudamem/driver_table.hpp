// The one list of driver functions, each with the version of the signature that we call.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>

#define CUDAMEM_DRIVER_FUNCTIONS(X)                    \
  X(cuInit, 2000)                                      \
  X(cuDriverGetVersion, 2020)                          \
  X(cuGetErrorName, 6000)                              \
  X(cuGetErrorString, 6000)                            \
  X(cuDeviceGet, 2000)                                 \
  X(cuDeviceGetCount, 2000)                            \
  X(cuDeviceGetName, 2000)                             \
  X(cuDeviceGetUuid, 11040)                            \
  X(cuDeviceTotalMem, 3020)                            \
  X(cuDeviceGetAttribute, 2000)                        \
  X(cuDeviceGetPCIBusId, 4010)                         \
  X(cuDeviceCanAccessPeer, 4000)                       \
  X(cuDevicePrimaryCtxRetain, 7000)                    \
  X(cuDevicePrimaryCtxRelease, 11000)                  \
  X(cuDevicePrimaryCtxReset, 11000)                    \
  X(cuDevicePrimaryCtxSetFlags, 11000)                 \
  X(cuDevicePrimaryCtxGetState, 7000)                  \
  X(cuCtxGetCurrent, 4000)                             \
  X(cuCtxSetCurrent, 4000)                             \
  X(cuCtxPushCurrent, 4000)                            \
  X(cuCtxPopCurrent, 4000)                             \
  X(cuCtxGetDevice, 2000)                              \
  X(cuCtxGetId, 12000)                                 \
  X(cuCtxGetFlags, 7000)                               \
  X(cuCtxSetFlags, 12010)                              \
  X(cuCtxSynchronize, 2000)                            \
  X(cuCtxRecordEvent, 12050)                           \
  X(cuCtxEnablePeerAccess, 4000)                       \
  X(cuMemGetInfo, 3020)                                \
  X(cuMemAlloc, 3020)                                  \
  X(cuMemFree, 3020)                                   \
  X(cuMemFreeAsync, 11020)                             \
  X(cuMemHostAlloc, 2020)                              \
  X(cuMemFreeHost, 2000)                               \
  X(cuMemHostRegister, 6050)                           \
  X(cuMemHostUnregister, 4000)                         \
  X(cuMemHostGetDevicePointer, 3020)                   \
  X(cuPointerGetAttributes, 7000)                      \
  X(cuMemAllocManaged, 6000)                           \
  X(cuMemPrefetchAsync, 12020)                         \
  X(cuMemAdvise, 12020)                                \
  X(cuMemRangeGetAttribute, 8000)                      \
  X(cuMemPoolCreate, 11020)                            \
  X(cuMemPoolDestroy, 11020)                           \
  X(cuDeviceGetDefaultMemPool, 11020)                  \
  X(cuMemPoolGetAttribute, 11020)                      \
  X(cuMemPoolSetAttribute, 11020)                      \
  X(cuMemPoolGetAccess, 11020)                         \
  X(cuMemPoolSetAccess, 11020)                         \
  X(cuMemPoolTrimTo, 11020)                            \
  X(cuMemAllocFromPoolAsync, 11020)                    \
  X(cuMemGetAllocationGranularity, 10020)              \
  X(cuMemAddressReserve, 10020)                        \
  X(cuMemAddressFree, 10020)                           \
  X(cuMemCreate, 10020)                                \
  X(cuMemRelease, 10020)                               \
  X(cuMemMap, 10020)                                   \
  X(cuMemUnmap, 10020)                                 \
  X(cuMemSetAccess, 10020)                             \
  X(cuMemExportToShareableHandle, 10020)               \
  X(cuMemImportFromShareableHandle, 10020)             \
  X(cuMemPoolExportToShareableHandle, 11020)           \
  X(cuMemPoolImportFromShareableHandle, 11020)         \
  X(cuMemPoolExportPointer, 11020)                     \
  X(cuMemPoolImportPointer, 11020)                     \
  X(cuIpcGetMemHandle, 4010)                           \
  X(cuIpcOpenMemHandle, 11000)                         \
  X(cuIpcCloseMemHandle, 4010)                         \
  X(cuIpcGetEventHandle, 4010)                         \
  X(cuIpcOpenEventHandle, 4010)                        \
  X(cuImportExternalMemory, 10000)                     \
  X(cuExternalMemoryGetMappedBuffer, 10000)            \
  X(cuDestroyExternalMemory, 10000)                    \
  X(cuMemcpyAsync, 4000)                               \
  X(cuMemcpyHtoDAsync, 3020)                           \
  X(cuMemcpyDtoHAsync, 3020)                           \
  X(cuMemcpyDtoDAsync, 3020)                           \
  X(cuMemcpyPeerAsync, 4000)                           \
  X(cuMemcpy2DAsync, 3020)                             \
  X(cuMemcpy3DAsync, 3020)                             \
  X(cuMemsetD8Async, 3020)                             \
  X(cuMemsetD16Async, 3020)                            \
  X(cuMemsetD32Async, 3020)                            \
  X(cuMemsetD2D8Async, 3020)                           \
  X(cuMemsetD2D32Async, 3020)                          \
  X(cuStreamCreateWithPriority, 5050)                  \
  X(cuStreamDestroy, 4000)                             \
  X(cuStreamQuery, 2000)                               \
  X(cuStreamSynchronize, 2000)                         \
  X(cuStreamWaitEvent, 3020)                           \
  X(cuStreamGetId, 12000)                              \
  X(cuStreamGetCtx, 9020)                              \
  X(cuStreamGetPriority, 5050)                         \
  X(cuStreamIsCapturing, 10000)                        \
  X(cuStreamBeginCapture, 10010)                       \
  X(cuStreamEndCapture, 10000)                         \
  X(cuStreamGetCaptureInfo, 11030)                     \
  X(cuStreamWaitValue32, 11070)                        \
  X(cuStreamAttachMemAsync, 6000)                      \
  X(cuLaunchHostFunc, 10000)                           \
  X(cuThreadExchangeStreamCaptureMode, 10010)          \
  X(cuUserObjectCreate, 11030)                         \
  X(cuUserObjectRelease, 11030)                        \
  X(cuGraphCreate, 10000)                              \
  X(cuGraphDebugDotPrint, 11030)                       \
  X(cuGraphRetainUserObject, 11030)                    \
  X(cuGraphInstantiateWithFlags, 11040)                \
  X(cuGraphLaunch, 10000)                              \
  X(cuGraphExecDestroy, 10000)                         \
  X(cuGraphDestroy, 10000)                             \
  X(cuModuleLoadDataEx, 2010)                          \
  X(cuModuleUnload, 2000)                              \
  X(cuModuleGetFunction, 2000)                         \
  X(cuModuleGetGlobal, 3020)                           \
  X(cuFuncGetName, 12030)                              \
  X(cuFuncGetParamInfo, 12040)                         \
  X(cuFuncGetAttribute, 2020)                          \
  X(cuFuncSetAttribute, 9000)                          \
  X(cuFuncSetCacheConfig, 3000)                        \
  X(cuLaunchKernel, 4000)                              \
  X(cuLaunchKernelEx, 11060)                           \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050) \
  X(cuOccupancyMaxPotentialBlockSize, 6050)            \
  X(cuOccupancyAvailableDynamicSMemPerBlock, 10020)    \
  X(cuOccupancyMaxActiveClusters, 11070)               \
  X(cuOccupancyMaxPotentialClusterSize, 11070)         \
  X(cuEventCreate, 2000)                               \
  X(cuEventDestroy, 4000)                              \
  X(cuEventRecord, 2000)                               \
  X(cuEventQuery, 2000)                                \
  X(cuEventSynchronize, 2000)                          \
  X(cuEventElapsedTime, 2000)

// Second signatures of the functions above: the field, the function, its version and its type.
#define CUDAMEM_DRIVER_VARIANTS(X)                                               \
  X(prefetch_by_ordinal, cuMemPrefetchAsync, 8000, PFN_cuMemPrefetchAsync_v8000) \
  X(advise_by_ordinal, cuMemAdvise, 8000, PFN_cuMemAdvise_v8000)                 \
  X(launch_host_function_in_mode, cuLaunchHostFunc, 13020, LaunchHostFunctionInMode)

namespace cudamem {

// Newer than the oldest header that we build with.
using LaunchHostFunctionInMode = CUresult (*)(CUstream, CUhostFn, void*, unsigned mode);

struct DriverTable {
#define CUDAMEM_FIELD(name, version) PFN_##name##_v##version name;
  CUDAMEM_DRIVER_FUNCTIONS(CUDAMEM_FIELD)
#undef CUDAMEM_FIELD
#define CUDAMEM_FIELD(field, name, version, type) type field;
  CUDAMEM_DRIVER_VARIANTS(CUDAMEM_FIELD)
#undef CUDAMEM_FIELD
};

struct DriverSymbol {
  const char* name;
  int version;
  std::size_t offset;  // of its pointer in DriverTable
};

inline constexpr DriverSymbol driver_symbols[] = {
#define CUDAMEM_SYMBOL(name, version) {#name, version, offsetof(DriverTable, name)},
#define CUDAMEM_VARIANT(field, name, version, type) {#name, version, offsetof(DriverTable, field)},
    CUDAMEM_DRIVER_FUNCTIONS(CUDAMEM_SYMBOL) CUDAMEM_DRIVER_VARIANTS(CUDAMEM_VARIANT)
#undef CUDAMEM_SYMBOL
#undef CUDAMEM_VARIANT
};

inline constexpr std::size_t driver_symbol_count = sizeof(driver_symbols) / sizeof(DriverSymbol);

}  // namespace cudamem

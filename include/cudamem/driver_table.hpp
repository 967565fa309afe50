// The one list of driver functions, each with the version of the signature that we call.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>

#define CUDAMEM_DRIVER_FUNCTIONS(X)           \
  X(cuInit, 2000)                             \
  X(cuDriverGetVersion, 2020)                 \
  X(cuGetErrorName, 6000)                     \
  X(cuGetErrorString, 6000)                   \
  X(cuDeviceGet, 2000)                        \
  X(cuDeviceGetCount, 2000)                   \
  X(cuDeviceGetName, 2000)                    \
  X(cuDeviceGetUuid, 11040)                   \
  X(cuDeviceTotalMem, 3020)                   \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceGetPCIBusId, 4010)                \
  X(cuDeviceCanAccessPeer, 4000)              \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuCtxGetCurrent, 4000)                    \
  X(cuCtxSetCurrent, 4000)                    \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuCtxGetDevice, 2000)                     \
  X(cuCtxSynchronize, 2000)                   \
  X(cuCtxRecordEvent, 12050)                  \
  X(cuCtxEnablePeerAccess, 4000)              \
  X(cuMemGetInfo, 3020)                       \
  X(cuMemAlloc, 3020)                         \
  X(cuMemFree, 3020)                          \
  X(cuMemFreeAsync, 11020)                    \
  X(cuMemHostAlloc, 2020)                     \
  X(cuMemFreeHost, 2000)                      \
  X(cuMemHostRegister, 6050)                  \
  X(cuMemHostUnregister, 4000)                \
  X(cuMemHostGetDevicePointer, 3020)          \
  X(cuPointerGetAttributes, 7000)             \
  X(cuMemGetAllocationGranularity, 10020)     \
  X(cuMemAddressReserve, 10020)               \
  X(cuMemAddressFree, 10020)                  \
  X(cuMemCreate, 10020)                       \
  X(cuMemRelease, 10020)                      \
  X(cuMemMap, 10020)                          \
  X(cuMemUnmap, 10020)                        \
  X(cuMemSetAccess, 10020)                    \
  X(cuMemcpyHtoDAsync, 3020)                  \
  X(cuMemcpyDtoHAsync, 3020)                  \
  X(cuMemcpyDtoDAsync, 3020)                  \
  X(cuMemcpyPeerAsync, 4000)                  \
  X(cuMemsetD8Async, 3020)                    \
  X(cuMemsetD16Async, 3020)                   \
  X(cuMemsetD32Async, 3020)                   \
  X(cuMemsetD2D8Async, 3020)                  \
  X(cuMemsetD2D32Async, 3020)                 \
  X(cuStreamCreateWithPriority, 5050)         \
  X(cuStreamDestroy, 4000)                    \
  X(cuStreamQuery, 2000)                      \
  X(cuStreamSynchronize, 2000)                \
  X(cuStreamWaitEvent, 3020)                  \
  X(cuStreamGetId, 12000)                     \
  X(cuStreamGetCtx, 9020)                     \
  X(cuStreamGetPriority, 5050)                \
  X(cuStreamIsCapturing, 10000)               \
  X(cuStreamGetCaptureInfo, 11030)            \
  X(cuStreamWaitValue32, 11070)               \
  X(cuLaunchHostFunc, 10000)                  \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuUserObjectCreate, 11030)                \
  X(cuUserObjectRelease, 11030)               \
  X(cuGraphRetainUserObject, 11030)           \
  X(cuEventCreate, 2000)                      \
  X(cuEventDestroy, 4000)                     \
  X(cuEventRecord, 2000)                      \
  X(cuEventQuery, 2000)                       \
  X(cuEventSynchronize, 2000)                 \
  X(cuEventElapsedTime, 2000)

namespace cudamem {

struct DriverTable {
#define CUDAMEM_FIELD(name, version) PFN_##name##_v##version name;
  CUDAMEM_DRIVER_FUNCTIONS(CUDAMEM_FIELD)
#undef CUDAMEM_FIELD
};

struct DriverSymbol {
  const char* name;
  int version;
  std::size_t offset;  // of its pointer in DriverTable
};

inline constexpr DriverSymbol driver_symbols[] = {
#define CUDAMEM_SYMBOL(name, version) {#name, version, offsetof(DriverTable, name)},
    CUDAMEM_DRIVER_FUNCTIONS(CUDAMEM_SYMBOL)
#undef CUDAMEM_SYMBOL
};

inline constexpr std::size_t driver_symbol_count = sizeof(driver_symbols) / sizeof(DriverSymbol);

}  // namespace cudamem

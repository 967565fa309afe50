// The list of functions, the way into each of them, and the global lock.
#include <pthread.h>

#include <cstring>
#include <mutex>
#include <new>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "streams.hpp"

namespace sim {
namespace {

// What is checked before a function's body runs.
enum Needs : unsigned {
  kNothing = 0,
  kInit = 1,
  kContext = 2 | kInit,
  kNoCapture = 4 | kContext,  // what cuda.h calls "potentially unsafe"
  kNoFault = 8 | kInit,       // needs no context, but fails if the current one has crashed
  kVmm = 16 | kNoFault,
  kAllowedInCallback = 32,  // works even inside a callback
};

struct Entry {
  const char* name;
  const char* symbol;
  int version;  // the first with this signature
  unsigned needs;
  void* address;
};

#define ROW(name, suffix, version, needs) \
  {#name, #name #suffix, version, needs, reinterpret_cast<void*>(&name##suffix)}
// A newer signature that is not modelled. Without its row, a caller would be given the older one.
#define ABSENT(name, version) {#name, "", version, kNothing, nullptr}

// The rows of one function go from old to new.
const Entry functions[] = {
    ROW(cuGetProcAddress, _v2, 12000, kNothing),
    ROW(cuInit, , 2000, kNothing),
    ROW(cuDriverGetVersion, , 2020, kNothing),
    ROW(cuGetErrorName, , 6000, kAllowedInCallback),
    ROW(cuGetErrorString, , 6000, kAllowedInCallback),

    ROW(cuDeviceGet, , 2000, kInit),
    ROW(cuDeviceGetCount, , 2000, kInit),
    ROW(cuDeviceGetName, , 2000, kInit),
    ROW(cuDeviceGetUuid, _v2, 11040, kInit),
    ROW(cuDeviceTotalMem, _v2, 3020, kInit),
    ROW(cuDeviceGetAttribute, , 2000, kInit),
    ROW(cuDeviceGetPCIBusId, , 4010, kInit),
    ROW(cuDeviceCanAccessPeer, , 4000, kInit),

    ROW(cuDevicePrimaryCtxRetain, , 7000, kInit),
    ROW(cuDevicePrimaryCtxRelease, _v2, 11000, kInit),
    ROW(cuDevicePrimaryCtxReset, _v2, 11000, kInit),
    ROW(cuDevicePrimaryCtxSetFlags, _v2, 11000, kInit),
    ROW(cuDevicePrimaryCtxGetState, , 7000, kInit),
    ROW(cuCtxCreate, _v2, 3020, kInit),
    ABSENT(cuCtxCreate, 11040),
    ROW(cuCtxCreate, _v4, 12050, kInit),
    ROW(cuCtxDestroy, _v2, 4000, kInit),
    ROW(cuCtxGetCurrent, , 4000, kInit),
    ROW(cuCtxSetCurrent, , 4000, kInit),
    ROW(cuCtxPushCurrent, _v2, 4000, kInit),
    ROW(cuCtxPopCurrent, _v2, 4000, kInit),
    ROW(cuCtxGetDevice, , 2000, kInit),
    ABSENT(cuCtxGetDevice, 13000),
    ROW(cuCtxGetId, , 12000, kInit),
    ROW(cuCtxGetFlags, , 7000, kContext),
    ROW(cuCtxSetFlags, , 12010, kContext),
    ROW(cuCtxSynchronize, , 2000, kContext),
    ABSENT(cuCtxSynchronize, 13000),
    ROW(cuCtxRecordEvent, , 12050, kInit),
    ROW(cuCtxEnablePeerAccess, , 4000, kContext),

    ROW(cuMemGetInfo, _v2, 3020, kContext),
    ROW(cuMemAlloc, _v2, 3020, kNoCapture),
    ROW(cuMemFree, _v2, 3020, kNoCapture),
    ROW(cuMemFreeAsync, , 11020, kContext),
    ROW(cuMemHostAlloc, , 2020, kNoCapture),
    ROW(cuMemFreeHost, , 2000, kNoCapture),
    ROW(cuMemHostRegister, _v2, 6050, kNoCapture),
    ROW(cuMemHostUnregister, , 4000, kNoCapture),
    ROW(cuMemGetAddressRange, _v2, 3020, kContext),
    ROW(cuMemHostGetDevicePointer, _v2, 3020, kContext),
    ROW(cuPointerGetAttribute, , 4000, kInit),
    ROW(cuPointerGetAttributes, , 7000, kInit),

    ROW(cuMemAllocManaged, , 6000, kNoCapture),
    ROW(cuMemPrefetchAsync, , 8000, kContext),
    ROW(cuMemPrefetchAsync, _v2, 12020, kContext),
    ROW(cuMemAdvise, , 8000, kContext),
    ROW(cuMemAdvise, _v2, 12020, kContext),
    ROW(cuMemRangeGetAttribute, , 8000, kContext),
    ROW(cuStreamAttachMemAsync, , 6000, kContext),

    ROW(cuMemPoolCreate, , 11020, kNoFault),
    ROW(cuMemPoolDestroy, , 11020, kNoFault),
    ROW(cuDeviceGetDefaultMemPool, , 11020, kNoFault),
    ROW(cuMemPoolGetAttribute, , 11020, kNoFault),
    ROW(cuMemPoolSetAttribute, , 11020, kNoFault),
    ROW(cuMemPoolGetAccess, , 11020, kNoFault),
    ROW(cuMemPoolSetAccess, , 11020, kNoFault),
    ROW(cuMemPoolTrimTo, , 11020, kNoFault),
    ROW(cuMemAllocFromPoolAsync, , 11020, kInit),

    ROW(cuMemGetAllocationGranularity, , 10020, kVmm),
    ROW(cuMemAddressReserve, , 10020, kVmm),
    ROW(cuMemAddressFree, , 10020, kVmm),
    ROW(cuMemCreate, , 10020, kVmm),
    ROW(cuMemRelease, , 10020, kVmm),
    ROW(cuMemMap, , 10020, kVmm),
    ROW(cuMemUnmap, , 10020, kVmm),
    ROW(cuMemSetAccess, , 10020, kVmm),

    ROW(cuMemExportToShareableHandle, , 10020, kVmm),
    ROW(cuMemImportFromShareableHandle, , 10020, kVmm),
    ROW(cuMemPoolExportToShareableHandle, , 11020, kNoFault),
    ROW(cuMemPoolImportFromShareableHandle, , 11020, kNoFault),
    ROW(cuMemPoolExportPointer, , 11020, kNoFault),
    ROW(cuMemPoolImportPointer, , 11020, kNoFault),
    ROW(cuIpcGetMemHandle, , 4010, kContext),
    ROW(cuIpcOpenMemHandle, _v2, 11000, kContext),
    ROW(cuIpcCloseMemHandle, , 4010, kContext),
    ROW(cuIpcGetEventHandle, , 4010, kInit),
    ROW(cuIpcOpenEventHandle, , 4010, kContext),
    ROW(cuImportExternalMemory, , 10000, kContext),
    ROW(cuExternalMemoryGetMappedBuffer, , 10000, kContext),
    ROW(cuDestroyExternalMemory, , 10000, kContext),

    ROW(cuMemcpyHtoD, _v2, 3020, kContext),
    ROW(cuMemcpyDtoH, _v2, 3020, kContext),
    ROW(cuMemcpyAsync, , 4000, kContext),
    ROW(cuMemcpyHtoDAsync, _v2, 3020, kContext),
    ROW(cuMemcpyDtoHAsync, _v2, 3020, kContext),
    ROW(cuMemcpyDtoDAsync, _v2, 3020, kContext),
    ROW(cuMemcpyPeerAsync, , 4000, kContext),
    ROW(cuMemcpy2DAsync, _v2, 3020, kContext),
    ROW(cuMemcpy3DAsync, _v2, 3020, kContext),
    ROW(cuMemsetD8Async, , 3020, kInit),
    ROW(cuMemsetD16Async, , 3020, kInit),
    ROW(cuMemsetD32Async, , 3020, kInit),
    ROW(cuMemsetD2D8Async, , 3020, kInit),
    ROW(cuMemsetD2D32Async, , 3020, kInit),

    ROW(cuStreamCreate, , 2000, kContext),
    ROW(cuStreamCreateWithPriority, , 5050, kContext),
    ROW(cuStreamDestroy, _v2, 4000, kInit),
    ROW(cuStreamQuery, , 2000, kInit),
    ROW(cuStreamSynchronize, , 2000, kInit),
    ROW(cuStreamWaitEvent, , 3020, kInit),
    ROW(cuStreamGetId, , 12000, kInit),
    ROW(cuStreamGetCtx, , 9020, kInit),
    ABSENT(cuStreamGetCtx, 12050),
    ROW(cuStreamGetFlags, , 5050, kInit),
    ROW(cuStreamGetPriority, , 5050, kInit),
    ROW(cuStreamWaitValue32, _v2, 11070, kContext),
    ROW(cuLaunchHostFunc, , 10000, kContext),
    ROW(cuLaunchHostFunc, _v2, 13020, kContext),

    ROW(cuModuleLoadDataEx, , 2010, kContext),
    ROW(cuModuleUnload, , 2000, kNoCapture),
    ROW(cuModuleGetFunction, , 2000, kContext),
    ROW(cuModuleGetGlobal, _v2, 3020, kContext),
    ROW(cuFuncGetName, , 12030, kInit),
    ROW(cuFuncGetParamInfo, , 12040, kInit),
    ROW(cuFuncGetAttribute, , 2020, kContext),
    ROW(cuFuncSetAttribute, , 9000, kContext),
    ROW(cuFuncSetCacheConfig, , 3000, kContext),
    ROW(cuLaunchKernel, , 4000, kContext),
    ROW(cuLaunchKernelEx, , 11060, kContext),
    ROW(cuOccupancyMaxActiveBlocksPerMultiprocessor, , 6050, kContext),
    ROW(cuOccupancyMaxPotentialBlockSize, , 6050, kContext),
    ROW(cuOccupancyAvailableDynamicSMemPerBlock, , 10020, kContext),
    ROW(cuOccupancyMaxActiveClusters, , 11070, kContext),
    ROW(cuOccupancyMaxPotentialClusterSize, , 11070, kContext),

    ROW(cuEventCreate, , 2000, kContext),
    ROW(cuEventDestroy, _v2, 4000, kInit),
    ROW(cuEventRecord, , 2000, kInit),
    ROW(cuEventQuery, , 2000, kInit),
    ROW(cuEventSynchronize, , 2000, kInit),
    ROW(cuEventElapsedTime, , 2000, kInit),
    ROW(cuEventElapsedTime, _v2, 12080, kInit),

    ROW(cuStreamBeginCapture, _v2, 10010, kInit),
    ROW(cuStreamEndCapture, , 10000, kInit),
    ROW(cuStreamIsCapturing, , 10000, kInit),
    ROW(cuStreamGetCaptureInfo, _v2, 11030, kInit),
    ROW(cuStreamGetCaptureInfo, _v3, 12030, kInit),
    ROW(cuThreadExchangeStreamCaptureMode, , 10010, kInit),
    ROW(cuGraphCreate, , 10000, kInit),
    ROW(cuGraphDebugDotPrint, , 11030, kInit),
    ROW(cuGraphGetNodes, , 10000, kInit),
    ROW(cuGraphInstantiateWithFlags, , 11040, kContext),
    ROW(cuGraphLaunch, , 10000, kContext),
    ROW(cuGraphExecDestroy, , 10000, kInit),
    ROW(cuGraphDestroy, , 10000, kInit),
    ROW(cuUserObjectCreate, , 11030, kInit),
    ROW(cuUserObjectRelease, , 11030, kInit),
    ROW(cuGraphRetainUserObject, , 11030, kInit),
};

std::mutex& mutex = *new std::mutex;
bool forked = false;
thread_local Thread* thread_state = nullptr;

void end_thread(void* state) {
  Locked locked;
  retire_per_thread_streams(static_cast<Thread*>(state)->id);
  delete static_cast<Thread*>(state);
  thread_state = nullptr;
}

// Unlike a thread_local destructor, a key's does not run inside exit().
const pthread_key_t thread_key = [] {
  pthread_key_t key;
  pthread_key_create(&key, end_thread);
  return key;
}();

// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                   [] {
                     forked = settings.initialised;
                     mutex.unlock();
                   });

const Entry& by_symbol(const char* symbol) {
  static auto& index = *new std::unordered_map<std::string_view, const Entry*>;
  if (index.empty()) {
    for (const Entry& function : functions) index[function.symbol] = &function;
  }
  return *index.at(symbol);
}

void check_preconditions(const Entry& function, const Thread& thread) {
  auto needs = [&](Needs what) { return (function.needs & what) == what; };
  count_call(function.name);
  if (needs(kAllowedInCallback)) return;
  require(!thread.in_callback, CUDA_ERROR_NOT_PERMITTED);
  require(!forked, CUDA_ERROR_NOT_INITIALIZED);
  if (!needs(kInit)) return;
  require(settings.initialised, CUDA_ERROR_NOT_INITIALIZED);
  require(function.version <= driver_version(), CUDA_ERROR_NOT_SUPPORTED);
  if (needs(kVmm)) require(settings.vmm, CUDA_ERROR_NOT_SUPPORTED);
  if (needs(kNoFault) && !thread.contexts.empty()) thread.contexts.back()->check();
  if (needs(kContext)) current_context();
  if (needs(kNoCapture)) check_unsafe_call();
}

}  // namespace

Locked::Locked() { mutex.lock(); }
Locked::~Locked() { mutex.unlock(); }
Unlocked::Unlocked() { mutex.unlock(); }
Unlocked::~Unlocked() { mutex.lock(); }

void fail(CUresult code) { throw code; }

uint64_t new_id() {
  static uint64_t last = 0;
  return ++last;
}

Thread& this_thread() {
  if (!thread_state) {
    thread_state = new Thread;
    thread_state->id = new_id();
    pthread_setspecific(thread_key, thread_state);
  }
  return *thread_state;
}

void run_epilogue() {
  Thread& thread = this_thread();
  while (!thread.in_callback && !thread.epilogue.empty()) {
    for (auto& step : std::exchange(thread.epilogue, {})) step();
  }
}

bool is_function(const char* name) {
  for (const Entry& function : functions) {
    if (std::strcmp(function.name, name) == 0) return true;
  }
  return false;
}

void run_callback(CUhostFn function, void* data) {
  Thread& thread = this_thread();
  thread.in_callback = true;
  {
    Unlocked unlocked;
    function(data);
  }
  thread.in_callback = false;
}

CUresult dispatch(const char* symbol, CUresult (*invoke)(void*), void* body) {
  Locked locked;
  Thread& thread = this_thread();
  const Entry& function = by_symbol(symbol);
  const char* outer = std::exchange(thread.function, function.name);
  CUresult status;
  try {
    check_preconditions(function, thread);
    status = invoke(body);
  } catch (CUresult code) {
    status = code;
  } catch (const std::bad_alloc&) {
    status = CUDA_ERROR_OUT_OF_MEMORY;
  }
  run_epilogue();
  thread.function = outer;
  return status;
}

}  // namespace sim

using namespace sim;

CUresult cuGetProcAddress_v2(const char* name, void** address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* result) {
  return call(__func__, [&] {
    require(name && address && version <= driver_version());
    require(flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    require(flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, CUDA_ERROR_NOT_SUPPORTED);
    auto outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *address = nullptr;
    for (const Entry& function : functions) {
      if (std::strcmp(function.name, name) != 0 || function.version > driver_version()) continue;
      if (function.version <= version) {
        *address = function.address;
        outcome = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
      } else if (!*address) {
        outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
      }
    }
    if (result) *result = outcome;
  });
}

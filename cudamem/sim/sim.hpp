// What every part of the simulated driver shares.
//
// To add a driver function, give it a row in entry.cpp and define it under libcuda's symbol name as
// `return call(__func__, [&] { ... });`. The body runs under the one global lock and fails by
// throwing, so it checks everything before it changes anything.
//
// Global state is made with `new` and never destroyed: threads may still call in during exit.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>

// Signatures that libcuda exports but cuda.h hides, or is too old to have.
#undef cuEventElapsedTime
#undef cuMemAdvise
#undef cuMemPrefetchAsync
extern "C" {
CUresult cuCtxCreate_v2(CUcontext*, unsigned, CUdevice);
CUresult cuEventElapsedTime(float*, CUevent, CUevent);
CUresult cuLaunchHostFunc_v2(CUstream, CUhostFn, void*, unsigned);
CUresult cuMemAdvise(CUdeviceptr, size_t, CUmem_advise, CUdevice);
CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream);
CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, size_t*);
}
#pragma GCC visibility pop

#include <cinttypes>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

namespace sim {

struct Context;

constexpr size_t kGranularity = size_t{2} << 20;
constexpr int kMaxDevices = 32;

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Ends the current driver call with `code`.
[[noreturn]] void fail(CUresult code);

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) fail(code);
}

CUresult dispatch(const char* symbol, CUresult (*invoke)(void*), void* body);

// Runs `body`, which returns a status or nothing, as the driver function exported as `symbol`.
template <class Body>
CUresult call(const char* symbol, Body body) {
  auto invoke = [](void* erased) {
    Body& typed = *static_cast<Body*>(erased);
    if constexpr (std::is_void_v<decltype(typed())>) {
      typed();
      return CUDA_SUCCESS;
    } else {
      return typed();
    }
  };
  return dispatch(symbol, invoke, &body);
}

struct Locked {
  Locked();
  ~Locked();
  Locked(const Locked&) = delete;
};

// Anything that other threads can destroy may be gone after one of these.
struct Unlocked {
  Unlocked();
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
};

struct Thread {
  uint64_t id = 0;
  const char* function = "";  // base name of the call in progress
  bool in_callback = false;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::vector<Context*> contexts;
  // Runs once the body of the call is over, where it is safe to release the lock.
  std::vector<std::function<void()>> epilogue;
};

Thread& this_thread();
void run_epilogue();

// Calls the user's function without the lock, refusing any driver call that it makes.
void run_callback(CUhostFn function, void* data);

// Never repeats, and starts at 1.
uint64_t new_id();

// A handle that is never repeated and that faults if it is dereferenced.
template <class Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(uintptr_t{0x51} << 56 | new_id() << 4);
}

// Into and out of the opaque structures that programs send to other processes.
template <class Contents, class Opaque>
void pack(const Contents& contents, Opaque& opaque) {
  static_assert(sizeof contents <= sizeof opaque);
  opaque = {};
  std::memcpy(&opaque, &contents, sizeof contents);
}

template <class Contents, class Opaque>
Contents unpack(const Opaque& opaque) {
  Contents contents;
  std::memcpy(&contents, &opaque, sizeof contents);
  return contents;
}

// devices.cpp

struct Settings {
  bool initialised = false;
  size_t memory = 0;
  int devices = 0;
  bool vmm = false;
  bool peers = false;
  size_t page_cache = 0;  // can be allocated, but is not reported as free
};

inline Settings settings;

int driver_version();
void check_device(CUdevice device);
// A device, the host, or its one NUMA node.
void check_location(const CUmemLocation& location);

// attributes.cpp

int device_attribute(CUdevice_attribute attribute, CUdevice device = 0);

// control.cpp

struct Handles {
  size_t streams, events, allocations, pages, mappings, reservations, reserved_address_bytes,
      device_bytes, host_allocations, registrations, pinned_bytes, graphs, contexts, modules,
      variables, managed_allocations, pools, pool_allocations, imports, external_memories;
};

inline Handles live{};

// Adds a line to the list of races and other undefined behaviour.
[[gnu::format(printf, 1, 2)]] void report(const char* format, ...);

// Looks a handle up. A real driver may crash on one that is gone, so that is reported.
template <class Map>
auto& find(Map& map, typename Map::key_type handle, const char* kind,
           CUresult code = CUDA_ERROR_INVALID_HANDLE) {
  auto found = map.find(handle);
  if (found != map.end()) return found->second;
  if (handle) {
    report("stale handle: %s was given %s %p, which does not exist", this_thread().function, kind,
           static_cast<void*>(handle));
  }
  fail(code);
}

// Counts a call, and fails it if a rule says so.
void count_call(const char* function);

// entry.cpp

bool is_function(const char* name);

}  // namespace sim

// What every part of the shim uses: the allocator that it wraps, cudamem's tables, and Python.
//
// Lock order: PyTorch's own allocator, then a pool's arena, then one lock of the shim's. Nothing
// here takes the GIL under a lock.
#pragma once

#include <ATen/dlpack.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "support.h"

// For what torch_library.py calls.
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace cudamem {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::MempoolId_t;
using caching::CUDAAllocator;
using caching::TraceEntry;
using Stat = c10::CachingAllocator::Stat;
using Context = std::shared_ptr<c10::GatheredContext>;

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kAsleep = 401, kNotReady = 600, kNoPeer = -1;
constexpr int kMaxDevices = C10_COMPILE_TIME_MAX_GPUS;
constexpr uint64_t kNoLimit = UINT64_MAX;
constexpr MempoolId_t kDefaultPool{0, 0};

// torch_library.py has the same two structures. A call that gives false has left its error in
// `text`. Each takes the GIL, so none is on the path of an allocation that succeeds.
struct Answer {
  DLManagedTensor* tensor = nullptr;
  size_t length = 0;
  char text[4096];

  std::string str() const { return {text, length}; }
};

struct Python {
  bool (*prepare)(Answer*, int device, int peer);  // binds the pools, and opens one to a peer
  bool (*lend)(Answer*, int device, uint64_t address, uint64_t size);
  bool (*borrow)(Answer*, const char* handle, size_t length);
  bool (*name_holders)(Answer*, int device);
};

inline CUDAAllocator* native;  // PyTorch's own
inline const cudamem_api* api;
inline const cudamem_torch_support* support;
inline cudamem_client* client;
inline Python python;
inline std::atomic<bool> bound{false};  // the client has its pools

// For state that must never be destroyed, since tensors outlive static destructors.
template <class T>
T& immortal() {
  return *new T();
}

template <class Function, class... Arguments>
Answer ask(Function function, Arguments... arguments) {
  Answer answer;
  TORCH_CHECK(function(&answer, arguments...), answer.str());
  return answer;
}

// torch.cuda's lazy initialisation binds the pools, but TorchScript and C++ can get ahead of it.
inline void bind() {
  if (C10_UNLIKELY(!bound.load(std::memory_order_acquire))) ask(python.prepare, 0, kNoPeer);
}

inline void check(int status, const char* doing) {
  TORCH_CHECK(status != kAsleep, "cudamem's pool is asleep; call its wake() before ", doing);
  TORCH_CHECK(status != kInvalidValue, "cudamem: invalid device or pointer while ", doing);
  TORCH_CHECK(status == 0, "cudamem: CUDA driver error ", status, " while ", doing);
}

inline cudamem_stats client_stats(DeviceIndex device) {
  cudamem_stats stats;
  check(api->stats(client, device, &stats), "reading statistics");
  return stats;
}

struct Reserved {  // by all the pools that libraries use on a device
  uint64_t current = 0, high = 0;

  explicit Reserved(DeviceIndex device) { support->reserved(device, &current, &high); }
};

struct DeviceMemory {
  size_t free = 0, total = 0;

  explicit DeviceMemory(DeviceIndex device) {
    const c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  }
};

inline DeviceIndex current_device() {
  DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

inline uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

inline void move_to(Stat& stat, int64_t value) {
  value > stat.current ? stat.increase(value - stat.current) : stat.decrease(stat.current - value);
}

inline uint64_t address_of(const void* ptr) { return reinterpret_cast<uint64_t>(ptr); }

}  // namespace cudamem

// Allocating and freeing: from cudamem's pool, or for a private pool from the native allocator.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "private_pools.hpp"

namespace cudamem {

inline std::atomic<bool> serving{false};  // new memory is cudamem's to give
inline c10::DeleterFnPtr native_deleter;

// After uninstalling, the pools are PyTorch's concern only while it has memory in them.
inline bool uses_pools(DeviceIndex device) {
  return serving || supplier->bytes(device) || ledger.has_blocks(device);
}

inline caching::DeviceStats device_stats(DeviceIndex device) {
  return ledger.stats(device, supplier->bytes(device), uses_pools(device));
}

inline int trim(DeviceIndex device, uint64_t nbytes = kNoLimit) {
  device_stats(device);  // which notes the peak
  return support->release_cache(device, nbytes);
}

inline std::string size_text(uint64_t nbytes) {
  return nbytes == kNoLimit ? "none" : c10::CachingAllocator::format_size(nbytes);
}

// Libraries that retry with a smaller batch look for the first sentence.
[[noreturn]] inline void throw_shortage(size_t nbytes, DeviceIndex device) {
  const cudamem_stats stats = client_stats(device);
  const DeviceMemory memory(device);
  const char* advice = "free tensors that you no longer need, or use a smaller batch";
  if (nbytes > excess(stats.limit, stats.used_current) && stats.limit != kNoLimit) {
    advice = "raise torch.cuda.set_per_process_memory_fraction, or use a smaller batch";
  } else if (nbytes > excess(stats.pool_max_size, stats.pool_used_current)) {
    advice = "raise the pool's max_size, or use a smaller batch";
  }
  Answer holders;
  if (!history.enabled() || !python.name_holders(&holders, device)) holders.length = 0;
  const uint64_t supplied = supplier->bytes(device);
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("CUDA out of memory. Tried to allocate ", size_text(nbytes), " on device ",
               int{device}, ".\n  PyTorch has ", size_text(stats.used_current), " in use",
               supplied ? ", " + size_text(supplied) + " of it for graphs and MemPools" : "",
               "; its limit is ", size_text(stats.limit), ".\n  cudamem's pool has ",
               size_text(stats.pool_used_current), " in use and ",
               size_text(stats.pool_reserved_current), " reserved; its limit is ",
               size_text(stats.pool_max_size), ".\n  The device has ", size_text(memory.free),
               " free of ", size_text(memory.total), ".\n", holders.str(),
               "  What to try: ", advice, "."));
}

inline void* allocate_natively(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
  if (!bound) return native->raw_alloc_with_stream(nbytes, stream);
  const auto refresh = c10::make_scope_exit([&] { ledger.refresh(device); });
  try {
    return native->raw_alloc_with_stream(nbytes, stream);
  } catch (const c10::OutOfMemoryError&) {
    // Unless cudamem supplies the segment, nothing has asked the pools for their cache.
    const uint64_t before = Reserved(device).current;
    trim(device);
    if (Reserved(device).current >= before) throw;
  }
  return native->raw_alloc_with_stream(nbytes, stream);
}

// The native allocator cannot know that a segment in its cache is asleep.
inline void* awake(void* ptr) {
  const std::optional<Segment> segment = supplier->find(address_of(ptr));
  if (segment && support->is_asleep(*segment->pool)) {
    native_deleter(ptr);
    check(kAsleep, "allocating memory");
  }
  return ptr;
}

inline void* allocate_privately(size_t nbytes, DeviceIndex device, cudaStream_t stream,
                                PoolPointer pool) {
  support->notice_stream(client, device, stream);
  const Supply supply(std::move(pool));
  try {
    return awake(allocate_natively(nbytes, device, stream));
  } catch (const c10::OutOfMemoryError&) {
    throw_shortage(nbytes, device);
  }
}

// Frees the tensors that other processes have finished with.
inline void collect_sent_tensors() {
  auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string& name : callbacks->Keys()) callbacks->Create(name)->Execute();
}

inline void* allocate_in_shortage(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
  if (const auto id = private_pools.spare(device, rounded(nbytes), stream)) {
    return awake(PrivatePools::take_cached(device, *id, nbytes, stream));
  }
  private_pools.report_shortage(device, nbytes, stream);
  throw_shortage(nbytes, device);
}

// Tells the profiler and the stream sanitizer. `change` is negative for a free.
inline void announce(void* ptr, int64_t change, int64_t allocated, DeviceIndex device) {
  if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
    const size_t reserved = device_stats(device).reserved_bytes[0].current;
    c10::reportMemoryUsageToProfiler(ptr, change, allocated, reserved,
                                     c10::Device(c10::kCUDA, device));
  }
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(sanitizer)) {
    change > 0 ? (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address_of(ptr))
               : (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address_of(ptr));
  }
}

inline void* allocate_block(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
  if (nbytes == 0) return nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, nbytes < size_t{1} << 60,
                   "CUDA out of memory. Tried to allocate more than 1EB memory.");
  if (C10_UNLIKELY(private_pools.any_open())) {
    if (PoolPointer pool = private_pools.match(device, stream)) {
      return allocate_privately(nbytes, device, stream, std::move(pool));
    }
  }
  if (C10_UNLIKELY(!serving.load(std::memory_order_relaxed))) {
    return allocate_natively(nbytes, device, stream);
  }
  bind();
  if (C10_UNLIKELY(sharing.any_lent()) && !is_small(nbytes)) collect_sent_tensors();
  Block block{nbytes, stream, device};
  if (C10_UNLIKELY(history.enabled()))
    block.context = history.gather(caching::RecordContext::STATE);
  void* ptr = nullptr;
  int status = api->allocate(client, &ptr, block.size(), device, stream);
  if (C10_UNLIKELY(status != 0)) {
    if (status == kOutOfMemory) {
      collect_sent_tensors();
      if (!private_pools.any_open()) native->emptyCache();
      status = api->allocate(client, &ptr, block.size(), device, stream);
    }
    if (status == kOutOfMemory) return allocate_in_shortage(nbytes, device, stream);
    check(status, "allocating memory");
  }
  const int64_t allocated = ledger.add(ptr, block);
  if (C10_UNLIKELY(history.enabled())) {
    history.record_block(
        history.entry(TraceEntry::ALLOC, device, address_of(ptr), nbytes, stream, block.context));
  }
  announce(ptr, block.size(), allocated, device);
  return ptr;
}

// Gives false for a block of the native allocator's. The address alone cannot tell, since the first
// block of a supplied segment has the segment's.
inline bool free_own_block(void* ptr) {
  Block block;
  const std::optional<int64_t> allocated = ledger.remove(ptr, block);
  if (!allocated) return false;
  if (C10_UNLIKELY(history.enabled())) {
    const Context now = history.gather(caching::RecordContext::ALL);
    for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
      history.record_block(history.entry(action, block.device, address_of(ptr), block.requested,
                                         block.stream, now ? now : block.context));
    }
  }
  announce(ptr, -static_cast<int64_t>(block.size()), *allocated, block.device);
  sharing.retire(ptr);
  if (C10_UNLIKELY(private_pools.any_open())) {  // the pool may not have seen this capture yet
    support->notice_stream(client, block.device, c10::cuda::getCurrentCUDAStream(block.device));
  }
  api->free(client, ptr);
  return true;
}

// Every block has this deleter, because graph trees compare it with `raw_deleter()`.
inline void free_block(void* ptr) {
  if (ptr && !free_own_block(ptr)) native_deleter(ptr);
}

inline void adopt(c10::DataPtr& ptr) {
  (void)ptr.compare_exchange_deleter(native_deleter, free_block);
}

}  // namespace cudamem

// Which allocations belong to a private pool: that of a graph, a graph tree or a MemPool. The
// native allocator serves those, since only it can share, checkpoint and restore such a pool.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <thread>
#include <vector>

#include "ledger.hpp"
#include "segments.hpp"

namespace cudamem {

class PrivatePools {
 public:
  bool any_open() const { return open_.load(std::memory_order_acquire) != 0; }

  // Counts one more use of a pool, and gives a new one its supplier.
  void hold(DeviceIndex device, MempoolId_t id, SupplierPointer theirs) {
    if (theirs) return native->createOrIncrefPool(device, id, counted(theirs));
    const bool wanted = should_supply(device);
    const std::lock_guard lock(creating_);
    native->createOrIncrefPool(device, id,
                               wanted && !exists(device, id) ? unowned(supplier) : nullptr);
  }

  void open(DeviceIndex device, MempoolId_t id, StreamFilter filter) {
    Scope scope{device, id, std::move(filter), std::make_shared<HeldPool>(device)};
    const std::lock_guard lock(mutex_);
    scopes_.push_back(std::move(scope));
    open_ = scopes_.size();
  }

  // For a scope that may have opened unseen. Only the native allocator knows whose it is, so until
  // it closes that gets all of the device's allocations.
  void inherit(DeviceIndex device, MempoolId_t id) {
    std::unique_lock lock(mutex_);
    if (find(device, id) != scopes_.end()) return;
    lock.unlock();
    open(device, id, [](cudaStream_t) { return true; });
  }

  void close(DeviceIndex device, MempoolId_t id) {
    Scope closed;  // lets go of its pool after the lock
    const std::lock_guard lock(mutex_);
    const auto found = find(device, id);
    if (found == scopes_.end()) return;
    closed = std::move(*found);
    scopes_.erase(found);
    open_ = scopes_.size();
  }

  // If an allocation belongs to a private pool, the pool of cudamem's that a new segment should
  // come from. A captured backward pass runs on another thread, and follows the scope's opener.
  PoolPointer match(DeviceIndex device, cudaStream_t stream) {
    PoolPointer openers;
    std::unique_lock lock(mutex_);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend() && !openers; ++scope) {
      if (scope->device == device && scope->filter(stream)) openers = scope->pool;
    }
    lock.unlock();
    if (!openers) return nullptr;
    PoolPointer callers = std::make_shared<HeldPool>(device);
    return callers->scoped ? callers : openers;
  }

  void set_use_on_oom(DeviceIndex device, MempoolId_t id, bool use) {
    const std::lock_guard lock(mutex_);
    use ? (void)spares_.emplace(device, id) : (void)spares_.erase({device, id});
  }

  // A pool that was made with `use_on_oom`, and has a free block for this request.
  std::optional<MempoolId_t> spare(DeviceIndex device, size_t size, cudaStream_t stream) {
    std::unique_lock lock(mutex_);
    const auto spares = spares_;
    lock.unlock();
    for (const auto& [its_device, id] : spares) {
      if (its_device != device) continue;
      if (!exists(device, id) || native->getPoolUseCount(device, id) == 0) continue;
      for (const caching::SegmentInfo& segment : native->snapshot(id).segments) {
        if (segment.stream != stream || segment.is_large == is_small(size)) continue;
        for (const caching::BlockInfo& block : segment.blocks) {
          if (!block.active && block.size >= size) return id;
        }
      }
    }
    return std::nullopt;
  }

  // Asks a pool for a block that it has already. If it has none, the native allocator tells its
  // observers, its history and the profiler that memory ran out, and throws.
  static void* take_cached(DeviceIndex device, MempoolId_t id, size_t nbytes, cudaStream_t stream) {
    const auto thread = std::this_thread::get_id();
    native->beginAllocateToPool(device, id,
                                [=](cudaStream_t) { return std::this_thread::get_id() == thread; });
    const auto end = c10::make_scope_exit([&] {
      native->endAllocateToPool(device, id);
      native->releasePool(device, id);
    });
    const Supply none(nullptr);
    return native->raw_alloc_with_stream(nbytes, stream);
  }

  // Observers may be older than the shim, so the native allocator is the one to tell them: it is
  // asked for the block from a pool that is empty, and cannot grow.
  void report_shortage(DeviceIndex device, size_t nbytes, cudaStream_t stream) {
    const MempoolId_t id = take_empty_pool(device);
    const auto put_back = c10::make_scope_exit([&] {
      const std::lock_guard lock(mutex_);
      idle_empty_pools_[device].push_back(id);
    });
    try {
      take_cached(device, id, nbytes, stream);
    } catch (const c10::Error&) {
    }
  }

  static bool is_empty_pool(MempoolId_t id) { return id.second >= kFirstEmptyPool; }

 private:
  static constexpr uint64_t kFirstEmptyPool = uint64_t{1} << 62;

  struct Scope {
    DeviceIndex device;
    MempoolId_t id;
    StreamFilter filter;
    PoolPointer pool;
  };

  std::vector<Scope>::iterator find(DeviceIndex device, MempoolId_t id) {
    return std::find_if(scopes_.begin(), scopes_.end(), [&](const Scope& scope) {
      return scope.device == device && scope.id == id;
    });
  }

  // One for each thread that is reporting. None ever ends, which PyTorch forbids during a capture.
  MempoolId_t take_empty_pool(DeviceIndex device) {
    std::unique_lock lock(mutex_);
    if (auto& idle = idle_empty_pools_[device]; !idle.empty()) {
      const MempoolId_t id = idle.back();
      idle.pop_back();
      return id;
    }
    const MempoolId_t id{0, kFirstEmptyPool + empty_pools_++};
    lock.unlock();
    native->createOrIncrefPool(device, id, unowned(supplier));
    return id;
  }

  static bool exists(DeviceIndex device, MempoolId_t id) {
    try {
      native->getPoolUseCount(device, id);
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  }

  // A pool with a supplier cannot have expandable segments, and so may need more memory. A program
  // that asks for them keeps them, unless the pool has to be counted or put to sleep.
  static bool should_supply(DeviceIndex device) {
    if (!caching::CUDAAllocatorConfig::expandable_segments()) return true;
    if (TORCH_RELEASE < 210) return false;  // it would raise
    return HeldPool(device).scoped || client_stats(device).pool_max_size != kNoLimit;
  }

  std::mutex creating_;  // taken before the native allocator's lock
  std::mutex mutex_;
  std::atomic<size_t> open_{0};
  uint64_t empty_pools_ = 0;
  std::vector<MempoolId_t> idle_empty_pools_[kMaxDevices];
  std::vector<Scope> scopes_;
  std::set<std::pair<DeviceIndex, MempoolId_t>> spares_;
};

inline PrivatePools& private_pools = immortal<PrivatePools>();

}  // namespace cudamem

// The blocks that come straight from cudamem's pools, and PyTorch's statistics with them added.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "common.hpp"

namespace cudamem {

// As PyTorch's own allocator does, since some kernels read past the end of a tensor.
inline size_t rounded(size_t nbytes) { return (nbytes + 511) / 512 * 512; }

inline bool is_small(size_t size) { return size <= 1 << 20; }

struct Block {
  size_t requested = 0;
  cudaStream_t stream = nullptr;
  DeviceIndex device = 0;
  Context context;  // the stack that made it, while history is on

  size_t size() const { return rounded(requested); }
};

class Ledger {
 public:
  // Both give the bytes that are then allocated on the block's device.
  int64_t add(void* ptr, const Block& block) {
    if (C10_UNLIKELY(devices_[block.device].stale.load())) refresh(block.device);
    const std::lock_guard lock(mutex_);
    blocks_[ptr] = block;
    Device& device = devices_[block.device];
    for (const size_t kind : kinds_of(block)) {
      device.own.allocation[kind].increase(1);
      device.own.allocated_bytes[kind].increase(block.size());
      device.own.active_bytes[kind].increase(block.size());
      device.own.requested_bytes[kind].increase(block.requested);
      device.raise_peaks(kind);
    }
    return device.allocated();
  }

  std::optional<int64_t> remove(void* ptr, Block& block) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(ptr);
    if (found == blocks_.end()) return std::nullopt;
    block = std::move(found->second);
    blocks_.erase(found);
    Device& device = devices_[block.device];
    for (const size_t kind : kinds_of(block)) {
      device.own.allocation[kind].decrease(1);
      device.own.allocated_bytes[kind].decrease(block.size());
      device.own.active_bytes[kind].decrease(block.size());
      device.own.requested_bytes[kind].decrease(block.requested);
    }
    return device.allocated();
  }

  std::optional<Block> find(const void* ptr) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(const_cast<void*>(ptr));
    if (found == blocks_.end()) return std::nullopt;
    return found->second;
  }

  bool has_blocks(DeviceIndex device) {
    const std::lock_guard lock(mutex_);
    return devices_[device].own.allocation[kAll].current != 0;
  }

  // In the order of their addresses.
  std::vector<std::pair<void*, Block>> list() {
    std::unique_lock lock(mutex_);
    std::vector<std::pair<void*, Block>> all(blocks_.begin(), blocks_.end());
    lock.unlock();
    std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.first < b.first; });
    return all;
  }

  // A peak is of the sum, so the native figures are read again before ours next rise.
  void note_native_change(DeviceIndex device) { devices_[device].stale = true; }

  void refresh(DeviceIndex index) {
    Device& device = devices_[index];
    device.stale = false;
    caching::DeviceStats now = native->getDeviceStats(index);
    const std::lock_guard lock(mutex_);
    device.theirs = std::move(now);
    for (const size_t kind : {kAll, kSmall, kLarge}) device.raise_peaks(kind);
  }

  // `supplied` is what the native allocator holds of the pools' memory. As with expandable
  // segments, memory in the pools counts in no figure for segments or for split blocks.
  caching::DeviceStats stats(DeviceIndex index, uint64_t supplied, bool with_pools) {
    refresh(index);
    const Reserved pools(index);
    const std::lock_guard lock(mutex_);
    Device& device = devices_[index];
    const caching::DeviceStats& own = device.own;
    caching::DeviceStats sum = device.theirs;
    for (const size_t kind : {kAll, kSmall, kLarge}) {
      combine(sum.allocation[kind], own.allocation[kind]);
      combine(sum.active[kind], own.allocation[kind]);
      combine(sum.allocated_bytes[kind], own.allocated_bytes[kind]);
      combine(sum.active_bytes[kind], own.active_bytes[kind]);
      combine(sum.requested_bytes[kind], own.requested_bytes[kind]);
    }

    auto& reserved = device.own.reserved_bytes;
    int64_t all = sum.reserved_bytes[kAll].current;
    if (with_pools) {
      all = excess(all, supplied) + pools.current;
      reserved[kAll].peak = std::max<int64_t>(reserved[kAll].peak, pools.high);
    }
    const int64_t small =
        std::min(all, sum.reserved_bytes[kSmall].current + own.allocated_bytes[kSmall].current);
    move_to(reserved[kSmall], small);
    move_to(reserved[kLarge], all - small);
    reserved[kAll].current = all;
    reserved[kAll].allocated = reserved[kSmall].allocated + reserved[kLarge].allocated;
    reserved[kAll].freed = reserved[kSmall].freed + reserved[kLarge].freed;
    for (const size_t kind : {kAll, kSmall, kLarge}) {
      reserved[kind].peak = std::max({reserved[kind].peak, reserved[kind].current,
                                      sum.reserved_bytes[kind].peak, sum.active_bytes[kind].peak});
    }
    sum.reserved_bytes = reserved;
    return sum;
  }

  void reset_accumulated(DeviceIndex index) {
    for_each_stat(index, [](Stat& stat) { stat.reset_accumulated(); });
  }

  void reset_peaks(DeviceIndex index) {
    for_each_stat(index, [](Stat& stat) { stat.reset_peak(); });
    refresh(index);
  }

 private:
  static constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

  struct Device {
    std::atomic<bool> stale{true};
    caching::DeviceStats theirs;
    caching::DeviceStats own;  // but its peaks and its reserved bytes include theirs

    int64_t allocated() const {
      return own.allocated_bytes[kAll].current + theirs.allocated_bytes[kAll].current;
    }

    void raise_peaks(size_t kind) {
      raise(own.allocation[kind], theirs.allocation[kind]);
      raise(own.allocated_bytes[kind], theirs.allocated_bytes[kind]);
      raise(own.active_bytes[kind], theirs.active_bytes[kind]);
      raise(own.requested_bytes[kind], theirs.requested_bytes[kind]);
    }
  };

  static std::array<size_t, 2> kinds_of(const Block& block) {
    return {kAll, is_small(block.size()) ? kSmall : kLarge};
  }

  static void raise(Stat& own, const Stat& theirs) {
    own.peak = std::max(own.peak, own.current + theirs.current);
  }

  static void combine(Stat& sum, const Stat& own) {
    sum.current += own.current;
    sum.allocated += own.allocated;
    sum.freed += own.freed;
    sum.peak = std::max({sum.peak, own.peak, sum.current});
  }

  template <class Action>
  void for_each_stat(DeviceIndex index, Action action) {
    const std::lock_guard lock(mutex_);
    caching::DeviceStats& own = devices_[index].own;
    for (auto* stats : {&own.allocation, &own.allocated_bytes, &own.active_bytes,
                        &own.requested_bytes, &own.reserved_bytes}) {
      std::for_each(stats->begin(), stats->end(), action);
    }
  }

  std::mutex mutex_;
  ska::flat_hash_map<void*, Block> blocks_;
  Device devices_[kMaxDevices];
};

inline Ledger& ledger = immortal<Ledger>();

}  // namespace cudamem

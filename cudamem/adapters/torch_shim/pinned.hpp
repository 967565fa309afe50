// PyTorch's allocator of pinned memory, on cudamem's pinned pool. What belongs to a graph or to a
// private pool stays with the native one, as does all else that only it can do.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "common.hpp"

namespace cudamem {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static inline PinnedAllocator* instance;
  std::atomic<bool> serving{false};

  explicit PinnedAllocator(at::HostAllocator* theirs) : native_(theirs) {}

  bool any_pool_open() const { return open_pools_ != 0; }

  c10::DataPtr allocate(size_t nbytes) override {
    if (!serving || nbytes == 0 || any_pool_open() || records_history()) {
      return native_->allocate(nbytes);
    }
    at::globalContext().lazyInitDevice(c10::kCUDA);
    bind();
    cudamem_pinned_block block;
    int status = support->allocate_pinned(client, &block, nbytes, -1);
    if (status == kNotReady) {
      // Like the native one, it opens no context on a device that the program does not use.
      const auto used = c10::cuda::getDeviceIndexWithPrimaryContext();
      status = support->allocate_pinned(client, &block, nbytes, used ? *used : current_device());
    }
    TORCH_CHECK(status != kOutOfMemory, "CUDA error: out of memory. cudamem cannot pin ",
                c10::CachingAllocator::format_size(nbytes),
                " more; cudamem.pinned_pool().report() shows its use and its limit");
    check(status, "allocating pinned memory");
    const std::lock_guard lock(mutex_);
    blocks_[address_of(block.ptr)] = {block, nbytes};
    count_.increase(1);
    bytes_.increase(nbytes);
    return {block.ptr, block.ptr, release, c10::Device(c10::kCPU)};
  }

  // `ptr` may lie anywhere in a block, and `context` may be another library's.
  bool record_event(void* ptr, void* context, c10::Stream stream) override {
    std::unique_lock lock(mutex_);
    if (auto found = blocks_.upper_bound(address_of(ptr)); found != blocks_.begin()) {
      auto& [start, block] = *--found;
      if (address_of(ptr) - start < block.size) {
        if (!std::count(block.streams.begin(), block.streams.end(), stream)) {
          block.streams.push_back(stream);
        }
        return true;
      }
    }
    lock.unlock();
    return native_->record_event(ptr, context, stream);
  }

  void empty_cache() override {
    native_->empty_cache();
    if (bound) check(support->trim_pinned(), "emptying the pinned cache");
  }

  at::HostStats get_stats() override {
    at::HostStats stats = native_->get_stats();
    const int64_t reserved = bound ? support->pinned_reserved() : 0;
    const std::lock_guard lock(mutex_);
    move_to(reserved_, serving || count_.current ? reserved : 0);
    reserved_.peak = std::max(reserved_.peak, bytes_.peak);
#ifdef HAS_active_requests
    add(stats.active_requests, count_);
    add(stats.active_bytes, bytes_);
    add(stats.allocations, count_);
    add(stats.allocated_bytes, reserved_);
#else
    add(stats.allocation, count_);
    add(stats.allocated_bytes, bytes_);
    add(stats.reserved_bytes, reserved_);
#endif
    return stats;
  }

  void reset_accumulated_stats() override {
    native_->reset_accumulated_stats();
    const std::lock_guard lock(mutex_);
    for (Stat* stat : {&count_, &bytes_, &reserved_}) stat->reset_accumulated();
  }

  void reset_peak_stats() override {
    get_stats();
    native_->reset_peak_stats();
    const std::lock_guard lock(mutex_);
    for (Stat* stat : {&count_, &bytes_, &reserved_}) stat->reset_peak();
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    std::memcpy(to, from, nbytes);
  }
  bool is_simple_data_ptr(const c10::DataPtr& ptr) const override {
    return native_->is_simple_data_ptr(ptr);
  }
  c10::DeleterFnPtr raw_deleter() const override { return nullptr; }  // there are two

#ifdef HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void*) const override {
    return std::nullopt;
  }
#endif
#ifdef HAS_begin_allocate_to_pool
  void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    native_->begin_allocate_to_pool(id, filter);
    note_pool(id, true);
  }
  void end_allocate_to_pool(MempoolId_t id) override {
    note_pool(id, false);
    native_->end_allocate_to_pool(id);
  }
  void release_pool(MempoolId_t id) override { native_->release_pool(id); }
#endif
#ifdef HAS_begin_allocate_current_thread_to_pool
  void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
    native_->begin_allocate_current_thread_to_pool(id);
    note_pool(id, true);
  }
  void end_allocate_current_thread_to_pool(MempoolId_t id) override {
    note_pool(id, false);
    native_->end_allocate_current_thread_to_pool(id);
  }
#endif
#ifdef HAS_create_pool
  void create_pool(MempoolId_t id) override { native_->create_pool(id); }
#endif
#ifdef HAS_get_pool_use_count
  int get_pool_use_count(MempoolId_t id) override { return native_->get_pool_use_count(id); }
#endif
#ifdef HAS_retain_pool
  bool retain_pool(MempoolId_t id) override { return native_->retain_pool(id); }
#endif
#ifdef HAS_is_host_mem_pool
  bool is_host_mem_pool(MempoolId_t id) override { return native_->is_host_mem_pool(id); }
#endif
#ifdef HAS_record_history
  void record_history(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                      caching::RecordContext when, bool clear) override {
    native_->record_history(enabled, gather, max_entries, when, clear);
  }
  bool is_history_enabled() const override { return native_->is_history_enabled(); }
  std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
    return native_->get_segments();
  }
  std::vector<TraceEntry> get_traces() override { return native_->get_traces(); }
  bool records_history() const { return is_history_enabled(); }
#else
  bool records_history() const { return false; }
#endif
#ifdef HAS_record_external_register
  void record_external_register(void* ptr, size_t size) override {
    native_->record_external_register(ptr, size);
  }
  void record_external_unregister(void* ptr) override { native_->record_external_unregister(ptr); }
#endif

 private:
  struct Block {
    cudamem_pinned_block memory;
    size_t size;
    std::vector<c10::Stream> streams;
  };

  static void release(void* ptr) {
    std::unique_lock lock(instance->mutex_);
    const Block block = std::move(instance->blocks_.extract(address_of(ptr)).mapped());
    instance->count_.decrease(1);
    instance->bytes_.decrease(block.size);
    lock.unlock();
    c10::SmallVector<cudamem_stream, 4> streams;
    for (const c10::Stream stream : block.streams) {
      streams.push_back({stream.device_index(), c10::cuda::CUDAStream(stream).stream()});
    }
    support->free_pinned(client, block.memory, streams.data(), streams.size());
  }

  static void add(Stat& sum, const Stat& own) {
    sum.peak = std::max(sum.peak + own.current, sum.current + own.peak);
    sum.current += own.current;
    sum.allocated += own.allocated;
    sum.freed += own.freed;
  }

  void note_pool(MempoolId_t id, bool open) {
    const std::lock_guard lock(mutex_);
    if (open) {
      pools_.insert(id);
    } else if (const auto found = pools_.find(id); found != pools_.end()) {
      pools_.erase(found);
    }
    open_pools_ = pools_.size();
  }

  at::HostAllocator* native_;
  std::mutex mutex_;
  std::map<uint64_t, Block> blocks_;
  std::multiset<MempoolId_t> pools_;  // that allocations may be going to
  std::atomic<size_t> open_pools_{0};
  Stat count_, bytes_, reserved_;
};

}  // namespace cudamem

// The segments of the native allocator's private pools. cudamem supplies them, so that they count
// toward a pool's limit and sleep with it. Those from a program's own allocator are only counted.
//
// The native allocator calls the classes here with its lock held.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "forwarder.hpp"
#include "history.hpp"
#include "sharing.hpp"

namespace cudamem {

struct HeldPool : cudamem_held_pool {
  explicit HeldPool(DeviceIndex device) : cudamem_held_pool(support->hold_pool(client, device)) {}
  HeldPool(const HeldPool&) = delete;
  ~HeldPool() { support->drop_pool(*this); }
};

using PoolPointer = std::shared_ptr<HeldPool>;

// What the calling thread's allocation in the native allocator may do if it needs a segment.
struct Supply {
  PoolPointer pool;  // null: fail

  explicit Supply(PoolPointer from)
      : pool(std::move(from)), outer_(std::exchange(current_, this)) {}
  Supply(const Supply&) = delete;
  ~Supply() { current_ = outer_; }

  static PoolPointer chosen() {
    return current_ ? current_->pool : std::make_shared<HeldPool>(current_device());
  }

 private:
  static inline thread_local Supply* current_ = nullptr;
  Supply* outer_;
};

struct Segment {
  uint64_t address;
  size_t size;
  DeviceIndex device;
  PoolPointer pool;
};

class Supplier final : public Forwarder {
 public:
  Supplier() : Forwarder(native) {}

  // A listener that came before the shim will register each segment, which then must never move.
  bool fixed = false;

  void* raw_alloc(size_t nbytes) override {
    const PoolPointer pool = Supply::chosen();
    void* ptr = nullptr;
    const int status =
        pool ? support->allocate_segment(client, *pool, &ptr, nbytes, fixed) : kOutOfMemory;
    if (status == kOutOfMemory) return nullptr;
    check(status, "allocating memory");
    const Segment segment{address_of(ptr), nbytes, current_device(), pool};
    // The native allocator reports this memory from now on.
    History::record_range(nullptr, segment.device, segment.address, nbytes, false);
    const std::lock_guard lock(mutex_);
    segments_[segment.address] = segment;
    bytes_[segment.device] += nbytes;
    return ptr;
  }

  void raw_delete(void* ptr) override {
    std::unique_lock lock(mutex_);
    const Segment segment = segments_.extract(address_of(ptr)).mapped();
    bytes_[segment.device] -= segment.size;
    lock.unlock();
    History::record_range(nullptr, segment.device, segment.address, segment.size, true);
    sharing.retire(ptr);
    api->free(client, ptr);
  }

  std::optional<Segment> find(uint64_t address) {
    const std::lock_guard lock(mutex_);
    const auto after = segments_.upper_bound(address);
    if (after == segments_.begin()) return std::nullopt;
    const Segment& segment = std::prev(after)->second;
    if (address >= segment.address + segment.size) return std::nullopt;
    return segment;
  }

  uint64_t bytes(DeviceIndex device) const { return bytes_[device]; }

 private:
  std::mutex mutex_;
  std::map<uint64_t, Segment> segments_;
  std::atomic<uint64_t> bytes_[kMaxDevices] = {};
};

inline Supplier* supplier;

// Wraps the allocator that a program gave to `torch.cuda.MemPool`, such as symmetric memory's.
class CountingSupplier final : public Forwarder {
 public:
  explicit CountingSupplier(SupplierPointer theirs) : Forwarder(&*theirs), theirs_(theirs) {}

  void* raw_alloc(size_t nbytes) override {
    const PoolPointer pool = Supply::chosen();
    if (!pool || !support->count_foreign(*pool, nbytes)) return nullptr;
    // Ends with this call if their allocator fails or throws.
    const std::shared_ptr<void> count(
        nullptr, [pool, nbytes](void*) { support->uncount_foreign(*pool, nbytes); });
    void* ptr = theirs_->raw_alloc(nbytes);
    const std::lock_guard lock(mutex_);
    if (ptr) counts_[ptr] = count;
    return ptr;
  }

  void raw_delete(void* ptr) override {
    theirs_->raw_delete(ptr);
    std::unique_lock lock(mutex_);
    const auto count = counts_.extract(ptr);
    lock.unlock();
  }

 private:
  SupplierPointer theirs_;
  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<void>> counts_;
};

// The native allocator's kind of pointer, to an allocator that it need not own.
template <class Pointer = SupplierPointer>
Pointer unowned(CUDAAllocator* allocator) {
  if constexpr (std::is_pointer_v<Pointer>) {
    return allocator;
  } else {
    return Pointer(Pointer(), allocator);
  }
}

// Where the native allocator owns no supplier, one wrapper serves all the pools of each for ever.
template <class Pointer>
Pointer counted(Pointer theirs) {
  if constexpr (std::is_pointer_v<Pointer>) {
    static std::mutex mutex;
    static auto& wrappers = immortal<std::map<Pointer, CountingSupplier>>();
    const std::lock_guard lock(mutex);
    return &wrappers.try_emplace(theirs, theirs).first->second;
  } else {
    return std::make_shared<CountingSupplier>(theirs);
  }
}

}  // namespace cudamem

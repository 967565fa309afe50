// The driver's stream-ordered allocator.
//
// A pool is one range of addresses over one Storage, so the race checker follows a byte from each
// allocation into the next. Allocating and freeing both count as writes.
#pragma once

#include "memory.hpp"

namespace sim {

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  // Memory is reserved and released in steps of this size.
  static constexpr size_t kStep = size_t{32} << 20;

  Pool(CUmemLocation location, size_t max_size, unsigned handle_types);
  explicit Pool(std::shared_ptr<Storage> imported);
  Pool(const Pool&) = delete;
  ~Pool();

  uintptr_t allocate(size_t size, Stream& stream);
  // With no stream, all work on the memory must be over.
  void free(Region& region, Stream* stream);
  // Makes another process's allocation visible.
  uintptr_t import_block(size_t offset, size_t size);
  void trim(size_t bytes_to_keep);
  void set_devices(uint32_t devices);

  Storage& storage();
  bool on_host() const { return location.type != CU_MEM_LOCATION_TYPE_DEVICE; }
  uint32_t devices() const { return devices_; }
  uint64_t reserved() const { return steps_.size() * kStep; }
  uint64_t used() const { return used_; }

  const CUmemoryPool handle = new_handle<CUmemoryPool>();
  const CUmemLocation location;
  const unsigned handle_types;
  const bool imported = false;
  bool exported = false;
  int follow_events = 1, opportunistic = 1, insert_waits = 1;
  uint64_t release_threshold = 0, reserved_high = 0, used_high = 0;

 private:
  struct Hole {
    size_t end;
    WaitTarget freed;

    bool idle() const { return freed.heads.empty() || freed.heads.front().seen(); }
  };

  bool can_reuse(const Hole& hole, const Stream& stream) const;
  std::optional<size_t> find_room(size_t size, const Stream& stream, bool may_wait);
  bool back(size_t begin, size_t end);
  void take(size_t begin, size_t end, Stream& stream);
  void merge_idle_holes();
  Region& add(size_t offset, size_t size);

  const size_t capacity_;
  std::shared_ptr<Storage> storage_;
  uintptr_t base_ = 0;                                  // 0 until it is first needed
  uint32_t devices_;                                    // a bit for each that has access
  std::map<size_t, Hole> holes_;                        // by offset
  std::map<size_t, std::optional<DeviceUsage>> steps_;  // by offset
  std::set<Region*> regions_;
  uint64_t used_ = 0;
};

}  // namespace sim

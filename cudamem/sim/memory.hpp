// The address space.
//
// Device addresses lie in inaccessible host mappings, so touching one faults. The bytes live
// elsewhere, in a Storage, and a table of regions leads from one to the other. Mapping a page is
// therefore no system call, and memory that no work touches costs nothing.
#pragma once

#include "storage.hpp"

namespace sim {

class Pool;

// Counts against a device's memory for as long as it lives.
class DeviceUsage {
 public:
  DeviceUsage(CUdevice device, size_t size);
  DeviceUsage(const DeviceUsage&) = delete;
  ~DeviceUsage();

 private:
  const CUdevice device_;
  const size_t size_;
};

struct Region {
  enum class Kind {
    kAllocation,
    kMapping,
    kHostAllocation,
    kRegistration,
    kVariable,
    kManaged,
    kPooled,
    kOpened,  // from a legacy IPC handle
    kExternal,
  };

  Kind kind;
  uintptr_t address = 0;
  size_t size = 0;
  CUdevice device = 0;
  Context* context = nullptr;  // none for a mapping or a pool's memory
  uint64_t id = new_id();
  std::shared_ptr<Storage> storage;
  size_t offset = 0;  // in the storage
  Pool* pool = nullptr;
  std::shared_ptr<void> owner;            // of whatever is given back along with the region
  uint32_t readers = ~0u, writers = ~0u;  // a bit for each device
  unsigned handle_types = 0;
  PendingAccesses users;

  uintptr_t end() const { return address + size; }
};

// Device addresses, with or without memory behind them.
struct Range {
  enum class Kind { kAllocation, kReservation, kPool };

  uintptr_t address;
  size_t size;
  Kind kind;

  uintptr_t end() const { return address + size; }
};

// The part of an access that falls in one region. Pageable memory has no region and no storage.
struct Piece {
  uintptr_t address;
  size_t size;
  char* data;
  std::shared_ptr<Storage> storage;
  size_t offset;   // in the storage
  Region* region;  // valid only until the lock is released
};

using Span = std::vector<Piece>;

// For the race checker only: it has no data.
inline Piece whole(Region& region) {
  return {region.address, region.size, nullptr, region.storage, region.offset, &region};
}

enum class Use { kRead, kWrite };

// memory.cpp

Region* find_region(uintptr_t address);
bool overlaps_region(uintptr_t address, size_t size);
Region& region_at(uintptr_t address, std::initializer_list<Region::Kind> kinds,
                  CUresult code = CUDA_ERROR_INVALID_VALUE);
Region& add_region(Region region);
void remove_region(Region& region);
void free_regions(Context& context);

// These make a region in the current context, for the caller to add.
Region context_region(Region::Kind kind, uintptr_t address, size_t size,
                      std::shared_ptr<Storage> storage);
Region allocate(Region::Kind kind, size_t size);

size_t free_bytes(CUdevice device);

const Range* find_range(uintptr_t address);
uintptr_t reserve_range(size_t size, size_t alignment, uintptr_t hint, Range::Kind kind);
void free_range(uintptr_t address);

// Fails a call that was given an address with nothing behind it.
[[noreturn]] void refuse_address(uintptr_t address);

// Whether these are ordinary addresses that the process has mapped.
bool is_host_memory(uintptr_t address, size_t size);

// Finds the bytes behind device or pinned addresses, as a copy on `context` may reach them.
Span resolve(uintptr_t address, size_t size, Use use, const Context& context);

// pool.cpp

// Brings every pool down to its release threshold.
void trim_pools();
// Takes idle memory back from pools until the device has `size` bytes free, if that is possible.
void make_room(CUdevice device, size_t size);

// races.cpp

// Pushes an operation, and reports it if it races with an earlier one.
void enqueue(Stream& stream, const Span& reads, const Span& writes, std::function<void()> run);
bool report_if_in_use(const Region& region);

}  // namespace sim

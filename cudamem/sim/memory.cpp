// The tables of the address space, and the calls that allocate, pin and free.
#include <sys/mman.h>

#include <algorithm>

#include "pool.hpp"

namespace sim {
namespace {

constexpr size_t kAllocationAlignment = 512;
constexpr size_t kAddressSpace = size_t{1} << 47;

auto& regions = *new std::map<uintptr_t, Region>;
auto& ranges = *new std::map<uintptr_t, Range>;
size_t used[kMaxDevices];

template <class Map>
typename Map::mapped_type* containing(Map& map, uintptr_t address) {
  auto next = map.upper_bound(address);
  if (next == map.begin()) return nullptr;
  auto& entry = std::prev(next)->second;
  return address < entry.end() ? &entry : nullptr;
}

template <class Map>
bool overlaps(Map& map, uintptr_t address, size_t size) {
  auto next = map.lower_bound(address + size);
  return next != map.begin() && std::prev(next)->second.end() > address;
}

size_t& counter(Region::Kind kind) {
  switch (kind) {
    case Region::Kind::kAllocation:
      return live.allocations;
    case Region::Kind::kMapping:
      return live.mappings;
    case Region::Kind::kHostAllocation:
      return live.host_allocations;
    case Region::Kind::kVariable:
      return live.variables;
    case Region::Kind::kManaged:
      return live.managed_allocations;
    case Region::Kind::kPooled:
      return live.pool_allocations;
    case Region::Kind::kOpened:
    case Region::Kind::kExternal:
      return live.imports;
    default:
      return live.registrations;
  }
}

// What cuMemAlloc takes from the device. The driver packs small requests and rounds large ones.
struct Allocation {
  Allocation(CUdevice device, size_t size)
      : unit(size > kGranularity / 2 ? kGranularity : kAllocationAlignment),
        usage(device, round_up(size, unit)),
        address(reserve_range(round_up(size, unit), unit, 0, Range::Kind::kAllocation)) {}
  ~Allocation() { free_range(address); }

  const size_t unit;
  const DeviceUsage usage;
  const uintptr_t address;
};

Region& region_to_free(uintptr_t address) {
  using Kind = Region::Kind;
  return region_at(address, {Kind::kAllocation, Kind::kManaged, Kind::kPooled, Kind::kExternal});
}

void wait_and_remove(uintptr_t address, Region::Kind kind, CUresult code) {
  Context& owner = *region_at(address, {kind}, code).context;
  Context& current = current_context();
  synchronize(owner.wait_target());
  if (&current != &owner) synchronize(current.wait_target());
  Region& region = region_at(address, {kind}, code);
  report_if_in_use(region);
  remove_region(region);
}

}  // namespace

DeviceUsage::DeviceUsage(CUdevice device, size_t size) : device_(device), size_(size) {
  make_room(device, size);
  require(size <= free_bytes(device), CUDA_ERROR_OUT_OF_MEMORY);
  used[device] += size;
  live.device_bytes += size;
}

DeviceUsage::~DeviceUsage() {
  used[device_] -= size_;
  live.device_bytes -= size_;
}

size_t free_bytes(CUdevice device) { return settings.memory - used[device]; }

Region* find_region(uintptr_t address) { return containing(regions, address); }

bool overlaps_region(uintptr_t address, size_t size) { return overlaps(regions, address, size); }

Region& region_at(uintptr_t address, std::initializer_list<Region::Kind> kinds, CUresult code) {
  Region* region = find_region(address);
  require(region && region->address == address, code);
  require(std::count(kinds.begin(), kinds.end(), region->kind), code);
  return *region;
}

Region& add_region(Region region) {
  // The system gives out again the addresses of host memory that was freed too soon.
  while (overlaps_region(region.address, region.size)) {
    Region& stale = std::prev(regions.lower_bound(region.end()))->second;
    if (stale.kind != Region::Kind::kRegistration) break;
    report("use after free: [%#zx, %#zx) was freed while it was registered", stale.address,
           stale.end());
    remove_region(stale);
  }
  ++counter(region.kind);
  if (region.storage->pinned()) live.pinned_bytes += region.size;
  return regions.emplace(region.address, std::move(region)).first->second;
}

void remove_region(Region& region) {
  --counter(region.kind);
  if (region.storage->pinned()) live.pinned_bytes -= region.size;
  if (region.kind == Region::Kind::kRegistration) region.storage->gone = true;
  regions.erase(uintptr_t{region.address});
}

void free_regions(Context& context) {
  for (auto next = regions.begin(); next != regions.end();) {
    Region& region = next++->second;
    if (region.context == &context) remove_region(region);
  }
}

Region context_region(Region::Kind kind, uintptr_t address, size_t size,
                      std::shared_ptr<Storage> storage) {
  Region region;
  region.kind = kind;
  region.address = address;
  region.size = size;
  region.context = &current_context();
  region.device = region.context->device;
  region.storage = std::move(storage);
  return region;
}

Region allocate(Region::Kind kind, size_t size) {
  require(size <= settings.memory, CUDA_ERROR_OUT_OF_MEMORY);
  auto allocation = std::make_shared<Allocation>(current_context().device, size);
  Region region = context_region(kind, allocation->address, size,
                                 std::make_shared<Storage>(Storage::Kind::kDevice, size));
  region.owner = allocation;
  return region;
}

const Range* find_range(uintptr_t address) { return containing(ranges, address); }

uintptr_t reserve_range(size_t size, size_t alignment, uintptr_t hint, Range::Kind kind) {
  require(size < kAddressSpace && alignment < kAddressSpace, CUDA_ERROR_OUT_OF_MEMORY);
  size = round_up(size, system_page());
  const size_t slack = alignment > system_page() ? alignment : 0;
  char* mapped = map_anonymous(hint, size + slack, PROT_NONE);
  const uintptr_t address = round_up(reinterpret_cast<uintptr_t>(mapped), alignment);
  const size_t head = address - reinterpret_cast<uintptr_t>(mapped);
  if (head > 0) munmap(mapped, head);
  if (slack > head) munmap(mapped + head + size, slack - head);
  ranges.emplace(address, Range{address, size, kind});
  return address;
}

void free_range(uintptr_t address) {
  munmap(reinterpret_cast<void*>(address), ranges.at(address).size);
  ranges.erase(address);
}

void refuse_address(uintptr_t address) {
  // A pool keeps freed memory mapped, so a GPU might have let this through.
  const Range* range = find_range(address);
  if (range && range->kind == Range::Kind::kPool) {
    report("use after free: %s was given %#zx, which is free in its pool", this_thread().function,
           address);
  }
  fail(CUDA_ERROR_INVALID_VALUE);
}

bool is_host_memory(uintptr_t address, size_t size) {
  if (address + size < address || overlaps(ranges, address, size)) return false;
  // This flushes nothing, and fails if any part is unmapped.
  const size_t lead = address % system_page();
  return msync(reinterpret_cast<void*>(address - lead), size + lead, MS_ASYNC) == 0;
}

Span resolve(uintptr_t address, size_t size, Use use, const Context& context) {
  Span span;
  while (size > 0) {
    Region* region = find_region(address);
    if (!region) refuse_address(address);
    // Only mappings join up with their neighbours.
    require(span.empty() || (region->kind == Region::Kind::kMapping &&
                             span.back().region->kind == Region::Kind::kMapping));
    // A copy can be carried out by the stream's device or by the memory's own.
    const uint32_t devices = 1u << context.device | 1u << region->device;
    require((use == Use::kWrite ? region->writers : region->readers) & devices);
    const size_t offset = region->offset + (address - region->address);
    const size_t length = std::min(size, region->end() - address);
    span.push_back(
        {address, length, region->storage->data() + offset, region->storage, offset, region});
    address += length;
    size -= length;
  }
  return span;
}

}  // namespace sim

using namespace sim;

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call(__func__, [&] {
    size_t unused = free_bytes(current_context().device);
    if (free) *free = unused - std::min(unused, settings.page_cache);
    if (total) *total = settings.memory;
  });
}

CUresult cuMemAlloc_v2(CUdeviceptr* out, size_t size) {
  return call(__func__, [&] {
    require(out && size > 0);
    Region region = allocate(Region::Kind::kAllocation, size);
    *out = region.address;
    add_region(std::move(region));
  });
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return call(__func__, [&] {
    if (!address) return;
    Region& region = region_to_free(address);
    if (region.pool) return region.pool->free(region, nullptr);
    wait_and_remove(address, region.kind, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return call(__func__, [&] {
    Stream& stream = use_stream(handle);
    if (!address) return;
    Region& region = region_to_free(address);
    require(region.pool || region.kind == Region::Kind::kAllocation, CUDA_ERROR_NOT_SUPPORTED);
    require(!stream.capture);  // a graph can free only what a graph allocated
    stream.order_with_legacy();
    if (region.pool) return region.pool->free(region, &stream);
    // No later call may use the address, but the memory comes back only when the stream gets here.
    enqueue(stream, {}, {whole(region)}, [kept_alive = region.owner] {});
    remove_region(region);
  });
}

CUresult cuMemHostAlloc(void** out, size_t size, unsigned flags) {
  return call(__func__, [&] {
    constexpr unsigned known =
        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require(out && !(flags & ~known));
    *out = nullptr;
    if (size == 0) return;
    require(size <= host_memory(), CUDA_ERROR_OUT_OF_MEMORY);
    auto storage = std::make_shared<Storage>(Storage::Kind::kHost, size);
    *out = storage->data();
    add_region(context_region(Region::Kind::kHostAllocation, reinterpret_cast<uintptr_t>(*out),
                              size, storage));
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return call(__func__, [&] {
    if (!pointer) return;
    wait_and_remove(reinterpret_cast<uintptr_t>(pointer), Region::Kind::kHostAllocation,
                    CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuMemHostRegister_v2(void* pointer, size_t size, unsigned flags) {
  return call(__func__, [&] {
    constexpr unsigned known =
        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY;
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    require(!(flags & CU_MEMHOSTREGISTER_IOMEMORY), CUDA_ERROR_NOT_SUPPORTED);
    require(pointer && size > 0 && !(flags & ~known) && is_host_memory(address, size));
    require(!overlaps_region(address, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    Region region = context_region(
        Region::Kind::kRegistration, address, size,
        std::make_shared<Storage>(Storage::Kind::kBorrowed, size, static_cast<char*>(pointer)));
    if (flags & CU_MEMHOSTREGISTER_READ_ONLY) region.writers = 0;
    add_region(std::move(region));
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return call(__func__, [&] {
    require(pointer);
    wait_and_remove(reinterpret_cast<uintptr_t>(pointer), Region::Kind::kRegistration,
                    CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  });
}

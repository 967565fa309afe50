// Virtual memory management: reservations, pages and mappings.
#include "memory.hpp"

using namespace sim;

namespace {

// Lives while its handle or any mapping does.
struct Page {
  Page(CUdevice device, size_t size, unsigned handle_types)
      : device(device),
        size(size),
        handle_types(handle_types),
        usage(std::in_place, device, size),
        storage(std::make_shared<Storage>(Storage::Kind::kDevice, size)) {
    ++live.pages;
  }
  explicit Page(std::shared_ptr<Storage> imported)
      : device(imported->trailer->location.id),
        size(imported->trailer->size),
        handle_types(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
        storage(std::move(imported)) {
    ++live.pages;
  }
  ~Page() { --live.pages; }

  const CUdevice device;
  const size_t size;
  const unsigned handle_types;
  const std::optional<DeviceUsage> usage;  // none if it was imported
  const std::shared_ptr<Storage> storage;
};

auto& pages = *new std::map<CUmemGenericAllocationHandle, std::shared_ptr<Page>>;

CUmemGenericAllocationHandle add_page(std::shared_ptr<Page> page) {
  const auto handle = reinterpret_cast<uintptr_t>(new_handle<void*>());
  pages.emplace(handle, std::move(page));
  return handle;
}

bool granular(size_t value) { return value % kGranularity == 0; }

CUdevice device_at(const CUmemLocation& location) {
  require(location.type != CU_MEM_LOCATION_TYPE_INVALID);
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_NOT_SUPPORTED);
  check_device(location.id);
  return location.id;
}

CUdevice check_properties(const CUmemAllocationProp* properties) {
  require(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  require(!(properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          CUDA_ERROR_NOT_SUPPORTED);
  return device_at(properties->location);
}

// The range must be made of whole mappings, with no gaps.
std::vector<Region*> whole_mappings(uintptr_t address, size_t size) {
  require(size > 0);
  std::vector<Region*> mappings;
  while (size > 0) {
    Region* region = find_region(address);
    require(region && region->kind == Region::Kind::kMapping);
    require(region->address == address && region->size <= size);
    mappings.push_back(region);
    address += region->size;
    size -= region->size;
  }
  return mappings;
}

}  // namespace

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  return call(__func__, [&] {
    require(out && static_cast<unsigned>(option) <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    check_properties(properties);
    *out = kGranularity;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return call(__func__, [&] {
    require(out && size > 0 && granular(size) && granular(hint) && flags == 0);
    require((alignment & (alignment - 1)) == 0);
    *out = reserve_range(size, alignment > kGranularity ? alignment : kGranularity, hint,
                         Range::Kind::kReservation);
    ++live.reservations;
    live.reserved_address_bytes += size;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    const Range* range = find_range(address);
    require(range && range->kind == Range::Kind::kReservation && range->address == address &&
            range->size == size);
    require(!overlaps_region(address, size));
    free_range(address);
    --live.reservations;
    live.reserved_address_bytes -= size;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return call(__func__, [&] {
    require(out && size > 0 && granular(size) && flags == 0);
    const CUdevice device = check_properties(properties);
    *out = add_page(std::make_shared<Page>(device, size, properties->requestedHandleTypes));
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&] { require(pages.erase(handle) == 1); });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return call(__func__, [&] {
    auto found = pages.find(handle);
    require(found != pages.end() && size > 0 && granular(address) && granular(size) && flags == 0);
    const Page& page = *found->second;
    require(offset == 0 && size == page.size, CUDA_ERROR_NOT_SUPPORTED);
    const Range* range = find_range(address);
    require(range && range->kind == Range::Kind::kReservation && size <= range->end() - address);
    require(!overlaps_region(address, size));

    Region region;
    region.kind = Region::Kind::kMapping;
    region.address = address;
    region.size = size;
    region.device = page.device;
    region.storage = page.storage;
    region.owner = found->second;
    region.readers = region.writers = 0;
    region.handle_types = page.handle_types;
    add_region(std::move(region));
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    bool reported = false;
    for (Region* mapping : whole_mappings(address, size)) {
      reported = reported || report_if_in_use(*mapping);
      remove_region(*mapping);
    }
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                        size_t count) {
  return call(__func__, [&] {
    require(grants && count > 0);
    uint32_t named = 0, readers = 0, writers = 0;
    for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
      const uint32_t bit = 1u << device_at(grant->location);
      const bool writes = grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      const bool reads = writes || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
      require(reads || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE);
      named |= bit;
      if (reads) readers |= bit;
      if (writes) writers |= bit;
    }
    for (Region* mapping : whole_mappings(address, size)) {
      mapping->readers = (mapping->readers & ~named) | readers;
      mapping->writers = (mapping->writers & ~named) | writers;
    }
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return call(__func__, [&] {
    require(out && flags == 0 && pages.count(handle));
    const Page& page = *pages.at(handle);
    require(page.handle_types && type == page.handle_types && page.usage);
    page.storage->share(Shared::kPage, on_device(page.device));
    *static_cast<int*>(out) = page.storage->new_descriptor();
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return call(__func__, [&] {
    require(out);
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED);
    *out = add_page(std::make_shared<Page>(
        Storage::open(reinterpret_cast<intptr_t>(descriptor), Shared::kPage)));
  });
}

// Managed memory. It stays on the host and takes no device memory; advice is only remembered.
#include <algorithm>

#include "memory.hpp"

using namespace sim;

namespace {

constexpr CUmemLocation kNowhere{CU_MEM_LOCATION_TYPE_INVALID, CU_DEVICE_INVALID};

struct Advice {
  bool read_mostly = false;
  CUmemLocation preferred = kNowhere, prefetched = kNowhere;
  std::set<int> accessed_by;
};

// Each entry holds from its offset up to the next one's.
using AdviceRanges = std::map<size_t, Advice>;

const Region& managed_region(uintptr_t address, size_t size) {
  const Region* region = find_region(address);
  require(region && region->kind == Region::Kind::kManaged && size <= region->end() - address);
  return *region;
}

// The advice of exactly the system pages that the range touches.
std::vector<Advice*> advice_for(uintptr_t address, size_t size) {
  require(size > 0);
  const Region& region = managed_region(address, size);
  auto& ranges = *static_cast<AdviceRanges*>(region.owner.get());
  auto split = [&](size_t at) {
    return ranges.try_emplace(at, std::prev(ranges.upper_bound(at))->second).first;
  };
  const size_t offset = address - region.address;
  const auto last = split(round_up(offset + size, system_page()));
  std::vector<Advice*> found;
  for (auto next = split(offset - offset % system_page()); next != last; ++next) {
    found.push_back(&next->second);
  }
  return found;
}

CUmemLocation from_ordinal(CUdevice device) {
  if (device == CU_DEVICE_CPU) return {CU_MEM_LOCATION_TYPE_HOST, CU_DEVICE_CPU};
  return on_device(device);
}

int to_ordinal(CUmemLocation location) {
  if (location.type == CU_MEM_LOCATION_TYPE_INVALID) return CU_DEVICE_INVALID;
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
}

CUmemLocation destination(CUmemLocation location) {
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) return from_ordinal(CU_DEVICE_CPU);
  if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT) {
    return {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
  }
  check_location(location);
  return location;
}

// A stream operation that touches no bytes and that no graph can hold.
void enqueue_hint(Stream& stream) {
  check_not_capturing(stream);
  stream.order_with_legacy();
  enqueue(stream, {}, {}, [] {});
}

void prefetch(uintptr_t address, size_t size, CUmemLocation location, CUstream handle) {
  Stream& stream = use_stream(handle);
  location = destination(location);
  const std::vector<Advice*> pages = advice_for(address, size);
  enqueue_hint(stream);
  for (Advice* advice : pages) advice->prefetched = location;
}

void advise(uintptr_t address, size_t size, CUmem_advise kind, CUmemLocation location) {
  require(kind >= CU_MEM_ADVISE_SET_READ_MOSTLY && kind <= CU_MEM_ADVISE_UNSET_ACCESSED_BY);
  if (kind >= CU_MEM_ADVISE_SET_ACCESSED_BY) {
    require(location.type <= CU_MEM_LOCATION_TYPE_HOST);
    location = destination(location);
  } else {
    location = kind == CU_MEM_ADVISE_SET_PREFERRED_LOCATION ? destination(location) : kNowhere;
  }
  for (Advice* advice : advice_for(address, size)) {
    if (kind <= CU_MEM_ADVISE_UNSET_READ_MOSTLY) {
      advice->read_mostly = kind == CU_MEM_ADVISE_SET_READ_MOSTLY;
    } else if (kind <= CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION) {
      advice->preferred = location;
    } else if (kind == CU_MEM_ADVISE_SET_ACCESSED_BY) {
      advice->accessed_by.insert(location.id);
    } else {
      advice->accessed_by.erase(location.id);
    }
  }
}

// What holds for every page.
Advice common(const std::vector<Advice*>& pages) {
  Advice all = *pages.front();
  auto agree = [](CUmemLocation& kept, CUmemLocation other) {
    if (kept.type != other.type || kept.id != other.id) kept = kNowhere;
  };
  for (const Advice* page : pages) {
    all.read_mostly = all.read_mostly && page->read_mostly;
    agree(all.preferred, page->preferred);
    agree(all.prefetched, page->prefetched);
    for (int device : std::set(all.accessed_by)) {
      if (!page->accessed_by.count(device)) all.accessed_by.erase(device);
    }
  }
  return all;
}

int answer(const Advice& advice, CUmem_range_attribute attribute) {
  switch (attribute) {
    case CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY:
      return advice.read_mostly;
    case CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION:
      return to_ordinal(advice.preferred);
    case CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE:
      return advice.preferred.type;
    case CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID:
      return advice.preferred.id;
    case CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION:
      return to_ordinal(advice.prefetched);
    case CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE:
      return advice.prefetched.type;
    case CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID:
      return advice.prefetched.id;
    default:
      fail(CUDA_ERROR_INVALID_VALUE);
  }
}

}  // namespace

CUresult cuMemAllocManaged(CUdeviceptr* out, size_t size, unsigned flags) {
  return call(__func__, [&] {
    require(out && size > 0 && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    require(size <= settings.memory + host_memory(), CUDA_ERROR_OUT_OF_MEMORY);
    auto storage = std::make_shared<Storage>(Storage::Kind::kManaged, size);
    *out = reinterpret_cast<uintptr_t>(storage->data());
    Region region = context_region(Region::Kind::kManaged, *out, size, storage);
    region.owner = std::make_shared<AdviceRanges>(AdviceRanges{{0, Advice()}});
    add_region(std::move(region));
  });
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t size, CUdevice device, CUstream stream) {
  return call(__func__, [&] { prefetch(address, size, from_ordinal(device), stream); });
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr address, size_t size, CUmemLocation location,
                               unsigned flags, CUstream stream) {
  return call(__func__, [&] {
    require(flags == 0);
    prefetch(address, size, location, stream);
  });
}

CUresult cuMemAdvise(CUdeviceptr address, size_t size, CUmem_advise advice, CUdevice device) {
  return call(__func__, [&] { advise(address, size, advice, from_ordinal(device)); });
}

CUresult cuMemAdvise_v2(CUdeviceptr address, size_t size, CUmem_advise advice,
                        CUmemLocation location) {
  return call(__func__, [&] { advise(address, size, advice, location); });
}

CUresult cuMemRangeGetAttribute(void* data, size_t room, CUmem_range_attribute attribute,
                                CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    int* out = static_cast<int*>(data);
    const size_t count = room / sizeof *out;
    require(out && count > 0 && room % sizeof *out == 0);
    const Advice advice = common(advice_for(address, size));
    if (attribute == CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY) {
      std::fill_n(out, count, CU_DEVICE_INVALID);
      std::copy_n(advice.accessed_by.begin(), std::min(count, advice.accessed_by.size()), out);
    } else {
      require(count == 1);
      *out = answer(advice, attribute);
    }
  });
}

// The device has concurrent managed access, so an attachment restricts nothing.
CUresult cuStreamAttachMemAsync(CUstream handle, CUdeviceptr address, size_t size, unsigned flags) {
  return call(__func__, [&] {
    Stream& stream = use_stream(handle);
    const Region& region = managed_region(address, size);
    require(address == region.address && (size == 0 || size == region.size));
    require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST ||
            (flags == CU_MEM_ATTACH_SINGLE && handle));
    enqueue_hint(stream);
  });
}

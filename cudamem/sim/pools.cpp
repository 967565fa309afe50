// The calls on the driver's pools.
#include <algorithm>

#include "pool.hpp"

using namespace sim;

namespace {

auto& pools = *new std::map<CUmemoryPool, std::shared_ptr<Pool>>;
CUmemoryPool defaults[kMaxDevices];

// The inside of a CUmemPoolPtrExportData.
struct SharedBlock {
  uint64_t token;
  size_t offset, size;
};

Pool& find_pool(CUmemoryPool handle) {
  return *find(pools, handle, "pool", CUDA_ERROR_INVALID_VALUE);
}

template <class... Arguments>
CUmemoryPool add_pool(Arguments... arguments) {
  auto pool = std::make_shared<Pool>(arguments...);
  return pools.emplace(pool->handle, pool).first->first;
}

int* policy(Pool& pool, CUmemPool_attribute attribute) {
  if (attribute == CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES) return &pool.follow_events;
  if (attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC) return &pool.opportunistic;
  if (attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES) return &pool.insert_waits;
  return nullptr;
}

uint64_t byte_count(const Pool& pool, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
      return pool.release_threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
      return pool.reserved();
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      return pool.reserved_high;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
      return pool.used();
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      return pool.used_high;
    default:
      fail(CUDA_ERROR_INVALID_VALUE);
  }
}

void set_byte_count(Pool& pool, CUmemPool_attribute attribute, uint64_t value) {
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    pool.release_threshold = value;
  } else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH && value == 0) {
    pool.reserved_high = pool.reserved();
  } else {
    require(attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH && value == 0);
    pool.used_high = pool.used();
  }
}

}  // namespace

CUresult cuMemPoolCreate(CUmemoryPool* out, const CUmemPoolProps* properties) {
  return call(__func__, [&] {
    require(out && properties && !properties->win32SecurityAttributes);
    require(properties->allocType != CU_MEM_ALLOCATION_TYPE_MANAGED, CUDA_ERROR_NOT_SUPPORTED);
    require(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
    require(std::all_of(std::begin(properties->reserved), std::end(properties->reserved),
                        [](unsigned char byte) { return byte == 0; }));
    const CUmemLocation location = properties->location;
    const unsigned handle_types = properties->handleTypes;
    require(location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
            (location.id >= 0 && location.id < settings.devices));
    check_location(location);
    require(location.type != CU_MEM_LOCATION_TYPE_HOST ||
            (handle_types == 0 && driver_version() >= 13000));
    require(!(handle_types & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), CUDA_ERROR_NOT_SUPPORTED);
    require(!(properties->usage & ~CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS));
    require(properties->usage == 0, CUDA_ERROR_NOT_SUPPORTED);  // an H200 has no such engine
    *out = add_pool(location, properties->maxSize, handle_types);
    ++live.pools;
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return call(__func__, [&] {
    Pool& pool = find_pool(handle);
    require(pool.on_host() || defaults[pool.location.id] != handle);
    pool.release_threshold = 0;  // live allocations keep the rest
    pool.trim(0);
    live.pools -= pools.erase(handle);
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* out, CUdevice device) {
  return call(__func__, [&] {
    require(out);
    check_device(device);
    if (!defaults[device]) defaults[device] = add_pool(on_device(device), 0, 0);
    *out = defaults[device];
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return call(__func__, [&] {
    require(value);
    Pool& pool = find_pool(handle);
    if (const int* flag = policy(pool, attribute)) {
      *static_cast<int*>(value) = *flag;
    } else {
      *static_cast<uint64_t*>(value) = byte_count(pool, attribute);
    }
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return call(__func__, [&] {
    require(value);
    Pool& pool = find_pool(handle);
    if (int* flag = policy(pool, attribute)) {
      *flag = *static_cast<int*>(value) != 0;
    } else {
      set_byte_count(pool, attribute, *static_cast<uint64_t*>(value));
    }
  });
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool handle,
                            CUmemLocation* location) {
  return call(__func__, [&] {
    require(flags && location);
    const Pool& pool = find_pool(handle);
    check_location(*location);
    const bool device = location->type == CU_MEM_LOCATION_TYPE_DEVICE;
    const bool allowed = device ? pool.devices() >> location->id & 1 : pool.on_host();
    *flags = allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* grants, size_t count) {
  return call(__func__, [&] {
    require(grants && count > 0);
    Pool& pool = find_pool(handle);
    uint32_t devices = pool.devices();
    for (const CUmemAccessDesc* grant = grants; grant != grants + count; ++grant) {
      require(grant->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
      check_device(grant->location.id);
      const bool allowed = grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      const bool resident = !pool.on_host() && grant->location.id == pool.location.id;
      require(allowed || !resident, CUDA_ERROR_INVALID_DEVICE);
      require(grant->flags != CU_MEM_ACCESS_FLAGS_PROT_READ, CUDA_ERROR_NOT_SUPPORTED);
      require(allowed || grant->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE);
      const uint32_t bit = 1u << grant->location.id;
      devices = allowed ? devices | bit : devices & ~bit;
    }
    pool.set_devices(devices);
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t bytes_to_keep) {
  return call(__func__, [&] { find_pool(handle).trim(bytes_to_keep); });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, size_t size, CUmemoryPool handle,
                                 CUstream stream_handle) {
  return call(__func__, [&] {
    Pool& pool = find_pool(handle);
    Stream& stream = use_stream(stream_handle);
    require(out && !pool.imported);
    require(!stream.capture, CUDA_ERROR_NOT_SUPPORTED);  // graphs that own memory are not modelled
    *out = size ? pool.allocate(size, stream) : 0;
  });
}

CUresult cuMemPoolExportToShareableHandle(void* out, CUmemoryPool handle,
                                          CUmemAllocationHandleType type,
                                          unsigned long long flags) {
  return call(__func__, [&] {
    Pool& pool = find_pool(handle);
    require(out && flags == 0 && pool.handle_types && type == pool.handle_types && !pool.imported);
    *static_cast<int*>(out) = pool.storage().new_descriptor();
    pool.exported = true;
  });
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* out, void* descriptor,
                                            CUmemAllocationHandleType type,
                                            unsigned long long flags) {
  return call(__func__, [&] {
    require(out && flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    *out = add_pool(Storage::open(reinterpret_cast<intptr_t>(descriptor), Shared::kPool));
    ++live.pools;
  });
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* out, CUdeviceptr address) {
  return call(__func__, [&] {
    const Region& region = region_at(address, {Region::Kind::kPooled});
    require(out && region.pool->exported);
    pack(SharedBlock{region.storage->trailer->token, region.offset, region.size}, *out);
  });
}

CUresult cuMemPoolImportPointer(CUdeviceptr* out, CUmemoryPool handle,
                                CUmemPoolPtrExportData* data) {
  return call(__func__, [&] {
    Pool& pool = find_pool(handle);
    require(out && data && pool.imported);
    const auto block = unpack<SharedBlock>(*data);
    require(block.token == pool.storage().trailer->token);
    *out = pool.import_block(block.offset, block.size);
  });
}

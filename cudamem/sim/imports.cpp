// Memory from elsewhere that needs no reservation: legacy IPC handles and external memory.
#include <unistd.h>

#include "memory.hpp"

namespace sim {
namespace {

// The addresses of an imported region.
struct ImportedRange {
  explicit ImportedRange(size_t size)
      : address(reserve_range(size, kGranularity, 0, Range::Kind::kAllocation)) {}
  ImportedRange(const ImportedRange&) = delete;
  ~ImportedRange() { free_range(address); }

  const uintptr_t address;
  size_t opens = 1;
};

struct External {
  Context* context;
  std::shared_ptr<Storage> storage;
  size_t size;
  std::vector<std::weak_ptr<ImportedRange>> buffers;
};

auto& externals = *new std::map<CUexternalMemory, External>;
auto& opened =
    *new std::map<std::pair<Context*, uint64_t>, std::weak_ptr<ImportedRange>>;  // by token

std::shared_ptr<ImportedRange> add_imported_range(Region::Kind kind,
                                                  const std::shared_ptr<Storage>& storage,
                                                  size_t offset, size_t size) {
  auto range = std::make_shared<ImportedRange>(size);
  Region region = context_region(kind, range->address, size, storage);
  region.device = storage->trailer->location.id;
  region.offset = offset;
  region.owner = range;
  add_region(std::move(region));
  return range;
}

External& find_external(CUexternalMemory handle) {
  External& external = find(externals, handle, "external memory");
  external.context->check();
  return external;
}

}  // namespace

void destroy_external_memory(Context& context) {
  for (auto next = externals.begin(); next != externals.end();) {
    next = next->second.context == &context ? externals.erase(next) : std::next(next);
  }
  live.external_memories = externals.size();
}

}  // namespace sim

using namespace sim;

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return call(__func__, [&] {
    require(out);
    const Region& region = region_at(address, {Region::Kind::kAllocation});
    pack(region.storage->share(Shared::kAllocation, on_device(region.device)), *out);
  });
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* out, CUipcMemHandle handle, unsigned flags) {
  return call(__func__, [&] {
    require(out && flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    const auto storage = Storage::open(unpack<ExportHandle>(handle), Shared::kAllocation);
    auto& known = opened[{&current_context(), storage->trailer->token}];
    if (const auto range = known.lock()) {
      ++range->opens;
    } else {
      known = add_imported_range(Region::Kind::kOpened, storage, 0, storage->trailer->size);
    }
    *out = known.lock()->address;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call(__func__, [&] {
    Region& region = region_at(address, {Region::Kind::kOpened});
    if (--static_cast<ImportedRange*>(region.owner.get())->opens > 0) return;
    const Context& context = *region.context;
    opened.erase({region.context, region.storage->trailer->token});
    report_if_in_use(region);
    remove_region(region);
    force(context.wait_target()
              .heads);  // the driver may wait for the device, but does not promise to
  });
}

CUresult cuImportExternalMemory(CUexternalMemory* out,
                                const CUDA_EXTERNAL_MEMORY_HANDLE_DESC* description) {
  return call(__func__, [&] {
    require(out && description && description->flags <= CUDA_EXTERNAL_MEMORY_DEDICATED);
    require(description->type == CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD,
            CUDA_ERROR_NOT_SUPPORTED);
    const auto storage = Storage::open(description->handle.fd, Shared::kPage);
    require(description->size > 0 && description->size <= storage->trailer->size);
    close(description->handle.fd);  // it is ours, now that nothing can fail
    *out = new_handle<CUexternalMemory>();
    externals.emplace(*out, External{&current_context(), storage, description->size, {}});
    ++live.external_memories;
  });
}

CUresult cuExternalMemoryGetMappedBuffer(CUdeviceptr* out, CUexternalMemory handle,
                                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC* buffer) {
  return call(__func__, [&] {
    External& external = find_external(handle);
    require(out && buffer && buffer->flags == 0 && buffer->size > 0);
    require(buffer->offset < external.size && buffer->size <= external.size - buffer->offset);
    const auto range =
        add_imported_range(Region::Kind::kExternal, external.storage, buffer->offset, buffer->size);
    external.buffers.push_back(range);
    *out = range->address;
  });
}

CUresult cuDestroyExternalMemory(CUexternalMemory handle) {
  return call(__func__, [&] {
    for (const auto& buffer : find_external(handle).buffers) {
      if (buffer.expired()) continue;
      // It may no longer be used, but must still be freed.
      Region& region = *find_region(buffer.lock()->address);
      report_if_in_use(region);
      region.readers = region.writers = 0;
    }
    live.external_memories -= externals.erase(handle);
  });
}

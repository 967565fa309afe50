// PyTorch's CUDA allocator: cudamem's pools, in front of PyTorch's own allocator. torch_build.py
// compiles it on first use, since PyTorch's classes change between releases.

#include <c10/core/StorageImpl.h>
#include <dlfcn.h>

#include <cstring>

#include "blocks.hpp"
#include "snapshot.hpp"

namespace cudamem {

// NCCL's backends register each segment that a snapshot or a tracker shows them, and would then
// use pages that have since moved. They call from C++, so only Python is shown the pools' memory.
inline bool is_in_python_bindings(void* code) {
  Dl_info info;
  return dladdr(code, &info) && std::strstr(info.dli_fname, "libtorch_python");
}

inline void hear_native_event(const TraceEntry& event) {
  ledger.note_native_change(event.device_);
  if (!history.enabled()) return;
  TraceEntry copy = event;
  if (PrivatePools::is_empty_pool(event.mempool_)) copy.mempool_ = kDefaultPool;
  history.record(std::move(copy));
}

inline void apply_memory_fraction(DeviceIndex device) {
  const double fraction = native->getMemoryFraction(device);
  const uint64_t limit = fraction < 1 ? fraction * DeviceMemory(device).total : kNoLimit;
  check(api->set_limit(client, device, limit), "setting the memory fraction");
}

class Allocator final : public Forwarder {
 public:
  Allocator() : Forwarder(native), caching_(native->isEnabled()) {}

  void enable(bool value) override {
    native->enable(value);
    caching_ = value;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    if (C10_UNLIKELY(!caching_)) return native->allocate(nbytes);
    const DeviceIndex device = current_device();
    void* ptr = allocate_block(nbytes, device, c10::cuda::getCurrentCUDAStream(device));
    return {ptr, ptr, free_block, c10::Device(c10::kCUDA, device)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return caching_ ? free_block : native->raw_deleter();
  }

  void* raw_alloc(size_t nbytes) override {
    return raw_alloc_with_stream(nbytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t nbytes, cudaStream_t stream) override {
    if (C10_UNLIKELY(!caching_)) return native->raw_alloc_with_stream(nbytes, stream);
    return allocate_block(nbytes, current_device(), stream);
  }

  void raw_delete(void* ptr) override {
    if (!free_own_block(ptr)) native->raw_delete(ptr);
  }

  void* getBaseAllocation(void* ptr, size_t* size) override {
    const std::optional<Block> block = ledger.find(ptr);
    if (!block) return native->getBaseAllocation(ptr, size);
    if (size) *size = block->size();
    return ptr;
  }

  void recordStream(const c10::DataPtr& ptr, c10::cuda::CUDAStream stream) override {
    if (ptr.get_deleter() != free_block) return native->recordStream(ptr, stream);
    if (ledger.find(ptr.get())) {
      return check(support->record_stream(client, ptr.get(), stream.device_index(), stream),
                   "recording a stream");
    }
    // The native allocator ignores a pointer that lacks its deleter.
    c10::DataPtr theirs(ptr.get(), ptr.get(), native_deleter, ptr.device());
    const auto keep = c10::make_scope_exit([&] { theirs.release_context(); });
    native->recordStream(theirs, stream);
  }

#ifdef HAS_allocation_stream_info
  // With no answer, PyTorch makes a lazy clone at once.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* ptr) const override {
    return ledger.find(ptr) ? std::nullopt : native->allocation_stream_info(ptr);
  }
#endif

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t nbytes, void* address) override {
    c10::DataPtr ptr = native->allocateWithAddress(nbytes, address);
    adopt(ptr);
    return ptr;
  }
#endif

  // A MemPool calls it with its id as it ends, and then only that pool's memory is to go.
  void emptyCache(MempoolId_t id) override {
    if (!bound) return native->emptyCache(id);
    std::vector<uint64_t> supplied(c10::cuda::device_count());
    for (DeviceIndex device = 0; device < std::ssize(supplied); ++device) {
      supplied[device] = supplier->bytes(device);
    }
    native->emptyCache(id);
    for (DeviceIndex device = 0; device < std::ssize(supplied); ++device) {
      const uint64_t returned = excess(supplied[device], supplier->bytes(device));
      if (id == kDefaultPool) {
        check(trim(device), "emptying the cache");
      } else if (returned) {
        trim(device, returned);  // in a destructor, so it must not throw
      }
    }
  }

  // The largest workspace that cudnn.benchmark may try.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    if (!serving) return native->cacheInfo(device, largest);
    bind();
    const cudamem_stats stats = client_stats(device);
    const uint64_t cached = excess(stats.pool_reserved_current, stats.pool_used_current);
    *largest = std::min<uint64_t>({DeviceMemory(device).free + cached,
                                   excess(stats.pool_max_size, stats.pool_used_current),
                                   excess(stats.limit, stats.used_current)});
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native->setMemoryFraction(fraction, device);
    if (bound) apply_memory_fraction(device);
  }

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    if (!bound || device < 0 || device >= c10::cuda::device_count()) {
      return native->getDeviceStats(device);
    }
    return device_stats(device);
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    getDeviceStats(device);  // so that what was reserved until now is not counted later
    native->resetAccumulatedStats(device);
    ledger.reset_accumulated(device);
  }

  void resetPeakStats(DeviceIndex device) override {
    getDeviceStats(device);
    native->resetPeakStats(device);
    ledger.reset_peaks(device);
    if (bound) check(api->reset_peaks(client, device), "resetting the peaks");
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, SupplierPointer theirs) override {
    if (!serves(device)) return native->createOrIncrefPool(device, id, theirs);
    private_pools.hold(device, id, theirs);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, StreamFilter filter) override {
    if (!serves(device)) return native->beginAllocateToPool(device, id, filter);
    private_pools.hold(device, id, nullptr);
    const auto release = c10::make_scope_exit([&] { native->releasePool(device, id); });
    native->beginAllocateToPool(device, id, filter);  // which counts a use of its own
    private_pools.open(device, id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    private_pools.close(device, id);
    native->endAllocateToPool(device, id);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta = native->setCheckpointPoolState(device, state);
    for (c10::DataPtr& ptr : delta.dataptrs_allocd) adopt(ptr);
    return delta;
  }

#ifdef HAS_use_on_oom
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
    native->setUseOnOOM(device, id, use);
    private_pools.set_use_on_oom(device, id, use);
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override {
    native->setUseOnOOM(device, id);
    private_pools.set_use_on_oom(device, id, true);
  }
#endif

  caching::SnapshotInfo snapshot(SNAPSHOT_PARAMETERS) override {
    if (!bound) return native->snapshot(SNAPSHOT_ARGUMENTS);
    auto traces = include_traces ? history.traces() : decltype(history.traces())();
    caching::SnapshotInfo info = native->snapshot(SNAPSHOT_ARGUMENTS);
    if (include_traces) info.device_traces = std::move(traces);
    if (!is_in_python_bindings(__builtin_return_address(0))) {
      std::erase_if(info.segments, [](auto& segment) { return supplier->find(segment.address); });
    } else if (id == kDefaultPool) {
      for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
        if (uses_pools(device)) add_pool_segments(info.segments, device);
      }
    }
    return info;
  }

  void recordHistory(HISTORY_PARAMETERS) override {
    native->recordHistory(HISTORY_ARGUMENTS);
    history.configure(enabled, gather, max_entries, when, clear, skip_actions);
  }

  void pushCompileContext(std::string& text) override {
    native->pushCompileContext(text);
    if (history.enabled()) History::compile_contexts.push_back(text);
  }

  void popCompileContext() override {
    native->popCompileContext();
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native->attachAllocatorTraceTracker([tracker](const TraceEntry& event) {
      if (event.action_ == TraceEntry::OOM || !supplier->find(event.addr_)) tracker(event);
    });
  }

#ifdef HAS_getContextForPointer
  Context getContextForPointer(const void* ptr) override {
    for (const auto& [start, block] : ledger.list()) {
      if (address_of(ptr) - address_of(start) < block.size()) return block.context;
    }
    return native->getContextForPointer(ptr);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* ptr, const std::string& text) override {
    const std::optional<Block> block = ledger.find(ptr);
    if (!block) return native->annotateMemory(ptr, text);
    TraceEntry event =
        history.entry(TraceEntry::ANNOTATE, block->device, address_of(ptr), block->requested,
                      block->stream, history.gather(caching::RecordContext::ALLOC));
    event.user_metadata_ = text;
    history.record(std::move(event));
  }
#endif

  // Peer access between contexts does not cover mapped pages, which need a grant of their own.
  void enablePeerAccess(DeviceIndex peer, DeviceIndex device) override {
    if (bound || serving) ask(python.prepare, device, peer);
    native->enablePeerAccess(peer, device);
  }

  // Without peer access, only a peer copy can move mapped pages between devices.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t nbytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device) {
      return cudaMemcpyAsync(to, from, nbytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, nbytes, stream);
  }

  caching::ShareableHandle shareIpcHandle(void* ptr) override {
    const uint64_t address = address_of(ptr);
    if (const std::optional<Block> block = ledger.find(ptr)) {
      return {0, sharing.lend(block->device, address, block->size())};
    }
    if (const std::optional<Segment> segment = supplier->find(address)) {
      return {static_cast<ptrdiff_t>(address - segment->address),
              sharing.lend(segment->device, segment->address, segment->size)};
    }
    return native->shareIpcHandle(ptr);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return Sharing::is_ours(handle) ? Sharing::borrow(handle) : native->getIpcDevPtr(handle);
  }

 private:
  // An invalid device is left for the native allocator to refuse.
  static bool serves(DeviceIndex device) {
    if (!serving || !native->initialized()) return false;
    if (device < 0 || device >= c10::cuda::device_count()) return false;
    bind();
    return true;
  }

  std::atomic<bool> caching_;  // `caching_allocator_enable(False)` asks for plain cudaMalloc
};

}  // namespace cudamem

using namespace cudamem;

// Puts the shim in front of the native allocator. It only forwards until it is told to serve.
EXPORT void cudamem_torch_wrap(const cudamem_api* table, const cudamem_torch_support* more,
                               cudamem_client* owner, const Python* callbacks,
                               bool has_listeners) noexcept {
  native = caching::get();
  api = table;
  support = more;
  client = owner;
  python = *callbacks;
  const bool caches = native->isEnabled();
  native->enable(true);
  native_deleter = native->raw_deleter();
  native->enable(caches);
  supplier = new Supplier;
  supplier->fixed = has_listeners;
  auto* allocator = new Allocator;
  caching::allocator.store(allocator);
  c10::SetAllocator(c10::kCUDA, allocator);  // where torch.accelerator looks
}

EXPORT void cudamem_torch_serve(bool value) noexcept { serving = value; }

// Says that the client has its pools. The first call takes over the native allocator's settings.
// It gives false, and fills `answer`, if that fails.
EXPORT bool cudamem_torch_start(Answer* answer) noexcept {
  static std::mutex starting;
  const std::lock_guard lock(starting);
  if (bound || !native->initialized()) {  // it never is, if the program has replaced the allocator
    return bound = true;
  }
  try {
    for (DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      apply_memory_fraction(device);
    }
    if (history.enabled()) history.inherit(native->snapshot().device_traces);
    native->attachAllocatorTraceTracker(hear_native_event);
    native->emptyCache();  // no ordinary tensor will come from it
  } catch (const c10::Error& error) {
    answer->length =
        std::string(error.what_without_backtrace()).copy(answer->text, sizeof answer->text);
    return false;
  }
  bound = true;
  return true;
}

EXPORT void cudamem_torch_inherit_pool(int device, uint64_t first, uint64_t second) noexcept {
  private_pools.inherit(device, {first, second});
}

// Makes a storage from before the shim one of the shim's. Its memory stays where it is.
EXPORT void cudamem_torch_adopt(c10::StorageImpl* storage) noexcept {
  if (storage->allocator() == native) storage->set_allocator(caching::get());
  adopt(storage->_mutable_data_ptr_no_checks());
}

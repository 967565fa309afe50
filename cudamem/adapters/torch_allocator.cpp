// PyTorch's CUDA allocator over the table in cudamem.h. torch_build.py compiles it on first use,
// since PyTorch's classes change between releases.

#include <c10/cuda/CUDAGuard.h>
#include <cudamem.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
namespace pluggable = torch::cuda::CUDAPluggableAllocator;
using c10::DeviceIndex;

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kAsleep = 401, kNoPeer = -1;
constexpr uint64_t kNoLimit = UINT64_MAX;

// Binds the pools, and opens a device's pool to a peer if one is named. Gives false and a message
// if it cannot. It takes the GIL, so it is only for what happens once.
using Prepare = bool (*)(int device, int peer, char* message, size_t capacity);

const cudamem_api* api;
cudamem_client* client;
Prepare prepare_in_python;
std::atomic<bool> bound{false};

void prepare(int device, int peer) {
  char message[1024] = "";
  TORCH_CHECK(prepare_in_python(device, peer, message, sizeof message), message);
}

// torch.cuda's lazy initialisation binds the pools, but TorchScript and C++ can get ahead of it.
cudamem_client* bound_client() {
  if (C10_UNLIKELY(!bound.load(std::memory_order_acquire))) prepare(0, kNoPeer);
  return client;
}

void check(int status, const char* doing) {
  TORCH_CHECK(status != kAsleep, "cudamem's pool is asleep; call its wake() before ", doing);
  TORCH_CHECK(status != kInvalidValue, "cudamem: invalid device or pointer while ", doing);
  TORCH_CHECK(status == 0, "cudamem: CUDA driver error ", status, " while ", doing);
}

cudamem_stats stats_of(DeviceIndex device) {
  cudamem_stats stats;
  check(api->stats(bound_client(), device, &stats), "reading statistics");
  return stats;
}

struct DeviceMemory {
  size_t free = 0, total = 0;

  explicit DeviceMemory(DeviceIndex device) {
    c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  }
};

uint64_t excess(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

std::string size_text(uint64_t nbytes) {
  return nbytes == kNoLimit ? "none" : c10::CachingAllocator::format_size(nbytes);
}

// Libraries that retry with a smaller batch look for the first sentence.
std::string shortage(size_t nbytes, DeviceIndex device) {
  const cudamem_stats stats = stats_of(device);
  const DeviceMemory memory(device);
  const char* advice = "free tensors that you no longer need, or use a smaller batch";
  if (nbytes > excess(stats.limit, stats.used_current) && stats.limit != kNoLimit) {
    advice = "raise torch.cuda.set_per_process_memory_fraction, or use a smaller batch";
  } else if (nbytes > excess(stats.pool_max_size, stats.pool_used_current)) {
    advice = "raise the pool's max_size, or use a smaller batch";
  }
  return c10::str("CUDA out of memory. Tried to allocate ", size_text(nbytes), " on device ",
                  int{device}, ".\n  PyTorch has ", size_text(stats.used_current),
                  " in use; its limit is ", size_text(stats.limit), ".\n  cudamem's pool has ",
                  size_text(stats.pool_used_current), " in use and ",
                  size_text(stats.pool_reserved_current), " reserved; its limit is ",
                  size_text(stats.pool_max_size), ".\n  The device has ", size_text(memory.free),
                  " free of ", size_text(memory.total), ".\n  What to try: ", advice, ".");
}

[[noreturn]] void refuse(const char* feature) {
  TORCH_CHECK(false, "cudamem does not support ", feature, ", which needs PyTorch's own allocator");
}

DeviceIndex current_device() {
  DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

void release(void* ptr) { api->free(client, ptr); }

// Graph captures need no hooks: the pool sees them on the stream.
class Allocator final : public pluggable::CUDAPluggableAllocator {
 public:
  // The base class's callbacks come with a mutex and a map, so everything that uses them is
  // overridden.
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) {}

  std::string name() override { return "cudamem"; }

  c10::DataPtr allocate(size_t nbytes) override {
    const DeviceIndex device = current_device();
    void* ptr = take(nbytes, device, c10::cuda::getCurrentCUDAStream(device));
    return {ptr, ptr, release, c10::Device(c10::kCUDA, device)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void* raw_alloc(size_t nbytes) override {
    return raw_alloc_with_stream(nbytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t nbytes, cudaStream_t stream) override {
    return take(nbytes, current_device(), stream);
  }

  void raw_delete(void* ptr) override { check(api->free(client, ptr), "freeing memory"); }

  void recordStream(const c10::DataPtr& ptr, c10::cuda::CUDAStream stream) override {
    if (!ptr || ptr.get_deleter() != release) return;  // its owner is someone else
    if (ptr.device() != stream.device()) refuse("record_stream with another device's stream");
    check(api->record_stream(client, ptr.get(), stream.stream()), "recording a stream");
  }

  void emptyCache(c10::cuda::MempoolId_t) override {
    if (!bound) return;
    for (int device = 0; device < c10::cuda::device_count(); ++device) {
      check(api->trim(client, device), "emptying the cache");
    }
  }

  // The largest workspace that cudnn.benchmark may try.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    const cudamem_stats stats = stats_of(device);
    const uint64_t cached = excess(stats.pool_reserved_current, stats.pool_used_current);
    *largest = std::min<uint64_t>({DeviceMemory(device).free + cached,
                                   excess(stats.pool_max_size, stats.pool_used_current),
                                   excess(stats.limit, stats.used_current)});
  }

  double getMemoryFraction(DeviceIndex device) override { return tally(device).fraction; }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "a memory fraction must be from 0 to 1");
    Tally& counts = tally(device);
    uint64_t limit = kNoLimit;
    if (fraction < 1) limit = static_cast<uint64_t>(fraction * DeviceMemory(device).total);
    check(api->set_limit(bound_client(), device, limit), "setting the memory fraction");
    counts.fraction = fraction;
  }

  // Segments, the small and large pools, and the peak number of blocks are not counted.
  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    const Tally& counts = tally(device);
    const cudamem_stats now = stats_of(device);
    const std::lock_guard lock(allocator_mutex_);
    caching::DeviceStats stats;
    auto& bytes = stats.allocated_bytes[0];
    bytes.current = now.used_current;
    bytes.peak = now.used_high;
    bytes.allocated = counts.bytes;
    bytes.freed = excess(bytes.allocated + counts.at_reset.used_current, now.used_current);
    stats.active_bytes[0] = stats.requested_bytes[0] = bytes;
    auto& blocks = stats.allocation[0];
    blocks.current = now.allocations;
    blocks.allocated = excess(now.total_allocations, counts.at_reset.total_allocations);
    blocks.freed = excess(blocks.allocated + counts.at_reset.allocations, now.allocations);
    stats.active[0] = blocks;
    stats.reserved_bytes[0].current = now.pool_reserved_current;
    stats.reserved_bytes[0].peak = now.pool_reserved_high;
    stats.num_ooms = counts.failures;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    Tally& counts = tally(device);
    const cudamem_stats now = stats_of(device);
    const std::lock_guard lock(allocator_mutex_);
    counts.at_reset = now;
    counts.bytes = counts.failures = 0;
  }

  void resetPeakStats(DeviceIndex device) override {
    check(api->reset_peaks(bound_client(), device), "resetting the peaks");
  }

  // Peer access between contexts does not cover mapped pages, which need a grant of their own.
  void enablePeerAccess(DeviceIndex peer, DeviceIndex device) override {
    prepare(device, peer);
    CUDAPluggableAllocator::enablePeerAccess(peer, device);
  }

  // Without peer access, only a peer copy can move mapped pages between devices.
  cudaError_t memcpyAsync(void* dst, int dst_device, const void* src, int src_device, size_t nbytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || dst_device == src_device) {
      return cudaMemcpyAsync(dst, src, nbytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(dst, dst_device, src, src_device, nbytes, stream);
  }

  // These only improve on the base class's errors. They lack `override`, so that a release with
  // other signatures still compiles.
  caching::SnapshotInfo snapshot(c10::cuda::MempoolId_t, bool) { refuse("memory snapshots"); }
  void recordHistory(bool enabled, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                     const std::vector<std::string>&) {
    if (enabled) refuse("memory history");
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, c10::cuda::MempoolId_t) {
    refuse(kGraphTrees);
  }
  bool checkPoolLiveAllocations(DeviceIndex, c10::cuda::MempoolId_t,
                                const std::unordered_set<void*>&) {
    refuse(kGraphTrees);
  }
  caching::ShareableHandle shareIpcHandle(void*) { refuse(kSharing); }
  std::shared_ptr<void> getIpcDevPtr(std::string) { refuse(kSharing); }
  void createOrIncrefPool(DeviceIndex, c10::cuda::MempoolId_t,
                          std::shared_ptr<caching::CUDAAllocator>) {
    refuse("torch.cuda.MemPool");
  }

 private:
  static constexpr const char* kGraphTrees =
      "torch.compile with CUDA graphs (the modes reduce-overhead and max-autotune)";
  static constexpr const char* kSharing = "sharing CUDA tensors between processes";

  // What PyTorch reports of a device and the table does not keep.
  struct alignas(64) Tally {
    std::atomic<uint64_t> bytes{0}, failures{0};
    std::atomic<double> fraction{1};
    cudamem_stats at_reset{};  // under allocator_mutex_
  };

  Tally& tally(DeviceIndex device) {
    TORCH_CHECK(0 <= device && device < c10::cuda::device_count(), "invalid device ", int{device});
    return tallies_[device];
  }

  void* take(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
    void* ptr = nullptr;
    const int status = api->allocate(bound_client(), &ptr, nbytes, device, stream);
    if (C10_UNLIKELY(status != 0)) {
      tallies_[device].failures += status == kOutOfMemory;
      TORCH_CHECK_WITH(OutOfMemoryError, status != kOutOfMemory, shortage(nbytes, device));
      check(status, "allocating memory");
    }
    tallies_[device].bytes.fetch_add(nbytes, std::memory_order_relaxed);
    return ptr;
  }

  Tally tallies_[C10_COMPILE_TIME_MAX_GPUS];
};

}  // namespace

// Gives false if it is too late.
extern "C" bool cudamem_torch_install(const cudamem_api* table, cudamem_client* owner,
                                      Prepare callback) noexcept {
  if (caching::get()->initialized()) return false;
  api = table;
  client = owner;
  prepare_in_python = callback;
  // Never deleted, as tensors can outlive static destructors.
  const std::shared_ptr<Allocator> allocator(new Allocator, [](Allocator*) {});
  try {
    pluggable::changeCurrentAllocator(allocator);
  } catch (const c10::Error&) {  // another thread has just started CUDA
    return false;
  }
  c10::SetAllocator(c10::kCUDA, allocator.get());  // where torch.accelerator looks
  return true;
}

extern "C" void cudamem_torch_mark_bound() noexcept { bound = true; }

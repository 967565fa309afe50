// PyTorch's copies between pageable memory and a GPU, through cudamem's copy engine. This wraps the
// kernel behind `copy_`, which `to`, `cuda` and `cpu` end in, so PyTorch has checked the arguments.
// Whatever is not routed, or fails, goes to that kernel, which raises its own errors.

#include <ATen/Context.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Copy.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/GPUTrace.h>

#include <chrono>

#include "pinned.hpp"

namespace at::native {
extern decltype(copy_stub) copy_stub __attribute__((weak));  // a release may stop exporting it
}

namespace cudamem {
namespace {

constexpr int64_t kSmallestRouted = 1 << 20;  // as in routing.pxd; this saves small copies the call
constexpr int64_t kLargestSlice = 16 << 20;

at::native::copy_fn native_copy;
std::atomic<bool> routing{false};

// A copy whose host side is strided, or of another dtype. PyTorch would put all of it in a new
// pageable tensor first. Here its own kernels do the same work, in slices of pinned memory.
class SlicedCopy {
 public:
  SlicedCopy(bool upload, c10::cuda::CUDAStream stream) : upload_(upload), stream_(stream) {}

  void run(const at::Tensor& host, const at::Tensor& gpu) {
    const int64_t nbytes = gpu.numel() * gpu.element_size();
    if (nbytes <= kLargestSlice) return copy_slice(host, gpu);
    int64_t outer = -1;  // cutting there leaves the slices as dense as the whole
    for (int64_t dim = 0; dim < gpu.dim(); ++dim) {
      if (gpu.size(dim) > 1 && (outer < 0 || gpu.stride(dim) > gpu.stride(outer))) outer = dim;
    }
    const int64_t length = gpu.size(outer);
    const int64_t step = std::max<int64_t>(kLargestSlice / (nbytes / length), 1);
    for (int64_t start = 0; start < length; start += step) {
      const int64_t count = std::min(step, length - start);
      run(host.narrow(outer, start, count), gpu.narrow(outer, start, count));
    }
  }

 private:
  void copy_slice(const at::Tensor& host, const at::Tensor& gpu) {
    const at::Tensor pinned =
        at::empty_like(gpu, gpu.options().device(at::kCPU).pinned_memory(true));
    if (upload_) {
      pinned.copy_(host);
      stream_.synchronize();  // as the driver would for pageable memory, or slices would pile up
      gpu.copy_(pinned, /*non_blocking=*/true);
    } else {
      pinned.copy_(gpu);
      host.copy_(pinned);
    }
  }

  bool upload_;
  c10::cuda::CUDAStream stream_;
};

bool copy_in_slices(const at::Tensor& host, const at::Tensor& gpu, bool upload, bool non_blocking,
                    c10::cuda::CUDAStream stream) {
  if (!support->routes_copies() || PinnedAllocator::instance->any_pool_open() ||
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return false;
  }
  // Another thread's capture must not mind the waits, which PyTorch's own copy may not make.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  if (!upload && host.is_non_overlapping_and_dense()) {
    support->advise_new_memory(host.data_ptr(), host.nbytes());
  }
  try {
    if (!non_blocking) stream.synchronize();
    const auto start = std::chrono::steady_clock::now();
    SlicedCopy(upload, stream).run(host, gpu);
    if (!non_blocking) stream.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    support->count_routed(upload, gpu.nbytes(), taken.count());
    return true;
  } catch (const c10::Error&) {  // as when no more memory can be pinned
    return false;
  }
}

bool route(at::TensorIterator& iter, bool non_blocking) {
  const bool upload = iter.device_type(1) == at::kCPU;
  if (upload == (iter.device_type(0) == at::kCPU)) return false;
  const int on_host = upload ? 1 : 0, on_gpu = 1 - on_host;
  const int64_t nbytes = iter.numel() * iter.element_size(on_gpu);
  if (nbytes < kSmallestRouted) return false;
  const at::Tensor &target = iter.tensor(0), &source = iter.tensor(1);
  // Those two tools watch for PyTorch's own waits.
  if (target.is_conj() || source.is_conj() || target.is_neg() || source.is_neg() ||
      c10::cuda::warning_state().get_sync_debug_mode() != c10::cuda::SyncDebugMode::L_DISABLED ||
      c10::impl::GPUTrace::get_trace()) {
    return false;
  }
  bind();
  const DeviceIndex device = iter.device(on_gpu).index();
  const c10::cuda::CUDAGuard guard(device);
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
  const bool converts = iter.dtype(0) != iter.dtype(1);
  if (!converts && iter.is_contiguous()) {
    void *to = iter.data_ptr(0), *from = iter.data_ptr(1);
    const int waiting = non_blocking ? CUDAMEM_MAY_WAIT : CUDAMEM_SYNCHRONOUS;
    return 0 == (upload ? api->upload(client, to, from, nbytes, device, stream, waiting)
                        : api->download(client, to, from, nbytes, device, stream));
  }
  // PyTorch makes these contiguous on the GPU, or may convert there, and then calls this again.
  const at::Tensor host = upload ? source.expand_as(target) : target;
  if (converts ? non_blocking : host.is_contiguous()) return false;
  const at::Tensor gpu = upload ? target : source.expand_as(target);
  return gpu.is_non_overlapping_and_dense() &&
         copy_in_slices(host, gpu, upload, non_blocking, stream);
}

void copy(at::TensorIterator& iter, bool non_blocking) {
  if (!routing.load(std::memory_order_relaxed) || !route(iter, non_blocking)) {
    native_copy(iter, non_blocking);
  }
}

}  // namespace
}  // namespace cudamem

using namespace cudamem;

EXPORT bool cudamem_torch_has_copy_hook() noexcept { return &at::native::copy_stub != nullptr; }

// Starts or stops routing, and serving pinned memory. The first start puts both in place for good.
EXPORT void cudamem_torch_route_copies(bool value) noexcept {
  if (value && !native_copy) {
    // The stub has a setter but no getter. Its only member is the table.
    using Table = at::native::DispatchStubImpl;
    static_assert(sizeof at::native::copy_stub == sizeof(Table));
    const auto& table = reinterpret_cast<const Table&>(at::native::copy_stub);
    native_copy = reinterpret_cast<at::native::copy_fn>(table.cuda_dispatch_ptr);
    at::native::copy_stub.set_cuda_dispatch_ptr(copy);
    PinnedAllocator::instance = new PinnedAllocator(at::getHostAllocator(at::kCUDA));
    at::setHostAllocator(at::kCUDA, PinnedAllocator::instance, /*priority=*/1);
  }
  routing = value;
  if (PinnedAllocator::instance) PinnedAllocator::instance->serving = value;
}

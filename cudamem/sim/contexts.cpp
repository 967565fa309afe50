// Contexts, and each thread's stack of them.
#include "memory.hpp"

namespace sim {
namespace {

auto& contexts = *new std::map<CUcontext, Context*>;
Context* primaries[kMaxDevices];

Context& new_context(CUdevice device) {
  Context& context = *new Context;
  context.device = device;
  contexts[context.handle()] = &context;
  return context;
}

Context& primary_context(CUdevice device) {
  check_device(device);
  if (!primaries[device]) {
    primaries[device] = &new_context(device);
    primaries[device]->primary = true;
  }
  return *primaries[device];
}

// An inactive context can be made current; it is using it that fails.
Context& known_context(CUcontext handle) {
  auto found = contexts.find(handle);
  require(found != contexts.end(), CUDA_ERROR_INVALID_CONTEXT);
  return *found->second;
}

void activate(Context& context) {
  context.active = true;
  context.id = new_id();
  ++live.contexts;
}

// Pages, their mappings and pools belong to the device, and survive.
void deactivate(Context& context) {
  // Other threads can queue more while this one waits.
  while (!context.wait_target().heads.empty()) synchronize(context.wait_target());
  if (!context.active) return;
  context.active = false;
  context.fault = CUDA_SUCCESS;
  context.peers = 0;
  context.legacy.queue.id = new_id();
  --live.contexts;
  destroy_streams(context);
  destroy_events(context);
  destroy_executables(context);
  destroy_external_memory(context);
  destroy_modules(context);
  free_regions(context);
}

// A crashed context still says which one it is.
Context& active_context(CUcontext handle) {
  const auto& stack = this_thread().contexts;
  require(handle || !stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  Context& context = handle ? known_context(handle) : *stack.back();
  require(context.active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context;
}

unsigned checked_flags(unsigned flags, unsigned allowed = CU_CTX_FLAGS_MASK & ~CU_CTX_MAP_HOST) {
  const unsigned schedule = flags & CU_CTX_SCHED_MASK;
  require(!(flags & ~allowed) && (schedule & (schedule - 1)) == 0);
  return flags;
}

WaitTarget combine(const std::set<Stream*>& streams, std::vector<Point> points) {
  for (Stream* stream : streams) {
    if (stream->queue.tail().seen()) continue;
    points.push_back(stream->queue.tail());
    points.insert(points.end(), stream->clock.points().begin(), stream->clock.points().end());
  }
  Clock clock(std::move(points));
  return {clock.points(), clock};
}

void create(CUcontext* out, unsigned flags, CUdevice device) {
  require(out);
  checked_flags(flags, CU_CTX_FLAGS_MASK);
  check_device(device);
  Context& context = new_context(device);
  context.flags = flags;
  activate(context);
  this_thread().contexts.push_back(&context);
  *out = context.handle();
}

}  // namespace

WaitTarget Context::wait_target() const { return combine(streams, retired.points()); }

WaitTarget Context::legacy_wait_target() const {
  Clock rest = legacy.wait_target().clock;
  rest.merge(retired_ahead_of_legacy);
  return combine(ahead_of_legacy, rest.points());
}

Context& current_context() {
  Context& context = active_context(nullptr);
  context.check();
  return context;
}

Context& find_context(CUcontext handle) {
  require(handle, CUDA_ERROR_INVALID_CONTEXT);
  Context& context = active_context(handle);
  context.check();
  return context;
}

bool crash(CUdevice device, CUresult code) {
  Context* context = device >= 0 && device < kMaxDevices ? primaries[device] : nullptr;
  if (!context || !context->active) return false;
  if (context->fault == CUDA_SUCCESS) context->fault = code;
  for (Point point : context->wait_target().heads) {
    if (point.queue->context == context) point.queue->abandoned = point.queue->issued;
  }
  return true;
}

void wait_for(const Context& context, WaitTarget target) {
  synchronize(std::move(target));
  trim_pools();
  context.check();
}

void retire_per_thread_streams(uint64_t thread) {
  for (auto [handle, context] : contexts) {
    if (auto entry = context->per_thread.extract(thread)) retire(entry.mapped());
  }
}

}  // namespace sim

using namespace sim;

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  return call(__func__, [&] {
    require(out);
    Context& context = primary_context(device);
    ++context.retains;
    if (!context.active) activate(context);
    *out = context.handle();
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return call(__func__, [&] {
    Context& context = primary_context(device);
    require(context.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--context.retains == 0) deactivate(context);
  });
}

// Whoever has retained the context still has, but it stays inactive until the next retain.
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return call(__func__, [&] {
    Context& context = primary_context(device);
    deactivate(context);
    context.flags = 0;
  });
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  return call(__func__, [&] { primary_context(device).flags = checked_flags(flags); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return call(__func__, [&] {
    require(flags && active);
    Context& context = primary_context(device);
    *flags = context.flags;
    *active = context.active;
  });
}

CUresult cuCtxCreate_v2(CUcontext* out, unsigned flags, CUdevice device) {
  return call(__func__, [&] { create(out, flags, device); });
}

CUresult cuCtxCreate_v4(CUcontext* out, CUctxCreateParams* parameters, unsigned flags,
                        CUdevice device) {
  return call(__func__, [&] {
    require(!parameters || (!parameters->execAffinityParams && !parameters->cigParams),
            CUDA_ERROR_NOT_SUPPORTED);
    create(out, flags, device);
  });
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
  return call(__func__, [&] {
    require(handle);
    Context& context = find_context(handle);
    require(!context.primary, CUDA_ERROR_INVALID_CONTEXT);
    auto& stack = this_thread().contexts;
    if (!stack.empty() && stack.back() == &context) stack.pop_back();
    deactivate(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  return call(__func__, [&] {
    require(out);
    auto& stack = this_thread().contexts;
    *out = stack.empty() ? nullptr : stack.back()->handle();
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call(__func__, [&] {
    Context* context = handle ? &known_context(handle) : nullptr;
    auto& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
  });
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  return call(__func__, [&] {
    require(handle);
    this_thread().contexts.push_back(&known_context(handle));
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* out) {
  return call(__func__, [&] {
    auto& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (out) *out = stack.back()->handle();
    stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(__func__, [&] {
    require(device);
    *device = active_context(nullptr).device;
  });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return call(__func__, [&] {
    require(id);
    *id = active_context(handle).id;
  });
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return call(__func__, [&] {
    require(flags);
    *flags = current_context().flags;
  });
}

CUresult cuCtxSetFlags(unsigned flags) {
  return call(__func__, [&] { current_context().flags = checked_flags(flags); });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] {
    Context& context = current_context();
    check_not_capturing(context);
    wait_for(context, context.wait_target());
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    Context& context = current_context();
    CUdevice peer = find_context(handle).device;
    require(peer != context.device, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(!(context.peers >> peer & 1), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    context.peers |= 1u << peer;
  });
}

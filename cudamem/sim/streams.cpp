// Streams: handles, ordering, host waits and host functions.
#include <algorithm>
#include <utility>

#include "memory.hpp"

namespace sim {
namespace {

constexpr int kHighestPriority = -5;

auto& streams = *new std::map<CUstream, Stream>;
// The driver hands a destroyed stream's handle to the next one created.
auto& spare_handles = *new std::vector<CUstream>;

bool is_default(CUstream handle) {
  return !handle || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

void create(CUstream* out, unsigned flags, int priority) {
  require(out && flags <= CU_STREAM_NON_BLOCKING);
  if (spare_handles.empty()) spare_handles.push_back(new_handle<CUstream>());
  *out = spare_handles.back();
  spare_handles.pop_back();
  Stream& stream = streams.try_emplace(*out, current_context(), flags).first->second;
  stream.priority = std::clamp(priority, kHighestPriority, 0);
  stream.context.streams.insert(&stream);
  ++live.streams;
}

void destroy(CUstream handle, Stream& stream) {
  retire(stream);
  live.streams -= streams.erase(handle);
}

Stream& stream_to_wait_for(CUstream handle) {
  Stream& stream = use_stream(handle);
  check_not_capturing(stream);
  check_unsafe_call();
  return stream;
}

WaitTarget host_mark(const Stream& stream) {
  return stream.legacy() ? stream.context.legacy_wait_target() : stream.wait_target();
}

bool satisfies(uint32_t found, uint32_t value, unsigned comparison) {
  switch (comparison) {
    case CU_STREAM_WAIT_VALUE_GEQ:
      return static_cast<int32_t>(found - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
      return found == value;
    case CU_STREAM_WAIT_VALUE_AND:
      return (found & value) != 0;
    default:
      return ~(found | value) != 0;
  }
}

void launch_host_function(CUstream handle, CUhostFn function, void* data) {
  require(function);
  submit(use_stream(handle), [=](Stream& stream) {
    Operation operation;
    operation.calls_host = true;
    operation.run = [=, earlier = stream.wait_target().clock] {
      observe(earlier);  // the function can tell any thread that it was reached
      run_callback(function, data);
    };
    stream.push(std::move(operation));
  });
}

}  // namespace

WaitTarget Stream::wait_target() const {
  WaitTarget target{{queue.tail()}, Clock({queue.tail()})};
  target.clock.merge(clock);
  return target;
}

void Stream::wait(const WaitTarget& target) {
  Operation operation;
  for (Point head : target.heads) {
    if (!ordered_after(head)) operation.waits.push_back(head);
  }
  // A wait takes a tick of its own, so whoever knows a point knows all that came before it.
  if (operation.waits.empty()) return;
  clock.merge(target.clock);
  push(std::move(operation));
}

void Stream::push(Operation operation) {
  queue.push(std::move(operation));
  if (blocking() && !legacy()) context.ahead_of_legacy.insert(this);
}

void Stream::order_with_legacy() {
  if (!legacy()) {
    if (blocking() && !ordered_after(context.legacy.queue.tail()))
      wait(context.legacy.wait_target());
  } else if (!context.ahead_of_legacy.empty() ||
             !context.retired_ahead_of_legacy.points().empty()) {
    wait(context.legacy_wait_target());
    context.ahead_of_legacy.clear();
    context.retired_ahead_of_legacy = {};
  }
}

Stream& find_stream(CUstream handle) {
  if (is_default(handle)) {
    Context& context = current_context();
    if (handle != CU_STREAM_PER_THREAD) return context.legacy;
    auto [entry, fresh] =
        context.per_thread.try_emplace(this_thread().id, context, CU_STREAM_DEFAULT);
    if (fresh) context.streams.insert(&entry->second);
    return entry->second;
  }
  Stream& stream = find(streams, handle, "stream");
  stream.context.check();
  return stream;
}

Stream& use_stream(CUstream handle) {
  Stream& stream = find_stream(handle);
  if (stream.legacy()) check_legacy_use(stream.context);
  return stream;
}

void retire(Stream& stream) {
  leave_capture(stream);
  Context& context = stream.context;
  const Clock work = stream.wait_target().clock;
  context.streams.erase(&stream);
  context.retired.merge(work);
  if (context.ahead_of_legacy.erase(&stream)) context.retired_ahead_of_legacy.merge(work);
}

void destroy_streams(Context& context) {
  for (auto next = streams.begin(); next != streams.end();) {
    auto& [handle, stream] = *next++;
    // These handles are not reused, so that a later use of one is always found out.
    if (&stream.context == &context) destroy(handle, stream);
  }
  for (auto& [thread, stream] : context.per_thread) retire(stream);
  context.per_thread.clear();
}

void submit(Stream& stream, Work work) {
  if (stream.capture) return capture_work(stream, std::move(work));
  stream.order_with_legacy();
  work(stream);
}

}  // namespace sim

using namespace sim;

CUresult cuStreamCreate(CUstream* out, unsigned flags) {
  return call(__func__, [&] { create(out, flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream* out, unsigned flags, int priority) {
  return call(__func__, [&] { create(out, flags, priority); });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return call(__func__, [&] {
    require(!is_default(handle), CUDA_ERROR_INVALID_HANDLE);
    destroy(handle, find_stream(handle));
    spare_handles.push_back(handle);
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return call(__func__, [&] {
    Stream& stream = stream_to_wait_for(handle);
    const WaitTarget target = host_mark(stream);
    return query(target, std::exchange(stream.last_query, target.heads));
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call(__func__, [&] {
    const Stream& stream = stream_to_wait_for(handle);
    wait_for(stream.context, host_mark(stream));
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return call(__func__, [&] {
    require(id);
    Stream& stream = find_stream(handle);
    check_not_capturing(stream);
    *id = stream.queue.id;
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call(__func__, [&] {
    require(context);
    *context = find_stream(handle).context.handle();
  });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return call(__func__, [&] {
    require(flags);
    Stream& stream = find_stream(handle);
    check_not_capturing(stream);
    *flags = stream.flags;
  });
}

CUresult cuStreamGetPriority(CUstream handle, int* priority) {
  return call(__func__, [&] {
    require(priority);
    *priority = find_stream(handle).priority;
  });
}

CUresult cuStreamWaitValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value,
                                unsigned flags) {
  return call(__func__, [&] {
    Stream& stream = use_stream(handle);
    require(address % sizeof value == 0);
    require(!(flags & CU_STREAM_WAIT_VALUE_FLUSH), CUDA_ERROR_NOT_SUPPORTED);
    require(flags <= CU_STREAM_WAIT_VALUE_NOR);
    auto locate = [address](Stream& stream) {
      Piece word = resolve(address, sizeof value, Use::kRead, stream.context).front();
      // Only queued work could change device memory, and nothing would force that work.
      require(word.storage->on_host(), CUDA_ERROR_NOT_SUPPORTED);
      return word;
    };
    locate(stream);
    submit(stream, [=](Stream& stream) {
      Operation operation;
      operation.ready = [=, word = locate(stream)] {
        if (word.storage->gone) return true;
        auto* found = reinterpret_cast<uint32_t*>(word.data);
        return satisfies(__atomic_load_n(found, __ATOMIC_ACQUIRE), value, flags);
      };
      stream.push(std::move(operation));
    });
  });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  return call(__func__, [&] { launch_host_function(handle, function, data); });
}

CUresult cuLaunchHostFunc_v2(CUstream handle, CUhostFn function, void* data, unsigned mode) {
  return call(__func__, [&] {
    require(mode <= 1);  // blocking or spinning
    launch_host_function(handle, function, data);
  });
}

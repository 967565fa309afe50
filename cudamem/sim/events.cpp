// Events, on streams and on whole contexts.
#include <time.h>

#include <algorithm>
#include <utility>

#include "capture.hpp"
#include "shared_event_state.hpp"

namespace sim {
namespace {

struct Event {
  Context* context = nullptr;
  unsigned flags = 0;
  int64_t recorded_ns = 0;  // 0: never recorded
  WaitTarget target;
  std::vector<Point> last_query;  // the work that it asked about
  CapturedRecord captured;
  std::optional<SharedEventState> shared_state;  // if it is interprocess
};

auto& events = *new std::map<CUevent, Event>;

Event& find_event(CUevent handle) {
  Event& event = find(events, handle, "event");
  event.context->check();
  return event;
}

// The host's time, made to advance between any two records. It says nothing of a GPU's speed.
int64_t timestamp() {
  static int64_t last = 0;
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return last = std::max<int64_t>(last + 1000, now.tv_sec * 1'000'000'000LL + now.tv_nsec);
}

void record(Event& event, WaitTarget target, CapturedRecord captured = {}) {
  event.recorded_ns = timestamp();
  event.target = std::move(target);
  event.captured = std::move(captured);
  event.last_query.clear();
}

// As find_event, with the last record of any process.
Event& latest(CUevent handle) {
  Event& event = find_event(handle);
  if (!event.shared_state) return event;
  if (auto target = event.shared_state->newer_record(*event.context))
    record(event, std::move(*target));
  return event;
}

CUevent create(unsigned flags, std::optional<SharedEventState> shared_state) {
  const auto handle = new_handle<CUevent>();
  Event& event = events[handle];
  event.context = &current_context();
  event.flags = flags;
  event.shared_state = std::move(shared_state);
  ++live.events;
  return handle;
}

Event& event_to_wait_for(CUevent handle) {
  Event& event = latest(handle);
  if (event.captured.capture) {
    require(!event.captured.capture->ended);
    invalidate(*event.captured.capture, CUDA_ERROR_CAPTURED_EVENT);
  }
  check_unsafe_call();
  return event;
}

CUresult query_event(CUevent handle) {
  Event& event = event_to_wait_for(handle);
  return query(event.target, std::exchange(event.last_query, event.target.heads));
}

CUresult elapsed(float* milliseconds, CUevent start, CUevent end) {
  require(milliseconds);
  auto time_of = [](CUevent handle) {
    const Event& event = event_to_wait_for(handle);
    require(event.recorded_ns && !(event.flags & CU_EVENT_DISABLE_TIMING),
            CUDA_ERROR_INVALID_HANDLE);
    return event.recorded_ns;
  };
  const int64_t start_ns = time_of(start), end_ns = time_of(end);
  const CUresult started = query_event(start), ended = query_event(end);
  if (started != CUDA_SUCCESS || ended != CUDA_SUCCESS) return CUDA_ERROR_NOT_READY;
  *milliseconds = static_cast<float>(end_ns - start_ns) / 1e6f;
  return CUDA_SUCCESS;
}

}  // namespace

void destroy_events(Context& context) {
  for (auto next = events.begin(); next != events.end();) {
    next = next->second.context == &context ? events.erase(next) : std::next(next);
  }
  live.events = events.size();
}

}  // namespace sim

using namespace sim;

CUresult cuEventCreate(CUevent* out, unsigned flags) {
  return call(__func__, [&] {
    constexpr unsigned known =
        CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS;
    require(out && !(flags & ~known));
    require(!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING));
    *out = create(flags,
                  flags & CU_EVENT_INTERPROCESS ? std::optional(SharedEventState()) : std::nullopt);
  });
}

CUresult cuEventDestroy_v2(CUevent handle) {
  return call(__func__, [&] {
    find_event(handle);
    live.events -= events.erase(handle);
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return call(__func__, [&] {
    Event& event = find_event(handle);
    Stream& stream = use_stream(stream_handle);
    require(event.context == &stream.context, CUDA_ERROR_INVALID_HANDLE);
    if (stream.capture) return record(event, {}, capture_record(stream));
    stream.order_with_legacy();
    if (event.shared_state) event.shared_state->record(stream);
    record(event, stream.wait_target());
  });
}

CUresult cuCtxRecordEvent(CUcontext context_handle, CUevent handle) {
  return call(__func__, [&] {
    Context& context = context_handle ? find_context(context_handle) : current_context();
    Event& event = find_event(handle);
    require(event.context == &context, CUDA_ERROR_INVALID_HANDLE);
    require(!event.shared_state, CUDA_ERROR_NOT_SUPPORTED);
    check_not_capturing(context);
    record(event, context.wait_target());
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return call(__func__, [&] {
    require(flags <= CU_EVENT_WAIT_EXTERNAL);
    require(flags != CU_EVENT_WAIT_EXTERNAL, CUDA_ERROR_NOT_SUPPORTED);
    Stream& stream = use_stream(stream_handle);
    const Event& event = latest(handle);
    if (event.captured.capture) return capture_wait(stream, event.captured);
    if (!stream.capture) {
      stream.order_with_legacy();
      stream.wait(event.target);
    } else if (event.recorded_ns) {
      invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call(__func__, [&] { return query_event(handle); });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call(__func__, [&] {
    const Event& event = event_to_wait_for(handle);
    wait_for(*event.context, event.target);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call(__func__, [&] { return elapsed(milliseconds, start, end); });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return call(__func__, [&] { return elapsed(milliseconds, start, end); });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* out, CUevent handle) {
  return call(__func__, [&] {
    Event& event = find_event(handle);
    require(out);
    require(event.shared_state.has_value(), CUDA_ERROR_INVALID_HANDLE);
    pack(event.shared_state->share(), *out);
  });
}

CUresult cuIpcOpenEventHandle(CUevent* out, CUipcEventHandle handle) {
  return call(__func__, [&] {
    require(out);
    *out = create(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING,
                  SharedEventState(unpack<ExportHandle>(handle)));
  });
}

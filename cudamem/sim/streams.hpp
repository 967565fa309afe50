// Contexts, streams and the way that work gets onto them.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "queue.hpp"

namespace sim {

struct Capture;

struct Stream {
  Stream(Context& context, unsigned flags) : context(context), flags(flags) {}

  Context& context;
  const unsigned flags;
  int priority = 0;
  Queue& queue = *new Queue(&context);
  Clock clock;                    // what the next operation is ordered after, in other queues
  std::vector<Point> last_query;  // the work that it asked about
  std::shared_ptr<Capture> capture;
  size_t branch = 0;  // its place in that capture

  bool blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }
  bool legacy() const;
  bool ordered_after(Point point) const {
    return point.queue == &queue || point.seen() || clock.covers(point);
  }

  WaitTarget wait_target() const;
  void wait(const WaitTarget& target);
  void push(Operation operation);
  // Adds the waits that the legacy stream implies. Comes before every operation, wait or record.
  void order_with_legacy();
};

// Never freed, so that a handle left on some thread's stack can be recognised.
struct Context {
  CUdevice device = 0;
  bool primary = false;
  bool active = false;
  uint64_t id = 0;                // new at each activation
  CUresult fault = CUDA_SUCCESS;  // sticky
  unsigned flags = 0;
  size_t retains = 0;
  uint32_t peers = 0;  // a bit for each device that it may reach

  Stream legacy{*this, CU_STREAM_DEFAULT};
  std::map<uint64_t, Stream> per_thread;
  std::set<Stream*> streams{&legacy};
  Clock retired;  // the work of destroyed streams

  // Blocking streams with work that the legacy stream has not waited for yet.
  std::set<Stream*> ahead_of_legacy;
  Clock retired_ahead_of_legacy;

  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }
  void check() const { require(fault == CUDA_SUCCESS, fault); }
  WaitTarget wait_target() const;
  WaitTarget legacy_wait_target() const;
};

inline bool Stream::legacy() const { return this == &context.legacy; }

// contexts.cpp

Context& current_context();
Context& find_context(CUcontext handle);
void retire_per_thread_streams(uint64_t thread);
// Returns false if the device has no active primary context.
bool crash(CUdevice device, CUresult code);
// A host wait for work of `context`, which may crash meanwhile. Pools shrink. Releases the lock.
void wait_for(const Context& context, WaitTarget target);

// streams.cpp

Stream& find_stream(CUstream handle);
// As find_stream, for calls that queue work or wait: those may not touch the legacy stream while a
// blocking stream captures.
Stream& use_stream(CUstream handle);
// Hands a stream's unfinished work over to its context.
void retire(Stream& stream);
void destroy_streams(Context& context);

// Puts operations on the stream that it is given: at once, or at each launch of a graph.
using Work = std::function<void(Stream&)>;
void submit(Stream& stream, Work work);

// What else ends with a context, each in the file of its kind.

void destroy_events(Context& context);
void destroy_executables(Context& context);
void destroy_external_memory(Context& context);
void destroy_modules(Context& context);

// capture.cpp

// These fail, and invalidate the captures concerned, if a capture forbids the call.
void check_unsafe_call();
void check_not_capturing(Stream& stream);
void check_not_capturing(Context& context);
void check_legacy_use(Context& context);

void capture_work(Stream& stream, Work work);
void leave_capture(Stream& stream);

}  // namespace sim

#include "queue.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <system_error>
#include <thread>

namespace sim {
namespace {

constexpr size_t kQueueLimit = 1024;

enum class HostCalls { kRun, kStop };

// Sorts by queue, and within one queue puts the latest point first.
bool before(const Point& a, const Point& b) {
  return a.queue != b.queue ? a.queue->rank < b.queue->rank : a.tick > b.tick;
}

bool all_done(const std::vector<Point>& points) {
  return std::all_of(points.begin(), points.end(), [](Point point) { return point.done(); });
}

void run_oldest(Queue& queue) {
  Operation& operation = queue.operations.front();
  queue.running = true;
  if (operation.run && queue.done >= queue.abandoned) operation.run();
  queue.running = false;
  if (operation.calls_host) queue.host_calls.pop_front();
  queue.operations.pop_front();
  ++queue.done;
}

// Runs all that `goals` need and that can run now. One stuck queue does not stop the others, since
// their work may be what frees it. Iterative, as a chain can be thousands of streams long.
// Returns whether it stopped at a host function that could have run.
bool advance(std::vector<Point> goals, HostCalls host_calls) {
  static uint64_t passes = 0;
  const uint64_t pass = ++passes;
  bool stopped = false;
  auto open = [&](Point point) { return !point.done() && point.queue->stuck_in_pass != pass; };
  while (!goals.empty()) {
    if (!open(goals.back())) {
      goals.pop_back();
      continue;
    }
    Queue& queue = *goals.back().queue;
    Operation& next = queue.operations.front();
    if (queue.done < queue.abandoned) next.ready = nullptr;
    const size_t depth = goals.size();
    std::copy_if(next.waits.begin(), next.waits.end(), std::back_inserter(goals), open);
    if (goals.size() > depth) continue;
    if (queue.running || !all_done(next.waits) || (next.ready && !next.ready())) {
      queue.stuck_in_pass = pass;
    } else if (next.calls_host && host_calls == HostCalls::kStop) {
      queue.stuck_in_pass = pass;
      stopped = true;
    } else {
      run_oldest(queue);
    }
  }
  return stopped;
}

}  // namespace

Clock::Clock(std::vector<Point> points) : points_(std::move(points)) {
  std::sort(points_.begin(), points_.end(), before);
  compact();
}

void Clock::merge(const Clock& other) {
  std::vector<Point> both(points_.size() + other.points_.size());
  std::merge(points_.begin(), points_.end(), other.points_.begin(), other.points_.end(),
             both.begin(), before);
  points_ = std::move(both);
  compact();
}

void Clock::compact() {
  size_t kept = 0;
  for (Point point : points_) {
    if (!point.seen() && (kept == 0 || points_[kept - 1].queue != point.queue)) {
      points_[kept++] = point;
    }
  }
  points_.resize(kept);
}

bool Clock::covers(Point point) const {
  auto found =
      std::lower_bound(points_.begin(), points_.end(), point.queue->rank,
                       [](Point entry, uint64_t rank) { return entry.queue->rank < rank; });
  return found != points_.end() && found->queue == point.queue && found->tick >= point.tick;
}

void Queue::push(Operation operation) {
  ++issued;
  if (operations.empty() && !operation.run && !operation.ready && all_done(operation.waits)) {
    ++done;  // a wait for finished work leaves an idle stream idle
    return;
  }
  if (operation.calls_host) host_calls.push_back(issued);
  operations.push_back(std::move(operation));
  if (operations.size() > kQueueLimit) {
    // A host function might block, and queueing work never does.
    this_thread().epilogue.push_back(
        [goal = Point{this, issued - kQueueLimit}] { advance({goal}, HostCalls::kStop); });
  }
}

void force(std::vector<Point> goals) {
  for (unsigned pause_us = 20;; pause_us = std::min(2 * pause_us, 1000u)) {
    advance(goals, HostCalls::kRun);
    if (all_done(goals)) return;
    Unlocked unlocked;
    usleep(pause_us);
  }
}

void run_ready_work(std::vector<Point> goals) {
  if (!advance(goals, HostCalls::kStop)) return;
  // Asking never blocks, and a host function may. Most are over at once, so they get a moment.
  auto over = std::make_shared<std::atomic<bool>>(false);
  try {
    std::thread([goals, over] {
      Locked locked;
      advance(goals, HostCalls::kRun);
      *over = true;
    }).detach();
  } catch (const std::system_error&) {  // no thread to be had, which a real driver has already
    advance(std::move(goals), HostCalls::kRun);
    return;
  }
  Unlocked unlocked;
  for (int turn = 0; turn < 500 && !*over; ++turn) usleep(50);
}

void observe(const Clock& clock) {
  for (Point point : clock.points()) point.queue->seen = std::max(point.queue->seen, point.tick);
}

void synchronize(WaitTarget target) {
  force(std::move(target.heads));
  observe(target.clock);
}

CUresult query(WaitTarget target, std::vector<Point> last_query) {
  run_ready_work(std::move(last_query));
  if (!all_done(target.heads)) return CUDA_ERROR_NOT_READY;
  observe(target.clock);
  return CUDA_SUCCESS;
}

}  // namespace sim

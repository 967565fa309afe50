// Deferred work, and the vector clocks that say what is ordered after what.
//
// An operation is *done* once it has run, and *seen* once the host has learnt that. Races are
// judged by the second alone, so a report does not depend on when work happened to run.
#pragma once

#include <list>

#include "sim.hpp"

namespace sim {

struct Queue;

// The first `tick` operations of a queue.
struct Point {
  Queue* queue;
  uint64_t tick;

  bool done() const;
  bool seen() const;
};

// At most one point for each queue. Seen points are dropped, which is what keeps clocks short.
class Clock {
 public:
  Clock() = default;
  explicit Clock(std::vector<Point> points);

  void merge(const Clock& other);
  bool covers(Point point) const;
  const std::vector<Point>& points() const { return points_; }

 private:
  void compact();

  std::vector<Point> points_;  // sorted by queue
};

// Something to wait for.
struct WaitTarget {
  std::vector<Point> heads;  // enough to imply the rest
  Clock clock;               // all that is finished when the heads are
};

struct Operation {
  std::function<void()> run;    // called with the lock held; may release it, may not fail
  std::function<bool()> ready;  // if given, the queue stalls until it says yes
  std::vector<Point> waits;
  bool calls_host = false;
};

// The work of one stream. Never freed, so that points can outlive their streams cheaply.
struct Queue {
  explicit Queue(const Context* context) : context(context) {}

  const Context* const context;
  const uint64_t rank = new_id();  // its place in clocks
  uint64_t id = rank;              // its stream's
  uint64_t issued = 0, done = 0, seen = 0;
  uint64_t abandoned = 0;  // operations up to this one are skipped: their context crashed
  uint64_t stuck_in_pass = 0;
  bool running = false;
  std::list<Operation> operations;
  std::list<uint64_t> host_calls;  // ticks of the host functions among them

  Point tail() { return {this, issued}; }
  void push(Operation operation);
};

inline bool Point::done() const { return tick <= queue->done; }
inline bool Point::seen() const { return tick <= queue->seen; }

// Runs the work behind `goals`, waiting for it if it is held up. Releases the lock.
void force(std::vector<Point> goals);

// Runs as much of that work as can run now. Releases the lock.
void run_ready_work(std::vector<Point> goals);

// Notes that the host knows this work to be finished.
void observe(const Clock& clock);

// A host wait: force, then observe. Releases the lock.
void synchronize(WaitTarget target);

// Runs the work that the last query asked about as far as it can go, then says whether `target` is
// finished. Releases the lock.
CUresult query(WaitTarget target, std::vector<Point> last_query);

}  // namespace sim

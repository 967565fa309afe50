// Who last touched which bytes, and whether the next access is ordered after them.
#pragma once

#include "streams.hpp"

namespace sim {

struct Access {
  Point point;
  const char* function;
  bool writes;
};

// By the operation that is about to be pushed.
inline Access next_access(const Stream& stream, bool writes) {
  return {{&stream.queue, stream.queue.issued + 1}, this_thread().function, writes};
}

// Accesses that the host has not seen finish, except those that a later one supersedes.
class PendingAccesses {
 public:
  void add(const Access& access, const Stream& stream);
  // The first that is not ordered before the next operation of `stream`, or with no stream, before
  // the present moment on the host.
  const Access* unordered(const Stream* stream) const;

 private:
  std::vector<Access> accesses_;
};

// The accesses to one range of physical memory.
class History {
 public:
  struct Conflict {
    Access earlier{};
    size_t begin = 0, end = 0;

    explicit operator bool() const { return begin != end; }
  };

  // Notes an access by the operation that is about to be pushed; returns the first conflict.
  Conflict add(size_t begin, size_t end, const Access& access, const Stream& stream);
  bool has_unfinished_write(size_t begin, size_t end) const;

 private:
  struct Cell {
    size_t end;
    Access write;  // no queue: none
    PendingAccesses reads;
  };
  using Cells = std::map<size_t, Cell>;  // disjoint, by first byte

  Cells::iterator split(size_t at);
  void forget_seen();

  Cells cells_;
  size_t sweep_at_ = 64;
};

}  // namespace sim

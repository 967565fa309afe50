#include "races.hpp"

#include <algorithm>

#include "memory.hpp"

namespace sim {
namespace {

// An access of the operation being added has a tick that its queue has not issued yet.
bool is_current(const Access& access) { return access.point.tick > access.point.queue->issued; }

bool ordered(const Access& earlier, const Stream* stream) {
  if (!earlier.point.queue) return true;
  if (!stream) return earlier.point.seen();
  return !is_current(earlier) && stream->ordered_after(earlier.point);
}

const char* verb(const Access& access) { return access.writes ? "writes" : "reads"; }

void report_conflict(const Access& access, const Piece& piece, const History::Conflict& conflict) {
  const Access& earlier = conflict.earlier;
  const uintptr_t begin = piece.address + (conflict.begin - piece.offset);
  const uintptr_t end = begin + (conflict.end - conflict.begin);
  if (is_current(earlier)) {
    report("overlap: %s on stream %" PRIu64 " writes [%#zx, %#zx), which it also %s",
           access.function, access.point.queue->id, begin, end, verb(earlier));
  } else {
    report("race: %s on stream %" PRIu64 " %s [%#zx, %#zx), unordered with %s on stream %" PRIu64
           ", which %s it",
           access.function, access.point.queue->id, verb(access), begin, end, earlier.function,
           earlier.point.queue->id, verb(earlier));
  }
}

}  // namespace

void PendingAccesses::add(const Access& access, const Stream& stream) {
  auto implied = [&](const Access& earlier) { return stream.ordered_after(earlier.point); };
  accesses_.erase(std::remove_if(accesses_.begin(), accesses_.end(), implied), accesses_.end());
  accesses_.push_back(access);
}

const Access* PendingAccesses::unordered(const Stream* stream) const {
  for (const Access& access : accesses_) {
    if (!ordered(access, stream)) return &access;
  }
  return nullptr;
}

// Returns the first cell from `at` on, having cut in two any cell that lay across it.
History::Cells::iterator History::split(size_t at) {
  auto next = cells_.lower_bound(at);
  if (next == cells_.begin()) return next;
  Cell& previous = std::prev(next)->second;
  if (previous.end <= at) return next;
  next = cells_.emplace_hint(next, at, previous);
  previous.end = at;
  return next;
}

void History::forget_seen() {
  for (auto next = cells_.begin(); next != cells_.end();) {
    const Cell& cell = next->second;
    const bool seen = ordered(cell.write, nullptr) && !cell.reads.unordered(nullptr);
    next = seen ? cells_.erase(next) : std::next(next);
  }
  sweep_at_ = 2 * cells_.size() + 64;
}

History::Conflict History::add(size_t begin, size_t end, const Access& access,
                               const Stream& stream) {
  if (cells_.size() >= sweep_at_) forget_seen();
  const auto last = split(end);
  const auto first = split(begin);

  Conflict conflict;
  for (auto next = first; next != last;) {
    const Cell& cell = next->second;
    const Access* earlier = ordered(cell.write, &stream) ? nullptr : &cell.write;
    if (!earlier && access.writes) earlier = cell.reads.unordered(&stream);
    if (earlier && !conflict) conflict = {*earlier, next->first, cell.end};
    // Dropping superseded cells here lets a large read put one cell in the place of many.
    const bool superseded =
        access.writes || (ordered(cell.write, nullptr) && !cell.reads.unordered(nullptr));
    next = superseded ? cells_.erase(next) : std::next(next);
  }

  if (access.writes) {
    cells_.emplace_hint(last, begin, Cell{end, access, {}});
    return conflict;
  }
  auto next = cells_.lower_bound(begin);
  for (size_t at = begin; at < end; at = next++->second.end) {
    if (next == last || next->first > at) {
      next = cells_.emplace_hint(next, at, Cell{next == last ? end : next->first, {}, {}});
    }
    next->second.reads.add(access, stream);
  }
  return conflict;
}

bool History::has_unfinished_write(size_t begin, size_t end) const {
  auto next = cells_.upper_bound(begin);
  if (next != cells_.begin()) --next;
  for (; next != cells_.end() && next->first < end; ++next) {
    const Cell& cell = next->second;
    if (cell.end > begin && cell.write.point.queue && !cell.write.point.done()) return true;
  }
  return false;
}

void enqueue(Stream& stream, const Span& reads, const Span& writes, std::function<void()> run) {
  Access access = next_access(stream, false);
  bool reported = false;
  for (const Span* span : {&reads, &writes}) {
    access.writes = span == &writes;
    for (const Piece& piece : *span) {
      if (!piece.region) continue;
      piece.region->users.add(access, stream);
      auto conflict =
          piece.storage->history.add(piece.offset, piece.offset + piece.size, access, stream);
      if (conflict && !reported) {
        report_conflict(access, piece, conflict);
        reported = true;
      }
    }
  }
  Operation operation;
  operation.run = std::move(run);
  stream.push(std::move(operation));
}

bool report_if_in_use(const Region& region) {
  const Access* user = region.users.unordered(nullptr);
  if (user) {
    report("race: %s removes [%#zx, %#zx), unordered with %s on stream %" PRIu64 ", which %s it",
           this_thread().function, region.address, region.end(), user->function,
           user->point.queue->id, verb(*user));
  }
  return user;
}

}  // namespace sim

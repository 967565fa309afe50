// Looking up a position among ranges that lie end to end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace cudamem {

// The first of `ranges` whose `end` is past `position`, or else the last. There is at least one.
template <class Range>
Range* range_at(std::vector<Range>& ranges, uint64_t position) {
  return &*std::partition_point(ranges.begin(), ranges.end() - 1,
                                [=](const Range& range) { return range.end <= position; });
}

}  // namespace cudamem

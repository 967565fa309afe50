// The pools' memory as the segments of a PyTorch snapshot: one for each unbroken range.
#pragma once

#include <map>
#include <vector>

#include "ledger.hpp"
#include "segments.hpp"

namespace cudamem {

class Ranges {
 public:
  std::map<uint64_t, uint64_t> ends;  // by start; none touch

  void add(uint64_t start, uint64_t end) {
    remove(start, end);
    if (auto after = ends.extract(end)) end = after.mapped();
    const auto next = ends.lower_bound(start);
    if (next != ends.begin() && std::prev(next)->second == start) start = std::prev(next)->first;
    ends[start] = end;
  }

  void remove(uint64_t start, uint64_t end) {
    split(start);
    split(end);
    ends.erase(ends.lower_bound(start), ends.lower_bound(end));
  }

  static void visit(void* ranges, int, uint64_t address, uint64_t size, bool mapped) {
    (static_cast<Ranges*>(ranges)->*(mapped ? &Ranges::add : &Ranges::remove))(address,
                                                                               address + size);
  }

 private:
  void split(uint64_t address) {
    const auto next = ends.lower_bound(address);
    if (next == ends.begin() || std::prev(next)->second <= address) return;
    const uint64_t end = std::exchange(std::prev(next)->second, address);
    ends[address] = end;
  }
};

inline void add_gap(caching::SegmentInfo& segment, uint64_t end) {
  const uint64_t size = end - (segment.address + segment.total_size);
  if (size) segment.blocks.emplace_back().size = size;
  segment.total_size += size;
}

inline void add_block(caching::SegmentInfo& segment, const Block& block) {
  caching::BlockInfo& info = segment.blocks.emplace_back();
  info.size = block.size();
  info.requested_size = block.requested;
  info.allocated = info.active = true;
  info.context_when_allocated = block.context;
  segment.total_size += info.size;
  segment.active_size = segment.allocated_size += info.size;
  segment.requested_size += info.requested_size;
}

// Adds what the native `segments` leave out. Other libraries' blocks show as inactive.
inline void add_pool_segments(std::vector<caching::SegmentInfo>& segments, DeviceIndex device) {
  Ranges ranges;
  support->list_ranges(device, Ranges::visit, &ranges);
  for (const caching::SegmentInfo& segment : segments) {
    ranges.remove(segment.address, segment.address + segment.total_size);
  }
  auto blocks = ledger.list();
  std::erase_if(blocks, [&](const auto& entry) { return entry.second.device != device; });
  // Other threads may have changed the pools since they were listed.
  for (const auto& [ptr, block] : blocks)
    ranges.add(address_of(ptr), address_of(ptr) + block.size());

  auto next = blocks.begin();
  for (const auto& [start, end] : ranges.ends) {
    caching::SegmentInfo& segment = segments.emplace_back();
    segment.device = device;
    segment.address = start;
    segment.is_large = segment.is_expandable = true;
    for (; next != blocks.end() && address_of(next->first) < end; ++next) {
      add_gap(segment, address_of(next->first));
      add_block(segment, next->second);
    }
    add_gap(segment, end);
  }
}

}  // namespace cudamem

// The calls by which PyTorch's nccl2 backend finds the segments to register with NCCL.

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>

namespace caching = c10::cuda::CUDACachingAllocator;

static auto& registered = *new std::map<size_t, size_t>;
static int mistakes = 0;

#pragma GCC visibility push(default)

extern "C" void attach_hook() {
  for (const auto& segment : caching::snapshot().segments) {
    registered[segment.address] = segment.total_size;
  }
  caching::attachAllocatorTraceTracker([](const caching::TraceEntry& event) {
    if (event.action_ == caching::TraceEntry::SEGMENT_ALLOC) {
      mistakes += !registered.emplace(event.addr_, event.size_).second;
    } else if (event.action_ == caching::TraceEntry::SEGMENT_FREE) {
      mistakes += !registered.erase(event.addr_);
    }
  });
}

extern "C" bool is_registered(size_t address) {
  for (const auto& [start, size] : registered) {
    if (address - start < size) return true;
  }
  return false;
}

// Segments that were registered twice, or deregistered without having been registered.
extern "C" int count_mistakes() { return mistakes; }

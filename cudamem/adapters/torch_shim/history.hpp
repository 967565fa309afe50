// What `_record_memory_history` keeps: one trace for each device, with the native allocator's
// events, our blocks' and the pools' own in the order that they happened.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <vector>

#include "common.hpp"

namespace cudamem {

class History {
 public:
  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }

  void configure(bool enabled, caching::CreateContextFn gather, size_t max_entries,
                 caching::RecordContext when, bool clear, const std::vector<std::string>& skipped) {
    const std::lock_guard lock(mutex_);
    if (enabled) gather_ = gather;
    when_ = enabled ? when : caching::RecordContext::NEVER;
    max_entries_ = std::max<size_t>(max_entries, 1);
    skipped_ = 0;
    for (size_t action = 0; action < std::size(kActions); ++action) {
      if (std::count(skipped.begin(), skipped.end(), kActions[action])) skipped_ |= 1 << action;
    }
    if (clear || !enabled) {
      for (auto& trace : traces_) trace.clear();
    }
    enabled_ = enabled;
    support->watch_ranges(enabled ? &record_range : nullptr);
  }

  // It takes the GIL, so no lock may be held.
  Context gather(caching::RecordContext level) {
    const auto gather = gather_.load();
    return when_.load() >= level && gather ? gather() : nullptr;
  }

  TraceEntry entry(TraceEntry::Action action, DeviceIndex device, uint64_t address, size_t size,
                   cudaStream_t stream = nullptr, Context context = nullptr) {
    if (when_.load() < caching::RecordContext::ALLOC) context = nullptr;
    return {action,
            device,
            address,
            size,
            stream,
            kDefaultPool,
            0,
            std::move(context),
            compile_contexts.empty() ? "N/A" : compile_contexts.back()};
  }

  // Adds the event of a block, which is the program's doing.
  void record_block(TraceEntry event) {
#ifdef HAS_getUserMetadata
    event.user_metadata_ = native->getUserMetadata();
#endif
    record(std::move(event));
  }

  void record(TraceEntry event) {
    using namespace std::chrono;
    const std::lock_guard lock(mutex_);
    if (!enabled() || skipped_ >> event.action_ & 1) return;
    event.time_.t_ = duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
    auto& trace = traces_[event.device_];
    trace.push_back(std::move(event));
    while (trace.size() > max_entries_) trace.pop_front();
  }

  static void record_range(void*, int device, uint64_t address, uint64_t size, bool mapped);

  // Begins with what the native allocator recorded before the shim listened.
  void inherit(const std::vector<std::vector<TraceEntry>>& earlier) {
    const std::lock_guard lock(mutex_);
    for (size_t device = 0; device < earlier.size(); ++device) {
      traces_[device].insert(traces_[device].begin(), earlier[device].begin(),
                             earlier[device].end());
    }
  }

  std::vector<std::vector<TraceEntry>> traces() {
    std::vector<std::vector<TraceEntry>> all(c10::cuda::device_count());
    const std::lock_guard lock(mutex_);
    for (size_t device = 0; device < all.size(); ++device) {
      all[device].assign(traces_[device].begin(), traces_[device].end());
    }
    return all;
  }

  static inline thread_local std::vector<std::string> compile_contexts;

 private:
  static constexpr const char* kActions[] = {  // in the order of TraceEntry::Action
      "alloc",       "free_requested", "free_completed", "segment_alloc", "segment_free",
      "segment_map", "segment_unmap",  "snapshot",       "oom",           "annotate"};

  std::mutex mutex_;
  std::atomic<bool> enabled_{false};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::atomic<caching::RecordContext> when_{caching::RecordContext::NEVER};
  size_t max_entries_ = 1;
  unsigned skipped_ = 0;  // a bit for each action
  std::deque<TraceEntry> traces_[kMaxDevices];
};

inline History& history = immortal<History>();

inline void History::record_range(void*, int device, uint64_t address, uint64_t size, bool mapped) {
  if (!history.enabled()) return;
  const auto action = mapped ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP;
  history.record(history.entry(action, device, address, size));
}

}  // namespace cudamem

// A CUDAAllocator that passes every call on to another. Only this file lists the whole interface.
//
// torch_build.py defines HAS_<word> for each such word that it finds in PyTorch's headers. A
// virtual that is missing here would silently get PyTorch's default, so CI checks that none is.
#pragma once

#include "common.hpp"

namespace cudamem {

// The parameters that releases have added to calls that the shim overrides, and their names.
#ifdef HAS_include_traces
#define SNAPSHOT_PARAMETERS MempoolId_t id, bool include_traces
#define SNAPSHOT_ARGUMENTS id, include_traces
#else
#define SNAPSHOT_PARAMETERS MempoolId_t id
#define SNAPSHOT_ARGUMENTS id
constexpr bool include_traces = true;
#endif

#define FIRST_HISTORY_PARAMETERS                                                                  \
  bool enabled, caching::CreateContextFn gather, size_t max_entries, caching::RecordContext when, \
      bool clear
#ifdef HAS_skip_actions
#define HISTORY_PARAMETERS FIRST_HISTORY_PARAMETERS, const std::vector<std::string>& skip_actions
#define HISTORY_ARGUMENTS enabled, gather, max_entries, when, clear, skip_actions
#else
#define HISTORY_PARAMETERS FIRST_HISTORY_PARAMETERS
#define HISTORY_ARGUMENTS enabled, gather, max_entries, when, clear
inline const std::vector<std::string> skip_actions;
#endif

// How a private pool holds the allocator of its segments: a plain pointer, or later a shared one.
template <class Pointer>
Pointer supplier_parameter(void (CUDAAllocator::*)(DeviceIndex, MempoolId_t, Pointer));
using SupplierPointer = decltype(supplier_parameter(&CUDAAllocator::createOrIncrefPool));

using StreamFilter = std::function<bool(cudaStream_t)>;

class Forwarder : public CUDAAllocator {
 public:
  explicit Forwarder(CUDAAllocator* next) : next_(next) {}

  std::string name() override { return next_->name(); }
  void init(int count) override { next_->init(count); }
  bool initialized() override { return next_->initialized(); }
  void enable(bool value) override { next_->enable(value); }
  bool isEnabled() const override { return next_->isEnabled(); }

  // Blocks.
  c10::DataPtr allocate(size_t nbytes) override { return next_->allocate(nbytes); }
  c10::DeleterFnPtr raw_deleter() const override { return next_->raw_deleter(); }
  void* raw_alloc(size_t nbytes) override { return next_->raw_alloc(nbytes); }
  void* raw_alloc_with_stream(size_t nbytes, cudaStream_t stream) override {
    return next_->raw_alloc_with_stream(nbytes, stream);
  }
  void raw_delete(void* ptr) override { next_->raw_delete(ptr); }
  bool is_simple_data_ptr(const c10::DataPtr& ptr) const override {
    return next_->is_simple_data_ptr(ptr);
  }
  void* getBaseAllocation(void* ptr, size_t* size) override {
    return next_->getBaseAllocation(ptr, size);
  }
  void recordStream(const c10::DataPtr& ptr, c10::cuda::CUDAStream stream) override {
    next_->recordStream(ptr, stream);
  }
#ifdef HAS_DeviceAllocator
  void recordStream(const c10::DataPtr& ptr, c10::Stream stream) override {
    recordStream(ptr, c10::cuda::CUDAStream(stream));
  }
#endif
#ifdef HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* ptr) const override {
    return next_->allocation_stream_info(ptr);
  }
#endif
#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t nbytes, void* ptr) override {
    return next_->allocateWithAddress(nbytes, ptr);
  }
#endif

  // The cache and its statistics.
  void emptyCache(MempoolId_t id) override { next_->emptyCache(id); }
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    next_->cacheInfo(device, largest);
  }
  double getMemoryFraction(DeviceIndex device) override { return next_->getMemoryFraction(device); }
  void setMemoryFraction(double fraction, DeviceIndex device) override {
    next_->setMemoryFraction(fraction, device);
  }
  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    return next_->getDeviceStats(device);
  }
  void resetAccumulatedStats(DeviceIndex device) override { next_->resetAccumulatedStats(device); }
  void resetPeakStats(DeviceIndex device) override { next_->resetPeakStats(device); }
#ifdef HAS_getMemoryInfo
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return next_->getMemoryInfo(device);
  }
#endif
#ifdef HAS_getExpandableSegmentSizes
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return next_->getExpandableSegmentSizes(device);
  }
#endif

  // Private pools and graphs.
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, SupplierPointer supplier) override {
    next_->createOrIncrefPool(device, id, supplier);
  }
  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, StreamFilter filter) override {
    next_->beginAllocateToPool(device, id, filter);
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    next_->endAllocateToPool(device, id);
  }
  void releasePool(DeviceIndex device, MempoolId_t id) override { next_->releasePool(device, id); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return next_->getPoolUseCount(device, id);
  }
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    return next_->checkPoolLiveAllocations(device, id, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t id) override {
    return next_->getCheckpointState(device, id);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    return next_->setCheckpointPoolState(device, state);
  }
#ifdef HAS_use_on_oom
  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
    next_->setUseOnOOM(device, id, use);
  }
#else
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override { next_->setUseOnOOM(device, id); }
#endif
#ifdef HAS_setNoSplit
  void setNoSplit(DeviceIndex device, MempoolId_t id) override { next_->setNoSplit(device, id); }
#endif
#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { next_->markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { next_->markCaptureEnd(device); }
#endif
#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return next_->isCaptureContext(device); }
#endif
#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t id, bool small,
                                size_t address, size_t reserved, size_t segment_size,
                                caching::Expandable_Segments_Handle_Type type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    next_->restoreExpandableSegment(device, stream, id, small, address, reserved, segment_size,
                                    type, mapped);
  }
#endif

  // History.
  caching::SnapshotInfo snapshot(SNAPSHOT_PARAMETERS) override {
    return next_->snapshot(SNAPSHOT_ARGUMENTS);
  }
  void recordHistory(HISTORY_PARAMETERS) override { next_->recordHistory(HISTORY_ARGUMENTS); }
  bool isHistoryEnabled() override { return next_->isHistoryEnabled(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& pairs) override {
    next_->recordAnnotation(pairs);
  }
  void pushCompileContext(std::string& text) override { next_->pushCompileContext(text); }
  void popCompileContext() override { next_->popCompileContext(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    next_->attachOutOfMemoryObserver(observer);
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    next_->attachAllocatorTraceTracker(tracker);
  }
#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    next_->attachOomRejectionObserver(observer);
  }
#endif
#ifdef HAS_getContextForPointer
  Context getContextForPointer(const void* ptr) override {
    return next_->getContextForPointer(ptr);
  }
#endif
#ifdef HAS_getUserMetadata
  void setUserMetadata(const std::string& text) override { next_->setUserMetadata(text); }
  std::string getUserMetadata() override { return next_->getUserMetadata(); }
#endif
#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return next_->supportsUserMetadata(); }
#endif
#ifdef HAS_annotateMemory
  void annotateMemory(const void* ptr, const std::string& text) override {
    next_->annotateMemory(ptr, text);
  }
#endif

  // Other devices and processes.
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    next_->copy_data(to, from, nbytes);
  }
  void enablePeerAccess(DeviceIndex peer, DeviceIndex device) override {
    next_->enablePeerAccess(peer, device);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t nbytes,
                          cudaStream_t stream, bool peer_access) override {
    return next_->memcpyAsync(to, to_device, from, from_device, nbytes, stream, peer_access);
  }
  caching::ShareableHandle shareIpcHandle(void* ptr) override { return next_->shareIpcHandle(ptr); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return next_->getIpcDevPtr(handle);
  }

 private:
  CUDAAllocator* next_;
};

}  // namespace cudamem

// CUDA tensors between processes. PyTorch counts the receivers and orders their streams; this only
// turns a pool's memory into a handle and back, which torch_sharing.py does with cudamem's own IPC.
#pragma once

#include <unordered_map>
#include <vector>

#include "common.hpp"

namespace cudamem {

class Sharing {
 public:
  // The native allocator's handles begin with a small version number, or have 64 bytes.
  static bool is_ours(const std::string& handle) { return handle.rfind("cudamem", 0) == 0; }

  // The handle of a block or a segment. It stays the same until `retire`.
  std::string lend(DeviceIndex device, uint64_t address, size_t size) {
    std::vector<std::shared_ptr<void>> dropped;  // after the lock, since that takes the GIL
    std::unique_lock lock(mutex_);
    dropped.swap(retired_);
    if (const auto found = loans_.find(address); found != loans_.end()) return found->second.handle;
    lock.unlock();
    const Answer answer = ask(python.lend, device, address, size);
    dropped.push_back(hold(answer.tensor));
    lock.lock();
    any_lent_ = true;
    return loans_.try_emplace(address, Loan{answer.str(), dropped.back()}).first->second.handle;
  }

  bool any_lent() const { return any_lent_.load(std::memory_order_relaxed); }

  // For memory that is being freed, perhaps under a lock.
  void retire(void* ptr) {
    if (C10_LIKELY(!any_lent())) return;
    const std::lock_guard lock(mutex_);
    if (auto loan = loans_.extract(address_of(ptr))) {
      retired_.push_back(std::move(loan.mapped().buffer));
    }
  }

  static std::shared_ptr<void> borrow(const std::string& handle) {
    return hold(ask(python.borrow, handle.data(), handle.size()).tensor);
  }

 private:
  struct Loan {
    std::string handle;
    std::shared_ptr<void> buffer;  // which the handle names
  };

  // DLPack's deleter is safe on any thread, during an exception, and after Python has ended.
  static std::shared_ptr<void> hold(DLManagedTensor* tensor) {
    return {tensor->dl_tensor.data, [tensor](void*) { tensor->deleter(tensor); }};
  }

  std::mutex mutex_;
  std::atomic<bool> any_lent_{false};
  std::unordered_map<uint64_t, Loan> loans_;
  std::vector<std::shared_ptr<void>> retired_;
};

inline Sharing& sharing = immortal<Sharing>();

}  // namespace cudamem

// Undoing something when a function returns, by whichever path.
#pragma once

#include <cuda.h>

#include <utility>

namespace cudamem {

class ScopeGuard {
 public:
  using Undo = void (*)(void*);

  ScopeGuard() = default;
  ScopeGuard(Undo undo, void* argument) : undo_(undo), argument_(argument) {}
  ScopeGuard(ScopeGuard&& other)
      : undo_(std::exchange(other.undo_, nullptr)), argument_(other.argument_) {}

  // Cython declares every local first, and assigns to it afterwards.
  ScopeGuard& operator=(ScopeGuard&& other) {
    reset();
    undo_ = std::exchange(other.undo_, nullptr);
    argument_ = other.argument_;
    return *this;
  }

  // At exit, Python ends a thread that asks for the GIL by unwinding its stack.
  ~ScopeGuard() noexcept(false) { reset(); }

  bool active() const { return undo_ != nullptr; }

  // Leaves the undoing to somebody else.
  void dismiss() { undo_ = nullptr; }

  void reset() {
    if (undo_) std::exchange(undo_, nullptr)(argument_);
  }

 private:
  Undo undo_ = nullptr;
  void* argument_ = nullptr;
};

// A context that was made current, unless `status` says why not.
struct ContextGuard {
  ContextGuard() = default;
  explicit ContextGuard(CUresult status, ScopeGuard::Undo pop = nullptr)
      : status(status), pushed(pop, nullptr) {}

  void reset() { *this = ContextGuard(); }

  CUresult status = CUDA_SUCCESS;
  ScopeGuard capture_mode;
  ScopeGuard pushed;
};

template <class Lock>
ScopeGuard adopt_lock(Lock& lock) {
  return ScopeGuard([](void* held) { static_cast<Lock*>(held)->unlock(); }, &lock);
}

template <class Lock>
ScopeGuard locked(Lock& lock) {
  lock.lock();
  return adopt_lock(lock);
}

template <class Lock>
ScopeGuard try_locked(Lock& lock) {
  return lock.try_lock() ? adopt_lock(lock) : ScopeGuard();
}

template <class Lock>
ScopeGuard unlocked(Lock& lock) {
  lock.unlock();
  return ScopeGuard([](void* dropped) { static_cast<Lock*>(dropped)->lock(); }, &lock);
}

}  // namespace cudamem

// A Python critical section that lasts until its function returns. With a GIL it is nothing.
#pragma once

#include <Python.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>

namespace cudamem {

#ifdef Py_GIL_DISABLED

#if PY_VERSION_HEX < 0x030E0000
#error "free threading needs Python 3.14 or later"
#endif

constexpr bool FREE_THREADED = true;

struct RuntimeMutex {
  alignas(64) PyMutex mutex = {};
  alignas(64) std::atomic<int> waiting{0};

  // Python's own waiters soon go to sleep, and then every release pays to wake one. These stay
  // awake for a while, and look less often the more there are, so the holder keeps its cache lines.
  __attribute__((noinline)) void back_off() {
    using std::chrono::microseconds, std::chrono::steady_clock;
    const int others = waiting.fetch_add(1, std::memory_order_relaxed);
    // By the clock, since one yield can take a whole time slice, and a collection waits for it.
    const auto start = steady_clock::now();
    for (auto next = microseconds(1 << std::min(others, 6)); next <= microseconds(512);) {
      while (steady_clock::now() < start + next) sched_yield();
      if (!PyMutex_IsLocked(&mutex)) break;
      next = 2 * std::chrono::duration_cast<microseconds>(steady_clock::now() - start);
    }
    waiting.fetch_sub(1, std::memory_order_relaxed);
  }
};

class RuntimeLock {
 public:
  RuntimeLock() = default;
  RuntimeLock(const RuntimeLock&) = delete;  // Python keeps the section's address

  // Cython declares every local first, and assigns to it afterwards.
  void operator=(RuntimeMutex* runtime) {
    // Only one thread still runs, and the mutex may have been handed to one that never will.
    if (Py_IsFinalizing()) return;
    // A thread in a critical section may be the holder, or be what the holder is waiting for.
    if (PyMutex_IsLocked(&runtime->mutex) && !PyThreadState_GetUnchecked()->critical_section) {
      runtime->back_off();
    }
    PyCriticalSection_BeginMutex(&section_, &runtime->mutex);
    begun_ = true;
  }

  ~RuntimeLock() {
    if (begun_) PyCriticalSection_End(&section_);
  }

 private:
  PyCriticalSection section_;
  bool begun_ = false;
};

// Only for a forked child, before it runs any Python code.
inline void renew_object_lock(PyObject* object) { object->ob_mutex = {}; }

#else

constexpr bool FREE_THREADED = false;

struct RuntimeMutex {};

struct RuntimeLock {
  void operator=(RuntimeMutex*) {}
};

inline void renew_object_lock(PyObject*) {}

#endif

}  // namespace cudamem

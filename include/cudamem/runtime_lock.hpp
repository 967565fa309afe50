// A Python critical section that lasts until its function returns. With a GIL it is nothing.
#pragma once

#include <Python.h>

namespace cudamem {

#ifdef Py_GIL_DISABLED

#if PY_VERSION_HEX < 0x030E0000
#error "free threading needs Python 3.14 or later"
#endif

constexpr bool FREE_THREADED = true;

using RuntimeMutex = PyMutex;

class RuntimeLock {
 public:
  RuntimeLock() = default;
  RuntimeLock(const RuntimeLock&) = delete;  // Python keeps the section's address

  // Cython declares every local first, and assigns to it afterwards.
  void operator=(RuntimeMutex* mutex) {
    // Only one thread still runs, and the mutex may have been handed to one that never will.
    if (Py_IsFinalizing()) return;
    PyCriticalSection_BeginMutex(&section_, mutex);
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

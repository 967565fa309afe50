// Tells ThreadSanitizer how a free-threaded Python that was built without it orders its threads:
// by critical sections, by reference counts, and by its allocator. It is preloaded.
#include <Python.h>
#include <pthread.h>
#include <sanitizer/tsan_interface.h>

#include <atomic>
#include <cstring>

static std::atomic<PyMutex*> runtime_mutex;
static PyMemAllocatorEx allocator;

// Python may suspend a section inside any call. So each function of cudamem's that starts or ends
// in one reports that its thread has the mutex at that moment. Code outside reports nothing.
static void report_section() {
  const PyThreadState* thread = PyThreadState_GetUnchecked();
  if (thread && runtime_mutex && Py_IsFinalizing()) __tsan_acquire(runtime_mutex);
  const uintptr_t tagged = thread ? thread->critical_section : 0;
  if (tagged == 0 || tagged & 1) return;  // the low bit marks a suspended one
  PyMutex* mutex = reinterpret_cast<PyCriticalSection*>(tagged & ~uintptr_t{3})->_cs_mutex;
  __tsan_acquire(mutex);
  __tsan_release(mutex);
}

// An object dies after the calls that held it. Saying so of every kind would hide most races.
static int report_death(PyObject* object, PyRefTracerEvent event, void*) {
  if (event != PyRefTracer_DESTROY) return 0;
  for (const PyTypeObject* kind = Py_TYPE(object); kind; kind = kind->tp_base)
    if (!strncmp(kind->tp_name, "cudamem.", 8) || !strcmp(kind->tp_name, "numpy.ndarray"))
      __tsan_acquire(runtime_mutex);
  return 0;
}

// An allocation comes after the frees in its page.
static void* page_of(void* block) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block) & ~uintptr_t{0xffff});
}

static void* allocated(void* block) {
  if (block) __tsan_acquire(page_of(block));
  return block;
}

static void watch_allocator() {
  PyMem_GetAllocator(PYMEM_DOMAIN_OBJ, &allocator);
  PyMemAllocatorEx watched = allocator;
  watched.malloc = [](void* state, size_t size) {
    return allocated(allocator.malloc(state, size));
  };
  watched.free = [](void* state, void* block) {
    if (block) __tsan_release(page_of(block));
    allocator.free(state, block);
  };
  PyMem_SetAllocator(PYMEM_DOMAIN_OBJ, &watched);
}

extern "C" {

// What -finstrument-functions calls.
void __cyg_profile_func_enter(void*, void*) { report_section(); }
void __cyg_profile_func_exit(void*, void*) { report_section(); }

// What cudamem calls in place of Python's functions, under the linker's --wrap.
void __wrap_PyCriticalSection_BeginMutex(PyCriticalSection* section, PyMutex* mutex) {
  if (!runtime_mutex.exchange(mutex)) {
    watch_allocator();
    // Python stops every thread before it forks, and the child has another mutex.
    pthread_atfork(nullptr, nullptr, [] { __tsan_acquire(runtime_mutex); });
  }
  // Again and again, since tracemalloc takes the one place, and leaves it empty.
  if (!PyRefTracer_GetTracer(nullptr)) PyRefTracer_SetTracer(report_death, nullptr);
  PyCriticalSection_BeginMutex(section, mutex);
}

PyThreadState* __wrap_PyEval_SaveThread() {
  report_section();
  return PyEval_SaveThread();
}

void __wrap_PyEval_RestoreThread(PyThreadState* thread) {
  PyEval_RestoreThread(thread);
  report_section();
}
}

/* cudamem's allocator and copies, for native code in a Python process. Nothing need be linked.
 *
 *   const cudamem_api* api = cudamem_import();                  once, with the GIL
 *   cudamem_client* client = api->open_client("mylib", 0);      once, with the GIL
 *   api->allocate(client, &ptr, nbytes, device, stream);        from any thread, GIL or not
 *
 * Every function that returns int gives a CUresult: 0 for success, 1 for a bad argument or a
 * pointer that is not the client's, 2 when out of memory, 401 while the pool is asleep.
 * A `device` is an ordinal, or -1 for that of the thread's current context (else 0). A `stream`
 * is a CUstream or cudaStream_t, and need be alive only during the call that names it.
 */
#ifndef CUDAMEM_H
#define CUDAMEM_H

#include <stddef.h>
#include <stdint.h>

/* Later versions only add to the end of cudamem_api. */
#define CUDAMEM_API_VERSION 2

/* Flags of a client. */
enum {
  /* Streams given to record_stream outlive the block, so its free may record events on them. */
  CUDAMEM_LASTING_STREAMS = 1,
  /* It does not say which streams it uses. A block is usable on any stream at once, and is reused
   * only after all work in the context that preceded its free. */
  CUDAMEM_UNKNOWN_STREAMS = 2,
  /* Each of its blocks is a whole cuMemAlloc allocation, as cuIpcGetMemHandle needs. */
  CUDAMEM_SLABS = 4
};

/* How long an upload may wait. Its source has always been read when it returns. */
enum {
  CUDAMEM_MAY_WAIT = 0,    /* like cudaMemcpyAsync, it may wait for earlier work on the stream */
  CUDAMEM_SYNCHRONOUS = 1, /* it waits for that work, and then until the data has arrived */
  CUDAMEM_NEVER_WAIT = 2   /* on a busy stream, it takes pinned memory for the whole source */
};

/* A copy's answer when the driver would be as quick, or must decide: for little data, memory that
 * is not pageable, or a stream that is being captured. Nothing has been done. */
#define CUDAMEM_DECLINED 801

typedef struct cudamem_client cudamem_client;

/* Of one device. A limit of UINT64_MAX is none. */
typedef struct cudamem_stats {
  uint64_t used_current; /* bytes that this client asked for */
  uint64_t used_high;
  uint64_t allocations; /* its live blocks */
  uint64_t total_allocations;
  uint64_t limit;
  uint64_t pool_used_current; /* these count everyone who shares the pool */
  uint64_t pool_reserved_current;
  uint64_t pool_reserved_high;
  uint64_t pool_max_size;
} cudamem_stats;

typedef struct cudamem_api {
  uint32_t version;

  /* The client that statistics show as `owner`; the same one for the same name, valid for ever.
   * It uses each device's default pool, or the one that the calling thread chose with use_pool.
   * Needs the GIL; gives NULL with a Python error set. */
  cudamem_client* (*open_client)(const char* owner, unsigned flags);

  /* Memory aligned to 256 bytes, usable in the order of `stream`. Size 0 gives NULL. When memory
   * is short it may wait, and releases the GIL meanwhile if the caller holds it. */
  int (*allocate)(cudamem_client*, void** ptr, size_t nbytes, int device, void* stream);

  /* Never waits. The memory is reused after the work queued so far on the stream that it was
   * allocated on, and on those recorded. NULL is ignored. */
  int (*free)(cudamem_client*, void* ptr);

  /* Says that the block at `ptr` is used on `stream` too. */
  int (*record_stream)(cudamem_client*, void* ptr, void* stream);

  int (*stats)(cudamem_client*, int device, cudamem_stats* stats);

  /* Starts the client's peak, and its pools' peaks of reserved bytes, again from now. */
  int (*reset_peaks)(cudamem_client*, int device);

  /* Limits the bytes that this client may use. */
  int (*set_limit)(cudamem_client*, int device, uint64_t nbytes);

  /* Returns to the driver the cache of each pool that clients have used on the device. */
  int (*trim)(cudamem_client*, int device);

  /* Since version 2: copies between pageable memory and a device, in the order of `stream`. Unless
   * one gives 0, make the copy yourself. They keep the GIL if the caller holds it. A download has
   * arrived when it returns. */
  int (*upload)(cudamem_client*, void* target, const void* source, size_t nbytes, int device,
                void* stream, int waiting);
  int (*download)(cudamem_client*, void* target, const void* source, size_t nbytes, int device,
                  void* stream);
} cudamem_api;

#ifdef Py_PYTHON_H
/* Needs the GIL, and Python.h included first. Gives NULL with a Python error set. */
static inline const cudamem_api* cudamem_import(void) {
  const cudamem_api* api = NULL;
  PyObject* module = PyImport_ImportModule("cudamem.adapters.client");
  PyObject* capsule = module ? PyObject_GetAttrString(module, "_C_API") : NULL;
  if (capsule) api = (const cudamem_api*)PyCapsule_GetPointer(capsule, "cudamem_api");
  Py_XDECREF(capsule);
  Py_XDECREF(module);
  if (api && api->version < CUDAMEM_API_VERSION) {
    PyErr_SetString(PyExc_ImportError, "this module was built for a newer cudamem");
    return NULL;
  }
  return api;
}
#endif

#endif /* CUDAMEM_H */

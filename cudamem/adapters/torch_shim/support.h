// What the shim needs of cudamem beyond cudamem.h. torch_support.pyx fills the table. It has no
// version, since the shim is compiled by the release that it runs in. No function needs the GIL.
#pragma once

#include <cudamem.h>

// A pool, kept alive until `drop_pool`.
struct cudamem_held_pool {
  void* arena;
  int backing;
  bool scoped;  // it was chosen by `use_pool`
};

struct cudamem_pinned_block {
  void* ptr;
  void* arena;
  void* block;
};

struct cudamem_stream {
  int device;
  void* handle;
};

// Says that a range of addresses has memory now, or no longer has. A pool's lock is held.
typedef void (*cudamem_range_visitor)(void* argument, int device, uint64_t address, uint64_t size,
                                      bool mapped);

// Each `device` is a valid ordinal. "Shared pools" are those that any library has allocated from.
struct cudamem_torch_support {
  // Sums the reserved bytes of the device's shared pools, and their peaks.
  void (*reserved)(int device, uint64_t* current, uint64_t* high);

  // Calls that, in order, describe the shared pools' memory. Each byte ends up in one range.
  // A sleeping pool keeps its ranges, since its blocks lie in them, but adds nothing to `reserved`.
  void (*list_ranges)(int device, cudamem_range_visitor, void* argument);

  // Reports every later change to those ranges, until it is called with NULL.
  void (*watch_ranges)(cudamem_range_visitor);

  // Follows a capture on `stream`, if there is one, as an allocation on it would.
  void (*notice_stream)(cudamem_client*, int device, void* stream);

  // Like cudamem_api's, for a stream of any device.
  int (*record_stream)(cudamem_client*, void* ptr, int device, void* stream);

  // The pool that the calling thread's allocations come from.
  cudamem_held_pool (*hold_pool)(cudamem_client*, int device);
  void (*drop_pool)(cudamem_held_pool);

  // Like cudaMalloc: for any stream at once, and held by no graph. cudamem_api's `free` frees it.
  // It never lets go of the GIL to run Python, so the caller may hold any lock. A `fixed` segment
  // is one whole driver allocation, which never moves or sleeps.
  int (*allocate_segment)(cudamem_client*, cudamem_held_pool, void** ptr, size_t nbytes,
                          bool fixed);

  // Counts somebody else's memory against a pool's limit, or gives false.
  bool (*count_foreign)(cudamem_held_pool, size_t nbytes);
  void (*uncount_foreign)(cudamem_held_pool, size_t nbytes);

  // Memory from the pinned pool. `device` lends its context for pinning more; with -1, that gives
  // CUDA_ERROR_NOT_READY instead. A block is reused after the work queued so far on `users`.
  int (*allocate_pinned)(cudamem_client*, cudamem_pinned_block*, size_t nbytes, int device);
  void (*free_pinned)(cudamem_client*, cudamem_pinned_block, const cudamem_stream* users,
                      size_t count);
  int (*trim_pinned)();
  uint64_t (*pinned_reserved)();

  // For copies that the shim makes by itself: asks for huge pages under a download's target if that
  // is new, and counts a copy in the report.
  void (*advise_new_memory)(void* ptr, size_t nbytes);
  void (*count_routed)(bool upload, uint64_t nbytes, double seconds);

  bool (*is_asleep)(cudamem_held_pool);

  // Returns about `nbytes` of the shared pools' cache to the driver. Like cudaFree it first waits
  // for the device, unless there is nothing to return or a graph is being captured.
  int (*release_cache)(int device, uint64_t nbytes);

  bool (*routes_copies)();  // not where the process has only one thread for them
};

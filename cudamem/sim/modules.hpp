// Loaded kernels, and the limits of launching one on an H200.
#pragma once

#include "memory.hpp"
#include "ptx.hpp"

namespace sim {

struct Module;

struct Function {
  Function(Module& module, ptx::Kernel kernel);

  Module& module;
  const ptx::Kernel kernel;
  int max_threads;
  int max_dynamic_bytes;
  ptx::Extent cluster;  // required, from the PTX or set later
  int carveout = -1, cluster_policy = 0;
  bool large_clusters = false;

  int max_cluster_size() const { return large_clusters ? 16 : 8; }
};

// Captured launches share it, which is how unloading finds out about graphs.
struct Module : std::enable_shared_from_this<Module> {
  explicit Module(Context& context) : context(context) {}

  Context& context;
  int target = 0;
  size_t constant_bytes = 0;
  std::map<std::string, CUfunction> functions;
  std::map<std::string, uintptr_t> variables;  // 0: not modelled
  PendingAccesses launches;
  bool loaded = true;
};

// Saturates, so that no product of three sides wraps round to a small one.
inline uint64_t volume(const ptx::Extent& extent) {
  uint64_t product;
  const bool wraps = __builtin_mul_overflow(uint64_t{extent[0]} * extent[1], extent[2], &product);
  return wraps ? UINT64_MAX : product;
}

// modules.cpp

Function& find_function(CUfunction handle);

// launches.cpp

// The cluster that a launch would use, checked against the function and the grid; zeros for none.
ptx::Extent cluster_of(const Function& function, const CUlaunchConfig& config);

}  // namespace sim

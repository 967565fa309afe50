// Kernel launches: every check of a real one, for kernels that do nothing.
#include "modules.hpp"

namespace sim {
namespace {

ptx::Extent grid_of(const CUlaunchConfig& config) {
  return {config.gridDimX, config.gridDimY, config.gridDimZ};
}

// The limits of x, y and z are consecutive attributes.
void check_extent(const ptx::Extent& extent, CUdevice_attribute limit_of_x) {
  for (int axis = 0; axis < 3; ++axis) {
    const unsigned limit = device_attribute(static_cast<CUdevice_attribute>(limit_of_x + axis));
    require(extent[axis] > 0 && extent[axis] <= limit);
  }
}

// Reads every byte, as the driver does, so that a sanitizer sees an argument that is too short.
std::string read_arguments(const ptx::Kernel& kernel, void** arguments, void** extra) {
  require(!arguments || !extra);
  if (kernel.parameters.empty()) return {};
  const ptx::Parameter& last = kernel.parameters.back();
  std::string bytes(last.offset + last.size, '\0');
  if (arguments) {
    for (auto [offset, size] : kernel.parameters) {
      require(*arguments);
      bytes.replace(offset, size, static_cast<const char*>(*arguments++), size);
    }
    return bytes;
  }
  const char* packed = nullptr;
  const size_t* size = nullptr;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      packed = static_cast<const char*>(extra[1]);
    } else {
      require(extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE);
      size = static_cast<const size_t*>(extra[1]);
    }
  }
  require(packed && size);
  require(*size == bytes.size(), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  return {packed, *size};
}

void launch(const CUlaunchConfig& config, CUfunction handle, void** arguments, void** extra) {
  const Function& function = find_function(handle);
  Stream& stream = use_stream(config.hStream);
  require(&stream.context == &function.module.context, CUDA_ERROR_INVALID_HANDLE);
  const ptx::Extent block{config.blockDimX, config.blockDimY, config.blockDimZ};
  check_extent(grid_of(config), CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X);
  check_extent(block, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X);
  require(volume(block) <= static_cast<unsigned>(function.max_threads));
  require(volume(function.kernel.block) == 0 || block == function.kernel.block);
  require(config.sharedMemBytes <= static_cast<unsigned>(function.max_dynamic_bytes));
  cluster_of(function, config);
  read_arguments(function.kernel, arguments, extra);
  require(function.kernel.empty, CUDA_ERROR_NOT_SUPPORTED);
  submit(stream, [module = function.module.shared_from_this()](Stream& stream) {
    require(module->loaded);
    module->launches.add(next_access(stream, false), stream);
    enqueue(stream, {}, {}, [] {});
  });
}

}  // namespace

ptx::Extent cluster_of(const Function& function, const CUlaunchConfig& config) {
  constexpr ptx::Extent none{};
  constexpr CUresult refused = CUDA_ERROR_INVALID_CLUSTER_SIZE;
  require(config.attrs || config.numAttrs == 0);
  ptx::Extent cluster = function.cluster;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config.attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_IGNORE) continue;
    require(attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CUDA_ERROR_NOT_SUPPORTED);
    const auto& sides = attribute.value.clusterDim;
    const ptx::Extent last_query{sides.x, sides.y, sides.z};
    if (last_query == none) continue;
    require(function.cluster == none || last_query == function.cluster, refused);
    cluster = last_query;
  }
  if (cluster == none && !function.kernel.needs_cluster) return none;
  const uint64_t size = volume(cluster);
  require(size > 0 && size <= static_cast<unsigned>(function.max_cluster_size()), refused);
  for (int axis = 0; axis < 3; ++axis) require(grid_of(config)[axis] % cluster[axis] == 0, refused);
  return cluster;
}

}  // namespace sim

using namespace sim;

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  return call(__func__, [&] {
    launch({grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, nullptr, 0},
           function, arguments, extra);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return call(__func__, [&] {
    require(config);
    launch(*config, function, arguments, extra);
  });
}

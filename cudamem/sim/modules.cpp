// Modules, their variables, and the attributes of their functions.
#include "modules.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace sim {
namespace {

constexpr int kArchitecture = 90;

auto& modules = *new std::map<CUmodule, std::shared_ptr<Module>>;
auto& functions = *new std::map<CUfunction, Function>;

std::shared_ptr<Module>& find_module(CUmodule handle) {
  auto& module = find(modules, handle, "module");
  module->context.check();
  return module;
}

// One of the compiler's two logs, as the options of a load describe it.
class Log {
 public:
  Log(unsigned count, const CUjit_option* options, void** values, CUjit_option buffer,
      CUjit_option size) {
    for (unsigned i = 0; i < count; ++i) {
      if (options[i] == buffer) text_ = static_cast<char*>(values[i]);
      if (options[i] == size) size_ = &values[i];
    }
  }

  void write(const std::string& text) {
    if (!text_ || !size_ || !*size_) return;
    std::snprintf(text_, static_cast<unsigned>(reinterpret_cast<uintptr_t>(*size_)), "%s",
                  text.c_str());
    *size_ = reinterpret_cast<void*>(std::strlen(text_));
  }

 private:
  char* text_ = nullptr;
  void** size_ = nullptr;  // the room on the way in, and the length on the way out
};

bool is_binary(const char* image) {
  for (const char* magic : {"\177ELF", "\x50\xed\x55\xba", "\xb1\x43\x62\x46"}) {
    if (std::strncmp(image, magic, 4) == 0) return true;
  }
  return false;
}

ptx::Program compile(const char* image, Log errors) {
  if (is_binary(image)) {
    errors.write("the simulator loads PTX text, but no cubin or fatbin");
    fail(CUDA_ERROR_NOT_SUPPORTED);
  }
  try {
    ptx::Program program = ptx::parse(image);
    if (program.target > kArchitecture) {
      throw ptx::Error{1, "SM version specified by .target is higher than the device's"};
    }
    errors.write("");
    return program;
  } catch (const ptx::Error& error) {
    errors.write("ptxas application ptx input, line " + std::to_string(error.line) +
                 "; fatal   : " + error.message);
    fail(CUDA_ERROR_INVALID_PTX);
  }
}

CUmodule load(ptx::Program program) {
  auto module = std::make_shared<Module>(current_context());
  module->target = program.target;
  std::vector<Region> regions;  // added only once all of them fit
  for (const ptx::Variable& variable : program.variables) {
    if (variable.constant) module->constant_bytes += variable.size;
    uintptr_t& address = module->variables[variable.name];
    if (!variable.modelled || variable.size == 0) continue;
    Region& region = regions.emplace_back(allocate(Region::Kind::kVariable, variable.size));
    variable.initial.copy(region.storage->data(), variable.size);
    address = region.address;
  }
  for (Region& region : regions) add_region(std::move(region));
  for (ptx::Kernel& kernel : program.kernels) {
    auto [entry, fresh] = module->functions.emplace(kernel.name, new_handle<CUfunction>());
    if (fresh) functions.try_emplace(entry->second, *module, std::move(kernel));
  }
  ++live.modules;
  return modules.emplace(new_handle<CUmodule>(), std::move(module)).first->first;
}

void unload(CUmodule handle) {
  Module& module = *modules.at(handle);
  module.loaded = false;
  for (auto& [name, function] : module.functions) functions.erase(function);
  for (auto& [name, address] : module.variables) {
    if (address) remove_region(*find_region(address));
  }
  live.modules -= modules.erase(handle);
}

void report_if_in_use(const std::shared_ptr<Module>& module) {
  if (const Access* launch = module->launches.unordered(nullptr)) {
    report("race: cuModuleUnload is unordered with %s on stream %" PRIu64 ", which runs its code",
           launch->function, launch->point.queue->id);
  } else if (module.use_count() > 1) {
    report("use after free: cuModuleUnload removes a kernel that a live graph launches");
  }
  for (auto& [name, address] : module->variables) {
    if (address) report_if_in_use(*find_region(address));
  }
}

int attribute_of(const Function& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return function.max_threads;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return function.kernel.shared_bytes;
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
      return function.module.constant_bytes;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return function.kernel.local_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return function.kernel.empty ? 4 : 32;  // too few to limit occupancy
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
      return function.module.target;
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return kArchitecture;
    case CU_FUNC_ATTRIBUTE_CACHE_MODE_CA:
      return 0;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return function.max_dynamic_bytes;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      return function.carveout;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET:
      return function.kernel.needs_cluster;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      return function.cluster[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH];
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      return function.large_clusters;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      return function.cluster_policy;
    default:
      fail(CUDA_ERROR_INVALID_VALUE);
  }
}

void set_attribute(Function& function, CUfunction_attribute attribute, int value) {
  auto within = [value](int low, int high) {
    require(low <= value && value <= high);
    return value;
  };
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      function.max_dynamic_bytes =
          within(0, device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
                        function.kernel.shared_bytes);
      return;
    case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT:
      function.carveout = within(-1, 100);
      return;
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT:
    case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH:
      require(volume(function.kernel.cluster) == 0);
      function.cluster[attribute - CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH] = within(0, INT32_MAX);
      return;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      function.large_clusters = within(0, 1);
      return;
    case CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      function.cluster_policy = within(0, CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING);
      return;
    default:
      fail(CUDA_ERROR_INVALID_VALUE);
  }
}

}  // namespace

Function::Function(Module& module, ptx::Kernel from)
    : module(module), kernel(std::move(from)), cluster(kernel.cluster) {
  const uint64_t threads = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  const size_t bytes = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  max_threads = volume(kernel.max_block) ? std::min(threads, volume(kernel.max_block)) : threads;
  max_dynamic_bytes = bytes - kernel.shared_bytes;
}

Function& find_function(CUfunction handle) {
  Function& function = find(functions, handle, "function");
  function.module.context.check();
  return function;
}

void destroy_modules(Context& context) {
  for (auto next = modules.begin(); next != modules.end();) {
    auto& [handle, module] = *next++;
    if (&module->context == &context) unload(handle);
  }
}

}  // namespace sim

using namespace sim;

// Loading and unloading wait for the whole device, but do not promise to: the host learns nothing.

CUresult cuModuleLoadDataEx(CUmodule* out, const void* image, unsigned count, CUjit_option* options,
                            void** values) {
  return call(__func__, [&] {
    require(out && image && (count == 0 || (options && values)));
    Log(count, options, values, CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES)
        .write("");
    ptx::Program program = compile(
        static_cast<const char*>(image),
        Log(count, options, values, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES));
    force(current_context().wait_target().heads);
    *out = load(std::move(program));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return call(__func__, [&] {
    const auto& module = find_module(handle);
    const Context& context = module->context;
    report_if_in_use(module);
    unload(handle);
    force(context.wait_target().heads);
  });
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule handle, const char* name) {
  return call(__func__, [&] {
    require(out && name);
    const auto& known = find_module(handle)->functions;
    require(known.count(name), CUDA_ERROR_NOT_FOUND);
    *out = known.at(name);
  });
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr* out, size_t* size, CUmodule handle, const char* name) {
  return call(__func__, [&] {
    require((out || size) && name);
    const auto& known = find_module(handle)->variables;
    require(known.count(name), CUDA_ERROR_NOT_FOUND);
    const Region* region = find_region(known.at(name));
    require(region, CUDA_ERROR_NOT_SUPPORTED);
    if (out) *out = region->address;
    if (size) *size = region->size;
  });
}

CUresult cuFuncGetName(const char** name, CUfunction handle) {
  return call(__func__, [&] {
    require(name && handle);
    *name = find_function(handle).kernel.name.c_str();
  });
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t* offset, size_t* size) {
  return call(__func__, [&] {
    const auto& parameters = find_function(handle).kernel.parameters;
    require(offset && index < parameters.size());
    *offset = parameters[index].offset;
    if (size) *size = parameters[index].size;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return call(__func__, [&] {
    require(value);
    *value = attribute_of(find_function(handle), attribute);
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return call(__func__, [&] { set_attribute(find_function(handle), attribute, value); });
}

CUresult cuFuncSetCacheConfig(CUfunction handle, CUfunc_cache config) {
  return call(__func__, [&] {
    find_function(handle);
    require(static_cast<unsigned>(config) <= CU_FUNC_CACHE_PREFER_EQUAL);
  });
}

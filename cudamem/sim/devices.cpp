// Initialisation from the environment, and what the devices say about themselves.
#include <strings.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "sim.hpp"

namespace sim {
namespace {

// No real machine uses this domain, so a look-up of the device in sysfs finds nothing.
constexpr int kPciDomain = 0xfffe;

// An H100's values. The rest are 0, which also says that a feature is not modelled.
constexpr std::pair<CUdevice_attribute, int> attributes[] = {
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 2147483647},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472},
    {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 65536},
    {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_PITCH, 2147483647},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1980000},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2619000},
    {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 52428800},
    {CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, 512},
    {CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT, 32},
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
    {CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 3},
    {CU_DEVICE_ATTRIBUTE_GPU_OVERLAP, 1},
    {CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1},
    {CU_DEVICE_ATTRIBUTE_ECC_ENABLED, 1},
    {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
    {CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
    {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1},
    {CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR, 1},
    {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_NUMA_ID, -1},
    {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, kPciDomain},
};

int version = 0;  // fixed by cuInit

const char* variable(const char* name, const char* fallback) {
  const char* text = std::getenv(name);
  return text && *text ? text : fallback;
}

std::optional<int> parse_integer(const char* text, long low, long high) {
  char* end;
  long value = std::strtol(text, &end, 10);
  if (end == text || *end || value < low || value > high) return {};
  return value;
}

// Not strtod, which follows the locale and takes "inf" and hexadecimal.
std::optional<size_t> parse_size(const char* text) {
  static constexpr std::pair<const char*, double> units[] = {
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double digits = 0, divisor = 1;
  while (*text == ' ') ++text;
  for (; std::isdigit(*text); ++text) digits = digits * 10 + (*text - '0');
  if (*text == '.') {
    for (++text; std::isdigit(*text); ++text, divisor *= 10) digits = digits * 10 + (*text - '0');
  }
  while (*text == ' ') ++text;
  for (auto [unit, scale] : units) {
    double bytes = digits * scale / divisor;
    if (strcasecmp(text, unit) == 0 && bytes >= 1 && bytes <= 0x1p50) return size_t(bytes);
  }
  return {};
}

std::optional<int> parse_version(const char* text) { return parse_integer(text, 1000, 99990); }

template <class Parse>
auto setting(const char* name, const char* fallback, const char* expected, Parse parse) {
  const char* text = variable(name, fallback);
  auto value = parse(text);
  if (!value) {
    std::fprintf(stderr, "cudamem simulator: %s must be %s, not '%s'\n", name, expected, text);
    fail(CUDA_ERROR_INVALID_VALUE);
  }
  return *value;
}

int pci_bus(CUdevice device) { return device + 1; }

int attribute_value(CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) return settings.vmm;
  if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) return pci_bus(device);
  for (auto [known, value] : attributes) {
    if (known == attribute) return value;
  }
  return 0;
}

}  // namespace

int driver_version() {
  if (settings.initialised) return version;
  // A malformed value is left for cuInit to complain about.
  return parse_version(variable("CUDAMEM_SIM_VERSION", "")).value_or(13000);
}

void check_device(CUdevice device) {
  require(device >= 0 && device < settings.devices, CUDA_ERROR_INVALID_DEVICE);
}

}  // namespace sim

using namespace sim;

CUresult cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    if (settings.initialised) return;
    version = setting("CUDAMEM_SIM_VERSION", "13000", "a version such as 12040", parse_version);
    settings.memory = setting("CUDAMEM_SIM_MEMORY", "80GiB", "a size such as 8GiB", parse_size);
    settings.devices = setting("CUDAMEM_SIM_DEVICES", "1", "a number from 0 to 32",
                               [](auto text) { return parse_integer(text, 0, kMaxDevices); });
    settings.vmm = setting("CUDAMEM_SIM_VMM", "1", "0 or 1",
                           [](auto text) { return parse_integer(text, 0, 1); });
    require(settings.devices > 0, CUDA_ERROR_NO_DEVICE);
    settings.initialised = true;
  });
}

CUresult cuDriverGetVersion(int* out) {
  return call(__func__, [&] {
    require(out);
    *out = driver_version();
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&] {
    require(device);
    check_device(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&] {
    require(count);
    *count = settings.devices;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return call(__func__, [&] {
    require(name && length > 0);
    check_device(device);
    std::snprintf(name, length, "cudamem simulator");
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return call(__func__, [&] {
    require(uuid);
    check_device(device);
    std::memcpy(uuid->bytes, "cudamem-sim-gpu", 15);
    uuid->bytes[15] = static_cast<char>(device);
  });
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  return call(__func__, [&] {
    require(bytes);
    check_device(device);
    *bytes = settings.memory;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&] {
    require(value && attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX);
    check_device(device);
    *value = attribute_value(attribute, device);
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  return call(__func__, [&] {
    require(text && length > 0);
    check_device(device);
    std::snprintf(text, length, "%04X:%02X:00.0", kPciDomain, pci_bus(device));
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call(__func__, [&] {
    require(can);
    check_device(device);
    check_device(peer);
    *can = device != peer;
  });
}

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

}  // namespace

int driver_version() {
  if (settings.initialised) return version;
  // A malformed value is left for cuInit to complain about.
  return parse_version(variable("CUDAMEM_SIM_VERSION", "")).value_or(13000);
}

void check_device(CUdevice device) {
  require(device >= 0 && device < settings.devices, CUDA_ERROR_INVALID_DEVICE);
}

void check_location(const CUmemLocation& location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) return check_device(location.id);
  require(location.type == CU_MEM_LOCATION_TYPE_HOST ||
          (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id == 0));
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
    settings.peers = setting("CUDAMEM_SIM_PEERS", "1", "0 or 1",
                             [](auto text) { return parse_integer(text, 0, 1); });
    if (*variable("CUDAMEM_SIM_PAGE_CACHE", "")) {
      settings.page_cache =
          setting("CUDAMEM_SIM_PAGE_CACHE", "", "a size such as 8GiB", parse_size);
    }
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

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call(__func__, [&] {
    require(can);
    check_device(device);
    check_device(peer);
    *can = settings.peers && device != peer;
  });
}

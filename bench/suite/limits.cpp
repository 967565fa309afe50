// Times bare driver calls with no Python between them. The caller makes a context current.
// Each timer returns seconds per call, or a failing status, negated.
#include <dlfcn.h>

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace {

// Declared here so that no toolkit is needed.
int (*upload_async)(uint64_t, const void*, size_t, void*);
int (*download_async)(void*, uint64_t, size_t, void*);
int (*launch_kernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                     void*, void**, void**);
int (*synchronize)(void*);

template <typename Function>
bool find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  return function != nullptr;
}

template <typename Call>
double time_calls(size_t count, Call call) {
  auto start = std::chrono::steady_clock::now();
  for (size_t i = 0; i < count; i++) {
    if (int status = call()) return -status;
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

}  // namespace

extern "C" {

int open_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  return library && find(library, "cuMemcpyHtoDAsync_v2", upload_async) &&
         find(library, "cuMemcpyDtoHAsync_v2", download_async) &&
         find(library, "cuLaunchKernel", launch_kernel) &&
         find(library, "cuStreamSynchronize", synchronize);
}

double queue_upload(uint64_t device, void* host, size_t nbytes, void* stream, size_t count) {
  return time_calls(count, [&] { return upload_async(device, host, nbytes, stream); });
}

double queue_launch(void* kernel, uint64_t a, uint64_t b, void* stream, size_t count) {
  int n = 1;
  void* arguments[] = {&a, &b, &n};
  return time_calls(count, [&] {
    return launch_kernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
  });
}

double upload(uint64_t device, void* host, size_t nbytes, void* stream, size_t count) {
  return time_calls(count, [&] {
    int status = upload_async(device, host, nbytes, stream);
    return status ? status : synchronize(stream);
  });
}

double download(uint64_t device, void* host, size_t nbytes, void* stream, size_t count) {
  return time_calls(count, [&] {
    int status = download_async(host, device, nbytes, stream);
    return status ? status : synchronize(stream);
  });
}
}

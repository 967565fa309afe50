#include "storage.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <utility>

namespace sim {
namespace {

constexpr uint64_t kMagic = 0x6375646173696d01;  // the last byte is the version of FileTrailer
constexpr char kFileName[] = "cudamem-sim";

// Importing what this process already has gives the same Storage, so that races are still found.
auto& shared = *new std::map<uint64_t, Storage*>;
std::atomic<int> long_work{0};

struct File {
  explicit File(int descriptor, CUresult code) : descriptor(descriptor) {
    require(descriptor >= 0, code);
  }
  File(const File&) = delete;
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }

  int descriptor;
};

void write_at(const File& file, const void* data, size_t size, size_t offset) {
  require(pwrite(file.descriptor, data, size, offset) == static_cast<ssize_t>(size),
          CUDA_ERROR_OUT_OF_MEMORY);
}

// Leaves holes where there are only zeros, so that unused memory still costs nothing.
void copy_to_file(const File& file, std::string_view bytes) {
  static const auto& zeros = *new std::string(64 << 10, '\0');
  for (size_t at = 0; at < bytes.size(); at += zeros.size()) {
    const std::string_view part = bytes.substr(at, zeros.size());
    if (zeros.compare(0, part.size(), part) != 0) write_at(file, part.data(), part.size(), at);
  }
}

char* map_file(int descriptor, size_t size, char* over) {
  void* mapped = mmap(over, size, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_NORESERVE | (over ? MAP_FIXED : 0), descriptor, 0);
  require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(mapped);
}

FileTrailer read_trailer(int descriptor, Shared what) {
  struct stat status;
  require(fstat(descriptor, &status) == 0, CUDA_ERROR_OPERATING_SYSTEM);
  FileTrailer trailer;
  const off_t offset = status.st_size - sizeof trailer;
  require(S_ISREG(status.st_mode) && offset > 0);
  require(pread(descriptor, &trailer, sizeof trailer, offset) == sizeof trailer);
  require(trailer.magic == kMagic && trailer.what == what && trailer.size <= size_t(offset));
  return trailer;
}

}  // namespace

size_t system_page() { return sysconf(_SC_PAGESIZE); }

size_t host_memory() { return sysconf(_SC_PHYS_PAGES) * system_page(); }

char* map_anonymous(uintptr_t hint, size_t size, int protection) {
  void* mapped = mmap(reinterpret_cast<void*>(hint), size, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<char*>(mapped);
}

LongWork::LongWork() {
  ++long_work;
  unlocked_.emplace();
}

LongWork::~LongWork() { --long_work; }

Storage::~Storage() {
  if (trailer) shared.erase(trailer->token);
  if (descriptor_ >= 0) close(descriptor_);
  if (data_ && kind_ != Kind::kBorrowed) munmap(data_, size_);
}

char* Storage::data() {
  if (!data_) data_ = map_anonymous(0, size_, PROT_READ | PROT_WRITE);
  return data_;
}

bool Storage::discard(char* start, size_t size) const {
  return madvise(start, size, trailer ? MADV_REMOVE : MADV_DONTNEED) == 0;
}

ExportHandle Storage::share(Shared what, CUmemLocation location) {
  if (!trailer) {
    File file(memfd_create(kFileName, MFD_CLOEXEC), CUDA_ERROR_OPERATING_SYSTEM);
    std::random_device random;
    const FileTrailer made{kMagic, uint64_t{random()} << 32 | random(), size_, what, location};
    write_at(file, &made, sizeof made, round_up(size_, system_page()));
    while (long_work > 0) usleep(100);
    if (data_) copy_to_file(file, {data_, size_});
    data_ = map_file(file.descriptor, size_, data_);
    descriptor_ = std::exchange(file.descriptor, -1);
    trailer = made;
    shared[made.token] = this;
  }
  require(descriptor_ >= 0);  // what was imported cannot be passed on
  return {trailer->token, getpid(), descriptor_};
}

int Storage::new_descriptor() const {
  const int descriptor = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
  require(descriptor >= 0, CUDA_ERROR_OPERATING_SYSTEM);
  return descriptor;
}

std::shared_ptr<Storage> Storage::open(int descriptor, Shared what) {
  const FileTrailer trailer = read_trailer(descriptor, what);
  if (shared.count(trailer.token)) return shared[trailer.token]->shared_from_this();
  const bool on_host = trailer.location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  if (!on_host) check_device(trailer.location.id);
  auto storage = std::make_shared<Storage>(on_host ? Kind::kHost : Kind::kDevice, trailer.size);
  storage->data_ = map_file(descriptor, trailer.size, nullptr);
  storage->trailer = trailer;
  shared[trailer.token] = storage.get();
  return storage;
}

std::shared_ptr<Storage> Storage::open(const ExportHandle& handle, Shared what) {
  require(handle.process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
  // If the exporter has closed the descriptor, its number may now name some other file.
  char target[64] = {};
  require(readlink(path.c_str(), target, sizeof target - 1) > 0);
  require(std::string_view(target).find(std::string("memfd:") + kFileName) != std::string::npos);
  const File file(::open(path.c_str(), O_RDWR | O_CLOEXEC), CUDA_ERROR_MAP_FAILED);
  require(read_trailer(file.descriptor, what).token == handle.token);
  return open(file.descriptor, what);
}

}  // namespace sim

// Physical bytes, and how they reach other processes.
//
// A Storage starts as private memory. Sharing moves it into a memfd at the same address, so only
// what has been exported costs a descriptor.
#pragma once

#include <optional>

#include "races.hpp"

namespace sim {

// What a descriptor was exported as.
enum class Shared : uint32_t { kPage, kAllocation, kPool, kEvent };

// Follows the bytes in a shared file.
struct FileTrailer {
  uint64_t magic;
  uint64_t token;  // unique among all processes
  size_t size;
  Shared what;
  CUmemLocation location;
};

// The inside of a legacy IPC handle, which names a descriptor of the exporting process.
struct ExportHandle {
  uint64_t token;
  int process, descriptor;
};

// Queued work shares it, so even a program with races cannot crash us.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  enum class Kind { kDevice, kHost, kManaged, kBorrowed };

  Storage(Kind kind, size_t size, char* data = nullptr) : kind_(kind), size_(size), data_(data) {}
  Storage(const Storage&) = delete;
  ~Storage();

  char* data();
  bool on_host() const { return kind_ != Kind::kDevice; }
  bool pinned() const { return on_host() && kind_ != Kind::kManaged; }
  // Zeroes whole system pages by giving them back; returns whether that worked.
  bool discard(char* start, size_t size) const;

  // Repeatable.
  ExportHandle share(Shared what, CUmemLocation location);
  // A new descriptor, which keeps the bytes alive. Only after `share`.
  int new_descriptor() const;
  static std::shared_ptr<Storage> open(int descriptor, Shared what);
  static std::shared_ptr<Storage> open(const ExportHandle& handle, Shared what);

  History history;
  std::optional<FileTrailer> trailer;  // once shared
  bool gone = false;                   // borrowed memory that has been handed back

 private:
  const Kind kind_;
  const size_t size_;
  char* data_;
  int descriptor_ = -1;  // only in the exporting process
};

// Releases the lock while bytes are being moved, and holds off `share`, which would lose them.
class LongWork {
 public:
  LongWork();
  ~LongWork();

 private:
  std::optional<Unlocked> unlocked_;
};

char* map_anonymous(uintptr_t hint, size_t size, int protection);
size_t system_page();
size_t host_memory();

inline CUmemLocation on_device(CUdevice device) { return {CU_MEM_LOCATION_TYPE_DEVICE, device}; }

}  // namespace sim

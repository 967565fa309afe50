// The part of an interprocess event that all its processes see.
//
// Queued work runs only when it is forced, and one process cannot force another's. So a waiter
// leaves a request in the shared page, and a thread of the recording process answers it.
#pragma once

#include "storage.hpp"

namespace sim {

class SharedEventState {
 public:
  SharedEventState();
  explicit SharedEventState(const ExportHandle& handle);

  ExportHandle share();
  // Queues the operation that tells other processes when `stream` has got here.
  void record(Stream& stream);
  // What to wait for, if another process has recorded since this one last recorded or asked.
  std::optional<WaitTarget> newer_record(const Context& context);

 private:
  std::shared_ptr<Storage> page_;
  uint64_t known_ = 0;  // the number of the last record that this event has seen
};

}  // namespace sim

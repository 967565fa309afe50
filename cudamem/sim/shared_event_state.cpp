#include "shared_event_state.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace sim {
namespace {

// Records are numbered from 1. They can finish out of order, so each recent one has its own entry.
struct RecordTable {
  struct Entry {
    std::atomic<uint64_t> wanted, finished;
    std::atomic<int> process;
  };

  Entry& entry(uint64_t record) { return entries[record % std::size(entries)]; }

  std::atomic<uint64_t> issued, latest;
  Entry entries[128];
};

// A record of this process that has not finished.
struct PendingRecord {
  std::shared_ptr<Storage> page;
  uint64_t record;
  Point point;
};

auto& pending_records = *new std::list<PendingRecord>;
bool answering = false;

RecordTable& records(Storage& page) { return *reinterpret_cast<RecordTable*>(page.data()); }

void raise_to(std::atomic<uint64_t>& number, uint64_t value) {
  for (uint64_t old = number; old < value && !number.compare_exchange_weak(old, value);) {
  }
}

void finish(Storage& page, uint64_t record) {
  raise_to(records(page).entry(record).finished, record);
}

// Unlike kill(), this also notices a child that nobody has waited for yet.
bool has_ended(int process) {
  char target;
  const std::string path = "/proc/" + std::to_string(process) + "/exe";
  return readlink(path.c_str(), &target, 1) < 0 && (errno == ENOENT || errno == ESRCH);
}

// Drops finished records, and returns whether another process can see any of the rest.
bool prune_pending_records() {
  bool visible = false;
  pending_records.remove_if([&](const PendingRecord& pending) {
    if (pending.point.done()) finish(*pending.page, pending.record);  // a crash skips the operation
    visible = visible || (!pending.point.done() && pending.page->trailer);
    return pending.point.done();
  });
  return visible;
}

void* answer_requests(void*) {
  Locked locked;
  while (prune_pending_records()) {
    std::vector<Point> goals;
    for (const PendingRecord& pending : pending_records) {
      const uint64_t wanted = records(*pending.page).entry(pending.record).wanted;
      if (wanted >= pending.record) goals.push_back(pending.point);
    }
    run_ready_work(std::move(goals));
    run_epilogue();
    Unlocked unlocked;
    usleep(500);
  }
  answering = false;
  return nullptr;
}

void start_answering() {
  if (!prune_pending_records() || answering) return;
  pthread_t thread;
  require(pthread_create(&thread, nullptr, answer_requests, nullptr) == 0,
          CUDA_ERROR_OPERATING_SYSTEM);
  pthread_detach(thread);
  answering = true;
}

}  // namespace

SharedEventState::SharedEventState()
    : page_(std::make_shared<Storage>(Storage::Kind::kHost, sizeof(RecordTable))) {}

SharedEventState::SharedEventState(const ExportHandle& handle)
    : page_(Storage::open(handle, Shared::kEvent)) {}

ExportHandle SharedEventState::share() {
  const ExportHandle handle = page_->share(Shared::kEvent, {CU_MEM_LOCATION_TYPE_HOST, 0});
  start_answering();
  return handle;
}

void SharedEventState::record(Stream& stream) {
  RecordTable& shared = records(*page_);
  known_ = ++shared.issued;
  shared.entry(known_).process = getpid();
  raise_to(shared.latest, known_);
  Operation operation;
  operation.run = [page = page_, record = known_, earlier = stream.wait_target().clock] {
    // A process that waits for this can tell any thread of ours that it was reached.
    if (records(*page).entry(record).wanted >= record) observe(earlier);
    finish(*page, record);
  };
  stream.push(std::move(operation));
  pending_records.push_back({page_, known_, stream.queue.tail()});
  start_answering();
}

std::optional<WaitTarget> SharedEventState::newer_record(const Context& context) {
  const uint64_t record = records(*page_).latest;
  if (record <= known_) return {};
  known_ = record;
  if (records(*page_).entry(record).finished >= record) return WaitTarget();
  Operation operation;
  operation.ready = [page = page_, record] {
    RecordTable::Entry& entry = records(*page).entry(record);
    raise_to(entry.wanted, record);
    return entry.finished >= record || has_ended(entry.process);
  };
  Queue& queue = *new Queue(&context);
  queue.push(std::move(operation));
  return WaitTarget{{queue.tail()}, Clock({queue.tail()})};
}

}  // namespace sim

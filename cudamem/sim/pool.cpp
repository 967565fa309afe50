#include "pool.hpp"

#include <algorithm>

namespace sim {
namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kLargestPool = size_t{1} << 40;

auto& all_pools = *new std::set<Pool*>;  // destroyed ones too, until their last free

size_t capacity_for(CUmemLocation location, size_t max_size) {
  const bool on_device = location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  const size_t most = std::min(on_device ? 2 * settings.memory : host_memory(), kLargestPool);
  return round_up(max_size ? std::min(max_size, most) : most, Pool::kStep);
}

uint32_t resident_device(CUmemLocation location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? 1u << location.id : 0;
}

}  // namespace

Pool::Pool(CUmemLocation location, size_t max_size, unsigned handle_types)
    : location(location),
      handle_types(handle_types),
      capacity_(capacity_for(location, max_size)),
      devices_(resident_device(location)),
      holes_{{0, Hole{capacity_, {}}}} {
  all_pools.insert(this);
}

Pool::Pool(std::shared_ptr<Storage> storage)
    : location(storage->trailer->location),
      handle_types(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
      imported(true),
      capacity_(storage->trailer->size),
      storage_(std::move(storage)),
      devices_(resident_device(location)) {}

Pool::~Pool() {
  all_pools.erase(this);
  if (base_ && !on_host()) free_range(base_);
}

Storage& Pool::storage() {
  if (!storage_) {
    auto made = std::make_shared<Storage>(on_host() ? Storage::Kind::kHost : Storage::Kind::kDevice,
                                          capacity_);
    // Later on, this would have to read through the whole capacity.
    if (handle_types) made->share(Shared::kPool, location);
    storage_ = std::move(made);
  }
  if (!base_) {
    base_ = on_host() ? reinterpret_cast<uintptr_t>(storage_->data())
                      : reserve_range(capacity_, kGranularity, 0, Range::Kind::kPool);
  }
  return *storage_;
}

bool Pool::can_reuse(const Hole& hole, const Stream& stream) const {
  if (hole.freed.heads.empty()) return true;
  const Point freed = hole.freed.heads.front();
  if (freed.queue == &stream.queue || freed.seen()) return true;
  return follow_events && stream.ordered_after(freed);
}

void Pool::merge_idle_holes() {
  for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
    if (!hole->second.idle()) continue;
    hole->second.freed = {};
    for (auto next = std::next(hole);
         next != holes_.end() && next->first == hole->second.end && next->second.idle();
         next = holes_.erase(next)) {
      hole->second.end = next->second.end;
    }
  }
}

// First fit, over runs of adjacent holes.
std::optional<size_t> Pool::find_room(size_t size, const Stream& stream, bool may_wait) {
  size_t begin = 0, end = 0;
  for (const auto& [offset, hole] : holes_) {
    if (!may_wait && !can_reuse(hole, stream)) continue;
    if (offset != end) begin = offset;
    end = hole.end;
    if (end - begin >= size) return begin;
  }
  return {};
}

// Reserves the steps under a range, all or none.
bool Pool::back(size_t begin, size_t end) {
  begin -= begin % kStep;
  auto missing = [&] {
    const size_t held = std::distance(steps_.lower_bound(begin), steps_.lower_bound(end));
    return round_up(end - begin, kStep) - held * kStep;
  };
  if (!on_host()) {
    make_room(location.id, missing());  // which may trim this pool too
    if (missing() > free_bytes(location.id)) return false;
  }
  for (size_t at = begin; at < end; at += kStep) {
    auto [step, fresh] = steps_.try_emplace(at);
    if (fresh && !on_host()) step->second.emplace(location.id, kStep);
  }
  reserved_high = std::max(reserved_high, reserved());
  return true;
}

void Pool::take(size_t begin, size_t end, Stream& stream) {
  while (begin < end) {
    Hole hole = std::move(holes_.extract(begin).mapped());
    stream.wait(hole.freed);
    begin = hole.end;
    if (hole.end > end) holes_.emplace(end, std::move(hole));
  }
}

Region& Pool::add(size_t offset, size_t size) {
  Region region;
  region.kind = Region::Kind::kPooled;
  region.address = base_ + offset;
  region.size = size;
  region.device = on_host() ? 0 : location.id;
  region.storage = storage_;
  region.offset = offset;
  region.owner = shared_from_this();
  region.pool = this;
  region.readers = region.writers = devices_;
  region.handle_types = handle_types;
  return **regions_.insert(&add_region(std::move(region))).first;
}

uintptr_t Pool::allocate(size_t size, Stream& stream) {
  require(size <= capacity_, CUDA_ERROR_OUT_OF_MEMORY);
  const size_t length = round_up(size, kAlignment);
  storage();
  merge_idle_holes();
  stream.order_with_legacy();
  std::optional<size_t> offset = find_room(length, stream, false);
  if (!offset || !back(*offset, *offset + length)) {
    offset = find_room(length, stream, true);
    require(insert_waits && offset && back(*offset, *offset + length), CUDA_ERROR_OUT_OF_MEMORY);
  }
  take(*offset, *offset + length, stream);
  used_ += size;
  used_high = std::max(used_high, used_);
  Region& region = add(*offset, size);
  enqueue(stream, {}, {whole(region)}, [] {});
  return region.address;
}

void Pool::free(Region& region, Stream* stream) {
  const auto alive = shared_from_this();
  if (stream) {
    enqueue(*stream, {}, {whole(region)}, [alive] {});
  } else {
    report_if_in_use(region);
  }
  if (!imported) {
    const size_t end = region.offset + round_up(region.size, kAlignment);
    holes_.emplace(region.offset, Hole{end, stream ? stream->wait_target() : WaitTarget()});
    used_ -= region.size;
  }
  regions_.erase(&region);
  remove_region(region);
}

uintptr_t Pool::import_block(size_t offset, size_t size) {
  require(size > 0 && offset < capacity_ && size <= capacity_ - offset);
  storage();
  const Region* known = find_region(base_ + offset);
  if (known && known->pool == this && known->offset == offset) return known->address;
  require(!overlaps_region(base_ + offset, size), CUDA_ERROR_ALREADY_MAPPED);
  return add(offset, size).address;
}

void Pool::trim(size_t bytes_to_keep) {
  auto has_spare = [&] { return reserved() >= kStep && reserved() - kStep >= bytes_to_keep; };
  if (!has_spare()) return;
  merge_idle_holes();
  for (const auto& [offset, hole] : holes_) {
    if (!hole.idle()) continue;
    for (auto step = steps_.lower_bound(offset);
         step != steps_.end() && step->first + kStep <= hole.end && has_spare();
         step = steps_.erase(step)) {
      storage_->discard(storage_->data() + step->first, kStep);
    }
  }
}

void Pool::set_devices(uint32_t devices) {
  devices_ = devices;
  for (Region* region : regions_) region->readers = region->writers = devices;
}

void trim_pools() {
  for (Pool* pool : all_pools) pool->trim(pool->release_threshold);
}

void make_room(CUdevice device, size_t size) {
  for (Pool* pool : all_pools) {
    if (size <= free_bytes(device)) return;
    if (!pool->on_host() && pool->location.id == device) pool->trim(0);
  }
}

}  // namespace sim

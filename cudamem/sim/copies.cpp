// Copies and fills.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string_view>

#include "memory.hpp"

using namespace sim;

namespace {

// The driver takes a pageable upload up to this size without waiting for the stream.
constexpr size_t kInlineUpload = 64 << 10;
// Work of this size runs without the lock.
constexpr size_t kLongWork = 256 << 10;
// What a function's signature allows an address to be. Pinned and managed memory is always allowed.
enum class Side { kDevice, kHost, kEither };

struct Endpoint {
  Endpoint(CUdeviceptr address, Side side = Side::kDevice) : address(address), side(side) {}
  Endpoint(const void* pointer) : Endpoint(reinterpret_cast<uintptr_t>(pointer), Side::kHost) {}

  uintptr_t address;
  Side side;
  size_t pitch = 0, plane_pitch = 0;
};

struct Extent {
  Extent(size_t width, size_t height = 1, size_t depth = 1)
      : width(width), height(height), depth(depth) {}

  size_t width, height, depth;
};

Span locate(Endpoint endpoint, size_t size, Use use, const Context& context) {
  const Region* region = find_region(endpoint.address);
  if (region || endpoint.side == Side::kDevice) {
    require(endpoint.side != Side::kHost || region->storage->on_host());
    // A host pool's memory does not count as device memory, so its copies must name no direction.
    require(endpoint.side != Side::kDevice || !region || region->kind != Region::Kind::kPooled ||
            !region->storage->on_host());
    return resolve(endpoint.address, size, use, context);
  }
  if (!is_host_memory(endpoint.address, size)) refuse_address(endpoint.address);
  return {{endpoint.address, size, reinterpret_cast<char*>(endpoint.address), {}, 0, nullptr}};
}

// The rows alone, so that the gaps between them race with nothing. All must be in one allocation.
Span locate_box(Endpoint endpoint, Extent extent, Use use, const Context& context) {
  size_t rows, planes, size;
  require(!__builtin_mul_overflow(extent.height - 1, endpoint.pitch, &rows) &&
          !__builtin_mul_overflow(extent.depth - 1, endpoint.plane_pitch, &planes) &&
          !__builtin_add_overflow(rows, planes, &size) &&
          !__builtin_add_overflow(size, extent.width, &size));
  const Span all = locate(endpoint, size, use, context);
  if (size == extent.width * extent.height * extent.depth) return all;
  Span span;
  auto piece = all.begin();
  for (size_t row = 0; row < extent.height * extent.depth; ++row) {
    uintptr_t at = endpoint.address + row / extent.height * endpoint.plane_pitch +
                   row % extent.height * endpoint.pitch;
    for (const uintptr_t end = at + extent.width; at < end; at += span.back().size) {
      while (at >= piece->address + piece->size) ++piece;
      const size_t skip = at - piece->address;
      span.push_back({at, std::min(end - at, piece->size - skip), piece->data + skip,
                      piece->storage, piece->offset + skip, piece->region});
    }
  }
  return span;
}

bool pageable(const Span& span) { return !span.front().storage; }
bool pinned(const Span& span) { return !pageable(span) && span.front().storage->on_host(); }
bool gone(const Span& span) { return pinned(span) && span.front().storage->gone; }

// The offset and size of the whole huge pages in a piece of device memory.
std::pair<size_t, size_t> huge_pages(const Piece& piece) {
  const auto start = reinterpret_cast<uintptr_t>(piece.data);
  const size_t lead = round_up(start, kGranularity) - start;
  if (!piece.storage || piece.storage->on_host() || piece.size < lead) return {};
  return {lead, (piece.size - lead) / kGranularity * kGranularity};
}

// Small page faults would take longer than the work itself.
void prefer_huge_pages(const Piece& piece) {
  const auto [lead, size] = huge_pages(piece);
  if (size > 0) madvise(piece.data + lead, size, MADV_HUGEPAGE);
}

// Covers every byte up to 64 KiB, and beyond that 1,024 short samples and the end.
size_t fingerprint(const Piece& piece) {
  constexpr size_t kSamples = 1024, kSample = 64;
  const std::string_view bytes(piece.data, piece.size);
  const std::hash<std::string_view> hash;
  if (piece.size <= kSamples * kSample) return hash(bytes);
  size_t print = hash(bytes.substr(piece.size - kSample));
  for (size_t i = 0; i < kSamples; ++i) {
    print = print * 31 + hash(bytes.substr(i * (piece.size / kSamples), kSample));
  }
  return print;
}

// Whether work that is already queued may rightly change the source before the copy runs.
bool may_be_filled(const Piece& source, const Stream& stream) {
  auto has_host_call = [](Point point) {
    return !point.queue->host_calls.empty() && point.queue->host_calls.front() <= point.tick;
  };
  const auto& others = stream.clock.points();
  return has_host_call(stream.queue.tail()) ||
         std::any_of(others.begin(), others.end(), has_host_call) ||
         source.storage->history.has_unfinished_write(source.offset, source.offset + source.size);
}

void move_bytes(const Span& to, const Span& from) {
  auto source = from.begin();
  size_t taken = 0;
  for (const Piece& target : to) {
    prefer_huge_pages(target);
    for (size_t filled = 0; filled < target.size;) {
      const size_t size = std::min(target.size - filled, source->size - taken);
      std::memmove(target.data + filled, source->data + taken, size);
      filled += size;
      taken += size;
      if (taken == source->size) {
        ++source;
        taken = 0;
      }
    }
  }
}

void enqueue_copy(Stream& stream, const Span& to, const Span& from, size_t size) {
  std::optional<size_t> print;
  if (pinned(from) && !may_be_filled(from.front(), stream)) print = fingerprint(from.front());
  enqueue(stream, from, to, [=, function = this_thread().function, id = stream.queue.id] {
    if (gone(to) || gone(from)) return;
    const Piece& source = from.front();
    if (print && *print != fingerprint(source)) {
      report("changed in flight: the host wrote to [%#zx, %#zx) before %s on stream %" PRIu64
             " had read it",
             source.address, source.address + source.size, function, id);
    }
    std::optional<LongWork> unlocked;
    if (size >= kLongWork) unlocked.emplace();
    move_bytes(to, from);
  });
}

void copy(Endpoint destination, Endpoint source, Extent extent, CUstream handle) {
  Stream& stream = use_stream(handle);
  if (extent.width == 0 || extent.height == 0 || extent.depth == 0) return;
  const Span to = locate_box(destination, extent, Use::kWrite, stream.context);
  const Span from = locate_box(source, extent, Use::kRead, stream.context);
  const size_t size = extent.width * extent.height * extent.depth;
  if (stream.capture) {
    // Whatever is at these addresses when the graph is launched is what gets copied.
    return capture_work(stream, [=](Stream& stream) {
      enqueue_copy(stream, locate_box(destination, extent, Use::kWrite, stream.context),
                   locate_box(source, extent, Use::kRead, stream.context), size);
    });
  }
  stream.order_with_legacy();
  if (pageable(to)) {
    enqueue_copy(stream, to, from, size);
    wait_for(stream.context, stream.wait_target());
  } else if (!pageable(from)) {
    enqueue_copy(stream, to, from, size);
  } else if (size <= kInlineUpload) {
    std::string snapshot;
    for (const Piece& piece : from) snapshot.append(piece.data, piece.size);
    enqueue(stream, {}, to, [to, snapshot = std::move(snapshot)]() mutable {
      if (!gone(to)) move_bytes(to, {{0, snapshot.size(), snapshot.data(), {}, 0, nullptr}});
    });
  } else {
    // Copying at once saves a snapshot. The driver promises neither the wait nor that the bytes
    // have landed, so the host learns nothing and the stream stays busy.
    enqueue_copy(stream, to, from, size);
    const Point copied = stream.queue.tail();
    enqueue(stream, {}, {}, [] {});
    force({copied});
  }
}

// One side of a 2-D or 3-D copy, as its descriptor gives it. CUDA arrays are not simulated.
struct Pitched {
  CUmemorytype type;
  const void* host;
  CUdeviceptr device;
  size_t pitch, x, y;
  size_t height = 0, z = 0;

  Endpoint endpoint(Extent extent) const {
    require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE ||
            type == CU_MEMORYTYPE_UNIFIED);
    if (extent.height > 1 || extent.depth > 1) {
      require(x <= pitch && extent.width <= pitch - x);
    }
    require(extent.depth <= 1 || (y <= height && extent.height <= height - y));
    Endpoint start = type == CU_MEMORYTYPE_HOST     ? Endpoint(host)
                     : type == CU_MEMORYTYPE_DEVICE ? Endpoint(device)
                                                    : Endpoint(device, Side::kEither);
    start.pitch = pitch;
    require(!__builtin_mul_overflow(pitch, height, &start.plane_pitch));
    start.address += z * start.plane_pitch + y * pitch + x;
    return start;
  }
};

void copy_pitched(const Pitched& to, const Pitched& from, Extent extent, CUstream handle) {
  copy(to.endpoint(extent), from.endpoint(extent), extent, handle);
}

// `pattern` is the value repeated to four bytes. Pieces start on whole elements.
void fill_bytes(char* data, size_t size, uint32_t pattern) {
  if (size == 0) return;
  std::memcpy(data, &pattern, std::min(size, sizeof pattern));
  for (size_t filled = sizeof pattern; filled < size;) {
    const size_t step = std::min({filled, size - filled, size_t{32} << 10});
    std::memcpy(data + filled, data, step);
    filled += step;
  }
}

void fill_piece(const Piece& piece, uint32_t pattern) {
  // Dropping pages zeroes them, so clearing a whole device takes no memory.
  const auto [lead, size] = huge_pages(piece);
  if (pattern != 0 || size == 0 || !piece.storage->discard(piece.data + lead, size)) {
    prefer_huge_pages(piece);
    return fill_bytes(piece.data, piece.size, pattern);
  }
  fill_bytes(piece.data, lead, 0);
  fill_bytes(piece.data + lead + size, piece.size - lead - size, 0);
}

struct Rows {
  uintptr_t address;
  size_t pitch, bytes, count;
};

Span locate_rows(const Rows& rows, const Context& context) {
  Span span;
  for (size_t row = 0; row < rows.count; ++row) {
    for (Piece& piece :
         resolve(rows.address + row * rows.pitch, rows.bytes, Use::kWrite, context)) {
      // Unlike a copy, a fill runs on the stream's device, which must reach the memory itself.
      const Region& region = *piece.region;
      const uint32_t own = 1u << context.device;
      require(region.writers & own);
      require(region.kind != Region::Kind::kAllocation ||
              ((own | context.peers) >> region.device & 1));
      require(span.empty() || region.kind == Region::Kind::kMapping ||
              &region == span.front().region);
      span.push_back(std::move(piece));
    }
  }
  return span;
}

template <class Element>
void fill(CUdeviceptr address, size_t pitch, Element value, size_t width, size_t height,
          CUstream handle) {
  Stream& stream = use_stream(handle);
  if (width == 0 || height == 0) return;
  Rows rows{address, pitch, 0, height};
  size_t extent;
  require(address % sizeof value == 0 && !__builtin_mul_overflow(width, sizeof value, &rows.bytes));
  if (height > 1) {
    require(pitch >= rows.bytes && pitch % sizeof value == 0);
    require(!__builtin_mul_overflow(pitch, height, &extent));
    if (pitch == rows.bytes) rows = {address, 0, extent, 1};
  }
  const uint32_t pattern = value * (UINT32_MAX / static_cast<Element>(~0u));
  if (stream.capture) locate_rows(rows, stream.context);
  submit(stream, [rows, pattern](Stream& stream) {
    const Span to = locate_rows(rows, stream.context);
    enqueue(stream, {}, to, [=] {
      if (gone(to)) return;
      std::optional<LongWork> unlocked;
      if (rows.bytes * rows.count >= kLongWork) unlocked.emplace();
      for (const Piece& piece : to) fill_piece(piece, pattern);
    });
  });
}

}  // namespace

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return call(__func__, [&] { copy(to, from, size, stream); });
}

CUresult cuMemcpyDtoHAsync_v2(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return call(__func__, [&] { copy(to, from, size, stream); });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return call(__func__, [&] { copy(to, from, size, stream); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return call(__func__, [&] { copy({to, Side::kEither}, {from, Side::kEither}, size, stream); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  return call(__func__, [&] {
    find_context(to_context);
    find_context(from_context);
    copy(to, from, size, stream);
  });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* box, CUstream stream) {
  return call(__func__, [&] {
    require(box);
    copy_pitched({box->dstMemoryType, box->dstHost, box->dstDevice, box->dstPitch, box->dstXInBytes,
                  box->dstY},
                 {box->srcMemoryType, box->srcHost, box->srcDevice, box->srcPitch, box->srcXInBytes,
                  box->srcY},
                 {box->WidthInBytes, box->Height}, stream);
  });
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D* box, CUstream stream) {
  return call(__func__, [&] {
    require(box && !box->reserved0 && !box->reserved1 && box->srcLOD == 0 && box->dstLOD == 0);
    copy_pitched({box->dstMemoryType, box->dstHost, box->dstDevice, box->dstPitch, box->dstXInBytes,
                  box->dstY, box->dstHeight, box->dstZ},
                 {box->srcMemoryType, box->srcHost, box->srcDevice, box->srcPitch, box->srcXInBytes,
                  box->srcY, box->srcHeight, box->srcZ},
                 {box->WidthInBytes, box->Height, box->Depth}, stream);
  });
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t size) {
  return call(__func__, [&] {
    Stream& legacy = use_stream(CU_STREAM_LEGACY);
    // From pageable memory the call returns once the bytes are staged, perhaps before they land.
    const bool staged = !find_region(reinterpret_cast<uintptr_t>(from));
    if (staged) synchronize(legacy.context.legacy_wait_target());
    copy(to, from, size, CU_STREAM_LEGACY);
    if (!staged) synchronize(legacy.wait_target());
  });
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t size) {
  return call(__func__, [&] {
    const Stream& legacy = current_context().legacy;
    copy(to, from, size, CU_STREAM_LEGACY);
    synchronize(legacy.wait_target());
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return call(__func__, [&] { fill(to, 0, value, count, 1, stream); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return call(__func__, [&] { fill(to, 0, value, count, 1, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return call(__func__, [&] { fill(to, 0, value, count, 1, stream); });
}

CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width,
                           size_t height, CUstream stream) {
  return call(__func__, [&] { fill(to, pitch, value, width, height, stream); });
}

CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned value, size_t width,
                            size_t height, CUstream stream) {
  return call(__func__, [&] { fill(to, pitch, value, width, height, stream); });
}

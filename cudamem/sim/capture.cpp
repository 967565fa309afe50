// Stream capture, and the calls that it forbids.
#include "capture.hpp"

#include <algorithm>
#include <utility>

namespace sim {
namespace {

auto& captures = *new std::set<Capture*>;  // in progress

// Fails with `code` if any capture forbids the call, and invalidates each one that does.
template <class Forbids>
void check_captures(CUresult code, Forbids forbids) {
  bool allowed = true;
  for (Capture* capture : captures) {
    if (!forbids(*capture)) continue;
    capture->invalidated = true;
    allowed = false;
  }
  require(allowed, code);
}

bool involves(const Capture& capture, const Context& context, bool only_blocking) {
  return std::any_of(capture.streams.begin(), capture.streams.end(), [&](Stream* stream) {
    return stream && &stream->context == &context && (!only_blocking || stream->blocking());
  });
}

void join(Stream& stream, const std::shared_ptr<Capture>& capture) {
  stream.capture = capture;
  stream.branch = capture->streams.size();
  capture->streams.push_back(&stream);
  capture->progress.emplace_back();
  find_graph(capture->graph).branches = capture->streams.size();
}

size_t add_step(Stream& stream, Graph::Kind kind, size_t record = 0, Work work = {}) {
  require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  auto& steps = find_graph(stream.capture->graph).steps;
  steps.push_back({kind, stream.branch, record, this_thread().function, std::move(work)});
  return steps.size() - 1;
}

bool all_joined(Capture& capture) {
  for (size_t branch = 1; branch < capture.progress.size(); ++branch) {
    if (capture.progress[0][branch] < capture.progress[branch][branch]) return false;
  }
  return true;
}

void end(Capture& capture) {
  capture.ended = true;
  captures.erase(&capture);
  find_graph(capture.graph).capturing = false;
  for (Stream* stream : std::exchange(capture.streams, {})) {
    if (stream) stream->capture = nullptr;
  }
}

void describe(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph) {
  require(status);
  Stream& stream = find_stream(handle);
  if (stream.legacy()) {
    for (Capture* capture : captures) {
      require(!involves(*capture, stream.context, true), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    }
  }
  if (!stream.capture) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (stream.capture->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id) *id = stream.capture->id;
    if (graph) *graph = stream.capture->graph;
  }
}

}  // namespace

void invalidate(Capture& capture, CUresult code) {
  capture.invalidated = true;
  fail(code);
}

void check_unsafe_call() {
  const Thread& thread = this_thread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  check_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
    if (capture.thread == thread.id) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void check_not_capturing(Stream& stream) {
  if (stream.capture) invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void check_not_capturing(Context& context) {
  check_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 [&](const Capture& capture) { return involves(capture, context, false); });
}

void check_legacy_use(Context& context) {
  check_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                 [&](const Capture& capture) { return involves(capture, context, true); });
}

void capture_work(Stream& stream, Work work) {
  add_step(stream, Graph::Kind::kWork, 0, std::move(work));
  ++stream.capture->progress[stream.branch][stream.branch];
}

CapturedRecord capture_record(Stream& stream) {
  size_t step = add_step(stream, Graph::Kind::kRecord);
  return {stream.capture, step, stream.capture->progress[stream.branch]};
}

void capture_wait(Stream& stream, const CapturedRecord& record) {
  Capture& capture = *record.capture;
  require(!capture.ended);
  require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (stream.legacy()) invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream.capture) {
    join(stream, record.capture);
  } else if (stream.capture != record.capture) {
    stream.capture->invalidated = true;
    invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  add_step(stream, Graph::Kind::kWait, record.step);
  Progress& progress = capture.progress[stream.branch];
  for (auto [branch, count] : record.progress) progress[branch] = std::max(progress[branch], count);
}

void leave_capture(Stream& stream) {
  auto capture = std::exchange(stream.capture, nullptr);
  if (!capture) return;
  capture->streams[stream.branch] = nullptr;
  if (stream.branch == 0) {
    end(*capture);
    destroy_graph(capture->graph);
  }
}

}  // namespace sim

using namespace sim;

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    require(static_cast<unsigned>(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    Stream& stream = find_stream(handle);
    require(!stream.legacy(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
    auto capture = std::make_shared<Capture>();
    capture->mode = mode;
    capture->graph = create_graph();
    capture->id = find_graph(capture->graph).number;
    captures.insert(capture.get());
    join(stream, capture);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call(__func__, [&] {
    Stream& stream = find_stream(handle);
    if (graph) *graph = nullptr;
    auto capture = stream.capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    if (stream.branch != 0) invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    CUresult status = CUDA_SUCCESS;
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != this_thread().id) {
      status = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    } else if (capture->invalidated) {
      status = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    } else if (!all_joined(*capture)) {
      status = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
    }
    end(*capture);
    if (status == CUDA_SUCCESS && graph) {
      *graph = capture->graph;
    } else {
      destroy_graph(capture->graph);
    }
    return status;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return call(__func__, [&] { describe(handle, status, nullptr, nullptr); });
}

// Nothing here takes a node's handle, so the list of dependencies is always empty.
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes, size_t* count) {
  return call(__func__, [&] {
    describe(handle, status, id, graph);
    if (nodes) *nodes = nullptr;
    if (count) *count = 0;
  });
}

CUresult cuStreamGetCaptureInfo_v3(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                   CUgraph* graph, const CUgraphNode** nodes,
                                   const CUgraphEdgeData** edges, size_t* count) {
  if (edges) *edges = nullptr;
  return cuStreamGetCaptureInfo_v2(handle, status, id, graph, nodes, count);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&] {
    require(mode && static_cast<unsigned>(*mode) <= CU_STREAM_CAPTURE_MODE_RELAXED);
    std::swap(*mode, this_thread().capture_mode);
  });
}

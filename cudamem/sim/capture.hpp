// What a stream capture records.
#pragma once

#include "streams.hpp"

namespace sim {

struct Reference;  // to a user object

// The captured calls, in order. Each stream that took part is a branch; the origin is branch 0.
struct Graph {
  enum class Kind { kWork, kRecord, kWait };
  struct Step {
    Kind kind;
    size_t branch;
    size_t record;  // for a wait, the index of the step that it waits for
    const char* function;
    Work work;
    CUgraphNode node = new_handle<CUgraphNode>();
  };

  uint64_t number = 0;  // in the process's sequence of graphs
  std::vector<Step> steps;
  size_t branches = 1;
  std::vector<std::shared_ptr<Reference>> references;
  bool capturing = true;
};

// For each branch, how many of its operations come before some place in a capture.
using Progress = std::map<size_t, size_t>;

struct Capture {
  uint64_t id;  // its graph's number
  uint64_t thread = this_thread().id;
  CUstreamCaptureMode mode;
  CUgraph graph;
  bool invalidated = false;
  bool ended = false;
  std::vector<Stream*> streams;    // by branch; null once destroyed
  std::vector<Progress> progress;  // by branch
};

// What an event holds when it was last recorded in a capture.
struct CapturedRecord {
  std::shared_ptr<Capture> capture;
  size_t step = 0;
  Progress progress;
};

[[noreturn]] void invalidate(Capture& capture, CUresult code);
CapturedRecord capture_record(Stream& stream);
// Brings `stream` into the record's capture if it is not there yet.
void capture_wait(Stream& stream, const CapturedRecord& record);

// graphs.cpp

CUgraph create_graph();
Graph& find_graph(CUgraph handle);
void destroy_graph(CUgraph handle);

}  // namespace sim

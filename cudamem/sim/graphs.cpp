// Graphs, their launches, and the user objects that they keep alive.
#include <algorithm>
#include <fstream>
#include <utility>

#include "capture.hpp"

namespace sim {
namespace {

struct UserObject {
  CUhostFn destroy;
  void* data;
  size_t user_references;
  size_t graph_references = 0;
  Clock launches;
};

struct Executable {
  Context& context;
  Graph graph;
  std::vector<Stream> branches;  // all but the first, which is the stream of the launch
  WaitTarget last_launch;
};

auto& objects = *new std::map<CUuserObject, UserObject>;
auto& graphs = *new std::map<CUgraph, Graph>;
auto& executables = *new std::map<CUgraphExec, Executable>;
uint64_t last_number = 0;

Executable& find_executable(CUgraphExec handle) {
  Executable& executable = find(executables, handle, "executable graph", CUDA_ERROR_INVALID_VALUE);
  executable.context.check();
  return executable;
}

UserObject& find_object(CUuserObject handle) {
  return find(objects, handle, "user object", CUDA_ERROR_INVALID_VALUE);
}

void destroy_if_unused(CUuserObject handle) {
  const UserObject& object = objects.at(handle);
  if (object.user_references > 0 || object.graph_references > 0) return;
  this_thread().epilogue.push_back([object] {
    observe(object.launches);  // the destructor tells the host that they are over
    run_callback(object.destroy, object.data);
  });
  objects.erase(handle);
}

// Returns false if some step used memory that is no longer there.
bool replay(Executable& executable, Stream& origin) {
  const auto& steps = executable.graph.steps;
  const char* launcher = this_thread().function;
  std::map<size_t, WaitTarget> records;
  bool intact = true;
  for (size_t index = 0; index < steps.size(); ++index) {
    const Graph::Step& step = steps[index];
    Stream& stream = step.branch == 0 ? origin : executable.branches[step.branch - 1];
    if (step.kind == Graph::Kind::kRecord) {
      records[index] = stream.wait_target();
    } else if (step.kind == Graph::Kind::kWait) {
      stream.wait(records[step.record]);
    } else {
      this_thread().function = step.function;
      try {
        step.work(stream);
      } catch (CUresult) {
        report("use after free: %s replays a %s whose memory is gone", launcher, step.function);
        intact = false;
      }
      this_thread().function = launcher;
    }
  }
  return intact;
}

}  // namespace

// Shared by a graph, the executables made from it, and their unfinished launches.
struct Reference {
  explicit Reference(CUuserObject object) : object(object) {
    ++objects.at(object).graph_references;
  }
  Reference(const Reference&) = delete;
  ~Reference() {
    --objects.at(object).graph_references;
    destroy_if_unused(object);
  }

  const CUuserObject object;
};

CUgraph create_graph() {
  auto handle = new_handle<CUgraph>();
  graphs[handle].number = ++last_number;
  ++live.graphs;
  return handle;
}

Graph& find_graph(CUgraph handle) {
  return find(graphs, handle, "graph", CUDA_ERROR_INVALID_VALUE);
}

void destroy_graph(CUgraph handle) { live.graphs -= graphs.erase(handle); }

void destroy_executables(Context& context) {
  for (auto next = executables.begin(); next != executables.end();) {
    auto& [handle, executable] = *next++;
    if (&executable.context == &context) live.graphs -= executables.erase(CUgraphExec{handle});
  }
}

}  // namespace sim

using namespace sim;

CUresult cuGraphCreate(CUgraph* out, unsigned flags) {
  return call(__func__, [&] {
    require(out && flags == 0);
    *out = create_graph();
    find_graph(*out).capturing = false;
  });
}

// Only the graph's number is described.
CUresult cuGraphDebugDotPrint(CUgraph handle, const char* path, unsigned) {
  return call(__func__, [&] {
    const std::string number = std::to_string(find_graph(handle).number);
    require(path);
    std::ofstream file(path);
    file << "digraph dot {\nlabel=\"graph_" + number + "\"\n}\n" << std::flush;
    require(file.good(), CUDA_ERROR_OPERATING_SYSTEM);
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return call(__func__, [&] {
    require(!find_graph(handle).capturing, CUDA_ERROR_ILLEGAL_STATE);
    destroy_graph(handle);
  });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* nodes, size_t* count) {
  return call(__func__, [&] {
    require(count);
    size_t found = 0;
    for (const Graph::Step& step : find_graph(handle).steps) {
      if (step.kind != Graph::Kind::kWork || (nodes && found == *count)) continue;
      if (nodes) nodes[found] = step.node;
      ++found;
    }
    if (nodes) std::fill(nodes + found, nodes + *count, nullptr);
    *count = found;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph handle, unsigned long long flags) {
  return call(__func__, [&] {
    require(out);
    require(flags <= CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH, CUDA_ERROR_NOT_SUPPORTED);
    const Graph& graph = find_graph(handle);
    require(!graph.capturing, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    Executable executable{current_context(), graph, {}, {}};
    executable.graph.number = ++last_number;
    for (size_t branch = 1; branch < graph.branches; ++branch) {
      executable.branches.emplace_back(executable.context, CU_STREAM_NON_BLOCKING);
    }
    *out = new_handle<CUgraphExec>();
    executables.emplace(*out, std::move(executable));
    ++live.graphs;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return call(__func__, [&] {
    find_executable(handle);
    live.graphs -= executables.erase(handle);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  return call(__func__, [&] {
    Executable& executable = find_executable(handle);
    Stream& stream = use_stream(stream_handle);
    require(!stream.capture, CUDA_ERROR_NOT_SUPPORTED);
    stream.order_with_legacy();
    stream.wait(executable.last_launch);  // launches of one executable never overlap
    const bool intact = replay(executable, stream);
    for (const Stream& branch : executable.branches) stream.wait(branch.wait_target());

    Operation finish;
    finish.run = [kept_alive = executable.graph.references] {};
    stream.push(std::move(finish));
    executable.last_launch = stream.wait_target();
    for (const auto& reference : executable.graph.references) {
      objects.at(reference->object).launches.merge(executable.last_launch.clock);
    }
    require(intact, CUDA_ERROR_ILLEGAL_ADDRESS);
  });
}

CUresult cuUserObjectCreate(CUuserObject* out, void* data, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  return call(__func__, [&] {
    require(out && destroy && count > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    *out = new_handle<CUuserObject>();
    objects.emplace(*out, UserObject{destroy, data, count, 0, {}});
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return call(__func__, [&] {
    UserObject& object = find_object(handle);
    require(count > 0 && count <= object.user_references);
    object.user_references -= count;
    destroy_if_unused(handle);
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count,
                                 unsigned flags) {
  return call(__func__, [&] {
    Graph& graph = find_graph(graph_handle);
    UserObject& object = find_object(handle);
    require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE);
    const size_t moved = flags == CU_GRAPH_USER_OBJECT_MOVE ? count : 0;
    require(moved <= object.user_references);
    graph.references.push_back(std::make_shared<Reference>(handle));
    object.user_references -= moved;
  });
}

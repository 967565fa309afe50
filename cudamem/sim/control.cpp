// The interface that tests use: fault injection, counters and the list of reports.
#include <cstdarg>
#include <cstdio>
#include <map>
#include <string_view>
#include <utility>

#include "streams.hpp"

namespace sim {
namespace {

// A runaway loop must not fill memory with copies of one report.
constexpr size_t kMaxReportBytes = 1 << 20;

struct Rule {
  std::string function;
  long skip;       // matching calls to let through first
  long remaining;  // negative: no end
  CUresult code;
  bool sticky;  // crashes the device first, then lets the call go ahead
  long failed = 0;

  bool matches(std::string_view name) const {
    if (function != "*") return function == name;
    // These are how a caller cleans up after a failure, and they cannot fail on a GPU.
    return name != "cuGetErrorName" && name != "cuGetErrorString" && name != "cuCtxPopCurrent" &&
           name != "cuThreadExchangeStreamCaptureMode";
  }
};

auto& rules = *new std::map<int, Rule>;
auto& calls = *new std::map<std::string_view, size_t>;
auto& reports = *new std::string;

std::string line(std::string_view name, size_t count) {
  return std::string(name) + ' ' + std::to_string(count) + '\n';
}

}  // namespace

void report(const char* format, ...) {
  if (reports.size() > kMaxReportBytes) return;
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  reports.append(text).push_back('\n');
}

void count_call(const char* function) {
  ++calls[function];
  Rule* chosen = nullptr;
  for (auto& [id, rule] : rules) {
    if (!rule.matches(function)) continue;
    if (rule.skip > 0) {
      --rule.skip;
    } else if (rule.remaining != 0) {
      if (rule.remaining > 0) --rule.remaining;
      if (!chosen) chosen = &rule;
    }
  }
  if (!chosen) return;
  ++chosen->failed;
  if (!chosen->sticky) fail(chosen->code);
  const auto& contexts = this_thread().contexts;
  crash(contexts.empty() ? 0 : contexts.back()->device, chosen->code);
}

}  // namespace sim

using namespace sim;

#pragma GCC visibility push(default)
extern "C" {

// From the nth next call of `function` ("*": any) on, `count` calls (negative: all) fail with
// `code` and have no effect, or if `sticky`, crash the device first. Returns the rule's id, or -1
// for an unknown function.
int cudamem_sim_fail(const char* function, long nth, long count, int code, int sticky) {
  static int next_id = 0;
  if (!function || (std::string_view(function) != "*" && !is_function(function))) return -1;
  Locked locked;
  rules.emplace(next_id, Rule{function, nth > 0 ? nth - 1 : 0, count, static_cast<CUresult>(code),
                              sticky != 0});
  return next_id++;
}

// Removes a rule. Returns how many calls it failed, or -1 if there is no such rule.
long cudamem_sim_unfail(int id) {
  Locked locked;
  auto rule = rules.extract(id);
  return rule ? rule.mapped().failed : -1;
}

// Gives the primary context of `device` a sticky error. Returns 0, or -1 if it is not active.
int cudamem_sim_crash(int device, int code) {
  Locked locked;
  return crash(device, static_cast<CUresult>(code)) ? 0 : -1;
}

// Each of the strings below lasts until the same thread calls the same function again.

// Lines of "function count".
const char* cudamem_sim_calls(void) {
  thread_local std::string text;
  Locked locked;
  text.clear();
  for (auto [name, count] : calls) text += line(name, count);
  return text.c_str();
}

// Lines of "kind count" for what is alive.
const char* cudamem_sim_handles(void) {
  thread_local std::string text;
  Locked locked;
  const std::pair<const char*, size_t> kinds[] = {
      {"streams", live.streams},
      {"events", live.events},
      {"allocations", live.allocations},
      {"pages", live.pages},
      {"mappings", live.mappings},
      {"reservations", live.reservations},
      {"reserved_address_bytes", live.reserved_address_bytes},
      {"device_bytes", live.device_bytes},
      {"host_allocations", live.host_allocations},
      {"registrations", live.registrations},
      {"pinned_bytes", live.pinned_bytes},
      {"graphs", live.graphs},
      {"contexts", live.contexts},
      {"modules", live.modules},
      {"variables", live.variables},
      {"managed_allocations", live.managed_allocations},
      {"pools", live.pools},
      {"pool_allocations", live.pool_allocations},
      {"imports", live.imports},
      {"external_memories", live.external_memories},
  };
  text.clear();
  for (auto [kind, count] : kinds) text += line(kind, count);
  return text.c_str();
}

// Takes the reports so far, one a line.
const char* cudamem_sim_races(void) {
  thread_local std::string text;
  Locked locked;
  text = std::exchange(reports, {});
  return text.c_str();
}

}  // extern "C"
#pragma GCC visibility pop

"""Snapshots, history, the profiler, and what happens when memory runs out."""

import linecache
import pickle
import re

import pytest
import torch
from torch.cuda import _gpu_trace, _memory_viz

from support import MIB
from support.torch_checks import both, ours, run_checks
from support.torch_checks.helpers import capture, clean, empty, recording, room_for

BLOCK_ACTIONS = "alloc", "free_requested", "free_completed"


def make_weights():
    return [empty(40 * MIB) for _ in range(3)]


def make_activations():
    return empty(30 * MIB - 5)


def made_by(record):
    names = [frame["name"] for frame in record.get("frames", ())]
    return next((name for name in names if name.startswith("make_")), None)


def live_blocks(snapshot):
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    return [block for block in blocks if block["state"] == "active_allocated"]


def replay_backwards(snapshot):
    """Undo the trace as PyTorch's viewer does: each block must lie in memory that is there."""
    pages = 512  # the unit of addresses

    def span(address, size):
        return address // pages, -(-(address + size) // pages)

    spans = sorted(span(each["address"], each["total_size"]) for each in snapshot["segments"])

    def covered(start, end):
        return sum(max(min(end, high) - max(start, low), 0) for low, high in spans)

    for event in reversed(snapshot["device_traces"][0]):
        if event["action"] in ("oom", "snapshot"):
            continue
        start, end = span(event["addr"], event["size"])
        if event["action"] in ("segment_free", "segment_unmap"):
            assert covered(start, end) == 0, event
            spans.append((start, end))
            continue
        assert covered(start, end) == end - start, event
        if event["action"] in ("segment_alloc", "segment_map"):
            pieces = [((low, min(high, start)), (max(low, end), high)) for low, high in spans]
            spans = [(low, high) for pair in pieces for low, high in pair if low < high]


@both
def snapshot_and_history():
    with recording():
        weights, activations = make_weights(), make_activations()
        del weights[0], weights[1]
        large = empty(76 * MIB)  # cudamem remaps the two gaps into one block
        graph, result = capture(lambda: make_activations().zero_())
        middle = torch.cuda.memory._snapshot()
        del large, graph, result, activations
        clean()
        last = torch.cuda.memory._snapshot()
    for snapshot in (middle, last):
        replay_backwards(snapshot)
        snapshot = pickle.loads(pickle.dumps(snapshot))
        assert "total_reserved" in _memory_viz.segsum(snapshot)
        assert "TOTAL MEM" in _memory_viz.trace(snapshot)
        assert "<html>" in _memory_viz.trace_plot(snapshot)
    trace = last["device_traces"][0]
    times = [event["time_us"] for event in trace]
    assert times == sorted(times)
    events = [event for event in trace if event["action"] in BLOCK_ACTIONS]
    return (
        sorted([str(made_by(block)), block["requested_size"]] for block in live_blocks(middle)),
        [[event["action"], event["size"], made_by(event)] for event in events],
    )


@both
def the_settings_of_history():
    results = []
    for options in ({"max_entries": 3}, {"context": "state"}, {"context": None}):
        with recording(**options):
            make_activations()
            kept = make_activations()
            snapshot = torch.cuda.memory._snapshot()
        events = [each for each in snapshot["device_traces"][0] if each["action"] in BLOCK_ACTIONS]
        stacks = [made_by(block) for block in live_blocks(snapshot) if block["size"] > MIB]
        results.append([[[event["action"], made_by(event)] for event in events], stacks])
        del kept
    return results, torch.cuda.memory._snapshot()["device_traces"][0]


@both
def the_profiler():
    clean()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = make_weights()
        del kept[1:]
        with pytest.raises(torch.OutOfMemoryError):
            empty(2**44)
    events = profile.profiler.kineto_results.events()
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return sizes, [event.name() for event in events].count("[OutOfMemory]")


@both
def out_of_memory_observers():
    heard = []

    def observer(device, size, limit, free):
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
        heard.append([device, size, trace[-1]["action"]])

    torch._C._cuda_attach_out_of_memory_observer(observer)
    with recording(), room_for(64 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            empty(128 * MIB)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
            empty(256 * MIB)
    return list(heard)


@ours
def the_message_names_the_largest_holders():
    with recording():
        layer = torch.nn.Linear(4096, 4096, device="cuda")
        buffer = torch.empty(MIB, device="cuda")
        with pytest.raises(torch.OutOfMemoryError) as raised:
            empty(2**44)
        del layer, buffer
    pattern = r"(\S+ MiB) in (\d) blocks?: (.*):(\d+) in the_message"
    rows = re.findall(pattern, str(raised.value))
    lines = [linecache.getline(file, int(line)).split()[0] for _, _, file, line in rows]
    assert lines == ["layer", "buffer"], str(raised.value)
    assert [row[:2] for row in rows] == [("64.02 MiB", "2"), ("4.00 MiB", "1")]


@both
def the_stream_sanitizers_hooks():
    """Last, since they cannot be removed."""
    heard = []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(lambda at: heard.append(["allocated", at]))
    _gpu_trace.register_callback_for_memory_deallocation(lambda at: heard.append(["freed", at]))
    address = empty(MIB).data_ptr()
    assert heard == [["allocated", address], ["freed", address]]


if __name__ == "__main__":
    run_checks()

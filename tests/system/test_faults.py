"""Every public operation when the driver, the device or the system fails under it."""

import pytest
from support.faults.kit import SMALL
from support.faults.surveys import SCENARIOS
from support.peer import Peer

pytestmark = pytest.mark.sim

EXPORT = """
shareable = cm.DriverMemPool(handle_type="posix_file_descriptor")
kept = {
    "pages": cm.DeviceBuffer(len(data)),
    "a_slab": cm.DeviceBuffer.unpooled(len(data)),
    "a_driver_pools_block": shareable.allocate(len(data)),
}
for buf in kept.values():
    buf.copy_from(data)
kept["event"] = cm.Event(interprocess=True)
"""
# Classes and names that need no scenario.
WITHOUT_THE_DRIVER = [
    *("LaunchConfig", "Location", "PoolStats", "cudamem.get_include", "cudamem.runtime_version"),
    *(f"IpcHandle.{name}" for name in ("dtype", "nbytes", "readonly", "shape")),
    *(f"Loader.{name}" for name in ("epoch", "rank", "sampler", "world_size")),
    *(f"Loader.{name}" for name in ("set_epoch", "state_dict", "load_state_dict")),
    *(f"DriverMemPool.{name}" for name in ("check", "live_buffers", "sleep", "wake")),
    *(f"ManagedBuffer.{name}" for name in ("adopt", "detach", "from_ptr", "unpooled")),
    "Module.from_source",  # it does, as from_bytes does, with an image that the simulator refuses
]
NEEDING_A_THREAD = ["awaiting", "callbacks", "exporting", "holding", "prefetching"]
NEEDING_PINNED_MEMORY = [
    *("pinned_buffers", "pinned_by_the_driver", "the_pinned_pool", "holding", "a_loader"),
    *("padded_batches", "packed_batches", "a_pool_asleep_in_pinned_memory"),
]


@pytest.fixture(scope="module")
def check():
    """Call a function of `faults` in a process that is forked from one with no driver yet."""
    with Peer() as exporter, Peer() as parent:
        exporter(EXPORT, data=SMALL)
        handles = exporter("{kind: thing.ipc_handle() for kind, thing in kept.items()}")
        parent("from support.faults import crashes, kit, surveys, sweep")
        parent("kit.exported.update(handles)", handles=handles)

        def run(function, *args, **env):
            # Small devices, or the address ranges that faults lose would exhaust ThreadSanitizer's.
            env = {"CUDAMEM_SIM_DEVICES": "2", "CUDAMEM_SIM_MEMORY": "2GiB", **env}
            problem = parent(f"sweep.in_a_child({function}, *args, **env)", args=args, env=env)
            assert not problem, problem

        yield run


@pytest.mark.parametrize("name", SCENARIOS)
def test_any_driver_call_may_fail(check, name):
    check("sweep.sweep", name)


def test_any_driver_call_of_the_first_use_may_fail(check):
    check("surveys.sweep_first_use")


def test_whatever_calls_the_driver_is_in_a_scenario(check):
    check("surveys.require_coverage", *WITHOUT_THE_DRIVER)


@pytest.mark.parametrize(
    ("version", "refused"),
    [("12000", ["a_host_driver_pool"]), ("12020", []), ("12040", [])],
)
def test_an_old_driver_works_or_says_that_it_cannot(check, version, refused):
    check("surveys.on_an_old_driver", *refused, CUDAMEM_SIM_VERSION=version)


def test_only_what_needs_a_thread_raises_when_none_can_start(check):
    check("surveys.without_threads", *NEEDING_A_THREAD, CUDAMEM_THREADS="4")


@pytest.mark.parametrize("hardship", ["pinning_refused", "pinned_pool_full"])
def test_only_what_needs_pinned_memory_raises_when_there_is_none(check, hardship):
    check("surveys.without_pinned_memory", hardship, *NEEDING_PINNED_MEMORY)


@pytest.mark.parametrize("when", ["with_waiters", "in_a_capture", "beside_another_device"])
def test_a_device_error_reaches_everybody_and_a_reset_clears_it(check, when):
    check(f"crashes.{when}")

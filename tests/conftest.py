"""One suite for the simulator and for a GPU, with a check for races and leaks after every test."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import FREE_THREADED, ROOT, rawcuda

# `python -m pytest` puts the clone on the path, where the unbuilt source hides the package.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# With the default eight hardware queues, a free stream can end up behind a held one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# A background job ignores Ctrl-C, and so would the scripts that tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

from support.files import release_snapshots  # noqa: E402

import cudamem as cm  # noqa: E402

if not os.environ.get("CUDAMEM_DRIVER") and not cm.is_available():
    os.environ["CUDAMEM_DRIVER"] = "sim"
SIMULATED = cm.testing.is_simulated()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_report_header():
    return f"cudamem {cm.__version__} on {cm.Device().name}"


def _deal_out(items):
    """For `--dist loadgroup`: each worker gets the same files in every run, so a failure recurs."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
    files = {path: number for number, path in enumerate(sorted({item.path for item in items}))}
    for item in items if workers else ():
        item.add_marker(pytest.mark.xdist_group(str(files[item.path] % workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Once started, JAX ruins any global-mode capture that it happens upon, so it goes last.
    items.sort(key=lambda item: "jax" in item.nodeid.lower())
    _deal_out(items)
    wrong, reason = ("gpu", "needs a GPU") if SIMULATED else ("sim", "needs the simulator")
    for item in items:
        if item.get_closest_marker(wrong):
            item.add_marker(pytest.mark.skip(reason=reason))
    gc.freeze()  # keeps the collection after each test quick


def _leftovers():
    cm.Device(0).synchronize()
    pools = {"device": cm.get_pool(0), "pinned": cm.pinned_pool()}
    for pool in pools.values():
        pool._audit()
    return {name: count for name, pool in pools.items() if (count := pool.stats().allocations)}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    item.blocks_before = _leftovers()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    yield
    item.funcargs = {}
    # Without a GIL, what a collection drops may be another thread's to free, or the next one's.
    for _ in range(5 if FREE_THREADED else 1):
        if _leftovers() == item.blocks_before:
            break
        gc.collect()
    left = _leftovers()
    races = cm.testing.races() if SIMULATED else []
    assert not races, "\n".join(races)
    # A failed test's traceback keeps its buffers alive.
    leaked = {name: n for name, n in left.items() if n > item.blocks_before.get(name, 0)}
    assert item.failed or not leaked, f"blocks still live after the test: {leaked}"


@pytest.fixture(scope="module", autouse=True)
def _no_inherited_cache():
    """Some tests fill the device, and what an earlier file left cached would give them room."""
    gc.collect()
    cm.Device(0).synchronize()
    cm.get_pool(0).trim_to(0)
    release_snapshots()


@pytest.fixture
def pool():
    """A new pool, whose bookkeeping is checked at every allocation and free."""
    with cm.MemPool() as made:
        made._audit(always=True)
        yield made
        made._audit()


@pytest.fixture
def others():
    """Two threads, for calls that overtake one that is held up in the driver."""
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.fixture
def cuda():
    """The driver, as another library would call it."""
    return rawcuda.driver()


@pytest.fixture
def own(cuda):
    """Streams and memory of that other library, destroyed after the test."""
    with rawcuda.Scope(cuda) as made:
        yield made


@pytest.fixture
def scope(own):
    """The same, for tests that leave cudamem work queued on them."""
    yield own
    gc.collect()
    cm.Device(0).synchronize()

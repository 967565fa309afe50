"""CuPy's default pools and hooks do the same under `cudamem run` as without it."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from support import run_python, run_script

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")]

CHECKS = [
    "the_variable",
    "the_objects",
    "statistics",
    "malloc",
    "one_stream",
    "limits",
    "pinned_memory",
    "debug_print_hook",
    "line_profile_hook",
    "transforms",
]
LIMITS = {"1073741824": CHECKS, "10%": ["the_variable"]}
WAYS = {"plain": [], "cudamem": ["-m", "cudamem", "run", "--report"]}


@pytest.fixture(scope="module")
def results():
    def run(limit, way):
        arguments = [*WAYS[way], "-m", "support.cupy_checks", *LIMITS[limit]]
        done = run_python(*arguments, CUPY_GPU_MEMORY_LIMIT=limit, timeout=250)
        assert done.returncode == 0, done.stderr
        assert ("reserved" in done.stderr) == (way == "cudamem"), done.stderr
        return json.loads(done.stdout)

    with ThreadPoolExecutor(4) as threads:
        yield {(limit, way): threads.submit(run, limit, way) for limit in LIMITS for way in WAYS}


@pytest.mark.parametrize(
    ("limit", "check"), [(limit, check) for limit in LIMITS for check in LIMITS[limit]]
)
def test_it_is_the_same_both_ways(results, limit, check):
    assert results[limit, "cudamem"].result()[check] == results[limit, "plain"].result()[check]


def test_a_program_that_installs_halfway_keeps_its_pool_its_arrays_and_its_limit():
    run_script("""
        import cupy, pytest
        MIB, pool = 2**20, cupy.get_default_memory_pool()
        pool.set_limit(size=256 * MIB)
        old = cupy.empty(100 * MIB, "uint8")
        cupy.empty(100 * MIB, "uint8")

        cm.install("cupy")
        new = cupy.empty(150 * MIB, "uint8")
        assert cm.get_pool().stats().by_owner == {"cupy": 150 * MIB}
        assert pool.used_bytes() == pool.total_bytes() == 250 * MIB
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 268,435,456"):
            cupy.empty(7 * MIB, "uint8")
        del old, new
        cupy.empty(256 * MIB, "uint8")
        pool.free_all_blocks()
        assert pool.total_bytes() == cm.get_pool().stats().reserved_current == 0
        pool.set_limit(size=MIB)

        cm.uninstall("cupy")
        after = cupy.empty(1, "uint8")
        assert type(pool) is cupy.cuda.MemoryPool
        assert (pool.used_bytes(), pool.get_limit()) == (512, MIB)
        assert cm.get_pool().stats().allocations == 0
    """)

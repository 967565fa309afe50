"""Every module may say that it needs no GIL, since every way into it takes the runtime lock."""

import re

import pytest
from support import FREE_THREADED, ROOT, run_script

SOURCE = ROOT / "cudamem"
GUARD = "cdef RuntimeLock _runtime = lock_runtime()"
# A function's name and first statement. Those that are `with gil` count as ways in too.
FUNCTION = re.compile(
    r"^ *(?:(?:async )?def|cpdef[^(]*|cdef[^(\n]*(?=\b\w+\(.*with gil:)) ?\b(\w+)\((?s:.*?):\n"
    r'(?: +"""(?s:.*?)"""\n)?(?: +global .*\n)* +(.*\n)',
    re.MULTILINE,
)
UNLOCKED = {
    # These run other people's code, which may take long. What they call takes the lock.
    "adapters/cupy_copies.pyx": ["array", "get", "set"],
    "adapters/numba_copies.pyx": ["__call__"],
    "runtime/callbacks/host_functions.pyx": ["serve"],
    "runtime/callbacks/poller.pyx": ["call_in_context"],
    # Generators, whose steps take it.
    "kernels/graph.pyx": ["_capturing"],
    "runtime/stream.pyx": ["_scope"],
    # Their callers have it, and `with gil` takes it back.
    "buffers/base.pyx": ["_follow_stream"],
    "memory/reclaim.pyx": ["_free_in_python"],
}
without_a_gil = pytest.mark.skipif(not FREE_THREADED, reason="Python has a GIL")


def unlocked_functions(text):
    found = FUNCTION.findall(text)
    assert len(found) == len(re.findall(r"^ *(async def|def|cpdef) |\) .*with gil:", text, re.M))
    harmless = (GUARD, "raise ", "self.close()\n")
    return [name for name, first in found if not first.startswith(harmless)]


def test_every_function_that_python_calls_begins_with_the_lock():
    found = {
        str(path.relative_to(SOURCE)): names
        for path in SOURCE.rglob("*.pyx")
        if (names := unlocked_functions(path.read_text()))
    }
    assert found == UNLOCKED


@without_a_gil
def test_a_forked_child_waits_for_no_tables_lock():
    run_script("from support.faults import processes; processes.fork_with_every_table_locked()")


@without_a_gil
def test_importing_and_using_every_module_leaves_the_gil_off():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SOURCE.rglob("*.pyx")
    ]
    run_script(
        f"""
        import importlib, sys
        for name in {[*modules, "cuda.bindings.driver", "cuda.bindings.nvrtc"]}:
            importlib.import_module(name)
        for name in cm.__all__:
            getattr(cm, name)
        cm.DeviceBuffer.zeros(4, "bfloat16").to_host()
        assert not sys._is_gil_enabled()
        """,
        PYTHON_GIL=None,
    )

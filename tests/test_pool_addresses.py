"""A pool in a process that is short of address space, as under `ulimit -v`."""

import textwrap

import pytest
from support import run_script

pytestmark = pytest.mark.sim

PRELUDE = """
import mmap, resource
import cudamem.testing
MIB, GIB = 2**20, 2**30

def addresses():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * mmap.PAGESIZE

def allow(nbytes):
    resource.setrlimit(resource.RLIMIT_AS, (addresses() + nbytes, resource.RLIM_INFINITY))

def stitch_in_many_ways(pool):
    blocks = [pool.allocate(2 * MIB) for _ in range(96)]
    del blocks[::2]
    for pages in range(2, 49):
        pool.allocate(pages * 2 * MIB).close()
    pool._audit()
    assert pool.stats().reserved_high == 192 * MIB

cm.Device().synchronize()
pool = cm.MemPool()
"""


def run(source):
    return run_script(PRELUDE + textwrap.dedent(source))


def test_pools_work_and_leave_room_for_the_rest_of_the_process():
    source = """
        allow(16 * GIB)
        bufs = [cm.DeviceBuffer.full(4, 7, pool=each) for each in (pool, cm.MemPool())]
        mmap.mmap(-1, 3 * GIB, prot=0).close()
        pool.sleep()
        pool.wake()
        print([int(buf.to_host().sum()) for buf in bufs])
    """
    assert run(source) == "[28, 28]\n"


def test_a_range_that_the_driver_refuses_is_asked_for_again_at_half_the_size():
    source = """
        with cm.testing.fail("cuMemAddressReserve", error="OUT_OF_MEMORY", count=3):
            buf = pool.allocate(4)
        print(2 * cm.Device().total_memory // pool.stats().address_space)
    """
    assert run(source) == "8\n"


def test_idle_stitches_do_not_use_up_what_is_left():
    source = """
        allow(2 * GIB)
        stitch_in_many_ways(pool)
        print(pool.stats().address_space // MIB)
    """
    assert 1024 < int(run(source)) <= 1024 + 512


def test_idle_stitches_make_way_when_the_limit_comes_later():
    source = """
        first = pool.allocate(2 * MIB)
        allow(GIB)
        first.close()
        stitch_in_many_ways(pool)
        print("done")
    """
    assert run(source) == "done\n"


@pytest.mark.parametrize("allocate", ["pool.allocate", "cm.PinnedHostBuffer"])
def test_the_error_names_the_limit_and_the_pool_goes_on(allocate):
    source = f"""
        allow(GIB)
        kept = {allocate}(4)
        try:
            {allocate}(1536 * MIB)
        except cm.OutOfMemoryError as error:
            print(error)
        print({allocate}(8 * MIB).nbytes)
    """
    text = run(source)
    assert "address space is limited to" in text and "raise ulimit -v" in text
    assert ("backing='slabs'" in text) == (allocate == "pool.allocate")
    assert text.endswith(f"\n{8 * 2**20}\n")

"""A process that `ulimit` leaves short of address space, memory or descriptors."""

import textwrap

import pytest
from support import run_script

pytestmark = pytest.mark.sim

PRELUDE = """
import mmap, os, resource
import cudamem.testing
MIB, GIB = 2**20, 2**30

def addresses():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * mmap.PAGESIZE

def allow(nbytes):
    resource.setrlimit(resource.RLIMIT_AS, (addresses() + nbytes, resource.RLIM_INFINITY))

def leave_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    while os.open(os.devnull, os.O_RDONLY) < 255 - count:
        pass

def sparse(path, shape, fortran_order=False):
    np.lib.format.open_memmap(path, "w+", "u1", shape, fortran_order)

def stitch_in_many_ways(pool):
    blocks = [pool.allocate(2 * MIB) for _ in range(96)]
    del blocks[::2]
    for pages in range(2, 49):
        pool.allocate(pages * 2 * MIB).close()
    pool._audit()
    assert pool.stats().reserved_high == 192 * MIB

os.chdir(os.environ["SCRATCH"])
cm.Device().synchronize()
pool = cm.MemPool()
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))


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
    assert text.endswith(f"\n{8 * 2**20}\n")


@pytest.mark.parametrize("kept", [True, False])
def test_a_range_from_a_tight_moment_does_not_hold_the_pool_back(kept):
    source = f"""
        allow(64 * MIB)
        first = pool.allocate(4)
        first = first if {kept} else None
        allow(4 * GIB)
        for _ in range(2):
            print(int(cm.DeviceBuffer.full(128 * MIB, 3, "u1", pool=pool)[-1:].to_host()[0]))
        pool._audit()
        if first is None:
            pool.sleep()  # which a slab would prevent
    """
    assert run(source) == "3\n3\n"


def test_a_limited_pool_takes_few_addresses_and_its_limit_can_be_raised():
    source = """
        allow(16 * GIB)
        pool.max_size = 64 * MIB
        first = pool.allocate(4)
        print(pool.stats().address_space // MIB)
        pool.max_size = GIB
        print(pool.allocate(512 * MIB).nbytes // MIB)
    """
    assert run(source) == "64\n512\n"


def test_the_error_names_a_limit_on_data():
    source = """
        cm.PinnedHostBuffer(4)
        with open("/proc/self/statm") as file:
            data = int(file.read().split()[5]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_DATA, (data + 256 * MIB, resource.RLIM_INFINITY))
        try:
            cm.PinnedHostBuffer(512 * MIB)
        except cm.OutOfMemoryError as error:
            print(error)
    """
    assert "raise ulimit -d" in run(source)


def test_a_loader_does_not_map_a_file_into_all_that_is_left():
    source = """
        sparse("rows.npy", (230 * 1024, 4096))
        allow(GIB)
        with cm.data.Loader("rows.npy", 4096, shuffle=True, prefetch=4) as loader:
            print(sum(batch.nbytes for _, batch in zip(range(8), loader)) // MIB)
    """
    assert run(source) == "128\n"


def test_a_fortran_file_says_why_it_needs_addresses():
    source = """
        sparse("columns.npy", (2**20, 2048), True)
        allow(GIB)
        try:
            cm.data.Loader("columns.npy", 8)
        except OSError as error:
            print(error)
    """
    assert "Fortran order, or with strides, is read by a map" in run(source)


def test_a_checkpoint_is_saved_with_little_memory_to_spare():
    source = """
        array = np.arange(10 * MIB + 1, dtype="u4")
        buf = cm.DeviceBuffer.from_host(array)
        cm.save("warm.npy", buf[:4])
        cm.pinned_pool().max_size = 0
        allow(24 * MIB)
        cm.save("saved.npy", buf)
        allow(GIB)
        print(np.array_equal(np.load("saved.npy"), array))
    """
    assert run(source) == "True\n"


def test_shards_are_read_with_few_descriptors_to_spare():
    source = """
        os.mkdir("model")
        for number in range(40):
            np.save(f"rows{number}.npy", np.full((2, 3), number))
            cm.save(f"model/part{number}.safetensors", {f"t{number}": np.full(3, number)})
        leave_descriptors(20)
        print(sum(int(batch.to_host().sum()) for batch in cm.data.Loader("rows*.npy", 8)))
        print(sum(int(tensor.to_host().sum()) for tensor in cm.load("model").values()))
    """
    assert run(source) == f"{6 * 780}\n{3 * 780}\n"


def test_page_cache_that_the_driver_does_not_count_as_free_can_be_had():
    script = "print(cm.Device().memory_info()[0] < 2**31, cm.DeviceBuffer(2**32).nbytes)"
    sizes = {"CUDAMEM_SIM_MEMORY": "8GiB", "CUDAMEM_SIM_PAGE_CACHE": "7GiB"}
    assert run_script(script, **sizes) == f"True {2**32}\n"


def test_many_pools_do_not_use_up_the_addresses():
    script = "print(len([cm.MemPool().allocate(2**21) for _ in range(1200)]))"
    assert run_script(script, CUDAMEM_SIM_MEMORY="80GiB") == "1200\n"


def test_more_fortran_shards_than_descriptors():
    source = """
        for number in range(1100):
            np.save(f"{number:04}.npy", np.full((2, 3), number, order="F"))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        [batch] = cm.data.Loader("*.npy", 2200)
        print(batch.to_host()[::2, 2].tolist() == list(range(1100)))
    """
    assert run(source) == "True\n"

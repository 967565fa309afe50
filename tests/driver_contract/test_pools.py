"""The rules of the driver's stream-ordered pools."""

import ctypes
from ctypes import byref, c_int, c_uint64

import pytest
from support.driver import PAGE, STEP, attributes, output, pool_attribute, set_pool_attribute
from support.rawcuda import (
    DESCRIPTOR,
    DEVICE,
    HOST,
    NO_ACCESS,
    NUMA,
    NUMA_CURRENT,
    READ_WRITE,
    Location,
    PoolAttribute,
    Status,
    pool_properties,
)

USED, USED_HIGH = PoolAttribute.USED, PoolAttribute.USED_HIGH
RESERVED, RESERVED_HIGH = PoolAttribute.RESERVED, PoolAttribute.RESERVED_HIGH


@pytest.fixture
def pool(own):
    return own.pool()


def churn(cuda, pool, size, stream=0):
    """Allocate and free; return the address."""
    address = cuda.create("cuMemAllocFromPoolAsync", size, pool, stream)
    cuda.call("cuMemFreeAsync", address, stream)
    return address


def test_new_pool(cuda, pool):
    assert [pool_attribute(cuda, pool, a) for a in PoolAttribute] == [1, 1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("attribute", "value"), [(1, 0), (2, 0), (3, 0), (4, 2**64 - 1)])
def test_settings(cuda, pool, attribute, value):
    assert set_pool_attribute(cuda, pool, attribute, value) == Status.SUCCESS
    assert pool_attribute(cuda, pool, attribute) == value


@pytest.mark.parametrize("change", [(USED, 0), (RESERVED, 0), (USED_HIGH, 1), (RESERVED_HIGH, 1)])
def test_counters_cannot_be_set(cuda, pool, change):
    assert set_pool_attribute(cuda, pool, *change) == Status.INVALID_VALUE


def test_high_marks_go_back_to_the_present(cuda, own, pool):
    own.block(pool, PAGE)
    churn(cuda, pool, STEP)
    cuda.synchronize()
    marks = (USED_HIGH, RESERVED_HIGH)
    assert [pool_attribute(cuda, pool, mark) for mark in marks] == [PAGE + STEP, 2 * STEP]
    for mark in marks:
        assert set_pool_attribute(cuda, pool, mark, 0) == Status.SUCCESS
    assert [pool_attribute(cuda, pool, a) for a in (USED, RESERVED, *marks)] == [PAGE, STEP] * 2


def test_reserved_memory_is_taken_from_the_device(cuda, own, pool):
    before = cuda.mem_info()[0]
    own.block(pool, 8 * STEP - PAGE)
    assert pool_attribute(cuda, pool, RESERVED) == 8 * STEP
    assert before - cuda.mem_info()[0] == pytest.approx(8 * STEP, rel=0.1)


@pytest.mark.parametrize("waiter", ["cuStreamSynchronize", "cuEventSynchronize", None])
def test_memory_goes_back_at_a_synchronisation(cuda, own, pool, waiter):
    stream, event = own.stream(), own.event()
    churn(cuda, pool, PAGE, stream)
    cuda.call("cuEventRecord", event, stream)
    assert pool_attribute(cuda, pool, RESERVED) == STEP
    if waiter:
        cuda.call(waiter, stream if waiter == "cuStreamSynchronize" else event)
    else:
        cuda.synchronize()
    assert pool_attribute(cuda, pool, RESERVED) == 0


def test_threshold_keeps_memory_until_a_trim(cuda, own, pool):
    set_pool_attribute(cuda, pool, PoolAttribute.RELEASE_THRESHOLD, 2**64 - 1)
    own.block(pool, STEP)
    churn(cuda, pool, STEP)
    cuda.synchronize()
    for keep, left in ((4 * STEP, 2 * STEP), (0, STEP)):
        cuda.call("cuMemPoolTrimTo", pool, keep)
        assert pool_attribute(cuda, pool, RESERVED) == left


def test_a_stream_reuses_what_it_freed(cuda, own, pool):
    stream = own.stream()
    assert churn(cuda, pool, STEP, stream) == churn(cuda, pool, STEP, stream)


def test_max_size(cuda, own):
    pool = own.pool(max_size=2 * STEP)
    own.block(pool, STEP)
    status = cuda.status("cuMemAllocFromPoolAsync", byref(c_uint64()), 4 * STEP, pool, 0)
    assert status == Status.OUT_OF_MEMORY


def test_pointer_attributes(cuda, own, pool):
    address = own.block(pool, PAGE)
    cuda.synchronize()
    assert attributes(cuda, address, 2, 9, 10, 17) == [2, 0, 0, pool]


def test_allocation_outlives_its_pool():
    # In a process of its own: after this, driver 580 can crash on a later pool.
    source = """
        cuda.make_current()
        pool = cuda.create("cuMemPoolCreate", rawcuda.pool_properties())
        address = cuda.create("cuMemAllocFromPoolAsync", 4, pool, 0)
        cuda.call("cuMemPoolDestroy", pool)
        cuda.upload(address, b"live")
        print(cuda.download(address, 4).decode())
        cuda.free(address)
    """
    assert output(source) == ["live"]


def test_default_pool_cannot_be_destroyed(cuda):
    pool = cuda.create("cuDeviceGetDefaultMemPool", 0)
    assert cuda.status("cuMemPoolDestroy", pool) == Status.INVALID_VALUE
    assert cuda.create("cuDeviceGetDefaultMemPool", 0) == pool


def test_own_device_always_has_access(cuda, pool):
    revoke = (c_int * 3)(DEVICE, 0, NO_ACCESS)
    assert cuda.status("cuMemPoolSetAccess", pool, revoke, 1) == Status.INVALID_DEVICE
    assert cuda.create("cuMemPoolGetAccess", pool, byref(Location(DEVICE, 0))) == READ_WRITE


@pytest.mark.parametrize("kind", [HOST, NUMA])
def test_host_pool_is_closed_to_the_device_until_opened(cuda, own, kind):
    if kind == HOST and cuda.get("cuDriverGetVersion", kind=c_int) < 13000:
        pytest.skip("needs a CUDA 13 driver")
    pool = own.pool(location=(kind, 0), max_size=STEP)
    assert cuda.create("cuMemPoolGetAccess", pool, byref(Location(DEVICE, 0))) == NO_ACCESS
    cuda.call("cuMemPoolSetAccess", pool, (c_int * 3)(DEVICE, 0, READ_WRITE), 1)
    address = own.block(pool, 4)
    cuda.memset(address, ord("h"), 4)
    cuda.synchronize()
    assert ctypes.string_at(address, 4) == b"hhhh"


@pytest.mark.parametrize(
    "properties",
    [{"location": (NUMA_CURRENT, 0)}, {"location": (HOST, 0), "handle_types": DESCRIPTOR}],
)
def test_bad_properties(cuda, properties):
    status = cuda.status("cuMemPoolCreate", byref(c_uint64()), pool_properties(**properties))
    assert status == Status.INVALID_VALUE

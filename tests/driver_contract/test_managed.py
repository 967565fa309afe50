"""The driver's rules for managed memory."""

import ctypes
from ctypes import byref, c_int, c_uint64

import pytest
from support.driver import PAGE, attributes
from support.rawcuda import DEVICE, HOST, NUMA, Location, Status

CPU, NOWHERE = -1, -2
READ_MOSTLY, PREFERRED, ACCESSED_BY, PREFETCHED, PREFERRED_TYPE, PREFETCHED_TYPE = 1, 2, 3, 4, 5, 7
SET = {READ_MOSTLY: 1, PREFERRED: 3, ACCESSED_BY: 5}  # one more undoes each


@pytest.fixture
def memory(own):
    return own.managed(2 * PAGE)


def ask(cuda, attribute, address, size=PAGE):
    return cuda.create("cuMemRangeGetAttribute", 4, attribute, address, size, kind=c_int)


@pytest.mark.parametrize("flags", [0, 4])
def test_bad_flags(cuda, flags):
    assert cuda.status("cuMemAllocManaged", byref(c_uint64()), 8, flags) == Status.INVALID_VALUE


def test_host_and_device_share_an_address(cuda, memory):
    ctypes.memmove(memory, b"host", 4)
    cuda.memset(memory + 1, ord("i"), 1)
    cuda.synchronize()
    assert ctypes.string_at(memory, 4) == cuda.download(memory, 4) == b"hist"


def test_pointer_attributes(cuda, memory):
    found = attributes(cuda, memory + 8, 2, 3, 4, 8, 10, 11, 12)
    assert found == [2, memory + 8, memory + 8, 1, 0, memory, 2 * PAGE]


@pytest.mark.parametrize(
    ("attribute", "plain", "advised"),
    [(READ_MOSTLY, 0, 1), (PREFERRED, NOWHERE, 0), (ACCESSED_BY, NOWHERE, 0)],
)
@pytest.mark.parametrize(
    ("function", "device"), [("cuMemAdvise", 0), ("cuMemAdvise_v2", Location(DEVICE, 0))]
)
def test_advice_counts_where_it_covers_the_whole_range(
    cuda, memory, function, device, attribute, plain, advised
):
    cuda.call(function, memory + 1, PAGE - 2, SET[attribute], device)
    assert ask(cuda, attribute, memory) == advised
    assert ask(cuda, attribute, memory, 2 * PAGE) == plain
    cuda.call(function, memory, PAGE, SET[attribute] + 1, device)
    assert ask(cuda, attribute, memory) == plain


def test_preferring_the_host(cuda, memory):
    cuda.call("cuMemAdvise_v2", memory, PAGE, SET[PREFERRED], Location(HOST, 0))
    assert [ask(cuda, PREFERRED, memory), ask(cuda, PREFERRED_TYPE, memory)] == [CPU, HOST]


def test_a_numa_node_accesses_nothing(cuda, memory):
    status = cuda.status("cuMemAdvise_v2", memory, PAGE, SET[ACCESSED_BY], Location(NUMA, 0))
    assert status == Status.INVALID_VALUE


def test_prefetch_is_remembered_and_keeps_the_data(cuda, memory):
    ctypes.memmove(memory, b"kept", 4)
    assert ask(cuda, PREFETCHED, memory) == NOWHERE
    cuda.call("cuMemPrefetchAsync", memory, 2 * PAGE, 0, 0)
    cuda.call("cuMemPrefetchAsync_v2", memory, PAGE, Location(HOST, 0), 0, 0)
    cuda.synchronize()
    assert [ask(cuda, PREFETCHED, at) for at in (memory, memory + PAGE)] == [CPU, 0]
    assert ask(cuda, PREFETCHED_TYPE, memory) == HOST
    assert ask(cuda, PREFETCHED, memory, 2 * PAGE) == NOWHERE
    assert ctypes.string_at(memory, 4) == b"kept"


def test_only_managed_memory_takes_hints(cuda, own):
    plain = own.memory(PAGE)
    assert cuda.status("cuMemPrefetchAsync", plain, PAGE, 0, 0) == Status.INVALID_VALUE
    assert cuda.status("cuMemAdvise", plain, PAGE, SET[READ_MOSTLY], 0) == Status.INVALID_VALUE


def test_attach_takes_a_whole_allocation(cuda, own, memory):
    def attach(stream, size, flags):
        return cuda.status("cuStreamAttachMemAsync", stream, memory, size, flags)

    stream = own.stream()
    assert attach(stream, 0, 4) == attach(stream, 2 * PAGE, 1) == Status.SUCCESS
    assert attach(stream, PAGE, 4) == Status.INVALID_VALUE
    cuda.synchronize()

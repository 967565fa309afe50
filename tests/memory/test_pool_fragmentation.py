"""Free memory is usable memory, however it is scattered and however long the program runs."""

import random

import numpy as np
import pytest
from support import GIB, MIB, ROOT

import cudamem as cm
from cudamem.cli.trace_reader import read_trace

TRACES = ROOT / "bench" / "traces"


def program(seed, steps, largest=64 * MIB, slots=32):
    """Random steps for `replay`."""
    rng = random.Random(seed)
    return [(rng.randrange(slots), int(largest * rng.random() ** 2) + 1) for _ in range(steps)]


def recorded(name):
    rows = read_trace(TRACES / f"{name}.csv.gz")
    return [(row.id, row.nbytes if row.op == "alloc" else None) for row in rows]


def replay(pool, steps):
    """Each step is (slot, nbytes): the slot's buffer is freed, and replaced unless that is None."""
    live = {}
    for slot, nbytes in steps:
        live.pop(slot, None)
        if nbytes is not None:
            live[slot] = pool.allocate(nbytes)


def stripe(buf, first, step=2 * MIB):
    """Writes a different number every `step` bytes, and returns a function that checks them."""
    cells = [buf[start : start + 4].view("uint32") for start in range(0, buf.nbytes - 3, step)]
    for number, cell in enumerate(cells, first):
        cell.fill(number)
    return lambda: [cell.to_host()[0] - first for cell in cells] == list(range(len(cells)))


class TestScatteredMemory:
    def test_every_other_buffer_of_a_full_pool_makes_room_for_a_large_one(self):
        with cm.MemPool(max_size="4GiB") as pool:
            buffers = [pool.allocate(16 * MIB) for _ in range(256)]
            del buffers[::2]
            addresses = [buf.ptr for buf in buffers]
            checks = [stripe(buf, n * 10, 8 * MIB) for n, buf in enumerate(buffers)]
            large = pool.allocate(int(1.9 * GIB))
            checks.append(stripe(large, 10_000, 8 * MIB))
            assert all(intact() for intact in checks)
            assert [buf.ptr for buf in buffers] == addresses
            assert pool.stats().reserved_high <= 4 * GIB
            pool._audit()

    def test_holes_are_used_before_the_pool_grows_and_hold_every_byte(self, pool):
        buffers = [cm.DeviceBuffer.full(4 * MIB, 1, "uint8", pool=pool) for _ in range(8)]
        del buffers[::2]
        data = np.arange(14 * MIB // 4, dtype="uint32")
        assert np.array_equal(cm.DeviceBuffer.from_host(data, pool=pool).to_host(), data)
        assert all((buf.to_host() == 1).all() for buf in buffers)
        assert pool.stats().reserved_high == 32 * MIB

    def test_the_larger_pages_of_a_very_large_pool_move_too(self):
        with cm.MemPool() as pool, pool.allocate(8 * GIB):
            buffers = [pool.allocate(40 * MIB) for _ in range(16)]
            del buffers[::2]
            reserved = pool.stats().reserved_current
            buffers.append(pool.allocate(200 * MIB))
            checks = [stripe(buf, n * 100) for n, buf in enumerate(buffers)]
            assert all(intact() for intact in checks)
            assert pool.stats().reserved_high == reserved <= 8 * GIB + 656 * MIB
            pool._audit()

    def test_holes_left_by_several_streams_add_up(self, pool):
        pool.max_size = 256 * MIB
        streams = [cm.Stream() for _ in range(3)]
        buffers = [pool.allocate(16 * MIB, streams[n % 3]) for n in range(16)]
        checks = [stripe(buf, 100 * n) for n, buf in enumerate(buffers)]
        del buffers[::2], checks[::2]
        checks.append(stripe(pool.allocate(128 * MIB, cm.Stream()), 5000))
        assert all(intact() for intact in checks)

    def test_memory_that_moved_serves_small_blocks_again(self, pool):
        pool.max_size = 64 * MIB
        buffers = [pool.allocate(8 * MIB) for _ in range(8)]
        del buffers[::2]
        stripe(pool.allocate(32 * MIB, cm.Stream()), 0)
        checks = [stripe(pool.allocate(MIB), 100 * n) for n in range(32)]
        assert all(intact() for intact in checks)

    def test_trimming_spares_memory_that_moved(self, pool):
        buffers = [pool.allocate(8 * MIB) for _ in range(8)]
        del buffers[::2]
        intact = stripe(pool.allocate(32 * MIB), 0)
        buffers.clear()
        pool.trim_to(0)
        assert pool.stats().reserved_current == 32 * MIB
        assert intact()
        del intact
        pool.trim_to(0)
        assert (pool.stats().reserved_current, pool.stats().address_space) == (0, 0)

    def test_an_array_that_keeps_growing_needs_room_for_two_copies_only(self):
        with cm.MemPool() as pool:
            for size in range(16 * MIB, 512 * MIB, 16 * MIB + 12345):
                array = pool.allocate(size)
            assert pool.stats().reserved_high <= 2 * array.nbytes + 16 * MIB


class TestFootprint:
    @pytest.mark.parametrize("name", ["llm_train", "llm_generate", "cupy_analytics"])
    def test_of_a_real_program(self, name):
        with cm.MemPool() as pool:
            replay(pool, recorded(name))
            assert pool.stats().reserved_high <= 1.04 * pool.stats().used_high

    @pytest.mark.parametrize("seed", range(2))
    def test_of_random_sizes_and_lifetimes(self, seed):
        with cm.MemPool() as pool:
            replay(pool, program(seed, 500, 256 * MIB))
            assert pool.stats().reserved_high <= 1.1 * pool.stats().used_high

    def test_slabs_that_fit_nothing_any_more_do_not_pile_up(self):
        with cm.MemPool(backing="slabs") as pool:
            for size in range(8 * MIB, 400 * MIB, 8 * MIB):
                pool.allocate(size)
            assert pool.stats().reserved_high <= 5 * pool.stats().used_high


@pytest.mark.sim
@pytest.mark.parametrize(("max_size", "pages"), [(None, 5), ("64MiB", 17)])
def test_a_pool_that_keeps_being_emptied_maps_fewer_pages_unless_its_limit_is_tight(
    max_size, pages
):
    with cm.MemPool(max_size=max_size) as pool:
        for _ in range(20):
            before = cm.testing.calls().get("cuMemCreate", 0)
            with pool.allocate(34 * MIB):
                assert pool.stats().reserved_current == 34 * MIB
            pool.trim_to(0)
        assert cm.testing.calls()["cuMemCreate"] - before == pages


class TestLongRuns:
    @pytest.mark.sim
    @pytest.mark.parametrize("backing", ["pages", "slabs"])
    @pytest.mark.parametrize("name", ["random", "cupy_analytics"])
    def test_a_program_that_repeats_itself_settles(self, backing, name):
        steps = program(0, 300) if name == "random" else recorded(name)
        with cm.MemPool(backing=backing) as pool:
            for _ in range(10):
                replay(pool, steps)
                cm.Device().synchronize()
            before = cm.testing.calls()
            replay(pool, steps)
            assert cm.testing.calls() == before

    def test_a_hundred_repeats_hold_no_more_than_ten(self):
        steps, held = program(1, 100), []
        with cm.MemPool() as pool:
            for _ in range(100):
                replay(pool, steps)
                held.append((pool.stats().reserved_current, pool.stats().address_space))
        assert held[99] == held[9]

    @pytest.mark.sim  # a GPU would take a minute over the mappings
    def test_a_program_that_never_repeats_stays_within_bounds(self):
        steps = program(2, 30_000, 512 * MIB)
        with cm.MemPool() as pool:
            replay(pool, steps)
            stats = pool.stats()
            assert cm.testing.handles()["mappings"] < 100_000
            pool._audit()
        assert stats.address_space <= 1024 * GIB < sum(nbytes for _, nbytes in steps) / 4
        assert stats.reserved_high <= 1.1 * stats.used_high

    @pytest.mark.sim
    def test_trimming_between_allocations_does_not_use_up_the_addresses(self):
        pinned_down = []
        with cm.MemPool() as pool:
            for n in range(40):  # each fits in none of the gaps that the earlier ones left
                large = pool.allocate(5 * GIB + n * 64 * MIB)
                pinned_down.append(pool.allocate(16 * MIB))
                del large
                pool.trim_to(0)
            assert pool.stats().reserved_current <= 2 * len(pinned_down) * 16 * MIB
            pool._audit()

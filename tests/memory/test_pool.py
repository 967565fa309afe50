"""What every MemPool does, whatever its backing: handing out, counting, limits and giving back."""

import itertools
import pickle

import numpy as np
import pytest
from support import GIB, MIB, run_script

import cudamem as cm

PAGE_TABLES = 16 * MIB  # by which the driver's free count may move on its own account
DRIVER_STEP = 32 * MIB  # in which the driver's pools reserve

ours_only = pytest.mark.parametrize("backing", ["pages", "slabs"])


@pytest.fixture(params=["pages", "slabs", "driver"])
def backing(request):
    return request.param


def new_pool(backing, **options):
    if backing == "driver":
        return cm.DriverMemPool(**options)
    return cm.MemPool(backing=backing, **options)


def stepped(backing, nbytes):
    """What a pool reserves in order to hold `nbytes`, or is left with when it keeps that many."""
    return -(-nbytes // DRIVER_STEP) * DRIVER_STEP if backing == "driver" else nbytes


@pytest.fixture
def pool(backing):
    with new_pool(backing) as made:
        made._audit(always=True)
        yield made
        made._audit()


def marked(buf, value):
    buf[:1].memset(value)
    buf[-1:].memset(value)
    return buf


def marks(buf):
    return {*buf[:1].to_host().tolist(), *buf[-1:].to_host().tolist()}


def reserved(pool):
    return pool.stats().reserved_current


def driver_free():
    cm.Device().synchronize()
    return cm.Device().memory_info()[0]


class TestAllocating:
    def test_blocks_are_aligned_apart_and_usable_to_the_last_byte(self, pool, backing):
        sizes = [1, 255, 256, 257, 4097, MIB - 1, 2 * MIB, 2 * MIB + 1, 33 * MIB + 5] * 2
        buffers = [marked(pool.allocate(size), n) for n, size in enumerate(sizes)]
        assert [(buf.shape, buf.dtype) for buf in buffers] == [((n,), np.uint8) for n in sizes]
        assert all(buf.ptr % 256 == 0 and buf.pool is pool for buf in buffers)
        spans = sorted((buf.ptr, buf.ptr + buf.nbytes) for buf in buffers)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert [marks(buf) for buf in buffers] == [{n} for n in range(len(sizes))]
        assert pool.backing == backing

    def test_nothing_costs_nothing(self, pool):
        pool.max_size = 0
        assert (pool.allocate(0).ptr, reserved(pool)) == (0, 0)

    def test_sizes_are_integers_or_text(self, pool):
        assert [pool.allocate(size).nbytes for size in ("1 KiB", np.int16(7))] == [1024, 7]

    @pytest.mark.parametrize("size", [-1, 2**63, 2**64 + 8, "lots", 1.0, None, (2, 3)])
    def test_a_bad_size(self, pool, size):
        with pytest.raises((TypeError, ValueError, OverflowError)):
            pool.allocate(size)
        assert pool.stats().total_allocations == 0

    def test_freed_neighbours_merge_and_split_again(self, pool):
        pool.allocate(32 * MIB).close()
        parts = [pool.allocate(MIB) for _ in range(32)]
        for part in parts[::2] + parts[1::2]:
            part.close()
        pool.allocate(32 * MIB).close()
        assert pool.stats().reserved_high == 32 * MIB

    @ours_only
    def test_a_small_pool_starts_small(self, pool):
        buffers = [pool.allocate(1000) for _ in range(100)]
        assert len(buffers) * 1000 <= reserved(pool) <= 4 * MIB

    def test_initial_size_is_reserved_and_is_not_use(self, backing):
        with new_pool(backing, initial_size="30MiB") as pool:
            stats = pool.stats()
            assert (stats.used_high, stats.total_allocations, stats.by_owner) == (0, 0, {})
            assert 30 * MIB <= stats.reserved_current <= 40 * MIB
            pool.allocate(30 * MIB, cm.Stream()).close()
            assert reserved(pool) == stats.reserved_current

    @pytest.mark.parametrize(
        "options",
        [
            {"backing": "heap"},
            {"backing": None},
            {"max_size": -1},
            {"initial_size": "some"},
            {"release_threshold": 0.5},
            {"initial_size": 2 * MIB, "max_size": MIB},
        ],
    )
    @pytest.mark.parametrize("kind", ["MemPool", "DriverMemPool"])
    def test_a_bad_option_is_named(self, kind, options):
        errors = (TypeError, ValueError, cm.NotSupportedError)
        with pytest.raises(errors, match=next(iter(options))):
            getattr(cm, kind)(**options)

    @pytest.mark.sim
    @ours_only
    def test_the_warm_path_makes_no_driver_call(self, backing):
        # In a new process, since allocations look for resets once any test has imported Numba.
        run_script(f"""
            pool = cm.MemPool(backing="{backing}", initial_size="8MiB")
            cm.DeviceBuffer(2**20).close()
            before = cm.testing.calls()
            for size in (1, 1000, 2**20):
                pair = pool.allocate(size), cm.DeviceBuffer((size, 1), "float32", pool=pool)
                del pair
                cm.DeviceBuffer(size)
            assert cm.testing.calls() == before
        """)


class TestStatistics:
    def test_count_what_was_asked_for(self, pool):
        first, second = pool.allocate(1001), pool.allocate(5 * MIB)
        view = second[10:20]
        del second
        assert (pool.stats().used_current, pool.stats().allocations) == (5 * MIB + 1001, 2)
        del view
        stats = pool.stats()
        assert (stats.used_current, stats.used_high) == (first.nbytes, 5 * MIB + 1001)
        assert (stats.allocations, stats.total_allocations) == (1, 2)
        assert stats.reserved_high == stats.reserved_current == stats.cached + 1001

    def test_peaks_restart_from_the_present(self, pool):
        with pool.allocate(100):
            pool.allocate(64 * MIB).close()
            pool.trim_to(0)
            pool.reset_used_high()
            assert pool.stats().used_high == 100
            assert pool.stats().reserved_high >= 64 * MIB
            pool.reset_reserved_high()
            assert pool.stats().reserved_high == reserved(pool) < 64 * MIB

    def test_owners_come_largest_first_and_add_up(self, pool):
        sizes = [("cache", 10), ("weights", 700), ("cache", 20), (None, 1)]
        buffers = [pool.allocate(size, owner=owner) for owner, size in sizes]
        by_owner = pool.stats().by_owner
        assert list(by_owner.items())[:2] == [("weights", 700), ("cache", 30)]
        assert sum(by_owner.values()) == 731
        buffers.clear()
        assert pool.stats().by_owner == {}

    @pytest.mark.parametrize("owner", ["", "a,b", "a\n", "x" * 1000, 7])
    def test_a_bad_owner(self, pool, owner):
        with pytest.raises((TypeError, ValueError), match="owner"):
            pool.allocate(1, owner=owner)

    def test_are_told_to_people(self, pool, backing):
        pool.max_size = "1GiB"
        with pool.allocate(3 * MIB, owner="weights"):
            lines = [" ".join(line.split()) for line in pool.report().splitlines()]
            assert "3.00 MiB used" in repr(pool)
        assert backing in lines[0]
        assert {"used 3.00 MiB 3.00 MiB", "weights 3.00 MiB", "limit 1.00 GiB"} <= set(lines)


class TestLimit:
    def test_the_cache_is_no_obstacle_and_a_refusal_does_no_harm(self, pool, backing):
        pool.max_size = "100MiB"
        pool.allocate(60 * MIB).close()
        assert marks(marked(pool.allocate(90 * MIB), 1)) == {1}
        with pytest.raises(MemoryError):
            pool.allocate(110 * MIB)
        assert marks(marked(pool.allocate(100 * MIB), 2)) == {2}
        assert pool.max_size == 100 * MIB
        assert pool.stats().reserved_high == stepped(backing, 100 * MIB)

    @pytest.mark.parametrize("limit", [1024, MIB, 3 * MIB, 5_000_192, 1000, 500_000_000])
    def test_one_buffer_can_have_all_of_an_odd_limit(self, pool, backing, limit):
        pool.max_size = limit
        size = limit // 512 * 512
        assert marks(marked(pool.allocate(size), 3)) == {3}
        assert pool.stats().reserved_high <= stepped(backing, limit)

    def test_small_buffers_can_have_all_of_an_odd_limit(self, pool):
        pool.max_size = 5 * MIB
        buffers = [pool.allocate(MIB // 4) for _ in range(20)]
        with pytest.raises(cm.OutOfMemoryError):
            pool.allocate(1)
        assert pool.stats().allocations == len(buffers)

    def test_can_change_under_live_buffers(self, pool, backing):
        kept = marked(pool.allocate(32 * MIB), 4)
        pool.allocate(64 * MIB).close()
        pool.max_size = 16 * MIB
        assert reserved(pool) == 32 * MIB
        with pytest.raises(cm.OutOfMemoryError):
            pool.allocate(1)
        assert marks(kept) == {4}
        kept.close()
        cm.Device().synchronize()
        assert reserved(pool) <= stepped(backing, 16 * MIB)
        pool.max_size = None
        assert pool.allocate(64 * MIB).nbytes == 64 * MIB

    def test_a_bad_one_leaves_the_old(self, pool):
        pool.max_size = GIB
        with pytest.raises(ValueError, match="max_size"):
            pool.max_size = "a lot"
        assert pool.max_size == GIB

    @ours_only
    def test_covers_both_kinds_and_each_makes_room_for_the_other(self, pool):
        pool.max_size = 64 * MIB
        kept = [marked(pool.allocate(8 * MIB, backing=kind), 5) for kind in ("pages", "slabs")]
        for kind in ("pages", "slabs") * 2:
            with marked(pool.allocate(48 * MIB, backing=kind), 6):
                assert pool.stats().used_current == 64 * MIB
        assert pool.stats().reserved_high == 64 * MIB
        assert [marks(buf) for buf in kept] == [{5}, {5}]


class TestGivingBack:
    def test_the_cache_is_kept_unless_asked(self, pool):
        marked(pool.allocate(64 * MIB), 1)
        cm.Device().synchronize()
        assert (pool.release_threshold, pool.max_size, reserved(pool)) == (None, None, 64 * MIB)

    def test_trimming_works_around_live_blocks_and_the_driver_sees_it(self, pool):
        buffers = [marked(pool.allocate(32 * MIB), n) for n in range(8)]
        before = driver_free()
        del buffers[::2]
        pool.trim_to()
        assert reserved(pool) == 128 * MIB
        assert abs(driver_free() - before - 128 * MIB) <= PAGE_TABLES
        buffers += [marked(pool.allocate(48 * MIB), 9)]
        assert [marks(buf) for buf in buffers] == [{1}, {3}, {5}, {7}, {9}]

    def test_trimming_keeps_at_least_what_it_is_told_to(self, pool, backing):
        [pool.allocate(16 * MIB) for _ in range(8)]
        pool.trim_to(GIB)
        assert reserved(pool) == 128 * MIB
        pool.trim_to("41MiB")
        assert 41 * MIB <= reserved(pool) <= stepped(backing, 57 * MIB - 1)

    @pytest.mark.parametrize("threshold", [0, 32 * MIB])
    def test_above_the_threshold_memory_goes_back_by_the_next_synchronise(self, pool, threshold):
        pool.release_threshold = threshold
        stream = cm.Stream()
        [marked(pool.allocate(16 * MIB, stream), 1) for _ in range(8)]
        cm.Device().synchronize()
        assert reserved(pool) == pool.release_threshold == threshold

    def test_lowering_the_threshold_acts_at_once(self, pool, backing):
        [pool.allocate(16 * MIB) for _ in range(8)]
        pool.release_threshold = "40MiB"
        assert 16 * MIB < reserved(pool) <= stepped(backing, 40 * MIB)

    @pytest.mark.parametrize("how", ["close", "drop"])
    def test_the_drivers_free_count_returns_to_where_it_began(self, backing, how):
        before, pool = driver_free(), new_pool(backing)
        buffers = [marked(pool.allocate(n * 7 * MIB + n), n) for n in range(1, 12)]
        del buffers[::2]
        buffers.append(pool.allocate(150 * MIB + 3))
        assert before - driver_free() >= 350 * MIB
        buffers.clear()
        if how == "close":
            pool.close()
        else:
            del pool
        assert abs(driver_free() - before) <= PAGE_TABLES

    def test_live_buffers_outlast_close_and_follow_when_freed(self, pool):
        buf = marked(pool.allocate(64 * MIB), 7)
        pool.close()
        assert marks(buf) == marks(buf[-1:].copy()) == {7}
        before = driver_free()
        buf.close()
        assert abs(driver_free() - before - 64 * MIB) <= PAGE_TABLES

    def test_a_closed_pool_refuses_everything(self, pool):
        pool.close()
        pool.close()
        assert "closed" in repr(pool)
        kind = type(pool)
        for use in (
            *(kind.stats, kind.report, kind.trim_to, kind.sleep, kind.wake, kind.reset_used_high),
            *(kind.__enter__, cm.set_pool, lambda p: p.allocate(1), lambda p: p.access(0)),
            *(lambda p: p.max_size, lambda p: setattr(p, "max_size", 1), lambda p: p.record("x")),
            lambda p: cm.DeviceBuffer(1, pool=p),
        ):
            with pytest.raises(ValueError, match="closed"):
                use(pool)

    def test_a_pool_refuses_to_be_pickled(self, pool):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(pool)


class TestTheDefaultPool:
    def test_can_be_replaced_and_is_made_anew_once_closed(self, pool):
        former, old = cm.get_pool(), marked(cm.DeviceBuffer(8), 1)
        try:
            cm.set_pool(pool)
            assert cm.DeviceBuffer(1).pool is cm.get_pool(cm.Device(0)) is pool
            assert (old.pool, marks(old)) == (former, {1})
            pool.close()
            assert cm.DeviceBuffer(1).pool is cm.get_pool() is not pool
        finally:
            cm.set_pool(former)

    def test_must_be_a_pool(self):
        for wrong in (None, cm.pinned_pool()):
            with pytest.raises(TypeError):
                cm.set_pool(wrong)

    def test_reads_the_environment(self):
        script = """
            for pool in (cm.get_pool(), cm.MemPool()):
                print(pool.max_size, pool.backing, pool.debug)
        """
        env = {"CUDAMEM_MAX_SIZE": "500 mb", "CUDAMEM_BACKING": " Slabs", "CUDAMEM_DEBUG": "true"}
        assert run_script(script, **env) == "500000000 slabs True\nNone pages False\n"

    def test_a_bad_variable_is_named_and_an_empty_one_is_unset(self):
        script = """
            import os, pytest
            for name in ("CUDAMEM_MAX_SIZE", "CUDAMEM_BACKING", "CUDAMEM_DEBUG"):
                os.environ[name] = "plenty"
                with pytest.raises(ValueError, match=f"{name}.*plenty"):
                    cm.DeviceBuffer(1)
                os.environ[name] = ""
            print(cm.DeviceBuffer(1).pool.max_size)
        """
        assert run_script(script) == "None\n"

    @pytest.mark.sim
    def test_falls_back_to_slabs_without_virtual_memory(self):
        output = run_script(
            """
            assert cm.get_pool().backing == cm.MemPool().backing == "slabs"
            assert cm.DeviceBuffer.full(2, 7, "int32").to_host().tolist() == [7, 7]
            try:
                cm.MemPool(backing="pages")
            except cm.NotSupportedError as error:
                print(error)
            """,
            CUDAMEM_SIM_VMM=0,
        )
        assert "virtual memory" in output


def test_a_pool_that_was_never_made_has_no_report():
    with pytest.raises(ValueError, match="closed"):
        cm.MemPool.__new__(cm.MemPool).report()

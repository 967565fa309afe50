"""MemPool(debug=True): poison, guards, and where each buffer was made."""

import gc
import sys

import numpy as np
import pytest
from support import MIB, random_bytes, rawcuda

import cudamem as cm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["pages", "slabs"])
def pool(request):
    with cm.MemPool(backing=request.param, debug=True) as made:
        made._audit(always=True)
        yield made
        made._audit()


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def stray_write(buf, offset, nbytes=1):
    rawcuda.driver().memset(buf.ptr + offset, 0, nbytes, buf.stream.handle)


def freed(buf):
    """Frees a buffer, and gives the pool its chance to look at it."""
    buf.close()
    cm.Device().synchronize()


class TestPoison:
    def test_new_and_freed_memory_each_have_their_own_pattern(self, pool):
        with pool.allocate(1):  # keeps the page
            buf = pool.allocate(1000)
            address, (new,) = buf.ptr, set(buf.to_host().tolist())
            buf.memset(1)
            freed(buf)
            (old,) = set(rawcuda.driver().download(address, 1000))
        assert len({new, old, 0, 1}) == 4

    def test_reused_memory_is_poisoned_again_whichever_stream_looks(self, pool):
        fresh = pool.allocate(1000).to_host()
        for stream in (None, cm.Stream(), cm.Stream()):
            cm.DeviceBuffer.zeros(1000, pool=pool, stream=stream)
            assert np.array_equal(pool.allocate(1000, stream).to_host(stream=cm.Stream()), fresh)

    def test_poison_comes_after_the_last_read_and_freeing_does_not_wait(self, pool):
        stream, result = cm.Stream(), cm.DeviceBuffer(1000)
        buf = cm.DeviceBuffer.full(1000, 5, "uint8", pool=pool)
        with cm.testing.hold(stream):
            result.copy_from_async(buf, stream)
            del buf
        assert (result.to_host() == 5).all()


class TestGuards:
    @pytest.mark.parametrize("nbytes", [1, 255, 256, 2 * MIB, 2 * MIB + 1])
    def test_a_correct_program_sees_no_difference(self, pool, nbytes):
        data = random_bytes(nbytes)
        buf = cm.DeviceBuffer.from_host(data, pool=pool)
        pool.check()
        assert buf.ptr % 256 == 0
        assert np.array_equal(buf.copy().to_host(), data)
        freed(buf)
        assert pool.stats().allocations == 0

    def test_statistics_count_what_was_asked_for(self, pool):
        with pool.allocate(1000, owner="weights"):
            assert (pool.stats().used_current, pool.stats().by_owner) == (1000, {"weights": 1000})

    @pytest.mark.parametrize(
        ("offset", "where"),
        [
            (-1, "1 bytes? before the start"),
            (-100, "100 bytes before the start"),
            (1001, "1 bytes? past the end"),
            (1100, "100 bytes past the end"),
        ],
    )
    def test_a_stray_write_is_found_by_check_and_at_the_free(self, pool, offset, where):
        buf, line = pool.allocate(1001, cm.Stream()), here()
        stray_write(buf, offset)
        with pytest.raises(RuntimeError, match=where) as caught:
            pool.check()
        assert line in str(caught.value)
        with pytest.warns(RuntimeWarning, match=where):
            freed(buf)
        pool.check()

    def test_only_the_guilty_buffer_is_named(self, pool):
        buffers = [pool.allocate(256) for _ in range(3)]
        stray_write(buffers[1], 250, 10)
        addresses = [hex(buf.ptr) for buf in buffers]
        with pytest.warns(RuntimeWarning) as warned:
            for buf in buffers:
                freed(buf)
        (warning,) = warned
        assert [address in str(warning.message) for address in addresses] == [False, True, False]

    @pytest.mark.parametrize("keep", [True, False])
    def test_sleeping_raises_no_false_alarm_and_the_guards_still_work(self, keep):
        with cm.MemPool(debug=True) as pool:
            buf, dropped = pool.allocate(100), pool.allocate(100)
            pool.sleep(keep)
            del dropped
            pool.check()
            pool.wake()
            pool.check()
            stray_write(buf, 100)
            with pytest.warns(RuntimeWarning, match="past the end"):
                freed(buf)

    def test_freed_memory_is_still_there_for_the_next_at_the_limit(self, pool):
        pool.max_size = 8 * MIB
        for stream in (None, cm.Stream(), None):
            pool.allocate(7 * MIB, stream)[:4].zero()
        assert pool.stats().total_allocations == 3

    def test_a_debug_pool_in_a_cycle_still_checks_guards(self, cuda):
        box = [cm.MemPool(debug=True)]
        box += [box[0].allocate(8), box]
        cuda.memset(box[1].ptr + 8, 0, 1, rawcuda.LEGACY_STREAM)
        del box
        with pytest.warns(RuntimeWarning, match="past the end"):
            gc.collect()
            cm.Device().synchronize()


class TestOrigins:
    def test_each_live_buffer_has_the_line_that_made_it(self, pool):
        made = [
            (pool.allocate(10), here()),
            (cm.DeviceBuffer(20, pool=pool), here()),
            (cm.DeviceBuffer.from_host(bytes(30), pool=pool), here()),
        ]
        made.append((made[0][0].copy(), here()))
        expected = [(buf.ptr, buf.nbytes, line) for buf, line in made]
        assert sorted(pool.live_buffers()) == sorted(expected)
        assert all(line in pool.report() for _, line in made)
        made.clear()
        cm.Device().synchronize()
        assert pool.live_buffers() == []

    def test_a_plain_pool_says_that_it_does_not_know(self):
        for ask in (cm.MemPool.live_buffers, cm.MemPool.check):
            with pytest.raises(ValueError, match="debug=True"):
                ask(cm.MemPool())

"""What a DriverMemPool adds to a MemPool, and what it cannot do. The rest is in test_pool.py."""

import csv
import ctypes
import os
import weakref

import numpy as np
import pytest
from support import GIB, MIB, run_script
from support.buffers import settle, values
from support.driver_table import during

import cudamem as cm
from cudamem.adapters.client import client

POLICIES = [name for name in cm.PoolAttribute if name.name.startswith("REUSE")]


@pytest.fixture
def pool():
    with cm.DriverMemPool() as made:
        yield made
        made._audit()


def destroyed():
    return cm.testing.calls().get("cuMemPoolDestroy", 0)


class TestMaking:
    def test_buffers_come_from_the_drivers_pool(self, pool):
        buf = cm.DeviceBuffer.full(MIB, 7, "int32", pool=pool)
        assert isinstance(pool, cm.MemPool) and buf.copy().pool is pool
        assert (pool.location, pool.handle_type) == (cm.Location.device(0), cm.HandleType.NONE)
        assert values(buf) == {7}
        assert pool.attribute("used_mem_current") == 4 * MIB
        assert "DriverMemPool" in repr(pool)

    def test_a_shareable_pool_can_be_exported(self, cuda):
        with cm.DriverMemPool(handle_type="posix_file_descriptor", max_size=MIB) as pool:
            assert pool.handle_type is cm.HandleType.POSIX_FILE_DESCRIPTOR
            descriptor = ctypes.c_int(-1)
            cuda.call(
                "cuMemPoolExportToShareableHandle", ctypes.byref(descriptor), pool.handle, 1, 0
            )
            assert descriptor.value >= 0
            os.close(descriptor.value)

    @pytest.mark.parametrize("location", [cm.Location.host(), cm.Location.numa(0)], ids=str)
    def test_a_pool_of_host_memory_serves_the_device(self, location):
        if location.kind == "host" and cm.driver_version() < 13000:
            pytest.skip("needs a driver for CUDA 13")
        with cm.DriverMemPool(location=location, max_size="32MiB") as pool:
            buf = cm.DeviceBuffer.from_host(np.arange(1000), pool=pool)
            buf[:500].zero()
            assert buf.to_host().sum() == sum(range(500, 1000))
            assert ctypes.c_int64.from_address(buf[-1:].ptr).value == 999
            assert (pool.location, pool.access(0)) == (location, cm.Access.READ_WRITE)
            with pytest.raises(cm.OutOfMemoryError, match="of host memory(?s:.*)pool's max_size"):
                pool.allocate(32 * MIB)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"location": cm.Location.numa_current()}, "Location.numa"),
            ({"location": "gpu"}, "location"),
            ({"location": 2**32}, "no device"),
            ({"handle_type": "pipe"}, "HandleType"),
            ({"usage": -1}, "usage"),
            ({"usage": 1 << 16}, "usage"),
            ({"usage": "decompress"}, "usage"),
        ],
    )
    def test_a_bad_option(self, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            cm.DriverMemPool(**options)

    @pytest.mark.sim
    def test_the_driver_judges_the_usage(self):
        with pytest.raises(cm.NotSupportedError, match="getting a pool"):
            cm.DriverMemPool(usage=2)

    def test_what_needs_our_own_pages_is_refused(self, pool):
        for use in (
            *(pool.sleep, pool.check, pool.live_buffers),
            lambda: pool.allocate(1, backing="slabs"),
            lambda: cm.DriverMemPool(debug=True),
            lambda: cm.install(pool=pool),
        ):
            with pytest.raises(cm.NotSupportedError, match="DriverMemPool.*use a MemPool"):
                use()
        pool.wake()
        assert not (pool.asleep or pool.debug)

    def test_half_made_and_twice_made_objects_raise(self, pool):
        with pytest.raises(TypeError, match="already"):
            pool.__init__()
        blank, mixed = (cm.DriverMemPool.__new__(cm.DriverMemPool) for _ in range(2))
        with pytest.raises(ValueError, match="closed"):
            cm.MemPool.__init__(mixed)
        for odd in (blank, mixed):
            for use in (odd.stats, lambda odd=odd: odd.allocate(1), lambda odd=odd: odd.handle):
                with pytest.raises(ValueError, match="closed"):
                    use()
            odd.close()

    @pytest.mark.sim
    def test_older_drivers_keep_the_limit_and_say_what_they_lack(self):
        script = """
            import pytest
            pool = cm.DriverMemPool(max_size="3MiB")
            for _ in range(8):
                pool.allocate(2 << 20).__cuda_array_interface__
            pytest.raises(cm.OutOfMemoryError, pool.allocate, 4 << 20)
            for options in ({"location": "host"}, {"location": cm.Location.numa(0)}, {"usage": 2}):
                pytest.raises(cm.NotSupportedError, cm.DriverMemPool, **options).match("CUDA 1")
            pool.trim_to()
            print(pool.stats().reserved_current, cm.testing.races())
        """
        assert run_script(script, CUDAMEM_SIM_VERSION=12000) == "0 []\n"

    @pytest.mark.sim
    def test_on_a_second_device(self):
        script = """
            import pytest
            pool = cm.DriverMemPool(location=1)
            assert cm.DeviceBuffer.zeros(4, pool=pool).device == pool.device == cm.Device(1)
            pytest.raises(ValueError, cm.DriverMemPool, 0, location=1)
            pytest.raises(ValueError, cm.DriverMemPool.borrow, pool.handle).match("device=")
            pytest.raises(ValueError, pool.set_access, 1, "none")
            for access in ("read_write", "none"):
                pool.set_access(0, access)
                print(pool.access(0).name)
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2).split() == ["READ_WRITE", "NONE"]


class TestAttributes:
    @pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.name)
    def test_each_reuse_policy_is_set_alone(self, pool, policy):
        pool.set_attribute(policy.name.lower(), False)
        assert [pool.attribute(other) for other in POLICIES] == [p != policy for p in POLICIES]
        pool.set_attribute(policy, True)
        assert pool.attribute(policy) is True

    def test_the_release_threshold_is_the_drivers(self, pool):
        everything = pool.attribute("release_threshold")
        assert (everything, pool.release_threshold) == (2**64 - 1, None)
        pool.set_attribute("release_threshold", "64MiB")
        assert pool.attribute("release_threshold") == pool.release_threshold == 64 * MIB
        pool.set_attribute("release_threshold", everything)
        assert pool.release_threshold is None

    def test_the_counters_and_their_resets(self, pool):
        def counters(kind):
            return [pool.attribute(f"{kind}_mem_{when}") for when in ("current", "high")]

        kept = pool.allocate(32 * MIB)
        pool.allocate(64 * MIB).close()
        settle()
        pool.trim_to()
        assert counters("used") == counters("reserved") == [kept.nbytes, 96 * MIB]
        pool.set_attribute("used_mem_high", 0)
        pool.set_attribute("reserved_mem_high", 0)
        assert max(*counters("used"), *counters("reserved")) == 32 * MIB
        assert pool.stats().used_high == pool.stats().reserved_high == 32 * MIB

    @pytest.mark.parametrize(
        ("name", "value", "message"),
        [
            ("used_mem_current", 0, "read-only"),
            ("reserved_mem_current", 0, "read-only"),
            ("used_mem_high", 1, "only be reset"),
            ("reuse_allow_opportunistic", 2, "True or False"),
            ("reuse_allow_opportunistic", None, "integer"),
            ("release_threshold", -1, "release_threshold"),
            ("colour", 1, "PoolAttribute"),
        ],
    )
    def test_a_bad_setting(self, pool, name, value, message):
        with pytest.raises((TypeError, ValueError), match=message):
            pool.set_attribute(name, value)


class TestLimit:
    def test_holds_to_the_byte_and_the_error_helps(self):
        with cm.DriverMemPool(max_size=1000) as pool, pool.allocate(600, owner="weights"):
            with pytest.raises(cm.OutOfMemoryError, match="(?s)weights 600 B.*max_size"):
                pool.allocate(401)
            assert pool.allocate(400).nbytes == 400

    def test_cannot_rise_above_the_drivers(self):
        with cm.DriverMemPool(max_size="40MiB") as pool:
            pool.max_size = 64 * MIB
            for size in (65 * MIB, None):
                with pytest.raises(cm.NotSupportedError, match="64.00 MiB"):
                    pool.max_size = size
            assert pool.allocate(64 * MIB).nbytes == pool.max_size

    def test_garbage_is_collected_before_giving_up(self):
        with cm.DriverMemPool(max_size=MIB) as pool:
            cycle = [pool.allocate(MIB)]
            cycle.append(cycle)
            del cycle
            assert pool.allocate(MIB).nbytes == MIB

    def test_more_than_the_device_has(self, pool):
        with pytest.raises(cm.OutOfMemoryError, match="The device has"):
            pool.allocate(cm.Device().total_memory + GIB)

    @pytest.mark.sim
    def test_pools_of_both_kinds_make_room_for_each_other(self):
        script = """
            pools = [cm.DriverMemPool(), cm.MemPool(), cm.DriverMemPool()]
            for pool in pools + pools[:1]:
                buf = pool.allocate("160MiB", cm.Stream())
                buf[:1].zero()
                buf.__cuda_array_interface__
                del buf
            cm.DeviceBuffer.unpooled(160 << 20)
            print([pool.stats().reserved_current for pool in pools])
        """
        assert run_script(script, CUDAMEM_SIM_MEMORY="256MiB") == "[0, 0, 0]\n"


class TestOwnership:
    def test_the_devices_default_pool_is_shared_and_never_destroyed(self):
        pool = cm.DriverMemPool.default()
        handle, threshold = pool.handle, pool.release_threshold
        assert cm.DriverMemPool.default(0) is pool
        buf = cm.DeviceBuffer.full(4, 3, pool=pool)
        pool.close()
        with cm.DriverMemPool.default() as again:
            assert (again.handle, again.release_threshold) == (handle, threshold)
            assert values(buf) == values(cm.DeviceBuffer.full(4, 3, pool=again)) == {3}

    def test_a_borrowed_pool_keeps_its_owner_until_the_last_buffer(self):
        owner = cm.DriverMemPool()
        alive = weakref.ref(owner)
        with cm.DriverMemPool.borrow(owner.handle, owner) as pool:
            buf = pool.allocate(MIB)
            assert owner.attribute("used_mem_current") == MIB
            assert (pool.handle, pool.location) == (owner.handle, None)
        del owner
        assert alive().allocate(8).nbytes == 8
        buf.close()
        settle()
        assert alive() is None

    @pytest.mark.parametrize("ending", ["close", "drop"])
    @pytest.mark.parametrize("streams", [1, 2])
    def test_a_borrowed_pool_keeps_its_owner_while_a_free_waits(self, ending, streams):
        owner, stream = cm.DriverMemPool(), cm.Stream()
        pool, alive = cm.DriverMemPool.borrow(owner.handle, owner), weakref.ref(owner)
        buf = pool.allocate(8, stream if streams == 1 else None)
        with cm.testing.hold(stream):
            buf.zero(stream)
            buf.close()
            if ending == "close":
                pool.close()
            del owner, buf, pool
            assert alive() is not None
        settle()
        assert alive() is None

    @pytest.mark.parametrize("handle", [0, 7, -1, None, "pool"])
    def test_a_bad_handle(self, handle):
        with pytest.raises((TypeError, ValueError), match="handle"):
            cm.DriverMemPool.borrow(handle)

    @pytest.mark.sim
    def test_is_destroyed_once_after_its_last_block_is_back(self):
        settle()
        pool, stream, before = cm.DriverMemPool(), cm.Stream(), destroyed()
        buf = pool.allocate(8)
        del pool
        with cm.testing.hold(stream):
            buf.zero(stream)
            del buf
            assert destroyed() == before
        settle()
        settle()
        assert destroyed() == before + 1

    @pytest.mark.sim
    @pytest.mark.parametrize("order", ["close first", "free first", "drop"])
    def test_is_not_destroyed_while_a_free_is_queued(self, order):
        settle()
        pool, stream, before = cm.DriverMemPool(), cm.Stream(), destroyed()
        buf = pool.allocate(8, stream)
        with cm.testing.hold(stream):
            if order == "close first":
                pool.close()
            buf.close()
            if order == "free first":
                pool.close()
            del pool, buf
            assert destroyed() == before
        stream.synchronize()
        assert destroyed() == before + 1

    @pytest.mark.sim
    @pytest.mark.parametrize("borrowed", [False, True])
    def test_a_new_pool_sees_off_those_that_waited(self, cuda, scope, borrowed):
        settle()
        stream, before = cm.Stream.borrow(scope.stream()) if borrowed else cm.Stream(), destroyed()
        with cm.testing.hold(stream):
            cm.DriverMemPool().allocate(8, stream).close()
        cuda.synchronize()
        assert destroyed() == before
        with cm.DriverMemPool():
            assert destroyed() == before + 1

    @pytest.mark.sim
    def test_closing_does_not_wait_out_a_stuck_stream_on_an_early_driver(self):
        script = """
            pool, stream = cm.DriverMemPool(), cm.Stream()
            with cm.testing.hold(stream):
                pool.allocate(8, stream).close()
                pool.close()
                assert not stream.query()
        """
        assert run_script(script, CUDAMEM_SIM_VERSION=12040) == ""

    @pytest.mark.sim
    def test_any_driver_call_may_fail(self):
        script = """
            import gc, warnings
            warnings.simplefilter("ignore", RuntimeWarning)
            stream, free = cm.Stream(), cm.Device().memory_info()[0]
            def job():
                with cm.DriverMemPool(initial_size=1) as pool:
                    pool.allocate(8, stream).close()
                    pool.allocate(8).zero(stream)
                    pool.stats(), pool.trim_to()
            for name in ("cuMemPoolCreate", "cuMemPoolSetAttribute", "cuMemPoolGetAttribute",
                         "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemFree",
                         "cuMemPoolTrimTo", "cuEventRecord", "cuStreamIsCapturing"):
                for nth in (1, 2, 3):
                    with cm.testing.fail(name, nth):
                        try:
                            job()
                        except cm.CudaError:
                            pass
                    gc.collect()
                    cm.Device().synchronize()
                    assert cm.Device().memory_info()[0] == free, (name, nth)
            print(cm.testing.races())
        """
        assert run_script(script) == "[]\n"

    def test_a_forked_child_and_exit_are_quiet(self):
        run_script("""
            import os, warnings
            warnings.simplefilter("ignore", DeprecationWarning)
            pool = cm.DriverMemPool()
            buffers = [pool.allocate(8), cm.ManagedBuffer(8)]
            pool.allocate(8).zero(cm.Stream())
            if os.fork() == 0:
                for use in (pool.stats, pool.trim_to, lambda: pool.allocate(8), buffers[1].numpy):
                    try:
                        use()
                        os._exit(1)
                    except cm.CudaError as error:
                        assert "fork" in str(error)
                pool.close()
                del pool, buffers, use
                os._exit(0)
            assert os.wait()[1] == 0
        """)


def test_a_trace_has_the_drivers_reserved_bytes(pool, tmp_path):
    with pool.record(tmp_path / "run.csv"):
        pool.allocate(1000, owner="batch").close()
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert [(row["op"], row["nbytes"], row["owner"]) for row in rows] == [
        ("alloc", "1000", "batch"),
        ("free", "1000", "batch"),
    ]
    assert int(rows[0]["reserved"]) == pool.stats().reserved_current > 0


def test_libraries_stay_on_the_ordinary_pool_that_it_displaces(pool):
    former, library = cm.get_pool(), client("beside a driver pool")
    cm.set_pool(pool)
    try:
        lent = library.allocate(1000)
        assert cm.DeviceBuffer(1).pool is pool and library.pool(0) is former
        assert former.stats().by_owner["beside a driver pool"] == lent.size
        pool.close()
        assert cm.get_pool() is former
    finally:
        cm.set_pool(former)


def test_libraries_get_a_pool_of_their_own_if_it_displaced_none():
    script = """
        from cudamem.adapters.client import client
        cm.set_pool(cm.DriverMemPool())
        lent = client("library").allocate(8)
        print(client("library").pool(0).max_size, cm.get_pool().stats().allocations)
    """
    assert run_script(script, CUDAMEM_MAX_SIZE="1MiB") == f"{MIB} 0\n"


def test_no_weak_reference_reaches_a_pool_that_is_being_destroyed():
    pool, seen = cm.DriverMemPool(), []
    alive = weakref.ref(pool)
    with during("cuMemPoolDestroy", 1, lambda: seen.append(alive() is None)):
        del pool
    assert seen == [True]

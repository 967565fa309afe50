"""Launch configurations, arguments, and the order of kernels among other work."""

import ctypes
import enum
import gc
import pickle
import struct
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import MIB, run_script
from support.buffers import (
    PADDED,
    Foreign,
    finishes,
    held_briefly,
    is_stuck,
    new_streams,
    settle,
    values,
)
from support.kernels import HEADER, ONE, empty_kernel, pointer_kernel, received

import cudamem as cm


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int32), ("second", ctypes.c_float))


class Colour(enum.IntEnum):
    RED = 3


class Index:
    def __init__(self, action=lambda: None):
        self.action = action

    def __index__(self):
        self.action()
        return 5


class TestConfig:
    def test_is_an_immutable_value(self):
        config = cm.LaunchConfig([4, np.int8(2)], 32, "1KiB", cluster=2)
        assert (config.grid, config.block) == ((4, 2, 1), (32, 1, 1))
        assert (config.shared_mem, config.cluster, ONE.cluster) == (1024, (2, 1, 1), None)
        twins = {pickle.loads(pickle.dumps(config)), eval("cm." + repr(config))}
        assert twins == {config} != {ONE}
        with pytest.raises(AttributeError):
            config.grid = 1

    @pytest.mark.parametrize(("size", "blocks"), [(0, 1), (256, 1), (257, 2), (2**38, 2**30)])
    def test_covering(self, size, blocks):
        assert cm.LaunchConfig.covering(size) == cm.LaunchConfig(blocks, 256)

    @pytest.mark.parametrize(
        ("given", "error", "why"),
        [
            ((0, 1), ValueError, "grid must be from 1"),
            ((2**32 + 1, 1), ValueError, "grid must be from 1"),
            (((1, 65536), 1), ValueError, "along y"),
            (((), 1), ValueError, "one to three"),
            ((1, (1, 1, 1, 1)), ValueError, "one to three"),
            ((1, (64, 32)), ValueError, "at most 1024"),
            ((1, 1, -1), ValueError, "shared_mem"),
            ((1, 1, 2**32), ValueError, "shared memory"),
            ((3, 1, 0, 2), ValueError, "whole number of clusters"),
            ((1.0, 1), TypeError, "grid"),
            ((1, None), TypeError, "block"),
        ],
    )
    def test_bad_shapes(self, given, error, why):
        with pytest.raises(error, match=why):
            cm.LaunchConfig(*given)

    def test_a_block_that_is_too_large_for_the_kernel_says_so(self):
        ptx = HEADER + ".visible .entry small() .maxntid 64, 1, 1 { ret; }"
        with pytest.raises(cm.CudaError, match="launching small.*allows 64 threads"):
            cm.Module.from_ptx(ptx).function("small").launch(cm.LaunchConfig(1, 128))


class TestArguments:
    @pytest.mark.parametrize("borrowed", [False, True])
    def test_python_numbers_take_the_parameters_size(self, borrowed):
        types = ["u8", "u8", "u16", "u32", "u32", "u64", "u64", "f32", "f64", 8, 16, "u32", "u16"]
        args = [True, -128, 65535, -(2**31), 2**32 - 1, -1, 2**64 - 2, 1.5, 0.1, 1 + 2j, 3 - 4j]
        args += [Colour.RED, Index()]
        numbers = [*args[:9], 1, 2, 3, -4, 3, 5]
        expected = struct.pack("<?bHiIqQfdffddIH", *numbers)
        assert received(types, *args, borrowed=borrowed) == expected

    def test_typed_values_go_as_their_bytes(self):
        record = np.frombuffer(bytes(range(24)), PADDED)[0]
        scalars = [np.int8(-3), np.float32(2.5), np.float64(0.1), np.float16(1.5), np.bool_(True)]
        scalars += [ml_dtypes.bfloat16(1.5), np.complex64(1j), np.datetime64(7, "s")]
        others = [ctypes.c_float(0.5), ctypes.c_void_p(99), Pair(1, 2), (ctypes.c_short * 3)(4, 5)]
        types = ["u8", "f32", "f64", 2, "u8", 2, 8, "u64", "f32", "u64", 8, 6]
        expected = [np.array(value).tobytes() for value in scalars] + list(map(bytes, others))
        assert received(types, *scalars, *others) == b"".join(expected)
        assert np.frombuffer(received([24], record), PADDED)[0] == record

    def test_arrays_go_as_their_device_addresses(self):
        buf, pin = cm.DeviceBuffer(64), cm.PinnedHostBuffer(64, mapped=True)
        args = [buf, buf, buf[8:].as_readonly(), Foreign.over(buf[16:]), pin[4:], buf[:0], None]
        addresses = [buf.ptr, buf.ptr, buf.ptr + 8, buf.ptr + 16, pin.device_ptr + 4, 0, 0]
        assert received(["u64"] * 7, *args) == struct.pack("7Q", *addresses)

    def test_more_than_fit_on_the_stack(self):
        bufs = list(cm.DeviceBuffer((100, 8)))
        large = np.frombuffer(np.random.default_rng(0).bytes(1000), "V1000")[0]
        expected = struct.pack("100Q", *(buf.ptr for buf in bufs)) + large.tobytes()
        assert received(["u64"] * 100 + [1000], *bufs, large) == expected

    @pytest.mark.parametrize(
        ("kind", "arg", "error", "why"),
        [
            ("u8", 256, ValueError, "does not fit in the parameter's 8 bits"),
            ("u32", -(2**31) - 1, ValueError, "does not fit"),
            ("u64", 2**64, ValueError, "does not fit"),
            ("u64", -(2**63) - 1, ValueError, "does not fit"),
            ("f32", 1e300, ValueError, "too large"),
            ("f32", 1, TypeError, "floating-point, and a Python int is not"),
            ("u32", 1.0, TypeError, "an integer or a pointer, and a Python float is not"),
            ("f64", 1j, TypeError, "complex"),
            ("u32", np.float32(1), TypeError, "float32"),
            ("f32", ctypes.c_int(1), TypeError, "c_int"),
            ("f32", np.float64(1), TypeError, "has 4 bytes.*float64 of 8 bytes"),
            ("u32", None, TypeError, "has 4 bytes"),
            ("f64", None, TypeError, "floating-point"),
            (2, 1.0, TypeError, "np.float16"),
            (8, 1, TypeError, "a struct"),
            (24, Pair(), TypeError, "has 24 bytes"),
            (4, np.zeros(1, [("x", ">i4")])[0], TypeError, "cannot read"),
            (8, np.zeros(1, [("x", "O")])[0], TypeError, "cannot read"),
            ("u64", np.zeros(4), TypeError, "host memory.*from_host"),
            ("u64", b"12345678", TypeError, "host memory"),
            ("u64", "text", TypeError, "cannot take a str"),
            ("u64", [1], TypeError, "cannot take a list"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_what_does_not_suit_its_parameter_is_refused(self, kind, arg, error, why):
        with pytest.raises(error, match=f"argument 2 of empty: .*{why}"):
            empty_kernel("u32", kind).launch(ONE, 0, arg)

    def test_other_mistakes(self):
        kernel, buf = pointer_kernel(1), cm.DeviceBuffer(8)
        with pytest.raises(TypeError, match="empty takes 1 argument, not 2"):
            kernel.launch(ONE, buf, buf)
        with pytest.raises(TypeError, match="config must be a LaunchConfig"):
            kernel.launch(None, buf)
        with pytest.raises(ValueError, match="mapped=True"):
            kernel.launch(ONE, cm.PinnedHostBuffer(8))
        with pytest.raises(ValueError, match="contiguous"):
            kernel.launch(ONE, Foreign(buf.ptr, (4,), strides=(2,)))
        buf.close()
        for closed in (buf, cm.DeviceBuffer.__new__(cm.DeviceBuffer)):
            with pytest.raises(ValueError, match="closed"):
                kernel.launch(ONE, closed)

    def test_an_argument_may_close_anything(self):
        kernel, stream, buf = empty_kernel("u64", "u32"), cm.Stream(), cm.DeviceBuffer(8)
        with pytest.raises(ValueError, match="Stream is closed"):
            kernel.launch(ONE, buf, Index(stream.close), stream=stream)
        with pytest.raises(ValueError, match="DeviceBuffer is closed"):
            kernel.launch(ONE, buf, Index(buf.close))
        kernel.launch(ONE, None, Index(lambda: (kernel.close(), settle())))

    @pytest.mark.sim
    def test_a_driver_that_does_not_tell_the_parameters(self):
        run_script(
            """
            import pytest
            from support.kernels import ONE, empty_kernel, received
            kernel = empty_kernel("u32", 4000, "f32")
            assert kernel.parameter_sizes == (4, 4000, 4)  # from the PTX
            blind = cm.Function.borrow(kernel.handle, kernel)
            assert blind.parameter_sizes is None
            blind.launch(ONE, 1)  # too few, yet the driver reads nothing that it must not
            with pytest.raises(TypeError, match="pass np.float32 or np.float64"):
                blind.launch(ONE, 1, None, 1.0)
            with pytest.raises(ValueError, match="bytes of parameters"):
                blind.launch(ONE, *np.zeros(20, "V4000"))
            got = received(["u16", "f32"], -2, np.float32(2), borrowed=True)
            assert got == np.int16(-2).tobytes() + np.float32(2).tobytes()
            """,
            CUDAMEM_SIM_VERSION=12000,
        )


class TestOrdering:
    @pytest.fixture
    def kernel(self):
        return pointer_kernel(2)

    @pytest.mark.parametrize("first_writes", [False, True])
    @pytest.mark.parametrize("second_writes", [False, True])
    def test_only_two_reads_do_not_wait(self, kernel, first_writes, second_writes):
        first, second = new_streams(2)
        buf = cm.DeviceBuffer(64)
        views = {True: buf, False: buf.as_readonly()}
        with cm.testing.hold(first):
            kernel.launch(ONE, None, views[first_writes], stream=first)
            kernel.launch(ONE, views[second_writes], views[False], stream=second)
            assert is_stuck(second) if first_writes or second_writes else finishes(second)

    def test_copies_wait_for_kernels_on_their_bytes_only(self, kernel):
        busy, same, apart = new_streams(3)
        buf = cm.DeviceBuffer(64)
        buf.zero()
        settle()
        with cm.testing.hold(busy):
            kernel.launch(ONE, buf[:32], buf[:32], stream=busy)
            buf[32:].zero(apart)
            buf[31:32].zero(same)
            assert finishes(apart)
            assert is_stuck(same)

    def test_the_stream_is_the_first_buffers_own(self, kernel):
        first, second = new_streams(2)
        bufs = [cm.DeviceBuffer(8, stream=stream) for stream in (first, second)]
        with cm.testing.hold(first):
            kernel.launch(ONE, *bufs)
            assert finishes(second)
            bufs[1].zero()
            assert is_stuck(second)

    def test_a_closed_stream_still_serves_its_buffer(self, kernel):
        with cm.Stream() as stream:
            buf = cm.DeviceBuffer.full(8, 1, "uint8", stream=stream)
        kernel.launch(ONE, buf, Foreign.over(cm.DeviceBuffer(8)))
        assert values(buf) == {1}

    def test_the_host_waits_for_a_kernel_on_mapped_memory(self, kernel):
        stream, pin = cm.Stream(), cm.PinnedHostBuffer(8, mapped=True)
        with held_briefly(stream) as released:
            kernel.launch(ONE, pin, None, stream=stream)
            pin.wait()
            assert released.is_set()

    def test_dropped_arguments_outlive_the_kernel(self, kernel, pool):
        stream = cm.Stream()
        buf, array = pool.allocate(MIB), Foreign.over(cm.DeviceBuffer(8))
        pool.allocate(MIB)
        address, alive = buf.ptr, weakref.ref(array)
        with cm.testing.hold(stream):
            kernel.launch(ONE, buf, array, stream=stream)
            del buf, array
            gc.collect()
            assert pool.allocate(MIB).ptr != address
            assert alive() is not None
        settle()
        assert alive() is None

    def test_a_download_does_not_wait_for_the_next_kernel(self, kernel):
        up, compute, down = new_streams(3)
        halves, pins = cm.DeviceBuffer((2, 64)), cm.PinnedHostBuffer.zeros((3, 64))
        for index in (0, 1):
            halves[index].copy_from_async(pins[index], up)
        kernel.launch(ONE, halves[0], None, stream=compute)
        with cm.testing.hold(compute):  # as if the second kernel were long
            kernel.launch(ONE, halves[1], None, stream=compute)
            halves[0].copy_to_async(pins[2], down)
            assert finishes(down)

    def test_nor_when_the_data_was_there_already(self, kernel):
        compute, down = new_streams(2)
        halves, pin = [cm.DeviceBuffer.zeros(MIB) for _ in range(2)], cm.PinnedHostBuffer(MIB)
        settle()
        kernel.launch(ONE, halves[0], None, stream=compute)
        with cm.testing.hold(compute):
            kernel.launch(ONE, halves[1], None, stream=compute)
            halves[0].copy_to_async(pin, down)
            assert finishes(down)

    @pytest.mark.sim
    def test_launches_on_one_stream_need_no_events(self, kernel):
        stream, *others = new_streams(3)
        bufs = [cm.DeviceBuffer.zeros(MIB, stream=other).as_readonly() for other in others]
        for _ in range(2):
            before = cm.testing.calls()
            for _ in range(1000):
                kernel.launch(ONE, *bufs, stream=stream)
        made = {name for name, count in cm.testing.calls().items() if count > before.get(name, 0)}
        assert made == {"cuLaunchKernel", "cuCtxGetId", "cuStreamIsCapturing"}

    @pytest.mark.sim
    def test_a_failed_launch_lets_go_of_its_arguments(self, kernel, pool):
        with cm.testing.fail("cuLaunchKernel"), pytest.raises(cm.CudaError, match="launching"):
            kernel.launch(ONE, pool.allocate(8), None)
        settle()
        assert pool.stats().allocations == 0

    def test_a_sleeping_pool_is_refused(self, kernel, pool):
        buf = pool.allocate(8)
        pool.sleep()
        with pytest.raises(Exception, match="asleep"):
            kernel.launch(ONE, cm.DeviceBuffer(8), buf)
        pool.wake()


@pytest.mark.sim
def test_two_devices():
    run_script(
        """
        import pytest
        from support.kernels import ONE, empty_kernel
        kernel, pool = empty_kernel("u64", device=1), cm.MemPool(0)
        kernel.launch(ONE, cm.DeviceBuffer(8, device=1))
        with pytest.raises(ValueError, match="kernel is on device 1, but the stream is on device"):
            kernel.launch(ONE, None, stream=cm.Stream(0))
        buf = pool.allocate(8)
        pool.set_access(1, "read")
        kernel.launch(ONE, buf.as_readonly())
        with pytest.raises(ValueError, match="array is on device 0.*set_access"):
            kernel.launch(ONE, buf)
        with pytest.raises(ValueError, match="array is on device 0.*set_access"):
            kernel.launch(ONE, cm.DriverMemPool(0).allocate(8))
        with cm.Graph.capture(cm.Stream(1)) as graph:
            kernel.launch(ONE, None, stream=graph.stream)
        graph.launch(0)
        with pytest.raises(ValueError, match="graph is on device 1"):
            graph.launch(cm.Stream(0))
        assert cm.testing.races() == []
        """,
        CUDAMEM_SIM_DEVICES=2,
    )


def test_a_forked_child_is_told_why_and_exits_quietly():
    run_script("""
        import os, sys, warnings
        import pytest
        from support.kernels import ONE, HEADER, entry
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        module = cm.Module.from_ptx(HEADER + entry("empty", "u64"))
        kernel, stream, buf = module.function("empty"), cm.Stream(), cm.DeviceBuffer(8)
        with cm.Graph.capture(stream) as graph:
            kernel.launch(ONE, buf, stream=stream)
        if os.fork() == 0:
            for use in (lambda: kernel.launch(ONE, buf), lambda: kernel.attribute(0), graph.launch,
                        lambda: module.function("empty"), lambda: cm.Module.from_ptx(HEADER),
                        lambda: cm.Graph.capture(stream).__enter__()):
                with pytest.raises(cm.CudaError, match="fork"):
                    use()
            graph.close(), kernel.close(), module.close()
            sys.exit(0)
        assert os.wait()[1] == 0
        graph.launch()
    """)

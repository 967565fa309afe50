"""cudamem.testing, used as a user's own test suite would use it."""

import pytest
from cuda.bindings import driver as bindings
from support import MIB, rawcuda, run_script

import cudamem as cm


class TestHold:
    def test_work_starts_only_when_the_block_ends(self):
        stream, pin = cm.Stream(), cm.PinnedHostBuffer.zeros(4)
        buf, seen = cm.DeviceBuffer.full(4, 1, "uint8", stream=stream), pin.numpy()
        with cm.testing.hold(stream):
            buf.copy_to_async(pin)
            assert not any(stream.query() for _ in range(100))
            assert seen.tolist() == [0] * 4
        stream.synchronize()
        assert seen.tolist() == [1] * 4

    def test_earlier_work_is_not_held(self):
        stream, pin = cm.Stream(), cm.PinnedHostBuffer.zeros(4)
        cm.DeviceBuffer.full(4, 2, "uint8", stream=stream).copy_to_async(pin)
        with cm.testing.hold(stream):
            assert pin.numpy().tolist() == [2] * 4

    @pytest.mark.sim  # a GPU may put two streams in one hardware queue
    def test_other_streams_run_on(self):
        held, other = cm.Stream(), cm.Stream()
        with cm.testing.hold(held):
            assert cm.DeviceBuffer.zeros(2, stream=other).to_host().tolist() == [0, 0]

    def test_holds_nest(self):
        stream = cm.Stream()
        with cm.testing.hold(stream):
            with cm.testing.hold(stream):
                pass
            assert not any(stream.query() for _ in range(100))
        stream.synchronize()

    def test_an_exception_lets_the_stream_go(self):
        stream = cm.Stream()
        with pytest.raises(KeyError), cm.testing.hold(stream):
            raise KeyError
        stream.synchronize()

    def test_waiting_inside_ends_in_an_error_and_not_a_hang(self):
        stream = cm.Stream()
        with pytest.raises(TimeoutError, match="wait"), cm.testing.hold(stream, timeout=0.05):
            stream.synchronize()

    def test_can_be_used_any_number_of_times(self):
        stream = cm.Stream()
        for _ in range(1100 if cm.testing.is_simulated() else 20):
            with cm.testing.hold(stream):
                assert not stream.query()

    @pytest.mark.parametrize("timeout", ["soon", -1])
    def test_a_bad_timeout_is_refused_before_the_block(self, timeout):
        with pytest.raises((TypeError, ValueError)), cm.testing.hold(cm.Stream(), timeout=timeout):
            pytest.fail("the block ran without a hold")

    def test_a_capturing_stream_is_refused_and_its_capture_survives(self):
        stream = cm.Stream()
        with (
            rawcuda.driver().capture(stream.handle) as graph,
            pytest.raises(ValueError, match="capturing"),
        ):
            cm.testing.hold(stream).__enter__()
        graph.destroy()


def event_can_be_made():
    try:
        cm.Event()
    except cm.CudaError:
        return False
    return True


@pytest.mark.sim
class TestFail:
    @pytest.mark.parametrize(
        ("options", "outcomes"),
        [
            ({}, "-+++"),
            ({"nth": 3}, "++-+"),
            ({"nth": 2, "count": 2}, "+--+"),
            ({"nth": 9}, "++++"),
            ({"nth": 2, "count": None}, "+---"),
        ],
    )
    def test_hits_the_calls_asked_for_and_none_after_the_block(self, options, outcomes):
        with cm.testing.fail("cuEventCreate", **options) as fault:
            assert "".join("-+"[event_can_be_made()] for _ in range(4)) == outcomes
        assert fault.count == outcomes.count("-")
        assert event_can_be_made()

    @pytest.mark.parametrize(
        "error",
        [
            2,
            "out_of_memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            cm.OutOfMemoryError,
            bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY,
        ],
    )
    def test_the_error_goes_by_any_of_its_names(self, error):
        with cm.testing.fail("cuEventCreate", error=error), pytest.raises(cm.OutOfMemoryError):
            cm.Event()

    @pytest.mark.parametrize("kind", [cm.CudaError, cm.NotSupportedError, cm.DriverNotFoundError])
    def test_a_class_of_error_is_the_class_raised(self, kind):
        with cm.testing.fail("cuEventCreate", error=kind), pytest.raises(kind):
            cm.Event()

    def test_a_failed_call_has_no_effect(self):
        buf = cm.DeviceBuffer.zeros(2)
        with cm.testing.fail("*", count=None), pytest.raises(cm.CudaError):
            buf.memset(1)
        assert buf.to_host().tolist() == [0, 0]

    def test_an_exception_ends_the_rule(self):
        with pytest.raises(KeyError), cm.testing.fail("cuEventCreate"):
            raise KeyError
        assert event_can_be_made()

    @pytest.mark.parametrize(
        ("arguments", "error"),
        [
            (("cuNothing",), ValueError),
            ((None,), TypeError),
            (("cuInit", 0), ValueError),
            (("cuInit", 1.0), TypeError),
            (("cuInit", 1, 0), ValueError),
            (("cuInit", 1, "on_fire"), ValueError),
            (("cuInit", 1, KeyError), TypeError),
        ],
    )
    def test_a_bad_rule(self, arguments, error):
        with pytest.raises(error):
            cm.testing.fail(*arguments).__enter__()


@pytest.mark.sim
class TestCounters:
    def test_calls_are_counted_by_name_and_asking_makes_none(self):
        before = cm.testing.calls()
        assert cm.testing.calls() == before
        cm.Event(), cm.Event()
        assert cm.testing.calls()["cuEventCreate"] == before.get("cuEventCreate", 0) + 2

    def test_handles_follow_a_pools_memory(self):
        before = cm.testing.handles()["device_bytes"]
        with cm.MemPool(initial_size=8 * MIB):
            assert cm.testing.handles()["device_bytes"] == before + 8 * MIB
        assert cm.testing.handles()["device_bytes"] == before


@pytest.mark.sim
class TestRaces:
    def test_a_kernel_on_a_stream_that_cudamem_was_not_told_of_is_reported_once(self):
        buf, other = cm.DeviceBuffer.zeros(64), cm.Stream()
        rawcuda.driver().memset(buf.ptr, 1, 64, other.handle)
        assert len(cm.testing.races()) == 1
        assert cm.testing.races() == []

    def test_the_same_program_with_a_wait_is_not(self):
        buf, other = cm.DeviceBuffer.zeros(64), cm.Stream()
        other.wait(buf.stream)
        rawcuda.driver().memset(buf.ptr, 1, 64, other.handle)
        assert cm.testing.races() == []

    def test_changing_a_pinned_source_in_flight_is_reported(self):
        pin = cm.PinnedHostBuffer.zeros(64)
        array = pin.numpy()
        buf = cm.DeviceBuffer.from_host_async(pin)
        array[:] = 1
        buf.stream.synchronize()
        assert len(cm.testing.races()) == 1


@pytest.mark.sim
class TestCrash:
    @pytest.mark.parametrize(
        ("arguments", "name"), [("", "ILLEGAL_ADDRESS"), ("cm.Device(0), 'assert'", "ASSERT")]
    )
    def test_calls_on_that_device_fail_from_then_on(self, arguments, name):
        script = f"""
            import os

            stream, other = cm.Stream(0), cm.Stream(1)
            cm.testing.crash({arguments})
            for use in (stream.synchronize, stream.query, other.synchronize):
                try:
                    use()
                except cm.CudaError as error:
                    print(error.name, flush=True)
            os._exit(0)  # destructors would warn
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2).split() == [f"CUDA_ERROR_{name}"] * 2

    @pytest.mark.parametrize("arguments", [(99,), ("first",), (0, "on_fire"), (0, 0)])
    def test_bad_arguments_leave_the_device_working(self, arguments):
        with pytest.raises((TypeError, ValueError)):
            cm.testing.crash(*arguments)
        assert event_can_be_made()


@pytest.mark.gpu
def test_on_a_gpu_the_simulators_tools_say_how_to_get_it():
    tools = cm.testing
    for use in (
        tools.calls,
        tools.handles,
        tools.races,
        tools.crash,
        tools.fail("cuInit").__enter__,
    ):
        with pytest.raises(cm.NotSupportedError, match="CUDAMEM_DRIVER=sim"):
            use()

"""A device's attributes, properties and flags, and the versions, against cuda-python."""

import ctypes
import dataclasses
import pickle

import numpy as np
import pytest
from cuda.bindings import driver as bindings
from cuda.bindings import runtime
from support import run_script
from support.driver import OtherContext

import cudamem as cm
from cudamem.runtime.device import HEADER_VERSION

SCHEDULING = 0x07


class TestEnumerations:
    @pytest.mark.parametrize(
        ("ours", "theirs", "prefix"),
        [
            (cm.DeviceAttribute, bindings.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_"),
            (cm.DeviceFlags, bindings.CUctx_flags, "CU_CTX_"),
            (cm.CaptureStatus, bindings.CUstreamCaptureStatus, "CU_STREAM_CAPTURE_STATUS_"),
        ],
    )
    def test_values_are_cuda_pythons(self, ours, theirs, prefix):
        # An older cuda-python lacks the last attributes.
        end = getattr(theirs, prefix + "MAX", None)
        members = {n: m for n, m in ours.__members__.items() if end is None or m < end.value}
        assert {name: getattr(theirs, prefix + name).value for name in members} == members

    def test_no_attribute_is_missing(self):
        assert [member.value for member in cm.DeviceAttribute] == list(range(1, 148))


class TestAttributes:
    def test_each_goes_by_any_of_its_names(self, cuda):
        device, expected = cm.Device(0), ctypes.c_int()
        for member in cm.DeviceAttribute:
            if cuda.status("cuDeviceGetAttribute", ctypes.byref(expected), member.value, 0):
                with pytest.raises(cm.CudaError):  # newer than the driver, or withdrawn
                    device.attribute(member)
                continue
            theirs = getattr(
                bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{member.name}", None
            )
            for name in (member, member.name.lower(), theirs or member, np.int32(member)):
                assert device.attribute(name) == expected.value, member

    @pytest.mark.parametrize(
        ("attribute", "error"),
        [("warp", ValueError), (-1, ValueError), (2**32 + 10, ValueError), (None, TypeError)],
    )
    def test_a_bad_attribute(self, attribute, error):
        with pytest.raises(error, match="(?i)attribute"):
            cm.Device().attribute(attribute)


class TestProperties:
    def test_are_a_frozen_record_of_the_device(self):
        device = cm.Device(0)
        properties = device.properties()
        assert isinstance(properties, cm.DeviceProperties)
        assert (properties.name, properties.uuid) == (device.name, device.uuid)
        assert (properties.warp_size, properties.max_block_dim) == (32, (1024, 1024, 64))
        assert properties.unified_addressing is True
        assert pickle.loads(pickle.dumps(properties)) == properties
        with pytest.raises(dataclasses.FrozenInstanceError):
            properties.warp_size = 64

    @pytest.mark.gpu
    def test_agree_with_the_runtimes(self):
        ours, (status, theirs) = cm.Device(0).properties(), runtime.cudaGetDeviceProperties(0)
        assert status == runtime.cudaError_t.cudaSuccess
        names = {
            "total_memory": "totalGlobalMem",
            "multiprocessor_count": "multiProcessorCount",
            "max_threads_per_multiprocessor": "maxThreadsPerMultiProcessor",
            "max_registers_per_block": "regsPerBlock",
            "max_shared_memory_per_block_optin": "sharedMemPerBlockOptin",
            "total_constant_memory": "totalConstMem",
            "l2_cache_size": "l2CacheSize",
            "global_memory_bus_width": "memoryBusWidth",
            "async_engine_count": "asyncEngineCount",
            "pci_bus_id": "pciBusID",
            "ecc_enabled": "ECCEnabled",
            "cluster_launch": "clusterLaunch",
            "concurrent_managed_access": "concurrentManagedAccess",
        }
        for name, their_name in names.items():
            assert getattr(ours, name) == getattr(theirs, their_name), name
        assert ours.compute_capability == (theirs.major, theirs.minor)
        assert ours.max_grid_dim == tuple(theirs.maxGridSize)


class TestFlags:
    @pytest.fixture
    def device(self):
        device = cm.Device(0)
        before = device.flags
        yield device
        device.set_flags(before)

    @pytest.mark.parametrize(
        ("flags", "expected"),
        [
            (cm.DeviceFlags.SCHED_SPIN | cm.DeviceFlags.MAP_HOST, 1),
            ("sched_yield", 2),
            ("blocking_sync | lmem_resize_to_max", 4),
            (bindings.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC, 4),
            (runtime.cudaDeviceScheduleYield, 2),
            ("auto", 0),
        ],
    )
    def test_reach_the_open_context(self, cuda, device, flags, expected):
        device.set_flags(flags)
        assert isinstance(device.flags, cm.DeviceFlags)
        assert device.flags & SCHEDULING == expected
        assert cuda.get("cuCtxGetFlags", kind=ctypes.c_uint) & SCHEDULING == expected
        assert cm.DeviceBuffer.full(1, 3, "int8").to_host().tolist() == [3]

    @pytest.mark.parametrize("flags", ["fast", "", "spin|yield", 3, 256, -1, 2**64, None, 1.0])
    def test_bad_ones_change_nothing(self, device, flags):
        before = device.flags
        with pytest.raises((TypeError, ValueError), match="(?i)flags"):
            device.set_flags(flags)
        assert device.flags == before

    def test_a_borrowed_context_has_its_own(self, cuda, device):
        owner, before = OtherContext(cuda), device.flags
        with cm.Device.borrow(owner.handle, owner) as borrowed:
            borrowed.set_flags("yield")
            assert borrowed.flags & SCHEDULING == cm.DeviceFlags.SCHED_YIELD
        assert device.flags == before

    def test_can_be_set_before_the_context_opens(self):
        script = """
            from support.driver import is_open
            device = cm.Device(0)
            device.set_flags("blocking_sync")
            device.properties()
            print(is_open(0), int(device.flags) & 7, int(cm.Stream().device.flags) & 7)
        """
        assert run_script(script) == "False 4 4\n"


class TestRuntimeVersion:
    def test_is_the_installed_runtimes(self):
        try:
            _, expected = runtime.getLocalRuntimeVersion()
        except RuntimeError:
            pytest.skip("needs the CUDA runtime library")
        assert cm.runtime_version() == expected

    def test_is_the_headers_without_one_and_needs_no_driver(self):
        script = """
            import sys
            sys.modules["cuda.pathfinder"] = None
            print(cm.runtime_version())
        """
        found = int(run_script(script, CUDAMEM_DRIVER="./no-such-driver.so"))
        assert found == HEADER_VERSION >= 13000

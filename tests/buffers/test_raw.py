"""pointer_info, memcpy and memset, and the enumerations about memory."""

import itertools
import mmap

import numpy as np
import pytest
from support import KIB, MIB, run_script
from support.buffers import assert_same, finishes, held_briefly, new_streams, sample, values

import cudamem as cm
from cudamem.runtime.options import parse_enum

KINDS = ["pageable", "pinned", "device", "managed"]
MAKERS = {
    "pageable": np.array,
    "pinned": lambda data: cm.PinnedHostBuffer.from_host(data),
    "device": lambda data: cm.DeviceBuffer.from_host(data),
    "managed": lambda data: cm.ManagedBuffer.from_host(data),
}


def address(memory):
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.ptr


def contents(memory):
    return memory.to_host() if isinstance(memory, cm.DeviceBuffer) else np.asarray(memory)


class TestPointerInfo:
    @pytest.mark.parametrize(
        ("kind", "name", "on_host"),
        [("pinned", "HOST", True), ("device", "DEVICE", False), ("managed", "MANAGED", True)],
    )
    def test_memory_that_the_driver_knows(self, kind, name, on_host):
        memory = MAKERS[kind](sample(64))
        inside = memory.ptr + 5
        expected = (cm.MemoryType[name], cm.Device(0), inside, inside if on_host else None)
        assert cm.pointer_info(inside) == cm.PointerInfo(*expected)

    def test_any_other_number_is_unregistered(self):
        array = sample(MIB)
        for number in (address(array), 0, 1, 2**64 - 1):
            assert cm.pointer_info(number) == cm.PointerInfo(0, None, None, None)

    @pytest.mark.parametrize("wrong", [None, -1, 2**64, 1.0, True])
    def test_what_is_no_address(self, wrong):
        with pytest.raises((TypeError, ValueError), match="ptr"):
            cm.pointer_info(wrong)


class TestMemcpy:
    @pytest.mark.parametrize("size", [100, MIB + 1])
    @pytest.mark.parametrize(("origin", "target"), list(itertools.product(KINDS, KINDS)))
    def test_every_direction(self, origin, target, size):
        data, expected = sample(size), np.zeros(size + 2, "uint8")
        src, dst = MAKERS[origin](data), MAKERS[target](expected)
        sides = [
            "host" if kind in ("pageable", "pinned") else "device" for kind in (origin, target)
        ]
        options = {"kind": "_to_".join(sides), "stream": cm.Stream()} if size < MIB else {}
        cm.memcpy(address(dst) + 1, address(src), size, **options)
        expected[1:-1] = data
        assert_same(contents(dst), expected)

    @pytest.mark.parametrize("kind", KINDS)
    def test_overlap_is_safe(self, kind):
        data = sample(4096)
        memory = MAKERS[kind](data)
        cm.memcpy(address(memory) + 7, address(memory), 4000)
        assert_same(contents(memory)[7:4007], data[:4000])

    def test_a_pageable_source_is_free_on_return(self):
        stream, buf, array = cm.Stream(), cm.DeviceBuffer.zeros(MIB), np.ones(MIB, "uint8")
        with held_briefly(stream):
            cm.memcpy(buf.ptr, address(array), MIB, stream=stream)
            array[:] = 2
        assert values(buf) == {1}

    def test_is_ordered_with_buffers_and_only_where_they_overlap(self):
        busy, after, beside = new_streams(3)
        buf, pin = cm.DeviceBuffer.zeros(16), cm.PinnedHostBuffer.zeros(16)
        with cm.testing.hold(busy):
            buf[:8].memset(1, busy)
            cm.memcpy(pin.ptr, buf.ptr, 8, stream=after)
            cm.memset(buf.ptr + 8, 2, 8, stream=beside)
            assert finishes(beside)
            buf.memset(3, beside)
        assert pin.numpy().tolist() == [1] * 8 + [0] * 8

    def test_within_the_host_it_follows_its_stream_and_queued_copies(self):
        stream, other = new_streams(2)
        pin, array = cm.PinnedHostBuffer.zeros(8), np.zeros(8, "uint8")
        with held_briefly(other):
            cm.DeviceBuffer.full(8, 4, "uint8").copy_to_async(pin, other)
            cm.memcpy(address(array), pin.ptr, 8, stream=stream)
            assert values(array) == {4}
        with held_briefly(stream) as released:
            cm.memset(address(array), 5, 8, stream=stream)
            assert released.is_set()

    @pytest.mark.parametrize("kind", ["device", "pinned"])
    def test_a_dropped_source_is_not_reused_under_it(self, kind):
        stream, result = cm.Stream(), cm.DeviceBuffer.zeros(8)
        maker = cm.DeviceBuffer if kind == "device" else cm.PinnedHostBuffer
        src = maker(8)
        cm.memset(src.ptr, 1, 8)
        with held_briefly(stream):
            cm.memcpy(result.ptr, src.ptr, 8, stream=stream)
            del src
            maker.zeros(8)
        assert values(result) == {1}

    def test_follows_the_last_owner_of_recycled_memory(self, pool):
        home, other = new_streams(2)
        first = pool.allocate(8, home)
        with cm.testing.hold(home):
            first.memset(1)
            del first
            second = pool.allocate(8, home)
            cm.memset(second.ptr, 2, 8, stream=other)
        assert values(second) == {2}

    def test_what_a_graph_can_hold_and_what_not(self, cuda):
        stream, array = cm.Stream(), np.zeros(8, "uint8")
        buf, pin = cm.DeviceBuffer.zeros(8), cm.PinnedHostBuffer.zeros(8)
        cm.Device().synchronize()
        with cuda.capture(stream.handle) as graph:
            cm.memset(buf.ptr, 6, 8, stream=stream)
            cm.memcpy(pin.ptr, buf.ptr, 8, stream=stream)
            for src in (buf, pin):
                with pytest.raises(cm.CudaError, match="cannot be captured"):
                    cm.memcpy(address(array), src.ptr, 8, stream=stream)
        graph.launch(stream.handle)
        stream.synchronize()
        assert values(pin) == {6}
        graph.destroy()

    @pytest.mark.sim
    def test_between_devices(self):
        script = """
            import pytest
            near, far = cm.DeviceBuffer.zeros(2), cm.DeviceBuffer(2, device=1)
            assert cm.pointer_info(far.ptr).device == cm.Device(1)
            for value, stream in enumerate([None, cm.Stream(0), cm.Stream(1)]):
                cm.memset(far.ptr, value, 2)
                cm.memcpy(near.ptr, far.ptr, 2, stream=stream)
                print(near.to_host().tolist())
            pytest.raises(ValueError, cm.memset, far.ptr, 0, 2, stream=cm.Stream(0))
            assert cm.testing.races() == []
        """
        assert run_script(script, CUDAMEM_SIM_DEVICES=2) == "[0, 0]\n[1, 1]\n[2, 2]\n"

    @pytest.mark.parametrize("name", ["device_ptr", "array"])
    def test_pinned_memory_outlives_a_raw_copy_by_any_of_its_addresses(self, name):
        stream, target = cm.Stream(), cm.DeviceBuffer(KIB)
        pin = cm.PinnedHostBuffer.from_host(np.full(KIB, 7, "u1"), mapped=name == "device_ptr")
        address = pin.device_ptr if name == "device_ptr" else pin.numpy().ctypes.data
        with cm.testing.hold(stream):
            cm.memcpy(target.ptr, address, KIB, stream=stream)
            del pin
            cm.Device().default_stream.synchronize()
            others = [cm.PinnedHostBuffer.zeros(KIB) for _ in range(8)]
            assert address not in [each.ptr for each in others]
        assert values(target) == {7}


@pytest.mark.parametrize("kind", KINDS)
def test_memset(kind):
    memory = MAKERS[kind](np.zeros(5, "uint8"))
    cm.memset(address(memory) + 1, 255, 3, stream=cm.Stream())
    assert contents(memory).tolist() == [0, 255, 255, 255, 0]


class TestRefusals:
    def test_nothing_needs_no_address(self):
        assert cm.memcpy(0, 0, 0) is cm.memset(0, 0, 0) is None

    def test_what_can_be_told_to_be_wrong(self):
        buf, array = cm.DeviceBuffer.unpooled(8), np.zeros(8, "uint8")
        device, host = buf.ptr, address(array)
        for use, message in [
            (lambda: cm.memcpy(0, host, 8), "dst.*0x0"),
            (lambda: cm.memcpy(device, None, 8), "src"),
            (lambda: cm.memcpy(device, 2**64 - 4, 8), "src.*cannot be 8 bytes"),
            (lambda: cm.memcpy(device, host, -1), "nbytes"),
            (lambda: cm.memcpy(device, host, 8, kind="device_to_host"), "dst.*is device memory"),
            (lambda: cm.memcpy(device, host, 8, kind="device_to_device"), "src.*is host memory"),
            (lambda: cm.memcpy(device, host, 8, kind="up"), "MemcpyKind"),
            (lambda: cm.memcpy(device, mmap.PAGESIZE, 8), "not all mapped"),
            (lambda: cm.memset(device, 0, 2**50), "not in one allocation"),
            (lambda: cm.memset(device, 256, 8), "byte"),
            (lambda: cm.memset(0, 0, 0, stream="default"), "stream"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                use()

    def test_a_sleeping_pools_memory(self, pool):
        buf = pool.allocate(8)
        where = buf.ptr
        pool.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            cm.memset(where, 0, 8)


@pytest.mark.parametrize(
    ("ours", "module", "theirs", "prefix"),
    [
        ("Advice", "driver", "CUmem_advise", "CU_MEM_ADVISE_"),
        ("Attach", "driver", "CUmemAttach_flags", "CU_MEM_ATTACH_"),
        ("HandleType", "driver", "CUmemAllocationHandleType", "CU_MEM_HANDLE_TYPE_"),
        ("PoolAttribute", "driver", "CUmemPool_attribute", "CU_MEMPOOL_ATTR_"),
        ("MemcpyKind", "runtime", "cudaMemcpyKind", "cudaMemcpy"),
        ("MemoryType", "runtime", "cudaMemoryType", "cudaMemoryType"),
    ],
)
def test_enumerations_agree_with_cuda_python(ours, module, theirs, prefix):
    theirs = getattr(pytest.importorskip(f"cuda.bindings.{module}"), theirs)
    for member in getattr(cm, ours):
        name = member.name if module == "driver" else member.name.title().replace("_", "")
        assert parse_enum(type(member), getattr(theirs, prefix + name)) is member
        assert parse_enum(type(member), member.name.lower()) is member

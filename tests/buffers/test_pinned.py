"""Pinned host buffers, registered arrays and the pinned pool."""

import copy
import ctypes
import gc
import hashlib
import io
import weakref
from concurrent.futures import wait

import ml_dtypes
import numpy as np
import pytest
from support import KIB, MIB, rawcuda, run_script
from support.buffers import (
    DTYPES,
    PACKED,
    assert_same,
    held_briefly,
    is_stuck,
    sample,
    settle,
    values,
    whole_pages,
)
from support.driver_table import MOMENT, during

import cudamem as cm

SIZE = 4 * KIB
Flags = cm.HostFlags


def is_pinned(address):
    memory_type, host = 2, 1
    kind = ctypes.c_uint()
    asked, answers = ctypes.c_int(memory_type), ctypes.c_void_p(ctypes.addressof(kind))
    rawcuda.driver().call(
        "cuPointerGetAttributes", 1, *map(ctypes.byref, (asked, answers)), address
    )
    return kind.value == host


@pytest.fixture
def pinned_pool():
    """The pinned pool with an empty cache; its limit is put back afterwards."""
    pool = cm.pinned_pool()
    limit = pool.max_size
    settle()
    pool.trim_to(0)
    yield pool
    pool.max_size = limit


def test_the_driver_sees_it_as_pinned():
    pin = cm.PinnedHostBuffer((3, 1000), "float32")
    assert is_pinned(pin.ptr) and is_pinned(pin.ptr + pin.nbytes - 1)
    assert is_pinned(cm.DeviceBuffer.zeros(8).to_host(pinned=True).ctypes.data)
    assert repr(pin) == f"<PinnedHostBuffer (3, 1000) float32 at {pin.ptr:#x}>"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numpy_shares_the_memory_in_every_dtype(dtype):
    data = sample((3, 4), dtype)
    pin = cm.PinnedHostBuffer.from_host(data)
    for array in (pin.numpy(), np.asarray(pin)):
        assert_same(array, data)
        assert array.ctypes.data == pin.ptr and array.flags.writeable
    assert np.array(pin).ctypes.data != pin.ptr


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,)], ids=str)
def test_empty_and_0d_buffers(shape):
    data = sample(shape, "int32")
    for pin in (
        cm.PinnedHostBuffer.from_host(data, mapped=True),
        cm.PinnedHostBuffer.register(data),
    ):
        pin.wait()
        for array in (pin.numpy(), np.asarray(pin), np.from_dlpack(pin), pin.copy().numpy()):
            assert_same(array, data)
        assert (memoryview(pin).shape, memoryview(pin).tobytes()) == (shape, data.tobytes())
        assert_same(cm.DeviceBuffer.from_host(pin).to_host(), data)


def test_from_host_copies_any_layout_and_byte_order():
    for source in (
        sample((4, 6), "i2").T[::-2],
        sample(5, ">f8"),
        sample(3, PACKED.newbyteorder()),
    ):
        pin = cm.PinnedHostBuffer.from_host(source)
        assert_same(pin.numpy(), source.astype(source.dtype.newbyteorder("=")))
        assert not np.shares_memory(pin.numpy(), source)
    assert cm.PinnedHostBuffer.from_host(b"abc").numpy().tolist() == [97, 98, 99]
    for source in (None, np.array([None]), cm.DeviceBuffer(4)):
        with pytest.raises(TypeError):
            cm.PinnedHostBuffer.from_host(source)


def test_zeros_clears_reused_memory():
    cm.PinnedHostBuffer.from_host(np.full(SIZE, 9, "uint8")).close()
    assert values(cm.PinnedHostBuffer.zeros(SIZE)) == {0}


def test_views_share_the_memory():
    pin = cm.PinnedHostBuffer.zeros((4, 2), "uint16")
    view = pin[1:3].reshape(4).view("uint8")[2:4]
    view.numpy()[:] = 1
    assert pin.numpy().tolist() == [[0, 0], [0, 257], [0, 0], [0, 0]]
    assert (type(view), view.ptr, view.flags) == (cm.PinnedHostBuffer, pin.ptr + 6, pin.flags)


def test_copies_are_independent_and_keep_the_flags():
    pin = cm.PinnedHostBuffer.from_host(np.arange(4), mapped=True)
    for twin in (pin.copy(), copy.copy(pin), copy.deepcopy(pin), pin.as_readonly().copy()):
        assert (twin.numpy().tolist(), twin.flags) == ([0, 1, 2, 3], pin.flags)
        twin.numpy()[:] = 7


def test_the_buffer_protocol_describes_it():
    data = sample((2, 3), "int32")
    pin = cm.PinnedHostBuffer.from_host(data)
    view = memoryview(pin)
    assert (view.shape, view.strides, view.format, view.readonly) == ((2, 3), (12, 4), "i", False)
    assert view.tolist() == data.tolist()
    assert hashlib.sha256(pin).digest() == hashlib.sha256(data).digest()
    assert io.BytesIO(bytes(range(12))).readinto(pin[1]) == 12
    assert bytes(pin) == data[0].tobytes() + bytes(range(12))


def test_the_buffer_protocol_never_calls_bfloat16_something_else():
    pin = cm.PinnedHostBuffer.from_host(np.array([1.5], ml_dtypes.bfloat16))
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(pin)
    assert bytes(pin.view("uint8")) == b"\xc0\x3f"


def test_a_readonly_view_is_readonly_in_every_export():
    frozen = cm.PinnedHostBuffer.zeros(4, mapped=True).as_readonly()
    assert memoryview(frozen).readonly and frozen.__cuda_array_interface__["data"][1]
    assert not frozen.numpy().flags.writeable and not np.asarray(frozen[1:]).flags.writeable
    with pytest.raises(ValueError):
        frozen.numpy().flags.writeable = True
    with pytest.raises(TypeError):
        io.BytesIO(b"abcd").readinto(frozen)
    assert values(frozen) == {0}


HOST_USES = {
    "numpy": lambda pin: pin.numpy(),
    "asarray": np.asarray,
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
    "wait": lambda pin: pin.wait(),
    "slice": lambda pin: pin[-1:].numpy(),
}


@pytest.mark.parametrize("direction", ["copy_to_async", "copy_from_async"])
@pytest.mark.parametrize("use", HOST_USES.values(), ids=HOST_USES)
def test_host_access_waits_for_queued_copies(use, direction):
    stream = cm.Stream()
    buf, pin = cm.DeviceBuffer.full(SIZE, 1, "uint8"), cm.PinnedHostBuffer.zeros(SIZE)
    with held_briefly(stream) as released:
        getattr(buf, direction)(pin, stream=stream)
        use(pin)
        assert released.is_set()
        assert ctypes.string_at(pin.ptr, SIZE) == bytes([direction == "copy_to_async"]) * SIZE


def test_host_access_does_not_wait_for_other_bytes():
    stream = cm.Stream()
    buf, pin = cm.DeviceBuffer.full(SIZE, 1, "uint8"), cm.PinnedHostBuffer.zeros((2, SIZE))
    with cm.testing.hold(stream):
        buf.copy_to_async(pin[0], stream=stream)
        pin[1].numpy()[:] = 2
        assert is_stuck(stream)
    assert (values(pin[0]), values(pin[1])) == ({1}, {2})


@pytest.mark.parametrize("export", [np.asarray, memoryview, np.from_dlpack, lambda p: p.numpy()])
def test_an_export_keeps_the_memory_after_close(export):
    before = cm.pinned_pool().stats().allocations
    with cm.PinnedHostBuffer.from_host(np.full(SIZE, 1, "uint8")) as pin:
        exported = export(pin)
    with cm.PinnedHostBuffer.zeros(SIZE):
        assert values(exported) == {1}
    del exported
    assert cm.pinned_pool().stats().allocations == before


def test_every_use_after_close_raises():
    pin, buf = cm.PinnedHostBuffer(8, mapped=True), cm.DeviceBuffer(8)
    pin.close()
    pin.close()
    uses = [*HOST_USES.values(), len, copy.copy, copy.deepcopy, cm.asbuffer]
    uses += [buf.copy_from, buf.copy_to_async, cm.DeviceBuffer.from_host]
    uses += [cm.PinnedHostBuffer.from_host, lambda p: p.record_stream(0)]
    uses += [lambda p: p.ptr, lambda p: p.device_ptr, lambda p: p.flags]
    for use in uses:
        with pytest.raises(ValueError, match="closed"):
            use(pin)
    assert repr(pin) == "<PinnedHostBuffer closed>"


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, Flags.PORTABLE),
        ({"portable": False}, Flags(0)),
        ({"mapped": True}, Flags.PORTABLE | Flags.MAPPED),
        ({"write_combined": True}, Flags.PORTABLE | Flags.WRITE_COMBINED),
        ({"write_combined": True, "mapped": True}, Flags(7)),
    ],
    ids=str,
)
def test_each_kind_reports_its_flags_and_copies(options, flags):
    data = sample(SIZE)
    pin = cm.PinnedHostBuffer.from_host(data, **options)
    assert pin.flags == cm.PinnedHostBuffer(8, **options).flags == flags
    assert is_pinned(pin.ptr)
    assert_same(cm.DeviceBuffer.from_host_async(pin).to_host(), data)
    assert hasattr(pin, "__cuda_array_interface__") == (Flags.MAPPED in flags)


def test_the_device_reaches_a_mapped_buffer():
    cuda, pin = rawcuda.driver(), cm.PinnedHostBuffer.zeros(8, mapped=True)
    cuda.memset(pin[2:].device_ptr, 7, 3)
    cuda.synchronize(rawcuda.NULL_STREAM)
    assert pin.numpy().tolist() == [0, 0, 7, 7, 7, 0, 0, 0]
    assert pin[2:].__cuda_array_interface__["data"] == (pin.device_ptr + 2, False)
    with pytest.raises(ValueError, match="mapped=True"):
        _ = cm.PinnedHostBuffer(8).device_ptr


def test_a_mapped_buffer_is_ordered_with_its_device_alias():
    stream, pin = cm.Stream(), cm.PinnedHostBuffer.zeros(SIZE, mapped=True)
    alias = cm.asbuffer(pin)
    with held_briefly(stream):
        alias.memset(3, stream=stream)
        assert values(pin) == {3}


@pytest.mark.parametrize("how", ["buffer", "array", "record_stream", "close"])
def test_memory_is_not_reused_while_the_device_may_read_it(pinned_pool, how):
    stream, buf = cm.Stream(), cm.DeviceBuffer.zeros(SIZE)
    pin = cm.PinnedHostBuffer.from_host(np.full(SIZE, 1, "uint8"))
    address = pin.ptr
    settle()
    with cm.testing.hold(stream):
        if how in ("buffer", "array"):
            buf.copy_from_async(pin if how == "buffer" else pin.numpy(), stream=stream)
        else:
            rawcuda.driver().copy(buf.ptr, address, SIZE, stream.handle)
        if how == "record_stream":
            pin.record_stream(stream)
        pin.close(stream=stream if how == "close" else None)
        assert address not in [other.ptr for other in map(cm.PinnedHostBuffer.zeros, [SIZE] * 4)]
    stream.synchronize()
    assert values(buf) == {1}


def test_register_pins_an_array_where_it_is():
    array = whole_pages(2 * SIZE).view("int32").reshape(2, -1)
    with cm.PinnedHostBuffer.register(array, mapped=True) as pin:
        assert (pin.ptr, pin.shape, pin.dtype) == (array.ctypes.data, array.shape, array.dtype)
        assert is_pinned(pin.ptr) and pin.device_ptr and Flags.MAPPED in pin.flags
        cm.DeviceBuffer.full(array.shape, 5, "int32").copy_to(pin)
    settle()
    assert values(array) == {5} and not is_pinned(array.ctypes.data)


def test_register_takes_any_writable_buffer_at_any_address():
    data = bytearray(3 * MIB)
    with cm.PinnedHostBuffer.register(memoryview(data)[5001:-5003]) as pin:
        cm.DeviceBuffer.full(len(pin), 1, "uint8").copy_to(pin)
    assert (data.index(1), data.count(1)) == (5001, 3 * MIB - 10_004)


def test_a_registered_array_lives_and_stays_pinned_while_it_is_needed():
    stream, array, buf = cm.Stream(), whole_pages(SIZE), cm.DeviceBuffer.zeros(8)
    array[:] = 1
    reference, address = weakref.ref(array), array.ctypes.data
    view = cm.PinnedHostBuffer.register(array)[:8]
    del array
    with cm.testing.hold(stream):
        buf.copy_from_async(view, stream=stream)
        del view
        gc.collect()
        assert reference() is not None and is_pinned(address)
    settle()
    assert reference() is None and values(buf) == {1}


def test_a_queued_copy_of_the_array_itself_delays_unpinning():
    stream, array, buf = cm.Stream(), whole_pages(SIZE), cm.DeviceBuffer.full(SIZE, 1, "uint8")
    pin = cm.PinnedHostBuffer.register(array)
    with cm.testing.hold(stream):
        buf.copy_to_async(array, stream=stream)
        pin.close()
        assert is_pinned(array.ctypes.data)
    settle()
    assert values(array) == {1} and not is_pinned(array.ctypes.data)


def test_an_array_can_be_registered_again_at_once():
    stream, array, buf = cm.Stream(), whole_pages(SIZE), cm.DeviceBuffer(SIZE)
    for value in range(3):
        with cm.PinnedHostBuffer.register(array) as pin:
            pin.numpy()[:] = value
            buf.copy_from_async(pin, stream=stream)
    assert values(buf) == {2}


def test_registering_twice_raises_and_leaves_the_first_pinned():
    array = whole_pages(2 * SIZE)
    with cm.PinnedHostBuffer.register(array) as pin:
        for again in (array, array[SIZE:]):
            with pytest.raises((cm.CudaError, ValueError), match="(?i)already"):
                cm.PinnedHostBuffer.register(again)
        settle()
        assert is_pinned(pin.ptr)


def test_register_refuses_what_it_cannot_pin_in_place():
    array = whole_pages(SIZE)
    for source in (array[::2], array.reshape(64, 64).T, array.view(">i4")):
        with pytest.raises(ValueError, match="from_host"):
            cm.PinnedHostBuffer.register(source)
    for source in (None, [1, 2], np.float32(1), np.array([None]), cm.DeviceBuffer(4)):
        with pytest.raises(TypeError):
            cm.PinnedHostBuffer.register(source)
    with pytest.raises(ValueError, match="read_only=True"):
        cm.PinnedHostBuffer.register(bytes(SIZE))


def test_a_readonly_registration_is_a_source_only():
    if not cm.Device().attribute("read_only_host_register_supported"):
        pytest.skip("this device cannot register read-only memory")
    array = whole_pages(SIZE)
    array[:] = 4
    array.flags.writeable = False
    with cm.PinnedHostBuffer.register(array, read_only=True) as pin:
        assert pin.readonly and Flags.READ_ONLY in pin.flags
        buf = cm.DeviceBuffer.from_host(pin)
        with pytest.raises(ValueError, match="read-only"):
            buf.copy_to(pin)
    assert values(buf) == {4}


def test_the_pool_counts_reuses_and_gives_back(pinned_pool):
    before = pinned_pool.stats()
    with cm.PinnedHostBuffer(33 * MIB) as pin:
        address, stats = pin.ptr, pinned_pool.stats()
    assert stats.used_current - before.used_current == 33 * MIB
    assert stats.reserved_current - before.reserved_current <= 36 * MIB
    assert cm.PinnedHostBuffer(33 * MIB).ptr == address
    pinned_pool.trim_to(0)
    assert pinned_pool.stats().reserved_current == before.reserved_current
    assert not is_pinned(address)


@pytest.mark.parametrize("write_combined", [False, True], ids=["pooled", "write-combined"])
def test_the_pool_keeps_to_its_limit_and_makes_room(pinned_pool, write_combined):
    pinned_pool.max_size = pinned_pool.stats().reserved_current + 20 * MIB
    first = cm.PinnedHostBuffer(12 * MIB)
    with pytest.raises(cm.OutOfMemoryError):
        cm.PinnedHostBuffer(18 * MIB, write_combined=write_combined)
    cm.DeviceBuffer(12 * MIB).copy_from_async(first)
    first.close()
    assert cm.PinnedHostBuffer(18 * MIB, write_combined=write_combined).nbytes == 18 * MIB
    assert pinned_pool.stats().reserved_current <= pinned_pool.max_size


@pytest.mark.sim
def test_a_warm_allocation_makes_no_driver_call():
    # In a new process, since allocations look for resets once any test has imported Numba.
    run_script(f"""
        cm.PinnedHostBuffer({SIZE}).close()
        before = cm.testing.calls()
        for _ in range(10):
            cm.PinnedHostBuffer({SIZE}).close()
        assert cm.testing.calls() == before
    """)


@pytest.mark.sim
def test_a_registration_outlasts_the_graph_that_uses_it(cuda):
    stream, array = cm.Stream(), np.zeros(MIB, np.uint8)
    buf = cm.DeviceBuffer(MIB, stream=stream)
    before = cm.testing.handles()["registrations"]
    cm.PinnedHostBuffer.register(array)
    with cuda.capture(stream.handle) as graph:
        buf.copy_from_async(array)
    cm.Device().synchronize()
    assert cm.testing.handles()["registrations"] == before + 1
    graph.destroy()
    cm.Device().synchronize()
    assert cm.testing.handles()["registrations"] == before


def test_a_closed_registration_keeps_its_array_in_order():
    first, second, array = cm.Stream(), cm.Stream(), np.zeros(MIB, np.uint8)
    source, target = cm.DeviceBuffer.full(MIB, 7, "uint8"), cm.DeviceBuffer(MIB)
    with cm.testing.hold(first):
        with cm.PinnedHostBuffer.register(array) as pin:
            source.copy_to_async(pin, first)
        target.copy_from_async(array, second)
    assert (target.to_host() == 7).all()


@pytest.mark.sim
def test_an_array_can_be_registered_while_another_thread_ends_its_last_registration(others):
    array, again = whole_pages(64 * KIB), []
    cm.PinnedHostBuffer.register(array)

    def register():
        again.append(others.submit(cm.PinnedHostBuffer.register, array))
        wait(again, MOMENT)

    with during("cuMemHostUnregister", 1, register):
        cm.Device().synchronize()
    assert again.pop().result().nbytes == array.nbytes

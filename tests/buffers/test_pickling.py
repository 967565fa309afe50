"""Pickles and deep copies hold a buffer's contents, never its address."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from support import run_script
from support.buffers import DTYPES, assert_same, held_briefly, sample, values, whole_pages

import cudamem as cm

# A read-only device buffer and a mapped pinned one, in format 1. Users have files like this:
# never change it. NumPy is named by the path that both its versions 1 and 2 can load.
FORMAT_1 = (
    b"\x80\x02ccudamem.buffers.pickling\nrestore\nq\x00(K\x01X\x06\x00\x00\x00deviceq\x01"
    b"cnumpy.core.multiarray\n_reconstruct\nq\x02cnumpy\nndarray\nq\x03K\x00\x85q\x04"
    b"c_codecs\nencode\nq\x05X\x01\x00\x00\x00bq\x06X\x06\x00\x00\x00latin1q\x07\x86q\x08Rq\t"
    b"\x87q\nRq\x0b(K\x01K\x02K\x02\x86q\x0ccnumpy\ndtype\nq\rX\x02\x00\x00\x00i2q\x0e\x89\x88"
    b"\x87q\x0fRq\x10(K\x03X\x01\x00\x00\x00<q\x11NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tq\x12"
    b"b\x89h\x05X\x08\x00\x00\x00\x01\x00\x02\x00\x03\x00\x04\x00q\x13h\x07\x86q\x14Rq\x15tq\x16"
    b"b\x88K\x00tq\x17Rq\x18h\x00(K\x01X\x06\x00\x00\x00pinnedq\x19h\x02h\x03K\x00\x85q\x1ah\t"
    b"\x87q\x1bRq\x1c(K\x01K\x01\x85q\x1dh\rX\x02\x00\x00\x00f4q\x1e\x89\x88\x87q\x1fRq (K\x03"
    b"h\x11NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tq!b\x89h\x05X\x05\x00\x00\x00\x00\x00\xc3"
    b"\x80?q\"h\x07\x86q#Rq$tq%b\x89K\x03tq&Rq'\x86q(."
)

both_kinds = pytest.mark.parametrize("kind", [cm.DeviceBuffer, cm.PinnedHostBuffer])


def contents(buf):
    return buf.to_host() if isinstance(buf, cm.DeviceBuffer) else buf.numpy()


def pickled(buf, protocol=None):
    return pickle.loads(pickle.dumps(buf, protocol))


both_ways = pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])


@both_kinds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_survives_every_protocol(kind, dtype):
    data = sample((2, 3), dtype)
    buf = kind.from_host(data)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert_same(contents(pickled(buf, protocol)), data)


@both_kinds
@both_ways
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (5,)], ids=str)
def test_a_duplicate_has_its_own_memory(kind, duplicate, shape):
    data = sample(shape, "int16")
    buf = kind.from_host(data)
    twin = duplicate(buf)
    cm.DeviceBuffer.zeros(shape, "int16").copy_to(buf)
    assert type(twin) is kind and not twin.readonly
    assert_same(contents(twin), data)


@both_kinds
@both_ways
def test_readonly_and_identity_are_kept(kind, duplicate):
    buf = kind.zeros(4).as_readonly()
    first, second = duplicate([buf, buf])
    assert first is second and first is not buf and first.readonly


@both_kinds
def test_a_view_stores_only_its_own_bytes(kind):
    assert len(pickle.dumps(kind.zeros(2**20)[8:16])) < 1000


@both_kinds
def test_contents_can_travel_out_of_band(kind):
    data, parts = sample(2**16), []
    stored = pickle.dumps(kind.from_host(data), protocol=5, buffer_callback=parts.append)
    assert len(stored) < 1000
    assert_same(contents(pickle.loads(stored, buffers=map(bytes, parts))), data)


@both_kinds
@both_ways
def test_queued_work_comes_first(kind, duplicate):
    stream, buf = cm.Stream(), kind.zeros(64)
    source = cm.DeviceBuffer.full(64, 3, "uint8")
    with held_briefly(stream):
        source.copy_to_async(buf, stream=stream)
        twin = duplicate(buf)
    assert values(twin) == {3}


def test_a_stream_a_pool_and_an_owner_are_left_behind(pool):
    buf = cm.DeviceBuffer.full(4, 2, "uint8", stream=cm.Stream(), pool=pool)
    for source in (buf, cm.DeviceBuffer.from_ptr(buf.ptr, 4, owner=lambda: buf)):
        twin = pickled(source)
        assert (twin.pool, twin.stream) == (cm.get_pool(), cm.Device().default_stream)
        assert values(twin) == {2}


def test_pinned_buffers_keep_their_kind():
    for options in ({"mapped": True}, {"portable": False, "write_combined": True}):
        pin = cm.PinnedHostBuffer.zeros(8, **options)
        assert pickled(pin).flags == pin.flags
    array = whole_pages(4096)
    twin = pickled(cm.PinnedHostBuffer.register(array))
    array[:] = 1
    assert values(twin) == {0}


@both_kinds
def test_a_closed_buffer_cannot_be_pickled(kind):
    buf = kind(4)
    buf.close()
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(buf)


def test_a_new_process_gets_equal_contents():
    buffers = [
        cm.DeviceBuffer.from_host(np.arange(6).reshape(2, 3)),
        cm.DeviceBuffer.full(2, 1.5, ml_dtypes.bfloat16),
        cm.PinnedHostBuffer.from_host(b"ab"),
    ]
    script = f"""
        import pickle
        ints, floats, pin = pickle.loads({pickle.dumps(buffers)!r})
        print(ints.to_host().tolist(), floats.dtype, floats.to_host().tolist(), bytes(pin))
    """
    assert run_script(script) == "[[0, 1, 2], [3, 4, 5]] bfloat16 [1.5, 1.5] b'ab'\n"


def test_a_stored_pickle_of_format_1_loads():
    buf, pin = pickle.loads(FORMAT_1)
    assert_same(buf.to_host(), np.array([[1, 2], [3, 4]], "int16"))
    assert_same(pin.numpy(), np.array([1.5], "float32"))
    assert buf.readonly and not pin.readonly
    assert pin.flags == cm.HostFlags.PORTABLE | cm.HostFlags.MAPPED


def test_a_later_format_asks_for_a_newer_version():
    with pytest.raises(ValueError, match="format 99.*newer"):
        pickle.loads(FORMAT_1.replace(b"(K\x01X\x06", b"(K\x63X\x06"))


def test_a_buffer_from_a_device_that_is_absent_loads_on_the_default_one():
    buf, _ = pickle.loads(FORMAT_1.replace(b"b\x88K\x00t", b"b\x88K\xfft"))
    assert buf.device == cm.Device() and values(buf) == {1, 2, 3, 4}


@pytest.mark.sim
def test_a_buffer_comes_back_on_its_own_device():
    script = """
        import copy, pickle
        buf = cm.DeviceBuffer.zeros(4, device=1)
        print(pickle.loads(pickle.dumps(buf)).device.ordinal, copy.deepcopy(buf).device.ordinal)
    """
    assert run_script(script, CUDAMEM_DRIVER="sim", CUDAMEM_SIM_DEVICES=2) == "1 1\n"

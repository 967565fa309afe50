"""Setting every item or byte of a buffer."""

import datetime

import ml_dtypes
import numpy as np
import pytest
from support import MIB
from support.buffers import DTYPES, PACKED, assert_same, is_stuck, sample, values

import cudamem as cm

GUARD = 0xEE


def check_fill(item, count, offset=0):
    """Fill `count` items that start `offset` bytes into a buffer, and nothing around them."""
    end = offset + len(item) * count
    whole = cm.DeviceBuffer.full(end + 16, GUARD, "uint8")
    whole[offset:end].view(f"V{len(item)}").fill(np.void(item))
    expected = bytes([GUARD]) * offset + item * count + bytes([GUARD]) * 16
    assert_same(whole.to_host(), np.frombuffer(expected, "uint8"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_full_and_zeros_match_numpy(dtype):
    value = np.array("añb", dtype)[()] if dtype.kind == "U" else sample(1, dtype, seed=3)[0]
    expected = np.empty((5, 7), dtype)
    expected[...] = value
    assert_same(cm.DeviceBuffer.full((5, 7), value, dtype).to_host(), expected)
    assert_same(cm.DeviceBuffer.zeros((5, 7), dtype).to_host(), np.zeros((5, 7), dtype))


@pytest.mark.parametrize("value", [True, 7, 2.5, 1j, np.float16(3), np.int8(-1), b"ab"], ids=repr)
def test_full_takes_its_dtype_from_the_value(value):
    assert_same(cm.DeviceBuffer.full(3, value).to_host(), np.full(3, value))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", -128),
        ("int32", 3.0),
        ("int64", -(2**63)),
        ("uint64", 2**64 - 1),
        ("bool", 1),
        ("float16", 0.1),
        ("float32", -0.0),
        ("float32", float("nan")),
        ("float32", float("-inf")),
        ("float64", np.array(2, ">i4")),
        ("complex64", 2),
        (ml_dtypes.bfloat16, 1.5),
        (ml_dtypes.float8_e4m3fn, -3),
        (ml_dtypes.float4_e2m1fn, 5.9),
        ("M8[D]", "2024-02-29"),
        ("M8[ns]", datetime.datetime(2200, 1, 1)),
        ("M8[s]", "NaT"),
        ("m8[ms]", np.timedelta64(2, "s")),
        ("S5", b"ab"),
        (PACKED, (7, (1.0, 2.0, 3.0), b"xyz")),
    ],
    ids=str,
)
def test_a_value_is_converted_as_numpy_would(dtype, value):
    buf, expected = cm.DeviceBuffer(9, dtype), np.zeros(9, dtype)
    buf.fill(value)
    expected[...] = value
    assert_same(buf.to_host(), expected)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint8", -1),
        ("uint8", np.int64(300)),
        ("int64", 2**63),
        ("int32", 1.5),
        ("int32", float("nan")),
        ("bool", 2),
        ("float16", 1e6),
        ("float32", 1j),
        ("float32", "1.5"),
        ("float32", None),
        ("float32", [1.0, 2.0]),
        (ml_dtypes.float8_e4m3fn, 1000.0),
        (ml_dtypes.int4, 100),
        ("S2", b"abc"),
        ("i4,f4", (1, 2, 3)),
        ("i4,f4", (1.5, 2)),
        ("S2,f4", (b"abc", 2)),
        ("M8[ns]", "3000-01-01"),
        ("M8[ns]", np.datetime64("3000-01-01")),
        ("M8[ns]", datetime.datetime(3000, 1, 1)),
        ("M8[D]", "2024-02-29T12"),
        ("m8[ns]", np.timedelta64(10**6, "D")),
        ("m8[s]", np.timedelta64(1500, "ms")),
        ("M8[ns],f4", (np.datetime64("3000-01-01"), 1)),
        ("V2", b"abc"),
        ("complex64", 1e60j),
        (ml_dtypes.float4_e2m1fn, 100.0),
        (ml_dtypes.float4_e2m1fn, float("nan")),
        (ml_dtypes.float6_e3m2fn, float("inf")),
        (ml_dtypes.float8_e4m3fn, float("inf")),
        (ml_dtypes.float8_e8m0fnu, -1.0),
    ],
    ids=str,
)
def test_a_value_that_does_not_fit_is_refused_and_nothing_is_written(dtype, value):
    buf = cm.DeviceBuffer.zeros(2, dtype)
    with pytest.raises((TypeError, ValueError, OverflowError)):
        buf.fill(value)
    with pytest.raises((TypeError, ValueError, OverflowError)):
        cm.DeviceBuffer.full(2, value, dtype)
    assert values(buf.view("uint8")) == {0}


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 64, 257])
def test_items_of_any_size_at_any_address(size):
    for offset in (0, 1, 2, 4):
        for count in (1, 2, 101):
            check_fill(sample(size, seed=size).tobytes(), count, offset)


@pytest.mark.parametrize(
    "item",
    [b"aaaaaaaa", b"abababab", b"abcdabcd", b"abcabc", b"aaaaaaab", b"abbbbbbb", b"aaaaabcdeeee"],
)
def test_items_that_repeat_within_themselves(item):
    for offset in range(4):
        check_fill(item, 33, offset)


@pytest.mark.parametrize("item", [b"a" * 60 + b"b" * 41, b"abcd" + bytes(124)], ids=["odd", "even"])
def test_large_fills_end_exactly(item):
    seed = 4 * MIB // len(item)  # from here on, what is filled is doubled by copies
    for count in (seed, seed + 1, 2 * seed, 3 * seed - 1):
        check_fill(item, count, offset=len(item))


def test_an_item_larger_than_the_doubling_threshold():
    check_fill(b"head" + bytes(5 * MIB) + b"tail", 3)


def test_memset_and_zero_set_bytes_whatever_the_dtype():
    buf = cm.DeviceBuffer.full(6, 1, "int32")
    buf[1:3].memset(np.uint8(255))
    buf[3].memset(1)
    buf[4:5].zero()
    assert buf.to_host().tolist() == [1, -1, -1, 0x01010101, 0, 1]


def test_memset_takes_only_a_byte():
    buf = cm.DeviceBuffer.zeros(4)
    for byte in (-1, 256, 2**32 + 1, 2**64 + 1):
        with pytest.raises(ValueError, match="0 to 255"):
            buf.memset(byte)
    for byte in (1.0, b"a", None):
        with pytest.raises(TypeError, match="byte"):
            buf.memset(byte)
    assert values(buf) == {0}


def test_zeros_clears_reused_memory(pool):
    with cm.DeviceBuffer.full(1000, 9, "uint8", pool=pool) as dirty:
        address = dirty.ptr
    clean = cm.DeviceBuffer.zeros(1000, pool=pool)
    assert clean.ptr == address and values(clean) == {0}


def test_fills_are_queued_and_keep_their_value():
    stream = cm.Stream()
    value = np.array(1.25)
    cm.DeviceBuffer.full(100, value).to_host()  # a GPU may load its kernel for this on first use
    buf = cm.DeviceBuffer.zeros(100, "float64", stream=stream)
    with cm.testing.hold(stream):
        buf.fill(value)
        value[...] = 0
        assert is_stuck(stream)
    assert values(buf) == {1.25}


@pytest.mark.sim
@pytest.mark.parametrize(
    ("dtype", "value", "function"),
    [
        ("float64", 0, "cuMemsetD8Async"),
        ("int64", -1, "cuMemsetD8Async"),
        ("float16", 1.5, "cuMemsetD16Async"),
        ("float32", 1.5, "cuMemsetD32Async"),
        ("complex64", 1.5 + 1.5j, "cuMemsetD32Async"),
    ],
)
def test_a_short_pattern_is_one_memset(dtype, value, function):
    buf = cm.DeviceBuffer(1000, dtype)
    before = cm.testing.calls()
    buf.fill(value)
    made = {name: n - before.get(name, 0) for name, n in cm.testing.calls().items()}
    assert {name: n for name, n in made.items() if n and name.startswith("cuMem")} == {function: 1}


@pytest.mark.sim
def test_a_failed_fill_raises_and_the_buffer_still_works():
    buf = cm.DeviceBuffer(100, "float64")
    with cm.testing.fail("cuMemsetD2D32Async"), pytest.raises(cm.CudaError, match="filling"):
        buf.fill(0.1)
    buf.fill(0.2, stream=cm.Stream())
    assert values(buf) == {0.2}


@pytest.mark.parametrize("dtype", ["i4", "f4", "u8"])
def test_a_fill_takes_what_is_an_integer_only_by_index(dtype):
    class Seven:
        def __index__(self):
            return 7

    assert values(cm.DeviceBuffer.full(2, Seven(), dtype)) == {7}

"""A file gives the right values, or an error that names it and the cause."""

import gzip
import json
import os
import pickle
import struct
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import run_script
from support.files import (
    RECORD,
    assert_same,
    entry,
    open_descriptors,
    read_column,
    sample,
    write_header,
    write_llmc,
    write_megatron,
    write_npy,
    write_safetensors,
    write_sharded,
)

import cudamem as cm
from cudamem.data import Rows, Tokens

READERS = {
    "load": cm.load,
    "rows": lambda path: Rows(path, dtype="uint8"),
    "tokens": lambda path: Tokens(path, 2, dtype="uint8"),
}
TOKENS = sample(41, "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "the file"


def refused(cause, error=ValueError):
    return pytest.raises(error, match=f"the file.*: .*{cause}")


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class TestFirstBytesDecide:
    @pytest.mark.parametrize("name", ["a.bin", "a.safetensors", "a"])
    def test_a_header_is_never_read_as_data(self, tmp_path, name):
        for write in (write_npy, write_llmc):
            path = write(tmp_path / name, TOKENS)
            assert_same(read_column(Rows(path, dtype="uint16")), TOKENS)
            assert_same(read_column(Tokens(path, 40, dtype="uint16"))[0], TOKENS[:40].astype("i8"))
            assert_same(cm.load(path).to_host(), TOKENS)

    @pytest.mark.parametrize("tensors", [{}, {"x": TOKENS}])
    def test_safetensors_under_another_name(self, tmp_path, tensors):
        path = write_safetensors(tmp_path / "the file.npy", tensors)
        assert list(cm.load(path)) == list(tensors)
        with refused("holds uint16, not uint8" if tensors else "no columns"):
            Rows(path, dtype="uint8")

    def test_a_headerless_npy_asks_for_a_dtype(self, tmp_path):
        path = tmp_path / "the file.npy"
        TOKENS.tofile(path)
        for read in (Rows, lambda path: Tokens(path, 4), cm.load):
            with refused("a dtype"):
                read(path)
        assert_same(read_column(Rows(path, dtype="uint16")), TOKENS)

    @pytest.mark.parametrize(
        "start", [b"\x80\x02", b"\x80\x04\x95", b"PK", b"\x1f\x8b", b"{", b"\2" + bytes(7) + b"{"]
    )
    def test_raw_data_that_only_begins_like_something(self, path, start):
        path.write_bytes(start + bytes(range(40)))
        assert read_column(Rows(path, dtype="uint8")).tobytes() == path.read_bytes()

    @pytest.mark.parametrize("reader", READERS)
    @pytest.mark.parametrize("protocol", [None, 2, 3, 4, 5])
    def test_nothing_is_unpickled(self, path, reader, protocol):
        trap = Trap(path.with_name("sprung"))
        if protocol is None:
            write_npy(path, np.array([trap]))
        else:
            path.write_bytes(pickle.dumps(trap, protocol))
        with refused("nothing is ever unpickled"):
            READERS[reader](path)
        assert not os.path.exists(trap.path)

    @pytest.mark.parametrize("reader", READERS)
    def test_containers_are_named(self, path, reader):
        for data, cause in [
            (b"PK\x03\x04" + bytes(60), "zip archive"),
            (gzip.compress(b"tokens"), "compressed"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (b"\x89HDF\r\n\x1a\n", "HDF5"),
        ]:
            path.write_bytes(data)
            with refused(cause):
                READERS[reader](path)

    @pytest.mark.parametrize("reader", READERS)
    def test_a_pipe_does_not_hang(self, path, reader):
        os.mkfifo(path)
        with refused("not a regular file"):
            READERS[reader](path)

    def test_a_folder_is_not_a_source(self, tmp_path):
        with pytest.raises(IsADirectoryError, match=tmp_path.name):
            Rows(tmp_path, dtype="uint8")


def npy_with(path, text, version=1):
    length = struct.pack("<H" if version == 1 else "<I", len(text))
    path.write_bytes(b"\x93NUMPY" + bytes([version, 0]) + length + text.encode() + bytes(64))
    return path


class TestNamedCauses:
    @pytest.mark.parametrize(
        "write",
        [write_npy, write_llmc, lambda path, data: write_safetensors(path, {"x": data})],
        ids=["npy", "llmc", "safetensors"],
    )
    def test_cut_at_any_byte(self, path, write):
        size = write(path, TOKENS[:4]).stat().st_size
        before = open_descriptors()
        for left in reversed(range(size)):
            os.truncate(path, left)
            with refused("cut short" if left > 8 else ""):
                cm.load(path)
        assert open_descriptors() == before

    def test_sources_one_byte_short(self, path):
        write_megatron(path.with_name("the file-a"), TOKENS)
        write_megatron(path.with_name("the file-b"), TOKENS)
        write_npy(path.with_name("the file.npy"), np.zeros((4, 4), "u2", order="F"))
        TOKENS.tofile(path)
        for suffix in ("-a.bin", "-b.idx", ".npy", ""):
            name = f"{path}{suffix}"
            os.truncate(name, os.path.getsize(name) - 1)
            with refused("cut short"):
                Rows(name, dtype="uint16")

    @pytest.mark.parametrize(
        ("start", "cause"),
        [
            (struct.pack("<Q", 100_000_001) + b'{"weight":{"dtype"', "limit of 100 MB"),
            (struct.pack("<Q", 2**64 - 1) + b'{"weight":{"dtype"', "limit of 100 MB"),
            (b"\x93NUMPY\2\0" + struct.pack("<I", 100_000_001), "limit of 1 MB"),
            (b'{"weight_map": {' + b" " * 300, "limit of 100 MB"),
        ],
        ids=["safetensors", "absurd", "npy", "index"],
    )
    def test_a_huge_header_is_not_read(self, path, start, cause):
        path.write_bytes(start)
        os.truncate(path, 2**28)
        with refused(cause):
            cm.load(path)

    @pytest.mark.parametrize(
        ("descr", "shape", "cause"),
        [
            ("'<f4'", "(-1,)", "negative"),
            ("'<f4'", f"({2**62}, 4)", "too large"),
            ("'<f4'", f"(0, {2**70})", "too large"),
            ("'<f4'", "(1,) * 2", "damaged"),
            ("'<f4'", "(" * 500, "damaged"),
            ("'<f4'", str((1,) * 33), "dimensions"),
            ("'<U0'", "(1,)", "no size"),
            ("'what'", "(1,)", "damaged"),
            ("[('a', '|O')]", "(1,)", "unpickled"),
        ],
        ids=range(9),
    )
    def test_npy(self, path, descr, shape, cause):
        npy_with(path, f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}")
        with refused(cause):
            cm.load(path)

    def test_more_empty_rows_than_a_source_can_number(self, path):
        with refused("rows; the limit"):
            Rows(write_npy(path, np.empty((2**62, 0), "u1")))

    def test_a_header_from_python_2(self, path):
        npy_with(path, "{'descr': '<i8', 'fortran_order': False, 'shape': (2L, 4L), }")
        assert cm.load(path).shape == (2, 4)

    def test_a_future_npy(self, path):
        with refused("version 4.0"):
            cm.load(npy_with(path, "{}", 4))

    @pytest.mark.parametrize(
        ("header", "cause"),
        [
            ({"a": entry("U8", [6], 0, 6), "b": entry("U8", [4], 4, 8)}, "'a' and 'b' overlap"),
            ({"a": entry("U8", [8], 0, 8), "b": entry("U8", [8], 0, 8)}, "overlap"),
            ({"a": entry("U8", [9], 0, 9)}, "cut short.*'a'"),
            ({"a": entry("U8", [4], 4, 8)}, "belong to none"),
            ({"a": entry("U8", [4], 0, 4)}, "4 bytes after"),
            ({"a": entry("F32", [3], 0, 8)}, "takes 12 bytes"),
            ({"a": entry("U8", [2**63, 2**63], 0, 8)}, "too large"),
            ({"a": entry("U8", [-2, -4], 0, 8)}, "valid"),
            ({"a": entry("U8", [8.0], 0, 8)}, "valid"),
            ({"a": entry("U8", [8], 8, 0)}, "valid"),
            ({"a": entry(["U8"], [8], 0, 8)}, "valid"),
            ({"a": None}, "valid"),
            (b'{"a": {}, "a": {}}', "'a' appears twice"),
            (b'{"a\xff": {}}', "damaged"),
            pytest.param(b'{"a":' + b"[" * 200_000, "damaged", id="nested"),
        ],
    )
    def test_safetensors(self, path, header, cause):
        with refused(cause):
            cm.load(write_header(path, header, bytes(8)))

    @pytest.mark.parametrize(
        ("offset", "value", "cause"),
        [(4, 2, "version 2"), (8, 40, "2 bytes after"), (8, 42, "cut short"), (8, -1, "negative")],
    )
    def test_llmc(self, path, offset, value, cause):
        data = bytearray(write_llmc(path, TOKENS).read_bytes())
        struct.pack_into("<i", data, offset, value)
        path.write_bytes(data)
        with refused(cause):
            Tokens(path, 4)

    @pytest.mark.parametrize(
        ("offset", "value", "cause"),
        [(9, 2, "version 2"), (17, 7, "integer"), (17, 1, "lists only"), (18, 1, "bytes more")],
    )
    def test_megatron(self, path, offset, value, cause):
        with open(f"{write_megatron(path, TOKENS)}.idx", "r+b") as index:
            index.seek(offset)
            index.write(bytes([value]))
        with refused(cause):
            Tokens(path, 4)


def npy_bytes(text):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text


def safetensors_bytes(text):
    return struct.pack("<Q", len(text)) + text


def numbered(member, count):
    return b",".join(member % n for n in range(count))


HUGE = {
    "npy of 9.8 MB": lambda: npy_bytes(b"[" + b"0," * 4_900_000 + b"]"),
    "npy of small items": lambda: npy_bytes(b"[" + b"0," * 490_000 + b"]"),
    "npy just within": lambda: npy_bytes(b"[" + b"0," * 99_000 + b"]"),
    "npy with a syntax error": lambda: npy_bytes(b"[" + b"'abcdefg'," * 90_000 + b"] ]"),
    "npy with an f-string": lambda: npy_bytes(b"f'" + b"{a}" * 330_000 + b"'"),
    "safetensors of lists": lambda: safetensors_bytes(b'{"weights_":[' + b"[]," * 10**7 + b"0]}"),
    "safetensors of dicts": lambda: safetensors_bytes(b'{"weights_":[' + b"{}," * 10**7 + b"0]}"),
    "index of lists": lambda: b'{"weight_map":[' + b"[]," * 10**7 + b"0]}",
    "index of shards": lambda: (
        b'{"weight_map":{' + b",".join(b'"%d":"%d"' % (n, n) for n in range(200_000)) + b"}}"
    ),
}


class TestHeaderLimits:
    @pytest.mark.parametrize("kind", HUGE)
    def test_a_refusal_takes_little_memory_and_time(self, path, kind):
        path.write_bytes(HUGE[kind]())
        script = f"""
            import resource, time
            cm.load
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 5,) * 2)
            try:
                cm.load({str(path)!r})
            except ValueError as error:
                print(error)
        """
        message = run_script(script)
        assert message.startswith(str(path)) and "MemoryError" not in message
        assert "limit" in message or "damaged" in message

    def test_a_wide_table_is_within_them(self, path):
        data = np.zeros(2, [(f"column_{n}", "u1") for n in range(30_000)])
        assert Rows(write_npy(path, data, (2, 0))).dtype == data.dtype

    def test_a_large_index_is_within_them(self, path):
        write_safetensors(path.with_name("a"), {"t7": TOKENS})
        path.write_bytes(b'{"weight_map":{' + numbered(b'"t%d":"a"', 500_000) + b"}}")
        assert_same(cm.load(path, names="t7")["t7"].to_host(), TOKENS)

    def test_what_could_not_be_loaded_is_not_saved(self, path):
        with pytest.raises(ValueError, match="limit"):
            cm.save(path, np.zeros(1, [(f"c{n}", "u1") for n in range(40_000)]))
        with pytest.raises(ValueError, match="limit"):
            cm.save(path, {}, metadata={"notes": "," * 3_000_000})
        assert not path.exists()


# Replace a few bytes with a few others, often ones that keep the text well formed.
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1000),
        st.integers(0, 2),
        st.binary(max_size=2) | st.text("0123456789-., []()\"'{}<>", max_size=2).map(str.encode),
        st.booleans(),
    ),
    min_size=1,
    max_size=2,
)
MANY = settings(max_examples=100)


def damage(path, edits, header_bytes):
    data = bytearray(path.read_bytes())
    for position, removed, added, in_place in edits:
        position %= header_bytes
        data[position : position + (len(added) if in_place else removed)] = added
    path.write_bytes(data)


def attempt(read, path):
    """What `read` gives; None if it raises an error that names the file, or one beside it."""
    try:
        return read(path)
    except (ValueError, OSError) as error:
        assert str(path.parent) in str(error)
        return None


class TestRandomDamage:
    @MANY
    @given(EDITS, st.sampled_from(["<f4", ">i2", RECORD]), st.sampled_from("CF"), st.integers(1, 3))
    def test_npy_agrees_with_numpy(self, path, edits, dtype, order, version):
        data = np.asarray(sample((4, 3), dtype), order=order)
        write_npy(path, data, (version, 0))
        damage(path, edits, path.read_bytes().index(b"}") + 4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stray escapes, and old names of dtypes
            buf, rows = attempt(cm.load, path), attempt(Rows, path)
            if buf is not None:
                assert_same(buf.to_host(), np.load(path))
            if rows is not None:
                assert_same(read_column(rows), np.load(path))

    @MANY
    @given(EDITS)
    def test_safetensors_agrees_with_the_package(self, path, edits):
        package = pytest.importorskip("safetensors.numpy")
        tensors = {"a": sample((2, 3)), "b": sample(4, "i2"), "c": sample(0)}
        package.save_file(tensors, path)
        damage(path, edits, path.stat().st_size - 32)
        if (loaded := attempt(cm.load, path)) is not None:
            expected = package.load(path.read_bytes())
            assert loaded.keys() == expected.keys()
            for name, buf in loaded.items():
                assert_same(buf.to_host(), expected[name])

    @MANY
    @given(EDITS)
    def test_an_index(self, tmp_path, edits):
        tensors = write_sharded(tmp_path, [{"a": sample(2)}, {"b": sample(3, seed=1)}])
        index = tmp_path / "model.safetensors.index.json"
        damage(index, edits, index.stat().st_size)
        if (loaded := attempt(cm.load, index)) is not None:
            assert list(loaded) == list(json.loads(index.read_text())["weight_map"])
            for name, buf in loaded.items():
                assert_same(buf.to_host(), tensors[name])

    @MANY
    @given(EDITS)
    def test_llmc(self, path, edits):
        damage(write_llmc(path, TOKENS), edits, 16)
        if (rows := attempt(Rows, path)) is not None:
            assert_same(read_column(rows), TOKENS)

    @MANY
    @given(EDITS)
    def test_megatron(self, path, edits):
        index = write_megatron(path, TOKENS).with_suffix(".idx")
        damage(index, edits, index.stat().st_size)
        if (rows := attempt(Rows, path)) is not None:
            assert read_column(rows).tolist() == TOKENS.tolist()

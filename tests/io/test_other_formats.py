"""Archives, tables, media and text are refused by name, and raw data is not taken for them."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import struct
import tarfile
import wave
import zlib
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from support.files import assert_same, read_column, sample

import cudamem as cm
from cudamem.data import Rows, Tokens

TOKENS = np.random.default_rng(0).integers(0, 50257, 5000).astype("uint16")
BODY = TOKENS.tobytes()
PROSE = "".join(f"Line {n}: a naïve sentence, of no great length.\n" for n in range(300))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shard.bin"


def assert_refused(path, name, dtypes=("uint8", "uint16")):
    readers = [cm.load, Rows, lambda path: Tokens(path, 2)]
    for dtype in dtypes:
        readers.append(lambda path, dtype=dtype: Rows(path, dtype=dtype))
        readers.append(lambda path, dtype=dtype: Tokens(path, 2, dtype=dtype))
    for read in readers:
        with pytest.raises(ValueError) as caught:
            read(path)
        where, _, cause = str(caught.value).partition(": ")
        assert where == str(path) and name in cause and "dtype" not in cause


def tar(form):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        member = tarfile.TarInfo("000é.cls")
        member.size = len(BODY)
        archive.addfile(member, io.BytesIO(BODY))
    return file.getvalue()


def wav():
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(BODY)
    return file.getvalue()


def gzip_with(flags, fields):
    plain = gzip.compress(BODY)
    return plain[:3] + bytes([flags]) + plain[4:10] + fields + plain[10:]


def tiff(mark, order):
    entries = [struct.pack(order + "HHII", tag, 4, 1, 8) for tag in (254, 256, 257, 258, 259)]
    start = mark + struct.pack(order + "HI", 42, 8 + len(BODY))
    return start + BODY + struct.pack(order + "H", 5) + b"".join(entries) + bytes(4)


CONTAINERS = [
    ("gzip", gzip_with(1, b"")),
    ("gzip", gzip_with(4, struct.pack("<H", 60000) + bytes(60000))),
    ("gzip", gzip_with(24, b"name\0comment\0")),
    ("gzip", gzip.compress(BODY)[:6000]),
    ("zlib", zlib.compress(BODY)),
    ("bzip2", bz2.compress(b"")),
    ("lzma", lzma.compress(BODY, lzma.FORMAT_ALONE)),
    ("lz4", b"\x04\x22\x4d\x18\x64\x40\xa7" + BODY),
    ("Blosc", struct.pack("<4B3I", 2, 1, 33, 2, 40000, 40000, 16 + len(BODY)) + BODY),
    ("7z", b"7z\xbc\xaf\x27\x1c\0\4" + BODY),
    *[("tar", tar(f)) for f in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)],
    ("TFRecord", bytes(8) + b"\x29\x03\x98\x07\xd8\xea\x82\xa2"),
    ("RecordIO", (struct.pack("<II", 0xCED7230A, len(BODY)) + BODY) * 2),
    ("MDS", struct.pack("<4I", 2, 18, 5018, 10018) + b"{}" + BODY),
    ("MNIST", struct.pack(">4I", 0x803, 100, 10, 10) + BODY),
    ("MNIST", struct.pack(">2I", 0x801, len(BODY)) + BODY),
    ("LMDB", bytes(10) + b"\x08" + bytes(5) + struct.pack("<II", 0xBEEFC0DE, 1) + BODY),
    ("Avro", b"Obj\1\4\x14avro.codec\x08null" + BODY),
    ("NetCDF", b"CDF\1" + struct.pack(">3I", 0, 10, 1) + BODY),
    ("NetCDF", b"CDF\5" + struct.pack(">QI", 0, 10) + BODY),
    ("HDF5", bytes(512) + b"\x89HDF\r\n\x1a\n" + BODY),
    ("FITS", (b"SIMPLE  =" + b"T".rjust(21)).ljust(2880) + BODY),
    ("MATLAB", b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM" + BODY),
    ("TIFF", tiff(b"II", "<")),
    ("TIFF", tiff(b"MM", ">")),
    ("JPEG", b"\xff\xd8\xff\xdb\0\x43" + bytes(65) + b"\xff\xc0" + BODY + b"\xff\xd9"),
    ("BMP", b"BM" + struct.pack("<4I", 18 + len(BODY), 0, 54, 40) + BODY),
    ("GIF", b"GIF89a" + BODY + b"\0;"),
    ("Netpbm", b"P5\n100 100\n255\n" + BODY),
    ("DICOM", bytes(128) + b"DICM\2\0" + BODY),
    ("NIfTI", struct.pack("<I340x", 348) + b"n+1\0" + BODY),
    ("WAV", wav()),
    ("FLAC", b"fLaC\0\0\0\x22" + BODY),
    ("MP3", b"ID3\4\0\0\0\0\1\0" + BODY),
    ("MP4", b"\0\0\0\x20ftypisom" + BODY),
    *[("UTF-16", ("\ufeff" + PROSE).encode(f"utf-{n}")) for n in ("16-le", "16-be", "32-le")],
]


class TestContainers:
    @pytest.mark.parametrize(("name", "data"), CONTAINERS, ids=[name for name, _ in CONTAINERS])
    def test_they_are_named(self, path, name, data):
        path.write_bytes(data)
        assert_refused(path, name)

    def test_sqlite(self, path):
        with closing(sqlite3.connect(path)) as database:
            database.execute("create table tokens (id)")
        assert_refused(path, "SQLite")

    @pytest.mark.parametrize("legacy", [False, True])
    @pytest.mark.parametrize("metadata", [None, {"huggingface": "x" * 9000}], ids=["bare", "long"])
    def test_an_arrow_stream(self, path, legacy, metadata):
        arrow = pytest.importorskip("pyarrow")
        table = arrow.table({"input_ids": TOKENS}, metadata=metadata)
        options = arrow.ipc.IpcWriteOptions(use_legacy_format=legacy)
        with arrow.ipc.new_stream(str(path), table.schema, options=options) as writer:
            writer.write_table(table)
        with pytest.raises(ValueError, match="Arrow stream.*cudamem.data.Rows"):
            cm.load(path)
        assert_same(read_column(Rows(path, dtype="uint16")), TOKENS)

    @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
    @pytest.mark.parametrize(
        ("name", "write", "options"),
        [
            ("Feather", "write_feather", {"version": 1}),
            ("Feather", "write_feather", {"version": 2}),
            ("ORC", "write_table", {}),
            ("Parquet", "write_table", {}),
        ],
    )
    def test_other_tables(self, path, name, write, options):
        module = pytest.importorskip(f"pyarrow.{name.lower()}")
        table = pytest.importorskip("pyarrow").table({"input_ids": TOKENS.astype("int32")})
        getattr(module, write)(table, str(path), **options)
        assert_refused(path, name)


TABLES = [
    ("CSV", "label,pixel\n" + "".join(f"{n},{n % 7}\n" for n in range(2000))),
    ("CSV", "1.5\t-2e3\r\n0\t4\r\n"),
    ("JSON", json.dumps(TOKENS.tolist())),
    ("JSON", json.dumps({"ids": TOKENS.tolist()}, indent=2)),
    ("JSONL", '{"text": "naïve"}\n' * 500),
]


class TestText:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
    def test_prose_is_bytes_and_nothing_wider(self, path, encoding):
        path.write_text(PROSE, encoding)
        assert_refused(path, "plain text", ["uint16", "int32", "bool", "bfloat16"])
        data = np.fromfile(path, "uint8")
        assert_same(read_column(Rows(path, dtype="uint8")), data)
        assert read_column(Tokens(path, 9, dtype="uint8"))[0].tolist() == data[:9].tolist()

    @pytest.mark.parametrize(("name", "text"), TABLES, ids=[name for name, _ in TABLES])
    def test_a_table_is_bytes_only_as_tokens(self, path, name, text):
        path.write_bytes(text.encode())
        assert_refused(path, name, ["uint16"])
        with pytest.raises(ValueError, match=name):
            Rows(path, dtype="uint8")
        assert len(Tokens(path, 1, dtype="uint8")) == path.stat().st_size - 1

    @pytest.mark.parametrize(
        ("name", "data"),
        [("a.csv", b"a,b\n" * 9), ("a.txt", b"ACGT" * 9), ("a.TXT", "ab c".encode("utf-16-le"))],
    )
    def test_a_name_settles_a_doubt(self, tmp_path, name, data):
        (tmp_path / name).write_bytes(data)
        assert_refused(tmp_path / name, "text", ["uint16"])

    def test_lines_of_one_width(self, path):
        path.write_bytes(b"one 1\ntwo 2\n")
        assert read_column(Rows(path, dtype="S6")).tolist() == [b"one 1\n", b"two 2\n"]


STARTS = [
    b"\x1f\x8b\x08\0", b"\x1f\x8b\x08\4", b"\x78\x9c", b"\xff\xfe", b"\xfe\xff", b"\xff" * 4,
    b"\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0", b"II*\0\x08\0\0\0", b"BM", b"ORC\0", b"FEA1", b"RIFF",
    b"Obj\1", b"CDF\1", b"\0\0\x08\1", b"\xff\xd8\xff\xdb", b"\x10" + bytes(7), b"some text, ",
]  # fmt: skip
RAW = {
    "characters": np.array([ord(letter) for letter in PROSE], "uint16"),
    "printable range": np.arange(0x2020, 0x207F, dtype="uint16"),
    "one printable token": np.full(100, 0x0A41, "uint16"),
    "one printable float": np.full(100, 0.02, "float32"),
    "letters": np.random.default_rng(0).integers(65, 91, 200, "uint8").view("uint16"),
    "positive fp8": np.arange(0x20, 0x7F, dtype="uint8").view(ml_dtypes.float8_e4m3fn),
    "zeros": np.zeros(5000, "uint16"),
    "counting": np.arange(5000, dtype="uint32"),
    "ignored labels": np.full(5000, -1, "int32"),
}


class TestRawData:
    @pytest.mark.parametrize("start", STARTS)
    def test_tokens_that_begin_like_a_format(self, path, start):
        path.write_bytes(start.ljust(12 if len(start) % 2 else 0) + BODY)
        assert_same(read_column(Rows(path, dtype="uint16")), np.fromfile(path, "uint16"))

    @pytest.mark.parametrize("start", [[376], [35615, 8, 1000, 2000, 3000]], ids=["zlib", "gzip"])
    def test_a_run_of_one_token_that_would_inflate(self, path, start):
        for token in TOKENS[:300]:
            np.array(start + [token] * 5000, "uint16").tofile(path)
            assert len(Rows(path, dtype="uint16")) == len(start) + 5000

    @pytest.mark.parametrize("kind", RAW)
    def test_regular_data(self, path, kind):
        RAW[kind].tofile(path)
        assert_same(read_column(Rows(path, dtype=RAW[kind].dtype)), RAW[kind])

    @pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64", "bfloat16", "float32"])
    def test_random_data(self, path, dtype):
        for seed in range(200):
            data = sample(64 + seed, dtype, seed)
            data.tofile(path)
            assert len(Rows(path, dtype=dtype)) == len(data)

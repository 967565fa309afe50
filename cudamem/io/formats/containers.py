"""Recognising the archives, tables, media and models that cannot be read in place.

Raw data can begin with anything. So a signature is either long enough to make an accident remote,
or comes with a check of the structure behind it.
"""

import contextlib
import math
import re
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from cudamem.io.formats.files import File
from cudamem.runtime.suffixes import suffix

_Check: TypeAlias = Callable[[File], object]

_SAMPLE_BYTES = 4096
# gzip with a known level and system; or zlib with a first block that is stored or has its own code.
_USUAL_DEFLATE = re.compile(
    rb"\x1f.{7}[\0\x02\x04][\0-\x0d\xff]|x.[%b]"
    % re.escape(bytes(byte for byte in range(256) if byte & 6 != 2)),
    re.DOTALL,
)
_IDX_ITEM_BYTES = {8: 1, 9: 1, 11: 2, 12: 4, 13: 4, 14: 8}


def _fields(file: File, offset: int, layout: str) -> tuple[Any, ...]:
    """Raises struct.error if they are not within the file."""
    return struct.unpack(layout, file.peek(offset, struct.calcsize(layout)))


def _ends(pattern: bytes) -> _Check:
    return lambda file: re.search(pattern + rb"\Z", file.tail(16), re.DOTALL)


def _named(*suffixes: str) -> _Check:
    return lambda file: suffix(file.path) in suffixes


def _holds_its_size(offset: int) -> _Check:
    return lambda file: _fields(file, offset, "<I") == (file.size,)


def _inflates(file: File) -> bool:
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # with a gzip or a zlib header
    try:
        data = stream.decompress(file.peek(0, 2**17), 2**16)  # a gzip header can take 64 KiB
    except zlib.error:
        return False
    # A run of one token can decode for ever, so short of the checksum the header must be usual too.
    return stream.eof or (len(data) >= _SAMPLE_BYTES and bool(_USUAL_DEFLATE.match(file.head)))


def _is_tar(file: File) -> bool:
    """The header holds the sum of its bytes, in octal."""
    before, checksum, after = _fields(file, 0, "148s8s356s")
    return bool(checksum.strip(b" \0").lstrip(b"0") == b"%o" % sum(before + b" " * 8 + after))


def _is_tfrecord(file: File) -> bool:
    """The first record's length is followed by its CRC-32C, rotated and offset."""
    length, masked = _fields(file, 0, "<QI")
    crc = length ^ 0xFFFFFFFF
    for _ in range(64):
        crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return bool((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF == masked)


def _is_arrow_stream(file: File) -> bool:
    """The first message is a flatbuffer, whose first fields are a version and the kind Schema."""
    start = 8 if file.head.startswith(b"\xff" * 4) else 4  # Arrow 0.15 added the marker
    length, root = _fields(file, start - 4, "<II")
    if (start + length) % 8 or not 4 <= root < length <= file.size - start:
        return False
    table = start + root
    (back,) = _fields(file, table, "<i")
    if not 10 <= back <= root - 4:
        return False
    _, size, version, kind, schema = _fields(file, table - back, "<5H")
    return bool(
        4 <= min(version, kind, schema) <= max(version, kind, schema) < size <= length - root
        and _fields(file, table + version, "<H") in ((3,), (4,))
        and _fields(file, table + kind, "B") == (1,)
    )


def _is_mds(file: File) -> bool:
    """A count of samples, then the offset of each and of the file's end."""
    count, first, second = _fields(file, 0, "<3I")
    ordered = count and 4 * (count + 2) <= first < second <= file.size
    return bool(ordered and _holds_its_size(4 * (count + 1))(file))


def _is_idx(file: File) -> bool:
    code, ndim = file.head[2:4]
    items: int = math.prod(_fields(file, 4, f">{ndim}I"))
    return 4 + 4 * ndim + items * _IDX_ITEM_BYTES[code] == file.size


def _is_tiff(file: File) -> bool:
    """The first directory has the tags of a width and a height."""
    order = "<" if file.head.startswith(b"II") else ">"
    (start,) = _fields(file, 4, order + "I")
    return {256, 257} <= set(_fields(file, start + 2, order + "H10x" * 5))


def _is_jpeg(file: File) -> bool:
    """A second marker follows the first segment, and another ends the file."""
    (length,) = _fields(file, 4, ">H")
    return file.peek(4 + length, 1) == b"\xff" and file.tail(2) == b"\xff\xd9"


def _is_recordio(file: File) -> bool:
    (length,) = _fields(file, 4, "<I")
    end = 8 + (length % 2**29 + 3) // 4 * 4
    return bool(end == file.size or file.peek(end, 4) == file.head[:4])


class _Signature(NamedTuple):
    name: str
    start: bytes
    check: _Check | None = None


_ARCHIVES = [
    _Signature("compressed with gzip", rb"\x1f\x8b\x08", _inflates),
    _Signature("compressed with gzip", rb"\x1f\x8b", _named("gz", "tgz")),
    _Signature("compressed with zlib", rb"\x78[\x01\x5e\x9c\xda]", _inflates),
    _Signature("compressed with zstd", rb"(?:[P-_]\*M\x18\x04\0{3}.{4})?\x28\xb5\x2f\xfd"),
    _Signature("compressed with xz", rb"\xfd7zXZ\0"),
    _Signature("compressed with lzma", rb"\]\0\0(?:[^\0]\0|\0[^\0])\xff{8}\0"),
    _Signature("compressed with bzip2", rb"BZh[1-9](?:1AY&SY|\x17rE8P)"),
    _Signature("compressed with lz4", rb'\x04"M\x18[\x40-\x7d][\x40\x50\x60\x70]'),
    _Signature("compressed with lz4", rb"\x02!L\x18...\0", _named("lz4")),
    _Signature("compressed with Snappy", rb"\xff\x06\0\0sNaPpY"),
    _Signature("compressed with lzip or lzop", rb"LZIP\x01.\0|\x89LZO\0\r\n"),
    _Signature("compressed with Unix compress", rb"\x1f\x9d", _named("z")),
    _Signature("compressed with Blosc, as in Zarr", rb"[\x02-\x05]\x01.[^\0]", _holds_its_size(12)),
    _Signature("a tar archive, such as a WebDataset shard", rb".{148} *[0-7]+[ \0]+", _is_tar),
    _Signature("a 7z archive", rb"7z\xbc\xaf\x27\x1c"),
    _Signature("a RAR archive", rb"Rar!\x1a\x07"),
    _Signature("an ar or cpio archive", rb"!<arch>\n|07070[127][0-9A-Fa-f]{70}"),
    _Signature("a SquashFS archive", rb"hsqs.{24}\x04\0\0\0"),
]
_ARROW = [
    _Signature("an Arrow or Feather table", rb"ARROW1\0\0"),
    _Signature("an Arrow stream, as in Hugging Face's datasets", rb"", _is_arrow_stream),
]
# By the module of pyarrow that reads them.
_ENCODED = {
    "feather": [_Signature("a Feather table", rb"FEA1", _ends(b"FEA1"))],
    "parquet": [
        _Signature("a Parquet table", rb"PAR1\x15"),
        _Signature("a Parquet table", rb"PAR[1E]", _ends(b"PAR[1E]")),
    ],
    "orc": [_Signature("an ORC table", rb"ORC", _ends(b"ORC."))],
}
_TABLES = [
    _Signature("an Avro table", rb"Obj\x01.*avro\.(?:schema|codec)"),
    _Signature("a Lance table", rb"", _ends(rb"[\0-\x02]\0[\0-\x09]\0LANC")),
    _Signature("a TFRecord file", rb".{4}\0{4}", _is_tfrecord),
    _Signature("an ArrayRecord or Riegeli file", rb"\x83\xafp\xd1\r\x88J\?"),
    _Signature("a RecordIO file", rb"\n#\xd7\xce", _is_recordio),
    _Signature("an MDS or LitData shard", rb"", _is_mds),
    _Signature("an IDX file, as in MNIST", rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x08]", _is_idx),
    _Signature("an SQLite database", rb"SQLite format 3\0"),
    _Signature("a DuckDB database", rb".{8}DUCK.\0{7}"),
    _Signature("an LMDB database", rb"(?:.{12}|.{16})\xde\xc0\xef\xbe[\x01-\x03]\0{3}"),
    _Signature("a LevelDB table", rb"", _ends(rb"W\xfb\x80\x8b\$uG\xdb")),
    _Signature("an Excel or other Office file", rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
    _Signature("a MATLAB file", rb"MATLAB \d\.\d MAT-file"),
    _Signature("a MATLAB file", rb".\0{3}.{8}[\0\x01]\0{3}.\0{3}[A-Za-z]", _named("mat")),
    _Signature("an HDF5 or NetCDF-4 file", rb"(?:.{512}|.{1024}|.{2048})?\x89HDF\r\n"),
    _Signature("an HDF4 file", rb"\x0e\x03\x13\x01.{6}\0\x1e"),
    _Signature("a NetCDF file", rb"CDF(?:[\x01\x02].{4}|\x05.{8})\0{3}[\0\n]"),
    _Signature("a GRIB file", rb"GRIB...[\x01\x02]", _ends(rb"7777\0*")),
    _Signature("a FITS file", rb"SIMPLE  = +[TF]"),
    _Signature("a GGUF model", rb"GGUF[\x01-\x09]\0\0\0"),
    _Signature("an ONNX model", rb"\x08", _named("onnx")),
    _Signature("a TensorFlow Lite model", rb".\0{3}TFL3"),
]
_MEDIA = [
    _Signature("a PNG image", rb"\x89PNG\r\n"),
    _Signature("a JPEG image", rb"\xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)"),
    _Signature("a JPEG image", rb"\xff\xd8\xff[\xc0-\xfe]", _is_jpeg),
    _Signature("a JPEG 2000 or JPEG XL image", rb"\0\0\0\x0c(?:jP  |JXL )\r\n"),
    _Signature("a GIF image", rb"GIF8[79]a", _ends(b"\0;")),
    _Signature("a BMP image", rb"BM.{12}[\x0c-\x7c]\0{3}", _holds_its_size(2)),
    _Signature("a TIFF image", rb"II\*\0|MM\0\*", _is_tiff),
    _Signature("a TIFF image", rb"II\+\0\x08\0\0\0|MM\0\+\0\x08\0\0"),
    _Signature("a WebP image", rb"RIFF.{4}WEBP"),
    _Signature("a Netpbm image", rb"P[4-6Ff]\s(?:#[^\n]*\n)*\d+\s+\d+\s"),
    _Signature("an OpenEXR image", rb"v/1\x01\x02.\0\0"),
    _Signature("a DICOM image", rb".{128}DICM\x02\0"),
    _Signature("a NIfTI image", rb"(?:\\\x01\0\0|\0\0\x01\\).{340}n[+i]1\0|.{4}n[+i]2\0\r\n"),
    _Signature("an NRRD image", rb"NRRD000\d\r?\n"),
    _Signature("a PLY mesh", rb"ply\r?\nformat binary"),
    _Signature("a PDF document", rb"%PDF-\d\.\d"),
    _Signature("WAV audio", rb"(?:RIF[FX]|RF64).{4}WAVE|riff\.\x91\xcf\x11"),
    _Signature("AIFF audio", rb"FORM.{4}AIF[FC]"),
    _Signature("AU audio", rb"\.snd\0\0.{6}\0\0\0[\x01-\x1b]"),
    _Signature("SPHERE audio", rb"NIST_1A\n"),
    _Signature("FLAC audio", rb'fLaC[\0\x80]\0\0"'),
    _Signature("Ogg audio or video", rb"OggS\0\x02\0{8}"),
    _Signature("MP3 audio", rb"ID3[\x02-\x04]\0[\0\x10\x40\x80][\0-\x7f]{4}"),
    _Signature("MP3 or AAC audio", rb"\xff[\xe0-\xff]", _named("mp3", "aac")),
    _Signature("a MIDI file", rb"MThd\0\0\0\x06"),
    _Signature("an MP4, QuickTime or HEIF file", rb"\0\0\0.ftyp"),
    _Signature("an AVI video", rb"RIFF.{4}AVI "),
    _Signature("a Matroska or WebM video", rb"\x1aE\xdf\xa3.{1,60}(?:matroska|webm)"),
]
_CHECKPOINTS = [
    _Signature(
        "a zip archive, as written by np.savez (.npz) or torch.save", rb"PK(?:\x03\x04|\x05\x06)"
    ),
    _Signature("a pickle from torch.save", rb"\x80\x02\x8a\x0al\xfc\x9cF"),
]
_PICKLES = [
    _Signature("a pickle", rb"\x80(?:[\x02\x03][c}\](X]|[\x04\x05]\x95.{4}\0{4})", _ends(rb"\.")),
    _Signature("a pickle", rb"", lambda f: _named("pkl", "pickle")(f) and f.tail(1) == b"."),
]
_POINTERS = [_Signature("a Git LFS pointer", rb"version https://git-lfs")]
_ADVICE = [
    (_POINTERS, "fetch the real file with 'git lfs pull'"),
    (_ARCHIVES, "unpack it"),
    (_CHECKPOINTS, "cudamem.load reads those"),
    (_ARROW, "cudamem.data.Rows and Documents read its columns"),
    (_TABLES, "save the arrays as .npy or safetensors"),
    (_MEDIA, "decode it, and save the array as .npy"),
    (_PICKLES, "nothing is ever unpickled, so save the arrays as .npy or safetensors"),
]


def _first_match(file: File, sample: bytes, signatures: list[_Signature]) -> str | None:
    for name, start, check in signatures:
        # struct.error means that the structure leads outside the file.
        with contextlib.suppress(struct.error):
            if re.match(start, sample, re.DOTALL) and (check is None or check(file)):
                return name
    return None


def is_arrow(file: File) -> bool:
    """Return whether this is an Arrow file or stream."""
    return _first_match(file, file.head, _ARROW) is not None


def to_arrow(path: str, module: str, read: str = "read_table({})") -> str:
    """Return advice on making plain Arrow of a table, which `read` in a pyarrow `module` reads."""
    return (
        f"convert it to plain Arrow with: import pyarrow as pa, pyarrow.{module}; "
        f"t = pa.{module}.{read.format(repr(path))}; "
        "w = pa.ipc.new_file('out.arrow', t.schema); w.write_table(t); w.close()"
    )


def refuse_containers(file: File) -> None:
    """Raise if the file is of a known binary format that needs another reader."""
    sample = file.peek(0, _SAMPLE_BYTES)
    for module, signatures in _ENCODED.items():
        if name := _first_match(file, sample, signatures):
            raise file.error(f"this is {name}; {to_arrow(file.path, module)}")
    for signatures, advice in _ADVICE:
        if name := _first_match(file, sample, signatures):
            raise file.error(f"this is {name}; {advice}")

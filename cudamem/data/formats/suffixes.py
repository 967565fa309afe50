"""What the end of a file's name says about its format."""

import os

# Not bin, ckpt, dat and the like, which promise no one format.
_FOREIGN = frozenset(
    word
    for group in (
        "npz pt pth pt2 pkl pickle joblib dill msgpack onnx pb tflite keras gguf ggml",
        "h5 hdf hdf5 nc nc4 netcdf mat fits zarr nii dcm",
        "arrow feather parquet pq orc avro lance tfrecord tfrecords mds lmdb mdb sqlite sqlite3",
        "gz gzip tgz bz2 xz lzma zst zstd lz4 br zip tar 7z rar",
        "txt csv tsv json jsonl ndjson yaml yml toml xml html xls xlsx pdf",
        "png jpg jpeg gif bmp tif tiff webp exr wav flac mp3 ogg mp4 avi mkv webm",
    )
    for word in group.split()
)


def suffix(path: str) -> str:
    """Return what follows the last dot of a file's name, in lower case."""
    _, dot, end = os.path.basename(path).rpartition(".")
    return end.lower() if dot else ""


def require_suffix_suits(path: str, written: str) -> None:
    """Raise if `path`, or the file that it links to, is named for a format other than `written`."""
    for name in (path, os.path.realpath(path)):
        promised = suffix(name)
        if promised != written and (promised in _FOREIGN or promised in ("npy", "safetensors")):
            raise ValueError(
                f"{name}: the name promises a .{promised} file, but save writes one array as .npy "
                f"and a dict as safetensors; end the name in .{written}"
            )

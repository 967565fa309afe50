"""What the end of a file's name says about its format."""

import os

# Not bin, ckpt, dat and the like, which promise no one format.
_FORMATS = frozenset(
    word
    for group in (
        "npy safetensors npz pt pth pt2 pkl pickle joblib dill msgpack onnx pb",
        "tflite keras gguf ggml",
        "h5 hdf hdf5 nc nc4 netcdf mat fits zarr nii dcm",
        "arrow feather parquet pq orc avro lance tfrecord tfrecords mds lmdb mdb sqlite sqlite3",
        "gz gzip tgz bz2 xz lzma zst zstd lz4 br zip tar 7z rar",
        "txt csv tsv json jsonl ndjson yaml yml toml xml html xls xlsx pdf py ipynb sh md",
        "png svg jpg jpeg gif bmp tif tiff webp exr wav flac mp3 ogg mp4 avi mkv webm",
    )
    for word in group.split()
)


def suffix(path: str) -> str:
    """Return what follows the last dot of a file's name, in lower case."""
    _, dot, end = os.path.basename(path).rpartition(".")
    return end.lower() if dot else ""


def promised_format(path: str) -> str | None:
    """Return the suffix of `path` if it stands for one format."""
    return found if (found := suffix(path)) in _FORMATS else None

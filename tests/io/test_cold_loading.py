"""Files that are not in the page cache are read past it."""

import os

import numpy as np
import pytest
from support import KIB, MIB, random_bytes, run_script
from support.files import assert_same, io_count, sample, write_npy, write_safetensors

import cudamem as cm
from cudamem.io import reading


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Odd sizes, so that nothing is aligned, and more than the staging buffer holds."""
    tensors = {f"small{n}": random_bytes(n * 997, seed=n) for n in range(40)}
    tensors |= {"long": np.arange(17 * MIB + 1, dtype="f4"), "skipped": random_bytes(100 * KIB)}
    tensors |= {"wide": sample(MIB + 3, "f8"), "last": sample(5, "f2")}
    path = write_safetensors(tmp_path_factory.mktemp("cold") / "a", tensors)
    yield path, {name: array for name, array in tensors.items() if name != "skipped"}
    path.unlink()


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("cast", [False, True])
def test_the_values_are_right(checkpoint, on_host, cast):
    path, tensors = checkpoint
    if cast:
        tensors = tensors | {"long": tensors["long"].astype("f8"), "wide": sample(MIB + 3, "f4")}
    new = np.zeros if on_host else cm.DeviceBuffer.zeros
    out = {name: new(array.shape, array.dtype) for name, array in tensors.items()}
    cm.load(evict(path), out=out, dtype="out")
    for name, array in tensors.items():
        assert_same(out[name] if on_host else out[name].to_host(), array)


def test_with_many_threads_and_with_one(checkpoint):
    script = f"""
        loaded = cm.load({str(checkpoint[0])!r})["long"].to_host()
        print(np.array_equal(loaded, np.arange(len(loaded), dtype="f4")))
    """
    for threads in (16, 1):
        evict(checkpoint[0])
        assert run_script(script, CUDAMEM_THREADS=threads) == "True\n"


def test_the_other_byte_order(tmp_path):
    data = np.arange(2 * MIB + 1, dtype=">f8")
    assert_same(cm.load(evict(write_npy(tmp_path / "a", data))).to_host(), data)


def test_an_uncached_file_stays_so_and_a_cached_one_needs_no_disk(tmp_path, monkeypatch):
    def disk_share(action):
        before = io_count("read_bytes")
        action()
        return (io_count("read_bytes") - before) / (64 * MIB)

    path = evict(write_npy(tmp_path / "a", random_bytes(64 * MIB)))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct reads")
    if disk_share(path.read_bytes) < 0.9:
        pytest.skip("this file system does not count its reads, or has no disk")
    assert disk_share(lambda: cm.load(path)) < 0.1
    cm.load(evict(path))
    assert disk_share(path.read_bytes) > 0.7
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")  # the other rank will find it cached
    cm.load(evict(path))
    assert disk_share(path.read_bytes) < 0.1


def test_a_file_cut_short_meanwhile_is_named(tmp_path, monkeypatch):
    path = evict(write_npy(tmp_path / "a", random_bytes(16 * MIB)))
    real = reading.read_file

    def cut_then_read(*args, **options):
        os.truncate(path, path.stat().st_size - 1)
        real(*args, **options)

    monkeypatch.setattr(reading, "read_file", cut_then_read)
    with pytest.raises(ValueError, match="/a: the file was cut short"):
        cm.load(path)

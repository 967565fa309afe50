"""cm.load of the archives that np.savez writes."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from support import MIB, random_bytes
from support.files import RECORD, assert_same, sample

import cudamem as cm
from cudamem.io.formats import npy
from cudamem.io.formats.catalog import Catalog

ARRAYS = {
    "x": sample((5, 3)),
    "swapped": sample(7, ">i4", seed=1),
    "fortran": np.asfortranarray(sample((4, 2, 3), "f8", seed=2)),
    "records": sample(3, RECORD, seed=3),
    "nothing": sample((0, 2), "i2"),
    "one": sample((), "i8", seed=4),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.npz"


def test_stored_members_are_found_in_place(path):
    np.savez(path, **ARRAYS)
    with Catalog(str(path)) as catalog:
        assert catalog.names() == list(ARRAYS)
        for name, array in ARRAYS.items():
            file, stored = catalog.locate(name)
            assert (stored.dtype, stored.shape) == (array.dtype, array.shape)
            assert stored.fortran == (name == "fortran")
            assert file.read(stored.offset, stored.nbytes, name) == array.tobytes("A")


def test_compressed_members_are_not_offered_in_place(path):
    np.savez_compressed(path, **ARRAYS)
    with pytest.raises(ValueError, match="a.npz: it is compressed"):
        cm.data.Rows(path, column="x")


def test_a_size_that_deflate_cannot_reach_is_not_allocated(path):
    header = npy.make_header(np.dtype("u1"), (2**50,))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header + bytes(MIB))
        archive.getinfo("x.npy").file_size = len(header) + 2**50
    with pytest.raises(ValueError, match="a.npz: the member 'x.npy' is damaged"):
        cm.load(path)


def test_a_member_that_cannot_be_read_can_be_skipped(path):
    np.savez(path, x=ARRAYS["x"], objects=np.array([{}]))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "some words")
    assert_same(cm.load(path, names="x")["x"].to_host(), ARRAYS["x"])
    for name, cause in [("objects", "nothing is ever unpickled"), ("notes.txt", "not a .npy")]:
        with pytest.raises(ValueError, match=f"a.npz: array '{name}': .*{cause}"):
            cm.load(path, names=name)


def test_another_kind_of_zip_is_named(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "some words")
    with pytest.raises(ValueError, match="a.npz: .*not from np.savez or torch.save"):
        cm.load(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_wrote(path, save):
    save(path, **ARRAYS)
    loaded = cm.load(path)
    assert list(loaded) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert_same(loaded[name].to_host(), array)


def test_a_compressed_member_is_streamed(path):
    data = np.repeat(np.arange(64, dtype="u1"), MIB)
    np.savez_compressed(path, x=data)
    buf = cm.DeviceBuffer(data.shape)
    tracemalloc.start()
    try:
        cm.load(path, out={"x": buf})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 24 * MIB
    assert_same(buf.to_host(), data)


def test_damage_in_a_compressed_member_is_found_before_anything_is_written(path):
    np.savez_compressed(path, a=np.ones(3), b=random_bytes(100_000))
    data = bytearray(path.read_bytes())
    data[50_000] ^= 1
    path.write_bytes(data)
    out = {"a": np.zeros(3), "b": np.zeros(100_000, "u1")}
    for options in ({}, {"out": out}):
        with pytest.raises(ValueError, match="a.npz: the member 'b.npy' is damaged"):
            cm.load(path, **options)
    assert not any(array.any() for array in out.values())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damaged_byte_is_harmless_or_named(path, save):
    save(path, x=np.arange(3))
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x91]) + data[at + 1 :])
        try:
            loaded = cm.load(path)
        except ValueError as error:
            assert "a.npz: " in str(error)
        else:
            assert_same(loaded["x"].to_host(), np.arange(3))

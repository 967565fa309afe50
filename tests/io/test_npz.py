"""cm.load of the archives that np.savez writes."""

import zipfile

import numpy as np
import pytest
from support.files import RECORD, assert_same, sample

import cudamem as cm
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
            file, stored = catalog.tensor(name)
            assert (stored.dtype, stored.shape) == (array.dtype, array.shape)
            assert stored.fortran == (name == "fortran")
            assert file.read(stored.offset, stored.nbytes, name) == array.tobytes("A")


def test_compressed_members_are_not_offered_in_place(path):
    np.savez_compressed(path, **ARRAYS)
    with Catalog(str(path)) as catalog, pytest.raises(ValueError, match="a.npz: .*'x' is compr"):
        catalog.tensor("x")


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

"""A buffer goes on using its stream after that is closed, also in saves and loads."""

import numpy as np
import pytest

import cudamem as cm

VALUES = np.arange(60, dtype="float32").reshape(6, 10)


def on_a_closed_stream(array):
    with cm.Stream() as stream:
        return cm.DeviceBuffer.from_host_async(array, stream=stream)


@pytest.mark.parametrize("save", [cm.save, lambda *args: cm.save_async(*args).result()])
def test_saving(tmp_path, save):
    buf = on_a_closed_stream(VALUES)
    save(tmp_path / "one.npy", buf)
    assert np.array_equal(np.load(tmp_path / "one.npy"), VALUES)

    save(path := tmp_path / "tree.safetensors", {"views": [buf[:4], buf[2:]], "step": 1})
    first, second = cm.load(path)["views"]
    assert np.array_equal(first.to_host(), VALUES[:4])
    assert np.array_equal(second.to_host(), VALUES[2:])


@pytest.mark.parametrize("stored", [VALUES, np.asfortranarray(VALUES), VALUES.astype("float16")])
def test_loading_in_place(tmp_path, stored):
    np.save(path := tmp_path / "stored.npy", stored)
    buf = on_a_closed_stream(np.zeros_like(VALUES))
    cm.load(path, out=buf, dtype="out")
    assert np.array_equal(buf.to_host(), VALUES)

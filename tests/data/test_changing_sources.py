"""Each loop gives its sources as they are when it starts, and memory that goes away is an error."""

import os
import signal
import textwrap

import numpy as np
import pytest
from support import run_python, run_script
from support.buffers import assert_same
from support.loaders import joined, numbered, saved

from cudamem.data import Loader, Rows, Tokens


def loop_over(loader, whole):
    batches = iter(loader)
    return list(batches) if whole else [next(batches)]


@pytest.mark.parametrize("whole", [True, False], ids=["after an epoch", "after one batch"])
class TestBetweenLoops:
    def test_a_few_labels_change(self, whole):
        labels = np.zeros(50_000, "int64")
        with Loader(labels, 5000) as loader:
            loop_over(loader, whole)
            labels[7::1000] = 1
            assert_same(joined(loader), labels)

    def test_a_memory_map_is_refilled(self, tmp_path, whole):
        rows = np.memmap(tmp_path / "rows", "int32", "w+", shape=(64, 8))
        with Loader(rows, 8) as loader:
            loop_over(loader, whole)
            rows[:] = 1
            assert joined(loader).min() == 1

    def test_a_read_only_view_of_an_array_that_changes(self, whole):
        rows = numbered(64, 8)
        with Loader(np.broadcast_to(rows, rows.shape), 8) as loader:
            loop_over(loader, whole)
            rows += 1
            assert_same(joined(loader), rows)

    @pytest.mark.parametrize("how", ["in place", "by renaming"])
    def test_a_file_is_saved_again(self, tmp_path, whole, how):
        path, ones = saved(tmp_path / "rows.npy", np.zeros((64, 8), "i8")), np.ones((64, 8), "i8")
        with Loader(path, 8) as loader:
            loop_over(loader, whole)
            os.replace(saved(path if how == "in place" else tmp_path / "new.npy", ones), path)
            assert_same(joined(loader), ones)

    @pytest.mark.parametrize(
        "new", [np.ones((64, 8), "f8"), np.ones((32, 16), "i8"), np.ones((65, 8), "i8")], ids=repr
    )
    def test_a_file_of_another_form_is_refused(self, tmp_path, whole, new):
        path = saved(tmp_path / "rows.npy", np.zeros((64, 8), "i8"))
        with Loader(path, 8) as loader:
            loop_over(loader, whole)
            np.save(path, new)
            with pytest.raises(ValueError, match=r"rows\.npy"):
                list(loader)

    def test_raw_tokens_are_written_again(self, tmp_path, whole):
        path = tmp_path / "tokens.bin"
        np.zeros(257, "u2").tofile(path)
        with Loader(Tokens(path, 8, dtype="u2"), 4) as loader:
            loop_over(loader, whole)
            np.ones(257, "u2").tofile(path)
            assert joined(inputs for inputs, _ in loader).min() == 1

    def test_a_tensor_moves_to_shared_memory(self, whole):
        tensor = pytest.importorskip("torch").zeros(2**11, 2**12)
        with Loader(tensor, 256) as loader:
            loop_over(loader, whole)
            tensor.share_memory_().add_(1)
            assert joined(loader).min() == 1


def test_a_file_that_is_saved_during_a_loop_gives_no_mixture(tmp_path):
    path = saved(tmp_path / "rows.npy", np.zeros((64, 8), "i8"))
    with Loader(Rows(path), 4, prefetch=1) as loader:
        batches = iter(loader)
        got = [next(batches)]
        with open(path, "r+b") as file:
            np.save(file, np.ones((64, 8), "i8"))
        with pytest.raises(ValueError, match="modified during the loop"):
            got.extend(batches)
        assert joined(got).max() == 0
        assert joined(loader).min() == 1


SHARED = """
import pytest
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=2**26)
memory.unlink()
rows = np.ndarray((64, 2**20), "u1", memory.buf)
loader = cm.data.Loader(%s, 4)
"""


@pytest.mark.parametrize(
    "steps",
    [
        "",
        "list(loader)",
        """
        next(batches := iter(loader))
        with pytest.raises(BufferError):
            memory.close()
        assert len(list(batches)) == 15
        """,
    ],
    ids=["unused", "after an epoch", "during a loop"],
)
@pytest.mark.parametrize("rows", ["rows", "np.lib.stride_tricks.as_strided(rows)"])
def test_shared_memory_is_closed(rows, steps):
    ending = "\nmemory.close()\nwith pytest.raises(ValueError, match='closed'):\n    list(loader)"
    run_script(SHARED % rows + textwrap.dedent(steps) + ending)


def test_a_tensor_moves_during_a_loop():
    pytest.importorskip("torch")
    script = """
        import torch
        for _ in range(5):
            tensor = torch.arange(64.0)[:, None].repeat(1, 2**18)
            batches = iter(cm.data.Loader(tensor, 2))
            got = [next(batches)]
            tensor.share_memory_()
            got = np.concatenate([batch.to_host() for batch in [*got, *batches]])
            assert np.array_equal(got, tensor.numpy())
    """
    run_script(script)


@pytest.mark.parametrize("view", ["tensor", "tensor.numpy()"])
def test_a_tensor_loses_its_memory(view):
    pytest.importorskip("torch")
    script = f"""
        import pytest, torch
        tensor = torch.ones(64, 2**18)
        loader = cm.data.Loader({view}, 2)
        list(loader)
        tensor.untyped_storage().resize_(0) if {view} is tensor else tensor.share_memory_()
        with pytest.raises(ValueError, match="freed"):
            list(loader)
    """
    run_script(script)


def test_a_tensor_moves_from_under_its_array_during_a_loop():
    pytest.importorskip("torch")
    script = """
        import pytest, torch
        tensor = torch.ones(64, 2**18)
        next(batches := iter(cm.data.Loader(tensor.numpy(), 2)))
        tensor.share_memory_()
        with pytest.raises(ValueError, match="moved"):
            list(batches)
    """
    run_script(script)


def test_other_faults_stay_fatal_after_a_handler_has_come_and_gone():
    pytest.importorskip("torch")
    script = """if True:
        import ctypes, faulthandler, torch, cudamem
        list(loader := cudamem.data.Loader(torch.ones(64, 4), 8))
        faulthandler.enable()
        list(loader)
        faulthandler.disable()
        ctypes.string_at(8)
    """
    assert run_python("-c", script).returncode == -signal.SIGSEGV

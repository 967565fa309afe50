"""The Writer for torch.distributed.checkpoint."""

import errno
import inspect
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import pytest
from support import torchrun
from support.files import torch_on_gpu

import cudamem as cm

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

from support.resharding import WHOLE  # noqa: E402

from cudamem.adapters.dcp import Reader, Writer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        torch_on_gpu()
    return request.param


def state_of(scale, device="cpu"):
    matrix = torch.arange(35.0).reshape(5, 7) * scale
    tensors = {"t": matrix.T, "half": matrix.bfloat16(), "one": matrix[1, 1], "none": matrix[:0]}
    tensors |= {"flags": matrix > 9, "complex": matrix.cdouble(), "large": matrix.repeat(999, 150)}
    model = {name: tensor.to(device) for name, tensor in tensors.items()}
    return {"model": model, "counter": torch.tensor(scale), "names": [str(scale)], "step": scale}


def assert_holds(folder, scale, reader=Reader):
    state, expected = state_of(0), state_of(scale)
    dcp.load(state, storage_reader=reader(folder), no_dist=True)
    assert state.pop("names") == expected.pop("names")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reader", [Reader, dcp.FileSystemReader])
def test_either_reader_loads_it(tmp_path, device, reader):
    dcp.save(state_of(2, device), storage_writer=Writer(tmp_path / "new/folder"), no_dist=True)
    assert_holds(tmp_path / "new/folder", 2, reader)


def test_async_saves_have_the_values_of_their_calls_and_land_in_order(tmp_path, device):
    futures = []
    for scale in (1, 2, 3):
        state = state_of(scale, device)
        futures.append(dcp.async_save(state, storage_writer=Writer(tmp_path), no_dist=True))
        assert all(future.done() for future in futures[:-1])
        for tensor in [*state["model"].values(), state["counter"]]:
            tensor.zero_()
        state["names"].clear()
    futures[-1].result()
    assert_holds(tmp_path, 3)
    assert len(os.listdir(tmp_path)) == 2


def test_a_snapshot_can_go_to_the_stock_writer_or_to_another_process(tmp_path, device):
    staged = pickle.loads(pickle.dumps(Writer(tmp_path).stage(state_of(2, device))))
    assert type(staged) is dict
    dcp.save(staged, checkpoint_id=tmp_path, no_dist=True)
    assert_holds(tmp_path, 2)


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, monkeypatch, nth):
    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == nth:
            raise OSError(errno.ENOSPC, "full")

    dcp.save(state_of(1), checkpoint_id=tmp_path, no_dist=True)
    calls = []
    monkeypatch.setattr(os, "fsync", fsync)
    failed = dcp.async_save(state_of(2), storage_writer=Writer(tmp_path), no_dist=True)
    assert "full" in str(failed.exception())
    assert_holds(tmp_path, 1)
    dcp.async_save(state_of(3), storage_writer=Writer(tmp_path), no_dist=True).result()
    assert_holds(tmp_path, 3)
    assert len(os.listdir(tmp_path)) == 2


def test_a_save_waits_for_one_whose_thread_is_slow_to_start(tmp_path, others):
    writer, starting = Writer(tmp_path), threading.Event()
    staged = writer.stage(state_of(1))
    with ThreadPoolExecutor(1) as executor:  # as PyTorch's, while it starts a process
        executor.submit(starting.wait, 60)
        assert writer.should_synchronize_after_execute
        writer.synchronize_staging()
        waits = staged.is_being_saved()
        second = others.submit(writer.stage, state_of(2))
        starting.set()
    assert waits and staged.user is not None and second.result(60)["step"] == 2


def test_a_save_with_collectives_or_without_replaces_the_other_kind(tmp_path):
    if "use_collectives" not in inspect.signature(dcp.save).parameters:
        pytest.skip("needs a newer PyTorch")
    for scale, together in enumerate([True, False, True]):
        writer = Writer(tmp_path)
        dcp.save(state_of(scale), storage_writer=writer, no_dist=True, use_collectives=together)
        assert_holds(tmp_path, scale)
        assert len(os.listdir(tmp_path)) == 2


def test_ranks_without_collectives_never_mix_two_checkpoints(tmp_path):
    import_module("torch.testing._internal.distributed.fake_pg")

    def save(scale, job, rank, folder=tmp_path):
        """One rank's part. If no other follows, it is as if the job had been killed."""
        torch.distributed.init_process_group("fake", rank=rank, world_size=3, store=job)
        try:
            state = state_of(scale) if scale else {}
            dcp.save(state, storage_writer=Writer(folder), use_collectives=False)
        finally:
            torch.distributed.destroy_process_group()

    if "use_collectives" not in inspect.signature(dcp.save).parameters:
        pytest.skip("needs a newer PyTorch")
    first, second = torch.distributed.HashStore(), torch.distributed.HashStore()
    save(0, first, 1)
    save(1, first, 0)
    dcp.save(state_of(1), storage_writer=Writer(tmp_path / "shared"), no_dist=True)
    before = sorted(tmp_path.rglob("*"))
    for attempt in (
        partial(save, 2, first, 0),
        partial(save, 2, second, 0),
        partial(save, 2, second, 2),
        partial(save, 2, second, 2, tmp_path / "shared"),
        partial(dcp.save, {}, storage_writer=Writer(tmp_path), no_dist=True, use_collectives=False),
    ):
        with pytest.raises(FileExistsError, match="save to a new folder.*metadata"):
            attempt()
    assert sorted(tmp_path.rglob("*")) == before
    assert_holds(tmp_path, 1)


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_a_sharded_tensor_has_its_shards_in_the_snapshot(tmp_path, device):
    from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata
    from torch.testing._internal.distributed.fake_pg import FakeStore

    local = torch.arange(4.0).to(device)
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        shard = Shard(local, ShardMetadata([0], [4], f"rank:0/{local.device}"))
        staged = Writer(tmp_path).stage({"w": ShardedTensor._init_from_local_shards([shard], 4)})
        local.zero_()
        copy = staged["w"].local_shards()[0].tensor
        assert copy.is_cpu and not copy.untyped_storage().resizable()  # as a clone would be
        dcp.save(staged, storage_writer=Writer(tmp_path), no_dist=True)
    finally:
        torch.distributed.destroy_process_group()
    dcp.load({"w": local}, storage_reader=Reader(tmp_path), no_dist=True)
    assert local.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("held", [1, 2])
def test_of_two_saves_that_overlap_the_later_stays(tmp_path, others, held):
    written, go = {1: threading.Event(), 2: threading.Event()}, {}

    class Slow(Writer):
        def finish(self, *arguments, **options):
            written[self.scale].set()
            assert go[self.scale].wait(60)
            super().finish(*arguments, **options)

    saves = {}
    for scale in (1, 2):
        writer, go[scale] = Slow(tmp_path), threading.Event()
        writer.scale = scale
        saves[scale] = others.submit(dcp.save, state_of(scale), storage_writer=writer, no_dist=True)
        assert written[scale].wait(60)
    for scale in (3 - held, held):
        go[scale].set()
        saves[scale].result()
    assert_holds(tmp_path, 2)
    assert len(os.listdir(tmp_path)) == 2


def test_a_snapshot_that_a_program_keeps_holds_nothing_up(tmp_path):
    kept = Writer(tmp_path).stage(state_of(1))
    assert kept["step"] == 1
    saving = threading.Thread(target=Writer(tmp_path).stage, args=(state_of(2),), daemon=True)
    saving.start()
    saving.join(30)
    assert not saving.is_alive()


def test_save_takes_a_dtensor_only_if_this_rank_has_all_of_it(tmp_path):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (2,), mesh_dim_names=("saving",))
        whole, part = (
            distribute_tensor(torch.arange(4), mesh, [placement], src_data_rank=None)
            for placement in (Replicate(), Shard(0))
        )
        cm.save(tmp_path / "state", [whole])
        with pytest.raises(ValueError, match=r"tree\[0\]: .*part of this DTensor.*dcp.Writer"):
            cm.save(tmp_path / "state", [part])
    finally:
        torch.distributed.destroy_process_group()
    assert cm.load(tmp_path / "state")[0].tolist() == [0, 1, 2, 3]


def test_under_torchrun_two_ranks_state_loads_on_one_and_on_three(tmp_path, device):
    for verb, ranks in (("save", 2), ("load", 3)):
        done = torchrun("-m", "support.resharding", verb, tmp_path, device, ranks=ranks)
        assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("*.distcp"))) == 2
    model = {name: torch.zeros_like(whole, device=device) for name, whole in WHOLE.items()}
    dcp.load({"model": model}, storage_reader=Reader(tmp_path), no_dist=True)
    torch.testing.assert_close(model, WHOLE, rtol=0, atol=0, check_device=False)

"""Loading each rank's part: cm.load into DTensors, and the Reader for distributed checkpoints.

One process plays each rank in turn, in a group whose collectives do nothing.
"""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest
from support import MIB
from support.files import assert_same, io_count, sample, torch_on_gpu, values_of, write_sharded

import cudamem as cm

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")

import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

from cudamem.adapters.dcp import Reader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextmanager
def rank_of(rank, shape, device="cpu"):
    if device == "cuda":
        torch_on_gpu().cuda.init()  # or the mesh would choose a GPU by the rank
    dist.init_process_group("fake", rank=rank, world_size=int(np.prod(shape)), store=FakeStore())
    try:
        # PyTorch caches by mesh, and would take another rank's for this one.
        names = tuple(f"axis {axis} of rank {rank}" for axis in range(len(shape)))
        yield init_device_mesh(device, shape, mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


def split(array, mesh, placements):
    tensor = torch.as_tensor(array).clone().to(mesh.device_type)
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def assert_parts_equal(got, expected):
    assert_same(values_of(got.to_local()), values_of(expected.to_local()))


class TestDTensors:
    TENSORS = {"even": sample((8, 4)), "odd": sample((5, 7)), "few": sample((1, 2))}  # noqa: RUF012

    @pytest.mark.parametrize("device", DEVICES)
    @pytest.mark.parametrize(
        ("shape", "placements"),
        [
            ((3,), [Shard(0)]),
            ((3,), [Shard(1)]),
            ((2, 2), [Replicate(), Shard(0)]),
            ((2, 2), [Shard(0), Shard(1)]),
            ((2, 2), [Shard(0), Shard(0)]),
        ],
        ids=str,
    )
    def test_each_rank_gets_its_part(self, tmp_path, shape, placements, device):
        write_sharded(tmp_path, [{name: array} for name, array in self.TENSORS.items()])
        for rank in range(np.prod(shape)):
            with rank_of(rank, shape, device) as mesh:
                out = {
                    name: split(np.zeros(array.shape, "f2"), mesh, placements)
                    for name, array in self.TENSORS.items()
                }
                assert cm.load(tmp_path, out=out, dtype="out") is out
                for name, array in self.TENSORS.items():
                    assert_parts_equal(out[name], split(array.astype("f2"), mesh, placements))

    def test_fsdp_over_tensor_parallelism(self, tmp_path):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        def sharded(mesh, seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Linear(12, 5))
            whole = {name: t.numpy().copy() for name, t in model.state_dict().items()}
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            outer, inner = (mesh[name] for name in mesh.mesh_dim_names)
            parallel.parallelize_module(model, inner, plan, src_data_rank=None)
            return fully_shard(model, mesh=outer), whole

        for rank in range(8):
            with rank_of(rank, (4, 2)) as mesh:
                (expected, whole), (model, _) = sharded(mesh, 0), sharded(mesh, 1)
                write_sharded(tmp_path, [whole])
                cm.load(tmp_path, out=model.state_dict())
                for got, wanted in zip(model.parameters(), expected.parameters(), strict=True):
                    assert_parts_equal(got, wanted)

    def test_only_that_part_is_read(self, tmp_path):
        write_sharded(tmp_path, [{"w": np.zeros((8, MIB), "u1")}])
        with rank_of(5, (8,)) as mesh:
            out = {"w": split(np.ones((8, MIB), "u1"), mesh, [Shard(0)])}
            cm.load(tmp_path, out=out)  # which imports what it needs
            before = io_count("rchar")
            cm.load(tmp_path, out=out)
            assert io_count("rchar") - before < 1.1 * MIB

    @pytest.mark.parametrize("rank", [0, 2])
    def test_tied_weights_need_one_name_even_where_the_part_is_empty(self, tmp_path, rank):
        write_sharded(tmp_path, [{"embed": sample((2, 3))}])
        with rank_of(rank, (3,)) as mesh:
            weight = split(np.zeros((2, 3), "f4"), mesh, [Shard(0)])
            cm.load(tmp_path, out={"embed": weight.detach(), "head": weight.detach()})
            assert_parts_equal(weight, split(sample((2, 3)), mesh, [Shard(0)]))

    @pytest.mark.parametrize(
        ("placement", "shape", "cause"),
        [
            (Shard(0), (4, 4), r"it has shape \(4, 4\), but"),
            (Partial(), (8, 4), "no part of its own"),
            (_StridedShard(0, split_factor=2), (8, 4), "several separate parts"),
        ],
    )
    def test_what_cannot_be_filled_is_refused(self, tmp_path, placement, shape, cause):
        write_sharded(tmp_path, [self.TENSORS])
        with rank_of(0, (2,)) as mesh:
            local = torch.zeros(shape[0] // (1 if placement.is_partial() else 2), 4)
            tensor = dist.tensor.DTensor.from_local(
                local, mesh, [placement], shape=torch.Size(shape), stride=(4, 1)
            )
            with pytest.raises(ValueError, match=rf"out\['even'\]: .*{cause}"):
                cm.load(tmp_path, out={"even": tensor})


def save_as_ranks(folder, ranks, make_state):
    """What `dcp.save` does with the stock writer, one rank after another."""
    planners, writers, plans = [], [], []
    for rank in range(ranks):
        with rank_of(rank, (ranks,)) as mesh:
            planner, writer = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder)
            planner.set_up_planner(make_state(mesh), is_coordinator=rank == 0)
            writer.set_up_storage_writer(rank == 0)
            plans.append(writer.prepare_local_plan(planner.create_local_plan()))
            planners.append(planner)
            writers.append(writer)
    plans, metadata = planners[0].create_global_plan(plans)
    results = []
    for rank, plan in enumerate(writers[0].prepare_global_plan(plans)):
        with rank_of(rank, (ranks,)):
            planner = planners[rank]
            results.append(writers[rank].write_data(planner.finish_plan(plan), planner).wait())
    writers[0].finish(metadata, results)


def load(state, folder, **options):
    dcp.load(state, storage_reader=Reader(folder), no_dist=True, **options)


class TestReader:
    WEIGHT = sample((7, 5))

    @pytest.mark.parametrize("device", DEVICES)
    @pytest.mark.parametrize("saved_axis", [0, 1])
    def test_two_ranks_state_loads_on_one_and_on_three(self, tmp_path, saved_axis, device):
        def state(mesh):
            return {"model": {"w": split(self.WEIGHT, mesh, [Shard(saved_axis)])}, "step": 3}

        save_as_ranks(tmp_path, 2, state)
        whole = {"model": {"w": torch.zeros(7, 5).to(device)}, "step": 0}
        load(whole, tmp_path)
        assert_same(values_of(whole["model"]["w"]), self.WEIGHT)
        assert whole["step"] == 3
        for rank, axis in itertools.product(range(3), range(2)):
            with rank_of(rank, (3,), device) as mesh:
                part = split(np.zeros((7, 5), "f4"), mesh, [Shard(axis)])
                load({"model": {"w": part}}, tmp_path)
                assert_parts_equal(part, split(self.WEIGHT, mesh, [Shard(axis)]))

    @pytest.mark.parametrize("device", DEVICES)
    def test_layouts_and_casts_are_those_of_the_stock_reader(self, tmp_path, device):
        weight = torch.from_numpy(self.WEIGHT) / 3
        saved = {"t": weight.T, "half": weight, "int": weight, "one": torch.tensor(4.0)}
        dcp.save(saved | {"none": torch.zeros(0, 2)}, checkpoint_id=tmp_path, no_dist=True)

        def blank():
            state = {"t": torch.zeros(5, 7), "half": torch.zeros(5, 7, dtype=torch.bfloat16).T}
            state |= {"int": torch.zeros(7, 5, dtype=torch.int32), "none": torch.zeros(0, 2)}
            return {name: t.to(device) for name, t in state.items()} | {"one": torch.zeros(())}

        ours, stock = blank(), blank()
        load(ours, tmp_path)
        dcp.load(stock, checkpoint_id=tmp_path, no_dist=True)
        for name, tensor in stock.items():
            assert torch.equal(ours[name], tensor), name

    def test_a_planner_of_its_own_commits_each_tensor_in_turn(self, tmp_path):
        class Doubling(dcp.DefaultLoadPlanner):
            def resolve_tensor(self, item):
                self.spare = torch.empty(item.lengths)
                return self.spare

            def commit_tensor(self, item, tensor):
                super().resolve_tensor(item).copy_(2 * self.spare)

        dcp.save({"a": torch.ones(2), "b": torch.ones(2) * 3}, checkpoint_id=tmp_path, no_dist=True)
        state = {"a": torch.zeros(2), "b": torch.zeros(2)}
        load(state, tmp_path, planner=Doubling())
        assert [t.tolist() for t in state.values()] == [[2, 2], [6, 6]]

    def test_a_transform_is_left_to_the_stock_reader(self, tmp_path):
        from torch.distributed.checkpoint import _extension as extension

        class Marked(extension.StreamTransformExtension):
            """Changes no bytes, so only a reader that asks it knows."""

            asked = 0
            registry_name = staticmethod(lambda: "marked")
            from_descriptor = staticmethod(lambda version: Marked())

            def get_descriptor(self):
                return "marked/1"

            def transform_to(self, output):
                return output

            def transform_from(self, source):
                Marked.asked += 1
                return source

        writer = dcp.FileSystemWriter(tmp_path, _extensions=[Marked()])
        dcp.save({"a": torch.ones(2)}, storage_writer=writer, no_dist=True)
        registry, state = extension.ExtensionRegistry(), {"a": torch.zeros(2)}
        registry.register(Marked)
        dcp.load(state, storage_reader=Reader(tmp_path, registry), no_dist=True)
        assert state["a"].tolist() == [1, 1] and Marked.asked == 1

    @pytest.mark.parametrize("device", DEVICES)
    def test_a_freed_tensor_is_named_before_anything_is_written(self, tmp_path, device):
        if device == "cuda":
            torch_on_gpu()
        dcp.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
        state = {name: torch.zeros(2, device=device) for name in "ab"}
        state["b"].untyped_storage().resize_(0)
        with pytest.raises(dcp.CheckpointException, match="'b': .*its memory has been freed"):
            load(state, tmp_path)
        assert not state["a"].any()

    def test_a_cut_file_is_named_before_anything_is_written(self, tmp_path):
        dcp.save({"a": torch.ones(2), "b": torch.ones(2)}, checkpoint_id=tmp_path, no_dist=True)
        (file,) = tmp_path.glob("*.distcp")
        file.write_bytes(file.read_bytes()[:-1])
        state = {"a": torch.zeros(2), "b": torch.zeros(2)}
        with pytest.raises(dcp.CheckpointException, match=r"distcp: the file is cut short"):
            load(state, tmp_path)
        assert not any(tensor.any() for tensor in state.values())

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parakit as pk
from parakit.geometry.spec import shards_of
from parakit.tensors.compat.dtensor import StridedShard
from parakit.tensors.describe import local_pieces
from parakit.tensors.dtensor import full_tensor
from parakit.tensors.groups import device_mesh
from tests.tensors.test_dtensor import numbered, ordered


def assert_holds(tensor, whole):
    """The pieces are the spec's boxes, hold those elements, and tile the tensor with the other ranks'."""
    spec, pieces = pk.spec_of(tensor), local_pieces(tensor)
    assert tuple(box for box, _ in pieces) == spec.boxes(dist.get_rank())
    assert all(torch.equal(view, whole[box.slices]) for box, view in pieces), spec
    assert shards_of(spec).boxes.numels.sum() == whole.numel()


def test_layouts_agree_with_fsdp_over_tensor_parallelism_at_uneven_sizes(run_ranks):
    def check():
        grid = pk.Mesh(dp=3, tp=2)
        shuffled = ordered(grid, [4, 1, 5, 0, 2, 3])
        stock = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        for (mesh, meshes), rows in itertools.product(
            [(grid, stock), (grid, device_mesh(grid)), (shuffled, device_mesh(shuffled))], (7, 13, 19)
        ):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(5, rows), nn.Linear(rows, 4), nn.LayerNorm(4))
            wholes = {name: value.clone() for name, value in model.state_dict().items()}
            parallelize_module(model, meshes["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            assert pk.layout_of(model[0].weight) == pk.Layout(mesh, "tp")
            fully_shard(model, mesh=meshes["dp"])
            assert [spec.layout for spec in pk.specs_of(model).values()] == [
                *[pk.Layout(mesh, ("tp", "dp"))] * 2,
                pk.Layout(mesh, "dp", "tp"),
                *[pk.Layout(mesh, "dp")] * 3,
            ]
            for name, param in model.named_parameters():
                assert_holds(param, wholes[name])
                ours = pk.distribute(wholes[name], pk.layout_of(param))
                assert torch.equal(ours.to_local(), param.to_local())
                assert torch.equal(full_tensor(param), wholes[name])
                assert torch.equal(ours.full_tensor(), wholes[name])
            assert pk.distribute(wholes["0.weight"], pk.Layout(mesh, ("tp", "dp"))).placements == (
                model[0].weight.placements
            )

        # For these sizes distribute_tensor cuts other pieces than FSDP does, under the same placements.
        odd = distribute_tensor(
            numbered(7), stock, [StridedShard(0, split_factor=2), Shard(0)], src_data_rank=None
        )
        if dist.get_rank() >= 4:
            with pytest.raises(pk.ShardingError, match="but its local tensor has shape"):
                local_pieces(odd)

    run_ranks(6, check)


def test_specs_agree_with_what_stock_tensors_hold(run_ranks):
    def check():
        rank, whole = dist.get_rank(), numbered(9, 5)
        unnamed = DeviceMesh("cpu", [[0, 1], [2, 3]])
        choices = [Replicate(), Shard(0), Shard(1), StridedShard(0, split_factor=3)]
        for placements in itertools.product(choices, repeat=2):
            assert_holds(distribute_tensor(whole, unnamed, placements, src_data_rank=None), whole)
        strided = distribute_tensor(numbered(8), unnamed, [Replicate(), StridedShard(0, split_factor=2)])
        assert [str(box) for box in pk.spec_of(strided).boxes(3)] == ["[2:4]", "[6:8]"]
        for _, view in local_pieces(strided):
            view.fill_(-1)
        assert strided.to_local().tolist() == [-1] * 4

        partial = pk.spec_of(DTensor.from_local(whole, unnamed, [Partial(), Shard(1)]))
        assert partial.layout == pk.Layout(pk.Mesh(axis0=2, axis1=2), None, "axis1")
        assert partial.partial == ("axis0",)

        named = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("a", "b", "c"))
        for mesh in (named["b", "c"]._flatten(), named["a"], DeviceMesh("cpu", [1, 3])):
            x = distribute_tensor(whole, mesh, [Shard(0)])
            assert_holds(x, whole)
            specs = [None] * 4
            dist.all_gather_object(specs, pk.spec_of(x))
            assert len(set(specs)) == 1

        assert_holds(whole, whole)
        assert pk.layout_of(whole) == pk.Layout(pk.Mesh(world=4))
        with pytest.raises(pk.ShardingError, match="should hold"):
            local_pieces(
                DTensor.from_local(numbered(1 + rank), unnamed, [Shard(0)] * 2, shape=(40,), stride=(1,))
            )

    run_ranks(4, check)


def test_a_sharded_tensor_has_an_irregular_layout(run_ranks):
    def check():
        from torch.distributed._shard import sharded_tensor

        rank, whole = dist.get_rank(), numbered(12, 2)
        spans = [[(9, 3), (0, 2)], [(2, 7)]][rank]
        shards = [
            sharded_tensor.Shard.from_tensor_and_offsets(
                whole[start : start + size].clone(), [start, 0], rank
            )
            for start, size in spans
        ]
        x = sharded_tensor.init_from_local_shards(shards, 12, 2)
        assert [str(box) for box in pk.spec_of(x).boxes(0)] == ["[0:2, 0:2]", "[9:12, 0:2]"]
        assert_holds(x, whole)
        assert torch.equal(pk.reshard(x, pk.Layout(pk.Mesh(a=2), "a")).to_local(), whole.chunk(2)[rank])

    run_ranks(2, check)


def test_specs_of_knows_ties_buffers_frozen_parameters_and_optimizer_state():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3, affine=False))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    assert list(pk.specs_of(model)) == list(model.state_dict())
    assert pk.specs_of(torch.compile(model, backend="eager")) == pk.specs_of(model)
    specs = pk.specs_of({"optim": optimizer, "model": model, "extra": [1, torch.ones(2)]})
    assert specs.ties == {"model.1.weight": "model.0.weight"}
    assert specs.frozen == {"model.0.bias"}
    assert specs.buffers == {f"model.2.{name}" for name, _ in model[2].named_buffers()}
    assert specs["optim.state.0.weight.momentum_buffer"].shape == (3, 3)
    assert specs["extra.1"].shape == (2,)


def test_the_wrong_kind_of_subject_points_to_the_right_call():
    with pytest.raises(pk.ShardingError, match=r"use pk\.specs_of"):
        pk.spec_of(nn.Linear(1, 1))
    with pytest.raises(pk.ShardingError, match=r"use pk\.spec_of"):
        pk.specs_of(torch.ones(1))
    with pytest.raises(pk.ShardingError, match=r"dotted name 'a\.b'"):
        pk.specs_of({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}})

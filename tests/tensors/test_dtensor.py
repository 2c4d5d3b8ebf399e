import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import parakit as pk
from parakit.tensors.compat.dtensor import StridedShard
from parakit.tensors.compat.fsdp import TAKES_ANY_RANK_ORDER
from parakit.tensors.dtensor import from_local, full_tensor
from parakit.tensors.groups import device_mesh, process_group

any_order = pytest.mark.skipif(not TAKES_ANY_RANK_ORDER, reason="this torch sorts the ranks of a group")


def ordered(mesh, ranks):
    """The mesh on these ranks, in this order if torch can do that."""
    return mesh.with_ranks(ranks if TAKES_ANY_RANK_ORDER else sorted(ranks))


GRID = pk.Mesh(dp=2, tp=2)
RING = ordered(pk.Mesh(tp=4), [2, 3, 0, 1])
LAYOUTS = [
    pk.Layout(GRID),
    pk.Layout(GRID, "dp", "tp"),
    pk.Layout(GRID, None, "dp"),
    pk.Layout(GRID, "tp"),
    pk.Layout(GRID, ("dp", "tp")),
    pk.Layout(GRID, ("tp", "dp")),
    pk.Layout(ordered(GRID, [3, 0, 1, 2]), ("tp", "dp")),
    pk.Layout(RING, "tp"),
    pk.Layout(ordered(pk.Mesh(tp=4), [3, 2, 1, 0]), None, "tp"),
    pk.Layout(ordered(pk.Mesh(tp=2), [3, 1]), "tp"),
    pk.Layout(ordered(pk.Mesh(tp=1), [2])),
]


def chunked(whole, layout):
    """This rank's piece, by torch.chunk alone."""
    if dist.get_rank() not in layout.mesh:
        return whole.new_empty((0,) * whole.ndim)
    place = layout.mesh.coordinate(dist.get_rank())
    for dim, axes in enumerate(layout.dims):
        for axis in axes:
            pieces = whole.chunk(layout.mesh.axes[axis], dim)
            whole = pieces[place[axis]] if place[axis] < len(pieces) else whole.narrow(dim, 0, 0)
    return whole


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape)


def test_distribute_gives_each_rank_its_chunk_of_the_lowest_ranks_values(run_ranks):
    def check():
        rank = dist.get_rank()
        for layout, shape in itertools.product(LAYOUTS, [(7, 5), (1, 3), (0, 2)]):
            x = pk.distribute(numbered(*shape) + rank, layout)
            whole = numbered(*shape) + min(layout.mesh.ranks)
            assert torch.equal(x.to_local(), chunked(whole, layout))
            assert pk.spec_of(x) == pk.TensorSpec(shape, "float64", layout)
            if rank in layout.mesh:
                assert torch.equal(full_tensor(x), whole)
                assert torch.equal((x * 2).full_tensor(), whole * 2)
        rows = pk.Layout(RING, "tp")
        assert pk.distribute(torch.tensor(rank), pk.Layout(GRID), source=3).to_local() == 3
        scalar = pk.distribute(torch.tensor(1.0), LAYOUTS[-1])
        assert scalar.shape == ()
        assert pk.reshard(scalar, pk.Layout(GRID)).to_local() == 1
        for dtype in (torch.bool, torch.bfloat16, torch.int16, torch.complex64, torch.float8_e4m3fn):
            whole = numbered(7, 2).to(dtype)
            x = pk.distribute(whole if rank == 0 else whole.to("meta"), rows)
            assert x.to_local().tolist() == chunked(whole, rows).tolist()
        assert pk.distribute(torch.empty(9, device="meta"), rows).to_local().is_meta

        weight = torch.nn.Parameter(numbered(8))
        x = pk.distribute(weight, rows, source=None)
        weight.data.zero_()
        assert isinstance(x, torch.nn.Parameter)
        assert x.is_leaf
        assert torch.equal(x.full_tensor(), numbered(8))

    run_ranks(4, check)


def test_reshard_moves_values_and_gradients_between_any_two_layouts(run_ranks):
    def check():
        whole, weights = numbered(7, 5), numbered(7, 5).sin()
        for source, target in itertools.product(LAYOUTS, repeat=2):
            x = pk.distribute(whole.clone().requires_grad_(), source, source=None)
            y = pk.reshard(x, target)
            assert pk.layout_of(y) == target
            assert torch.equal(y.to_local(), chunked(whole, target)), (source, target)
            (y.to_local() * chunked(weights, target)).sum().backward()
            assert x.grad.to_local().tolist() == chunked(weights, source).tolist(), (source, target)

    run_ranks(4, check)


def test_reshard_reduces_partials_and_reads_strided_shards(run_ranks):
    def check():
        rank, whole, rows = dist.get_rank(), numbered(7, 5), pk.Layout(RING, "tp")
        local = (chunked(whole, pk.Layout(GRID, "tp")) * (1 + rank // 2)).requires_grad_()
        x = from_local(local, pk.TensorSpec((7, 5), "float64", pk.Layout(GRID, "tp"), partial="dp"))
        y = pk.reshard(x, rows)
        assert torch.equal(y.to_local(), chunked(whole * 3, rows))
        y.to_local().backward(chunked(whole, rows))
        assert torch.equal(local.grad, chunked(whole, pk.Layout(GRID, "tp")))

        largest = DTensor.from_local(torch.tensor([rank]), device_mesh(GRID), [Partial("max")] * 2)
        assert full_tensor(largest).tolist() == [3]

        x = pk.distribute(whole.clone().requires_grad_(), rows)
        pk.reshard(x, pk.Layout(GRID)).to_local(grad_placements=[Partial(), Replicate()]).backward(whole)
        assert torch.equal(x.grad.to_local(), chunked(whole * 2, rows))

        tall = numbered(19, 2).requires_grad_()
        x = distribute_tensor(
            tall, device_mesh(pk.Mesh(a=4)), [StridedShard(0, split_factor=2)], src_data_rank=None
        )
        y = pk.reshard(x, rows)
        assert torch.equal(y.to_local(), chunked(tall, rows))
        y.to_local().backward(y.to_local().detach())
        assert torch.equal(x.grad.to_local(), x.to_local())

    run_ranks(4, check)


@any_order
def test_rank_orders_do_not_mix_even_with_a_stock_mesh_in_the_same_order(run_ranks):
    def check():
        whole = numbered(8, 2)
        stock = DeviceMesh("cpu", [2, 3, 0, 1], mesh_dim_names=("tp",))
        wrong = distribute_tensor(whole, stock, [Shard(0)])
        (wrong * 2).full_tensor()
        with pytest.raises(pk.ShardingError, match="torch itself mixes up the shards"):
            pk.layout_of(wrong)
        for order in ([2, 3, 0, 1], [0, 1, 2, 3], [3, 2, 1, 0], [2, 3, 0, 1]):
            mesh = pk.Mesh(tp=4).with_ranks(order)
            x = pk.distribute(whole, pk.Layout(mesh, "tp")) * 2
            assert torch.equal(x.full_tensor(), whole * 2)
            cut = pk.distribute(whole, pk.Layout(mesh)).redistribute(placements=[Shard(0)])
            assert torch.equal(cut.to_local(), chunked(whole, pk.Layout(mesh, "tp")))

    run_ranks(4, check)


@any_order
def test_groups_follow_the_mesh_and_are_made_by_their_members_alone(run_ranks, tmp_path):
    def check():
        rank, mesh = dist.get_rank(), GRID.with_ranks([3, 0, 1, 2])
        if rank in (1, 3):
            x = pk.distribute(numbered(4), pk.Layout(pk.Mesh(tp=2).with_ranks([3, 1]), "tp"))
            assert x.to_local().tolist() == ([0, 1] if rank == 3 else [2, 3])
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group([0, 1, 2, 3]))
        assert total == 4
        assert dist.get_process_group_ranks(process_group(mesh, ("tp", "dp"))) == [3, 1, 0, 2]
        assert device_mesh(mesh, ("tp", "dp")).mesh.tolist() == [[3, 1], [0, 2]]
        assert process_group(mesh, "tp") is device_mesh(mesh).get_group("tp")

        (pk.distribute(numbered(4), pk.Layout(GRID, "tp")) * 2).full_tensor()
        old = process_group(GRID, "tp")
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group(
            "gloo", store=dist.FileStore(str(tmp_path / "store"), 4), rank=rank, world_size=4
        )
        x = pk.distribute(numbered(4), pk.Layout(GRID, "tp")) * 2
        assert process_group(GRID, "tp") is not old
        assert x.device_mesh is device_mesh(GRID)
        assert x.full_tensor().tolist() == [0, 2, 4, 6]

    run_ranks(4, check)


@pytest.mark.skipif(TAKES_ANY_RANK_ORDER, reason="this torch takes any order")
def test_an_older_torch_refuses_another_rank_order_on_every_rank(run_ranks):
    def check():
        with pytest.raises(pk.ShardingError, match=r"order \[3, 2\]. Upgrade to torch"):
            pk.distribute(numbered(4), pk.Layout(GRID.with_ranks([0, 1, 3, 2]), "tp"))

    run_ranks(4, check)


def test_mistakes_are_errors_on_every_rank(run_ranks):
    def check():
        rank, mesh = dist.get_rank(), pk.Mesh(dp=2)
        rows = pk.Layout(mesh, "dp")
        x = pk.distribute(numbered(4), rows)
        mistakes = {
            "disagree.*rank 0 has ..4,.*rank 1 has ..5,": lambda: pk.distribute(numbered(4 + rank), rows),
            "disagree": lambda: pk.distribute(numbered(4), rows if rank else pk.Layout(mesh)),
            "Pass source=1": lambda: pk.distribute(torch.ones(4, device="cpu" if rank else "meta"), rows),
            "must be a rank of": lambda: pk.distribute(numbered(4), rows, source=2),
            "the world has 2 ranks": lambda: pk.distribute(numbered(4), pk.Layout(GRID)),
            "has only 0 dims": lambda: pk.distribute(torch.tensor(1), rows),
            "use pk.reshard": lambda: pk.distribute(x, rows),
            "not a list": lambda: pk.distribute([1, 2], rows),
            "use pk.distribute": lambda: pk.reshard(numbered(4), rows),
            "disagree on the tensor to reshard": lambda: pk.reshard(x, rows if rank else pk.Layout(mesh)),
            "disagree.*new layout": lambda: pk.reshard(x, pk.Layout(pk.Mesh(dp=1).with_ranks([rank]))),
            "disagree.*float32": lambda: pk.reshard(x.float() if rank else x, pk.Layout(mesh)),
            "Expected a Layout": lambda: pk.reshard(x, mesh),
            "but passed": lambda: from_local(numbered(3), pk.spec_of(x)),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(pk.ShardingError, match=message):
                mistake()
        assert x.full_tensor().tolist() == [0, 1, 2, 3]

    run_ranks(2, check)


def test_ranks_that_name_different_targets_for_a_tensor_on_some_of_them(run_ranks):
    def on(*ranks):
        return pk.Layout(pk.Mesh(dp=len(ranks)).with_ranks(ranks), "dp")

    def check():
        rank, x = dist.get_rank(), pk.distribute(numbered(4), on(0, 1))
        for targets in (
            [on(0, 1, 2), on(0, 1), on(0, 1), on(0, 1)],
            [on(2, 3), on(2, 3), on(2, 3), on(3)],
            [on(0, 1, 2, 3), on(0, 1, 2, 3), on(1, 2), on(0, 3)],
        ):
            if rank < 2 or rank in targets[rank].mesh:
                with pytest.raises(pk.ShardingError, match="disagree on the tensor to reshard"):
                    pk.reshard(x, targets[rank])
        assert pk.reshard(x, on(2, 3)).to_local().tolist() == [[], [], [0, 1], [2, 3]][rank]

    run_ranks(4, check, timeout=60)


def test_an_irregular_layout_and_a_missing_process_group_are_explained():
    with pytest.raises(pk.ShardingError, match="irregular layout"):
        pk.distribute(torch.ones(3), pk.Layout.from_boxes({0: [pk.Box((0,), (3,))]}))
    with pytest.raises(pk.ShardingError, match="no process group"):
        pk.distribute(torch.ones(3), pk.Layout(GRID))

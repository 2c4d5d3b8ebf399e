"""The guard gives what plain gloo gives."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import parakit as pk
from tests.cluster.kernel import wait_until


def every_collective(device="cpu"):
    warnings.simplefilter("ignore", FutureWarning)
    rank, size, found = dist.get_rank(), dist.get_world_size(), {}

    def mine(count=4):
        return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank

    def blanks(count=4):
        return [torch.zeros(count, device=device) for _ in range(size)]

    def note(name, written, call):
        call(written)
        found[name] = written

    note("sum", mine(), dist.all_reduce)
    note("max", mine(), lambda x: dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait())
    note("parameter", torch.nn.Parameter(mine()), lambda x: dist.broadcast(x, 1))
    note("by method", mine(), lambda x: dist.group.WORLD.broadcast(x, 1).wait())
    note("gathered", blanks(), lambda x: dist.all_gather(x, mine()))
    note("into", torch.zeros(4 * size, device=device), lambda x: dist.all_gather_into_tensor(x, mine()))
    note("scattered sum", mine(2), lambda x: dist.reduce_scatter_tensor(x, mine(2 * size)))
    note("scattered list", mine(2), lambda x: dist.reduce_scatter(x, list(mine(2 * size).chunk(size))))
    note("gather", blanks() if rank == 1 else None, lambda x: dist.gather(mine(), x, dst=1))
    note("scatter", mine(1), lambda x: dist.scatter(x, list(mine(size).chunk(size)) if rank == 0 else None))
    note("reduce", mine(), lambda x: dist.reduce(x, 0))
    found["reduce"] = found["reduce"] if rank == 0 else None
    splits = list(range(size))
    note(
        "uneven",
        mine(rank * size),
        lambda x: dist.all_to_all_single(x, mine(sum(splits)), [rank] * size, splits),
    )
    note("objects", [None] * size, lambda x: dist.all_gather_object(x, "x" * rank))
    note("object list", [{"from": rank}], lambda x: dist.broadcast_object_list(x, 1))
    found["future"] = dist.all_reduce(mine(), async_op=True).get_future().wait()
    with torch.inference_mode():
        note("inference", mine(), dist.all_reduce)

    found["ring"] = mine()
    ring = [
        dist.P2POp(dist.isend, mine(), (rank + 1) % size),
        dist.P2POp(dist.irecv, found["ring"], (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank == 1:
        for work in [dist.isend(mine(2), 0, tag=5), dist.isend(mine(3), 0, tag=6)]:
            work.wait()
    elif rank == 0:
        note("second tag", mine(3), lambda x: dist.recv(x, 1, tag=6))
        found["any source"] = dist.recv(mine(2), tag=5)

    subset = dist.new_group([0, size - 1], backend="gloo")
    if rank in (0, size - 1):
        note("subset", mine(), lambda x: dist.all_reduce(x, group=subset))
    dist.monitored_barrier(dist.new_group(backend="gloo"))
    dist.barrier()

    world = dist.group.WORLD
    found["functional"] = functional.all_reduce(mine(), "sum", world) + 0
    found["functional exchange"] = functional.all_to_all_single(mine(size), None, None, world) + 0
    mesh = init_device_mesh(device, (size,))
    partial = DTensor.from_local(mine(2 * size).reshape(size, 2), mesh, [Partial()])
    rows = partial.redistribute(placements=[Shard(0)])
    found["dtensor"] = (
        rows.redistribute(placements=[Shard(1)]).redistribute(placements=[Replicate()]).to_local() + 0
    )
    return pk.apply_to_tensors(lambda tensor: tensor.tolist(), found)


def test_every_collective_equals_plain_gloo(cluster, run_ranks):
    guarded = cluster.run(every_collective)
    assert guarded == run_ranks(4, every_collective)
    assert guarded[0]["sum"] == [60, 64, 68, 72]
    assert cluster.pull("dist.get_backend()") == ["gloo"] * 4


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs new_group(sort_ranks=)")
def test_a_group_keeps_its_order(cluster):
    cluster.execute("""
        group = dist.new_group([2, 3, 0, 1], sort_ranks=False)
        parts = [torch.zeros(1) for _ in range(4)]
        dist.all_gather(parts, torch.ones(1) * rank, group=group)
    """)
    assert cluster.pull("torch.cat(parts).tolist()") == [[2, 3, 0, 1]] * 4


def test_strided_tensors_pair_the_right_elements(cluster):
    cluster.execute("""
        x = torch.arange(6.0).reshape(2, 3)
        x = x.t().contiguous().t() if rank % 2 else x
        dist.all_reduce(x)
        wide = torch.ones(2, 2)
        dist.all_reduce(wide[:, 0])
    """)
    assert cluster.pull("x.tolist(), wide.tolist()") == [([[0, 4, 8], [12, 16, 20]], [[4, 1], [4, 1]])] * 4


def test_a_compiled_function_can_communicate(cluster):
    cluster.execute("""
        @torch.compile(backend="aot_eager")
        def total(x):
            y = x * 2
            dist.all_reduce(y)
            return y + 1
        found = total(torch.ones(1)).item()
    """)
    assert cluster.pull("found") == [9] * 4


def test_the_record_has_operation_axis_bytes_and_wait(cluster, tmp_path):
    cluster.execute("""
        import time
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        dist.barrier()
    """)
    cluster.push({"go": tmp_path / "go"})
    cluster.execute(
        "dist.all_reduce(torch.ones(10), group=mesh.get_group('tp'))\n"
        "while rank == 3 and not go.exists(): time.sleep(0.02)\ndist.barrier()",
        wait=False,
    )
    wait_until(lambda: sum("barrier" in state for state in cluster.status().states.values()) == 3)
    time.sleep(0.2)
    (tmp_path / "go").touch()
    cluster.wait()
    cluster.pull("rank")
    record = cluster.collectives()
    assert repr(record).splitlines()[1:] == [
        "all_reduce on tp: 4 calls, 160 B",
        "barrier on world: 4 calls, 0 B",
    ]
    frame = record.to_frame()
    assert frame["rank"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert frame["completed"].all()
    assert frame["line"].str.endswith(("line 1", "line 3")).all()
    waits = record.summary().loc["barrier", "world"]["wait"]
    assert waits[:3].min() >= 0.2
    assert (frame["start"] + frame["wait"] + frame["transfer"]).max() <= record.duration

"""Collectives on a rank's device give what plain gloo gives on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

import parakit as pk
from parakit.tensors.groups import default_device, gather_values
from tests.cluster.test_collectives import every_collective
from tests.gpu.conftest import modes


def mine(count=4):
    return torch.arange(count, dtype=torch.float32, device=default_device()) + 10 * dist.get_rank()


@modes(1, 2, 4)
def test_the_ranks_say_where_they_run(ranks, mode):
    expected = {"nccl": "CUDA, NCCL>", "shared": "CUDA, gloo>", "rehearsal": "CPU, NCCL>"}[mode.way]
    assert repr(ranks).endswith(expected)
    assert ranks.run(lambda: default_device()) == ranks.pull("device")


@modes(2, 4)
def test_every_collective(ranks, mode, run_ranks):
    found = ranks.run(lambda: every_collective(default_device().type))
    assert found == run_ranks(mode.size, every_collective)


@modes(2)
def test_a_send_may_follow_an_all_reduce_that_its_receiver_has_yet_to_join(ranks):
    def case():
        total, message = mine(), mine()
        if dist.get_rank() == 0:
            work = dist.all_reduce(total, async_op=True)
            dist.send(message, 1)
            work.wait()
        else:
            dist.recv(message, 0)
            dist.all_reduce(total)
        return total.tolist(), message.tolist()

    assert ranks.run(case) == [([10, 12, 14, 16], [0, 1, 2, 3])] * 2


@modes(2, ways=["nccl"])
@pytest.mark.parametrize("ending", ["wait", "future", "synchronize"])
def test_a_late_launch_comes_between_the_kernels_before_it_and_after_it(ranks, ending):
    def case():
        import time

        x = torch.zeros(1 << 20, device="cuda")
        dist.barrier()
        time.sleep(0.2 * dist.get_rank())
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9 * (1 - dist.get_rank()))
            work = dist.all_reduce(x.add_(1), async_op=True)
            {
                "wait": work.wait,
                "future": lambda: work.get_future().wait(),
                "synchronize": torch.cuda.synchronize,
            }[ending]()
            return (x * 2).unique().tolist()

    assert ranks.run(case) == [[4], [4]]


@modes(2, ways=["nccl", "rehearsal"])
def test_a_message_does_not_pass_through_the_host(ranks):
    def case():
        from unittest.mock import patch

        message = mine()
        with patch("parakit.cluster.rank.collectives.guard.HostTransfer", None):
            (dist.recv if dist.get_rank() else dist.send)(message, 1 - dist.get_rank())
        return message.tolist()

    assert ranks.run(case) == [[0, 1, 2, 3]] * 2


@modes(2, ways=["nccl", "rehearsal"])
def test_small_values_and_saves_do_not_use_nccl(ranks, tmp_path):
    def case():
        from unittest.mock import patch

        state = {"w": pk.distribute(mine(), pk.Layout(pk.Mesh(dp=2), "dp")), "same": mine() * 0}
        with patch("parakit.cluster.rank.collectives.guard.DeviceTransfer", None):
            pk.save(tmp_path / "ckpt", state)
            pk.load(tmp_path / "ckpt", state)
            return gather_values(dist.get_rank())

    assert ranks.run(case) == [[0, 1]] * 2


@modes(2)
def test_strided_tensors_pair_the_right_elements(ranks):
    def case():
        x = mine(6).reshape(2, 3)
        x = x.t().contiguous().t() if dist.get_rank() else x
        dist.all_reduce(x)
        return x.tolist()

    assert ranks.run(case) == [[[10, 12, 14], [16, 18, 20]]] * 2


@modes(2)
def test_a_sparse_tensor_is_summed(ranks):
    def case():
        x = mine().to_sparse()
        dist.all_reduce(x)
        return x.to_dense().tolist()

    assert ranks.run(case) == [[10, 12, 14, 16]] * 2


@modes(2)
def test_the_collectives_that_inductor_emits(ranks):
    def case():
        from torch import ops as namespaces

        ops, group = namespaces._c10d_functional, dist.group.WORLD.group_name
        gathered, summed = mine(4) * 0, mine(1) * 0
        ops.wait_tensor(ops.all_gather_into_tensor_out(mine(2), 2, group, out=gathered))
        ops.wait_tensor(ops.reduce_scatter_tensor_out(mine(2), "sum", 2, group, out=summed))
        in_place = ops.wait_tensor(ops.all_reduce_(mine(1), "max", group))
        spread = ops.wait_tensor(ops.all_gather_into_tensor_coalesced([mine(1)], 2, group)[0])
        sent = ops.wait_tensor(ops.broadcast_(mine(1), 1, group))
        return [each.tolist() for each in (gathered, summed, in_place, spread, sent)]

    assert ranks.run(case) == [[[0, 1, 10, 11], [total], [10], [0, 10], [10]] for total in (10, 12)]


@modes(2)
def test_calls_can_be_coalesced_on_a_device(ranks):
    def case():
        first, second = mine(1), mine(2)
        with _coalescing_manager(device=default_device(), async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second)
        manager.wait()
        return first.tolist(), second.tolist()

    assert ranks.run(case) == [([10], [10, 12])] * 2


@modes(4)
def test_a_group_can_be_split(ranks):
    def case():
        x = mine(1)
        if group := dist.split_group(split_ranks=[[0, 3], [1]]):
            dist.all_reduce(x, group=group)
        return x.item(), group is None

    assert ranks.run(case) == [(30, False), (10, False), (20, True), (30, False)]


@modes(2)
def test_fsdp_may_ask_the_group_for_memory(ranks):
    def case():
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(default_device().type, (2,))
        layer = fully_shard(torch.nn.Linear(4, 2, bias=False), mesh=mesh)
        layer.set_allocate_memory_from_process_group_for_comm(True)
        layer(mine()).sum().backward()
        return layer.weight.grad.full_tensor().tolist()

    assert ranks.run(case) == [[[5, 6, 7, 8]] * 2] * 2


@modes(2, ways=["nccl", "shared"])
def test_an_all_to_all_on_two_kinds_of_device_is_a_mismatch(ranks):
    with pytest.raises(pk.RankError, match=r"(?s)do not match.*cuda float32"):
        ranks.execute("x = torch.ones(2, device=device if rank else 'cpu'); dist.all_to_all_single(x * 0, x)")


@modes(2, ways=["nccl", "rehearsal"])
def test_a_call_that_the_backend_refuses_on_all_ranks_harms_nothing(ranks):
    with pytest.raises(pk.RankError, match="failed on rank") as caught:
        ranks.execute("dist.all_reduce(torch.ones(2, device=device).int(), dist.ReduceOp.BAND)")
    assert not caught.value.needs_restart
    assert ranks.run(lambda: (dist.all_reduce(x := mine(1)), x.item())[1]) == [10, 10]


@modes(2, ways=["rehearsal"])
def test_a_launch_that_fails_on_one_rank_alone_ends_the_training(ranks):
    ranks.execute("""
        from parakit.cluster.rank.collectives.rehearsal import NcclStandIn
        dist.all_reduce(torch.ones(2))
        if rank:
            NcclStandIn._call = lambda *_: 1 / 0
    """)
    with pytest.raises(pk.RankError, match="a call on the GPU can never end") as caught:
        ranks.execute(
            "dist.all_reduce(torch.ones(2), async_op=True); dist.all_reduce(torch.ones(2), async_op=True)"
        )
    assert caught.value.needs_restart


@modes(2, ways=["nccl"])
def test_a_failed_kernel_frees_the_other_ranks(ranks):
    ranks.execute("x = torch.ones(2, device=device); dist.all_reduce(x)")
    with pytest.raises(pk.RankError, match=r"device-side assert|GPU has failed") as caught:
        ranks.execute("y = x[torch.tensor([5 * rank], device=device)]; dist.all_reduce(y); y.item()")
    assert caught.value.needs_restart


@pytest.mark.gpu
def test_ranks_start_after_the_caller_has_used_cuda():
    torch.ones(1, device="cuda")
    with pk.Cluster(2, share_gpu=True) as cluster:
        assert cluster.pull("torch.ones(1, device=device).sum().item()") == [1, 1]

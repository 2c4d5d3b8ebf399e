"""Updates written by hand: ranks that got unequally far are refused, and the others go on."""

import pytest
import torch

import parakit as pk

BY_HAND = """
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
net = torch.nn.Linear(2, 4)
model = {wrap}(net)
def train(fail_at):
    for step in range(3):
        model(torch.ones(2)).sum().backward()
        for index, p in enumerate(net.parameters()):
            assert (rank, step, index) != fail_at
            {update}
        net.zero_grad()
        assert (rank, step, 2) != fail_at
"""
UPDATES = [
    ("torch.nn.parallel.DistributedDataParallel", "p.data -= p.grad"),
    ("fully_shard", "with torch.no_grad(): p -= p.grad"),
]


@pytest.mark.parametrize(("wrap", "update"), UPDATES)
@pytest.mark.parametrize("fail_at", [(1, 0, 0), (2, 1, 1)])
def test_an_update_by_hand_that_one_rank_broke_off_is_refused(cluster, wrap, update, fail_at):
    cluster.execute(BY_HAND.format(wrap=wrap, update=update))
    with pytest.raises(pk.RankError, match="updating parameters by hand") as caught:
        cluster.execute(f"train({fail_at})")
    assert caught.value.needs_restart


@pytest.mark.parametrize(("wrap", "update"), UPDATES)
def test_a_fault_between_updates_by_hand_is_survived(cluster, wrap, update):
    cluster.execute(BY_HAND.format(wrap=wrap, update=update))
    cluster.execute("if rank == 0: unused = torch.ones(1, requires_grad=True); unused.sum().backward()")
    before = cluster.pull("net.bias.detach()", whole=True)
    with pytest.raises(pk.RankError, match="rank 3 raised") as caught:
        cluster.execute("train((3, 1, 2))")
    assert not caught.value.needs_restart
    cluster.execute("train(None)")
    torch.testing.assert_close(cluster.pull("net.bias.detach()", whole=True), before - 5)


def test_a_model_that_is_trained_by_hand_can_be_cast(cluster):
    cluster.execute(BY_HAND.format(wrap=UPDATES[1][0], update=UPDATES[1][1]) + "train(None); model.double()")
    assert cluster.pull("net.bias.dtype") == [torch.float64] * 4


BESIDE_AN_OPTIMIZER = """
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
net, average = torch.nn.Linear(2, 4), torch.nn.Linear(2, 4).requires_grad_(False)
model = {wrap}(net)
if {wrap} is fully_shard:
    fully_shard(average)
optimizer = torch.optim.SGD([net.weight], lr=1)
def train(fail_at):
    for step in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        assert (rank, step, "before") != fail_at
        {update}
        net.zero_grad()
        assert (rank, step, "after") != fail_at
"""
DDP, FSDP = (wrap for wrap, _ in UPDATES)
EDITS = [
    (DDP, "net.bias.data -= net.bias.grad"),
    (DDP, "net.weight.data.mul_(0.5)"),
    (DDP, "average.weight.data.lerp_(net.weight.data, 0.5)"),
    (FSDP, "net.bias.data -= net.bias.grad"),
    (FSDP, "with torch.no_grad(): net.weight.clamp_(-100, 100)"),
    (FSDP, "average.weight.data.lerp_(net.weight.data, 0.5)"),
]


@pytest.mark.parametrize(("wrap", "update"), EDITS)
def test_an_update_by_hand_beside_an_optimizer_is_survived_or_refused(cluster, wrap, update):
    state = "[each.detach() for each in (net.weight, net.bias, average.weight)]"
    cluster.execute(BESIDE_AN_OPTIMIZER.format(wrap=wrap, update=update) + "train(None); train(None)")
    undisturbed = cluster.pull(state)
    cluster.execute(BESIDE_AN_OPTIMIZER.format(wrap=wrap, update=update))
    with pytest.raises(pk.RankError, match="rank 3 raised") as caught:
        cluster.execute("train((3, 2, 'after')); train(None)")
    assert not caught.value.needs_restart, caught.value
    cluster.execute("train(None)")
    torch.testing.assert_close(cluster.pull(state), undisturbed, rtol=0, atol=0)
    with pytest.raises(pk.RankError, match="updating parameters by hand") as caught:
        cluster.execute("train((1, 1, 'before'))")
    assert caught.value.needs_restart


@pytest.mark.parametrize(
    ("wrap", "sound"),
    [
        (DDP, "if rank == 0: own = torch.nn.Linear(2, 4); own.weight.data += 1"),
        (DDP, "if rank == 0: net.weight.data += 1\ndist.broadcast(net.weight.data, 0)"),
        (DDP, "pk.load(folder, {'net': net})"),
        (FSDP, "pk.load(folder, {'net': net})"),
    ],
)
def test_changes_that_leave_the_ranks_alike_are_not_refused(cluster, tmp_path, wrap, sound):
    cluster.push({"folder": tmp_path / "saved"})
    set_up = BESIDE_AN_OPTIMIZER.format(wrap=wrap, update="pass")
    cluster.execute(f"{set_up}pk.save(folder, {{'net': net}}); train(None)")
    with pytest.raises(pk.RankError, match="rank 0 raised ZeroDivisionError") as caught:
        cluster.execute(f"{sound}\n1 / rank; dist.barrier()")
    assert not caught.value.needs_restart, caught.value

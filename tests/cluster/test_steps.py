"""Steps that recovery must not mistake for half-applied or uneven ones, and spawned workers."""

import pytest
import torch

import parakit as pk

SETUP = """
torch.manual_seed(0)
net = torch.nn.Linear(3, 1).double()
def closure(bad=lambda: None, ranks=None):
    net.zero_grad()
    handle = net.register_forward_hook(lambda *_: bad())
    try:
        loss = sum(net(torch.full((3,), 1.0 + each).double()).square().sum() for each in ranks or [rank])
    finally:
        handle.remove()
    loss.backward()
    for p in () if ranks else net.parameters():
        dist.all_reduce(p.grad)
    return loss
class Wrapping(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)
class Eager(torch.optim.SGD):
    def step(self, closure):
        self.param_groups[0]["params"][0].data += 1
        return closure()
fail = lambda: None if rank != 1 else 1 / 0
"""


@pytest.mark.parametrize("kind", ["torch.optim.Adam", "Wrapping"])
@pytest.mark.parametrize(
    "broken",
    [
        "step(lambda: closure(fail))",
        "step(closure=lambda: closure(fail))",
        "step(lambda: (closure(), fail())[0])",
    ],
    ids=["forward", "by keyword", "after the last collective"],
)
def test_a_fault_in_a_closure_is_recovered(cluster, kind, broken):
    cluster.execute(f"{SETUP}\noptimizer = {kind}(net.parameters()); optimizer.step(closure);")
    with pytest.raises(pk.RankError, match="rank 1 raised ZeroDivisionError") as caught:
        cluster.execute(f"optimizer.{broken}")
    assert not caught.value.needs_restart
    cluster.execute("optimizer.step(closure);")
    alone = {"torch": torch}
    steps = "for _ in range(2): optimizer.step(lambda: closure(ranks=range(4)))"
    exec(f"{SETUP}\noptimizer = torch.optim.Adam(net.parameters())\n{steps}", alone)
    torch.testing.assert_close(cluster.pull("net.state_dict()"), [alone["net"].state_dict()] * 4)


@pytest.mark.parametrize(
    "step",
    [
        "Eager(net.parameters()).step(lambda: closure(fail))",
        "left = [1, 0]; torch.optim.LBFGS(net.parameters()).step(lambda: (1 / left.pop(0), closure())[1])",
    ],
    ids=["moved before the closure", "second call"],
)
def test_a_fault_in_a_closure_after_an_update_is_refused(cluster, step):
    with pytest.raises(pk.RankError, match="inside an optimizer step") as caught:
        cluster.execute(f"{SETUP}\n{step}")
    assert caught.value.needs_restart


def test_a_dry_run_on_one_rank_is_no_step(cluster):
    code = """
        dist.barrier()
        if rank == 0:
            pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp").dry_run(torch.nn.Linear(8, 8))
        dist.barrier()
        1 / (rank - 2)
    """
    with pytest.raises(pk.RankError, match="rank 2 raised ZeroDivisionError") as caught:
        cluster.execute(code)
    assert not caught.value.needs_restart


def test_spawned_workers_use_a_dataset_from_a_cell(cluster):
    code = """
        import dataclasses
        @dataclasses.dataclass
        class Batch:
            total: int
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index ** POWER
        POWER = 2
        loader = torch.utils.data.DataLoader(
            Squares(), 2, num_workers=1, multiprocessing_context="spawn", collate_fn=lambda x: Batch(sum(x))
        )
        matches = list(loader) == [Batch(1), Batch(13)]
    """
    cluster.execute(code, ranks=0)
    assert cluster.pull("matches", ranks=0) == [True]

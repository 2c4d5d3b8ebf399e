"""Training, faults, saves and resharded loads on a rank's device, against one process."""

import copy
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from parakit.tensors.groups import default_device
from tests.cluster.kernel import wait_until
from tests.cluster.scenarios import MODELS, Block, Fault, batch, survive
from tests.gpu.conftest import modes

STYLES = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}


def plan_of(kind):
    size = dist.get_world_size()
    tp = min(2, size)
    return {
        "fsdp": lambda: pk.ShardingPlan(pk.Mesh(dp=size), fully_shard="dp", units={Block}),
        "replicate": lambda: pk.ShardingPlan(pk.Mesh(dp=size), replicate="dp"),
        "tp": lambda: pk.ShardingPlan(pk.Mesh(tp=size), STYLES),
        "2d": lambda: pk.ShardingPlan(pk.Mesh(dp=size // tp, tp=tp), STYLES, fully_shard="dp", units={Block}),
    }[kind]()


class Run:
    """A sharded model that was built on the CPU, beside a plain one. Both step with stock AdamW."""

    def __init__(self, kind, **options):
        torch.manual_seed(0)
        self.plan, model = plan_of(kind), nn.Sequential(Block(), nn.LayerNorm(8), Block()).double()
        self.plain = copy.deepcopy(model).to(default_device())
        self.model = pk.shard(model, self.plan)
        options = options or ({} if default_device().type == "cuda" else {"foreach": True})  # CUDA's default
        self.optimizer, self.plain_optimizer = (
            torch.optim.AdamW(each.parameters(), lr=0.01, **options) for each in (self.model, self.plain)
        )
        self.steps = self.plain_steps = 0
        self.optimizer.register_step_post_hook(lambda *_: setattr(self, "steps", self.steps + 1))

    def step(self, whole=None):
        whole = batch(self.steps) if whole is None else whole
        self.optimizer.zero_grad()
        self.model(self.plan.share(whole)).square().mean().backward()
        pk.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()

    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "steps": self.steps}

    def check(self):
        for seed in range(self.plain_steps, self.steps):
            self.plain_optimizer.zero_grad()
            self.plain(batch(seed)).square().mean().backward()
            nn.utils.clip_grad_norm_(self.plain.parameters(), 0.1)
            self.plain_optimizer.step()
        self.plain_steps = self.steps
        assert {each.device.type for each in self.model.parameters()} == {default_device().type}
        expected = {name: each.detach() for name, each in self.plain.named_parameters()}
        torch.testing.assert_close(
            dict(pk.full_parameters(self.model)), expected, rtol=1e-6, atol=1e-8, check_device=False
        )


def train(kind, **options):
    run = Run.latest = Run(kind, **options)
    for _ in range(3):
        run.step()
    run.check()


def resume(kind, path):
    run = Run(kind)
    run.steps = pk.load(path, run.state())["steps"]
    assert run.steps >= 3
    run.step()
    run.check()


@modes(1, 2, 4)
@pytest.mark.parametrize("kind", ["fsdp", "replicate", "tp", "2d"])
def test_stock_adamw_trains_as_in_one_process(ranks, kind):
    ranks.run(train, kind)


@modes(2)
def test_fused_adamw_does_too(ranks):
    ranks.run(train, "tp", fused=True)


@modes(1, 2, ways=["nccl"])
@pytest.mark.parametrize("kind", ["fsdp", "replicate", "tp", "2d"])
def test_a_steady_step_never_makes_the_host_wait_for_the_gpu(ranks, kind):
    def case():
        train(kind)
        whole = batch(0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                Run.latest.step(whole)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    ranks.run(case)


@modes(1, 2, 4)
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_fault_then_a_save_then_a_load_on_another_plan(ranks, place, tmp_path):
    def fail():
        run = Run.latest
        run.model[0].fails_in = place if dist.get_rank() == 0 else None
        try:
            run.step()
        finally:
            run.model[0].fails_in = None

    ranks.run(train, "2d")
    with pytest.raises(pk.RankError, match="injected") as caught:
        ranks.run(fail)
    assert not caught.value.needs_restart, caught.value
    ranks.run(lambda: Run.latest.step())
    ranks.run(lambda: pk.save(tmp_path, Run.latest.state()))
    ranks.run(resume, "fsdp", tmp_path)


@modes(4)
def test_a_background_save_resumes_on_fewer_ranks(ranks, start, tmp_path):
    def case():
        train("2d")
        saving = pk.save_async(tmp_path, Run.latest.state())
        Run.latest.step()
        saving.result()

    ranks.run(case)
    start(ranks.restart, 2)
    ranks.run(resume, "tp", tmp_path)


@modes(1, 2)
def test_the_stop_button_keeps_the_model(ranks, tmp_path):
    def train_for_ever():
        while True:
            Run.latest.step()
            (tmp_path / "training").touch()

    def interrupt():
        wait_until((tmp_path / "training").exists)
        os.kill(os.getpid(), signal.SIGINT)

    ranks.run(train, "fsdp")
    threading.Thread(target=interrupt).start()
    with pytest.raises(pk.RankError, match="Interrupted") as caught:
        ranks.run(train_for_ever)
    assert not caught.value.needs_restart, caught.value
    ranks.run(lambda: pk.save(tmp_path / "ckpt", Run.latest.state()))
    ranks.run(resume, "tp", tmp_path / "ckpt")


@modes(4)
@pytest.mark.parametrize("model", MODELS)
def test_every_kind_of_model_survives_a_fault_in_backward(ranks, model):
    survive(ranks, Fault(model, "backward", 1, 1, accumulated=True), 0, fresh=True)


@modes(2)
def test_ranks_draw_alike_again_after_a_fault(ranks):
    ranks.execute("torch.manual_seed(0)")
    with pytest.raises(pk.RankError, match="ZeroDivisionError"):
        ranks.execute("1 / rank; torch.rand(9, device=device); dist.barrier()")
    first, second = ranks.pull("torch.rand(3, device=device).tolist()")
    assert first == second


@modes(2)
def test_differently_seeded_ranks_drop_the_same_shared_activations(ranks):
    def case():
        torch.manual_seed(dist.get_rank())
        model = pk.shard(nn.Sequential(Block(), nn.Dropout(0.5)).double(), plan_of("tp"))
        return model(batch(0)).tolist()

    first, second = ranks.run(case)
    assert first == second


@modes(2)
def test_sparse_gradients_are_averaged(ranks):
    def case():
        table = pk.replicate(nn.Embedding(3, 1, sparse=True, device=default_device()))
        table(torch.tensor([dist.get_rank()], device=default_device())).sum().backward()
        return table.weight.grad.to_dense().flatten().tolist()

    assert ranks.run(case) == [[0.5, 0.5, 0]] * 2


@modes(2, ways=["nccl"])
def test_blocks_compile_whole_with_inductor(ranks):
    def case():
        run = Run("2d")
        for block in run.model[::2]:
            block.compile(fullgraph=True)
        run.step()
        run.step()
        run.check()

    ranks.run(case)

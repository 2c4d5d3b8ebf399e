"""Models that train on 4 ranks beside a single-process copy, and faults to throw at them."""

import copy
import random
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import parakit as pk
from parakit.tensors.dtensor import full_tensor
from parakit.tensors.groups import default_device

WORLD_SIZE, WIDTH, BLOCKS = 4, 8, 3
PLACES = ("before", "forward", "backward", "before step", "send", "recv")
TRAINERS = {}


class Fault(NamedTuple):
    model: str
    place: str
    rank: int
    block: int = 0
    accumulated: bool = False  # whether gradients of an earlier micro-batch are present


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.fails_in = None

    def forward(self, x):
        if self.fails_in == "forward":
            raise ValueError("injected")
        x = x + self.down(self.up(x).tanh())
        if self.fails_in == "backward" and x.requires_grad:
            x.register_hook(_fail)
        return x * 1


def _fail(_):
    raise ValueError("injected")


def stock_tp(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def stock_fsdp(model, mesh):
    for module in [*model[:-1], model]:
        fully_shard(module, mesh=mesh)
    return model


def stock_fsdp_tp(model):
    mesh = init_device_mesh(default_device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    return stock_fsdp(stock_tp(model, mesh["tp"]), mesh["dp"])


def planned(model):
    styles = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}
    return pk.shard(model, pk.ShardingPlan(pk.Mesh(dp=2, tp=2), styles, fully_shard="dp", units={Block}))


# How to parallelise a model, and into how many parts that splits the batch.
MODELS = {
    "fsdp_tp": (stock_fsdp_tp, 2),
    "hsdp": (
        lambda m: stock_fsdp(
            m, init_device_mesh(default_device().type, (2, 2), mesh_dim_names=("rep", "dp"))
        ),
        4,
    ),
    "tp": (lambda m: stock_tp(m, init_device_mesh(default_device().type, (4,))), 1),
    "ddp": (lambda m: DistributedDataParallel(m, bucket_cap_mb=0.001), 4),
    "shard": (planned, 2),
    "replicate": (lambda m: pk.replicate(m), 4),
}


class Trainer:
    """Lives on each rank."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS))).to(default_device(), torch.float64)
        self.single = copy.deepcopy(self.blocks)
        parallelise, self.parts = MODELS[name]
        self.model = parallelise(self.blocks)
        self.optimizer, self.single_optimizer = (
            torch.optim.AdamW(
                model.parameters(), lr=0.01, foreach=None if name in ("shard", "replicate") else False
            )
            for model in (self.model, self.single)
        )

    def loss(self, seed):
        return (
            self.model(batch(seed).chunk(self.parts)[dist.get_rank() * self.parts // WORLD_SIZE])
            .square()
            .mean()
        )

    def accumulate(self, seed):
        self.loss(seed).backward()
        self.single(batch(seed)).square().mean().backward()

    def break_step(self, fault, seed):
        mine, other = fault.rank == dist.get_rank(), (fault.rank + 1) % WORLD_SIZE
        block = self.blocks[fault.block]
        block.fails_in = fault.place if mine else None
        try:
            if mine and fault.place == "before":
                raise ValueError("injected")
            if mine and fault.place in ("send", "recv"):
                getattr(dist, fault.place)(torch.ones(3, device=default_device()), other)
            self.loss(seed).backward()
            if mine and fault.place == "before step":
                raise ValueError("injected")
            self.optimizer.step()
        finally:
            block.fails_in = None

    def check_step(self, seed):
        """Takes a step with whatever gradients are present, and compares it with the single process's."""
        self.accumulate(seed)
        pairs = list(zip(self.model.parameters(), self.single.parameters(), strict=True))
        for ours, expected in pairs:
            torch.testing.assert_close(full_tensor(ours.grad), expected.grad, rtol=1e-9, atol=1e-12)
        for optimizer in (self.optimizer, self.single_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        for ours, expected in pairs:
            torch.testing.assert_close(full_tensor(ours.detach()), expected.detach(), rtol=1e-7, atol=1e-9)


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(8, WIDTH, dtype=torch.float64, generator=generator).to(default_device())


def seeded_fault(seed):
    choose = random.Random(seed)
    model, place = choose.choice(list(MODELS)), choose.choice(PLACES)
    return Fault(model, place, choose.randrange(WORLD_SIZE), choose.randrange(BLOCKS), choose.random() < 0.5)


def _prepare(fault, seed, fresh):
    if fresh or fault.model not in TRAINERS:
        TRAINERS[fault.model] = Trainer(fault.model)
    if fault.accumulated:
        TRAINERS[fault.model].accumulate(seed)


def _break_step(fault, seed):
    TRAINERS[fault.model].break_step(fault, seed)


def _follow_and_check(fault, seed, cleared):
    trainer = TRAINERS[fault.model]
    if cleared:
        trainer.single.zero_grad()
    elif fault.place == "before step":
        trainer.single(batch(seed + 1)).square().mean().backward()
    trainer.check_step(seed + 2)


def survive(cluster, fault, seed, *, fresh=False):
    """Injects a fault, checks its error and the next step, and returns the seconds that it took to fail."""
    cluster.run(_prepare, fault, seed, fresh)
    started, error = time.monotonic(), None
    try:
        cluster.run(_break_step, fault, seed + 1)
    except pk.RankError as raised:
        error = raised
    seconds, text = time.monotonic() - started, str(error)
    assert error is not None
    assert not error.needs_restart, text
    unmatched = fault.place in ("send", "recv")
    assert text.startswith("Deadlock" if unmatched else f"rank {fault.rank} raised ValueError: injected"), (
        text
    )
    cleared = "gradients were cleared" in text
    if fault.place in ("forward", "backward"):
        assert cleared, text
    if fault.place == "before step" or (fault.place == "before" and fault.model in ("hsdp", "tp")):
        assert not cleared, text
    cluster.run(_follow_and_check, fault, seed, cleared)
    return seconds

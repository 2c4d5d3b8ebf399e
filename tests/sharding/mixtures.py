"""Mixtures of experts as people write them, and a run of one beside a single process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import parakit as pk
from tests.sharding.models import MLP
from tests.sharding.oracle import assert_near, assert_piece

WIDTH = 6


class Stacked(nn.Module):
    """It skips the experts that have no token, as transformers' eager code does."""

    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, WIDTH, 10) / 3)
        self.down = nn.Parameter(torch.randn(count, 10, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(count, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)  # All experts share it.

    def forward(self, x, index, weights):
        y = x * (weights * (index >= self.num_experts)).sum(1, keepdim=True)  # Beyond the last: the identity.
        for expert in range(self.num_experts):
            row, choice = torch.where(index == expert)
            if len(row):
                result = (x[row] @ self.up[expert]).tanh() @ self.down[expert] + self.bias[expert]
                y = y.index_add(0, row, self.norm(result) * weights[row, choice, None])
        return y


class Mixture(nn.Module):
    """`loop` names the method that routes. With `only`, the router can choose just those experts."""

    def __init__(self, loop, count=4, only=None, extra=0, balance=0.0):
        super().__init__()
        self.loop, self.only, self.balance = loop, only, balance
        self.router = nn.Linear(WIDTH, count + extra)
        is_stacked = loop == "stacked"
        self.experts = (
            Stacked(count) if is_stacked else nn.ModuleList(MLP(WIDTH, 5, WIDTH) for n in range(count))
        )
        self.shared_expert = MLP(WIDTH, 7, WIDTH)

    def forward(self, x):
        rows = x.flatten(0, -2)
        scores = self.router(rows)
        if self.only is not None:
            scores = scores + 50 * F.one_hot(torch.tensor(self.only), scores.shape[1]).sum(0)
        chances = scores.softmax(-1)
        weights, index = chances.topk(2)
        y = getattr(self, self.loop)(rows, index, weights) + self.shared_expert(rows)
        if self.balance:
            chosen = F.one_hot(index, scores.shape[1]).sum(1).to(x.dtype)
            self.penalty = self.balance * (pk.batch_mean(chosen, self) * pk.batch_mean(chances, self)).sum()
        return y.view_as(x)

    def stacked(self, rows, index, weights):
        return self.experts(rows, index, weights=weights)

    def every(self, rows, index, weights, order=lambda numbers: numbers, skips=False):
        y = torch.zeros_like(rows)
        for number in order(range(len(self.experts))):
            row, choice = torch.where(index == number)
            if len(row) or not skips:
                result = self.experts[number](rows[row])
                result *= weights[row, choice, None].to(result.dtype)
                y.index_add_(0, row, result.to(y.dtype))
        return y

    def skipping(self, rows, index, weights):
        return self.every(rows, index, weights, skips=True)

    def busiest_first(self, rows, index, weights):
        return self.every(rows, index, weights, lambda n: sorted(n, key=lambda e: -(index == e).sum()), True)

    def token_by_token(self, rows, index, weights):
        return torch.stack(
            [self.experts[i[0]](x=row) * w[0] for row, i, w in zip(rows, index, weights, strict=True)]
        )

    def dense(self, rows, index, weights):
        results = torch.stack([expert(rows[None])[0] for expert in self.experts], 1)
        return (results.take_along_dim(index[..., None], 1) * weights[..., None]).sum(1)

    def choosy(self, rows, index, weights):
        """Most tokens need no expert, so some ranks call none."""
        return self.skipping(rows, index.masked_fill(rows[:, :1] < 0.8, -1), weights) + rows * weights[:, :1]


class Layer(nn.Module):
    def __init__(self, *args, **options):
        super().__init__()
        self.norm, self.mixture = nn.LayerNorm(WIDTH), Mixture(*args, **options)

    def forward(self, x):
        return x + self.mixture(self.norm(x))


class Network(nn.Module):
    def __init__(self, *args, **options):
        super().__init__()
        self.layers = nn.ModuleList(Layer(*args, **options) for _ in range(2))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        loss = self.head(x).double().sin().mean()
        return {"loss": loss + sum(getattr(layer.mixture, "penalty", 0) for layer in self.layers)}


def rows(step, count=5):
    """So few that ranks leave experts out, and each rank others."""
    return torch.randn(count, 2, WIDTH, generator=torch.Generator().manual_seed(step), dtype=torch.float64)


def seeded(build, dtype=torch.float64):
    torch.manual_seed(0)
    return build().to(dtype)


# Momentum and decay tell a gradient of zero from none, which is what an expert without tokens has.
SGD = {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.1}


class Run:
    """A sharded model, and one process's on the whole batch."""

    def __init__(self, build, mesh, batch=rows, *, dtype=torch.float64, tolerance=1e-9, **options):
        self.oracle, self.batch, self.tolerance, self.steps = seeded(build, dtype), batch, tolerance, 0
        self.model = copy.deepcopy(self.oracle)
        self.plan = mesh if isinstance(mesh, pk.ShardingPlan) else pk.auto_plan(self.model, mesh, **options)
        self.specs = self.plan.specs(self.model)
        pk.shard(self.model, self.plan)
        for name, spec in pk.specs_of(self.model).items():
            assert spec == self.specs[name], f"{name} is {spec}, not {self.specs[name]}"
        self.optimizer = pk.ShardedOptimizer(self.model.named_parameters(), torch.optim.SGD, **SGD)
        self.oracle_optimizer = torch.optim.SGD(self.oracle.parameters(), **SGD)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def pairs(self):
        named = zip(self.model.named_parameters(), self.oracle.parameters(), strict=True)
        return [(name, param, whole, self.specs[name]) for (name, param), whole in named]

    def train(self, steps=5, **options):
        for _ in range(steps):
            self.steps += 1
            batch = self.batch(self.steps)
            expected = (self.oracle(**batch) if isinstance(batch, dict) else self.oracle(batch))["loss"]
            expected.backward()
            loss = pk.forward_backward(self.model, self.plan.share(batch), **options)
            assert_near(loss, expected.detach(), self.tolerance, "loss")
            for name, param, whole, spec in self.pairs():
                if spec.boxes(torch.distributed.get_rank()):
                    assert (param.grad is None) == (whole.grad is None), name
                    if whole.grad is not None:
                        assert_piece(param.grad, whole.grad, spec, self.tolerance, f"gradient of {name}")
            norm = pk.clip_grad_norm_(self.model.parameters(), 0.1)
            assert_near(norm, nn.utils.clip_grad_norm_(self.oracle.parameters(), 0.1), self.tolerance, "norm")
            for optimizer in (self.optimizer, self.oracle_optimizer):
                optimizer.step()
                optimizer.zero_grad()
        for name, param, whole, spec in self.pairs():
            assert_piece(param, whole, spec, self.tolerance, name)
        return self

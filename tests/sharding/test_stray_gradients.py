"""Gradients that arrive by unusual ways, against the plain model."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import parakit as pk
from parakit.tensors.dtensor import full_tensor
from tests.sharding.oracle import failures_of

PAIR = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
SPLIT = pk.ShardingPlan(pk.Mesh(tp=2), PAIR)
X = torch.randn(10, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gain):
        ctx.save_for_backward(h, gain.clone())
        return h * gain.clone()

    @staticmethod
    def backward(ctx, grad):
        h, gain = ctx.saved_tensors
        return grad * gain, (grad * h).sum(0)


class Net(nn.Module):
    def __init__(self, between=lambda h, _: h):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.gain, self.between, self.seen = nn.Parameter(torch.randn(8)), between, []
        self.double()

    def forward(self, x):
        x = self.first(x)
        x.register_hook(lambda grad: self.seen.append(type(grad)))
        return self.down(self.between(self.up(x), self.gain))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.rarely, self.gain = (
            nn.Linear(4, 3),
            nn.Linear(4, 3),
            nn.Parameter(torch.tensor(2.0)),
        )
        self.double()

    def forward(self, x, wanted):
        return self.always(x) + (wanted[:, None] * self.rarely(x) * self.gain if wanted.any() else 0)


def mean_square(output, batch=None):
    return output.square().mean()


def gradients(model):
    return {name: full_tensor(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def between_layers(between, plan=SPLIT):
    plain = Net(between)
    model = pk.shard(copy.deepcopy(plain), plan)
    for each in (plain, model):
        mean_square(each(X)).backward()
    assert model.seen == [torch.Tensor]
    assert_close(
        pk.clip_grad_norm_(model.parameters(), 1e9), nn.utils.clip_grad_norm_(plain.parameters(), 1e9)
    )
    assert_close(gradients(model), gradients(plain))


def only_in_the_first_microbatch(parallelise):
    plain, wanted = Branching(), torch.tensor([1.0, 1, 0, 0, 0]).double()
    model = parallelise(copy.deepcopy(plain))
    mean_square(plain(X, wanted.repeat(2))).backward()
    pk.forward_backward(model, (X.chunk(2)[dist.get_rank()], wanted), mean_square, microbatches=2)
    assert_close(gradients(model), gradients(plain))


def replicate_nested(model):
    pk.replicate(model.rarely)
    return pk.replicate(model)


def accumulating_on_an_axis_of_one():
    model = pk.shard(Net(), pk.ShardingPlan(pk.Mesh(dp=1, tp=2), PAIR, replicate="dp"))
    plain = Net()
    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs, recurse=True)
        for each in (plain, model):
            mean_square(each(X)).backward()
    assert_close(gradients(model), gradients(plain))


OVER_FSDP = pk.ShardingPlan(pk.Mesh(dp=1, tp=2), PAIR, fully_shard="dp")
FSDP = pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp")
CASES = {
    "a custom function's parameter": partial(between_layers, Scale.apply),
    "the same under FSDP": partial(between_layers, Scale.apply, OVER_FSDP),
    "a split mask": partial(between_layers, lambda h, _: h * h[h > 0].mean()),
    "split positions": partial(between_layers, lambda h, _: h * h[h.argmax(0)].mean()),
    "a 0-d parameter of an early microbatch": partial(
        only_in_the_first_microbatch, partial(pk.shard, plan=FSDP)
    ),
    "a replicated child of an early microbatch": partial(only_in_the_first_microbatch, replicate_nested),
    "accumulating on an axis of one": accumulating_on_an_axis_of_one,
}


@pytest.fixture(scope="module")
def failures():
    return failures_of(2, CASES, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not failures.get(case), failures[case]


@pytest.mark.parametrize("microbatches", [2, 4])
def test_a_tensor_of_the_loss_itself_gets_the_whole_batchs_gradient(microbatches):
    model, temperature = Net(), torch.ones((), dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(mean_square(model(X[:5]) * temperature), temperature)
    pk.forward_backward(model, X[:5], lambda y, _: mean_square(y * temperature), microbatches=microbatches)
    assert_close(temperature.grad, expected)

"""Torch's own optimizers on sharded models, with the defaults that they have on CUDA."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.optim.swa_utils import get_ema_multi_avg_fn

import parakit as pk
from parakit.tensors.groups import device_mesh
from tests.sharding.models import MLP
from tests.sharding.oracle import Twins, failures_of, local, tokens

GRID = pk.Mesh(dp=2, tp=2)
PAIR = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}
PLANS = {
    "plain beside split, with an empty piece": pk.ShardingPlan(pk.Mesh(tp=4), PAIR),
    "three meshes": pk.ShardingPlan(GRID, {"table": pk.Tablewise(2), **PAIR}, fully_shard="dp"),
}
KINDS = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD Adafactor Muon"
OPTIONS = {
    **{kind: {} for kind in KINDS.split()},
    "AdamW fused": {"fused": True, "amsgrad": True},
    "SGD fused": {"fused": True, "momentum": 0.9},
    "Adagrad fused": {"fused": True},
}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mlp, self.norm = nn.Embedding(23, 4), MLP(4, 5, 3), nn.LayerNorm(3)

    def forward(self, ids):
        return self.norm(self.mlp(self.table(ids)))


def steps_as_in_one_process(plan, name):
    def make(model):
        params = [param for param in model.parameters() if name != "Muon" or param.ndim == 2]
        return getattr(optim, name.split()[0])(params, lr=0.01, **OPTIONS[name])

    tolerance = 2e-2 if name == "Muon" else None  # It computes in bfloat16.
    twins = Twins(Recommender, plan, tokens, optimizers=(make, make), tolerance=tolerance).train(2)
    twins.backward()
    twins.optimizer.zero_grad(set_to_none=False)
    assert not any(local(param.grad).any() for param in twins.optimizer.param_groups[0]["params"])


def a_moving_average(plan):
    torch.manual_seed(0)
    plain = [Recommender(), Recommender()]
    sharded = [pk.shard(copy.deepcopy(model), plan) for model in plain]
    for average, model in (plain, sharded):
        get_ema_multi_avg_fn(0.9)(list(average.parameters()), list(model.parameters()), None)
    torch.testing.assert_close(pk.full_parameters(sharded[0]), dict(plain[0].named_parameters()))


def a_partial_gradient_is_summed_first():
    mesh = device_mesh(pk.Mesh(tp=4))
    params = [
        nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()])),
        nn.Parameter(torch.zeros(1)),
    ]
    params[0].grad, params[1].grad = DTensor.from_local(torch.ones(1), mesh, [Partial()]), torch.ones(1)
    optim.SGD(params, lr=1.0).step()
    assert [local(param).item() for param in params] == [-4, -1]


def lbfgs_is_refused():
    model = pk.shard(Recommender(), pk.ShardingPlan(pk.Mesh(tp=4), PAIR))
    with pytest.raises(pk.ShardingError, match="one vector"):
        optim.LBFGS(model.parameters()).step(lambda: 0)


CASES = {
    **{
        f"{name}, {on}": partial(steps_as_in_one_process, PLANS[on], name) for name in OPTIONS for on in PLANS
    },
    **{f"a moving average, {on}": partial(a_moving_average, PLANS[on]) for on in PLANS},
    "a partial gradient": a_partial_gradient_is_summed_first,
    "LBFGS": lbfgs_is_refused,
}


@pytest.fixture(scope="module")
def failures(run_ranks):
    def run(case):
        with mock.patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", return_value=["cpu"]):
            case()

    return failures_of(4, {name: partial(run, case) for name, case in CASES.items()})


@pytest.mark.parametrize("case", CASES)
def test_with_cudas_defaults(failures, case):
    assert not failures[case], failures[case]

"""ShardedOptimizer and clip_grad_norm_."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.tensor import DTensor, Partial, Replicate

import parakit as pk
from parakit.tensors.groups import device_mesh
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import Twins, each, features, in_order, local, tokens

GRID = pk.Mesh(dp=2, tp=2)
STYLES = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}


class Sign(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * param.grad.sign()


def both(kind, **options):
    def chosen(model):
        return {name: p for name, p in model.named_parameters() if kind.__name__ != "Muon" or p.ndim == 2}

    plain = {name: value for name, value in options.items() if name != "elementwise"}
    return (
        lambda model: pk.ShardedOptimizer(chosen(model), kind, **options),
        lambda model: kind(chosen(model).values(), **plain),
    )


def test_every_torch_optimizer(run_ranks):
    def check(kind, **options):
        # The first mixes plain and sharded parameters, with an empty piece; the second mixes meshes.
        for hidden, plan in (
            (5, pk.ShardingPlan(pk.Mesh(tp=4), STYLES)),
            (7, pk.ShardingPlan(GRID, STYLES, fully_shard="dp")),
        ):
            tolerance = 2e-2 if kind.__name__ == "Muon" else None  # It computes in bfloat16.
            twins = Twins(
                partial(MLP, 5, hidden, 3),
                plan,
                features(4, 5),
                optimizers=both(kind, **options),
                tolerance=tolerance,
            )
            twins.train(3)

    def cases():
        kinds = {
            kind for kind in vars(optim).values() if isinstance(kind, type) and kind is not optim.Optimizer
        }
        kinds = sorted(kinds - {optim.LBFGS, optim.SparseAdam}, key=lambda kind: kind.__name__)
        assert len(kinds) >= 13
        each({kind.__name__: partial(check, kind, lr=0.01) for kind in kinds})
        for flavour in ("foreach", "fused"):
            check(optim.AdamW, amsgrad=True, **{flavour: True})
            check(optim.SGD, lr=0.01, momentum=0.9, **{flavour: True})
            check(optim.Adagrad, initial_accumulator_value=0.1, **{flavour: True})
        check(Sign, lr=0.01, elementwise=True)
        check(Sign, lr=0.01, elementwise=False)

        model = pk.shard(MLP(), pk.ShardingPlan(pk.Mesh(tp=4), STYLES))
        with pytest.raises(pk.ShardingError, match="one vector"):
            pk.ShardedOptimizer(model.named_parameters(), optim.LBFGS)
        with pytest.raises(pk.ShardingError, match=r"whether Sign can.*elementwise=True"):
            pk.ShardedOptimizer(model.named_parameters(), Sign, lr=0.1)

    run_ranks(4, cases)


def test_schedulers_and_groups_added_later(run_ranks):
    def case():
        optimizers = (
            lambda model: pk.ShardedOptimizer(model.up.named_parameters(), optim.Adam),
            lambda model: optim.Adam(model.up.named_parameters()),
        )
        twins = Twins(MLP, pk.ShardingPlan(pk.Mesh(tp=2), STYLES), features(3, 17), optimizers=optimizers)
        twins.train(1)
        schedulers = []
        for model, optimizer in ((twins.model, twins.optimizer), (twins.oracle, twins.oracle_optimizer)):
            optimizer.add_param_group({"params": model.down.named_parameters("down"), "eps": 1e-3})
            schedulers.append(optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=6))
        for _ in range(5):
            twins.train(1)
            for scheduler in schedulers:
                scheduler.step()
        assert (
            twins.optimizer.state_dict()["param_groups"]
            == twins.oracle_optimizer.state_dict()["param_groups"]
        )
        moment = twins.optimizer.state[twins.model.up.weight]["exp_avg"]
        assert pk.spec_of(moment) == pk.spec_of(twins.model.up.weight)

    run_ranks(2, case)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.LBFGS, optim.Adafactor])
def test_plain_parameters_and_closures(kind):
    models = [nn.Linear(3, 3)]
    models.append(copy.deepcopy(models[0]))
    twice = [*models[0].named_parameters(), ("alias", models[0].weight)]
    losses = []
    for model, optimizer in zip(
        models, (pk.ShardedOptimizer(twice, kind), kind(models[1].parameters())), strict=True
    ):

        def closure(model=model):
            model.zero_grad()
            loss = model(torch.ones(3)).square().sum()
            loss.backward()
            return loss

        losses.append([optimizer.step(closure).item() for _ in range(2)])
    assert losses[0] == losses[1]
    assert torch.equal(models[0].weight, models[1].weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: pk.ShardedOptimizer(model, optim.SGD), "named_parameters.*not a Linear"),
        (lambda model: pk.ShardedOptimizer(model.parameters(), optim.SGD(model.parameters())), "class"),
        (lambda model: pk.clip_grad_norm_(model.named_parameters(), 1.0), "got a tuple"),
        (lambda model: pk.clip_grad_norm_(model.parameters(), -1.0), "not negative"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(pk.ShardingError, match=message):
        call(nn.Linear(2, 2))


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mlp = nn.Embedding(23, 4), MLP(4, 5, 3)

    def forward(self, ids):
        return self.mlp(self.table(ids))


def test_clipping_across_meshes(run_ranks):
    def check(build, plan):
        twins = Twins(build, plan, tokens)
        for max_norm, power in ((1e9, 2), (0.01, 2), (0.02, 1), (0.001, "inf"), (0.01, 3.5)):
            twins.backward()
            found = pk.clip_grad_norm_(twins.model.parameters(), max_norm, power)
            expected = nn.utils.clip_grad_norm_(twins.oracle.parameters(), max_norm, float(power))
            torch.testing.assert_close(found, expected, rtol=1e-10, atol=0)
            twins.check_gradients()
            twins.step()
        twins.check_parameters()
        return twins

    def cases():
        tables = {"table": pk.Tablewise(2), "*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}
        check(Decoder, pk.ShardingPlan(GRID, fully_shard="dp", replicate="tp"))
        check(Recommender, pk.ShardingPlan(pk.Mesh(tp=4), tables, batch="tp"))
        check(Recommender, pk.ShardingPlan(GRID, {"table": pk.Tablewise(1)}, batch="dp"))
        check(Recommender, pk.ShardingPlan(GRID, tables, fully_shard="dp"))
        twins = check(
            Decoder,
            pk.ShardingPlan(in_order(GRID, [2, 0, 3, 1]), megatron(), fully_shard="dp", units={Block}),
        )

        twins.backward()
        if dist.get_rank() == 3:
            local(twins.model.layers[0].mlp.up.weight.grad)[0, 0] = math.nan
        with pytest.raises(pk.ShardingError, match="norm is nan"):
            pk.clip_grad_norm_(twins.model.parameters(), 1.0, "inf", error_if_nonfinite=True)

        mesh = device_mesh(pk.Mesh(tp=4))
        param = nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()]))
        param.grad = DTensor.from_local(torch.ones(1) * dist.get_rank(), mesh, [Partial()])
        assert pk.clip_grad_norm_(param, 3.0).item() == 6
        pk.ShardedOptimizer({"param": param}, optim.SGD, lr=1.0).step()
        assert local(param).item() == pytest.approx(-3)

    run_ranks(4, cases)


def test_a_compiled_step_of_a_plain_model_works_after_another_was_sharded(run_ranks):
    def check():
        plan = pk.ShardingPlan(pk.Mesh(dp=1), fully_shard="dp")
        sharded = pk.replicate(
            torch.nn.Sequential(pk.shard(torch.nn.Linear(2, 2), plan), torch.nn.Linear(2, 2))
        )
        sharded(torch.ones(2)).sum().backward()
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=0.5)
        weight.sum().backward()
        torch.compile(optimizer.step, backend="eager")()
        assert weight.tolist() == [0.5] * 3

    run_ranks(1, check)

"""FSDP and HSDP, alone and over tensor parallelism."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor

import parakit as pk
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import (
    Twins,
    each,
    features,
    in_order,
    no_fallback,
    plain_sgd,
    ragged,
    sgd,
    tokens,
    train,
)

GRID = pk.Mesh(dp=2, tp=2)
MLP_STYLES = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}


def on_grid(styles=None, mesh=GRID, **options):
    return pk.ShardingPlan(mesh, styles or megatron(), **{"fully_shard": "dp", "units": {Block}, **options})


def test_units_over_tensor_parallelism(run_ranks):
    def cases():
        vocabulary = {"embed": pk.Rowwise("tp"), "head": pk.Colwise("tp")}
        plans = {
            "root only": on_grid(units=None),
            "nested": on_grid(units={Block, MLP}),
            "every layer a unit, ties included": on_grid(units={nn.Linear, nn.Embedding}),
            "by size": on_grid(units=300),
            "tp outside": on_grid(mesh=pk.Mesh(tp=2, dp=2)),
            "any rank order": on_grid(mesh=in_order(GRID, [3, 1, 2, 0])),
            "split vocabulary": on_grid({**megatron(), **vocabulary}),
            "sum": on_grid(grad_reduce="sum"),
            "batch along both": on_grid(batch=("dp", "tp")),
            "one batch for all, summed": on_grid(batch=(), grad_reduce="sum"),
        }
        each({name: partial(train, Decoder, plan, tokens) for name, plan in plans.items()})

    run_ranks(4, cases)


def test_data_parallel_plans(run_ranks):
    def cases():
        two_ways = pk.Mesh(rep=2, dp=2)
        plans = {
            "FSDP": pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp", units={Block}),
            "HSDP": pk.ShardingPlan(two_ways, fully_shard="dp", replicate="rep", units={Block}),
            "HSDP, summed": pk.ShardingPlan(two_ways, fully_shard="rep", replicate="dp", grad_reduce="sum"),
            "copies": pk.ShardingPlan(pk.Mesh(dp=4), replicate="dp", units={Block}),
            "copies of split layers": on_grid(fully_shard=None, replicate="dp"),
            "hooks alone": on_grid(fully_shard=None, batch="dp"),
            "split along the FSDP axis": on_grid(mesh=pk.Mesh(dp=1, tp=4), fully_shard="tp"),
        }
        each({name: partial(train, Decoder, plan, tokens) for name, plan in plans.items()})

    run_ranks(4, cases)


def test_axes_of_one_rank(run_ranks):
    def cases():
        for mesh in (pk.Mesh(rep=1, dp=2, tp=1), pk.Mesh(rep=1, dp=1, tp=2), pk.Mesh(rep=2, dp=1, tp=1)):
            plan = pk.ShardingPlan(mesh, MLP_STYLES, fully_shard="dp", replicate="rep", grad_reduce="sum")
            twins = train(MLP, plan, features(3, 17))
            assert plan.specs(twins.model) == twins.specs

    run_ranks(2, cases)


def test_hsdp_over_tensor_parallelism(run_ranks):
    def case():
        plan = on_grid(megatron(fused=True), pk.Mesh(rep=2, dp=2, tp=2), replicate="rep")
        train(partial(Decoder, fused=True, layers=1), plan, tokens)

    run_ranks(8, case)


def test_rows_that_divide_by_neither_axis(run_ranks):
    def cases():
        plan = pk.ShardingPlan(pk.Mesh(dp=3, tp=2), MLP_STYLES, fully_shard="dp")
        for rows in (7, 13, 19, 3):
            twins = train(partial(MLP, 5, rows, 2), plan, features(3, 5))
            wholes = pk.full_parameters(twins.model)
            torch.testing.assert_close(wholes, dict(twins.oracle.named_parameters()))

    run_ranks(6, cases)


def test_pieces_that_are_empty_on_some_ranks(run_ranks, tmp_path):
    def cases():
        for options in ({}, {"units": nn.Linear, "grad_reduce": "sum"}, {"batch": ("dp", "tp")}):
            plan = pk.ShardingPlan(GRID, MLP_STYLES, fully_shard="dp", **options)
            twins = train(partial(MLP, 5, 1, 3), plan, features(3, 5))
        pk.save(tmp_path / "saved", {"model": twins.model, "optim": twins.optimizer})
        torch.testing.assert_close(pk.load(tmp_path / "saved")["model"], twins.oracle.state_dict())
        train(partial(MLP, 5, 4, 1), on_grid({"down": pk.Colwise("tp")}, units=None), features(3, 5))

    run_ranks(4, cases)


def test_a_penalty_on_the_weights_counts_as_part_of_every_ranks_loss(run_ranks):
    def penalty(model):
        sums = (param.square().sum() for param in model.parameters())
        return sum(x.full_tensor() if isinstance(x, DTensor) else x for x in sums) / 50

    def check(options, reduction):
        plan = pk.ShardingPlan(GRID, MLP_STYLES, grad_reduce=reduction, **options)
        # One batch for all, since the gradient of a whole DTensor is the same on every rank.
        twins = Twins(MLP, plan, lambda *_: torch.linspace(-1, 1, 17).view(1, 17))
        twins.train(1, call=lambda model, x: penalty(model) + model(x))
        twins.train(1, call=lambda model, x: model(x) + penalty(model))

    def cases():
        for options in (
            {"fully_shard": "dp"},
            {"fully_shard": "dp", "units": nn.Linear, "batch": ("dp", "tp")},
            {"replicate": "dp"},
            {"batch": ("dp", "tp")},
        ):
            each({f"{options}, {how}": partial(check, options, how) for how in ("mean", "sum")})

    run_ranks(4, cases)


def frozen_decoder():
    model = Decoder(norm=True)
    model.embed.requires_grad_(False)
    for name, param in model.layers[0].named_parameters():
        param.requires_grad_(name == "attn.norm.weight")
    model.layers[1].mlp.up.weight.requires_grad_(False)
    return model


def grouped(model):
    named = [(name, p) for name, p in model.named_parameters() if "norm" not in name]
    fast = [(name, p) for name, p in named if p.ndim < 2]
    return [
        {"params": fast, "lr": 0.01, "weight_decay": 0},
        {"params": [(n, p) for n, p in named if p.ndim == 2]},
    ]


def test_ways_to_train(run_ranks):
    def accumulate(syncs):
        twins = Twins(Decoder, on_grid(), tokens)
        for _ in range(2):
            for micro in range(3):
                twins.model.set_requires_gradient_sync(syncs or micro == 2)
                twins.backward()
            twins.check_gradients()
            twins.step()
        twins.check_parameters()

    def unfreeze():
        twins = train(frozen_decoder, on_grid(batch=("dp", "tp")), tokens)
        for model in (twins.model, twins.oracle):
            model.requires_grad_()
        twins.backward()
        twins.check_gradients()

    def mixed_precision():
        plan = on_grid(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        twins = Twins(Decoder, plan, tokens, dtype=torch.float32, tolerance=0.1).train(2)
        assert twins.model(torch.ones(1, 2, dtype=torch.long)).dtype == torch.bfloat16

    def wrapped():
        model = Decoder()
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
        return model

    def torch_wrapper():
        twins = Twins(wrapped, on_grid(), tokens)
        twins.specs = {**twins.specs, **{n: pk.spec_of(p) for n, p in twins.model.named_parameters()}}
        twins.backward()
        twins.check_gradients()

    def cases():
        groups = (
            lambda model: pk.ShardedOptimizer(grouped(model), torch.optim.AdamW, lr=1e-3, eps=1e-4),
            lambda model: torch.optim.AdamW(grouped(model), lr=1e-3, eps=1e-4),
        )
        with no_fallback():
            each(
                {
                    "groups": partial(train, Decoder, on_grid(), tokens, optimizers=groups),
                    "torch's optimizer": partial(
                        train, Decoder, on_grid(), tokens, optimizers=[groups[1]] * 2
                    ),
                    "frozen": partial(train, frozen_decoder, on_grid(), tokens),
                    "unfrozen later": unfreeze,
                    "accumulation": partial(accumulate, True),
                    "accumulation without sync": partial(accumulate, False),
                    "mixed precision": mixed_precision,
                    "recomputed": partial(train, Decoder, on_grid(recompute={Block}), tokens),
                    "recomputed layers": partial(train, Decoder, on_grid(recompute={MLP, nn.Linear}), tokens),
                    "torch's checkpoint wrapper": torch_wrapper,
                }
            )

    run_ranks(4, cases, timeout=280)


class Nest(nn.Module):
    def __init__(self, *children):
        super().__init__()
        self.own, self.inner = nn.Linear(4, 4), nn.Sequential(*children)

    def forward(self, x):
        return self.inner(self.own(x).tanh())


def tied(kind):
    model = Nest(Nest(Nest(), Nest()), Nest())
    parent = model.inner[0]
    first, second = {
        "siblings": (parent.inner[0], parent.inner[1]),
        "parent and child": (parent, parent.inner[1]),
        "cousins": (parent.inner[0], model.inner[1]),
    }[kind]
    second.own.weight = first.own.weight
    return model


def test_shared_parameters_train_as_one(run_ranks):
    def cases():
        plan = pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp", units={Nest})
        kinds = ("siblings", "parent and child", "cousins")
        each({kind: partial(train, partial(tied, kind), plan, features(3, 4)) for kind in kinds})
        train(lambda: Nest(*[Nest()] * 2), plan, features(3, 4))

    run_ranks(2, cases)


def test_changing_a_units_output_in_place(run_ranks):
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(inplace=True))

    def case():  # On 3-D inputs, a Linear returns a view.
        train(build, pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp", units=nn.Linear), features(2, 3, 4))

    run_ranks(2, case)


class Policy(MLP):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0)


class KeepsItsLoss(MLP):
    def forward(self, x):
        self.result = super().forward(x)


def test_results_that_fsdp_does_not_find_by_itself(run_ranks):
    def cases():
        plan = pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp", units=MLP)
        for build, call in (
            (Policy, lambda model, x: model(x.double()).mean),
            (lambda: nn.Sequential(Policy()), lambda model, x: model(x.double()).mean),
            (KeepsItsLoss, lambda model, x: model(x.double()) or model.result),
        ):
            # With integers, no gradient of an input ends the backward pass.
            Twins(build, plan, lambda _, generator: torch.randint(3, (2, 17), generator=generator)).train(
                2, call=call
            )

    run_ranks(2, cases)


def test_zero_grad_between_forward_and_backward(run_ranks):
    def case():
        twins = Twins(Decoder, pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp", units={Block}), tokens)
        for set_to_none in (True, False):

            def call(model, x, set_to_none=set_to_none):
                y = model(x)
                if model is twins.model:
                    model.zero_grad(set_to_none)
                return y

            twins.backward()
            twins.oracle.zero_grad()
            twins.backward(call)
            twins.check_gradients()

    run_ranks(2, case)


def test_parameters_stay_current_between_passes(run_ranks):
    def case():
        twins = Twins(Decoder, pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp", units={Block}), tokens)
        model, batch = twins.model, torch.ones(1, 3, dtype=torch.long)
        with torch.no_grad():
            model(batch)
        assert isinstance(model.embed.weight, DTensor)

        twins.backward()
        model(batch)  # No backward pass follows, so FSDP leaves the root gathered.
        with pytest.raises(pk.ShardingError, match=r"temporary copy of 'embed.weight'.*model.reshard\(\)"):
            plain_sgd(model).step()
        norm = pk.clip_grad_norm_(model.parameters(), 1.0)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(twins.oracle.parameters(), 1.0))
        sgd(model).step()
        twins.oracle_optimizer.step()
        torch.testing.assert_close(pk.full_parameters(model), dict(twins.oracle.named_parameters()))
        torch.testing.assert_close(model(batch), twins.oracle(batch))

    run_ranks(2, case)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = MLP(4, 4, 4), MLP(4, 4, 4), MLP(4, 4, 4)

    def forward(self, x, skip=False):
        if skip:
            return (self.first, self.second)[dist.get_rank()](x)
        return torch.cat([self.first(x[:1]), self.second(x[1:])])


def test_ranks_that_take_different_branches_are_refused(run_ranks):
    def cases():
        for options in (
            {"fully_shard": "dp"},
            {"fully_shard": "dp", "units": MLP},
            {"replicate": "dp"},
            {"batch": "dp"},
        ):
            twins = Twins(Experts, pk.ShardingPlan(pk.Mesh(dp=2), **options), ragged((1, 4), (3, 4))).train(2)
            if "units" not in options:
                with pytest.raises(pk.ShardingError, match=r"Only some ranks used 'first\.up\.weight'"):
                    twins.model(torch.ones(2, 4).double(), skip=True).sum().backward()
                twins.model.zero_grad()
                twins.train(1)
            with pytest.raises(pk.ShardingError, match="Only some ranks used"):
                twins.model(torch.ones(2, 4).double(), skip=True).sum().backward()

    run_ranks(2, cases)


def test_an_optimizer_from_before_sharding_is_refused(run_ranks):
    def case():
        model = MLP()
        early = [plain_sgd(model), sgd(model)]
        pk.shard(model, pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"))
        model(torch.ones(17)).sum().backward()
        for optimizer in early:
            with pytest.raises(
                pk.ShardingError, match=r"replaced the parameter 'up\.weight'.*after pk\.shard"
            ):
                optimizer.step()

    run_ranks(2, case)

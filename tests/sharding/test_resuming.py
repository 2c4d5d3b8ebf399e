"""Every way to shard saves, and resumes on another mesh."""

import itertools
from functools import partial

import torch

import parakit as pk
from tests.sharding.models import Block, Decoder, megatron
from tests.sharding.oracle import Twins, in_order, tokens

GRID, LINE = pk.Mesh(dp=2, tp=2), pk.Mesh(tp=4)
FUSED = megatron(fused=True)
PLANS = [
    pk.ShardingPlan(GRID, FUSED, fully_shard="dp", units={Block}),
    pk.ShardingPlan(in_order(LINE, [3, 2, 1, 0]), FUSED, batch="tp", grad_reduce="sum"),
    pk.ShardingPlan(pk.Mesh(rep=2, dp=2), fully_shard="dp", replicate="rep"),
    pk.ShardingPlan(
        in_order(GRID, [2, 3, 0, 1]), {**FUSED, "embed": pk.Rowwise("tp"), "head": pk.Colwise("tp")}
    ),
    pk.ShardingPlan(pk.Mesh(dp=4), replicate="dp"),
    pk.ShardingPlan(LINE, {"embed.weight": pk.Layout(LINE, None, "tp")}),
]
build = partial(Decoder, layers=1, fused=True)


def untied():
    model = build()
    model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
    return model


def test_resuming_on_another_mesh(run_ranks, tmp_path):
    def case(build, kind, plans, **options):
        optimizers = (
            lambda model: pk.ShardedOptimizer(model.named_parameters(), kind, **options),
            lambda model: kind(model.parameters(), **options),
        )
        runs = [Twins(build, plan, tokens, optimizers=optimizers) for plan in plans]
        runs[0].train(2)
        for index, (before, after) in enumerate(itertools.pairwise(runs)):
            path = tmp_path / f"{index}"
            pk.save(path, {"model": before.model, "optim": before.optimizer}, overwrite=True, fsync=False)
            pk.load(path, {"model": after.model, "optim": after.optimizer})
            after.oracle, after.oracle_optimizer = before.oracle, before.oracle_optimizer
            after.train(2)
        pk.save(tmp_path / "last", {"model": runs[-1].model}, overwrite=True, fsync=False)
        return runs[-1].oracle.state_dict()

    def cases():
        tables = [pk.ShardingPlan(GRID, {"embed": pk.Tablewise(rank)}, fully_shard="dp") for rank in (2, 1)]
        case(untied, torch.optim.Adafactor, [*tables, *PLANS[:3], tables[0]], eps=(1e-3, 1e-3))
        case(untied, torch.optim.Adam, [*tables, PLANS[0], tables[0]], eps=1e-4)
        return case(build, torch.optim.AdamW, [*PLANS, PLANS[0]], eps=1e-4)

    expected = run_ranks(4, cases)[0]
    plain = build().double()
    pk.load(tmp_path / "last", {"model": plain})
    torch.testing.assert_close(plain.state_dict(), expected)

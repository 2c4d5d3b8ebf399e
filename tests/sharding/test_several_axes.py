"""FSDP along several axes, and the average of gradients along the context axis."""

from functools import partial

import pytest
import torch

import parakit as pk
from parakit import Mesh, ShardingPlan
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import Twins, assert_piece, failures_of, features, in_order, sgd, tokens

SPLIT = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}


def mlp(mesh, styles=None, **options):
    """Its 13 and 29 rows are cut otherwise by four ranks at once than by two and two."""
    return Twins(MLP, ShardingPlan(mesh, styles, **options), features(3, 17)).train(2)


def decoder(mesh, styles=None, **options):
    return Twins(Decoder, ShardingPlan(mesh, styles, units={Block}, **options), tokens).train(2)


def averages_along_context(mesh, **options):
    """Each rank along cp hands over another gradient, here by the weight of its loss."""
    plan = ShardingPlan(mesh, context="cp", **options)
    model = pk.shard(torch.nn.Linear(3, 5).double(), plan)
    x = torch.ones(2, 3, dtype=torch.float64)
    (model(x).sum() * (1 + 2 * mesh.coordinate(torch.distributed.get_rank())["cp"])).backward()
    expected = 4.0 * (mesh.axis_size(plan.batch_axes) if plan.grad_reduce == "sum" else 1)
    assert_piece(model.bias.grad, torch.full((5,), expected), pk.specs_of(model)["bias"], 1e-12, "bias")


def resumes(folder):
    twins = mlp(Mesh(a=2, b=2), fully_shard=("a", "b"))
    pk.save(folder, {"model": twins.model, "optimizer": twins.optimizer})
    plan = ShardingPlan(Mesh(dp=2, tp=2), SPLIT, fully_shard="dp")
    other = Twins(MLP, plan, features(3, 17), optimizers=(sgd, sgd))
    pk.load(folder, {"model": other.model, "optimizer": other.optimizer})
    other.oracle, other.oracle_optimizer = twins.oracle, twins.oracle_optimizer
    other.train(1)


FOUR = {
    "two axes": partial(mlp, Mesh(a=2, b=2), fully_shard=("a", "b")),
    "sum": partial(mlp, Mesh(a=2, b=2), fully_shard=("b", "a"), grad_reduce="sum"),
    "units, ties and scalars": partial(decoder, Mesh(a=2, b=2), fully_shard=("a", "b")),
    "another order of ranks": partial(mlp, in_order(Mesh(a=2, b=2), [2, 0, 3, 1]), fully_shard=("a", "b")),
    "an axis of one rank": partial(mlp, Mesh(a=1, tp=2, b=2), SPLIT, fully_shard=("a", "b")),
    "one axis without rows": partial(
        mlp, Mesh(a=2, b=2), fully_shard=("a", "b"), batch="a", grad_reduce="sum"
    ),
    **{
        f"context, {reduce}, {options}": partial(
            averages_along_context, Mesh(dp=2, cp=2), grad_reduce=reduce, **options
        )
        for reduce in ("mean", "sum")
        for options in (
            {"fully_shard": ("dp", "cp")},
            {"fully_shard": "dp"},
            {"replicate": "dp"},
            {"replicate": "dp", "param_dtype": torch.float64},
        )
    },
}
EIGHT = {
    "around tp": partial(decoder, Mesh(a=2, tp=2, b=2), megatron(), fully_shard=("a", "b")),
    "after tp": partial(mlp, Mesh(tp=2, a=2, b=2), SPLIT, fully_shard=("a", "b")),
    "around copies": partial(mlp, Mesh(a=2, rep=2, b=2), fully_shard=("a", "b"), replicate="rep"),
}


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    return failures_of(4, {**FOUR, "resumes": partial(resumes, tmp_path_factory.mktemp("axes") / "saved")})


@pytest.fixture(scope="module")
def on_eight():
    return failures_of(8, EIGHT)


@pytest.mark.parametrize("case", [*FOUR, "resumes"])
def test_equals_one_process(on_four, case):
    assert not on_four[case], on_four[case]


@pytest.mark.sweep
@pytest.mark.parametrize("case", EIGHT)
def test_equals_one_process_on_eight_ranks(on_eight, case):
    assert not on_eight[case], on_eight[case]


def test_the_axes_become_one_in_the_place_of_the_first():
    plan = ShardingPlan(Mesh(a=2, tp=2, b=2), SPLIT, fully_shard=("a", "b"))
    merged = Mesh(a_b=4, tp=2).with_ranks([0, 2, 1, 3, 4, 6, 5, 7])
    assert plan.specs(MLP())["up.weight"].layout == pk.Layout(merged, ("tp", "a_b"))


def test_the_estimate_counts_all_axes():
    several = ShardingPlan(Mesh(a=2, b=2), fully_shard=("a", "b")).dry_run(MLP())
    one = ShardingPlan(Mesh(dp=4), fully_shard="dp").dry_run(MLP())
    assert several.bytes_per_rank().tolist() == one.bytes_per_rank().tolist()
    assert list(several.bytes_per_axis().values()) == list(one.bytes_per_axis().values())


def test_a_layer_is_not_split_along_the_context_axis():
    with pytest.raises(pk.ShardingError, match="different tokens"):
        ShardingPlan(Mesh(cp=2), {"up": pk.Colwise("cp")}, context="cp").specs(MLP())

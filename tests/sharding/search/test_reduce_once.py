"""A search's plan has to carry all that its figures rest on."""

import pytest
import torch

import parakit as pk
from tests.sharding.search import cases


def reductions(reduce_once):
    torch.manual_seed(0)
    model = cases.mlp(layers=2)
    plan = pk.auto_plan(model, pk.Mesh(dp=2), microbatches=3, reduce_once=reduce_once)
    pk.shard(model, plan)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pk.forward_backward(model, torch.ones(3, 16), cases.mean_square)
    return sum("reduce_scatter" in event.name and event.name.startswith("c10d") for event in profile.events())


def both():
    return reductions(True), reductions(False)


def test_a_plan_can_have_every_microbatch_reduced(run_ranks):
    assert run_ranks(2, both) == [(2, 6)] * 2


def test_reduce_once_is_a_bool():
    with pytest.raises(pk.ShardingError, match="`reduce_once` is True or False"):
        pk.ShardingPlan(pk.Mesh(dp=2), reduce_once="no")

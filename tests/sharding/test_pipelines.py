"""Pipelines equal one process."""

from functools import cache, partial

import pytest

import parakit as pk
from tests.sharding import staged
from tests.sharding.oracle import failures_of, partly_swept
from tests.sharding.staged import TENSOR_PARALLEL, Block, Language, text, train

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v")
CROSSINGS = (
    "Residual Skips Tuples SharedState InAttributes InAGlobal InHooks WritesABuffer ReadsValues "
    "CustomFunction Checkpointed OwnParameters TwoLists EncoderDecoder"
)
Tied = partial(Language, tied=True)


def plan_for(schedule="1f1b", styles=None, microbatches=3, mesh=None, **options):
    pipeline = pk.Pipeline("pp", schedule=schedule, microbatches=microbatches)
    return pk.ShardingPlan(mesh or pk.Mesh(pp=4), styles or {}, pipeline=pipeline, **options)


def beside(axis, schedule="1f1b", styles=None, **options):
    return plan_for(schedule, styles, mesh=pk.Mesh(pp=2, **{axis: 2}), **options)


CASES = {
    **{name: partial(train, partial(Tied, 8), plan_for(name, microbatches=5)) for name in SCHEDULES},
    **{
        f"{name} with FSDP": partial(train, Tied, beside("dp", name, fully_shard="dp", units=Block))
        for name in SCHEDULES
    },
    **{name: partial(train, getattr(staged, name), plan_for()) for name in CROSSINGS.split()},
    **{
        f"{name}, interleaved with FSDP": partial(
            train, getattr(staged, name), beside("dp", "interleaved", fully_shard="dp")
        )
        for name in CROSSINGS.split()
    },
    "whole copies": partial(train, Tied, beside("dp", replicate="dp")),
    "whole copies, zero bubble": partial(train, Tied, beside("dp", "zero_bubble", replicate="dp")),
    "tensor parallel": partial(train, Tied, beside("tp", styles=TENSOR_PARALLEL)),
    "recompute": partial(
        train, Tied, beside("dp", "zero_bubble", fully_shard="dp", units=Block, recompute=Block)
    ),
    "reducing each microbatch": partial(
        train, Tied, beside("dp", "zero_bubble_v", fully_shard="dp", units=Block), reduce_once=False
    ),
    "shapes that change": partial(
        train,
        Language,
        plan_for(),
        steps=4,
        batch=lambda step: text(step, *[(8, 5), (7, 9), (2, 3), (1, 5)][step]),
    ),
    "a rank without rows": partial(train, Tied, beside("dp", fully_shard="dp"), batch=partial(text, rows=1)),
}


NAMES, launched_with = partly_swept(CASES, lambda name: ", interleaved" in name or name in SCHEDULES[::2])


@cache
def failures(names):
    return failures_of(4, {name: CASES[name] for name in names}, timeout=280)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_equals_one_process(name):
    assert not failures(launched_with(name))[name], failures(launched_with(name))[name]

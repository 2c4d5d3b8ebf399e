"""Split layers under torch.compile."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import parakit as pk
from parakit.sharding.parallel.activations.gathers import GatherWarning, recorded_gathers
from tests.sharding.models import Attention, Block, Cached, Decoder, megatron
from tests.sharding.oracle import Twins, failures_of, features, no_fallback, tokens
from tests.sharding.test_between_layers import HEADS, PLAN, ROWS, Net, write_to_a_slice
from tests.sharding.test_split_costs import VOCABULARY

pytestmark = pytest.mark.slow
MESH = pk.Mesh(tp=2)


def blocks(backend="aot_eager", mesh=MESH, fused=False, **options):
    """All blocks share one graph, whose collectives are those of the eager block."""
    torch.compiler.reset()
    plan = pk.ShardingPlan(mesh, megatron(fused=fused), **options)
    twins, counter = (
        Twins(partial(Decoder, fused=fused, norm=True), plan, tokens),
        CompileCounterWithBackend(backend),
    )

    def counts():
        with torch.profiler.profile() as profile:
            twins.train(1)
        return sorted(event.name for event in profile.events() if event.name.startswith("gloo:"))

    with no_fallback():
        twins.train(1)
        eager = counts()
        for layer in twins.model.layers:
            layer.compile(backend=counter, fullgraph=True)
        twins.train(1)
        assert (counter.frame_count, counts()) == (1, eager)


def compiled(module, **options):
    torch.compiler.reset()
    module.forward = torch.compile(module.forward, backend="aot_eager", **options)


def lengths_that_change():
    """The second shape makes torch compile for any shape."""
    torch.compiler.reset()
    styles = {f"0.{name}": style for name, style in HEADS.items()}
    twins = Twins(lambda: torch.nn.Sequential(Attention()), pk.ShardingPlan(MESH, styles), None)
    counter = CompileCounterWithBackend("aot_eager")
    twins.model[0].compile(backend=counter, fullgraph=True)
    with no_fallback():
        for shape in ((3, 5), (6, 7), (5, 9)):
            twins.batch = features(*shape, 16)
            twins.train(1)
    assert counter.frame_count == 2


def gathers_within_a_graph():
    def between(self, h):
        return write_to_a_slice(self, h * self.scale).cumsum(-1)

    twins = Twins(
        lambda: torch.nn.Sequential(Net(between)),
        pk.ShardingPlan(MESH, {f"0.{n}": s for n, s in PLAN.styles.items()}),
        ROWS,
    )
    compiled(twins.model[0], fullgraph=True)
    with pytest.warns(GatherWarning, match="`cumsum` at .*test_compiled_blocks.py"):
        twins.train(2)


def graph_breaks(between):
    twins = Twins(partial(Net, between), PLAN, ROWS)
    compiled(twins.model)
    with recorded_gathers():
        twins.train(2)


def broken(self, h, then):
    h = h.sin()
    torch._dynamo.graph_break()
    return then(h)


def a_cache_that_is_never_read():
    """As transformers fills one in training. Its gradient is a plain tensor of zeros."""

    class Caching(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x, {})

    styles = {f"0.{name}": style for name, style in HEADS.items()}
    twins = Twins(lambda: Caching(Cached()), pk.ShardingPlan(MESH, styles), features(2, 3, 16))
    compiled(twins.model[0], fullgraph=True)
    with no_fallback():
        twins.train(1)


def whole_model_with_split_logits():
    def call(model, ids):
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).view(1)

    twins = Twins(partial(Decoder, layers=0), pk.ShardingPlan(MESH, VOCABULARY), tokens)
    compiled(twins.model)
    with no_fallback():
        twins.train(1, call=call)
    with recorded_gathers():
        twins.train(1, call=lambda model, ids: model(ids).cumsum(-1))


CASES = {
    "blocks": blocks,
    "blocks, fused and recomputed": partial(blocks, fused=True, recompute={Block}),
    "lengths that change": lengths_that_change,
    "gathers within a graph": gathers_within_a_graph,
    "a break": partial(graph_breaks, partial(broken, then=lambda h: h * h[..., 3:4])),
    "a break before a gather": partial(graph_breaks, partial(broken, then=lambda h: h.cumsum(-1))),
    "a cache that is never read": a_cache_that_is_never_read,
    "split logits": whole_model_with_split_logits,
}


@pytest.fixture(scope="module")
def failures():
    return failures_of(2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_compiled_blocks(failures, name):
    assert not failures[name], failures[name]


@pytest.mark.skipif("PARAKIT_INDUCTOR" not in os.environ, reason="compiles C++ on four ranks for minutes")
def test_blocks_under_fsdp_with_inductor(run_ranks):
    run_ranks(
        4, partial(blocks, "inductor", pk.Mesh(dp=2, tp=2), fully_shard="dp", units={Block}), timeout=280
    )

"""Sequence and context parallelism of plain models, against one process in float64."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import parakit as pk
from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.parallel.activations.gathers import GatherWarning, recorded_gathers
from parakit.sharding.parallel.context.rows import bare_rows, for_rows, summed_over_rows, with_layout
from parakit.tensors.groups import process_group
from tests.sharding.models import MLP, Attention, Block, Cached, Decoder, megatron
from tests.sharding.oracle import Twins, Wiretap, failures_of, features, loss_of, no_fallback
from tests.sharding.test_split_costs import VOCABULARY

pytestmark = pytest.mark.slow

CP = pk.ShardingPlan(pk.Mesh(cp=2), context="cp")
CP3 = pk.ShardingPlan(pk.Mesh(cp=3), context="cp")
CP4 = pk.ShardingPlan(pk.Mesh(cp=4), context="cp")
BOTH = pk.Mesh(cp=2, tp=2)
PAIRS = {
    **{f"*.{name}": pk.Colwise("tp") for name in "qkv"},
    "*.out": pk.Rowwise("tp"),
}


def sp(styles=None, size=2, **options):
    return pk.ShardingPlan(pk.Mesh(tp=size), styles or megatron(), sequence="tp", **options)


def both(styles=None, **options):
    return pk.ShardingPlan(BOTH, styles or megatron(), context="cp", **options)


def ids(length, rows=2):
    return lambda index, generator: torch.randint(23, (rows, length), generator=generator)


def gathered(model, x):
    return whole(model(x))


def next_token_loss(model, tokens):
    logits = model(tokens)[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=3).view(1)


def trains(build, plan, *batches, call=gathered, **options):
    """A step on each batch, in which no operation may gather."""
    with no_fallback():
        twins = Twins(build, plan, None, **options)
        for twins.batch in batches:
            twins.train(1, call=call)
    return twins


def any_length(plan, build=Decoder):
    """Lengths that divide, that do not, and that are shorter than the axes."""
    trains(build, plan, ids(8), ids(7, 1), ids(5, 3), ids(3), ids(2), ids(1))


def language_loss(plan):
    trains(Decoder, plan, ids(12), ids(11), call=next_token_loss)


def step_costs(plan, build, batch, axis, call=next_token_loss):
    """The collectives along one axis, forward and backward."""
    twins, group = trains(build, plan, batch, call=call), process_group(plan.mesh, axis).group_name
    x = batch(0, torch.Generator().manual_seed(0))
    with Wiretap() as there:
        loss = loss_of(call(twins.model, x))
    with Wiretap() as back:
        loss.backward()
    for tap in (there, back):
        tap.calls = [each for each in tap.calls if each[1] == group]
    return there, back


def costs_along_the_tensor_axis(plan, length):
    """Each pair gathers once and reduce-scatters once in each direction, and so do the two ends."""
    build = partial(Decoder, layers=3)
    for tap in step_costs(plan, build, ids(length), "tp"):
        counts = tap.counts()
        assert (counts["all_gather"], counts["reduce_scatter"], counts.get("all_to_all")) == (7, 7, None)
        # The others are of the loss's rows, and of the gradients of norms and biases.
        assert max(size for kind, _, size in tap.calls if kind == "all_reduce") <= max(2 * length, 16) * 8


def costs_along_the_context_axis(plan):
    """Attention takes two all-to-alls each way, and the loss one sum. Parameters need only FSDP's."""
    there, back = step_costs(plan, partial(Decoder, layers=3), ids(12), "cp")
    assert there.counts() == {"all_to_all": 6, "all_reduce": 1}
    assert back.counts()["all_to_all"] == 6
    assert set(back.counts()) == {"all_to_all", "all_reduce"}
    assert back.counts()["all_reduce"] <= 2  # The buckets of the data axes.


class Stack(nn.Module):
    def __init__(self, make, count=2):
        super().__init__()
        self.layers = nn.ModuleList(make() for _ in range(count))

    def forward(self, x, *more):
        for layer in self.layers:
            x = x + layer(x, *more)
        return x


def heads(plan, count, key_heads):
    make = partial(Attention, 4 * count, count, key_heads)
    trains(partial(Stack, make, 1), plan, features(2, 9, 4 * count), features(1, 8, 4 * count))


class Masked(Attention):
    def forward(self, x, mask=None, memory=None):
        memory = x if memory is None else memory
        parts = self.q(x), self.k(memory), self.v(memory)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        return self.out(
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)
        )


def masks(plan):
    at = torch.arange(9)
    distance, documents = at[:, None] - at, torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2])
    for mask in (
        None,
        (distance >= 0) & (distance < 3),
        ((distance >= 0) & (distance < 3)).expand(2, 1, 9, 9),
        ((distance >= 0) & (documents[:, None] == documents)).view(1, 1, 9, 9),
        (at < torch.tensor([[4], [9]])).view(2, 1, 1, 9),
        -distance.abs() * torch.arange(4.0, dtype=torch.float64).view(1, 4, 1, 1),
    ):
        trains(partial(Stack, Masked), plan, features(2, 9, 16), call=lambda m, x, k=mask: whole(m(x, k)))


def cross_attention(plan):
    trains(
        partial(Stack, Masked), plan, features(2, 9, 16), call=lambda m, x: whole(m(x, None, x[:, 2:].sin()))
    )


def decoding(plan, mode):
    """The prompt is split, and the steps after it are not."""
    twins = Twins(partial(Stack, Cached, 1), plan, None)
    x, cache = features(2, 9, 16)(0, torch.Generator().manual_seed(0)), {}
    with mode(), no_fallback():
        found = [whole(twins.model(part, cache)) for part in x.split([7, 1, 1], 1)]
    assert_close(torch.cat(found, 1), twins.oracle(x))


def dropout(plan):
    """The ranks are seeded differently, and all draw the masks of one process with the first one's seed."""

    def call(model, x):
        torch.manual_seed(twins.steps + (dist.get_rank() if model is twins.model else 0))
        return whole(model(x))

    def build():
        model = Decoder(dropout=0.3)
        for layer in model.layers:
            layer.mlp.down = nn.Sequential(layer.mlp.down, nn.Dropout(0.2))
        return model

    twins = Twins(build, plan, ids(7))
    with no_fallback():
        twins.train(2, call=call)


class Across(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.inner = (
            nn.GRU(16, 16, batch_first=True) if kind == "recurrent" else nn.Conv1d(16, 16, 3, padding=2)
        )
        self.mlp = MLP(16, 8, 16)

    def forward(self, x):
        is_recurrent = isinstance(self.inner, nn.GRU)
        return self.mlp(self.inner(x)[0] if is_recurrent else self.inner(x.mT)[..., :-2].mT)


def gathers_across(kind, plan):
    twins = Twins(partial(Stack, partial(Across, kind)), plan, features(2, 7, 16))
    with pytest.warns(GatherWarning, match="test_sequences.py.*along the sequence"):
        twins.train(2, call=gathered)


def torchs_encoder(batch_first):
    def build():
        layer = nn.TransformerEncoderLayer(16, 4, 8, dropout=0, batch_first=batch_first)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    twins = trains(build, CP, features(5, 7, 16))
    x = twins.batch(0, torch.Generator().manual_seed(0))
    with torch.no_grad(), no_fallback():
        assert_close(whole(twins.model.eval()(x)), twins.oracle.eval()(x))


class Positions(Decoder):
    """Learnt positions of both usual kinds, and a norm whose weight is prepared."""

    def __init__(self):
        super().__init__(layers=1)
        self.table, self.offsets = nn.Embedding(12, 16), nn.Parameter(torch.randn(1, 12, 16))
        self.scale = nn.Parameter(torch.randn(16))

    def forward(self, tokens):
        length = tokens.shape[1]
        x = self.embed(tokens) + self.table(torch.arange(length)) + self.offsets[:, :length]
        return self.head(self.layers[0](x * (1 + self.scale) + self.scale.tanh()))


def losses():
    weight = torch.linspace(1, 2, 23).double()
    for loss in (
        lambda y, t: F.cross_entropy(y.mT, t, weight, ignore_index=3),
        lambda y, t: F.cross_entropy(y.mT, t, reduction="none").mul(t % 2).sum(),
        lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), reduction="sum", label_smoothing=0.1),
        lambda y, t: y.log_softmax(-1)[:, :-1].gather(-1, t[:, 1:, None]).mean(),
        lambda y, t: F.mse_loss(y[:, 1:], y[:, :-1].detach()) + F.huber_loss(y, F.one_hot(t, 23).double()),
        lambda y, t: F.binary_cross_entropy_with_logits(y, F.one_hot(t, 23).double()),
        lambda y, t: y.mean(1).square().sum(),
    ):
        trains(partial(Decoder, layers=0), CP, ids(7), call=lambda m, t, loss=loss: loss(m(t), t).view(1))


def out_of_range_on_one_rank():
    model = pk.shard(Decoder(layers=0), CP)
    tokens, bad = torch.tensor([[1, 2, 3, 4]]), torch.tensor([[1, 2, 3, 23]])
    with pytest.raises(IndexError, match="out of range"):
        model(bad)
    with pytest.raises(IndexError, match="out of range"):
        F.cross_entropy(model(tokens)[0], bad[0])


def gradients_outside_the_plan():
    """No data axis averages these, so they must be whole."""
    twins = Twins(Decoder, CP, None)
    tokens, found = ids(7)(0, torch.Generator().manual_seed(0)), []
    for model in (twins.model, twins.oracle):
        torch.manual_seed(0)
        probe = nn.Linear(23, 2).double()
        asked = torch.autograd.grad(model(tokens).square().sum(), list(model.parameters()))
        probe(model(tokens)).square().sum().backward()
        found.append([*asked, probe.weight.grad, probe.bias.grad])
    assert {type(grad) for grad in found[0]} == {torch.Tensor}
    assert_close(*found)


def gradient_penalty(plan):
    def call(model, x):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return slope

    trains(partial(Stack, partial(MLP, 16, 8, 16)), plan, features(2, 5, 16), call=call)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = MLP(16, 8, 16)

    def forward(self, x):
        x += self.mlp(x.clone())


def a_block_that_writes_to_its_input(plan, is_compiled=False):
    class Model(Stack):
        def forward(self, x):
            x = x * 1
            for layer in self.layers:
                layer(x)
            return x

    twins = Twins(partial(Model, InPlace), plan, features(2, 5, 16))
    if is_compiled:
        torch.compiler.reset()
        twins.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    with recorded_gathers():
        twins.train(1)


def a_write_between_two_colwise_layers():
    """The second must not reuse what the first has gathered."""

    class Twice(Attention):
        def forward(self, x):
            x = x * 1
            first = self.q(x).detach().sum(-1, keepdim=True)
            return self.out(self.q(x.mul_(2)) * first)

    trains(partial(Stack, Twice), sp(PAIRS), features(2, 5, 16), call=gathered)


def own_rows(plan):
    class Rows(MLP):
        def forward(self, x):
            if not hasattr(self, "plan"):
                return x @ self.up.weight * x.mean()
            local, layout = bare_rows(x)
            assert (type(local), local.shape) == (torch.Tensor, (2, 2, 16))
            total = summed_over_rows(local.sum(), layout, self.plan)
            y = with_layout(local @ for_rows(self.up.weight, layout, self.plan), layout, self.plan)
            return y * total / x.numel()

    twins = Twins(partial(Stack, partial(Rows, 16, 16)), plan, features(2, 8, 16))
    for layer in twins.model.layers:
        layer.plan = plan
    with no_fallback():
        twins.train(2, call=gathered)


def compiled_blocks(plan):
    torch.compiler.reset()
    twins, counter = Twins(Decoder, plan, ids(8)), CompileCounterWithBackend("aot_eager")
    for layer in twins.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    with no_fallback():
        twins.train(2, call=next_token_loss)
    assert counter.frame_count == 1


def in_bfloat16(plan):
    trains(Decoder, plan, ids(7), dtype=torch.float32, tolerance=0.1)


def different_inputs_are_refused(plan):
    model = pk.shard(Decoder(), plan)
    with pytest.raises(pk.ShardingError, match="work together on one input"):
        model(torch.full((1, 4), dist.get_rank()))


def passes_the_check(plan):
    torch.manual_seed(0)
    tokens = ids(7)(0, torch.Generator().manual_seed(0))
    report = pk.check(Positions(), plan, tokens, lambda y, t: F.cross_entropy(y.mT, t.flip(1)))
    assert report.ok, report


def peak_bytes(model, *inputs):
    """What the allocator holds at most during a step, beyond what it held before."""
    next_token_loss(lambda x: model(x, *inputs[1:]), inputs[0]).backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        next_token_loss(lambda x: model(x, *inputs[1:]), inputs[0]).backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()


def activation_bytes(is_masked):
    class Model(Decoder):
        def forward(self, tokens, *mask):
            return self.head(self.stack(self.embed(tokens), *mask))

    torch.manual_seed(0)
    plain, tokens = Model(layers=0, width=32), ids(512)(0, torch.Generator().manual_seed(0))
    plain.stack = Stack(partial(Masked, 32) if is_masked else partial(Block, 32, 128), 6)
    inputs = (tokens, torch.ones(2, 1, 512, 512).tril().bool()) if is_masked else (tokens,)
    assert peak_bytes(pk.shard(copy.deepcopy(plain), CP), *inputs) <= 0.6 * peak_bytes(plain, *inputs)


PAIR = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}
SHARDED = pk.ShardingPlan(pk.Mesh(cp=2), context="cp", fully_shard="cp", units={Block})
CASES = {
    2: {
        "cp": partial(any_length, CP),
        "sp": partial(any_length, sp()),
        "sp, vocabulary": partial(any_length, sp(megatron() | VOCABULARY)),
        "sp, fused": partial(any_length, sp(megatron(fused=True)), partial(Decoder, fused=True)),
        "sp, attention left whole": partial(any_length, sp(PAIR)),
        "sp, recomputed": partial(any_length, sp(recompute={Block})),
        "cp, fully sharded": partial(any_length, SHARDED),
        "cp, recomputed": partial(any_length, pk.ShardingPlan(CP.mesh, context="cp", recompute={Block})),
        "cp, learnt positions": partial(any_length, CP, Positions),
        "cp, shifted labels": partial(language_loss, CP),
        "sp, shifted labels": partial(language_loss, sp(megatron() | VOCABULARY)),
        "sp, costs": partial(costs_along_the_tensor_axis, sp(megatron() | VOCABULARY), 8),
        "sp, costs of an odd length": partial(costs_along_the_tensor_axis, sp(megatron() | VOCABULARY), 7),
        "cp, costs": partial(costs_along_the_context_axis, CP),
        "cp, masks": partial(masks, CP),
        "cp, cross-attention": partial(cross_attention, CP),
        "cp, attention by hand": partial(trains, partial(Stack, Cached), CP, features(2, 7, 16)),
        "cp, no blocks": partial(trains, MLP, CP, features(2, 7, 17)),
        "cp, decoding": partial(decoding, CP, torch.no_grad),
        "sp, decoding": partial(decoding, sp(PAIRS), torch.inference_mode),
        "cp, dropout": partial(dropout, CP),
        "cp, a recurrent layer": partial(gathers_across, "recurrent", CP),
        "cp, a convolution": partial(gathers_across, "convolution", CP),
        "sp, a convolution": partial(gathers_across, "convolution", sp(PAIR)),
        "cp, torch's encoder": partial(torchs_encoder, True),
        "cp, torch's encoder with the sequence first": partial(torchs_encoder, False),
        "cp, losses": losses,
        "cp, out of range on one rank": out_of_range_on_one_rank,
        "cp, gradients outside the plan": gradients_outside_the_plan,
        "cp, a gradient penalty": partial(gradient_penalty, CP),
        "sp, a gradient penalty": partial(gradient_penalty, sp(PAIR)),
        "cp, a block that writes to its input": partial(a_block_that_writes_to_its_input, CP),
        "sp, a compiled block that does": partial(a_block_that_writes_to_its_input, sp(PAIR), True),
        "sp, a write between two layers": a_write_between_two_colwise_layers,
        "sp, compiled": partial(compiled_blocks, sp(megatron() | VOCABULARY)),
        "cp, compiled": partial(compiled_blocks, CP),
        "cp, bfloat16": partial(
            in_bfloat16, pk.ShardingPlan(CP.mesh, context="cp", param_dtype=torch.bfloat16)
        ),
        "cp, different inputs": partial(different_inputs_are_refused, CP),
        "cp, check": partial(passes_the_check, SHARDED),
        "cp, activation bytes": partial(activation_bytes, False),
        "cp, activation bytes with a mask": partial(activation_bytes, True),
    },
    3: {
        "cp": partial(any_length, CP3),
        "sp": partial(any_length, sp(PAIR, 3)),
        "groups that straddle ranks": partial(heads, CP3, 8, 2),
        "one key-value head": partial(heads, CP3, 6, 1),
        "fewer heads than ranks": partial(heads, CP3, 2, 1),
        "masks": partial(masks, CP3),
    },
    4: {
        "fewer key-value heads than ranks": partial(heads, CP4, 8, 2),
        "cp and tp": partial(any_length, both()),
        "cp and sp": partial(any_length, both(megatron() | VOCABULARY, sequence="tp")),
        "cp and sp, fused": partial(
            any_length, both(megatron(fused=True), sequence="tp"), partial(Decoder, fused=True)
        ),
        "cp and sp, attention left whole": partial(any_length, both(PAIR, sequence="tp")),
        "cp and sp, sharded and recomputed": partial(
            any_length, both(sequence="tp", fully_shard="cp", units={Block}, recompute={Block})
        ),
        "cp and tp, one head each": partial(heads, both(PAIRS), 2, 2),
        "cp and tp, masks": partial(masks, both(PAIRS)),
        "cp and tp, attention by hand": partial(
            trains, partial(Stack, Cached), both(PAIRS), features(2, 7, 16)
        ),
        "cp and tp, decoding": partial(decoding, both(PAIRS, sequence="tp"), torch.inference_mode),
        "cp and sp, dropout": partial(dropout, both(PAIRS, sequence="tp")),
        "cp and sp, shifted labels": partial(language_loss, both(megatron() | VOCABULARY, sequence="tp")),
        "cp and sp, costs along tp": partial(
            costs_along_the_tensor_axis, both(megatron() | VOCABULARY, sequence="tp"), 12
        ),
        "cp and sp, costs along cp": partial(
            costs_along_the_context_axis, both(megatron() | VOCABULARY, sequence="tp")
        ),
        "cp and sp, a gradient penalty": partial(gradient_penalty, both(PAIR, sequence="tp")),
        "cp and sp, bare rows": partial(own_rows, pk.ShardingPlan(BOTH, context="cp", sequence="tp")),
        "cp and sp, compiled": partial(compiled_blocks, both(megatron() | VOCABULARY, sequence="tp")),
        "cp and sp, check": partial(passes_the_check, both(sequence="tp")),
        "cp and dp": partial(
            any_length, pk.ShardingPlan(pk.Mesh(dp=2, cp=2), context="cp", fully_shard=("dp", "cp"))
        ),
        "cp as replicas": partial(
            any_length, pk.ShardingPlan(pk.Mesh(cp=2, dp=2), context="cp", fully_shard="dp")
        ),
    },
}


@pytest.fixture(scope="module")
def failures():
    found = {}
    return lambda size: found.get(size) or found.setdefault(size, failures_of(size, CASES[size]))


@pytest.mark.parametrize(
    ("size", "name"),
    [
        pytest.param(size, name, marks=[pytest.mark.sweep] * (size == 4))
        for size in CASES
        for name in CASES[size]
    ],
)
def test_sequences(failures, size, name):
    assert not failures(size)[name], failures(size)[name]

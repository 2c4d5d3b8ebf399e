"""What stays split, counted in collectives: attention, dropout, bare shares and the vocabulary."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import parakit as pk
from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.plan.styles import Style
from parakit.tensors.groups import gather_values, process_group
from tests.sharding.models import MLP, Attention, Block, Cached, Decoder, megatron
from tests.sharding.oracle import Twins, Wiretap, failures_of, features, loss_of, no_fallback, tokens
from tests.sharding.test_user_models import CausalSelfAttention

pytestmark = pytest.mark.slow

MESH, COLUMN, ROW = pk.Mesh(tp=2), pk.Colwise("tp"), pk.Rowwise("tp")
PAIR = {"up": COLUMN, "down": ROW}
HEADS = {**dict.fromkeys("qkv", COLUMN), "out": ROW}
FUSED = {"qkv": COLUMN, "out": ROW}
VOCABULARY = {"embed": ROW, "head": pk.Colwise("tp", keep_split=True)}
SUM, SUM_AND_EXCHANGE = {"all_reduce": 1}, {"all_reduce": 1, "all_to_all": 1}


class Swiglu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 7), nn.Linear(16, 7), nn.Linear(7, 16)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


class Fused(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.qkv, self.out, self.cut = nn.Linear(16, 48), nn.Linear(16, 16), cut

    def forward(self, x):
        q, k, v = (part.transpose(1, 2) for part in self.cut(self.qkv(x)))
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1)
        return self.out(torch.einsum("bhqk,bhkd->bqhd", scores, v).flatten(2))


def by_head(qkv):
    return qkv.unflatten(-1, (4, 12)).chunk(3, -1)


def by_part(qkv):
    return qkv.unflatten(-1, (3, 4, 4)).unbind(2)


def by_slices(qkv):
    return [qkv[..., start : start + 16].unflatten(-1, (4, 4)) for start in (0, 16, 32)]


class Biased(Attention):
    """A learnt bias for each head, and a padding mask for all."""

    def __init__(self):
        super().__init__(n_kv_heads=4)
        self.register_buffer("slopes", torch.rand(4, 5, 5))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (4, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        first = F.scaled_dot_product_attention(q, k, v, self.slopes.expand(len(x), -1, -1, -1))
        second = F.scaled_dot_product_attention(q, k, v, (x[:, None, None, :, 0] > 0) | torch.eye(5).bool())
        return self.out((first + second).transpose(1, 2).flatten(2))


def costs(build, styles, forward, backward, width=16):
    with no_fallback():
        twins = Twins(build, pk.ShardingPlan(MESH, styles), features(2, 5, width)).train(2)
        x = torch.ones(2, 5, width, dtype=torch.float64, requires_grad=True)
        with Wiretap() as there:
            loss = loss_of(twins.model(x))
        with Wiretap() as back:
            loss.backward()
    assert (there.counts(), back.counts()) == (forward, backward)
    return back


def norms_on_heads():
    """The norm's weight and bias, which all heads share, each need a sum of their own small gradient."""
    back = costs(partial(Attention, norm=True), HEADS, SUM, {"all_reduce": 3})
    assert sorted(size for _, _, size in back.calls) == [4 * 8, 4 * 8, 2 * 5 * 16 * 8]


def decoding(mode):
    twins = Twins(Cached, pk.ShardingPlan(MESH, HEADS), None)
    x, cache = features(2, 5, 16)(0, torch.Generator().manual_seed(0)), {}
    with mode(), no_fallback(), Wiretap() as tap:
        found = torch.cat([twins.model(part, cache) for part in x.split([3, 1, 1], 1)], 1)
    assert_close(found, twins.oracle(x))
    assert (tap.counts(), cache["k"].local.shape) == ({"all_reduce": 3}, (2, 1, 5, 4))


def inference_first(**options):
    twins = Twins(Decoder, pk.ShardingPlan(MESH, megatron() | VOCABULARY, **options), tokens)
    with no_fallback():
        with torch.inference_mode():
            ids = torch.tensor([[1, 2, 3]])
            assert_close(whole(twins.model(ids)), twins.oracle(ids))
        twins.train(2, call=lambda model, ids: whole(model(ids)))


class Noisy(MLP):
    def __init__(self, drop):
        super().__init__(16, 63, 16)
        self.drop = drop

    def forward(self, x):
        return F.dropout(x + self.down(self.drop(self.up(F.dropout(x)))))


def dropout(build, styles, **options):
    """The ranks are seeded differently, and all draw the masks of one process with the first one's seed."""

    def call(model, x):
        torch.manual_seed(twins.steps + (dist.get_rank() if model is twins.model else 0))
        return model(x)

    twins = Twins(build, pk.ShardingPlan(MESH, styles, **options), features(2, 5, 16))
    with no_fallback():
        twins.train(2, call=call)


def bare_shares(styles, **options):
    class Outside(Attention):
        def forward(self, x):
            parts = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
            seen.append((type(parts[0]), parts[0].shape[-1]))
            q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
            return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    seen, counts = [], SUM_AND_EXCHANGE if options else SUM
    costs(partial(Outside, n_kv_heads=4, **options), styles, counts, counts)
    assert seen[-1] == (torch.Tensor, 8)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


def decoder(table=nn.Embedding, **options):
    model = Decoder(layers=0)
    model.embed = table(23, 16, **options)
    model.head.weight = model.embed.weight
    return model


def vocabulary(loss, build=decoder):
    def call(model, ids):
        return loss(model(ids), ids.flip(1).masked_fill(ids % 5 == 0, -100)).reshape(1, -1)

    with no_fallback():
        twins = Twins(build, pk.ShardingPlan(MESH, VOCABULARY), tokens).train(2, call=call)
        ids = torch.arange(23).expand(2, -1)
        with Wiretap() as tap:
            call(twins.model, ids).sum().backward()
    assert set(tap.counts()) == {"all_reduce"}
    # Only the lookup and the head's input gradient are more than a number for each token.
    assert [size for _, _, size in tap.calls if size > ids.numel() * 8] == [ids.numel() * 16 * 8] * 2


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def ids_and_labels_out_of_range():
    model = pk.shard(decoder(), pk.ShardingPlan(MESH, VOCABULARY))
    for bad in (23, -1):
        with pytest.raises(IndexError, match="out of range"):
            model(torch.tensor([[bad]]))
        with pytest.raises(IndexError, match="out of range"):
            cross_entropy(model(torch.tensor([[1]])), torch.tensor([bad]))


def loss_in_bfloat16():
    torch.manual_seed(0)
    plain, ids = decoder().bfloat16(), torch.arange(600).view(2, -1) % 23
    model = pk.shard(copy.deepcopy(plain), pk.ShardingPlan(MESH, VOCABULARY))
    found = cross_entropy(model(ids), ids.flip(1))
    assert found.dtype == torch.bfloat16
    assert_close(found.float(), cross_entropy(plain(ids).float(), ids.flip(1)), rtol=1e-2, atol=0)
    assert len(set(gather_values(found.item()))) == 1


@dataclass(frozen=True)
class Featurewise(Style):
    """A new style: it stores a norm's weight split."""

    axis: str

    def axes(self, mesh):
        return mesh.resolve(self.axis)

    def layouts(self, name, module, mesh):
        return {"weight": pk.Layout(mesh, self.axis)}


class Joined(Featurewise):
    """One that computes on its pieces."""

    def forward(self, module, mesh):
        def forward(x):
            module.groups = [process_group(mesh, self.axis)]
            return F.layer_norm(x, x.shape[-1:], module.weight.full_tensor(), module.bias)

        return forward


def a_new_style(style):
    model = Twins(Block, pk.ShardingPlan(MESH, {"norm": style}), features(2, 3, 16)).train(2).model
    assert model.norm.weight.to_local().shape == (8,)
    assert hasattr(model.norm, "groups") == isinstance(style, Joined)


LOCAL = pk.Colwise("tp", local=True)
CASES = {
    "an MLP": partial(costs, MLP, PAIR, SUM, SUM, 17),
    "a gated MLP": partial(costs, Swiglu, {**PAIR, "gate": COLUMN}, SUM, SUM),
    "grouped-query": partial(costs, Attention, HEADS, SUM, SUM),
    "rotary, by hand": partial(costs, Cached, HEADS, SUM, SUM),
    "masks": partial(costs, Biased, HEADS, SUM, SUM),
    "norms on heads": norms_on_heads,
    "fused by head": partial(costs, partial(Fused, by_head), FUSED, SUM, SUM),
    # The weight is stored in the plain model's order, so each rank's heads come to it in one exchange.
    "fused": partial(costs, partial(Attention, fused=True), FUSED, SUM_AND_EXCHANGE, SUM_AND_EXCHANGE),
    "fused by part": partial(costs, partial(Fused, by_part), FUSED, SUM_AND_EXCHANGE, SUM_AND_EXCHANGE),
    "fused and sliced": partial(
        costs,
        partial(Fused, by_slices),
        {**FUSED, "qkv": pk.Colwise("tp", parts=(16, 16, 16))},
        SUM_AND_EXCHANGE,
        {"all_reduce": 1, "all_to_all": 4},  # The gradient of each slice comes on its own.
    ),
    "nanoGPT": partial(
        costs, CausalSelfAttention, {"c_attn": COLUMN, "c_proj": ROW}, SUM_AND_EXCHANGE, SUM_AND_EXCHANGE, 8
    ),
    "a cache": partial(decoding, torch.no_grad),
    "a cache under inference mode": partial(decoding, torch.inference_mode),
    "inference mode first": inference_first,
    "dropout": partial(dropout, partial(Noisy, F.dropout), PAIR),
    "dropout, recomputed": partial(dropout, partial(Noisy, F.dropout), PAIR, recompute=Noisy),
    "fused dropout": partial(dropout, partial(Noisy, lambda h: torch.native_dropout(h, 0.3, True)[0]), PAIR),
    "noise": partial(dropout, partial(Noisy, lambda h: h * torch.randn_like(h)), PAIR),
    "dropout in attention": partial(dropout, partial(Block, dropout=0.5), megatron()),
    "bare shares": partial(bare_shares, {**dict.fromkeys("qkv", LOCAL), "out": ROW}),
    "bare shares of a fused layer": partial(
        bare_shares, {"qkv": pk.Colwise("tp", parts=(16, 16, 16), local=True), "out": ROW}, fused=True
    ),
    "cross-entropy": partial(vocabulary, cross_entropy),
    "cross-entropy, summed": partial(vocabulary, partial(cross_entropy, reduction="sum")),
    "cross-entropy of each token": partial(vocabulary, partial(cross_entropy, reduction="none")),
    "cross-entropy, smoothed and weighted": partial(
        vocabulary, partial(cross_entropy, label_smoothing=0.1, weight=torch.linspace(1, 2, 23).double())
    ),
    "cross-entropy with classes second": partial(vocabulary, lambda y, ids: F.cross_entropy(y.mT, ids)),
    "cross-entropy, shifted": partial(vocabulary, lambda y, ids: cross_entropy(y[:, :-1], ids[:, 1:])),
    "log-probabilities by hand": partial(
        vocabulary, lambda y, ids: y.gather(-1, ids.clamp(min=0)[..., None])[..., 0] - y.logsumexp(-1)
    ),
    "a table with its own forward": partial(vocabulary, cross_entropy, partial(decoder, Scaled)),
    "a table with a padding row": partial(vocabulary, cross_entropy, partial(decoder, padding_idx=14)),
    "ids and labels out of range": ids_and_labels_out_of_range,
    "a loss in bfloat16": loss_in_bfloat16,
    "a new style": partial(a_new_style, Featurewise("tp")),
    "a new style with a forward": partial(a_new_style, Joined("tp")),
}


@pytest.fixture(scope="module")
def failures():
    return failures_of(2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_split_costs(failures, name):
    assert not failures[name], failures[name]

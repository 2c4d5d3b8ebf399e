"""Models as people write them, with no thought of sharding."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import parakit as pk
from parakit.sharding.parallel.activations.gathers import GatherWarning
from tests.sharding.models import Attention
from tests.sharding.oracle import (
    Twins,
    assert_near,
    each,
    features,
    in_order,
    no_fallback,
    ragged,
    tokens,
    train,
)

PAIR = {"*.fc1": pk.Colwise("tp"), "*.fc2": pk.Rowwise("tp")}
GPT_STYLES = {
    "*.c_attn": pk.Colwise("tp"),
    "*.c_fc": pk.Colwise("tp"),
    "*.c_proj": pk.Rowwise("tp"),
}
VOCABULARY = {"wte": pk.Rowwise("tp"), "lm_head": pk.Colwise("tp")}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(6, 10), nn.Linear(10, 6)

    def encode(self, x):
        return F.relu(self.fc1(x))

    def forward(self, x):
        return self.fc2(self.encode(x))


class Twice(Net):
    def forward(self, x):
        return super().forward(super().forward(x))


class ReturnsPenalty(Net):
    def forward(self, x):
        hidden = self.encode(x)
        return {"y": self.fc2(hidden), "penalty": hidden.square().mean()}


class ReturnsPenaltyInTraining(Net):
    def forward(self, x):
        hidden = self.encode(x)
        y = self.fc2(F.dropout(hidden, 1e-12, self.training))
        return y + hidden.square().mean() if self.training else y


class WithFlags(Net):
    def forward(self, x, with_hidden=False, stop_early=False):
        hidden = self.encode(x)
        if stop_early:
            return hidden
        y = self.fc2(hidden)
        return torch.cat([y, hidden], -1) if with_hidden else y


class KeepsPenalty(Net):
    def forward(self, x):
        hidden = self.encode(x)
        self.penalty = hidden.square().mean()
        return self.fc2(hidden)


class CollectsPenalties(Net):
    def __init__(self):
        super().__init__()
        self.penalties = []

    def forward(self, x, penalties=None):
        hidden = self.encode(x)
        (self.penalties if penalties is None else penalties).append(hidden.square().mean())
        return self.fc2(hidden)


class CausalSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_head, self.n_embd = 4, 8
        self.c_attn, self.c_proj = nn.Linear(8, 24), nn.Linear(8, 8)
        self.register_buffer("bias", torch.ones(5, 5).tril().view(1, 1, 5, 5))

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (
            part.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2)
            for part in self.c_attn(x).split(self.n_embd, dim=2)
        )
        scores = (q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))).masked_fill(self.bias == 0, -math.inf)
        return self.c_proj((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(batch, length, width))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln, self.attn = nn.LayerNorm(8), CausalSelfAttention()
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(8, 32), "c_proj": nn.Linear(32, 8)})

    def forward(self, x):
        x = x + self.attn(self.ln(x))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(23, 8), nn.Embedding(5, 8)
        self.h = nn.ModuleList([Layer(), Layer()])
        self.lm_head = nn.Linear(8, 23, bias=False)
        self.wte.weight = self.lm_head.weight
        self.h[1].mlp.c_fc.weight = self.h[0].mlp.c_fc.weight

    def forward(self, ids):
        x = self.wte(ids) + self.wpe(torch.arange(ids.size(1)))
        for layer in self.h:
            x = layer(x)
        return self.lm_head(x)


def train_quietly(build, plan, batch, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        Twins(build, plan, batch).train(2, **options)


def test_penalties_on_hidden_activations_cover_all_of_them(run_ranks):
    def returned(model, x):
        return sum(model(x).values())

    def kept(model, x):
        return model(x) + model.penalty

    def collected(model, x):
        y = model(x) + sum(model.penalties)
        model.penalties.clear()
        return y

    def passed(model, x):
        penalties = []
        return model(x, penalties) + sum(penalties)

    def check():
        for batch, rows in ((None, features(3, 6)), ("tp", ragged((3, 6), (2, 2, 6)))):
            plan = pk.ShardingPlan(pk.Mesh(tp=2), PAIR, batch=batch)
            train_quietly(ReturnsPenalty, plan, rows, call=returned)
            train_quietly(ReturnsPenaltyInTraining, plan, rows)
            train_quietly(KeepsPenalty, plan, rows, call=kept)
            train_quietly(CollectsPenalties, plan, rows, call=collected)
            train_quietly(CollectsPenalties, plan, rows, call=passed)

    run_ranks(2, check)


def test_a_flag_that_asks_for_hidden_activations_gets_all_of_them(run_ranks):
    class Revealing(Attention):
        def forward(self, x, with_queries=False):
            y = super().forward(x)
            return torch.cat([y, self.q(x)], -1) if with_queries else y

    def check(build, styles, width, flag):
        twins = train(build, pk.ShardingPlan(pk.Mesh(tp=2), styles), features(2, 3, width))
        with no_fallback():
            twins.train(1, call=lambda model, x: model(x, **{flag: False}))
        with no_fallback():
            twins.train(2, call=lambda model, x: model(x, **{flag: True}))
        twins.train(1)

    def cases():
        check(WithFlags, PAIR, 6, "with_hidden")
        check(WithFlags, PAIR, 6, "stop_early")
        heads = {**dict.fromkeys("qkv", pk.Colwise("tp")), "out": pk.Rowwise("tp")}
        check(Revealing, heads, 16, "with_queries")

    run_ranks(2, cases)


def test_a_layer_called_from_outside_its_block(run_ranks):
    def check():
        for batch, rows in ((None, features(3, 6)), ("tp", ragged((3, 6), (2, 2, 6)))):
            twins = train(Net, pk.ShardingPlan(pk.Mesh(tp=2), PAIR, batch=batch), rows)
            twins.train(2, call=lambda model, x: model(x) + model.encode(x).square().mean())
            twins.train(2, call=lambda model, x: model.fc2(model.encode(x).softmax(-1)))

    run_ranks(2, check)


def test_everyday_models_in_a_permuted_rank_order(run_ranks):
    def then_replicate():
        mesh = in_order(pk.Mesh(dp=2, tp=2), [3, 0, 1, 2])
        twins = Twins(Net, pk.ShardingPlan(mesh, PAIR, batch="dp"), ragged((3, 6), (1, 6)))
        pk.replicate(twins.model)
        twins.train(2)
        for name, whole in pk.full_parameters(twins.model).items():
            assert_near(whole, twins.oracle.get_parameter(name).detach(), 1e-9, name)

    def check():
        ring, grid = in_order(pk.Mesh(tp=4), [2, 3, 0, 1]), in_order(pk.Mesh(dp=2, tp=2), [3, 0, 1, 2])
        own_rows = pk.ShardingPlan(ring, PAIR, batch="tp", grad_reduce="sum")
        rows = ragged((3, 6), (0, 6), (2, 2, 6), (6,))
        styles = GPT_STYLES | VOCABULARY
        in_2d = {"fully_shard": "dp", "units": {Layer}}
        each(
            {
                "own rows": lambda: train_quietly(Net, own_rows, rows),
                "one pair run twice": lambda: train_quietly(Twice, own_rows, rows),
                "gpt": lambda: train_quietly(GPT, pk.ShardingPlan(ring, styles), tokens),
                "gpt in 2-D": lambda: train_quietly(GPT, pk.ShardingPlan(grid, styles, **in_2d), tokens),
                "gpt with own rows": lambda: train_quietly(
                    GPT, pk.ShardingPlan(grid, styles, batch=("dp", "tp"), **in_2d), tokens
                ),
                "shard, then replicate": then_replicate,
            }
        )

    run_ranks(4, check)

"""Random programs on activations that are split along the sequence, on one axis or two.

They are those of test_random_programs.py, with more that work along a sequence. PARAKIT_PROGRAMS sets how
many the sweep tries.
"""

import copy
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parakit as pk
from parakit.sharding.parallel.activations.edges import whole
from tests.sharding.oracle import failures_of
from tests.sharding.test_random_programs import OPERATIONS, alike, compare, dim_of, noise

pytestmark = pytest.mark.slow
STYLES = {"first": pk.Colwise("tp"), "second": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
PLANS = {
    "cp": pk.ShardingPlan(pk.Mesh(cp=4), context="cp"),
    "sp": pk.ShardingPlan(pk.Mesh(tp=4), STYLES, sequence="tp"),
    "cp and tp": pk.ShardingPlan(pk.Mesh(cp=2, tp=2), STYLES, context="cp"),
    "cp and sp": pk.ShardingPlan(pk.Mesh(cp=2, tp=2), STYLES, context="cp", sequence="tp"),
}


def heads_of(r, x, count):
    return x.reshape(x.shape[0], -1, count, x.shape[-1] // count).transpose(1, 2)


def attend_to_another(r, x, others):
    """With any number of heads, groups of them, and masks; fused or by hand."""
    x = x if x.ndim > 2 else x[None, None]
    count = r.choice([n for n in range(1, 7) if x.shape[-1] % n == 0])
    q, k = heads_of(r, x, count), heads_of(r, r.choice(alike(x, others)).sin(), count)
    k = k[:, : r.choice([n for n in range(1, count + 1) if count % n == 0]), r.randrange(k.shape[2]) // 2 :]
    mask = r.choice([None, noise(r, r.choice([1, count]), q.shape[2], k.shape[2])[None]])
    if r.random() < 0.3:
        k = k.repeat_interleave(count // k.shape[1], 1)
        y = (q @ k.mT + (0 if mask is None else mask)).softmax(-1) @ k.cos()
    else:
        is_causal = mask is None and r.random() < 0.5
        y = F.scaled_dot_product_attention(q, k, k.cos(), mask, is_causal=is_causal, enable_gqa=True)
    return y.transpose(1, 2).reshape(x.shape)


def shift(r, x, _):
    dim = dim_of(r, x)
    length = max(x.shape[dim] - 1, 1)
    return x.narrow(dim, 0, length) * x.narrow(dim, -length, length)


def classify_rows(r, x, _):
    x = x.reshape(-1, x.shape[-1])
    labels = (noise(r, len(x)).abs() * 9).long() % (x.shape[1] + 1) - 1
    weight = r.choice([None, noise(r, x.shape[1]).exp()])
    return F.cross_entropy(x, labels, weight, ignore_index=-1, reduction=r.choice(["none", "sum"]))


def pick(r, x, _):
    dim = dim_of(r, x)
    return x.gather(dim, (noise(r, *x.shape).abs() * 9).long() % x.shape[dim])


ALONG_SEQUENCES = [
    *(attend_to_another, attend_to_another, attend_to_another, shift, shift, classify_rows, pick),
    lambda r, x, others: F.mse_loss(
        x, r.choice(alike(x, others)).sin(), reduction=r.choice(["none", "mean"])
    ),
    lambda r, x, others: x * (1 + others[0][:1]).unsqueeze(0).T.clone()[0],
    lambda r, x, _: x.scatter_add(-1, torch.zeros(x.shape, dtype=torch.int64), x.sin()),
    lambda r, x, _: x * (x > 0).any() + x * (x > 0).all(),
]


class Program(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.whole = (nn.Linear(3, width) for _ in range(3))
        self.down, self.shared = nn.Linear(width, 3), nn.Parameter(torch.randn(width))

    def forward(self, x, seed):
        r = random.Random(seed)
        values = [self.shared, self.second(x)]
        for _ in range(2):
            values += r.sample([self.first(x), self.whole(x)], 2)
            for _ in range(r.randint(1, 4)):
                operand = values[-1] if r.random() < 0.7 else r.choice(values)
                result = r.choice(OPERATIONS if r.random() < 0.6 else ALONG_SEQUENCES)(r, operand, values)
                if result.numel() < 4000 and result.ndim < 7:
                    values.append(result if result.ndim else result[None])
            x = x + self.down(alike(values[1], values[1:])[-1].tanh() + values[0] * values[1])
        return whole(x), [whole(value) for value in values[1:]]


def programs(plan, seeds):
    gathered = 0
    for width in (5, 12):
        torch.manual_seed(width)
        plain = Program(width).double()
        model = pk.shard(copy.deepcopy(plain), plan)
        for seed in seeds[width % 2 :: 2]:
            gathered += compare(plain, model, seed, (1 + seed % 3, 3 + seed % 7, 3))
    return gathered


@pytest.fixture(scope="module")
def failures():
    return failures_of(4, {name: partial(programs, plan, range(8)) for name, plan in PLANS.items()})


@pytest.mark.parametrize("name", PLANS)
def test_random_sequences(failures, name):
    assert not failures[name], failures[name]


@pytest.mark.sweep
@pytest.mark.parametrize("name", PLANS)
def test_many_random_sequences(run_ranks, name):
    count = int(os.environ.get("PARAKIT_PROGRAMS", "240"))
    gathered = run_ranks(4, partial(programs, PLANS[name], range(8, 8 + count)), timeout=100 + 2 * count)
    assert max(gathered) < count, "every program gathered, so the rules were hardly tried"

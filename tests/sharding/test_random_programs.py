"""Random programs between a Colwise and a Rowwise layer, against the plain model.

A program is a seed, so that every rank builds the same one. PARAKIT_PROGRAMS sets how many are tried.
"""

import copy
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import parakit as pk
from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.parallel.activations.gathers import recorded_gathers
from tests.sharding.oracle import assert_piece, failures_of

pytestmark = pytest.mark.slow
COUNT = int(os.environ.get("PARAKIT_PROGRAMS", "240"))
WIDTHS = (1, 2, 5, 6, 7, 12, 18, 24)


def dim_of(r, x):
    return r.randrange(-x.ndim, x.ndim)


def noise(r, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(r.getrandbits(31)), dtype=torch.float64)


def broadcast_shape(r, x):
    return [r.choice([1, size]) for size in x.shape[r.randrange(x.ndim) :]]


def stretch(r, x):
    dim = dim_of(r, x) % x.ndim
    start = r.randrange(x.shape[dim])
    end = r.choice([None, r.randint(start + 1, x.shape[dim] + 1)])
    return (*[slice(None)] * dim, slice(start, end, r.choice([1, 1, 2])))


def unflatten(r, x, _):
    dim = dim_of(r, x)
    return x.unflatten(dim, (r.choice([n for n in range(1, 25) if x.shape[dim] % n == 0]), -1))


def flatten(r, x, _):
    return x.flatten(*sorted(r.choices(range(x.ndim), k=2)))


def expand(r, x, _):
    dim = r.randint(0, x.ndim)
    return x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]) * 1


def product(r, x, _):
    x = x if x.ndim > 1 else x[None]
    return r.choice([lambda: x @ x.mT, lambda: x.mT @ x, lambda: x @ noise(r, x.shape[-1], 3)])().tanh()


def attend(r, x, _):
    x = x.reshape(-1, *(1, 1, *x.shape)[-3:]).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=r.random() < 0.5)


def write(r, x, _):
    """Through one view, and read through another that was made earlier."""
    x = x * 1
    earlier = x.transpose(dim_of(r, x), dim_of(r, x))
    target = x[stretch(r, x)]
    r.choice([lambda: target.mul_(3), target.zero_, lambda: target.copy_(noise(r, *target.shape))])()
    return earlier


def hook(r, x, _):
    x, dim = x * 1, dim_of(r, x)
    if x.requires_grad:
        x.register_hook(lambda grad: grad if grad is None else grad + grad.flip(dim) - grad.mean())
    return x


def combine(r, x, others):
    return r.choice([torch.add, torch.mul, torch.atan2])(x, r.choice(alike(x, others)).cos() + 2)


def alike(x, others):
    return [other.reshape(x.shape) for other in others if other.numel() == x.numel()]


def classify(r, x, _):
    x = x if x.ndim > 1 else x[None]
    labels = (noise(r, len(x), *x.shape[2:]).abs() * 9).long() % (x.shape[1] + 1) - 1
    return F.cross_entropy(x, labels, ignore_index=-1, reduction=r.choice(["none", "sum"]))


OPERATIONS = [
    *(unflatten, unflatten, flatten, expand, product, attend, write, write, hook, combine, combine, classify),
    lambda r, x, _: r.choice([torch.sin, F.gelu, F.silu, F.elu, F.softplus, torch.sigmoid])(x),
    lambda r, x, _: x * noise(r, *broadcast_shape(r, x)),
    lambda r, x, _: x.masked_fill(noise(r, *broadcast_shape(r, x)) > 0, 0.5),
    lambda r, x, others: x * others[0].flatten()[:1] + others[0].sum(),
    lambda r, x, _: x.permute(r.sample(range(x.ndim), x.ndim)),
    lambda r, x, _: x.transpose(dim_of(r, x), dim_of(r, x)).contiguous(),
    lambda r, x, _: x.squeeze() if r.random() < 0.5 else x.squeeze(dim_of(r, x)),
    lambda r, x, _: x[stretch(r, x)],
    lambda r, x, _: r.choice(x.chunk(r.randint(1, 3), dim_of(r, x))),
    lambda r, x, _: r.choice(x.unbind(dim_of(r, x))),
    lambda r, x, _: x.select(dim_of(r, x), r.choice([0, -1])),
    lambda r, x, _: x[(*[slice(None)] * r.randrange(x.ndim), torch.tensor([[0, -1], [0, 0]]))],
    lambda r, x, _: x.index_select(dim_of(r, x), torch.tensor([0, 0])),
    lambda r, x, others: r.choice([torch.cat, torch.stack])([x, r.choice(alike(x, others))], dim_of(r, x)),
    lambda r, x, _: torch.cat([noise(r, *x.shape), x], dim_of(r, x)),
    lambda r, x, _: x.repeat([r.randint(1, 2) for _ in x.shape]),
    lambda r, x, _: x.repeat_interleave(2, dim_of(r, x)),
    lambda r, x, _: r.choice([torch.sum, torch.mean, torch.logsumexp])(x, dim_of(r, x), r.random() < 0.5),
    lambda r, x, _: x - x.detach().amax(dim_of(r, x), keepdim=True),
    lambda r, x, _: r.choice([torch.softmax, torch.log_softmax, torch.cumsum])(x, dim_of(r, x)),
    lambda r, x, _: x.roll(1, dim_of(r, x)).flip(dim_of(r, x)),
    lambda r, x, _: F.layer_norm(x, x.shape[r.randrange(x.ndim) :], eps=0.1),
    lambda r, x, _: F.pad(x, (1, 0)),
    lambda r, x, _: F.dropout(x, 0.3),
]


class Program(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.down = nn.Linear(3, width), nn.Linear(3, width), nn.Linear(width, 3)
        self.shared = nn.Parameter(torch.randn(width))

    def forward(self, x, seed):
        r = random.Random(seed)
        values = [self.shared, self.second(x), self.first(x)]
        for _ in range(r.randint(2, 8)):
            operand = values[-1] if r.random() < 0.8 else r.choice(values)
            result = r.choice(OPERATIONS)(r, operand, values)
            if result.numel() < 4000 and result.ndim < 7:
                values.append(result if result.ndim else result[None])
        hidden = alike(values[2], values[2:])[-1]
        y = self.down(hidden + values[0] * values[1] * values[2])
        return y, [whole(value) for value in values[3:]]


def compare(plain, model, seed, shape):
    """Requires the same values and gradients of one program. Returns whether the sharded one gathered."""
    results, specs = [], pk.specs_of(model)
    for each in (plain, model):
        each.zero_grad()
        torch.manual_seed(seed)
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        with recorded_gathers() as gathers:
            y, values = each(x, seed)
            sum((value * noise(random.Random(0), *value.shape)).sum() for value in (y, *values)).backward()
        results.append((y, values, x.grad))
    assert_close(*results, rtol=1e-8, atol=1e-8, msg=lambda text: f"Seed {seed}: {text}")
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_piece(param.grad, expected.grad, specs[name], 1e-8, f"Seed {seed}: {name}")
    return bool(gathers)


def programs(width, size):
    torch.manual_seed(width)
    plain = Program(width).double()
    styles = {"first": pk.Colwise("tp"), "second": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
    model = pk.shard(copy.deepcopy(plain), pk.ShardingPlan(pk.Mesh(tp=size), styles))
    seeds = range(1000 * width, 1000 * width + -(-COUNT // len(WIDTHS)))
    gathered = sum(compare(plain, model, seed, (1 + seed % 2, 2 + seed % 3, 3)) for seed in seeds)
    # Where a rank holds nothing, most rules decline.
    assert gathered < len(seeds) or width < size, "every program gathered, so the rules were hardly tried"


CASES = {f"{width} wide": partial(programs, width, 3) for width in WIDTHS}


@pytest.fixture(scope="module")
def failures():
    return failures_of(3, CASES, timeout=100 + COUNT)


@pytest.mark.parametrize("name", CASES)
def test_random_programs(failures, name):
    assert not failures[name], failures[name]

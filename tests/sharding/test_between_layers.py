"""Any code between a Colwise and a Rowwise layer gives the plain model's outputs and gradients."""

import copy
import inspect
import pickle
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parakit as pk
from parakit.sharding.parallel.activations.gathers import GatherWarning, recorded_gathers
from tests.sharding.models import Attention
from tests.sharding.oracle import Twins, Wiretap, failures_of, features, no_fallback, ragged

pytestmark = pytest.mark.slow

MESH = pk.Mesh(tp=2)
PAIR = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
HEADS = {**dict.fromkeys("qkv", pk.Colwise("tp")), "out": pk.Rowwise("tp")}
PLAN = pk.ShardingPlan(MESH, PAIR)
ROWS = features(2, 3, 6)


class Net(nn.Module):
    def __init__(self, between=lambda self, h: self.act(h), hidden=8):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(6, hidden), nn.PReLU(), nn.Linear(hidden, 6)
        self.norm, self.scale = nn.LayerNorm(hidden), nn.Parameter(torch.rand(hidden))
        self.register_buffer("blend", torch.zeros(()))
        self.between, self.config, self.k = between, SimpleNamespace(on=False), None

    def forward(self, x, **options):
        return self.down(self.between(self, self.up(x), **options))


class StraightThroughSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].softmax(-1)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, scale):
        ctx.save_for_backward(h, scale)
        return h * scale

    @staticmethod
    def backward(ctx, grad):
        h, scale = ctx.saved_tensors
        return grad * scale, (grad * h).sum((0, 1))


def top_k(h, k):
    values, places = h.topk(k)
    return torch.zeros_like(h).scatter(-1, places, values)


def clip_gradient(self, h):
    h.register_hook(lambda grad: grad / grad.norm(dim=-1, keepdim=True).clamp(min=1e-3))
    return h


def silence_a_feature(self, h):
    h[..., 1] = 0
    return h


def write_to_a_slice(self, h):
    h[..., 2:5] *= 3
    return h


def write_to_a_row(self, h):
    h[:, 1].mul_(3)
    return h


def read_a_view_after_a_write(self, h):
    column, rows = h[..., 5:6], h.transpose(0, 1)
    h.mul_(2)
    rows.add_(1)
    return h * column


def write_without_a_rule(self, h):
    earlier = h[0]
    h.cumsum_(-1)
    return h + earlier


def write_to_a_plain_tensor(self, h):
    return torch.ones(h.shape, dtype=h.dtype).mul_(h)


def write_with_out(self, h):
    signs = torch.empty_like(h)
    torch.sign(h.detach(), out=signs)
    return h * signs


def fill_a_new_tensor(self, h):
    both = h[..., None].new_empty(*h.shape, 2)
    both[..., :1], both[..., 1:] = h[..., None], h.cos()[..., None]
    return both[..., 0] * both[..., 1]


def set_data(self, h):
    h.data = h.data.clamp(-0.2, 0.2)
    return h.sin()


def reshape_in_place(self, h):
    return h.unsqueeze_(0).transpose_(1, 3).sin().transpose(1, 3).clone().squeeze_(0)


def users_own_collective(self, h):
    total = h.detach().clone()
    dist.all_reduce(total)
    return h * total


def rotate_as_complex(self, h):
    pairs = torch.view_as_complex(h.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * pairs.conj().exp()).flatten(-2)


# These must stay split, in both directions.
SPLIT = {
    "gelu": lambda self, h: F.gelu(h),
    "in place": lambda self, h: F.leaky_relu_(h.mul_(2)),
    "a shared slope": lambda self, h: self.act(h),
    "a weight for each feature": lambda self, h: h * self.scale,
    "a mask times a shared value": lambda self, h: h + (h > 0) * self.act.weight,
    "a detached input of a shared layer": lambda self, h: h + self.act(h.detach()),
    "softmax": lambda self, h: h.softmax(-1),
    "a mean over the features": lambda self, h: h - h.mean(-1, keepdim=True),
    "a tiny penalty": lambda self, h: h + 1e-7 * h.square().mean(),
    "a sum over the batch": lambda self, h: h.cumsum(1) - h.mean(0),
    "a straight-through softmax": lambda self, h: StraightThroughSoftmax.apply(h),
    "a custom function of a parameter": lambda self, h: Scaled.apply(h, self.scale),
    "a write to a row": write_to_a_row,
    "a new tensor, filled": fill_a_new_tensor,
    "setting data": set_data,
    "reshaping in place": reshape_in_place,
    "recomputed": lambda self, h: checkpoint(self.act, h, use_reentrant=False),
    "recomputed reentrantly": lambda self, h: checkpoint(self.act, h, use_reentrant=True),
    "halves swapped": lambda self, h: torch.cat(h.tensor_split([3], -1)[::-1], -1),
}
ANY = {
    "renorm": lambda self, h: torch.renorm(h * 100, 2, 0, 20.0),
    "topk": lambda self, h: top_k(F.relu(20 * h - 6), 2),
    "a layer norm": lambda self, h: self.norm(h),
    "a norm without weights": lambda self, h: F.rms_norm(h, h.shape[-1:]),
    "a hook that clips the gradient": clip_gradient,
    "a branch on values": lambda self, h: h / 2 if h.max() > 1 else h,
    "values read as numbers": lambda self, h: h * h.tolist()[0][0][-1] * h.detach().numpy().std(),
    "a pickle and a copy": lambda self, h: h * pickle.loads(pickle.dumps(h.detach())) * copy.deepcopy(h.data),
    "a feature silenced": silence_a_feature,
    "a write to a slice": write_to_a_slice,
    "a view read after a write": read_a_view_after_a_write,
    "a write without a rule": write_without_a_rule,
    "a write to a plain tensor": write_to_a_plain_tensor,
    "a write with out": write_with_out,
    "strides by hand": lambda self, h: h * h.as_strided((1,), (1,), 5),
    "features against features": lambda self, h: (h.unsqueeze(-1) * h.unsqueeze(-2)).tanh().sum(-2),
    "an empty slice": lambda self, h: torch.cat([h[..., :0], h], -1) + h[:0].sum(),
}
EVEN = {
    "a fixed number of groups": lambda self, h: h.unflatten(-1, (2, -1)).cumsum(-1).flatten(-2),
    "complex numbers": rotate_as_complex,
    "every other feature": lambda self, h: torch.stack([h[..., 1::2], -h[..., ::2]], -1).flatten(-2),
}


def stays_split(between, hidden):
    with no_fallback():
        twins = Twins(partial(Net, between, hidden), PLAN, ROWS).train(2)
    evaluates(twins)


def is_right(between, hidden):
    with recorded_gathers():
        twins = Twins(partial(Net, between, hidden), PLAN, ROWS).train(2)
        if between is not clip_gradient:
            evaluates(twins)


def evaluates(twins):
    """Under inference mode operations arrive before torch has taken them apart."""
    x = ROWS(0, torch.Generator().manual_seed(0))
    with torch.inference_mode(), warnings.catch_warnings(), recorded_gathers():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        assert_close(twins.model(x), twins.oracle(x))


def later_changes():
    def between(self, h, pick=None):
        h = self.norm(h) if self.config.on else h
        h = h if self.k is None else top_k(h, self.k)
        h = h if pick is None else h.unflatten(-1, (4, 2)).index_select(-2, pick).flatten(-2)
        return self.act(torch.lerp(h, F.layer_norm(h, (8,)), self.blend) if self.blend else h)

    twins = Twins(partial(Net, between), PLAN, ROWS)
    with no_fallback():
        twins.train(1)
    with recorded_gathers():
        twins.train(1, call=lambda model, x: model(x, pick=torch.tensor([3, 0, 0, 1])))
        for change in (
            lambda model: model.blend.fill_(0.5),
            lambda model: setattr(model.config, "on", True),
            lambda model: setattr(model, "k", 4),
            lambda model: setattr(model, "act", nn.Softmax(-1)),
        ):
            change(twins.model)
            change(twins.oracle)
            twins.specs = pk.specs_of(twins.model)
            twins.train(1)


def one_token_and_then_many():
    class ByCount(Attention):
        def forward(self, x):
            q, k, v = (
                f(x).view(*x.shape[:2], self.n_heads, -1).transpose(1, 2) for f in (self.q, self.k, self.v)
            )
            return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    twins = Twins(partial(ByCount, n_kv_heads=4), pk.ShardingPlan(MESH, HEADS), features(2, 1, 16))
    with no_fallback():
        twins.train(1).batch = features(2, 16, 16)
        twins.train(1)
    assert twins.model.n_heads == 4


def hooks(plan, rows):
    def call(model, x):
        seen = []
        with (
            model.up.register_forward_hook(lambda _, __, h: h.index_fill(-1, torch.tensor(1), 0)),
            model.act.register_forward_hook(lambda _, __, h: seen.append(h)),
            model.act.register_full_backward_hook(lambda _, grads, __: (grads[0].flip(-1),)),
        ):
            y = model(x)
        assert [h.shape[-1] for h in seen] == [8]
        return y + seen[0].square().mean()

    with recorded_gathers():
        Twins(Net, plan, rows).train(2, call=call)


def activations_that_are_kept():
    kept = []

    def between(self, h):
        kept.append(h.square().mean())
        self.hidden = h
        return h

    with no_fallback():
        twins = Twins(partial(Net, between), PLAN, ROWS)
        twins.train(2, call=lambda model, x: model(x) + kept.pop() + model.hidden.sin().sum(-1, keepdim=True))
    assert not kept


def results_of_the_model_are_plain():
    class Revealing(Net):
        def forward(self, x):
            return {"hidden": [h := self.up(x)], "y": self.down(h)}

    def call(model, x):
        output = model(x)
        assert type(output["hidden"][0]) is torch.Tensor
        return torch.cat([output["y"], *output["hidden"]], -1)

    with no_fallback():
        Twins(Revealing, PLAN, ROWS).train(2, call=call)


def gradient_penalty(between):
    def call(model, x):
        y = model(x)
        (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        assert type(grad) is torch.Tensor
        return y + grad.square().sum()

    with recorded_gathers():
        Twins(partial(Net, between), PLAN, ROWS).train(2, call=call)


def plain_tensors_get_plain_gradients():
    model, x, seen = pk.shard(Net(SPLIT["a weight for each feature"]), PLAN), torch.ones(2, 6), []
    model.scale.register_hook(lambda grad: seen.append(type(grad)))
    model(x.requires_grad_()).sum().backward()
    assert {*seen, type(x.grad), type(model.scale.grad)} == {torch.Tensor}


def a_collective_of_the_users():
    with recorded_gathers():
        Twins(partial(Net, users_own_collective), PLAN, ROWS).train(1)


def a_gather_is_reported_once_with_its_line():
    def between(self, h):
        return h.cumsum(-1)

    model = pk.shard(Net(between), PLAN)
    line = inspect.getsourcelines(between)[1] + 1
    with pytest.warns(
        GatherWarning, match=rf"`cumsum` at .*test_between_layers.py:{line} .*gather=True"
    ) as got:
        sum(model(torch.ones(2, 6)).sum() for _ in range(3)).backward()
    assert [(warning.filename, warning.lineno) for warning in got] == [(__file__, line)]


def a_gather_in_the_backward_pass_alone_is_reported():
    model = pk.shard(Net(clip_gradient), PLAN)
    with pytest.warns(GatherWarning, match="`linalg_vector_norm` in the backward pass"):
        model(torch.ones(2, 6)).sum().backward()


def printing_does_not_communicate():
    h = pk.shard(Net(), PLAN).up(torch.ones(2, 6))
    with Wiretap() as tap:
        assert f"{h}" == "SplitTensor(shape=(2, 8), dtype=torch.float32, split over 2 ranks)"
    assert not tap.calls


def raises(error, message, between):
    model = pk.shard(Net(between), PLAN)
    with recorded_gathers(), pytest.raises(error, match=message):
        model(torch.ones(2, 6)).sum().backward()


def a_write_to_what_the_rowwise_layer_saved():
    model = pk.shard(Net(), PLAN)
    h = model.up(torch.ones(2, 6))
    y = model.down(h)
    h.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


CASES = {
    **{f"{name}, {n} wide": partial(stays_split, f, n) for name, f in SPLIT.items() for n in (8, 7)},
    **{f"{name}, {n} wide": partial(is_right, f, n) for name, f in ANY.items() for n in (8, 7)},
    **{f"{name}, {n} wide": partial(is_right, f, n) for name, f in EVEN.items() for n in (8, 6)},
    "hooks": partial(hooks, PLAN, ROWS),
    "hooks, own rows": partial(hooks, pk.ShardingPlan(MESH, PAIR, batch="tp"), ragged((3, 6), (2, 2, 6))),
    "a gradient penalty": partial(gradient_penalty, lambda self, h: self.act(h).tanh() * self.scale),
    "a gradient penalty through a gather": partial(gradient_penalty, ANY["a layer norm"]),
    "an operand as wide as a share": partial(
        raises, RuntimeError, "must match", lambda _, h: h * torch.ones(4)
    ),
    "a view that cannot be": partial(raises, RuntimeError, "invalid for input", lambda _, h: h.view(2, 4)),
    "a split weight, read": partial(
        raises, (pk.ShardingError, RuntimeError), "DTensor", lambda self, h: h @ self.down.weight.T
    ),
    "an outside kernel": partial(raises, RuntimeError, "local=True", lambda _, h: h.data_ptr()),
    "resizing": partial(
        raises, pk.ShardingError, "`resize_` is not possible", lambda _, h: h.data.resize_(3)
    ),
    "a write to a conjugate": partial(
        raises, pk.ShardingError, "needed a copy", lambda _, h: torch.complex(h, h).conj().t().mul_(2)
    ),
    **{
        case.__name__: case
        for case in (
            *(later_changes, one_token_and_then_many, activations_that_are_kept),
            *(results_of_the_model_are_plain, plain_tensors_get_plain_gradients),
            *(a_gather_is_reported_once_with_its_line, a_gather_in_the_backward_pass_alone_is_reported),
            *(printing_does_not_communicate, a_write_to_what_the_rowwise_layer_saved),
            a_collective_of_the_users,
        )
    },
}


@pytest.fixture(scope="module")
def failures():
    return failures_of(2, CASES)


@pytest.mark.parametrize("name", CASES)
def test_between_layers(failures, name):
    assert not failures[name], failures[name]

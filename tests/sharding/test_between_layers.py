"""Code between a Colwise and a Rowwise layer that must not get one rank's share of the activations."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parakit as pk
from tests.sharding.models import Attention
from tests.sharding.oracle import Twins, each, features, no_fallback, ragged, train

MESH = pk.Mesh(tp=2)
PAIR = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
PLAN = pk.ShardingPlan(MESH, PAIR)
ROWS = features(3, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(6),
            nn.Linear(6, 8),
            nn.PReLU(),
            nn.Linear(8, 6),
        )

    def forward(self, x):
        return self.down(self.act(self.up(self.norm(x))))


def net_with(forward, **attributes):
    """Builds a Net with this forward."""

    def build():
        model = type("Net", (Net,), {"forward": forward})()
        for name, make in attributes.items():
            setattr(model, name, make())
        return model

    return build


def whole_activations(match=""):
    return pytest.warns(UserWarning, match=f"passes whole activations.*{match}")


def hooked(name, hook):
    def call(model, x):
        with model.get_submodule(name).register_forward_hook(hook):
            return model(x)

    return call


def with_penalty(model, x, name="act"):
    seen = []
    y = hooked(name, lambda _, __, hidden: seen.append(hidden))(model, x)
    assert len(seen) == 1
    return y + seen[0].square().mean()


def test_hooks_get_whole_activations(run_ranks):
    def from_the_first_call(plan, rows):
        twins = Twins(Net, plan, rows)
        with whole_activations("a hook on 'act'"):
            twins.train(2, call=with_penalty)

    def added_later(plan):
        twins = train(Net, plan, ROWS)
        with whole_activations("a hook on 'up'"):
            twins.train(2, call=hooked("up", lambda _, __, hidden: hidden.index_fill(-1, torch.tensor(1), 0)))
        twins.train(1)

    def on_heads():
        styles = {**dict.fromkeys("qkv", pk.Colwise("tp")), "out": pk.Rowwise("tp")}
        twins = train(Attention, pk.ShardingPlan(MESH, styles), features(2, 3, 16))
        with whole_activations("a hook on 'k'"):
            twins.train(1, call=partial(with_penalty, name="k"))
        twins.train(1)
        assert twins.model.n_heads == 2

    def on_one_rank():
        twins, widths = Twins(Net, PLAN, ROWS), []
        if dist.get_rank() == 1:
            twins.model.act.register_forward_hook(lambda _, __, hidden: widths.append(hidden.shape[-1]))
        with warnings.catch_warnings(action="ignore"):
            twins.train(2)
            assert widths == [8, 8] * dist.get_rank()
            model = pk.shard(Net(), pk.ShardingPlan(MESH, PAIR, batch="tp"))
            if dist.get_rank() == 1:
                model.act.register_forward_hook(lambda *_: None)
            with pytest.raises(pk.ShardingError, match="Only some ranks have a hook"):
                model(torch.ones(2, 6))

    def on_all_modules():
        twins, widths = train(Net, PLAN, ROWS), {}

        def note(module, _, output):
            widths[module] = output.shape[-1]

        with nn.modules.module.register_module_forward_hook(note), whole_activations("on all modules"):
            twins.train(1)
        assert widths[twins.model.act] == 8

    def elsewhere():
        with no_fallback():
            Twins(Net, PLAN, ROWS).train(2, call=partial(with_penalty, name="norm"))

    def cases():
        own_rows = pk.ShardingPlan(MESH, PAIR, batch="tp")
        each(
            {
                "from the first call": partial(from_the_first_call, PLAN, ROWS),
                "own rows": partial(from_the_first_call, own_rows, ragged((3, 6), (2, 2, 6))),
                "added later": partial(added_later, PLAN),
                "recomputed": partial(added_later, pk.ShardingPlan(MESH, PAIR, recompute=nn.LayerNorm)),
                "on heads": on_heads,
                "on one rank": on_one_rank,
                "on all modules": on_all_modules,
                "elsewhere": elsewhere,
            }
        )

    run_ranks(2, cases)


def test_code_that_looks_right_on_a_share_at_first(run_ranks):
    def closed_gate(self, x):
        hidden = self.up(x)
        return self.down(hidden + self.gate * hidden.softmax(-1))

    def tiny_penalty(self, x):
        hidden = self.up(x)
        return self.down(hidden) + 1e-7 * hidden.square().mean()

    def mask_times_shared(self, x):
        hidden = self.up(x)
        return self.down(hidden + (hidden > 0) * self.act.weight)

    def detached_times_shared(self, x):
        hidden = self.up(x)
        return self.down(hidden + self.act(hidden.detach()))

    def branch_on_values(self, x):
        hidden = self.up(x)
        return self.down(hidden / 2 if hidden.max() > 1 else hidden)

    def twice(self, x):
        return self.down(self.act(self.up(x)) * self.up(x * 2))

    def reentrant(self, x):
        return self.down(checkpoint(self.act, self.up(x), use_reentrant=True))

    def reentrant_with_its_layer(self, x):
        return self.down(checkpoint(lambda x: self.act(self.up(x)), x, use_reentrant=True))

    def check(forward):
        with whole_activations("needs all"):
            Twins(net_with(forward, gate=lambda: nn.Parameter(torch.zeros(1))), PLAN, ROWS).train(2)

    def cases():
        forwards = (
            *(closed_gate, tiny_penalty, mask_times_shared, detached_times_shared, branch_on_values),
            *(twice, reentrant, reentrant_with_its_layer),
        )
        each({forward.__name__: partial(check, forward) for forward in forwards})

        def gradient_penalty(model, x):
            y = model(x)
            return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum()

        smooth = net_with(lambda self, x: self.down(self.up(x).tanh()))
        with no_fallback():
            Twins(smooth, PLAN, ROWS).train(2, call=gradient_penalty)
        with pytest.raises(pk.ShardingError, match=r"create_graph=True.*gather=True"):
            Twins(Net, PLAN, ROWS).backward(gradient_penalty)

    run_ranks(2, cases)


def test_activations_that_leave_through_globals_and_objects(run_ranks):
    state = SimpleNamespace(hidden=None, losses=[])

    def overwrites(self, x):
        state.hidden = self.up(x)
        return self.down(state.hidden)

    def fills_argument(self, x, notes):
        hidden = self.up(x)
        notes.penalty = hidden.square().mean()
        return self.down(hidden)

    def with_notes(model, x):
        notes = SimpleNamespace()
        return model(x, notes) + notes.penalty

    def returns_object(self, x):
        hidden = self.up(x)
        return SimpleNamespace(y=self.down(hidden), hidden=hidden)

    def adds_in_place(self, x):
        hidden = self.up(x)
        self.total += hidden.detach().sum()
        return self.down(hidden)

    def appends(self, x):
        hidden = self.up(x)
        if self.training:
            state.losses.append(hidden.square().mean())
        return self.down(hidden)

    def check(forward, call):
        with whole_activations("needs all"):
            return Twins(
                net_with(forward, total=lambda: torch.zeros((), dtype=torch.float64)), PLAN, ROWS
            ).train(2, call=call)

    def cases():
        check(overwrites, lambda model, x: model(x) + state.hidden.square().mean())
        check(fills_argument, with_notes)
        check(returns_object, lambda model, x: (result := model(x)).y + result.hidden.square().mean())
        twins = check(adds_in_place, lambda model, x: model(x))
        torch.testing.assert_close(twins.model.total, twins.oracle.total)

        with whole_activations(), pytest.raises(pk.ShardingError, match=r"made-up ones.*gather=True"):
            Twins(net_with(appends), PLAN, ROWS).backward()
        state.losses.clear()
        gathering = pk.ShardingPlan(MESH, {**PAIR, "up": pk.Colwise("tp", gather=True)})
        Twins(net_with(appends), gathering, ROWS).train(
            2, call=lambda model, x: model(x) + state.losses.pop()
        )
        assert not state.losses

    run_ranks(2, cases)


def test_branches_that_are_taken_later(run_ranks):
    def forward(self, x, mode="plain", mix=None, depth=2):
        hidden = self.act(self.up(x))
        if depth == 1:
            return hidden
        if mode == "softmax" or mix is not None or self.normalises:
            hidden = hidden.softmax(-1)
        return self.down(hidden + self.weight * F.normalize(hidden, dim=-1) if self.weight else hidden)

    def started():
        return train(net_with(forward, normalises=bool, weight=float), PLAN, ROWS)

    def cases():
        for options in ({"mode": "softmax"}, {"mix": 0.5}, {"depth": 1}):
            twins = started()
            with whole_activations("needs all"):
                twins.train(2, call=lambda model, x, options=options: model(x, **options))
        for name, value in (("normalises", True), ("weight", 0.5), ("act", nn.Softmax(-1))):
            twins = started()
            for model in (twins.model, twins.oracle):
                setattr(model, name, value)
            with whole_activations(f"'{name}' has changed"):
                twins.backward()
            twins.check_gradients()
        twins = started()
        twins.backward(lambda model, x: model(x, depth=2))
        with pytest.raises(pk.ShardingError, match="has returned between its Colwise and Rowwise layers"):
            twins.backward(lambda model, x: model(x, depth=1))

    run_ranks(2, cases)

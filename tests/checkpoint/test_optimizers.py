"""Optimizer state stays with its parameter through every format, renaming and cast."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import parakit as pk
from tests.checkpoint.foreign.support import dcp_save
from tests.checkpoint.helpers import assert_same, raises


def trained(names, seed=0, kind=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict((name, nn.Linear(3, 3)) for name in names))
    return step({"model": model, "optim": kind(model.parameters(), lr=0.1)})


def step(state):
    state["optim"].zero_grad()
    state["model"](torch.ones(2, 3)).square().sum().backward()
    state["optim"].step()
    return state


def save_as(format, path, state):
    if format == "parakit":
        pk.save(path, state, fsync=False)
    else:
        dcp_save(dict(zip(state, get_state_dict(*state.values()), strict=True)), path)
    return path


@pytest.mark.parametrize("format", ["parakit", "dcp"])
@pytest.mark.parametrize("by", ["load", "convert"])
@pytest.mark.parametrize(
    ("rename", "names"),
    [
        ({"model.one.": "model.two.", "model.two.": "model.one."}, ["two", "one"]),
        (lambda name: name.replace("one", "first"), ["first", "two"]),
    ],
    ids=["swap", "function"],
)
def test_state_follows_a_renamed_parameter(tmp_path, format, by, rename, names):
    saved, state = trained(["one", "two"]), trained(names, seed=1)
    path = save_as(format, tmp_path / "ckpt", saved)
    if by == "load":
        pk.load(path, state, rename=rename)
    else:
        converted = pk.convert(path, tmp_path / "out", rename=rename, fsync=False)
        pk.load(converted, state)
        moment = saved["optim"].state[saved["model"][0].bias]["exp_avg"]
        assert_same(converted.read(f"optim.state.{names[0]}.bias.exp_avg"), moment)
    assert_same(state["optim"].state_dict()["state"], saved["optim"].state_dict()["state"])
    assert_same(list(step(state)["model"].parameters()), list(step(saved)["model"].parameters()))


def test_a_layer_that_a_conversion_drops_takes_its_state_along(tmp_path):
    saved, state = trained("012"), trained("01", seed=1)
    rename = {"model.1.": None, "model.2.": "model.1."}
    pk.load(pk.convert(save_as("parakit", tmp_path / "a", saved), tmp_path / "b", rename=rename), state)
    for old, new in ((0, 0), (2, 1)):
        expected = saved["optim"].state[saved["model"][old].weight]
        assert_same(state["optim"].state[state["model"][new].weight], expected)


def test_state_under_a_name_that_no_group_has_is_not_passed_over(tmp_path):
    state = trained(["one"])
    model, optim = get_state_dict(*state.values())
    optim["state"]["old.bias"] = optim["state"].pop("one.bias")
    torch.save({"model": model, "optim": optim}, tmp_path / "state.pt")
    with raises("unexpected: 'optim.state.old.bias.exp_avg'"):
        pk.load(tmp_path / "state.pt", state)


class Averaging(torch.optim.SGD):
    """Like MADGRAD, it keeps one step count for all parameters in its state."""

    def step(self):
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        super().step()


@pytest.mark.parametrize("format", ["parakit", "dcp", "torch"])
def test_state_that_belongs_to_no_parameter_is_restored(tmp_path, format):
    path = save_as("parakit", tmp_path / "ckpt", step(step(trained("0", kind=Averaging))))
    state = pk.load(pk.convert(path, tmp_path / "out", format=format), trained("0", kind=Averaging))
    assert state["optim"].state["k"].tolist() == [3]


def test_full_precision_training_resumes_from_a_narrowed_copy(tmp_path):
    saved, state = trained("0"), trained("0", seed=1)
    saved["optim"].param_groups[0]["lr"] = torch.tensor(0.1)
    pk.save(tmp_path / "a", saved | {"own": pk.PerRank({"step": torch.tensor(1001.0)})})
    state = pk.load(pk.convert(tmp_path / "a", tmp_path / "b", dtype="bfloat16"), state | {"own": None})
    moment = saved["optim"].state[saved["model"][0].bias]["exp_avg"]
    assert_same(state["optim"].state[state["model"][0].bias]["exp_avg"], moment.bfloat16().float())
    assert_same(step(state)["optim"].param_groups[0]["lr"], torch.tensor(0.1))
    assert state["own"].value["step"].item() == 1001


def test_milestones_are_integers_again_after_dcp_and_torch_save(tmp_path):
    optimizer = trained("0")["optim"]
    dcp_save({"rates": torch.optim.lr_scheduler.MultiStepLR(optimizer, [25]).state_dict()}, tmp_path / "dcp")
    state = {"rates": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])}
    assert pk.load(pk.convert(tmp_path / "dcp", tmp_path / "a.pt"), state)["rates"].milestones == {25: 1}

import pytest
import torch
from torch import nn

import parakit as pk
from tests.sharding.models import MLP, Attention, Block, Decoder


def names(model, *args, **options):
    """The units by name, each with the first names of its tensors."""
    known = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    units = pk.find_units(model, *args, **options)
    assert all(model.get_submodule(unit.name) is module for module, unit in units.items())
    return {unit.name: [known[tensor] for tensor in (*unit.params, *unit.buffers)] for unit in units.values()}


def layer():
    return nn.Linear(2, 2, bias=False)


def test_each_tensor_is_in_one_unit_and_the_root_comes_first():
    model = Decoder()
    model.layers[1].mlp.register_buffer("count", torch.zeros(()))
    found = names(model, {MLP, Block})
    assert list(found) == ["", "layers.0", "layers.0.mlp", "layers.1", "layers.1.mlp"]
    assert found[""] == ["embed.weight"]
    assert found["layers.1.mlp"][-2:] == ["layers.1.mlp.down.bias", "layers.1.mlp.count"]
    every = sorted(name for held in found.values() for name in held)
    assert every == sorted([*dict(model.named_parameters()), "layers.1.mlp.count"])


def test_shared_tensors_go_to_the_lowest_common_ancestor():
    model = nn.Sequential(nn.Sequential(layer(), layer(), nn.Sequential(layer())), layer())
    model[0][1].weight = model[0][0].weight
    assert names(model, {nn.Sequential, nn.Linear})["0"] == ["0.0.weight"]
    model[0][2].scale = model[0][2][0].weight
    assert names(model, {nn.Sequential, nn.Linear})["0.2"] == ["0.2.scale"]
    model[1] = model[0][0]
    assert names(model, {nn.Sequential, nn.Linear}) == {
        "": ["0.0.weight"],
        "0": [],
        "0.0": [],
        "0.1": [],
        "0.2": ["0.2.scale"],
        "0.2.0": [],
    }


def test_by_size_and_by_predicate():
    model = Decoder()
    assert list(names(model, 800)) == ["", "layers.0.attn", "layers.1.attn"]  # 816 each; a block keeps 676.
    assert list(names(model, 1000)) == ["", "layers.0", "layers.1"]
    assert list(names(model, lambda module: module is model.layers[1].attn)) == ["", "layers.1.attn"]
    assert names(model, Attention) == names(model, [Attention])
    assert list(names(model)) == [""]


def test_modules_that_are_never_called_are_no_units():
    assert "layers" not in names(Decoder(), lambda module: True)
    assert list(names(nn.TransformerEncoderLayer(4, 2, 4), nn.Linear)) == ["", "linear1", "linear2"]


def test_ignoring():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2), layer()), nn.Linear(2, 2), layer())
    model[2].weight = model[0][1].weight
    found = names(model, {nn.Linear}, ignored_modules=[model[0]], ignored_params=[model[1].bias])
    assert found == {"": [], "1": ["1.weight"], "2": []}
    with pytest.raises(pk.ShardingError, match="'0' is not one"):
        pk.find_units(model, ignored_modules=["0"])
    with pytest.raises(pk.ShardingError, match="parameters themselves"):
        pk.find_units(model, ignored_params=["1.bias"])

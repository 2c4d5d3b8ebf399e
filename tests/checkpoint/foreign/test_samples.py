"""Checkpoints that other software really wrote."""

import pytest
import torch
from safetensors.torch import load_file

import parakit as pk
from tests.checkpoint.foreign.support import SAMPLES, assert_same, needs_samples, same_bits

pytestmark = needs_samples


@pytest.mark.parametrize(("sample", "count"), [("dcp-torch-2.1", 5), ("dcp-torch-2.6", 7)])
def test_old_dcp(sample, count):
    state = pk.load(SAMPLES / sample)
    assert (state["step"], state["betas"], len(state["model"])) == (12, (0.9, 0.95), count)
    for tensor in state["model"].values():
        assert same_bits(tensor, (torch.arange(tensor.numel()) % 251).reshape(tensor.shape).to(tensor.dtype))
    assert state["model"]["columns"].dtype == torch.bfloat16
    assert pk.open_checkpoint(SAMPLES / sample).verify().checksummed


def test_layouts_are_recovered():
    tensors = pk.open_checkpoint(SAMPLES / "dcp-torch-2.6").tensors
    assert tensors["model.rows"].layout == pk.Layout(pk.Mesh(dim0=4), "dim0")
    assert tensors["model.grid"].layout == pk.Layout(pk.Mesh(dim0=2, dim2=2), "dim0", None, "dim2")
    assert [len(tensors["model.table"].boxes(rank)) for rank in range(4)] == [2, 2, 2, 2]


def test_megatron():
    checkpoint = pk.open_checkpoint(SAMPLES / "megatron-1rank")
    total = sum(checkpoint.read(name).double().abs().sum() for name in checkpoint.tensors)
    assert (len(checkpoint.tensors), round(total.item(), 6)) == (17, 156.180854)
    assert checkpoint.values["decoder.layers.mlp.linear_fc1._extra_state/shard_0_2"] == [None]


@pytest.mark.parametrize("sample", ["all-dtypes.safetensors", "safetensors-sharded"])
def test_safetensors(sample):
    files = sorted((SAMPLES / sample).glob("*.safetensors")) or [SAMPLES / sample]
    expected = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert len({tensor.dtype for tensor in expected.values()}) == 12
    assert_same(pk.load(SAMPLES / sample), expected)


@pytest.mark.parametrize(
    "sample", ["dcp-torch-2.1", "dcp-torch-2.6", "megatron-1rank", "safetensors-sharded"]
)
def test_converted_to_a_new_mesh(sample, tmp_path):
    pk.convert(SAMPLES / sample, tmp_path, layout=pk.Layout(pk.Mesh(a=3, b=2), "b", "a"), fsync=False)
    assert_same(pk.load(tmp_path), pk.load(SAMPLES / sample))


def test_a_deflated_zip():
    path = SAMPLES / "torchsharp-adam.bin"
    assert_same(pk.load(path), torch.load(path, weights_only=True))

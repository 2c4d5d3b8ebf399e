"""Packed dtypes, and the choice among a folder's files."""

import json

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

import parakit as pk

BYTES = torch.arange(12, dtype=torch.uint8).reshape(2, 6)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu])
def test_the_narrowest_floats_open_and_export(tmp_path, dtype):
    save_file({"x": BYTES.view(dtype)}, tmp_path / "theirs.safetensors")
    loaded = pk.load(tmp_path / "theirs.safetensors")["x"]
    assert loaded.dtype == dtype
    assert torch.equal(loaded.view(torch.uint8), BYTES)
    pk.convert(pk.convert(tmp_path / "theirs.safetensors", tmp_path / "ckpt"), tmp_path / "ours.safetensors")
    exported = load_file(tmp_path / "ours.safetensors")["x"]
    assert exported.dtype == dtype
    assert torch.equal(exported.view(torch.uint8), BYTES)


def file_of(tag, shape):
    header = json.dumps({"x": {"dtype": tag, "shape": shape, "data_offsets": [0, 12]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(range(12))


@pytest.mark.parametrize(
    ("tag", "shape", "packed"),
    [("F6_E2M3", [2, 8], (2, 6)), ("F6_E3M2", [8, 2], (12,)), ("F4", [8, 3], (12,))],
)
def test_values_that_torch_has_no_shape_for_open_as_their_bytes(tmp_path, tag, shape, packed):
    (tmp_path / "x.safetensors").write_bytes(file_of(tag, shape))
    [(_, theirs)] = safetensors.deserialize(file_of(tag, shape))
    loaded = pk.load(tmp_path / "x.safetensors")["x"].view(torch.uint8)
    assert (loaded.shape, loaded.numpy().tobytes()) == (packed, theirs["data"])


def test_packed_values_must_fill_their_bytes(tmp_path):
    (tmp_path / "x.safetensors").write_bytes(file_of("F4", [25]))
    with pytest.raises(pk.CheckpointError, match="whole bytes"):
        pk.open_checkpoint(tmp_path / "x.safetensors")


def write(folder, name, value):
    if ".index." in name:
        part = f"model.{value}-00001-of-00001.safetensors"
        write(folder, part, value)
        (folder / name).write_text(json.dumps({"weight_map": {"w": part}}))
    else:
        (torch.save if name.endswith(".bin") else save_file)({"w": torch.tensor(value)}, folder / name)


@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.non_ema.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
        ("model.safetensors.index.json", "model.safetensors.index.fp16.json"),
        ("pytorch_model.bin", "model.fp16.safetensors"),
        ("adapter_model.safetensors", "adapter_model.bin"),
        ("adapter_model.bin", "training_args.bin"),
    ],
)
def test_a_folder_opens_its_main_file_and_another_by_its_path(tmp_path, main, other):
    write(tmp_path, main, 1)
    write(tmp_path, other, 2)
    assert (pk.load(tmp_path)["w"], pk.load(tmp_path / other)["w"]) == (1, 2)

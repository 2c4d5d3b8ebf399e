"""Small models, exact comparisons and ways to damage a checkpoint."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from torch import nn

import parakit as pk
from parakit.tensors.dtensor import full_tensor


def raises(match):
    return pytest.raises(pk.CheckpointError, match=match)


def make_model(seed=0, *, tied=False, width=5):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 7))
    if tied:
        model[3].weight = model[0].weight
    return model


def train(model, optimizer, steps=1, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(7)).square().mean().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def bits(tensor):
    return full_tensor(tensor).detach().resolve_conj().contiguous().view(-1).view(torch.uint8).tolist()


def assert_same(found, expected, path="state"):
    """Equal in type, structure and every bit. Sharded tensors count as their whole values."""
    if isinstance(expected, torch.Tensor):
        assert (found.shape, found.dtype, bits(found)) == (expected.shape, expected.dtype, bits(expected)), (
            path
        )
        return
    assert type(found) is type(expected), path
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.shape, found.dtype, found.tobytes()) == (
            expected.shape,
            expected.dtype,
            expected.tobytes(),
        )
    elif isinstance(expected, dict):
        assert {repr(key) for key in found} == {repr(key) for key in expected}, path
        for key, value in expected.items():
            assert_same(found[key], value, f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        for index, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_same(one, other, f"{path}.{index}")
    else:
        assert repr(found) == repr(expected) or (
            isinstance(expected, set | frozenset) and found == expected
        ), path


def data_files(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def flip(path, position, bit=0):
    data = bytearray(Path(path).read_bytes())
    data[position] ^= 1 << bit
    Path(path).write_bytes(data)


def manifest_text(content, version=1):
    """A manifest whose own checksum is right, written from docs/format.md alone."""
    text = json.dumps(content)
    digest = xxhash.xxh3_64_hexdigest(text.encode(), seed=version)
    return f'{{"format":"parakit","version":{version},"xxh3":"{digest}","content":{text}}}'


def edit_manifest(folder, change, version=1):
    path = Path(folder, "parakit.json")
    content = json.loads(path.read_text())["content"]
    change(content)
    path.write_text(manifest_text(content, version))


def bytes_read():
    """What this process has read from files so far, by the kernel's count."""
    return int(Path("/proc/self/io").read_text().split()[1])

"""States and oracles that the tests of other formats share."""

import warnings
from pathlib import Path

import pytest
import torch

from parakit.checkpoint.stores.local import LocalReader

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample checkpoints are not here")


def same_bits(a, b):
    def bits(tensor):
        return (
            tensor.resolve_conj()
            .resolve_neg()
            .clone(memory_format=torch.contiguous_format)
            .reshape(-1)
            .view(torch.uint8)
        )

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def assert_same(actual, expected, path="state"):
    if isinstance(expected, torch.Tensor):
        assert same_bits(actual, expected), path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{path}.{index}")
    else:
        assert (type(actual), actual) == (type(expected), expected), path


def noise(*shape, dtype=torch.float32, seed=0):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 100).to(dtype)


def awkward_tensors():
    return {
        "matrix": noise(7, 5),
        "half": noise(3, 4, dtype=torch.bfloat16, seed=1),
        "fp8": noise(4, 2, dtype=torch.float8_e4m3fn),
        "count": torch.tensor([2**62 + 1, -5]),
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(3.5, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
    }


def dcp_save(state, path, **writer_options):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False, **writer_options))


def dcp_load(state, path):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=path)
    return state


def flip_bit_of(tensor, folder):
    """Damages the stored bytes of a tensor, wherever in the folder they are. Returns the file."""
    wanted = tensor.contiguous().numpy().tobytes()
    for file in sorted(Path(folder).iterdir()):
        data = bytearray(file.read_bytes()) if file.is_file() else b""
        if (start := data.find(wanted)) >= 0:
            data[start + len(wanted) // 2] ^= 1
            file.write_bytes(data)
            return file
    raise AssertionError("the tensor is not there")


def count_reads(monkeypatch):
    """A list that gets the size of every read of a local file."""
    sizes, read_into = [], LocalReader.read_into

    def counting(self, offset, out):
        sizes.append(len(out))
        read_into(self, offset, out)

    monkeypatch.setattr(LocalReader, "read_into", counting)
    return sizes

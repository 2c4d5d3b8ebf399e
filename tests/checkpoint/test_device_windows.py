"""A load fills a device in larger pieces than host memory. A sink in host memory stands in for one."""

import numpy as np
import pytest
import torch

import parakit as pk
from parakit.checkpoint.io.memory import Sinks, as_raw
from parakit.checkpoint.io.windows import DEVICE_WINDOW, WINDOW, DeviceSink


class Recording(DeviceSink):
    def __init__(self, tensor, sizes):
        self.array, self.sizes = as_raw(tensor), sizes

    def __setitem__(self, index, values):
        self.sizes.append(values.nbytes)
        self.array[index] = values


@pytest.fixture
def copies(monkeypatch):
    sizes = []
    monkeypatch.setattr(Sinks, "into", lambda _, tensor, dtype: Recording(tensor, sizes))
    return sizes


@pytest.fixture
def saved(tmp_path):
    state = {"odd": torch.randn(3001, 999), "small": torch.randn(7), "flat": torch.randn(2_500_001)}
    pk.save(tmp_path, state, fsync=False)
    return state


def test_the_values_arrive_in_few_large_copies(tmp_path, saved, copies):
    loaded = pk.load(tmp_path, {name: torch.zeros_like(each) for name, each in saved.items()})
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert 3 * WINDOW < max(copies) <= DEVICE_WINDOW


def test_damage_in_the_middle_of_one_is_found(tmp_path, saved, copies):
    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    np.memmap(largest, np.uint8)[6 * WINDOW + 5] ^= 1
    with pytest.raises(pk.CheckpointError, match="fails its checksum"):
        pk.load(tmp_path, {name: torch.zeros_like(each) for name, each in saved.items()})

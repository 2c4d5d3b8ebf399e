"""The random generators that a model may draw from: torch's, NumPy's and Python's."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from parakit.tensors.groups import default_device


def _generators() -> list[torch.Generator]:
    device = default_device()
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def position() -> object:
    """A value that changes whenever a random number is drawn."""
    states = [generator.get_state().numpy().tobytes() for generator in _generators()]
    _, key, *place = np.random.get_state()
    return states, np.asarray(key).tobytes(), place, random.getstate()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draws from this seed, and then puts every generator back as it was."""
    states = [generator.get_state() for generator in _generators()]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    for generator in _generators():
        generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(_generators(), states, strict=True):
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)

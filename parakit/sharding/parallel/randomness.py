"""The states of the random number generators that a rank's computation draws from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import xxhash
from torch import Tensor

from parakit.tensors.groups import default_device


def generators() -> list[torch.Generator]:
    """The CPU's generator, and that of this rank's GPU."""
    device = default_device()
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def get_states() -> list[Tensor]:
    return [generator.get_state() for generator in generators()]


def set_states(states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators(), states, strict=True):
        generator.set_state(state.clone())  # A state must start at the start of its storage.


def are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, first, second))


@contextmanager
def following(leader: Sequence[Tensor]) -> Iterator[None]:
    """Draws the numbers that another rank draws. A rank with a stream of its own gets it back after."""
    own = get_states()
    if are_equal(own, leader):
        yield
        return
    set_states(leader)
    try:
        yield
    finally:
        set_states(own)


def branch_off(stream: int) -> list[Tensor]:
    """Moves to a side stream that the present states and `stream` decide. Returns those states."""
    states = get_states()
    for generator, state in zip(generators(), states, strict=True):
        generator.manual_seed(xxhash.xxh3_64_intdigest(state.numpy().data, seed=stream))
    return states


def rejoin(states: Sequence[Tensor]) -> None:
    """Returns from a side stream, one step further, however many numbers were drawn on it."""
    set_states(states)
    for generator in generators():
        torch.rand(1, generator=generator, device=generator.device)

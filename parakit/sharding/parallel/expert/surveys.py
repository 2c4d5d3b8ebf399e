"""Runs a step's microbatches twice, if its loss needs means of the whole batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.buffers import keeping_buffers
from parakit.sharding.parallel.expert.balancing import balancing_unplanned
from parakit.sharding.parallel.expert.means import StepMeans

Part = TypeVar("Part")
Outcome = TypeVar("Outcome")
_SURVEYED: WeakSet[nn.Module] = WeakSet()  # The models whose last step took means.


def is_surveyed(model: nn.Module) -> bool:
    """Whether its next step starts with a pass without gradients."""
    return model in _SURVEYED


def with_global_means(
    model: nn.Module,
    parts: list[Part],
    means: StepMeans,
    params: Sequence[Tensor],
    run: Callable[[list[Part]], Outcome],
    count: Callable[[], list[float]],
) -> Outcome:
    """The outcome of `run(parts)` with the right means. `params` have only the gradients of this step.

    `count()` gives the rows or labels of each part of the last run, over all ranks.

    Only running a model shows that it takes means. So its first step trains in both passes, and later ones
    make their first without gradients.
    """
    with means.running(), balancing_unplanned(model):
        if len(parts) == 1:
            return run(parts)
        trains, states = torch.is_grad_enabled(), randomness.get_states()
        is_survey = trains and model in _SURVEYED
        with torch.set_grad_enabled(trains and not is_survey):
            outcome = run(parts)
        if trains:
            (_SURVEYED.add if means.has_guessed else _SURVEYED.discard)(model)
        if not is_survey and not means.has_guessed:
            return outcome
        with keeping_buffers(model):  # Running statistics have seen the batch already.
            for _ in range(2):  # A model may take more means with gradients than without.
                counts = count()
                first = next((index for index, each in enumerate(counts) if each > 0), 0)
                parts, counts = parts[first:] + parts[:first], counts[first:] + counts[:first]
                means.settle([each / (sum(counts) or 1) for each in counts])
                for param in params:
                    param.grad = None
                randomness.set_states(states)
                outcome = run(parts)
                if not means.has_guessed:
                    return outcome
    raise ShardingError("The model calls batch_mean more often each time that it runs. Use microbatches=1.")

"""How much of a difference rounding explains, in each dtype."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    nudge: float  # The most by which a weight is moved, relative to its size, to measure noise.
    least_noise: float
    margin: float
    # Rounding now and then flips a choice, such as a token's expert. So a difference gets more draws.
    most_draws: int

    def tolerance(self, noise: float) -> float:
        return self.margin * max(noise, self.least_noise)


def epsilon(dtype: torch.dtype) -> float:
    """A dtype's relative spacing. float64 counts as float32, in which libraries compute norms and losses."""
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def is_coarse(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and epsilon(dtype) > epsilon(torch.float32)


def precision_of(dtype: torch.dtype) -> Precision:
    """Rounding in 16 bits comes near the errors of real faults, so it gets less room than in 32."""
    step = epsilon(dtype)
    return Precision(step, step / 2, 3, 8) if is_coarse(dtype) else Precision(8 * step, 4 * step, 16, 4)

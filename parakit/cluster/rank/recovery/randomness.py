"""A rank's random generators, as they were at the last optimizer step."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from parakit.cluster.rank.recovery.samples import digest


class RandomMark:
    """That of the CPU, and of this rank's GPU. Reading either does not wait for the GPU."""

    def __init__(self) -> None:
        generators = [torch.default_generator]
        with suppress(RuntimeError):  # After a CUDA error.
            if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
                generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._marks = [(each, each.initial_seed(), each.get_state()) for each in generators]

    def draws(self) -> list[tuple[Any, Any]]:
        """Each generator's state, then and now."""
        return [
            ((each.initial_seed(), digest(state)), digest(each.get_state())) for each, _, state in self._marks
        ]

    def rewind(self) -> None:
        """A generator that has been seeded anew goes back to that seed."""
        for generator, seed, state in self._marks:
            if generator.initial_seed() == seed:
                generator.set_state(state)
            else:
                generator.manual_seed(generator.initial_seed())

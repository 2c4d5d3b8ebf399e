"""Keeps the ranks that work on one input in step: the same input, and the same dropout masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.tensor.pairing import Pairing
from parakit.tensors.groups import default_device, gather_values
from parakit.tensors.nested import tensors_in

# Enough elements of an input to tell two batches apart.
_SAMPLE = 4096


class Lockstep:
    """Wraps a model's forward. It costs one small collective a call."""

    def __init__(
        self, mesh: Mesh, axes: tuple[str, ...], batch: tuple[str, ...], pairings: list[Pairing]
    ) -> None:
        self._axes, self._batch, self._axis, self._pairings = axes, batch, Axis(mesh, axes), pairings

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with randomness.following(self._compare((args, kwargs))):
                return forward(*args, **kwargs)
        finally:
            for pairing in self._pairings:
                pairing.any_wants_whole = None

    @torch.compiler.disable
    def _compare(self, inputs: Any) -> list[Tensor]:
        """Checks that the ranks have the same inputs, and returns the first one's random states."""
        tensors = tensors_in(inputs)
        shapes = [tuple(tensor.shape) for tensor in tensors]
        # A hook may be on one rank alone, yet all must pass whole activations or none.
        wishes = torch.tensor([p.wants_whole() for p in self._pairings], dtype=torch.uint8, device="cpu")
        parts = [_fingerprint(tensors).view(torch.uint8), wishes, *randomness.get_states()]
        everyone = self._axis.stacked(torch.cat(parts).to(default_device())).cpu()
        prints, wishes, *states = everyone.split([len(part) for part in parts], dim=1)
        (shape, exact, total, size), *others = prints.contiguous().view(torch.float64).tolist()
        if any(other[0] != shape for other in others):
            ranks = dist.get_process_group_ranks(self._axis.group)
            listed = zip(ranks, gather_values(shapes, self._axis.group), strict=True)
            raise self._error("shapes or dtypes: " + "; ".join(f"rank {r} has {s}" for r, s in listed))
        if any(other[1] != exact or abs(other[2] - total) > 1e-5 * size for other in others):
            raise self._error("values")
        for pairing, wish in zip(self._pairings, wishes.any(0).tolist(), strict=True):
            pairing.any_wants_whole = bool(wish)
        return [state[0] for state in states]

    def _error(self, difference: str) -> ShardingError:
        batch = (*self._batch, *self._axes)
        return ShardingError(
            f"The ranks along {' and '.join(map(repr, self._axes))} work together on one input, but theirs "
            f"differ in {difference}. Give them the same batch, or let each bring its own with "
            f"batch={batch[0] if len(batch) == 1 else batch!r} in the plan."
        )


def _fingerprint(tensors: list[Tensor]) -> Tensor:
    """A hash of the shapes; one of the integers; a weighted sum of the floats, and the size of its terms.

    Floats get some slack, since kernels before this model need not be deterministic.
    """
    shapes = xxhash.xxh32_intdigest(repr([(tensor.shape, tensor.dtype) for tensor in tensors]).encode())
    exact, total, size = xxhash.xxh32(), 0.0, 0.0
    for tensor in tensors:
        if isinstance(tensor, DTensor) or tensor.layout != torch.strided or tensor.is_complex():
            continue
        flat = tensor.detach().reshape(-1)
        sample = flat[:: len(flat) // _SAMPLE | 1].cpu()
        if sample.is_floating_point():
            terms = (
                sample.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) * torch.arange(1, len(sample) + 1).cos()
            )
            total, size = total + terms.sum().item(), math.hypot(size, terms.norm().item())
        else:
            exact.update(sample.numpy().tobytes())
    return torch.tensor([shapes, exact.intdigest(), total, size], dtype=torch.float64, device="cpu")

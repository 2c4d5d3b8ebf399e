"""Keeps the ranks that work on one input in step: the same input, and the same dropout masks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel import randomness
from parakit.sharding.parallel.activations.tensor import SplitTensor
from parakit.tensors import recovery
from parakit.tensors.groups import gather_values, host_group, process_group
from parakit.tensors.nested import tensors_in
from parakit.tensors.transfer import HostCopy

# Enough elements of an input to tell two batches apart.
_SAMPLE = 4096
_PRIME = 2**31 - 1


class Lockstep:
    """Wraps a model's forward. It costs one small collective a call, among the hosts.

    Shapes are compared at once. So are values on the CPU, and those of the first call. Later values on a
    device are compared in the first call by which they have reached the hosts, so that no host waits.
    """

    def __init__(self, mesh: Mesh, axes: tuple[str, ...], batch: tuple[str, ...]) -> None:
        self._axes, self._batch, self._group = axes, batch, process_group(mesh, axes)
        self._unchecked: deque[list[HostCopy]] = deque()  # Of each call, oldest first.
        self._has_passed = False
        recovery.register(self)

    def reset_after_fault(self) -> None:
        self._unchecked.clear()
        self._has_passed = False

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with randomness.following(self._compare((args, kwargs))):
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _compare(self, inputs: Any) -> list[Tensor]:
        """Checks that the ranks have the same inputs, and returns the first one's random states."""
        tensors = tensors_in(inputs)
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        self._unchecked.append([HostCopy(_sums(x, seed)) for seed, x in enumerate(tensors) if _is_plain(x)])
        report = torch.zeros(5, dtype=torch.float64, device="cpu")
        report[0] = xxhash.xxh32_intdigest(repr(shapes).encode())
        if not self._has_passed or all(copy.has_arrived() for copy in self._unchecked[0]):
            report[1] = 1
            report[2:] = sum(copy.values() for copy in self._unchecked[0])

        parts = [report.view(torch.uint8), *randomness.get_states()]
        mine = torch.cat(parts)
        everyone = mine.new_empty(self._group.size(), len(mine))
        dist.all_gather(list(everyone), mine, group=host_group(self._group))
        reports, *states = everyone.split([len(part) for part in parts], dim=1)
        shape, has_values, exact, total, squares = reports.contiguous().view(torch.float64).numpy().T
        if (shape != shape[0]).any():
            ranks = dist.get_process_group_ranks(self._group)
            listed = zip(ranks, gather_values([size for size, _ in shapes], self._group), strict=True)
            raise self._error("shapes or dtypes: " + "; ".join(f"rank {r} has {s}" for r, s in listed))
        if has_values.all():
            self._unchecked.popleft()
            # Floats get some slack, since kernels before this model need not be deterministic.
            if (exact != exact[0]).any() or (abs(total - total[0]) > 1e-5 * squares[0] ** 0.5).any():
                late = len(self._unchecked)
                raise self._error(f"values, as of {late} call{'s' * (late > 1)} ago" if late else "values")
            self._has_passed = True
        return [state[0] for state in states]

    def _error(self, difference: str) -> ShardingError:
        self.reset_after_fault()
        batch = (*self._batch, *self._axes)
        return ShardingError(
            f"The ranks along {' and '.join(map(repr, self._axes))} work together on one input, but theirs "
            f"differ in {difference}. Give them the same batch, or let each bring its own with "
            f"batch={batch[0] if len(batch) == 1 else batch!r} in the plan."
        )


def _is_plain(tensor: Tensor) -> bool:
    is_special = isinstance(tensor, DTensor | SplitTensor) or tensor.is_complex() or tensor.is_meta
    return tensor.layout == torch.strided and not is_special


def _sums(tensor: Tensor, seed: int) -> Tensor:
    """On the tensor's device: a hash of integers; a weighted sum of floats, and of its terms' squares."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE | 1]
    weights = _weights(tensor.device)[seed % _SAMPLE :][: len(sample)]
    sums = torch.zeros(3, dtype=torch.float64, device=tensor.device)
    if sample.is_floating_point():
        terms = sample.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) * (weights.double() / _PRIME - 0.5)
        sums[1], sums[2] = terms.sum(), terms.square().sum()
    else:
        sums[0] = (sample.long() % _PRIME * weights % _PRIME).sum()
    return sums


@lru_cache
def _weights(device: torch.device) -> Tensor:
    """Random, and the same in every process. A sample has fewer than twice `_SAMPLE` elements."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, _PRIME, (3 * _SAMPLE,), generator=generator, device="cpu").to(device)

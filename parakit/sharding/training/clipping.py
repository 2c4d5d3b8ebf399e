"""Gradient clipping over parameters on any meshes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache, reduce

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.errors import ShardingError
from parakit.geometry.spec import TensorSpec, shards_of
from parakit.sharding.parallel.marks import whole_mesh
from parakit.sharding.stale import trained_parameter
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.describe import is_distributed, spec_of
from parakit.tensors.dtensor import reduce_partial
from parakit.tensors.groups import current_rank, current_world_size, default_device, group_of


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    *,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients down to a total norm of `max_norm`, and returns the norm that they had.

    It equals torch's on the unsharded model, for sharded and plain parameters on any meshes. Every rank
    calls it and gets the same plain tensor. Plain parameters count as replicated.

    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> pk.clip_grad_norm_([weight], 1.0), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    params = _distinct(parameters)
    power = float(norm_type)
    if not power > 0 or not max_norm >= 0:
        raise ShardingError(
            f"norm_type must be positive and max_norm not negative, not {power} and {max_norm}."
        )
    grads = [param.grad for param in params if param.grad is not None]
    ranks = sharing_ranks(params)
    device = default_device() if len(ranks) > 1 or not grads else local_tensor(grads[0]).device

    norms = [torch.zeros((), dtype=torch.float64, device=device)]
    for grad in map(reduce_partial, grads):
        local = local_tensor(grad)
        values = local.coalesce().values() if local.is_sparse else local
        is_counted = (
            _holds_first(spec_of(grad), current_rank())
            if is_distributed(grad)
            else current_rank() == ranks[0]
        )
        if is_counted and values.numel():
            wide = torch.promote_types(values.dtype, torch.float32)
            norms.append(torch.linalg.vector_norm(values, power, dtype=wide).to(norms[0]))
    total = torch.linalg.vector_norm(torch.stack(norms), power)
    if len(ranks) > 1:  # Gathered, since the maximum of an all-reduce may drop a NaN.
        everyone = total.new_empty(len(ranks), 1)
        dist.all_gather(list(everyone), total[None], group=group_of(ranks))
        total = torch.linalg.vector_norm(everyone, power)

    if error_if_nonfinite and not math.isfinite(total):
        raise ShardingError(f"The gradients' norm is {total.item()}, so they cannot be clipped.")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for local in map(local_tensor, grads):
        local.mul_(scale.to(local.device))
    return total.to(reduce(torch.promote_types, [grad.dtype for grad in grads] or [torch.float32]).to_real())


def _distinct(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    params = (
        [parameters]
        if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable)
        else list(parameters)
    )
    for param in params:
        if not isinstance(param, Tensor):
            raise ShardingError(
                f"clip_grad_norm_ takes model.parameters(), but got a {type(param).__name__}."
            )
    return list(dict.fromkeys(map(trained_parameter, params)))


def sharing_ranks(params: list[Tensor]) -> list[int]:
    """The ranks that share these parameters: those of their one mesh, or else the world."""
    meshes = {whole_mesh(spec_of(param).layout.mesh) for param in params if is_distributed(param)}
    if not meshes:
        return [current_rank()]
    widest = set(max(meshes, key=lambda mesh: mesh.size).ranks)
    if len(widest) > 1 and all(widest.issuperset(mesh.ranks) for mesh in meshes):
        return sorted(widest) if current_rank() in widest else [current_rank()]
    return list(range(current_world_size()))


@lru_cache(maxsize=4096)
def _holds_first(spec: TensorSpec, rank: int) -> bool:
    """Whether this rank stands for all that hold the same piece."""
    shards = shards_of(spec)
    held = shards.held_by(rank)
    return bool(len(held)) and shards.holders(held[0])[0] == rank

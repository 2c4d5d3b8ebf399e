"""Makes torch's GradScaler right for sharded models.

By itself it refuses plain gradients beside DTensors, and tells of an overflow only the ranks that split the
first gradient. The others would step, and go on with another scale.
"""

from __future__ import annotations

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from parakit.sharding.training.clipping import sharing_ranks
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.groups import default_device, group_of


def unscale_together(
    unscale: Callable[..., None], grads: list[Tensor], found_inf: Tensor, factor: Tensor
) -> None:
    """An overflow on one rank counts for all that share the gradients."""
    if held := [local for local in map(local_tensor, grads) if local.numel()]:
        unscale(held, found_inf, factor)
    if len(ranks := sharing_ranks(grads)) > 1:
        anywhere = found_inf.to(default_device(), copy=True)
        dist.all_reduce(anywhere, dist.ReduceOp.MAX, group=group_of(ranks))
        found_inf.copy_(anywhere)

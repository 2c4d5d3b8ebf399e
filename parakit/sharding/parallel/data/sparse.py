"""The sum of the ranks' sparse gradients. NCCL has no all_reduce for those, so they travel as dense rows."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.tensors.groups import gather_values


def sum_sparse(param: Tensor, grad: Tensor | None, group: dist.ProcessGroup) -> Tensor:
    """It has exactly the rows that some rank has. A rank without a gradient passes None."""
    grad = None if grad is None else grad.coalesce()
    shapes = gather_values(None if grad is None else tuple(grad.indices().shape), group)
    dims = max(shape[0] for shape in shapes if shape)
    counts = [shape[1] if shape else 0 for shape in shapes]
    indices = param.new_zeros(max(counts), dims, dtype=torch.int64)
    values = param.new_zeros(max(counts), *param.shape[dims:])
    if grad is not None:
        count = len(grad.values())
        indices[:count], values[:count] = grad.indices().T, grad.values()

    def joined(padded: Tensor) -> Tensor:
        everyone = list(padded.new_empty(len(counts), *padded.shape))
        dist.all_gather(everyone, padded, group=group)
        return torch.cat([theirs[:count] for theirs, count in zip(everyone, counts, strict=True)])

    parts = joined(indices).T, joined(values)
    return torch.sparse_coo_tensor(
        *parts, param.shape, device=param.device, check_invariants=False
    ).coalesce()

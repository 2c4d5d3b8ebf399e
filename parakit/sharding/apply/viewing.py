"""A look at the whole parameters of a sharded model."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.stale import trained_parameter
from parakit.tensors.describe import is_distributed, layout_of
from parakit.tensors.dtensor import reshard_unchecked


@torch.no_grad()
def full_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Whole CPU copies of a model's parameters, with the names and order of `named_parameters()`.

    Every rank calls this and gets them all, so pass a submodule of a model that is too large for one rank.

    >>> def shapes():
    ...     model = pk.shard(torch.nn.Linear(4, 6), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"))
    ...     return {name: tuple(whole.shape) for name, whole in pk.full_parameters(model).items()}
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(shapes)[0]
    {'weight': (6, 4), 'bias': (6,)}
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"full_parameters takes a torch.nn.Module, not a {type(model).__name__}.")
    wholes = {}
    for name, param in model.named_parameters():
        whole = trained_parameter(param).detach()
        if is_distributed(whole):
            plan = plan_of(model.get_submodule(name.rpartition(".")[0]))
            whole = reshard_unchecked(whole, Layout(plan.mesh if plan else layout_of(whole).mesh)).to_local()
        wholes[name] = whole.to("cpu", copy=True)
    return wholes

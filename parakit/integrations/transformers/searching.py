"""`search_plans`: the fastest of the plans that `auto_plan` can make."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.integrations.transformers.planning import auto_plan
from parakit.sharding.search.result import SearchResult
from parakit.sharding.search.searching import AxesWanted, Numbers, search
from parakit.sharding.search.study import Study
from parakit.sharding.simulate.hardware import Hardware, hardware_of
from parakit.sharding.training.losses import LossFn

# The options of a plan that name no axis.
_OPTIONS = ("param_dtype", "reduce_dtype", "grad_reduce", "units", "recompute")


def search_plans(
    model: nn.Module,
    batch: Any,
    ranks: int,
    hardware: Hardware | str | None = None,
    *,
    loss_fn: LossFn | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = torch.optim.AdamW,
    compiled: bool = False,
    axes: AxesWanted = None,
    microbatches: Numbers = None,
    keep: int | None = 3,
    progress: bool = True,
    **options: Any,
) -> SearchResult:
    """Goes through meshes, recompute, microbatches and schedules, and ranks the plans that fit by their time.

    It needs no ranks, and the model and the global batch may be on the meta device. If it is interrupted, it
    returns what it has found. `hardware`, `loss_fn`, `optimizer` and `compiled` are as for a dry run.

    Args:
        ranks: The size of every mesh.
        axes: The roles to use, as in ("dp", "tp"), or their sizes, as in {"dp": None, "tp": (4, 8)}.
        microbatches: The numbers to try.
        keep: So many of the fastest plans get a dry run and an exact place. Another is passed over once a
            lower bound shows that it is slower or too large. None dry-runs them all.
        options: What every plan gets: param_dtype, reduce_dtype, grad_reduce, units or recompute.

    >>> mlp = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="meta") for _ in range(4)))
    >>> rows = torch.empty(8192, 4096, device="meta")
    >>> found = pk.search_plans(mlp, rows, 2, "a100", loss_fn=lambda y, _: y.mean(), axes=("dp", "tp"))
    >>> found.best.mesh
    Mesh(dp=2)
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(
            f"search_plans takes a torch.nn.Module and a batch, not a {type(model).__name__}."
        )
    if isinstance(ranks, bool) or not hasattr(ranks, "__index__") or ranks < 1:
        raise ShardingError(f"`ranks` is the number of ranks to plan for, such as 8, not {ranks!r}.")
    if unknown := [option for option in options if option not in _OPTIONS]:
        raise ShardingError(
            f"search_plans has no option {unknown[0]!r}. Every plan can get {', '.join(_OPTIONS)}; to narrow "
            "the meshes, use axes=."
        )
    ranks = operator.index(ranks)
    machine = hardware_of(hardware, ranks)
    study = Study(model, batch, ranks, machine, auto_plan, options, loss_fn, optimizer, compiled)
    return search(study, axes, microbatches, keep, progress)

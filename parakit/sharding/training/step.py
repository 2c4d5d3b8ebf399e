"""A forward and backward pass whose result does not depend on the mesh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ShardingError
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.sharding.parallel.data.replica import replica_of
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.plan.batches import count_rows, part_of, take_rows
from parakit.sharding.stale import trained_parameter
from parakit.sharding.training.losses import LossFn, sum_and_count
from parakit.tensors.compat import fsdp
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.groups import gather_values, host_group, process_group
from parakit.tensors.nested import apply_to_tensors


def forward_backward(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    microbatches: int = 1,
    reduce_once: bool = True,
    grad_scaler: torch.amp.GradScaler | None = None,
    return_count: bool = False,
) -> Any:
    """Returns the loss of the global batch, on every rank, and adds its gradient to the parameters' `.grad`.

    `batch` is this rank's rows, of any number: a tensor, a tuple of arguments or a dict of keyword arguments.
    Under `torch.no_grad()` it only computes the loss.

    Args:
        loss_fn: `loss_fn(output, batch)` returns the mean over the batch's rows, or a pair of a sum and a
            count. Without it the loss is `output.loss`, averaged over all labels that are not -100.
        microbatches: Runs the rows in this many parts, one after another.
        reduce_once: Whether gradients are reduced only after the last part. Until then FSDP holds them whole.
        grad_scaler: Scales the gradients, and not the loss that is returned.
        return_count: Also returns the global count of rows or labels, by which to weigh several losses.

    >>> model = torch.nn.Linear(1, 1)
    >>> loss = pk.forward_backward(model, torch.ones(4, 1), lambda y, _: y.mean(), microbatches=2)
    >>> model.bias.grad
    tensor([1.])
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"forward_backward takes a model and then a batch, not a {type(model).__name__}.")
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ShardingError(f"`microbatches` is a number of parts, such as 4, not {microbatches!r}.")
    peers = _peers_of(model)
    parts = _parts(batch, microbatches, peers)
    loss, count = _run_in_turn(model, parts, loss_fn, peers, reduce_once, grad_scaler)
    return (loss, count) if return_count else loss


@dataclass(frozen=True)
class _Peers:
    """The ranks that share a global batch, and what the reduction of their gradients divides by."""

    group: dist.ProcessGroup | None = None
    divisor: int = 1
    axes: tuple[str, ...] = ()

    def summed(self, values: Tensor) -> Tensor:
        total = values.clone()
        if self.group is not None:
            dist.all_reduce(total, group=self.group)
        return total


@dataclass(frozen=True)
class _Part:
    """A microbatch. One that is not real only lets a rank without rows take part in the collectives."""

    batch: Any
    is_real: bool = True

    @property
    def rows(self) -> int:
        return count_rows(self.batch) if self.is_real else 0


def _peers_of(model: nn.Module) -> _Peers:
    found: list[tuple[dist.ProcessGroup, str, tuple[str, ...]]] = []
    plans = {}
    for module in model.modules():
        if (plan := plan_of(module)) is not None:
            plans[id(plan)] = plan
        elif isinstance(module, FSDPModule):
            found += [(group, "mean", ()) for group in fsdp.reducing_groups(module)]
        elif isinstance(module, DistributedDataParallel):
            found.append((module.process_group, "mean", ()))
        if (replica := replica_of(module)) is not None:
            found.append((replica.group, replica.grad_reduce, ()))
    for plan in plans.values():
        if axes := tuple(axis for axis in plan.batch_axes if plan.mesh.axis_size(axis) > 1):
            found.insert(0, (process_group(plan.mesh, axes), plan.grad_reduce, axes))
    found = [each for each in found if each[0].size() > 1]
    if not found:
        return _Peers()
    if len({reduction for _, reduction, _ in found}) > 1:
        raise ShardingError(
            "Some parts of this model sum their gradients over the ranks and others average them, so no "
            "weight of the loss is right for both. Give them one grad_reduce."
        )
    group, reduction, axes = max(found, key=lambda each: each[0].size())
    return _Peers(group, group.size() if reduction == "mean" else 1, axes)


def _parts(batch: Any, microbatches: int, peers: _Peers) -> list[_Part]:
    """The same number on every rank. Many models cannot run on no rows, so an empty part gets a spare one."""
    rows = most = fewest = count_rows(batch)
    if peers.group is not None:
        extremes = np.array([rows, -rows])
        dist.all_reduce(torch.from_numpy(extremes), dist.ReduceOp.MAX, group=host_group(peers.group))
        most, fewest = int(extremes[0]), -int(extremes[1])
    if not most:
        raise ShardingError("The batch has no rows on any rank, so it has no loss.")
    if not fewest:
        spare = (
            apply_to_tensors(lambda x: x.detach().cpu().clone(), take_rows(batch, slice(1))) if rows else None
        )
        spare = next(each for each in gather_values(spare, peers.group) if each is not None)
        batch = batch if rows else spare
    count = min(microbatches, most)
    if count == 1:
        return [_Part(batch, rows > 0)]
    ranges = [part_of(rows, index, count) for index in range(count)]
    return [_Part(take_rows(batch, r if r.stop > r.start else slice(1)), r.stop > r.start) for r in ranges]


def _run_in_turn(
    model: nn.Module,
    parts: list[_Part],
    loss_fn: LossFn | None,
    peers: _Peers,
    reduce_once: bool,
    scaler: torch.amp.GradScaler | None,
) -> tuple[Tensor, Tensor]:
    """The global count is known only after the last part. Until then the first part's count a row serves."""
    trains, is_split = torch.is_grad_enabled(), len(parts) > 1
    device = next((param.device for param in model.parameters()), None)
    sums: list[Tensor] = []
    with ExitStack() as stack:
        params = stack.enter_context(_gradients_apart(model)) if trains and is_split else []
        for part in parts:
            with _deferred(model) if trains and reduce_once and part is not parts[-1] else nullcontext():
                batch = apply_to_tensors(lambda x: x.to(device, non_blocking=x.is_cpu), part.batch)
                loss, count = sum_and_count(model, batch, loss_fn, peers.axes, is_real=part.is_real)
                if not part.is_real:
                    loss, count = torch.where(count.new_zeros((), dtype=torch.bool), loss, 0), count * 0
                sums.append(torch.stack([loss.detach().double(), count]))
                if len(sums) == 1:
                    rows = [count.new_full((), each) for each in (parts[0].rows, sum(p.rows for p in parts))]
                    totals = peers.summed(torch.stack([*sums[0], *rows]))
                    assumed = _or_one(totals[1]) * totals[3] / totals[2]
                if trains:
                    weighted = loss * (peers.divisor / assumed).to(loss.dtype)
                    (weighted if scaler is None else scaler.scale(weighted)).backward()
        if is_split:
            for reducer in Reducer.within(model):
                reducer.flush()
            totals = peers.summed(torch.stack(sums).sum(0))
            correction = assumed / _or_one(totals[1])
            for param in params:
                if param.grad is not None:
                    local_tensor(param.grad).mul_(correction)
    return (totals[0] / totals[1]).to(loss.dtype), totals[1]


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count > 0, count, 1)


@contextmanager
def _deferred(model: nn.Module) -> Iterator[None]:
    """Within it gradients accumulate on each rank, and are not reduced."""
    with ExitStack() as stack:
        for reducer in Reducer.within(model):
            stack.enter_context(reducer.no_sync())
        for module in model.modules():
            if isinstance(module, FSDPModule):
                stack.enter_context(fsdp.no_sync(module))
            elif isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())
        yield


@contextmanager
def _gradients_apart(model: nn.Module) -> Iterator[list[Tensor]]:
    """Within it the parameters, which it yields, have only the gradients that are new."""
    params = [trained_parameter(param) for param in model.parameters()]
    earlier = {param: param.grad for param in params if param.grad is not None}
    if any(not r.is_syncing or (r.has_unreduced and earlier) for r in Reducer.within(model)) or any(
        fsdp.is_accumulating(module) for module in model.modules() if isinstance(module, FSDPModule)
    ):
        raise ShardingError(
            "microbatches= cannot follow or join an accumulation under no_sync() or "
            "set_requires_gradient_sync(False). Pass all rows in one call, which reduces only once."
        )
    for param in earlier:
        param.grad = None
    try:
        yield params
    finally:
        for param, grad in earlier.items():
            param.grad = grad if param.grad is None else param.grad + grad

"""Cuts a rank's rows into microbatches, and weighs their losses into that of the global batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ShardingError
from parakit.sharding.parallel.data.replica import replica_of
from parakit.sharding.parallel.expert.means import StepMeans
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.plan.batches import count_rows, part_of, take_rows
from parakit.sharding.training.losses import LossFn, sum_and_count
from parakit.tensors.compat import fsdp
from parakit.tensors.compat.modules import is_fake
from parakit.tensors.groups import gather_values, host_group, process_group
from parakit.tensors.nested import apply_to_tensors


@dataclass(frozen=True)
class Peers:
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
class Part:
    """A microbatch. One that is not real only lets a rank without rows take part in the collectives."""

    batch: Any
    is_real: bool = True

    @property
    def rows(self) -> int:
        return count_rows(self.batch) if self.is_real else 0


def peers_of(model: nn.Module) -> Peers:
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
        return Peers()
    if len({reduction for _, reduction, _ in found}) > 1:
        raise ShardingError(
            "Some parts of this model sum their gradients over the ranks and others average them, so no "
            "weight of the loss is right for both. Give them one grad_reduce."
        )
    group, reduction, axes = max(found, key=lambda each: each[0].size())
    return Peers(group, group.size() if reduction == "mean" else 1, axes)


def parts_of(batch: Any, microbatches: int, peers: Peers) -> list[Part]:
    """The same number on every rank. Many models cannot run on no rows, so an empty part gets a spare one."""
    rows = count_rows(batch)
    most, fewest = most_and_fewest(rows, peers)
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
        return [Part(batch, rows > 0)]
    ranges = [part_of(rows, index, count) for index in range(count)]
    return [Part(take_rows(batch, r if r.stop > r.start else slice(1)), r.stop > r.start) for r in ranges]


def most_and_fewest(rows: int, peers: Peers) -> tuple[int, int]:
    """Of the rows that the ranks have."""
    extremes = np.array([rows, -rows])
    if peers.group is not None:
        dist.all_reduce(torch.from_numpy(extremes), dist.ReduceOp.MAX, group=host_group(peers.group))
    return int(extremes[0]), -int(extremes[1])


class Outcome(NamedTuple):
    """The global batch's loss and count, and what its gradients must yet be multiplied by."""

    loss: Tensor
    total: Tensor
    correction: Tensor | None


class Weighing:
    """The global count is known only after the last part. Until then the first part's count a row serves."""

    def __init__(
        self,
        model: nn.Module,
        parts: list[Part],
        loss_fn: LossFn | None,
        peers: Peers,
        scaler: torch.amp.GradScaler | None,
        means: StepMeans,
    ) -> None:
        self._model, self.parts, self._loss_fn = model, parts, loss_fn
        self._peers, self._scaler, self._means = peers, scaler, means
        self._sums: list[Tensor] = []

    def weighted_loss(self, index: int, batch: Any) -> Tensor | None:
        """Calls the model on a part, whose rows are in `batch`. In training, returns what to run backward."""
        part, parts, peers, sums = self.parts[index], self.parts, self._peers, self._sums
        self._means.enter(index, is_real=part.is_real)
        loss, count = sum_and_count(self._model, batch, self._loss_fn, peers.axes)
        if not part.is_real:
            loss, count = torch.where(count.new_zeros((), dtype=torch.bool), loss, 0), count * 0
        sums.append(torch.stack([loss.detach().double(), count]))
        if len(sums) == 1:
            rows = [count.new_full((), each) for each in (parts[0].rows, sum(p.rows for p in parts))]
            totals = peers.summed(torch.stack([*sums[0], *rows]))
            self._first, self._dtype = totals, loss.dtype
            self._assumed = _or_one(totals[1]) * totals[3] / totals[2]
        if not torch.is_grad_enabled():
            return None
        weighted = loss * (peers.divisor / self._assumed).to(loss.dtype)
        return weighted if self._scaler is None else self._scaler.scale(weighted)

    def result(self) -> Outcome:
        is_split = len(self._sums) > 1
        totals = self._peers.summed(torch.stack(self._sums).sum(0)) if is_split else self._first
        correction = self._assumed / _or_one(totals[1]) if is_split else None
        return Outcome((totals[0] / totals[1]).to(self._dtype), totals[1], correction)

    def counts(self) -> list[float]:
        """Each part's rows or labels, over all ranks. Of a pipeline only the last stage has any."""
        if not self._sums:
            return []
        counts = self._peers.summed(torch.stack(self._sums)[:, 1])
        return [1.0] * len(counts) if is_fake(counts) else counts.tolist()


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count > 0, count, 1)

"""Means over the rows of all ranks and all microbatches, for auxiliary losses.

Such a loss is a product of means, so the mean of the parts' losses is another function. Ranks add their sums
up at once. Microbatches cannot: a first pass collects their sums, and a second trains with the result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from parakit.errors import ShardingError
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.expert.listed import finish_calls
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.plan.options import PlanOptions
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.modules import is_fake
from parakit.tensors.groups import process_group

Group = dist.ProcessGroup | None
_STEPS: list[StepMeans] = []  # No context variable, since a GPU's backward pass has a thread of its own.


def batch_mean(rows: Tensor, module: nn.Module) -> Tensor:
    """The mean along dim 0 over the rows of all ranks, with its gradient. Use it in an auxiliary loss.

    `module` is the module that calls this, as `self`. Within `forward_backward` the mean covers all
    microbatches too. For a plain model in one process it is `rows.mean(0)`.

    >>> def mean():
    ...     model = pk.shard(torch.nn.Linear(1, 1), pk.ShardingPlan(pk.Mesh(dp=2), replicate="dp"))
    ...     rows = torch.tensor([[1.0], [2.0, 6.0]][torch.distributed.get_rank()])
    ...     return pk.batch_mean(rows, model).item()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(mean)
    [3.0, 3.0]
    """
    if not isinstance(rows, Tensor) or not isinstance(module, nn.Module):
        kinds = f"a {type(rows).__name__} and a {type(module).__name__}"
        raise ShardingError(f"batch_mean takes a tensor and then a module of the model, not {kinds}.")
    if not rows.ndim or not rows.is_floating_point():
        raise ShardingError(
            f"batch_mean needs floats with rows along dim 0, not {rows.dtype} of shape {tuple(rows.shape)}."
        )
    if (plan := plan_of(module)) is None and not _STEPS:
        return rows.mean(0)
    total = edges.whole(rows.sum(0, dtype=torch.promote_types(rows.dtype, torch.float32)))
    return global_mean(total, total.new_full((), len(rows)), module, plan).to(rows.dtype)


@torch.compiler.disable
@wrap_torch_function(lambda total, *_: (total,))  # As one operation, which one stage of a pipeline runs.
def global_mean(total: Tensor, count: Tensor, caller: Hashable, plan: PlanOptions | None) -> Tensor:
    """From this rank's sum and number of rows. Each `caller` must make the same calls in every microbatch."""
    finish_calls()
    mine = torch.cat([total.flatten(), count[None]])
    return means_for(plan).mean(mine, caller).view(total.shape)


def running_step() -> StepMeans | None:
    return _STEPS[-1] if _STEPS else None


def means_for(plan: PlanOptions | None) -> StepMeans:
    """Those of the running step. A direct call of a model is like a step of one part."""
    if (step := running_step()) is not None:
        return step
    axes = [axis for axis in plan.batch_axes if plan.mesh.axis_size(axis) > 1] if plan else []
    return StepMeans(process_group(plan.mesh, axes) if plan and axes else None, 1)


@dataclass
class _Known:
    """One mean of the whole batch."""

    sums: Tensor  # Over all ranks and parts. The last entry is the number of rows.
    mine: Tensor  # This rank's, with a row for each part.
    slope: Tensor | None = None  # The gradient of the whole batch's loss by the mean.


class StepMeans:
    """The means of one step, over the ranks of `group` and `parts` microbatches."""

    def __init__(self, group: Group, parts: int) -> None:
        self.group, self.parts = group, parts
        self._known: dict[Hashable, list[_Known]] = {}
        self._shares: Sequence[float] = ()
        self.start_pass()
        self.enter(0, is_real=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        _STEPS.append(self)
        try:
            yield
        finally:
            _STEPS.pop()

    def start_pass(self) -> None:
        """Before the first part, also when a pipeline tries again."""
        self.has_guessed = False  # Whether a mean was asked for that is not known yet.
        self._taken: dict[Hashable, dict[int, list[tuple[Tensor, bool]]]] = {}
        self._recomputed: Counter[Hashable] = Counter()
        for calls in self._known.values():
            for known in calls:
                known.slope = None

    def enter(self, part: int, *, is_real: bool) -> None:
        """Before a part's forward pass. Rows that are not real only let this rank take part."""
        self._part, self.is_real = part, is_real

    def settle(self, shares: Sequence[float]) -> None:
        """Adds up the last pass's sums. `shares` has each part's weight in the loss, and starts above 0."""
        self._known, self._shares = {}, shares
        for key, by_part in self._taken.items():
            if len(by_part) != self.parts or len({len(calls) for calls in by_part.values()}) > 1:
                raise ShardingError(
                    "batch_mean was called more often in some microbatches than in others, so their sums do "
                    "not belong together. Call it in every microbatch, with no rows if need be."
                )
            for calls in zip(*by_part.values(), strict=True):
                sums = torch.stack([mine * is_real for mine, is_real in calls]).sum(0)
                known = _Known(_summed(sums, self.group), torch.stack([mine for mine, _ in calls]))
                self._known.setdefault(key, []).append(known)

    def mean(self, mine: Tensor, caller: Hashable) -> Tensor:
        """`mine` has this rank's sums, and then its number of rows."""
        if self.parts == 1:
            sums = _OverRanks.apply(mine if self.is_real else mine * 0, self.group)
            return sums[:-1] / sums[-1]
        key = (caller, len(mine), mine.dtype)
        candidates = self._known.get(key, [])
        if in_backward():
            known = self._matching(key, mine.detach()) if candidates else None
        else:
            calls = self._taken.setdefault(key, {}).setdefault(self._part, [])
            known = candidates[len(calls)] if len(calls) < len(candidates) else None
            calls.append((mine.detach(), self.is_real))
        if known is None:  # This pass will be discarded.
            self.has_guessed = True
            return mine[:-1] / mine[-1].detach().clamp(min=1)
        return _OverParts.apply(mine, known, self.group, self._shares[self._part], self.is_real)

    def _matching(self, key: Hashable, mine: Tensor) -> _Known:
        """The call that is being recomputed: the one with these sums, and among equals the next in turn."""
        calls = self._known[key]
        turn = self._recomputed[key] % len(calls)
        self._recomputed[key] += 1
        calls = calls[turn:] + calls[:turn]
        nearest = torch.stack([(call.mine - mine).abs().sum(1).min() for call in calls]).argmin()
        return _Known(torch.stack([call.sums for call in calls]).index_select(0, nearest[None])[0], mine)


def _summed(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    if group is not None:
        dist.all_reduce(total, group=group)
    return total


class _OverRanks(torch.autograd.Function):
    """Each rank's loss has the sum in it, so the gradients of all of them are summed too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _summed(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _OverRanks.apply(grad, ctx.group), None


class _OverParts(torch.autograd.Function):
    """A part's backward pass brings its share of the loss's gradient, and its rows are due all of it."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, known: _Known, group: Group, share: float, is_real: bool) -> Tensor:
        ctx.call = known, group, share, is_real
        return known.sums[:-1] / known.sums[-1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        known, group, share, is_real = ctx.call
        grad = _summed(grad, group)
        if known.slope is None:  # It also serves the parts without labels, whose share is 0.
            known.slope = grad / share if share else grad
        elif not is_fake(grad) and _differ(grad, known.slope * share):
            raise ShardingError(
                "With microbatches, a batch_mean must go only into a term that is added to the mean loss, "
                "but here its gradient differs from one microbatch to the next. Use microbatches=1."
            )
        return torch.cat([known.slope / known.sums[-1] * is_real, grad.new_zeros(1)]), *[None] * 4


def _differ(found: Tensor, expected: Tensor) -> bool:
    """By more than 16-bit floats could explain."""
    return bool((found - expected).abs().max() > 0.1 * expected.abs().max() + 1e-5)

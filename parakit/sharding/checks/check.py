"""`check`: is the sharded model the same model?"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh, ranks_were_listed
from parakit.geometry.text import format_count, format_ranks
from parakit.sharding.apply.shard import shard
from parakit.sharding.checks import randomness
from parakit.sharding.checks.distance import relative_error
from parakit.sharding.checks.judging import Judge
from parakit.sharding.checks.reference import Reference
from parakit.sharding.checks.report import CheckReport, Comparison
from parakit.sharding.checks.tolerances import epsilon, is_coarse, precision_of
from parakit.sharding.checks.tracing import (
    LOSS,
    Key,
    LossFunction,
    Trace,
    parameter_values,
    step_results,
    trace_step,
)
from parakit.sharding.parallel.buffers import keeping_buffers
from parakit.sharding.plan.applied import plan_of
from parakit.sharding.plan.batches import count_rows
from parakit.sharding.sharding_plan import ShardingPlan
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import check_fits, default_device, gather_values, group_of
from parakit.tensors.nested import apply_to_tensors, tensors_in

__all__ = ["CheckReport", "check"]

Sharding = ShardingPlan | Callable[[nn.Module], nn.Module | None]
Share = Callable[[Any], Any] | None

_AGREES = "It was checked in float32 too, and agrees there."


def check(
    model: nn.Module,
    plan: Sharding,
    batch: Any,
    loss_fn: LossFunction = None,
    *,
    share: Callable[[Any], Any] | None = None,
    upcast: bool = True,
) -> CheckReport:
    """Runs one step of a plain model and of a sharded copy, and compares every output and gradient.

    Every rank calls this, with the plain model, which is left as it was, and the same global batch. `batch`
    and `loss_fn` are as for `forward_backward`. Dropout is turned off in both models. Each tensor's tolerance
    is measured: it follows from how far the tensor moves when the plain model's weights are rounded anew.

    Args:
        plan: A ShardingPlan, or a function that shards a model by hand, in place or by returning a wrapper.
        share: For such a function, another that returns this rank's rows of the batch. Without it, every
            rank gets all rows.
        upcast: Whether a step in 16 bits is checked in float32 as well, where small faults stand out.

    >>> def checked():
    ...     model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 4))
    ...     plan = pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")})
    ...     return pk.check(model, plan, torch.ones(5, 4), lambda output, batch: output.square().mean())
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(checked)[0]
    The sharded model is the same in float32 on 2 ranks: 4 outputs, the loss and 4 gradients agree.
    """
    ranks = _Ranks.of(plan)
    with ranks.together():
        _check_arguments(model, plan, share)
    _require_same_batch(batch, ranks)
    notes = []
    if upcast and (coarse := _coarse_dtype(model, plan)):
        try:
            fine = _check_in_float32(model, plan, batch, loss_fn, share, ranks)
        except RuntimeError as error:  # Some kernels take only 16 bits.
            notes.append(f"It does not run in float32: {error}")
        else:
            if fine.dtype == "float32" and not fine.ok:
                return replace(fine, notes=(*fine.notes, f"It was upcast from {coarse}, to place the fault."))
            if fine.dtype == "float32":
                notes.append(_AGREES)
    report = _check_once(model, plan, batch, loss_fn, share, ranks)
    if report.ok and is_coarse(getattr(torch, report.dtype)) and _AGREES not in notes:
        notes.append(f"Faults as small as {report.dtype}'s rounding are hidden. Check in float32 for those.")
    return replace(report, notes=(*report.notes, *notes))


def _coarse_dtype(model: nn.Module, plan: Sharding) -> str | None:
    """The 16-bit dtype that a step is known to use, if any."""
    dtypes: list[torch.dtype | None] = [param.dtype for param in model.parameters()]
    if isinstance(plan, ShardingPlan):
        dtypes += [plan.param_dtype, plan.reduce_dtype]
    if torch.is_autocast_enabled(default_device().type):
        dtypes.append(torch.get_autocast_dtype(default_device().type))
    return next((str(dtype).removeprefix("torch.") for dtype in dtypes if is_coarse(dtype)), None)


def _check_in_float32(
    model: nn.Module, plan: Sharding, batch: Any, loss_fn: LossFunction, share: Share, ranks: _Ranks
) -> CheckReport:
    if isinstance(plan, ShardingPlan):
        plan = replace(plan, param_dtype=None, reduce_dtype=None)
    batch = apply_to_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, batch)
    with torch.autocast(default_device().type, enabled=False):
        return _check_once(copy.deepcopy(model).float(), plan, batch, loss_fn, share, ranks)


@dataclass
class _Ranks:
    """Those that check together."""

    numbers: list[int]
    group: dist.ProcessGroup

    @classmethod
    def of(cls, plan: object) -> _Ranks:
        check_fits(Mesh(rank=1))
        numbers = list(range(dist.get_world_size()))
        if isinstance(plan, ShardingPlan) and ranks_were_listed(plan.mesh):
            check_fits(plan.mesh)
            numbers = sorted(plan.mesh.ranks)
        return cls(numbers, group_of(numbers))

    def gather(self, value: Any) -> dict[int, Any]:
        return dict(zip(self.numbers, gather_values(value, self.group), strict=True))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around work that each rank does alone: an error on one is raised on all."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        if failed := {rank: text for rank, text in self.gather(None).items() if text}:
            raise ShardingError(f"The check failed on {format_ranks(failed)}: {next(iter(failed.values()))}")


def _check_arguments(model: nn.Module, plan: Sharding, share: object) -> None:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"check takes a torch.nn.Module first, not a {type(model).__name__}.")
    if not isinstance(plan, ShardingPlan) and (not callable(plan) or isinstance(plan, nn.Module)):
        raise ShardingError(
            "check takes a pk.ShardingPlan, or a function that shards a model, not a "
            f"{type(plan).__name__}. For a mesh, pass pk.auto_plan(model, mesh)."
        )
    if share is not None and (isinstance(plan, ShardingPlan) or not callable(share)):
        raise ShardingError(
            "`share` is a function from the global batch to this rank's rows, for a model that is sharded by "
            "hand. A plan has its own."
        )
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(plan_of, model.modules())) or any(map(is_distributed, tensors)):
        raise ShardingError(
            "This model is sharded already. check needs the plain one, and shards a copy itself: call it "
            "before pk.shard, or build the model again."
        )
    if any(tensor.is_meta for tensor in tensors):
        raise ShardingError(
            "This model is on the meta device, and check needs its values. If it is too large for one rank, "
            "check the same plan on one with fewer layers."
        )
    if not any(param.requires_grad for param in model.parameters()):
        raise ShardingError("No parameter of this model requires a gradient. Call model.requires_grad_().")


def _require_same_batch(batch: Any, ranks: _Ranks) -> None:
    def digest(tensor: Tensor) -> int:
        data = tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8)
        return xxhash.xxh3_64_intdigest(data.numpy().data)

    digests = ranks.gather([(tuple(tensor.shape), digest(tensor)) for tensor in tensors_in(batch)])
    if others := [rank for rank, theirs in digests.items() if theirs != digests[ranks.numbers[0]]]:
        raise ShardingError(
            f"The batch on {format_ranks(others)} is not that on rank {ranks.numbers[0]}. Pass the same "
            "global batch on every rank, from a seeded generator if it is random: check gives each its rows."
        )


def _check_once(
    model: nn.Module, plan: Sharding, batch: Any, loss_fn: LossFunction, share: Share, ranks: _Ranks
) -> CheckReport:
    reference = Reference(_lowest_ranks_copy(model, ranks), loss_fn)
    with ranks.together():
        whole = reference.settle(batch)
    drawing = whole.drawing
    # A copy of a copy, as the reference runs: each can change the order of a set that the model loops over.
    model = reference.silence(copy.deepcopy(copy.deepcopy(model)))
    sharded, rows, applied = _sharded_step(model, plan, batch, loss_fn, share, ranks, whole)
    del model
    is_split = count_rows(rows) != count_rows(batch)
    dtype = max(ranks.gather(sharded.coarsest_dtype()).values(), key=lambda dtype: torch.finfo(dtype).eps)

    with ranks.together():
        if epsilon(dtype) > epsilon(whole.coarsest_dtype()):
            reference.cast = dtype
            whole = reference.run(batch)
        own = reference.run(rows) if is_split else whole
        if is_split:  # Only the global batch's gradients are compared.
            own.values = {key: value for key, value in own.values.items() if key.kind != "gradient"}
        whole.values.update(parameter_values(reference.model, "parameter"))
        reduce_dtype = (applied and applied.reduce_dtype) or dtype
        judge = Judge(sharded, whole, own, len(ranks.numbers), dtype, reduce_dtype)
        precision = precision_of(dtype)
        draws: list[Callable[[Any, Trace], dict[Key, float]]] = [
            partial(reference.noise, size=precision.nudge, draw=n) for n in range(precision.most_draws)
        ]
        for measure in (*draws, reference.backward_noise):
            noise = measure(batch, whole)
            judge.add_noise(noise, measure(rows, own) if is_split else noise)
            found = judge.comparisons()
            if all(row.verdict != "differs" for row in found.values()):
                break
        else:
            _refuse_randomness(reference, batch, whole, drawing)
    comparisons = _merged(ranks.gather(dict.fromkeys(judge.order) | found))
    notes = _notes(comparisons, reference, whole)
    if applied is None and share is None and len(ranks.numbers) > 1:
        notes.append("Every rank got all rows. To check data parallelism too, pass `share`.")
    return CheckReport(comparisons, str(dtype).removeprefix("torch."), len(ranks.numbers), tuple(notes))


def _lowest_ranks_copy(model: nn.Module, ranks: _Ranks) -> nn.Module:
    """The model with the values that `shard` starts from, however the ranks were seeded."""
    shapes = ranks.gather([(t.shape, t.dtype) for t in itertools.chain(model.parameters(), model.buffers())])
    if others := [rank for rank, theirs in shapes.items() if theirs != shapes[ranks.numbers[0]]]:
        raise ShardingError(
            f"The model on {format_ranks(others)} has other tensors than that on rank {ranks.numbers[0]}. "
            "Build the same on every rank."
        )
    model = copy.deepcopy(model)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        values = tensor.detach().to(default_device()).contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), ranks.numbers[0], ranks.group)
        tensor.data = values.cpu()
    return model


def _sharded_step(
    model: nn.Module,
    plan: Sharding,
    batch: Any,
    loss_fn: LossFunction,
    share: Share,
    ranks: _Ranks,
    plain: Trace,
) -> tuple[Trace, Any, ShardingPlan | None]:
    """The step, this rank's rows, and the plan if there is one."""
    model.to(default_device())
    with randomness.seeded(0):
        result = shard(model, plan) if isinstance(plan, ShardingPlan) else plan(model)
    called = result if isinstance(result, nn.Module) else model
    named = model if model in set(called.modules()) else called
    applied = plan_of(named)
    with ranks.together():
        rows = share(batch) if share else applied.share(batch) if applied else batch
        if not count_rows(rows):
            raise ShardingError("The batch has too few rows: check needs at least one for every rank.")
    start = parameter_values(named, "parameter")
    in_parts = {}
    if applied and applied.microbatch_count > 1:
        # Outputs can be compared only for all rows at once, so the plan's own step is a second one.
        with keeping_buffers(called):
            in_parts = step_results(called, rows, loss_fn, named)
        called.zero_grad()
    trace = trace_step(called, rows, loss_fn, named=named, plain=plain)
    trace.values.update(start | in_parts)
    if share and not applied:
        trace.values[LOSS] = torch.stack(list(ranks.gather(trace.values[LOSS]).values())).mean()
    return trace, rows, applied


def _refuse_randomness(reference: Reference, batch: Any, whole: Trace, drawing: list[str]) -> None:
    if drawing and relative_error(reference.run(batch, seed=1).values[LOSS], whole.values[LOSS]):
        module = repr(drawing[0]) if drawing[0] else "its forward"
        raise ShardingError(
            f"Cannot check this model: {module} draws random numbers in evaluation mode too, and ranks draw "
            "other ones than one process. Turn that off for the check, or pass the noise in the batch."
        )


def _merged(by_rank: dict[int, dict[Key, Comparison | None]]) -> tuple[Comparison, ...]:
    """Each tensor on its worst rank. One that only some ranks have keeps its place in their order."""
    order: list[Key] = []
    seen: dict[Key, dict[int, Comparison]] = {}
    for rank, rows in by_rank.items():
        previous = None
        for key, row in rows.items():
            if key not in seen:
                is_next = not order or order[-1] == previous
                order.insert(len(order) if is_next else order.index(previous) + 1 if previous else 0, key)
            seen.setdefault(key, {}).update({} if row is None else {rank: row})
            previous = key
    severity = {"not compared": 0, "same": 1, "differs": 2}
    merged = []
    for key in filter(seen.get, order):
        worst = max(seen[key].values(), key=lambda row: (severity[row.verdict], row.excess))
        merged.append(
            worst._replace(ranks=tuple(r for r, row in seen[key].items() if row.verdict == "differs"))
        )
    return tuple(merged)


def _notes(comparisons: tuple[Comparison, ...], reference: Reference, whole: Trace) -> list[str]:
    gradients = [row for row in comparisons if row.kind == "gradient"]
    skipped = [row.tensor for row in gradients if row.verdict == "not compared"]
    zero = [row.tensor for row in gradients if not whole.values[Key("gradient", row.tensor)].any()]
    if len(skipped) == len(gradients):
        raise ShardingError(
            "No parameter of the sharded model can be matched with the plain model's. Keep their names, and "
            "make split ones DTensors or chunks of the plain ones."
        )
    notes = []
    if reference.silenced:
        notes.append(f"Dropout was turned off in {format_count(len(reference.silenced), 'module')}.")
    if skipped:
        notes.append(
            f"{format_count(len(skipped), 'gradient')} could not be compared, such as {skipped[0]!r}."
        )
    if zero:
        notes.append(f"This batch leaves {format_count(len(zero), 'gradient')} at zero, such as {zero[0]!r}.")
    return notes

"""A forward and backward pass whose result does not depend on the mesh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ShardingError
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.sharding.parallel.expert.load import note_counts
from parakit.sharding.parallel.expert.means import StepMeans
from parakit.sharding.parallel.expert.surveys import with_global_means
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.parallel.pipeline.runner import Runner, Unchanged, own_copy, runner_of
from parakit.sharding.plan.batches import count_rows
from parakit.sharding.stale import trained_parameter
from parakit.sharding.training.losses import LossFn
from parakit.sharding.training.parts import Outcome, Part, Peers, Weighing, parts_of, peers_of
from parakit.tensors.compat import fsdp
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.nested import apply_to_tensors


def forward_backward(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    microbatches: int | None = None,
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
        microbatches: Runs the rows in this many parts, one after another or through a pipeline. By default,
            in as many as the plan says.
        reduce_once: Whether gradients are reduced only after the last part. Until then FSDP holds them whole,
            and under a pipeline the stage's parameters too. The plan can turn it off as well.
        grad_scaler: Scales the gradients, and not the loss that is returned.
        return_count: Also returns the global count of rows or labels, by which to weigh several losses.

    >>> model = torch.nn.Linear(1, 1)
    >>> loss = pk.forward_backward(model, torch.ones(4, 1), lambda y, _: y.mean(), microbatches=2)
    >>> model.bias.grad
    tensor([1.])
    """
    if not isinstance(model, nn.Module):
        raise ShardingError(f"forward_backward takes a model and then a batch, not a {type(model).__name__}.")
    if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
        raise ShardingError(f"`microbatches` is a number of parts, such as 4, not {microbatches!r}.")
    plans = [plan for module in model.modules() if (plan := plan_of(module)) is not None]
    reduce_once = reduce_once and all(plan.reduce_once for plan in plans)
    count = microbatches or max((plan.microbatch_count for plan in plans), default=1)
    peers, runner = peers_of(model), _pipeline_of(model)
    parts = parts_of(batch, count, peers)
    passes = _Passes(model, batch, loss_fn, peers, StepMeans(peers.group, len(parts)), grad_scaler, runner)
    with ExitStack() as stack:
        is_apart = torch.is_grad_enabled() and (len(parts) > 1 or runner is not None)
        params = stack.enter_context(_gradients_apart(model)) if is_apart else []
        run = partial(passes.in_turn if runner is None else passes.in_stages, reduce_once=reduce_once)
        outcome = with_global_means(model, parts, passes.means, params, run, passes.counts)
        if outcome.correction is not None:
            _scale_gradients(params, outcome.correction)
    return (outcome.loss, outcome.total) if return_count else outcome.loss


def _pipeline_of(model: nn.Module) -> Runner | None:
    runners = [runner for module in model.modules() if (runner := runner_of(module)) is not None]
    wrapped = [child for name, child in model.named_children() if name in fsdp.WRAPPER_NAMES]
    if runners and runners[0].model not in (model, *wrapped):
        raise ShardingError(
            f"This {type(model).__name__} contains a pipeline, but is none itself. Shard the whole model, "
            "with any adapter already in it, and pass that."
        )
    return next(iter(runners), None)


class _Weighing(Weighing):
    """A pipeline calls it for each microbatch."""

    def __call__(self, microbatch: int) -> Tensor | None:
        batch = self.parts[microbatch].batch
        with Unchanged(batch):
            return self.weighted_loss(microbatch, own_copy(batch))


@dataclass
class _Passes:
    """Runs all parts of a step. A step may do that more than once, and the last time counts."""

    model: nn.Module
    batch: Any
    loss_fn: LossFn | None
    peers: Peers
    means: StepMeans
    scaler: torch.amp.GradScaler | None
    runner: Runner | None

    def __post_init__(self) -> None:
        self._forget_tokens = note_counts(self.model)

    def in_turn(self, parts: list[Part], reduce_once: bool) -> Outcome:
        model, weighing = self.model, self._start(parts, self.model, self.loss_fn)
        defers = torch.is_grad_enabled() and reduce_once
        device = next((param.device for param in model.parameters()), None)
        for index, part in enumerate(parts):
            with _deferred(model) if defers and index < len(parts) - 1 else nullcontext():
                batch = apply_to_tensors(lambda x: x.to(device, non_blocking=x.is_cpu), part.batch)
                if (loss := weighing.weighted_loss(index, batch)) is not None:
                    loss.backward()
        for reducer in Reducer.within(model) if len(parts) > 1 else ():
            reducer.flush()
        return weighing.result()

    def in_stages(self, parts: list[Part], reduce_once: bool) -> Outcome:
        runner = self.runner
        assert runner is not None
        start = partial(self._start, parts, runner.model, self.loss_fn and runner.watched(self.loss_fn))
        rows = [count_rows(part.batch) for part in parts]
        outcome = runner.run(self.batch, rows, start, reduce_once=reduce_once)
        if len(parts) > 1:
            self.means.has_guessed = any(runner.wire.gather(self.means.has_guessed))
        return outcome

    def counts(self) -> list[float]:
        """Those of each part of the last pass."""
        counts = self._weighing.counts()
        return counts if self.runner is None else max(self.runner.wire.gather(counts), key=len)

    def _start(self, parts: list[Part], model: nn.Module, loss_fn: LossFn | None) -> _Weighing:
        self._forget_tokens()
        self.means.start_pass()
        self._weighing = _Weighing(model, parts, loss_fn, self.peers, self.scaler, self.means)
        return self._weighing


def _scale_gradients(params: list[Tensor], factor: Tensor) -> None:
    for param in params:
        if param.grad is not None and (grad := local_tensor(param.grad)).numel():
            grad.mul_(factor)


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

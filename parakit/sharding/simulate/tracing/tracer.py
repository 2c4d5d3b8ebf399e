"""Shards a model on one fake rank of each class, and traces its second step."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from parakit.sharding.apply.shard import install
from parakit.sharding.parallel import lockstep
from parakit.sharding.plan.batches import count_rows, share_of, take_rows
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolution import resolve
from parakit.sharding.plan.resolved import Placed
from parakit.sharding.simulate.job import Step, unpack
from parakit.sharding.simulate.trace import Device, RankTrace, Trace
from parakit.sharding.simulate.tracing import spans
from parakit.sharding.simulate.tracing.blocks import Run, SkippedBlock, find_runs, owners_in, skip_blocks
from parakit.sharding.simulate.tracing.exchanges import Exchanges
from parakit.sharding.simulate.tracing.gpu import gpu_kernels
from parakit.sharding.simulate.tracing.journal import Journal, Owner
from parakit.sharding.simulate.tracing.kernels import Kernels
from parakit.sharding.simulate.tracing.ranks import count_tokens, filled, lacks_ids, ragged_rows, rank_classes
from parakit.sharding.training.step import forward_backward
from parakit.tensors.compat import fakes
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.dtensor import local_part
from parakit.tensors.groups import device_mesh
from parakit.tensors.nested import tensors_in

_NO_PADDING = "The batch is on the meta device, so its rows are taken to be neither padded nor packed."
_GPU = "The kernels are those that torch would choose on a GPU, without torch.compile."


class Tracer:
    """`has_begun` says whether the latest trace got as far as a step."""

    def __init__(self, step: bytes, batch: bytes) -> None:
        self._step, self._packed_batch = step, batch
        self._journal = Journal()
        self._kernels = Kernels(self._journal)
        self._plain: tuple[nn.Module, Any] | None = None
        self.has_begun = False

    def trace(self, packed_plan: bytes, device: Device, shortcuts: bool) -> Trace:
        self.has_begun = False
        self._kernels.assumptions.clear()
        model, batch = self._plain = self._plain or (unpack(self._step).model, unpack(self._packed_batch))
        plan = unpack(packed_plan)
        resolved = resolve(model, plan)
        positions = rank_classes(resolved, batch)
        runs = find_runs(resolved) if shortcuts else []
        self.has_begun = True
        traced = [
            [self._rank(plan, device, ranks, batch, runs, shortcuts) for ranks in each] for each in positions
        ]
        assumptions = [_GPU] * (device == "cuda") + [_NO_PADDING] * lacks_ids(batch)
        return Trace(
            plan.mesh,
            device,
            tuple(classes[0] for classes in traced),
            count_rows(batch),
            count_tokens(batch),
            (*assumptions, *sorted(self._kernels.assumptions)),
            tuple(other for classes in traced for other in classes[1:]),
        )

    def _rank(
        self,
        plan: PlanOptions,
        device: Device,
        ranks: tuple[int, ...],
        batch: Any,
        runs: list[Run],
        shortcuts: bool,
    ) -> RankTrace:
        """With all shortcuts that hold. If the model cannot run at all, the last attempt raises."""
        rows = share_of(batch, plan.mesh, plan.batch_axes, ranks[0])
        count, ragged = plan.microbatch_count, ragged_rows(rows)
        is_even = count_rows(rows) % count == 0 and ragged.all() == ragged.any()
        samples = shortcuts and is_even and count > spans.SAMPLED_MICROBATCHES
        attempts = dict.fromkeys([(tuple(runs), samples), ((), samples), ((), False)])
        for attempt in list(attempts)[:-1]:
            with suppress(Exception):
                return self._attempt(plan, device, ranks, rows, *attempt)
        return self._attempt(plan, device, ranks, rows, (), False)

    def _attempt(
        self,
        plan: PlanOptions,
        device: Device,
        ranks: tuple[int, ...],
        rows: Any,
        runs: tuple[Run, ...],
        samples: bool,
    ) -> RankTrace:
        journal, count = self._journal, plan.microbatch_count
        if samples:
            plan = replace(plan, microbatches=spans.SAMPLED_MICROBATCHES)
        with self._as_rank(plan, device, ranks[0]):
            earlier = set(map(id, journal.buffers.values())), list(journal.buffers.values())
            step: Step = unpack(self._step, self._without_values)
            skip_blocks(step.model, list(runs))
            owners = owners_in(step.model)
            owners = {
                module: owner for module, owner in owners.items() if not isinstance(module, SkippedBlock)
            }
            resolved = resolve(step.model, plan)
            device_mesh(plan.mesh)
            install(resolved, {placed: self._piece(placed) for placed in resolved.placed}, [])
            rows = filled(rows, self._without_values)
            self._label(tensors_in(rows), "activations", Owner())
            if samples:
                rows = take_rows(rows, slice(count_rows(rows) // count * spans.SAMPLED_MICROBATCHES))
            trained = [param for param in step.model.parameters() if param.requires_grad]
            optimizer = step.optimizer(trained) if step.optimizer else None
            with journal.following(step.model, owners):
                self._train(step, rows, plan, optimizer, owners)  # It makes the optimizer's state.
                gc.collect()
                held = [
                    (buffer, buffer.size)
                    for buffer in journal.buffers.values()
                    if id(buffer) not in earlier[0]
                ]
                self._train(step, rows, plan, optimizer, owners)
            traced = spans.spans_of(journal, runs)
            traced = spans.with_microbatches(traced, count) if samples else traced
            return RankTrace(ranks, spans.held_of(held, runs), tuple(traced))

    def _train(
        self,
        step: Step,
        rows: Any,
        plan: PlanOptions,
        optimizer: torch.optim.Optimizer | None,
        owners: dict[nn.Module, Owner],
    ) -> None:
        journal = self._journal
        journal.start()
        with torch.autocast("cpu", step.autocast, enabled=step.autocast is not None):
            forward_backward(step.model, rows, step.loss_fn, microbatches=plan.microbatch_count)
        self._label_state(optimizer, owners)
        if optimizer is not None:
            journal.go_to("optimizer")
            optimizer.step()
            self._label_state(optimizer, owners)
        journal.go_to("other")
        step.model.zero_grad()

    def _label_state(self, optimizer: torch.optim.Optimizer | None, owners: dict[nn.Module, Owner]) -> None:
        for module, owner in owners.items():
            self._label(list(module.buffers(recurse=False)), "parameters", owner)
            for param in module.parameters(recurse=False):
                self._label([param], "parameters", owner)
                self._label([] if param.grad is None else [param.grad], "gradients", None)
                state = optimizer.state.get(param, {}) if optimizer else {}
                self._label(
                    [value for value in state.values() if isinstance(value, Tensor)], "optimizer", owner
                )

    def _label(self, tensors: list[Tensor], category: str, owner: Owner | None) -> None:
        for buffer in self._kernels.buffers_of([local_tensor(x) for x in tensors if not x.is_sparse]):
            buffer.category, buffer.owner = category, owner or buffer.owner

    def _without_values(self, like: Tensor) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, requires_grad=like.requires_grad)
        self._kernels.forget([tensor])
        return tensor

    def _piece(self, placed: Placed) -> Tensor:
        piece = local_part(placed.tensor, placed.layout)
        return self._without_values(piece) if piece.is_meta else piece

    @contextmanager
    def _as_rank(self, plan: PlanOptions, device: Device, rank: int) -> Iterator[None]:
        gc.collect()
        self._journal.start()
        torch.manual_seed(0)
        exchanges = self._kernels.collectives = Exchanges(self._kernels, plan.mesh)
        with ExitStack() as stack:
            stack.enter_context(fakes.fake_world(rank, plan.mesh.world_size))
            if device == "cuda":
                stack.enter_context(gpu_kernels())
                stack.enter_context(exchanges.with_streams())
            stack.enter_context(self._with_equal_inputs())
            stack.enter_context(self._kernels.in_place_of_torchs())
            yield

    def _with_equal_inputs(self) -> Any:
        """The ranks that share an input compare sums of it, which are not known for a large one of floats."""
        sums = lockstep._sums
        lockstep._weights.cache_clear()

        def known_sums(tensor: Tensor, seed: int) -> Tensor:
            result = sums(tensor, seed)
            for buffer in self._kernels.buffers_of([result]):
                buffer.is_known = True
            return result

        return patch.object(lockstep, "_sums", known_sums)

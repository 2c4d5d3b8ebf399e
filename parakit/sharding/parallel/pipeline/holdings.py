"""A rank's share of a pipeline's tensors.

Between steps each is a DTensor on the ranks of its stages, so that optimizers, clipping and checkpoints see
the same model on every rank. One that the rest of the plan leaves whole is a plain tensor during a step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.geometry.spec import TensorSpec
from parakit.sharding.parallel.marks import note_stage_mesh
from parakit.sharding.parallel.pipeline.tape import Away
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.stale import mark_replaced
from parakit.tensors.compat.dtensor import local_tensor, with_piece
from parakit.tensors.compat.pipelines import is_stored
from parakit.tensors.dtensor import from_local
from parakit.tensors.groups import current_rank, default_device, process_group


def install_absent(whole: Resolved, own: Resolved) -> None:
    """Puts DTensors with nothing local in the places of other stages' tensors."""
    held = {placed.name for placed in own.placed}
    for placed in whole.placed:
        if placed.name not in held:
            placed.install(
                _stored(
                    placed, placed.tensor, torch.empty(0, dtype=placed.tensor.dtype, device=default_device())
                )
            )
            if placed.is_parameter:
                mark_replaced(placed.tensor, placed.name)


def _stored(placed: Placed, like: Tensor, local: Tensor) -> Tensor:
    stored: Tensor = from_local(local.detach(), TensorSpec(like.shape, like.dtype, placed.layout))
    stored = nn.Parameter(stored, like.requires_grad) if placed.is_parameter else stored
    if placed.is_parameter:
        vars(stored).update(
            {name: value for name, value in vars(like).items() if not name.startswith("_parakit")}
            | vars(stored)
        )
    return stored


class Holdings:
    """Made once the tensors of this rank's stages are in their places, as the rest of the plan has them."""

    def __init__(self, whole: Resolved, own: Resolved) -> None:
        plan, held = whole.plan, {placed.name for placed in own.placed}
        assert plan.pipeline is not None
        self._whole, self._axis = whole, plan.pipeline.axis
        self.parameters = [placed for placed in whole.placed if placed.is_parameter]
        self._held = [placed for placed in whole.placed if placed.name in held]
        self._absent = [placed for placed in whole.placed if placed.name not in held]
        self._buffers = [p for p in self._held if not p.is_parameter and is_stored(*p.owners[0])]
        self._tied = {
            placed: process_group(placed.layout.mesh, self._axis)
            for placed in self._held
            if placed.is_parameter
            and placed.layout.mesh.axis_size(self._axis) > 1
            and current_rank() in placed.layout.mesh
        }
        for mesh in {placed.layout.mesh for placed in whole.placed}:
            note_stage_mesh(mesh, plan.mesh)
        self._plain: dict[Placed, Tensor] = {}
        for placed in (*(each for each in self._held if each.is_parameter), *self._buffers):
            if not isinstance(tensor := placed.current(), DTensor):
                self._plain[placed] = tensor
            elif placed in self._tied:
                placed.install(_stored(placed, tensor, local_tensor(tensor)))
        self._last_stages = _last_stages(whole)

    def put_away(self) -> None:
        """Ends the set-up."""
        self._memory: dict[Placed, Tensor] = {}
        for placed, plain in self._plain.items():
            placed.install(_stored(placed, plain, plain))
            self._memory[placed] = local_tensor(placed.current())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Afterwards the gradients, which must have been None, are on the DTensors."""
        stored = {placed: placed.current() for placed in (*self._plain, *self._absent)}
        try:
            for placed in self._plain:
                placed.install(self._plain_for(placed, stored[placed]))
            yield
        finally:
            for placed, tensor in stored.items():
                plain, now = self._plain.get(placed), placed.current()
                if plain is not None and plain.grad is not None:
                    tensor.grad = (
                        with_piece(tensor, plain.grad) if isinstance(tensor, DTensor) else plain.grad
                    )
                    plain.grad = None
                if now is not tensor:
                    is_assigned = plain is not None and now is not plain and not placed.is_parameter
                    placed.install(_stored(placed, now, now) if is_assigned else tensor)

    def _plain_for(self, placed: Placed, stored: Tensor) -> Tensor:
        plain, local = self._plain[placed], local_tensor(stored)
        if local is not self._memory[placed]:  # The model was converted, or loaded with assign=True.
            self._memory[placed] = local
            plain.data = local.detach()
        return plain.requires_grad_(stored.requires_grad)

    def away(self) -> dict[int, Away]:
        plan, model = self._whole.plan, self._whole.model
        found = {}
        for placed in self._absent:
            tensor = placed.current()
            is_cast = plan.param_dtype is not None and placed.unit is model and tensor.is_floating_point()
            dtype = plan.param_dtype if is_cast and plan.param_dtype else tensor.dtype
            found[id(tensor)] = Away(placed.name, self._last_stages[placed], dtype)
        return found

    def buffer_ids(self) -> set[int]:
        """Of the held buffers that other ranks lack."""
        return {
            id(p.current())
            for p in self._held
            if not p.is_parameter and (p in self._plain or p.layout.mesh != self._whole.plan.mesh)
        }

    def copy_buffers(self) -> list[Tensor]:
        return [local_tensor(placed.current()).detach().clone() for placed in self._buffers]

    @torch.no_grad()
    def restore_buffers(self, copies: list[Tensor]) -> None:
        for placed, values in zip(self._buffers, copies, strict=True):
            local_tensor(placed.current()).copy_(values)

    def gradient_kinds(self) -> dict[int, bool]:
        """For each parameter that has a gradient here, by its number, whether that is sparse."""
        grads = (placed.current().grad for placed in self.parameters)
        return {index: local_tensor(grad).is_sparse for index, grad in enumerate(grads) if grad is not None}

    def drop_gradients(self) -> None:
        for placed in self.parameters:
            placed.current().grad = None

    @torch.no_grad()
    def complete_gradients(self, kinds: Mapping[int, bool]) -> None:
        """Sums those of tied parameters over their stages. Those of other stages get empty ones, so that an
        optimizer counts their steps on every rank.
        """
        works = []
        for index, is_sparse in sorted(kinds.items()):
            param = (placed := self.parameters[index]).current()
            if placed in self._tied:
                local = (
                    torch.zeros_like(local_tensor(param)) if param.grad is None else local_tensor(param.grad)
                )
                param.grad = with_piece(param, local := local.to_dense().contiguous())
                works.append(
                    dist.all_reduce(local, group=self._tied[placed], async_op=True) if local.numel() else None
                )
            elif param.grad is None:
                empty = torch.zeros_like(local_tensor(param))
                param.grad = with_piece(param, empty.to_sparse(1) if is_sparse else empty)
        for work in filter(None, works):
            work.wait()


def _last_stages(whole: Resolved) -> dict[Placed, int]:
    modules = {name: module for module, name in whole.names.items()}
    by_place: dict[tuple[nn.Module, str | None], int] = {}
    for index, stage in enumerate(whole.rules.stages):
        for name in (*stage.blocks, *stage.others):
            if name in modules:
                by_place.update(dict.fromkeys(((inner, None) for inner in modules[name].modules()), index))
            else:
                by_place[modules[name.rpartition(".")[0]], name.rpartition(".")[2]] = index
    return {
        placed: max(by_place.get((module, key), 0) for module, name in placed.owners for key in (None, name))
        for placed in whole.placed
    }

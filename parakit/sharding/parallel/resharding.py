"""Makes a parameter whole while its module runs, and puts a module's output in a layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.spec import TensorSpec
from parakit.sharding.parallel.activations import edges
from parakit.sharding.parallel.activations.layouts import Cut, Peers
from parakit.sharding.parallel.activations.tensor import SplitTensor, layout_along
from parakit.sharding.parallel.collectives import Axis, chunk_sizes
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.parallel.wrapping import wrap_forward
from parakit.sharding.plan.reductions import layer_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.rules import LayerRule
from parakit.sharding.plan.units import has_forward, module_paths
from parakit.tensors.dtensor import from_local, reshard_unchecked
from parakit.tensors.groups import current_rank, process_group
from parakit.tensors.nested import apply_to_tensors


def gather_for_use(resolved: Resolved, uses: list[tuple[tuple[nn.Module, str], Placed]]) -> None:
    """Has each of these modules see a split parameter of its own whole during its forward."""
    callers: dict[nn.Module, list[nn.Module]] = {}
    for path in module_paths(resolved.model) if uses else ():
        callers.setdefault(path[-1], []).append(next(filter(has_forward, reversed(path)), path[-1]))
    for (owner, attribute), placed in uses:
        for caller in callers[owner]:
            wrap_forward(caller, partial(_gathering(resolved, placed), owner, attribute))


def _gathering(resolved: Resolved, placed: Placed) -> Callable[..., Any]:
    plan, scale = resolved.plan, layer_scale(resolved, placed)
    cuts = [
        (Axis(plan.mesh, name), name, dim, sizes)
        for name, dim, sizes in _cuts(placed.split, placed.spec.shape)
    ]

    def with_whole(
        owner: nn.Module, attribute: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if attribute in vars(owner):
            return forward(*args, **kwargs)
        whole = working_piece(getattr(owner, attribute), scale, plan.param_dtype)
        for axis, name, dim, sizes in reversed(cuts):
            whole = (axis.gather if name in (*plan.batch_axes, plan.context) else axis.join)(
                whole, dim, sizes
            )
        try:
            vars(owner)[attribute] = whole  # This hides the parameter, which stays registered.
            return forward(*args, **kwargs)
        finally:
            vars(owner).pop(attribute, None)

    return with_whole


class OutputLayout:
    """Wraps a module's forward. Its whole output is the ranks' outputs along dim 0, over the batch axes."""

    def __init__(self, rule: LayerRule, batch: tuple[str, ...], grad_reduce: str) -> None:
        assert rule.output is not None
        self._name, self._layout, self._is_local = rule.name, rule.output, rule.is_output_local
        self._batch, self._grad_reduce = batch, grad_reduce

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return apply_to_tensors(self._reshard, forward(*args, **kwargs))

    @torch.compiler.disable
    def _reshard(self, x: Tensor) -> Tensor:
        layout, mesh, batch = self._layout, self._layout.mesh, self._batch
        if isinstance(x, DTensor):
            x = reshard_unchecked(x, layout)
            return x.to_local() if self._is_local else x
        if x.ndim < max(len(layout.dims), bool(batch)):
            raise ShardingError(
                f"Cannot put an output of {self._name!r} in {layout}: its shape is {tuple(x.shape)}. Name "
                "fewer dims, or a module that returns only tensors with the batch along dim 0."
            )
        shape, done = list(x.shape), set[str]()
        last = layout.dims[-1] if len(layout.dims) == x.ndim > bool(batch) else ()
        if (own := layout_along(x, SplitTensor)) is not None and len(last) == 1 and last[0] not in batch:
            peers = Peers.named(process_group(mesh, last).group_name)
            if own.peers == peers:
                x = edges.to_share(x, Cut.chunks(peers, x.ndim - 1, shape[-1:]))
                done.update(last)
        x = edges.whole(x)
        if batch:
            axis = Axis(mesh, batch)
            counts = self._row_counts(x, axis)
            shape[0] = sum(counts)
            group = next(ranks for ranks in mesh.groups(batch) if current_rank() in ranks)
            if layout.dims[:1] == (batch,) and counts == [layout.local_box(shape, r).sizes[0] for r in group]:
                done.update(batch)
            else:
                x = (axis.gather if self._is_local else axis.join)(x, 0, counts)
        for name, dim, sizes in _cuts(layout, tuple(shape)):
            axis = Axis(mesh, name)
            if name in done:
                continue
            is_own = self._is_local and name in batch
            x = x.split(sizes, dim)[axis.index].clone() if is_own else axis.split(x, dim, sizes)
        if self._is_local:
            return x
        whole = from_local(x, TensorSpec(shape, x.dtype, layout))
        if batch and self._grad_reduce == "mean" and whole.requires_grad:
            whole.register_hook(partial(_refuse_mean, self._name))
        return whole

    def _row_counts(self, x: Tensor, axis: Axis) -> list[int]:
        facts = torch.tensor([len(x), hash(x.shape[1:])], device=x.device)
        counts, rests = axis.stacked(facts).T.tolist()
        if len(set(rests)) > 1:
            raise ShardingError(
                f"Cannot join the ranks' outputs of {self._name!r}: this rank has {tuple(x.shape)}, and "
                "another differs from that beyond dim 0. Pad them to one shape."
            )
        return counts


def _refuse_mean(name: str, _: Tensor) -> NoReturn:
    """A loss on the whole must not be divided among the ranks, and one on each piece must. Their gradients
    look alike from here.
    """
    raise ShardingError(
        f"{repr(name) if name else 'The model'} returns a DTensor with the rows of all ranks, and "
        "grad_reduce='mean' cannot tell whether the loss is of all rows or of this rank's. Use "
        "grad_reduce='sum' for a loss on the whole DTensor, or local_outputs for a loss on each rank."
    )


def _cuts(layout: Layout, shape: tuple[int, ...]) -> Iterator[tuple[str, int, list[int]]]:
    """The cuts that lead from the whole tensor to this rank's box: axis, dim and the sizes of the pieces."""
    place = layout.mesh.coordinate(current_rank())
    for dim, axes in enumerate(layout.dims):
        size = shape[dim]
        for axis in axes:
            sizes = chunk_sizes(size, layout.mesh.axis_size(axis))
            yield axis, dim, sizes
            size = sizes[place[axis]]

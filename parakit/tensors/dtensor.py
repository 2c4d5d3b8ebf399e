"""Making DTensors from layouts, and moving them between layouts."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Mesh
from parakit.geometry.spec import TensorSpec
from parakit.tensors.compat.dtensor import is_sharded_tensor, local_tensor, make_dtensor
from parakit.tensors.describe import is_distributed, local_pieces, spec_of
from parakit.tensors.exchange import exchange
from parakit.tensors.groups import (
    check_fits,
    current_rank,
    default_device,
    device_mesh,
    disagreement,
    gather_values,
    group_of,
    require_same,
)
from parakit.tensors.placements import placements_of, require_regular


def distribute(
    tensor: torch.Tensor, layout: Layout, *, source: int | Literal["lowest"] | None = "lowest"
) -> DTensor:
    """Splits a whole tensor into a new DTensor, a leaf that shares no memory with it.

    Every rank of the mesh calls this. The values are those of one rank, `source`, so the others may pass
    a meta tensor. With `source=None` nothing is sent or compared, and each rank cuts its own copy: use
    it only where the copies are known to be equal.

    >>> def cut():
    ...     x = pk.distribute(torch.arange(5), pk.Layout(pk.Mesh(dp=2), "dp"))
    ...     return x.to_local().tolist()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(cut)
    [[0, 1, 2], [3, 4]]
    """
    require_regular(layout)
    mesh = layout.mesh
    check_fits(mesh)
    if is_distributed(tensor):
        raise ShardingError("This tensor is distributed already. To change its layout, use pk.reshard.")
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        kind = tensor.layout if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise ShardingError(f"distribute needs a dense torch.Tensor, not a {kind}.")
    if source == "lowest":
        source = min(mesh.ranks)
    if source is not None and source not in mesh:
        raise ShardingError(f"The source must be a rank of {mesh}, 'lowest' or None, not {source!r}.")
    if source is None or current_rank() not in mesh:
        spec = TensorSpec(tensor.shape, tensor.dtype, layout)
        result = from_local(local_part(tensor, layout), spec)
    else:
        result = _scatter(tensor, layout, source)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(result, tensor.requires_grad)  # type: ignore[return-value]
    result.requires_grad_(tensor.requires_grad)
    return result


def _scatter(tensor: torch.Tensor, layout: Layout, source: int) -> DTensor:
    ranks = sorted(layout.mesh.ranks)
    group = group_of(ranks)
    call = (tuple(tensor.shape), tensor.dtype, layout, source)
    require_same("the shape, dtype, layout and source to distribute", call, group)
    kinds = gather_values(tensor.device.type, group)
    kind = kinds[ranks.index(source)]
    if kind == "meta" and (others := [r for r, k in zip(ranks, kinds, strict=True) if k != "meta"]):
        raise ShardingError(
            f"Rank {source} is the source, but its tensor is on the meta device and has no values. "
            f"Pass source={others[0]}, a rank that has them."
        )
    spec = TensorSpec(tensor.shape, tensor.dtype, layout)
    result = _empty(spec, default_device() if kind == "cpu" else torch.device(kind))
    origin = Layout(Mesh(rank=1).with_ranks([source]))
    device = local_tensor(result).device
    exchange(spec.shape, origin, local_pieces(tensor), layout, local_pieces(result), device, tensor.dtype)
    return result


def reshard(tensor: torch.Tensor, layout: Layout) -> DTensor:
    """The same values in another layout, on any mesh and in any rank order. Gradients flow back.

    Every rank of either mesh calls this, with the same layout. A `Partial` tensor is reduced first.

    >>> def turn():
    ...     mesh = pk.Mesh(dp=2)
    ...     rows = pk.distribute(torch.arange(4).view(2, 2), pk.Layout(mesh, "dp"))
    ...     return pk.reshard(rows, pk.Layout(mesh, None, "dp")).to_local().tolist()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(turn)
    [[[0], [2]], [[1], [3]]]
    """
    require_regular(layout)
    check_fits(layout.mesh)
    if not is_distributed(tensor):
        raise ShardingError(
            f"reshard needs a DTensor, not a {type(tensor).__name__}. To split a whole tensor, use "
            "pk.distribute."
        )
    tensor = reduce_partial(tensor)
    source = spec_of(tensor)
    _require_same_move(source, layout)
    return reshard_unchecked(tensor, layout)


def _require_same_move(source: TensorSpec, layout: Layout) -> None:
    """Ranks that name different targets would wait in different groups, so the source's mesh leads."""
    what, call, rank = "the tensor to reshard and its new layout", (source, layout), current_rank()
    holders = sorted(source.layout.mesh.ranks)
    others, leader = sorted(set(layout.mesh.ranks).difference(holders)), holders[0]
    if rank in holders:
        require_same(what, call, group_of(holders))
    if not others or (rank not in holders and rank not in others):
        return
    verdict: list[Any] = [None]
    # Under NCCL alone there is no way for a CPU tensor that the other ranks need not join.
    device = torch.device("cpu") if "cpu:" in dist.get_backend_config() else default_device()
    if rank in others:
        dist.send_object_list([call], leader, device=device)
        dist.recv_object_list(verdict, leader, device=device)
    elif rank == leader:
        for other in others:
            theirs: list[Any] = [None]
            dist.recv_object_list(theirs, other, device=device)
            if theirs[0] != call:
                verdict = [disagreement(what, leader, call, other, theirs[0])]
        for other in others:
            dist.send_object_list(verdict, other, device=device)
    if rank in holders:
        verdict = gather_values(verdict[0], group_of(holders))
    if verdict[0] is not None:
        raise verdict[0]


def reshard_unchecked(tensor: torch.Tensor, layout: Layout) -> DTensor:
    """As `reshard`, where the ranks are known to agree. Only those that exchange values communicate."""
    if is_sharded_tensor(tensor):  # It takes no part in autograd.
        return _moved(tensor, layout)
    return _Reshard.apply(reduce_partial(tensor), layout)


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, layout: Layout) -> DTensor:
        ctx.mesh, ctx.placements = tensor.device_mesh, tensor.placements
        ctx.local_shape = local_tensor(tensor).shape
        return _moved(tensor, layout)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        local = local_tensor(grad).new_empty(ctx.local_shape)
        result = make_dtensor(local, ctx.mesh, ctx.placements, grad.shape)
        _fill(result, reduce_partial(grad))
        return result, None


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The whole value, as a plain tensor, on every rank of the tensor's mesh. Gradients flow back."""
    if not is_distributed(tensor):
        return tensor
    tensor = reduce_partial(tensor)
    return reshard_unchecked(tensor, Layout(spec_of(tensor).layout.mesh)).to_local()


def reduce_partial(tensor: torch.Tensor) -> Any:
    """The tensor with its pending reductions done. It communicates only if there are any."""
    if not isinstance(tensor, DTensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    return _Reduce.apply(tensor)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> DTensor:
        # On the local tensor alone: redistribute plans around strided shards, and gets uneven ones wrong.
        mesh, local = tensor.device_mesh, local_tensor(tensor).detach()
        pending = [placement if placement.is_partial() else Replicate() for placement in tensor.placements]
        done = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
        reduced = DTensor.from_local(local, mesh, pending)
        for dim, placement in enumerate(pending):
            if placement.is_partial():  # One axis at a time, or torch logs advice about flattening them.
                pending[dim] = Replicate()
                reduced = reduced.redistribute(placements=pending)
        return make_dtensor(local_tensor(reduced).contiguous(), mesh, done, tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> DTensor:
        return grad


def from_local(local: torch.Tensor, spec: TensorSpec, *, axes: Axes = None) -> DTensor:
    """The DTensor of which `local` is this rank's piece, on the whole mesh or its slice along `axes`.

    It does not communicate, and gradients flow back. A rank outside the mesh passes an empty tensor.
    """
    placements = placements_of(spec.layout, axes, partial=spec.partial)
    expected = _local_shape(spec.layout, spec.shape)
    if current_rank() not in spec.layout.mesh:
        placements = placements_of(spec.layout, partial=spec.partial)
    elif local.shape != expected:
        raise ShardingError(
            f"Rank {current_rank()} holds shape {expected} of {spec}, but passed {tuple(local.shape)}."
        )
    mesh = device_mesh(spec.layout.mesh, axes, device_type="cuda" if local.is_cuda else None)
    return make_dtensor(local, mesh, placements, spec.shape)


def local_part(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A contiguous copy of this rank's box of a whole tensor, outside autograd."""
    if current_rank() not in layout.mesh:
        return tensor.detach().new_empty(0)
    box = layout.local_box(tensor.shape, current_rank())
    return tensor.detach()[box.slices].clone(memory_format=torch.contiguous_format)


def _moved(tensor: Any, layout: Layout) -> DTensor:
    source = spec_of(tensor)
    device = default_device() if is_sharded_tensor(tensor) else local_tensor(tensor).device
    result = _empty(TensorSpec(source.shape, source.dtype, layout), device)
    _fill(result, tensor)
    return result


def _fill(target: DTensor, source: torch.Tensor) -> None:
    spec, device = spec_of(target), local_tensor(target).device
    held, wanted = local_pieces(source), local_pieces(target)
    exchange(spec.shape, spec_of(source).layout, held, spec.layout, wanted, device, target.dtype)


def _empty(spec: TensorSpec, device: torch.device) -> DTensor:
    shape = _local_shape(spec.layout, spec.shape)
    return from_local(torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device), spec)


def _local_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    return layout.local_box(shape, current_rank()).sizes if current_rank() in layout.mesh else (0,)

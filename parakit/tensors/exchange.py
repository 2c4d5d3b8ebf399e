"""Moves boxes between ranks, from one layout to another, in one collective."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.distributed as dist

from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.tensors.describe import Pieces
from parakit.tensors.groups import current_rank, group_of


@dataclass(frozen=True)
class _Move:
    """The elements `part` of the box `within`, on their way to or from `peer`."""

    peer: int
    within: Box
    part: Box

    def view(self, pieces: dict[Box, torch.Tensor]) -> torch.Tensor:
        return pieces[self.within][self.part.relative_to(self.within).slices]


@dataclass(frozen=True)
class _Route:
    """One rank's share of an exchange. `ranks` is empty if no element changes rank."""

    ranks: tuple[int, ...]
    kept: list[tuple[_Move, _Move]]
    sent: list[_Move]
    received: list[_Move]


def exchange(
    shape: tuple[int, ...],
    source: Layout,
    held: Pieces,
    target: Layout,
    wanted: Pieces,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Fills the pieces `wanted` from the pieces `held`. Collective among the ranks of both layouts."""
    route = _route(shape, source, target, current_rank())
    sources, targets = dict(held), dict(wanted)
    for origin, destination in route.kept:
        destination.view(targets).copy_(origin.view(sources))
    if not route.ranks or device.type == "meta":
        return

    def buffer(moves: list[_Move]) -> tuple[torch.Tensor, list[torch.Tensor], list[int]]:
        counts = [move.part.numel for move in moves]
        flat = torch.empty(sum(counts), dtype=dtype, device=device)
        parts = [part.view(move.part.sizes) for part, move in zip(flat.split(counts), moves, strict=True)]
        sizes = dict.fromkeys(route.ranks, 0)
        for move in moves:
            sizes[move.peer] += move.part.numel * dtype.itemsize
        return flat.view(torch.uint8), parts, list(sizes.values())  # As bytes: gloo lacks many dtypes.

    outgoing, outgoing_parts, sent_sizes = buffer(route.sent)
    incoming, incoming_parts, received_sizes = buffer(route.received)
    for move, part in zip(route.sent, outgoing_parts, strict=True):
        part.copy_(move.view(sources))
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group=group_of(route.ranks))
    for move, part in zip(route.received, incoming_parts, strict=True):
        move.view(targets).copy_(part)


@lru_cache(maxsize=256)
def _route(shape: tuple[int, ...], source: Layout, target: Layout, rank: int) -> _Route:
    ranks = _partners(source, target, rank)
    holders: dict[Box, list[int]] = {}
    for member in ranks:
        for box in source.boxes(shape, member):
            holders.setdefault(box, []).append(member)
    kept, sent, received, anything_moves = [], [], [], False
    for position, receiver in enumerate(ranks):
        for wanted in target.boxes(shape, receiver):
            # What others send each other matters only until it is known that the collective is needed.
            concerned = holders if receiver == rank or not anything_moves else source.boxes(shape, rank)
            for held in concerned:
                if (part := held.intersect(wanted)) is None:
                    continue
                replicas = holders[held]
                sender = receiver if receiver in replicas else replicas[position % len(replicas)]
                anything_moves |= sender != receiver
                if sender == rank == receiver:
                    kept.append((_Move(rank, held, part), _Move(rank, wanted, part)))
                elif sender == rank:
                    sent.append(_Move(receiver, held, part))
                elif receiver == rank:
                    received.append(_Move(sender, wanted, part))
    for moves in (sent, received):
        moves.sort(key=lambda move: (move.peer, move.part))
    return _Route(ranks if anything_moves else (), kept, sent, received)


def _partners(source: Layout, target: Layout, rank: int) -> tuple[int, ...]:
    """The ranks that this one exchanges with, in ascending order."""
    mesh = source.mesh
    if rank not in mesh and rank not in target.mesh:
        return ()
    if mesh != target.mesh or not (source.is_regular and target.is_regular):
        return tuple(sorted({*mesh.ranks, *target.mesh.ranks}))
    # Along the other axes, a rank already holds all that it needs.
    moving: list[str] = []
    for dim, axes in enumerate(source.dims):
        wanted = target.dims[dim] if dim < len(target.dims) else ()
        shared = max(count for count in range(len(axes) + 1) if axes[:count] == wanted[:count])
        moving += axes[shared:]
    return tuple(sorted(next(group for group in mesh.groups(moving) if rank in group)))

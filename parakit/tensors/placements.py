"""Between layouts and DTensor's placements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from parakit.errors import ShardingError
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Mesh
from parakit.tensors.compat.dtensor import StridedShard

Placed = Sequence[tuple[str, Placement]]
Runs = list[tuple[int, int]]  # Stretches of one dim, as (offset, size), in the order in which they are held.


def require_regular(layout: Layout) -> None:
    """Raises a ShardingError unless a DTensor can have this layout."""
    if not isinstance(layout, Layout):
        raise ShardingError(f"Expected a Layout, such as pk.Layout(mesh, 'dp'), not {layout!r}.")
    if not layout.is_regular:
        raise ShardingError(
            f"A DTensor cannot have the irregular layout {layout}: it splits dims evenly along a mesh's "
            "axes. Use Layout(mesh, ...), or cut the pieces yourself with tensor[box.slices]."
        )


def placements_of(layout: Layout, axes: Axes = None, *, partial: Sequence[str] = ()) -> tuple[Placement, ...]:
    """A placement for each axis of the layout's mesh, or for each of `axes`."""
    require_regular(layout)
    mesh = layout.mesh
    names = mesh.resolve(axes) or mesh.axis_names
    placements: dict[str, Placement] = {axis: Partial() for axis in partial}
    for dim, nested in enumerate(layout.dims):
        for position, axis in enumerate(nested):
            if not set(nested) <= set(names):
                raise ShardingError(f"{layout} splits along {nested}, so it does not fit on {names}.")
            # DTensor splits in the mesh's order. An outer axis that comes later there makes this one strided.
            later = [outer for outer in nested[:position] if names.index(outer) > names.index(axis)]
            factor = mesh.axis_size(later)
            placements[axis] = Shard(dim) if factor == 1 else StridedShard(dim, split_factor=factor)
    return tuple(placements.get(axis, Replicate()) for axis in names)


def regular_layout(mesh: Mesh, placed: Placed, ndim: int) -> Layout | None:
    """The layout of these placements, or None if a rank may hold several boxes."""
    dims: list[list[str]] = [[] for _ in range(ndim)]
    for axis, dim, factor in reversed(_splits(placed)):
        nested = dims[dim]
        places = [count for count in range(len(nested) + 1) if mesh.axis_size(nested[:count]) == factor]
        if not places:
            return None
        nested.insert(places[0], axis)
    return Layout(mesh, *dims)


def strided_boxes(mesh: Mesh, placed: Placed, shape: Sequence[int], rank: int) -> dict[Box, Box]:
    """Each box that a rank holds under any placements, and where it lies in the local tensor."""
    coordinate = mesh.coordinate(rank)
    runs: list[Runs] = [[(0, size)] if size else [] for size in shape]
    for axis, dim, factor in _splits(placed):
        stripes = [_chunk(runs[dim], factor, stripe) for stripe in range(factor)]
        pieces = [_chunk(stripe, mesh.axis_size(axis), coordinate[axis]) for stripe in stripes]
        runs[dim] = list(itertools.chain(*pieces))
    spans = [list(zip(held, itertools.accumulate([0, *(n for _, n in held)]), strict=False)) for held in runs]
    boxes = {}
    for corner in itertools.product(*spans):
        sizes = [size for (_, size), _ in corner]
        boxes[Box([offset for (offset, _), _ in corner], sizes)] = Box([start for _, start in corner], sizes)
    return boxes


def _splits(placed: Placed) -> list[tuple[str, int, int]]:
    """(axis, dim, split factor) of each placement that splits a dim."""
    splits = []
    for axis, placement in placed:
        if isinstance(placement, StridedShard):
            splits.append((axis, placement.dim, int(placement.split_factor)))
        elif isinstance(placement, Shard):
            splits.append((axis, placement.dim, 1))
        elif not (placement.is_replicate() or placement.is_partial()):
            raise ShardingError(f"parakit does not know the placement {placement!r}. Use Shard or Replicate.")
    return splits


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """What `torch.chunk` puts in piece `index` of `count`."""
    piece = math.ceil(sum(size for _, size in runs) / count)
    start, kept = -index * piece, []
    for offset, size in runs:
        low, high = max(0, -start), min(size, piece - start)
        if low < high:
            kept.append((offset + low, high - low))
        start += size
    return kept

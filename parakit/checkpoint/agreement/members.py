"""The ranks that take part in a save or a load, and layouts as a checkpoint of theirs numbers them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
import torch.distributed as dist

from parakit.errors import CheckpointError
from parakit.geometry.box_array import tiling_fault
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec, shards_of
from parakit.geometry.text import format_ranks
from parakit.tensors.groups import current_rank, current_world_size

Group: TypeAlias = dist.ProcessGroup | Literal["self"] | None


def members_of(group: Group) -> Sequence[int]:
    """The ranks of a group in the whole job, in the group's order."""
    if group is None:
        return range(current_world_size())
    if isinstance(group, dist.ProcessGroup):
        return dist.get_process_group_ranks(group)
    if isinstance(group, str) and group == "self":
        return [current_rank()]
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise CheckpointError(
            f"Rank {current_rank()} is not in the group that it passed. Make the call on its members only."
        )
    raise CheckpointError(
        f'group takes a process group, "self" for this rank alone, or None for all ranks, not {group!r:.80}.'
    )


def renumbered(specs: ModelSpecs, members: Sequence[int]) -> ModelSpecs:
    """The specs as if these ranks were the whole job. Between them they must hold all of each tensor."""
    if list(members) == list(range(current_world_size())):
        return specs
    numbers = {rank: number for number, rank in enumerate(members)}

    @cache
    def within(spec: TensorSpec) -> TensorSpec | None:
        layout = _without_other_replicas(spec.layout, numbers)
        if layout is not None:
            return TensorSpec(spec.shape, spec.dtype, layout)
        boxes = {number: spec.boxes(rank) for rank, number in numbers.items()}
        if 0 in spec.shape:
            return TensorSpec(spec.shape, spec.dtype, Layout(Mesh(world=len(numbers))))
        if not any(boxes.values()):
            return None
        part = TensorSpec(spec.shape, spec.dtype, Layout.from_boxes(boxes))
        return None if tiling_fault(shards_of(part).boxes, spec.shape) else part

    result = ModelSpecs(ties=specs.ties, buffers=specs.buffers)
    for name, spec in specs.items():
        found = within(spec)
        if found is None:
            raise CheckpointError(
                f"Cannot save {name!r} from {format_ranks(members)} alone: other ranks hold parts of it, "
                f"as {spec.layout}. Save from a group that holds all of it, or gather it first."
            )
        result[name] = found
    return result


def _without_other_replicas(layout: Layout, numbers: dict[int, int]) -> Layout | None:
    """The layout on a smaller mesh of the new numbers, if only whole replicas are left out."""
    grid = layout.mesh.grid
    present = np.isin(grid, list(numbers))
    if not (layout.is_regular and present.any()):
        return None
    kept = [np.unique(places) for places in np.nonzero(present)]
    axes = dict(zip(layout.mesh.axis_names, map(len, kept), strict=True))
    shrunk = {axis for axis, size in layout.mesh.axes.items() if axes[axis] != size}
    if not (shrunk <= set(layout.replicated_axes) and present[np.ix_(*kept)].all()):
        return None
    ranks = [numbers[rank] for rank in grid[np.ix_(*kept)].ravel().tolist()]
    return Layout(Mesh(axes).with_ranks(ranks), *layout.dims)

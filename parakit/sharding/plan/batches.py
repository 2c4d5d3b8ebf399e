"""The rows of a batch, and which of them a rank works on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.tensors.groups import check_fits, current_rank
from parakit.tensors.nested import apply_to_tensors, tensors_in


def share_of(batch: Any, mesh: Mesh, axes: tuple[str, ...], rank: int | None = None) -> Any:
    """A rank's rows of a global batch: by default, this rank's."""
    return take_rows(batch, part_of(count_rows(batch), *place_along(mesh, axes, rank)))


def place_along(mesh: Mesh, axes: tuple[str, ...], rank: int | None = None) -> tuple[int, int]:
    """Which share of a batch a rank has, and how many shares there are."""
    if rank is None and mesh.size > 1:
        check_fits(mesh)  # Without a process group, every process would take rank 0's rows.
    coordinate, index = mesh.coordinate(current_rank() if rank is None else rank), 0
    for axis in axes:
        index = index * mesh.axis_size(axis) + coordinate[axis]
    return index, mesh.axis_size(axes)


def part_of(rows: int, index: int, count: int) -> slice:
    """Consecutive parts that differ by at most one row, the longer ones first."""
    size, longer = divmod(rows, count)
    return slice(index * size + min(index, longer), (index + 1) * size + min(index + 1, longer))


def count_rows(batch: Any) -> int:
    """The length of the batch's first tensor."""
    for tensor in tensors_in(batch):
        if tensor.ndim:
            return len(tensor)
    raise ShardingError(
        f"A batch is a tensor, or a tuple or dict with tensors, but this {type(batch).__name__} has no "
        "tensor with rows."
    )


def take_rows(batch: Any, rows: slice) -> Any:
    """These rows of every tensor and array, and of every list with one plain value for each row."""
    count = count_rows(batch)

    def visit(value: Any, name: str) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            if value.ndim and len(value) != count:
                raise ShardingError(
                    f"Cannot split the batch by rows: its first tensor has {count}, but {name} has "
                    f"{len(value)}. Put the rows along dim 0 of every tensor, and add any other tensor after "
                    "the split."
                )
            return value[rows] if value.ndim else value
        if isinstance(value, Mapping):
            return _mapping_like(
                value, {key: visit(entry, f"{name}[{key!r}]") for key, entry in value.items()}
            )
        if not isinstance(value, list | tuple):
            return apply_to_tensors(lambda tensor: visit(tensor, f"a tensor in {name}"), value)
        if not tensors_in(value):
            return value[rows] if len(value) == count else value
        entries = [visit(entry, f"{name}[{index}]") for index, entry in enumerate(value)]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)

    return visit(batch, "batch")


def _mapping_like(model: Mapping[Any, Any], entries: dict[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(model, dict):
        build: Callable[..., Mapping[Any, Any]] = type(model)
        return build(entries)
    result = copy.copy(model)
    for key, entry in entries.items():
        result[key] = entry
    return result

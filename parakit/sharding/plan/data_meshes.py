"""The meshes on which FSDP's parameters lie."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.options import PlanOptions


@dataclass(frozen=True)
class DataMesh:
    """A plan's mesh with at most one axis of copies and one of shards, as FSDP needs it.

    FSDP cuts a dim once, into as many chunks as it has ranks. Where the size does not divide, those are not
    the boxes that a cut along one axis after another gives. So several axes become one, such as "dp_cp".
    """

    mesh: Mesh
    replica: str | None
    shard: str | None

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in (self.replica, self.shard) if axis is not None)


def data_mesh(plan: PlanOptions, without: Collection[str] = (), mesh: Mesh | None = None) -> DataMesh:
    """For the parameters of a unit. `without` are data axes along which their style has split them.

    `mesh` is the part of the plan's mesh that holds them, if that is not all of it.
    """
    replicas, shards = (
        tuple(a for a in axes if a not in without) for axes in (plan.replica_axes, plan.shard_axes)
    )
    mesh, replica = _merge(mesh or plan.mesh, replicas)
    mesh, shard = _merge(mesh, shards)
    return DataMesh(mesh, replica, shard)


@lru_cache(maxsize=256)
def _merge(mesh: Mesh, axes: tuple[str, ...]) -> tuple[Mesh, str | None]:
    """The same ranks with one axis for these, in the place of the first; and its name."""
    real = [axis for axis in axes if mesh.axis_size(axis) > 1]
    if len(real) < 2:
        return mesh, next(iter(real or axes), None)
    name = "_".join(real)
    while name in mesh.axis_names:
        name += "_"
    parts = dict((name, real) if a == real[0] else (a, [a]) for a in mesh.axis_names if a not in real[1:])
    merged = Mesh({axis: mesh.axis_size(inner) for axis, inner in parts.items()})
    order = [axis for inner in parts.values() for axis in inner]
    if mesh.in_default_order and tuple(order) == mesh.axis_names:
        return merged, name
    return merged.with_ranks(mesh.groups(order)[0]), name

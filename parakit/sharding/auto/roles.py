"""Which axis of a mesh does what."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh

_NOT_BUILT = {"cp": "context", "pp": "pipeline", "ep": "expert"}


def assign_roles(
    mesh: Mesh, named: Mapping[str, str | None], options: Mapping[str, Any]
) -> dict[str, str | None]:
    """The axis of each of dp, rep and tp: the one in `named`, or else the one that has the role's name."""
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"auto_plan takes a model and a pk.Mesh, such as Mesh(dp=2), not {mesh!r}.")
    roles = dict(named)
    for role, option in (("dp", "fully_shard"), ("rep", "replicate")):
        if options.get(option) is not None:
            if roles[role] not in (None, options[option]):
                raise ShardingError(f"`{role}` and `{option}` name different axes for one role. Keep one.")
            roles[role] = options[option]
    for role, axis in roles.items():
        if not isinstance(axis, str | None):
            raise ShardingError(f"`{role}` takes the name of one axis of {mesh}, not {axis!r}.")
    taken = mesh.resolve([axis for axis in roles.values() if axis is not None])
    for axis, size in mesh.axes.items():
        if axis in taken:
            continue
        if axis in roles and roles[axis] is None:
            roles[axis] = axis
        elif size > 1 and axis in _NOT_BUILT:
            raise ShardingError(
                f"Cannot plan for {axis}={size}: parakit has no {_NOT_BUILT[axis]} parallelism. Give those "
                "ranks to dp (FSDP), rep (whole copies) or tp (tensor parallelism)."
            )
        elif size > 1 and axis not in mesh.resolve(options.get("batch")):
            raise ShardingError(
                f"The axis {axis!r} of {mesh} has no role. Name it dp (FSDP), rep (whole copies) or tp "
                f"(tensor parallelism), or give it one of those roles, as in auto_plan(model, mesh, "
                f"dp={axis!r})."
            )
    return roles

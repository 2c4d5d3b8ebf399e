"""Which axis of a mesh does what."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.pipeline import Pipeline

Roles = Mapping[str, str | None]


def assign_roles(mesh: Mesh, named: Roles, options: Mapping[str, Any]) -> Roles:
    """The axis of each role: the one in `named` or in an option, or else the one that has the role's name."""
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"auto_plan takes a model and a pk.Mesh, such as Mesh(dp=2), not {mesh!r}.")
    roles = dict(named)
    for role, option in {"dp": "fully_shard", "rep": "replicate", "cp": "context", "pp": "pipeline"}.items():
        given = options.get(option)
        if option == "pipeline":
            given = given.axis if isinstance(given, Pipeline) else None
        if given is not None and not isinstance(given, tuple | list):
            if roles[role] not in (None, given):
                raise ShardingError(f"`{role}` and `{option}` name different axes for one role. Keep one.")
            roles[role] = given
    for role, axis in roles.items():
        if not isinstance(axis, str | None):
            raise ShardingError(f"`{role}` takes the name of one axis of {mesh}, not {axis!r}.")
    for role in ("dp", "rep"):  # An option may give these roles to an axis that has one of its own.
        if named[role] is None and roles[role] in (roles["cp"] or "cp", roles["ep"] or "ep"):
            roles[role] = None
    if twice := [axis for axis in roles.values() if axis and list(roles.values()).count(axis) > 1]:
        both = " and ".join(role for role, axis in roles.items() if axis == twice[0])
        raise ShardingError(f"The axis {twice[0]!r} cannot have the roles {both}. Give each its own axis.")
    taken = mesh.resolve([axis for axis in roles.values() if axis is not None])
    used = (*mesh.resolve(options.get("batch")), *mesh.resolve(options.get("fully_shard")))
    for axis, size in mesh.axes.items():
        if axis in taken:
            continue
        if axis in roles and roles[axis] is None:
            roles[axis] = axis
        elif size > 1 and axis not in used:
            raise ShardingError(
                f"The axis {axis!r} of {mesh} has no role. Name it dp (FSDP), rep (whole copies), tp (tensor "
                "parallelism), cp (context), pp (pipeline) or ep (experts), or give it one of those roles, "
                f"as in auto_plan(model, mesh, dp={axis!r})."
            )
    return roles


def role_options(mesh: Mesh, roles: Roles, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a plan that the roles alone decide. A context, pipeline or expert axis of 1 is idle."""
    cp, pp, ep = (roles[role] if mesh.axis_size(roles[role]) > 1 else None for role in ("cp", "pp", "ep"))
    shards = (axis for axis in (roles["dp"], cp, ep) if axis not in (None, options.get("replicate")))
    return {
        "fully_shard": tuple(shards) or None,
        "replicate": roles["rep"],
        "context": cp,
        "pipeline": pp and Pipeline(pp),
    }

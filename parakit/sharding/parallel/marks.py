"""What `shard` has done to a module, for `replicate` and for later checks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.applied import ATTRIBUTE, plan_of

if TYPE_CHECKING:
    from parakit.sharding.plan.options import PlanOptions

__all__ = ["Mark", "mark", "note_stage_mesh", "plan_of", "release", "synchronised_axes", "whole_mesh"]

_WHOLE_MESHES: dict[Mesh, Mesh] = {}


@dataclass
class Mark:
    """A module's plan, and by parameter the axes that are taken care of."""

    plan: PlanOptions
    axes: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def __reduce__(self) -> NoReturn:
        # A copy would lose its gradient hooks, and would still call the original's layers.
        raise ShardingError(
            "A sharded model cannot be copied or pickled. Copy it before pk.shard and shard the copy too, "
            "store it with pk.save, or take its values with pk.full_parameters."
        )


def mark(module: nn.Module, plan: PlanOptions) -> Mark:
    """The module's mark, made on first use."""
    vars(module)["_parakit_mesh"] = plan.mesh  # Where specs_of places the module's plain tensors.
    return vars(module).setdefault(ATTRIBUTE, Mark(plan))


def synchronised_axes(module: nn.Module, name: str) -> tuple[Mesh, tuple[str, ...]] | None:
    """The mesh and the axes along which a parameter is split or has its gradient reduced."""
    found = vars(module).get(ATTRIBUTE)
    return (found.plan.mesh, found.axes[name]) if found and name in found.axes else None


def note_stage_mesh(part: Mesh, whole: Mesh) -> None:
    """Notes that tensors on some stages' ranks belong to a model on all of a pipeline's."""
    if part.size < whole.size:
        _WHOLE_MESHES[part] = whole


def whole_mesh(mesh: Mesh) -> Mesh:
    """The mesh of the pipeline of which this is a part, or else itself."""
    return _WHOLE_MESHES.get(mesh, mesh)


def release(module: nn.Module, name: str) -> None:
    """Notes that the plan no longer reduces the gradient of a plain parameter."""
    found = vars(module).get(ATTRIBUTE)
    if found and name in found.axes:
        found.axes[name] = ()

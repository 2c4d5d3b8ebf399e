"""Turns whatever a user passes to `show` or `explore` into specs or a plan."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.shards import shards_under
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.chunks import Source
from parakit.planning.dry_run import DryRun
from parakit.planning.load_plan import LoadPlan

Subject = ModelSpecs | Source | LoadPlan

# The module of each class that would cost an import of torch, or of the cluster, just to ask about.
HOMES = {
    "Tensor": "torch",
    "Module": "torch.nn",
    "ShardingPlan": "parakit.sharding.sharding_plan",
    "SimulatedRun": "parakit.sharding.simulate.result",
    "SearchResult": "parakit.sharding.search.result",
    "ExpertLoad": "parakit.sharding.parallel.expert.load",
    "CheckReport": "parakit.sharding.checks.report",
    "CollectiveRecord": "parakit.cluster.protocol.record",
}
_ONLY_SHOWN = ("CollectiveRecord", "CheckReport", "ExpertLoad")


def resolve(subject: object, plan: Any = None) -> Subject:
    """Many tensors as specs, a save plan, an opened checkpoint or a load plan. It never communicates."""
    if plan is not None:
        if not is_a(plan, "ShardingPlan"):
            raise ShardingError(
                f"The second argument is a model's ShardingPlan, not a {type(plan).__name__}. Give a "
                "Layout its shape with shape=, and make a load plan with pk.plan_load(source, target)."
            )
        if not is_a(subject, "Module"):
            raise ShardingError(f"A ShardingPlan goes with an nn.Module, not a {type(subject).__name__}.")
        return plan.specs(subject)
    if isinstance(subject, Source | LoadPlan):
        return subject
    if isinstance(subject, str | os.PathLike):
        from parakit.checkpoint.opening import open_checkpoint

        return open_checkpoint(subject)
    if isinstance(subject, TensorSpec) or is_a(subject, "Tensor"):
        return ModelSpecs({"tensor": single_spec(subject)})
    if is_a(subject, "Module") or (isinstance(subject, Mapping) and _holds_live_values(subject)):
        from parakit.tensors.describe import specs_of

        return specs_of(subject)
    if isinstance(subject, Mapping):
        return ModelSpecs.flatten(subject)
    if is_a(subject, "ShardingPlan"):
        raise ShardingError("A ShardingPlan needs its model: pass the model first, then the plan.")
    kind = type(subject).__name__
    if isinstance(subject, Mesh | Layout | DryRun) or any(is_a(subject, name) for name in _ONLY_SHOWN):
        raise ShardingError(f"The explorer browses tensors, and a {kind} has none. Draw it with pk.show.")
    raise ShardingError(
        f"Cannot draw a value of type {kind}. Pass a load plan, a save plan, a checkpoint or its path, "
        "a mapping of TensorSpecs, a tensor, a search, or a model with its ShardingPlan; for a model "
        'on the ranks, cluster.specs("model"). pk.show also draws a Mesh, a Layout, a dry run, a plan with a '
        "pipeline, an expert load and a record of collectives."
    )


def single_spec(subject: Any, shape: Sequence[int] | None = None) -> TensorSpec:
    """The spec of a spec or a live tensor. A layout gets `shape`, or a likely one."""
    if isinstance(subject, TensorSpec):
        return subject
    if isinstance(subject, Layout):
        return TensorSpec(example_shape(subject) if shape is None else shape, "uint8", subject)
    from parakit.tensors.describe import spec_of

    return spec_of(subject)


def is_a(value: object, name: str) -> bool:
    """`isinstance` that imports nothing: no value is of a class whose module was never imported."""
    return isinstance(value, getattr(sys.modules.get(HOMES[name]), name, ()))


def _holds_live_values(nested: Mapping[Any, object]) -> bool:
    return any(
        is_a(value, "Tensor")
        or is_a(value, "Module")
        or (isinstance(value, Mapping) and _holds_live_values(value))
        for value in nested.values()
    )


def example_shape(layout: Layout) -> tuple[int, ...]:
    """The shape that an irregular layout fills, or a small one that a regular layout divides evenly."""
    if not layout.is_regular:
        anything = (2**62,) * layout.min_ndim
        return tuple(shards_under(layout, anything).boxes.ends.max(axis=0, initial=0).tolist())
    pieces = [layout.mesh.axis_size(axes) for axes in layout.dims] + [1] * (2 - len(layout.dims))
    return tuple(count * -(-8 // count) for count in pieces)

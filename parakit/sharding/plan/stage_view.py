"""What is left of a pipeline's plan for the ranks at one position: an ordinary plan, on a smaller mesh."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

from torch import nn

from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import TensorSpec
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.plan.rules import LayerRule, TensorRule
from parakit.sharding.plan.stages import narrowed

Plan = TypeVar("Plan", bound=PlanOptions)


def stage_view(resolved: Resolved, rank: int) -> Resolved:
    """The rules of the modules and tensors that a rank holds. Every other module has none."""
    plan, model = resolved.plan, resolved.model
    assert plan.pipeline is not None
    axis = plan.pipeline.axis
    position = plan.mesh.coordinate(rank)[axis]
    segments = stages_by_module(resolved)
    held = {
        inner
        for module, stages in segments.items()
        if any(resolved.rules.stages[stage].position == position for stage in stages)
        for inner in module.modules()
    }
    frame = frame_of(model, set(segments))

    @cache
    def index_in(mesh: Mesh) -> int | None:
        """Where this position lies along the axis of a mesh that has only some positions."""
        found = [plan.mesh.coordinate(each)[axis] for each in mesh.groups(axis)[0]]
        return found.index(position) if position in found else None

    def here(layout: Layout) -> Layout:
        return Layout(narrowed(layout.mesh, axis, (index_in(layout.mesh),)), *layout.dims)

    def tensor_here(rule: TensorRule) -> TensorRule:
        spec = TensorSpec(rule.spec.shape, rule.spec.dtype, here(rule.spec.layout))
        return replace(rule, spec=spec, split=here(rule.split))

    layers = []
    for module, rule in resolved.layers.items():
        tensors = tuple(
            tensor_here(each) for each in rule.tensors if index_in(each.spec.layout.mesh) is not None
        )
        if module not in held and module not in frame:
            layers.append(LayerRule(rule.name, tensors))
        else:
            is_unit = rule.is_unit and (module is model or module in held)
            layers.append(
                replace(rule, tensors=tensors, is_unit=is_unit, output=rule.output and here(rule.output))
            )
    local = replace(on_position(plan, position), pipeline=None, microbatches=plan.microbatch_count)
    return Resolved(model, local, replace(resolved.rules, layers=tuple(layers), stages=()), resolved.names)


def on_position(plan: Plan, position: int) -> Plan:
    """The same plan on the ranks at one position along its pipeline's axis."""
    assert plan.pipeline is not None
    mesh = narrowed(plan.mesh, plan.pipeline.axis, (position,))

    def moved(patterns: Any) -> Any:
        return {key: Layout(mesh, *to.dims) if isinstance(to, Layout) else to for key, to in patterns.items()}

    return replace(plan, mesh=mesh, styles=moved(plan.styles), outputs=moved(plan.outputs))


def stages_by_module(resolved: Resolved) -> dict[nn.Module, set[int]]:
    """The blocks and the other modules with tensors, each with the stages that run it."""
    modules = {name: module for module, name in resolved.names.items()}
    found: dict[nn.Module, set[int]] = {}
    for index, stage in enumerate(resolved.rules.stages):
        for name in (*stage.blocks, *stage.others):
            if name in modules:
                found.setdefault(modules[name], set()).add(index)
    return found


def frame_of(module: nn.Module, segments: set[nn.Module]) -> set[nn.Module]:
    """The modules outside these, whose code every stage runs."""
    children = (child for child in module.children() if child not in segments)
    return {module}.union(*(frame_of(child, segments) for child in children))

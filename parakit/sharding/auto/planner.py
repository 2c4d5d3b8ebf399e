"""Puts a plan together from a model's declarations and its structure."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.planning.dry_run import fold_name
from parakit.sharding.auto.blocks import odd_dtypes, repeated_blocks, unit_rule
from parakit.sharding.auto.experts import find_experts
from parakit.sharding.auto.layers import Group, base_layer, pairs, parents, splittable_layers, vocabularies
from parakit.sharding.auto.roles import role_options
from parakit.sharding.plan.expert_kinds import is_stacked
from parakit.sharding.plan.patterns import modules_by_name, parameters_by_name, select
from parakit.sharding.plan.sequences import splitting_axes
from parakit.sharding.plan.styles import Expertwise
from parakit.sharding.sharding_plan import ShardingPlan

Value = TypeVar("Value")

_MOST_NAMES = 6


def plan_for(
    model: nn.Module,
    mesh: Mesh,
    roles: Mapping[str, str | None],
    declared: list[Group],
    declared_experts: Collection[str],
    options: Mapping[str, Any],
) -> ShardingPlan:
    """A plan that resolves for this model. `options` are ShardingPlan's, and win over what is found."""
    modules = modules_by_name(model)
    blocks = repeated_blocks(modules)
    data = role_options(mesh, roles, options)
    if data["fully_shard"] or data["replicate"] or options.get("fully_shard") or options.get("replicate"):
        data["units"] = unit_rule(modules, blocks)
    plan = ShardingPlan(mesh, **{**data, **options})
    plan, notes = _with_found_experts(plan, model, roles, declared_experts)
    experts = _within_experts(plan, modules)
    plan = _with_one_dtype_a_unit(plan, model, experts)
    explained: set[str] | None = None
    if roles["tp"] is not None and mesh.axis_size(roles["tp"]) > 1:
        plan, more, explained = _with_split_layers(plan, model, roles["tp"], declared, experts)
        notes += more
    else:
        plan.resolve(model)
    if notes:
        warnings.warn("\n".join(notes), stacklevel=3)
    if explained is not None and (rest := _other_weights(model, explained)):
        notes.append(
            f"Left {_listed(rest)} whole along {roles['tp']!r}: no Colwise and Rowwise pair includes them."
        )
    return replace(plan, notes=(*plan.notes, *notes))


def _with_found_experts(
    plan: ShardingPlan, model: nn.Module, roles: Mapping[str, str | None], declared: Collection[str]
) -> tuple[ShardingPlan, list[str]]:
    ep, tp = (roles[role] if plan.mesh.axis_size(roles[role]) > 1 else None for role in ("ep", "tp"))
    if ep is None and not (axes := tuple(filter(None, splitting_axes(plan)))):
        return plan, []
    found = find_experts(modules_by_name(model), declared)
    if ep is None:  # Whole experts would make the ranks gather the sequence, and each compute all tokens.
        stacked = {name: module for name, module in found.items() if is_stacked(module)}
        return _with_experts(plan, model, [axes, *axes], stacked)[0], []
    plan, notes = _with_experts(plan, model, [ep] if tp is None else [(ep, tp), ep], found)
    if not notes and not any(isinstance(style, Expertwise) for style in plan.styles.values()):
        notes.append(f"Found no experts, so {ep!r} is one more axis of FSDP. Name them with pk.Expertwise.")
    return plan, notes


def _with_experts(
    plan: ShardingPlan, model: nn.Module, choices: list[Any], found: Mapping[str, nn.Module]
) -> tuple[ShardingPlan, list[str]]:
    """Spreads each kind of experts over the first of these axes, or tuples of axes, that it can take."""
    modules = modules_by_name(model)
    named = {name for pattern in plan.styles for name in select(pattern, modules)}
    kinds: dict[tuple[str, int], list[str]] = {}
    for name, module in found.items():
        if name not in named:
            kinds.setdefault((fold_name(name), sum(p.numel() for p in module.parameters())), []).append(name)
    given, notes = plan.styles, []
    # The experts alone are on trial here: the layers that other options need are not split yet.
    trial = ShardingPlan(plan.mesh, batch=plan.batch_axes)
    for names in kinds.values():
        for style in map(Expertwise, choices):
            styles = _as_patterns(dict.fromkeys(names, style), modules)
            if not (reason := _refusal(replace(trial, styles={**styles, **given}), model)):
                given = {**styles, **given}
                break
        else:
            notes.append(f"Left {_listed(names)} to FSDP. {reason}")
    return replace(plan, styles=given), notes


def _within_experts(plan: ShardingPlan, modules: Mapping[str, nn.Module]) -> dict[str, Expertwise]:
    """The modules that an Expertwise style takes, and those in them, each with that style."""
    tops = {
        name: style
        for pattern, style in plan.styles.items()
        if isinstance(style, Expertwise)
        for name, module in select(pattern, modules).items()
        if style.suits(base_layer(module))
    }
    return {name: tops[top] for name in modules for top in (name, *parents(name)) if top in tops}


def _with_split_layers(
    plan: ShardingPlan, model: nn.Module, axis: str, declared: list[Group], experts: Mapping[str, Expertwise]
) -> tuple[ShardingPlan, list[str], set[str]]:
    """The plan with tensor parallelism, its warnings, and the layers that are accounted for."""
    modules = modules_by_name(model)
    blocks = repeated_blocks(modules)
    layers = {name: layer for name, layer in splittable_layers(modules).items() if name not in experts}
    groups = vocabularies(layers, axis)
    vocabulary = {name for group in groups for name in group}
    groups += [group for group in declared if vocabulary.isdisjoint(group) and group.keys() <= layers.keys()]
    groups += pairs(_open_layers(layers, groups, modules, blocks), blocks, axis)
    given = _named_by(plan, model, layers)
    groups = [group for group in groups if given.isdisjoint(group)]

    def with_styles(chosen: list[Group]) -> ShardingPlan:
        styles = _as_patterns({name: style for group in chosen for name, style in group.items()}, modules)
        return replace(plan, styles={**styles, **plan.styles})

    refused: dict[str, list[str]] = {}
    if _refusal(with_styles(groups), model):
        plan.resolve(model)  # A fault that is not the styles' is the user's to mend.
        kinds, groups = _by_kind(groups, layers), []
        for alike in kinds:
            if reason := _refusal(with_styles(groups + alike), model):
                refused.setdefault(reason, []).extend(name for group in alike for name in group)
            else:
                groups += alike
    found = with_styles(groups)
    notes = [f"Left {_listed(names)} whole. {reason}" for reason, names in refused.items()]
    if not groups and not given:
        notes.append(f"Nothing is split along {axis!r}, so its ranks repeat each other's work.")
    spread = [name for name, style in experts.items() if axis in style.axes(plan.mesh)]
    return found, notes, {name for names in (*groups, *refused.values(), given, spread) for name in names}


def _open_layers(
    layers: Mapping[str, nn.Module],
    groups: list[Group],
    modules: Mapping[str, nn.Module],
    blocks: Collection[str],
) -> dict[str, nn.Module]:
    """The layers that are left to pair by their sizes."""
    taken = {name for group in groups for name in group}
    # Where a block's author has named some of its layers, the others are meant to stay whole.
    closed = {parent for name in taken for parent in parents(name) if parent in blocks}
    # A state-space mixer, known by its convolution, hands its layers' weights to kernels of its own.
    convolutions = [name for name, m in modules.items() if name and isinstance(m, nn.Conv1d) and m.groups > 1]
    closed.update(next(parents(name)) for name in convolutions)
    return {name: m for name, m in layers.items() if name not in taken and closed.isdisjoint(parents(name))}


def _with_one_dtype_a_unit(plan: ShardingPlan, model: nn.Module, experts: Collection[str]) -> ShardingPlan:
    """Takes a unit's few parameters of another dtype out of FSDP, by giving them a Layout of their own."""
    if not plan.data_axes or not (odd := odd_dtypes(model, plan.units)):
        return plan
    params, layout = parameters_by_name(model), Layout(plan.mesh, plan.data_axes[-1])
    names = [name for name, param in params.items() if param in odd and next(parents(name)) not in experts]
    styles = _as_patterns(dict.fromkeys(names, layout), params)
    return replace(plan, styles={**styles, **plan.styles})


def _refusal(plan: ShardingPlan, model: nn.Module) -> str | None:
    try:
        plan.resolve(model)
    except ShardingError as error:
        return str(error)
    return None


def _named_by(plan: ShardingPlan, model: nn.Module, layers: Mapping[str, nn.Module]) -> set[str]:
    """The layers for which the user has given a style, or a Layout of a parameter."""
    params = parameters_by_name(model)
    names = {name for pattern in plan.styles for name in select(pattern, layers)}
    return names | {next(parents(name)) for pattern in plan.styles for name in select(pattern, params)}


def _by_kind(groups: list[Group], layers: Mapping[str, nn.Module]) -> list[list[Group]]:
    """The repeats of each group in the model's blocks."""
    kinds: dict[tuple[object, ...], list[Group]] = {}
    for group in groups:
        kinds.setdefault(tuple((fold_name(n), layers[n].weight.shape) for n in group), []).append(group)
    return list(kinds.values())


def _as_patterns(styles: Mapping[str, Value], targets: Mapping[str, object]) -> dict[str, Value]:
    """The shortest patterns that fit these names and no other of the targets, in the model's order."""
    patterns: dict[str, Value] = {}
    covered: set[str] = set()
    fits: dict[str, Collection[str]] = {}
    for name in targets:
        if name not in styles or name in covered:
            continue
        parts = fold_name(name).split(".")
        endings = [".".join(parts[start:]) for start in reversed(range(len(parts))) if parts[start] != "*"]
        wildcards = [f"*.{ending}" for ending in endings if not ending.isdigit()]
        for pattern in (*wildcards, name):
            if pattern not in fits:
                fits[pattern] = select(pattern, targets)
            if all(styles.get(other) == styles[name] for other in fits[pattern]):
                break
        patterns[pattern] = styles[name]
        covered.update(fits[pattern])
    return patterns


def _other_weights(model: nn.Module, explained: set[str]) -> list[str]:
    """The matrices outside these layers. Norms and biases are too small to mention."""
    params = parameters_by_name(model)
    return [
        name.removesuffix(".weight")
        for name, param in params.items()
        if param.ndim > 1 and explained.isdisjoint(parents(name))
    ]


def _listed(names: list[str]) -> str:
    folded = list(dict.fromkeys(map(fold_name, names)))
    more = f" and {len(folded) - _MOST_NAMES} more" if len(folded) > _MOST_NAMES else ""
    return ", ".join(map(repr, folded[:_MOST_NAMES])) + more

"""Puts experts on their ranks, and makes FSDP units of them along the data axes that are left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.sharding.plan.adapters import wrapped_layers
from parakit.sharding.plan.data_meshes import data_mesh
from parakit.sharding.plan.expert_kinds import expert_count, is_listed, stacked_tensors
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.placing import Placing
from parakit.sharding.plan.styles import Expertwise, Style
from parakit.sharding.plan.units import has_forward, module_paths


@dataclass(frozen=True)
class ExpertLayer:
    """A module with an Expertwise style, among the modules around it."""

    module: nn.Module
    style: Expertwise
    # The module whose forward spans all traffic: the experts' outermost adapter, or what routes to a list.
    caller: nn.Module

    @property
    def is_listed(self) -> bool:
        return is_listed(self.module)

    @property
    def parts(self) -> list[nn.Module]:
        """The modules that run on the tokens of other ranks, each of which can be an FSDP unit."""
        return list(self.module.children()) if self.is_listed else [self.caller]

    @property
    def within(self) -> set[nn.Module]:
        return {inner for part in self.parts for inner in part.modules()}

    def owners(self, mesh: Mesh) -> list[int]:
        """For each expert, the place of its ranks along the style's axes."""
        sizes = self.style.shares(expert_count(self.module), mesh)
        return [place for place, size in enumerate(sizes) for _ in range(size)]


def expert_layers(model: nn.Module, styles: Mapping[nn.Module, Style]) -> list[ExpertLayer]:
    if not any(isinstance(style, Expertwise) for style in styles.values()):
        return []
    layers = {}
    for path in module_paths(model):
        if isinstance(style := styles.get(module := path[-1]), Expertwise) and module not in layers:
            if is_listed(module):
                caller = next(filter(has_forward, reversed(path)), module)
            else:
                caller = next(outer for outer in path if wrapped_layers(outer)[0] is module)
            layers[module] = ExpertLayer(module, style, caller)
    return list(layers.values())


def place_experts(
    layers: list[ExpertLayer],
    plan: PlanOptions,
    names: Mapping[nn.Module, str],
    styles: Mapping[nn.Module, Style],
    tensors: list[Placing],
) -> dict[Placing, nn.Module]:
    """Gives the experts' tensors their layouts. Returns those tensors, each with the part that has it."""
    by_owner = {owner: placed for placed in tensors for owner in placed.owners}
    by_module: dict[nn.Module, list[Placing]] = {}
    for (module, _), placed in by_owner.items():
        by_module.setdefault(module, []).append(placed)
    parts: dict[Placing, nn.Module] = {}
    for layer in layers:
        axes = layer.style.axes(plan.mesh)
        held = [(p, part) for part in layer.parts for m in part.modules() for p in by_module.get(m, ())]
        _check(layer, layers, plan, names, styles, held)
        if layer.is_listed:
            meshes = {place: _ranks_at(plan.mesh, axes, place) for place in set(layer.owners(plan.mesh))}
            owners = dict(zip(layer.parts, layer.owners(plan.mesh), strict=True))
            found = [(placed, part, Layout(meshes[owners[part]])) for placed, part in held]
        else:
            found = [
                (by_owner[at], layer.caller, Layout(plan.mesh, axes)) for at in stacked_tensors(layer.module)
            ]
        for placed, part, layout in found:
            placed.split, placed.layout, placed.spanned, parts[placed] = layout, layout, axes, part
    return parts


def _check(
    layer: ExpertLayer,
    layers: list[ExpertLayer],
    plan: PlanOptions,
    names: Mapping[nn.Module, str],
    styles: Mapping[nn.Module, Style],
    held: list[tuple[Placing, nn.Module]],
) -> None:
    start, axes = f"Cannot apply {layer.style} to {names[layer.module]!r}", layer.style.axes(plan.mesh)
    within = layer.within - {layer.module}
    split = [names[module] for module in styles if module in within] + [p.name for p, _ in held if p.spanned]
    if split:
        raise ShardingError(
            f"{start}: the plan also splits {split[0]!r}, but an expert is computed by one rank. Narrow that "
            "pattern, so that it leaves the experts out."
        )
    inside = {part: set(part.modules()) for part in layer.parts}
    for placed, part in held:
        if outside := [module for module, _ in placed.owners if module not in inside[part]]:
            raise ShardingError(
                f"{start}: {placed.name!r} is also in {names[outside[0]]!r}, which may be on another rank. "
                "Give each its own copy, or leave these experts to fully_shard."
            )
    if not layer.is_listed:
        return
    if len(set(parts := [placed for placed, _ in held])) < len({(p, part) for p, part in held}) or not parts:
        problem = "its experts share a module" if parts else "it has no parameters"
        raise ShardingError(f"{start}: {problem}. Leave these experts to fully_shard.")
    if not has_forward(layer.caller):
        raise ShardingError(
            f"{start}: no module around it has a forward. Shard the module that routes to it."
        )
    if shared := [axis for axis in axes if axis not in plan.batch_axes and plan.mesh.axis_size(axis) > 1]:
        raise ShardingError(
            f"{start}: the ranks that hold a list of experts bring different rows, and those along "
            f"{shared[0]!r} do not. Add it to fully_shard or to batch."
        )
    if any(other.caller is layer.caller and other.style != layer.style for other in layers):
        raise ShardingError(f"{start}: another list beside it has other axes. Give both one style.")


def _ranks_at(mesh: Mesh, axes: tuple[str, ...], place: int) -> Mesh:
    """The ranks at one place along these axes, which then have the size 1."""
    sizes = {axis: 1 if axis in axes else size for axis, size in mesh.axes.items()}
    return Mesh(sizes).with_ranks(group[place] for group in mesh.groups(axes))


def join_expert_units(
    parts: Mapping[Placing, nn.Module], plan: PlanOptions, root: nn.Module
) -> list[nn.Module]:
    """Makes a unit of each part, if FSDP has other axes than the experts'. Returns the units."""
    members: dict[nn.Module, list[Placing]] = {}
    for placed, part in parts.items():
        rest = [axis for axis in plan.shard_axes if axis not in placed.spanned]
        is_taken = isinstance(placed.tensor, nn.Parameter) and placed.tensor.ndim and placed.tensor.numel()
        if is_taken and plan.mesh.axis_size(rest) > 1 and part is not root:
            members.setdefault(part, []).append(placed)
    for unit, params in members.items():
        trained: Counter[torch.dtype] = Counter()
        for placed in params:
            trained[placed.tensor.dtype] += placed.tensor.numel() * placed.tensor.requires_grad
        for placed in params:  # FSDP takes trained parameters of one dtype.
            if not placed.tensor.requires_grad or placed.tensor.dtype == trained.most_common(1)[0][0]:
                _join(placed, unit, plan)
    return list(members)


def _join(placed: Placing, unit: nn.Module, plan: PlanOptions) -> None:
    split, shape = placed.split, placed.tensor.shape
    data = data_mesh(plan, placed.spanned, split.mesh)
    assert data.shard is not None
    dims = [*split.dims, *[()] * (len(shape) - len(split.dims))]
    dim = _even_dim(placed, data.mesh.axis_size(data.shard)) if split.dims else 0
    # Inside an axis of one rank is the same as outside it, and torch records the latter.
    dims[dim] = (*dims[dim], data.shard) if plan.mesh.axis_size(dims[dim]) > 1 else (data.shard, *dims[dim])
    placed.unit, placed.layout = unit, Layout(data.mesh, *dims)


def _even_dim(placed: Placing, count: int) -> int:
    """The first dim that needs no padding. With few experts a rank, dim 0 would pad each piece to one."""
    shape, split = placed.tensor.shape, placed.split
    pieces = [split.local_box(shape, rank).sizes for rank in split.mesh.groups(placed.spanned)[0]]
    return next((dim for dim in range(len(shape)) if all(piece[dim] % count == 0 for piece in pieces)), 0)


def lift_recomputed(layers: list[ExpertLayer], chosen: set[nn.Module]) -> set[nn.Module]:
    """A module within an expert cannot run again alone, so the experts do."""
    for layer in layers:
        if not chosen.isdisjoint(within := layer.within):
            chosen = (chosen - within) | {layer.module if layer.is_listed else layer.caller}
    return chosen


def listed_experts(model: nn.Module, styles: Mapping[nn.Module, Style]) -> set[nn.Module]:
    """The experts that are members of lists. Only some ranks hold each, and run it when any rank asks."""
    return {part for layer in expert_layers(model, styles) if layer.is_listed for part in layer.parts}

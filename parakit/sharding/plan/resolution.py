"""Works out, without processes, what a plan does to each tensor of a model. Bad plans end here."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.shards import shards_under
from parakit.sharding.plan.adapters import adapter_halves, wrapped_layers
from parakit.sharding.plan.applied import plan_of
from parakit.sharding.plan.blocks import activation_rules
from parakit.sharding.plan.data_meshes import data_mesh
from parakit.sharding.plan.expert_kinds import is_stacked
from parakit.sharding.plan.experts import expert_layers, join_expert_units, lift_recomputed, place_experts
from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.patterns import modules_by_name, no_match, parameters_by_name, select, unique_names
from parakit.sharding.plan.placing import Placing
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.plan.rules import LayerRule, Rules
from parakit.sharding.plan.stages import place_stages
from parakit.sharding.plan.styles import Colwise, Expertwise, Rowwise, Style, Vocabulary
from parakit.sharding.plan.units import ModuleRule, find_units, has_forward, own_tensors, select_modules
from parakit.tensors.describe import is_distributed

Key = TypeVar("Key")
Value = TypeVar("Value")


def resolve(model: nn.Module, plan: PlanOptions) -> Resolved:
    """Works the plan out, or raises a ShardingError. It changes nothing."""
    if not isinstance(model, nn.Module):
        raise ShardingError(f"A plan applies to a torch.nn.Module, not to a {type(model).__name__}.")
    names, modules = unique_names(model), modules_by_name(model)
    tensors = _list_tensors(names, Layout(plan.mesh))
    styles, outputs = _match_styles(plan, modules), _match_outputs(plan, modules)
    styles |= _vocabularies(plan, styles)
    halves = _follow_adapters(names, styles)
    every_style = styles | {half: styles[layer] for half, layer in halves.items()}
    _apply_styles(plan, names, every_style, tensors)
    _apply_layouts(model, plan, tensors)
    experts = expert_layers(model, styles)
    parts = place_experts(experts, plan, names, styles, tensors)
    _check_whole_tables(plan, names, styles)
    units = set[nn.Module]()
    if plan.fully_shard or plan.param_dtype:
        remote = {module for layer in experts for module in layer.within}
        units.update(_apply_units(model, plan, [placed for placed in tensors if placed not in parts], remote))
        units.update(join_expert_units(parts, plan, model) if units else ())
    _check_shared_memory(tensors)
    stages = place_stages(model, plan, names, tensors)
    styled = activation_rules(model, plan, names, styles, outputs)
    styled |= {half: replace(styled[layer], name=names[half], feeds=None) for half, layer in halves.items()}
    recomputed = lift_recomputed(experts, _chosen(model, plan.recompute, "recompute"))

    by_tensor = {placing.tensor: placing.rule(names) for placing in tensors}
    layers = []
    for module, name in names.items():
        output, is_local = outputs.get(module, (None, False))
        layers.append(
            replace(
                styled.get(module) or LayerRule(name),
                tensors=tuple(by_tensor[tensor] for tensor in own_tensors(module).values()),
                output=output,
                is_output_local=is_local,
                is_unit=module in units,
                is_recomputed=module in recomputed,
            )
        )
    return Resolved(model, plan, Rules(tuple(layers), stages), names)


def _list_tensors(names: dict[nn.Module, str], whole: Layout) -> list[Placing]:
    found: dict[Tensor, Placing] = {}
    for module, module_name in names.items():
        tensors = own_tensors(module)
        is_wrapped = isinstance(module, FSDPModule | nn.parallel.DistributedDataParallel)
        is_marked = plan_of(module) or "_parakit_replica" in vars(module)
        if is_marked or is_wrapped or any(map(is_distributed, tensors.values())):
            raise ShardingError(
                f"{repr(module_name) if module_name else 'The model'} is already sharded or replicated, and "
                "a plan applies to a plain model. Build the model again (a checkpoint carries its values "
                "over), or look at it as it is with pk.specs_of(model)."
            )
        for attribute, tensor in tensors.items():
            name = f"{module_name}.{attribute}" if module_name else attribute
            if nn.parameter.is_lazy(tensor):
                raise ShardingError(f"{name!r} has no shape yet. Run one batch through the lazy model first.")
            placed = found.setdefault(tensor, Placing(name, tensor, whole, whole))
            placed.owners.append((module, attribute))
    return list(found.values())


def _claim(claims: dict[Key, tuple[str, Value]], key: Key, name: str, pattern: str, value: Value) -> None:
    earlier, other = claims.setdefault(key, (pattern, value))
    if other != value:
        raise ShardingError(
            f"{name!r} gets {other} from the pattern {earlier!r}, but {value} from {pattern!r}. "
            "Narrow one of the two."
        )


def _match_styles(plan: PlanOptions, modules: dict[str, nn.Module]) -> dict[nn.Module, Style]:
    claims: dict[nn.Module, tuple[str, Style]] = {}
    layers = {name: wrapped_layers(module) for name, module in modules.items()}
    for pattern, style in plan.styles.items():
        if isinstance(style, Layout):
            continue
        if not (matched := select(pattern, layers)):
            suited = [name for name, found in layers.items() if style.suits(found[0])]
            raise no_match(pattern, "module", suited or modules)
        # A wildcard passes over what cannot be split, as long as it finds something that can.
        matched = {name: found for name, found in matched.items() if style.suits(found[0])} or matched
        wrappers = [modules[name] for name, found in matched.items() if found[0] is not modules[name]]
        inside = {inner for wrapper in wrappers for child in wrapper.children() for inner in child.modules()}
        for name, found in matched.items():
            for layer in found if modules[name] not in inside else ():
                _claim(claims, layer, name, pattern, style)
    return {module: claims[module][1] for module in modules.values() if module in claims}


def _vocabularies(plan: PlanOptions, styles: dict[nn.Module, Style]) -> dict[nn.Module, Style]:
    heads = {style.axis for style in styles.values() if isinstance(style, Colwise) and style.keep_split}
    return {
        table: Vocabulary(style.axis)
        for table, style in styles.items()
        if isinstance(table, nn.Embedding)
        and type(style) is Rowwise
        and style.axis in heads.difference(plan.batch_axes)
        and table.num_embeddings >= plan.mesh.axis_size(style.axis) ** 2  # No rank's piece is empty.
    }


def _follow_adapters(
    names: dict[nn.Module, str], styles: dict[nn.Module, Style]
) -> dict[nn.Module, nn.Module]:
    """Each half of an adapter that has no style of its own, with the split layer that it follows."""
    halves = {}
    for wrapper, name in names.items():
        if (layer := wrapped_layers(wrapper)[0]) is not wrapper and layer in styles:
            halves.update(dict.fromkeys(adapter_halves(name, wrapper, styles[layer]), layer))
    return {half: layer for half, layer in halves.items() if half not in styles}


def _match_outputs(plan: PlanOptions, modules: dict[str, nn.Module]) -> dict[nn.Module, tuple[Layout, bool]]:
    claims: dict[nn.Module, tuple[str, tuple[Layout, bool]]] = {}
    called = {name: module for name, module in modules.items() if has_forward(module)}
    for pattern, layout in plan.outputs.items():
        if not (matched := select(pattern, called)):
            raise no_match(pattern, "module with a forward", called)
        is_local = isinstance(plan.local_outputs, tuple) and pattern in plan.local_outputs
        for name, module in matched.items():
            _claim(claims, module, name, pattern, (layout, is_local))
    return {module: output for module, (_, output) in claims.items()}


def _apply_styles(
    plan: PlanOptions, names: dict[nn.Module, str], styles: dict[nn.Module, Style], tensors: list[Placing]
) -> None:
    for module, style in styles.items():
        is_along_context = plan.context in style.axes(plan.mesh) and plan.mesh.axis_size(plan.context) > 1
        if is_along_context and not (isinstance(style, Expertwise) and is_stacked(module)):
            raise ShardingError(
                f"Cannot give {names[module]!r} {style}: the ranks along context={plan.context!r} hold "
                "different tokens of a sequence. Split it along another axis, or leave it to fully_shard."
            )
    wanted = {module: style.layouts(names[module], module, plan.mesh) for module, style in styles.items()}
    for placed in tensors:
        layouts = {f"{names[m]}.{key}": wanted.get(m, {}).get(key, placed.split) for m, key in placed.owners}
        (first, layout), *others = layouts.items()
        for other, other_layout in others:
            if other_layout != layout:
                raise ShardingError(
                    f"{first!r} and {other!r} are one tensor, but the plan gives them {layout} and "
                    f"{other_layout}, which would break the tie. Split both alike (Rowwise on an embedding "
                    "goes with Colwise on its head), or leave both out of the plan."
                )
        owner, attribute = placed.owners[0]
        if attribute in wanted.get(owner, ()):
            placed.split = placed.layout = layout
            placed.spanned = styles[owner].axes(plan.mesh)


def _apply_layouts(model: nn.Module, plan: PlanOptions, tensors: list[Placing]) -> None:
    params, claims = parameters_by_name(model), dict[Tensor, tuple[str, Layout]]()
    for pattern, layout in plan.styles.items():
        if isinstance(layout, Layout):
            if not (matched := select(pattern, params)):
                raise no_match(pattern, "parameter", params)
            for name, param in matched.items():
                _claim(claims, param, name, pattern, layout)
    for placed in tensors:
        if placed.tensor not in claims:
            continue
        layout = claims[placed.tensor][1]
        if placed.spanned:
            raise ShardingError(f"{placed.name!r} has both a Layout and a style on its module. Keep one.")
        if len(layout.dims) > placed.tensor.ndim:
            raise ShardingError(
                f"Cannot give {placed.name!r} {layout}: its shape is {tuple(placed.tensor.shape)}. Name "
                "fewer dims."
            )
        placed.split = placed.layout = layout
        placed.spanned = tuple(axis for axes in layout.dims for axis in axes)
        placed.is_gathered = bool(placed.spanned)


def _check_whole_tables(
    plan: PlanOptions, names: dict[nn.Module, str], styles: dict[nn.Module, Style]
) -> None:
    for module, name in names.items():
        if is_table(module) and module not in styles:
            if module.max_norm is not None and plan.batch_axes:
                raise ShardingError(
                    f"{name!r} has max_norm, which rewrites the rows that a rank looks up, so the ranks' "
                    "copies would drift apart. Remove it, and renormalise after each optimizer step."
                )
            if module.sparse and (plan.fully_shard or plan.param_dtype):
                raise ShardingError(f"FSDP cannot reduce the sparse gradient of {name!r}. Use sparse=False.")


def _check_shared_memory(tensors: list[Placing]) -> None:
    first: dict[int, Placing] = {}
    for placed in tensors:
        if placed.tensor.layout == torch.strided and not placed.tensor.is_meta and placed.tensor.numel():
            other = first.setdefault(placed.tensor.data_ptr(), placed)
            if other is not placed and any(p.spanned or p.unit is not None for p in (placed, other)):
                raise ShardingError(
                    f"{other.name!r} and {placed.name!r} are two tensors in the same memory, a tie that "
                    "sharding would break. Make them one parameter, as in head.weight = embed.weight, or "
                    "clone one."
                )


def _chosen(model: nn.Module, rule: ModuleRule, option: str) -> set[nn.Module]:
    for kind in rule if isinstance(rule, tuple) else ():
        if not select_modules(model, kind, option):
            present = sorted({type(module).__name__ for module in model.modules() if has_forward(module)})
            stale = (
                " The model was built from an earlier definition of it." if kind.__name__ in present else ""
            )
            raise ShardingError(
                f"`{option}` names the class {kind.__name__}, but the model calls no module of that "
                f"class.{stale} Its classes are: {', '.join(present)}."
            )
    return select_modules(model, rule, option)


def _apply_units(
    model: nn.Module, plan: PlanOptions, tensors: list[Placing], experts: set[nn.Module]
) -> list[nn.Module]:
    # FSDP takes no 0-d parameter, no empty piece, and none that is split along its own axes or several.
    managed = {
        placed.tensor: placed
        for placed in tensors
        if isinstance(placed.tensor, nn.Parameter)
        and placed.tensor.ndim
        and _fills_every_rank(placed, plan)
        and len(placed.spanned) <= 1
        and not set(placed.spanned) & set(plan.data_axes)
    }
    if not managed:
        return []
    if not has_forward(model):
        raise ShardingError(
            f"FSDP gathers parameters when the model is called, but a {type(model).__name__} has no forward. "
            "Shard the module that contains it."
        )
    if isinstance(plan.units, tuple):
        _chosen(model, plan.units, "units")
    ignored = {param for param in model.parameters() if param not in managed}
    chosen = select_modules(model, plan.units, "units", experts, ignored)
    units = find_units(model, chosen.__contains__, ignored_params=ignored)
    for module, unit in units.items():
        trained = {param.dtype: managed[param].name for param in unit.params if param.requires_grad}
        if len(trained) > 1:
            listed = " and ".join(f"{name!r} is {dtype}" for dtype, name in trained.items())
            raise ShardingError(
                f"The trainable parameters of an FSDP unit need one dtype, but {listed}. Convert them, or "
                "choose units that keep them apart."
            )
        for param in unit.params:
            _join_unit(managed[param], module, plan)
    return list(units)


def _fills_every_rank(placed: Placing, plan: PlanOptions) -> bool:
    if not placed.tensor.numel():
        return False
    filled = len(shards_under(placed.split, tuple(placed.tensor.shape)).boxes) if placed.spanned else 1
    return filled == plan.mesh.axis_size(placed.spanned) or placed.split.mesh != plan.mesh


def _join_unit(placed: Placing, unit: nn.Module, plan: PlanOptions) -> None:
    data, (rows, *rest) = data_mesh(plan), placed.split.dims or ((),)
    if data.shard is not None:
        # Inside an axis of one rank is the same as outside it, and torch records the latter.
        rows = (*rows, data.shard) if plan.mesh.axis_size(rows) > 1 else (data.shard, *rows)
    placed.unit, placed.layout = unit, Layout(data.mesh, rows, *rest)

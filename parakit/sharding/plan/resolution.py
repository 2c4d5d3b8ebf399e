"""Works out, without processes, what a plan does to each tensor of a model. Bad plans end here."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.shards import shards_under
from parakit.sharding.parallel.embeddings import tables
from parakit.sharding.parallel.marks import plan_of
from parakit.sharding.parallel.tensor.blocks import find_blocks
from parakit.sharding.plan.layers import is_linear, linear_layouts
from parakit.sharding.plan.patterns import modules_by_name, no_match, parameters_by_name, plain_name, select
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.styles import Style, Tablewise
from parakit.sharding.plan.units import ModuleRule, find_units, has_forward, own_tensors, select_modules
from parakit.sharding.training.stale import trained_parameter
from parakit.tensors.describe import is_distributed

if TYPE_CHECKING:
    from parakit.sharding.plan.sharding_plan import ShardingPlan

Key = TypeVar("Key")
Value = TypeVar("Value")


def resolve(model: nn.Module, plan: ShardingPlan) -> Resolved:
    """Works the plan out, or raises a ShardingError. It changes nothing."""
    if not isinstance(model, nn.Module):
        raise ShardingError(f"A plan applies to a torch.nn.Module, not to a {type(model).__name__}.")
    names = {module: plain_name(name) for name, module in model.named_modules()}
    modules = modules_by_name(model)
    placed = _list_tensors(names, Layout(plan.mesh))
    resolved = Resolved(
        model, plan, names, _match_styles(plan, modules), _match_outputs(plan, modules), placed
    )
    _apply_styles(resolved)
    _apply_layouts(resolved)
    _check_whole_tables(resolved)
    if plan.data_axes:
        _apply_units(resolved)
    _check_shared_memory(placed)
    resolved.blocks = find_blocks(model, plan, names, resolved.styles, resolved.outputs)
    resolved.recomputed = _chosen(model, plan.recompute, "recompute")
    return resolved


def _list_tensors(names: dict[nn.Module, str], whole: Layout) -> list[Placed]:
    found: dict[Tensor, Placed] = {}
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
            placed = found.setdefault(trained_parameter(tensor), Placed(name, tensor, [], whole, whole))
            placed.owners.append((module, attribute))
    return list(found.values())


def _claim(claims: dict[Key, tuple[str, Value]], key: Key, name: str, pattern: str, value: Value) -> None:
    earlier, other = claims.setdefault(key, (pattern, value))
    if other != value:
        raise ShardingError(
            f"{name!r} gets {other} from the pattern {earlier!r}, but {value} from {pattern!r}. "
            "Narrow one of the two."
        )


def _match_styles(plan: ShardingPlan, modules: dict[str, nn.Module]) -> dict[nn.Module, Style]:
    claims: dict[nn.Module, tuple[str, Style]] = {}
    layers = {name: m for name, m in modules.items() if is_linear(m) or tables.is_table(m)}
    for pattern, style in plan.styles.items():
        if not isinstance(style, Layout):
            # A wildcard passes over what cannot be split, as long as it finds something that can.
            matched = select(pattern, layers) or select(pattern, modules)
            if not matched:
                raise no_match(pattern, "module", layers or modules)
            for name, module in matched.items():
                _claim(claims, module, name, pattern, style)
    return {module: claims[module][1] for module in modules.values() if module in claims}


def _match_outputs(plan: ShardingPlan, modules: dict[str, nn.Module]) -> dict[nn.Module, tuple[Layout, bool]]:
    claims: dict[nn.Module, tuple[str, tuple[Layout, bool]]] = {}
    called = {name: module for name, module in modules.items() if has_forward(module)}
    for pattern, layout in plan.outputs.items():
        if not (matched := select(pattern, called)):
            raise no_match(pattern, "module with a forward", called)
        is_local = isinstance(plan.local_outputs, tuple) and pattern in plan.local_outputs
        for name, module in matched.items():
            _claim(claims, module, name, pattern, (layout, is_local))
    return {module: output for module, (_, output) in claims.items()}


def _apply_styles(resolved: Resolved) -> None:
    mesh, names = resolved.plan.mesh, resolved.names
    wanted: dict[nn.Module, dict[str, Layout]] = {}
    for module, style in resolved.styles.items():
        if tables.is_table(module):
            wanted[module] = {"weight": tables.table_layout(names[module], module, style, mesh)}
        else:
            wanted[module] = linear_layouts(names[module], module, style, mesh)
    for placed in resolved.placed:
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
            style = resolved.styles[owner]
            placed.split = placed.layout = layout
            placed.spanned = mesh.axis_names if isinstance(style, Tablewise) else (style.axis,)


def _apply_layouts(resolved: Resolved) -> None:
    params, claims = parameters_by_name(resolved.model), dict[Tensor, tuple[str, Layout]]()
    for pattern, layout in resolved.plan.styles.items():
        if isinstance(layout, Layout):
            if not (matched := select(pattern, params)):
                raise no_match(pattern, "parameter", params)
            for name, param in matched.items():
                _claim(claims, param, name, pattern, layout)
    for placed in resolved.placed:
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


def _check_whole_tables(resolved: Resolved) -> None:
    plan = resolved.plan
    for module, name in resolved.names.items():
        if tables.is_table(module) and module not in resolved.styles:
            if module.max_norm is not None and plan.batch_axes:
                raise ShardingError(
                    f"{name!r} has max_norm, which rewrites the rows that a rank looks up, so the ranks' "
                    "copies would drift apart. Remove it, and renormalise after each optimizer step."
                )
            if module.sparse and plan.data_axes:
                raise ShardingError(f"FSDP cannot reduce the sparse gradient of {name!r}. Use sparse=False.")


def _check_shared_memory(tensors: list[Placed]) -> None:
    first: dict[int, Placed] = {}
    for placed in tensors:
        if placed.tensor.layout == torch.strided and not placed.tensor.is_meta and placed.tensor.numel():
            other = first.setdefault(placed.tensor.data_ptr(), placed)
            if other is not placed and any(p.spanned or p.unit is not None for p in (placed, other)):
                raise ShardingError(
                    f"{other.name!r} and {placed.name!r} are two tensors in the same memory, a tie that "
                    "sharding would break. Make them one parameter, as in head.weight = embed.weight, or "
                    "clone one."
                )


def _chosen(model: nn.Module, rule: ModuleRule, option: str) -> list[nn.Module]:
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
    chosen = select_modules(model, rule, option)
    return [module for module in model.modules() if module in chosen]


def _apply_units(resolved: Resolved) -> None:
    model, plan = resolved.model, resolved.plan
    # FSDP takes no 0-d parameter, no empty piece, and none that is split along its own axes or several.
    managed = {
        placed.tensor: placed
        for placed in resolved.placed
        if placed.is_parameter
        and placed.tensor.ndim
        and _fills_every_rank(placed, plan)
        and len(placed.spanned) <= 1
        and not set(placed.spanned) & set(plan.data_axes)
    }
    if not managed:
        return
    if not has_forward(model):
        raise ShardingError(
            f"FSDP gathers parameters when the model is called, but a {type(model).__name__} has no forward. "
            "Shard the module that contains it."
        )
    if isinstance(plan.units, tuple):
        _chosen(model, plan.units, "units")
    units = find_units(model, plan.units, ignored_params=[p for p in model.parameters() if p not in managed])
    resolved.units = list(units)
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


def _fills_every_rank(placed: Placed, plan: ShardingPlan) -> bool:
    if not placed.tensor.numel():
        return False
    filled = len(shards_under(placed.split, tuple(placed.tensor.shape)).boxes) if placed.spanned else 1
    return filled == plan.mesh.axis_size(placed.spanned) or placed.split.mesh != plan.mesh


def _join_unit(placed: Placed, unit: nn.Module, plan: ShardingPlan) -> None:
    placed.unit = unit
    if plan.fully_shard is not None:
        rows, *rest = placed.split.dims or ((),)
        # Inside an axis of one rank is the same as outside it, and torch records the latter.
        nested = (*rows, plan.fully_shard) if plan.mesh.axis_size(rows) > 1 else (plan.fully_shard, *rows)
        placed.layout = Layout(plan.mesh, nested, *rest)

"""Gives the modules with an Expertwise style their forward passes."""

from __future__ import annotations

from torch import nn

from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.expert.listed import ListedExperts, finish_calls
from parakit.sharding.parallel.expert.load import Tally, mark_remote
from parakit.sharding.parallel.expert.stacked import StackedExperts
from parakit.sharding.parallel.wrapping import wrap_forward
from parakit.sharding.plan.experts import ExpertLayer, expert_layers
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.units import has_forward


def spread_experts(resolved: Resolved) -> None:
    layers = expert_layers(resolved.model, resolved.styles)
    held: dict[nn.Module, list[Placed]] = {}
    for placed in resolved.placed if layers else ():
        held.setdefault(placed.owners[0][0], []).append(placed)
    routers: dict[nn.Module, ListedExperts] = {}
    for layer in layers:
        tensors = {part: [p for m in part.modules() for p in held.get(m, ())] for part in layer.parts}
        mesh = next(p for each in tensors.values() for p in each).split.mesh
        tally = Tally(layer.module, resolved.names[layer.module], _owners(layer, resolved.plan.mesh, mesh))
        for part in layer.parts:
            mark_remote(part)
        if not layer.is_listed:
            wrap_forward(layer.caller, StackedExperts(layer, tensors[layer.caller], tally, resolved))
            continue
        if layer.caller not in routers:
            routers[layer.caller] = ListedExperts(layer, resolved)
            wrap_forward(layer.caller, routers[layer.caller])
        routers[layer.caller].add(layer, tensors, tally, resolved)
    if routers:
        _wait_before_collectives(list(routers), layers, held, resolved)


def _owners(layer: ExpertLayer, mesh: Mesh, of_layer: Mesh) -> tuple[tuple[int, ...], ...]:
    """The ranks of each expert: those groups along the experts' axes that hold the layer."""
    groups = [g for g in mesh.groups(layer.style.axes(mesh)) if any(rank in of_layer for rank in g)]
    return tuple(tuple(group[place] for group in groups) for place in layer.owners(mesh))


def _wait_before_collectives(
    routers: list[nn.Module],
    layers: list[ExpertLayer],
    held: dict[nn.Module, list[Placed]],
    resolved: Resolved,
) -> None:
    """A rank that has left the loop must not wait for the others elsewhere, as in a shared expert's FSDP."""
    remote = {module for layer in layers for module in layer.within}
    stacked = {layer.caller for layer in layers if not layer.is_listed}
    plan = resolved.plan
    for module in {inner for router in routers for inner in list(router.modules())[1:] if has_forward(inner)}:
        rule = resolved.layers[module]
        spanned = {axis for placed in held.get(module, ()) for axis in placed.spanned}
        communicates = (
            rule.is_unit or rule.output is not None or spanned & {*plan.batch_axes, *plan.data_axes}
        )
        if module in stacked or (communicates and module not in remote):
            module.register_forward_pre_hook(finish_calls, prepend=True)

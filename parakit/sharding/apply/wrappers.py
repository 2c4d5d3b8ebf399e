"""Gives each module the forward pass that its rule asks for."""

from __future__ import annotations

from functools import partial, singledispatch

from torch import nn

from parakit.sharding.parallel.activations import gathers
from parakit.sharding.parallel.activations.edges import with_whole_outputs
from parakit.sharding.parallel.activations.tensor import as_expected_gradient
from parakit.sharding.parallel.embeddings import tables
from parakit.sharding.parallel.lockstep import Lockstep
from parakit.sharding.parallel.resharding import OutputLayout, gather_for_use
from parakit.sharding.parallel.tensor.linear import SplitLinear
from parakit.sharding.parallel.tensor.own_rows import OwnRowsLinear
from parakit.sharding.parallel.tensor.vocabulary import split_vocabulary
from parakit.sharding.parallel.wrapping import recomputed, wrap_forward
from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.reductions import layer_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.styles import AlongAxis, Colwise, Style, Tablewise, Vocabulary
from parakit.sharding.plan.units import has_forward
from parakit.tensors.compat import patches


def wrap_modules(resolved: Resolved) -> None:
    """From the innermost wrapper to the outermost."""
    plan, model = resolved.plan, resolved.model
    gathers.report_afresh()
    owned: dict[nn.Module, list[Placed]] = {}
    for placed in resolved.placed:
        for module, _ in placed.owners if placed.spanned else ():
            owned.setdefault(module, []).append(placed)
    gathered = [
        (owner, placed) for placed in resolved.placed if placed.is_gathered for owner in placed.owners
    ]
    for module, style in resolved.styles.items():
        if (forward := style.forward(module, plan.mesh)) is not None:
            module.forward = forward
        elif not _compute_on_pieces(style, module, owned.get(module, []), resolved):
            gathered += [
                (owner, p) for p in owned.get(module, []) for owner in p.owners if owner[0] is module
            ]
    gather_for_use(resolved, gathered)
    for module, rule in resolved.layers.items():
        if isinstance(module, nn.TransformerEncoderLayer) and resolved.styles:
            module.register_forward_pre_hook(
                lambda *_: None
            )  # Without a hook it skips its children's forward.
        if rule.output is not None:
            wrap_forward(module, OutputLayout(rule, resolved.real_axes(plan.batch_axes), plan.grad_reduce))
        if rule.is_recomputed:
            wrap_forward(module, partial(recomputed, any(inner in owned for inner in module.modules())))
    if splits := any(rule.returns == "split" for rule in resolved.rules.layers):
        patches.convert_plain_gradients(as_expected_gradient)
    if not has_forward(model):
        return
    keeps_split = any(isinstance(style, Colwise) and style.keep_split for style in resolved.styles.values())
    if splits and not keeps_split:
        wrap_forward(model, with_whole_outputs)
    if axes := resolved.lockstep_axes():
        wrap_forward(model, Lockstep(plan.mesh, axes, plan.batch_axes))


@singledispatch
def _compute_on_pieces(style: Style, module: nn.Module, split: list[Placed], resolved: Resolved) -> bool:
    """Replaces the forward of a layer with a built-in style. False for any other style."""
    return False


@_compute_on_pieces.register
def _(style: AlongAxis | Tablewise, module: nn.Module, split: list[Placed], resolved: Resolved) -> bool:
    plan, rule = resolved.plan, resolved.layers[module]
    if isinstance(style, AlongAxis) and not is_table(module):
        has_own_rows = style.axis in resolved.real_axes(plan.batch_axes)
        module.forward = (OwnRowsLinear if has_own_rows else SplitLinear)(module, rule, plan).forward
        return True
    scale = layer_scale(resolved, split[0])
    tables.shard_table(module, style, plan.mesh, batch=plan.batch_axes, grad_scale=scale, name=rule.name)
    if plan.param_dtype is not None:
        module.register_forward_hook(lambda _, __, rows: rows.to(plan.param_dtype))
    return True


@_compute_on_pieces.register
def _(style: Vocabulary, module: nn.Module, split: list[Placed], resolved: Resolved) -> bool:
    split_vocabulary(module, style.axis, resolved.plan)
    return True

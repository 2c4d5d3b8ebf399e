"""Gives each module the forward pass that its rule asks for."""

from __future__ import annotations

from functools import partial, singledispatch

from torch import nn

from parakit.sharding.parallel.activations import gathers
from parakit.sharding.parallel.activations.edges import with_whole_outputs
from parakit.sharding.parallel.activations.tensor import as_expected_gradient
from parakit.sharding.parallel.context.blocks import SplitInputs, without_fast_path
from parakit.sharding.parallel.context.parameters import take_terms, taking_terms
from parakit.sharding.parallel.context.rows import Groups
from parakit.sharding.parallel.embeddings import tables
from parakit.sharding.parallel.expert.balancing import balance_globally
from parakit.sharding.parallel.expert.spreading import spread_experts
from parakit.sharding.parallel.lockstep import Lockstep
from parakit.sharding.parallel.resharding import OutputLayout, gather_for_use
from parakit.sharding.parallel.tensor.linear import SplitLinear
from parakit.sharding.parallel.tensor.own_rows import OwnRowsLinear
from parakit.sharding.parallel.tensor.vocabulary import split_ids, split_vocabulary
from parakit.sharding.parallel.wrapping import recomputed, wrap_forward
from parakit.sharding.plan.layers import is_table
from parakit.sharding.plan.reductions import layer_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.sequences import splitting_axes
from parakit.sharding.plan.styles import AlongAxis, Colwise, Expertwise, Style, Tablewise, Vocabulary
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
    spread_experts(resolved)
    balance_globally(resolved)
    for module, style in resolved.styles.items():
        if isinstance(style, Expertwise):
            continue
        if (forward := style.forward(module, plan.mesh)) is not None:
            module.forward = forward
        elif not _compute_on_pieces(style, module, owned.get(module, []), resolved):
            gathered += [
                (owner, p) for p in owned.get(module, []) for owner in p.owners if owner[0] is module
            ]
    groups = Groups.of(plan) if plan.context or plan.sequence else Groups()
    splitting = {
        module: rule.sequence_dim
        for module, rule in resolved.layers.items()
        if rule.sequence_dim is not None and rule.style is None
    }
    for table in [module for module in splitting if isinstance(module, nn.Embedding)]:
        split_ids(table, plan, splitting.pop(table))
    gather_for_use(resolved, gathered)
    for module, rule in resolved.layers.items():
        if isinstance(module, nn.TransformerEncoderLayer) and (resolved.styles or splitting):
            module.register_forward_pre_hook(
                lambda *_: None
            )  # Without a hook it skips its children's forward.
        if isinstance(module, nn.MultiheadAttention) and splitting:
            wrap_forward(module, without_fast_path)
        if rule.output is not None:
            wrap_forward(module, OutputLayout(rule, resolved.real_axes(plan.batch_axes), plan.grad_reduce))
        if module in splitting:
            wrap_forward(module, SplitInputs(groups, splitting[module], splits_masks=True))
        if rule.is_recomputed:
            wrap_forward(module, partial(recomputed, any(inner in owned for inner in module.modules())))
            if module in splitting:  # What is kept is the split input, and one mask for all blocks.
                wrap_forward(module, SplitInputs(groups, splitting[module], splits_masks=False))
    if groups.context is not None:
        for unit, members in resolved.parameters_by_unit().items():
            if unit is None:
                take_terms(members, groups.context)
            else:
                wrap_forward(unit, partial(taking_terms, members, groups.context))
    if splits := any(
        rule.returns == "split" or rule.sequence_dim is not None for rule in resolved.rules.layers
    ):
        patches.convert_plain_gradients(as_expected_gradient)
    if not has_forward(model):
        return
    keeps_split = any(isinstance(style, Colwise) and style.keep_split for style in resolved.styles.values())
    if splits and not keeps_split and groups.context is None:
        wrap_forward(model, with_whole_outputs)
    together = {*resolved.lockstep_axes(), *splitting_axes(plan)}
    if axes := tuple(axis for axis in plan.mesh.axis_names if axis in together):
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
    split_vocabulary(module, style.axis, resolved.plan, resolved.layers[module].sequence_dim)
    return True

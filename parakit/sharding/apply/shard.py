"""Applies a sharding plan to a model."""

from __future__ import annotations

import itertools
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh, ranks_were_listed
from parakit.geometry.spec import TensorSpec
from parakit.geometry.text import format_count, format_ranks
from parakit.sharding.apply.meta import FilledCheck
from parakit.sharding.apply.start_values import Init, as_kind_of, start_values, valueless_copy
from parakit.sharding.apply.wrappers import wrap_modules
from parakit.sharding.parallel.data import unsynchronised
from parakit.sharding.parallel.data.fsdp import apply_fsdp
from parakit.sharding.parallel.data.reduction import reduce_gradients
from parakit.sharding.parallel.marks import mark
from parakit.sharding.parallel.pieces import laid_out_like
from parakit.sharding.parallel.pipeline.holdings import Holdings, install_absent
from parakit.sharding.parallel.pipeline.runner import Runner
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolution import resolve
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.stage_view import stage_view
from parakit.sharding.stale import mark_replaced, trained_parameter
from parakit.sharding.training.stock import support_stock_training
from parakit.tensors.compat.fsdp import TAKES_ANY_RANK_ORDER
from parakit.tensors.compat.trainer import refuse_trainer
from parakit.tensors.dtensor import from_local, local_part
from parakit.tensors.groups import check_fits, current_rank, device_mesh, gather_values, group_of, turn_to

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, plan: PlanOptions, *, init: Init = False) -> Model:
    """Shards a model in place, and returns it. Every rank of the plan's mesh calls this.

    Sharded parameters become DTensors and keep their names and order; make the optimizer afterwards. All
    ranks start from the lowest rank's values. A bad plan raises on every rank, before anything is changed.

    Of a model on the meta device each rank allocates only its own pieces, to be filled by `load`. Or pass
    `init=True` to run the modules' own initialisers, or a function as for `Module.apply`.

    >>> def piece():
    ...     model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 4))
    ...     pk.shard(model, pk.ShardingPlan(pk.Mesh(tp=2), {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")}))
    ...     return tuple(model[0].weight.to_local().shape), tuple(model(torch.ones(5, 4)).shape)
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(piece)
    [((3, 4), (5, 4)), ((3, 4), (5, 4))]
    """
    if not isinstance(plan, PlanOptions):
        raise ShardingError(f"shard takes a model and then a pk.ShardingPlan, not a {type(plan).__name__}.")
    resolved = _resolve_together(model, plan, init)
    device_mesh(plan.mesh)
    turn_to(plan.mesh)
    pieces, valueless = start_values(resolved, init)
    install(resolved, pieces, valueless)
    return model


def install(whole: Resolved, pieces: dict[Placed, Tensor], valueless: list[Placed]) -> None:
    """Applies the rules, given this rank's piece of each tensor. A dry run starts here."""
    model, plan, resolved, runner = whole.model, whole.plan, whole, None
    if plan.pipeline is not None:
        resolved, runner = stage_view(whole, current_rank()), Runner(whole)
        install_absent(whole, resolved)
    _place_tensors(resolved, plan, {placed.name: pieces.pop(placed) for placed in whole.placed})
    if runner is not None:
        runner.holdings = Holdings(whole, resolved)
    wrap_modules(resolved)
    reduce_gradients(resolved)
    if runner is not None:
        runner.holdings.put_away()
    support_stock_training()
    if unfilled := {placed.name for placed in valueless}:
        _guard_blanks(resolved, [placed for placed in resolved.placed if placed.name in unfilled])
    if plan.mesh.size > 1:
        refuse_trainer(model)
    if plan.batch_axes:
        unsynchronised.watch(model)
    for placed in (*whole.placed, *resolved.placed):
        placed.tensor = valueless_copy(placed)  # Hooks keep `placed`, which must not keep the whole tensor.


def _resolve_together(model: nn.Module, plan: PlanOptions, init: Init) -> Resolved:
    """Resolves the plan, and raises on every rank if any has a fault or a different result."""
    check_fits(Mesh(rank=1))
    mesh, world = plan.mesh, range(dist.get_world_size())
    is_subset = ranks_were_listed(mesh) and set(mesh.ranks) < set(world)
    if is_subset and current_rank() not in mesh:
        raise ShardingError(
            f"Rank {current_rank()} is not in {mesh}. Call pk.shard only on the mesh's ranks."
        )
    ranks = sorted(mesh.ranks) if is_subset else list(world)
    try:
        check_fits(mesh)
        if mesh.size < len(ranks):
            raise ShardingError(
                f"{mesh} has {format_count(mesh.size, 'rank')}, but the world has {len(ranks)}. Make the "
                f"sizes multiply to {len(ranks)}, or choose ranks with .with_ranks([...]) and shard on "
                "those alone."
            )
        if not TAKES_ANY_RANK_ORDER and list(mesh.ranks) != ranks:
            raise ShardingError(
                f"torch {torch.__version__} cannot shard over {mesh}. Upgrade to torch 2.13, or keep the "
                "ranks ascending."
            )
        if not isinstance(init, bool) and not callable(init):
            raise ShardingError(f"`init` is True, False or a function of a module, not {init!r}.")
        resolved = resolve(model, plan)
        for placed in resolved.placed:
            trained_parameter(placed.tensor)  # Raises for one that an earlier call has replaced.
    except Exception as error:
        gather_values(str(error), group_of(ranks))
        raise
    facts = gather_values(_facts(resolved, init), group_of(ranks))
    if failed := [rank for rank, theirs in zip(ranks, facts, strict=True) if isinstance(theirs, str)]:
        raise ShardingError(f"The plan failed on {format_ranks(failed)}: {facts[ranks.index(failed[0])]}")
    for rank, theirs in zip(ranks, facts, strict=True):
        for first, other in itertools.zip_longest(facts[0], theirs, fillvalue="nothing more"):
            if first != other:
                raise ShardingError(
                    f"The ranks have different models or plans: rank {ranks[0]} has {first}, but rank "
                    f"{rank} has {other}. Build the same on every rank."
                )
    return resolved


def _facts(resolved: Resolved, init: Init) -> list[str]:
    plan, layers = resolved.plan, resolved.rules.layers
    options = ("mesh", "fully_shard", "replicate", "batch_axes", "grad_reduce", "param_dtype", "reduce_dtype")
    splits = ("sequence", "context", "pipeline", "microbatches", "reduce_once")
    return [
        *(f"{option}={getattr(plan, option)!r}" for option in (*options, *splits)),
        f"init={bool(init)}",
        *(f"{rule.name!r} as {rule.style}" for rule in layers if rule.style is not None),
        *(f"{p.name!r} as {p.spec}, requires_grad={p.tensor.requires_grad}" for p in resolved.placed),
        *(f"the stage {stage}" for stage in resolved.rules.stages),
        *(f"the unit {rule.name!r}" for rule in layers if rule.is_unit),
        *(f"{rule.name!r} recomputed" for rule in layers if rule.is_recomputed),
        *(f"the output of {r.name!r} as {r.output}, local={r.is_output_local}" for r in layers if r.output),
    ]


def _place_tensors(resolved: Resolved, plan: PlanOptions, pieces: dict[str, Tensor]) -> None:
    """Shards stand-ins on the meta device, which costs no memory, and then puts the real pieces in.

    `plan` is the user's. Of a pipeline, `resolved` has only this rank's stages.
    """
    for placed in resolved.placed:
        if placed.spanned or placed.unit is not None:
            placed.install(as_kind_of(placed, _stand_in(placed, resolved.plan.mesh)))
    if resolved.units:
        apply_fsdp(resolved)
    for module, rule in resolved.layers.items():
        # One without tensors, such as an activation, may be shared by every model of the process.
        is_changed = rule.style is not None or rule.output is not None or rule.is_recomputed
        if module is resolved.model or is_changed or [*module.parameters(), *module.buffers()]:
            mark(module, plan)
    for placed in resolved.placed:
        old, piece = placed.tensor, pieces.pop(placed.name)
        if placed.current() is old and not old.is_meta and plan.pipeline is None:
            old.data = piece
        else:
            new = as_kind_of(placed, laid_out_like(placed.current(), piece))
            vars(new).update({name: value for name, value in vars(old).items() if name not in vars(new)})
            placed.install(new)
            if placed.is_parameter:
                mark_replaced(old, placed.name)
        if placed.is_parameter:
            covered = {
                *placed.spanned,
                *plan.batch_axes,
                *(plan.data_axes if placed.unit is not None else ()),
            }
            for module, attribute in placed.owners:
                mark(module, plan).axes[attribute] = tuple(a for a in plan.mesh.axis_names if a in covered)


def _stand_in(placed: Placed, mesh: Mesh) -> Tensor:
    whole = torch.empty(placed.tensor.shape, dtype=placed.tensor.dtype, device="meta")
    if not placed.spanned:
        return whole
    axes = [axis for axis in mesh.axis_names if axis in placed.spanned] if placed.split.mesh == mesh else None
    spec = TensorSpec(whole.shape, whole.dtype, placed.split)
    return from_local(local_part(whole, placed.split), spec, axes=axes)


def _guard_blanks(resolved: Resolved, valueless: list[Placed]) -> None:
    model = resolved.model
    model.register_forward_pre_hook(FilledCheck(resolved, valueless), prepend=True)
    # The pieces are allocated already. Allocating them again would only trade the blanks for garbage.
    vars(model)["to_empty"] = lambda **_: model

"""Data parallelism with whole copies, in place and beside sharded parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Axes, Mesh
from parakit.sharding.parallel import marks
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.sharding.parallel.data.replica import Place, Replica, replica_of
from parakit.sharding.parallel.data.unsynchronised import watch
from parakit.sharding.plan.styles import Style
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import check_fits, current_world_size, gather_values, group_of

Model = TypeVar("Model", bound=nn.Module)

_UNSUPPORTED_OPTIONS = {"self", "module", "device_mesh", "mixed_precision"}


def replicate(
    module: Model,
    *,
    ignored_modules: Iterable[nn.Module] = (),
    mesh: Mesh | None = None,
    axes: Axes = None,
    grad_reduce: Literal["mean", "sum"] | None = None,
    **ddp_options: Any,
) -> Model:
    """Keeps a module's parameters equal on all ranks, as DDP does, but in place. Returns the module.

    The ranks are those of the world, or of `mesh`, or of its `axes`; all start from the lowest one's values.
    Ignored modules and sharded parameters are left alone. `grad_reduce` is that of the module's
    ShardingPlan if it has one, else "mean". Other options are DistributedDataParallel's, whose `no_sync`
    and `register_comm_hook` become methods of the module. A second call replaces the first.

    >>> def gradient():
    ...     model = pk.replicate(torch.nn.Linear(1, 1), grad_reduce="sum")
    ...     model(torch.ones(3, 1)).sum().backward()
    ...     return model.bias.grad.item()
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(gradient)
    [6.0, 6.0]
    """
    ranks, group = _find_group(mesh, axes, ddp_options.pop("process_group", None))
    try:
        _check_options(module, ddp_options)
        ignored = _list_ignored(module, ignored_modules)
        owners = _list_owners(module, ignored)
        places = _list_places(module, owners, ignored)
        reduction = _choose_reduction(module, grad_reduce, ranks)
        facts: Any = [("grad_reduce", reduction), *_describe(module, places)]
    except ShardingError as error:
        gather_values(str(error), group)
        raise
    _compare(gather_values(facts, group), ranks)

    if earlier := replica_of(module):
        earlier.remove()
    # An ignored module with sharded parameters is its plan's business, and the plan goes on reducing it.
    unplanned = [
        m for top in ignored if not any(map(is_distributed, top.parameters())) for m in top.modules()
    ]
    taken = {*places, *((m, name) for m in unplanned for name, _ in m.named_parameters(recurse=False))}
    for reducer in Reducer.within(module):
        if not any(replica.owns(reducer) for replica in Replica.all()):
            reducer.release(taken)
    for owner, name in taken:
        marks.release(owner, name)
    Replica(module, owners, places, ignored, ranks, group, reduction, ddp_options)
    watch(module)
    return module


def _find_group(mesh: Mesh | None, axes: Axes, given: Any) -> tuple[tuple[int, ...], dist.ProcessGroup]:
    if given is not None:
        if mesh is not None or axes is not None:
            raise ShardingError("Pass either mesh= or process_group= to replicate, not both.")
        return tuple(dist.get_process_group_ranks(given)), given
    if mesh is None and axes is not None:
        raise ShardingError(f"axes={axes!r} needs the mesh that has them. Pass mesh= too.")
    mesh = Mesh(world=current_world_size()) if mesh is None else mesh
    if not isinstance(mesh, Mesh):
        raise ShardingError(
            f"`mesh` must be a pk.Mesh, not a {type(mesh).__name__}. For a DeviceMesh, pass "
            "process_group=device_mesh.get_group()."
        )
    check_fits(mesh)
    names, rank = mesh.resolve(axes) or mesh.axis_names, dist.get_rank()
    if rank not in mesh:
        raise ShardingError(f"Rank {rank} is not in {mesh}. Call pk.replicate only on the mesh's ranks.")
    ranks = tuple(sorted(next(group for group in mesh.groups(names) if rank in group)))
    return ranks, group_of(ranks, () if names == ("world",) else names)


def _check_options(module: nn.Module, options: dict[str, Any]) -> None:
    if not isinstance(module, nn.Module):
        raise ShardingError(f"replicate needs a torch.nn.Module, not a {type(module).__name__}.")
    known = [
        p for p in inspect.signature(DistributedDataParallel).parameters if p not in _UNSUPPORTED_OPTIONS
    ]
    for option in options:
        if option not in known:
            raise ShardingError(
                f"replicate has no option {option!r}. Its own are ignored_modules, mesh, axes and "
                f"grad_reduce; those of DDP are {', '.join(known)}."
            )


def _list_ignored(module: nn.Module, given: Iterable[nn.Module]) -> list[nn.Module]:
    if isinstance(given, nn.Module | str) or not isinstance(given, Iterable):
        raise ShardingError("`ignored_modules` is a list of modules, as in ignored_modules=[model.sparse].")
    ignored, inside = list(given), set(module.modules())
    for entry in ignored:
        if not isinstance(entry, nn.Module) or entry not in inside:
            raise ShardingError(
                f"`ignored_modules` has a {type(entry).__name__} that is not a module within this "
                f"{type(module).__name__}. List its submodules themselves, as in [model.sparse]."
            )
    return ignored


def _list_owners(module: nn.Module, ignored: list[nn.Module]) -> list[nn.Module]:
    """The modules that nothing else keeps in step."""
    plan = marks.plan_of(module)
    if isinstance(module, FSDPModule) or (plan is not None and plan.fully_shard is not None):
        raise ShardingError(
            f"This {type(module).__name__} is fully sharded, so FSDP reduces its gradients already. For "
            "whole copies beside FSDP, give the ShardingPlan a replicate= axis instead."
        )
    if isinstance(module, DistributedDataParallel):
        raise ShardingError("This module is wrapped in DDP already. Use either DDP or pk.replicate.")
    if (outer := Replica.covering(module)) is not None and outer.module is not module:
        raise ShardingError(
            f"This {type(module).__name__} is replicated already, within a {type(outer.module).__name__}. "
            "To give it options of its own, replicate it first and the whole model afterwards."
        )
    wrapped = [
        child
        for child in list(module.modules())[1:]
        if isinstance(child, FSDPModule | DistributedDataParallel) or replica_of(child)
    ]
    skipped = {inner for top in (*ignored, *wrapped) for inner in top.modules()}
    return [owner for owner in module.modules() if owner not in skipped]


def _list_places(module: nn.Module, owners: list[nn.Module], ignored: list[nn.Module]) -> list[Place]:
    left_alone = {param for top in ignored for param in top.parameters()}
    elsewhere = {
        param for replica in Replica.all() if replica.module is not module for param in replica.params()
    }
    names = {param: name for name, param in module.named_parameters()}
    places = []
    for owner in owners:
        for attribute, param in owner.named_parameters(recurse=False, remove_duplicate=False):
            if is_distributed(param) or param in elsewhere:
                continue
            if param in left_alone:
                raise ShardingError(
                    f"{names[param]!r} is shared by an ignored module and a replicated one. "
                    "Ignore both or neither."
                )
            if nn.parameter.is_lazy(param) or param.is_meta:
                raise ShardingError(
                    f"{names[param]!r} has no values yet. Load or initialise the model first."
                )
            places.append((owner, attribute))
    if not places:
        sharded = [is_distributed(param) for param in names]
        cause = "is fully sharded" if sharded and all(sharded) else "has no parameter left to replicate"
        raise ShardingError(
            f"This {type(module).__name__} {cause}. Replicate only the parts with plain parameters; to keep "
            "copies of sharded ones in step, give their ShardingPlan a replicate= axis."
        )
    return places


def _choose_reduction(module: nn.Module, asked: str | None, ranks: tuple[int, ...]) -> str:
    if asked not in (None, "mean", "sum"):
        raise ShardingError(f"grad_reduce is 'mean' or 'sum', not {asked!r}.")
    plans = [plan for inner in module.modules() if (plan := marks.plan_of(inner)) is not None]
    reduction = asked or next((plan.grad_reduce for plan in plans), "mean")
    for plan in plans if reduction == "sum" else ():
        # Only an axis that splits something makes its ranks share a batch.
        split = {axis for style in plan.styles.values() for axis in _axes_of(style, plan.mesh)}
        split.difference_update(plan.batch_axes)
        twins = plan.mesh.groups([axis for axis in plan.mesh.axis_names if axis in split])
        if any(len(set(group) & set(ranks)) > 1 for group in twins):
            raise ShardingError(
                f"Some of these ranks share a batch under their plan on {plan.mesh}, so a sum would count it "
                "several times. Name the batch axes, as in replicate(model, mesh=mesh, axes='dp')."
            )
    return reduction


def _axes_of(style: Style | Layout, mesh: Mesh) -> tuple[str, ...]:
    if isinstance(style, Layout):
        return tuple(axis for axes in style.dims for axis in axes)
    return style.axes(mesh)


def _describe(module: nn.Module, places: list[Place]) -> list[tuple[str, str]]:
    chosen = {getattr(*place) for place in places}
    return [
        (name, f"{tuple(param.shape)} {param.dtype}{'' if param.requires_grad else ', frozen'}")
        for name, param in module.named_parameters()
        if param in chosen
    ]


def _compare(facts: list[Any], ranks: tuple[int, ...]) -> None:
    for rank, theirs in zip(ranks, facts, strict=True):
        if isinstance(theirs, str):
            raise ShardingError(f"replicate failed on rank {rank}: {theirs}")
    for rank, theirs in zip(ranks, facts, strict=True):
        for first, other in zip(
            [*facts[0], ("nothing", "more")], [*theirs, ("nothing", "more")], strict=False
        ):
            if first != other:
                raise ShardingError(
                    f"The ranks would replicate different things: rank {ranks[0]} has {' '.join(first)}, but "
                    f"rank {rank} has {' '.join(other)}. Build the same model on every rank."
                )

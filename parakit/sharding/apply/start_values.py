"""The values that each rank starts from: its piece of the lowest rank's model, or of a fresh one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.apply.initialisers import Build, Recipe, Step
from parakit.sharding.apply.meta import blank, is_blank
from parakit.sharding.parallel import randomness
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.tensors.compat.steps import version_of
from parakit.tensors.dtensor import local_part
from parakit.tensors.groups import current_rank, default_device, gather_values, group_of

Init = bool | Callable[[nn.Module], Any]


def overwritten(_: nn.Module) -> None:
    """As `init`: the caller fills every stored tensor at once, so their pieces are only allocated."""


def start_values(resolved: Resolved, init: Init) -> tuple[dict[Placed, Tensor], list[Placed]]:
    """This rank's piece of each tensor, and the tensors that had no values. The model stays as it is."""
    is_overwritten = init is overwritten
    init = False if is_overwritten else init
    mesh, device = resolved.plan.mesh, default_device()
    source, group = min(mesh.ranks), group_of(sorted(mesh.ranks))
    everyone = gather_values(([_digest(p.tensor) for p in resolved.placed], randomness.get_states()), group)
    pieces, missing = {}, []
    for placed, *digests in zip(resolved.placed, *(digests for digests, _ in everyone), strict=True):
        if digests[0] == "meta":
            if set(digests) != {"meta"}:
                raise ShardingError(
                    f"{placed.name!r} starts from the values of rank {source}, but is on the meta device "
                    f"there and not on every other rank. Build the real model on rank {source}, or on none."
                )
            missing.append(placed)
            continue
        whole = placed.tensor.detach()
        if len(set(digests)) > 1 or digests[0] is None:
            is_source = current_rank() == source
            whole = (
                whole.to(device).contiguous() if is_source else whole.new_empty(whole.shape, device=device)
            )
            dist.broadcast(_bytes(whole), source, group)
        pieces[placed] = _piece(whole, placed)

    # No checkpoint holds the buffers that are not in the state dict, so those are always computed.
    stored = {id(value) for value in resolved.model.state_dict(keep_vars=True).values()}
    computed = [
        placed for placed in missing if init or not (placed.is_parameter or id(placed.tensor) in stored)
    ]
    if computed:
        build = Build(resolved.model, compares=init is True)
        with randomness.following(everyone[0][1]), torch.no_grad(), _without_values(resolved):
            pieces.update(_initialise(resolved, computed, init, build))
    for placed in missing:
        if placed not in pieces:
            like = local_part(placed.tensor, placed.layout)
            is_due = is_overwritten and placed not in computed
            pieces[placed] = like.new_empty(like.shape, device=device) if is_due else blank(like, device)
    return pieces, computed if is_overwritten else missing


def as_kind_of(placed: Placed, values: Tensor) -> Tensor:
    """The values as a parameter, if that is what goes in this place."""
    return nn.Parameter(values, placed.tensor.requires_grad) if placed.is_parameter else values


def _initialise(
    resolved: Resolved, wanted: list[Placed], init: Init, build: Build
) -> Iterator[tuple[Placed, Tensor]]:
    """Makes one module's tensors whole at a time, so that every piece is that of one process's model."""
    by_owners: dict[tuple[nn.Module, ...], list[Placed]] = {}
    for placed in wanted:
        by_owners.setdefault(tuple(dict.fromkeys(module for module, _ in placed.owners)), []).append(placed)
    untouched = _never_written(resolved)
    for owners, members in by_owners.items():
        if callable(init):
            parents = dict.fromkeys(p for owner in owners for p in build.paths[owner][:-1] if p not in owners)
            in_turn = (*owners, *sorted(parents, key=lambda parent: -len(build.paths[parent])))
            _run(members, [partial(init, module) for module in in_turn])
        else:
            recipe = build.recipe(owners)
            if init and not recipe.is_adapter and not recipe.doubt:
                recipe = _fitted(recipe, members, is_copy=build.paths[owners[0]][-2:][0] in untouched)
            _follow(recipe, members)
        for placed in members:
            if not placed.current().is_meta:
                yield placed, _piece(placed.current().detach().to(placed.tensor.dtype), placed)
            placed.install(valueless_copy(placed))


def _run(members: list[Placed], steps: Iterable[Step], *, with_values: bool = True) -> list[Tensor]:
    """Puts new tensors in these places, runs the steps, and returns what is there then."""
    for placed in members:
        fresh = blank(placed.tensor, torch.device("cpu")) if with_values else valueless_copy(placed)
        placed.install(as_kind_of(placed, fresh))
    for step in steps:
        step()
    return [placed.current() for placed in members]


def _follow(recipe: Recipe, members: list[Placed]) -> None:
    if recipe.doubt or recipe.unless_applied is not None:
        tensors = _run(members, recipe.later)
        if not any(t.is_meta or is_blank(t) or (t.is_floating_point() and t.isnan().any()) for t in tensors):
            return
    if recipe.doubt:
        raise _cannot_initialise(members[0], recipe.doubt)
    _run(members, [*recipe.own, *recipe.later])


def _fitted(recipe: Recipe, members: list[Placed], is_copy: bool) -> Recipe:
    """A meta tensor has no values, but counts its writes. That shows those that the recipe lacks."""

    def writes_of(later: Iterable[Step]) -> list[int]:
        return [version_of(tensor) for tensor in _run(members, [*recipe.own, *later], with_values=False)]

    found = [version_of(placed.tensor) for placed in members]
    if recipe.declared is not None:
        most = least = [version_of(getattr(recipe.declared, p.owners[0][1], p.tensor)) for p in members]
    else:
        most, least = writes_of(recipe.later), writes_of(())
        if (
            recipe.unless_applied is not None
            and any(found)
            and most != found == writes_of(recipe.unless_applied)
        ):
            recipe = replace(
                recipe, later=recipe.unless_applied, unless_applied=None
            )  # It was added afterwards.
    for placed, count, low, high in zip(members, found, least, most, strict=True):
        owner = placed.owners[0][0]
        if count > high and (high or recipe.declared is not None):
            raise _cannot_initialise(placed, "code other than its modules' initialisers has written to it")
        # The constructors of torch's own layers always write. A copy of a layer counts from 0 again.
        if count == 0 < low and not is_copy and type(owner).__module__.startswith("torch.nn."):
            doubt = f"it was not made by its {type(owner).__name__}, but put there or copied"
            return Recipe(doubt=doubt, later=recipe.later if recipe.declared is None else ())
    return recipe


def _never_written(resolved: Resolved) -> set[nn.Module]:
    written = {owner for placed in resolved.placed if version_of(placed.tensor) for owner, _ in placed.owners}
    return {module for module in resolved.names if written.isdisjoint(module.modules())}


def _cannot_initialise(placed: Placed, reason: str) -> ShardingError:
    return ShardingError(
        f"Cannot tell how an ordinary build would initialise {placed.name!r}: {reason}. Build that layer "
        "outside the meta device, pass a function of a module as `init`, or load a checkpoint."
    )


@contextmanager
def _without_values(resolved: Resolved) -> Iterator[None]:
    """Hides the model's tensors, since a module's initialiser may reach into other modules."""
    try:
        for placed in resolved.placed:
            placed.install(valueless_copy(placed))
        yield
    finally:
        for placed in resolved.placed:
            placed.install(placed.tensor)


def valueless_copy(placed: Placed) -> Tensor:
    return as_kind_of(placed, torch.empty(placed.tensor.shape, dtype=placed.tensor.dtype, device="meta"))


def _piece(whole: Tensor, placed: Placed) -> Tensor:
    is_split = placed.spanned or placed.unit is not None or current_rank() not in placed.layout.mesh
    return (local_part(whole, placed.layout) if is_split else whole).to(default_device())


def _digest(tensor: Tensor) -> int | str | None:
    """Equal on ranks that need not send each other this tensor. On a GPU, sending it is the quicker way."""
    if tensor.is_meta:
        return "meta"
    if tensor.layout != torch.strided:
        return "sparse"
    return (
        xxhash.xxh3_64_intdigest(_bytes(tensor.detach().contiguous()).numpy().data) if tensor.is_cpu else None
    )


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

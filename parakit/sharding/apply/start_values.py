"""The values that each rank starts from: its piece of the lowest rank's model, or of a fresh one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.apply.meta import blank
from parakit.sharding.parallel import randomness
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.sharding.plan.units import Path, module_paths
from parakit.tensors.compat.fsdp import own_initialiser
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
        with randomness.following(everyone[0][1]), torch.no_grad(), _without_values(resolved):
            pieces.update(_initialise(resolved, computed, init))
    for placed in missing:
        if placed not in pieces:
            like = local_part(placed.tensor, placed.layout)
            is_due = is_overwritten and placed not in computed
            pieces[placed] = like.new_empty(like.shape, device=device) if is_due else blank(like, device)
    return pieces, computed if is_overwritten else missing


def as_kind_of(placed: Placed, values: Tensor) -> Tensor:
    """The values as a parameter, if that is what goes in this place."""
    return nn.Parameter(values, placed.tensor.requires_grad) if placed.is_parameter else values


def _initialise(resolved: Resolved, wanted: list[Placed], init: Init) -> Iterator[tuple[Placed, Tensor]]:
    """Makes one module's tensors whole at a time, so that every piece is that of one process's model."""
    paths = {path[-1]: path for path in reversed(list(module_paths(resolved.model)))}
    by_module: dict[nn.Module, list[Placed]] = {}
    for placed in wanted:
        by_module.setdefault(placed.owners[0][0], []).append(placed)
    for members in by_module.values():
        for placed in members:
            placed.install(as_kind_of(placed, blank(placed.tensor, torch.device("cpu"))))
        owners = dict.fromkeys(module for placed in members for module, _ in placed.owners)
        # Parents come last, as in Module.apply: they may rescale the weights of their children.
        parents = [
            parent for owner in owners for parent in paths[owner][:-1] if init and parent not in owners
        ]
        for module in (*owners, *sorted(dict.fromkeys(parents), key=lambda parent: -len(paths[parent]))):
            if initialiser := (partial(init, module) if callable(init) else _initialiser(paths[module])):
                initialiser()
        for placed in members:
            if not placed.current().is_meta:
                yield placed, _piece(placed.current().detach().to(placed.tensor.dtype), placed)
            placed.install(valueless_copy(placed))


def _initialiser(path: Path) -> Callable[[], Any] | None:
    for ancestor in reversed(path):
        if callable(method := getattr(ancestor, "_init_weights", None)):  # As in transformers.
            return partial(method, path[-1])
    return own_initialiser(path[-1])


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
    is_split = placed.spanned or placed.unit is not None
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

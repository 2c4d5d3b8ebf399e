"""The tensors that a load is to fill, and whatever does not fit. Nothing here changes the state."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.memory import as_tensor
from parakit.checkpoint.io.streams import slabs
from parakit.checkpoint.state import subclasses
from parakit.checkpoint.state.live import Memory, examine
from parakit.checkpoint.state.per_rank import PerRank, gathered
from parakit.checkpoint.state.resolving import Resolver
from parakit.checkpoint.tree import tagged_json as values
from parakit.checkpoint.tree.nodes import SUBCLASS_KEY, SavedPerRank, StoredArray, is_subclass
from parakit.errors import CheckpointError
from parakit.geometry.spec import TensorSpec
from parakit.geometry.text import format_count
from parakit.planning.matching import Problem
from parakit.tensors.compat.dtensor import local_tensor, with_piece
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import current_rank, default_device


class Request(NamedTuple):
    """A tensor to fill. It takes the place of the meta tensors `replaces` once it is full."""

    path: str
    tensor: torch.Tensor
    spec: TensorSpec
    replaces: list[torch.Tensor]
    memory: Memory | None = None


class Requests:
    """`by_name` has a Request for each saved name. With `all_ranks`, a PerRank gets every rank's value."""

    def __init__(
        self,
        checkpoint: Backend,
        *,
        cast: bool,
        allow_pickle: bool,
        rank: int,
        world_size: int,
        all_ranks: bool = False,
    ) -> None:
        self._rank, self.world_size = rank, world_size  # Within the group that loads.
        self.checkpoint, self.cast, self._all_ranks = checkpoint, cast, all_ranks
        self.by_name: dict[str, Request] = {}
        self.problems: list[Problem] = []
        self.allow_pickle = allow_pickle
        self._names_by_identity: dict[Hashable, str] = {}
        self._tied: list[tuple[str, str, str]] = []
        self._new: dict[str, torch.Tensor] = {}

    def build(self, node: Any, like: Any, path: str) -> Any:
        """A value for a saved node, in place of `like`. Its tensors are yet to be filled."""
        return Resolver(self._leaf, self.allow_pickle).build(node, like, path)

    def fill(self, tensor: torch.Tensor, name: str, path: str) -> None:
        """Asks for the saved tensor of this name to be read into `tensor`."""
        examined = examine(tensor)
        if isinstance(examined, str) or examined.overlaps_itself:
            expanded = "is an expanded view whose elements share memory; use a contiguous tensor"
            self.problems.append(Problem("type", path, examined if isinstance(examined, str) else expanded))
            return
        spec, key = examined.spec, examined.identity
        first = self._names_by_identity.get(key)
        if first is not None:
            replaces = self.by_name[first].replaces
            if replaces and not any(tensor is other for other in replaces):
                replaces.append(tensor)
            if self.stored_name(first) != self.stored_name(name):
                self._tied.append((first, name, path))
        elif name in self.by_name:
            self.problems.append(
                Problem("type", path, f"and {self.by_name[name].path!r} both ask for {name!r}")
            )
        else:
            self._names_by_identity[key] = name
            if examined.is_meta:
                self.by_name[name] = Request(path, empty_like(tensor, tensor.dtype), spec, [tensor])
            else:
                self.by_name[name] = Request(path, tensor, spec, [], examined.memory)

    def is_filled(self, tensor: torch.Tensor) -> bool:
        """Whether this tensor is filled under any of its names."""
        examined = examine(tensor)
        return not isinstance(examined, str) and examined.identity in self._names_by_identity

    def saved_dtype(self, tensor: torch.Tensor) -> str | None:
        """The dtype that a tensor had when it was saved, if this load fills it."""
        examined = examine(tensor)
        name = None if isinstance(examined, str) else self._names_by_identity.get(examined.identity)
        return None if name is None else self.checkpoint.tensors[name].dtype

    def stored_name(self, name: str) -> str:
        return self.checkpoint.ties.get(name, name)

    def check_ties(self) -> None:
        """Raises if the state has one tensor where the checkpoint has two that differ in this rank's part."""
        saved, read = self.checkpoint.tensors, self.checkpoint.read_raw
        for first, second, path in self._tied:
            spec = self.by_name[first].spec
            same = (saved[first].shape, saved[first].dtype) == (saved[second].shape, saved[second].dtype)
            boxes = spec.boxes(current_rank()) if saved[first].shape == spec.shape else ()
            parts = (part for box in boxes for part in slabs(box, saved[first].itemsize))
            if not same or not all(np.array_equal(read(first, box=b), read(second, box=b)) for b in parts):
                raise CheckpointError(
                    f"{self.by_name[first].path!r} and {path!r} are one tied tensor in the state, but the "
                    "checkpoint has two that differ. Untie them, or drop one with "
                    f"rename={{{second!r}: None}}."
                )

    def own_part(self, node: SavedPerRank, path: str, policy: str) -> list[Any]:
        """The node that this rank takes from a PerRank: none if it keeps its own, or has a problem."""
        rank, world_size = self._rank, self.world_size
        parts = [node[saver] for saver in sorted(node)]
        if node.world_size == world_size:
            if rank not in node:
                self.problems.append(Problem("missing", path, f"was not saved by rank {rank}"))
            return [node[rank]] if rank in node else []
        if policy == "error":
            detail = (
                f"is a PerRank saved by {format_count(node.world_size, 'rank')}, not {world_size}. Say how "
                'to go on with PerRank(value, on_resize="keep", "cycle" or "gather"), or leave it out'
            )
            self.problems.append(Problem("shape", path, detail))
        if policy == "cycle" and parts:
            return [parts[rank % len(parts)]]
        return [parts] if policy == "gather" else []

    def own_share(self, node: dict[str, Any], like: Any, path: str) -> Any:
        """The node for this rank's share of a sharded subclass; None, and a problem, if it lay otherwise."""
        shares = node.get("shares")
        if isinstance(shares, SavedPerRank) and isinstance(like, DTensor):
            known = len(self.problems)
            parts = self.own_part(shares, path, "keep")
            del self.problems[known:]
            if parts and parts[0]["place"] == subclasses.place_of(like):
                return parts[0]["tensor"]
        detail = "was saved in shares of a tensor subclass, which fit only the layout that saved them"
        self.problems.append(Problem("shape", path, detail))
        return None

    def _subclass(self, node: dict[str, Any], like: Any, path: str) -> Any:
        name, parts = node[SUBCLASS_KEY], {key: part for key, part in node.items() if key != SUBCLASS_KEY}
        if name == subclasses.SHARDED and not self._all_ranks:
            share = self.own_share(node, like, path)
            local = None if share is None else self.build(share, local_tensor(like), path)
            return like if local is None else with_piece(empty_like(like, local.dtype), local)
        kind = subclasses.imported_class(name)
        if kind is None and self._all_ranks:
            return {SUBCLASS_KEY: name, **self.build(parts, None, path)}
        if kind is None:
            self.problems.append(Problem("type", path, f"is a {name}; import that class first"))
            return None
        device = like.device if isinstance(like, torch.Tensor) and not like.is_meta else "cpu"
        likes = {"inner": {key: torch.empty(0, device=device) for key in parts["inner"]}}
        return subclasses.put_together(kind, self.build(parts, likes, path), path)

    def _leaf(self, node: Any, like: Any, path: str) -> Any:
        if is_subclass(node):
            return self._subclass(node, like, path)
        if isinstance(node, SavedPerRank):
            if self._all_ranks:
                by_rank = {rank: self.build(part, None, path) for rank, part in node.items()}
                return gathered(by_rank, self._rank if node.world_size == self.world_size else None)
            parts = self.own_part(node, path, "error")
            return PerRank(self.build(parts[0], None, path)) if parts else like
        saved = self.checkpoint.tensors[node.name]
        if isinstance(node, StoredArray):
            array = np.empty(node.shape, values.numpy_dtype(node.dtype))
            if array.nbytes:
                raw = array.reshape(-1).view(np.uint8).view(f"V{saved.itemsize}").reshape(saved.shape)
                self.fill(as_tensor(raw, saved.dtype), node.name, path)
            return array
        return self._tensor(node.name, saved, like, path)

    def _tensor(self, name: str, saved: TensorSpec, like: Any, path: str) -> torch.Tensor:
        dtype, device = getattr(torch, saved.dtype), torch.device("cpu")
        old = examine(like) if isinstance(like, torch.Tensor) and not is_distributed(like) else ""
        if not isinstance(old, str) and not old.is_meta:
            is_free = old.identity not in self._names_by_identity and not old.overlaps_itself
            if is_free and (old.spec.shape, old.spec.dtype) == (saved.shape, saved.dtype):
                self.fill(like, name, path)
                return like
            device = like.device
        stored = self.stored_name(name)
        if stored not in self._new:
            self._new[stored] = torch.empty(saved.shape, dtype=dtype, device=device)
            self.fill(self._new[stored], name, path)
        return self._new[stored]


def empty_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A real tensor laid out like this one, which may be on the meta device."""
    if not tensor.is_meta:
        return torch.empty_like(tensor, dtype=dtype)
    mesh = getattr(tensor, "device_mesh", None)
    return torch.empty_like(
        tensor, dtype=dtype, device=default_device() if mesh is None else mesh.device_type
    )


def materialise(request: Request) -> None:
    for old in request.replaces:
        take_place(request.tensor, old)


def take_place(tensor: torch.Tensor, old: torch.Tensor) -> None:
    """Turns a meta tensor into a real one, as the same object: ties and optimizers hold on to it."""
    new = tensor.detach()
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, requires_grad=old.requires_grad)
    else:
        new.requires_grad_(old.requires_grad)
    vars(new).update(vars(old) | vars(new))
    torch.utils.swap_tensors(old, new)

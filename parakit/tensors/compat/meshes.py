"""Private parts of process groups and DeviceMesh."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from parakit.errors import ShardingError
from parakit.geometry.mesh import Mesh
from parakit.tensors.compat.fsdp import TAKES_ANY_RANK_ORDER

# A save waits this long for its slowest writer. Gloo notices a dead rank at once.
_PATIENCE = timedelta(hours=2)


def check_order(groups: Sequence[Sequence[int]]) -> None:
    """Raises a ShardingError if this torch would sort the ranks of one of these groups."""
    for ranks in () if TAKES_ANY_RANK_ORDER else groups:
        if list(ranks) != sorted(ranks):
            raise ShardingError(
                f"torch {torch.__version__} cannot make a group in the order {list(ranks)}. "
                "Upgrade to torch 2.13, or keep the ranks ascending along every axis."
            )


def new_group(ranks: tuple[int, ...], label: str | None, device: torch.device) -> dist.ProcessGroup:
    """A group of these ranks in this order, made by its members alone.

    Torch names a group after a counter, so one rank that skips a call, or fails before it, pairs every
    later group with the wrong peers. A name taken from the ranks cannot drift.
    """
    return named_group(ranks, label, group_desc=label, timeout=_default_timeout(device))


def gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """A gloo group with the ranks of another, made by its members alone. It waits at least as long."""
    ranks = tuple(dist.get_process_group_ranks(group))
    timeout = max(_default_timeout(torch.device("cuda")) or timedelta(), _PATIENCE)
    label = f"host {group.group_name}"
    return named_group(ranks, label, group_desc=group.group_desc, timeout=timeout, backend="gloo")


def named_group(ranks: tuple[int, ...], label: str | None, **options: Any) -> dist.ProcessGroup:
    """`dist.new_group` by the members alone, under a name that is made from the ranks and the label."""
    if list(ranks) != sorted(ranks):
        check_order([ranks])
        options["sort_ranks"] = False
    name = f"parakit-{hashlib.blake2b(repr((ranks, label)).encode(), digest_size=8).hexdigest()}"
    world = distributed_c10d._get_default_group()
    bound_device = world.bound_device_id
    try:
        if bound_device is not None:  # NCCL would split the world's communicator, which takes every rank.
            world.bound_device_id = None
        with patch.object(distributed_c10d, "_process_group_name", lambda *_, **__: name):
            return dist.new_group(list(ranks), use_local_synchronization=True, **options)
    finally:
        if bound_device is not None:
            world.bound_device_id = bound_device


def _default_timeout(device: torch.device) -> timedelta | None:
    try:
        return distributed_c10d._get_default_group()._get_backend(device).options._timeout
    except (RuntimeError, AttributeError):  # A backend written in Python keeps its own time.
        return None


def has_used_gpu(index: int) -> bool:
    """Whether this process has chosen a GPU or put anything on it."""
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def assemble_mesh(mesh: Mesh, groups: Sequence[dist.ProcessGroup], device_type: str) -> DeviceMesh:
    """A DeviceMesh over existing groups: one for each axis, or none on a rank outside the mesh."""
    grid = torch.tensor(mesh.grid.tolist(), dtype=torch.int, device="cpu")
    result = DeviceMesh(device_type, grid, mesh_dim_names=mesh.axis_names, _init_backend=False)
    result._dim_group_names = [group.group_name for group in groups]
    getattr(result, "_pg_registry", {}).update({group.group_name: group for group in groups})
    if list(mesh.ranks) != sorted(mesh.ranks):
        # A stock mesh in this order has sorted groups, yet would equal this one, and DTensor's caches
        # would swap the two. Every slice takes its identity from this list, so mark the list.
        result._rank_map.tolist = partial(list, (*mesh.ranks, -1))  # type: ignore[method-assign]
        result._flatten_rank_map = tuple(result._rank_map.tolist())
    return result


def join_meshes(parts: Sequence[DeviceMesh]) -> DeviceMesh:
    """Slices of one mesh side by side, in any order."""
    return DeviceMesh._concatenate(list(parts))


def root_of(device_mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from, or itself."""
    return device_mesh._get_root_mesh()


def sibling_grids(device_mesh: DeviceMesh) -> torch.Tensor:
    """The ranks of this slice and of those beside it in its root, stacked along a new first dim."""
    return device_mesh._layout.remap_to_tensor(device_mesh._rank_map)


def has_groups(device_mesh: DeviceMesh) -> bool:
    """Whether this rank can communicate on the mesh."""
    return bool(getattr(device_mesh, "_dim_group_names", None))


def forget_meshes() -> None:
    """Empties DTensor's caches, whose entries would bring back the groups of a destroyed world."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()

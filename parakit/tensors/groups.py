"""From a Mesh to process groups and DeviceMeshes."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parakit.errors import ShardingError
from parakit.geometry.mesh import Axes, Mesh
from parakit.geometry.text import format_count, format_ranks
from parakit.tensors.compat import meshes

Value = TypeVar("Value")


class _WorldCache:
    """What was made in the current default process group. A new default group starts afresh."""

    def __init__(self) -> None:
        self._world: weakref.ref[Any] | None = None
        self._entries: dict[Any, Any] = {}
        self.chosen_device: torch.device | None = None

    def entries(self) -> dict[Any, Any]:
        if not dist.is_initialized():
            raise ShardingError(
                "There is no process group. Run this on the ranks of a pk.Cluster (in a %%ranks cell), "
                "or under torchrun after torch.distributed.init_process_group()."
            )
        world = dist.group.WORLD
        if self._world is None or self._world() is not world:
            if self._world is not None:
                meshes.forget_meshes()
            self._world, self._entries = weakref.ref(world), {}
        return self._entries


_CACHE = _WorldCache()


def current_rank() -> int:
    """This process's rank: 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def current_world_size() -> int:
    """The number of ranks: 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def compute_on(device: torch.device) -> None:
    """Names this process's device where the backend does not tell: ranks that share a GPU use gloo."""
    _CACHE.chosen_device = device


def default_device() -> torch.device:
    """Where this rank's models go: its GPU if the default group uses NCCL, else the CPU."""
    if not dist.is_initialized():
        return torch.device("cpu")
    cache = _CACHE.entries()
    if "on GPU" not in cache:
        if _CACHE.chosen_device:
            cache["on GPU"] = _CACHE.chosen_device.type == "cuda"
        else:
            cache["on GPU"] = torch.cuda.is_available() and "nccl" in dist.get_backend_config()
            if cache["on GPU"]:
                _claim_gpu()
    return torch.device("cuda", torch.cuda.current_device()) if cache["on GPU"] else torch.device("cpu")


def _claim_gpu() -> None:
    """A script that has chosen no GPU is on GPU 0, and so is every other rank of its host."""
    if torch.cuda.current_device() == 0 and not meshes.has_used_gpu(0):
        assert dist.group.WORLD is not None
        place = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        torch.cuda.set_device(dist.group.WORLD.bound_device_id or place % torch.cuda.device_count())


def check_fits(mesh: Mesh) -> None:
    """Raises a ShardingError unless every rank of the mesh exists. It does not communicate."""
    _CACHE.entries()
    world_size = dist.get_world_size()
    if mesh.world_size > world_size:
        raise ShardingError(
            f"{mesh} needs {format_ranks(mesh.ranks)}, but the world has {format_count(world_size, 'rank')}. "
            f"Start {format_count(mesh.world_size, 'rank')}, or use a smaller mesh."
        )


def group_of(ranks: Iterable[int], axes: tuple[str, ...] = ()) -> dist.ProcessGroup:
    """The process group of these ranks, in this order. Its members, and only they, make it on first use.

    Traces and errors name the group after `axes`.
    """
    cache, order = _CACHE.entries(), tuple(ranks)
    label = f"mesh_{'_'.join(axes)}" if axes else None
    if label is None and order == tuple(range(dist.get_world_size())):
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    if (order, label) not in cache:
        if dist.get_rank() not in order:
            raise ShardingError(f"Rank {dist.get_rank()} cannot join a group of {format_ranks(order)}.")
        cache[order, label] = meshes.new_group(order, label, default_device())
    return cache[order, label]


def host_group(group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """A group of the same ranks for CPU tensors: this one if it takes them, else one over gloo.

    Over NCCL a small value would make the host wait for its GPU, could open a connection to every peer, and
    would set off the watchdog while a slow rank is awaited. All members must make their first call together.
    """
    cache, group = _CACHE.entries(), group or dist.group.WORLD
    assert group is not None
    if "cpu:" in dist.get_backend_config(group):
        return group
    if ("host", group.group_name) not in cache:
        cache["host", group.group_name] = meshes.gloo_twin(group)
    return cache["host", group.group_name]


def process_group(mesh: Mesh, axes: Axes) -> dist.ProcessGroup:
    """This rank's group along one axis of a mesh, or along several from outer to inner."""
    check_fits(mesh)
    names = mesh.resolve(axes)
    cache, key = _CACHE.entries(), (mesh, names)
    if key not in cache:
        rank = dist.get_rank()
        mesh.coordinate(rank)  # Raises for a rank outside the mesh.
        meshes.check_order(mesh.groups(names))  # All of them, so that every rank raises.
        cache[key] = group_of(next(ranks for ranks in mesh.groups(names) if rank in ranks), names)
    return cache[key]


def device_mesh(mesh: Mesh, axes: Axes = None, *, device_type: str | None = None) -> DeviceMesh:
    """The DeviceMesh of a mesh, or this rank's slice of it along `axes`. Right for any rank order.

    A rank outside the mesh gets the whole mesh, in which it has no coordinate.
    """
    check_fits(mesh)
    is_member = dist.get_rank() in mesh
    names = (mesh.resolve(axes) if is_member else ()) or mesh.axis_names
    device_type = device_type or default_device().type
    cache, key = _CACHE.entries(), (mesh, names, device_type)
    if key not in cache:
        if names == mesh.axis_names:
            groups = [process_group(mesh, axis) for axis in names if is_member]
            cache[key] = meshes.assemble_mesh(mesh, groups, device_type)
        else:
            root = device_mesh(mesh, device_type=device_type)
            cache[key] = meshes.join_meshes([root[axis] for axis in names])
    return cache[key]


def turn_to(mesh: Mesh) -> None:
    """To be called before a model's DTensors are made on a mesh.

    Slices of two meshes can be equal, and torch's caches would then put new tensors on the earlier mesh.
    """
    cache = _CACHE.entries()
    if cache.setdefault("last mesh", mesh) != mesh:
        cache["last mesh"] = mesh
        meshes.forget_meshes()


def gather_values(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """A small picklable value from each rank of a group, in the group's order."""
    size = dist.get_world_size(group)
    if size == 1:
        return [value]
    group = host_group(group)
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    counts = data.new_empty(size, dtype=torch.int64)
    dist.all_to_all_single(counts, torch.full_like(counts, len(data)), group=group)
    lengths = counts.tolist()
    received = data.new_empty(sum(lengths))
    dist.all_to_all_single(received, data.repeat(size), lengths, [len(data)] * size, group=group)
    return [pickle.loads(part.numpy().tobytes()) for part in received.split(lengths)]


def require_same(what: str, value: object, group: dist.ProcessGroup | None = None) -> None:
    """Raises a ShardingError on every rank of a group unless they all pass equal values."""
    values = gather_values(value, group)
    ranks = dist.get_process_group_ranks(group)
    for rank, other in zip(ranks, values, strict=True):
        if other != values[0]:
            raise disagreement(what, ranks[0], values[0], rank, other)


def disagreement(what: str, rank: int, value: object, other_rank: int, other: object) -> ShardingError:
    """The error for two ranks that should have passed equal values."""
    return ShardingError(
        f"The ranks disagree on {what}: rank {rank} has {value}, but rank {other_rank} has {other}. Make "
        "the same call on every rank."
    )

"""The specs of live tensors, and the pieces that this rank holds. Nothing here communicates."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from parakit.errors import ShardingError
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.tensors.compat import meshes
from parakit.tensors.compat.dtensor import is_sharded_tensor, local_tensor
from parakit.tensors.compat.fsdp import WRAPPER_NAMES
from parakit.tensors.groups import current_rank, current_world_size
from parakit.tensors.placements import regular_layout, strided_boxes

Pieces = list[tuple[Box, torch.Tensor]]


def is_distributed(value: object) -> bool:
    """Whether this is a DTensor or a ShardedTensor."""
    return isinstance(value, DTensor) or is_sharded_tensor(value)


def layout_of(tensor: torch.Tensor) -> Layout:
    """The layout of a DTensor or ShardedTensor. A plain tensor counts as replicated over the world.

    A DTensor on a slice of a mesh is described on the whole mesh, so every rank gets the same answer.

    >>> pk.layout_of(torch.zeros(4))
    Layout(Mesh(world=1))
    """
    return spec_of(tensor).layout


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    """The shape, dtype and layout of a live tensor, and the axes that await a reduction.

    >>> pk.spec_of(torch.zeros(4, 3))
    TensorSpec((4, 3), 'float32', Layout(Mesh(world=1)))
    """
    if isinstance(tensor, DTensor):
        return _describe(tensor).spec
    if is_sharded_tensor(tensor):
        return _sharded_tensor_spec(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise ShardingError(
            f"Expected a tensor, not a {type(tensor).__name__}. For a model or a state, use pk.specs_of."
        )
    return _plain_spec(tensor.shape, tensor.dtype, current_world_size())


def local_pieces(tensor: Any) -> Pieces:
    """This rank's boxes, in the order of `spec.boxes(rank)`, each with a view to read or write in place."""
    if is_sharded_tensor(tensor):
        shards = [(_box_of(shard.metadata), shard.tensor.detach()) for shard in tensor.local_shards()]
        for box, local in shards:
            _check_shape(local, box.sizes, spec_of(tensor))
        return sorted(((box, local) for box, local in shards if box.numel), key=lambda piece: piece[0])
    local = local_tensor(tensor).detach()
    if not isinstance(tensor, DTensor):
        return [(Box.whole(local.shape), local)] if local.numel() else []
    held = _describe(tensor)
    if not tensor.ndim and not held.boxes:  # Torch keeps a zero on the ranks outside its mesh.
        return []
    _check_shape(local, held.local_shape, held.spec)
    if len(held.boxes) == 1:
        return [(box, local) for box in held.boxes]
    return [(box, local[place.slices]) for box, place in held.boxes.items()]


def specs_of(state: Any) -> ModelSpecs:
    """The specs of a live model, or of the modules, optimizers and tensors in a nested state.

    >>> specs = pk.specs_of({"model": torch.nn.BatchNorm1d(4), "step": 7})
    >>> specs["model.weight"].shape, "model.running_mean" in specs.buffers
    ((4,), True)
    """
    if not isinstance(state, nn.Module | torch.optim.Optimizer | Mapping | list | tuple):
        raise ShardingError(
            f"Expected a model or a dict, not a {type(state).__name__}. For one tensor, use pk.spec_of."
        )
    found = list(_walk(state, "", {}))
    # A plain tensor is replicated on the mesh of its module's plan, or else on one that spans the world.
    seen = [spec_of(tensor).layout.mesh for _, tensor, _ in found if isinstance(tensor, DTensor)]
    size = current_world_size()
    world = next((mesh for mesh in seen if mesh.size == size), Mesh(world=size))
    specs: dict[str, TensorSpec] = {}
    first_names: dict[int, str] = {}
    for name, tensor, owner in found:
        if name in specs:
            raise ShardingError(f"Two tensors have the dotted name {name!r}. Rename one.")
        mesh = world if owner is None else vars(owner).get("_parakit_mesh", world)
        is_plain = not is_distributed(tensor)
        specs[name] = TensorSpec(tensor.shape, tensor.dtype, Layout(mesh)) if is_plain else spec_of(tensor)
        first_names.setdefault(id(tensor), name)
    return ModelSpecs(
        specs,
        ties={name: first_names[id(t)] for name, t, _ in found if first_names[id(t)] != name},
        buffers=[name for name, t, owner in found if owner is not None and not isinstance(t, nn.Parameter)],
        frozen=[name for name, t, _ in found if isinstance(t, nn.Parameter) and not t.requires_grad],
    )


def _walk(
    value: Any, name: str, names: dict[int, str]
) -> Iterator[tuple[str, torch.Tensor, nn.Module | None]]:
    """(dotted name, tensor, the module that holds it) for each tensor."""
    prefix = f"{name}." if name else ""
    if isinstance(value, torch.Tensor):
        yield name, value, None
    elif isinstance(value, nn.Module):
        for key, entry in value.state_dict(keep_vars=True).items():
            if isinstance(entry, torch.Tensor):
                plain_key, owner = _follow(value, key)
                names.setdefault(id(entry), plain_key)
                yield prefix + plain_key, entry, owner
    elif isinstance(value, torch.optim.Optimizer):
        params = [param for group in value.param_groups for param in group["params"]]
        state = {names.get(id(param), index): value.state.get(param) for index, param in enumerate(params)}
        yield from _walk(state, f"{prefix}state", names)
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        # Optimizer state is named after its parameter, so the modules come first.
        for label, entry in sorted(items, key=lambda item: isinstance(item[1], torch.optim.Optimizer)):
            yield from _walk(entry, f"{prefix}{label}", names)


def _follow(module: nn.Module, key: str) -> tuple[str, nn.Module]:
    """A state dict's key without the parts that wrappers add, and the last module on its path."""
    kept = []
    for part in key.split("."):
        if part not in WRAPPER_NAMES and not isinstance(module, nn.parallel.DistributedDataParallel):
            kept.append(part)
        child = getattr(module, part, None)
        module = child if isinstance(child, nn.Module) else module
    return ".".join(kept), module


@dataclass(frozen=True)
class _Held:
    """A spec, and where this rank's boxes lie in its local tensor."""

    spec: TensorSpec
    boxes: dict[Box, Box]
    local_shape: tuple[int, ...]


@dataclass
class _KnownMesh:
    """A DeviceMesh as a Mesh: `axes` are those that its dims stand for."""

    mesh: Mesh
    axes: tuple[str, ...]
    held: dict[Any, _Held] = field(default_factory=dict)


# By identity: DeviceMeshes that compare equal can have other roots and other groups.
_KNOWN: dict[int, _KnownMesh] = {}
_MOST_SPECS_A_MESH = 4096


def _describe(tensor: DTensor) -> _Held:
    device_mesh = tensor.device_mesh
    known = _KNOWN.get(id(device_mesh))
    if known is None:
        known = _KNOWN[id(device_mesh)] = _read_mesh(device_mesh)
        weakref.finalize(device_mesh, _KNOWN.pop, id(device_mesh), None)
    key = (tensor.placements, tensor.shape, tensor.dtype)
    held = known.held.get(key)
    if held is None:
        if len(known.held) > _MOST_SPECS_A_MESH:
            known.held.clear()
        held = known.held[key] = _read_placements(known, *key)
    return held


def _read_mesh(device_mesh: DeviceMesh) -> _KnownMesh:
    names = device_mesh.mesh_dim_names or tuple(f"axis{dim}" for dim in range(device_mesh.ndim))
    axes = dict(zip(names, device_mesh.shape, strict=True))
    root = meshes.root_of(device_mesh)
    root_axes = dict(zip(root.mesh_dim_names or (), root.shape, strict=False))
    if axes.items() <= root_axes.items():
        mesh = Mesh(root_axes).with_ranks(root.mesh.flatten().tolist())
    else:  # Unnamed, flattened or unflattened.
        grids = meshes.sibling_grids(device_mesh)
        beside = {f"beside_{'_'.join(names)}": len(grids)} if len(grids) > 1 else {}
        mesh = Mesh({**beside, **axes}).with_ranks(grids.flatten().tolist())
    for dim, axis in enumerate(names if meshes.has_groups(device_mesh) else ()):
        actual = dist.get_process_group_ranks(device_mesh.get_group(dim))
        if tuple(actual) not in mesh.groups(axis):
            raise ShardingError(
                f"This DeviceMesh lists its ranks as {device_mesh.mesh.tolist()}, but its process group "
                f"along {axis!r} has them as {actual}, so torch itself mixes up the shards. Make the tensor "
                "with pk.distribute on pk.Mesh(...).with_ranks(order), which is right for any order."
            )
    return _KnownMesh(mesh, tuple(names))


def _read_placements(
    known: _KnownMesh, placements: tuple[Placement, ...], shape: torch.Size, dtype: torch.dtype
) -> _Held:
    mesh, rank = known.mesh, current_rank()
    placed = list(zip(known.axes, placements, strict=True))
    partial = [axis for axis, placement in placed if placement.is_partial()]
    layout = regular_layout(mesh, placed, len(shape))
    if layout is not None:
        boxes = {box: Box.whole(box.sizes) for box in layout.boxes(shape, rank)}
    elif partial:
        raise ShardingError(
            f"No spec describes {placements}, which is both strided and Partial. "
            "Reduce it first, with redistribute or pk.reshard."
        )
    else:
        by_rank = {member: strided_boxes(mesh, placed, shape, member) for member in mesh.ranks}
        layout, boxes = Layout.from_boxes(by_rank), by_rank.get(rank, {})
    local_shape = max((place.ends for place in boxes.values()), default=(0,))
    return _Held(TensorSpec(shape, dtype, layout, partial=partial), boxes, local_shape)


@lru_cache(maxsize=1024)
def _plain_spec(shape: torch.Size, dtype: torch.dtype, world_size: int) -> TensorSpec:
    return TensorSpec(shape, dtype, Layout(Mesh(world=world_size)))


def _sharded_tensor_spec(tensor: Any) -> TensorSpec:
    metadata = tensor.metadata()
    boxes: dict[int, list[Box]] = {}
    for shard in sorted(metadata.shards_metadata, key=_box_of):
        if shard.placement.rank() is None:
            raise ShardingError(f"A ShardedTensor's shards need ranks, not workers as in {shard.placement}.")
        boxes.setdefault(shard.placement.rank(), []).append(_box_of(shard))
    return TensorSpec(metadata.size, metadata.tensor_properties.dtype, Layout.from_boxes(boxes))


def _box_of(shard: Any) -> Box:
    return Box(shard.shard_offsets, shard.shard_sizes)


def _check_shape(local: torch.Tensor, expected: tuple[int, ...], spec: TensorSpec) -> None:
    if local.shape != expected and (local.numel() or 0 not in expected):
        holds = "nothing" if 0 in expected else f"shape {expected}"
        raise ShardingError(
            f"Rank {current_rank()} should hold {holds} of {spec}, but its local tensor has shape "
            f"{tuple(local.shape)}. Make the tensor with pk.distribute, or give DTensor.from_local the "
            "whole tensor's shape and stride, with pieces cut as torch.chunk cuts them."
        )

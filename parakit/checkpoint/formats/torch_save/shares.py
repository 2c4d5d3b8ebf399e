"""What a pickled DTensor or ShardedTensor says about the boxes that its rank held."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from parakit.checkpoint.formats.torch_save.archive import View, view_of
from parakit.checkpoint.formats.torch_save.unpickling import Inert, origin_of
from parakit.checkpoint.stores.storage import UnsupportedError
from parakit.geometry.box import Box
from parakit.geometry.mesh import Mesh


@dataclass(frozen=True)
class Share:
    """One rank's part of a tensor of `shape`.

    A ShardedTensor has a box for each of its `views`. A DTensor has one view, a `coordinate` in its mesh, and
    for each axis of that a placement: its kind, dim and split factor.
    """

    shape: tuple[int, ...]
    dtype: str
    views: tuple[View, ...]
    boxes: tuple[Box, ...] = ()
    placements: tuple[tuple[str, int, int], ...] = ()
    coordinate: tuple[int, ...] | None = None

    @property
    def whole(self) -> View | None:
        """The view that is all of the tensor, if there is one."""
        is_final = all(kind in _KNOWN for kind, _, _ in self.placements)
        return next((view for view in self.views if view.shape == self.shape and is_final), None)


_KNOWN = ("Replicate", "Shard", "_StridedShard")


def share_of(value: Inert) -> Share | None:
    """The share that an inert value stands for, if it does."""
    if value.origin != "torch._tensor._rebuild_from_type_v2":
        return None
    _, kind, arguments, state = value.args
    name = origin_of(kind) or ""
    if not name.startswith("torch.distributed.") or not name.endswith((".DTensor", ".ShardedTensor")):
        return None
    dtype, shape = (origin_of(arguments[1]) or "").removeprefix("torch."), tuple(map(int, arguments[2]))
    if name.endswith(".ShardedTensor"):
        shards = [_fields(shard.state) for shard in state[0]]
        places = [_fields(shard["metadata"].state) for shard in shards]
        views = [view_of(shard["tensor"]) for shard in shards]
        details: dict[str, Any] = {"boxes": tuple(Box(p["shard_offsets"], p["shard_sizes"]) for p in places)}
    else:
        spec = _fields(_fields(state)["_spec"].state)
        coordinate = _fields(spec["mesh"].state)["_coordinate_on_dim"]
        views = [] if coordinate is None else [view_of(_fields(state)["_local_tensor"])]
        details = {
            "placements": tuple(map(_placement, spec["placements"])),
            "coordinate": None if coordinate is None else tuple(map(int, coordinate)),
        }
    dense = tuple(view for view in views if view is not None and view.dtype == dtype)
    return Share(shape, dtype, dense, **details) if len(dense) == len(views) else None


def _fields(state: Any) -> dict[str, Any]:
    """An object's attributes. With slots, its state is a pair of dicts."""
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts for name, value in (part or {}).items()}


def _placement(value: Inert) -> tuple[str, int, int]:
    kind = value.origin.rpartition(".")[2]
    fields = _fields(value.state) if "Shard" in kind else {}
    return kind, int(fields.get("dim", 0)), int(fields.get("split_factor", 1))


def boxes_of(shares: Sequence[Share]) -> list[list[tuple[Box, View]]]:
    """For each rank's share of one tensor, its boxes and where their elements are. Raises ValueError."""
    first = shares[0]
    if any((s.shape, s.dtype, s.placements) != (first.shape, first.dtype, first.placements) for s in shares):
        raise ValueError("its shape, dtype or placement differs between the files")
    if not first.placements:
        return [list(zip(share.boxes, share.views, strict=True)) for share in shares]
    if unknown := [kind for kind, _, _ in first.placements if kind not in _KNOWN]:
        raise UnsupportedError(f"it has the placement {unknown[0]}; only shards and replicas join")
    # How a DeviceMesh pickles its shape changes with every release. The ranks' coordinates span it too.
    coordinates = [share.coordinate for share in shares if share.coordinate is not None]
    mesh = Mesh({f"axis{at}": max(places) + 1 for at, places in enumerate(zip(*coordinates, strict=True))})
    return [[] if share.coordinate is None else _dtensor_boxes(share, mesh) for share in shares]


def _dtensor_boxes(share: Share, mesh: Mesh) -> list[tuple[Box, View]]:
    from torch.distributed.tensor import Shard

    from parakit.tensors.compat.dtensor import StridedShard
    from parakit.tensors.placements import regular_layout, strided_boxes

    placed = [
        (axis, Shard(dim) if kind == "Shard" else StridedShard(dim, split_factor=factor))
        for axis, (kind, dim, factor) in zip(mesh.axis_names, share.placements, strict=True)
        if kind != "Replicate"
    ]
    rank, (view,) = int(mesh.grid[share.coordinate]), share.views
    layout = regular_layout(mesh, placed, len(share.shape))
    if layout is None:
        places = strided_boxes(mesh, placed, share.shape, rank)
    else:
        places = {box: Box.whole(box.sizes) for box in layout.boxes(share.shape, rank)}
    local_shape = max((place.ends for place in places.values()), default=(0,))
    if view.shape != local_shape and not (0 in view.shape and 0 in local_shape):
        raise ValueError(
            f"it has a share of shape {view.shape}, which is not what {mesh.size} files make of "
            f"{share.shape}. The files of some ranks may be missing"
        )
    return [(box, view.cut(place)) for box, place in places.items()]

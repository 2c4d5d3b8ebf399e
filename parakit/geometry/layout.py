"""Which boxes of a tensor each rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.box import Box, whole_numbers
from parakit.geometry.mesh import Axes, Mesh
from parakit.geometry.text import format_count

if TYPE_CHECKING:
    import pandas as pd


class Layout:
    """How a tensor lies on a mesh: for each dim None, an axis, or axes from outer to inner.

    A dim is split as `torch.chunk` splits it, axis after axis. Along unnamed axes it is replicated.

    >>> layout = pk.Layout(pk.Mesh(dp=2, tp=2), ("tp", "dp"), None)
    >>> layout.boxes((10, 6), rank=1)
    (Box(offsets=(5, 0), sizes=(3, 6)),)
    >>> pk.Layout.from_boxes({0: [pk.Box((0,), (3,))], 1: [pk.Box((3,), (9,))]}).boxes((12,), rank=1)
    (Box(offsets=(3,), sizes=(9,)),)
    """

    def __init__(self, mesh: Mesh, *dims: Axes) -> None:
        if not isinstance(mesh, Mesh):
            raise ShardingError(f"A layout starts with a parakit Mesh, not {mesh!r}.")
        resolved = [mesh.resolve(axes) for axes in dims]
        while resolved and not resolved[-1]:
            resolved.pop()
        used = [axis for axes in resolved for axis in axes]
        for axis in used:
            if used.count(axis) > 1:
                raise ShardingError(f"Axis {axis!r} splits two dims in {dims}. An axis can split only one.")
        self._mesh = mesh
        self._dims = tuple(resolved)
        self._listed: dict[int, tuple[Box, ...]] | None = None

    @classmethod
    def from_boxes(cls, boxes: Mapping[int, Iterable[Box]]) -> Layout:
        """An irregular layout, from the boxes of each rank. Ranks with an equal box are its replicas."""
        if not isinstance(boxes, Mapping) or not boxes:
            raise ShardingError("Layout.from_boxes needs at least one rank, as in {0: [Box((0,), (4,))]}.")
        listed, ndims = {}, set[int]()
        for rank in sorted(whole_numbers(boxes, "A layout's ranks")):
            held = tuple(boxes[rank]) if isinstance(boxes[rank], Iterable) else None
            if held is None or not all(isinstance(box, Box) for box in held):
                raise ShardingError(f"Rank {rank} needs a list of Box values, not {boxes[rank]!r}.")
            ndims.update(box.ndim for box in held)
            listed[rank] = tuple(box for box in held if box.numel)
            if len(set(listed[rank])) != len(listed[rank]):
                raise ShardingError(f"Rank {rank} lists one box twice, so its boxes overlap. List each once.")
        if len(ndims) > 1:
            raise ShardingError(f"All boxes of a layout need the same number of dims, not {sorted(ndims)}.")
        layout = cls(Mesh(rank=len(listed)).with_ranks(listed))
        layout._listed = listed
        return layout

    @property
    def mesh(self) -> Mesh:
        """The mesh. That of an irregular layout has its ranks on one axis, "rank"."""
        return self._mesh

    @property
    def dims(self) -> tuple[tuple[str, ...], ...]:
        """The axes that split each dim, up to the last dim that is split. Empty if irregular."""
        return self._dims

    @property
    def is_regular(self) -> bool:
        """Whether the mesh's axes split the tensor, rather than a list of boxes."""
        return self._listed is None

    @property
    def replicated_axes(self) -> tuple[str, ...]:
        """The axes along which ranks hold the same box. Empty if irregular."""
        used = {axis for axes in self._dims for axis in axes}
        return tuple(axis for axis in self._mesh.axis_names if self.is_regular and axis not in used)

    @property
    def min_ndim(self) -> int:
        """The fewest dims that a tensor with this layout can have."""
        return len(self._reach or self._dims)

    def check(self, shape: Sequence[int]) -> None:
        """Raises a ShardingError unless this layout can describe a tensor of this shape."""
        if len(self._dims) > len(shape):
            raise ShardingError(
                f"{self} splits dim {len(self._dims) - 1}, but shape {tuple(shape)} has only "
                f"{format_count(len(shape), 'dim')}. Name fewer dims."
            )
        reach = self._reach
        if reach is not None and (len(reach) != len(shape) or any(map(int.__gt__, reach, shape))):
            raise ShardingError(f"The boxes of {self} reach to {reach}, outside the shape {tuple(shape)}.")

    def boxes(self, shape: Sequence[int], rank: int) -> tuple[Box, ...]:
        """The boxes that a rank holds of a tensor of this shape: () if it holds no element."""
        shape = whole_numbers(shape, "A shape's sizes")
        self.check(shape)
        if self._listed is not None:
            return self._listed.get(rank, ())
        if rank not in self._mesh:
            return ()
        box = self.local_box(shape, rank)
        return (box,) if box.numel else ()

    def local_box(self, shape: Sequence[int], rank: int) -> Box:
        """The one box of a rank of a regular layout, even if empty: its sizes are the local shape."""
        if not self.is_regular:
            raise ShardingError(f"{self} is irregular, so a rank has no single box. Use .boxes().")
        self.check(shape)
        spans = self._spans(shape, self._mesh.coordinate(rank))
        return Box([offset for offset, _ in spans], [size for _, size in spans])

    def to_frame(self, shape: Sequence[int] | None = None) -> pd.DataFrame:
        """One row for each box of each rank; without a shape, the piece of each dim that a rank has."""
        import pandas as pd

        if shape is None and self._listed is None:
            frame = self._mesh.to_frame()
            for dim, axes in enumerate(self._dims):
                if axes:
                    sizes = [self._mesh.axis_size(axis) for axis in axes]
                    frame[f"piece of dim {dim}"] = np.ravel_multi_index([frame[a] for a in axes], sizes)
            return frame
        rows = [
            (rank, box.offsets, box.sizes, box.numel)
            for rank in sorted(self._mesh.ranks)
            for box in self.boxes((self._reach or ()) if shape is None else shape, rank)
        ]
        return pd.DataFrame(rows, columns=["rank", "offsets", "sizes", "elements"])

    def _spans(self, shape: Sequence[int], places: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """(offset, size) in each dim, for one place on the mesh or for arrays of places."""
        spans = []
        for dim, size in enumerate(shape):
            offset = 0
            for axis in self._dims[dim] if dim < len(self._dims) else ():
                piece = -(-size // self._mesh.axis_size(axis))
                start = np.minimum(places[axis] * piece, size)
                offset, size = offset + start, np.minimum(piece, size - start)
            spans.append((offset, size))
        return spans

    @cached_property
    def _reach(self) -> tuple[int, ...] | None:
        ends = [box.ends for held in (self._listed or {}).values() for box in held]
        return tuple(map(max, zip(*ends, strict=True))) if ends else None

    @cached_property
    def _hash(self) -> int:
        return hash((self._mesh, self._dims, self._listed and tuple(self._listed.values())))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and (self._mesh, self._dims, self._listed) == (other._mesh, other._dims, other._listed)
        )

    def __getstate__(self) -> dict[str, Any]:
        # A cached hash of strings is wrong in any other process.
        return {"_mesh": self._mesh, "_dims": self._dims, "_listed": self._listed}

    def __repr__(self) -> str:
        if self._listed is None:
            dims = [repr(axes[0] if len(axes) == 1 else axes or None) for axes in self._dims]
            return f"Layout({', '.join([repr(self._mesh), *dims])})"
        count = sum(map(len, self._listed.values()))
        if count > 4 or len(self._listed) > 4:
            return f"Layout.from_boxes(<{count:,} boxes on {format_count(len(self._listed), 'rank')}>)"
        return f"Layout.from_boxes({ {rank: list(held) for rank, held in self._listed.items()} })"

"""The part of a tensor that a figure shows: two dims, an index in the others, and a window."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parakit.errors import ShardingError
from parakit.geometry.box import Box
from parakit.geometry.box_array import BoxArray
from parakit.geometry.mesh import Ints
from parakit.views.figures.sheet import Area

# A panel narrower than this needs all of its width for labels.
_NARROW = 180


@dataclass(frozen=True)
class Plane:
    """`dims` run down and across. `window` is one element thick in every other dim."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    window: Box

    @classmethod
    def through(cls, shape: tuple[int, ...], dims: Sequence[int], index: Mapping[int, int]) -> Plane:
        count, every = min(len(shape), 2), range(len(shape))
        if not isinstance(dims, Sequence) or len(dims) != count or len(set(dims) & set(every)) != count:
            raise ShardingError(f"dims= needs {count} different dims of the shape {shape}, not {dims!r}.")
        others = [dim for dim in every if dim not in dims]
        if not isinstance(index, Mapping) or not all(
            dim in others and at in range(shape[dim]) for dim, at in index.items()
        ):
            raise ShardingError(
                f"index= maps dims that are not drawn, here {others}, to places within the shape {shape}, "
                f"so it cannot be {index!r}."
            )
        offsets = [index.get(dim, 0) for dim in every]
        return cls(shape, tuple(dims), Box(offsets, [shape[dim] if dim in dims else 1 for dim in every]))

    @property
    def is_whole(self) -> bool:
        return all(self.window.sizes[dim] == self.shape[dim] for dim in self.dims)

    def narrowed(self, all_boxes: Sequence[BoxArray], most: tuple[int, int], around: Box | None) -> Plane:
        """A window with at most `most` boxes of any set down and across, so that each can be labelled."""
        offsets, ends = list(self.window.offsets), list(self.window.ends)
        for dim, limit in zip(self.dims, most, strict=False):
            edges = max((np.unique(boxes.offsets[self.visible(boxes), dim]) for boxes in all_boxes), key=len)
            if len(edges) > limit:
                shown = limit // 2
                first = int(edges.searchsorted(around.offsets[dim])) - shown // 3 if around else 0
                first = min(max(first, 0), len(edges) - shown)
                offsets[dim], ends[dim] = np.append(edges, ends[dim])[[first, first + shown]].tolist()
        return replace(self, window=Box(offsets, map(operator.sub, ends, offsets)))

    def visible(self, boxes: BoxArray) -> Ints:
        """The indices of the boxes that show in the window."""
        inside = (boxes.offsets < self.window.ends) & (boxes.ends > self.window.offsets)
        return np.flatnonzero(inside.all(axis=1))

    def place(self, boxes: BoxArray, area: Area) -> np.ndarray:
        """Rows of (left, top, width, height) for boxes, cut to the window, when that fills `area`."""
        placed = np.tile(np.array(area, dtype=float), (len(boxes), 1))
        for dim, axis in zip(self.dims, (1, 0), strict=False):
            start, size = self.window.offsets[dim], self.window.sizes[dim]
            low, high = (np.clip(at[:, dim] - start, 0, size) / size for at in (boxes.offsets, boxes.ends))
            placed[:, axis] += low * area[axis + 2]
            placed[:, axis + 2] *= high - low
        return placed

    def fit(self, area: Area) -> Area:
        """The tensor's outline in `area`: it hints at the true proportions, but never gets thin."""
        if len(self.dims) < 2:
            return area._replace(width=min(area.width, 96), height=area.height if self.dims else 64)
        rows, columns = (max(self.shape[dim], 1) for dim in self.dims)
        if not self.is_whole or area.width < _NARROW:
            return area
        ratio = float(np.clip(columns / rows * area.height / area.width, 0.72, 1 / 0.8))
        return area._replace(width=area.width * min(ratio, 1), height=area.height / max(ratio, 1))

    def __str__(self) -> str:
        def part(dim: int) -> str:
            start, size = self.window.offsets[dim], self.window.sizes[dim]
            if dim not in self.dims:
                return str(start)
            return ":" if size == self.shape[dim] else f"{start}:{start + size}"

        return f"[{', '.join(map(part, range(len(self.shape))))}]"

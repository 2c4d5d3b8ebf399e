"""Finds a layout for chunks that were stored without one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from parakit.geometry.box import Box
from parakit.geometry.box_array import BoxArray, tiling_fault
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.shards import shards_under
from parakit.planning.chunks import Chunks

Placed = tuple[tuple[int, ...], tuple[int, ...], int]
"""The offsets and sizes of a chunk, and the rank that wrote it."""


def arrange(shape: tuple[int, ...], placed: Sequence[Placed], world_size: int) -> tuple[Chunks, Layout]:
    """The chunks, ordered by their offsets, and their layout. Raises ValueError unless they tile the shape.

    A tensor in one piece is taken to have been replicated. A grid of even pieces gets the axes "dim0",
    "dim1" and so on. Other formats do not record which further ranks held copies.
    """
    boxes = BoxArray.of([Box(offsets, sizes) for offsets, sizes, _ in placed], len(shape))
    chunks = Chunks(boxes, np.array([rank for *_, rank in placed], dtype=np.int64))
    is_whole = len(placed) == 1 and placed[0][1] == shape and not any(placed[0][0])
    if not is_whole and (fault := tiling_fault(boxes, shape) if placed or 0 not in shape else None):
        raise ValueError(fault)
    if len(placed) <= 1:
        return chunks, Layout(Mesh(rank=world_size))
    if grid := _grid(shape, chunks):
        return chunks, grid
    by_rank = defaultdict(list)
    for box, rank in zip(boxes, chunks.ranks.tolist(), strict=True):
        by_rank[rank].append(box)
    return chunks, Layout.from_boxes(by_rank)


def _grid(shape: tuple[int, ...], chunks: Chunks) -> Layout | None:
    counts = [len(set(starts)) for starts in chunks.boxes.offsets.T.tolist()]
    mesh = Mesh({f"dim{dim}": count for dim, count in enumerate(counts) if count > 1})
    ranks = chunks.ranks.tolist()
    if not mesh.size == len(ranks) == len(set(ranks)):
        return None
    dims = [f"dim{dim}" if count > 1 else None for dim, count in enumerate(counts)]
    layout = Layout(mesh.with_ranks(ranks), *dims)
    boxes = shards_under(layout, shape).boxes
    same = np.array_equal(boxes.offsets, chunks.boxes.offsets) and np.array_equal(
        boxes.sizes, chunks.boxes.sizes
    )
    return layout if same else None

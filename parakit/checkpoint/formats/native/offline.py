"""Writes the files of all ranks from one process, a little at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.data_file import Batches, FileWriter, Piece, batched, pieces_by_slot
from parakit.checkpoint.formats.native.manifest import Manifest
from parakit.checkpoint.io.fetching import bytes_of
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.checkpoint.tree.nodes import Names, Stored, map_stored
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES
from parakit.geometry.spec import ModelSpecs
from parakit.planning.save_plan import plan_save

SLAB_BYTES = 16 << 20


def slabs(box: Box, itemsize: int, most: int = SLAB_BYTES) -> Iterator[Box]:
    """Boxes of at most `most` bytes whose elements, one box after another, are those of `box` in order."""
    sizes = box.sizes
    if box.numel * itemsize <= most:
        yield from [box] * bool(box.numel)
        return
    dim = next(dim for dim in range(box.ndim) if math.prod(sizes[dim + 1 :]) * itemsize <= most)
    step = most // (math.prod(sizes[dim + 1 :]) * itemsize)
    for outer in itertools.product(*map(range, box.offsets[:dim], box.ends[:dim])):
        for start in range(box.offsets[dim], box.ends[dim], step):
            count = min(step, box.ends[dim] - start)
            yield Box((*outer, start, *box.offsets[dim + 1 :]), (1,) * dim + (count, *sizes[dim + 1 :]))


def write_checkpoint(
    path: PathLike | Storage,
    specs: ModelSpecs,
    tree: dict[Any, Any],
    read: Callable[[str, Box], np.ndarray],
    *,
    overwrite: bool = False,
    fsync: bool = True,
    progress: bool | None = None,
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    """Writes the checkpoint that ranks with these layouts would save. `read` gives a box's elements."""
    storage, save_id = storage_for(path), folder.new_save_id()
    names = Names()
    safe = {name: names.keep(name) for name in specs}
    original = {new: old for old, new in safe.items()}
    ties = {safe[alias]: safe[name] for alias, name in specs.ties.items()}
    plan = plan_save(ModelSpecs({safe[name]: spec for name, spec in specs.items()}, ties=ties))
    tree = map_stored(lambda node: _renamed(node, safe), tree)
    world_size = max(plan.world_size, 1)

    def stream(pieces: list[Piece], position: int) -> Batches:
        for piece in pieces:
            for box in slabs(piece.box, ITEMSIZES[piece.dtype]):
                data = bytes_of(np.ascontiguousarray(read(original[piece.name], box)))
                if len(data) != box.numel * ITEMSIZES[piece.dtype]:
                    raise CheckpointError(f"Got {len(data):,} bytes for {box} of {piece.name!r}.")
                yield from batched([data], position)
                position += len(data)

    with folder.writing(storage):
        folder.check_writable(storage, overwrite)
        storage.make_folder(fsync=fsync)
        try:
            with Progress("Writing", int(plan.bytes_per_rank().sum()), progress) as bar:
                writer = FileWriter(storage, save_id, fsync, bar)
                files = [
                    writer.write(rank, slot, pieces, partial(stream, pieces))
                    for rank in range(world_size)
                    for slot, pieces in pieces_by_slot(plan, rank).items()
                ]
            before_commit()
        except BaseException:
            folder.discard(storage, save_id)
            raise
        manifest = Manifest(save_id, world_size, plan.tensors, plan.divisions, files, tree)
        folder.commit(storage, manifest, overwrite=overwrite, fsync=fsync)


def _renamed(node: Stored, names: dict[str, str]) -> Stored:
    if node.name not in names:
        raise CheckpointError(f"The state refers to the tensor {node.name!r}, which has no spec.")
    return node.named(names[node.name])

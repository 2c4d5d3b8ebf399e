"""Writes the files of all ranks from one process, a little at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.data_file import Content, FileWriter, pieces_by_slot
from parakit.checkpoint.formats.native.manifest import Manifest
from parakit.checkpoint.io.fetching import bytes_of
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.streams import Batches, batched, slabs
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.checkpoint.tree.nodes import Names, Stored, map_stored
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES
from parakit.geometry.spec import ModelSpecs
from parakit.planning.save_plan import plan_save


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
    expect: Callable[[Iterable[tuple[str, Box]]], object] = lambda boxes: None,
) -> None:
    """Writes the checkpoint that ranks with these layouts would save.

    `read` gives a box's elements, and `expect` is told which boxes are read next.
    """
    storage = storage_for(path)
    names = Names()
    safe = {name: names.keep(name) for name in specs}
    original = {new: old for old, new in safe.items()}
    ties = {safe[alias]: safe[name] for alias, name in specs.ties.items()}
    plan = plan_save(ModelSpecs({safe[name]: spec for name, spec in specs.items()}, ties=ties))
    tree = map_stored(lambda node: _renamed(node, safe), tree)
    world_size = max(plan.world_size, 1)

    files = [
        (rank, slot, pieces)
        for rank in range(world_size)
        for slot, pieces in pieces_by_slot(plan, rank).items()
    ]
    streamed: set[int] = set()

    def expect_from(index: int) -> None:
        expect((original[piece.name], piece.box) for *_, pieces in files[index:] for piece in pieces)

    def stream(index: int, start: int, stop: int, position: int) -> Batches:
        # The writer has one thread for a file, so it asks for all of it: twice, if it cannot seek back.
        if index in streamed:
            expect_from(index)
        streamed.add(index)
        for piece in files[index][2]:
            for box in slabs(piece.box, ITEMSIZES[piece.dtype]):
                data = bytes_of(np.ascontiguousarray(read(original[piece.name], box)))
                if len(data) != box.numel * ITEMSIZES[piece.dtype]:
                    raise CheckpointError(f"Got {len(data):,} bytes for {box} of {piece.name!r}.")
                yield from batched([data], position)
                position += len(data)

    begun = folder.begin(storage, overwrite=overwrite, fsync=fsync)
    try:
        expect_from(0)
        with Progress("Writing", int(plan.bytes_per_rank().sum()), progress) as bar:
            writer = FileWriter(storage, begun.save_id, fsync, bar, begun.seeks_back)
            written = writer.write([Content(*file, partial(stream, at)) for at, file in enumerate(files)])
        before_commit()
        manifest = Manifest(begun.save_id, world_size, plan.tensors, plan.divisions, written, tree)
    except BaseException:
        folder.discard(storage, begun)
        raise
    folder.commit(storage, begun, manifest, overwrite=overwrite, fsync=fsync)


def _renamed(node: Stored, names: dict[str, str]) -> Stored:
    if node.name not in names:
        raise CheckpointError(f"The state refers to the tensor {node.name!r}, which has no spec.")
    return node.named(names[node.name])

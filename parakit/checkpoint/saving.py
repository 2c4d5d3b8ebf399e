"""Saves a state from all ranks: describe, agree, write, commit."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from parakit.checkpoint.agreement.peers import GroupPeers, Peers
from parakit.checkpoint.agreement.replicas import Replicas
from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.data_file import FileWriter, Piece, Stream, batched, pieces_by_slot
from parakit.checkpoint.formats.native.manifest import DataFile, Manifest
from parakit.checkpoint.io.background import Background
from parakit.checkpoint.io.in_flight import wait_for_saves
from parakit.checkpoint.io.memory import stream_of
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.state.capture import Capture
from parakit.checkpoint.state.outline import Merger, Outline
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs
from parakit.geometry.text import format_ranks
from parakit.planning.chunks import Division
from parakit.planning.save_plan import plan_save
from parakit.tensors.collector import collector_paused
from parakit.tensors.describe import local_pieces

_UNTOUCHED = "Nothing was saved, and no earlier checkpoint was harmed."


@collector_paused()
def save(
    path: PathLike,
    state: Any,
    overwrite: bool = False,
    fsync: bool = True,
    *,
    check_replicas: bool = True,
    allow_pickle: bool = False,
    progress: bool | None = None,
) -> None:
    """Saves a dict of modules, optimizers, tensors and plain values to a folder. Every rank calls it.

    Whenever a rank dies, the folder holds the old checkpoint or the new one, whole; with `fsync`, also
    after a power cut. Replicated data is written once, after `check_replicas` has compared the copies.
    `allow_pickle` stores values that have no plain form. `progress` forces a bar on or off.

    >>> model = torch.nn.Linear(3, 2)
    >>> pk.save("ckpt", {"model": model, "step": 7})
    >>> list(pk.open_checkpoint("ckpt").tensors)
    ['model.weight', 'model.bias']
    """
    Save(path, Options(overwrite, fsync, check_replicas, allow_pickle, progress)).run(state)


@collector_paused()
def save_async(
    path: PathLike,
    state: Any,
    overwrite: bool = False,
    fsync: bool = True,
    *,
    check_replicas: bool = True,
    allow_pickle: bool = False,
    progress: bool | None = False,
) -> Future[None]:
    """Like `save`, but returns once the state is copied. The Future's `result()` waits for the commit.

    The copy's buffer is kept for the next call. The next save, load or `open_checkpoint` waits for this
    one, and so does the end of the program.

    >>> weight = torch.ones(2)
    >>> saving = pk.save_async("ckpt", {"weight": weight})
    >>> _ = weight.zero_()
    >>> saving.result()
    >>> pk.load("ckpt")
    {'weight': tensor([1., 1.])}
    """
    return Save(path, Options(overwrite, fsync, check_replicas, allow_pickle, progress)).start(state)


@dataclass(frozen=True)
class Options:
    overwrite: bool
    fsync: bool
    check_replicas: bool
    allow_pickle: bool
    progress: bool | None


class Save:
    """One save, on one rank. `after_commit` runs on rank 0 while the others wait."""

    def __init__(
        self, path: PathLike | Storage, options: Options, after_commit: Callable[[], None] | None = None
    ) -> None:
        self._path, self._options, self._after_commit = path, options, after_commit
        self._peers = GroupPeers()

    def run(self, state: Any) -> None:
        self._agree(state, None)
        self._finish(self._peers)

    def start(self, state: Any) -> Future[None]:
        background = Background()
        self._agree(state, background)
        return background.start(self._save_id, self._finish)

    def _describe(self, state: Any, function: str) -> tuple[bytes, bytes]:
        wait_for_saves()
        self._storage, options = storage_for(self._path), self._options
        self._capture = capture = Capture(state, allow_pickle=options.allow_pickle)
        outline = Outline(capture.tree, capture.shared.specs, capture.open_paths)
        call = (
            f"{function} of {self._storage.location} with overwrite={bool(options.overwrite)}, "
            f"check_replicas={bool(options.check_replicas)}"
        )
        return os.fsencode(call), outline.encode() if self._peers.world_size > 1 else b""

    def _require_one_call(self) -> None:
        (first, _), first_ranks = self._variants[0]
        for (call, _), ranks in self._variants:
            if call != first:
                raise CheckpointError(
                    f"All ranks save one checkpoint together, but {format_ranks(first_ranks)} asked for "
                    f"{os.fsdecode(first)}, and {format_ranks(ranks)} for {os.fsdecode(call)}. Make the same "
                    "call on every rank."
                )

    def _agree(self, state: Any, background: Background | None) -> None:
        function = "save_async" if background else "save"
        self._variants = self._peers.share(partial(self._describe, state, function))
        self._require_one_call()
        self._save_id, dispute = self._peers.decide(partial(self._plan, background), self._open_folder)
        if dispute:
            self._replicas.explain(self._peers, *dispute)

    def _plan(self, background: Background | None) -> dict[bytes, bytes]:
        capture, rank = self._capture, self._peers.rank
        self._tree, specs, tensors = self._merged()
        self._save_plan = plan_save(specs)
        held = {name: dict(local_pieces(tensor)) for name, tensor in tensors.items()}
        self._replicas = Replicas(specs, held if self._options.check_replicas else {}, rank)

        own = Outline({"trees": capture.own_trees}, capture.own.specs, set())
        self._own = own.encode() if capture.own_trees else b""
        own_specs = capture.own.specs.untied()
        own_pieces = [Piece(name, s.dtype, Box.whole(s.shape), s.nbytes) for name, s in own_specs.items()]
        held |= {name: dict(local_pieces(tensor)) for name, tensor in capture.own.tensors.items()}
        self._slots = pieces_by_slot(self._save_plan, rank, own_pieces)
        views = [[_view(held[p.name], p.box) for p in pieces if p.nbytes] for pieces in self._slots.values()]
        self._streams: list[Stream]
        if background:
            self._streams = [partial(batched, [data]) for data in background.stage(views)]
        else:
            self._streams = [partial(stream_of, tensors) for tensors in views]
        del self._capture  # A background save must not keep the live tensors alive.
        return self._replicas.report()

    def _merged(self) -> tuple[dict[Any, Any], ModelSpecs, dict[str, torch.Tensor]]:
        """The state of all ranks together, and this rank's tensors by their names in it."""
        shared = self._capture.shared
        if len(self._variants) == 1:
            return self._capture.tree, shared.specs, shared.tensors
        outlines = [Outline.decode(data, self._peers.world_size) for (_, data), _ in self._variants]
        teams = [ranks for _, ranks in self._variants]
        merger = Merger(outlines, teams, compare=self._options.check_replicas)
        names = next(
            n for n, ranks in zip(merger.local_names, teams, strict=True) if self._peers.rank in ranks
        )
        return merger.tree, merger.specs, {name: shared.tensors[local] for name, local in names.items()}

    def _open_folder(self, reports: list[dict[bytes, bytes]]) -> tuple[str, Any]:
        dispute = Replicas.dispute(reports)
        if not dispute:
            with folder.writing(self._storage):
                folder.check_writable(self._storage, self._options.overwrite)
                self._storage.make_folder(fsync=self._options.fsync)
        return folder.new_save_id(), dispute

    def _finish(self, peers: Peers) -> None:
        discard = partial(folder.discard, self._storage, self._save_id)
        try:
            peers.decide(self._write, self._commit, on_failure=discard, consequence=_UNTOUCHED)
        finally:
            self._streams = []

    def _write(self) -> tuple[list[DataFile], bytes]:
        rank, options = self._peers.rank, self._options
        total = sum(piece.nbytes for pieces in self._slots.values() for piece in pieces)
        with Progress("Saving", total, options.progress if rank == 0 else False) as bar:
            writer = FileWriter(self._storage, self._save_id, options.fsync, bar)
            parts = zip(self._slots.items(), self._streams, strict=True)
            return [writer.write(rank, slot, pieces, stream) for (slot, pieces), stream in parts], self._own

    def _commit(self, reports: list[tuple[Any, bytes]]) -> None:
        plan, world_size = self._save_plan, self._peers.world_size
        files = [file for written, _ in reports for file in msgspec.convert(written, list[DataFile])]
        specs, divisions = ModelSpecs(plan.tensors, ties=plan.ties), dict(plan.divisions)
        for rank, (_, data) in enumerate(reports):
            if data:
                own = Outline.decode(data, world_size)
                specs.update(own.specs)
                specs.ties |= own.specs.ties
                divisions |= dict.fromkeys(own.specs.untied(), Division())
                for keys, node in own.tree["trees"]:
                    _at(self._tree, keys)[rank] = node
        manifest = Manifest(self._save_id, world_size, specs, divisions, files, self._tree)
        with folder.writing(self._storage):
            folder.commit(
                self._storage, manifest, overwrite=self._options.overwrite, fsync=self._options.fsync
            )
        if self._after_commit is not None:
            self._after_commit()


def _view(held: Mapping[Box, torch.Tensor], box: Box) -> torch.Tensor:
    """The elements of a box, from the piece that contains it."""
    whole = held.get(box)
    if whole is not None:
        return whole
    outer = next(outer for outer in held if outer.intersect(box) == box)
    return held[outer][box.relative_to(outer).slices]


def _at(tree: Any, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        tree = tree[key]
    return tree

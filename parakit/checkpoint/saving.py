"""Saves a state from all ranks: capture, plan, stage, write, commit. Each step gives the next a value."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from parakit.checkpoint.agreement.members import Group, renumbered
from parakit.checkpoint.agreement.peers import GroupPeers, Peers, Variants, losing_contact
from parakit.checkpoint.agreement.replicas import Replicas
from parakit.checkpoint.agreement.store_peers import StorePeers
from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.data_file import Content, FileWriter, Piece, pieces_by_slot
from parakit.checkpoint.formats.native.manifest import DataFile, Manifest
from parakit.checkpoint.io.in_flight import start_save, wait_for_saves
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.staging import Snapshot
from parakit.checkpoint.io.streams import stream_from
from parakit.checkpoint.io.tensor_streams import tensor_stream
from parakit.checkpoint.state.capture import Capture
from parakit.checkpoint.state.outline import Merger, Outline
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.spec import ModelSpecs
from parakit.planning.chunks import Division
from parakit.planning.save_plan import SavePlan, plan_save
from parakit.tensors.collector import collector_paused
from parakit.tensors.describe import local_pieces
from parakit.tensors.recovery import saving

_UNTOUCHED = "Nothing was saved, and no earlier checkpoint was harmed."


def save(
    path: PathLike,
    state: Any,
    overwrite: bool = False,
    fsync: bool = True,
    *,
    group: Group = None,
    check_replicas: bool = True,
    allow_pickle: bool = False,
    progress: bool | None = None,
) -> None:
    """Saves a dict of modules, optimizers, tensors and plain values to a folder. Every rank calls it.

    Whenever a rank dies, the folder holds the old checkpoint or the new one, whole; with `fsync`, also
    after a power cut. Replicated data is written once, after `check_replicas` has compared the copies.
    `allow_pickle` stores values that have no plain form. `progress` forces a bar on or off.

    With a process `group`, its members alone make the call, and the checkpoint is that of a job of just
    those ranks. `group="self"` is this rank alone.

    >>> model = torch.nn.Linear(3, 2)
    >>> pk.save("ckpt", {"model": model, "step": 7})
    >>> list(pk.open_checkpoint("ckpt").tensors)
    ['model.weight', 'model.bias']
    """
    save_now(path, state, Options(group, overwrite, fsync, check_replicas, allow_pickle, progress))


def save_async(
    path: PathLike,
    state: Any,
    overwrite: bool = False,
    fsync: bool = True,
    *,
    group: Group = None,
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
    return save_behind(path, state, Options(group, overwrite, fsync, check_replicas, allow_pickle, progress))


@dataclass(frozen=True)
class Options:
    """`after_commit` runs on the group's first rank while the others wait."""

    group: Group
    overwrite: bool
    fsync: bool
    check_replicas: bool
    allow_pickle: bool
    progress: bool | None
    after_commit: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class _Captured:
    """This rank's state: what it shares with others, and what is its own."""

    storage: Storage
    shared: Outline
    own: Outline
    tensors: dict[str, torch.Tensor]
    own_tensors: dict[str, torch.Tensor]


@dataclass(frozen=True)
class _Plan:
    """The state of all ranks together, and the pieces in each of this rank's files. It holds no tensor."""

    storage: Storage
    tree: dict[Any, Any]
    shares: SavePlan
    slots: dict[int, list[Piece]]
    own: bytes
    """The encoded outline of this rank's PerRank values, if it has any."""


@dataclass(frozen=True)
class _Staged:
    """This rank's files, ready to be written: from the live tensors, or from a snapshot of them."""

    plan: _Plan
    replicas: Replicas
    contents: list[Content]
    snapshot: Snapshot | None


@collector_paused()
@saving()
def save_now(path: PathLike | Storage, state: Any, options: Options) -> None:
    peers = GroupPeers(options.group)
    staged, begun = _prepare(peers, path, state, options, is_behind=False)
    own = [folder.data_file_name(begun.save_id, peers.rank, slot) for slot in staged.plan.slots]
    with ExitStack() as undo:
        undo.callback(folder.discard, staged.plan.storage, begun, own if peers.rank else None)
        write = partial(_write, staged, begun, options, peers.rank, peers.threads)
        files, _ = peers.compare(write, lambda files: None, consequence=_UNTOUCHED)
        if peers.rank:  # Until it has reported its files, no commit can name them.
            undo.pop_all()
        _commit(peers, lambda: files, staged.plan, begun, options, undo)


@collector_paused()
@saving()
def save_behind(path: PathLike | Storage, state: Any, options: Options) -> Future[None]:
    group = GroupPeers(options.group)
    staged, begun = _prepare(group, path, state, options, is_behind=True)
    peers = StorePeers(group.members, begun.save_id)

    def finish() -> None:
        assert staged.snapshot is not None
        try:
            with losing_contact(), ExitStack() as undo:
                if peers.rank == 0:
                    undo.callback(folder.discard, staged.plan.storage, begun)
                write = partial(_write, staged, begun, options, peers.rank, 1)  # The cores are training's.
                _commit(peers, write, staged.plan, begun, options, undo)
        finally:
            staged.contents.clear()
            staged.snapshot.release()

    return start_save(finish, peers.beat if peers.world_size > 1 else None)


def _prepare(
    peers: GroupPeers, path: PathLike | Storage, state: Any, options: Options, *, is_behind: bool
) -> tuple[_Staged, folder.Begun]:
    """All that needs the live state. Nothing is written unless the ranks agree on it."""

    def describe(captured: _Captured) -> tuple[bytes, bytes]:
        call = (
            f"{'save_async' if is_behind else 'save'} of {captured.storage.location} with "
            f"overwrite={bool(options.overwrite)}, check_replicas={bool(options.check_replicas)}"
        )
        return os.fsencode(call), captured.shared.encode() if peers.world_size > 1 else b""

    captured, variants = peers.compare(partial(_capture, peers, path, state, options), describe)
    _require_one_call(peers, variants)

    def begin(reports: list[dict[bytes, bytes]]) -> tuple[Any, Any]:
        if dispute := Replicas.dispute(reports):
            return None, dispute
        return folder.begin(captured.storage, overwrite=options.overwrite, fsync=options.fsync), None

    staged, (begun, dispute) = peers.submit(
        lambda: _stage(peers, *_plan(peers, captured, variants, options), options, is_behind=is_behind),
        lambda staged: staged.replicas.report(),
        begin,
    )
    if dispute:
        staged.replicas.explain(peers, *dispute)
    return staged, folder.Begun(*begun)


def _capture(peers: Peers, path: PathLike | Storage, state: Any, options: Options) -> _Captured:
    wait_for_saves()
    storage = storage_for(path)
    found = Capture(state, allow_pickle=options.allow_pickle, rank=peers.rank, world_size=peers.world_size)
    renumbered(found.in_shares, peers.members)  # Raises unless the group holds all of each.
    shared = Outline(found.tree, renumbered(found.shared.specs, peers.members), found.open_paths)
    own = Outline({"trees": found.own_trees}, found.own.specs, set())
    return _Captured(storage, shared, own, found.shared.tensors, found.own.tensors)


def _require_one_call(peers: Peers, variants: Variants) -> None:
    (first, _), first_ranks = variants[0]
    for (call, _), ranks in variants:
        if call != first:
            raise CheckpointError(
                f"All ranks save one checkpoint together, but {peers.named(first_ranks)} asked for "
                f"{os.fsdecode(first)}, and {peers.named(ranks)} for {os.fsdecode(call)}. Make the same "
                'call on every rank, or let each save a checkpoint of its own with group="self".'
            )


def _plan(
    peers: Peers, captured: _Captured, variants: Variants, options: Options
) -> tuple[_Plan, dict[str, torch.Tensor]]:
    """The plan, and this rank's tensors by their names in it."""
    tree, specs, tensors = captured.shared.tree, captured.shared.specs, captured.tensors
    if len(variants) > 1:
        outlines = [Outline.decode(data, peers.world_size) for (_, data), _ in variants]
        teams = [ranks for _, ranks in variants]
        merger = Merger(outlines, teams, compare=options.check_replicas)
        names = next(n for n, ranks in zip(merger.local_names, teams, strict=True) if peers.rank in ranks)
        tree, specs = merger.tree, merger.specs
        tensors = {name: tensors[local] for name, local in names.items()}
    shares, own = plan_save(specs), captured.own
    own_pieces = [
        Piece(name, s.dtype, Box.whole(s.shape), s.nbytes) for name, s in own.specs.untied().items()
    ]
    slots = pieces_by_slot(shares, peers.rank, own_pieces)
    plan = _Plan(captured.storage, tree, shares, slots, own.encode() if own.tree["trees"] else b"")
    return plan, tensors | captured.own_tensors


def _stage(
    peers: GroupPeers, plan: _Plan, tensors: dict[str, torch.Tensor], options: Options, *, is_behind: bool
) -> _Staged:
    held, specs = {name: dict(local_pieces(tensor)) for name, tensor in tensors.items()}, plan.shares.tensors
    checked = {name: held[name] for name in held if name in specs} if options.check_replicas else {}
    replicas = Replicas(specs, checked, peers.rank, peers.threads)
    views = [[_view(held[p.name], p.box) for p in pieces if p.nbytes] for pieces in plan.slots.values()]
    snapshot = Snapshot(views) if is_behind else None
    streams = map(tensor_stream, views) if snapshot is None else map(stream_from, snapshot.files)
    files = zip(plan.slots.items(), streams, strict=True)
    contents = [Content(peers.rank, slot, pieces, stream) for (slot, pieces), stream in files]
    return _Staged(plan, replicas, contents, snapshot)


def _write(staged: _Staged, begun: folder.Begun, options: Options, rank: int, threads: int) -> list[DataFile]:
    total = sum(content.nbytes for content in staged.contents)
    with Progress("Saving", total, False if rank else options.progress) as bar:
        writer = FileWriter(staged.plan.storage, begun.save_id, options.fsync, bar, begun.seeks_back, threads)
        return writer.write(staged.contents)


def _commit(
    peers: Peers,
    write: Callable[[], list[DataFile]],
    plan: _Plan,
    begun: folder.Begun,
    options: Options,
    undo: ExitStack,
) -> None:
    """Rank 0 commits the files of all. If one has failed, it runs `undo` before the others hear of that."""

    def commit(reports: list[tuple[Any, bytes]]) -> None:
        manifest, overwrite, fsync = _manifest(plan, begun.save_id, reports), options.overwrite, options.fsync
        folder.commit(plan.storage, begun, manifest, overwrite=overwrite, fsync=fsync, on_entry=undo.pop_all)
        options.after_commit()

    peers.submit(
        write, lambda files: (files, plan.own), commit, on_failure=undo.close, consequence=_UNTOUCHED
    )


def _manifest(plan: _Plan, save_id: str, reports: list[tuple[Any, bytes]]) -> Manifest:
    files = [file for written, _ in reports for file in msgspec.convert(written, list[DataFile])]
    specs, divisions = ModelSpecs(plan.shares.tensors, ties=plan.shares.ties), dict(plan.shares.divisions)
    for rank, (_, data) in enumerate(reports):
        if data:
            own = Outline.decode(data, len(reports))
            specs.update(own.specs)
            specs.ties |= own.specs.ties
            divisions |= dict.fromkeys(own.specs.untied(), Division())
            for keys, node in own.tree["trees"]:
                _at(plan.tree, keys)[rank] = node
    return Manifest(save_id, len(reports), specs, divisions, files, plan.tree)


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

"""Loads a checkpoint on all ranks: open, match, locate, read, apply. Each step gives the next a value."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from parakit.checkpoint.agreement.members import Group, members_of
from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.agreement.shared_reads import share_headers, share_stripes
from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.native.folder import read_manifest
from parakit.checkpoint.formats.native.native_checkpoint import NativeCheckpoint
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.fetching import Fetch, Fetching, lock_of
from parakit.checkpoint.io.in_flight import wait_for_saves
from parakit.checkpoint.io.memory import Sinks
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.workers import thread_count
from parakit.checkpoint.opening import open_backend
from parakit.checkpoint.state.live import is_stateful, pieces_of
from parakit.checkpoint.state.lookup import dotted_prefixes
from parakit.checkpoint.state.mismatch import MismatchError, list_problems
from parakit.checkpoint.state.overlaps import check_overlaps
from parakit.checkpoint.state.requests import Request, Requests, materialise
from parakit.checkpoint.state.restoring import Restoration, unexpected
from parakit.checkpoint.stores.storage import DeletedError, PathLike, ReplacedError, storage_for
from parakit.checkpoint.tree.renaming import Rename, rename_tree
from parakit.errors import CheckpointError
from parakit.planning.load_plan import LoadPlan, Read, plan_load
from parakit.planning.matching import Problem
from parakit.tensors.collector import collector_paused
from parakit.tensors.groups import current_rank

Result = TypeVar("Result")

ATTEMPTS = 8
"""How often a load starts, if another process replaces the checkpoint each time."""
_UNCHANGED = "The state was not changed."
_PARTLY_OVERWRITTEN = "The state is now partly overwritten: load a whole checkpoint before you use it."


@collector_paused()
def load(
    path: PathLike | Checkpoint,
    state: Any = None,
    *,
    group: Group = None,
    strict: bool = True,
    cast: bool = False,
    rename: Rename | None = None,
    allow_pickle: bool = False,
    progress: bool | None = None,
    share_reads: bool | None = None,
) -> Any:
    """Fills `state` in place from a checkpoint, whatever mesh saved it, and returns it. Every rank calls it.

    The top-level keys of `state` choose what is loaded; it may also be a bare module. Below them, modules,
    optimizers and containers that hold tensors must match, and any other value is replaced. Whatever does
    not fit is listed in one error before anything is changed; with `strict=False` it is a warning, and the
    rest is loaded. `cast` allows a dtype that loses precision. `rename` maps saved prefixes to new ones
    (None drops), or is a function of the saved dotted name.

    With a process `group`, its members alone make the call; `group="self"` is this rank alone. From a URL or
    across hosts, bytes that several ranks need are read once and passed on; `share_reads` forces that
    on or off.

    Without a state, this process alone gets everything, with whole tensors on the CPU.

    >>> pk.save("ckpt", {"model": torch.nn.Linear(3, 2), "step": 7})
    >>> pk.load("ckpt", {"model": torch.nn.Linear(3, 2), "step": 0})["step"]
    7
    >>> pk.load("ckpt")["model"]["weight"].shape
    torch.Size([2, 3])
    """
    options = Options(group, strict, cast, rename, allow_pickle, progress, share_reads)
    if state is None:
        return _until_not_replaced(path, partial(_load_everything, path, options))
    loading = Loading(state, options)
    with loading.explained():
        loading.fill_from(path)
    return state


@dataclass(frozen=True)
class Options:
    group: Group
    strict: bool
    cast: bool
    rename: Rename | None
    allow_pickle: bool
    progress: bool | None
    share_reads: bool | None


@dataclass(frozen=True)
class _Match:
    """What this rank would read and do, and what does not fit. The state is as it was."""

    checkpoint: Backend
    requests: Requests
    restoration: Restoration
    plan: LoadPlan
    reads: list[Read]
    filled: dict[str, Request]
    problems: list[Problem]


class _Report(NamedTuple):
    """What a rank tells the others of its match. Only a checkpoint without checksums has a `place`."""

    identity: str
    place: bytes
    problems: list[Problem]
    unexpected: list[str]
    leaves_stale: bool


class Loading:
    """Fills one state, perhaps in several attempts, and knows whether a failed one has changed it."""

    def __init__(self, state: Any, options: Options) -> None:
        self.peers = GroupPeers(options.group)
        self._state, self._options = state, options
        self._overwritten: set[str] | None = None

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Ends an error with what has become of the state."""
        try:
            yield
        except CheckpointError as error:
            error.args = (f"{error}\n{_UNCHANGED if self._overwritten is None else _PARTLY_OVERWRITTEN}",)
            raise

    def fill_from(self, path: PathLike | Checkpoint) -> None:
        _until_not_replaced(path, partial(self._attempt, path))

    def _attempt(self, path: PathLike | Checkpoint) -> None:
        peers, sinks = self.peers, Sinks()
        open_it, is_one_path, is_shared = self._open(path)
        match, variants = peers.compare(lambda: self._match(open_it()), self._report)
        reports = [(_Report(*fields), ranks) for fields, ranks in variants]
        checkpoint = match.checkpoint
        if len({report.identity for report, _ in reports}) > 1:
            if is_one_path:
                raise ReplacedError.of(checkpoint.path)
            raise CheckpointError("The ranks opened different checkpoints. Give every rank the same path.")
        # Without checksums, files of one name may differ unnoticed: in two folders, or on two hosts' disks.
        if (places := {report.place for report, _ in reports}) != {b""}:
            is_vouched_for = self._options.share_reads or not checkpoint.storage.is_local
            is_shared = is_shared and len(places) == 1 and bool(is_vouched_for)
        problems = _all_problems(peers, match.restoration, reports)
        # Whatever a failed attempt has overwritten must be overwritten again.
        if problems and (self._options.strict or any(report.leaves_stale for report, _ in reports)):
            key = 'If it was saved under a key, pass it so: {"model": model}. ' * is_stateful(self._state)
            hint = (
                f"{key}rename= changes saved names"
                + ", and strict=False loads what fits" * self._options.strict
            )
            raise MismatchError(f"{list_problems(checkpoint.path, problems)}\n{hint}.", problems)

        with lock_of(checkpoint):
            if is_shared:
                share_headers(
                    peers, checkpoint, [(match.plan.stored_names[r.name], r.chunk) for r in match.reads]
                )
            fetching, _ = peers.compare(partial(_locate, match, sinks), lambda fetching: None)
            with fetching:
                if problems:
                    listing = list_problems(checkpoint.path, problems)
                    warnings.warn(
                        f"{listing}\nThese are left as they were, and the rest is loaded.", stacklevel=6
                    )
                self._overwritten = {*(self._overwritten or ()), *(r.path for r in match.filled.values())}
                self._read(match, fetching, sinks, is_shared)
        peers.share(partial(_apply, match))

    def _open(self, path: PathLike | Checkpoint) -> tuple[Callable[[], Backend], bool, bool]:
        """How this rank opens the checkpoint, whether all have one path, and whether they share reads."""
        peers, share_reads = self.peers, self._options.share_reads

        def describe() -> tuple[bytes | None, bool, bool | None]:
            if share_reads is not None and not isinstance(share_reads, bool):
                raise CheckpointError(f"share_reads is True, False or None, not {share_reads!r:.60}.")
            if isinstance(path, Checkpoint):
                return None, open_backend(path).storage.is_local, share_reads
            wait_for_saves()
            storage = storage_for(path)
            return os.fsencode(storage.location), storage.is_local, share_reads

        locations, are_local, choices = zip(*(call for call, _ in peers.share(describe)), strict=True)
        if len(set(choices)) > 1:
            raise CheckpointError("The ranks differ on share_reads. Make the same call on every rank.")
        is_one_path = len(set(locations)) == 1 and locations[0] is not None
        is_distant = peers.spans_hosts or not all(are_local)
        is_shared = peers.world_size > 1 and (is_distant if share_reads is None else share_reads)
        if is_shared and is_one_path and not isinstance(path, Checkpoint):
            storage = storage_for(path)

            def manifest(_: object) -> bytes | None:
                with suppress(CheckpointError):  # Opening it on each rank finds another format, or the fault.
                    return read_manifest(storage)[1]
                return None

            if data := peers.decide(lambda: None, manifest):
                return partial(NativeCheckpoint, storage, data), True, True
        return partial(open_backend, path), is_one_path, is_shared

    def _match(self, checkpoint: Backend) -> _Match:
        requests, tree, origins = _requests(checkpoint, self._options, self.peers.members, all_ranks=False)
        restoration = Restoration(self._state, tree, requests, origins)
        plan, by_name = _plan(requests), requests.by_name
        problems = requests.problems + [p._replace(name=by_name[p.name].path) for p in plan.problems]
        unfilled = {problem.name for problem in plan.problems}
        filled = {name: request for name, request in by_name.items() if name not in unfilled}
        return _Match(checkpoint, requests, restoration, plan, plan.reads(current_rank()), filled, problems)

    def _report(self, match: _Match) -> _Report:
        stale = self._overwritten and self._overwritten - {request.path for request in match.filled.values()}
        checkpoint, spare = match.checkpoint, match.restoration.unexpected
        place = b"" if checkpoint.checksummed else os.fsencode(checkpoint.path)
        return _Report(checkpoint.identity, place, match.problems, spare, bool(stale))

    def _read(self, match: _Match, fetching: Fetching, sinks: Sinks, is_shared: bool) -> None:
        peers, checkpoint = self.peers, match.checkpoint
        with (
            Progress("Loading", fetching.nbytes, False if peers.rank else self._options.progress) as bar,
            sinks,
        ):
            rest = share_stripes(peers, checkpoint, fetching, bar) if is_shared else fetching.stripes

            def read_rest() -> None:
                with checkpoint.watched(), sinks:
                    fetching.run(bar, peers.threads, rest)
                check_overlaps(checkpoint, match.filled)

            peers.share(read_rest)


def _until_not_replaced(path: PathLike | Checkpoint, attempt: Callable[[], Result]) -> Result:
    """Starts again on the checkpoint that has taken the place of the one that was being read."""
    for _ in range(0 if isinstance(path, Checkpoint) else ATTEMPTS - 1):
        try:
            return attempt()
        except DeletedError:
            raise
        except ReplacedError:
            continue
    return attempt()


def _load_everything(path: PathLike | Checkpoint, options: Options) -> Any:
    checkpoint, members, sinks = open_backend(path), members_of(options.group), Sinks()
    requests, tree, _ = _requests(checkpoint, options, members, all_ranks=True)
    result = requests.build(tree, None, "")
    plan = _plan(requests)
    plan.check()
    if requests.problems:
        raise CheckpointError(f"Cannot load {checkpoint.path}: {requests.problems[0]}.")
    fetches = _fetches(requests, plan, plan.reads(current_rank()), sinks)
    shown = options.progress if members[0] == current_rank() else False
    with (
        lock_of(checkpoint),
        checkpoint.watched(),
        Fetching(checkpoint, fetches) as fetching,
        Progress("Loading", fetching.nbytes, shown) as bar,
        sinks,
    ):
        fetching.run(bar, thread_count())
    return result


def _requests(
    checkpoint: Backend, options: Options, members: Sequence[int], *, all_ranks: bool
) -> tuple[Requests, dict[Any, Any], dict[str, str]]:
    """No requests yet, the renamed tree, and the saved name of each of its new ones."""
    requests = Requests(
        checkpoint,
        cast=options.cast,
        allow_pickle=options.allow_pickle,
        rank=members.index(current_rank()),
        world_size=len(members),
        all_ranks=all_ranks,
    )
    if options.rename is None:
        return requests, checkpoint.tree, {}
    return requests, *rename_tree(checkpoint.tree, options.rename)


def _plan(requests: Requests) -> LoadPlan:
    specs = {name: request.spec for name, request in requests.by_name.items()}
    return plan_load(requests.checkpoint, specs, cast=requests.cast, keys=())


def _fetches(requests: Requests, plan: LoadPlan, reads: list[Read], sinks: Sinks) -> list[Fetch]:
    fetches, name, by_corner = [], None, {}
    for read in reads:
        if read.name != name:
            name, dtype = read.name, requests.checkpoint.tensors[read.name].dtype
            pieces = pieces_of(requests.by_name[name].tensor, read.target)
            by_corner = {box.offsets: sinks.into(local, dtype) for box, local in pieces}
        fetches.append(Fetch.of(plan, read, by_corner[read.target.offsets]))
    return fetches


def _locate(match: _Match, sinks: Sinks) -> Fetching:
    with match.checkpoint.watched():
        match.requests.check_ties()
        return Fetching(match.checkpoint, _fetches(match.requests, match.plan, match.reads, sinks))


def _apply(match: _Match) -> None:
    torch.autograd.graph.increment_version([request.tensor for request in match.filled.values()])
    for request in match.filled.values():
        materialise(request)
    for action in match.restoration.actions:
        action()


def _all_problems(
    peers: GroupPeers, restoration: Restoration, reports: list[tuple[_Report, list[int]]]
) -> list[str]:
    """The same list on every rank. An entry is unexpected only if no rank has a place for it."""
    ranks_by_problem: dict[Problem, list[int]] = defaultdict(list)
    for report, ranks in reports:
        for problem in dict.fromkeys(Problem(*fields) for fields in report.problems):
            ranks_by_problem[problem] += ranks
    spare = list(dict.fromkeys(name for report, _ in reports for name in report.unexpected))
    if spare and len(reports) > 1:
        claimed = {name for names, _ in peers.share(lambda: restoration.claimed) for name in names}
        spare = [name for name in spare if name not in claimed and claimed.isdisjoint(dotted_prefixes(name))]
    return [
        f"{problem}" if len(ranks) == peers.world_size else f"{problem} (on {peers.named(ranks)})"
        for problem, ranks in ranks_by_problem.items()
    ] + [str(unexpected(name)) for name in spare]

"""Loads a checkpoint on all ranks: match, agree, read, apply."""

from __future__ import annotations

import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.io.fetching import Fetch, Fetching, lock_of
from parakit.checkpoint.io.memory import Sinks
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.opening import open_backend
from parakit.checkpoint.state.live import is_stateful, pieces_of
from parakit.checkpoint.state.lookup import dotted_prefixes
from parakit.checkpoint.state.mismatch import MismatchError, list_problems
from parakit.checkpoint.state.overlaps import check_overlaps
from parakit.checkpoint.state.requests import Request, Requests, materialise
from parakit.checkpoint.state.restoring import Restoration, unexpected
from parakit.checkpoint.stores.storage import PathLike
from parakit.checkpoint.tree.renaming import Rename, rename_tree
from parakit.errors import CheckpointError
from parakit.geometry.text import format_ranks
from parakit.planning.load_plan import LoadPlan, plan_load
from parakit.planning.matching import Problem
from parakit.tensors.collector import collector_paused
from parakit.tensors.groups import current_rank

UNCHANGED = "The state was not changed."
PARTLY_OVERWRITTEN = "The state is now partly overwritten: load a whole checkpoint before you use it."


@collector_paused()
def load(
    path: PathLike | Checkpoint,
    state: Any = None,
    *,
    strict: bool = True,
    cast: bool = False,
    rename: Rename | None = None,
    allow_pickle: bool = False,
    progress: bool | None = None,
) -> Any:
    """Fills `state` in place from a checkpoint, whatever mesh saved it, and returns it. Every rank calls it.

    The top-level keys of `state` choose what is loaded; it may also be a bare module. Below them, modules,
    optimizers and containers that hold tensors must match, and any other value is replaced. Whatever does
    not fit is listed in one error before anything is changed; with `strict=False` it is a warning, and the
    rest is loaded. `cast` allows a dtype that loses precision. `rename` maps saved prefixes to new ones
    (None drops), or is a function of the saved dotted name.

    Without a state, this process alone gets everything, with whole tensors on the CPU.

    >>> pk.save("ckpt", {"model": torch.nn.Linear(3, 2), "step": 7})
    >>> pk.load("ckpt", {"model": torch.nn.Linear(3, 2), "step": 0})["step"]
    7
    >>> pk.load("ckpt")["model"]["weight"].shape
    torch.Size([2, 3])
    """
    job = _Load(path, cast=cast, rename=rename, allow_pickle=allow_pickle, progress=progress)
    if state is None:
        return job.everything()
    peers = GroupPeers()
    problems = _all_problems(
        peers, job, peers.share(partial(job.match, state, strict), consequence=UNCHANGED)
    )
    if problems:
        listing = list_problems(str(job.path), problems)
        if strict:
            key = 'If it was saved under a key, pass it so: {"model": model}. ' * is_stateful(state)
            raise MismatchError(
                f"{listing}\n{UNCHANGED} {key}rename= changes saved names, and strict=False loads what fits.",
                problems,
            )
        warnings.warn(f"{listing}\nThese are left as they were, and the rest is loaded.", stacklevel=2)
    peers.share(job.read, consequence=PARTLY_OVERWRITTEN)
    peers.share(job.apply, consequence=PARTLY_OVERWRITTEN)
    return state


class _Load:
    """One load, on one rank."""

    def __init__(
        self,
        path: PathLike | Checkpoint,
        *,
        cast: bool,
        rename: Rename | None,
        allow_pickle: bool,
        progress: bool | None,
    ) -> None:
        self.path, self._cast, self._rename = path, cast, rename
        self._allow_pickle, self._progress = allow_pickle, progress
        self._sinks = Sinks()
        self._filled: dict[str, Request] = {}

    def everything(self) -> Any:
        tree, _ = self._open(all_ranks=True)
        result = self._requests.build(tree, None, "")
        plan = self._plan()
        plan.check()
        if self._requests.problems:
            raise CheckpointError(f"Cannot load {self.path}: {self._requests.problems[0]}.")
        self._locate(plan)
        self.read()
        return result

    def match(self, state: Any, strict: bool) -> tuple[str, list[Problem], list[str]]:
        """Finds out all that can go wrong without touching the state."""
        tree, origins = self._open(all_ranks=False)
        self.restoration = Restoration(state, tree, self._requests, origins)
        plan = self._plan()
        by_name = self._requests.by_name
        problems = self._requests.problems + [p._replace(name=by_name[p.name].path) for p in plan.problems]
        unfilled = {problem.name for problem in plan.problems}
        self._filled = {name: request for name, request in by_name.items() if name not in unfilled}
        if not (problems and strict):
            self._requests.check_ties()
            self._locate(plan)
        return self._checkpoint.identity, problems, self.restoration.unexpected

    def read(self) -> None:
        shown = self._progress if current_rank() == 0 else False
        with Progress("Loading", self._fetching.nbytes, shown) as bar, self._sinks, lock_of(self._checkpoint):
            self._fetching.run(bar)
        del self._fetching
        check_overlaps(self._checkpoint, self._filled)

    def apply(self) -> None:
        torch.autograd.graph.increment_version([request.tensor for request in self._filled.values()])
        for request in self._filled.values():
            materialise(request)
        for action in self.restoration.actions:
            action()

    def _open(self, *, all_ranks: bool) -> tuple[dict[Any, Any], dict[str, str]]:
        self._checkpoint = checkpoint = open_backend(self.path)
        self.path = checkpoint.path
        self._requests = Requests(
            checkpoint, cast=self._cast, allow_pickle=self._allow_pickle, all_ranks=all_ranks
        )
        return (checkpoint.tree, {}) if self._rename is None else rename_tree(checkpoint.tree, self._rename)

    def _plan(self) -> LoadPlan:
        specs = {name: request.spec for name, request in self._requests.by_name.items()}
        return plan_load(self._checkpoint, specs, cast=self._cast, keys=())

    def _locate(self, plan: LoadPlan) -> None:
        fetches, name, sinks = [], None, {}
        for read in plan.reads(current_rank()):
            if read.name != name:
                name, dtype = read.name, self._checkpoint.tensors[read.name].dtype
                pieces = pieces_of(self._requests.by_name[name].tensor, read.target)
                sinks = {box.offsets: self._sinks.into(local, dtype) for box, local in pieces}
            fetches.append(Fetch.of(plan, read, sinks[read.target.offsets]))
        with lock_of(self._checkpoint):
            self._fetching = Fetching(self._checkpoint, fetches)


def _all_problems(peers: GroupPeers, job: _Load, reports: list[tuple[Any, list[int]]]) -> list[str]:
    """The same list on every rank. An entry is unexpected only if no rank has a place for it."""
    if len({identity for (identity, _, _), _ in reports}) > 1:
        raise CheckpointError(
            "The ranks opened different checkpoints. Give every rank the same path, and do not overwrite a "
            f"checkpoint while it is being loaded. {UNCHANGED}"
        )
    ranks_by_problem: dict[Problem, list[int]] = defaultdict(list)
    for (_, problems, _), ranks in reports:
        for problem in dict.fromkeys(Problem(*fields) for fields in problems):
            ranks_by_problem[problem] += ranks
    spare = list(dict.fromkeys(name for (_, _, names), _ in reports for name in names))
    if spare and len(reports) > 1:
        claimed = {name for names, _ in peers.share(lambda: job.restoration.claimed) for name in names}
        spare = [name for name in spare if name not in claimed and claimed.isdisjoint(dotted_prefixes(name))]
    return [
        f"{problem}" if len(ranks) == peers.world_size else f"{problem} (on {format_ranks(ranks)})"
        for problem, ranks in ranks_by_problem.items()
    ] + [str(unexpected(name)) for name in spare]

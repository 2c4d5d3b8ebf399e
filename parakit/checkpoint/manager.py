"""Keeps the checkpoints of a training run, one folder a step."""

from __future__ import annotations

import logging
import operator
import re
import warnings
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.io.in_flight import wait_for_saves
from parakit.checkpoint.loading import PARTLY_OVERWRITTEN, UNCHANGED, load
from parakit.checkpoint.saving import Options, Save
from parakit.checkpoint.stores.storage import DamageError, Entry, PathLike, Storage, reading, storage_for
from parakit.checkpoint.tree.renaming import Rename
from parakit.errors import CheckpointError
from parakit.tensors.collector import collector_paused

_STEP_FOLDER = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
_LIKE_A_STEP = re.compile(r"(global_step|step|checkpoint|ckpt|iter)[-_]?\d+", re.ASCII)


class CheckpointManager:
    """Saves by step under `root`, keeps the newest `keep` (None: all), and resumes from the latest.

    Old checkpoints, and what killed saves left behind, are deleted only after the next commit.

    >>> manager = pk.CheckpointManager("run", keep=2)
    >>> state = {"weight": torch.zeros(2)}
    >>> manager.load(state) is None
    True
    >>> for step in (10, 20, 30):
    ...     manager.save(step, {"weight": torch.full((2,), float(step))})
    >>> manager.steps(), manager.load(state), state["weight"].tolist()
    ([20, 30], 30, [30.0, 30.0])
    """

    def __init__(self, root: PathLike, *, keep: int | None = 3) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise CheckpointError(f"keep must be at least 1, or None to keep every checkpoint, not {keep!r}.")
        self._root, self._keep = storage_for(root), keep
        self._damaged: set[int] = set()
        self._replaceable: set[int] = set()  # Once damaged; the same on every rank.
        self._has_swept = False

    @collector_paused()
    def save(
        self,
        step: int,
        state: Any,
        *,
        overwrite: bool = False,
        fsync: bool = True,
        check_replicas: bool = True,
        allow_pickle: bool = False,
        progress: bool | None = None,
    ) -> None:
        """Saves one step, with the options of `pk.save`. Every rank calls it."""
        self._saving(step, Options(overwrite, fsync, check_replicas, allow_pickle, progress)).run(state)

    @collector_paused()
    def save_async(
        self,
        step: int,
        state: Any,
        *,
        overwrite: bool = False,
        fsync: bool = True,
        check_replicas: bool = True,
        allow_pickle: bool = False,
        progress: bool | None = False,
    ) -> Future[None]:
        """Saves one step in the background, with the options of `pk.save_async`. Every rank calls it."""
        return self._saving(step, Options(overwrite, fsync, check_replicas, allow_pickle, progress)).start(
            state
        )

    def load(
        self,
        state: Any,
        *,
        step: int | None = None,
        strict: bool = True,
        cast: bool = False,
        rename: Rename | None = None,
        allow_pickle: bool = False,
        progress: bool | None = None,
    ) -> int | None:
        """Fills `state` from one step, or the latest, and returns that step: None if there is none yet.

        A damaged latest checkpoint gets a warning, and the one before it is tried. A state that does not
        fit is an error. The options are those of `pk.load`. Every rank calls it.
        """
        if state is None:
            raise CheckpointError("Give the manager a state to fill, or use pk.load on a path_of(step).")
        peers = GroupPeers()
        fill = partial(load, cast=cast, rename=rename, allow_pickle=allow_pickle, progress=progress)
        steps: list[int] = peers.decide(wait_for_saves, lambda _: self._committed())
        if step is not None:
            if step not in steps:
                raise CheckpointError(f"{self._root.location} has no step {step}. Its steps are: {steps}.")
            fill(self.path_of(step), state, strict=strict)
            return step
        if not steps and (other := peers.decide(lambda: None, lambda _: self._unmanaged())):
            warnings.warn(
                f"Nothing is loaded: {self._root.location} has no step that a CheckpointManager saved. "
                f"{other} looks like a checkpoint; to start from it, use pk.load.",
                stacklevel=2,
            )
        is_touched = False
        for candidate in reversed(steps):
            try:
                # Whatever a damaged one has overwritten must be overwritten again.
                fill(self.path_of(candidate), state, strict=strict or is_touched)
            except DamageError as error:
                self._damaged.add(candidate)
                self._replaceable.add(candidate)
                is_touched |= PARTLY_OVERWRITTEN in str(error)
                reason = str(error).replace(PARTLY_OVERWRITTEN, "").replace(UNCHANGED, "").strip()
                if candidate == steps[0]:
                    raise DamageError(
                        f"Every checkpoint in {self._root.location} is damaged. Step {candidate}: "
                        f"{reason}\n{PARTLY_OVERWRITTEN if is_touched else UNCHANGED}"
                    ) from None
                warnings.warn(
                    f"Step {candidate} is damaged, so the one before it is loaded. {reason}", stacklevel=2
                )
            except CheckpointError as error:
                if not is_touched:
                    raise
                raise CheckpointError(str(error).replace(UNCHANGED, PARTLY_OVERWRITTEN)) from None
            else:
                return candidate
        return None

    def steps(self) -> list[int]:
        """The committed steps, ascending, once this process's background save has ended."""
        wait_for_saves()
        return self._committed()

    def latest_step(self) -> int | None:
        """The highest committed step, or None."""
        return max(self.steps(), default=None)

    def path_of(self, step: int) -> str:
        """The folder of a step, for `pk.open_checkpoint` or `pk.load`."""
        return self._folder(step).location

    def __repr__(self) -> str:
        return f"CheckpointManager({self._root.location!r}, keep={self._keep})"

    def _folder(self, step: int) -> Storage:
        try:
            number = operator.index(step)
        except TypeError:
            number = -1
        if number < 0:
            raise CheckpointError(
                f"A step is a whole number from 0 up, not {step!r:.60}. Call save(step, state)."
            )
        return self._root.child(_name_of(number))

    def _listed(self) -> dict[int, Entry]:
        with reading(self._root.location):
            entries = self._root.entries()
        matches = (_STEP_FOLDER.fullmatch(name) for name, entry in entries.items() if entry.is_folder)
        return dict(sorted((int(match[1]), entries[match[0]]) for match in matches if match))

    def _is_committed(self, step: int) -> bool:
        storage = self._folder(step)
        with reading(storage.path_of(folder.MANIFEST)), storage.open(folder.MANIFEST) as reader:
            try:
                reader.size()
            except FileNotFoundError:
                return False
        return True

    def _committed(self) -> list[int]:
        return [step for step in self._listed() if self._is_committed(step)]

    def _unmanaged(self) -> str | None:
        """A checkpoint that the caller may expect to resume from, although it is none of the steps."""
        with reading(self._root.location):
            entries = self._root.entries()
            if folder.MANIFEST in entries:
                return self._root.location
            for name in sorted(filter(_LIKE_A_STEP.fullmatch, entries), reverse=True):
                inside = self._root.child(name).entries() if entries[name].is_folder else ()
                if not all(map(folder.is_ours, inside)):
                    return self._root.path_of(name)
        return None

    def _saving(self, step: int, options: Options) -> Save:
        storage, step = self._folder(step), operator.index(step)
        options = replace(options, overwrite=options.overwrite or step in self._replaceable)
        return Save(storage, options, partial(self._tidy, step))

    def _tidy(self, saved: int) -> None:
        """Runs on rank 0 after a commit, which no failure here can undo."""
        self._damaged.discard(saved)
        try:
            listed = self._listed()
            committed = [step for step in listed if self._is_committed(step)]
            # A step known to be damaged must not push a good one out.
            good = [step for step in committed if step not in self._damaged]
            oldest = good[-self._keep :][0] if self._keep else 0
            for step, entry in listed.items():
                is_due = step != saved and (step < oldest or step not in committed)
                if entry.is_link:  # The files behind it may be another run's.
                    if is_due:
                        self._root.remove(_name_of(step))
                elif is_due:
                    self._remove(self._folder(step))
                elif not self._has_swept:
                    with suppress(CheckpointError):
                        _sweep(self._folder(step))
            self._has_swept = True
            if good and saved < good[-1]:
                logging.getLogger("parakit").warning(
                    "Step %d is saved, but %s also holds step %d. A resume starts from the highest step, and "
                    "lower ones are deleted first: remove the later steps, or use another root.",
                    saved,
                    self._root.location,
                    good[-1],
                )
        except (OSError, CheckpointError) as error:
            warnings.warn(
                f"Step {saved} is saved, but older ones could not be cleared: {error}", stacklevel=2
            )

    @staticmethod
    def _remove(storage: Storage) -> None:
        # The manifest goes first: a folder that is half deleted must not look committed.
        storage.remove(folder.MANIFEST)
        folder.remove_ours(storage, storage.entries())
        storage.remove_folder()


def _name_of(step: int) -> str:
    return f"step-{step:08d}"


def _sweep(storage: Storage) -> None:
    """Deletes what a killed overwrite left beside a checkpoint."""
    names = storage.entries()
    folder.remove_ours(storage, names, keep={file.name for file in folder.read_manifest(storage).files})

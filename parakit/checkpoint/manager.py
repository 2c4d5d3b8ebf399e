"""Keeps the checkpoints of a training run, one folder a step."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from parakit.checkpoint import loading, saving
from parakit.checkpoint.agreement.members import Group
from parakit.checkpoint.agreement.peers import LostContactError
from parakit.checkpoint.formats.native.run_folder import RunFolder
from parakit.checkpoint.io.in_flight import wait_for_saves
from parakit.checkpoint.stores.storage import DamageError, DeletedError, PathLike, Storage, storage_for
from parakit.checkpoint.tree.renaming import Rename
from parakit.errors import CheckpointError
from parakit.tensors.collector import collector_paused


class CheckpointManager:
    """Saves by step under `root`, keeps the newest `keep` (None: all), and resumes from the latest.

    Old checkpoints, and what killed saves left behind, are deleted only after the next commit. With a
    `group`, as in `pk.save`, only its members save and load.

    >>> manager = pk.CheckpointManager("run", keep=2)
    >>> state = {"weight": torch.zeros(2)}
    >>> manager.load(state) is None
    True
    >>> for step in (10, 20, 30):
    ...     manager.save(step, {"weight": torch.full((2,), float(step))})
    >>> manager.steps(), manager.load(state), state["weight"].tolist()
    ([20, 30], 30, [30.0, 30.0])
    """

    def __init__(self, root: PathLike, *, keep: int | None = 3, group: Group = None) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise CheckpointError(f"keep must be at least 1, or None to keep every checkpoint, not {keep!r}.")
        self._run, self._keep, self._group = RunFolder(storage_for(root)), keep, group
        self._damaged: set[int] = set()
        self._replaceable: set[int] = set()  # Once damaged; the same on every rank.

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
        options = self._options(step, overwrite, fsync, check_replicas, allow_pickle, progress)
        saving.save_now(self._folder(step), state, options)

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
        options = self._options(step, overwrite, fsync, check_replicas, allow_pickle, progress)
        return saving.save_behind(self._folder(step), state, options)

    @collector_paused()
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
        share_reads: bool | None = None,
    ) -> int | None:
        """Fills `state` from one step, or the latest, and returns that step: None if there is none yet.

        A damaged latest checkpoint gets a warning, and the one before it is tried. A state that does not
        fit is an error. The options are those of `pk.load`. Every rank calls it.
        """
        if state is None:
            raise CheckpointError("Give the manager a state to fill, or use pk.load on a path_of(step).")
        options = loading.Options(self._group, strict, cast, rename, allow_pickle, progress, share_reads)
        job = loading.Loading(state, options)

        def ask(question: Callable[[], Any]) -> Any:
            return job.peers.decide(wait_for_saves, lambda _: question())

        with job.explained():
            if step is None:
                return self._resume(job, ask)
            if not (isinstance(step, int) and step >= 0 and ask(partial(self._run.is_committed, step))):
                steps = ask(self._run.committed)
                if step not in steps:
                    raise CheckpointError(f"{self._run.location} has no step {step}. Its steps are: {steps}.")
            job.fill_from(self.path_of(step))
            return step

    def _resume(self, job: loading.Loading, ask: Callable[[Callable[[], Any]], Any]) -> int | None:
        tried: set[int] = set()
        deletions = 0
        step, notice = ask(partial(self._run.latest, tried))
        if notice:
            warnings.warn(notice, stacklevel=4)
        while step is not None:
            try:
                job.fill_from(self.path_of(step))
                return step
            except LostContactError:
                raise
            except CheckpointError as error:
                if isinstance(error, DeletedError) or not ask(partial(self._run.is_committed, step)):
                    # A job that is still running has pruned it, after it committed a later one.
                    gone, deletions = self.path_of(step), deletions + 1
                    step, _ = ask(partial(self._run.latest, tried))
                    if step is None or deletions == loading.ATTEMPTS:
                        raise DeletedError.of(gone) from None
                    continue
                if not isinstance(error, DamageError):
                    raise
                damaged = step
                for steps in (tried, self._damaged, self._replaceable):
                    steps.add(damaged)
                step, _ = ask(partial(self._run.latest, tried))
                if step is None:
                    raise DamageError(
                        f"Every checkpoint in {self._run.location} is damaged. Step {damaged}: {error}"
                    ) from None
                warnings.warn(
                    f"Step {damaged} is damaged, so the one before it is loaded. {error}", stacklevel=4
                )
        return None

    def steps(self) -> list[int]:
        """The committed steps, ascending, once this process's background save has ended."""
        wait_for_saves()
        return self._run.committed()

    def latest_step(self) -> int | None:
        """The highest committed step, or None."""
        return max(self.steps(), default=None)

    def path_of(self, step: int) -> str:
        """The folder of a step, for `pk.open_checkpoint` or `pk.load`."""
        return self._folder(step).location

    def __repr__(self) -> str:
        return f"CheckpointManager({self._run.location!r}, keep={self._keep})"

    def _folder(self, step: int) -> Storage:
        try:
            number = operator.index(step)
        except TypeError:
            number = -1
        if number < 0:
            raise CheckpointError(
                f"A step is a whole number from 0 up, not {step!r:.60}. Call save(step, state)."
            )
        return self._run.folder_of(number)

    def _options(
        self,
        step: int,
        overwrite: bool,
        fsync: bool,
        check_replicas: bool,
        allow_pickle: bool,
        progress: bool | None,
    ) -> saving.Options:
        self._folder(step)
        step = operator.index(step)
        overwrite, tidy = overwrite or step in self._replaceable, partial(self._tidy, step)
        return saving.Options(self._group, overwrite, fsync, check_replicas, allow_pickle, progress, tidy)

    def _tidy(self, saved: int) -> None:
        """Runs on the first rank after a commit, which no failure here can undo."""
        self._damaged.discard(saved)
        try:
            self._run.prune(saved, self._keep, self._damaged)
        except (OSError, CheckpointError) as error:
            warnings.warn(
                f"Step {saved} is saved, but older ones could not be cleared: {error}", stacklevel=2
            )

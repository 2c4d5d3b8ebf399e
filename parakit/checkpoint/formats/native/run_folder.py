"""The folder of a training run: which steps it holds, and which of them may be deleted."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.formats.native.folder import MANIFEST
from parakit.checkpoint.stores.storage import Entry, Storage, reading
from parakit.errors import CheckpointError

_STEP_FOLDER = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
_LIKE_A_STEP = re.compile(r"(global_step|step|checkpoint|ckpt|iter)[-_]?\d+", re.ASCII)
_LOG = logging.getLogger("parakit")


class RunFolder:
    """A step is committed if its folder has a manifest, and unfinished if it has data files alone."""

    def __init__(self, root: Storage) -> None:
        self._root, self.location = root, root.location
        self._saved: set[int] = set()
        self._seen_committed: set[int] = set()
        self._spared: set[int] = set()

    def folder_of(self, step: int) -> Storage:
        return self._root.child(_name_of(step))

    def is_committed(self, step: int) -> bool:
        return MANIFEST in self._names_in([step])[step]

    def committed(self) -> list[int]:
        return [step for step, names in self._names_in(list(self._listed())).items() if MANIFEST in names]

    def latest(self, excluded: Collection[int]) -> tuple[int | None, str | None]:
        """The highest committed step but for these, or None and perhaps a warning about what is there."""
        steps, misses = list(self._listed()), 0
        step, unfinished = None, list[int]()
        # A running job may commit one step and prune another while they are looked at: a miss must repeat.
        while step is None and misses < 2:
            step, unfinished = self._highest([step for step in steps if step not in excluded])
            if step is None:
                before, steps = steps, list(self._listed())
                misses = misses + 1 if steps == before else 0
        if step is not None:
            if unfinished and not excluded:
                _LOG.warning("Resuming from step %d. %s", step, self._describe(unfinished))
            return step, None
        if unfinished:
            return None, f"Nothing is loaded. {self._describe(unfinished)}"
        other = self._unmanaged()
        return None, other and (
            f"Nothing is loaded: {self.location} has no step that a CheckpointManager saved. "
            f"{other} looks like a checkpoint; to start from it, use pk.load."
        )

    def prune(self, saved: int, keep: int | None, damaged: Collection[int]) -> None:
        """Deletes the steps below the highest `keep`, and what killed saves have left."""
        listed = self._listed()
        self._saved.add(saved)
        # With nothing to delete, a step that was committed needs no second look.
        names = self._names_in([step for step in listed if keep or step not in self._seen_committed])
        committed = [step for step in listed if step not in names or MANIFEST in names[step]]
        # A step known to be damaged must not push a good one out.
        good = [step for step in committed if step not in damaged]
        oldest = good[-keep:][0] if keep and good else 0
        unfinished = [step for step, inside in names.items() if _is_unfinished(inside)]
        # One beside the steps of an earlier job is a killed save. Any others may be a copy that lacks files.
        is_killed_save = len(unfinished) == 1 and not self._spared and not self._saved.issuperset(committed)
        spared = {step for step in unfinished if step >= oldest and not is_killed_save}
        if spared - self._spared:
            _LOG.warning(
                "%s They are kept until they are old enough to be pruned.", self._describe(sorted(spared))
            )
        self._spared = spared
        due = [
            s for s in names if s != saved and s not in spared and (s < oldest or MANIFEST not in names[s])
        ]
        self._remove({step: names[step] for step in due if not listed[step].is_link})
        for step in due:
            if listed[step].is_link:  # The files behind it may be another run's.
                self._root.remove(_name_of(step))
        for step in set(committed) - self._seen_committed - set(due):
            if not listed[step].is_link and folder.has_leftovers(names[step]):
                with suppress(CheckpointError, OSError):
                    folder.sweep(self.folder_of(step), names[step])
        self._seen_committed = set(committed)
        if good and saved < good[-1]:
            _LOG.warning(
                "Step %d is saved, but %s also holds step %d. A resume starts from the highest step, and "
                "lower ones are deleted first: remove the later steps, or use another root.",
                saved,
                self.location,
                good[-1],
            )

    def _remove(self, names: dict[int, list[str]]) -> None:
        for step, inside in names.items():
            if _is_unfinished(inside):
                folder.announce_deletion(self.folder_of(step), sum(map(folder.is_data_file, inside)))
        # The manifests go first: a folder that is half deleted must not look committed.
        manifests = [f"{_name_of(step)}/{MANIFEST}" for step, inside in names.items() if MANIFEST in inside]
        self._root.for_each(self._root.remove, manifests)
        folder.remove_ours(self._root, [f"{_name_of(step)}/{name}" for step in names for name in names[step]])
        for step in names:
            self.folder_of(step).remove_folder()

    def _listed(self) -> dict[int, Entry]:
        with reading(self.location):
            entries = self._root.entries()
        matches = (_STEP_FOLDER.fullmatch(name) for name, entry in entries.items() if entry.is_folder)
        return dict(sorted((int(match[1]), entries[match[0]]) for match in matches if match))

    def _names_in(self, steps: Sequence[int]) -> dict[int, list[str]]:
        def names_in(name: str) -> list[str]:
            with reading(self._root.path_of(name)):
                return self._root.child(name).names()

        return dict(zip(steps, self._root.for_each(names_in, list(map(_name_of, steps))), strict=True))

    def _highest(self, steps: list[int]) -> tuple[int | None, list[int]]:
        """The highest of these that is committed, and the unfinished ones above it."""
        unfinished, count = list[int](), 2
        while steps:
            steps, batch, count = steps[:-count], steps[-count:], count * 8
            for step, names in reversed(self._names_in(batch).items()):
                if MANIFEST in names:
                    return step, unfinished
                unfinished = [step] * _is_unfinished(names) + unfinished
        return None, unfinished

    def _describe(self, unfinished: list[int]) -> str:
        shown = ", ".join(map(_name_of, unfinished[-5:])) + f" and {len(unfinished) - 5:,} more" * (
            len(unfinished) > 5
        )
        return (
            f"{self.location} has data files but no {MANIFEST} in {shown}: a save is under way or was "
            f"killed, or the run was copied without its {MANIFEST} files. If it was, copy them too."
        )

    def _unmanaged(self) -> str | None:
        """A checkpoint that the caller may expect to resume from, although it is none of the steps."""
        with reading(self.location):
            entries = self._root.entries()
            if MANIFEST in entries:
                return self.location
            for name in sorted(filter(_LIKE_A_STEP.fullmatch, entries), reverse=True):
                inside = self._root.child(name).entries() if entries[name].is_folder else ()
                if not all(map(folder.is_ours, inside)):
                    return self._root.path_of(name)
        return None


def _name_of(step: int) -> str:
    return f"step-{step:08d}"


def _is_unfinished(names: Collection[str]) -> bool:
    return MANIFEST not in names and any(map(folder.is_data_file, names))

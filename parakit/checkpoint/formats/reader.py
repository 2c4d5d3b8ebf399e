"""What the readers of all formats have in common."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from parakit.checkpoint.formats.read_ahead import ReadAhead
from parakit.checkpoint.io.fetching import Fetch, Fetching, Place, Sink, fetch, lock_of, raw_array
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.workers import thread_count
from parakit.checkpoint.stores.storage import DamageError, ReplacedError, Storage
from parakit.checkpoint.stores.threads import map_in_threads
from parakit.checkpoint.tree.nodes import Stored, leaves
from parakit.errors import CheckpointError
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.geometry.text import format_bytes, format_count
from parakit.planning.chunks import Source
from parakit.planning.load_plan import LoadPlan
from parakit.planning.matching import similar_name

if TYPE_CHECKING:
    import torch

_MOST_FAULTS_SHOWN = 20
FILES_AT_ONCE = 4
"""In a distant store, of files that are read in order. Each has a read-ahead of its own."""


@dataclass(frozen=True, repr=False)
class Verification:
    """What `Checkpoint.verify` found to be whole, and the files beside it that are no part of it."""

    file_count: int
    nbytes: int
    checksummed: bool
    stray_files: tuple[str, ...]

    def __repr__(self) -> str:
        result = "match their checksums" if self.checksummed else "can be read, but have no checksums"
        stray = f"; stray files: {', '.join(self.stray_files)}" if self.stray_files else ""
        return f"<{format_bytes(self.nbytes)} in {format_count(self.file_count, 'file')} {result}{stray}>"


class Backend(Source):
    """One opened checkpoint, as parakit uses it. Each format has a subclass."""

    format: str
    """The name of the format, such as "parakit"."""
    storage: Storage
    """The folder that `file_of` names files in."""
    checksummed = False
    identity: str = ""
    """Differs between two saves to one path, if the format can tell them apart."""
    _ahead: ReadAhead | None = None

    @abstractmethod
    def locate(self, name: str, chunk: int) -> Place:
        """Where the row-major bytes of one chunk lie. Raises if its file is not what it should be."""

    def prepare(self, chunks: Iterable[tuple[str, int]]) -> None:
        """A hint that these (stored name, chunk) pairs are located next, for formats that batch that."""

    def expect(self, boxes: Iterable[tuple[str, Box]]) -> None:
        """A hint that `read_raw` is asked for these boxes next, in any parts. An empty one ends the last."""
        if not self.storage.is_local:
            listed = list(boxes)
            self._ahead = ReadAhead(self.tensors, listed) if listed else None

    def check_current(self) -> None:
        """Raises a ReplacedError if it has been overwritten or deleted, where the format can tell."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Tells a checkpoint that another process has replaced from one that is damaged."""
        try:
            yield
        except ReplacedError:
            raise
        except CheckpointError:
            self.check_current()
            raise

    @cached_property
    def tree(self) -> dict[Any, Any]:
        """The saved state, with a `Stored` node for each tensor. A dotted key stands for nested ones."""
        return {name: Stored(name) for name in self.tensors}

    @property
    def path(self) -> str:
        """The absolute path or URL."""
        return self.storage.location

    @cached_property
    def values(self) -> dict[str, Any]:
        """Everything but the tensors, by dotted name."""
        return {path: leaf for path, leaf in leaves(self.tree) if not isinstance(leaf, Stored)}

    @property
    def nbytes(self) -> int:
        """The bytes of all tensors, counting a shared one once."""
        return sum(spec.nbytes for name, spec in self.tensors.items() if name not in self.ties)

    def read(self, name: str, *, box: Box | None = None) -> torch.Tensor:
        """One whole tensor, or one box of it, on the CPU."""
        from parakit.checkpoint.io.memory import as_tensor

        return as_tensor(self.read_raw(name, box=box), self.tensors[name].dtype)

    def read_raw(self, name: str, *, box: Box | None = None) -> np.ndarray:
        """Like `read`, without torch: an array whose elements have the right size and bits, but no type."""
        if name not in self.tensors:
            near = similar_name(str(name), list(self.tensors))
            hint = f"Did you mean {near!r}?" if near else "Its .tensors and .values list the names."
            raise CheckpointError(f"{self.path} has no tensor named {name!r}. {hint}")
        box = Box.whole(self.tensors[name].shape) if box is None else box
        found = self._ahead.take(name, box, self._read_boxes) if self._ahead else None
        return self._read_boxes([(name, box)])[0] if found is None else found

    def read_into(self, targets: Iterable[tuple[str, Box, Sink]]) -> None:
        """Fills each sink, which has the sizes of its box, in one batch of reads."""
        fetches = []
        for name, box, sink in targets:
            saved = self.tensors[name]
            spec = TensorSpec(saved.shape, saved.dtype, Layout.from_boxes({0: [box]}))
            plan = LoadPlan(self, ModelSpecs({name: spec}), {name: self.ties.get(name, name)}, [])
            fetches += [Fetch.of(plan, read, sink) for read in plan.reads(0)]
        with self.watched():
            fetch(self, fetches)

    def _read_boxes(self, boxes: Sequence[tuple[str, Box]]) -> list[np.ndarray]:
        targets = [(name, box, raw_array(box.sizes, self.tensors[name].itemsize)) for name, box in boxes]
        self.read_into(targets)
        return [array for *_, array in targets]

    def verify(self, *, progress: bool | None = None) -> Verification:
        """See `Checkpoint.verify`."""
        by_file = self.chunks_by_file()
        with Progress("Verifying", self.nbytes, progress) as bar, lock_of(self):
            faults = list(dict.fromkeys(self.faults_among(by_file, bar)))
        if faults:
            self.check_current()
            hidden = len(faults) - _MOST_FAULTS_SHOWN
            lines = faults[:_MOST_FAULTS_SHOWN] + [f"and {hidden:,} more"] * (hidden > 0)
            raise DamageError("\n  ".join([f"The checkpoint {self.path} is damaged:", *lines]))
        stray = tuple(self.stray_files())
        if stray:
            warnings.warn(
                f"{self.path} has stray files, which other readers would mix in: {', '.join(stray)}. "
                "Delete them, unless a save is writing them right now.",
                stacklevel=3,
            )
        return Verification(len(by_file), self.nbytes, self.checksummed, stray)

    def chunks_by_file(self) -> dict[str, list[tuple[str, int]]]:
        """The (stored name, chunk) pairs in each data file."""
        found = defaultdict(list)
        for name in self.tensors:
            if name not in self.ties:
                for chunk in range(len(self.chunks(name))):
                    found[self.file_of(name, chunk)].append((name, chunk))
        return found

    def faults_among(self, by_file: dict[str, list[tuple[str, int]]], progress: Progress) -> Iterable[str]:
        """What is wrong with the chunks of these files."""
        at_once = min(self.storage.concurrency, FILES_AT_ONCE)
        found = map_in_threads(
            lambda f: list(self.faults_in(f, by_file[f], progress)), list(by_file), at_once
        )
        return [fault for faults in found for fault in faults]

    def faults_in(self, file: str, chunks: list[tuple[str, int]], progress: Progress) -> Iterable[str]:
        """What is wrong with these chunks of one file."""
        return self._faults_of(chunks, progress)

    def _faults_of(self, chunks: list[tuple[str, int]], progress: Progress) -> list[str]:
        faults, located = list[CheckpointError](), []
        for name, chunk in chunks:
            try:
                self.locate(name, chunk)
                located.append((name, chunk))
            except CheckpointError as error:
                faults.append(error)
        try:
            with Fetching(self, [], located) as fetching:
                fetching.run(progress, thread_count(), on_fault=faults.append)
        except CheckpointError as error:
            faults.append(error)
        return sorted(map(str, faults))

    def stray_files(self) -> list[str]:
        """Data files in the folder that are no part of the checkpoint."""
        return []

    @property
    def world_size(self) -> int:
        """The ranks that the tensors' layouts span."""
        return max((spec.layout.mesh.world_size for spec in set(self.tensors.values())), default=1)

    def headline(self) -> str:
        return (
            f"({self.format}): {format_count(len(self.tensors) - len(self.ties), 'tensor')}, "
            f"{format_bytes(self.nbytes)}, from {format_count(self.world_size, 'rank')}"
        )

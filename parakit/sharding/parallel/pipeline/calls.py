"""The two kinds of call on a tape, with what each changes beside returning a result."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from parakit.sharding.parallel.pipeline.absent import Unsent
from parakit.sharding.parallel.pipeline.effects import SCALARS, Change, Path, Watch, follow, roots_of
from parakit.sharding.parallel.pipeline.parcels import dumps
from parakit.tensors.compat.steps import version_of

_PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)


@dataclass(eq=False)
class Segment:
    """A block, or another module with tensors."""

    name: str
    module: nn.Module
    stages: set[int]
    is_block: bool
    is_held: bool
    _watch: Watch | None = None

    def runs_on(self, stage: int) -> bool:
        """Whether a stage of this rank runs it when it comes to it. A block of a later one must wait."""
        return self.is_held and (not self.is_block or stage >= min(self.stages))

    def watch(self) -> Watch:
        if self._watch is None or not self._watch.is_current():
            self._watch = Watch(roots_of(self.module))
        return self._watch


def tensors_among(args: Iterable[Any], kwargs: Mapping[Any, Any]) -> list[Tensor]:
    """Those in tuples, lists, dicts and slices, but not those in other objects, such as a cache."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_among(value, {})
        elif isinstance(value, dict):
            found += tensors_among((), value)
        elif isinstance(value, slice):
            found += tensors_among((value.start, value.stop, value.step), {})
    return found


class OperationCall:
    """A function of torch, which can only write to its tensors. A path is a place among those."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    def begin(self) -> None:
        self._versions = list(map(version_of, self._tensors))

    def effects(self) -> tuple[list[Change], list[Tensor]]:
        """The changes to containers, and the tensors that were written."""
        return [], [x for x, old in zip(self._tensors, self._versions, strict=True) if version_of(x) != old]

    def path_of(self, value: Any) -> Any:
        """For a value that was there before the call, how another stage finds its own."""
        return next((place for place, tensor in enumerate(self._tensors) if tensor is value), None)

    def follow(self, path: Any) -> Any:
        return self._tensors[path]

    def outlasts(self, value: Any) -> bool:
        """Whether it belongs to the model or the program, and not to one forward pass."""
        return False

    def is_of_hook(self, value: Any) -> bool:
        """Whether it is reached only through a hook, which may just keep a log."""
        return False

    def is_done_here(self, value: Any) -> bool:
        """Whether the recorded call was made by this process, on this very value."""
        return False

    def repeat(self, changes: list[Change]) -> list[Callable[[], None]]:
        """Makes recorded changes, and returns what takes back those that must not outlast the pass."""
        return []

    def pickled(self, result: Any, changes: list[Change], targets: Any, refer: Callable[[Any], Any]) -> bytes:
        sent = [change._replace(added=self._sendable_entries(change.added)) for change in changes]
        return dumps((self._sendable(result), sent, targets), refer)

    def _sendable_entries(self, entries: Any) -> Any:
        if isinstance(entries, list):
            return list(map(self._sendable, entries))
        return {key: self._sendable(value) for key, value in entries.items()}

    def _sendable(self, value: Any) -> Any:
        if type(value) in SCALARS or isinstance(value, Tensor):
            return value
        if type(value) is tuple:
            return tuple(map(self._sendable, value))
        try:
            dumps(value, lambda x: (0,) if isinstance(x, Tensor | nn.Module) or self.path_of(x) else None)
        except _PICKLING_ERRORS:
            return Unsent(type(value).__name__)
        return value


class BlockCall(OperationCall):
    """A path leads from the call's arguments, or from one of the block's roots."""

    def __init__(self, segment: Segment, args: Any, kwargs: Any) -> None:
        self._segment, self._arguments = segment, {"args": args, "kwargs": kwargs}
        self._lasting: set[int] = set()

    def begin(self) -> None:
        self._own = self._segment.watch()
        roots: dict[Path, Any] = {("args", place): arg for place, arg in enumerate(self._arguments["args"])}
        roots |= {("kwargs", name): arg for name, arg in self._arguments["kwargs"].items()}
        roots |= {(*path, "value", ...): each.get(None) for path, each in self._own.variables.items()}
        self._given = Watch(roots)

    def effects(self) -> tuple[list[Change], list[Tensor]]:
        lasting = [each for each in self._own.changes() if id(each.container) not in self._given.paths]
        written = {id(tensor): tensor for tensor in (*self._given.written(), *self._own.written())}
        return [*self._given.changes(), *lasting], list(written.values())

    def path_of(self, value: Any) -> Any:
        if isinstance(value, tuple | type):  # These are sent as they are.
            return None
        return self._given.paths.get(id(value)) or self._own.paths.get(id(value))

    def follow(self, path: Any) -> Any:
        root = self._arguments[path[0]] if path[0] in self._arguments else self._roots.get(path[:1])
        found = follow(root, tuple(key for key in path[1:] if key is not ...))
        if path[0] not in self._arguments and ... not in path:
            self._lasting.add(id(found))
        return found

    @cached_property
    def _roots(self) -> dict[Path, Any]:
        return roots_of(self._segment.module)

    def outlasts(self, value: Any) -> bool:
        return id(value) not in self._given.paths

    def is_of_hook(self, value: Any) -> bool:
        return self._own.paths[id(value)][0][0] == "hook"

    def is_done_here(self, value: Any) -> bool:
        return self._segment.is_held and id(value) in self._lasting

    def repeat(self, changes: list[Change]) -> list[Callable[[], None]]:
        undoing = []
        for change in changes:
            if change.container is None:  # It belongs to a hook that this rank does not have.
                continue
            undo = change.apply()
            # A flag that is set to the same value again is not recorded again, so it has to stay.
            is_flag = isinstance(change.added, dict) and SCALARS.issuperset(map(type, change.added.values()))
            if id(change.container) in self._lasting and (self._segment.is_held or not is_flag):
                undoing.append(undo)
        return undoing


Call = OperationCall | BlockCall

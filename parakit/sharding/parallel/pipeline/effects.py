"""Notices what a block leaves behind beside its result, so that later stages can do the same.

A block may append to a list that it was given, fill a cache, keep an auxiliary loss in an attribute, or have
a hook that collects its router's logits. All of those are lists and dicts that can be reached from its
arguments, its modules, or the variables that their code names.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from parakit.tensors.compat.pipelines import MODULE_ATTRIBUTES, hook_tables
from parakit.tensors.compat.steps import version_of

Path = tuple[Any, ...]
SCALARS = frozenset({type(None), bool, int, float, str})
_LIBRARIES = frozenset({"torch", "parakit", "numpy", *sys.stdlib_module_names}) - {"__main__", "test"}
_DEPTH = 8
_MOST_ENTRIES = 1024  # A longer list or dict is watched, but is not looked into.
_MISSING = object()


class Change(NamedTuple):
    """Of a list, how many entries went from its end and which came. Of a dict, the keys and the entries."""

    container: Any
    removed: Any
    added: Any

    def apply(self) -> Callable[[], None]:
        """Makes the change, and returns what takes it back unless it has been overwritten."""
        target: Any = _Cell(self.container) if isinstance(self.container, CellType) else self.container
        if isinstance(self.added, list):
            dropped = [target.pop() for _ in range(min(self.removed, len(target)))][::-1]
            start = len(target)
            target.extend(self.added)
            return partial(_take_back, target, start, self.added, dropped)
        before = {key: target.get(key, _MISSING) for key in (*self.removed, *self.added)}
        for key in self.removed:
            target.pop(key, None)
        target.update(self.added)
        return partial(_put_back, target, before, self.added)

    def undoing(self) -> Callable[[], None]:
        """For a list that has just grown: what takes the new entries out again."""
        return partial(_take_back, self.container, len(self.container) - len(self.added), self.added, [])


def _take_back(target: Any, start: int, added: list[Any], dropped: list[Any]) -> None:
    entries = list(target)
    if _are_same(entries[start : start + len(added)], added):
        target.clear()
        target.extend([*entries[:start], *dropped, *entries[start + len(added) :]])


def _put_back(target: Any, before: dict[Any, Any], added: dict[Any, Any]) -> None:
    for key, value in before.items():
        if target.get(key, _MISSING) is added.get(key, _MISSING):
            target.pop(key, None) if value is _MISSING else target.update({key: value})


class Watch:
    """The containers and tensors that can be reached from some roots, as they are now."""

    def __init__(self, roots: Mapping[Path, Any]) -> None:
        self.paths: dict[int, Path] = {}
        self.variables: dict[Path, ContextVar[Any]] = {}  # Their values belong to one call.
        self._copies: list[tuple[Any, Any]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._reached: list[Any] = []  # Keeps the ids in `paths` from being used again.
        level = list(roots.items())
        for _ in range(_DEPTH):
            level = [pair for path, value in level for pair in self._visit(path, value)]
        self._views = [each if isinstance(each, list | deque) else each.values() for each, _ in self._copies]
        self._flat = list(itertools.chain.from_iterable(self._views))

    def _visit(self, path: Path, value: Any) -> list[tuple[Path, Any]]:
        if id(value) in self.paths:
            return []
        if isinstance(value, Tensor):
            self._versions.append((value, version_of(value)))
        elif isinstance(value, ContextVar):
            self.variables[path] = value
        elif isinstance(value, dict):
            self._copies.append((value, dict(value)))
        elif isinstance(value, list | deque):
            self._copies.append((value, list(value)))
        elif isinstance(value, CellType):
            self._copies.append((_Cell(value), _Cell(value).copy()))
        elif not _inside(value):
            return []
        self.paths[id(value)] = path
        self._reached.append(value)
        entries = {} if isinstance(value, ContextVar) or path[-1:] == ("globals",) else _inside(value)
        return [((*path, key), entry) for key, entry in entries.items() if type(entry) not in SCALARS]

    def is_current(self) -> bool:
        """Whether every container is as it was, and no tensor has been written."""
        return _are_same(list(itertools.chain.from_iterable(self._views)), self._flat) and not self.written()

    def written(self) -> list[Tensor]:
        return [tensor for tensor, version in self._versions if version_of(tensor) != version]

    def changes(self) -> Iterator[Change]:
        for container, before in () if self.is_current() else self._copies:
            if isinstance(before, list):
                kept = sum(1 for _ in itertools.takewhile(bool, map(is_, container, before)))
                if not kept == len(before) == len(container):
                    yield Change(container, len(before) - kept, list(container)[kept:])
                continue
            now = container.copy() if isinstance(container, _Cell) else container
            added = {key: value for key, value in now.items() if before.get(key, _MISSING) is not value}
            if (removed := [key for key in before if key not in now]) or added:
                yield Change(container.cell if isinstance(container, _Cell) else container, removed, added)


def roots_of(block: nn.Module) -> dict[Path, Any]:
    """What outlasts a call of a block and can be reached from it: attributes, and what code names."""
    roots: dict[Path, Any] = {}
    for name, module in block.named_modules():
        roots[(("attributes", name),)] = vars(module)
        roots[(("forward", name),)] = type(module).forward
        counts: Counter[str] = Counter()
        for index, table in enumerate(hook_tables(module)):
            roots[(("hooks", name, index), "globals")] = table  # Watched for new hooks, and not looked into.
            for hook in table.values():
                counts[label := getattr(hook, "__qualname__", type(hook).__name__)] += 1
                roots[(("hook", name, label, counts[label]),)] = hook
    return roots


def follow(root: Any, keys: Path) -> Any:
    """What lies at the end of a path, or None if this rank has nothing there."""
    for key in keys:
        root = _inside(root).get(key)
    return root


def _inside(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        if len(value) > _MOST_ENTRIES:
            return {}
        hidden = MODULE_ATTRIBUTES if value.keys() >= MODULE_ATTRIBUTES else ()
        return {key: entry for key, entry in value.items() if type(key) in (str, int) and key not in hidden}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value)) if len(value) <= _MOST_ENTRIES else {}
    if isinstance(value, ContextVar):
        return {"value": value.get(None)}
    if isinstance(value, CellType):
        return _Cell(value).copy()
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, FunctionType):
        return _named_by(value) if not _is_library(value.__globals__.get("__name__")) else {}
    if isinstance(value, Tensor | ModuleType) or not hasattr(value, "__dict__"):
        return {}
    if isinstance(value, type):
        lists = {name: entry for name, entry in vars(value).items() if isinstance(entry, list | dict)}
        return {} if _is_library(value.__module__) else lists
    is_open = isinstance(value, SimpleNamespace | nn.Module) or not _is_library(type(value).__module__)
    return {"vars": vars(value)} if is_open else {}


def _named_by(function: FunctionType) -> dict[str, Any]:
    code, scope = function.__code__, function.__globals__
    names, operations = _globals_of(code)
    found = {f"global {name}": scope[name] for name in names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[f"free {name}"] = cell if "STORE_DEREF" in operations else _Cell(cell).copy().get("value")
    return found | {"globals": scope} if "STORE_GLOBAL" in operations else found


@cache
def _globals_of(code: CodeType) -> tuple[list[str], set[str]]:
    steps = list(dis.get_instructions(code))
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"], {step.opname for step in steps}


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _Cell:
    """A closure's variable, as a dict with one entry."""

    def __init__(self, cell: CellType) -> None:
        self.cell = cell

    def copy(self) -> dict[str, Any]:
        try:
            return {"value": self.cell.cell_contents}
        except ValueError:
            return {}

    def get(self, key: str, default: Any) -> Any:
        return self.copy().get(key, default)

    def update(self, entries: dict[str, Any]) -> None:
        if entries:
            self.cell.cell_contents = entries["value"]

    def pop(self, *_: Any) -> None:
        del self.cell.cell_contents

    def values(self) -> _Cell:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy().values())

"""The tree of a saved state: plain Python values, with these nodes for what lies elsewhere or needs torch."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from parakit.checkpoint.tree.limits import RESERVED_NAME
from parakit.errors import CheckpointError
from parakit.planning.targets import own_rank

SUBCLASS_KEY = "__tensor_subclass__"
"""A dict with this key holds the parts of a tensor subclass, and there the name of its class."""

_TENSOR_KINDS = {"qtensor": "quantized"} | {kind: kind for kind in ("sparse", "nested", "meta", "sharded")}


@dataclass(frozen=True, slots=True)
class Stored:
    """The tensor that has this name among the checkpoint's tensors."""

    name: str

    def named(self, name: str) -> Stored:
        return self if name == self.name else replace(self, name=name)


@dataclass(frozen=True, slots=True)
class StoredArray(Stored):
    """A numpy array. `dtype` is in numpy's notation; one that torch lacks is stored as flat bytes."""

    dtype: Any
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TorchValue:
    """A torch "dtype", "device" or "Size", by name or sizes."""

    kind: str
    value: str | tuple[int, ...]

    def resolve(self, path: str) -> Any:
        """The value itself. Only this imports torch."""
        import torch

        with suppress(RuntimeError, ValueError):
            if isinstance(self.value, tuple):
                return torch.Size(self.value)
            if self.kind == "device":
                return torch.device(self.value)
            if isinstance(vars(torch).get(self.value), torch.dtype):
                return getattr(torch, self.value)
        raise CheckpointError(
            f"{path!r} is the {self.kind} {self.value!r}, which torch {torch.__version__} lacks."
        )


@dataclass(frozen=True, slots=True)
class Pickled:
    """A value that was saved with `allow_pickle=True`."""

    type_name: str
    data: bytes

    def __repr__(self) -> str:
        return f"<pickled {self.type_name}>"


@dataclass(frozen=True, slots=True)
class Foreign:
    """An object in another tool's pickle, of a class that is never run. `content` is its inert data."""

    type_name: str
    content: dict[Any, Any] | None

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor that is more than dense memory."""
        return self.type_name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))

    def __repr__(self) -> str:
        kinds = (word for part, word in _TENSOR_KINDS.items() if part in self.type_name)
        return f"<{next(kinds, 'special')} tensor>" if self.is_tensor else f"<pickled {self.type_name}>"


def describe(node: Any) -> str:
    """What kind of value a node is, in a word or two."""
    if isinstance(node, Foreign | Pickled):
        return repr(node)[1:-1]
    if is_subclass(node):
        return f"the parts of a {node[SUBCLASS_KEY]}"
    return "tensor" if isinstance(node, Stored) else type(node).__name__


class TextKeyed(dict[str, Any]):
    """A dict from a format that turns every key into text. A load gives the keys their types back."""


class SavedPerRank(dict[int, Any]):
    """The tree of each rank that saved a PerRank value, in a world of `world_size`."""

    world_size: int = 0


class SavedOptimizer(dict[str, Any]):
    """`{"state": {parameter: {...}}, "param_groups": [{..., "params": [parameter, ...]}]}`.

    A parameter is a position, or a name that `prefix` turns into its dotted path in the state.
    `parameters` has the shape and dtype of each. A plain dict of this shape loads as an optimizer too.
    """

    prefix: str = ""
    parameters: dict[str | int, tuple[tuple[int, ...], str]]


class Names:
    """Hands out tensor names: the dotted path, with "~1", "~2" and so on if that is taken or reserved."""

    def __init__(self) -> None:
        self._taken = {RESERVED_NAME}

    def new(self, path: str, rank: int | None = None) -> str:
        """The name for a shared tensor, or for the PerRank tensor of a rank."""
        if rank is not None:
            return self.keep(path, f"@rank{rank}")
        # Ranks name their own tensors without asking each other, so no shared name may end as theirs do.
        return self.keep(f"{path}~1" if own_rank(path) is not None else path)

    def keep(self, stem: str, suffix: str = "") -> str:
        """The name as it is, if a file can hold it and it is still free."""
        stem = encodable(stem)
        name, count = stem + suffix, 0
        while name in self._taken:
            count += 1
            name = f"{stem}~{count}{suffix}"
        self._taken.add(name)
        return name


SEQUENCES = (list, tuple, deque)


def join(path: str, key: object) -> str:
    """The dotted path of a child."""
    return encodable(f"{path}.{key}" if path else str(key))


def encodable(text: str) -> str:
    """The text with lone surrogates escaped, as UTF-8 needs."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """The (key, child) pairs of a mapping or sequence; nothing for any other node."""
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, SEQUENCES) else ()


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A container of the same type and attributes: from (key, value) pairs if a mapping, else from values."""
    if isinstance(like, dict):
        mapping = defaultdict(like.default_factory) if isinstance(like, defaultdict) else type(like)()
        for key, value in items:
            mapping[key] = value
        if isinstance(like, SavedPerRank | SavedOptimizer):
            vars(mapping).update(vars(like))
        return mapping
    if isinstance(like, deque):
        return deque(items, like.maxlen)
    return like._make(items) if hasattr(like, "_fields") else type(like)(items)


def map_nodes(is_wanted: Callable[[Any], bool], change: Callable[[Any], Any], node: Any) -> Any:
    """A copy of a tree with `change(node)` in place of each outermost wanted node."""
    if is_wanted(node):
        return change(node)
    if isinstance(node, dict):
        return rebuild(node, ((key, map_nodes(is_wanted, change, child)) for key, child in node.items()))
    if isinstance(node, SEQUENCES):
        return rebuild(node, (map_nodes(is_wanted, change, child) for child in node))
    return node


def map_stored(change: Callable[[Stored], Any], node: Any) -> Any:
    """A copy of a tree with `change(node)` in place of each Stored node."""
    return map_nodes(lambda child: isinstance(child, Stored), change, node)


def stored_in(node: Any) -> Iterator[Stored]:
    """Every Stored node of a tree."""
    if isinstance(node, Stored):
        yield node
    for _, child in children(node):
        if isinstance(child, Stored):
            yield child
        elif isinstance(child, dict | list | tuple | deque):
            yield from stored_in(child)


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted path, leaf) pairs. Mappings with entries are opened, and sequences with tensors or mappings."""
    opened = isinstance(node, SEQUENCES) and (any(isinstance(x, dict) for x in node) or any(stored_in(node)))
    if opened or (isinstance(node, dict) and (node or not path)):
        for key, child in children(node):
            yield from leaves(child, join(path, key))
    else:
        yield path, node


def followers(node: Any) -> Iterable[tuple[str, str]]:
    """The name of each tensor of optimizer state, with the dotted path of its parameter."""
    if isinstance(node, SavedOptimizer):
        for parameter, state in children(node.get("state")):
            if isinstance(parameter, str):
                yield from ((stored.name, node.prefix + parameter) for stored in stored_in(state))
    else:
        for _, child in children(node):
            yield from followers(child)


def is_optimizer(node: Any) -> bool:
    """Whether this is an optimizer's state, as parakit or as torch saves it."""
    return isinstance(node, dict) and isinstance(node.get("param_groups"), list) and "state" in node


def is_subclass(node: Any) -> bool:
    """Whether this holds the parts of a tensor subclass."""
    return isinstance(node, dict) and SUBCLASS_KEY in node


def is_hollow(value: Any) -> bool:
    """Whether this is only empty dicts, at any depth. Formats that flatten a state keep no trace of it."""
    is_branch = isinstance(value, dict) or (isinstance(value, list) and bool(value))
    return is_branch and all(is_hollow(child) for _, child in children(value))

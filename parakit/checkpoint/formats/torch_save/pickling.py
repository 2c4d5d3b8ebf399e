"""Writes the pickles that torch reads, naming its classes without importing them.

`pickle` itself insists on real classes and real tensors. Here a tensor is only a reference to bytes that are
streamed later, and the output does not change with the version of torch that is installed.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from parakit.checkpoint.tree.nodes import Stored, TorchValue

_PROTOCOL = 2  # the one that torch.load(weights_only=True) reads


@dataclass(frozen=True)
class Global:
    """A class, function or constant, by its dotted name."""

    origin: str


@dataclass(frozen=True)
class Call:
    origin: str
    args: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Instance:
    origin: str
    state: Any


@dataclass(frozen=True)
class Reference:
    """A persistent id."""

    identity: tuple[Any, ...]


def size(values: Iterable[int]) -> Call:
    return Call("torch.Size", (tuple(values),))


def dumps(root: Any, stored: Callable[[Stored], Any] | None = None) -> bytes:
    """The pickle of a tree, with `stored(node)` in place of each Stored node."""
    parts = [pickle.PROTO, bytes([_PROTOCOL])]

    def marked(values: Iterable[Any], opcode: bytes) -> None:
        parts.append(pickle.MARK)
        for value in values:
            put(value)
        parts.append(opcode)

    def put(value: Any) -> None:
        match value:
            case Stored() if stored:
                put(stored(value))
            case TorchValue(kind="dtype"):
                put(Global(f"torch.{value.value}"))
            case TorchValue():
                put(Call(f"torch.{value.kind}", (value.value,)))
            case Global():
                module, _, name = value.origin.rpartition(".")
                parts.append(pickle.GLOBAL + f"{module}\n{name}\n".encode())
            case Call():
                put(Global(value.origin))
                marked(value.args, pickle.TUPLE + pickle.REDUCE)
            case Instance():
                put(Global(value.origin))
                parts.append(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
                put(value.state)
                parts.append(pickle.BUILD)
            case Reference():
                marked(value.identity, pickle.TUPLE + pickle.BINPERSID)
            case Counter():
                put(Call("collections.Counter", (dict(value),)))
            case dict():
                if isinstance(value, OrderedDict):
                    put(Call("collections.OrderedDict", ()))
                elif isinstance(value, defaultdict):
                    put(Call("collections.defaultdict", (value.default_factory,)))
                else:
                    parts.append(pickle.EMPTY_DICT)
                marked((part for pair in value.items() for part in pair), pickle.SETITEMS)
            case list():
                parts.append(pickle.EMPTY_LIST)
                marked(value, pickle.APPENDS)
            case tuple():
                marked(value, pickle.TUPLE)
            case deque():
                put(Call("collections.deque", (list(value), value.maxlen)))
            case set() | frozenset():
                put(Call(f"__builtin__.{type(value).__name__}", (list(value),)))
            case _:
                # Each such pickle refers only to memo entries of its own, so they can follow one another.
                parts.append(pickle.dumps(value, _PROTOCOL)[2:-1])

    put(root)
    return b"".join([*parts, pickle.STOP])

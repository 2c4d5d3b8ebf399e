"""Reads a pickle as data. Nothing that it names is imported, looked up or called."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple


class Inert:
    """Stands for an instance of any class, or the result of any call, that a pickle asks for."""

    __slots__ = ("args", "entries", "items", "state")
    origin = ""
    """The dotted name of the class or function."""
    args: tuple[Any, ...]
    entries: list[tuple[Any, Any]]
    items: list[Any]
    state: Any

    def __new__(cls, *args: Any, **options: Any) -> Inert:
        self = object.__new__(cls)
        self.args, self.state, self.items, self.entries = args, None, [], list(options.items())
        return self

    def __call__(self, *args: Any) -> Any:
        return _stand_in("operator", "call")(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)


class _Attribute(Inert):
    """Stands for `getattr`, by which protocol 2 names a class inside a class."""

    __slots__ = ()
    origin = "builtins.getattr"

    def __new__(cls, *args: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], type) and isinstance(args[1], str):
            return _stand_in(origin_of(args[0]) or "", args[1])
        return super().__new__(cls, *args)


class Size(tuple[int, ...]):
    """A `torch.Size`. Metadata holds several for every chunk, so this one skips `Inert`, for speed."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        # Without this method, a pickle could set attributes of the class itself.
        raise ValueError("a torch.Size has no state")


class Persistent(NamedTuple):
    """What a pickle keeps outside itself: for torch, a storage."""

    identity: Any


class _Unpickler(pickle.Unpickler):
    on_persistent: Callable[[Any], object] | None = None

    def find_class(self, module: str, name: str) -> type:
        return _stand_in(module, name)

    def persistent_load(self, identity: Any) -> Persistent:
        if self.on_persistent:
            self.on_persistent(identity)
        return Persistent(identity)


@lru_cache(maxsize=1024)
def _stand_in(module: str, name: str) -> type:
    origin = f"{'builtins' if module == '__builtin__' else module}.{name}"
    known = {"torch.Size": Size, _Attribute.origin: _Attribute}
    return known.get(origin) or type("Inert", (Inert,), {"__slots__": (), "origin": origin})


def unpickle(
    data: bytes, start: int = 0, on_persistent: Callable[[Any], object] | None = None
) -> tuple[Any, int]:
    """The first pickle from `start` on, as built-in values and `Inert`s, and the position of its end.

    Raises EOFError if the data stop before the pickle does, and ValueError if they are no pickle.
    """
    end = _end_of_pickle(data, start)
    unpickler = _Unpickler(io.BytesIO(data[start:end]), encoding="utf-8")
    unpickler.on_persistent = on_persistent
    try:
        return unpickler.load(), end
    except Exception as error:  # damage can provoke nearly any kind
        raise ValueError(f"its pickle is not valid ({error})") from None


def origin_of(value: Any) -> str | None:
    """The dotted name that an `Inert`, or a class that stands in for a global, was pickled under."""
    kind = value if isinstance(value, type) else type(value)
    return kind.origin if issubclass(kind, Inert) else None


_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(op.code): op for op in pickletools.opcodes}


@cache
def _fixed_opcodes() -> re.Pattern[bytes]:
    """Matches a run of harmless opcodes whose length is known without reading a count."""
    by_size: dict[int, bytes] = {}
    for code, op in _OPCODES.items():
        size = op.arg.n if op.arg else 0
        if size >= 0 and op.name not in ("STOP", "LONG_BINPUT", "EXT1", "EXT2", "EXT4"):
            by_size[size] = by_size.get(size, b"") + re.escape(bytes([code]))
    choices = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    return re.compile(b"(?:%s|[ci].*?\n.*?\n|[ILFSVPg].*?\n)*+" % b"|".join(choices), re.DOTALL)


def _end_of_pickle(data: bytes, position: int) -> int:
    """Checks every length and memo index first: one damaged byte can make the unpickler ask for 60 GB."""
    skip = _fixed_opcodes().match
    while (position := skip(data, position).end()) < len(data):  # type: ignore[union-attr]
        op = _OPCODES.get(data[position])
        if op is None or op.name in ("PUT", "EXT1", "EXT2", "EXT4"):
            raise ValueError(f"its pickle is not valid at byte {position:,}")
        if op.arg is None:
            return position + 1
        width = 4 if op.name == "LONG_BINPUT" else _LENGTH_BYTES.get(op.arg.n)
        if width is None:
            break
        number = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        if op.name == "LONG_BINPUT" and number > position:
            raise ValueError(f"its pickle is not valid at byte {position:,}")
        position += 1 + width + (0 if op.name == "LONG_BINPUT" else number)
    raise EOFError("its pickle is cut short")

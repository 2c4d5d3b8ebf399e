"""Builds real values from an inert pickle, for the few types that are known to be plain data."""

from __future__ import annotations

import collections
import datetime
import io
import operator
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from parakit.checkpoint.formats.torch_save.unpickling import Inert, Persistent, Size, origin_of
from parakit.checkpoint.tree.nodes import SEQUENCES, Foreign, TorchValue, rebuild
from parakit.geometry.dtypes import ITEMSIZES

Path = tuple[Any, ...]

_DEEPEST = 100
_FACTORIES: dict[str, type] = {
    f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float, str, tuple, bool)
}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}


class Builder:
    """Turns an unpickled value into a real one.

    `special(value, path)` has the first say on every `Inert`, and returns NotImplemented to pass. An object
    that is not on the list becomes a `Foreign` node: with its content as a plain dict, if `inert` is set.
    """

    def __init__(self, pickle_bytes: int, special: Callable[[Inert, Path], Any], *, inert: bool) -> None:
        self._special, self._inert = special, inert
        # Shared references let a small pickle unfold into more values than memory holds.
        self._budget = 200_000 + 10 * pickle_bytes
        self._open: set[int] = set()

    def build(self, value: Any, path: Path = ()) -> Any:
        self._budget -= 1
        if self._budget < 0 or len(self._open) > _DEEPEST:
            raise ValueError(f"its values nest deeper than {_DEEPEST} levels, or repeat without measure")
        if value is None or type(value) in (bool, int, float, str, bytes, bytearray):
            return value
        if id(value) in self._open:
            return self._unknown("reference to itself", None, path)
        self._open.add(id(value))
        try:
            return self._build(value, path)
        finally:
            self._open.remove(id(value))

    def _build(self, value: Any, path: Path) -> Any:
        if type(value) is dict:
            return self._mapping({}, value.items(), path)
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(self.build(item, (*path, index)) for index, item in enumerate(value))
        if isinstance(value, Size):
            return TorchValue("Size", tuple(map(operator.index, value)))
        origin = origin_of(value) or ("torch.Storage" if isinstance(value, Persistent) else "buffer")
        if not isinstance(value, Inert):
            module, _, name = origin.partition(".")
            if module == "torch" and name in ITEMSIZES:
                return TorchValue("dtype", name)
            return self._unknown(origin, None, path)
        built = self._special(value, path)
        if built is NotImplemented:
            built = self._known(value, path)
        if built is NotImplemented:
            return self._unknown(origin, value, path)
        return built

    def _mapping(self, built: dict[Any, Any], pairs: Iterable[tuple[Any, Any]], path: Path) -> Any:
        entries = list(pairs)
        keys = [self.build(key, path) for key, _ in entries]
        for key in keys:
            if isinstance(key, Foreign):  # such as a member of an enum
                whole = Inert()
                whole.entries = entries
                return self._unknown(f"dict with keys of {key.type_name}", whole, path)
        for key, (_, item) in zip(keys, entries, strict=True):
            built[key] = self.build(item, (*path, key))
        return built

    def _known(self, value: Inert, path: Path) -> Any:
        origin, args = value.origin.replace("numpy._core", "numpy.core"), value.args
        match origin:
            case "collections.OrderedDict":
                pairs = [*(args[0] if args else ()), *value.entries]
                built = self._mapping(collections.OrderedDict(), pairs, path)
                # A state_dict has the versions of its modules there, which their load hooks go by.
                if isinstance(built, dict) and isinstance(value.state, dict) and "_metadata" in value.state:
                    vars(built)["_metadata"] = self.build(value.state["_metadata"], path)
                return built
            case "collections.defaultdict" if not args or origin_of(args[0]) in _FACTORIES:
                factory = _FACTORIES[origin_of(args[0]) or ""] if args else None
                return self._mapping(collections.defaultdict(factory), value.entries, path)
            case "collections.deque":
                items = self.build([*(args[0] if args else ()), *value.items], path)
                return collections.deque(items, *args[1:])
            case "_io.BytesIO":
                return io.BytesIO(self.build(value.state[0], path))
            case "numpy.dtype":
                dtype = np.dtype(str(args[0]))
                plain = dtype.kind in "biufcSU"
                return dtype.newbyteorder(value.state[1]) if plain else NotImplemented
            case "numpy.core.multiarray._reconstruct" if origin_of(args[0]) == "numpy.ndarray":
                _, shape, dtype, fortran, content = value.state
                return self._array(content, dtype, shape, "F" if fortran else "C", path)
            case "numpy.core.numeric._frombuffer" if len(args) == 4:
                return self._array(*args, path)  # type: ignore[call-arg]
            case "numpy.core.multiarray.scalar":
                array = self._array(args[1], args[0], (), "C", path)
                return array if array is NotImplemented else array[()]
        if origin not in _CONSTRUCTORS:
            return NotImplemented
        built = [self.build(arg, path) for arg in args]
        return (
            NotImplemented
            if any(isinstance(arg, Foreign) for arg in built)
            else _CONSTRUCTORS[origin](*built)
        )

    def _array(self, content: Any, dtype: Any, shape: Any, order: Any, path: Path) -> Any:
        dtype = self._known(dtype, path) if origin_of(dtype) == "numpy.dtype" else NotImplemented
        if dtype is NotImplemented:
            return NotImplemented
        array = np.frombuffer(self.build(content, path), dtype).reshape(shape, order=order)
        return array.astype(dtype.newbyteorder("="))

    def _unknown(self, origin: str, value: Inert | None, path: Path) -> Foreign:
        if not self._inert:
            return Foreign(origin, None)
        parts = {part: getattr(value, part) for part in ("args", "state", "items", "entries") if value}
        content = {key: self.build(part, (*path, key)) for key, part in parts.items() if part}
        return Foreign(origin, {"__class__": origin, **_unwrapped(content)})


def _unwrapped(node: Any) -> Any:
    """Inside an unknown object, further ones are plain dicts already, so that one warning covers all."""
    if isinstance(node, dict):
        return rebuild(node, ((key, _unwrapped(child)) for key, child in node.items()))
    if isinstance(node, SEQUENCES):
        return rebuild(node, map(_unwrapped, node))
    return node.content if isinstance(node, Foreign) else node


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError(f"it asks for the codec {encoding!r}")
    return text.encode("latin1")


def _bytes(content: Any = b"", *encoding: str) -> bytes:
    return _latin1(content, *encoding) if encoding else b"" + content  # bytes(n) would allocate n bytes


def _collection(kind: type) -> Callable[..., Any]:
    return lambda items=(): kind(_listed(items))


def _listed(items: Any) -> Any:
    if not isinstance(items, list | tuple | dict):  # a range could be endless
        raise ValueError(f"it builds a collection from a {type(items).__name__}")
    return items


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _latin1,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.complex": complex,
    "builtins.set": _collection(set),
    "builtins.frozenset": _collection(frozenset),
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "collections.Counter": _collection(collections.Counter),
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.timezone": datetime.timezone,
    "datetime.timedelta": datetime.timedelta,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib._local.PosixPath": pathlib.Path,
    "torch.device": lambda *args: TorchValue("device", ":".join(map(str, args))),
    "torch.torch_version.TorchVersion": str,
}

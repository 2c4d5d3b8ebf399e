"""A state's tree as tagged JSON, which keeps the types of plain values and can run no code."""

from __future__ import annotations

import base64
import datetime
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np

from parakit.checkpoint.tree.nodes import (
    Pickled,
    SavedOptimizer,
    SavedPerRank,
    Stored,
    StoredArray,
    TextKeyed,
    TorchValue,
)

FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, dict, tuple, Counter)}
"""What a stored defaultdict may make its entries with."""
CONTAINERS = (list, tuple, set, frozenset, deque, dict, OrderedDict, Counter, defaultdict)


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _to_bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _listed(body: Any) -> list[Any]:
    if type(body) is not list:
        raise ValueError(f"expected a list, not {body!r:.40}")
    return body


def _checked(body: Any, *kinds: type) -> Any:
    if type(body) not in kinds:
        raise ValueError(f"expected a {kinds[0].__name__}, not {body!r:.40}")
    return body


def _sizes(body: Any) -> tuple[int, ...]:
    return tuple(_checked(size, int) for size in _listed(body))


def describe_dtype(dtype: np.dtype) -> Any:
    """A numpy dtype in the notation of .npy files."""
    return np.lib.format.dtype_to_descr(dtype)


def numpy_dtype(description: Any) -> np.dtype:
    """The inverse of `describe_dtype`. Bytes are never taken for pointers to objects."""
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("a numpy dtype holds objects")
    return dtype


def array_bytes(node: Any) -> int:
    """The bytes of a StoredArray."""
    return math.prod(node.shape) * numpy_dtype(node.dtype).itemsize


def _encode_items(mapping: dict[Any, Any]) -> Any:
    if all(type(key) is str and key.isascii() for key in mapping):
        return {key: encode(value) for key, value in mapping.items()}
    return [[encode(key), encode(value)] for key, value in mapping.items()]


def _decode_items(body: Any) -> dict[Any, Any]:
    if type(body) is dict:
        return {key: decode(value) for key, value in body.items()}
    return {decode(key): decode(value) for key, value in map(_listed, _listed(body))}


def _encode_all(values: Any) -> list[Any]:
    return [encode(value) for value in values]


def _decode_all(body: Any) -> list[Any]:
    return [decode(value) for value in _listed(body)]


def _encode_set(values: Any) -> list[Any]:
    # The order of a set differs between processes, and ranks compare their text.
    return sorted(_encode_all(values), key=msgspec.json.encode)


@lru_cache(maxsize=256)
def _namedtuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def _decode_namedtuple(body: Any) -> Any:
    name, items = body[0], _decode_items(body[1])
    return _namedtuple_class(name, tuple(items))(*items.values())


def _decode_numpy_scalar(body: Any) -> Any:
    dtype, data = numpy_dtype(decode(body[0])), _to_bytes(body[1])
    return np.frombuffer(bytearray(data), dtype).reshape(())[()] if data else dtype.type()


def _decode_array(body: Any) -> StoredArray:
    name, description, shape = body
    numpy_dtype(decode(description))
    return StoredArray(_checked(name, str), decode(description), _sizes(shape))


def _decode_per_rank(body: Any) -> SavedPerRank:
    node = SavedPerRank({_checked(rank, int): value for rank, value in _decode_items(body[1]).items()})
    node.world_size = _checked(body[0], int)
    return node


def _decode_optimizer(body: Any) -> SavedOptimizer:
    prefix, parameters, items = body
    node = SavedOptimizer(_decode_items(items))
    node.prefix = _checked(decode(prefix), str)
    node.parameters = {
        decode(key): (_sizes(shape), _checked(dtype, str)) for key, shape, dtype in _listed(parameters)
    }
    return node


def _encode_optimizer(node: SavedOptimizer) -> Any:
    parameters = [[encode(key), list(shape), dtype] for key, (shape, dtype) in node.parameters.items()]
    return [encode(node.prefix), parameters, _encode_items(node)]


def _decode_torch(body: Any) -> TorchValue:
    kind, value = body
    if kind not in ("Size", "dtype", "device"):
        raise ValueError(f"unknown torch value {kind!r:.40}")
    return TorchValue(kind, _sizes(value) if kind == "Size" else _checked(value, str))


_Codec = tuple[str, Callable[[Any], Any], Callable[[Any], Any]]

# Each type's tag, and the ways from a value to the tag's body and back. These are part of the format.
_CODECS: dict[Any, _Codec] = {
    Stored: ("tensor", lambda node: node.name, lambda body: Stored(_checked(body, str))),
    StoredArray: ("ndarray", lambda node: [node.name, encode(node.dtype), list(node.shape)], _decode_array),
    SavedPerRank: ("per_rank", lambda node: [node.world_size, _encode_items(node)], _decode_per_rank),
    SavedOptimizer: ("optimizer", _encode_optimizer, _decode_optimizer),
    TorchValue: ("torch", lambda node: [node.kind, node.value], _decode_torch),
    Pickled: (
        "pickle",
        lambda node: [node.type_name, _to_text(node.data)],
        lambda body: Pickled(_checked(body[0], str), _to_bytes(body[1])),
    ),
    dict: ("dict", _encode_items, _decode_items),
    TextKeyed: ("text_keyed", _encode_items, lambda body: TextKeyed(_decode_items(body))),
    OrderedDict: ("OrderedDict", _encode_items, lambda body: OrderedDict(_decode_items(body))),
    Counter: ("Counter", _encode_items, lambda body: Counter(_decode_items(body))),
    defaultdict: (
        "defaultdict",
        lambda value: [value.default_factory and value.default_factory.__name__, _encode_items(value)],
        lambda body: defaultdict(None if body[0] is None else FACTORIES[body[0]], _decode_items(body[1])),
    ),
    tuple: ("tuple", _encode_all, lambda body: tuple(_decode_all(body))),
    namedtuple: (
        "namedtuple",
        lambda value: [type(value).__name__, _encode_items(value._asdict())],
        _decode_namedtuple,
    ),
    set: ("set", _encode_set, lambda body: set(_decode_all(body))),
    frozenset: ("frozenset", _encode_set, lambda body: frozenset(_decode_all(body))),
    deque: (
        "deque",
        lambda value: [value.maxlen, _encode_all(value)],
        lambda body: deque(_decode_all(body[1]), body[0]),
    ),
    int: ("int", hex, lambda body: int(body, 16)),
    float: (
        "float",
        lambda value: struct.pack(">d", value).hex(),
        lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    ),
    str: (
        "str",
        lambda value: _to_text(value.encode(errors="surrogatepass")),
        lambda body: _to_bytes(body).decode(errors="surrogatepass"),
    ),
    complex: ("complex", lambda z: _encode_all([z.real, z.imag]), lambda body: complex(*_decode_all(body))),
    bytes: ("bytes", _to_text, _to_bytes),
    bytearray: ("bytearray", _to_text, lambda body: bytearray(_to_bytes(body))),
    range: (
        "range",
        lambda r: _encode_all([r.start, r.stop, r.step]),
        lambda body: range(*_decode_all(body)),
    ),
    Decimal: ("Decimal", str, lambda body: Decimal(_checked(body, str))),
    Fraction: (
        "Fraction",
        lambda value: _encode_all(value.as_integer_ratio()),
        lambda body: Fraction(*(_checked(part, int) for part in _decode_all(body))),
    ),
    type(Path()): ("Path", lambda path: encode(str(path)), lambda body: Path(decode(body))),
    PurePosixPath: (
        "PurePosixPath",
        lambda path: encode(str(path)),
        lambda body: PurePosixPath(decode(body)),
    ),
    datetime.datetime: ("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda body: datetime.timedelta(*_sizes(body)),
    ),
    np.generic: (
        "numpy",
        lambda value: [encode(describe_dtype(value.dtype)), _to_text(value.tobytes() * bool(value.itemsize))],
        _decode_numpy_scalar,
    ),
    np.dtype: ("dtype", lambda dtype: encode(describe_dtype(dtype)), lambda body: numpy_dtype(decode(body))),
}
_DECODERS = {tag: from_body for tag, _, from_body in _CODECS.values()}
_SCALARS = set(_CODECS) - {*CONTAINERS, Stored, StoredArray, SavedPerRank, SavedOptimizer, TextKeyed} | {
    bool,
    type(None),
}


def is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_asdict")


def is_scalar(value: Any) -> bool:
    """Whether this is a value with nothing inside it that a tree can hold as it is."""
    if isinstance(value, np.generic | np.dtype):
        return not (value if isinstance(value, np.dtype) else value.dtype).hasobject
    if type(value) is datetime.datetime:  # A named time zone would come back as a fixed offset.
        return value.tzinfo is None or type(value.tzinfo) is datetime.timezone
    return type(value) in _SCALARS


def encode(node: Any) -> Any:
    """A tree as JSON values. Whatever JSON would blur becomes an object with one key, its tag."""
    kind: Any = type(node)
    if (
        node is None
        or kind is bool
        or (kind is int and -(2**53) <= node <= 2**53)
        or (kind is float and math.isfinite(node))
        or (kind is str and (node.isascii() or node.encode(errors="replace").decode() == node))
    ):
        return node
    if kind is list:
        return _encode_all(node)
    if kind not in _CODECS:
        general = (base for base in (np.generic, np.dtype) if isinstance(node, base))
        kind = namedtuple if is_namedtuple(node) else next(general, kind)
    if kind not in _CODECS:
        raise TypeError(f"a checkpoint's tree cannot hold a {kind.__qualname__}")
    tag, to_body, _ = _CODECS[kind]
    return {tag: to_body(node)}


def decode(value: Any) -> Any:
    """The inverse of `encode`. Anything else raises one of `DECODING_ERRORS`."""
    if type(value) is dict:
        ((tag, body),) = value.items()
        if tag not in _DECODERS:
            raise ValueError(f"unknown tag {tag!r:.40}")
        return _DECODERS[tag](body)
    return _decode_all(value) if type(value) is list else value


DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    AttributeError,
    SyntaxError,
    struct.error,
)


def fingerprint(node: Any) -> bytes:
    """Equal for trees with the same types and bits, even where `==` is not: NaN, or 1 and True."""
    return msgspec.json.encode(encode(node), order="sorted")

"""What `torch.save` writes: a pickle whose tensors are views of storages that lie beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from parakit.checkpoint.formats.crc import CrcReader, Span
from parakit.checkpoint.formats.torch_save.unpickling import Inert, Persistent, origin_of, unpickle
from parakit.checkpoint.formats.torch_save.zips import LOCAL_HEADER_BYTES, ZipReader
from parakit.checkpoint.stores.storage import UnsupportedError
from parakit.checkpoint.tree.limits import MAX_DIMS
from parakit.geometry.box import Box
from parakit.geometry.dtypes import ITEMSIZES

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""Near the start of a file from before torch 1.6, which is several pickles and then the storages."""

STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
"""The dtypes that have a storage class of their own. The others use an untyped storage."""
_DTYPES = {f"torch.{kind}": dtype for dtype, kind in STORAGE_CLASSES.items()}
_DTYPES["torch.storage.UntypedStorage"] = "uint8"
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")


class View(NamedTuple):
    """A tensor in the storage `key`. `offset` and `strides` count elements."""

    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    def cut(self, box: Box) -> View:
        """One box of it."""
        skipped = sum(offset * step for offset, step in zip(box.offsets, self.strides, strict=True))
        return self._replace(offset=self.offset + skipped, shape=box.sizes)


class Archive:
    """The `torch.save` output in `size` bytes from `start` of a file. Raises ValueError for damage."""

    def __init__(self, reader: CrcReader, start: int, size: int) -> None:
        self._reader, self._start = reader, start
        self._spans: dict[str, Span] = {}
        self._zip: ZipReader | None = None
        self.big_endian = False
        self.pickle = b""

        def read(offset: int, count: int) -> bytes:
            return reader.read(start + offset, count)

        if LEGACY_MAGIC in read(0, min(size, 24)):
            self._open_legacy(read, size)
        else:
            self._open_zip(ZipReader(read, size))

    def root(self) -> Any:
        """The saved value, inert."""
        return unpickle(self.pickle)[0]

    def only_tensor(self) -> View | None:
        """The saved value, if that is a tensor."""
        return _only_tensor(self.pickle)

    def span_of(self, view: View) -> Span:
        """The storage of a tensor, which is checked to hold all of it."""
        span = self._span(view.key)
        last = view.offset + sum(
            (size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)
        )
        if math.prod(view.shape) and (last + 1) * ITEMSIZES[view.dtype] > span.size:
            raise ValueError(
                f"a tensor of shape {view.shape} reaches past its storage of {span.size:,} bytes"
            )
        return span

    def header_ranges(self, views: Iterable[View]) -> list[tuple[int, int]]:
        """The bytes of the file that `span_of` reads for these tensors."""
        records = self._zip.records if self._zip else {}
        found = [records.get(f"data/{view.key}") for view in views if view.key not in self._spans]
        starts = [self._start + record.header for record in found if record]
        return [(start, start + LOCAL_HEADER_BYTES) for start in starts]

    def sum_of(self, view: View) -> int:
        """The CRC of a tensor's storage, or 0. It takes no read."""
        record = self._zip.records.get(f"data/{view.key}") if self._zip else None
        return record.crc if record else 0

    def used_sums(self) -> list[int]:
        """The CRCs of the storages that have been asked for."""
        return [span.crc for span in self._spans.values()]

    def _span(self, key: str) -> Span:
        if key not in self._spans:
            if self._zip is None:
                raise ValueError(f"it has no storage {key!r}")
            start, record = self._zip.start_of(f"data/{key}"), self._zip.records[f"data/{key}"]
            start += self._start
            if record.is_deflated:
                start = self._reader.inflate(start, record.packed_size)
            self._spans[key] = Span(start, record.size, record.crc)
        return self._spans[key]

    def _open_zip(self, zip_reader: ZipReader) -> None:
        self._zip = zip_reader
        if "constants.pkl" in zip_reader.records:
            raise UnsupportedError(
                "it is a TorchScript program. Save torch.jit.load(path).state_dict() instead"
            )
        self.pickle = zip_reader.content("data.pkl")
        order = zip_reader.content("byteorder") if "byteorder" in zip_reader.records else b"little"
        if order not in (b"little", b"big"):
            raise ValueError(f"its byte order is {order[:20]!r}")
        self.big_endian = order == b"big"

    def _open_legacy(self, read: Callable[[int, int], bytes], size: int) -> None:
        count = 1 << 16
        storages: dict[str, Any] = {}
        while True:
            data, ends = read(0, min(count, size)), [0]
            try:
                for _ in range(5):  # the magic, a version, the system, the value, the order of the storages
                    keys, end = unpickle(data, ends[-1], lambda found: storages.setdefault(found[2], found))
                    ends.append(end)
                break
            except EOFError:
                if count >= size:
                    raise
                count *= 4
        self.pickle, position = data[ends[3] : ends[4]], ends[5]
        for key in keys:
            kind, length = origin_of(storages[key][1]), storages[key][4]
            itemsize = ITEMSIZES[_DTYPES[kind]] if kind in _DTYPES else 4 if "32" in str(kind) else 1
            self._spans[key] = Span(self._start + position + 8, length * itemsize, 0)
            position += 8 + length * itemsize
        if position != size:
            raise ValueError(f"it has {size:,} bytes, and its storages end at {position:,}")


@lru_cache(maxsize=256)
def _only_tensor(pickle: bytes) -> View | None:
    # Chunks of one shape have the same pickle, so most are never parsed.
    return view_of(unpickle(pickle)[0])


def view_of(value: Any) -> View | None:
    """The dense tensor that an inert value stands for, if it does."""
    if not isinstance(value, Inert):
        return None
    origin, args = value.origin, value.args
    if origin == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes, or a subclass
        if origin_of(args[1]) not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
            return None
        origin, args = origin_of(args[0]) or "", args[2]
    match origin.removeprefix("torch._utils."):
        case name if name in _WRAPPERS:
            return view_of(args[0])
        case "_rebuild_tensor" | "_rebuild_tensor_v2":
            return _view(args, None, args[6:])
        case "_rebuild_tensor_v3":
            return _view(args, (origin_of(args[6]) or "").removeprefix("torch."), args[7:])
    return None


def _view(args: tuple[Any, ...], dtype: str | None, flags: tuple[Any, ...]) -> View | None:
    storage, offset, shape, strides = args[0], args[1], tuple(args[2]), tuple(args[3])
    if not isinstance(storage, Persistent):
        return None
    _, kind, key, _, _, *inner_view = storage.identity
    dtype = dtype or _DTYPES.get(origin_of(kind) or "")
    if dtype not in ITEMSIZES or any(inner_view):
        return None
    numbers = (offset, *shape, *strides)
    if not len(strides) == len(shape) <= MAX_DIMS or not all(
        type(n) is int and 0 <= n < 2**63 for n in numbers
    ):
        raise ValueError("a tensor has an impossible shape or strides")
    bits = (flags[0] if flags else None) or {}
    view = View(str(key), dtype, offset, shape, strides, bool(bits.get("conj")), bool(bits.get("neg")))
    if set(bits) - {"conj", "neg"} or (view.negated and not dtype.startswith(("float", "bfloat", "complex"))):
        return None
    return view

"""The header of a safetensors file, read and written without torch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from parakit.checkpoint.stores.storage import DamageError, Reader, UnsupportedError, reading
from parakit.checkpoint.tree.limits import MAX_DIMS, MAX_HEADER_BYTES, RESERVED_NAME, is_too_deep
from parakit.errors import CheckpointError
from parakit.geometry.dtypes import ITEMSIZES

SHARDING_KEY = "DCP_SHARDING_INFO"
MARKER_KEY = "parakit"
"""In the metadata of every data file of a native checkpoint."""

TAGS = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
"""The tag of each dtype that torch's own safetensors reader knows."""
EXPORT_TAGS = TAGS | {"float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn_x2": "F4"}
"""The tag of each dtype that the safetensors package writes."""
DTYPES = {tag: name for name, tag in EXPORT_TAGS.items()} | {"F6_E2M3": "uint8", "F6_E3M2": "uint8"}
"""The dtype of each tag. torch has no 6-bit floats, so those are read as their packed bytes."""

# A header counts such values one by one, and torch counts the bytes that they are packed in.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

_ALIGNMENT = 64


class HeaderEntry(msgspec.Struct, frozen=True, gc=False):
    """One tensor of a file. `data_offsets` count from the end of the header."""

    tag: str = msgspec.field(name="dtype")
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]

    @property
    def dtype(self) -> str:
        return DTYPES[self.tag]


@dataclass(frozen=True)
class Header:
    """`entries` are in the order of their data, which starts at byte `size` of the file."""

    entries: dict[str, HeaderEntry]
    metadata: dict[str, str]
    size: int


_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(HeaderEntry)
_METADATA = msgspec.json.Decoder(dict[str, str] | None)


def lay_out(
    tensors: Iterable[tuple[str, str, Sequence[int]]], tags: Mapping[str, str] = TAGS
) -> dict[str, HeaderEntry]:
    """The entries of (name, dtype, shape) triples whose data follow one another in this order."""
    entries, end = {}, 0
    for name, dtype, shape in tensors:
        if dtype not in tags or name == RESERVED_NAME or (tags[dtype] in _PACKED_BITS and not shape):
            raise CheckpointError(f"A safetensors file cannot hold a {dtype} tensor named {name!r}.")
        start, end = end, end + math.prod(shape) * ITEMSIZES[dtype]
        if tags[dtype] in _PACKED_BITS:
            shape = (*shape[:-1], shape[-1] * 8 // _PACKED_BITS[tags[dtype]])
        entries[name] = HeaderEntry(tags[dtype], tuple(shape), (start, end))
    return entries


def encode_header(entries: Mapping[str, HeaderEntry], metadata: Mapping[str, str]) -> bytes:
    """Everything in a file before its data."""
    text = msgspec.json.encode({RESERVED_NAME: metadata, **entries})
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"The header of a file of {len(entries):,} tensors would take {len(text):,} bytes, and the limit "
            f"is {MAX_HEADER_BYTES:,}. Save from more ranks, or split the state into several checkpoints."
        )
    return len(text).to_bytes(8, "little") + text


def read_header(reader: Reader, path: str) -> Header:
    """The checked header of a file. `path` names it in errors."""
    with reading(path):
        size = reader.size()
        return parse_header(read_header_bytes(reader, size, path), size, path)


def read_header_bytes(reader: Reader, file_size: int, path: str) -> bytes:
    """Everything in a file before its data."""
    prefix = reader.read(0, 8)
    length = int.from_bytes(prefix, "little")
    if length > min(MAX_HEADER_BYTES, file_size - 8):
        raise DamageError(
            f"{path} is damaged, or is not a safetensors file: it claims a header of {length:,} bytes, but "
            f"the file has {file_size:,} and the limit is {MAX_HEADER_BYTES:,}."
        )
    return prefix + reader.read(8, length)


def parse_header(data: bytes, file_size: int, path: str) -> Header:
    """The header in `data`, whose tensors must fill the rest of the file exactly."""
    try:
        if is_too_deep(data[8:]):
            raise ValueError("it is nested too deeply")
        fields = _FIELDS.decode(memoryview(data)[8:])
        metadata = _METADATA.decode(fields.pop(RESERVED_NAME, b"null")) or {}
        entries = {name: _in_bytes(_ENTRY.decode(text)) for name, text in fields.items()}
        entries = dict(sorted(entries.items(), key=lambda item: item[1].data_offsets))
        end = len(data) + _data_size(entries)
    except (ValueError, msgspec.MsgspecError) as error:
        kind = CheckpointError if isinstance(error, UnsupportedError) else DamageError
        raise kind(f"{path} has a header that cannot be read: {error}.") from None
    if end != file_size:
        fault = "is truncated" if file_size < end else "is too long"
        raise DamageError(f"{path} {fault}: it has {file_size:,} bytes, and its header says {end:,}.")
    return Header(entries, metadata, len(data))


def _in_bytes(entry: HeaderEntry) -> HeaderEntry:
    """Packed values get the shape of their bytes: a flat one, if their rows end within a byte."""
    bits = _PACKED_BITS.get(entry.tag)
    if bits is None or len(entry.shape) > MAX_DIMS or min(entry.shape, default=0) < 0:
        return entry
    shape = entry.shape if entry.shape and entry.shape[-1] * bits % 8 == 0 else (math.prod(entry.shape),)
    if shape[-1] * bits % 8:
        raise ValueError(f"{shape[-1]} values of {bits} bits do not fill whole bytes")
    return HeaderEntry(entry.tag, (*shape[:-1], shape[-1] * bits // 8), entry.data_offsets)


def _data_size(entries: dict[str, HeaderEntry]) -> int:
    end = 0
    for name, entry in entries.items():
        shape, (start, stop) = entry.shape, entry.data_offsets
        if entry.tag not in DTYPES:
            raise UnsupportedError(f"{name!r} has the unknown dtype {entry.tag!r}")
        if len(shape) > MAX_DIMS or (shape and not 0 <= min(shape) <= max(shape) < 2**63):
            raise ValueError(f"{name!r} has an impossible shape")
        if start != end or stop - start != math.prod(shape) * ITEMSIZES[DTYPES[entry.tag]]:
            raise ValueError(f"the bytes of {name!r} do not match its shape, or do not follow the others")
        end = stop
    return end

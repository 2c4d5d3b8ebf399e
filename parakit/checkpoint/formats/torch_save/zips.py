"""The zip container of `torch.save`, read and written by byte ranges.

A DCP file is thousands of small zips end to end, and their content is wanted in place. `zipfile` offers
neither the position of a record's bytes nor the speed for that.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from zlib_ng import zlib_ng

crc32 = zlib_ng.crc32

MAGIC = b"PK\x03\x04"
LOCAL_HEADER_BYTES = 30

_LOCAL = struct.Struct("<4s5H3L2H")
_CENTRAL = struct.Struct("<4s6H3L5H2L")
_WANTED = struct.Struct("<4s6xH4x3L3H8xL")  # of those fields
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ2H2L4Q")
_LOCATOR = struct.Struct("<4sLQL")
_DESCRIPTOR64 = struct.Struct("<4sL2Q")
_UNKNOWN = 0xFFFFFFFF
_STORED, _DEFLATED = 0, 8
_MOST_INFLATED = 1 << 30
_PEEK = 1024
_ALIGNMENT = 64


@dataclass(slots=True)
class Record:
    header: int
    size: int
    crc: int
    method: int
    packed_size: int

    @property
    def is_deflated(self) -> bool:
        return self.method == _DEFLATED


def end_ranges(start: int, size: int) -> list[tuple[int, int]]:
    """What opening a zip reads: both ends, which hold all but the data if it has a single tensor."""
    if size <= 4 * _PEEK:
        return [(start, start + size)]
    return [(start, start + _PEEK), (start + size - _PEEK, start + size)]


class ZipReader:
    """A zip of `size` bytes, which `read(start, count)` fetches. Raises ValueError for what is damaged."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size = read, size
        ends = [read(start, stop - start) for start, stop in end_ranges(0, size)]
        self._head, self._tail = ends[0], ends[-1]
        try:
            self.records = self._directory()
        except struct.error:
            raise ValueError("its zip directory is cut short") from None

    def start_of(self, name: str) -> int:
        """Where the bytes of a record are."""
        record = self.records.get(name)
        if record is None:
            raise ValueError(f"its zip has no record {name!r}")
        if not record.is_deflated and (record.method, record.packed_size) != (_STORED, record.size):
            raise ValueError(f"its record {name!r} is compressed in a way that torch does not read")
        header = self._fetch(record.header, _LOCAL.size)
        start = record.header + _LOCAL.size + sum(_LOCAL.unpack(header)[-2:])
        if not header.startswith(MAGIC) or start + record.packed_size > self._size:
            raise ValueError(f"the zip header of its record {name!r} is damaged")
        return start

    def content(self, name: str) -> bytes:
        """The bytes of a record, checked."""
        data = self._fetch(self.start_of(name), self.records[name].packed_size)
        if self.records[name].is_deflated:
            most = min(self.records[name].size, _MOST_INFLATED) + 1
            try:
                data = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(data, most)
            except zlib_ng.error as error:  # type: ignore[misc]  # Its stub takes the class for an instance.
                raise ValueError(f"its compressed record {name!r} is damaged ({error})") from None
        # torch writes zero where it was told not to compute the sum.
        if self.records[name].crc not in (0, crc32(data)):
            raise ValueError(f"its record {name!r} fails its CRC")
        return data

    def _fetch(self, start: int, count: int) -> bytes:
        if start + count > self._size:
            raise ValueError("its zip points past its own end")
        if start + count <= len(self._head):
            return self._head[start : start + count]
        in_tail = start - (self._size - len(self._tail))
        return self._tail[in_tail : in_tail + count] if in_tail >= 0 else self._read(start, count)

    def _directory(self) -> dict[str, Record]:
        end = self._tail.rfind(b"PK\x05\x06")
        if end < 0 or not self._head.startswith(MAGIC):
            raise ValueError("it is no whole zip: its start or its end is missing")
        _, _, _, _, count, size, start, _ = _END.unpack_from(self._tail, end)
        if self._tail[end - _LOCATOR.size : end].startswith(b"PK\x06\x07"):
            position = _LOCATOR.unpack_from(self._tail, end - _LOCATOR.size)[2]
            *_, count, size, start = _END64.unpack(self._fetch(position, _END64.size))
        data, position, records = self._fetch(start, size), 0, {}
        for _ in range(count):
            magic, method, crc, packed_size, size, name_size, extra_size, comment_size, header = (
                _WANTED.unpack_from(data, position)
            )
            position += _CENTRAL.size + name_size
            # Every name is under one folder, whose own name is arbitrary.
            name = data[position - name_size : position].partition(b"/")[2].decode("latin1")
            if _UNKNOWN in (size, packed_size, header):
                size, packed_size, header = _widen(
                    data[position : position + extra_size], size, packed_size, header
                )
            if magic != b"PK\x01\x02" or name in records:
                raise ValueError("its zip directory is damaged")
            records[name] = Record(header, size, crc, method, packed_size)
            position += extra_size + comment_size
        return records


def _widen(extra: bytes, *fields: int) -> list[int]:
    """The 64-bit values of those fields that did not fit into 32 bits."""
    position = 0
    while (block := struct.unpack_from("<2H", extra, position))[0] != 1:
        position += 4 + block[1]
    wide = iter(struct.unpack_from(f"<{fields.count(_UNKNOWN)}Q", extra, position + 4))
    return [next(wide) if field == _UNKNOWN else field for field in fields]


class ZipWriter:
    """Writes a zip as a stream. Records are aligned, so that `torch.load(mmap=True)` can map them."""

    def __init__(self, write: Callable[[bytes | memoryview], object]) -> None:
        self._write = write
        self._directory: list[bytes] = []
        self.size = 0

    def add(self, name: str, blocks: Iterable[bytes | memoryview]) -> None:
        label, header = f"archive/{name}".encode(), self.size
        # An empty zip64 block tells a streaming reader that the sizes after the data have 64 bits.
        extra = struct.pack("<2H2Q", 1, 16, 0, 0)
        padding = -(header + _LOCAL.size + len(label) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        common = (45, 0x808, _STORED, 0, 0x21)  # version, flags (sizes follow; UTF-8), method, time, date
        self._put(_LOCAL.pack(MAGIC, *common, 0, _UNKNOWN, _UNKNOWN, len(label), len(extra)) + label + extra)
        start, crc = self.size, 0
        for block in blocks:
            crc = crc32(block, crc)
            self._put(block)
        size = self.size - start
        self._put(_DESCRIPTOR64.pack(b"PK\x07\x08", crc, size, size))
        wide = struct.pack("<2H3Q", 1, 24, size, size, header)
        fields = (crc, _UNKNOWN, _UNKNOWN, len(label), len(wide), 0, 0, 0, 0, _UNKNOWN)
        self._directory.append(_CENTRAL.pack(b"PK\x01\x02", 45, *common, *fields) + label + wide)

    def finish(self) -> None:
        start, count, directory = self.size, len(self._directory), b"".join(self._directory)
        self._put(
            directory
            + _END64.pack(b"PK\x06\x06", _END64.size - 12, 45, 45, 0, 0, count, count, len(directory), start)
            + _LOCATOR.pack(b"PK\x06\x07", 0, start + len(directory), 1)
            + _END.pack(b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _UNKNOWN, _UNKNOWN, 0)
        )

    def _put(self, data: bytes | memoryview) -> None:
        self._write(data)
        self.size += len(data)

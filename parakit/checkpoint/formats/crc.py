"""Checks the CRCs of zip records as their bytes go by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from parakit.checkpoint.formats.inflating import Inflater
from parakit.checkpoint.io.fetching import WINDOW
from parakit.checkpoint.stores.storage import DamageError, Reader

_INFLATED_STRIDE = 1 << 44
"""Beyond the end of any file, and the length of any record."""


class Span(NamedTuple):
    """The bytes of a storage in its file. `crc` is 0 if there is none."""

    start: int
    size: int
    crc: int


class CrcReader(Reader):
    """A file in which every watched record is checked once it has been read in order from start to end.

    A CRC covers a whole record, so nothing can be said about one that is read only in part.
    """

    def __init__(self, file: Reader, path: str) -> None:
        self._file, self._path = file, path
        self._watched: dict[int, tuple[Span, str, int]] = {}
        self._running: dict[int, tuple[Span, str, int]] = {}
        self.checked: set[Span] = set()
        self._deflated: list[tuple[int, int]] = []
        self._inflating: tuple[int, Inflater] | None = None

    def inflate(self, start: int, packed_size: int) -> int:
        """An offset past the end of the file, from which the content of a deflated record can be read."""
        self._deflated.append((start, packed_size))
        return len(self._deflated) * _INFLATED_STRIDE

    @property
    def in_order(self) -> bool:  # type: ignore[override]
        return self._file.in_order or bool(self._watched)

    def hold(self) -> None:
        self._file.hold()

    def watch(self, span: Span, name: str) -> None:
        if span.crc and span.size:
            self._watched[span.start] = (span, name, 0)

    def check(self, span: Span, name: str) -> None:
        """Reads one record, and checks its CRC if it has one."""
        self.watch(span, name)
        buffer, stop = memoryview(bytearray(min(WINDOW, span.size))), span.start + span.size
        self.expect([(span.start, stop)])
        for start in range(span.start, stop, WINDOW):
            self.read_into(start, buffer[: stop - start])

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset < _INFLATED_STRIDE or not self._deflated:
            self._file.read_into(offset, out)
        else:
            self._read_inflated(*divmod(offset, _INFLATED_STRIDE), out)
        found = self._watched.get(offset) or self._running.pop(offset, None)
        if found is None:
            return
        span, name, crc = found
        left = span.start + span.size - offset
        crc = crc32(out[:left], crc)
        if len(out) < left:
            self._running[offset + len(out)] = (span, name, crc)
        elif crc == span.crc:
            self.checked.add(span)
        else:
            raise DamageError(f"{self._path} is damaged: {name!r} fails its CRC.")

    def _read_inflated(self, number: int, offset: int, out: memoryview) -> None:
        if self._inflating is None or self._inflating[0] != number:
            self._inflating = number, Inflater(self._file, *self._deflated[number - 1])
        try:
            self._inflating[1].read_into(offset, out)
        except ValueError as error:
            raise DamageError(f"{self._path} is damaged: {error}.") from None

    def read(self, offset: int, count: int) -> bytes:
        return self._file.read(offset, count)

    def size(self) -> int:
        return self._file.size()

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._file.expect(
            [span for span in ranges if span[0] < _INFLATED_STRIDE] if self._deflated else ranges
        )

    def close(self) -> None:
        self._inflating = None
        self._file.close()

"""Reads a deflated zip record as if it were stored as it is, in bounded memory."""

from __future__ import annotations

from zlib_ng import zlib_ng

from parakit.checkpoint.stores.storage import Reader

_STEP = 1 << 20


class Inflater:
    """The record in `packed_size` bytes from `start` of a file. To go back is to start again."""

    def __init__(self, file: Reader, start: int, packed_size: int) -> None:
        self._file, self._start, self._stop = file, start, start + packed_size
        self._restart()

    def read_into(self, offset: int, out: memoryview) -> None:
        """Raises EOFError if the record ends first, and ValueError if it is damaged."""
        if offset < self._position:
            self._restart()
        while self._position < offset:
            self._next(offset - self._position)
        while len(out):
            data = self._next(len(out))
            out[: len(data)] = data
            out = out[len(data) :]

    def _restart(self) -> None:
        self._stream = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        self._position, self._taken = 0, self._start

    def _next(self, most: int) -> bytes:
        packed = self._stream.unconsumed_tail
        if not packed:
            packed = self._file.read(self._taken, min(_STEP, self._stop - self._taken))
            self._taken += len(packed)
        try:
            data = self._stream.decompress(packed, min(most, _STEP))
        except zlib_ng.error as error:  # type: ignore[misc]  # Its stub takes the class for an instance.
            raise ValueError(f"a compressed record is damaged ({error})") from None
        if not data and (self._stream.eof or not packed):
            raise EOFError("a compressed record is cut short")
        self._position += len(data)
        return data

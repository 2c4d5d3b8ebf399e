"""Runs the reads of a load plan, in stripes of their files that threads, or ranks, can share out."""

from __future__ import annotations

import math
import resource
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol, Self
from weakref import WeakKeyDictionary

from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.io.windows import WINDOW as WINDOW
from parakit.checkpoint.io.windows import (
    ChecksumError,
    Window,
    batches_of,
    carry_out,
    widened,
    windows_of,
    windows_to_check,
)
from parakit.checkpoint.io.windows import Fetch as Fetch
from parakit.checkpoint.io.windows import Place as Place
from parakit.checkpoint.io.windows import Sink as Sink
from parakit.checkpoint.io.windows import bytes_of as bytes_of
from parakit.checkpoint.io.windows import raw_array as raw_array
from parakit.checkpoint.io.windows import raw_dtype as raw_dtype
from parakit.checkpoint.io.workers import thread_count, threads_for
from parakit.checkpoint.stores.ranges import Ranges, joined
from parakit.checkpoint.stores.storage import DamageError, Reader, Storage, reading
from parakit.checkpoint.stores.threads import map_in_threads
from parakit.errors import CheckpointError
from parakit.geometry.spec import TensorSpec
from parakit.planning.chunks import Chunks

STRIPE_BYTES = 4 << 20
UNDER_WAY_BYTES = 64 << 20
"""Asked of a distant store at a time."""
_ORDERED_FILES_AT_ONCE = 2  # From a distant store. Each has a read-ahead of its own.

Parts = list[tuple[int, bytes | memoryview]]
"""Stretches of a file that are in memory, by their ascending offsets."""


class Stored(Protocol):
    """What reading needs of an opened checkpoint."""

    storage: Storage
    tensors: Mapping[str, TensorSpec]

    def chunks(self, name: str) -> Chunks: ...
    def file_of(self, name: str, chunk: int) -> str: ...
    def prepare(self, chunks: Iterable[tuple[str, int]]) -> None: ...
    def locate(self, name: str, chunk: int) -> Place: ...


_LOCKS: WeakKeyDictionary[Stored, threading.RLock] = WeakKeyDictionary()


def lock_of(checkpoint: Stored) -> threading.RLock:
    """Callers take turns at a checkpoint, or one would close a reader that another is using."""
    return _LOCKS.setdefault(checkpoint, threading.RLock())


class Stripe(NamedTuple):
    """The windows in one stretch of a file, in the order of their bytes. It means the same on every rank."""

    file: str
    number: int
    reader: Reader
    windows: list[Window]

    def ranges(self) -> Ranges:
        return joined([(w.offset, w.end) for w in self.windows])


class Fetching:
    """Reads that have been located. `stripes` are those that any thread or rank may carry out.

    A missing, truncated or swapped file is found on construction, before any data is read. From then until
    `close`, a local file stays readable even if another process deletes it.
    """

    def __init__(
        self, checkpoint: Stored, fetches: Sequence[Fetch], checks: Sequence[tuple[str, int]] = ()
    ) -> None:
        """`checks` are the (stored name, chunk) pairs to read only for their sums."""
        self._storage = checkpoint.storage
        self._gathers: list[tuple[str, Place, Fetch]] = []
        checkpoint.prepare((item.name, item.read.chunk) for item in fetches)
        by_reader: dict[tuple[str, Reader], list[Window]] = defaultdict(list)
        for file, items in _by_file(checkpoint, fetches).items():
            for item in items:
                place = checkpoint.locate(item.name, item.read.chunk)
                if place.gather is None:
                    by_reader[file, place.reader] += windows_of(place, item)
                else:
                    self._gathers.append((file, place, item))
        for name, chunk in checks:
            place, sizes = checkpoint.locate(name, chunk), checkpoint.chunks(name).boxes.sizes[chunk].tolist()
            windows = windows_to_check(place, name, math.prod(sizes) * checkpoint.tensors[name].itemsize)
            by_reader[checkpoint.file_of(name, chunk), place.reader] += windows

        self.stripes: list[Stripe] = []
        self._ordered: dict[str, list[Stripe]] = defaultdict(list)
        for (file, reader), windows in by_reader.items():
            windows.sort(key=itemgetter(0))
            if reader.in_order:
                self._ordered[file].append(Stripe(file, 0, reader, windows))
            else:
                self.stripes += _stripes(file, reader, windows)
        self._window_count = sum(map(len, by_reader.values()))
        self.nbytes = sum([w.stop - w.start for windows in by_reader.values() for w in windows])
        self.nbytes += sum(stop - start for *_, item in self._gathers for start, stop in item.ranges)
        self._readers = list(by_reader)
        self._left, self._counting = Counter(stripe.reader for stripe in self.stripes), threading.Lock()
        for file, reader in self._readers[: _spare_descriptors()]:
            with reading(self._storage.path_of(file), repr(by_reader[file, reader][0].name)):
                reader.hold()

    def run(
        self,
        progress: Progress,
        threads: int,
        stripes: Sequence[Stripe] | None = None,
        on_fault: Callable[[CheckpointError], None] | None = None,
    ) -> None:
        """Carries out the reads; of `self.stripes`, only these. With `on_fault`, it goes on after one."""
        stripes = self.stripes if stripes is None else stripes
        threads = files_at_once = threads_for(self.nbytes, self._window_count, threads)
        if self._storage.concurrency > 1:
            spans = (stripe.windows[-1].end - stripe.windows[0].offset for stripe in stripes)
            threads = min(self._storage.concurrency, UNDER_WAY_BYTES // max(spans, default=1))
            files_at_once = (
                self._storage.concurrency if self.nbytes <= UNDER_WAY_BYTES else _ORDERED_FILES_AT_ONCE
            )

        def read_in_order(of_one_file: list[Stripe]) -> None:
            for stripe in of_one_file:
                with stripe.reader:
                    stripe.reader.expect([(w.offset, w.end) for w in stripe.windows])
                    self._carry_out(stripe, stripe.reader.read_into, progress, on_fault)

        map_in_threads(lambda stripe: self.finish(stripe, None, progress, on_fault), stripes, threads)
        map_in_threads(read_in_order, list(self._ordered.values()), files_at_once)
        for file, place, item in self._gathers:
            assert place.gather is not None
            with place.reader, reading(self._storage.path_of(file), repr(item.name)):
                place.gather(item.read, item.sink)
            progress.add(sum(stop - start for start, stop in item.ranges))

    def get(self, stripe: Stripe, ranges: Ranges) -> Parts:
        """Bytes of a stripe's file, unchecked."""
        with reading(self._storage.path_of(stripe.file), repr(stripe.windows[0].name)):
            return [(start, stripe.reader.read(start, stop - start)) for start, stop in ranges]

    def finish(
        self,
        stripe: Stripe,
        parts: Parts | None,
        progress: Progress,
        on_fault: Callable[[CheckpointError], None] | None = None,
    ) -> None:
        """Checks one stripe and puts it in place, from these parts or else from its file."""
        if parts is None and not self._storage.is_local:
            parts = self.get(stripe, stripe.ranges())
        if parts is None:
            stripe = stripe._replace(windows=widened(stripe.windows))
        self._carry_out(
            stripe, stripe.reader.read_into if parts is None else _from(parts), progress, on_fault
        )
        with self._counting:
            self._left[stripe.reader] -= 1
            if not self._left[stripe.reader]:
                stripe.reader.close()

    def _carry_out(
        self,
        stripe: Stripe,
        read_into: Callable[[int, memoryview], None],
        progress: Progress,
        on_fault: Callable[[CheckpointError], None] | None,
    ) -> None:
        for batch in batches_of(stripe.windows):
            try:
                progress.add(carry_out(batch, read_into))
            except (OSError, EOFError, ChecksumError):
                for window in batch:  # One by one, to name each tensor at fault.
                    try:
                        self._carry_out_one(stripe.file, window, read_into)
                    except CheckpointError as fault:
                        if on_fault is None:
                            raise
                        on_fault(fault)

    def _carry_out_one(self, file: str, window: Window, read_into: Callable[[int, memoryview], None]) -> None:
        path = self._storage.path_of(file)
        try:
            with reading(path, repr(window.name)):
                carry_out([window], read_into)
        except ChecksumError as error:
            raise DamageError(f"{path} is damaged: {error}.") from None

    def close(self) -> None:
        for _, reader in self._readers:
            reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def fetch(checkpoint: Stored, fetches: Sequence[Fetch]) -> None:
    """Carries out reads at once."""
    with lock_of(checkpoint), Fetching(checkpoint, fetches) as fetching:
        is_long = fetching.nbytes > 2 * STRIPE_BYTES
        fetching.run(Progress("", 0, False), thread_count() if is_long else 1)


def slice_of(parts: Parts, start: int, stop: int) -> memoryview:
    """A range that lies within one of these parts."""
    first, data = parts[bisect_right(parts, start, key=itemgetter(0)) - 1]
    return memoryview(data)[start - first : stop - first]


def _from(parts: Parts) -> Callable[[int, memoryview], None]:
    def read_into(offset: int, out: memoryview) -> None:
        out[:] = slice_of(parts, offset, offset + len(out))

    return read_into


def _by_file(checkpoint: Stored, fetches: Sequence[Fetch]) -> dict[str, list[Fetch]]:
    found = defaultdict(list)
    for item in fetches:
        found[checkpoint.file_of(item.name, item.read.chunk)].append(item)
    return found


def _stripes(file: str, reader: Reader, windows: list[Window]) -> list[Stripe]:
    found = defaultdict(list)
    for window in windows:
        # By where the window's cell of the grid begins, which ranks that want other parts of it agree on.
        found[(window.offset - window.start % WINDOW) // STRIPE_BYTES].append(window)
    return [Stripe(file, number, reader, held) for number, held in found.items()]


def _spare_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit // 4 if limit > 0 else 1 << 20

"""A Storage behind an fsspec URL, such as a folder of an object store."""

from __future__ import annotations

import errno
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import fsspec

from parakit.checkpoint.stores.interface import Entry, Reader, Storage, Writer
from parakit.checkpoint.stores.ranges import GAP_BYTES
from parakit.errors import CheckpointError

T = TypeVar("T")

ATTEMPTS = 6
FIRST_PAUSE = 0.2
PATIENCE = 60.0
"""Seconds after which no further attempt starts. The store's own client may have retried meanwhile."""

REQUEST_BYTES = 4 << 20
IN_FLIGHT = 12
PART_BYTES = 5 << 20  # The least that S3 takes: the most connections for the memory.
MOST_PARTS = 9000  # S3 allows 10,000
CONNECTIONS = 128

# These show an object only once all of it is there, and have no folders to make.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "memory"}
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PASSING = re.compile(
    "Connection|Disconnected|Timeout|Incomplete|Payload|Streaming|ServerError|HTTPClientError"
)


def retrying(call: Callable[..., T], *args: Any, **options: Any) -> T:
    """Repeats a call that is safe to repeat, while its failures look transient. Raises only OSErrors."""
    deadline, attempt = time.monotonic() + PATIENCE, 1
    while True:
        try:
            return call(*args, **options)
        except Exception as error:
            if attempt == ATTEMPTS or time.monotonic() > deadline or not _is_transient(error):
                raise _as_os_error(error) from error.__cause__
        # Ranks that failed together should not come back together. `random` is the user's to draw from.
        time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * secrets.SystemRandom().uniform(0.5, 1.5))
        attempt += 1


def _is_transient(error: Exception) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING) and error.errno not in (
            errno.EINVAL,
            errno.ENOSPC,
            errno.EROFS,
            errno.ENOSYS,
        )
    # Each store's client has exception classes of its own.
    return any(_PASSING.search(kind.__name__) for kind in type(error).__mro__)


def _as_os_error(error: Exception) -> OSError:
    return error if isinstance(error, OSError) else OSError(errno.EIO, f"{type(error).__name__}: {error}")


class RemoteStorage(Storage):
    def __init__(self, url: str) -> None:
        try:
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False, **self._options())
        except (ImportError, ValueError) as error:
            raise CheckpointError(f"Cannot use {url}: {error}.") from None
        scheme, _, rest = url.rpartition("://")
        self.location, self._root = f"{scheme}://{rest.rstrip('/')}", root.rstrip("/")
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self.is_object_store = not _OBJECT_STORES.isdisjoint(protocols)
        # Other clients, such as SFTP's, have one connection for all threads.
        self.concurrency = CONNECTIONS if self.is_object_store or self._fs.async_impl else 1

    def _options(self) -> dict[str, Any]:
        return {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    def child(self, name: str) -> RemoteStorage:
        child = object.__new__(type(self))
        vars(child).update(vars(self), location=self.path_of(name), _root=self._key(name))
        return child

    def entries(self) -> dict[str, Entry]:
        self._fs.invalidate_cache()
        try:
            listing = retrying(self._fs.ls, self._root or "/", detail=True)
        except FileNotFoundError:
            return {}
        found, is_file = {}, False
        for info in listing:
            path, is_folder = info["name"].rstrip("/"), info["type"] == "directory"
            if path.lstrip("/") != self._root.lstrip("/"):
                found[path.rpartition("/")[2]] = Entry(info.get("size") or 0, is_folder)
            elif not is_folder and not info["name"].endswith("/"):
                is_file = True
        if is_file and not found:
            raise NotADirectoryError(errno.ENOTDIR, "Not a directory", self.location)
        return found

    def open(self, name: str) -> RemoteReader:
        return RemoteReader(self._fs, self._key(name))

    def create(self, name: str, *, size: int, fsync: bool) -> Writer:
        return RemoteWriter(self._fs, self._key(name), size)

    def replace(self, name: str, data: bytes, *, fsync: bool, exclusive: bool = False) -> None:
        if self.is_object_store:
            if not (exclusive and self._put_if_absent(name, data)):
                retrying(self._fs.pipe_file, self._key(name), data)
        else:
            temporary = f"{name}.{secrets.token_hex(6)}.tmp"
            retrying(self._fs.pipe_file, self._key(temporary), data)
            self.rename(temporary, name, fsync=fsync)

    def _put_if_absent(self, name: str, data: bytes) -> bool:
        """False if the server has no conditional writes."""
        try:
            retrying(self._fs.pipe_file, self._key(name), data, mode="create")
        except OSError as error:
            if error.errno == errno.ENOSYS:
                return False
            # EINVAL is some servers' "precondition failed", and others' refusal of the condition itself.
            if not (isinstance(error, FileExistsError) or error.errno == errno.EINVAL):
                raise
            try:
                found = self.open(name).read_all(len(data))
            except FileNotFoundError:
                if error.errno == errno.EINVAL:
                    return False
                raise error from None
            if found != data:  # Or else an attempt whose answer was lost has written it.
                raise FileExistsError(errno.EEXIST, "File exists", self.path_of(name)) from None
        return True

    def rename(self, old: str, new: str, *, fsync: bool) -> None:
        retrying(self._fs.mv, self._key(old), self._key(new))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            retrying(self._fs.rm_file, self._key(name))

    def make_folder(self, *, fsync: bool) -> bool:
        if not self.is_object_store:
            retrying(self._fs.makedirs, self._root, exist_ok=True)
        return False

    def remove_folder(self) -> None:
        if not self.is_object_store:
            with suppress(OSError):
                self._fs.rmdir(self._root)

    def _key(self, name: str) -> str:
        return f"{self._root}/{name}"


class RemoteReader(Reader):
    """Joins the expected ranges into requests, and keeps a bounded number of them under way."""

    in_order = False

    def __init__(self, fs: Any, key: str) -> None:
        self._fs, self._key = fs, key
        self._planned: Iterator[tuple[int, int]] = iter(())
        self._window: deque[tuple[int, int, Future[bytes]]] = deque()
        self._pool: ThreadPoolExecutor | None = None

    def size(self) -> int:
        info = retrying(self._fs.info, self._key)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is not a regular file", self._key)
        return int(info["size"])

    def read(self, offset: int, count: int) -> bytes:
        if self._window or not 0 < count <= 4 * REQUEST_BYTES:
            return super().read(offset, count)
        return self._get(offset, offset + count)

    def read_all(self, limit: int) -> bytes | None:
        def attempt() -> bytes | None:
            size = self.size()
            if not 0 < size <= limit:
                return None if size else b""
            # One request gives one version of the file. A byte more shows that it has grown since.
            data = self._fs.cat_file(self._key, start=0, end=size + 1)
            if len(data) != size:
                raise ConnectionError(f"asked for {size:,} bytes and got {len(data):,}")
            return bytes(data)

        return retrying(attempt)

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:
        self._forget()
        self._planned = coalesce(ranges)
        self._top_up()

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            spans = enumerate(self._window)
            index = next((index for index, (start, stop, _) in spans if start <= offset < stop), None)
            if index is None:
                start, data = offset, self._get(offset, offset + min(len(out), 4 * REQUEST_BYTES))
            else:
                for _ in range(index):
                    self._window.popleft()[2].cancel()
                self._top_up()
                start, data = self._window[0][0], self._window[0][2].result()
            part = memoryview(data)[offset - start :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]

    def close(self) -> None:
        self._forget()
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=False)

    def _forget(self) -> None:
        self._planned = iter(())
        while self._window:
            self._window.pop()[2].cancel()

    def _top_up(self) -> None:
        for start, stop in islice(self._planned, IN_FLIGHT - len(self._window)):
            self._pool = self._pool or ThreadPoolExecutor(IN_FLIGHT, "parakit-read")
            self._window.append((start, stop, self._pool.submit(self._get, start, stop)))

    def _get(self, start: int, stop: int) -> bytes:
        def attempt() -> bytes | None:
            try:
                data = self._fs.cat_file(self._key, start=start, end=stop)
            except OSError as error:
                if error.errno != errno.EINVAL or self.size() >= stop:  # S3 refuses a range past the end
                    raise
                return None
            if len(data) != stop - start and self.size() >= stop:
                raise ConnectionError(f"asked for {stop - start:,} bytes and got {len(data):,}")
            return data if len(data) == stop - start else None

        data = retrying(attempt)
        if data is None:
            raise EOFError(self._key)
        return data


def coalesce(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Requests that cover these ranges in their order: neighbours joined, and long ones cut."""
    first = last = 0
    for start, stop in ranges:
        if first == last or not first <= start <= last + GAP_BYTES or start >= first + REQUEST_BYTES:
            if first < last:
                yield first, last
            first = last = start
        last = max(last, stop)
        while last - first > REQUEST_BYTES:
            yield first, first + REQUEST_BYTES
            first += REQUEST_BYTES
    if first < last:
        yield first, last


class RemoteWriter(Writer):
    """A small file is one request. A large one is streamed in parts, which the store's client retries."""

    def __init__(self, fs: Any, key: str, size: int) -> None:
        self._fs, self._key = fs, key
        self._part_bytes = max(3 * PART_BYTES, size // MOST_PARTS)  # In series, so fewer are faster.
        self.can_rewrite_start = size <= PART_BYTES
        self._held = bytearray()
        self._file: Any = None

    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        for buffer in buffers:
            for start in range(0, len(buffer), REQUEST_BYTES):
                self._add(memoryview(buffer)[start : start + REQUEST_BYTES])

    def _add(self, data: memoryview) -> None:
        if self._file is None:
            self._held += data
            if len(self._held) <= PART_BYTES:
                return
            self._file = retrying(self._fs.open, self._key, "wb", block_size=self._part_bytes)
            data, self._held = memoryview(self._held), bytearray()
        try:
            self._file.write(data)
        except Exception as error:
            raise _as_os_error(error) from error.__cause__

    def rewrite_start(self, data: bytes) -> None:
        assert self._file is None
        self._held[: len(data)] = data

    def finish(self) -> None:
        if self._file is None:
            retrying(self._fs.pipe_file, self._key, bytes(self._held))
            return
        try:
            self._file.close()
        except Exception as error:
            self.abandon()
            raise _as_os_error(error) from error.__cause__

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.discard()
        with suppress(Exception):
            self._file.closed = True  # or its finaliser would complete the upload

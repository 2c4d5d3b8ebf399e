"""A Storage on a POSIX file system."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from parakit.checkpoint.stores.storage import Entry, Reader, Storage, Writer

_MOST_BUFFERS = 1024  # IOV_MAX
_WRITEBACK_BYTES = 8 << 20
_WORTH_RESERVING = 1 << 20


class LocalStorage(Storage):
    is_local = True

    def __init__(self, path: str) -> None:
        expanded = os.path.expanduser(path)
        # Only the file system knows where ".." leads after a symbolic link.
        self.location = (os.path.realpath if ".." in expanded else os.path.abspath)(expanded)

    def child(self, name: str) -> LocalStorage:
        return LocalStorage(self.path_of(name))

    def entries(self) -> dict[str, Entry]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.location) as listing:
            for entry in listing:
                try:
                    found[entry.name] = Entry(entry.stat().st_size, entry.is_dir(), entry.is_symlink())
                except FileNotFoundError:
                    if os.path.islink(entry.path):
                        found[entry.name] = Entry(0)
        return found

    def open(self, name: str) -> LocalReader:
        return LocalReader(self.path_of(name))

    def create(self, name: str, *, size: int, fsync: bool) -> LocalWriter:
        return LocalWriter(self.path_of(name), size, fsync)

    def replace(self, name: str, data: bytes, *, fsync: bool) -> None:
        temporary = f"{name}.{secrets.token_hex(6)}.tmp"
        try:
            with self.create(temporary, size=len(data), fsync=fsync) as writer:
                writer.write([data])
            if fsync:
                # The names of the files that `data` refers to must be on disk before it is.
                _sync_folder(self.location)
            self.rename(temporary, name, fsync=fsync)
        except BaseException:
            with suppress(OSError):
                self.remove(temporary)
            raise

    def rename(self, old: str, new: str, *, fsync: bool) -> None:
        os.replace(self.path_of(old), self.path_of(new))
        if fsync:
            _sync_folder(self.location)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path_of(name))

    def make_folder(self, *, fsync: bool) -> None:
        parents, path = [], self.location
        while not os.path.exists(path):
            path = os.path.dirname(path)
            parents.append(path)
        os.makedirs(self.location, exist_ok=True)
        for parent in parents if fsync else ():
            _sync_folder(parent)

    def remove_folder(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)

    @contextmanager
    def locked(self) -> Iterator[None]:
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            with suppress(OSError):  # Many network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            # A data loader that was forked meanwhile shares the descriptor, so closing would not unlock.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


class LocalReader(Reader):
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def size(self) -> int:
        status = os.stat(self._path if self._descriptor is None else self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", self._path)
        return status.st_size

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            count = os.preadv(self._open(), [out], offset)
            if count == len(out):
                return
            if not count:
                raise EOFError(self._path)
            offset, out = offset + count, out[count:]

    def read_all(self, limit: int) -> bytes | None:
        self._open()  # The size and the bytes must be those of one file, even if it is replaced meanwhile.
        return super().read_all(limit)

    def _open(self) -> int:
        if self._descriptor is None:
            self.size()  # Opening a named pipe would block for ever.
            self._descriptor = os.open(self._path, os.O_RDONLY)
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


class LocalWriter(Writer):
    def __init__(self, path: str, size: int, fsync: bool) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        _reserve(self._descriptor, size)
        self._fsync = fsync
        self._written = self._flushed = 0

    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        for first in range(0, len(buffers), _MOST_BUFFERS):
            batch = buffers[first : first + _MOST_BUFFERS]
            total = sum(map(len, batch))
            done = os.writev(self._descriptor, batch)
            if done < total:
                self._write_rest(memoryview(b"".join(batch))[done:])
            self._written += total
        if self._fsync and self._written - self._flushed >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on what is written so far, so that fsync has little left to wait for.
            length = self._written - self._flushed
            os.posix_fadvise(self._descriptor, self._flushed, length, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def rewrite_start(self, data: bytes) -> None:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        self._write_rest(memoryview(data))
        os.lseek(self._descriptor, 0, os.SEEK_END)

    def finish(self) -> None:
        try:
            if self._fsync:
                _sync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def abandon(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)

    def _write_rest(self, data: memoryview) -> None:
        while len(data):
            data = data[os.write(self._descriptor, data) :]


def _reserve(descriptor: int, size: int) -> None:
    """Allocates a file's blocks at once, which makes writing cheaper. Errors are left to the writes."""
    # Not os.posix_fallocate: where the file system lacks the call, that one writes to every block.
    if sys.platform == "linux" and size >= _WORTH_RESERVING:
        ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops short of the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)

"""A Storage on a file system: a local one, NFS, or a mounted bucket that cannot rename or seek back."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from parakit.checkpoint.stores.interface import Entry, Reader, Storage, Writer

T = TypeVar("T")

_MOST_BUFFERS = 1024  # IOV_MAX
_WRITEBACK_BYTES = 8 << 20
_WORTH_RESERVING = _COPY_BYTES = 1 << 20
_MOST_LOCK_ATTEMPTS = 100
_LOCK_PAUSE = 0.01
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP)
_GONE = (errno.ENOENT, errno.ESTALE)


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
        with suppress(FileNotFoundError), _looked_up(os.scandir, self.location) as listing:
            for entry in listing:
                try:
                    found[entry.name] = Entry(entry.stat().st_size, entry.is_dir(), entry.is_symlink())
                except OSError as error:
                    if error.errno not in _GONE:
                        raise
                    if os.path.islink(entry.path):
                        found[entry.name] = Entry(0)
        return found

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), _looked_up(os.scandir, self.location) as listing:
            return [entry.name for entry in listing]
        return []

    def open(self, name: str) -> LocalReader:
        return LocalReader(self.path_of(name))

    def create(self, name: str, *, size: int, fsync: bool) -> LocalWriter:
        return LocalWriter(self.path_of(name), size, fsync)

    def replace(self, name: str, data: bytes, *, fsync: bool, exclusive: bool = False) -> None:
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
                if not self._holds_only_the_start(name, data):
                    self.remove(temporary)
            raise

    def rename(self, old: str, new: str, *, fsync: bool) -> None:
        try:
            os.replace(self.path_of(old), self.path_of(new))
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._copy(old, new, fsync)
            with suppress(OSError):
                self.remove(old)
        if fsync:
            _sync_folder(self.location)

    def _copy(self, old: str, new: str, fsync: bool) -> None:
        with self.open(old) as reader:
            size = reader.size()
            with LocalWriter(self.path_of(new), 0, fsync, os.O_TRUNC) as writer:
                for start in range(0, size, _COPY_BYTES):
                    writer.write([reader.read(start, min(_COPY_BYTES, size - start))])

    def _holds_only_the_start(self, name: str, data: bytes) -> bool:
        with suppress(FileNotFoundError), self.open(name) as reader:
            start = reader.read_all(len(data) - 1)
            return start is not None and data.startswith(start)
        return False

    def can_seek_back(self, scratch: str) -> bool:
        try:
            with self.create(scratch, size=2, fsync=False) as writer:
                writer.write([b"ab"])
                writer.rewrite_start(b"b")
        except OSError:  # Whatever else is wrong, the real writes will report.
            return False
        finally:
            with suppress(OSError):
                self.remove(scratch)
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path_of(name))

    def make_folder(self, *, fsync: bool) -> bool:
        _refresh(self.location)
        parents, path = [], self.location
        while not os.path.exists(path):
            path = os.path.dirname(path)
            parents.append(path)
        os.makedirs(self.location, exist_ok=True)
        for parent in parents if fsync else ():
            _sync_folder(parent)
        return bool(parents)

    def remove_folder(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        # On NFS, a lock on the folder itself would hold on this host only.
        path = self.path_of(name)
        for _ in range(_MOST_LOCK_ATTEMPTS):
            descriptor, is_held = None, False
            try:
                try:
                    descriptor = _open_lock(path)
                    if not (is_held := _lock(descriptor, path)):
                        continue
                except OSError as error:
                    # Many network file systems have no locks. The commit then goes on without one.
                    is_refused = error.errno in (*_GONE, errno.EACCES, errno.EBADF)
                    if is_refused and os.access(self.location, os.W_OK):
                        time.sleep(_LOCK_PAUSE)  # Its maker has deleted it, or has yet to let others in.
                        continue
                yield
                return
            finally:
                if descriptor is not None:
                    must_delete = is_held or _is_free(descriptor, path)
                    if must_delete:
                        with suppress(OSError):
                            os.unlink(path)
                            must_delete = False
                    # A data loader forked meanwhile shares the descriptor, so closing would not unlock.
                    with suppress(OSError):
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                    with suppress(OSError):
                        os.close(descriptor)
                    if must_delete:  # A mounted bucket deletes no file that is open for writing.
                        with suppress(OSError):
                            os.unlink(path)
        raise OSError(
            errno.EACCES, f"this user cannot lock its {name}. Delete that file if no job is saving there"
        )


def _open_lock(path: str) -> int:
    """For writing if possible, because NFS locks through no other descriptor."""
    try:
        descriptor = _open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, path)
    except FileExistsError:
        try:
            return _looked_up(partial(_open, os.O_WRONLY), path)
        except PermissionError:
            return _open(os.O_RDONLY, path)
    with suppress(OSError):
        os.fchmod(descriptor, 0o666)  # Whatever the umask: other users' jobs must lock it too.
    return descriptor


def _is_free(descriptor: int, path: str) -> bool:
    """Whether no other job can hold this lock. If so, it is now ours, where locks exist."""
    try:
        return _lock(descriptor, path, fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES, errno.EBADF)


def _lock(descriptor: int, path: str, flags: int = 0) -> bool:
    """Waits for the lock. False if its last holder has deleted the file meanwhile."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        # Opening asks an NFS server, where os.stat would answer from the cache.
        current = os.open(path, os.O_RDONLY)
    except OSError as error:
        if error.errno in _GONE:
            return False
        raise
    is_same = os.path.sameopenfile(descriptor, current)
    os.close(current)
    return is_same


def _looked_up(call: Callable[[str], T], path: str) -> T:
    """Believes that a path is absent only once NFS's cached look-ups of it have been dropped."""
    try:
        return call(path)
    except OSError as error:
        if error.errno not in _GONE:
            raise
    _refresh(path)
    with _stale_as_missing(path):
        return call(path)


def _refresh(path: str) -> None:
    """Opening a folder makes NFS ask its server whether it has changed."""
    for folder in reversed(Path(path).parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


@contextmanager
def _stale_as_missing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ESTALE:  # Another host has deleted it.
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from None
        raise


def _open(flags: int, path: str) -> int:
    return os.open(path, flags, 0o666)


class LocalReader(Reader):
    in_order = False
    _descriptor: int | None = None

    def __init__(self, path: str) -> None:
        self._path = path

    def size(self) -> int:
        with _stale_as_missing(self._path):
            return os.fstat(self._open()).st_size

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            try:
                count = os.preadv(self._open(), [out], offset)
            except OSError:
                with _stale_as_missing(self._path):
                    raise
            if count == len(out):
                return
            if not count:
                raise EOFError(self._path)
            offset, out = offset + count, out[count:]

    def hold(self) -> None:
        self._open()

    def _open(self) -> int:
        if self._descriptor is None:
            # Without O_NONBLOCK, opening a named pipe would block for ever.
            descriptor = _looked_up(partial(_open, os.O_RDONLY | os.O_NONBLOCK), self._path)
            try:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise OSError(errno.EINVAL, "it is not a regular file", self._path)
                os.set_blocking(descriptor, True)
                # Of two threads that open it at once, the first keeps its descriptor.
                vars(self).setdefault("_descriptor", descriptor)
            finally:
                if self._descriptor != descriptor:
                    os.close(descriptor)
        assert self._descriptor is not None
        return self._descriptor

    def close(self) -> None:
        descriptor = vars(self).pop("_descriptor", None)
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


class LocalWriter(Writer):
    can_rewrite_start = can_write_anywhere = True

    def __init__(self, path: str, size: int, fsync: bool, flags: int = os.O_EXCL) -> None:
        self._descriptor = _looked_up(partial(_open, os.O_WRONLY | os.O_CREAT | flags), path)
        _reserve(self._descriptor, size)
        self._fsync, self._size = fsync, 0

    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        self._size = self._write(self._size, buffers)

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        self._write(offset, buffers)

    def rewrite_start(self, data: bytes) -> None:
        self._write(0, [data])

    def _write(self, start: int, buffers: Sequence[bytes | memoryview]) -> int:
        end = start
        for first in range(0, len(buffers), _MOST_BUFFERS):
            batch = buffers[first : first + _MOST_BUFFERS]
            total, done = sum(map(len, batch)), os.pwritev(self._descriptor, batch, end)
            while done < total:
                done += os.pwritev(self._descriptor, [memoryview(b"".join(batch))[done:]], end + done)
            end += total
        if self._fsync and hasattr(os, "posix_fadvise"):
            first, last = (place - place % _WRITEBACK_BYTES for place in (start, end))
            if first < last:
                # This starts the disk on what is written so far, so that fsync has little left to wait for.
                os.posix_fadvise(self._descriptor, first, last - first, os.POSIX_FADV_DONTNEED)
        return end

    def finish(self) -> None:
        try:
            if self._fsync:
                _sync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def abandon(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)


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
        if error.errno not in (errno.EINVAL, *_UNSUPPORTED):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)

"""Doubles of two file systems. Each stands in for `os` in the local storage, over a real folder."""

import errno
import fcntl
import os
import stat
from pathlib import Path
from types import SimpleNamespace

from parakit.checkpoint.stores import local


def refusal(number):
    return OSError(number, os.strerror(number))


class Mount:
    def __getattr__(self, name):
        return getattr(os, name)

    def install(self, patch):
        patch.setattr(local, "os", self)
        return self


class Bucket(Mount):
    """mountpoint-s3: no rename, link or fallocate; a file is written once, in order, and only then used."""

    def __init__(self):
        self._paths, self._ends = {}, {}

    def install(self, patch):
        patch.setattr(local, "_reserve", lambda descriptor, size: None)
        return super().install(patch)

    def replace(self, *paths):
        raise refusal(errno.ENOSYS)

    rename = link = ftruncate = replace

    def open(self, path, flags, mode=0o777):
        is_write = flags & (os.O_WRONLY | os.O_RDWR)
        is_change = is_write and os.path.exists(path) and not flags & (os.O_TRUNC | os.O_EXCL)
        if is_change or str(path) in self._paths.values():
            raise refusal(errno.EPERM)
        descriptor = os.open(path, flags, mode)
        if is_write:
            self._paths[descriptor], self._ends[descriptor] = str(path), 0
        return descriptor

    def pwritev(self, descriptor, buffers, offset):
        if offset != self._ends[descriptor]:
            self._ends[descriptor] = None  # The upload is lost.
            raise refusal(errno.EINVAL)
        self._ends[descriptor] += os.pwritev(descriptor, buffers, offset)
        return self._ends[descriptor] - offset

    def close(self, descriptor):
        os.close(descriptor)
        if descriptor in self._paths:
            path = self._paths.pop(descriptor)
            if self._ends.pop(descriptor) is None:
                os.unlink(path)

    def unlink(self, path):
        if path in self._paths.values():
            raise refusal(errno.EPERM)
        os.unlink(path)


class Nfs(Mount):
    """One host's view. A failed look-up is believed until its folder is opened, a size until its file is.

    A lock on a folder keeps no other host out, and a deleted file cannot be read through a descriptor.
    """

    def __init__(self):
        self.absent, self._statuses = set(), {}
        self.path = SimpleNamespace(**vars(os.path) | {"exists": self.exists})

    def install(self, patch):
        patch.setattr(local, "fcntl", SimpleNamespace(**vars(fcntl) | {"flock": self._flock}))
        return super().install(patch)

    def _flock(self, descriptor, operation):
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            fcntl.flock(descriptor, operation)

    def _look_up(self, path):
        for part in [*reversed(Path(path).parents), Path(path)]:
            if part in self.absent or not os.path.lexists(part):
                self.absent.add(part)
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))

    def _opened(self, path):
        self.absent -= {absent for absent in self.absent if absent.parent == Path(path)}
        self._statuses.pop(Path(path), None)

    def exists(self, path):
        try:
            self._look_up(path)
        except FileNotFoundError:
            return False
        return True

    def stat(self, path):
        self._look_up(path)
        return self._statuses.setdefault(Path(path), os.stat(path))

    def open(self, path, flags, mode=0o777):
        self._look_up(Path(path).parent if flags & os.O_CREAT else path)
        self.absent.discard(Path(path))
        self._opened(path)
        return os.open(path, flags, mode)

    def scandir(self, path):
        self._look_up(path)
        self._opened(path)
        return os.scandir(path)

    def makedirs(self, path, exist_ok):
        os.makedirs(path, exist_ok=exist_ok)
        self.absent -= {Path(path), *Path(path).parents}

    def preadv(self, descriptor, buffers, offset):
        if not os.fstat(descriptor).st_nlink:
            raise refusal(errno.ESTALE)
        return os.preadv(descriptor, buffers, offset)

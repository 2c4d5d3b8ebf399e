"""All file access of checkpoints goes through a Storage: one folder, local or in an object store."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

from parakit.errors import CheckpointError

PathLike = str | os.PathLike[str]

_COLLAPSED_URL = re.compile(r"[a-z][a-z0-9]+:/")


class DamageError(CheckpointError):
    """The files are not what was committed, so trying again cannot help, but an older checkpoint may."""


class UnsupportedError(ValueError):
    """From a parser: the file is whole, but of a kind that parakit does not read."""


class Entry(NamedTuple):
    """What a listing says about one name."""

    size: int
    is_folder: bool = False
    is_link: bool = False


class Reader(ABC):
    """Random access to one file. It holds resources only between its first read and `close`."""

    @abstractmethod
    def size(self) -> int:
        """The length of the file. Raises FileNotFoundError if there is none."""

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fills all of `out`, a flat view of bytes. Raises EOFError if the file ends first."""

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes."""
        out = bytearray(count)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def read_all(self, limit: int) -> bytes | None:
        """The whole file, or None if it has more than `limit` bytes."""
        size = self.size()
        return self.read(0, size) if size <= limit else None

    def expect(self, ranges: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """A hint: these (start, stop) ranges are read next, in this order, each in consecutive parts."""

    def close(self) -> None:  # noqa: B027
        """Releases descriptors and buffers. A later read opens the file again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Writer(ABC):
    """Writes one new file from start to end."""

    @abstractmethod
    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Appends these flat views of bytes. The caller reuses their memory afterwards."""

    def rewrite_start(self, data: bytes) -> None:
        """Replaces the first bytes of the file. Only the writers of a local storage are asked to."""
        raise NotImplementedError

    @abstractmethod
    def finish(self) -> None:
        """Completes the file."""

    @abstractmethod
    def abandon(self) -> None:
        """Releases the file after a failure, without raising."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.finish()
        else:
            self.abandon()


class Storage(ABC):
    """One folder. Failures are OSErrors; nothing is cached, because other ranks change the folder too."""

    location: str
    """The absolute path or URL, for messages."""
    is_local: bool = False
    """Whether files can be rewritten, and a call that has failed cannot still take effect later."""
    is_object_store: bool = False
    """Whether a file appears only once it is complete, and renaming it is a copy."""

    @abstractmethod
    def child(self, name: str) -> Storage:
        """A folder inside this one, whether or not it exists."""

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """What lies directly in the folder: nothing if it is absent, NotADirectoryError if it is a file."""

    @abstractmethod
    def open(self, name: str) -> Reader:
        """A reader for one file. It fails only when it is used."""

    @abstractmethod
    def create(self, name: str, *, size: int, fsync: bool) -> Writer:
        """A writer for a new file that will have at least `size` bytes."""

    @abstractmethod
    def replace(self, name: str, data: bytes, *, fsync: bool) -> None:
        """Writes a file atomically: readers see the old content or the new, whenever this process dies.

        A temporary file, if one is needed, is called `<name>.<hex digits>.tmp`.
        """

    @abstractmethod
    def rename(self, old: str, new: str, *, fsync: bool) -> None:
        """Gives a complete file another name, atomically, in place of any file that has it."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Deletes a file, if it exists."""

    def make_folder(self, *, fsync: bool) -> None:  # noqa: B027
        """Creates the folder and its parents, where folders exist."""

    def remove_folder(self) -> None:  # noqa: B027
        """Deletes the folder if it is empty, where folders exist."""

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from committing to the folder meanwhile, where locks exist."""
        yield

    def path_of(self, name: str) -> str:
        """The full path of a file, for messages."""
        return f"{self.location.rstrip('/')}/{name}"


def storage_for(path: PathLike | Storage) -> Storage:
    """The storage for a folder's path or fsspec URL."""
    if isinstance(path, Storage):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        shown = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise CheckpointError(f"The first argument must be the path or URL of a folder, not {shown}.")
    text = os.fsdecode(path).removeprefix("file://")
    if "://" in text:
        from parakit.checkpoint.stores.remote import RemoteStorage

        return RemoteStorage(text)
    if (scheme := _COLLAPSED_URL.match(text)) and not os.path.isdir(scheme[0]):
        raise CheckpointError(
            f"{text} looks like a URL that has lost a slash, as one does in a Path. Give the URL as a str; "
            "for a local folder of that name, give its absolute path."
        )
    from parakit.checkpoint.stores.local import LocalStorage

    return LocalStorage(text)


@contextmanager
def reading(path: str, what: str = "") -> Iterator[None]:
    """Turns the failures of a Reader into CheckpointErrors that name the file, and `what` it holds."""
    held = f" It holds {what}." if what else ""
    try:
        yield
    except FileNotFoundError:
        raise DamageError(f"{path} is missing.{held}") from None
    except EOFError:
        raise DamageError(f"{path} is truncated.{held}") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.{held}") from error

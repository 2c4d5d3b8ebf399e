"""What every kind of storage can do: one folder, its readers and its writers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self, TypeVar

from parakit.checkpoint.stores.threads import map_in_threads

Result = TypeVar("Result")


class Entry(NamedTuple):
    """What a listing says about one name."""

    size: int
    is_folder: bool = False
    is_link: bool = False


class Reader(ABC):
    """Random access to one file. It holds resources only between its first read and `close`."""

    in_order = True
    """Whether one thread must read it front to back. If not, any thread or rank may read any part."""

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

    def hold(self) -> None:  # noqa: B027
        """Keeps the file readable until `close` even if it is deleted, where the storage can."""

    def close(self) -> None:  # noqa: B027
        """Releases descriptors and buffers. A later read opens the file again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Writer(ABC):
    """Writes one new file from start to end."""

    can_rewrite_start = False
    can_write_anywhere = False

    @abstractmethod
    def write(self, buffers: Sequence[bytes | memoryview]) -> None:
        """Appends these flat views of bytes. The caller reuses their memory afterwards."""

    def rewrite_start(self, data: bytes) -> None:
        """Replaces what the first `write` gave, if `can_rewrite_start`."""
        raise NotImplementedError

    def write_at(self, offset: int, buffers: Sequence[bytes | memoryview]) -> None:
        """Writes from any thread, if `can_write_anywhere`."""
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
    """Whether this is a file system, where a call that has failed cannot still take effect later."""
    is_object_store: bool = False
    """Whether a file appears only once it is complete, and renaming it is a copy."""
    concurrency: int = 1
    """How many small requests are worth having under way at once."""

    @abstractmethod
    def child(self, name: str) -> Storage:
        """A folder inside this one, whether or not it exists."""

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """What lies directly in the folder: nothing if it is absent, NotADirectoryError if it is a file."""

    def names(self) -> list[str]:
        """The names of `entries`, which may be cheaper to get alone."""
        return list(self.entries())

    @abstractmethod
    def open(self, name: str) -> Reader:
        """A reader for one file. It fails only when it is used."""

    @abstractmethod
    def create(self, name: str, *, size: int, fsync: bool) -> Writer:
        """A writer for a new file that will have at least `size` bytes."""

    @abstractmethod
    def replace(self, name: str, data: bytes, *, fsync: bool, exclusive: bool = False) -> None:
        """Writes a file atomically: readers see the old content or the new, whenever this process dies.

        A temporary file, if one is needed, is called `<name>.<hex digits>.tmp`. Where nothing can be renamed,
        a death may leave only the start of the new content, but then the temporary file is there and whole.
        With `exclusive`, a store that has conditional writes raises FileExistsError if the name is taken.
        """

    @abstractmethod
    def rename(self, old: str, new: str, *, fsync: bool) -> None:
        """Gives a complete file another name, in place of any file that has it; atomically, if possible."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Deletes a file, if it exists."""

    def can_seek_back(self, scratch: str) -> bool:
        """Whether the writers here can do all that they claim. It may try that on a file called `scratch`."""
        return True

    def for_each(self, request: Callable[[str], Result], names: Sequence[str]) -> list[Result]:
        """Makes a small request for each name, as many at a time as suits this storage."""
        return map_in_threads(request, names, self.concurrency)

    def make_folder(self, *, fsync: bool) -> bool:
        """Creates the folder and its parents, where folders exist. True if it is known to be new."""
        return False

    def remove_folder(self) -> None:  # noqa: B027
        """Deletes the folder if it is empty, where folders exist."""

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Keeps others from locking this name, where locks exist. Meanwhile it may be a file."""
        yield

    def path_of(self, name: str) -> str:
        """The full path of a file, for messages."""
        return f"{self.location.rstrip('/')}/{name}"

"""All file access of checkpoints goes through a Storage: the one for a path, and what its failures mean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from parakit.checkpoint.stores.interface import Entry as Entry
from parakit.checkpoint.stores.interface import Reader as Reader
from parakit.checkpoint.stores.interface import Storage as Storage
from parakit.checkpoint.stores.interface import Writer as Writer
from parakit.checkpoint.stores.local import LocalStorage
from parakit.errors import CheckpointError

PathLike = str | os.PathLike[str]

_COLLAPSED_URL = re.compile(r"[a-z][a-z0-9]+:/")


class DamageError(CheckpointError):
    """The files are not what was committed, so trying again cannot help, but an older checkpoint may."""


class ReplacedError(CheckpointError):
    """Another process has overwritten the checkpoint since it was opened. Nothing is damaged."""

    @classmethod
    def of(cls, path: str) -> Self:
        return cls(
            f"{path} was replaced or deleted by another process while it was being read. It is not damaged: "
            "open it again, or read one that no job is about to overwrite or prune."
        )


class DeletedError(ReplacedError):
    """The same, with no checkpoint in its place."""


class UnsupportedError(ValueError):
    """From a parser: the file is whole, but of a kind that parakit does not read."""


def storage_for(path: PathLike | Storage) -> Storage:
    """The storage for a folder's path or fsspec URL."""
    if isinstance(path, Storage):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        shown = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise CheckpointError(f"The first argument must be the path or URL of a folder, not {shown}.")
    text = os.fsdecode(path).removeprefix("file://")
    if text.startswith(("s3://", "s3a://")):
        from parakit.checkpoint.stores.s3 import S3Storage

        return S3Storage(text)
    if "://" in text:
        from parakit.checkpoint.stores.remote import RemoteStorage

        return RemoteStorage(text)
    if (scheme := _COLLAPSED_URL.match(text)) and not os.path.isdir(scheme[0]):
        raise CheckpointError(
            f"{text} looks like a URL that has lost a slash, as one does in a Path. Give the URL as a str; "
            "for a local folder of that name, give its absolute path."
        )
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

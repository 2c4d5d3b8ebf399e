"""What follows `%%ranks` on its line."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from parakit.cluster.cluster import Cluster, newest_cluster
from parakit.errors import ParakitError

_RANGE = re.compile(r"(\d{1,6})(?:[-–](\d{1,6}))?")
_HELP = re.compile(r"\s*(\?{0,2})([^\W\d][\w.\[\]]*)(\?{0,2})\s*")


class Options(NamedTuple):
    ranks: tuple[int, ...] | None
    cluster: str | None
    wait: bool


def parse_options(line: str) -> Options:
    """Reads `[0,2 | 0-3] [--on VARIABLE] [--no-wait]`."""
    words = iter(line.partition("#")[0].replace(",", " ").split())
    ranks: list[int] = []
    cluster, wait = None, True
    for word in words:
        span = _RANGE.fullmatch(word)
        if span and (chosen := range(int(span[1]), int(span[2] or span[1]) + 1)):
            ranks += chosen
        elif word == "--no-wait":
            wait = False
        elif word != "--on" or not (cluster := next(words, None)):
            raise ParakitError(
                f"%%ranks does not understand {word!r}. Write %%ranks for all ranks, %%ranks 0,2 or "
                "%%ranks 0-3 for some, and add --on VARIABLE for another cluster, or --no-wait."
            )
    return Options(tuple(ranks) or None, cluster, wait)


def cluster_for(options: Options, shell: Any) -> Cluster:
    cluster = shell.user_ns.get(options.cluster) if options.cluster else newest_cluster()
    if not isinstance(cluster, Cluster):
        raise ParakitError(f"The notebook has no Cluster in a variable named {options.cluster!r}.")
    return cluster


def help_request(cell: str) -> tuple[str, int] | None:
    """The name and the level of detail, if the whole cell is `name?` or `name??`."""
    found = _HELP.fullmatch(cell)
    return (found[2], int("??" in (found[1], found[3]))) if found and (found[1] or found[3]) else None

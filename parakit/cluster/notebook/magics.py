"""The `%%ranks` cell magic."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from parakit.cluster.cluster import Cluster, newest_cluster
from parakit.cluster.protocol.cell_names import count_unnumbered_cells
from parakit.cluster.protocol.errors import RankError
from parakit.errors import ParakitError

_RANGE = re.compile(r"(\d{1,6})(?:[-–](\d{1,6}))?")


class Options(NamedTuple):
    """What follows `%%ranks` on its line."""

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


def register(shell: Any) -> None:
    """Adds `%%ranks` to an IPython shell."""
    from IPython.core.magic import no_var_expand

    @no_var_expand
    def ranks(line: str, cell: str) -> None:
        """Runs this cell on the ranks of the newest cluster: %%ranks [0,2] [--on VARIABLE] [--no-wait]"""
        try:
            options = parse_options(line)
            cluster = shell.user_ns.get(options.cluster) if options.cluster else newest_cluster()
            if not isinstance(cluster, Cluster):
                raise ParakitError(f"The notebook has no Cluster in a variable named {options.cluster!r}.")
            # The magic's own line counts, so that line numbers are the editor's.
            cluster.execute(f"\n{cell}", ranks=options.ranks, wait=options.wait)
        except RankError:
            raise
        except ParakitError as error:  # As a RankError it is shown without the magic's own frames.
            raise RankError(str(error)) from None

    count_unnumbered_cells(shell)
    shell.register_magic_function(ranks, "cell")

"""The `%%ranks` cell magic, and `%debug` for the ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parakit.cluster.arguments import chosen_ranks
from parakit.cluster.cluster import Cluster, last_failed_cluster, session_of
from parakit.cluster.notebook.completion import answer_from_ranks
from parakit.cluster.notebook.options import cluster_for, help_request, parse_options
from parakit.cluster.protocol.cell_names import count_unnumbered_cells
from parakit.cluster.protocol.debugging import Explain
from parakit.cluster.protocol.errors import RankError
from parakit.errors import ParakitError


def register(shell: Any) -> None:
    """Adds `%%ranks` to an IPython shell, and has its debugger and completion reach the ranks."""
    from IPython.core.magic import no_var_expand

    @no_var_expand
    def ranks(line: str, cell: str) -> None:
        """Runs this cell on the ranks of the newest cluster: %%ranks [0,2] [--on VARIABLE] [--no-wait]"""
        with _without_own_frames():
            options = parse_options(line)
            cluster = cluster_for(options, shell)
            if cell.strip() == "%debug":
                cluster.debug(options.ranks)
            elif wanted := help_request(cell):
                _show_help(cluster, options.ranks, *wanted)
            else:  # The magic's own line counts, so that line numbers are the editor's.
                cluster.execute(f"\n{cell}", ranks=options.ranks, wait=options.wait)

    if "ranks" not in shell.magics_manager.magics["cell"]:  # Not again under `%reload_ext`.
        count_unnumbered_cells(shell)
        _debug_on_ranks(shell)
        if getattr(shell, "kernel", None):
            answer_from_ranks(shell)
    shell.register_magic_function(ranks, "cell")


@contextmanager
def _without_own_frames() -> Iterator[None]:
    try:
        yield
    except RankError:
        raise
    except ParakitError as error:  # A RankError is shown without them.
        raise RankError(str(error)) from None


def _show_help(cluster: Cluster, ranks: tuple[int, ...] | None, name: str, detail: int) -> None:
    """One rank answers, even while it runs another cell."""
    from IPython.core import page

    chosen = chosen_ranks(ranks, cluster.world_size)
    if found := session_of(cluster).ask_one(chosen, Explain(name, len(name), detail)):
        page.page(found)
    else:
        print(f"Object `{name}` not found on the ranks, or they are too busy to answer.")


def _debug_on_ranks(shell: Any) -> None:
    """After a RankError the notebook's own frames say nothing, so `%debug` and `%pdb` go to the ranks'."""
    stock = shell.debugger

    def debugger(force: bool = False) -> None:
        cluster = last_failed_cluster()
        if not isinstance(getattr(sys, "last_value", None), RankError) or not (force or shell.call_pdb):
            stock(force)
        elif cluster is None:
            print("The ranks hold no frames of a failed cell, so there is nothing to debug.", file=sys.stderr)
        else:
            with _without_own_frames():
                cluster.debug()

    shell.debugger = debugger

"""What tracebacks on the ranks call the notebook's cells."""

from __future__ import annotations

import sys
from typing import Any

# The name to show for each piece of code that is in no file.
SOURCE_LABELS: dict[str, str] = {}
_unnumbered_cells = 0


def current_shell() -> Any:
    """The running IPython shell, if there is one. It is not imported for the asking."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def current_cell() -> str | None:
    """The prompt of the notebook's cell that is running."""
    history = getattr(current_shell(), "history_manager", None)
    number = (len(history.input_hist_raw) - 1 if history else 0) or _unnumbered_cells
    return f"In[{number}]" if number else None


def label_of(filename: str) -> str:
    """The prompt of the cell that was compiled under this name."""
    shell = current_shell()
    known = shell and shell.compile.format_code_name(filename)
    return SOURCE_LABELS.get(filename) or (known[1] if known else filename)


def count_unnumbered_cells(shell: Any) -> None:
    """nbval runs cells without numbers. Counted from this one, they get those that the notebook stores."""
    global _unnumbered_cells

    def count(cell: Any) -> None:
        global _unnumbered_cells
        if not cell.store_history:
            _unnumbered_cells += 1
            SOURCE_LABELS[shell.compile.get_code_name(cell.raw_cell, cell.raw_cell, 0)] = (
                f"In[{_unnumbered_cells}]"
            )

    if current_cell() is None:
        _unnumbered_cells = 1
        shell.events.register("pre_run_cell", count)

"""Tells the user how a checkpoint and a state differ, at a length that can be read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from parakit.errors import CheckpointError
from parakit.geometry.text import format_count

_MOST_OF_A_KIND = 20


class MismatchError(CheckpointError):
    """A checkpoint that does not fit a state. `problems` has a line for each entry at fault."""

    def __init__(self, message: str, problems: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


def list_problems(path: str, problems: Sequence[str]) -> str:
    """The first problems of each kind, and a count of the rest. A line starts with its kind and a colon."""
    counts, lines = Counter[str](), []
    for problem in problems:
        counts[kind := problem.partition(":")[0]] += 1
        if counts[kind] <= _MOST_OF_A_KIND:
            lines.append(problem)
    if len(lines) < len(problems):
        rest = (f"{n - _MOST_OF_A_KIND:,} more {kind}" for kind, n in counts.items() if n > _MOST_OF_A_KIND)
        lines.append(f"and {', '.join(rest)}. With strict=True, the error's .problems lists them all.")
    heading = f"{path} does not fit the state ({format_count(len(problems), 'problem')}):"
    return "\n  ".join([heading, *lines])

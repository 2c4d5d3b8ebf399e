"""What several ranks have in common, said once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from parakit.geometry.text import format_ranks


def by_text(texts: Mapping[int, str]) -> dict[str, list[int]]:
    """The ranks that share each text, in rank order."""
    groups = defaultdict(list)
    for rank in sorted(texts):
        groups[texts[rank]].append(rank)
    return dict(groups)


def listing(texts: Mapping[int, str], indent: str = "  ") -> str:
    """A line for each text, after the ranks that share it."""
    return "\n".join(f"{indent}{format_ranks(ranks)}: {text}" for text, ranks in by_text(texts).items())

"""Numbers as people read them."""

from collections.abc import Iterable


def format_bytes(count: float) -> str:
    """Decimal units, three digits.

    >>> format_bytes(999), format_bytes(1_080_000_000), format_bytes(999_999)
    ('999 B', '1.08 GB', '1 MB')
    """
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def format_ranks(ranks: Iterable[int]) -> str:
    """Runs of consecutive ranks, folded.

    >>> format_ranks([3, 0, 1, 2, 7]), format_ranks([5])
    ('ranks 0–3, 7', 'rank 5')
    """
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed}" if ordered else "no rank"


def format_count(count: int, noun: str) -> str:
    """A count with its noun.

    >>> format_count(1, "rank"), format_count(16384, "rank")
    ('1 rank', '16,384 ranks')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""The text of a running cell's live view, which is short enough for one screen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from parakit.cluster.display.listing import by_text
from parakit.cluster.display.transcript import Folded, fold
from parakit.cluster.protocol.messages import Output

_MOST_LINES = 24
_WIDEST = 200
_CUT = "… each rank's latest lines, until the cell ends:\n"


def live_text(outputs: Mapping[int, Sequence[Output]], bars: Mapping[int, Sequence[str]], status: str) -> str:
    """The bars and the status; then as many of each rank's latest lines as fit, and at least one.

    A notebook does not scroll after a growing output, so only its top is sure to be in sight.
    """
    lines = {rank: _last_lines(each) for rank, each in outputs.items()}
    progress = f"{bar_lines(bars)}{status}".rstrip("\n")
    room, most = _MOST_LINES - len(progress.splitlines()), max(map(len, lines.values()), default=0)

    def last(count: int) -> list[Folded]:
        return fold({rank: each[-count:] for rank, each in lines.items()})

    # Lines that ranks share are shown once, so only folding tells how many fit.
    count, shown = 1, last(1)
    while count < most and len(more := last(count + 1)) <= room:
        count, shown = count + 1, more
    text = (_CUT * (count < most) + "".join(each.lines() for each in shown)).rstrip("\n")
    return "\n".join(filter(None, (progress, text)))


def bar_lines(bars: Mapping[int, Sequence[str]]) -> str:
    groups = by_text({rank: "\n".join(each) for rank, each in bars.items() if each})
    return "".join(Folded(tuple(ranks), Output("stderr", text)).lines() for text, ranks in groups.items())


def _last_lines(outputs: Sequence[Output]) -> list[Output]:
    """One output a line, and one line more than could ever be shown."""
    enough = _MOST_LINES + 1
    texts = [each for each in outputs if each.kind != "display"][-enough:]
    lines = [(each.kind, line) for each in texts for line in each.text.rsplit("\n", enough)[-enough:]]
    return [Output(kind, line[:_WIDEST] + "…" * (len(line) > _WIDEST)) for kind, line in lines[-enough:]]

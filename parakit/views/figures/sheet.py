"""A figure that is drawn on in points, from its top left corner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.font_manager import FontProperties, get_font
from matplotlib.text import Text
from numpy.typing import ArrayLike

from parakit.views.figures.picture import Picture
from parakit.views.palette import INK, MUTED, PAPER, RULE
from parakit.views.text import printable

MARGIN = 14
_DPI = 144
# Hinting rounds each letter to whole pixels, which can make a line this much wider.
_SLACK = 1.04
# Past this many shapes, a PDF or SVG gets them as an image.
_MOST_VECTORS = 4000


class Area(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def centre(self) -> tuple[float, float]:
        return self.left + self.width / 2, self.top + self.height / 2


class Sheet:
    """Drawing by hand keeps labels apart by construction, and leaves the user's rcParams no say."""

    def __init__(self, width: float) -> None:
        self.width = width
        self.figure = Picture(dpi=_DPI, facecolor=PAPER)
        self.figure.set_layout_engine("none")
        self._axes = self.figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._layer = 0

    def finish(self, bottom: float, facts: str) -> Picture:
        height = bottom + MARGIN
        self.figure.set_size_inches(self.width / 72, height / 72)
        self._axes.set(xlim=(0, self.width), ylim=(height, 0))
        self.figure._facts = facts
        return self.figure

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = 8,
        colour: str = INK,
        align: str = "left",
        bold: bool = False,
        room: float | None = None,
        upright: bool = False,
    ) -> float:
        """Writes one line, centred on `y` and cut in the middle to fit `room`. Returns its width."""
        text = _shorten(_drawable(text), self.width - 2 * MARGIN if room is None else room, size, bold)
        font = FontProperties(fname=_font_file(bold), size=size)
        place: dict[str, Any] = {"ha": align, "va": "center_baseline", "rotation_mode": "anchor"}
        label = Text(x, y, text, color=colour, fontproperties=font, rotation=90 * upright, **place)
        label.set(parse_math=False, usetex=False, zorder=1e6, clip_on=False)
        self._axes.add_artist(label)
        return text_width(text, size, bold)

    def heading(self, x: float, y: float, title: str, note: str, room: float, *, size: float = 9) -> None:
        """A bold title, and a note after it."""
        gap = size * 0.8
        kept = min(text_width(note, size - 1) + gap, room / 2) if note else 0
        used = self.text(x, y, title, size=size, bold=True, room=room - kept) + gap
        if note:
            self.text(x + used, y, note, size=size - 1, colour=MUTED, room=room - used + 0.01)

    def rectangles(self, areas: ArrayLike, fill: Any, *, edge: Any = "none", **style: Any) -> None:
        """Draws rows of (left, top, width, height)."""
        left, top, width, height = np.asarray(areas, dtype=float).reshape(-1, 4).T
        right, bottom = left + width, top + height
        corners = np.stack([left, top, right, top, right, bottom, left, bottom], axis=1)
        self.polygons(corners.reshape(-1, 4, 2), fill, edge=edge, **style)

    def polygons(self, corners: Any, fill: Any, *, edge: Any = "none", **style: Any) -> None:
        if len(corners):
            shapes = PolyCollection(corners, facecolors=fill, edgecolors=edge, **style)
            shapes.set_rasterized(len(corners) > _MOST_VECTORS)
            self._add(shapes)

    def lines(self, ends: Iterable[Sequence[float]], colour: Any = RULE, width: float = 0.6) -> None:
        """Draws rows of (x, y, x, y)."""
        segments = np.array(list(ends), dtype=float).reshape(-1, 2, 2)
        self._add(LineCollection(list(segments), colors=colour, linewidths=width))

    def _add(self, shapes: LineCollection | PolyCollection) -> None:
        self._layer += 1
        shapes.set(zorder=self._layer, clip_on=False)
        self._axes.add_collection(shapes, autolim=False)


def text_width(text: str, size: float, bold: bool = False) -> float:
    return sum(_advance(char, bold) for char in text) * size


def spaced(positions: Sequence[float], extents: Sequence[float]) -> list[int]:
    """The indices of ascending labels that leave each other room. The first and the last come first."""
    last, kept = len(positions) - 1, [0]

    def apart(one: int, other: int) -> bool:
        return abs(positions[other] - positions[one]) >= (extents[one] + extents[other]) / 2

    for index in range(1, last + 1):
        if apart(kept[-1], index) and (index == last or apart(index, last)):
            kept.append(index)
    return kept if len(positions) else []


def _shorten(text: str, room: float, size: float, bold: bool) -> str:
    shown, keep = text, min(len(text), 400)
    while text_width(shown, size, bold) > room and keep > 0:
        keep -= 1
        shown = f"{text[: keep // 2]}…{text[len(text) - (keep + 1) // 2 :]}"
    return shown


def _drawable(text: str) -> str:
    """Spells out what the font lacks, which would otherwise be an empty box and a warning."""
    fonts = [get_font(_font_file(bold)) for bold in (False, True)]
    return "".join(
        char if all(font.get_char_index(ord(char)) for font in fonts) else ascii(char)[1:-1]
        for char in printable(text)
    )


@cache
def _font_file(bold: bool) -> Path:
    return Path(matplotlib.get_data_path(), "fonts", "ttf", f"DejaVuSans{'-Bold' * bold}.ttf")


@cache
def _advance(char: str, bold: bool) -> float:
    font = get_font(_font_file(bold))
    if not font.get_char_index(ord(char)):
        return 1.0
    font.set_size(100, 72)
    glyph, zero = font.load_char(ord(char)), font.load_char(ord("0"))
    # Digits are 0.636 em wide, or 0.696 in bold. Going by them cancels matplotlib's hinting factor.
    return glyph.linearHoriAdvance / zero.linearHoriAdvance * (0.696 if bold else 0.636) * _SLACK

"""A chart of logged numbers, as SVG.

It is redrawn in the process that answers the ranks, where a matplotlib figure would take a step's time.
"""

from __future__ import annotations

import math
from html import escape
from typing import Any, NamedTuple

import numpy as np

from parakit.cluster.display.metrics import Metrics, Series

_WIDTH, _HEIGHT, _COLUMNS = 330, 190, 3
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 18, 30, 34
_MOST_POINTS, _MOST_PANELS, _MOST_RUNS = 250, 12, 20
_LINE, _TEXT, _GRID, _ALARM = "#2a6fbb", "#333333", "#e4e4e4", "#c0262d"


class Curve(NamedTuple):
    """One name's finite values in stretches of steps: their mean, lowest and highest over steps and ranks."""

    steps: Any
    mean: Any
    low: Any
    high: Any
    first_step: int
    last_step: int
    last: float  # the mean over the ranks that have reached it
    first_bad_step: int | None


def chart(metrics: Metrics, run: int) -> dict[str, str]:
    """By MIME type. The earlier runs whose steps this one continues are drawn with it."""
    series = metrics.series(run)
    if not series:
        return {}
    joins = []
    for earlier in range(run - 1, max(-1, run - _MOST_RUNS), -1):
        before = {name: found for name, found in metrics.series(earlier).items() if name in series}
        if not before:
            continue
        first = min(each.steps[0] for name in before for each in series[name])
        if max(each.steps[-1] for found in before.values() for each in found) >= first:
            break
        joins.append(first)
        series = {name: before.get(name, []) + found for name, found in series.items()}
    curves = {name: curve_of(found) for name, found in series.items()}
    latest = ", ".join(f"{name} {curve.last:.4g}" for name, curve in curves.items())
    text = f"step {max(curve.last_step for curve in curves.values())}: {latest}"
    return {"text/plain": text, "image/svg+xml": _svg(curves, joins)}


def curve_of(series: list[Series]) -> Curve:
    steps = np.concatenate([np.asarray(each.steps) for each in series])
    values = np.concatenate([np.asarray(each.values, dtype=float) for each in series])
    with np.errstate(all="ignore"):
        last_step, finite = int(steps.max()), np.isfinite(values)
        last = float(values[steps == last_step].mean())
        first_bad_step = None if finite.all() else int(steps[~finite].min())
        first = float(steps.min())
        steps, values = steps[finite], values[finite]
        places = ((steps - first) * ((_MOST_POINTS - 1) / max(1, last_step - first))).astype(int)
        counts = np.bincount(places, minlength=_MOST_POINTS)
        low, high = np.full(_MOST_POINTS, np.inf), np.full(_MOST_POINTS, -np.inf)
        np.minimum.at(low, places, values)
        np.maximum.at(high, places, values)
        used = counts > 0
        means = [np.bincount(places, each / counts[places], _MOST_POINTS)[used] for each in (steps, values)]
    return Curve(means[0], means[1], low[used], high[used], int(first), last_step, last, first_bad_step)


def _svg(curves: dict[str, Curve], joins: list[int]) -> str:
    shown = list(curves.items())[:_MOST_PANELS]
    left_out = len(curves) - len(shown)
    width = _WIDTH * min(len(shown), _COLUMNS)
    height = _HEIGHT * math.ceil(len(shown) / _COLUMNS) + 20 * bool(left_out)
    panels = [
        f'<g transform="translate({_WIDTH * (index % _COLUMNS)},{_HEIGHT * (index // _COLUMNS)})">'
        f"{_panel(name, curve, joins)}</g>"
        for index, (name, curve) in enumerate(shown)
    ]
    if left_out:
        panels.append(_label(_LEFT, height - 6, f"{left_out} more in cluster.metrics()", "start"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="{_TEXT}">'
        f'<rect width="{width}" height="{height}" fill="white"/>{"".join(panels)}</svg>'
    )


def _panel(name: str, curve: Curve, joins: list[int]) -> str:
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    title = "".join(filter(str.isprintable, name if len(name) <= 26 else f"{name[:25]}…"))
    parts = [
        _label(_LEFT, 18, title, "start", ' font-size="13" font-weight="bold"'),
        _label(right, 18, f"{curve.last:.4g}", "end", ' font-size="13"'),
        _label(_LEFT, _HEIGHT - 5, "step", "start"),
    ]
    if curve.first_bad_step is not None:
        alarm = f"NaN or inf, first at step {curve.first_bad_step:,}"
        parts.append(_label(right, _HEIGHT - 5, alarm, "end", f' fill="{_ALARM}"'))
    if not len(curve.steps):
        return "".join(parts)
    across = _Axis.over(curve.first_step, curve.last_step, _LEFT, right)
    low, high = curve.low.min(), curve.high.max()
    up = _Axis.over(0 if 0 < low < high / 5 else low, high, bottom, _TOP)
    for tick in up.ticks():
        parts.append(f'<path d="M{_LEFT} {up.place(tick):.1f}H{right}" stroke="{_GRID}"/>')
        parts.append(_label(_LEFT - 6, up.place(tick) + 4, f"{tick:.6g}", "end"))
    parts += [_label(across.place(tick), bottom + 15, f"{tick:,.0f}", "middle") for tick in across.ticks(1)]
    for step in (each for each in joins if across.low < each <= across.high):
        parts.append(
            f'<path d="M{across.place(step):.1f} {_TOP}V{bottom}" stroke="#999" stroke-dasharray="3"/>'
        )

    def points(steps: Any, values: Any) -> str:
        return " ".join(
            f"{x:.1f},{y:.1f}" for x, y in zip(across.place(steps), up.place(values), strict=True)
        )

    band = f"{points(curve.steps, curve.high)} {points(curve.steps[::-1], curve.low[::-1])}"
    line = points(curve.steps, curve.mean)
    end = f'cx="{across.place(curve.steps[-1]):.1f}" cy="{up.place(curve.mean[-1]):.1f}"'
    return "".join(parts) + (
        f'<polygon points="{band}" fill="{_LINE}" opacity="0.2"/>'
        f'<polyline points="{line}" fill="none" stroke="{_LINE}" stroke-width="1.5"/>'
        f'<circle {end} r="2.5" fill="{_LINE}"/>'
    )


def _label(x: float, y: float, text: str, anchor: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{style}>{escape(text)}</text>'


class _Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, low: float, high: float, start: float, end: float) -> _Axis:
        low, high = max(float(low), -1e300), min(float(high), 1e300)
        size = max(abs(low), abs(high))
        margin = 0 if high - low > max(size * 1e-5, 1e-300) else size / 10 + (size < 1e-290)
        return cls(low - margin, high + margin, start, end)

    def place(self, value: Any) -> Any:
        share = (np.clip(value, self.low, self.high) - self.low) / (self.high - self.low)
        return self.start + share * (self.end - self.start)

    def ticks(self, finest: float = 0) -> list[float]:
        """Two to five round values."""
        rough = max((self.high - self.low) / 5, finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [gap * index for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]

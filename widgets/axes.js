// What a tensor's boxes are drawn on: its outline, the grid of its elements, and the numbers at its edges.

import { clamp, count, svg } from "./dom.js";
import { formatNumber } from "./format.js";
import { caption, spacedTicks, textWidth } from "./labels.js";
import { atLeast, rectangle } from "./tiles.js";

export const PANEL_HEIGHT = 236;
const MOST_GRID_LINES = 32;

/** The tensor's outline. It fills the panel whatever the shape, as true proportions would hide most tensors. */
export function frameFor({ shape, dims }, width) {
  const x = dims.length ? Math.ceil(textWidth(formatNumber(shape[dims[0]]), 10)) + 9 : 1;
  const room = Math.max(width - x - 6, 40);
  return {
    x,
    y: 7,
    w: dims.length < 2 ? Math.min(room, 150) : Math.min(room, 420),
    h: dims.length ? PANEL_HEIGHT : 96,
  };
}

export function elementGrid({ dims, low, high }, { x, y, w, h }) {
  const [rows = 1, columns = 1] = dims.map((dim) => high[dim] - low[dim]);
  if (Math.max(rows, columns) > MOST_GRID_LINES) return null;
  const lines = [
    count(rows - 1).map((row) => `M${x} ${y + ((row + 1) * h) / rows}h${w}`),
    count(columns - 1).map((column) => `M${x + ((column + 1) * w) / columns} ${y}v${h}`),
  ];
  return svg("path", { class: "pk-pinstripes", d: lines.flat().join("") });
}

/** Numbers at the edges of boxes, and when zoomed a bar that says which part this is. */
export function axesOf({ shape, dims, low, high }, frame, table, shown) {
  return dims.map((dim, axis) => {
    const edges = [
      ...new Set([low[dim], high[dim], ...shown.map((box) => Math.max(table.offsets[dim][box], low[dim]))]),
    ].sort((one, other) => one - other);
    const sparse = edges.filter(
      (_, at) => at % Math.ceil(edges.length / 64) === 0 || at === edges.length - 1,
    );
    const ticks = sparse.map((edge) => {
      const [text, fraction] = [formatNumber(edge), (edge - low[dim]) / (high[dim] - low[dim])];
      if (axis === 0) return { text, at: frame.y + fraction * frame.h, extent: edges.length > 12 ? 26 : 13 };
      const half = textWidth(text, 10) / 2;
      return {
        text,
        at: clamp(frame.x + fraction * frame.w, frame.x + half, frame.x + frame.w - half),
        extent: 2 * half + 10,
      };
    });
    const numbers = spacedTicks(ticks).map(({ text, at }) =>
      axis === 0
        ? caption(frame.x - 5, at, text, "end")
        : caption(at, frame.y + frame.h + 12, text, "middle"),
    );
    const [start, share] = [low[dim] / shape[dim], (high[dim] - low[dim]) / shape[dim]];
    const track = (from, part) =>
      axis === 0
        ? { x: frame.x + frame.w + 2, y: frame.y + from * frame.h, w: 3, h: part * frame.h }
        : { x: frame.x + from * frame.w, y: frame.y + frame.h + 2, w: part * frame.w, h: 3 };
    return [
      numbers,
      share < 1 && [
        rectangle(track(0, 1), { class: "pk-track", rx: 1.5 }),
        rectangle(atLeast(track(start, share), 4), { class: "pk-thumb", rx: 1.5 }),
      ],
    ];
  });
}

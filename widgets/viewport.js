// The part of a tensor on show: `dims` run down and across, and every dim runs from `low` to `high`.

import { clamp } from "./dom.js";

export function wholeView(shape, dims, low = []) {
  const start = shape.map((_, dim) => (dims.includes(dim) ? 0 : Math.floor(low[dim] ?? 0)));
  return {
    shape,
    dims,
    low: start,
    high: shape.map((size, dim) => (dims.includes(dim) ? size : start[dim] + 1)),
  };
}

export function isZoomed({ shape, dims, low, high }) {
  return dims.some((dim) => high[dim] - low[dim] < shape[dim]);
}

/** The view with `span` elements of one dim on show, from `start` or as near as the tensor allows. */
export function withRange(view, dim, start, span) {
  const size = clamp(Math.round(span), 1, view.shape[dim]);
  const low = clamp(Math.round(start), 0, view.shape[dim] - size);
  return { ...view, low: view.low.with(dim, low), high: view.high.with(dim, low + size) };
}

/** Zooms in for a factor above 1, keeping the point at the fractions `anchor` in place. */
export function zoomed(view, factor, dims, anchor = [0.5, 0.5]) {
  return dims.reduce((result, dim) => {
    const span = view.high[dim] - view.low[dim];
    const next = factor > 1 ? Math.floor(span / factor) : Math.ceil(span / factor);
    return withRange(result, dim, view.low[dim] + (span - next) * anchor[view.dims.indexOf(dim)], next);
  }, view);
}

/** The view moved, and if need be zoomed, until a box shows and is at least `least` of it in each dim. */
export function revealing(view, offsets, sizes, least) {
  return view.shape.reduce((result, _, dim) => {
    const [low, high, end] = [view.low[dim], view.high[dim], offsets[dim] + sizes[dim]];
    const axis = view.dims.indexOf(dim);
    if (axis < 0) return low >= offsets[dim] && low < end ? result : withRange(result, dim, offsets[dim], 1);
    const thin = sizes[dim] / (high - low) < least[axis];
    if (!thin && offsets[dim] >= low && end <= high) return result;
    const span = thin ? sizes[dim] / least[axis] / 3.6 : Math.max(high - low, sizes[dim]);
    return withRange(result, dim, offsets[dim] + (sizes[dim] - span) / 2, span);
  }, view);
}

export function visibleIn({ low, high }, table, rows = null) {
  const shown = [];
  for (let place = 0; place < (rows ? rows.length : table.count); place++) {
    const box = rows ? rows[place] : place;
    let dim = 0;
    while (
      dim < low.length &&
      table.offsets[dim][box] < high[dim] &&
      table.offsets[dim][box] + table.sizes[dim][box] > low[dim]
    )
      dim++;
    if (dim === low.length) shown.push(box);
  }
  return shown;
}

/** A box's place on the screen, cut to the view, when the view fills `frame`. */
export function placeOf({ dims, low, high }, table, box, frame) {
  const [[top, bottom], [left, right]] = [dims[0], dims[1]].map((dim) => {
    if (dim === undefined) return [0, 1];
    const start = table.offsets[dim][box];
    return [start, start + table.sizes[dim][box]].map((at) =>
      clamp((at - low[dim]) / (high[dim] - low[dim]), 0, 1),
    );
  });
  return {
    x: frame.x + left * frame.w,
    y: frame.y + top * frame.h,
    w: (right - left) * frame.w,
    h: (bottom - top) * frame.h,
  };
}

/** The element of the tensor at fractions of the view, down and across. */
export function elementAt({ dims, low, high }, fractions) {
  return low.map((start, dim) => {
    const fraction = fractions[dims.indexOf(dim)] ?? 0;
    return clamp(Math.floor(start + fraction * (high[dim] - start)), start, high[dim] - 1);
  });
}

export function describeView({ shape, dims, low, high }) {
  const part = (size, dim) =>
    !dims.includes(dim) ? low[dim] : high[dim] - low[dim] === size ? ":" : `${low[dim]}:${high[dim]}`;
  return `[${shape.map(part).join(", ")}]`;
}

// Look-ups in the tables of boxes that Python sent: a side's chunks or shards, or the pieces between them.

import { count } from "./dom.js";

/** One box's numbers, from a list of columns such as `offsets` or `sizes`. */
export function across(columns, index) {
  return columns.map((column) => column[index]);
}

export function holdersOf(side, box) {
  return side.holders.slice(side.firstHolder[box], side.firstHolder[box + 1]);
}

/** The ascending, distinct ranks that have any of these boxes. */
export function ranksOf(side, boxes) {
  return [...new Set([...new Set(boxes)].flatMap((box) => holdersOf(side, box)))].sort(
    (one, other) => one - other,
  );
}

export function boxesOf(side, rank) {
  if (!side.byRank) {
    side.byRank = new Map();
    for (let box = 0; box < side.count; box++) {
      for (const holder of holdersOf(side, box)) {
        if (!side.byRank.has(holder)) side.byRank.set(holder, []);
        side.byRank.get(holder).push(box);
      }
    }
  }
  return side.byRank.get(rank) ?? [];
}

/** The box that holds an element, or -1. */
export function boxAt(table, element) {
  const holds = (box) =>
    element.every(
      (at, dim) => at >= table.offsets[dim][box] && at < table.offsets[dim][box] + table.sizes[dim][box],
    );
  return count(table.count).findIndex(holds);
}

/** What a selection or a hover stands for: boxes of one side, and the rows of `pieces` that touch them. */
export function focusOf(scene, { side: role, rank, box }, pieces) {
  const side = scene.sides.find((other) => other.role === role);
  if (!side || rank === null) return null;
  const boxes = box === null ? boxesOf(side, rank) : [box];
  const chosen = new Set(boxes);
  const rows = pieces ? count(pieces.count).filter((row) => chosen.has(pieces[role][row])) : [];
  return { side, rank, box, boxes, pieces, rows };
}

/** The ranks of a side that take part in a focus. */
export function ranksInFocus(side, focus) {
  if (side === focus.side) return focus.boxes.length ? ranksOf(side, focus.boxes) : [focus.rank];
  return ranksOf(
    side,
    focus.rows.map((row) => focus.pieces[side.role][row]),
  );
}

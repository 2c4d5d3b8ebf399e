// Draws boxes as tiles. Those too thin for a label are gathered into labelled bands.

import { count, powerOfTwo, svg } from "./dom.js";
import { rankColour, rankNames, sharedColour } from "./format.js";
import { labelFor, touches } from "./labels.js";

export const SMALLEST_TILE = { w: 22, h: 12 };
const SMALLEST_BAND = { w: 34, h: 24 };
const THINNEST_STRIPE = 2.5;
const FEW = 12;
const MOST_CARDS = 4;

export function rectangle({ x, y, w, h }, attributes) {
  return svg("rect", { x, y, width: Math.max(w, 0), height: Math.max(h, 0), ...attributes });
}

export function inset({ x, y, w, h }, by) {
  const [dx, dy] = [Math.min(by, w / 4), Math.min(by, h / 4)];
  return { x: x + dx, y: y + dy, w: w - 2 * dx, h: h - 2 * dy };
}

export function outlineOf({ x, y, w, h }) {
  return `M${x.toFixed(2)} ${y.toFixed(2)}h${w.toFixed(2)}v${h.toFixed(2)}h${(-w).toFixed(2)}z`;
}

/** A place grown about its centre until it can be seen. */
export function atLeast({ x, y, w, h }, size) {
  return {
    x: x - Math.max(size - w, 0) / 2,
    y: y - Math.max(size - h, 0) / 2,
    w: Math.max(w, size),
    h: Math.max(h, size),
  };
}

/** One path for each colour: thousands of rectangles stay a handful of elements. */
export function pathsByColour(items, colourOf, placeOf) {
  const outlines = new Map();
  for (const item of items)
    outlines.set(colourOf(item), (outlines.get(colourOf(item)) ?? "") + outlineOf(placeOf(item)));
  return [...outlines].map(([fill, d]) => svg("path", { fill, d }));
}

/**
 * Draws tiles: { place, ranks, describe() -> [names, note] }. `hatch` is the fill that marks partial values.
 * Returns the shapes, and the labels with their places.
 */
export function drawTiles(tiles, { hatch = null, labelBands = true } = {}) {
  const isThin = ({ place }) => place.w < SMALLEST_TILE.w || place.h < SMALLEST_TILE.h;
  const thin = tiles.filter(isThin);
  const banded = thin.length > FEW && thin.length > tiles.length / 2;
  const [shapes, labels] = [[], []];
  const label = (found) =>
    found && !labels.some((other) => touches(other.place, found.place)) && labels.push(found);

  for (const tile of tiles.filter((other) => !isThin(other)).concat(banded ? [] : thin)) {
    const cards = deckOf(tile);
    const front = cards.at(-1).place;
    const radius = Math.min(4, front.h / 3, front.w / 3);
    shapes.push(
      cards.map(({ place, rank }) =>
        rectangle(place, { class: cards.length > 1 ? "pk-card" : null, rx: radius, fill: rankColour(rank) }),
      ),
    );
    if (hatch) shapes.push(rectangle(front, { rx: radius, fill: hatch }));
    label(labelFor(tile.ranks.length > 1 ? front : tile.place, ...tile.describe()));
  }
  for (const { place, members } of banded ? bandsOf(thin) : []) {
    const ranks = [...new Set(members.flatMap((tile) => tile.ranks))].sort((one, other) => one - other);
    const { w, h } = members.reduce(
      (best, { place: own }) => (own.w * own.h > best.w * best.h ? own : best),
      members[0].place,
    );
    const striped = Math.min(w, h) >= THINNEST_STRIPE;
    if (striped)
      shapes.push(
        pathsByColour(
          members,
          (tile) => rankColour(tile.ranks[0]),
          (tile) => inset(tile.place, 0.4),
        ),
      );
    else
      shapes.push(
        rectangle(inset(place, 1), { rx: 3, fill: sharedColour(ranks) }),
        pinstripes(inset(place, 1), w < h),
      );
    if (hatch) shapes.push(rectangle(place, { fill: hatch }));
    if (labelBands) label(labelFor(place, rankNames(ranks), null, striped));
  }
  return { shapes, labels };
}

/** Replicas lie behind each other like a deck of cards, the lowest rank in front. */
function deckOf({ place, ranks }) {
  const { x, y, w, h } = atLeast(inset(place, 1), 1.5);
  const shown = ranks.slice(0, MOST_CARDS);
  const step = Math.min(5, Math.min(w, h) / 10);
  const back = step * (shown.length - 1);
  return shown
    .map((rank, depth) => ({
      rank,
      place: { x: x + depth * step, y: y + depth * step, w: w - back, h: h - back },
    }))
    .reverse();
}

/** Neighbouring tiles, gathered until they have room for a label. */
export function bandsOf(tiles) {
  const [columns, rows] = [
    ["x", "w"],
    ["y", "h"],
  ].map(([start, size]) => {
    const edges = [...new Set(tiles.map(({ place }) => place[start]))].sort((one, other) => one - other);
    const pitch = (edges.at(-1) + tiles.at(-1).place[size] - edges[0]) / edges.length;
    const stride = pitch >= SMALLEST_TILE[size] ? 1 : powerOfTwo(SMALLEST_BAND[size] / pitch);
    return new Map(edges.map((edge, place) => [edge, Math.floor(place / stride)]));
  });
  const bands = new Map();
  for (const tile of tiles) {
    const key = rows.get(tile.place.y) * columns.size + columns.get(tile.place.x);
    if (!bands.has(key)) bands.set(key, []);
    bands.get(key).push(tile);
  }
  return [...bands.values()].map((members) => ({
    members,
    place: boundsOf(members.map((tile) => tile.place)),
  }));
}

export function boundsOf(places) {
  let [x, y, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (const place of places) {
    [x, y] = [Math.min(x, place.x), Math.min(y, place.y)];
    [right, bottom] = [Math.max(right, place.x + place.w), Math.max(bottom, place.y + place.h)];
  }
  return { x, y, w: right - x, h: bottom - y };
}

/** Fine lines which say that a band is many boxes, and which way they lie. */
function pinstripes({ x, y, w, h }, upright) {
  const lines = count(Math.max(Math.floor((upright ? w : h) / 3) - 1, 0)).map((line) =>
    upright ? `M${x + 3 * line + 3} ${y}v${h}` : `M${x} ${y + 3 * line + 3}h${w}`,
  );
  return svg("path", { class: "pk-pinstripes", d: lines.join("") });
}

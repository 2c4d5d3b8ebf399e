// One picture of a tensor: its chunks, its shards, or the two laid over each other.

import { PANEL_HEIGHT, axesOf, elementGrid, frameFor } from "./axes.js";
import { across, boxAt, holdersOf } from "./boxes.js";
import { fill, keys, pointIn, svg, uniqueId } from "./dom.js";
import { formatBytes, formatShape, rankColour, rankNames } from "./format.js";
import { caption, touches } from "./labels.js";
import {
  SMALLEST_TILE,
  atLeast,
  bandsOf,
  boundsOf,
  drawTiles,
  inset,
  outlineOf,
  rectangle,
} from "./tiles.js";
import { elementAt, isZoomed, placeOf, visibleIn, withRange } from "./viewport.js";

const [FEW_PIECES, MOST_PIECES_DRAWN] = [48, 1500];
const SHARD_FRAME = 5;

/**
 * Pointing picks boxes of `side`. With `saved`, the panel shows the pieces of those chunks inside them.
 * `actions` are hover(part), choose(part), toggle(part), look(view), zoom(factor, anchor) and fit().
 */
export function createTensorPanel(scene, side, saved, actions) {
  const [base, light] = [svg("g", { class: "pk-base" }), svg("g")];
  const axes = svg("g");
  const hatchId = uniqueId();
  const pattern = {
    id: hatchId,
    width: 7,
    height: 7,
    patternUnits: "userSpaceOnUse",
    patternTransform: "rotate(45)",
  };
  const hatch = side.partial && !saved ? `url(#${hatchId})` : null;
  const name = saved ? "Overlaid" : side.title;
  const element = svg(
    "svg",
    {
      class: "pk-tensor",
      height: PANEL_HEIGHT + 26,
      tabindex: 0,
      role: "group",
      "data-panel": name,
      "aria-label": `${name}. Arrow keys choose a ${side.role}; plus, minus and zero zoom.`,
    },
    hatch && svg("pattern", pattern, svg("rect", { width: 2.5, height: 7, fill: "#fff", opacity: 0.5 })),
    axes,
    base,
    light,
  );
  let [view, frame, labels, focus, drag] = [null, null, [], null, null];

  const place = (table, box) => placeOf(view, table, box, frame);
  const boxTile = (owner, box, where = place(owner, box), sizes = across(owner.sizes, box)) => {
    const ranks = holdersOf(owner, box);
    const names = () => rankNames(ranks).map((text) => (owner.partial ? `Σ ${text}` : text));
    return { place: where, ranks, describe: () => [names(), formatShape(sizes)] };
  };

  function pieceTile(pieces, row) {
    const [writers, readers] = [holdersOf(saved, pieces.chunk[row]), holdersOf(side, pieces.shard[row])];
    const names = () =>
      rankNames(readers)
        .slice(1)
        .flatMap((text) => [`${writers[0]} → ${text}`, `${writers[0]}→${text}`]);
    // Pieces shrink to fit inside the frame of their shard.
    const [outer, own] = [place(side, pieces.shard[row]), place(pieces, row)];
    const inner = hasFrame(outer) ? inset(outer, SHARD_FRAME) : outer;
    const [scaleX, scaleY] = [inner.w / outer.w, inner.h / outer.h];
    const where = {
      x: inner.x + (own.x - outer.x) * scaleX,
      y: inner.y + (own.y - outer.y) * scaleY,
      w: own.w * scaleX,
      h: own.h * scaleY,
    };
    return { place: where, ranks: writers, describe: () => [names(), formatBytes(pieces.needed[row])] };
  }

  function shardFrames(shards) {
    const places = shards.map((box) => place(side, box));
    const framed = (box, at) =>
      hasFrame(places[at]) &&
      rectangle(inset(places[at], 2.5), {
        class: "pk-shard-frame",
        rx: 5,
        stroke: rankColour(holdersOf(side, box)[0]),
      });
    const thin = places.filter((where) => !hasFrame(where));
    const lined =
      thin.length > 1 ? bandsOf(thin.map((where) => ({ place: where }))).map((band) => band.place) : thin;
    return [shards.map(framed), svg("path", { class: "pk-shard-lines", d: lined.map(outlineOf).join("") })];
  }

  function draw(newView, width) {
    view = newView;
    frame = frameFor(view, width);
    element.setAttribute("width", width);
    if (side.shape.includes(0)) {
      return fill(
        base,
        rectangle(frame, { class: "pk-hollow", rx: 4 }),
        caption(frame.x + frame.w / 2, frame.y + frame.h / 2, "no elements", "middle"),
      );
    }
    const shown = visibleIn(view, side);
    const rows = saved && scene.pieces ? visibleIn(view, scene.pieces) : null;
    const byPiece =
      rows !== null &&
      (rows.length <= FEW_PIECES ||
        (rows.length <= MOST_PIECES_DRAWN && shown.some((box) => hasFrame(place(side, box)))));
    const tiles = byPiece
      ? rows.map((row) => pieceTile(scene.pieces, row))
      : (saved ? visibleIn(view, saved) : shown).map((box) => boxTile(saved ?? side, box));
    const drawn = drawTiles(tiles, { hatch, labelBands: !saved });
    labels = drawn.labels;
    fill(
      base,
      rectangle(frame, { class: "pk-frame" }),
      svg("g", { class: "pk-shapes" }, drawn.shapes, saved ? shardFrames(shown) : elementGrid(view, frame)),
      labels.map((label) => label.element),
    );
    fill(axes, byPiece ? axesOf(view, frame, scene.pieces, rows) : axesOf(view, frame, side, shown));
  }

  function lightUp(newFocus) {
    focus = newFocus;
    const related = focus && (focus.side === side || focus.pieces);
    const rows = related && focus.pieces ? visibleIn(view, focus.pieces, focus.rows) : [];
    let tiles = [];
    if (saved) tiles = rows.map((row) => pieceTile(focus.pieces, row));
    else if (focus?.side === side)
      tiles = visibleIn(view, side, focus.boxes).map((box) => boxTile(side, box));
    else
      tiles = rows.map((row) =>
        boxTile(
          side,
          focus.pieces[side.role][row],
          place(focus.pieces, row),
          across(focus.pieces.sizes, row),
        ),
      );
    const places = tiles.map((tile) => tile.place);
    const drawn = drawTiles(tiles, { hatch, labelBands: !saved });
    const frames = saved && focus?.side === side ? visibleIn(view, side, focus.boxes) : [];
    const ringed = saved ? [] : places.length > 24 ? [boundsOf(places)] : places;
    base.classList.toggle("pk-dimmed", Boolean(related));
    for (const label of labels)
      label.element.classList.toggle(
        "pk-covered",
        places.some((lit) => touches(lit, label.place)),
      );
    fill(
      light,
      drawn.shapes,
      shardFrames(frames),
      ringed.map((lit) => rectangle(atLeast(inset(lit, 1), 2), { class: "pk-ring", rx: 4 })),
      drawn.labels.map((label) => label.element),
    );
  }

  function fractionsAt(event) {
    const { x, y } = pointIn(element, event);
    return [(y - frame.y) / frame.h, (x - frame.x) / frame.w];
  }

  function partAt(event) {
    const fractions = fractionsAt(event);
    return fractions.every((at) => at >= 0 && at <= 1)
      ? partOf(boxAt(side, elementAt(view, fractions)))
      : null;
  }

  function partOf(box) {
    return box < 0 ? null : { side: side.role, rank: holdersOf(side, box)[0], box };
  }

  function step(axis, forwards) {
    const box = focus?.side === side ? focus.boxes[0] : undefined;
    const dim = view.dims[axis];
    if (box === undefined) return actions.choose(partOf(boxAt(side, view.low)));
    if (dim === undefined) return;
    const corner = view.low.map((at, other) => (view.dims.includes(other) ? side.offsets[other][box] : at));
    const next = partOf(
      boxAt(side, corner.with(dim, forwards ? corner[dim] + side.sizes[dim][box] : corner[dim] - 1)),
    );
    if (next) actions.choose(next);
  }

  const listeners = {
    pointerdown: (event) => (drag = { from: fractionsAt(event), view, moved: false }),
    pointermove(event) {
      if (!drag || !event.buttons || !isZoomed(view)) return actions.hover(partAt(event));
      const shift = fractionsAt(event).map((at, axis) => drag.from[axis] - at);
      if (!(drag.moved ||= Math.hypot(...shift) > 0.02)) return;
      element.setPointerCapture(event.pointerId);
      const span = (dim) => drag.view.high[dim] - drag.view.low[dim];
      actions.look(
        view.dims.reduce(
          (result, dim, axis) =>
            withRange(result, dim, drag.view.low[dim] + shift[axis] * span(dim), span(dim)),
          view,
        ),
      );
    },
    pointerleave: () => actions.hover(null),
    click(event) {
      if (!drag?.moved) actions.toggle(partAt(event));
      drag = null;
    },
    wheel(event) {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      actions.zoom(event.deltaY < 0 ? 1.3 : 1 / 1.3, fractionsAt(event));
    },
    keydown: keys({
      ArrowUp: () => step(0, false),
      ArrowDown: () => step(0, true),
      ArrowLeft: () => step(1, false),
      ArrowRight: () => step(1, true),
      "+": () => actions.zoom(2),
      "=": () => actions.zoom(2),
      "-": () => actions.zoom(0.5),
      0: () => actions.fit(),
      Escape: () => actions.choose(null),
    }),
  };
  for (const [type, listener] of Object.entries(listeners))
    element.addEventListener(type, listener, { passive: false });

  /** The least fraction of the view, down and across, that a box needs to carry its label. */
  const legible = () => [SMALLEST_TILE.h / frame.h, SMALLEST_TILE.w / frame.w];
  return { element, side, draw, lightUp, legible };
}

function hasFrame({ w, h }) {
  return Math.min(w, h) >= 19;
}

// Ribbons from saving ranks to loading ranks, as wide as the bytes of the pieces between them.

import { ranksOf } from "./boxes.js";
import { fill, powerOfTwo, svg, uniqueId } from "./dom.js";
import { rankNames, sharedColour } from "./format.js";
import { caption, textWidth } from "./labels.js";
import { rectangle } from "./tiles.js";

const [FEW_NODES, MOST_NODES] = [8, 64];
const NODE_WIDTH = 7;

export function createFlow(sides, width, room) {
  const crowded = sides.some((side) => side.count > FEW_NODES);
  const height = Math.max(room, crowded ? 128 : 100);
  const element = svg("svg", {
    class: "pk-flow",
    width,
    height,
    role: "img",
    "aria-label": "Bytes from saving ranks to loading ranks",
  });
  const prefix = uniqueId();

  /** `rows` of `pieces` are on show. Where they join many boxes, the focus is drawn alone. */
  function draw(pieces, rows, focus) {
    if (focus?.pieces && (crowded || !pieces)) [pieces, rows] = [focus.pieces, focus.rows];
    if (!pieces || !rows.length) return fill(element);
    const lit = focus && new Set(focus.rows);
    const columns = sides.map((side) =>
      nodesOf(
        side,
        rows.map((row) => pieces[side.role][row]),
      ),
    );
    const links = new Map();
    for (const row of rows) {
      const ends = sides.map((side, place) => columns[place].ofBox.get(pieces[side.role][row]));
      const key = ends[0].order * MOST_NODES + ends[1].order;
      if (!links.has(key)) links.set(key, { key, ends, bytes: 0, lit: !lit });
      links.get(key).bytes += pieces.needed[row];
      links.get(key).lit ||= lit.has(row);
      for (const node of ends) node.bytes += pieces.needed[row];
    }

    const total = columns[0].nodes.reduce((sum, node) => sum + node.bytes, 0);
    const most = Math.max(...columns.map(({ nodes }) => nodes.length));
    const filled = Math.min((height - 14) * (most > FEW_NODES ? 0.85 : 0.72), 26 * most);
    const margins = columns.map(
      ({ nodes }) => Math.max(...nodes.map((node) => textWidth(node.name, 10))) + 6,
    );
    const xs = [margins[0], width - margins[1] - NODE_WIDTH];
    const bars = columns.map(({ nodes }, place) => {
      const gap = Math.min((height - 14 - filled) / Math.max(nodes.length - 1, 1), 14);
      let y = (height - filled - gap * (nodes.length - 1)) / 2;
      let written = -Infinity;
      return nodes.map((node) => {
        const h = (node.bytes / total) * filled;
        node.next = y;
        const bar = rectangle(
          { x: xs[place], y, w: NODE_WIDTH, h: Math.max(h, 1) },
          { rx: 2, fill: node.colour },
        );
        const fits = y + h / 2 - written >= 12.5;
        if (fits) written = y + h / 2;
        y += h + gap;
        return [
          bar,
          fits &&
            caption(place ? xs[1] + NODE_WIDTH + 4 : xs[0] - 4, written, node.name, place ? "start" : "end"),
        ];
      });
    });

    const [from, to] = [xs[0] + NODE_WIDTH + 1, xs[1] - 1];
    const ribbon = ({ key, ends, bytes, lit }) => {
      const thickness = (bytes / total) * filled;
      const [start, end] = ends.map((node) => (node.next += thickness) - thickness / 2);
      const gradient = {
        id: `${prefix}-${key}`,
        gradientUnits: "userSpaceOnUse",
        x1: from,
        x2: to,
        y1: 0,
        y2: 0,
      };
      const d = `M${from} ${start}C${(from + to) / 2} ${start} ${(from + to) / 2} ${end} ${to} ${end}`;
      return [
        svg(
          "linearGradient",
          gradient,
          ends.map((node, place) => svg("stop", { offset: 0.2 + place * 0.6, "stop-color": node.colour })),
        ),
        svg("path", {
          d,
          class: lit ? "pk-ribbon" : "pk-ribbon pk-faint",
          stroke: `url(#${gradient.id})`,
          "stroke-width": Math.max(thickness - 0.6, Math.min(thickness * 1.5, 0.8), 0.3),
        }),
      ];
    };
    fill(element, [...links.values()].sort((one, other) => one.key - other.key).map(ribbon), bars);
  }

  return { element, draw };
}

/** A node for each box, or for each run of boxes where there are many. */
function nodesOf(side, touched) {
  const boxes = [...new Set(touched)].sort(
    (one, other) => side.holders[side.firstHolder[one]] - side.holders[side.firstHolder[other]],
  );
  const run = boxes.length > MOST_NODES ? powerOfTwo(boxes.length / FEW_NODES) : 1;
  const [nodes, ofBox] = [[], new Map()];
  for (let start = 0; start < boxes.length; start += run) {
    const members = boxes.slice(start, start + run);
    const ranks = ranksOf(side, members);
    const name = rankNames(ranks)
      .slice(1)
      .find((text) => text.length <= 11);
    nodes.push({
      order: nodes.length,
      name,
      colour: sharedColour(run > 1 ? ranks : ranks.slice(0, 1)),
      bytes: 0,
    });
    for (const box of members) ofBox.set(box, nodes.at(-1));
  }
  return { nodes, ofBox };
}

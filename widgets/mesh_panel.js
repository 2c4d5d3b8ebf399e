// A mesh as a grid of ranks. Ranks without a box are hollow.

import { boxesOf, ranksInFocus } from "./boxes.js";
import { count, fill, pointIn, svg } from "./dom.js";
import { neutralColour, rankColour } from "./format.js";
import { caption, shortened, textWidth } from "./labels.js";
import { atLeast, inset, outlineOf, pathsByColour, rectangle } from "./tiles.js";

const LARGEST_CELL = 34;
const SMALLEST_COLOURED = 3;
const MARGIN = 30;

/** "dp=1, tp=0" for a rank, or null if the mesh does not have it. */
export function coordinateOf(mesh, rank) {
  let place = mesh.ranks.indexOf(rank);
  if (place < 0) return null;
  const coordinate = ([axis, size]) => {
    const at = place % size;
    place = (place - at) / size;
    return `${axis}=${at}`;
  };
  return mesh.axes.toReversed().map(coordinate).reverse().join(", ");
}

export function createMeshPanel(side, width, room, actions) {
  const { mesh } = side;
  const [columns, rows] = mesh.size;
  const left = mesh.down ? MARGIN : 2;
  const cell = Math.min((width - left - 2) / columns, (room - MARGIN - 2) / rows, LARGEST_CELL);
  const size = Math.min(
    cell * 0.52,
    13,
    (cell * 0.8) / textWidth(`${mesh.ranks.reduce((most, rank) => Math.max(most, rank))}`, 1, 600),
  );
  const numbered = size >= 7;
  const top = numbered ? MARGIN : MARGIN - 10;
  const places = count(mesh.ranks.length);
  const placeOfRank = new Map(places.map((place) => [mesh.ranks[place], place]));
  const cellAt = (place) =>
    inset(
      { x: left + mesh.columns[place] * cell, y: top + mesh.rows[place] * cell, w: cell, h: cell },
      cell < SMALLEST_COLOURED ? 0 : Math.min(cell / 12, 1.5),
    );
  const isIdle = (place) => !boxesOf(side, mesh.ranks[place]).length;

  function cells(chosen) {
    const colourOf = (place) => rankColour(mesh.ranks[place]);
    if (!numbered) {
      const idle = svg("path", {
        class: "pk-idle",
        d: chosen
          .filter(isIdle)
          .map((place) => outlineOf(cellAt(place)))
          .join(""),
      });
      return [
        idle,
        pathsByColour(
          chosen.filter((place) => !isIdle(place)),
          cell < SMALLEST_COLOURED ? neutralColour : colourOf,
          cellAt,
        ),
      ];
    }
    return chosen.map((place) => {
      const where = cellAt(place);
      const style = isIdle(place)
        ? { class: "pk-hollow", style: `stroke:${colourOf(place)}` }
        : { fill: colourOf(place) };
      const number = svg(
        "text",
        { x: where.x + where.w / 2, y: where.y + where.h / 2, "font-size": size, "font-weight": 600 },
        `${mesh.ranks[place]}`,
      );
      return svg(
        "g",
        { class: isIdle(place) ? "pk-label pk-empty" : "pk-label", "data-rank": mesh.ranks[place] },
        rectangle(where, { rx: cell / 6, ...style }),
        number,
      );
    });
  }

  const small = { style: `font-size:${Math.min(size, 10)}px` };
  const tick = ([column, row, text]) =>
    row < 0
      ? caption(left + (column + 0.5) * cell, top - 7, text, "middle", small)
      : caption(left + (column + 1) * cell - 3, top + (row + 0.5) * cell, text, "end", small);
  const blockName = ([column, row, text]) =>
    caption(
      left + column * cell + 1,
      top + (row + 1) * cell - 6,
      shortened(text, 10, (mesh.axes.at(-1)[1] + 0.8) * cell),
      "start",
      small,
    );
  const axisName = ([axis, length], most) =>
    `${shortened(numbered ? axis : `${axis}=${length}`, 11, most - 16)} →`;
  const outer = mesh.axes
    .slice(0, -2)
    .map(([axis, length]) => `${axis}=${length}`)
    .join(", ");
  const acrossName = axisName(mesh.axes.at(-1), width - left - 4);
  const downName = mesh.down ? axisName(mesh.axes.at(-2), room - top) : "";
  const bottom = top + Math.max(rows * cell, mesh.down ? Math.max(40, textWidth(downName, 11, 550)) : 0) + 2;
  const blocks = !numbered && outer && `blocks: ${outer}`;
  const height = bottom + (blocks ? 16 : 0);
  const base = svg("g", { class: "pk-base" }, cells(places));
  const light = svg("g");

  function partAt(event) {
    const { x, y } = pointIn(element, event);
    const [column, row] = [Math.floor((x - left) / cell), Math.floor((y - top) / cell)];
    const place = places.find((at) => mesh.columns[at] === column && mesh.rows[at] === row);
    return place === undefined ? null : { side: side.role, rank: mesh.ranks[place], box: null };
  }

  const pointing = {
    onpointermove: (event) => actions.hover(partAt(event)),
    onpointerleave: () => actions.hover(null),
    onclick: (event) => actions.toggle(partAt(event)),
  };
  const element = svg(
    "svg",
    {
      class: "pk-mesh",
      width,
      height,
      role: "img",
      "data-mesh": side.title,
      "aria-label": `Mesh ${mesh.axes.map((axis) => axis.join("=")).join(", ")}`,
      ...pointing,
    },
    caption(left + 1, 8, acrossName, "start", { class: "pk-axis" }),
    blocks && caption(2, bottom + 8, shortened(blocks, 10, width - 4)),
    mesh.down &&
      caption(0, 0, `← ${downName.slice(0, -2)}`, "end", {
        class: "pk-axis",
        transform: `translate(${numbered ? 6 : left - 10} ${top + 1}) rotate(-90)`,
      }),
    numbered && [mesh.ticks.map(tick), mesh.captions.map(blockName)],
    base,
    light,
  );

  function lightUp(focus) {
    const related = focus && (focus.side === side || focus.pieces);
    const lit = related ? ranksInFocus(side, focus).map((rank) => placeOfRank.get(rank)) : [];
    const ringed =
      focus?.side === side ? [placeOfRank.get(focus.rank)] : cell < 8 && lit.length <= 16 ? lit : [];
    base.classList.toggle("pk-dimmed", Boolean(related));
    if (numbered)
      places.forEach((place) => base.children[place].classList.toggle("pk-covered", lit.includes(place)));
    fill(
      light,
      cells(lit),
      ringed.map((place) =>
        rectangle(atLeast(cellAt(place), 6), { class: "pk-ring", rx: Math.max(cell / 6, 1.5) }),
      ),
    );
  }

  return { element, lightUp, height };
}

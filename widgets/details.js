// The sentence and the table under the pictures: what the focus is, and every piece of it.

import { across, holdersOf } from "./boxes.js";
import { button, dataTable, html } from "./dom.js";
import {
  bytesCell,
  formatBox,
  formatBytes,
  formatCount,
  formatNumber,
  formatShape,
  rankChips,
} from "./format.js";
import { coordinateOf } from "./mesh_panel.js";

const MOST_ROWS = 50;
const VERBS = {
  load: { chunk: "saved", shard: "loads" },
  save: { chunk: "writes", shard: "holds" },
  model: { shard: "holds" },
};

function bytesOfBox(side, box) {
  return across(side.sizes, box).reduce((product, size) => product * size, side.itemsize);
}

function total(rows, valueOf) {
  return rows.reduce((sum, row) => sum + valueOf(row), 0);
}

/** With nothing in focus: what to do, and whether the table leaves out what is not in view. */
function hintFor(scene, kind, { pieces, rows, side, boxes }) {
  const isLoad = scene.pieceCount > 0 && kind === "load";
  const [listed, all, noun] =
    isLoad && pieces ? [rows.length, scene.pieceCount, "piece"] : [boxes.length, side.count, side.role];
  if (listed < all)
    return `Listing the ${formatNumber(listed)} in view, of ${formatCount(all, noun)}. Hover or click a box or a rank.`;
  if (kind === "load" && !scene.isRead) return "Nothing is read for this tensor.";
  if (isLoad) return "Hover or click a shard to see what it reads, or a chunk to see who reads it.";
  return all ? "Hover or click a box or a rank." : "This tensor has no elements.";
}

export function summaryOf(scene, kind, focus, listing) {
  if (!focus) return html("span", { class: "pk-muted" }, hintFor(scene, kind, listing));
  const { side, rank, boxes, pieces, rows } = focus;
  const who = [
    "Rank ",
    rankChips([rank]),
    html("span", { class: "pk-muted" }, ` (${coordinateOf(side.mesh, rank)}) `),
  ];
  if (!boxes.length)
    return [who, side.role === "shard" ? "has an empty shard." : "has no chunk of this tensor."];
  const what =
    boxes.length > 1
      ? formatCount(boxes.length, side.role)
      : html("code", null, formatBox(across(side.offsets, boxes[0]), across(side.sizes, boxes[0])));
  const unread = kind === "load" && !scene.isRead;
  if (unread && side.role === "shard") return [who, "holds ", what, ", but nothing is read into it."];
  if (unread) return [who, "saved ", what, ", but nothing is read from it."];
  const copies = holdersOf(side, boxes[0]).length - 1;
  const parts = [formatBytes(total(boxes, (box) => bytesOfBox(side, box)))];
  if (kind === "load" && pieces) {
    parts[0] += ` in ${formatCount(rows.length, "piece")}`;
    if (side.role === "shard")
      parts.push(
        `from ${formatCount(new Set(rows.map((row) => scene.fileOf[pieces.chunk[row]])).size, "file")}`,
      );
  }
  if (copies)
    parts.push(`${side.partial ? "to be reduced with" : "like"} ${formatCount(copies, "other rank")}`);
  return [who, `${VERBS[kind][side.role]} `, what, `: ${parts.join(", ")}.`];
}

/** The pieces of a load, or else the boxes of the last side. `rows` and `boxes` are those to list. */
export function tableOf(scene, kind, { pieces, rows, side, boxes }, most, showMore) {
  const byPiece = kind === "load" && pieces;
  const listed = byPiece ? rows : boxes;
  const shown = listed.slice(0, most ?? MOST_ROWS);
  const more = button(`Show more of ${formatNumber(listed.length)}`, () => showMore(shown.length * 4), {
    class: "pk-link",
  });
  return [
    byPiece ? pieceTable(scene, pieces, shown) : boxTable(scene, side, shown),
    listed.length > shown.length && more,
  ];
}

function fileCell(scene, chunk) {
  const file = scene.files[scene.fileOf[chunk]];
  return html("span", { class: "pk-file", title: file }, file);
}

function pieceTable(scene, pieces, rows) {
  const [saved, target] = scene.sides;
  const tuple = (columns, row) => html("code", null, `(${across(columns, row).join(", ")})`);
  const columns = [
    { title: "From", hint: "The rank that saved the chunk" },
    { title: "To", hint: "The ranks that read the piece" },
    { title: "File" },
    { title: "In chunk at", hint: "source_offsets: from the corner of the saved chunk" },
    { title: "In shard at", hint: "target_offsets: from the corner of the target shard" },
    { title: "Sizes" },
    { title: "Needed", numeric: true },
    { title: "Read", numeric: true, hint: "With short gaps and whole checksum blocks" },
  ];
  const cells = (row) => [
    rankChips(holdersOf(saved, pieces.chunk[row])),
    rankChips(holdersOf(target, pieces.shard[row]), 2),
    fileCell(scene, pieces.chunk[row]),
    tuple(pieces.inChunk, row),
    tuple(pieces.inShard, row),
    formatShape(across(pieces.sizes, row)),
    bytesCell(pieces.needed[row]),
    bytesCell(pieces.read[row]),
  ];
  return dataTable("Pieces", columns, rows.map(cells));
}

function boxTable(scene, side, boxes) {
  const stored = side.role === "chunk";
  const titles = stored ? ["Written by", "File", "Box", "Sizes"] : ["Held by", "Box", "Sizes"];
  const cells = (box) => [
    rankChips(holdersOf(side, box), 6),
    ...(stored ? [fileCell(scene, box)] : []),
    html("code", null, formatBox(across(side.offsets, box), across(side.sizes, box))),
    formatShape(across(side.sizes, box)),
    bytesCell(bytesOfBox(side, box)),
  ];
  return dataTable(
    "Boxes",
    [...titles.map((title) => ({ title })), { title: "Bytes", numeric: true }],
    boxes.map(cells),
  );
}

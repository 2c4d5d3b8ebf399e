// Numbers, boxes and ranks as people read them, and the colour of a rank.

import { html } from "./dom.js";

const GROUPED = new Intl.NumberFormat("en-US");
let palette = null;

export function formatNumber(value) {
  return GROUPED.format(value);
}

export function formatCount(value, noun) {
  return `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function formatBytes(value) {
  for (const unit of ["B", "kB", "MB", "GB", "TB"]) {
    if (Math.abs(value) < 999.5) return `${Number(value.toPrecision(3))} ${unit}`;
    value /= 1000;
  }
  return `${formatNumber(Number(value.toFixed(1)))} PB`;
}

export function formatSeconds(value) {
  const [unit, scale] = value >= 0.9995 ? ["s", 1] : value >= 0.0009995 ? ["ms", 1e3] : ["µs", 1e6];
  return value ? `${formatNumber(Number((value * scale).toPrecision(3)))} ${unit}` : "0";
}

/** Three digits, with k or M for thousands and millions. */
export function formatRate(value) {
  const [unit, scale] = value >= 999.5e3 ? ["M", 1e6] : value >= 999.5 ? ["k", 1e3] : ["", 1];
  return `${Number((value / scale).toPrecision(3))}${unit}`;
}

export function formatShare(value) {
  return value > 0 && value < 0.005 ? "<1%" : `${Math.round(value * 100)}%`;
}

/** Human units, with the exact number as a tooltip. */
export function bytesCell(value) {
  return html("span", { title: formatCount(value, "byte") }, formatBytes(value));
}

export function formatShape(sizes) {
  return sizes.map(formatNumber).join(" × ") || "scalar";
}

export function formatBox(offsets, sizes) {
  return `[${offsets.map((offset, dim) => `${offset}:${offset + sizes[dim]}`).join(", ")}]`;
}

/** Ways to name ascending ranks, from the longest to the shortest. */
export function rankNames(ranks) {
  const [first, last, many] = [ranks[0], ranks.at(-1), ranks.length];
  if (many === 1) return [`rank ${first}`, `${first}`];
  const step = ranks[1] - first;
  let listed = null;
  if (last - first + 1 === many) listed = `${first}–${last}`;
  else if (many <= 4) listed = ranks.join(", ");
  else if (ranks.every((rank, place) => rank === first + place * step))
    listed = `${first}, ${ranks[1]} … ${last}`;
  if (listed === null)
    return [`${formatNumber(many)} ranks, ${first} … ${last}`, `${first} … ${last}`, `×${many}`];
  return [`ranks ${listed}`, listed, `${first}…${last}`, `${first} +${many - 1}`, `×${many}`];
}

export function usePalette(colours) {
  palette = colours;
}

export function rankColour(rank) {
  return palette.ranks[rank % palette.ranks.length];
}

export function neutralColour() {
  return palette.many;
}

/** The colour that these ranks share, or a neutral one. */
export function sharedColour(ranks) {
  const colour = rankColour(ranks[0]);
  return ranks.every((rank) => rankColour(rank) === colour) ? colour : neutralColour();
}

export function rankChips(ranks, most = 3) {
  const chip = (rank) =>
    html("span", { class: "pk-rank", style: `background:${rankColour(rank)}` }, `${rank}`);
  const more =
    ranks.length > most && html("span", { class: "pk-muted" }, `+${formatNumber(ranks.length - most)}`);
  return html("span", { class: "pk-ranks" }, ranks.slice(0, most).map(chip), more);
}

export function colourKey(name, colour) {
  return html("span", { class: "pk-key", style: `--pk-key:${colour}` }, name);
}

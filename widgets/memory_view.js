// The memory tab: what a rank holds over one step, by kind, and what holds most at the peak.

import { clamp, count, dataTable, fill, html, keys, pointIn, select, svg } from "./dom.js";
import { bytesCell, colourKey, formatBytes } from "./format.js";
import { caption, roundSteps, textWidth } from "./labels.js";
import { rectangle } from "./tiles.js";

const CURVE_HEIGHT = 270;
const TABLE_WIDTH = 350;

export function createMemoryView() {
  const element = html("div", { class: "pk-memory" });

  function show(answer) {
    const { curves, kinds, notes } = answer;
    const isWide = element.clientWidth >= 820;
    const width = element.clientWidth - (isWide ? TABLE_WIDTH + 24 : 0);
    const [plot, tables] = [html("div"), html("section", { style: isWide && `width:${TABLE_WIDTH}px` })];
    const choices = curves.map((curve, place) => [`${place}`, `${curve.name}: ${formatBytes(curve.peakBytes)}`]);
    const which =
      curves.length > 1
        ? select("Whose memory", choices, `${answer.fullest}`, (place) => draw(curves[place]))
        : html("span", null, curves[0].name);

    function draw(curve) {
      fill(plot, curveChart(answer, curve, width));
      const atPeak = kinds.map(([name, colour], kind) => [colourKey(name, colour), curve.bytes[kind][curve.peak]]);
      const modules = curve.modules.map(([name, bytes]) => [breakingAtDots(name), bytes]);
      const table = (title, rows) =>
        dataTable(
          title,
          [{ title }, { title: "Bytes", numeric: true }],
          rows.map(([name, bytes]) => [name, bytesCell(bytes)]),
        );
      fill(tables, table("At the peak", atPeak.reverse()), modules.length > 0 && table("Modules that hold most", modules));
    }

    draw(curves[answer.fullest]);
    const heading = html("div", { class: "pk-heading" }, html("strong", null, "Memory over one step"), which);
    const chart = html("section", { style: `width:${width}px` }, heading, plot, notesOf(notes));
    fill(element, html("div", { class: "pk-charts" }, chart, tables));
  }

  return { element, show };
}

function breakingAtDots(name) {
  return html("span", { class: "pk-file" }, name.split(/(?<=\.)/).map((part) => [part, html("wbr")]));
}

export function notesOf(notes) {
  return notes.map((note) => html("p", { class: "pk-note" }, note));
}

function curveChart({ kinds, limit, limitName }, curve, width) {
  const { at, bytes, peak, peakBytes, phases, places } = curve;
  const plot = { x: 52, y: 20, w: width - 56, h: CURVE_HEIGHT - 44 };
  // A limit that is far above the curve would flatten it.
  const showsLimit = limit !== null && limit < peakBytes * 3;
  const top = Math.max(peakBytes, showsLimit ? limit : 0, 2) * 1.04;
  const floor = plot.y + plot.h;
  const across = (share) => plot.x + share * plot.w;
  const level = (value) => floor - (value / top) * plot.h;
  const heightAt = (point, stop) => count(stop).reduce((sum, kind) => sum + bytes[kind][point], 0);
  const edge = (stop) =>
    at.map((share, point) => `${across(share).toFixed(1)} ${level(heightAt(point, stop)).toFixed(1)}`);
  const areas = kinds.map(([name, colour], kind) =>
    svg("path", { fill: colour, "data-kind": name, d: `M${[...edge(kind + 1), ...edge(kind).reverse()].join("L")}z` }),
  );
  const phaseMarks = phases.map(([name, colour, start, end]) => [
    rectangle({ x: across(start), y: floor + 3, w: (end - start) * plot.w, h: 3 }, { fill: colour }),
    textWidth(name, 10) + 4 < (end - start) * plot.w && caption(across((start + end) / 2), floor + 14, name, "middle"),
  ]);
  const peakName = `peak ${formatBytes(peakBytes)}`;
  const half = textWidth(peakName, 11, 650) / 2;
  const [peakX, peakY] = [across(at[peak]), level(peakBytes)];
  const peakAt = clamp(peakX, plot.x + half, width - half);
  const [limitX, limitSide] = peakX > width / 2 ? [plot.x + 6, "start"] : [width - 10, "end"];
  const isCrowded = textWidth(limitName, 10.5, 600) + half + 12 > Math.abs(peakAt - limitX);

  const hint = "Point at the curve, or use the arrow keys.";
  const readout = html("div", { class: "pk-readout", "aria-live": "polite" }, hint);
  const cursor = svg("g");
  let current = null;

  function point(index) {
    current = index === null ? null : clamp(index, 0, at.length - 1);
    if (current === null) return [fill(cursor), fill(readout, hint)];
    const parts = kinds.flatMap(([name], kind) => (bytes[kind][current] ? `${formatBytes(bytes[kind][current])} ${name}` : []));
    fill(cursor, svg("path", { class: "pk-ring", d: `M${across(at[current])} ${plot.y}V${floor}` }));
    fill(readout, `${formatBytes(heightAt(current, kinds.length))} ${places[current]}: ${parts.join(", ")}`);
  }

  const step = (by) => () => point(current === null ? peak : current + by);
  const under = (event) => at.findLastIndex((share) => across(share) <= pointIn(chart, event).x);
  const chart = svg(
    "svg",
    {
      width,
      height: CURVE_HEIGHT,
      tabindex: 0,
      role: "group",
      "aria-label": "Memory over one step",
      onkeydown: keys({
        ArrowLeft: step(-1),
        ArrowRight: step(1),
        PageUp: step(-20),
        PageDown: step(20),
        Home: () => point(0),
        End: () => point(Infinity),
        Enter: () => point(peak),
        Escape: () => point(null),
      }),
      onpointermove: (event) => point(under(event)),
      onpointerleave: () => point(null),
    },
    roundSteps(0, top, 5).map((value) => [
      svg("path", { class: "pk-rule", d: `M${plot.x} ${Math.round(level(value)) + 0.5}h${plot.w}` }),
      caption(plot.x - 6, level(value), formatBytes(value), "end"),
    ]),
    areas,
    phaseMarks,
    showsLimit && svg("path", { class: "pk-limit", d: `M${plot.x} ${level(limit)}h${plot.w}` }),
    showsLimit && !isCrowded && caption(limitX, level(limit) - 9, limitName, limitSide, { class: "pk-limit-name" }),
    svg("circle", { class: "pk-peak", cx: peakX, cy: peakY, r: 3 }),
    caption(peakAt, peakY - 12, peakName, "middle", { class: "pk-best" }),
    cursor,
  );
  return [chart, readout];
}

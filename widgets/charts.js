// The charts of the cost tab: bytes by rank, and traffic between ranks.

import { clamp, count, html, keys, powerOfTwo, svg } from "./dom.js";
import { formatBytes, formatNumber, rankColour } from "./format.js";
import { caption, everyNth, textWidth } from "./labels.js";
import { inset, rectangle } from "./tiles.js";

const CHART_HEIGHT = 270;
const MOST_BARS = 32;

function nameRun(first, stop) {
  return stop - first > 1 ? `ranks ${first}–${stop - 1}` : `rank ${first}`;
}

/**
 * A chart whose cells can be pointed at, or walked with the arrow keys. `cells` are { place, text, open },
 * in rows of `columns`. The text of the cell in focus goes in a line below, in place of `hint`.
 */
function walkable(name, width, drawing, cells, columns, hint) {
  const readout = html("div", { class: "pk-readout", "aria-live": "polite" }, hint);
  const cursor = svg("g");
  let current = -1;
  const point = (index) => {
    current = index;
    readout.textContent = cells[index]?.text ?? hint;
    cursor.replaceChildren(
      ...(cells[index] ? [rectangle(cells[index].place, { class: "pk-ring", rx: 3 })] : []),
    );
  };
  const step = (by) => () => point(current < 0 ? 0 : cells[current + by] ? current + by : current);
  const onkeydown = keys({
    ArrowLeft: step(-1),
    ArrowRight: step(1),
    ArrowUp: step(-columns),
    ArrowDown: step(columns),
    Enter: () => cells[current]?.open?.(),
  });
  const target = (cell, index) =>
    rectangle(cell.place, {
      class: cell.open ? "pk-target pk-zoomable" : "pk-target",
      onpointerenter: () => point(index),
      onclick: () => cell.open?.(),
    });
  const chart = svg(
    "svg",
    {
      width,
      height: CHART_HEIGHT,
      tabindex: 0,
      role: "group",
      "aria-label": name,
      onkeydown,
      onpointerleave: () => point(-1),
    },
    drawing,
    cursor,
    cells.map(target),
  );
  return [chart, readout];
}

/** Bars for the ranks from `first` to `stop`. Where they are many, a bar is the busiest of a run. */
export function rankBars(series, [first, stop], width, zoom) {
  const run = powerOfTwo((stop - first) / MOST_BARS);
  const paid = series.at(-1)[1];
  const bars = count(Math.ceil((stop - first) / run)).map((place) => {
    const [start, end] = [first + place * run, Math.min(first + (place + 1) * run, stop)];
    const rank = count(end - start).reduce(
      (best, step) => (paid[start + step] > paid[best] ? start + step : best),
      start,
    );
    return { start, end, rank, values: series.map(([, values]) => values[rank]) };
  });
  const largest = Math.max(2, ...bars.flatMap((bar) => bar.values));
  const plot = { x: 50, y: 18, w: width - 54, h: CHART_HEIGHT - 56 };
  const [slot, floor] = [plot.w / bars.length, plot.y + plot.h];
  const thickness = Math.min((slot * 0.8) / series.length, 46);
  const unit = 10 ** Math.floor(Math.log10(largest / 2));
  const step = unit * [1, 2, 5, 10].find((factor) => largest / (unit * factor) < 5);
  const level = (value) => floor - (value / largest) * plot.h;
  const centre = (place) => plot.x + (place + 0.5) * slot;
  const valuesFit = bars.every((bar) =>
    bar.values.every(
      (value) => textWidth(formatBytes(value), 10) < (series.length > 1 ? thickness : slot) - 1,
    ),
  );

  const grid = count(Math.floor(largest / step) + 1).map((line) => [
    svg("path", { class: "pk-rule", d: `M${plot.x} ${Math.round(level(line * step)) + 0.5}h${plot.w}` }),
    caption(plot.x - 6, level(line * step), formatBytes(line * step), "end"),
  ]);
  const drawn = bars.map(({ rank, values }, place) =>
    values.map((value, which) => {
      const x = centre(place) + (which - series.length / 2) * thickness;
      const style = {
        rx: Math.min(3, thickness / 6),
        class: run > 1 && "pk-heat",
        fill: rankColour(rank),
        opacity: which < series.length - 1 ? 0.42 : 1,
      };
      return [
        rectangle(
          { x, y: level(value), w: thickness - (thickness > 12 ? 1 : 0), h: floor - level(value) },
          style,
        ),
        valuesFit && caption(x + thickness / 2, level(value) - 8, formatBytes(value), "middle"),
      ];
    }),
  );
  const ticks = everyNth(count(bars.length), slot, textWidth(`${stop}`, 10) + 8).map((place) =>
    caption(centre(place), floor + 12, `${bars[place].start}`, "middle"),
  );
  const cells = bars.map(({ start, end, rank, values }, place) => ({
    place: { x: plot.x + place * slot, y: 2, w: slot, h: floor },
    text: `${run > 1 ? `Of ${nameRun(start, end)}, rank` : "Rank"} ${rank}: ${values.map((value, which) => `${formatBytes(value)} ${series[which][0]}`).join(", ")}`,
    open: run > 1 ? () => zoom(around(start, Math.max(run, MOST_BARS / 2), first, stop)) : null,
  }));
  const axis = caption(plot.x + plot.w / 2, floor + 29, "rank", "middle", { class: "pk-axis" });
  const hint = run > 1 ? `Each bar is the busiest of ${formatNumber(run)} ranks. Click to zoom.` : "";
  return walkable("Bytes by rank", width, [grid, drawn, ticks, axis], cells, cells.length, hint);
}

function around(start, span, first, stop) {
  const low = clamp(start, first, Math.max(stop - span, first));
  return [low, Math.min(low + span, stop)];
}

/** Bytes from saving ranks, down, to loading ranks, across. `bins` are a (first, stop, step) for each. */
export function trafficMatrix({ bytes, bins }, width, zoom) {
  const [rows, columns] = [bytes.length, bytes[0].length];
  const x = textWidth(`${bins[0][1]}`, 10) + 26;
  const plot = { x, y: 2, w: width - x - 4, h: CHART_HEIGHT - 40 };
  const [w, h] = [plot.w / columns, plot.h / rows];
  const largest = Math.max(1, ...bytes.flat());
  const firstOf = (axis, place) => bins[axis][0] + place * bins[axis][2];
  const binned = bins.some(([, , step]) => step > 1);
  const valuesFit = h >= 15 && w >= textWidth("99.9 MB", 10) + 4;

  const cells = bytes.flatMap((line, row) =>
    line.map((value, column) => {
      const starts = [firstOf(0, row), firstOf(1, column)];
      const [from, to] = starts.map((start, axis) =>
        nameRun(start, Math.min(start + bins[axis][2], bins[axis][1])),
      );
      const closer = ([first, stop, step], axis) =>
        around(starts[axis] - step, Math.max(step * 4, 16), first, stop);
      const place = { x: plot.x + column * w, y: plot.y + row * h, w, h };
      return {
        place,
        value,
        text: `From ${from} to ${to}: ${formatBytes(value)}`,
        open: binned ? () => zoom(bins.map(closer)) : null,
      };
    }),
  );
  const heat = ({ place, value }) => {
    const share = value / largest;
    const label =
      valuesFit &&
      caption(place.x + w / 2, place.y + h / 2, formatBytes(value), "middle", {
        class: share > 0.6 ? "pk-hot" : "pk-cool",
      });
    return [
      rectangle(inset(place, Math.min(w, h) > 12 ? 1 : 0.3), {
        class: "pk-heat",
        rx: Math.min(3, w / 5, h / 5),
        "fill-opacity": 0.14 + 0.86 * share,
      }),
      label,
    ];
  };
  const drawing = [
    rectangle(plot, { class: "pk-track", rx: 4, opacity: 0.4 }),
    cells.filter((cell) => cell.value).map(heat),
    everyNth(count(rows), h, 15).map((row) =>
      caption(plot.x - 6, Math.max(plot.y + (row + 0.5) * h, 7), `${firstOf(0, row)}`, "end"),
    ),
    everyNth(count(columns), w, textWidth(`${bins[1][1]}`, 10) + 8).map((column) =>
      caption(plot.x + (column + 0.5) * w, plot.y + plot.h + 12, `${firstOf(1, column)}`, "middle"),
    ),
    caption(plot.x + plot.w / 2, plot.y + plot.h + 29, "loading rank", "middle", { class: "pk-axis" }),
    caption(0, 0, "saving rank", "middle", {
      class: "pk-axis",
      transform: `translate(7 ${plot.y + plot.h / 2}) rotate(-90)`,
    }),
  ];
  return walkable(
    "Traffic",
    width,
    drawing,
    cells,
    columns,
    `The strongest cell is ${formatBytes(largest)}.${binned ? " Click to zoom." : ""}`,
  );
}

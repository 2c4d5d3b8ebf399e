// The timeline tab: what the ranks do during one step, and where the step's time goes.

import { button, clamp, fill, html, keys, pointIn, svg } from "./dom.js";
import { colourKey, formatSeconds, formatShare } from "./format.js";
import { caption, roundSteps, shortened, textWidth } from "./labels.js";
import { notesOf } from "./memory_view.js";
import { atLeast, pathsByColour, rectangle } from "./tiles.js";

const CLOSEST = 4096; // The most that the step can be magnified.
const THINNEST = 0.4; // In pixels, so that the shortest collective leaves a trace.

export function createTimelineView() {
  const element = html("div", { class: "pk-timeline" });

  function show(answer) {
    const { figures, parts, kinds, notes } = answer;
    const { seconds } = figures;
    const share = ([name, length, colour]) =>
      html("i", { title: name, style: `flex:${length / seconds} 0 0;background:${colour}` });
    const part = ([name, length, colour]) =>
      colourKey(`${name} ${formatSeconds(length)} (${formatShare(length / seconds)})`, colour);
    const { chart, readout, controls } = laneChart(answer, element.clientWidth);
    fill(
      element,
      html("div", { class: "pk-heading" }, html("strong", null, `Where ${formatSeconds(seconds)} go`), parts.map(part)),
      html("div", { class: "pk-shares" }, parts.map(share)),
      html(
        "div",
        { class: "pk-heading pk-lanes" },
        html("strong", null, "One step"),
        kinds.map(([name, colour]) => colourKey(name, colour)),
        html("span", { class: "pk-spacer" }),
        controls,
      ),
      chart,
      readout,
      notesOf(notes),
    );
  }

  return { element, show };
}

/** A row for each lane. A span is [start, end, kind, label, the short text that is written in it]. */
function laneChart({ seconds, kinds, lanes }, width) {
  const row = clamp(340 / lanes.length, 13, 34);
  const gutter = Math.min(Math.max(...lanes.map(({ name }) => textWidth(name, 10))) + 10, width / 3);
  const plot = { x: gutter, y: 2, w: width - gutter - 2, h: row * lanes.length };
  const hint = "Point at a bar, or use the arrow keys. + and − zoom, and dragging pans.";
  const readout = html("div", { class: "pk-readout", "aria-live": "polite" }, hint);
  const [drawing, cursor] = [svg("g"), svg("g")];
  let [first, length] = [0, seconds];
  let [current, grabbed] = [null, null];

  const across = (time) => plot.x + (clamp(time - first, 0, length) / length) * plot.w;
  const timeAt = (event) => first + ((pointIn(chart, event).x - plot.x) / plot.w) * length;
  const placeOf = (lane, [start, end]) => {
    const w = across(end) - across(start);
    const shown = Math.max(w - clamp((w - 1) / 8, 0, 0.7), THINNEST);
    return { x: across(start), y: plot.y + (lane + 0.1) * row, w: shown, h: row * 0.8 };
  };

  function look(newFirst, newLength) {
    length = clamp(newLength, seconds / CLOSEST, seconds);
    first = clamp(newFirst, 0, seconds - length);
    const bars = lanes.flatMap(({ spans }, lane) =>
      spans
        .filter(([start, end]) => end > first && start < first + length)
        .map((span) => ({ span, place: placeOf(lane, span) })),
    );
    const longest = bars.reduce((most, { span }) => Math.max(most, span[4].length), 0);
    const label = ({ span: [, , , , text], place: { x, y, w, h } }) =>
      text && textWidth(text.padStart(longest, "0"), 9.5) + 2 < w && svg("text", { x: x + w / 2, y: y + h / 2, "font-size": 9.5 }, text);
    const ticks = roundSteps(first, first + length, Math.max(2, plot.w / 100));
    // Close up, times differ only in their later digits.
    const tickName = (time, place) => (place && first ? `+${formatSeconds(time - ticks[0])}` : formatSeconds(time));
    fill(
      drawing,
      lanes.map(({ name }, lane) => [
        rectangle(placeOf(lane, [0, seconds]), { class: "pk-lane" }),
        caption(0, plot.y + (lane + 0.5) * row, shortened(name, 10, gutter - 6)),
      ]),
      pathsByColour(bars, (bar) => kinds[bar.span[2]][1], (bar) => bar.place),
      svg("g", { class: "pk-label" }, bars.map(label)),
      ticks.map((time, place) => [
        svg("path", { class: "pk-rule", d: `M${across(time)} ${plot.y + plot.h}v4` }),
        across(time) + textWidth(tickName(time, place), 10) / 2 < width &&
          caption(across(time), plot.y + plot.h + 13, tickName(time, place), "middle"),
      ]),
    );
    point(current);
  }

  function point(at) {
    current = at && lanes[at.lane]?.spans[at.span] ? at : null;
    if (!current) return [fill(cursor), fill(readout, hint)];
    const { name, spans } = lanes[at.lane];
    const [start, end, , label] = spans[at.span];
    const isInView = end > first && start < first + length;
    fill(cursor, isInView && rectangle(atLeast(placeOf(at.lane, [start, end]), 3), { class: "pk-ring", rx: 2 }));
    fill(readout, `${name}: ${label}, ${formatSeconds(end - start)} from ${formatSeconds(start)}`);
  }

  function spanNear(lane, time) {
    return Math.max(lanes[lane].spans.findLastIndex(([start]) => start <= time), 0);
  }

  function step(down, along) {
    const lane = current ? clamp(current.lane + down, 0, lanes.length - 1) : 0;
    const { spans } = lanes[lane];
    if (!spans.length) return;
    const from = current ? lanes[current.lane].spans[current.span][0] : first;
    const span = along && current ? clamp(current.span + along, 0, spans.length - 1) : spanNear(lane, from);
    const [start, end] = spans[span];
    current = { lane, span };
    look(end <= first || start >= first + length ? start - length / 2 : first, length);
  }

  function zoom(factor, anchor) {
    const pointed = current && lanes[current.lane].spans[current.span][0];
    const time = anchor ?? pointed ?? first + length / 2;
    const next = clamp(length / factor, seconds / CLOSEST, seconds);
    look(time - ((time - first) * next) / length, next);
  }

  function follow(event) {
    const [time, lane] = [timeAt(event), Math.floor((pointIn(chart, event).y - plot.y) / row)];
    if (grabbed !== null && event.buttons) return look(first + grabbed - time, length);
    const span = lanes[lane]?.spans.findLastIndex(([start, end]) => start <= time && time <= end);
    point({ lane, span });
  }

  function onwheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(2 ** (-event.deltaY / 200), timeAt(event));
  }

  const fit = () => look(0, seconds);
  const chart = svg(
    "svg",
    {
      width,
      height: plot.h + 24,
      tabindex: 0,
      role: "group",
      "aria-label": "One step",
      onkeydown: keys({
        ArrowLeft: () => step(0, -1),
        ArrowRight: () => step(0, 1),
        ArrowUp: () => step(-1, 0),
        ArrowDown: () => step(1, 0),
        "+": () => zoom(2),
        "=": () => zoom(2),
        "-": () => zoom(0.5),
        0: fit,
        Escape: () => point(null),
      }),
      onpointerdown: (event) => (grabbed = timeAt(event)),
      onpointerup: () => (grabbed = null),
      onpointermove: follow,
      onpointerleave: () => {
        grabbed = null;
        point(null);
      },
      onwheel,
    },
    drawing,
    cursor,
  );
  const controls = html(
    "span",
    { class: "pk-joined" },
    button("−", () => zoom(0.5), { "aria-label": "Zoom out" }),
    button("+", () => zoom(2), { "aria-label": "Zoom in" }),
    button("Fit", fit),
  );
  fit();
  return { chart, readout, controls };
}

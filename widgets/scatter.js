// Memory against speed: a point for each plan, and the memory limit as a line.

import { count, fill, html, keys, pointIn, svg } from "./dom.js";
import { formatBytes, formatCount, formatRate, formatSeconds } from "./format.js";
import { caption, roundSteps, textWidth } from "./labels.js";
import { rectangle } from "./tiles.js";

const SCATTER_HEIGHT = 290;
const REACH = 16; // How near the pointer must be to a point, in pixels.
const GRAIN = 6;
const LINEAR_UP_TO = 4; // Memory gets a log scale once the largest peak and the limit differ by this factor.

export function createScatter(choose) {
  let overview = null;
  let points = []; // { plan, x, y } for each plan that has figures and matches the list's filter.
  let drawn = []; // Those that no other covers.
  let [matching, chosen, width] = [null, null, 0];

  const key = html("div", { class: "pk-heading" });
  const readout = html("div", { class: "pk-readout" });
  const [drawing, dots, names, ring, hoverRing] = count(5).map(() => svg("g"));
  const move = (axis, sign) => () => {
    const from = points.filter(({ plan }) => plan.number === chosen);
    const order = [...new Set([...drawn, ...from])].sort(
      (one, other) => sign * (one[axis] - other[axis] || one.plan.number - other.plan.number),
    );
    const next = order[order.findIndex(({ plan }) => plan.number === chosen) + 1];
    if (next) choose(next.plan.number);
  };
  const chart = svg(
    "svg",
    {
      class: "pk-scatter",
      height: SCATTER_HEIGHT,
      tabindex: 0,
      role: "group",
      "aria-label": "Memory against speed",
      onkeydown: keys({
        ArrowRight: move("x", 1),
        ArrowLeft: move("x", -1),
        ArrowDown: move("y", 1),
        ArrowUp: move("y", -1),
        Home: () => choose(0),
      }),
      onpointermove: (event) => hover(nearest(event)),
      onpointerleave: () => hover(null),
      onclick: (event) => nearest(event) && choose(nearest(event).plan.number),
    },
    drawing,
    dots,
    names,
    hoverRing,
    ring,
  );
  const room = html("div", { class: "pk-plot" }, chart);
  const element = html("section", { class: "pk-main pk-overview" }, key, room, readout);
  const ringOn = ({ x, y }) => svg("circle", { class: "pk-ring", cx: x, cy: y, r: 8.5 });

  function nearest(event) {
    const at = pointIn(chart, event);
    const distance = ({ x, y }) => Math.hypot(x - at.x, y - at.y);
    const near = drawn.filter((point) => distance(point) <= REACH);
    return near.reduce((best, point) => (distance(point) < distance(best) ? point : best), near[0]);
  }

  function hover(point) {
    const unplotted = (matching ?? overview.plans).length - points.length;
    const others = unplotted ? ` The list also has ${formatCount(unplotted, "plan")} without figures.` : "";
    const hint = `Click a plan${matching ? "" : ", or filter the list to zoom in"}.${others}`;
    fill(hoverRing, point && ringOn(point));
    fill(readout, point ? planLine(point.plan) : hint);
    chart.style.cursor = point ? "pointer" : "";
  }

  function draw() {
    const { limit, limitName } = overview;
    const plans = (matching ?? overview.plans).filter((plan) => plan.peak !== null && plan.speed !== null);
    const plot = { x: 68, y: 10, w: width - 90, h: SCATTER_HEIGHT - 48 };
    const isZoomed = matching !== null && plans.length > 0;
    const memory = memoryScale(plans.map((plan) => plan.peak), limit, plot, isZoomed);
    const [slowest, fastest] = rangeOf(plans.map((plan) => plan.speed), isZoomed);
    const across = (speed) => plot.x + ((speed - slowest) / (fastest - slowest)) * plot.w;
    const [floor, line] = [plot.y + plot.h, memory.level(limit)];
    points = plans.map((plan) => ({ plan, x: across(plan.speed), y: memory.level(plan.peak) }));
    const best = points.find(({ plan }) => plan.verdict === "best");
    const star = best && caption(best.x + 12, best.y, "best", "start", { class: "pk-best" });
    const isRoomy = line - plot.y > 14;
    chart.setAttribute("width", width);
    fill(
      drawing,
      rectangle({ ...plot, h: line - plot.y }, { class: "pk-too-much" }),
      memory.ticks.map((bytes) => [
        svg("path", { class: "pk-rule", d: `M${plot.x} ${Math.round(memory.level(bytes)) + 0.5}h${plot.w}` }),
        caption(plot.x - 6, memory.level(bytes), formatBytes(bytes), "end"),
      ]),
      roundSteps(slowest, fastest, Math.max(2, plot.w / 90)).map((speed) => [
        svg("path", { class: "pk-rule", d: `M${Math.round(across(speed)) + 0.5} ${floor}v4` }),
        caption(across(speed), floor + 13, formatRate(speed), "middle"),
      ]),
      svg("path", { class: "pk-limit", d: `M${plot.x} ${line}h${plot.w}` }),
      caption(plot.x + plot.w / 2, floor + 30, "tokens a second", "middle", { class: "pk-axis" }),
      caption(0, 0, memory.name, "middle", {
        class: "pk-axis",
        transform: `translate(7 ${plot.y + plot.h / 2}) rotate(-90)`,
      }),
    );
    fill(
      names,
      caption(plot.x + 6, line + (isRoomy ? -9 : 10), limitName, "start", { class: "pk-limit-name" }),
      best && best.x + 12 + textWidth("best", 11, 650) < width && star,
    );
    const entry = (look, name, has) => plans.some(has) && html("span", { class: `pk-key pk-dot ${look}` }, name);
    fill(
      key,
      html("strong", null, "Memory against speed"),
      html("span", { class: "pk-spacer" }),
      entry("pk-fits", "fits", (plan) => plan.fits && plan.exact),
      entry("pk-over", "does not fit", (plan) => !plan.fits),
      entry("pk-bound", "a bound, with no dry run", (plan) => !plan.exact),
    );
    drawDots();
    drawRing();
    hover(null);
  }

  function drawDots() {
    const dot = ({ plan, x, y }) => {
      const look = `pk-point ${plan.fits ? "pk-fits" : "pk-over"}${plan.exact ? "" : " pk-bound"}`;
      return svg("circle", { class: look, cx: x, cy: y, r: plan.exact ? 4.5 : 2.6, "data-plan": plan.number });
    };
    drawn = thinned(points);
    // Dry-run plans go on top, and among them the better ones.
    const order = drawn.toReversed().sort((one, other) => one.plan.exact - other.plan.exact);
    fill(dots, order.map(dot));
  }

  function drawRing() {
    fill(ring, points.filter(({ plan }) => plan.number === chosen).map(ringOn));
  }

  function redraw() {
    width = room.clientWidth;
    if (width) draw();
  }

  function mark(number) {
    chosen = number;
    if (room.clientWidth !== width) redraw();
    drawRing();
  }

  function narrowTo(plans) {
    matching = plans;
    redraw();
  }

  return { element, show: (given) => (overview = given), mark, narrowTo, redraw };
}

/** The ends of a linear axis. Zoomed, it need not start at 0, but its ticks still differ in three digits. */
function rangeOf(values, isZoomed) {
  const most = values.reduce((one, other) => Math.max(one, other), 0) || 1;
  const least = isZoomed ? values.reduce((one, other) => Math.min(one, other), most) : 0;
  const margin = Math.max((most - least) * 0.1, (most * 0.1 - (most - least)) / 2);
  return [Math.max(least - margin, 0), most + margin];
}

/** Every dry-run plan, and of the others that would cover each other the first. */
function thinned(points) {
  const taken = new Set();
  return points.filter(({ plan, x, y }) => {
    const cell = `${Math.round(x / GRAIN)} ${Math.round(y / GRAIN)}`;
    return plan.exact || (!taken.has(cell) && taken.add(cell));
  });
}

function planLine({ mesh, options, peak, seconds, exact }) {
  const about = exact ? "" : "at least ";
  return `${[mesh, options].filter(Boolean).join(", ")}: ${about}${formatBytes(peak)} and ${formatSeconds(seconds)} a step`;
}

/** Where a number of bytes lies in the plot. The limit is always in view. */
function memoryScale(peaks, limit, plot, isZoomed) {
  const largest = peaks.reduce((one, other) => Math.max(one, other), 1);
  const least = Math.max(peaks.reduce((one, other) => Math.min(one, other), limit || largest), 1);
  const most = Math.max(largest, limit);
  const place = (share) => plot.y + plot.h * (1 - share);
  if (most < limit * LINEAR_UP_TO && largest > limit / LINEAR_UP_TO) {
    const [bottom, top] = rangeOf([least, limit, most], isZoomed);
    const level = (bytes) => place((bytes - bottom) / (top - bottom));
    return { name: "peak memory of a rank", level, ticks: roundSteps(bottom, top, 6) };
  }
  const margin = Math.max(Math.log10(most / least) * 0.08, 0.16);
  const [low, high] = [Math.log10(least) - margin, Math.log10(most) + margin];
  const factors = high - low < 3.5 ? [1, 2, 5] : [1];
  const ticks = count(Math.ceil(high) - Math.floor(low) + 1)
    .flatMap((step) => factors.map((factor) => factor * 10 ** (Math.floor(low) + step)))
    .filter((bytes) => Math.log10(bytes) >= low && Math.log10(bytes) <= high);
  const level = (bytes) => place((Math.max(Math.log10(bytes), low) - low) / (high - low));
  return { name: "peak memory of a rank (log scale)", level, ticks };
}

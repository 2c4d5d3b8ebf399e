// Text in drawings. It is measured before it is placed, so that it fits and never overlaps.

import { count, powerOfTwo, svg } from "./dom.js";

// Keep in step with .pk-explorer svg text in drawing.css.
const FAMILY = 'Inter, system-ui, -apple-system, "Segoe UI", sans-serif';
const RULER = document.createElement("canvas").getContext("2d");
const WIDTHS = new Map();

export function textWidth(text, size, weight = 400) {
  // Drawings use digits of one width, so one measurement serves all numbers of a length.
  const key = `${weight} ${text.replace(/\d/g, "0")}`;
  if (!WIDTHS.has(key)) {
    RULER.font = `${weight} 12px ${FAMILY}`;
    WIDTHS.set(key, (RULER.measureText(key.slice(4)).width / 12) * 1.04);
  }
  return WIDTHS.get(key) * size;
}

export function caption(x, y, text, anchor = "start", attributes = {}) {
  return svg("text", { x, y, class: "pk-tick", "text-anchor": anchor, ...attributes }, text);
}

export function shortened(text, size, room) {
  let keep = Math.min(text.length, 80);
  const cut = () => (keep === text.length ? text : `${text.slice(0, keep)}…`);
  while (keep > 0 && textWidth(cut(), size) > room) keep--;
  return cut();
}

export function touches(one, other) {
  return (
    one.x < other.x + other.w &&
    other.x < one.x + one.w &&
    one.y < other.y + other.h &&
    other.y < one.y + one.h
  );
}

/** The longest of `names` that fits a rectangle, over `note` if that fits too, or null. */
export function labelFor({ x, y, w, h }, names, note, onPill = false) {
  const room = w - (onPill ? 12 : 5);
  for (const size of [12, 10.5, 9]) {
    const name =
      size * 1.2 + (onPill ? 4 : 0) <= h && names.find((text) => textWidth(text, size, 600) <= room);
    if (!name || (onPill && size > 11) || (size > 9 && name.startsWith("×"))) continue;
    const twoLines = Boolean(note) && h >= 36 && textWidth(note, 10.5) <= room;
    const width =
      Math.max(textWidth(name, size, 600), twoLines ? textWidth(note, 10.5) : 0) + (onPill ? 8 : 0);
    const height = twoLines ? 30 : size * 1.2 + (onPill ? 2 : 0);
    const [middle, centre] = [x + w / 2, y + h / 2];
    const place = { x: middle - width / 2, y: centre - height / 2, w: width, h: height };
    const element = svg(
      "g",
      { class: onPill ? "pk-label pk-on-pill" : "pk-label" },
      onPill && svg("rect", { x: place.x, y: place.y, width, height, rx: height / 2 }),
      svg(
        "text",
        { x: middle, y: centre - (twoLines ? 7.5 : 0), "font-size": size, "font-weight": 600 },
        name,
      ),
      twoLines && svg("text", { x: middle, y: centre + 7.5, "font-size": 10.5, opacity: 0.8 }, note),
    );
    return { place, element };
  }
  return null;
}

/** Those of the ascending ticks ({ at, extent }) that leave each other room. The two ends come first. */
export function spacedTicks(ticks) {
  const apart = (one, other) => other.at - one.at >= (one.extent + other.extent) / 2;
  const kept = ticks.slice(0, 1);
  for (const tick of ticks.slice(1)) {
    if (apart(kept.at(-1), tick) && (tick === ticks.at(-1) || apart(tick, ticks.at(-1)))) kept.push(tick);
  }
  return kept;
}

/** Round values from `low` to `high`, about `most` of them at most. */
export function roundSteps(low, high, most) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= most * 1.001);
  const first = Math.ceil(low / step);
  return count(Math.floor(high / step) - first + 1).map((place) => (first + place) * step);
}

/** Every n-th of evenly spaced places, where n is the power of two that keeps labels of `extent` apart. */
export function everyNth(places, pitch, extent) {
  const stride = powerOfTwo(extent / pitch);
  return places.filter((_, place) => place % stride === 0);
}

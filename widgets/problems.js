// The problems tab: why a plan will not load.

import { button, html } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";

const MOST_PROBLEMS = 500;

export function problemList(problems, tensors, openTensor) {
  const row = ({ kind, name, detail }) =>
    html(
      "li",
      null,
      html("span", { class: "pk-badge pk-bad" }, kind),
      html(
        "div",
        null,
        button(name, () => openTensor(name), { class: "pk-link", disabled: !tensors.has(name) }),
        html("div", { class: "pk-muted" }, detail),
      ),
    );
  const hidden = problems.length - MOST_PROBLEMS;
  return html(
    "div",
    { class: "pk-problems" },
    html(
      "div",
      { class: "pk-heading" },
      html("strong", null, "It will not load"),
      `${formatCount(problems.length, "problem")}. Tensors with a problem are not read.`,
    ),
    html("ul", null, problems.slice(0, MOST_PROBLEMS).map(row)),
    hidden > 0 &&
      html("p", { class: "pk-muted" }, `… and ${formatNumber(hidden)} more, which the tree marks.`),
  );
}

// The plans of a search in their order, with a search box.

import { button, clamp, fill, html, keys, select } from "./dom.js";
import { formatBytes, formatCount, formatSeconds } from "./format.js";

const PLANS_A_PAGE = 200;
const PLAN_KINDS = { "all plans": () => true, "dry-run": (plan) => plan.exact, "that fit": (plan) => plan.fits && plan.exact };
const VERDICT_LOOKS = { best: "pk-good", "too large": "pk-bad", refused: "pk-bad" };

export function verdictOf({ verdict }) {
  return html("span", { class: `pk-badge ${VERDICT_LOOKS[verdict] ?? ""}` }, verdict);
}

/** `onFilter` hears of the plans that match, or null if all do. */
export function createPlanList(choose, onFilter) {
  let [plans, matching, rows] = [[], [], new Map()];
  let [kind, marked] = ["all plans", null];
  let [start, stop] = [0, 0]; // Of tens of thousands of plans, only these have a row.

  const search = html("input", {
    type: "search",
    placeholder: "Search, as tp=2",
    "aria-label": "Search plans",
    oninput: filter,
  });
  const kinds = Object.keys(PLAN_KINDS).map((name) => [name, name]);
  const only = select("Which plans", kinds, kind, (value) => {
    kind = value;
    filter();
  });
  const goTo = (place) => {
    const plan = matching[clamp(place, 0, matching.length - 1)];
    if (!plan) return;
    choose(plan.number);
    rows.get(plan.number).focus();
  };
  const placeOf = (row) => matching.findIndex((plan) => rows.get(plan.number) === row);
  const step = (by) => (event) => goTo(placeOf(event.target) + by);
  const onkeydown = keys({
    ArrowDown: step(1),
    ArrowUp: step(-1),
    PageDown: step(10),
    PageUp: step(-10),
    Home: () => goTo(0),
    End: () => goTo(Infinity),
    Enter: (event) => event.target.click(),
    " ": (event) => event.target.click(),
  });
  const list = html("div", { class: "pk-tree", role: "listbox", "aria-label": "Plans", onkeydown });
  const element = html("nav", { class: "pk-side" }, html("div", { class: "pk-search" }, search, only), list);

  function filter() {
    const words = search.value.toLowerCase().split(/[\s,×]+/).filter(Boolean);
    matching = plans.filter((plan) => PLAN_KINDS[kind](plan) && words.every((word) => mentions(plan, word)));
    onFilter(matching.length < plans.length ? matching : null);
    draw(0, PLANS_A_PAGE);
    list.scrollTop = 0;
  }

  function draw(from, to) {
    [start, stop] = [Math.max(from, 0), to];
    rows = new Map(matching.slice(start, stop).map((plan) => [plan.number, planRow(plan, choose)]));
    const none = `None of the ${formatCount(plans.length, "plan")} matches.`;
    fill(
      list,
      start > 0 && button("Show earlier", () => draw(start - PLANS_A_PAGE, stop)),
      [...rows.values()],
      matching.length > stop && button("Show more", () => draw(start, stop + PLANS_A_PAGE)),
      !rows.size && html("p", { class: "pk-muted" }, none),
    );
    paint();
  }

  function paint() {
    const first = rows.get(marked) ?? rows.values().next().value;
    for (const [number, row] of rows) {
      row.setAttribute("aria-selected", `${number === marked}`);
      row.tabIndex = row === first ? 0 : -1;
    }
  }

  function mark(number) {
    const place = matching.findIndex((plan) => plan.number === number);
    if (place >= 0 && !rows.has(number)) draw(place - PLANS_A_PAGE / 2, place + PLANS_A_PAGE / 2);
    marked = number;
    paint();
    const row = rows.get(number);
    const below = row && row.offsetTop + row.offsetHeight - list.clientHeight;
    if (row) list.scrollTop = clamp(list.scrollTop, below + 4, row.offsetTop - 4);
  }

  function show(newPlans) {
    plans = newPlans;
    filter();
  }

  const update = (plan) => rows.get(plan.number)?.replaceChildren(...planRow(plan, choose).childNodes);

  return { element, show, mark, update };
}

/** A word must start one of the plan's, so that pp=2 does not find tp=2; a number must be whole. */
function mentions(plan, word) {
  plan.words ??= ` ${plan.mesh} ${plan.options} ${plan.verdict} `.toLowerCase().replaceAll(",", "");
  return plan.words.includes(/\d$/.test(word) ? ` ${word} ` : ` ${word}`);
}

function planRow(plan, choose) {
  const about = plan.exact ? "" : "≥ ";
  const figure = (value, format) => value !== null && html("span", { class: "pk-row-bytes" }, about + format(value));
  return html(
    "div",
    { class: "pk-row pk-plan-row", role: "option", onclick: () => choose(plan.number) },
    html("span", { class: "pk-row-number" }, `${plan.number}`),
    html(
      "div",
      { class: "pk-row-line" },
      html("span", { class: "pk-row-name", title: plan.mesh }, plan.mesh),
      figure(plan.seconds, formatSeconds),
    ),
    html(
      "div",
      { class: "pk-row-line" },
      plan.verdict !== "slower" && verdictOf(plan),
      html("span", { class: "pk-row-traits", title: plan.options }, plan.options),
      figure(plan.peak, formatBytes),
    ),
  );
}

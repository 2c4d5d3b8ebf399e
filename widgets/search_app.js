// The explorer of a search: every plan as a row and as a point, and the details of the selected one.

import { codeView } from "./code.js";
import { fill, html } from "./dom.js";
import { formatBytes, formatRate, formatSeconds, usePalette } from "./format.js";
import { createPane, createTabs, explorerOf, headerOf, noticeOf } from "./frame.js";
import { createLayouts } from "./layouts_view.js";
import { createMemoryView } from "./memory_view.js";
import { createPlanList, verdictOf } from "./plan_list.js";
import { createScatter } from "./scatter.js";
import { createStatus } from "./status.js";
import { createTimelineView } from "./timeline_view.js";

const QUESTIONS = { Memory: "memory", Timeline: "timeline", Layouts: "layouts", Code: "code" };
const PAUSE_MS = 200;
const WORKING = "Working this plan out. If the kernel is busy running a cell, that starts when the cell ends.";

/** `host.report` hears of the number of each plan that the user selects. */
export function createSearchApp(host) {
  let search = null; // { ask, overview }
  let selection = null;
  let tab = "Memory";

  const header = html("header", { class: "pk-header" });
  const advice = html("div", { class: "pk-advice", hidden: true });
  const status = createStatus();
  const scatter = createScatter(choose);
  const list = createPlanList(choose, scatter.narrowTo);
  const summary = html("div", { class: "pk-chosen", "aria-live": "polite" });
  const tabs = createTabs((name) => {
    tab = name;
    draw();
  });
  const pane = createPane(() => search && draw());
  const views = { Memory: createMemoryView(), Timeline: createTimelineView(), Layouts: createLayouts() };
  const element = explorerOf(
    header,
    advice,
    html("div", { class: "pk-body pk-plans" }, list.element, scatter.element),
    summary,
    html(
      "div",
      { class: "pk-main pk-plan" },
      html("div", { class: "pk-bar" }, tabs.element),
      status.element,
      pane.element,
    ),
  );

  function choose(number) {
    if (number === selection) return;
    selection = number;
    draw();
    host.report(number);
  }

  function draw() {
    const { ask, overview } = search;
    const plan = overview.plans[selection];
    const question = [QUESTIONS[tab], selection];
    list.mark(selection);
    scatter.mark(selection);
    fill(summary, factsOfPlan(plan));
    tabs.show(Object.keys(QUESTIONS), tab);

    // An answer may cost a dry run, so the plans that the arrow keys only pass are not asked about.
    async function askOnceSettled(isLatest) {
      if (plan.verdict === "refused") return null;
      if (!ask.knows(...question)) await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
      return isLatest() && ask(...question);
    }

    async function drawAnswer(answer) {
      if (plan.verdict === "refused") return pane.put(html("p", { class: "pk-muted" }, "This plan cannot be built."));
      if (tab === "Code") return pane.put(codeView(answer));
      if (!plan.exact && answer.figures) replaceBounds(plan, answer.figures);
      pane.put(views[tab].element);
      await views[tab].show(answer, ask);
    }

    pane.show(askOnceSettled, drawAnswer, WORKING);
  }

  /** A plan that the search passed over has now had its dry run, so its point moves to its true place. */
  function replaceBounds(plan, figures) {
    Object.assign(plan, figures, { exact: true, speed: search.overview.tokens / figures.seconds });
    scatter.redraw();
    list.update(plan);
    fill(summary, factsOfPlan(plan));
  }

  async function open(ask, chosen) {
    selection = chosen;
    const overview = await status.awaiting(ask)("overview").catch((error) => error);
    if (overview instanceof Error) return pane.put(noticeOf(overview));
    usePalette(overview.palette);
    overview.plans ??= plansOf(overview);
    search = { ask, overview };
    fill(header, headerOf(overview));
    const lines = overview.advice.map((line) => html("p", { class: "pk-notice" }, line));
    fill(advice, lines).hidden = !lines.length;
    scatter.show(overview);
    list.show(overview.plans);
    draw();
  }

  function follow(chosen) {
    if (chosen === selection) return;
    selection = chosen;
    if (search) draw();
  }

  return { element, open, follow, loseKernel: status.loseKernel, close: pane.close };
}

function plansOf({ columns, tokens }) {
  const entries = Object.entries(columns);
  return columns.mesh.map((_, number) => {
    const plan = Object.fromEntries(entries.map(([name, values]) => [name, values[number]]));
    return { ...plan, number, speed: plan.seconds ? tokens / plan.seconds : null };
  });
}

function factsOfPlan(plan) {
  const facts = [
    [plan.peak, "≥ ", formatBytes, "at the peak"],
    [plan.seconds, "≥ ", formatSeconds, "a step"],
    [plan.speed, "≤ ", formatRate, "tokens a second"],
  ].filter(([value]) => value !== null);
  const fact = ([value, bound, format, what]) =>
    html("div", null, html("strong", null, !plan.exact && bound, format(value)), html("span", null, what));
  return [
    html(
      "div",
      { class: "pk-heading" },
      html("strong", { class: "pk-name" }, plan.mesh),
      html("span", null, plan.options),
      verdictOf(plan),
      html("p", { class: "pk-reason" }, plan.reason),
    ),
    html("div", { class: "pk-facts" }, facts.map(fact)),
  ];
}

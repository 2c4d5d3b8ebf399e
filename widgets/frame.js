// What every explorer has: a header, tabs, and a pane that shows the latest answer.

import { button, fill, html, keys, svg } from "./dom.js";
import { rankColour } from "./format.js";
import { ifSlow, waitingLine } from "./status.js";

export function explorerOf(...parts) {
  return html("div", { class: "pk-explorer", onkeydown: keepPlainKeys }, parts);
}

/** JupyterLab would take "d d" on anything in focus for "delete this cell". Chords such as Ctrl+S get through. */
function keepPlainKeys(event) {
  const isChord = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  if (!isChord) event.stopPropagation();
}

export function noticeOf(error) {
  return html("p", { class: "pk-notice", role: "alert" }, error.message);
}

export function headerOf({ title, meshes, facts }) {
  const tiles = [
    [0, 0, 13, 9],
    [15, 0, 9, 15],
    [0, 11, 13, 13],
    [15, 17, 9, 7],
  ];
  const tile = ([x, y, width, height], rank) =>
    svg("rect", { x, y, width, height, rx: 2.5, fill: rankColour(rank) });
  const mesh = (name, place) => [
    place > 0 && html("span", { class: "pk-muted" }, "→"),
    html("span", { class: "pk-mesh-name" }, name),
  ];
  const fact = ([value, what]) => html("div", null, html("strong", null, value), html("span", null, what));
  return [
    svg("svg", { width: 24, height: 24, "aria-hidden": "true" }, tiles.map(tile)),
    html("strong", null, title),
    html("div", { class: "pk-meshes" }, meshes.map(mesh)),
    html("div", { class: "pk-facts" }, facts.map(fact)),
  ];
}

/** `choose` hears of the tab that the user picks, and is to call `show` before it returns. */
export function createTabs(choose) {
  let [names, current] = [[], null];
  const step = (by) => () => pick(names.at((names.indexOf(current) + by) % names.length));
  const onkeydown = keys({ ArrowLeft: step(-1), ArrowRight: step(1) });
  const element = html("div", { class: "pk-tabs", role: "tablist", onkeydown });

  function pick(name) {
    choose(name);
    element.querySelector("[aria-selected=true]").focus();
  }

  function show(newNames, chosen, badges = {}) {
    [names, current] = [newNames, chosen];
    const tabButton = (name) =>
      button([name, badges[name] && html("span", { class: "pk-count" }, badges[name])], () => pick(name), {
        class: "pk-tab",
        role: "tab",
        "aria-selected": `${name === current}`,
        tabindex: name === current ? 0 : -1,
      });
    fill(element, names.map(tabButton));
  }

  return { element, show };
}

/** `onResize(wasHidden)` is to draw the pane again. */
export function createPane(onResize) {
  const element = html("div", { class: "pk-pane", role: "tabpanel" });
  let turn = 0; // Answers can overtake each other: only the latest turn may draw.
  let width = 0;
  const resizes = new ResizeObserver(() => {
    if (element.clientWidth === width) return;
    const wasHidden = !width;
    width = element.clientWidth;
    onResize(wasHidden);
  });
  resizes.observe(element);

  function put(content) {
    element.classList.toggle("pk-waiting", content.matches(".pk-status"));
    if (content.parentNode !== element) fill(element, content);
  }

  /** Waits for `ask(isLatest)`, and then calls `draw` with the answer. `why` explains a long wait. */
  async function show(ask, draw, why) {
    if (!width) return;
    const mine = ++turn;
    const isLatest = () => mine === turn;
    element.setAttribute("aria-busy", "true");
    try {
      // What the pane shows is no longer what was asked for, so it may not stay.
      const answer = await ifSlow(ask(isLatest), () => isLatest() && put(waitingLine(why)));
      // A notebook hides the cells that are out of sight. The pane is drawn when this one is back.
      if (!element.clientWidth) width = 0;
      if (isLatest() && width) await draw(answer);
    } catch (error) {
      if (isLatest()) put(noticeOf(error));
      // A plain Error is the kernel's answer. Any other kind is a fault here, and belongs in the console.
      if (error.name !== "Error") throw error;
    } finally {
      if (isLatest()) element.setAttribute("aria-busy", "false");
    }
  }

  return { element, put, show, close: () => resizes.disconnect() };
}

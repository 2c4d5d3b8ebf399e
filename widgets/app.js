// The explorer's frame: header, tree, tabs, and the selection that they share.

import { codeView } from "./code.js";
import { createCosts } from "./costs.js";
import { button, fill, html, keys, svg } from "./dom.js";
import { formatNumber, rankColour, usePalette } from "./format.js";
import { problemList } from "./problems.js";
import { createStatus, ifSlow, waitingLine } from "./status.js";
import { createTensorView } from "./tensor_view.js";
import { createTree } from "./tree.js";
import { createWhatIf } from "./what_if.js";

const AHEAD = { scenes: 24, ranks: 4096, afterMs: 200 };

/** `host.report` hears of the user's selections. `host.edit` asks for a new plan; offline it is null. */
export function createApp(host) {
  let plan = null; // { ask, overview, tensors }
  let selection = null;
  let tab = "Tensor";
  let turn = 0; // Answers can overtake each other: only the latest turn may draw.
  let opening = null;

  const header = html("header", { class: "pk-header" });
  const tabs = html("div", {
    class: "pk-tabs",
    role: "tablist",
    onkeydown: keys({ ArrowLeft: () => stepTab(-1), ArrowRight: () => stepTab(1) }),
  });
  const pane = html("div", { class: "pk-pane", role: "tabpanel" });
  const tree = createTree(openTensor);
  const status = createStatus();
  const whatIf = createWhatIf(host.edit && status.awaiting(host.edit));
  const tensorView = createTensorView((part) => choose({ ...selection, ...part }));
  const costs = createCosts(openTensor);
  const main = html(
    "div",
    { class: "pk-main" },
    html("div", { class: "pk-bar" }, tabs, whatIf.element),
    status.element,
    whatIf.message,
    pane,
  );
  const element = html(
    "div",
    { class: "pk-explorer", onkeydown: keepPlainKeys },
    header,
    html("div", { class: "pk-body" }, tree.element, main),
  );

  let width = 0;
  const resizes = new ResizeObserver(() => {
    if (main.clientWidth === width) return;
    const wasHidden = !width;
    width = main.clientWidth;
    if (plan && wasHidden) tree.mark(selection.tensor);
    if (plan) drawPane();
  });
  resizes.observe(main);

  function openTensor(tensor) {
    tab = "Tensor";
    choose({ tensor, side: null, rank: null, box: null });
  }

  function choose(chosen) {
    selection = chosen;
    draw();
    host.report(chosen);
  }

  function tabNames() {
    return [...(plan.overview.problems.length ? ["Problems"] : []), "Tensor", "Cost", "Code"];
  }

  function showTab(name) {
    tab = name;
    draw();
    tabs.querySelector("[aria-selected=true]").focus();
  }

  function stepTab(step) {
    const names = tabNames();
    showTab(names.at((names.indexOf(tab) + step) % names.length));
  }

  function draw() {
    const tabButton = (name) => {
      const badge =
        name === "Problems" &&
        html("span", { class: "pk-count" }, formatNumber(plan.overview.problems.length));
      const state = {
        class: "pk-tab",
        role: "tab",
        "aria-selected": `${name === tab}`,
        tabindex: name === tab ? 0 : -1,
      };
      return button([name, badge], () => showTab(name), state);
    };
    fill(tabs, tabNames().map(tabButton));
    tree.mark(selection.tensor);
    whatIf.showTensor(selection.tensor, plan.tensors.get(selection.tensor));
    drawPane();
  }

  async function drawPane() {
    if (!width) return;
    const mine = ++turn;
    const { overview, tensors } = plan;
    const ask = status.awaiting(plan.ask);
    const put = (content) => {
      pane.classList.toggle("pk-waiting", content.matches(".pk-status"));
      if (content.parentNode !== pane) fill(pane, content);
    };
    pane.setAttribute("aria-busy", "true");
    try {
      const tensor = tensors.get(selection.tensor);
      const question = { Tensor: ["scene", tensor.scene], Cost: ["costs"], Code: ["code"] }[tab];
      // What the pane shows is no longer what was asked for, so it may not stay.
      const giveWay = () => mine === turn && put(waitingLine());
      const answer = question && (await ifSlow(plan.ask(...question), giveWay));
      // A notebook hides the cells that are out of sight. The pane is drawn when this one is back.
      if (!main.clientWidth) width = 0;
      if (mine !== turn || !width) return;
      if (tab === "Problems") put(problemList(overview.problems, tensors, openTensor));
      else if (tab === "Code") put(codeView(answer));
      else if (tab === "Cost") {
        put(costs.element);
        costs.show(answer, overview.kind, ask);
      } else {
        put(tensorView.element);
        await tensorView.show({
          scene: answer,
          tensor,
          selection,
          kind: overview.kind,
          ask,
          layoutField: whatIf.layoutField,
        });
      }
    } catch (error) {
      if (mine === turn) put(noticeOf(error));
      // A plain Error is the kernel's answer. Any other kind is a fault here, and belongs in the console.
      if (error.name !== "Error") throw error;
    } finally {
      if (mine === turn) pane.setAttribute("aria-busy", "false");
    }
  }

  async function open(ask, chosen, edited) {
    const mine = (opening = { selection: chosen });
    const overview = await status.awaiting(ask)("overview").catch((error) => error);
    if (opening !== mine) return;
    if (overview instanceof Error) return fill(pane, noticeOf(overview));
    usePalette(overview.palette);
    if (!edited && (overview.problems.length || tab === "Problems"))
      tab = overview.problems.length ? "Problems" : "Tensor";
    [plan, selection, opening] = [{ ask, overview, tensors: tensorsOf(overview) }, mine.selection, null];
    fill(header, headerOf(overview));
    tree.show(overview.folds, plan.tensors);
    whatIf.showPlan(overview.targetMesh, edited);
    draw();
    setTimeout(askAhead, AHEAD.afterMs, plan);
  }

  /** Fetches the scenes of the tree's first rows while they are small, so that a click need not wait. */
  async function askAhead(current) {
    const numbers = [...new Set(current.overview.folds.map((fold) => fold.scenes[0]))];
    for (const number of numbers.slice(0, AHEAD.scenes)) {
      if (plan !== current || !element.isConnected) return;
      // A failure is reported if and when the user opens that tensor.
      const scene = await current.ask("scene", number).catch(() => null);
      if (!scene || scene.sides.some((side) => side.mesh.ranks.length > AHEAD.ranks)) return;
    }
  }

  function follow(chosen) {
    if (opening) opening.selection = chosen;
    else if (Object.keys(chosen).some((key) => chosen[key] !== selection[key])) {
      [selection, tab] = [chosen, "Tensor"];
      draw();
    }
  }

  return { element, open, follow, loseKernel: status.loseKernel, close: () => resizes.disconnect() };
}

/** JupyterLab would take "d d" on anything in focus for "delete this cell". Chords such as Ctrl+S get through. */
function keepPlainKeys(event) {
  const isChord = event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter");
  if (!isChord) event.stopPropagation();
}

function noticeOf(error) {
  return html("p", { class: "pk-notice", role: "alert" }, error.message);
}

function tensorsOf({ folds, problems }) {
  const tensors = new Map();
  for (const fold of folds) {
    fold.names.forEach((name, place) =>
      tensors.set(name, { name, fold, scene: fold.scenes[place], tiedTo: fold.ties[place], problems: [] }),
    );
  }
  for (const problem of problems) tensors.get(problem.name)?.problems.push(problem);
  return tensors;
}

function headerOf({ title, meshes, facts }) {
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

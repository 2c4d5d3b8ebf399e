// The explorer of tensors: header, tree, tabs, and the selection that they share.

import { codeView } from "./code.js";
import { createCosts } from "./costs.js";
import { fill, html } from "./dom.js";
import { formatNumber, usePalette } from "./format.js";
import { createPane, createTabs, explorerOf, headerOf, noticeOf } from "./frame.js";
import { problemList } from "./problems.js";
import { createStatus } from "./status.js";
import { createTensorView } from "./tensor_view.js";
import { createTree, tensorsOf } from "./tree.js";
import { createWhatIf } from "./what_if.js";

const AHEAD = { scenes: 24, ranks: 4096, afterMs: 200 };

/** `host.report` hears of the user's selections. `host.edit` asks for a new plan; offline it is null. */
export function createApp(host) {
  let plan = null; // { ask, overview, tensors }
  let selection = null;
  let tab = "Tensor";
  let opening = null;

  const header = html("header", { class: "pk-header" });
  const tabs = createTabs((name) => {
    tab = name;
    draw();
  });
  const pane = createPane((wasHidden) => {
    if (plan && wasHidden) tree.mark(selection.tensor);
    if (plan) drawPane();
  });
  const tree = createTree(openTensor);
  const status = createStatus();
  const whatIf = createWhatIf(host.edit && status.awaiting(host.edit));
  const tensorView = createTensorView((part) => choose({ ...selection, ...part }));
  const costs = createCosts(openTensor);
  const main = html(
    "div",
    { class: "pk-main" },
    html("div", { class: "pk-bar" }, tabs.element, whatIf.element),
    status.element,
    whatIf.message,
    pane.element,
  );
  const element = explorerOf(header, html("div", { class: "pk-body" }, tree.element, main));

  function openTensor(tensor) {
    tab = "Tensor";
    choose({ tensor, side: null, rank: null, box: null });
  }

  function choose(chosen) {
    selection = chosen;
    draw();
    host.report(chosen);
  }

  function draw() {
    const problems = plan.overview.problems.length;
    const names = [...(problems ? ["Problems"] : []), "Tensor", "Cost", "Code"];
    tabs.show(names, tab, { Problems: formatNumber(problems) });
    tree.mark(selection.tensor);
    whatIf.showTensor(selection.tensor, plan.tensors.get(selection.tensor));
    drawPane();
  }

  function drawPane() {
    const { overview, tensors } = plan;
    const [ask, tensor] = [status.awaiting(plan.ask), tensors.get(selection.tensor)];
    const question = { Tensor: ["scene", tensor.scene], Cost: ["costs"], Code: ["code"] }[tab];

    async function drawAnswer(answer) {
      if (tab === "Problems") pane.put(problemList(overview.problems, tensors, openTensor));
      else if (tab === "Code") pane.put(codeView(answer));
      else if (tab === "Cost") {
        pane.put(costs.element);
        costs.show(answer, overview.kind, ask);
      } else {
        pane.put(tensorView.element);
        await tensorView.show({
          scene: answer,
          tensor,
          selection,
          kind: overview.kind,
          ask,
          layoutField: whatIf.layoutField,
        });
      }
    }

    pane.show(async () => question && plan.ask(...question), drawAnswer);
  }

  async function open(ask, chosen, edited) {
    const mine = (opening = { selection: chosen });
    const overview = await status.awaiting(ask)("overview").catch((error) => error);
    if (opening !== mine) return;
    if (overview instanceof Error) return pane.put(noticeOf(overview));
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

  return { element, open, follow, loseKernel: status.loseKernel, close: pane.close };
}

// The layouts tab of a search: the tree of a plan's tensors, and the boxes of one of them.

import { html } from "./dom.js";
import { createPane } from "./frame.js";
import { createTensorView } from "./tensor_view.js";
import { createTree, tensorsOf } from "./tree.js";

export function createLayouts() {
  let shown = null; // { answer, tensors, ask }
  let selection = null;

  const whole = (tensor) => ({ tensor, side: null, rank: null, box: null });
  const tree = createTree((tensor) => choose(whole(tensor)));
  const tensorView = createTensorView((part) => choose({ ...selection, ...part }));
  const pane = createPane(() => shown && choose(selection));
  const element = html("div", { class: "pk-body pk-layouts" }, tree.element, pane.element);
  pane.element.removeAttribute("role");

  function choose(chosen) {
    selection = chosen;
    const { tensors, ask } = shown;
    const tensor = tensors.get(selection.tensor);
    tree.mark(selection.tensor);
    return pane.show(
      () => ask("scene", tensor.scene),
      (scene) => {
        pane.put(tensorView.element);
        return tensorView.show({ scene, tensor, selection, kind: "model", ask });
      },
    );
  }

  /** The open tensor stays open, so that plans can be compared. */
  function show(answer, ask) {
    if (shown?.answer === answer) return choose(selection);
    shown = { answer, tensors: tensorsOf({ folds: answer.folds, problems: [] }), ask };
    tree.show(answer.folds, shown.tensors);
    return choose(whole(selection?.tensor ?? answer.first));
  }

  return { element, show };
}

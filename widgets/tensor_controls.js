// The controls of the tensor tab: go to a rank, zoom, and the choice of a plane through an N-D tensor.

import { button, count, fill, html, select } from "./dom.js";
import { describeView, isZoomed, wholeView, withRange } from "./viewport.js";

/** `side` is the one whose ranks can be typed. */
export function createControls(side, firstView, actions) {
  let view = firstView;
  const rank = html("input", {
    type: "number",
    min: 0,
    "aria-label": "Go to rank",
    title: "Go to a rank",
    onchange: goToRank,
  });
  const zoomOut = button("−", () => actions.zoom(0.5), { "aria-label": "Zoom out" });
  const zoomIn = button("+", () => actions.zoom(2), {
    "aria-label": "Zoom in",
    title: "Zoom in. Ctrl and the wheel zoom too, and dragging pans.",
  });
  const fit = button("Fit", () => actions.fit(), { title: "Show the whole tensor" });
  const showing = html("code", { class: "pk-muted pk-showing" });
  const element = html(
    "div",
    { class: "pk-controls" },
    html("label", null, "Rank", rank),
    html("span", { class: "pk-joined" }, zoomOut, zoomIn, fit),
  );
  const plane = html("div", { class: "pk-plane", hidden: view.shape.length < 3 });

  function goToRank() {
    const known = rank.value === "" || side.mesh.ranks.includes(rank.valueAsNumber);
    rank.setAttribute("aria-invalid", `${!known}`);
    if (known)
      actions.choose(rank.value === "" ? null : { side: side.role, rank: rank.valueAsNumber, box: null });
    else showing.textContent = `no rank ${rank.value} in this mesh`;
  }

  function chooseDim(axis, dim) {
    const other = view.dims[1 - axis] === dim ? view.dims[axis] : view.dims[1 - axis];
    actions.look(wholeView(view.shape, axis ? [other, dim] : [dim, other], view.low));
    drawPlane();
    plane.querySelectorAll("select")[axis].focus();
  }

  function drawPlane() {
    const dims = count(view.shape.length);
    const options = dims.map((dim) => [dim, `dim ${dim} (${view.shape[dim]})`]);
    const picker = (name, axis) =>
      html(
        "label",
        null,
        name,
        select(name, options, view.dims[axis], (dim) => chooseDim(axis, Number(dim))),
      );
    const stepper = (dim) => {
      const oninput = (event) => actions.look(withRange(view, dim, event.target.valueAsNumber, 1));
      return html(
        "label",
        null,
        `dim ${dim}`,
        html("input", {
          type: "range",
          max: view.shape[dim] - 1,
          value: view.low[dim],
          "data-dim": dim,
          "aria-label": `dim ${dim}`,
          oninput,
        }),
        html("code", { class: "pk-place" }, `${view.low[dim]}`),
      );
    };
    fill(plane, ["Down", "Across"].map(picker), dims.filter((dim) => !view.dims.includes(dim)).map(stepper));
  }

  function show(newView) {
    view = newView;
    showing.textContent = isZoomed(view) || view.shape.length > 2 ? describeView(view) : "";
    for (const control of [zoomOut, fit]) control.setAttribute("aria-disabled", `${!isZoomed(view)}`);
    for (const slider of plane.querySelectorAll("input"))
      slider.value = slider.nextSibling.textContent = view.low[slider.dataset.dim];
  }

  function showSelection(selection) {
    rank.value = selection.side === side.role ? selection.rank : "";
    rank.setAttribute("aria-invalid", "false");
  }

  if (!plane.hidden) drawPlane();
  return { element, showing, plane, show, showSelection };
}

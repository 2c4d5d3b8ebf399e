// The tensor tab: meshes, boxes, overlaps and their table, all lit by one focus.

import { across, focusOf } from "./boxes.js";
import { summaryOf, tableOf } from "./details.js";
import { fill, html } from "./dom.js";
import { createFlow } from "./flow.js";
import { formatCount } from "./format.js";
import { createMeshPanel } from "./mesh_panel.js";
import { createControls } from "./tensor_controls.js";
import { createTensorPanel } from "./tensor_panel.js";
import { revealing, visibleIn, wholeView, zoomed } from "./viewport.js";

const COLUMN_GAP = 20;
const MESH_HEIGHT = 150;
const NOTHING = { side: null, rank: null, box: null };

export function createTensorView(choose) {
  const title = html("div", { class: "pk-heading pk-title" });
  const notices = html("div");
  const [layoutSlot, controlSlot, planeSlot] = [html("div"), html("div"), html("div")];
  const stage = html("div", { class: "pk-stage" });
  const summary = html("div", { class: "pk-summary", "aria-live": "polite" });
  const table = html("div", { class: "pk-details", tabindex: 0 });
  const element = html(
    "div",
    { class: "pk-tensor-view" },
    title,
    notices,
    html("div", { class: "pk-tools" }, layoutSlot, controlSlot),
    planeSlot,
    stage,
    summary,
    table,
  );

  let shown = null; // The arguments of show().
  let parts = null; // The panels of the scene on show.
  let [view, hovered, fetched, lacking] = [null, null, null, ""];

  const same = (one, other) => Object.keys(NOTHING).every((key) => one?.[key] === other?.[key]);
  const actions = {
    hover(part) {
      if (same(part, hovered)) return;
      hovered = part;
      lightUp();
    },
    choose(part) {
      hovered = null;
      choose(part ?? NOTHING);
    },
    toggle: (part) => actions.choose(same(part, shown.selection) ? null : part),
    look(newView) {
      view = newView;
      drawPanels();
      lightUp();
    },
    // Only dims that are cut are worth zooming: an uncut one looks the same at any scale.
    zoom(factor, anchor) {
      const isCut = (dim) => shown.scene.sides.some((side) => side.offsets[dim]?.some(Boolean));
      actions.look(zoomed(view, factor, view.dims.some(isCut) ? view.dims.filter(isCut) : view.dims, anchor));
    },
    fit: () => actions.look(wholeView(view.shape, view.dims, view.low)),
  };

  // A saved tensor of the wrong shape cannot share the view of its target.
  const sharesView = (side) => `${side.shape}` === `${view.shape}`;
  const viewOf = (side) => (sharesView(side) ? view : wholeView(side.shape, side.dims));

  function build({ scene, kind }, width) {
    const { sides } = scene;
    const overlaid = kind === "load" && scene.pieceCount > 0;
    const columns = overlaid ? 3 : 2;
    const share = Math.floor((width - COLUMN_GAP * (columns - 1)) / columns);
    const alone = sides.length === 1;
    const meshes = sides.map((side) => createMeshPanel(side, share, alone ? 230 : MESH_HEIGHT, actions));
    const panels = sides.map((side) => createTensorPanel(scene, side, null, actions));
    const heading = (name, note) =>
      html("div", { class: "pk-heading" }, html("strong", null, name), html("span", { title: note }, note));
    const marks = (side) =>
      html(
        "div",
        { class: "pk-marks" },
        side.marks.map((text) => html("span", { class: "pk-badge", title: text }, text)),
      );
    const cells = sides.map((side, place) => [
      heading(side.title, side.note),
      meshes[place].element,
      panels[place].element,
      marks(side),
    ]);
    const flow = overlaid && createFlow(sides, share, Math.max(...meshes.map((mesh) => mesh.height)));
    if (overlaid) {
      panels.push(createTensorPanel(scene, sides[1], sides[0], actions));
      cells.splice(1, 0, [
        heading("Overlaid", formatCount(scene.pieceCount, "piece")),
        flow.element,
        panels[2].element,
        html("div"),
      ]);
    }
    stage.className = alone ? "pk-stage pk-alone" : "pk-stage";
    stage.style.gridTemplateColumns = `repeat(${columns}, ${share}px)`;
    fill(stage, cells);
    const controls = createControls(
      sides.findLast((side) => side.role === "shard") ?? sides[0],
      view,
      actions,
    );
    fill(controlSlot, controls.element);
    fill(planeSlot, controls.plane);
    parts = { scene, width, share, meshes, panels, flow, controls };
    drawPanels();
  }

  function drawPanels() {
    for (const panel of parts.panels) panel.draw(viewOf(panel.side), parts.share);
    parts.controls.show(view);
    parts.rows = parts.scene.pieces ? visibleIn(view, parts.scene.pieces) : [];
  }

  function lightUp(mostRows) {
    const { scene, kind, selection } = shown;
    const focus = focusOf(
      scene,
      hovered ?? selection,
      scene.pieces ?? (hovered && !same(hovered, selection) ? null : fetched),
    );
    for (const part of [...parts.meshes, ...parts.panels]) part.lightUp(focus);
    if (parts.flow) parts.flow.draw(scene.pieces, parts.rows, focus);
    const last = scene.sides.at(-1);
    let listing = focus ?? {
      pieces: scene.pieces,
      rows: parts.rows,
      side: last,
      boxes: visibleIn(viewOf(last), last),
    };
    // What a holder's shard becomes in a save is its chunks.
    if (kind === "save" && focus?.pieces)
      listing = { side: last, boxes: focus.rows.map((row) => focus.pieces.chunk[row]) };
    fill(
      summary,
      summaryOf(scene, kind, focus, listing),
      lacking && html("span", { class: "pk-muted" }, ` ${lacking}`),
    );
    fill(table, tableOf(scene, kind, listing, mostRows, lightUp));
  }

  function reveal({ side, boxes }) {
    if (!boxes.length || !sharesView(side)) return;
    const least = parts.panels.find((panel) => panel.side === side).legible();
    const next = revealing(view, across(side.offsets, boxes[0]), across(side.sizes, boxes[0]), least);
    if (next === view) return;
    view = next;
    drawPanels();
  }

  async function show(next) {
    const { scene, tensor, selection, ask, layoutField } = next;
    const moved = shown?.scene !== scene || shown.selection !== selection;
    const { shape, dims } = scene.sides.at(-1);
    if (shown?.scene !== scene) [view, hovered] = [wholeView(shape, dims), null];
    [shown, fetched, lacking] = [next, null, ""];

    const tied =
      tensor.tiedTo !== undefined && html("span", { class: "pk-badge" }, `tied to ${tensor.tiedTo}`);
    fill(
      title,
      html("strong", { class: "pk-name" }, tensor.name),
      html("span", null, scene.facts),
      tied,
    );
    fill(
      notices,
      tensor.problems.map(({ kind, detail }) =>
        html("p", { class: "pk-notice" }, html("b", null, `${kind}: `), `it ${detail}`),
      ),
    );
    if (layoutField && !layoutSlot.firstChild) layoutSlot.append(layoutField);
    if (parts?.scene !== scene || parts.width !== stage.clientWidth) build(next, stage.clientWidth);
    const focus = focusOf(scene, selection, null);
    if (focus && moved) reveal(focus);
    title.append(parts.controls.showing);
    parts.controls.showSelection(selection);
    lightUp();

    // A tensor with very many pieces sends only those of the selection.
    if (focus?.boxes.length && scene.pieceCount && !scene.pieces) {
      const answer = await ask("pieces", tensor.scene, selection.side, focus.boxes).catch((error) => error);
      if (shown !== next) return;
      [fetched, lacking] = answer instanceof Error ? [null, answer.message] : [answer, ""];
      lightUp();
    }
  }

  return { element, show };
}

// The fields that edit the target: its mesh, and a tensor's layout.

import { button, fill, html, select } from "./dom.js";

/** Without `edit` there is no kernel to plan with, and so there are no fields. */
export function createWhatIf(edit) {
  const message = html("p", { class: "pk-notice", role: "alert", hidden: true });
  const mesh = entryField("Target mesh", "dp=4, tp=2", "Axes and their sizes. Enter plans the load.");
  const layout = entryField(
    "Target layout",
    "dp, None",
    "For each dim an axis, None, or axes in brackets from outer to inner.",
  );
  const scopes = [
    ["layers", "in every layer"],
    ["tensor", "for this tensor"],
    ["all", "for all tensors"],
  ];
  const scope = select("Where the layout applies", scopes, "layers", () => {});
  const reset = button("Reset", () => send(null, "reset"), { hidden: true });
  const form = (...fields) => html("form", { class: "pk-what-if", hidden: !edit, onsubmit: submit }, fields);
  const apply = (name) => button("Apply", null, { type: "submit", "aria-label": `Apply ${name}` });
  const element = form(html("label", null, "What if the mesh is", mesh), apply("mesh"), reset);
  const layoutField = form(html("label", null, "What if the layout is", layout), scope, apply("layout"));
  let tensorName = null;

  function submit(event) {
    event.preventDefault();
    const newMesh = mesh.value !== mesh.defaultValue ? mesh.value : null;
    const entered = event.currentTarget === layoutField ? "layout" : "mesh";
    const newLayout = entered === "layout" || layout.value !== layout.defaultValue ? layout.value : null;
    if (newMesh === null && newLayout === null) complain("");
    else send(entered === "layout" ? layout : mesh, "edit", entered, newMesh, tensorName, newLayout, scope.value);
  }

  async function send(field, ...question) {
    element.setAttribute("aria-busy", "true");
    complain(
      await edit(...question).then(
        () => "",
        (error) => error.message,
      ),
      field,
    );
    element.setAttribute("aria-busy", "false");
  }

  function complain(text, culprit) {
    fill(message, text).hidden = !text;
    for (const field of [mesh, layout]) field.setAttribute("aria-invalid", `${Boolean(text) && field === culprit}`);
  }

  function showPlan(targetMesh, edited) {
    mesh.value = mesh.defaultValue = targetMesh;
    reset.hidden = !edited;
    tensorName = null;
  }

  function showTensor(name, { fold }) {
    if (name === tensorName) return;
    tensorName = name;
    layout.value = layout.defaultValue = fold.layout === "irregular" ? "" : (fold.layout ?? "");
    layoutField.hidden = !edit || fold.layout === null;
    complain("");
  }

  return { element, layoutField, message, showPlan, showTensor };
}

function entryField(name, placeholder, title) {
  return html("input", {
    class: "pk-entry",
    "aria-label": name,
    placeholder,
    title,
    spellcheck: "false",
    autocomplete: "off",
  });
}

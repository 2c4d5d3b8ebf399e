// The explorer in a notebook: anywidget's entry point.

import { createApp } from "./app.js";
import { answersOf, kernelChannel } from "./backend.js";

function render({ model, el }) {
  const channel = kernelChannel(model);
  const app = createApp({
    edit: (...question) => channel.request(question),
    report(selection) {
      model.set("selection", selection);
      model.save_changes();
    },
  });
  let revision = null;

  // A new plan and its selection arrive together, in either order of events.
  function follow() {
    const opening = model.get("_opening");
    if (opening.revision === revision) return app.follow(model.get("selection"));
    revision = opening.revision;
    const ask = answersOf(opening.answers, (question) => channel.request(question, opening.revision));
    app.open(ask, model.get("selection"), opening.edited);
  }

  el.append(app.element);
  model.on("change:_opening", follow);
  model.on("change:selection", follow);
  follow();
  return () => {
    model.off("change:_opening", follow);
    model.off("change:selection", follow);
    channel.close();
    app.close();
  };
}

export default { render };

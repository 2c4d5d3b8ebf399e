// The explorer in a notebook: anywidget's entry point.

import { APPS } from "./apps.js";
import { answersOf, kernelChannel } from "./backend.js";
import { coverStills, stillKeeper } from "./stills.js";

const CHANGES = ["change:_opening", "change:selection"];

export default () => {
  let channel = null;
  const rendered = new Set();

  function createView(model) {
    const app = APPS[model.get("_app")]({
      edit: (...question) => channel.request(question),
      report(selection) {
        model.set("selection", selection);
        if (!channel.isGone()) model.save_changes();
      },
    });
    let revision = null;

    // A new plan and its selection arrive together, in either order of events.
    function follow() {
      if (channel.isGone()) app.loseKernel();
      const opening = model.get("_opening");
      if (opening.revision === revision) return app.follow(model.get("selection"));
      revision = opening.revision;
      const ask = answersOf(opening.answers, (question) => channel.request(question, opening.revision));
      app.open(ask, model.get("selection"), opening.edited);
    }

    return { element: app.element, follow, close: app.close };
  }

  // This runs as soon as the page learns of the widget, whether or not an output names it.
  function initialize({ model }) {
    const id = model.get("_id");
    channel = kernelChannel(model, id, follow);
    const covers = coverStills(id, () => createView(model));
    const keepStill = stillKeeper(id, model.widget_manager?.context?.model, channel.request);

    function follow() {
      for (const views of [covers, ...rendered]) views.follow();
      keepStill();
    }

    for (const change of CHANGES) model.on(change, follow);
    return () => {
      for (const change of CHANGES) model.off(change, follow);
      covers.close();
      channel.close();
    };
  }

  function render({ model, el }) {
    const view = createView(model);
    el.append(view.element);
    rendered.add(view);
    view.follow();
    return () => {
      rendered.delete(view);
      view.close();
    };
  }

  return { initialize, render };
};

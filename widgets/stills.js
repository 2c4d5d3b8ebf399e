// In JupyterLab an explorer's output is a picture whose data ends in the widget's id: see stills.py.
// This lays a live view over each such picture, and keeps the stored picture as last edited.

import { count, html } from "./dom.js";

const QUIET_MS = 300;
const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";

/** `createView` makes an explorer. It goes beside the picture, where a new picture does not disturb it. */
export function coverStills(id, createView) {
  const selector = `.jp-OutputArea-child > .jp-RenderedImage > img[src$="${id}"]`;
  const covers = new WeakMap();
  const stills = () => [...document.querySelectorAll(selector)];
  const outputOf = (still) => still.closest(".jp-OutputArea-child");

  function cover() {
    for (const output of stills().map(outputOf)) {
      if (!covers.has(output)) {
        const view = createView();
        output.append(html("div", { class: "jp-OutputArea-output" }, view.element));
        output.classList.add("pk-covered-output");
        covers.set(output, view);
      }
      covers.get(output).follow();
    }
  }

  // A notebook takes cells that are out of sight off the page, and puts them back.
  const holdsStill = (node) => node.matches?.(selector) || node.querySelector?.(selector);
  const arrivals = new MutationObserver((changes) => {
    if (changes.some(({ addedNodes }) => [...addedNodes].some(holdsStill))) cover();
  });
  arrivals.observe(document.body, { childList: true, subtree: true });
  cover();

  function close() {
    arrivals.disconnect();
    for (const output of stills().map(outputOf)) {
      covers.get(output)?.element.parentNode.remove();
      output.classList.remove("pk-covered-output");
    }
  }

  return { follow: cover, close };
}

/**
 * A function to call after each change. Drawing takes the kernel a moment, so it waits for a pause.
 * The kernel updates the outputs itself, but a page that was reloaded no longer knows which they are.
 */
export function stillKeeper(id, notebook, request) {
  const isStill = ({ data }) => data["image/png"]?.endsWith?.(id) && !(WIDGET_VIEW in data);
  const places = () =>
    [...(notebook?.cells ?? [])].flatMap(({ outputs }) =>
      count(outputs?.length ?? 0)
        .filter((place) => isStill(outputs.get(place)))
        .map((place) => [outputs, place]),
    );

  async function store() {
    if (!places().length) return;
    // Without a kernel, the picture stays as it is.
    const [data, metadata] = await request(["still"]).catch(() => []);
    for (const [outputs, place] of data ? places() : []) {
      const stored = outputs.get(place).toJSON();
      if (stored.data["image/png"] !== data["image/png"]) outputs.set(place, { ...stored, data, metadata });
    }
  }

  let timer = null;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(store, QUIET_MS);
  };
}

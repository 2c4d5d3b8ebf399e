// Where answers come from: a kernel, or the page itself. Python works out all of them.

import { uniqueId } from "./dom.js";

const NO_KERNEL = "This needs the kernel, which has gone. Run the cell again.";

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (char) => char.charCodeAt(0));
  const reader = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return addUpSteps(JSON.parse(await new Response(reader).text()));
}

function addUpSteps(value) {
  if (value === null || typeof value !== "object") return value;
  if (value.$steps) {
    const steps = value.$steps;
    for (let place = 1; place < steps.length; place++) steps[place] += steps[place - 1];
    return steps;
  }
  for (const key of Object.keys(value)) value[key] = addUpSteps(value[key]);
  return value;
}

/** The answers about one plan. Those that did not come with it are asked for once, with `request`. */
export function answersOf(packed, request) {
  const known = new Map();
  const ask = (...question) => {
    const key = question.join(" ");
    if (!known.has(key)) {
      const answer = Object.hasOwn(packed, key) ? unpack(packed[key]) : request(question);
      known.set(key, answer);
      answer.catch(() => known.delete(key));
    }
    return known.get(key);
  };
  ask.knows = (...question) => known.has(question.join(" ")) || Object.hasOwn(packed, question.join(" "));
  return ask;
}

/** Sends questions to the kernel, and joins the parts of each answer. `onGone` hears when none can come. */
export function kernelChannel(model, modelId, onGone) {
  // Every page that shows a widget hears every reply, so each numbers its requests in its own way.
  const page = uniqueId();
  const waiting = new Map();
  let sent = 0;
  let gone = false;

  function receive({ id, part, last, error }) {
    const request = waiting.get(id);
    if (!request) return;
    request.parts.push(part);
    if (error !== undefined) request.reject(new Error(error));
    else if (last) request.resolve(unpack(request.parts.join("")));
    if (error !== undefined || last) waiting.delete(id);
  }

  function lose() {
    for (const id of [...waiting.keys()]) receive({ id, error: NO_KERNEL });
    if (gone) return;
    gone = true;
    onGone();
  }

  function request(question, revision) {
    return new Promise((resolve, reject) => {
      const id = `${page} ${sent++}`;
      waiting.set(id, { resolve, reject, parts: [] });
      if (gone) return lose();
      try {
        model.send({ id, question, revision });
      } catch {
        lose();
      }
    });
  }

  model.on("msg:custom", receive);
  // A widget that was restored from a file never had a kernel. In JupyterLab, the kernel says when it ends.
  const { widget_manager: manager } = model;
  const kernel = manager?.kernel;
  const onStatus = (_, status) => ["restarting", "autorestarting", "dead"].includes(status) && lose();
  manager?.get_model?.(modelId).then(
    (widget) => widget.comm_live === false && lose(),
    () => {},
  );
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(lose);

  function close() {
    model.off("msg:custom", receive);
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(lose);
  }

  return { request, close, isGone: () => gone };
}

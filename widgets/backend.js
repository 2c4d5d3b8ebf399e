// Where answers come from: a kernel, or the page itself. Python works out all of them.

import { uniqueId } from "./dom.js";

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
  return (...question) => {
    const key = question.join(" ");
    if (!known.has(key)) {
      const answer = Object.hasOwn(packed, key) ? unpack(packed[key]) : request(question);
      known.set(key, answer);
      answer.catch(() => known.delete(key));
    }
    return known.get(key);
  };
}

/** Sends questions to the kernel, and joins the parts of each answer. */
export function kernelChannel(model) {
  // Every view of a widget hears every reply, so each numbers its requests in its own way.
  const view = uniqueId();
  const waiting = new Map();
  let sent = 0;

  function receive({ id, part, last, error }) {
    const request = waiting.get(id);
    if (!request) return;
    request.parts.push(part);
    if (error !== undefined) request.reject(new Error(error));
    else if (last) request.resolve(unpack(request.parts.join("")));
    if (error !== undefined || last) waiting.delete(id);
  }

  model.on("msg:custom", receive);
  return {
    request: (question, revision) =>
      new Promise((resolve, reject) => {
        const id = `${view} ${sent++}`;
        waiting.set(id, { resolve, reject, parts: [] });
        model.send({ id, question, revision });
      }),
    close: () => model.off("msg:custom", receive),
  };
}

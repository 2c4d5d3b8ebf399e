// The lines that say why an answer has not come.

import { fill, html } from "./dom.js";

const SLOW_MS = 600;
const WAITING = "Waiting for the kernel. If it is busy running a cell, the answer comes when that cell ends.";
const GONE = "The kernel has gone, so only what this page already holds can be shown. Run the cell again.";

export function ifSlow(promise, act) {
  const timer = setTimeout(act, SLOW_MS);
  return promise.finally(() => clearTimeout(timer));
}

export function waitingLine(why = WAITING) {
  return html("p", { class: "pk-status", role: "status" }, why);
}

export function createStatus() {
  const element = html("p", { class: "pk-status", role: "status", hidden: true });
  const late = new Set();
  let gone = false;
  const show = () => (fill(element, gone ? GONE : late.size > 0 && WAITING).hidden = !gone && !late.size);

  /** `ask`, with the line on show for as long as its answer is late. */
  function awaiting(ask) {
    return (...question) => {
      const answer = ifSlow(ask(...question), () => {
        late.add(question);
        show();
      });
      return answer.finally(() => {
        late.delete(question);
        show();
      });
    };
  }

  function loseKernel() {
    gone = true;
    show();
  }

  return { element, awaiting, loseKernel };
}

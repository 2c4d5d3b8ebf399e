// The code tab: what is on show, as Python, to copy.

import { button, html } from "./dom.js";

export function codeView(code) {
  const kinds = [
    [/^#/, "pk-muted"],
    [/^f?['"]/, "pk-string"],
    [/^(import|as|for|in|None)$/, "pk-keyword"],
  ];
  const words = code.split(/(#.*|f?'(?:\\.|[^'\\])*'|f?"(?:\\.|[^"\\])*"|\b(?:import|as|for|in|None)\b)/);
  const word = (text, place) =>
    place % 2 ? html("span", { class: kinds.find(([test]) => test.test(text))[1] }, text) : text;
  const listing = html(
    "pre",
    { class: "pk-code", tabindex: 0 },
    words.length < 20000 ? words.map(word) : code,
  );
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(listing);
    const copied = await navigator.clipboard?.writeText(code).then(
      () => true,
      () => false,
    );
    copy.textContent = copied ? "Copied" : "Selected";
  });
  const heading = html(
    "div",
    { class: "pk-heading" },
    html("strong", null, "The same, in Python"),
    html("span", { class: "pk-spacer" }),
    copy,
  );
  return html("div", { class: "pk-code-view" }, heading, listing);
}

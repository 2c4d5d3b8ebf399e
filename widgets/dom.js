// Builds elements. Strings always become text nodes, so a tensor's name can never become markup.

function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Replaces an element's children. Lists are flattened, and null and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function html(tag, attributes, ...children) {
  return furnish(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label, onclick, attributes) {
  return html("button", { type: "button", class: "pk-button", onclick, ...attributes }, label);
}

export function select(label, options, chosen, onchange) {
  const choices = options.map(([value, text]) => html("option", { value, selected: value === chosen }, text));
  return html("select", { "aria-label": label, onchange: (event) => onchange(event.target.value) }, choices);
}

export function dataTable(name, columns, rows) {
  const align = (place) => (columns[place].numeric ? "pk-number" : null);
  const head = columns.map(({ title, hint }, place) =>
    html("th", { class: align(place), title: hint }, title),
  );
  const row = (cells) =>
    html(
      "tr",
      null,
      cells.map((cell, place) => html("td", { class: align(place) }, cell)),
    );
  return html(
    "table",
    { class: "pk-table", "aria-label": name },
    html("thead", null, html("tr", null, head)),
    html("tbody", null, rows.map(row)),
  );
}

/** A key listener that runs the action listed for the key. */
export function keys(actions) {
  return (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key](event);
  };
}

/** Where an event happened, from the corner of an element. */
export function pointIn(element, event) {
  const { left, top } = element.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}

/** Random, because each explorer in a notebook has its own copy of this module. */
export function uniqueId() {
  return `pk-${Math.random().toString(36).slice(2)}`;
}

export function clamp(value, low, high) {
  return Math.max(low, Math.min(value, high));
}

export function count(length) {
  return Array.from({ length }, (_, index) => index);
}

/** The smallest power of two that is at least `least`. */
export function powerOfTwo(least) {
  return 2 ** Math.max(0, Math.ceil(Math.log2(least)));
}

// The tree of tensors, with repeated layers folded, a search box and a choice of order.

import { button, fill, html, keys, select } from "./dom.js";
import { formatBytes, formatCount, formatNumber } from "./format.js";

const PAGE = 200;
const COLLATOR = new Intl.Collator("en", { numeric: true });
const ORDERS = {
  "model order": () => 0,
  name: (one, other) => COLLATOR.compare(one.label, other.label),
  bytes: (one, other) => other.bytes - one.bytes,
};

export function createTree(openTensor) {
  let folds = [];
  let tensors = new Map();
  let rows = [];
  let order = "model order";
  let most = PAGE;
  let marked = null;
  const toggled = new Set(); // Folders start open and folded layers closed; these are the other way.

  const search = html("input", {
    type: "search",
    placeholder: "Search tensors",
    "aria-label": "Search tensors",
    oninput: () => draw(PAGE),
  });
  const sort = select(
    "Sort by",
    Object.keys(ORDERS).map((name) => [name, name]),
    order,
    (value) => {
      order = value;
      draw(PAGE);
    },
  );
  const focused = () => rows.findIndex((row) => row.element === list.querySelector(":focus"));
  const focusOn = (place) => rows[place]?.element.focus();
  const parentOf = (place) => rows.findLastIndex((row, at) => at < place && row.depth < rows[place].depth);
  const onkeydown = keys({
    ArrowDown: () => focusOn(focused() + 1),
    ArrowUp: () => focusOn(focused() - 1),
    Home: () => focusOn(0),
    End: () => focusOn(rows.length - 1),
    ArrowRight: () => rows[focused()]?.isOpen === false && toggle(rows[focused()]),
    ArrowLeft: () => (rows[focused()]?.isOpen ? toggle(rows[focused()]) : focusOn(parentOf(focused()))),
    Enter: (event) => event.target.click(),
    " ": (event) => event.target.click(),
  });
  const list = html("div", { class: "pk-tree", role: "tree", "aria-label": "Tensors", onkeydown });
  const element = html("nav", { class: "pk-side" }, html("div", { class: "pk-search" }, search, sort), list);

  function toggle(row) {
    if (!toggled.delete(row.key)) toggled.add(row.key);
    draw(most);
    focusOn(rows.findIndex((other) => other.key === row.key));
  }

  function draw(limit) {
    most = limit;
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const visible = [];
    const walk = (nodes, depth) => {
      nodes.sort((one, other) => other.troubled - one.troubled || ORDERS[order](one, other));
      for (const node of nodes) {
        if (visible.length > most) return;
        const expandable = node.children.length > 0 || node.names?.length > 1;
        const isOpen = expandable ? toggled.has(node.key) === Boolean(node.fold) : null;
        visible.push({ ...node, depth, isOpen });
        if (isOpen) walk(node.fold ? membersOf(node) : node.children, depth + 1);
      }
    };
    const leaves = folds.flatMap((fold, place) => leafOf(fold, place, words, tensors));
    // The heaviest tensors are wanted whichever folder they are in.
    walk(order === "bytes" ? leaves : branch(leaves, 0), 0);
    rows = visible.slice(0, most);
    for (const row of rows)
      row.element = rowOf(
        row,
        () => (row.fold ? openTensor(row.names[0]) : toggle(row)),
        () => toggle(row),
      );
    const more = visible.length > most && button("Show more", () => draw(most + PAGE));
    const none =
      !rows.length &&
      html("p", { class: "pk-muted" }, `None of the ${formatCount(tensors.size, "tensor")} matches.`);
    fill(
      list,
      rows.map((row) => row.element),
      more,
      none,
    );
    mark(marked);
  }

  function mark(name) {
    const chosen = rows.findLast((row) => row.names?.includes(name));
    for (const row of rows) {
      row.element.setAttribute("aria-selected", `${row === chosen}`);
      row.element.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
    }
    if (chosen && name !== marked) {
      const [top, bottom] = [
        chosen.element.offsetTop,
        chosen.element.offsetTop + chosen.element.offsetHeight,
      ];
      if (top < list.scrollTop || bottom > list.scrollTop + list.clientHeight)
        list.scrollTop = top - list.clientHeight / 2;
    }
    // A hidden list cannot scroll.
    marked = list.clientHeight ? name : null;
  }

  function show(newFolds, newTensors) {
    [folds, tensors] = [newFolds, newTensors];
    draw(PAGE);
  }

  return { element, show, mark };
}

/** Each tensor of an overview, by its name. */
export function tensorsOf({ folds, problems }) {
  const tensors = new Map();
  for (const fold of folds) {
    fold.names.forEach((name, place) =>
      tensors.set(name, { name, fold, scene: fold.scenes[place], tiedTo: fold.ties[place], problems: [] }),
    );
  }
  for (const problem of problems) tensors.get(problem.name)?.problems.push(problem);
  return tensors;
}

/** A fold as a node, with those of its names that match every word. */
function leafOf(fold, place, words, tensors) {
  const traits = ` ${fold.dtype} ${fold.layout}`;
  const names = fold.names.filter((name) =>
    words.every((word) => (name + traits).toLowerCase().includes(word)),
  );
  if (!names.length) return [];
  const path = names.length === 1 ? names[0].split(".") : fold.path;
  const problem = tensors.get(names[0]).problems[0]?.kind;
  const bytes = fold.ties.length ? 0 : fold.bytes * names.length;
  return [
    {
      key: `fold ${place}`,
      label: path.join("."),
      path,
      fold,
      names,
      problem,
      troubled: Boolean(problem),
      bytes,
      children: [],
    },
  ];
}

function membersOf(node) {
  const varies = (part, place) => part !== node.path[place];
  return node.names.map((name) => {
    const label = name.split(".").filter(varies).join(", ");
    return { ...node, key: `tensor ${name}`, label, names: [name], bytes: node.fold.bytes, isMember: true };
  });
}

/** The nodes for leaves whose paths agree up to `start`. A folder with one entry joins its name. */
function branch(leaves, start) {
  const groups = new Map();
  for (const leaf of leaves) {
    const key = leaf.path.length > start + 1 ? leaf.path[start] : leaf;
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(leaf);
  }
  return [...groups.values()].map((group) => {
    const { path } = group[0];
    if (group.length === 1) return { ...group[0], label: path.slice(start).join(".") };
    let end = start + 1;
    while (group.every((leaf) => leaf.path.length > end + 1 && leaf.path[end] === path[end])) end++;
    return {
      key: `folder ${path.slice(0, end).join(".")}`,
      label: path.slice(start, end).join("."),
      children: branch(group, end),
      troubled: group.some((leaf) => leaf.troubled),
      bytes: group.reduce((sum, leaf) => sum + leaf.bytes, 0),
    };
  });
}

function rowOf({ label, fold, names, problem, bytes, depth, isOpen, isMember }, onclick, ontoggle) {
  const twist = (event) => {
    if (isOpen === null) return;
    event.stopPropagation();
    ontoggle();
  };
  const layouts = fold && [...new Set([fold.savedLayout, fold.layout].filter(Boolean))].join(" → ");
  const traits = fold && !isMember && `${fold.shape} · ${fold.dtype} · ${layouts}`;
  const state = { "aria-level": depth + 1, "aria-expanded": isOpen === null ? null : `${isOpen}` };
  return html(
    "div",
    {
      class: fold ? "pk-row" : "pk-row pk-folder",
      role: "treeitem",
      style: `--depth:${depth}`,
      onclick,
      ...state,
    },
    html("span", { class: "pk-twist", onclick: twist }),
    html(
      "div",
      { class: "pk-row-line" },
      html("span", { class: "pk-row-name", title: names?.[0] }, label),
      names?.length > 1 && html("span", { class: "pk-badge" }, `×${formatNumber(names.length)}`),
      problem && html("span", { class: "pk-badge pk-bad" }, problem),
      html("span", { class: "pk-row-bytes" }, fold?.ties.length ? "tied" : formatBytes(bytes)),
    ),
    traits && html("div", { class: "pk-row-traits", title: traits }, traits),
  );
}

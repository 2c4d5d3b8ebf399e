"""Keeps a saved optimizer true to its parameters when a conversion renames or casts them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from parakit.checkpoint.formats.elements import is_float
from parakit.checkpoint.tree.nodes import SavedOptimizer, is_optimizer, leaves, map_nodes, rebuild


def rename_parameters(tree: dict[Any, Any], new_name: Callable[[str], str | None]) -> dict[Any, Any]:
    """The tree with its optimizers' state under the names that the parameters are about to get."""
    paths = dict(leaves(tree))
    return map_nodes(is_optimizer, lambda node: _renamed(node, paths, new_name), tree)


def cast_parameters(tree: dict[Any, Any], dtype: str) -> dict[Any, Any]:
    """The tree with the parameters' new dtype on record, by which a load tells what state follows them."""

    def cast(node: Any) -> Any:
        if isinstance(node, SavedOptimizer):
            node = rebuild(node, node.items())
            kinds = node.parameters.items()
            node.parameters = {key: (shape, dtype if is_float(old) else old) for key, (shape, old) in kinds}
        return node

    return map_nodes(is_optimizer, cast, tree)


def _renamed(node: Any, paths: Collection[str], new_name: Callable[[str], str | None]) -> Any:
    groups = node["param_groups"]
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups):
        return node
    names = [key for group in groups for key in group["params"] if isinstance(key, str)]
    prefix = node.prefix if isinstance(node, SavedOptimizer) else _prefix_of(names, paths)
    if prefix is None or not isinstance(node["state"], dict):
        return node
    moved = {name: path for name in names if (path := new_name(prefix + name))}
    if not moved:  # Without its model, an optimizer stays as it is.
        return node
    # Names go on counting from their module, if the parameters are still in one.
    heads = [*dict.fromkeys(path.removesuffix(name) for name, path in moved.items()), prefix, ""]
    prefix = next(h for h in heads if h[-1:] in ("", ".") and all(p.startswith(h) for p in moved.values()))
    keys, dropped = {name: path.removeprefix(prefix) for name, path in moved.items()}, {*names} - {*moved}

    def rekeyed(entries: dict[Any, Any]) -> dict[Any, Any]:
        return rebuild(entries, ((keys.get(k, k), entry) for k, entry in entries.items() if k not in dropped))

    result = rebuild(node, node.items())
    result["state"] = rekeyed(node["state"])
    result["param_groups"] = [
        rebuild(group, {**group, "params": [*rekeyed(dict.fromkeys(group["params"]))]}.items())
        for group in groups
    ]
    if isinstance(node, SavedOptimizer):
        result.prefix, result.parameters = prefix, rekeyed(node.parameters)
    return result


def _prefix_of(names: list[str], paths: Collection[str]) -> str | None:
    """Where the module is whose parameters have these names. Other formats do not record it."""
    heads = (path.removesuffix(names[0]) for path in paths if names and f".{path}".endswith(f".{names[0]}"))
    return next((head for head in ("model.", *heads) if all(head + name in paths for name in names)), None)

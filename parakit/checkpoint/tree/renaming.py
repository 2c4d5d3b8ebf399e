"""Gives saved entries other names before they are matched."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from parakit.checkpoint.tree.nodes import SavedPerRank, children, is_optimizer, join, rebuild, stored_in
from parakit.errors import CheckpointError

Rename = Mapping[str, str | None] | Callable[[str], str | None]
"""New prefixes by old ones, of which the longest applies; or a function of the dotted name. None drops."""

_MOVED = object()


def renamer(rename: Rename | None) -> Callable[[str], str | None]:
    """The new dotted name for a saved one, or None if it is dropped."""
    if rename is None or callable(rename):
        return rename or (lambda name: name)
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise CheckpointError(
            f'rename= takes prefixes, as in {{"module.": "", "head.": None}}, or a function, not {rename!r}.'
        )
    rules = sorted(rename.items(), key=lambda rule: -len(rule[0]))

    def apply(name: str) -> str | None:
        for old, new in rules:
            if name.startswith(old):
                return None if new is None else new + name[len(old) :]
            if old == f"{name}.":  # Optimizers and plain values move in one piece.
                return None if new is None else new.removesuffix(".")
        return name

    return apply


def rename_tree(tree: dict[Any, Any], rename: Rename) -> tuple[dict[Any, Any], dict[str, str]]:
    """The tree under its new names, and the old name of each entry that has moved."""
    new_name = renamer(rename)
    moved: list[tuple[str, str, Any]] = []
    copies: dict[int, Any] = {}  # Entries may move into these dicts; any other is still the checkpoint's.

    def take_out(node: Any, path: str) -> Any:
        if path and (isinstance(node, SavedPerRank) or is_optimizer(node) or not _is_branch(node)):
            name = new_name(path)
            if name == path:
                return node
            if name is not None:
                if not name or not isinstance(name, str):
                    raise CheckpointError(f"rename= turns {path!r} into {name!r}, which is not a name.")
                moved.append((name, path, node))
            return _MOVED
        kept = [(key, take_out(child, join(path, key))) for key, child in children(node)]
        left = [(key, child) for key, child in kept if child is not _MOVED]
        if path and not left:
            return _MOVED
        if not isinstance(node, dict) and len(left) == len(kept):
            return rebuild(node, (child for _, child in left))
        copy = rebuild(node, left) if isinstance(node, dict) else dict(left)
        copies[id(copy)] = copy
        return copy

    result = take_out(tree, "")
    for name, old, node in moved:
        parent, rest = result, name
        while "." in rest and id(parent.get(rest.partition(".")[0])) in copies:
            head, _, rest = rest.partition(".")
            parent = parent[head]
        if rest in parent:
            raise CheckpointError(f"rename= gives {old!r} the name {name!r}, which another entry has too.")
        parent[rest] = node
    return result, {name: old for name, old, _ in moved}


def _is_branch(node: Any) -> bool:
    return bool(children(node)) and any(stored_in(node))

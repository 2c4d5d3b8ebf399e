"""Completion and help from a rank's names. Neither calls anything that the user wrote in the cell."""

from __future__ import annotations

import ast
import inspect
import keyword
import re
from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.oinspect import OInfo
from torch import Tensor, nn

from parakit.cluster.protocol.debugging import Completions

_PATH = r"""[^\W\d]\w*(?:\.\w+|\[(?:-?\d+|'[^'\n]*'|"[^"\n]*")\])*"""
_NOT_AFTER = r"""(?<![\w.)\]'"/])"""
_ATTRIBUTE = re.compile(rf"{_NOT_AFTER}({_PATH})\.(\w*)\Z")
_NAME = re.compile(rf"{_NOT_AFTER}({_PATH})\Z")
_BRACKETS = re.compile(r"""[()]|'[^'\n]*'|"[^"\n]*"|#.*""")  # with the strings and comments to skip
_IMPORT = re.compile(r"\s*(import|from)\s")
_CONTAINERS = (
    list,
    tuple,
    dict,
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)
# The other properties of a distributed tensor, such as `.T`, are operations.
_METADATA = ("shape", "dtype", "device", "grad", "placements", "device_mesh")
_UNKNOWN: Any = object()


def complete(shell: InteractiveShell, code: str, cursor: int) -> Completions:
    line = code[:cursor].rpartition("\n")[2]
    found = None if _IMPORT.match(line) else _ATTRIBUTE.search(line[-500:])
    if found and (owner := _look_up(shell, found[1])) is not _UNKNOWN:
        begun = found[2]
        names = [name for name in dir(owner) if name.startswith(begun) and (begun or name[:1] != "_")]
        matches = {name: _kind(owner, name) for name in sorted(names) if name.isidentifier()}
        return Completions(cursor - len(begun), matches)
    if found and found[1].partition(".")[0] in shell.user_ns:  # Finding out would take a computation.
        return Completions(cursor, {})
    with provisionalcompleter():  # For plain names, keywords, imports, keys and paths.
        others = list(rectify_completions(code, shell.Completer.completions(code, cursor)))
    return Completions(others[0].start if others else cursor, {each.text: each.type or "" for each in others})


def explain(shell: InteractiveShell, code: str, cursor: int, detail: int) -> dict[str, str] | None:
    name = _name_at(code, cursor)
    owner = name.rpartition(".")[0]
    if (value := _look_up(shell, name)) is _UNKNOWN and _look_up(shell, owner) is not _UNKNOWN:
        # A property is explained, not run.
        value = inspect.getattr_static(_look_up(shell, owner), name.rpartition(".")[2], _UNKNOWN)
    if value is _UNKNOWN:
        return None
    # IPython finds objects by name only, and would run properties on its way to this one.
    found = OInfo(ismagic=False, isalias=False, found=True, namespace=None, parent=None, obj=value)
    pages: list[Any] = []
    with shell.paging_to(pages.append):  # type: ignore[attr-defined]
        shell.inspector.pinfo(value, name, info=found, detail_level=detail, enable_html_pager=False)
    return pages[0] if pages else None


def _name_at(code: str, cursor: int) -> str:
    """The function in whose brackets the cursor is, as in IPython; or else the name that it touches."""
    opened = []
    for bracket in _BRACKETS.finditer(code[:cursor]):
        if bracket[0] == "(":
            opened.append(bracket.start())
        elif bracket[0] == ")" and opened:
            opened.pop()
    word_end = cursor + len(re.split(r"\W", code[cursor:], maxsplit=1)[0])
    names = (_NAME.search(code[max(0, end - 500) : end]) for end in [*reversed(opened), word_end])
    return next((found[1] for found in names if found and not keyword.iskeyword(found[1])), "")


def _look_up(shell: InteractiveShell, path: str) -> Any:
    """Follows names, attributes and the items of plain containers."""

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return shell.user_ns[node.id] if node.id in shell.user_ns else shell.ns_table["builtin"][node.id]
        if isinstance(node, ast.Attribute) and _is_safe(owner := value_of(node.value), node.attr):
            return getattr(owner, node.attr)
        if isinstance(node, ast.Subscript) and isinstance(owner := value_of(node.value), _CONTAINERS):
            key, items = ast.literal_eval(node.slice), owner
            if not isinstance(items, dict) or key in items:  # A defaultdict would grow.
                return items[key]
        raise LookupError

    try:
        return value_of(ast.parse(path, mode="eval").body)
    except (LookupError, AttributeError, TypeError, ValueError, SyntaxError):
        return _UNKNOWN


def _is_safe(owner: Any, name: str) -> bool:
    """Whether reading this attribute runs no property but torch's, which compute nothing across ranks."""
    found = inspect.getattr_static(owner, name, None)
    is_subclass = isinstance(owner, Tensor) and type(owner) not in (Tensor, nn.Parameter)
    if is_subclass and inspect.isdatadescriptor(found):
        return name in _METADATA
    getter = getattr(found, "fget", None) or getattr(found, "func", None)
    is_property = getter is not None and hasattr(type(found), "__get__")
    return not is_property or str(getattr(getter, "__module__", "")).startswith("torch.")


def _kind(owner: Any, name: str) -> str:
    found = inspect.getattr_static(owner, name, None)
    kinds = {
        "module": inspect.ismodule(found),
        "class": inspect.isclass(found),
        "property": inspect.isdatadescriptor(found),
        "function": inspect.isroutine(found),
    }
    return next((kind for kind, is_one in kinds.items() if is_one), "instance")

"""Finds the notebook's own statements that a pushed value is made from."""

from __future__ import annotations

import ast
import os
import symtable
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from parakit.errors import ParakitError

# Calls that give the same on every rank as they gave in the notebook.
_PURE = {"dict", "list", "tuple", "set", "range", "len", "min", "max", "int", "float", "str", "Path"}
_PURE |= {
    "Mesh",
    "Layout",
    "ShardingPlan",
    "Colwise",
    "Rowwise",
    "Tablewise",
    "with_ranks",
    "tensor",
    "arange",
}
_CONTAINER_CHANGES = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update"}
_CONTAINER_CHANGES |= {"setdefault", "popitem", "add", "discard"}
_ONLY_READING = {"print", "display", "show", "explore", "plot", "len", "push", "run", "execute"}
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Statement(NamedTuple):
    source: str
    binds: set[str]
    changes: set[str]
    reads: set[str]
    repeatable: bool


class Definitions:
    """The top-level statements of the notebook's plain cells so far."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._statements: list[_Statement] = []
        self._modules: set[str] = set()
        self._values = {name: _literal(name, value) for name, value in values.items()}

    def note(self, node: ast.stmt, cell: str) -> None:
        first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
        whole_lines = "\n".join(cell.split("\n")[first - 1 : node.end_lineno])
        source = whole_lines if first < node.lineno else ast.get_source_segment(cell, node) or ""
        binds, reads = _names(source)
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._modules |= binds
        changes = set() if isinstance(node, _DEFINITIONS) else _changed(node) - self._modules
        repeatable = isinstance(node, _DEFINITIONS) or _is_pure(node)
        self._statements.append(_Statement(source, binds, changes, reads, repeatable))

    def scoped(self, expression: ast.expr, where: str, *, push: bool) -> str:
        """Code that evaluates an expression as the notebook did, without touching the ranks' own names."""
        source = ast.unparse(expression)
        arguments = [expression] if push else list(ast.iter_child_nodes(expression))[1:]
        if not all(map(_is_pure, arguments)):
            raise ParakitError(f"{source} is computed in the notebook. Compute it in a %%ranks cell instead.")
        last = f"globals().update({source})" if push else source
        needed = self._needed(_names(source)[1])
        if not needed:
            return last
        name = f"_from_{where.replace(' ', '_')}"
        body = indented("\n".join([*needed, last]))
        return f"def {name}():\n{body}\n\n\n{name}()"

    def _needed(self, names: set[str]) -> list[str]:
        """The statements behind these names, in their order."""
        chosen: set[int] = set()
        wanted, seen = [(name, len(self._statements)) for name in sorted(names)], set()
        while wanted:
            name, before = wanted.pop()
            is_new = (name, before) not in seen
            seen.add((name, before))
            if not is_new or name in self._values:
                continue
            for index in reversed(range(before)):
                statement = self._statements[index]
                if name not in statement.binds | statement.changes:
                    continue
                if not statement.repeatable:
                    raise ParakitError(
                        f"{name!r} is computed in the notebook ({statement.source.splitlines()[0]}). Pass "
                        f"values={{{name!r}: ...}}, or compute it in a %%ranks cell."
                    )
                chosen.add(index)
                is_function = statement.source.startswith(("def ", "class ", "async ", "@"))
                # A function's globals are read when it is shipped, not when it is defined.
                wanted += [
                    (read, len(self._statements) if is_function else index) for read in statement.reads
                ]
                if name in statement.binds and not statement.source.startswith(("import ", "if ", "for ")):
                    break
        given = [f"{name} = {self._values[name]}" for name in sorted(self._values.keys() & dict(seen).keys())]
        return given + [self._statements[index].source for index in sorted(chosen)]


def indented(code: str) -> str:
    """The code one level deeper. The inner lines of a string stay as they are."""
    strings = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant | ast.JoinedStr)]
    inner = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    lines = enumerate(code.split("\n"), start=1)
    return "\n".join(line if number in inner else textwrap.indent(line, "    ") for number, line in lines)


def _is_pure(node: ast.AST) -> bool:
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call)]
    return all(_callee(call) in _PURE | _CONTAINER_CHANGES for call in calls)


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _names(source: str) -> tuple[set[str], set[str]]:
    """The global names that a statement binds, and those that it reads."""
    top = symtable.symtable(source, "cell", "exec")
    binds = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    reads = {each.get_name() for each in top.get_symbols() if each.is_referenced()}
    reads |= {
        ast.unparse(each.target) for each in ast.walk(ast.parse(source)) if isinstance(each, ast.AugAssign)
    }
    scopes = top.get_children()
    while scopes:
        scope = scopes.pop()
        reads |= {each.get_name() for each in scope.get_symbols() if each.is_global()}
        scopes += scope.get_children()
    return binds, reads


def _changed(node: ast.stmt) -> set[str]:
    """The variables that a statement may change in place: `a[0] = 1`, `a.b = 1`, or `a.append(1)`."""
    targets: list[ast.expr] = []
    for each in ast.walk(node):
        if isinstance(each, ast.Attribute | ast.Subscript) and not isinstance(each.ctx, ast.Load):
            targets.append(each)
        elif isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute) and _mutates(each.func.attr):
            targets.append(each.func)
        elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):  # As in random.shuffle(a).
            reads_only = _callee(each.value) in _ONLY_READING | _CONTAINER_CHANGES
            targets += [] if reads_only else each.value.args
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        names |= {target.id} if isinstance(target, ast.Name) else set()
    return names


def _mutates(method: str) -> bool:
    return method.endswith(("_", "state_dict")) or method in _CONTAINER_CHANGES


def _literal(name: str, value: Any) -> str:
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ParakitError(
            f"values[{name!r}] must be a plain literal, not a {type(value).__name__}."
        ) from None
    return text

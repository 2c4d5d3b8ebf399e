"""A notebook's rank cells as a script for torchrun."""

from __future__ import annotations

import ast
import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from parakit.cluster.notebook.definitions import Definitions, indented
from parakit.cluster.notebook.options import help_request, parse_options
from parakit.errors import ParakitError

_SKIPPING_TAGS = {"no-export", "raises-exception"}
# Magics that run their code once and only watch it.
_TIMING = re.compile(r"^(%%(time|capture)\b.*\n|%time +)", re.MULTILINE)
_OPENING = '''"""From a notebook. Run it with: torchrun --standalone --nproc-per-node {size} SCRIPT"""

import os
import sys

import torch
import torch.distributed as dist

import parakit as pk

on_gpus = {on_gpus}
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
{too_few}dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
'''
# NCCL refuses two ranks on one GPU, and gloo alone lacks much of what CUDA tensors need.
_TOO_FEW_GPUS = """elif os.environ["LOCAL_RANK"] == "0":
    print("Running on the CPU: outside a notebook, each rank needs a GPU of its own.", file=sys.stderr)
"""
_CLOSING = "dist.barrier()\ndist.destroy_process_group()\n"


class _Part(NamedTuple):
    """What runs on one set of ranks, from their start to their restart."""

    variable: str | None
    size: object
    device: str  # "cpu", "cuda" or "auto"
    blocks: list[str]
    problems: list[str]


def export_script(
    notebook: str | os.PathLike[str],
    script: str | os.PathLike[str],
    *,
    part: int | None = None,
    values: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes what a saved notebook runs on its ranks as a script that torchrun can run.

    That is its `%%ranks` cells and its `push`, `run` and `execute` statements, with the imports, functions,
    classes and constants that those use. `values` gives literals for the variables that the notebook
    computes. Cells that ended in an error or are tagged `no-export` are left out. Each `Cluster(...)` and
    `restart(...)` begins a part; where there are several, `part` chooses one, counting from 0.

    >>> import json, pathlib
    >>> cells = ["cluster = pk.Cluster(2)", "%%ranks 0\\nprint('hello')"]
    >>> notebook = {"cells": [{"cell_type": "code", "source": source} for source in cells]}
    >>> _ = pathlib.Path("train.ipynb").write_text(json.dumps(notebook))
    >>> pk.export_script("train.ipynb", "train.py")
    >>> print(pathlib.Path("train.py").read_text())  # doctest: +ELLIPSIS
    "...torchrun --standalone --nproc-per-node 2 SCRIPT...
    if rank in (0,):
        print('hello')
    ...
    """
    reader = _Reader(values or {})
    for number, source in _code_cells(Path(notebook).expanduser()):
        reader.read(source, f"cell {number}")
    parts = [each for each in reader.parts if each.blocks or each.problems]
    if not parts:
        raise ParakitError(f"{notebook} runs nothing on ranks. Has it been saved since you wrote its cells?")
    if part not in range(len(parts)) and (part is not None or len(parts) > 1):
        raise ParakitError(
            f"The notebook runs code on {len(parts)} set(s) of ranks, and a script has one. "
            f"Choose with part=, from 0 to {len(parts) - 1}."
        )
    chosen = parts[part or 0]
    if chosen.problems:
        listed = "".join(f"\n  {problem}" for problem in chosen.problems)
        raise ParakitError(f"Cannot export {notebook}:{listed}\nTag a cell 'no-export' to leave it out.")
    on_gpus = (
        "False"
        if chosen.device == "cpu"
        else 'torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])'
    )
    opening = _OPENING.format(
        size=chosen.size, on_gpus=on_gpus, too_few=_TOO_FEW_GPUS * (chosen.device == "cuda")
    )
    text = "\n".join([opening, *chosen.blocks, _CLOSING])
    try:
        with Path(script).expanduser().open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise ParakitError(f"{script} exists. Pass overwrite=True to replace it.") from None


class _Metadata(msgspec.Struct):
    tags: list[str] = []


class _Output(msgspec.Struct):
    output_type: str


class _Cell(msgspec.Struct):
    cell_type: Literal["code", "markdown", "raw"]
    source: str | list[str]
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    outputs: list[_Output] = []


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def _code_cells(path: Path) -> Iterator[tuple[int, str]]:
    try:
        cells = msgspec.convert(json.loads(path.read_bytes()), _Notebook).cells
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ParakitError(f"Cannot read {path} as a notebook: {error}") from None
    for number, cell in enumerate(cells, start=1):
        failed = any(output.output_type == "error" for output in cell.outputs)
        if cell.cell_type == "code" and not failed and _SKIPPING_TAGS.isdisjoint(cell.metadata.tags):
            yield number, "".join(cell.source)


class _Reader:
    """Goes through the cells in order, and sorts what they run on ranks into parts."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.parts = [_Part(None, "N", "auto", [], [])]
        self._open = list(self.parts)  # The last is the one that `%%ranks` runs on.
        self._clusters: set[str] = set()
        self._is_paused = False
        self._functions: dict[str, str] = {}  # the notebook's, and its classes
        self._definitions = Definitions(values)

    def read(self, source: str, where: str) -> None:
        from IPython.core.inputtransformer2 import TransformerManager

        source = _TIMING.sub("", source)
        first_line, _, body = source.lstrip().partition("\n")
        try:
            if first_line.split()[:1] == ["%%ranks"]:
                options = parse_options(first_line.removeprefix("%%ranks"))
                if body.strip() != "%debug" and not help_request(body):
                    self._add(options.cluster, where, body, options.ranks)
                return
            python = TransformerManager().transform_cell(source)
            for statement in ast.parse(python).body:
                self._read_statement(statement, python, where)
        except SyntaxError as error:
            self.parts[-1].problems.append(f"{where} is not plain Python: {(error.text or '').strip()}")
        except ParakitError as error:
            self.parts[-1].problems.append(f"{where}: {error}")

    def _read_statement(self, statement: ast.stmt, python: str, where: str) -> None:
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        for call in calls if not isinstance(statement, ast.FunctionDef | ast.ClassDef) else ():
            owner, _, method = ast.unparse(call.func).rpartition(".")
            if self._hides_rank_work(call):
                raise ParakitError(
                    "what runs on the ranks from inside a function or a magic is not exported."
                )
            if method == "Cluster" or (method == "attach" and owner.endswith("Cluster")):
                targets = list(statement.targets) if isinstance(statement, ast.Assign) else []
                targets += [item.optional_vars for item in getattr(statement, "items", ())]
                self._begin_part(ast.unparse(targets[0]) if targets and targets[0] else None, call)
            elif owner in self._clusters and method == "restart":
                self._begin_part(owner, call, self._part_of(owner))
            elif owner in self._clusters and method in ("pause", "resume"):
                self._is_paused = method == "pause"
            elif owner in self._clusters and method == "stop":
                raise ParakitError(f"{owner}.stop() ends a loop from outside, which a script cannot do.")
            elif owner in self._clusters and method == "close":
                self._open = [part for part in self._open if part.variable != owner]
            elif owner in self._clusters and method in ("push", "run", "execute"):
                if getattr(statement, "value", None) is not call:
                    raise ParakitError(f"{owner}.{method}() is exported only as a statement of its own.")
                self._add_call(owner, method, call, where)
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            self._functions[statement.name] = ast.unparse(statement)
        self._definitions.note(statement, python)

    def _hides_rank_work(self, call: ast.Call) -> bool:
        """Whether a magic, or a function or class of the notebook's, could run something on the ranks."""
        name, code = ast.unparse(call.func), ast.unparse(call).replace("\\n", " ")
        if name not in self._functions and not name.endswith(("run_cell_magic", "run_line_magic")):
            return False
        unread = dict(self._functions)
        while called := [each for each in unread if re.search(rf"\b{each}\(", code)]:
            code = "\n".join([code, *map(unread.pop, called)])
        is_handed_one = not self._clusters.isdisjoint(map(ast.unparse, call.args))
        owners = [r"\w+"] if is_handed_one else map(re.escape, self._clusters)
        return "%%ranks" in code or any(
            re.search(rf"\b{each}\.(push|run|execute)\(", code) for each in owners
        )

    def _begin_part(self, variable: str | None, call: ast.Call, earlier: _Part | None = None) -> None:
        size = earlier.size if earlier else "N"
        for given in [*call.args[:1], *(each.value for each in call.keywords if each.arg == "world_size")]:
            size = given.value if isinstance(given, ast.Constant) else "N"
        keywords = set(map(ast.unparse, call.keywords))
        device = "cuda" if keywords & {"device='cuda'", "share_gpu=True"} else "auto"
        device = earlier.device if earlier else "cpu" if "device='cpu'" in keywords else device
        self._is_paused = False
        self.parts.append(_Part(variable, size, device, [], []))
        if earlier:
            self._open = [self.parts[-1] if part is earlier else part for part in self._open]
        else:
            self._open.append(self.parts[-1])
        self._clusters |= {variable} if variable else set()

    def _part_of(self, variable: str | None) -> _Part:
        return next((part for part in reversed(self.parts) if part.variable == variable), self.parts[-1])

    def _add_call(self, owner: str, method: str, call: ast.Call, where: str) -> None:
        if not call.args:
            raise ParakitError(f"pass the first argument of {method}() by position.")
        if method == "run":
            call = ast.Call(call.args[0], call.args[1:], call.keywords)
            self._add(owner, where, self._definitions.scoped(call, where, push=False), None)
            return
        try:
            ranks = next(
                (ast.literal_eval(each.value) for each in call.keywords if each.arg == "ranks"), None
            )
            code = ast.literal_eval(call.args[0]) if method == "execute" else None
        except ValueError:
            raise ParakitError(f"write the code and the ranks of {method}() as literals.") from None
        code = self._definitions.scoped(call.args[0], where, push=True) if code is None else code
        self._add(owner, where, code, (ranks,) if isinstance(ranks, int) else ranks)

    def _add(self, variable: str | None, where: str, code: str, ranks: Any) -> None:
        code = textwrap.dedent(code).strip("\n")
        if self._is_paused:
            raise ParakitError(
                "it runs while an earlier cell is paused. In a script it would run after that."
            )
        if ast.parse(code).body:
            guarded = code if ranks is None else f"if rank in {tuple(ranks)}:\n{indented(code)}"
            part = self._part_of(variable) if variable else self._open[-1]
            part.blocks.append(f"# {where}\n{guarded}\n")

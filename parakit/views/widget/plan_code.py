"""Writes the Python that builds one of a search's plans. Names appear only as string literals."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from parakit.sharding.plan.pipeline import Pipeline
from parakit.sharding.plan.styles import Colwise, Rowwise
from parakit.views.widget.code import mesh_code

if TYPE_CHECKING:
    from parakit.sharding.search.result import SearchResult

GIVEN_MODEL = (
    "\nimport parakit as pk\n\n# `model` is the one that was searched. It may be on the meta device."
)
_USE = (
    "# On every rank. For a model on the meta device, add init=True or load a checkpoint.",
    "# model = pk.shard(model, plan)",
    "# loss = pk.forward_backward(model, plan.share(batch))",
)
_LINE = 90


class _UnprintableError(Exception):
    """A value, such as a user's function, that has no source to give."""


def plan_code(found: SearchResult, number: int, model_code: str = GIVEN_MODEL) -> str:
    """Code that sets `mesh` and `plan`. `model_code` imports parakit and makes `model`."""
    candidate = found.candidates[number]
    arguments = ["model", "mesh"]
    for name, value in candidate.options.items():
        try:
            arguments.append(f"{name}={_value_code(value, found.model)}")
        except _UnprintableError:
            arguments.append(f"{name}=found.candidates[{number}].options[{name!r}]")
    call = f"plan = pk.auto_plan({', '.join(arguments)})"
    if len(call) > _LINE:
        call = "\n".join(["plan = pk.auto_plan(", *(f"    {argument}," for argument in arguments), ")"])
    body = [model_code, f"mesh = {mesh_code(candidate.mesh)}", call, "", *_USE, ""]
    return "\n".join(["import torch", *body])


def _value_code(value: object, model: nn.Module) -> str:
    def code(part: object) -> str:
        return _value_code(part, model)

    if value is None or type(value) in (bool, int, str) or isinstance(value, torch.dtype):
        return repr(value)
    if type(value) is float and math.isfinite(value):
        return repr(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{code(key)}: {code(item)}' for key, item in value.items())}}}"
    if isinstance(value, set | frozenset) and value:
        return f"{{{', '.join(sorted(map(code, value)))}}}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(code, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    if isinstance(value, type):
        # Asking the model finds a class wherever it was defined, a notebook included.
        for name, module in model.named_modules():
            if type(module) is value:
                return f"type(model.get_submodule({name!r}))"
    if type(value) in (Pipeline, Colwise, Rowwise):
        assert dataclasses.is_dataclass(value)
        given = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.init]
        parts = [
            code(part)
            if field.default is dataclasses.MISSING and not field.kw_only
            else f"{field.name}={code(part)}"
            for field, part in given
            if part != field.default
        ]
        return f"pk.{type(value).__name__}({', '.join(parts)})"
    raise _UnprintableError

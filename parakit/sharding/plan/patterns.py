"""Matches a plan's patterns against the names in a model."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn

from parakit.errors import ShardingError
from parakit.planning.dry_run import fold_name
from parakit.tensors.compat.fsdp import WRAPPER_NAMES

Target = TypeVar("Target")
# What a peft model puts before the names of the model in it.
_PEFT_PREFIX = "base_model.model."


def plain_name(name: str) -> str:
    """A name as it is in the model without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Each module under each of its names. A wrapper gives way to the module that it wraps."""
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def unique_names(model: nn.Module) -> dict[nn.Module, str]:
    """The first name of each module. One of torch's wrappers has that of the module in it, and its class."""
    names = {module: plain_name(name) for name, module in model.named_modules()}
    innermost = {name: module for module, name in names.items()}
    return {m: name if innermost[name] is m else f"{name}({type(m).__name__})" for m, name in names.items()}


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each parameter under each of its names."""
    return {plain_name(name): param for name, param in model.named_parameters(remove_duplicate=False)}


def select(pattern: str, targets: Mapping[str, Target]) -> dict[str, Target]:
    """The targets whose names fit. `*` is any text, and a leading `*.` may also be nothing."""
    body = ".*".join(map(re.escape, pattern.removeprefix("*.").split("*")))
    regex = re.compile((r"(.*\.)?" if pattern.startswith("*.") else "") + body, re.DOTALL)
    return {
        name: target
        for name, target in targets.items()
        if regex.fullmatch(name) or regex.fullmatch(name.removeprefix(_PEFT_PREFIX))
    }


def no_match(pattern: str, noun: str, names: Iterable[str]) -> ShardingError:
    """The error for a pattern that fits none of these names."""
    folded = list(dict.fromkeys(fold_name(name) for name in names if name))
    ending = pattern.rpartition(".")[2]

    def likeness(name: str) -> float:
        pairs = ((ending, name.rpartition(".")[2]), (pattern, name))
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    nearest = ", ".join(map(repr, sorted(folded, key=likeness, reverse=True)[:8]))
    choices = f"The nearest names are: {nearest}." if folded else "The name of the model itself is ''."
    return ShardingError(f"The pattern {pattern!r} matches no {noun} of the model. {choices}")

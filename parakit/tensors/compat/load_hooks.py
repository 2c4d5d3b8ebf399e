"""The hooks that `load_state_dict` runs, and a way to try them without changing the module."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

_CHECKPOINTED = "_checkpoint_wrapped_module"  # Its own hooks take this out of names, and put it back.


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks


def _is_from(hook: Any, package: str) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(package)


def has_own_load_hooks(module: nn.Module) -> bool:
    """Whether this very module loads in its own way. The hooks of torch's wrappers do not count."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict or any(
        not _is_from(hook, "torch.distributed") for table in _hook_tables(module) for hook in table.values()
    )


def key_prefix(module_name: str) -> str:
    """What the keys of a submodule start with in a state_dict."""
    return "".join(f"{part}." for part in module_name.split(".") if part and part != _CHECKPOINTED)


def versions_of(state: Any) -> Mapping[str, Any] | None:
    """What a state_dict records of each submodule's version, if it does."""
    return getattr(state, "_metadata", None)


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any] | None) -> dict[str, Any]:
    versioned = OrderedDict(state)
    versioned._metadata = copy.deepcopy(versions)  # type: ignore[attr-defined]
    return versioned


def can_replace_tensors(module: nn.Module) -> bool:
    """False for TorchScript, and for a module that reports the parameters of one that is not its child."""
    tables = [child._parameters for child in module.modules()]
    held = {id(tensor) for table in tables for tensor in table.values()}
    return all(isinstance(table, dict) for table in tables) and held >= set(map(id, module.parameters()))


@contextmanager
def replaced_tensors(module: nn.Module, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Inside, the modules hold stand-ins. Afterwards they have all their attributes back as they were.

    A copy of the module would not do: a hook may be a closure over the original.
    """
    tables = [vars(child) for child in module.modules()]
    held = [value for table in tables for value in table.values() if isinstance(value, dict | list | set)]
    kept = [(container, copy.copy(container)) for container in (*tables, *held)]
    twins: dict[int, torch.Tensor] = {}
    try:
        for child in module.modules():
            for table in (vars(child), child._parameters, child._buffers):
                for name, value in list(table.items()):
                    if isinstance(value, torch.Tensor):
                        if id(value) not in twins:
                            twins[id(value)] = stand_in(value)
                        table[name] = twins[id(value)]  # type: ignore[assignment]
            # FSDP's hooks would adopt the stand-ins as its parameters.
            for hooks in _hook_tables(child):
                for key in [key for key, hook in hooks.items() if _is_from(hook, "torch.distributed.fsdp")]:
                    del hooks[key]
        yield
    finally:
        for container, content in kept:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


@dataclass
class Findings:
    """What one `load_state_dict` has found. If it `is_complete`, every hook has had its say."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_complete: bool = False


@contextmanager
def watching_load(module: nn.Module) -> Iterator[Findings]:
    """The findings of a `load_state_dict` inside the block, also if it raises."""
    findings = Findings()

    def begin(*arguments: Any) -> None:
        findings.missing, findings.unexpected, findings.errors = arguments[-3:]

    def end(*arguments: Any) -> None:
        # torch goes on to add the missing and unexpected keys to its errors.
        findings.errors, findings.is_complete = list(findings.errors), True

    with module.register_load_state_dict_pre_hook(begin), module.register_load_state_dict_post_hook(end):
        yield findings


@contextmanager
def before_each_copy(module: nn.Module, prepare: Callable[[str, torch.Tensor, Any], Any]) -> Iterator[None]:
    """Has `load_state_dict` copy `prepare(key, target, value)`, for the value that other hooks have left."""

    def hook(child: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, target in (*child._parameters.items(), *child._buffers.items()):
            if target is not None and prefix + name in state:
                state[prefix + name] = prepare(prefix + name, target, state[prefix + name])

    with ExitStack() as handles:
        for child in module.modules():
            handles.enter_context(child._register_load_state_dict_pre_hook(partial(hook, child)))
        yield

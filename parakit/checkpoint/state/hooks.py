"""Lets a module's own load hooks take saved entries that do not fit it as they are.

The hooks run first on stand-ins, so that a load which they refuse has changed nothing.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from parakit.checkpoint.state.live import ModuleEntries
from parakit.checkpoint.state.lookup import ABSENT, Entries, dotted_prefixes
from parakit.checkpoint.state.requests import Requests, empty_like, take_place
from parakit.checkpoint.state.resolving import Resolver
from parakit.checkpoint.tree.nodes import Stored, StoredArray, children, is_subclass, join
from parakit.checkpoint.tree.tagged_json import numpy_dtype
from parakit.geometry.dtypes import dtype_name, is_lossless
from parakit.geometry.text import format_count
from parakit.tensors.compat import load_hooks
from parakit.tensors.compat.state import unwrapped_names
from parakit.tensors.describe import is_distributed, local_pieces


def has_hooks(module: nn.Module) -> bool:
    return _overrides_loading(module) or any(map(load_hooks.has_own_load_hooks, module.modules()))


def versions_for(saved: Any, entries: ModuleEntries, module: nn.Module) -> Mapping[str, Any] | None:
    """The versions of the submodules: those that `torch.save` has kept, over the module's own."""
    own, kept = load_hooks.versions_of(entries.raw), load_hooks.versions_of(saved)
    if not own or not kept:
        return own
    names = unwrapped_names(module, own)
    return {key: kept.get(name, version) for (key, version), name in zip(own.items(), names, strict=True)}


class HookedLoad:
    """`nodes` are the saved entries by name, and `misfits` the names that are absent, spare or misshapen.

    Once `hooks_help` has said yes, `missing` and `unexpected` are what the hooks leave of those, and `lossy`
    has the two dtypes of each copy that would need `cast`.
    """

    def __init__(self, module: nn.Module, entries: ModuleEntries, saved: Any, requests: Requests) -> None:
        self._module, self._entries, self._saved, self._requests = module, entries, saved, requests
        live, lookup = entries.by_name, Entries(saved)
        self.nodes = {name: node for name in live if (node := lookup.find(name)) is not ABSENT}
        self.misfits = {name for name, node in self.nodes.items() if not self._fits(live[name], node)}
        found = {id(live[name]): name for name in self.nodes if isinstance(live[name], torch.Tensor)}
        for name in live.keys() - self.nodes.keys():
            if id(live[name]) in found:  # One name of a tied tensor stands for all.
                self.nodes[name] = self.nodes[found[id(live[name])]]
            else:
                self.misfits.add(name)
        branches = {prefix for name in live for prefix in dotted_prefixes(name)}
        spare = dict(_spare_entries(saved, "", live, branches))
        self.nodes |= spare
        self.misfits |= spare.keys()
        self._retyped = {
            name
            for name, node in self.nodes.items()
            if name not in self.misfits and type(node) is Stored and isinstance(live[name], torch.Tensor)
            if self.saved_dtype(name) != live[name].dtype
        }
        self._is_transformed = False
        self.lossy: dict[str, tuple[str, str]] = {}
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._prefixes: dict[str, str] = {}
        self._module_names: dict[str, str] = {}
        self._scopes: set[str] = set()
        takes_strict = "strict" in inspect.signature(module.load_state_dict).parameters
        self._options = {"strict": True} if takes_strict else {}

    def hooks_help(self) -> bool:
        """Whether `load_state_dict` takes any entry that does not fit as it is."""
        if not self.misfits and not self._retyped:
            return False
        modules = dict(self._module.named_modules(remove_duplicate=False))
        names = unwrapped_names(self._module, modules)
        self._prefixes = dict(zip(names, map(load_hooks.key_prefix, modules), strict=True))
        self._module_names = dict(zip(modules, names, strict=True))
        hooked = {n for n, m in zip(names, modules.values(), strict=True) if load_hooks.has_own_load_hooks(m)}
        hooked |= {""} if _overrides_loading(self._module) else set()
        self._scopes = hooked & self._changed(self.misfits | self._retyped)
        if not self._scopes or not load_hooks.can_replace_tensors(self._module):
            return False
        # No hook sees these, so they stay out of `load_state_dict`.
        unseen = [name for name in self.nodes if name in self.misfits and not self.is_seen_by_hooks(name)]
        if any(name in self._entries.by_name for name in unseen):
            return False
        findings, error = self._rehearse(with_values=False)
        # These are how torch says that a meta tensor has no values to look at.
        with_values = isinstance(error, RuntimeError | TypeError) and not findings.is_complete
        if with_values:
            findings, error = self._rehearse(with_values=True)
        self.unexpected = unseen
        if error is None:
            return len(self.misfits) > len(unseen) or self._is_transformed
        if not findings.is_complete or findings.errors:
            return False
        self.missing = unwrapped_names(self._module, findings.missing)
        self.unexpected += unwrapped_names(self._module, findings.unexpected)
        self._options = {"strict": False}
        helped = self._is_transformed or {*self.missing, *self.unexpected} != self.misfits
        live, absent = self._entries.by_name, set(self.missing)
        filled = {id(v) for name, v in live.items() if name not in absent and isinstance(v, torch.Tensor)}
        self.missing = [name for name in self.missing if id(live.get(name)) not in filled]
        return helped and self._rehearse(with_values=with_values)[1] is None

    def is_seen_by_hooks(self, name: str) -> bool:
        """Whether a hook that deals with a misfit gets this entry too."""
        return not self._scopes.isdisjoint(("", *dotted_prefixes(name)))

    def saved_dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self._requests.checkpoint.tensors[self.nodes[name].name].dtype)

    def apply(self, values: Mapping[str, Any]) -> None:
        def prepare(key: str, target: torch.Tensor, value: Any) -> Any:
            return target if self._name_of(key) in self.lossy else _as_target_needs(target, value)

        with (
            load_hooks.before_each_copy(self._module, prepare),
            load_hooks.watching_load(self._module) as found,
        ):
            self._load(values)
        if found.missing and self._options.get("strict", True):
            warnings.warn(
                f"The load_state_dict of {type(self._module).__name__} has let the checkpoint lack "
                f"{format_count(len(found.missing), 'key')}, such as {found.missing[0]!r}. What is not in "
                "the checkpoint stays as it was.",
                stacklevel=2,
            )

    def _fits(self, live: Any, node: Any) -> bool:
        if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live) or is_subclass(node):
            return True
        return type(node) is Stored and self._requests.checkpoint.tensors[node.name].shape == live.shape

    def _changed(self, names: Collection[str]) -> set[str]:
        """The submodules that these entries lie in."""
        return {prefix for name in names for prefix in ("", *dotted_prefixes(name))}

    def _name_of(self, key: str) -> str:
        owner, _, leaf = key.rpartition(".")
        return join(self._module_names.get(owner, owner), leaf)

    def _load(self, values: Mapping[str, Any]) -> None:
        keys = dict(zip(self._entries.by_name, self._entries.raw, strict=False))
        state = {keys.get(name) or self._key_for(name): value for name, value in values.items()}
        versions = versions_for(self._saved, self._entries, self._module) or {}
        if not load_hooks.versions_of(self._saved):
            # What does not fit was not saved by this version, and hooks take none for the oldest.
            changed, names = self._changed(self.misfits), unwrapped_names(self._module, versions)
            versions = {
                key: versions[key] for key, n in zip(versions, names, strict=True) if n not in changed
            }
        self._module.load_state_dict(load_hooks.with_versions(state, versions), **self._options)

    def _key_for(self, name: str) -> str:
        """A name that the module lacks, with the wrappers of the submodules that it lies in."""
        owner = [prefix for prefix in ("", *dotted_prefixes(name)) if prefix in self._prefixes][-1]
        return self._prefixes[owner] + (name[len(owner) + 1 :] if owner else name)

    def _rehearse(self, *, with_values: bool) -> tuple[load_hooks.Findings, Exception | None]:
        live = self._entries.by_name
        seen = {id(live[name]) for name in live if with_values and self.is_seen_by_hooks(name)}
        given: dict[str, Any] = {}
        self.lossy = {}

        def note(key: str, target: torch.Tensor, value: Any) -> Any:
            name = self._name_of(key)
            if isinstance(value, torch.Tensor) and self.is_seen_by_hooks(name):
                self._is_transformed |= name in self._retyped and value is not given[name]
                dtypes = dtype_name(value.dtype), dtype_name(target.dtype)
                if not (self._requests.cast or is_lossless(*dtypes)):
                    self.lossy[name] = dtypes
            return value

        with (
            warnings.catch_warnings(action="ignore"),
            load_hooks.replaced_tensors(self._module, lambda t: _stand_in(t, is_real=id(t) in seen)),
            load_hooks.watching_load(self._module) as findings,
            load_hooks.before_each_copy(self._module, note),
        ):
            try:
                for name in self.nodes:
                    if (is_seen := self.is_seen_by_hooks(name)) or name not in self.misfits:
                        given[name] = self._trial_value(name, is_real=with_values and is_seen)
                self._load(given)
            except Exception as error:
                return findings, error
        return findings, None

    def _trial_value(self, name: str, *, is_real: bool) -> Any:
        checkpoint = self._requests.checkpoint

        def leaf(node: Any, like: Any, path: str) -> Any:
            if isinstance(node, StoredArray):
                return np.zeros(node.shape, numpy_dtype(node.dtype))
            if type(node) is not Stored:
                return like
            spec = checkpoint.tensors[node.name]
            if is_real:
                return checkpoint.read(node.name)
            return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")

        like = self._entries.by_name.get(name)
        if isinstance(like, torch.Tensor):
            like = _stand_in(like, is_real=False)
        return Resolver(leaf, self._requests.allow_pickle).build(self.nodes[name], like, name)


def _overrides_loading(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict


def _spare_entries(node: Any, path: str, live: Collection[str], branches: set[str]) -> Iterator[Any]:
    """The saved (name, node) pairs that the module has no entry for. A dict for a submodule is opened."""
    for key, child in children(node):
        name = join(path, key)
        if name in branches and children(child):
            yield from _spare_entries(child, name, live, branches)
        elif name not in live and not any(prefix in live for prefix in dotted_prefixes(name)):
            yield name, child


def _stand_in(tensor: torch.Tensor, *, is_real: bool) -> torch.Tensor:
    device = "cpu" if is_real else "meta"
    if nn.parameter.is_lazy(tensor):
        return type(tensor)(device=device, dtype=tensor.dtype)  # type: ignore[call-arg]
    blank = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _as_target_needs(target: torch.Tensor, value: Any) -> Any:
    """Gives a meta target memory, and a sharded one its share of a whole value."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(target) or value.shape != target.shape:
        return value
    if target.is_meta:
        take_place(empty_like(target, target.dtype), target)
    if is_distributed(value) or not is_distributed(target):
        return value
    share = empty_like(target, target.dtype)
    for box, local in local_pieces(share):
        local.copy_(value.detach()[box.slices])
    return share

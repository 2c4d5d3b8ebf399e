"""Walks a live state beside a saved tree, and notes what a load has to read and to do."""

from __future__ import annotations

import copy
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from parakit.checkpoint.formats.native.manifest import FORMAT
from parakit.checkpoint.state import subclasses
from parakit.checkpoint.state.hooks import HookedLoad, has_hooks, versions_for
from parakit.checkpoint.state.live import (
    ModuleEntries,
    ParameterName,
    examine,
    is_stateful,
    module_entries,
    parameters_in,
)
from parakit.checkpoint.state.lookup import ABSENT, Entries, dotted_prefixes, is_container
from parakit.checkpoint.state.optimizers import OptimizerMatch
from parakit.checkpoint.state.per_rank import PerRank
from parakit.checkpoint.state.requests import Requests, empty_like
from parakit.checkpoint.tree.nodes import (
    SEQUENCES,
    SUBCLASS_KEY,
    Foreign,
    Pickled,
    SavedPerRank,
    Stored,
    TextKeyed,
    children,
    describe,
    is_hollow,
    is_subclass,
    join,
    leaves,
    rebuild,
)
from parakit.errors import CheckpointError
from parakit.geometry.text import format_count
from parakit.planning.matching import Problem, similar_name
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.load_hooks import with_versions
from parakit.tensors.compat.state import customises_loading
from parakit.tensors.describe import is_distributed

_MOST_HINTS = 20
_USUAL_TENSORS = frozenset({torch.Tensor, nn.Parameter, DTensor})


class Restoration:
    """After the walk, `requests` has the tensors to fill, and `actions` what is to be done once they are.

    `claimed` are the saved paths that this rank takes whole, and `unexpected` those that it has no place
    for; another rank may have one.
    """

    def __init__(
        self, state: Any, tree: dict[Any, Any], requests: Requests, origins: Mapping[str, str]
    ) -> None:
        self.requests, self.actions = requests, list[Callable[[], Any]]()
        self.claimed: list[str] = []
        self._spare: list[tuple[str, Any]] = []
        self._missing: list[tuple[str, Any]] = []
        self._names: dict[int, list[ParameterName]] = defaultdict(list)
        self._optimizers: list[tuple[torch.optim.Optimizer, Any, str]] = []
        self._scheduled: set[int] = set()

        if is_stateful(state):
            self._restore(state, tree, "", in_place=True, loose=False)
        elif isinstance(state, MutableMapping):
            self._container(state, tree, "", in_place=True, loose=False, chooses=True)
        else:
            raise CheckpointError(
                f"The state to fill must be a dict or a module, not a {type(state).__name__}. "
                'Give it its saved name, as in {"model": model}.'
            )
        # Optimizer state goes by the names of its parameters, so optimizers wait until every module is known.
        for optimizer, saved, path in self._optimizers:
            match = OptimizerMatch(optimizer, saved, path, requests)
            match.pair(self._names, origins, is_scheduled=id(optimizer) in self._scheduled)
            self.claimed += match.claimed
            self._spare += [(name, None) for name in match.spare]
            self.actions.append(match.apply)
        self._report_missing(tree)
        # A further name of a tensor that is loaded anyway is not worth a complaint.
        used = {requests.stored_name(name) for name in requests.by_name} if self._spare else set()
        self.unexpected = [
            path
            for path, leaf in self._spare
            if not (isinstance(leaf, Stored) and requests.stored_name(leaf.name) in used)
        ]

    def _restore(self, live: Any, saved: Any, path: str, *, in_place: bool, loose: bool) -> Any:
        """The value that `live` has after the load. If `loose`, tensors may change in number and shape."""
        if isinstance(live, PerRank):
            return self._per_rank(live, saved, path)
        is_template = _holds_state(live, tensors_count=not loose)
        if not is_template:
            self.claimed.append(path)
            return self.requests.build(saved, live, path)
        if isinstance(live, torch.Tensor | torch.Generator):
            if isinstance(live, torch.Tensor) and is_subclass(saved) and subclasses.is_wrapper(live):
                self._subclass(live, saved, path)
                return live
            self.claimed.append(path)
            if not isinstance(saved, Stored):
                return self._mistyped(live, saved, path)
            if isinstance(live, torch.Tensor):
                self.requests.fill(live, saved.name, path)
            else:
                state = live.get_state()
                self.requests.fill(state, saved.name, path)
                self.actions.append(partial(live.set_state, state))
            return live
        if is_stateful(live) and not isinstance(live, nn.Module | torch.optim.Optimizer):
            self._object(live, saved, path, loose=loose)
        elif not is_container(saved):
            return self._mistyped(live, saved, path)
        elif isinstance(live, nn.Module):
            self._module(live, saved, path)
        elif isinstance(live, torch.optim.Optimizer):
            self._optimizers.append((live, saved, path))
        else:
            return self._container(live, saved, path, in_place=in_place, loose=loose)
        return live

    def _subclass(self, live: torch.Tensor, saved: dict[str, Any], path: str) -> None:
        """Fills the inner tensors of a wrapper, which must be like the saved one in all else."""
        self.claimed.append(path)
        if saved[SUBCLASS_KEY] == subclasses.SHARDED:
            if (share := self.requests.own_share(saved, live, path)) is not None:
                self._restore(local_tensor(live), share, path, in_place=True, loose=False)
            return
        own = subclasses.take_apart(live)
        for key in (SUBCLASS_KEY, "shape", "context"):
            found = self.requests.build(saved.get(key), own.get(key), join(path, key))
            if found != own.get(key):
                detail = f"was saved with the {key} {found!r}, but the target has {own.get(key)!r}"
                self.requests.problems.append(Problem("type", path, detail))
                return
        if live.is_meta:
            detail = "is a tensor subclass on the meta device; give it memory first, with to_empty"
            self.requests.problems.append(Problem("type", path, detail))
            return
        self._container(own["inner"], saved["inner"], join(path, "inner"), in_place=True, loose=False)

    def _object(self, live: Any, saved: Any, path: str, *, loose: bool) -> None:
        own, is_scheduler = live.state_dict(), isinstance(live, torch.optim.lr_scheduler.LRScheduler)
        may_be_mapping = is_container(saved) or isinstance(saved, Pickled | Foreign)
        if isinstance(saved, SavedPerRank) or (isinstance(own, Mapping) and not may_be_mapping):
            self._mistyped(live, saved, path)
            return
        if is_scheduler and isinstance(saved, dict):
            # A scheduler takes any dict for its state. Releases add or drop a setting, but do not do both.
            ours, theirs = _settings(own), _settings(saved)
            if ours - theirs and theirs - ours:
                detail = (
                    f"was saved from another kind of scheduler, with {', '.join(sorted(theirs - ours))} and "
                    f"without {', '.join(sorted(ours - theirs))}"
                )
                self.claimed.append(path)
                self.requests.problems.append(Problem("type", path, detail))
                return
        if not loose:  # A PerRank has its own rule for another number of ranks.
            _warn_of_resized_loader(live, path, self.requests)
        self._scheduled.add(id(getattr(live, "optimizer", None)))
        # Which of a scheduler's tensor rates are one object changes from step to step: they are no ties.
        state = self._restore(own, saved, path, in_place=False, loose=loose or is_scheduler)
        self.actions.append(partial(live.load_state_dict, state))

    def _container(
        self, live: Any, saved: Any, path: str, *, in_place: bool, loose: bool, chooses: bool = False
    ) -> Any:
        entries = Entries(saved)
        items = dict(live) if isinstance(live, Mapping) else dict(enumerate(live))
        changed = {}
        for key, value in items.items():
            node, inner = entries.find(key), join(path, key)
            if type(node) is Stored and type(value) in _USUAL_TENSORS and not loose:  # A short cut.
                self.claimed.append(inner)
                self.requests.fill(value, node.name, inner)
            elif node is ABSENT:
                if not (isinstance(saved, TextKeyed) and is_hollow(value)):
                    self._missing.append((inner, value))
            elif (new := self._restore(value, node, inner, in_place=in_place, loose=loose)) is not value:
                changed[key] = new
        if not chooses:
            self._spare += entries.beyond(items, path)
        if not changed:
            return live if in_place or isinstance(live, tuple) else copy.copy(live)
        if isinstance(live, tuple):
            return rebuild(live, (items | changed).values())
        # What an object's state_dict() returns may be its own dict, which its load_state_dict() may clear.
        target = live if in_place else copy.copy(live)
        self.actions += [partial(operator.setitem, target, key, value) for key, value in changed.items()]
        return target

    def _module(self, module: nn.Module, saved: Any, path: str) -> None:
        raw, by_name = entries = module_entries(module)
        for key, parameter in parameters_in(module, path):
            self._names[key].append(parameter)
        hooked = HookedLoad(module, entries, saved, self.requests) if has_hooks(module) else None
        if hooked is not None and hooked.hooks_help():
            self._through_hooks(hooked, by_name, path)
        else:
            self._as_it_is(module, entries, saved, path)
        held = {id(entry) for entry in raw.values()}
        for name, buffer in module.named_buffers():
            if buffer.is_meta and id(buffer) not in held:
                detail = (
                    "is a buffer on the meta device that no checkpoint holds, as it is not persistent. "
                    "Compute it first; pk.shard does"
                )
                self.requests.problems.append(Problem("missing", join(path, name), detail))

    def _as_it_is(self, module: nn.Module, entries: ModuleEntries, saved: Any, path: str) -> None:
        held = set(map(id, entries.raw.values()))
        restored = self._container(entries.by_name, saved, path, in_place=True, loose=False)

        def load_state_dict() -> None:
            state = dict(zip(entries.raw, restored.values(), strict=True))
            module.load_state_dict(with_versions(state, versions_for(saved, entries, module)))

        # The tensors are filled in place, so torch's slow walk is needed only where it does something more.
        if customises_loading(module) or not held <= set(map(id, (*module.parameters(), *module.buffers()))):
            self.actions.append(load_state_dict)

    def _through_hooks(self, hooked: HookedLoad, live: dict[str, Any], path: str) -> None:
        values, buffers = {}, dict[int, torch.Tensor]()
        seen = {id(value) for name, value in live.items() if hooked.is_seen_by_hooks(name)}
        for name, node in hooked.nodes.items():
            inner = join(path, name)
            target: Any = live.get(name)
            if name not in hooked.misfits:
                # A hook may move this entry to another name, so it is not read into the module itself.
                is_tensor = type(node) is Stored and isinstance(target, torch.Tensor)
                if id(target) in seen and is_tensor and not isinstance(examine(target), str):
                    if id(target) not in buffers:
                        buffers[id(target)] = empty_like(target, hooked.saved_dtype(name))
                    target = buffers[id(target)]
                values[name] = self._restore(target, node, inner, in_place=True, loose=False)
            elif hooked.is_seen_by_hooks(name):
                values[name] = self.requests.build(node, None, inner)
        self.claimed += [join(path, name) for name in hooked.misfits.difference(hooked.unexpected)]
        for name, (given, wanted) in hooked.lossy.items():
            detail = f"comes from the load hooks as {given}, but the target is {wanted}; pass cast=True"
            self.requests.problems.append(Problem("dtype", join(path, name), detail))
        self._missing += [(join(path, name), None) for name in hooked.missing]
        self._spare += [(join(path, name), None) for name in hooked.unexpected]
        self.actions.append(partial(hooked.apply, values))

    def _per_rank(self, live: PerRank, saved: Any, path: str) -> PerRank:
        self.claimed.append(path)
        is_own = isinstance(saved, SavedPerRank)
        for node in self.requests.own_part(saved, path, live.on_resize) if is_own else [saved]:
            if is_own and live.on_resize == "gather" and not any(node is part for part in saved.values()):
                value = self.requests.build(node, None, path)
            else:
                spare = len(self._spare)
                value = self._restore(live.value, node, path, in_place=True, loose=True)
                # No other rank can have a place for what is this rank's own.
                self.requests.problems += [unexpected(name) for name, _ in self._spare[spare:]]
                del self._spare[spare:]
            self.actions.append(partial(setattr, live, "value", value))
        return live

    def _mistyped(self, live: Any, saved: Any, path: str) -> Any:
        self.claimed.append(path)
        if isinstance(saved, SavedPerRank):
            detail = "was saved as a PerRank; wrap it in pk.PerRank(...) to load it"
        else:
            detail = f"was saved as {describe(saved)}, but the target is {type(live).__name__}"
        self.requests.problems.append(Problem("type", path, detail))
        return live

    def _report_missing(self, tree: dict[Any, Any]) -> None:
        drops_empty_dicts = self.requests.checkpoint.format != FORMAT
        missing = [
            path
            for path, value in self._missing
            if not (isinstance(value, torch.Tensor) and self.requests.is_filled(value))
            and not (drops_empty_dicts and is_hollow(value))
        ]
        if not missing:
            return
        names = [name for name, _ in leaves(tree)]
        taken = {*self.claimed, *(prefix for name in self.claimed for prefix in dotted_prefixes(name))}
        every_name = dict.fromkeys(part for name in names for part in (*dotted_prefixes(name), name))
        candidates = [name for name in every_name if name not in taken]
        keys = [name for name in every_name if "." not in name]
        for count, path in enumerate(missing):
            near = similar_name(path, candidates) if count < _MOST_HINTS else None
            hint = f"; did you mean {near!r}?" if near else ""
            if not near and "." not in path and count < _MOST_HINTS:
                hint = f", whose top-level keys are: {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}"
            self.requests.problems.append(Problem("missing", path, f"is not in the checkpoint{hint}"))


def unexpected(path: str) -> Problem:
    return Problem("unexpected", path, "is in the checkpoint but not in the target")


def _warn_of_resized_loader(live: Any, path: str, requests: Requests) -> None:
    """A data loader counts its own rank's batches, unless its sampler counts those of all."""
    if isinstance(live, DataLoader) and not type(live.batch_sampler).__module__.startswith("parakit."):
        before, now = requests.checkpoint.world_size, requests.world_size
        if before != now:
            warnings.warn(
                f"{path!r} is a {type(live).__name__} that was saved on {format_count(before, 'rank')}. On "
                f"{now}, its position skips or repeats samples. Give it a pk.Sampler as its batch_sampler, "
                "which resumes on any number of ranks, or leave it out of this load.",
                stacklevel=2,
            )


def _settings(state: Mapping[Any, Any]) -> set[str]:
    """The public attributes in a scheduler's state, but for the one that torch has dropped from all."""
    return {str(key).partition(".")[0] for key in state if not str(key).startswith("_")} - {"verbose"}


def _holds_state(value: Any, *, tensors_count: bool) -> bool:
    """Whether a value must match the checkpoint, rather than be replaced by what was saved."""
    if isinstance(value, torch.Tensor):
        return (tensors_count or is_distributed(value)) and not nn.parameter.is_lazy(value)
    if isinstance(value, PerRank | torch.Generator) or is_stateful(value):
        return True
    inner = (
        value.items()
        if isinstance(value, Mapping)
        else children(value)
        if isinstance(value, SEQUENCES)
        else ()
    )
    return any(_holds_state(child, tensors_count=tensors_count) for _, child in inner)

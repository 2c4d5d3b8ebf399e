"""Matches an optimizer with a saved one, parameter by parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from parakit.checkpoint.state.live import ParameterName
from parakit.checkpoint.state.lookup import ABSENT, Entries, as_list, is_container
from parakit.checkpoint.state.requests import Requests, empty_like
from parakit.checkpoint.tree.nodes import SavedOptimizer, Stored, children, is_subclass, join
from parakit.geometry.dtypes import dtype_name, is_lossless
from parakit.planning.matching import Problem, similar_name

# These say how this machine computes a step, not what the step is, so they stay as the optimizer has them.
_OWN_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Older releases of torch did not save these.
_NEWER_OPTIONS = ("maximize", "decoupled_weight_decay")
# These are plain scalars, even for a parameter that is a scalar too.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# For formats that do not record the parameters' shapes: the state that is known to have them.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")
_MOST_HINTS = 5


class _Form(NamedTuple):
    """What one tensor of a parameter's state is to be. If it `follows`, it is laid out as its parameter."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    follows: bool
    is_counter: bool


class OptimizerMatch:
    """`claimed` and `spare` are the saved parameters, as dotted paths, that this rank has and has not."""

    def __init__(self, optimizer: torch.optim.Optimizer, saved: Any, path: str, requests: Requests) -> None:
        self._optimizer, self._saved, self._path, self._requests = optimizer, saved, path, requests
        self.claimed: list[str] = []
        self.spare: list[str] = []
        self._packed: dict[str, Any] | None = None

        state, groups = map(Entries(saved).find, ("state", "param_groups"))
        groups = [group for group in as_list(groups) if isinstance(group, dict)]
        self._state_node = state if is_container(state) else {}
        self._state = Entries(self._state_node)
        self._options = [_options(group) for group in groups]
        self._members = [as_list(Entries(group).find("params")) for group in groups]
        self._group_of = {key: index for index, keys in enumerate(self._members) for key in keys}
        self._kinds = saved.parameters if isinstance(saved, SavedOptimizer) else {}

    def pair(
        self, names: Mapping[int, list[ParameterName]], origins: Mapping[str, str], *, is_scheduled: bool
    ) -> None:
        """Finds the saved state and options for every parameter and group, or the problems."""
        if not self._is_same_kind():
            self.claimed.append(self._path)
            return
        keys, packed = self._keys(names, origins), self._optimizer.state_dict()
        state, groups, sources = dict(packed["state"]), list[Any](), list[int]()
        for group, own in zip(self._optimizer.param_groups, packed["param_groups"], strict=True):
            index, held_in = len(groups), set()
            for position, parameter in zip(own["params"], group["params"], strict=True):
                if id(parameter) in keys:
                    held_in.add(self._group_of[keys[id(parameter)]])
                    self._restore_state(state, position, parameter, keys[id(parameter)])
            if not own["params"] and len(packed["param_groups"]) == len(self._options):
                held_in = {index}
            groups.append(own | self._group_options(own, index, sorted(held_in), sources))
            sources += sorted(held_in)
        if is_scheduled and len(groups) == len(self._options) and sources != sorted(sources):
            self._problem("type", "param_groups", "are in another order than the scheduler's saved rates")

        self._restore_shared(state)
        standard = ("state", "param_groups")
        extras = {key: node for key, node in children(self._saved) if str(key).split(".")[0] not in standard}
        self._packed = packed | self._requests.build(extras, packed, self._path)
        self._packed |= {"state": state, "param_groups": groups}
        used = set(keys.values())
        for key in self._group_of:
            (self.claimed if key in used else self.spare).append(join(self._path, f"state.{key}"))

    def apply(self) -> None:
        if self._packed is None:
            return
        self._optimizer.load_state_dict(self._packed)
        # torch casts all state to its parameter's dtype, which rounds float32 moments of a bfloat16 weight.
        for group, own in zip(self._optimizer.param_groups, self._packed["param_groups"], strict=True):
            for parameter, position in zip(group["params"], own["params"], strict=True):
                held = self._optimizer.state.get(parameter, {})
                for key, value in children(self._packed["state"].get(position)):
                    now = held.get(key)
                    if isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor):
                        if now.dtype != value.dtype and key != "step":
                            held[key] = value.to(now.device)
                    elif isinstance(value, str) and key in held:
                        held[key] = value

    def _is_same_kind(self) -> bool:
        if not self._options:
            self._problem("type", "", "was not saved as an optimizer: it has no param_groups")
            return False
        known = {*_OWN_OPTIONS, *_NEWER_OPTIONS}.union(*self._options)
        lacking = [key for key in self._optimizer.defaults if key not in known]
        if lacking:
            self._problem(
                "type", "", f"was saved from another kind of optimizer, without {', '.join(lacking)}"
            )
        return not lacking

    def _keys(self, names: Mapping[int, list[ParameterName]], origins: Mapping[str, str]) -> dict[int, Any]:
        """The saved key for the id of each parameter that has one."""
        groups = self._optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        given = {
            id(parameter): name
            for group in groups
            for parameter, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        is_one_module = len({names[id(p)][0].prefix for p in parameters if id(p) in names}) == 1
        in_order = list(self._group_of)
        keys: dict[int, Any] = {}
        taken, missing = set(), []
        for position, parameter in enumerate(parameters):
            own = names.get(id(parameter), [])
            candidates: list[Any] = [*self._candidates(own, origins, is_one_module), position]
            if not own:
                candidates.insert(0, given.get(id(parameter)))
                candidates += in_order[position : position + 1] if len(in_order) == len(parameters) else []
            key = next((key for key in candidates if key in self._group_of and key not in taken), ABSENT)
            if key is ABSENT:
                missing.append(own[0].name if own else str(position))
            else:
                keys[id(parameter)] = key
                taken.add(key)
        spare = [str(key) for key in in_order if key not in taken]
        for count, name in enumerate(missing):
            near = similar_name(name, spare) if count < _MOST_HINTS else None
            hint = f"; did you mean {near!r}?" if near else ""
            if name.isdecimal():
                hint = "; put the module that holds this parameter in the state too, so that it has a name"
            self._problem("missing", f"state.{name}", f"is not among the saved optimizer's parameters{hint}")
        return keys

    def _candidates(
        self, own: list[ParameterName], origins: Mapping[str, str], is_one_module: bool
    ) -> Iterator[str]:
        """What the saved optimizer may call a parameter with these names, the surest first."""
        prefix = self._saved.prefix if isinstance(self._saved, SavedOptimizer) else None
        paths = [origins.get("".join(name), "".join(name)) for name in own]
        if prefix is not None:
            yield from (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
        if prefix != "" and is_one_module:
            # The saved names count from a module, under whichever key that is now.
            for name, path in zip(own, paths, strict=True):
                yield (
                    path.removeprefix(name.prefix) if path.startswith(name.prefix) else path.partition(".")[2]
                )
        if prefix is None:
            yield from paths

    def _restore_state(self, state: dict[Any, Any], position: Any, parameter: torch.Tensor, key: Any) -> None:
        """Puts a parameter's saved state into `state`: all of it, or nothing if any of it does not fit."""
        node, path = self._state.find(key), join(self._path, f"state.{key}")
        if node is ABSENT:
            state.pop(position, None)
            return
        if not isinstance(node, dict):
            state[position] = self._requests.build(node, None, path)
            return
        count = len(self._requests.problems)
        forms = {
            n: self._form(parameter, key, n, child) for n, child in node.items() if type(child) is Stored
        }
        if len(self._requests.problems) > count:
            return
        held, entries = self._optimizer.state.get(parameter, {}), {}
        for name, child in node.items():
            if name in forms:
                entries[name] = _tensor_for(forms[name], parameter, held.get(name))
                self._requests.fill(entries[name], child.name, join(path, name))
            else:
                like = parameter if is_subclass(child) else None
                entries[name] = self._requests.build(child, like, join(path, name))
        state[position] = entries

    def _restore_shared(self, state: dict[Any, Any]) -> None:
        """Puts in the entries that belong to no parameter, such as the one step count of MADGRAD."""
        known, is_native = set(self._group_of), isinstance(self._saved, SavedOptimizer)
        texts = set(map(str, known))
        heads = {text.partition(".")[0] for text in texts}
        for key, node in children(self._state_node):
            if str(key) in texts:
                continue
            if is_native or (str(key).isidentifier() and str(key) not in heads):
                state[key] = self._requests.build(node, None, join(self._path, f"state.{key}"))
                known.add(key)
        # Anything else is some parameter's state under another name, which would start blank without it.
        self.spare += [name for name, _ in self._state.beyond(known, join(self._path, "state"))]

    def _form(self, parameter: torch.Tensor, key: Any, name: str, node: Stored) -> _Form:
        saved = self._requests.checkpoint.tensors[node.name]
        recorded = self._kinds.get(key)
        if nn.parameter.is_lazy(parameter):  # It gets its shape in this very load, from the checkpoint.
            shape = recorded[0] if recorded else saved.shape
        else:
            shape = tuple(parameter.shape)
        if recorded is None and name in _MOMENTS:
            weight = None if saved.dtype == dtype_name(parameter.dtype) else self._saved_dtype(parameter, key)
            # If the weight is nowhere to be found, only `cast` says that the state is to change.
            recorded = (
                saved.shape,
                weight or (saved.dtype if self._requests.cast else dtype_name(parameter.dtype)),
            )
        saved_shape, saved_dtype = recorded or (shape, None)
        is_counter = name in _COUNTERS and not saved.shape
        # State that had its parameter's dtype keeps having it.
        dtype = dtype_name(parameter.dtype) if saved.dtype == saved_dtype and not is_counter else saved.dtype
        where = f"state.{key}.{name}"
        if saved_shape != shape and not is_counter:
            self._problem("shape", where, f"was saved for shape {saved_shape}, but the parameter has {shape}")
        if not (self._requests.cast or is_lossless(saved.dtype, dtype)):
            detail = f"was saved as {saved.dtype}, but the parameter is {dtype}; pass cast=True to convert it"
            self._problem("dtype", where, detail)
        follows = saved.shape == shape and not is_counter and not nn.parameter.is_lazy(parameter)
        return _Form(saved.shape, getattr(torch, dtype), follows, is_counter)

    def _saved_dtype(self, parameter: torch.Tensor, key: Any) -> str | None:
        """For formats that do not record a parameter's dtype with its state: that of the saved weight."""
        tensors = self._requests.checkpoint.tensors
        by_name = (tensors[name].dtype for name in (f"model.{key}", key) if name in tensors)
        return self._requests.saved_dtype(parameter) or next(by_name, None)

    def _group_options(self, own: dict[str, Any], index: int, held_in: list[int], taken: list[int]) -> Any:
        if not held_in:
            return {}
        options, where = self._options[held_in[0]], f"param_groups.{index}"
        is_split = own["params"] and any(at in taken for at in held_in)
        if is_split or any(self._options[at] != options for at in held_in[1:]):
            self._problem("type", where, "is not grouped as the saved parameters were; use the same groups")
            return {}
        return self._requests.build(options, own, join(self._path, where))

    def _problem(self, kind: Any, name: str, detail: str) -> None:
        self._requests.problems.append(Problem(kind, join(self._path, name) if name else self._path, detail))


def _tensor_for(form: _Form, parameter: torch.Tensor, held: Any) -> torch.Tensor:
    """The tensor that the optimizer already holds, if it will do, or a new one."""
    if isinstance(held, torch.Tensor) and (held.shape, held.dtype) == form[:2] and not held.is_meta:
        return held
    if form.follows:
        return empty_like(parameter, form.dtype)
    device = "cpu" if form.is_counter or parameter.is_meta else parameter.device
    return torch.empty(form.shape, dtype=form.dtype, device=device)


def _options(group: dict[Any, Any]) -> dict[str, Any]:
    """A saved group's options. A flat format has "betas.0" and "betas.1" for a tuple."""
    entries, options = Entries(group), {}
    for name in dict.fromkeys(str(key).partition(".")[0] for key in group):
        if name not in _OWN_OPTIONS:
            node = entries.find(name)
            is_flattened = name not in group and isinstance(node, dict) and "0" in node
            options[name] = tuple(as_list(node)) if is_flattened else node
    return options

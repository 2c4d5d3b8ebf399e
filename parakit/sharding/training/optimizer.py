"""One optimizer over sharded and plain parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.sharding.parallel.pieces import laid_out_like
from parakit.sharding.stale import trained_parameter
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.describe import is_distributed, layout_of
from parakit.tensors.dtensor import full_tensor, local_part, reshard_unchecked
from parakit.tensors.groups import current_rank

Group = dict[str, Any]

# These treat each element by itself, so a rank can step its own pieces.
_ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD SparseAdam"
# These look at a whole parameter, but at no other.
_PER_PARAMETER = "Adafactor Muon"


class ShardedOptimizer(optim.Optimizer):
    """Any torch optimizer over sharded and plain parameters, stepping as it does in one process.

    `params` holds (name, parameter) pairs, a dict of them, or param groups of those. Further options go to
    `optimizer_class`, which stays as an attribute; `foreach` and `fused` work. It takes LR schedulers and
    goes into checkpoints.

    Adafactor and Muon need a whole parameter, so each is gathered in turn. An optimizer from elsewhere is
    refused unless `elementwise=True` says that it updates each element by itself, or `elementwise=False`
    that it updates each parameter by itself.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = pk.ShardedOptimizer(model.named_parameters(), torch.optim.AdamW, lr=1e-3)
    >>> model(torch.ones(2)).backward()
    >>> optimizer.step()
    >>> optimizer.param_groups[0]["param_names"], optimizer.state[model.bias]["step"]
    (['weight', 'bias'], tensor(1.))
    """

    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, Tensor],
        optimizer_class: type[optim.Optimizer],
        *,
        elementwise: bool | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, optim.Optimizer)):
            raise ShardingError(
                "ShardedOptimizer takes an optimizer's class and then its options, as in "
                "(model.named_parameters(), torch.optim.AdamW, lr=1e-3), not a "
                f"{type(optimizer_class).__name__}."
            )
        self.optimizer_class = optimizer_class
        self._elementwise = _is_elementwise(optimizer_class) if elementwise is None else elementwise
        self._inner: optim.Optimizer | None = None
        self._options = options
        entries = _listed(params)
        is_grouped = bool(entries) and all(isinstance(entry, dict) for entry in entries)
        super().__init__(entries if is_grouped else [{"params": entries}] if entries else [], {})

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, whose "params" may be (name, parameter) pairs or a dict of them."""
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else _listed(given)
        super().add_param_group({**param_group, "params": _untied(entries)})
        group = self.param_groups[-1]
        try:
            self._adopt(group)
        except BaseException:
            self.param_groups.pop()
            raise

    def _adopt(self, group: Group) -> None:
        """Has the wrapped class check a new group, and takes the defaults and the state that it adds."""
        params = group["params"] = list(map(trained_parameter, group["params"]))
        self._check_known(params)
        stand_ins = [self._stand_in(param) for param in params]
        inner_group = {**group, "params": stand_ins}
        if self._inner is None:
            self._inner = self.optimizer_class([inner_group], **self._options)
            self.defaults = dict(self._inner.defaults)
        else:
            self._inner.param_groups = []
            self._inner.add_param_group(inner_group)
        group.update(self._inner.param_groups[0], params=params)
        for param, stand_in in zip(params, stand_ins, strict=True):
            self._keep_state(param, stand_in, self._inner.state.pop(stand_in, {}))

    def _check_known(self, params: list[Tensor]) -> None:
        name = self.optimizer_class.__name__
        if self._elementwise is None and any(map(is_distributed, params)):
            if issubclass(self.optimizer_class, optim.LBFGS):
                raise ShardingError(
                    "LBFGS treats all parameters as one vector, so it cannot step sharded ones."
                )
            raise ShardingError(
                f"It is not known whether {name} can step a piece of a parameter. Pass elementwise=True if "
                "it updates each element by itself, or elementwise=False if it needs a whole parameter but "
                "no other."
            )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Updates the parameters. Every rank calls this."""
        if self._elementwise is None:  # Nothing is sharded.
            return self._bound(self.param_groups, self.state).step(*([closure] if closure else []))
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            groups = [(g, [p for p in g["params"] if p.grad is not None]) for g in self.param_groups]
            if self._elementwise:
                self._step(groups)
            else:
                for group, params in groups:
                    for param in params:
                        if current_rank() in layout_of(param).mesh:
                            self._step([(group, [param])])
                        else:  # A table on another rank. State that a checkpoint left here would go stale.
                            self.state.pop(param, None)
        return loss

    def _step(self, groups: list[tuple[Group, list[Tensor]]]) -> None:
        take = local_tensor if self._elementwise else full_tensor
        stand_ins, state = {}, defaultdict[Tensor, Any](dict)
        for param in (param for _, params in groups for param in params):
            stand_in = stand_ins[param] = take(param).detach() if is_distributed(param) else param
            if stand_in is not param:
                stand_in.grad = take(_gradient(param))
            kept = self.state.get(param, {})
            state[stand_in] = {key: take(v) if is_distributed(v) else v for key, v in kept.items()}
        inner_groups = [
            {**group, "params": [stand_ins[param] for param in params]} for group, params in groups
        ]
        inner = self._bound(inner_groups, state)
        inner.step()
        self._bound([], defaultdict(dict))
        for (group, _), inner_group in zip(groups, inner_groups, strict=True):
            group.update(inner_group, params=group["params"])
        for param, stand_in in stand_ins.items():
            self._keep_state(param, stand_in, state[stand_in])
            if not self._elementwise and stand_in is not param:
                local_tensor(param).copy_(self._piece(param, stand_in))

    def _bound(self, groups: list[Group], state: Any) -> optim.Optimizer:
        """The wrapped optimizer, which keeps nothing of its own between steps."""
        assert self._inner is not None
        self._inner.param_groups, self._inner.state = groups, state
        return self._inner

    def _stand_in(self, param: Tensor) -> Tensor:
        if not is_distributed(param):
            return param
        local = local_tensor(param).detach()
        return local if self._elementwise else local.new_zeros(()).expand(param.shape)

    def _keep_state(self, param: Tensor, stand_in: Tensor, state: dict[str, Any]) -> None:
        """Stores what has the shape of the parameter as the parameter is stored."""
        for key, value in state.items():
            kept = self.state[param].get(key)
            if (
                isinstance(value, Tensor)
                and stand_in is not param
                and value.ndim
                and value.shape == stand_in.shape
            ):
                if isinstance(kept, DTensor) and local_tensor(kept) is value:
                    continue
                value = laid_out_like(param, self._piece(param, value))
            self.state[param][key] = value

    def _piece(self, param: Tensor, value: Tensor) -> Tensor:
        return value if self._elementwise else local_part(value, layout_of(param))

    def __getstate__(self) -> dict[str, Any]:
        own = ("optimizer_class", "_elementwise", "_inner", "_options")
        return {**super().__getstate__(), **{name: vars(self)[name] for name in own}}

    def __repr__(self) -> str:
        return super().__repr__().replace(" (", f" of {self.optimizer_class.__name__} (", 1)


def fails_on_dtensors(optimizer_class: type[optim.Optimizer]) -> bool:
    """Whether this is one of torch's optimizers whose steps use operations that DTensor lacks."""
    return optimizer_class in (optim.LBFGS, optim.Rprop) or _is_elementwise(optimizer_class) is False


def _is_elementwise(optimizer_class: type[optim.Optimizer]) -> bool | None:
    """None for a class that is not torch's and has a step of its own."""
    for names, answer in ((_ELEMENTWISE, True), (_PER_PARAMETER, False)):
        for known in (getattr(optim, name) for name in names.split() if hasattr(optim, name)):
            if issubclass(optimizer_class, known) and _unwrapped(optimizer_class.step) is _unwrapped(
                known.step
            ):
                return answer
    return None


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def _listed(params: Any) -> list[Any]:
    if isinstance(params, Tensor | torch.nn.Module | set) or not isinstance(params, Iterable):
        raise ShardingError(
            "ShardedOptimizer takes model.named_parameters(), a dict or param groups, not a "
            f"{type(params).__name__}."
        )
    return list(params.items() if isinstance(params, Mapping) else params)


def _untied(entries: list[Any]) -> list[Any]:
    """A tied parameter once, under its first name: stepping it under each would update it twice."""
    first: dict[int, Any] = {}
    for entry in entries:
        first.setdefault(id(entry[1] if isinstance(entry, tuple) else entry), entry)
    return list(first.values())


def _gradient(param: Any) -> Tensor:
    """A DTensor's gradient, in the layout of that DTensor."""
    if param.grad.placements == param.placements:
        return param.grad
    return reshard_unchecked(param.grad, layout_of(param))

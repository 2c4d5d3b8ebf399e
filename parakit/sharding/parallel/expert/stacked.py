"""Experts stacked in tensors. The module's own forward computes this rank's, whatever its kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.parallel.collectives import Axis
from parakit.sharding.parallel.expert.exchange import send_rows
from parakit.sharding.parallel.expert.load import Tally, is_first_along
from parakit.sharding.parallel.expert.rows import Dealing, Rows
from parakit.sharding.plan.expert_kinds import expert_count, routing_arguments
from parakit.sharding.plan.experts import ExpertLayer
from parakit.sharding.plan.reductions import layer_scale
from parakit.sharding.plan.resolved import Placed, Resolved
from parakit.tensors.compat.dtensor import local_tensor
from parakit.tensors.compat.modules import standing_in

_COUNT = re.compile(r"(.*_)?(n|num)_(\w+_)?experts?")


class StackedExperts:
    """Wraps the forward of the experts, or of their outermost adapter.

    Each pair of a token and a chosen expert becomes a row. The rows travel to their experts with their
    weights, and the results come back to be summed.
    """

    def __init__(self, layer: ExpertLayer, tensors: list[Placed], tally: Tally, resolved: Resolved) -> None:
        plan, module = resolved.plan, layer.module
        axes = layer.style.axes(plan.mesh)
        self._dealing = Dealing(plan, axes)
        self._is_counted = is_first_along(plan.mesh, self._dealing.copied_axes)
        self._module, self._tally, self._arguments = module, tally, routing_arguments(module)
        self._axis, self._count = Axis(plan.mesh, axes), expert_count(module)
        sizes = layer.style.shares(self._count, plan.mesh)
        self._shares = [slice(sum(sizes[:place]), sum(sizes[: place + 1])) for place in range(len(sizes))]
        self._mine, self._local_count = self._shares[self._axis.index], sizes[self._axis.index]
        self._tensors = [(p, layer_scale(resolved, p)) for p in tensors if p.spanned or p.is_parameter]
        self._counters = [
            (inner, name)
            for inner in module.modules()
            for name, value in vars(inner).items()
            if type(value) is int and value == self._count and _COUNT.fullmatch(name)
        ]
        self._adapters = [inner for inner in layer.within if hasattr(inner, "get_delta_weight")]

    @torch.compiler.disable
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor:
        x, index, weights, is_swapped = self._routing(args, kwargs)
        rows = Rows(x, self._dealing)

        def compute(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            routing = (ids.to(index.dtype)[:, None], weights[:, None])
            with self._own_experts(), self._dealing.own_randomness():
                y = forward(x, *(routing[::-1] if is_swapped else routing))
            if not isinstance(y, Tensor) or y.ndim != 2 or len(y) != len(x):
                raise self._error("must return one tensor, with a row for each token")
            return y

        return rows.put(self._dispatch(compute, rows.tokens, rows.take(index), rows.take(weights)))

    def _routing(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor, bool]:
        """The tokens, their experts and their weights, and whether the weights came first."""
        values = [*args, *(kwargs[name] for name in self._arguments[len(args) :] if name in kwargs)]
        if len(values) == len(args) + len(kwargs) == 3 and all(isinstance(v, Tensor) for v in values):
            x, *routing = values
            is_swapped = routing[0].is_floating_point()
            index, weights = routing[::-1] if is_swapped else routing
            is_integer = not index.is_floating_point() and index.dtype != torch.bool
            if (
                is_integer
                and x.ndim == index.ndim == 2
                and index.shape == weights.shape
                and len(x) == len(index)
            ):
                return x, index, weights, is_swapped
        shapes = ", ".join(str(tuple(v.shape)) if isinstance(v, Tensor) else repr(v) for v in values)
        raise self._error(
            f"got {shapes}, but must take the tokens as (tokens, width), the numbers of their experts as "
            "(tokens, k), and their weights as (tokens, k)"
        )

    def _error(self, problem: str) -> ShardingError:
        return ShardingError(
            f"The stacked experts {self._tally.name!r} {problem}. Or leave them to fully_shard."
        )

    def _dispatch(self, compute: Callable[..., Tensor], x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        (tokens, choices), axis, total = index.shape, self._axis, self._count
        ids = index.flatten().long()
        bins = torch.where(ids < 0, total, ids.clamp(max=total))  # The last is for rows without an expert.
        order = bins.argsort(stable=True)
        counts = axis.stacked(bins.new_zeros(total + 1).scatter_add_(0, bins, torch.ones_like(bins)))
        on_host = _to_host(counts)
        sent = [int(on_host[axis.index, share].sum()) for share in self._shares]
        received = on_host[:, self._mine].sum(1).tolist()
        self._tally.add(on_host[axis.index, :total] * self._is_counted, sum(received))

        leaving, staying = order[: sum(sent)], order[sum(sent) :]
        local_ids = torch.arange(self._local_count, device=x.device).repeat(axis.size)
        local_ids = local_ids.repeat_interleave(counts[:, self._mine].flatten(), output_size=sum(received))
        weights = weights.flatten()
        rows, scales = send_rows(
            axis.group,
            sent,
            received,
            x.index_select(0, leaving // choices),
            weights.index_select(0, leaving),
        )
        if len(staying):  # The module decides what they get, and sees them beyond its last expert as before.
            beyond = torch.where(ids[staying] < 0, ids[staying], ids[staying] - total + self._local_count)
            rows, scales = torch.cat([rows, x[staying // choices]]), torch.cat([scales, weights[staying]])
            local_ids = torch.cat([local_ids, beyond])
        if not sum(received):  # A spare row keeps the experts, and both exchanges, in the backward pass.
            rows, scales = (torch.cat([t, t.new_ones(1, *t.shape[1:])]) for t in (rows, scales))
            local_ids = torch.cat([local_ids, local_ids.new_zeros(1)])
        y = compute(rows, local_ids, scales)

        (results,) = send_rows(
            axis.group, received, sent, y if len(y) == sum(received) else y[: sum(received)]
        )
        if len(staying):
            results = torch.cat([results, y[sum(received) :][: len(staying)]])
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return results.index_select(0, places).view(tokens, choices, y.shape[1]).sum(1, dtype=y.dtype)

    @contextmanager
    def _own_experts(self) -> Iterator[None]:
        """Within it the module is one that has only this rank's experts."""
        pieces: dict[nn.Module, dict[str, Tensor]] = {}
        for placed, scale in self._tensors:
            tensor = placed.current()
            if not placed.is_parameter:
                tensor = local_tensor(tensor)
            elif placed.spanned:
                tensor = self._dealing.piece(tensor, scale)
            else:
                tensor = self._dealing.whole(tensor)
            for module, attribute in placed.owners:
                pieces.setdefault(module, {})[attribute] = tensor
        with ExitStack() as stack:
            stack.enter_context(standing_in(pieces))
            for module, name in self._counters:
                stack.callback(setattr, module, name, self._count)
                setattr(module, name, self._local_count)
            for adapter in self._adapters:
                for name in filter(partial(hasattr, adapter), ("get_delta_weight", "get_delta_factors")):
                    stack.callback(vars(adapter).pop, name)
                    vars(adapter)[name] = partial(self._own_part, getattr(adapter, name))
            yield

    def _own_part(self, of_all: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Of what LoRA adds to a stacked parameter. Its small factors stay whole."""
        delta = of_all(*args, **kwargs)
        if isinstance(delta, Tensor):
            return delta[self._mine] if delta.ndim == 3 else delta
        return tuple(each[self._mine] if isinstance(each, Tensor) else each for each in delta)


def _to_host(counts: Tensor) -> Any:
    """The layer's one wait for the device: the sizes of an all-to-all are arguments on the host."""
    return np.array(counts.tolist(), dtype=np.int64)

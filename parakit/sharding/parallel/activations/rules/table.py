"""Finds an operation's rule, and lays its results out in memory as torch would lay out the whole."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parakit.sharding.parallel.activations.layouts import Cut, Terms
from parakit.sharding.parallel.activations.rules import attention, dims, elementwise, losses, products
from parakit.sharding.parallel.activations.rules.call import Call, Declined, Rule, require
from parakit.sharding.parallel.activations.share import Piece, Share, leaves, map_leaves, order_of, term_share
from parakit.tensors.compat import subclasses
from parakit.tensors.compat.subclasses import Operation, example_of

_RULES = elementwise.RULES | dims.RULES | products.RULES | losses.RULES | attention.RULES
_LINEAR = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default, torch.ops.aten.sum.dim_IntList)
_META = torch.device("meta")


def apply_rule(operation: Operation, args: list[Any], kwargs: dict[str, Any], written: list[Any]) -> Any:
    """The results, with a Share for each that is split. Raises Declined if the operands must be whole."""
    shares = leaves(Share, (*args, *kwargs.values()))
    first = shares[0].layout
    if isinstance(first, Terms):
        return _on_terms(operation, args, kwargs, first)
    rule = rule_for(operation)
    require(all(isinstance(share.layout, Cut) and share.layout.peers == first.peers for share in shares))
    if rule is None or (written and (len(written) > 1 or not isinstance(written[0], Share))):
        raise Declined
    results = rule(Call(operation, args, kwargs, written[0] if written else shares[0]))
    if written or not leaves(Piece, [results]):
        return results
    orders = _orders(operation, _outline(args), tuple(kwargs), _outline(kwargs.values()))
    if isinstance(results, Piece):
        return results.as_share(orders.get(0))
    return tuple(x.as_share(orders.get(i)) if isinstance(x, Piece) else x for i, x in enumerate(results))


@functools.cache
def rule_for(operation: Operation) -> Rule | None:
    name, overload = subclasses.name_of(operation), subclasses.overload_of(operation)
    if operation.namespace != "aten" or subclasses.written_names(operation) not in ((), ("self",)):
        return None
    if rule := _RULES.get(f"{name}.{overload}") or _RULES.get(name):
        return rule
    # Some in-place operations lack the tag that their twin has.
    twin = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, operation)
    tags = {*operation.tags, *twin.tags}
    unfit = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output}
    return elementwise.pointwise if torch.Tag.pointwise in tags and not tags & unfit else None


def _on_terms(operation: Operation, args: list[Any], kwargs: dict[str, Any], terms: Terms) -> Share:
    """This is how several Colwise layers with one input come to share one all-reduce, and how a parameter's
    gradient gets through a cast or a broadcast with none.
    """
    if terms.peers.is_outer and operation in _LINEAR:
        local = args[0].local
        require((kwargs.get("dtype") or local.dtype).is_floating_point)
        require(kwargs.get("device") in (None, local.device))
        return term_share(operation(local, *args[1:], **kwargs), terms.peers)
    require(operation is torch.ops.aten.add.Tensor and not kwargs)
    require(all(isinstance(x, Share | Tensor) and tuple(x.shape) == tuple(args[0].shape) for x in args))
    require(all(x.layout == (terms if isinstance(x, Share) else torch.strided) for x in args))
    first, second = (x.local if isinstance(x, Share) else terms.take(x) for x in args)
    total = (first + second).contiguous()
    return Share(total, terms, tuple(total.shape), total.stride())


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _outline(values: Any) -> tuple[Any, ...]:
    return tuple(map(_outline_of, values))


def _outline_of(value: Any) -> Any:
    if isinstance(value, Share | Tensor):
        strides, local = (value.strides, value.local) if isinstance(value, Share) else (value.stride(), value)
        if type(local) is Tensor:
            return _Outline(value.shape, strides, local.dtype)  # type: ignore[arg-type]
        return _Outline(_outline(value.shape), _outline(strides), local.dtype)
    if isinstance(value, list | tuple):
        return _outline(value)
    return _META if isinstance(value, torch.device) else example_of(value)


@functools.lru_cache(maxsize=4096)
def _orders(
    operation: Operation, args: tuple[Any, ...], names: tuple[str, ...], values: tuple[Any, ...]
) -> dict[int, tuple[int, ...] | None]:
    """The order of each result's dims in memory, from a run on the meta device.

    A local result cannot tell: where a rank's share is one wide, its strides say nothing.
    """

    def blank(value: Any) -> Any:
        return map_leaves(lambda x: torch.empty_strided(*x[:2], dtype=x.dtype, device=_META), _Outline, value)

    with subclasses.outside_modes():
        try:
            results = operation(*map(blank, args), **dict(zip(names, map(blank, values), strict=True)))
        except (RuntimeError, TypeError):  # No meta kernel takes these. Any order gives the same values.
            return {}
    found = results if isinstance(results, tuple) else (results,)
    return {index: order_of(x.stride()) for index, x in enumerate(found) if isinstance(x, Tensor)}

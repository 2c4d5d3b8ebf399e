"""The forward pass of sharded tables: ids travel to the ranks that hold the rows, and vectors come back."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.sharding.parallel.data import unsynchronised
from parakit.sharding.parallel.embeddings.batch import NOTHING, slices
from parakit.sharding.parallel.embeddings.call import NOTICE_SIZE, Call, Order
from parakit.sharding.parallel.embeddings.messages import Parcel, Post
from parakit.sharding.parallel.embeddings.share import Share
from parakit.tensors.compat.ddp import call_hooks
from parakit.tensors.compat.dtensor import local_tensor, with_piece
from parakit.tensors.groups import process_group


class Lookup:
    """Stands in for a table's `forward`. Every rank that it spans calls it, with a batch of any size."""

    def __init__(self, share: Share) -> None:
        self.share = share

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return _look_up_together([Order(self.share, args, kwargs)])[0]


def look_up(tables: Any, inputs: Any) -> Any:
    """Calls several tables, with the collectives of one. It takes plain tables too, and just calls them.

    `tables` and `inputs` are two lists, or two dicts by name (ModuleList and ModuleDict too). An input is
    the ids, or a tuple of the table's arguments. It returns a list or a dict of outputs, as `inputs` is.

    >>> tables = torch.nn.ModuleDict({"user": torch.nn.Embedding(9, 4), "seen": torch.nn.EmbeddingBag(9, 2)})
    >>> ids, offsets = torch.tensor([3, 1, 4]), torch.tensor([0, 1])
    >>> {name: out.shape for name, out in pk.look_up(tables, {"user": ids, "seen": (ids, offsets)}).items()}
    {'user': torch.Size([3, 4]), 'seen': torch.Size([2, 2])}
    """
    if isinstance(inputs, Mapping) and isinstance(tables, Mapping | nn.ModuleDict):
        if unknown := [name for name in inputs if name not in tables]:
            raise ShardingError(f"There is no table {unknown[0]!r}. The tables are: {list(tables)}.")
        names = [name for name in tables if name in inputs]  # The same order on every rank.
        outputs = dict(
            zip(names, look_up([tables[n] for n in names], [inputs[n] for n in names]), strict=True)
        )
        return {name: outputs[name] for name in inputs}
    is_list = isinstance(tables, Iterable) and not isinstance(tables, Mapping | nn.ModuleDict)
    if not is_list or not isinstance(inputs, Sequence) or len(tables := list(tables)) != len(inputs):
        raise ShardingError("look_up takes two lists of the same length, or two dicts: tables, then inputs.")

    results: dict[int, Tensor] = {}
    together: dict[Any, dict[int, Order]] = {}
    for index, (table, given) in enumerate(zip(tables, inputs, strict=True)):
        args = tuple(given) if isinstance(given, tuple | list) else (given,)
        lookup = vars(table).get("forward")
        if isinstance(lookup, Lookup) and all(hook is unsynchronised.on_call for hook in call_hooks(table)):
            unsynchronised.on_call(table)
            kind = (lookup.share.mesh, lookup.share.axes, table.weight.dtype, lookup.share.ids_travel)
            together.setdefault(kind, {})[index] = Order(lookup.share, args, {})
        else:
            results[index] = table(*args)
    for calls in together.values():
        results.update(zip(calls, _look_up_together(list(calls.values())), strict=True))
    return [results[index] for index in range(len(inputs))]


@torch.compiler.disable
def _look_up_together(orders: list[Order]) -> list[Tensor]:
    first = orders[0].share
    post = Post(process_group(first.mesh, first.axes), first.table.weight.device)
    stacks = _stacks([order.share for order in orders])
    try:
        calls = [Call([orders[index] for index in stack]) for stack in stacks]
    except ShardingError as error:
        post.swap_requests(error, 0)
        raise
    subject = str([(call.share.kind, [s.label for s in call.shares], call.trained) for call in calls])
    tables = [table for call in calls for table in call.tables]
    if len(tables) > 1 and any(order.share.has_copies for order in orders):
        tables = [_InTurn.apply(table) if table.requires_grad else table for table in tables]
    with _without_autocast(post.device):
        requests = _read(calls, post.swap_requests(_write(calls), zlib.crc32(subject.encode())))
        vectors = _Exchange.apply(post, calls, requests, *tables, *(call.weights for call in calls))
    results: dict[int, Tensor] = {}
    for call, stack, part in zip(calls, stacks, slices(map(len, stacks)), strict=True):
        results.update(zip(stack, call.finish(vectors[part]), strict=True))
    return [results[index] for index in range(len(orders))]


def _stacks(shares: list[Share]) -> list[list[int]]:
    """The tables that make one call. A maximum's gradient is found for each table alone."""
    stacks: dict[Any, list[int]] = {}
    for index, share in enumerate(shares):
        is_alone = share.pooled and share.table.mode == "max"
        kind = index if is_alone else (share.kind, share.table.weight.requires_grad)
        stacks.setdefault(kind, []).append(index)
    return [sorted(stack, key=lambda index: shares[index].owner or 0) for stack in stacks.values()]


def _write(calls: list[Call]) -> list[Ints]:
    """The message to each rank: a notice for each table, then each call's ids and bag lengths."""
    messages = []
    for rank, notices in enumerate(np.concatenate([call.notices() for call in calls], 1)):
        requests = [call.requests[rank] for call in calls if call.share.ids_travel]
        body = [part for r in requests for part in (r.ids, NOTHING if r.lengths is None else r.lengths)]
        messages.append(np.concatenate([notices.ravel(), *body]))
    return messages


def _read(calls: list[Call], messages: list[Ints]) -> list[tuple[Ints, Ints | None]]:
    """Gives each call its notices. Returns the ids and bag lengths that it must answer, of all ranks."""
    tables = [len(call.tables) for call in calls]
    count = sum(tables) * NOTICE_SIZE
    notices = np.stack([message[:count] for message in messages]).reshape(len(messages), -1, NOTICE_SIZE)
    for call, part in zip(calls, slices(tables), strict=True):
        call.hear(notices[:, part])
    if not calls[0].share.ids_travel:
        own = [call.requests[call.share.index] for call in calls]
        return [(request.ids, request.lengths) for request in own]
    parts = []
    for rank, message in enumerate(messages):
        sizes = [n for c in calls for n in (c.ids_served[rank], c.outputs_served[rank] * c.share.pooled)]
        parts.append([message[count:][part] for part in slices(sizes)])
    joined = [np.concatenate(by_rank) for by_rank in zip(*parts, strict=True)]
    return [(joined[2 * i], joined[2 * i + 1] if call.share.pooled else None) for i, call in enumerate(calls)]


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast leaves a plain table alone, but its `cat` refuses the half type that is not its own."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


class _InTurn(torch.autograd.Function):
    """Fixes when a table's gradient arrives, and so when it is reduced with those of its copies.

    Autograd runs nodes newest first, but hands one node's gradients to parameters in an order that depends
    on what else is waiting. That can differ among the ranks, which would then add up different tables.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return with_piece(table, local_tensor(table).detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Exchange(torch.autograd.Function):
    """One node for all tables, so that every rank's backward pass makes the same collectives."""

    @staticmethod
    def forward(
        ctx: Any, post: Post, calls: list[Call], requests: list[tuple[Ints, Ints | None]], *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        weights = _to_owners(post, {call: call.weights_asked() for call in calls if call.weights is not None})
        answers = [
            call.answer(*request, weights.get(call)) for call, request in zip(calls, requests, strict=True)
        ]
        vectors: list[Tensor] = []
        for call, arrived in zip(calls, post.swap_values(answers), strict=True):
            vectors += call.assemble(arrived)

        ctx.post, ctx.calls = post, calls
        ctx.save_for_backward(*(table for call in calls if call.learns_weights for table in call.tables))
        wanted = [flag for call in calls for flag in call.differentiable]
        ctx.mark_non_differentiable(*(each for each, flag in zip(vectors, wanted, strict=True) if not flag))
        return tuple(vectors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Reading these raises if a table has changed.
        with _without_autocast(ctx.post.device):
            return None, None, None, *_gradients(ctx.post, ctx.calls, grads)


def _gradients(post: Post, calls: list[Call], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """Those of all tables, then those of each call's weights."""
    parts = zip(calls, slices(len(call.tables) for call in calls), strict=True)
    arrived = _to_owners(post, {c: c.spread(grads[part]) for c, part in parts if any(c.differentiable)})
    of_tables: list[Tensor | None] = []
    replies = {}
    for call in calls:
        found, reply = call.take_gradient(arrived[call]) if call in arrived else (None, None)
        of_tables += found or [None] * len(call.tables)
        if reply is not None:
            replies[call] = reply
    returned = zip(replies, post.swap_values(list(replies.values())), strict=True)
    of_weights = {call: call.weights_gradient(flat) for call, flat in returned}
    return [*of_tables, *map(of_weights.get, calls)]


def _to_owners(post: Post, parcels: dict[Call, Parcel]) -> dict[Call, Tensor]:
    """Sends each call's parcel the way that its ids went."""
    if not all(call.share.ids_travel for call in parcels):
        return {
            call: parcel.values[slices(parcel.sent)[call.share.index]] for call, parcel in parcels.items()
        }
    return dict(zip(parcels, post.swap_values(list(parcels.values())), strict=True))

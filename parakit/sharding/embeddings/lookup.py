"""The forward pass of sharded tables: ids travel to the ranks that hold the rows, and vectors come back."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.sharding.embeddings.batch import NOTHING
from parakit.sharding.embeddings.call import Call, Notice, Parcels, Share
from parakit.sharding.embeddings.messages import Post, cut
from parakit.sharding.replicas import unsynchronised
from parakit.tensors.compat.ddp import call_hooks
from parakit.tensors.groups import process_group


class Lookup:
    """Stands in for a table's `forward`. Every rank that it spans calls it, with a batch of any size."""

    def __init__(self, share: Share) -> None:
        self.share = share

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return _look_up_together([(self.share, args, kwargs)])[0]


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
    together: dict[Any, dict[int, Any]] = {}
    for index, (table, given) in enumerate(zip(tables, inputs, strict=True)):
        args = tuple(given) if isinstance(given, tuple | list) else (given,)
        lookup = vars(table).get("forward")
        if isinstance(lookup, Lookup) and all(hook is unsynchronised.on_call for hook in call_hooks(table)):
            unsynchronised.on_call(table)
            kind = (lookup.share.mesh, lookup.share.axes, table.weight.dtype, lookup.share.ids_travel)
            together.setdefault(kind, {})[index] = (lookup.share, args, {})
        else:
            results[index] = table(*args)
    for calls in together.values():
        results.update(zip(calls, _look_up_together(list(calls.values())), strict=True))
    return [results[index] for index in range(len(inputs))]


@torch.compiler.disable
def _look_up_together(given: list[tuple[Share, Any, Any]]) -> list[Tensor]:
    first = given[0][0]
    post = Post(process_group(first.mesh, first.axes), first.table.weight.device)
    try:
        calls = [Call(*arguments) for arguments in given]
    except ShardingError as error:
        post.swap_requests(error, 0)
        raise
    subject = zlib.crc32(str([(call.share.label, call.table.requires_grad) for call in calls]).encode())
    messages = post.swap_requests(_write(calls), subject)
    requests = _read(calls, messages)
    vectors = _Exchange.apply(post, calls, requests, *(c.table for c in calls), *(c.weights for c in calls))
    return [call.finish(result) for call, result in zip(calls, vectors, strict=True)]


def _write(calls: list[Call]) -> list[Ints]:
    """The message to each rank: a notice for each table, then each table's ids and bag lengths."""
    notices = np.array([call.notices() for call in calls], np.int64)
    messages = []
    for rank in range(notices.shape[1]):
        requests = [call.requests[rank] for call in calls if call.share.ids_travel]
        body = [part for r in requests for part in (r.ids, NOTHING if r.lengths is None else r.lengths)]
        messages.append(np.concatenate([notices[:, rank].ravel(), *body]))
    return messages


def _read(calls: list[Call], messages: list[Ints]) -> list[tuple[Ints, Ints | None]]:
    """Gives each call its notices. Returns the ids and bag lengths that it must answer, of all ranks."""
    count = len(calls) * len(Notice._fields)
    notices = np.stack([message[:count].reshape(len(calls), -1) for message in messages], 1)
    for call, heard in zip(calls, notices.tolist(), strict=True):
        call.hear(list(map(Notice._make, heard)))
    if not calls[0].share.ids_travel:
        own = [call.requests[call.share.index] for call in calls]
        return [(request.ids, request.lengths) for request in own]
    sizes = notices[:, :, :2] * np.array([[[1, call.share.pooled]] for call in calls])
    parts = [cut(message[count:], sizes[:, rank].ravel().tolist()) for rank, message in enumerate(messages)]
    joined = [np.concatenate(by_rank) for by_rank in zip(*parts, strict=True)]
    return [(joined[2 * i], joined[2 * i + 1] if call.share.pooled else None) for i, call in enumerate(calls)]


class _Exchange(torch.autograd.Function):
    """One node for all tables, so that every rank's backward pass makes the same collectives."""

    @staticmethod
    def forward(
        ctx: Any, post: Post, calls: list[Call], requests: list[tuple[Ints, Ints | None]], *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        weighted = [call for call in calls if call.weights is not None]
        brought = _to_owners(post, {call: (call.weights_asked(), call.ids_served) for call in weighted})
        weights = {call: torch.cat(list(parts)) for call, parts in brought.items()}
        answers = [
            call.answer(*request, weights.get(call)) for call, request in zip(calls, requests, strict=True)
        ]
        arrived = post.swap_values(answers, [call.answer_sizes for call in calls])
        vectors = [call.assemble(parts) for call, parts in zip(calls, arrived, strict=True)]

        ctx.post, ctx.calls = post, calls
        ctx.save_for_backward(*(call.table for call in calls if call.learns_weights))
        ctx.mark_non_differentiable(
            *(v for c, v in zip(calls, vectors, strict=True) if not c.is_differentiable)
        )
        return tuple(vectors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        post, calls, _ = (
            ctx.post,
            ctx.calls,
            ctx.saved_tensors,
        )  # Reading these raises if a table has changed.
        pairs = [(call, grad) for call, grad in zip(calls, grads, strict=True) if call.is_differentiable]
        arrived = _to_owners(post, {call: (call.spread(grad), call.sizes_served) for call, grad in pairs})
        taken = {call: call.take_gradient(parts) for call, parts in arrived.items()}

        learning = [call for call in calls if call.learns_weights]
        awaited = [[len(request.ids) for request in call.requests] for call in learning]
        returned = post.swap_values([taken[call][1] for call in learning], awaited)
        of_weights = {call: call.weights_gradient(p) for call, p in zip(learning, returned, strict=True)}
        of_tables = [taken[call][0] if call in taken else None for call in calls]
        return None, None, None, *of_tables, *map(of_weights.get, calls)


def _to_owners(post: Post, parcels: dict[Call, tuple[Parcels, list[int]]]) -> dict[Call, Parcels]:
    """Sends each call's parcels, given with the sizes of those it awaits, the way that its ids went."""
    if not all(call.share.ids_travel for call in parcels):
        return {call: [sent[call.share.index]] for call, (sent, _) in parcels.items()}
    arrived = post.swap_values(
        [sent for sent, _ in parcels.values()], [sizes for _, sizes in parcels.values()]
    )
    return dict(zip(parcels, arrived, strict=True))

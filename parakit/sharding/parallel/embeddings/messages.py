"""What the ranks of a lookup send each other. Collectives are slow to start, so there are few."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parakit.errors import ShardingError
from parakit.geometry.mesh import Ints
from parakit.sharding.parallel.embeddings.batch import slices
from parakit.sharding.parallel.embeddings.inputs import IdError
from parakit.tensors.groups import gather_values

# A receiver must know a message's size, so this many numbers, over all ranks, travel with the sizes.
_FIRST_ROUND = 32_768
_HEADER = 4


class Parcel(NamedTuple):
    """Flat values for all ranks, with how many go to each and how many each sends back."""

    values: Tensor
    sent: list[int]
    awaited: list[int]


class Post:
    """The ranks of one lookup. Lists by rank follow the group's order."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.size = group.size()

    def swap_requests(self, messages: Sequence[Ints] | ShardingError, subject: int) -> list[Ints]:
        """Sends each rank its message, and returns theirs.

        A rank passes an error instead if its input is bad, and then all raise it. So they do if they
        differ on `subject`, a number that stands for the tables.
        """
        room = _FIRST_ROUND // self.size
        outgoing = np.zeros((self.size, _HEADER + room), np.int64)
        if isinstance(messages, ShardingError):
            outgoing[:, 0] = 1
            fault, messages = (isinstance(messages, IdError), str(messages)), []
        else:
            fault, longest = None, max(map(len, messages))
            for row, message in zip(outgoing, messages, strict=True):
                row[:_HEADER] = 0, subject, len(message), longest
                row[_HEADER:][: len(message)] = message[:room]
        incoming = self._swap_numbers(outgoing, [1] * self.size, [1] * self.size)
        failures, subjects, sizes, longests = incoming[:, :_HEADER].T.tolist()

        if any(failures):
            is_id, text = next(filter(None, gather_values(fault, self.group)))
            raise (IdError if is_id else ShardingError)(text)
        if len(set(subjects)) > 1:
            raise ShardingError(
                "The ranks are looking up different tables. Every rank must call the same tables in the "
                "same order, if need be with an empty batch, and freeze the same ones."
            )
        received = [row[_HEADER:][:size] for row, size in zip(incoming, sizes, strict=True)]
        if max(longests) <= room:
            return received
        rests, awaited = [message[room:] for message in messages], [max(0, size - room) for size in sizes]
        arrived = self._swap_numbers(np.concatenate(rests), [len(rest) for rest in rests], awaited)
        return [
            np.concatenate([head, arrived[rest]])
            for head, rest in zip(received, slices(awaited), strict=True)
        ]

    def swap_values(self, parcels: Sequence[Parcel]) -> list[Tensor]:
        """Sends all parcels in one collective. For each, returns what the ranks sent, one after another."""
        if len(parcels) < 2:
            return [self._swap(*parcel) for parcel in parcels]
        to_ranks = zip(*(parcel.values.split_with_sizes(parcel.sent) for parcel in parcels), strict=True)
        sent, awaited = np.array([(parcel.sent, parcel.awaited) for parcel in parcels]).transpose(1, 2, 0)
        outgoing = torch.cat([piece for pieces in to_ranks for piece in pieces])
        incoming = self._swap(outgoing, sent.sum(1).tolist(), awaited.sum(1).tolist())
        arrived = incoming.split_with_sizes(awaited.ravel().tolist())
        return [torch.cat(arrived[index :: len(parcels)]) for index in range(len(parcels))]

    def _swap_numbers(self, outgoing: Ints, sent: list[int], awaited: list[int]) -> Ints:
        return self._swap(torch.from_numpy(outgoing).to(self.device), sent, awaited).cpu().numpy()

    def _swap(self, outgoing: Tensor, sent: list[int], awaited: list[int]) -> Tensor:
        incoming = outgoing.new_empty(sum(awaited), *outgoing.shape[1:])
        dist.all_to_all_single(incoming, outgoing, awaited, sent, group=self.group)
        return incoming

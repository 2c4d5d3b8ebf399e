"""Carries parcels between the ranks of a pipeline.

A small header goes between the hosts first, with the shapes of the tensors that follow. So shapes may change
with every microbatch, and no host waits for its device.
"""

from __future__ import annotations

import itertools
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.geometry.mesh import Mesh
from parakit.sharding.parallel.pipeline.parcels import Form, Parcel, device_for, form_of
from parakit.sharding.plan.schedules import Action
from parakit.tensors.groups import (
    current_rank,
    default_device,
    gather_values,
    group_of,
    host_group,
    process_group,
)

Header = tuple[Action, bytes, list[Form]]  # The action that it comes from, and a parcel without its values.
Transfers = list[tuple[Any, Tensor]]

_FRAME = 8192  # Bytes. A longer header takes a second message.


class Wire:
    """Each direction between two ranks has a group of its own, so that a send never holds up a receive."""

    def __init__(self, mesh: Mesh, axis: str, positions: tuple[int, ...]) -> None:
        self._positions, self._group = positions, process_group(mesh, axis)
        self._ranks = dist.get_process_group_ranks(self._group)
        self.position = mesh.coordinate(current_rank())[axis]
        self._channels: dict[tuple[int, int], dist.ProcessGroup] = {}
        pairs = {pair for pair in itertools.pairwise(positions) if pair[0] != pair[1]}
        for sender, receiver in sorted(pairs | {pair[::-1] for pair in pairs}):
            if self.position in (sender, receiver):
                ranks = sorted((self._ranks[sender], self._ranks[receiver]))
                self._channels[sender, receiver] = group = group_of(
                    ranks, (axis, "up" if sender < receiver else "down")
                )
                self._connect(group, sender, receiver)
        self.clear()

    def _connect(self, group: dist.ProcessGroup, sender: int, receiver: int) -> None:
        """NCCL holds the host in a group's first call until the partner has come, which may be never."""
        if host_group(group) is not group:
            signal = torch.zeros(1, device=default_device())
            if self.position == sender:
                dist.send(signal, self._ranks[receiver], group)
            else:
                dist.recv(signal, self._ranks[sender], group)

    def clear(self) -> None:
        """Forgets the step in progress."""
        self._arrived: dict[Action, Parcel] = {}
        self._sent: dict[Action, Transfers] = {}

    def send(self, source: Action, target: Action, parcel: Parcel) -> None:
        """Returns at once. The tensors are kept until `settle`."""
        if (position := self._positions[target.stage]) == self.position:
            self._arrived[source] = parcel
            return
        group, peer = self._channels[self.position, position], self._ranks[position]
        sent = self._send_header(
            (source, parcel.body, list(map(form_of, parcel.tensors))), peer, host_group(group)
        )
        for tensor in parcel.tensors:
            if tensor.numel():
                sent.append((dist.isend(tensor, peer, _suited(group, tensor)), tensor))
        self._sent[target] = sent

    def receive(self, source: Action) -> Parcel:
        """Parcels come in the order of their sending, so those that are not due yet are put aside."""
        position = self._positions[source.stage]
        while source not in self._arrived:
            group, peer = self._channels[position, self.position], self._ranks[position]
            origin, body, forms = self._receive_header(source, peer, host_group(group))
            tensors = list(map(_empty, forms))
            for work in [dist.irecv(x, peer, _suited(group, x)) for x in tensors if x.numel()]:
                work.wait()  # type: ignore[union-attr]
            self._arrived[origin] = Parcel(body, tensors)
        return self._arrived.pop(source)

    def unsettled(self) -> list[Action]:
        """The actions of other ranks whose parcels are still kept."""
        return list(self._sent)

    def settle(self, targets: list[Action]) -> None:
        """Waits until the parcels for these actions have left, and lets go of them."""
        for target in targets:
            for work, _ in self._sent.pop(target):
                work.wait()

    def gather(self, report: Any) -> list[Any]:
        """A small value from each position."""
        return gather_values(report, self._group)

    def broadcast(self, position: int, forms: list[Form], tensors: list[Tensor]) -> list[Tensor]:
        """Tensors of these forms from one position, on all."""
        tensors = tensors if position == self.position else list(map(_empty, forms))
        for tensor in tensors if len(self._ranks) > 1 else ():
            if tensor.numel():
                as_bytes = tensor.view(-1).view(torch.uint8)
                dist.broadcast(as_bytes, self._ranks[position], _suited(self._group, tensor))
        return tensors

    def _send_header(self, header: Header, peer: int, group: dist.ProcessGroup) -> Transfers:
        data = pickle.dumps(header)
        data = ((len(data) + 8).to_bytes(8) + data).ljust(_FRAME)
        frames = [
            torch.frombuffer(bytearray(x), dtype=torch.uint8) for x in (data[:_FRAME], data[_FRAME:]) if x
        ]
        return [(dist.isend(frame, peer, group), frame) for frame in frames]

    def _receive_header(self, awaited: Action, peer: int, group: dist.ProcessGroup) -> Header:
        def read(length: int) -> bytearray:
            dist.recv(torch.frombuffer(buffer := bytearray(length), dtype=torch.uint8), peer, group)
            return buffer

        data = read(_FRAME)
        if (length := int.from_bytes(data[:8])) > _FRAME:
            data = data + read(length - _FRAME)
        return pickle.loads(data[8:length])


def _suited(group: dist.ProcessGroup, tensor: Tensor) -> dist.ProcessGroup:
    return host_group(group) if tensor.device.type == "cpu" else group


def _empty(form: Form) -> Tensor:
    return torch.empty(form[0], dtype=form[1], device=device_for(form[2]))

"""Lets one rank read any box of sharded tensors, while the others send what it asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import msgspec
import numpy as np
import torch
from torch import Tensor

from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.io.memory import as_raw
from parakit.geometry.box import Box
from parakit.geometry.layout import Layout
from parakit.tensors.describe import is_distributed, local_pieces, spec_of
from parakit.tensors.exchange import exchange
from parakit.tensors.groups import current_rank, default_device

_DONE = msgspec.msgpack.encode(None)


class Gathering:
    """`read` works on the first of the peers, inside `run`."""

    def __init__(self, tensors: Mapping[str, Tensor], peers: GroupPeers) -> None:
        self._tensors, self._peers = tensors, peers

    def run(self, work: Callable[[], None]) -> None:
        """Runs `work` on the first rank. The others serve it until it ends, also if it fails."""
        if self._peers.rank != 0:
            while request := msgspec.msgpack.decode(self._peers.broadcast(b"")):
                name, offsets, sizes, reader = request
                self._gather(name, Box(offsets, sizes), reader)
            return
        try:
            work()
        except Exception:
            self._announce(_DONE)
            raise
        self._announce(_DONE)

    def read(self, name: str, box: Box) -> np.ndarray:
        if is_distributed(self._tensors[name]):
            self._announce(msgspec.msgpack.encode((name, box.offsets, box.sizes, current_rank())))
            values = self._gather(name, box, current_rank())
        else:
            values = self._tensors[name].detach()[box.slices]
        return as_raw(values.contiguous().cpu())

    def _announce(self, request: bytes) -> None:
        if self._peers.world_size > 1:
            self._peers.broadcast(request)

    def _gather(self, name: str, box: Box, reader: int) -> Tensor:
        tensor, device, is_reader = self._tensors[name], default_device(), current_rank() == reader
        spec = spec_of(tensor)
        values = torch.empty(box.sizes if is_reader else 0, dtype=tensor.dtype, device=device)
        held = [(place, piece.detach()) for place, piece in local_pieces(tensor)]
        wanted = [(box, values)] if is_reader else []
        exchange(
            spec.shape, spec.layout, held, Layout.from_boxes({reader: [box]}), wanted, device, tensor.dtype
        )
        return values

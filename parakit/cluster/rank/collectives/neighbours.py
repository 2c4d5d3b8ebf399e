"""Datagrams between ranks. One that is lost only costs time: the referee then releases the call."""

from __future__ import annotations

import os
import select
import socket
import struct
from collections import Counter
from contextlib import suppress

from parakit.cluster.protocol.collectives import Address, Addresses

_DATAGRAM = struct.Struct("<QIIQQIQ")
_BUFFER_BYTES = 4 << 20
BEAT_SECONDS = 5.0
_MOST_MISSED_BEATS = 9


# A rank's word on one call: sender, epoch, the call's lane and its place there, round, digest.
# With epoch 0 it is only a sign of life.
Vote = tuple[int, int, int, int, int, int]


class Neighbours:
    """This rank's socket. It is on loopback, unless torchrun has put the ranks on several hosts."""

    def __init__(self, rank: int, *, one_host: bool) -> None:
        family, host = (socket.AF_INET, "127.0.0.1") if one_host else _towards(os.environ["MASTER_ADDR"])
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._socket.bind((host, 0))
        self._socket.setblocking(False)
        self._poll, self._sleeper = select.poll(), select.poll()  # One cannot be used by two threads.
        for poll in (self._poll, self._sleeper):
            poll.register(self._socket, select.POLLIN)
        self.address = Address(*self._socket.getsockname()[:2])
        self.heard: set[int] = set()
        self._rank, self._secret = rank, 0
        self._addresses: list[Address] = []
        self._watched: list[int] = []
        self._missed: Counter[int] = Counter()

    def meet(self, known: Addresses) -> None:
        self._addresses, self._secret = known
        hosts: dict[str, list[int]] = {}
        for rank, address in enumerate(self._addresses):
            hosts.setdefault(address.host, []).append(rank)
        if hosts.pop(self.address.host)[0] == self._rank:  # The first rank of each host speaks for it.
            self._watched = [ranks[0] for ranks in hosts.values()]

    def send(self, rank: int, vote: Vote) -> None:
        with suppress(OSError):
            self._socket.sendto(_DATAGRAM.pack(self._secret, *vote), self._addresses[rank])

    def wait(self, seconds: float) -> None:
        """Sleeps until there is something to receive."""
        self._sleeper.poll(max(seconds, 0) * 1000)

    def receive(self) -> Vote | None:
        """The next vote that has come, without waiting."""
        while self._poll.poll(0):
            try:
                datagram = _DATAGRAM.unpack(self._socket.recv(_DATAGRAM.size + 1))
            except (OSError, struct.error):
                continue
            if datagram[0] == self._secret:
                self.heard.add(datagram[1])
                self._missed[datagram[1]] = 0
                return datagram[1:]
        return None

    def beat(self) -> frozenset[int]:
        """Greets the other hosts, and returns those that have stopped. Beats are counted, not seconds."""
        for rank in self._watched:
            self.send(rank, (self._rank, 0, 0, 0, 0, 0))
            self._missed[rank] += rank in self.heard
        return frozenset(rank for rank in self._watched if self._missed[rank] > _MOST_MISSED_BEATS)


def _towards(host: str) -> tuple[socket.AddressFamily, str]:
    """This host's address on the way to another. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]

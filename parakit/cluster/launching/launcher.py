"""What the notebook needs of whatever starts its ranks."""

from __future__ import annotations

import socket
from typing import NamedTuple, Protocol

from parakit.cluster.protocol.requests import Settings
from parakit.cluster.protocol.wire import Keys


class Connections(NamedTuple):
    """The sockets to a rank and to its keeper, the parent that reports its end and can bring it about."""

    rank: tuple[socket.socket, Keys | None]
    keeper: tuple[socket.socket, Keys | None]


class Launcher(Protocol):
    """A source of fresh ranks."""

    def check(self, world_size: int) -> None: ...
    def settings(self, wanted: Settings) -> Settings: ...
    async def launch(self, world_size: int) -> list[Connections]: ...
    def note_lost(self, ranks: list[int]) -> None: ...
    def last_words(self) -> str: ...
    def close(self) -> None: ...

"""A rank's connection to the notebook."""

from __future__ import annotations

import os
import queue
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from parakit.cluster.protocol.wire import Channel
from parakit.cluster.rank.interrupts import atomic
from parakit.cluster.rank.threads import start_thread

Message = TypeVar("Message")


class Link:
    """Sends from any thread. A thread of its own hands each incoming message to its handler."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._pid = os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child of the rank, such as a DataLoader's worker, which must not use the link."""
        return os.getpid() != self._pid

    def on(self, kind: type[Message], handler: Callable[[Message], None]) -> None:
        self._handlers[kind] = handler

    def inbox(self, kind: type[Message]) -> queue.SimpleQueue[Message]:
        """A queue of the messages of one kind."""
        messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self.on(kind, messages.put)
        return messages

    @atomic
    def send(self, message: Any) -> None:
        if self.is_forked:
            return
        try:
            self._channel.send(message)
        except OSError:
            os._exit(0)

    def listen(self) -> None:
        start_thread("link", self._read)

    def _read(self) -> None:
        try:
            while True:
                for message in self._channel.receive():
                    if handler := self._handlers.get(type(message)):
                        handler(message)
        except OSError:  # The notebook is gone, and no rank outlives it.
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)

"""Messages over a socket: framed, and signed wherever others could reach the socket."""

from __future__ import annotations

import asyncio
import hmac
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!Q")
_TAG_BYTES = 32


class Keys(NamedTuple):
    """One end's keys for a connection."""

    sending: bytes
    receiving: bytes


class Codec:
    """Turns messages into bytes and back. With keys, nothing is unpickled before its signature is checked."""

    def __init__(self, keys: Keys | None) -> None:
        self._keys = keys
        self._sent = self._received = 0
        self._buffer = bytearray()

    def encode(self, message: Any) -> bytes:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        tag = _sign(self._keys.sending, self._sent, body) if self._keys else b""
        self._sent += 1
        return b"".join([_LENGTH.pack(len(tag) + len(body)), tag, body])

    def decode(self, data: bytes) -> list[Any]:
        """The messages that these further bytes complete."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            with memoryview(buffer) as whole, whole[_LENGTH.size : end] as frame:
                messages.append(self._open(frame))
            del buffer[:end]
        return messages

    def _open(self, frame: memoryview) -> Any:
        if not self._keys:
            return pickle.loads(frame)
        tag, body = bytes(frame[:_TAG_BYTES]), bytes(frame[_TAG_BYTES:])
        if not hmac.compare_digest(tag, _sign(self._keys.receiving, self._received, body)):
            raise ConnectionError("A message on the control channel has a wrong signature.")
        self._received += 1
        return pickle.loads(body)


def _sign(key: bytes, serial: int, body: bytes) -> bytes:
    signature = hmac.new(key, _LENGTH.pack(serial), "sha256")
    signature.update(body)
    return signature.digest()


class Channel:
    """A blocking end of a connection. Any thread may send, and one receives."""

    def __init__(self, sock: socket.socket, keys: Keys | None = None) -> None:
        self.socket = sock
        self._codec = Codec(keys)
        self._sending = threading.RLock()

    def send(self, message: Any) -> None:
        with self._sending:
            self.socket.sendall(self._codec.encode(message))

    def receive(self) -> list[Any]:
        """The next messages, at least one. Raises an OSError once the other end is gone."""
        while data := self.socket.recv(1 << 18):
            if messages := self._codec.decode(data):
                return messages
        raise ConnectionError("The other end has closed the connection.")


class Peer(asyncio.Protocol):
    """The notebook's end of a connection, which never blocks on a rank that doesn't read."""

    _transport: asyncio.Transport

    def __init__(
        self, keys: Keys | None, on_message: Callable[[Any], None], on_loss: Callable[[], None]
    ) -> None:
        self._codec, self._on_message, self._on_loss = Codec(keys), on_message, on_loss

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._codec.decode(data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_loss()

    def send(self, message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._codec.encode(message))

    def hang_up(self) -> None:
        """Lets the other end read the end of the stream, even if a fork of this process shares the socket."""
        with suppress(OSError):
            self._transport.get_extra_info("socket").shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.hang_up()
        self._transport.abort()

"""How an attached rank and the notebook prove to each other that they hold the same secret."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from parakit.cluster.protocol.wire import Keys
from parakit.errors import ParakitError

DEFAULT_SECRET_FILE = "~/.config/parakit/secret"
GREETING = b"parakit cluster 2\n"
NONCE_BYTES = PROOF_BYTES = 32
_SHORTEST_SECRET = 16
_HELLO = struct.Struct("!IIB?")
HELLO_BYTES = _HELLO.size


class Hello(NamedTuple):
    """Who is calling."""

    rank: int
    world_size: int
    python_minor: int = sys.version_info.minor
    is_keeper: bool = False

    def encode(self) -> bytes:
        return _HELLO.pack(*self)

    @classmethod
    def decode(cls, data: bytes) -> Hello:
        return cls(*_HELLO.unpack(data))


class Proofs:
    """What both ends derive from the secret and from all that they have said. The secret is never sent."""

    def __init__(self, secret: bytes, conversation: bytes) -> None:
        self.of_rank, self.of_notebook, upward, downward = (
            hmac.digest(secret, purpose + conversation, "sha256") for purpose in (b"R", b"N", b"U", b"D")
        )
        self.rank_keys, self.notebook_keys = Keys(upward, downward), Keys(downward, upward)


def read_secret(file: str | os.PathLike[str] | None, *, create: bool) -> bytes:
    """The secret in a file that only its owner can read."""
    path = Path(file or DEFAULT_SECRET_FILE).expanduser()
    try:
        if create and not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
                new.write(f"{secrets.token_hex(32)}\n")
        mode, secret = path.stat().st_mode, path.read_bytes().strip()
    except OSError as error:
        raise ParakitError(
            f"Cannot use the secret file {path}: {error.strerror}. "
            "Cluster.attach makes it; copy it from the notebook's host to each other host."
        ) from None
    if mode & 0o077:
        raise ParakitError(f"Other users can read the secret in {path}. Run: chmod 600 {path}")
    if len(secret) < _SHORTEST_SECRET:
        raise ParakitError(
            f"The secret in {path} is under {_SHORTEST_SECRET} bytes. Delete it to get a new one."
        )
    return secret


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ParakitError(f"An address is a host and a port, as in '10.0.0.5:29600', not {address!r}.")
    return host.strip("[]"), int(port)


def tune(sock: socket.socket) -> None:
    """No delay for small messages, and an end within a minute when the other host has vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

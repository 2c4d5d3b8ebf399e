"""Ranks that torchrun has started elsewhere, and that call the notebook."""

from __future__ import annotations

import asyncio
import hmac
import os
import secrets
import socket
import sys
from contextlib import suppress

from parakit.cluster.launching import handshake
from parakit.cluster.launching.handshake import Hello, Proofs
from parakit.cluster.launching.launcher import Connections
from parakit.cluster.protocol.requests import Settings
from parakit.cluster.protocol.wire import Keys
from parakit.errors import ParakitError
from parakit.geometry.text import format_ranks

_HANDSHAKE_SECONDS = 10
# Long enough to greet the ranks of a new torchrun, if they are calling already.
_AFTER_LOSS_SECONDS = 1.0
_Caller = tuple[Hello, socket.socket, Keys]


class RemoteLauncher:
    """Listens for the ranks. They call again after each restart."""

    def __init__(self, address: str, secret_file: str | os.PathLike[str] | None, timeout: float) -> None:
        host, port = handshake.parse_address(address)
        self._secret = handshake.read_secret(secret_file, create=True)
        self._address, self._timeout, self._refused = address, timeout, 0
        self._world_size: int | None = None
        self._lost: list[int] = []
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise ParakitError(
                f"Cannot listen at {address}: {error}. Give an address of the notebook's host with a free "
                "port, or close the cluster that uses this one."
            ) from None
        self._listener.setblocking(False)

    def check(self, world_size: int) -> None:
        if self._world_size not in (None, world_size):
            raise ParakitError(
                f"torchrun started {self._world_size} ranks, so they cannot restart as {world_size}. "
                "Close this cluster, start torchrun anew and attach again."
            )

    def settings(self, wanted: Settings) -> Settings:
        return wanted

    async def launch(self, world_size: int) -> list[Connections]:
        self._world_size, lost, self._lost = world_size, self._lost, []
        callers: asyncio.Queue[_Caller] = asyncio.Queue()
        accepting = asyncio.ensure_future(self._accept(callers))
        found: dict[tuple[int, bool], tuple[socket.socket, Keys]] = {}
        try:
            async with asyncio.timeout(_AFTER_LOSS_SECONDS if lost else self._timeout):
                while len(found) < 2 * world_size:
                    hello, sock, keys = await callers.get()
                    taken = found.setdefault((hello.rank, hello.is_keeper), (sock, keys))[0] is not sock
                    if problem := _problem(hello, world_size, taken):
                        sock.close()
                        raise ParakitError(problem)
        except BaseException as error:
            for sock, _ in found.values():
                sock.close()
            if isinstance(error, TimeoutError):
                absent = [rank for rank in range(world_size) if (rank, False) not in found]
                raise ParakitError(self._loss(lost) if lost else self._absence(absent)) from None
            raise
        finally:
            accepting.cancel()
        return [Connections(found[rank, False], found[rank, True]) for rank in range(world_size)]

    def note_lost(self, ranks: list[int]) -> None:
        self._lost = ranks

    def last_words(self) -> str:
        return "See the output of torchrun."

    def close(self) -> None:
        """A keeper that finds nobody listening any more takes it as the end."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    async def _accept(self, callers: asyncio.Queue[_Caller]) -> None:
        async with asyncio.TaskGroup() as greetings:
            while True:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                greetings.create_task(self._greet(sock, callers))

    async def _greet(self, sock: socket.socket, callers: asyncio.Queue[_Caller]) -> None:
        """Reads a fixed number of bytes and no more from a caller that has not yet proven itself."""
        loop, admitted = asyncio.get_running_loop(), False
        opening, answer = handshake.GREETING + secrets.token_bytes(handshake.NONCE_BYTES), b""
        size = handshake.HELLO_BYTES + handshake.NONCE_BYTES + handshake.PROOF_BYTES
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                handshake.tune(sock)
                await loop.sock_sendall(sock, opening)
                while len(answer) < size and (data := await loop.sock_recv(sock, size - len(answer))):
                    answer += data
                said, proof = answer[: -handshake.PROOF_BYTES], answer[-handshake.PROOF_BYTES :]
                proofs = Proofs(self._secret, opening + said)
                if len(answer) == size and hmac.compare_digest(proof, proofs.of_rank):
                    await loop.sock_sendall(sock, proofs.of_notebook)
                    callers.put_nowait(
                        (Hello.decode(said[: handshake.HELLO_BYTES]), sock, proofs.notebook_keys)
                    )
                    admitted = True
                else:
                    self._refused += len(answer) == size
        except OSError:
            pass
        finally:
            if not admitted:
                sock.close()

    def _loss(self, lost: list[int]) -> str:
        return (
            f"Cannot restart {format_ranks(lost)}: the torchrun that started them has ended, or its host is "
            f"lost. End torchrun on every host, and on each run again: torchrun [its options] -m "
            f"parakit.cluster {self._address}\nThen call cluster.restart(), which will wait for them."
        )

    def _absence(self, absent: list[int]) -> str:
        refused = " Some callers were turned away: do all hosts have the same secret file?" * bool(
            self._refused
        )
        return (
            f"After {self._timeout:g} s, {format_ranks(absent)} had not called {self._address}.{refused} "
            f"On each host, run: torchrun [its options] -m parakit.cluster {self._address}"
        )


def _problem(hello: Hello, world_size: int, taken: bool) -> str | None:
    if hello.world_size != world_size:
        return f"torchrun started {hello.world_size} ranks, but the notebook expects {world_size}."
    if hello.python_minor != sys.version_info.minor:
        return (
            f"Rank {hello.rank} has Python 3.{hello.python_minor}, the notebook 3.{sys.version_info.minor}. "
            "Functions can only be shipped between equal versions."
        )
    if taken:
        return f"Two processes call as rank {hello.rank}. Is an earlier torchrun still running?"
    return None

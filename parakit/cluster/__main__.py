"""Offers the ranks of a torchrun job to a notebook: torchrun [options] -m parakit.cluster HOST:PORT"""

from __future__ import annotations

import argparse
import hmac
import os
import secrets
import select
import socket
import sys
import time

from parakit.cluster.launching import handshake
from parakit.cluster.launching.handshake import Hello, Proofs
from parakit.cluster.launching.keeper import Child, preload
from parakit.cluster.protocol.wire import Channel
from parakit.errors import ParakitError

_POLL_SECONDS = 0.05
_REDIAL_SECONDS = 0.25


def call(address: tuple[str, int], secret_file: str | None, hello: Hello) -> Channel:
    """An authenticated connection to the notebook. An OSError means that nobody is there."""
    sock = socket.create_connection(address)
    try:
        handshake.tune(sock)
        opening = _read(sock, len(handshake.GREETING) + handshake.NONCE_BYTES)
        if not opening:
            raise ConnectionError("The notebook has hung up.")
        if not opening.startswith(handshake.GREETING):
            raise ParakitError("What listens at that address is not a notebook with this version of parakit.")
        said = hello.encode() + secrets.token_bytes(handshake.NONCE_BYTES)
        proofs = Proofs(handshake.read_secret(secret_file, create=False), opening + said)
        sock.sendall(said + proofs.of_rank)
        if not hmac.compare_digest(_read(sock, handshake.PROOF_BYTES), proofs.of_notebook):
            raise ParakitError("The notebook has another secret. Copy its secret file to this host.")
    except BaseException:
        sock.close()
        raise
    return Channel(sock, proofs.rank_keys)


def keep_rank(address: tuple[str, int], secret_file: str | None, hello: Hello, timeout: float) -> None:
    """Forks a rank for the notebook, and again after each restart, until the notebook is gone."""
    give_up_at, served = time.monotonic() + timeout, False
    while True:
        try:
            keeper = call(address, secret_file, hello._replace(is_keeper=True))
            child = Child(call(address, secret_file, hello), keeper)
        except OSError as error:
            if served:
                return
            if time.monotonic() > give_up_at:
                raise ParakitError(f"No notebook answered within {timeout:g} s: {error}") from None
            time.sleep(_REDIAL_SECONDS)
            continue
        served = True
        while not child.has_ended():
            if select.select([child], [], [], _POLL_SECONDS)[0]:
                child.end()
                break


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := sock.recv(size - len(data))):
        data += more
    return data


def main() -> None:
    parser = argparse.ArgumentParser("torchrun [options] -m parakit.cluster", description=__doc__)
    parser.add_argument("address", help="the address given to pk.Cluster.attach, as HOST:PORT")
    parser.add_argument("--secret-file", help=f"a copy of the notebook's ({handshake.DEFAULT_SECRET_FILE})")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds to wait for the notebook (3600)")
    arguments = parser.parse_args()
    if not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
        parser.error("start this with torchrun, which tells each process its rank")
    hello = Hello(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        address = handshake.parse_address(arguments.address)
        preload()
        keep_rank(address, arguments.secret_file, hello, arguments.timeout)
    except ParakitError as error:
        sys.exit(f"parakit, rank {hello.rank}: {error}")


if __name__ == "__main__":
    main()

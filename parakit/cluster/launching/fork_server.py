"""A clean process that has imported torch, from which local ranks are forked. The notebook never is."""

from __future__ import annotations

import os
import select
import signal
import socket
import sys

from parakit.cluster.launching.keeper import Child, preload
from parakit.cluster.protocol.wire import Channel

_POLL_SECONDS = 0.05


def serve(requests: socket.socket, notebook_pid: int) -> None:
    """Forks a rank for each pair of sockets that arrives, until the notebook is gone."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    preload()
    children: list[Child] = []
    try:
        # A fork of the notebook can keep its sockets open, so their end is not the only sign.
        while os.getppid() == notebook_pid:
            watched: list[socket.socket | Child] = [requests, *children]
            ready = select.select(watched, [], [], _POLL_SECONDS if children else 0.5)[0]
            dismissed = [child for child in children if child in ready]
            for child in dismissed:
                child.kill()
            for child in dismissed:
                child.end()
            children = [child for child in children if child not in dismissed and not child.has_ended()]
            if requests in ready:
                descriptors = socket.recv_fds(requests, 1, 2)[1]
                if not descriptors:
                    return
                rank, keeper = (Channel(socket.socket(fileno=descriptor)) for descriptor in descriptors)
                for channel in (rank, keeper):
                    channel.socket.set_inheritable(False)
                children.append(Child(rank, keeper, [requests, *children]))
    finally:
        for child in children:
            child.kill()


def main() -> None:
    try:
        serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    except SystemExit:
        os._exit(1)
    os._exit(0)  # Unloading torch takes a second, for nothing.

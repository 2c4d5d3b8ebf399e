"""Ranks on this machine. They are reached through socket pairs, which have no address for others to dial."""

from __future__ import annotations

import dataclasses
import os
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO

from parakit.cluster.launching.launcher import Connections
from parakit.cluster.protocol.requests import Settings
from parakit.errors import ParakitError

# Libraries read these as they load, so a change needs a new fork server.
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "PYTHON", "OMP_", "MKL_", "OPENBLAS", "CUDA", "LD_", "MALLOC", "TQDM")
_MOST_RANKS = 128
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from parakit.cluster.launching.fork_server import main; main()"
)


class _ForkServer:
    """One is shared by the clusters of a notebook. It ends when the notebook does, or when none needs it."""

    def __init__(self) -> None:
        self.environment = _import_time_environment()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.requests, theirs = socket.socketpair()
        with theirs:
            # In a session of its own it is spared the kernel's interrupts, and its SIGKILL.
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), str(os.getpid()), *_import_path()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self.process.wait, name="parakit-reaper", daemon=True).start()
        # Not at exit: clusters close then, and need it. It notices by itself that the notebook has gone.
        weakref.finalize(self, _release, self.requests, self.log).atexit = False


def _release(*opened: socket.socket | IO[bytes]) -> None:
    for each in opened:
        each.close()


_newest: _ForkServer | None = None


class LocalLauncher:
    """Forks ranks from the fork server."""

    _server: _ForkServer | None = None

    def check(self, world_size: int) -> None:
        if not hasattr(os, "fork"):
            raise ParakitError("A Cluster needs Linux or macOS. On Windows, run the notebook under WSL.")
        if world_size > _MOST_RANKS:
            raise ParakitError(
                f"{world_size:,} ranks are too many for one machine: the most is {_MOST_RANKS}. To study a "
                "large mesh, use plan.specs(model) or plan.dry_run(model), which need no processes."
            )

    def settings(self, wanted: Settings) -> Settings:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        return dataclasses.replace(wanted, environment=environment, folder=os.getcwd(), path=list(sys.path))

    async def launch(self, world_size: int) -> list[Connections]:
        global _newest
        self.check(world_size)
        gone = _newest is None or _newest.process.returncode is not None
        if _newest is None or gone or _newest.environment != _import_time_environment():
            _newest = _ForkServer()
        self._server, connections = _newest, []
        for _ in range(world_size):
            (rank, their_rank), (keeper, their_keeper) = socket.socketpair(), socket.socketpair()
            with their_rank, their_keeper:
                socket.send_fds(_newest.requests, [b"r"], [their_rank.fileno(), their_keeper.fileno()])
            connections.append(Connections((rank, None), (keeper, None)))
        return connections

    def note_lost(self, ranks: list[int]) -> None:
        """A fork server that is gone is replaced at the next launch."""

    def last_words(self) -> str:
        """What the fork server has printed, which explains ranks that never started."""
        return (
            os.pread(self._server.log.fileno(), 1 << 16, 0).decode(errors="replace") if self._server else ""
        )

    def close(self) -> None:
        self._server = None


def _import_time_environment() -> dict[str, str]:
    # Importing torch's compiler sets its cache folder, which is no reason for a new server.
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_READ_AT_IMPORT) and name != "TORCHINDUCTOR_CACHE_DIR"
    }


def _import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]

"""The parent of ranks: it forks them, says how each ended, and ends those whose notebook is gone."""

from __future__ import annotations

import fcntl
import gc
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from parakit.cluster.protocol.messages import Exit
from parakit.cluster.protocol.wire import Channel

_LAST_WORDS_BYTES = 32_000
# A crash report ends with the frames that led to the user's code, and a list of all extension modules.
_OWN_FRAMES = re.compile(r'  File "[^"\n]*rank.(shell|main)\.py".*|Extension modules: .*', re.DOTALL)


def preload() -> None:
    """Imports once what every rank would import, without touching CUDA or starting a thread."""
    gc.disable()
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # The usual check would start CUDA.
    from parakit.cluster.rank import main

    main.prepare()
    # The collector then leaves these pages shared, and a rank's search for its models is short.
    gc.freeze()
    gc.enable()


class Child:
    """A running rank, and the connection on which the notebook hears of its end."""

    def __init__(self, rank: Channel, keeper: Channel, not_inherited: Iterable[Any] = ()) -> None:
        self.keeper = keeper
        # Files, not pipes: C code that holds the GIL must never block on them, and they outlast a crash.
        self._streams = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        for stream in self._streams:  # The rank empties them now and then, under its writers.
            fcntl.fcntl(stream, fcntl.F_SETFL, os.O_APPEND)
        sys.stdout.flush()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._become_rank(rank, [keeper.socket, *not_inherited])
            finally:
                traceback.print_exc(file=sys.__stderr__)
                os._exit(1)
        with suppress(OSError):
            os.setpgid(self._pid, self._pid)
        rank.socket.close()

    def fileno(self) -> int:
        """Becomes readable when the notebook hangs up."""
        return self.keeper.socket.fileno()

    def has_ended(self) -> bool:
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        if ended:
            self._report(status)
        return bool(ended)

    def kill(self) -> None:
        """Ends the rank and whatever it has started."""
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        self._report(os.waitpid(self._pid, 0)[1])

    def close(self) -> None:
        self.keeper.socket.close()
        for stream in self._streams:
            stream.close()

    def _become_rank(self, rank: Channel, not_inherited: list[Any]) -> None:
        from parakit.cluster.rank import main

        os.setpgid(0, 0)
        for opened in not_inherited:
            opened.close()
        for descriptor, stream in enumerate(self._streams, start=1):
            os.dup2(stream.fileno(), descriptor)
        main.serve(rank)

    def _report(self, status: int) -> None:
        self.kill()
        code = os.waitstatus_to_exitcode(status)
        cause = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        errors = self._streams[1].fileno()
        written = os.pread(errors, _LAST_WORDS_BYTES, max(0, os.fstat(errors).st_size - _LAST_WORDS_BYTES))
        words = _OWN_FRAMES.sub("", written.decode(errors="replace"))
        with suppress(OSError):
            self.keeper.send(Exit(cause, words[-_LAST_WORDS_BYTES // 8 :]))
        self.close()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

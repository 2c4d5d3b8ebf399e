"""The user's side of a rank's prompt."""

from __future__ import annotations

import getpass
import re
from collections.abc import Iterable

from parakit.cluster.protocol.debugging import Prompt

_SWITCH = re.compile(r"\s*rank\s+(\d{1,6})\s*")
_CONTINUE_ALL = re.compile(r"\s*(c|cont|continue)\s+all\s*")


class Keyboard:
    """Asks the user, or types a list of commands in their place and then quits."""

    def __init__(self, commands: Iterable[str] | None = None) -> None:
        self._commands = None if commands is None else iter(commands)

    def read(self, rank: int, prompt: Prompt) -> str | None:
        """None if nobody can type, as in a notebook that runs unattended."""
        text = f"[rank {rank}] {prompt.text}"
        if self._commands is not None:
            line = next(self._commands, "quit")
            print(f"{text}{line}", flush=True)
            return line
        try:
            return getpass.getpass(text) if prompt.kind == "password" else input(text)
        except (EOFError, OSError, NotImplementedError):
            if prompt.kind == "debugger":
                print(f"{text}quit  (there is no keyboard)", flush=True)
                return "quit"
            return None


def wanted_rank(line: str) -> int | None:
    """The rank that the debugger command `rank 2` names. `rank` alone is still the variable."""
    found = _SWITCH.fullmatch(line)
    return int(found[1]) if found else None


def continues_all(line: str) -> bool:
    return _CONTINUE_ALL.fullmatch(line) is not None

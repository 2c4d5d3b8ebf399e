"""Questions to ranks that may be busy: names, stacks and memory."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from parakit.cluster.display.listing import by_text
from parakit.cluster.protocol.debugging import Probe, ProbeAnswer, Question
from parakit.geometry.text import format_ranks


class Probes:
    """All its methods run on the hub's thread."""

    def __init__(self, send: Callable[[int, Any], None]) -> None:
        self._send, self._serials = send, itertools.count()
        self._open: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, ranks: Iterable[int], question: Question, seconds: float) -> dict[int, Any]:
        """The answers that come in time. A rank whose C code holds the GIL gives none."""
        serials = {rank: next(self._serials) for rank in ranks}
        answers = {rank: asyncio.get_running_loop().create_future() for rank in serials}
        for rank, serial in serials.items():
            self._open[serial] = answers[rank]
            self._send(rank, Probe(serial, question))
        if answers:
            await asyncio.wait(answers.values(), timeout=seconds)
        for serial in serials.values():
            self._open.pop(serial, None)
        return {rank: each.result() for rank, each in answers.items() if each.done()}

    def on_answer(self, _: int, answer: ProbeAnswer) -> None:
        if waiting := self._open.pop(answer.serial, None):
            waiting.set_result(answer.value)


class Stacks(dict[int, str]):
    """Each rank's stack as text, by rank. Equal ones are shown once."""

    def __repr__(self) -> str:
        return "\n\n".join(f"{format_ranks(ranks)}: {text}" for text, ranks in by_text(self).items())

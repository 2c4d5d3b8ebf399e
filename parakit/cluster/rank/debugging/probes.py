"""Answers the notebook's questions beside a running cell."""

from __future__ import annotations

import resource
import sys
import threading
from typing import Any

import psutil
import torch
from IPython.core.interactiveshell import InteractiveShell

from parakit.cluster.protocol.debugging import Complete, Explain, Probe, ProbeAnswer, Question, ReadStack
from parakit.cluster.rank import frames
from parakit.cluster.rank.debugging.completion import complete, explain
from parakit.cluster.rank.link import Link
from parakit.cluster.rank.solitude import alone
from parakit.cluster.rank.threads import start_thread, user_threads


class Probes:
    def __init__(self, link: Link, shell: InteractiveShell) -> None:
        self.device = torch.device("cpu")
        self._link, self._shell, self._using_shell = link, shell, threading.Lock()
        link.on(Probe, lambda probe: start_thread("probe", self._serve, probe))

    def _serve(self, probe: Probe) -> None:
        try:
            value = self._answer(probe.question)
        except Exception:  # The cell may change what is being looked at, and must not hear of that.
            value = None
        self._link.send(ProbeAnswer(probe.serial, value))

    def _answer(self, question: Question) -> Any:
        if isinstance(question, Complete):
            with self._using_shell, alone():
                return complete(self._shell, *question)
        if isinstance(question, Explain):
            with self._using_shell, alone():
                return explain(self._shell, *question)
        return _stacks() if isinstance(question, ReadStack) else _memory(self.device)


def _stacks() -> str:
    others = [(thread.name, frames.stack_of(thread)) for thread in user_threads()]
    blocks = [f"  in the thread {name}:\n{text}" for name, text in others if text]
    return "\n".join(filter(None, [frames.stack_of(threading.main_thread()), *blocks]))


def _memory(device: torch.device) -> dict[str, int]:
    now = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found = {"host": now, "host_peak": max(now, peak)}
    if device.type == "cuda":
        found["gpu"] = torch.cuda.memory_allocated(device)
        found["gpu_peak"] = torch.cuda.max_memory_allocated(device)
        found["gpu_reserved"] = torch.cuda.memory_reserved(device)
    return found

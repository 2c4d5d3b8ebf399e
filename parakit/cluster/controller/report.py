"""The words of a failed cell's error: the cause, what followed from it, and what is left."""

from __future__ import annotations

import sys
import textwrap
from types import ModuleType

from parakit.cluster.controller.hub import Hub
from parakit.cluster.controller.job import Job
from parakit.cluster.display.listing import by_text, listing
from parakit.cluster.protocol.errors import RankError
from parakit.cluster.protocol.requests import Repair
from parakit.geometry.text import format_ranks


def error_of(hub: Hub, job: Job, repair: Repair) -> RankError:
    cause, at_fault = _cause(hub, job, sorted(hub.deaths.keys() & job.ranks))
    parts = [cause, _hint(job), _follow_on(hub, job, at_fault), _state(hub, job, repair)]
    text = "\n\n".join(filter(None, parts))
    return RankError(
        text,
        ranks=at_fault,
        tracebacks={rank: each.failure.traceback for rank, each in job.outcomes.items() if each.failure},
        needs_restart=hub.refusal is not None,
        interrupted=job.interrupts > 0,
    )


def _cause(hub: Hub, job: Job, dead: list[int]) -> tuple[str, list[int]]:
    if dead:
        causes = by_text({rank: hub.deaths[rank].cause for rank in dead})
        lines = [f"{format_ranks(ranks)} {_plural(cause, ranks)}." for cause, ranks in causes.items()]
        if words := hub.deaths[dead[0]].last_words.strip("\n"):
            lines += ["", f"The last that rank {dead[0]} wrote to stderr:", textwrap.indent(words, "  ")]
        return "\n".join(lines), dead
    if job.diagnosis:
        return job.diagnosis, sorted(job.at_fault)
    failures = job.root_causes
    if not failures:
        places = {rank: each.failure.line for rank, each in job.outcomes.items() if each.failure}
        return "\n\n".join(filter(None, ["Interrupted.", listing(places)])), sorted(places)
    groups = by_text({rank: f"{each.summary}\n\n{each.frames}".rstrip() for rank, each in failures.items()})
    blocks, shown = [], set()
    for text, ranks in groups.items():
        failure = failures[ranks[0]]
        blocks.append(f"{format_ranks(ranks)} raised {failure.summary if failure.frames in shown else text}")
        shown.add(failure.frames)
    return "\n\n".join(blocks), sorted(failures)


def _hint(job: Job) -> str:
    """The way out of a NameError for something that the notebook has."""
    notebook = vars(sys.modules["__main__"])
    for name in (failure.missing_name for _, failure in sorted(job.root_causes.items())):
        if name is None or name not in notebook:
            continue
        where = f"{name!r} is defined in the notebook, but the ranks have variables of their own."
        if isinstance(notebook[name], ModuleType):
            return f"{where} Import it in a %%ranks cell too."
        return f"{where} Copy it to them with cluster.push({{{name!r}: {name}}})."
    return ""


def _plural(cause: str, ranks: list[int]) -> str:
    return cause.replace("was ", "were ", 1) if len(ranks) > 1 else cause


def _follow_on(hub: Hub, job: Job, at_fault: list[int]) -> str:
    """The errors that only follow from the first, folded into a line."""
    stopped = [rank for rank, each in job.outcomes.items() if each.failure and rank not in at_fault]
    lines = [f"Stopped because of this: {format_ranks(stopped)}."] if stopped else []
    if hub.unresponsive:
        lines.append(f"Still busy: {format_ranks(hub.unresponsive)}.")
    return "\n".join(lines)


def _state(hub: Hub, job: Job, repair: Repair) -> str:
    if hub.refusal:
        told = any(hub.refusal in failure.summary for failure in job.root_causes.values())
        left = "pk.save still works" if hub.may_save else "cluster.pull() still reads the living ranks"
        refusal = hub.refusal.removeprefix(f"{job.diagnosis} ")
        return "" if told else f"{refusal} Until then, {left}."
    if repair.clear_gradients and not job.broke_a_pass:
        return (
            "Some ranks had gone on to change their gradients, so all gradients were cleared on every rank, "
            "those of earlier backward passes too. Everything else is kept."
        )
    if repair.clear_gradients:
        return "The step is undone: its gradients were cleared on every rank. Everything else is kept."
    if any(outcome.stopped for outcome in job.outcomes.values()) or job.diagnosis:
        return "The ranks are free again, with their variables and gradients."
    return ""

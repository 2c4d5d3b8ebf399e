"""A search as the views see it: its headline facts, and its plans in words."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from parakit.errors import ShardingError
from parakit.geometry.text import format_bytes
from parakit.planning.step_time import format_seconds
from parakit.views.scene import name_mesh

if TYPE_CHECKING:
    from parakit.sharding.search.result import Candidate, SearchResult
    from parakit.sharding.sharding_plan import ShardingPlan

TITLE = "Plans"


def name_machines(found: SearchResult) -> str:
    return f"{found.ranks:,} × {found.hardware.name}"


def name_candidate(candidate: Candidate) -> str:
    return ", ".join(filter(None, (name_mesh(candidate.mesh), candidate.label)))


def facts_of(found: SearchResult) -> list[tuple[str, str]]:
    """The headline, as (value, what it is)."""
    facts = [(f"{found.tokens:,}", "tokens a step"), (f"{len(found.candidates):,}", "considered")]
    facts.append((f"{sum(each.exact for each in all_as_known(found)):,}", "dry-run"))
    for best in found.ranked[:1]:
        facts.append((format_seconds(best.step_seconds or 0), "the best step"))
        facts.append((format_bytes(best.peak_bytes or 0), "its peak"))
    return facts


def advice_of(found: SearchResult) -> list[str]:
    lines = [] if found.ranked else ["No plan fits."]
    lines += [] if found.is_complete else ["The search was interrupted, so a better plan may exist."]
    return [*lines, *found.advice]


def as_known(found: SearchResult, number: int) -> Candidate:
    """A candidate, with its true figures in place of its bounds if it has been dry-run since the search."""
    candidate = found.candidates[number]
    if candidate.exact or (run := vars(candidate).get("run")) is None:
        return candidate
    peak, seconds = int(run.fullest.peak_bytes), run.step_seconds
    known = replace(
        candidate, peak_bytes=peak, step_seconds=seconds, fits=run.fits, exact=True, make_run=lambda: run
    )
    if not run.fits:
        excess = format_bytes(peak - found.hardware.usable_memory)
        return replace(known, verdict="too large", reason=f"It needs {excess} more than a rank can use.")
    if candidate.verdict == "slower":
        extra = format_seconds(seconds - (found.candidates[0].step_seconds or 0))
        return replace(known, reason=f"Its step takes {extra} longer than that of the best.")
    return known


def all_as_known(found: SearchResult) -> list[Candidate]:
    return [as_known(found, number) for number in range(len(found.candidates))]


def number_of(found: SearchResult, plan: ShardingPlan) -> int:
    """The place of a plan among the candidates."""
    for number, candidate in enumerate(found.candidates):
        if candidate.mesh == getattr(plan, "mesh", None) and candidate.plan == plan:
            return number
    raise ShardingError(
        "That is not one of this search's plans. Pass found.best, or the .plan of one of found.candidates."
    )

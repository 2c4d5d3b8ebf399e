"""After a fault: decide whether the ranks' state can be trusted, and repair it."""

from __future__ import annotations

from collections import Counter
from itertools import combinations
from typing import Any

from parakit.cluster.controller.hub import Hub
from parakit.cluster.controller.job import Job
from parakit.cluster.controller.report import error_of
from parakit.cluster.display.listing import by_text
from parakit.cluster.protocol.errors import RankError
from parakit.cluster.protocol.messages import Changes
from parakit.cluster.protocol.requests import ListChanges, MakeRepair, Repair, Request
from parakit.geometry.text import format_ranks


async def recover(hub: Hub, job: Job) -> RankError | None:
    """None after a job that went well. Otherwise its error, once the ranks are repaired or refused."""
    if not job.failed:
        return None
    repair = _repair_for(hub, job)
    if reason := _beyond_repair(hub, job, repair):
        _refuse(hub, reason)
    changes = await _ask(hub, job, job.ranks, ListChanges()) if len(job.ranks) > 1 else {}
    if uneven := _edited_unevenly(job, changes):
        _refuse(hub, f"Some ranks got further than others in updating parameters by hand ({uneven}).")
    repair = repair._replace(rewind=repair.reset or _drew_unevenly(changes))
    if any(repair):
        answers = await _ask(hub, job, tuple(range(hub.settings.world_size)), MakeRepair(repair, job.ranks))
        for rank, left in answers.items():
            if left:
                _refuse(hub, f"Rank {rank} could not be repaired: {left.reason}", is_sound=left.is_sound)
    return error_of(hub, job, repair)


def _refuse(hub: Hub, reason: str, *, is_sound: bool = False) -> None:
    """Parameters and optimizers that are as the last step left them can still be saved."""
    if hub.may_save and not is_sound and not hub.deaths:
        hub.may_save, hub.refusal = False, None
    hub.refuse(reason)


async def _ask(hub: Hub, job: Job, ranks: tuple[int, ...], request: Request) -> dict[int, Any]:
    """Each rank's answer, unless the ranks are beyond repair, or turn out to be."""
    if not hub.may_save:
        return {}
    outcomes = (await hub.run(ranks, job.transcript, request)).outcomes
    for rank, outcome in sorted(outcomes.items()):
        if outcome.failure:
            _refuse(hub, f"Rank {rank} could not be repaired: {outcome.failure.summary}")
    return {rank: outcome.value for rank, outcome in sorted(outcomes.items())} if hub.may_save else {}


def _counts(job: Job, name: str) -> dict[int, int]:
    return {rank: outcome.progress.get(name, 0) for rank, outcome in job.outcomes.items()}


def _differ(job: Job, name: str) -> bool:
    return len(set(_counts(job, name).values())) > 1


def _listed(job: Job, name: str) -> str:
    counts = by_text({rank: str(count) for rank, count in _counts(job, name).items()})
    return "; ".join(f"{count} on {format_ranks(ranks)}" for count, ranks in counts.items())


def _repair_for(hub: Hub, job: Job) -> Repair:
    phases = {rank: outcome.phase for rank, outcome in job.outcomes.items()}
    # A rank that was merely stopped in its forward has not touched a gradient.
    clear = (
        job.broke_a_pass
        or "backward" in phases.values()
        or any(_differ(job, name) for name in ("backward", "zero_grad", "fewest_edits", "most_edits"))
    )
    reshard = job.communicated or hub.settings.world_size == 1
    return Repair(reset=clear or any(phases.values()), clear_gradients=clear, reshard=reshard)


def _beyond_repair(hub: Hub, job: Job, repair: Repair) -> str | None:
    if hub.deaths:
        return None  # The hub has already refused, with the better reason.
    if inside := [rank for rank, count in _counts(job, "unfinished_step").items() if count]:
        return f"The fault was inside an optimizer step on {format_ranks(inside)}, so it is half applied."
    for name, what in (("step", "optimizer"), ("schedule", "learning-rate scheduler")):
        if _differ(job, name):
            listed = _listed(job, name)
            return f"Some ranks stepped and others did not ({what} steps in this cell: {listed})."
    # Either count alone can differ among sound ranks: they may hold different layers, or unused tensors.
    if _differ(job, "update") or (_differ(job, "updated") and _differ(job, "left_out")):
        listed = _listed(job, "updated")
        return f"Some ranks got further than others in updating parameters by hand (changes: {listed})."
    if repair.clear_gradients and any(_counts(job, "step_in_backward").values()):
        return "An optimizer steps inside backward, so the broken step is half applied."
    stopped = hub.unresponsive or any(outcome.stopped for outcome in job.outcomes.values())
    if not hub.settings.guard and (stopped or repair.reset):
        return "Without the guard it is unknown which collectives are half done."
    return None


def _edited_unevenly(job: Job, changes: dict[int, Changes]) -> str | None:
    """Names parameters that some ranks have changed since the last optimizer step, and others not."""
    failures = job.root_causes
    alike = {(each.summary, each.frames) for each in failures.values()}
    if len(failures) == len(job.ranks) and len(alike) == 1 and not _differ(job, "backward"):
        return None  # They all got equally far.
    for (rank, ours), (other, theirs) in combinations(changes.items(), 2):
        uneven = [
            key[0]
            for key in ours.copies.keys() & theirs.copies.keys()
            if not (ours.copies[key] <= theirs.copies[key] or ours.copies[key] >= theirs.copies[key])
        ]
        # A write can leave one rank's shard as it was. Ranks that are in the same pass are past it, though.
        level = job.outcomes[rank].phase and job.outcomes[other].phase and not _differ(job, "backward")
        for kind in ours.shards.keys() & theirs.shards.keys():
            one, two = ours.shards[kind], theirs.shards[kind]
            if _unlike(one, two, "held", "edits") or (
                not (level or one["edits"]) and _unlike(one, two, "readable", "written")
            ):
                uneven.append(kind)
        if uneven:
            return f"those of shape {min(shape for _, shape, _ in uneven)}, on ranks {rank} and {other}"
    return None


def _unlike(one: Counter[str], other: Counter[str], among: str, changed: str) -> bool:
    return one[among] == other[among] and one[changed] != other[changed]


def _drew_unevenly(changes: dict[int, Changes]) -> bool:
    """Whether ranks that drew the same random numbers no longer would."""
    kinds = ({each.draws for each in changes.values()}, {each.gpu_draws for each in changes.values()})
    return any(len(draws) > len({before for before, _ in draws}) for draws in kinds)

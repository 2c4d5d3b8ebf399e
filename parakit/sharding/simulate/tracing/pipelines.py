"""Traces the ranks of a pipeline, one position at a time.

A twin with all stages goes first. It shows what crosses each cut, and which positions do the same work.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

from parakit.sharding.parallel.pipeline import playback
from parakit.sharding.parallel.pipeline.passes import Passes
from parakit.sharding.parallel.pipeline.runner import runner_of
from parakit.sharding.plan.resolved import Resolved
from parakit.sharding.plan.schedules import Action, schedule_of
from parakit.sharding.simulate.trace import Allocation, Phase, RankTrace, Span
from parakit.sharding.simulate.tracing import microbatches, spans
from parakit.sharding.simulate.tracing.blocks import are_alike
from parakit.sharding.simulate.tracing.fake_rank import Attempt, FakeRank, fake_rank
from parakit.sharding.simulate.tracing.journal import Journal, Place

Ranks = tuple[int, ...]


def trace_positions(
    attempt: Attempt, resolved: Resolved, classes: list[list[Ranks]]
) -> list[list[RankTrace]]:
    """`classes` has those of each position."""
    assert attempt.plan.pipeline is not None
    mesh, axis = attempt.plan.mesh, attempt.plan.pipeline.axis
    pipelines: dict[int, _Pipeline] = {}

    def trace(ranks: Ranks) -> RankTrace:
        first = int(mesh.grid[tuple((mesh.coordinate(ranks[0]) | {axis: 0}).values())])
        if first not in pipelines:
            pipelines[first] = _Pipeline(attempt, resolved, first, recording_results)
        return pipelines[first].trace(ranks, mesh.coordinate(ranks[0])[axis])

    # The last stage goes first, since the others receive its result.
    recording_results, last = playback.Results(), resolved.rules.stages[-1].position
    order = sorted(range(len(classes)), key=lambda position: position != last)
    traced = {position: list(map(trace, classes[position])) for position in order}
    return [traced[position] for position in range(len(classes))]


class _Pipeline:
    """The ranks that differ only in their position. `first` is the one at position 0."""

    def __init__(self, attempt: Attempt, resolved: Resolved, first: int, results: playback.Results) -> None:
        self._attempt, self._resolved, self._stages = attempt, resolved, resolved.rules.stages
        self._journal, self._kinds = attempt.kernels.journal, attempt.kinds_of(first)
        self._numbers = {b: n for n, b in enumerate(block for s in self._stages for block in s.blocks)}
        self._sampled: dict[int, tuple[tuple[Allocation, ...], list[Span]]] = {}
        self._recording = playback.Recording(results)
        chosen = sorted({self._kinds.index(kind) for kind in self._kinds})
        with fake_rank(attempt, first, playback.on_one_position(attempt.plan, self._stages)) as twin:
            with _following_actions(self._journal), playback.recorded(twin.model, self._recording):
                twin.forward_backward(chosen)
                if self._recording.needs:  # The stages have found out what they need by trial.
                    twin.model.zero_grad()
                    twin.forward_backward(chosen)
            spans.require_apart(self._journal, list(attempt.runs))
            self._twin = list(spans.frozen(self._journal.entries))

    def trace(self, ranks: Ranks, position: int) -> RankTrace:
        if not self._attempt.samples_microbatches:
            held, traced = self._run(ranks[0], position, None)
            return RankTrace(ranks, held, tuple(traced))
        sampling = microbatches.sampling_of(self._kinds, is_pipelined=True)
        like = next((other for other in self._sampled if self._do_the_same(other, position)), None)
        if like is None:
            held, traced = self._sampled[position] = self._run(ranks[0], position, sampling.chosen)
        else:
            held, traced = self._sampled[like][0], self._moved(self._sampled[like][1], like, position)
        schedule = schedule_of(self._attempt.plan, len(self._kinds))
        return RankTrace(ranks, held, tuple(microbatches.scheduled(traced, sampling, schedule, position)))

    def _run(
        self, rank: int, position: int, chosen: Ranks | None
    ) -> tuple[tuple[Allocation, ...], list[Span]]:
        runs, journal, is_sampled = list(self._attempt.runs), self._journal, chosen is not None
        elsewhere = {block for stage in self._stages if stage.position != position for block in stage.blocks}
        with fake_rank(self._attempt, rank) as fake, self._played(fake, is_sampled):
            fake.train([0] if is_sampled else None)
            held = fake.held()
            fake.train(chosen)
            traced = spans.spans_of(journal, runs, elsewhere)
            return spans.held_of(held, runs), traced

    @contextmanager
    def _played(self, fake: FakeRank, is_sampled: bool) -> Iterator[None]:
        def on_end() -> None:
            self._journal.go_to(Place("other"))

        with (
            playback.played(fake.model, self._recording, on_end, keeps_order=not is_sampled),
            _following_actions(self._journal, settles=runner_of(fake.model) if is_sampled else None),
        ):
            yield

    def _stages_at(self, position: int) -> list[int]:
        return [index for index, stage in enumerate(self._stages) if stage.position == position]

    def _do_the_same(self, *positions: int) -> bool:
        for first, second in zip(*map(self._stages_at, positions), strict=True):
            blocks, others = self._stages[first].blocks, self._stages[second].blocks
            if len(blocks) != len(others) or self._stages[first].others or self._stages[second].others:
                return False
            if {first, second} & {0, len(self._stages) - 1} or self._work_of(first) != self._work_of(second):
                return False
            distance = self._numbers[others[0]] - self._numbers[blocks[0]]
            if not all(
                are_alike(self._resolved, *pair, distance) for pair in zip(blocks, others, strict=True)
            ):
                return False
        return True

    def _work_of(self, stage: int) -> list[Any]:
        """What a stage of the twin did, received and sent, with its blocks counted from its first."""
        start = self._numbers[self._stages[stage].blocks[0]]
        work = [
            (
                span.block and self._numbers.get(span.block, -1) - start,
                spans.outline_of(span._replace(stage=None, block="")),
            )
            for span in self._twin
            if span.stage == stage
        ]
        position, places = self._stages[stage].position, (stage - 1, stage + 1)
        is_beside = [self._stages[other].position == position for other in places]
        return [work, is_beside, self._recording.forms_around(stage)]

    def _moved(self, traced: list[Span], *positions: int) -> list[Span]:
        """The spans of the first position, as those of the second."""
        stages = dict(zip(*map(self._stages_at, positions), strict=True))
        names: dict[str, str] = {}
        for first, second in stages.items():
            pairs = list(zip(self._stages[first].blocks, self._stages[second].blocks, strict=True))
            names |= dict(pairs) | {new: old for old, new in pairs}
        return [
            span._replace(
                stage=None if span.stage is None else stages[span.stage],
                block=names.get(span.block, span.block),
            )
            for span in traced
        ]


def _following_actions(journal: Journal, settles: Any = None) -> Any:
    """Tells the journal of each action. The parcels of a runner in `settles` leave at once."""
    perform, close = Passes.perform, Passes.close

    def followed(passes: Passes, action: Action, work: Any) -> None:
        place = Place(cast(Phase, action.kind), journal.earlier + action.microbatch, action.stage)
        journal.go_to(place, is_action=True)
        perform(passes, action, work)
        if settles is not None:
            journal.go_to(place._replace(block=microbatches.SENT), is_action=True)
            settles.wire.settle(settles.wire.unsettled())
        journal.go_to(Place("backward"), is_action=True)  # After the last, the gradients are reduced.

    def closed(passes: Passes) -> None:
        journal.earlier = 1 + max((place.microbatch or 0 for place, _ in journal.entries), default=-1)
        close(passes)

    return patch.multiple(Passes, perform=followed, close=closed)

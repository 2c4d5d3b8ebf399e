"""Turns a journal into spans, and repeats them for the blocks and microbatches that did not run.

Two samples of what is to be repeated have run. They must have done exactly the same, and given back what they
took. If not, an UnfoldableError has the whole step run.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from parakit.sharding.simulate.trace import Allocation, Event, Span, Wait
from parakit.sharding.simulate.tracing.blocks import Run, UnfoldableError
from parakit.sharding.simulate.tracing.journal import Awaited, Buffer, Change, Entry, Issued, Journal

SAMPLED_MICROBATCHES = 4  # The first, two samples and the last.
_LOSS_BYTES = 64  # Of what a microbatch may leave until the end of the step: its loss and its count.


def spans_of(journal: Journal, runs: Sequence[Run]) -> list[Span]:
    for place, blocks in journal.joins:
        if any(place not in run.samples and blocks.issuperset(run.samples) for run in runs):
            raise UnfoldableError  # Such as a stack of something from every block.
    entries = journal.entries
    for run in runs:
        entries = list(_with_frees_by_block(entries, run.samples))
    spans = list(_frozen(entries))
    for run in runs:
        spans = list(_with_skipped_blocks(spans, run))
    return spans


def held_of(sizes: Iterable[tuple[Buffer, int]], runs: Sequence[Run]) -> tuple[Allocation, ...]:
    totals: Counter[tuple[str, str]] = Counter()
    times = {run.samples[1]: 1 + len(run.skipped) for run in runs}
    for buffer, size in sizes:
        totals[buffer.category, buffer.owner.module] += size * times.get(buffer.owner.block, 1)
    return tuple(Allocation(*key, size) for key, size in sorted(totals.items()) if size)


def _with_frees_by_block(entries: list[Entry], samples: tuple[str, str]) -> Iterator[Entry]:
    """Where the tensors of all blocks go at once, as a cache's do, each block's go in a span of their own."""
    for is_free, group in itertools.groupby(entries, lambda e: isinstance(e[1], Change) and e[1].bytes < 0):
        burst = list(group)
        blocks = (
            [
                e.buffer.owner.block if isinstance(e, Change) and at.block not in samples else ""
                for at, e in burst
            ]
            if is_free
            else []
        )
        if not set(blocks).issuperset(samples):
            yield from burst
            continue
        yield from (entry for entry, block in zip(burst, blocks, strict=True) if block not in samples)
        for sample in samples:
            place = burst[-1][0]._replace(block=sample)
            yield from (
                (place, event) for (_, event), block in zip(burst, blocks, strict=True) if block == sample
            )


def _frozen(entries: list[Entry]) -> Iterator[Span]:
    numbers: dict[Issued, int] = {}
    for place, group in itertools.groupby(entries, lambda entry: entry[0]):
        events: list[Event] = []
        previous = None
        for _, event in group:
            if isinstance(event, Change):
                if event.bytes:
                    events.append(Allocation(event.buffer.category, event.buffer.owner.module, event.bytes))
            elif isinstance(event, Issued):
                numbers[event] = len(numbers)
                events.append(event.collective)
            elif not isinstance(event, Awaited):
                events.append(event)
            elif previous is event.issued and not event.is_for_stream:
                events[-1] = event.issued.collective._replace(is_blocking=True)
            elif event.issued in numbers:
                events.append(Wait(len(numbers) - 1 - numbers[event.issued]))
            previous = event
        if events:
            yield Span(*place, tuple(events))


def _with_skipped_blocks(spans: list[Span], run: Run) -> Iterator[Span]:
    remaining, repeated = iter(spans), []
    for span in remaining:
        if span.block not in run.samples:
            yield span
            continue
        twin = next(remaining, span)
        if {span.block, twin.block} != set(run.samples) or twin._replace(block=span.block) != span:
            raise UnfoldableError
        blocks = [*run.samples, *run.skipped]
        yield from (
            span._replace(block=block) for block in (blocks if span.block == blocks[0] else blocks[::-1])
        )
        repeated.append(span)
    if not repeated or _left_by(repeated):
        raise UnfoldableError


def with_microbatches(spans: list[Span], count: int) -> list[Span]:
    """The step of a plan without a pipeline, from one with SAMPLED_MICROBATCHES."""
    groups = [(index, list(group)) for index, group in itertools.groupby(spans, lambda span: span.microbatch)]
    parts = {index: group for index, group in groups if index is not None}
    if [index for index, _ in groups if index is not None] != list(range(SAMPLED_MICROBATCHES)):
        raise UnfoldableError
    if [span._replace(microbatch=1) for span in parts[2]] != parts[1]:
        raise UnfoldableError
    repeated: list[Span] = []
    for index, group in groups:
        numbers = {None: [None], 0: [0], 1: range(1, count - 1), 2: [], 3: [count - 1]}[index]
        repeated += [span._replace(microbatch=number) for number in numbers for span in group]
    return balanced(repeated, spans, count)


def balanced(repeated: list[Span], sampled: list[Span], count: int) -> list[Span]:
    """Gives back the losses of the repeats before the optimizer's step, if that is all that they left."""
    left = Counter(_left_by(repeated))
    left.subtract(_left_by(sampled))
    if any(abs(size) > _LOSS_BYTES * count for size in left.values()):
        raise UnfoldableError
    frees = tuple(Allocation(*key, -size) for key, size in left.items() if size)
    at = next((index for index, span in enumerate(repeated) if span.phase == "optimizer"), len(repeated))
    return [*repeated[:at], Span("other", None, None, "", frees), *repeated[at:]] if frees else repeated


def _left_by(spans: list[Span]) -> dict[tuple[str, str], int]:
    left: Counter[tuple[str, str]] = Counter()
    times = Counter(id(span.events) for span in spans)
    for key, events in {id(span.events): span.events for span in spans}.items():
        for event in events:
            if type(event) is Allocation:
                left[event.category, event.module] += event.bytes * times[key]
    return {key: size for key, size in left.items() if size}

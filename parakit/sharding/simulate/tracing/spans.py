"""Turns a journal into spans, and repeats them for the blocks that did not run.

Two samples of what is to be repeated have run. They must have done exactly the same, and given back what they
took. If not, an UnfoldableError has all blocks run.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from parakit.sharding.simulate.trace import Allocation, Compute, Event, Span, Wait
from parakit.sharding.simulate.tracing.blocks import Run, UnfoldableError
from parakit.sharding.simulate.tracing.journal import Awaited, Buffer, Change, Entry, Issued, Journal, Place


def spans_of(journal: Journal, runs: Sequence[Run], elsewhere: Collection[str] = ()) -> list[Span]:
    """`elsewhere` are the blocks of a pipeline's other ranks."""
    require_apart(journal, runs)
    run_of = {sample: run for run in runs for sample in run.samples}
    spans = list(_with_skipped_blocks(frozen(_with_frees_by_block(journal.entries, run_of)), run_of))
    for run in runs:
        own = [span for span in spans if span.block == run.samples[0]]
        if left_by(own) or not (own or run.samples[0] in elsewhere):
            raise UnfoldableError
    return spans


def require_apart(journal: Journal, runs: Sequence[Run]) -> None:
    """No operation may join tensors of several blocks, as a stack of something from every block does."""
    for place, blocks in journal.joins:
        if any(place not in run.samples and blocks.issuperset(run.samples) for run in runs):
            raise UnfoldableError


def held_of(sizes: Iterable[tuple[Buffer, int]], runs: Sequence[Run]) -> tuple[Allocation, ...]:
    totals: Counter[tuple[str, str]] = Counter()
    times = {run.samples[1]: 1 + len(run.skipped) for run in runs}
    for buffer, size in sizes:
        totals[buffer.category, buffer.owner.module] += size * times.get(buffer.owner.block, 1)
    return tuple(Allocation(*key, size) for key, size in sorted(totals.items()) if size)


def _with_frees_by_block(entries: list[Entry], run_of: Mapping[str, Run]) -> Iterator[Entry]:
    """Where the tensors of all blocks go at once, as a cache's do, each block's go in a span of their own."""
    for is_free, group in itertools.groupby(entries, lambda e: isinstance(e[1], Change) and e[1].bytes <= 0):
        if not is_free:
            yield from group
            continue
        burst = [(at, event, _moved_to(at, cast(Change, event), run_of)) for at, event in group]
        blocks = {block for *_, block in burst if block}
        moved = [
            s for run in sorted({run_of[b] for b in blocks}) if blocks >= {*run.samples} for s in run.samples
        ]
        yield from ((at, event) for at, event, block in burst if block not in moved)
        for sample in moved:
            place = burst[-1][0]._replace(block=sample)
            yield from ((place, event) for _, event, block in burst if block == sample)


def _moved_to(place: Place, change: Change, run_of: Mapping[str, Run]) -> str:
    """The sample that owns a buffer, if that is freed outside the samples of its run."""
    block = change.buffer.owner.block
    return block if block in run_of and place.block not in run_of[block].samples else ""


def frozen(entries: Iterable[Entry]) -> Iterator[Span]:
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
            yield Span(place.phase, place.microbatch, place.stage, place.block, tuple(events))


def _with_skipped_blocks(spans: Iterator[Span], run_of: Mapping[str, Run]) -> Iterator[Span]:
    for span in spans:
        if (run := run_of.get(span.block)) is None:
            yield span
            continue
        twin = next(spans, span)
        if {span.block, twin.block} != set(run.samples) or outline_of(
            twin._replace(block=span.block)
        ) != outline_of(span):
            raise UnfoldableError
        blocks = [*run.samples, *run.skipped]
        yield from (
            span._replace(block=block) for block in (blocks if span.block == blocks[0] else blocks[::-1])
        )


def outline_of(span: Span) -> tuple[Any, ...]:
    """What a repeat must have in common with it. The host's dispatches may differ by a few views."""
    return *span[:-1], [event[:-2] if type(event) is Compute else event for event in span.events]


def left_by(spans: list[Span]) -> dict[tuple[str, str], int]:
    left: Counter[tuple[str, str]] = Counter()
    times = Counter(id(span.events) for span in spans)
    for key, events in {id(span.events): span.events for span in spans}.items():
        for event in events:
            if type(event) is Allocation:
                left[event.category, event.module] += event.bytes * times[key]
    return {key: size for key, size in left.items() if size}

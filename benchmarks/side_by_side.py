"""Times a training step under a parakit plan beside the same sharding written by hand."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

TARGET, WARM_UP = 1.05, 2
Step = Callable[[], float]  # Takes a step, and returns this rank's loss.


def parse_cases(parser: argparse.ArgumentParser, known: list[str]) -> argparse.Namespace:
    """The command line, with `cases` and `steps` beside the parser's own options."""
    parser.add_argument("cases", nargs="*", default=known, metavar="case", help=", ".join(known))
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each way")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"no case is called {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return arguments


def time_in_turns(steps: Sequence[Step], count: int, *, averaged: bool = False) -> list[list[float]]:
    """Seconds a step for each of two ways. They take turns, and take turns at going first.

    Their losses must agree on each rank, or with `averaged` in the mean over the ranks.
    """
    seconds: list[list[float]] = [[], []]
    for step in range(WARM_UP + count):
        losses = torch.zeros(2)
        for way in (step % 2, 1 - step % 2):
            dist.barrier()
            start = time.perf_counter()
            losses[way] = steps[way]()
            dist.barrier()
            seconds[way].append(time.perf_counter() - start)
        if averaged:
            dist.all_reduce(losses.div_(dist.get_world_size()))
        if abs(losses[0] - losses[1]) > 1e-3:
            raise RuntimeError(f"The two ways train differently: their losses are {losses.tolist()}.")
    return [times[WARM_UP:] for times in seconds]


def print_head(work: str) -> None:
    print(f"| {work} | By hand | parakit | Ratio | Target | |\n|---|---|---|---|---|---|")


def print_row(case: str, by_hand: list[float], by_plan: list[float], target: float = TARGET) -> None:
    ratio = statistics.median(ours / theirs for theirs, ours in zip(by_hand, by_plan, strict=True))
    print(
        f"| {case} | {statistics.median(by_hand):.3f} s | {statistics.median(by_plan):.3f} s | "
        f"{ratio:.3f}× | ≤ {target}× | {'met' if ratio <= target else 'missed'} |",
        flush=True,
    )

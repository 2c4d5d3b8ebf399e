"""Shows that the work on a state grows linearly with its number of tensors, whether or not their names match.

python -m benchmarks.many_tensors [--tensors 100000]
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import parakit as pk

STEP = 10
MOST_GROWTH = 1.5
"""Of the time a tensor, from a tenth of the tensors to all. Quadratic work would give `STEP`."""


def make_state(count: int, *, is_nested: bool, stem: str = "layer", value: float = 0) -> dict[str, Any]:
    layers = {
        f"{stem}{n}": {"weight": torch.full((4,), value), "bias": torch.full((2,), value)}
        for n in range(count // 2)
    }
    if is_nested:
        return {"model": layers}
    return {"model": {f"{n}.{kind}": t for n, layer in layers.items() for kind, t in layer.items()}}


def load_matching(path: str, state: dict[str, Any]) -> None:
    last = next(reversed(pk.load(path, state)["model"].values()))
    assert (last["bias"] if isinstance(last, dict) else last).tolist() == [1, 1], "a load was wrong"


def load_other_names(path: str, state: dict[str, Any]) -> None:
    message = ""
    try:
        pk.load(path, state)
    except pk.CheckpointError as error:
        message = str(error)
    assert 0 < len(message) < 10_000, "there was no error, or one too long to read"


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(count: int) -> dict[str, float]:
    seconds, forms = {}, {"nested": True, "flat": False}
    with tempfile.TemporaryDirectory() as folder:
        for saved, is_nested in forms.items():
            state = make_state(count, is_nested=is_nested, value=1.0)
            seconds[f"Save, {saved}"] = cpu_seconds(partial(pk.save, f"{folder}/{saved}", state, fsync=False))
        for saved in forms:
            for target, is_nested in forms.items():
                for names, stem, load in (
                    ("match", "layer", load_matching),
                    ("differ", "block", load_other_names),
                ):
                    state = make_state(count, is_nested=is_nested, stem=stem, value=0.0)
                    work = partial(load, f"{folder}/{saved}", state)
                    seconds[f"Load {saved} into {target}, names {names}"] = cpu_seconds(work)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=100_000)
    count = parser.parse_args().tensors
    measure(100)
    few, many = measure(count // STEP), measure(count)
    print(f"| CPU time | {count // STEP:,} tensors | {count:,} tensors | Growth a tensor (target) | |")
    print("|---|---:|---:|---|---|")
    for work, seconds in many.items():
        growth = seconds / few[work] / STEP
        verdict = "met" if growth <= MOST_GROWTH else "missed"
        print(
            f"| {work} | {few[work]:.2f} s | {seconds:.2f} s | {growth:.2f}× (≤ {MOST_GROWTH}×) | {verdict} |"
        )


if __name__ == "__main__":
    main()

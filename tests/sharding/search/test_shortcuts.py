"""A search beside an exhaustive one, which dry-runs every plan and uses no bound."""

import dataclasses
from functools import cache, partial
from typing import Any, NamedTuple

import pytest
import torch

import parakit as pk
from parakit.sharding.search import searching
from parakit.sharding.search.frontier import Frontier
from parakit.sharding.search.tracers import Tracers
from tests.sharding.search import cases
from tests.sharding.search.cases import CPU, H100, SLOW_NETWORK, on_meta, tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

BFLOAT16 = {"param_dtype": torch.bfloat16}


class Case(NamedTuple):
    model: Any
    batch: Any
    ranks: int
    options: dict[str, Any]
    machines: tuple[pk.Hardware, ...] = (H100, SLOW_NETWORK, H100.replace(name="no host", launch_seconds=0))


def mlp(rows, ranks, layers=2, **options):
    batch, options = torch.empty(rows, 2048, device="meta"), {"loss_fn": cases.mean_square, **options}
    return Case(partial(on_meta, cases.mlp, 2048, layers), batch, ranks, options)


def language_model(build, batch, ranks, layers=2, **options):
    return Case(partial(on_meta, build, 1024, layers, 8192), batch, ranks, options)


def padded(rows, length):
    batch = {**tokens(rows, length), "attention_mask": torch.ones(rows, length, dtype=torch.long)}
    batch["attention_mask"][0, -5:] = 0
    return batch


def half_frozen(*sizes):
    """And with a layer that is never called."""
    model = cases.llama(*sizes)
    model.model.layers[0].requires_grad_(False)
    model.spare = torch.nn.Linear(4096, 4096)
    return model


_FEW = {"recompute": None, "microbatches": (1, 4)}
CASES = {
    "mlp": mlp(16384, 2, microbatches=(1, 4), **BFLOAT16),
    "mlp on 4 ranks": mlp(16384, 4, 4, microbatches=(1, 2, 8)),
    "mlp on cpus": mlp(16382, 4, microbatches=(1, 4))._replace(machines=(CPU,)),
    "llama": language_model(cases.llama, tokens(4, 2048), 2, **BFLOAT16),
    "llama in stages": language_model(
        cases.llama,
        tokens(16, 2048),
        8,
        4,
        axes={"pp": 2, "rep": None, "dp": None, "tp": (1, 2)},
        microbatches=(2, 4),
        recompute=None,
        reduce_dtype=torch.float32,
        **BFLOAT16,
    ),
    "llama, compiled": language_model(cases.llama, tokens(7, 1024), 2, compiled=True, **_FEW, **BFLOAT16),
    "llama, padded": language_model(cases.llama, padded(8, 4096), 2, **_FEW, **BFLOAT16),
    "llama, half frozen": language_model(half_frozen, tokens(8, 1024), 2, **_FEW, **BFLOAT16),
    "llama, many tokens": language_model(cases.llama, tokens(160, 4096), 2, **_FEW, **BFLOAT16),
    "mixtral": language_model(
        cases.mixtral, tokens(8, 1024), 4, microbatches=(1, 2), recompute=None, **BFLOAT16
    ),
    "gpt2": language_model(cases.gpt2, tokens(8, 1024), 2, **_FEW),
}
NAMES = [name if name == "mlp" else pytest.param(name, marks=pytest.mark.sweep) for name in CASES]
_TRACES = {}


@pytest.fixture(autouse=True)
def each_trace_once(monkeypatch, name):
    """Only the device of the hardware changes a trace, so the searches of one case can share them."""
    trace = Tracers.trace

    def remembered(tracers, need, upcoming=()):
        if (name, need) not in _TRACES:
            _TRACES[name, need] = trace(
                tracers, need, [each for each in upcoming if (name, each) not in _TRACES]
            )
        return _TRACES[name, need]

    monkeypatch.setattr(Tracers, "trace", remembered)


@cache
def model_of(name):
    return CASES[name].model()


def search(name, hardware, **more):
    _, batch, ranks, options, _ = CASES[name]
    return pk.search_plans(model_of(name), batch, ranks, hardware, progress=False, **options, **more)


def figures(candidate):
    return str(candidate.mesh), candidate.label, candidate.step_seconds, candidate.peak_bytes


@pytest.mark.parametrize("name", NAMES)
def test_the_fastest_are_those_of_an_exhaustive_search_under_any_memory_limit(name):
    winners, was_pruned = set(), False
    for machine in CASES[name].machines:
        everything = [each for each in search(name, machine, keep=None).candidates if each.exact]
        sizes = sorted({each.peak_bytes for each in everything})
        for limit in (sizes[0] - 1, *sizes[:: len(sizes) // 5], sizes[-1]):
            fitting = sorted(
                (each for each in everything if each.peak_bytes <= limit), key=lambda c: figures(c)[2:]
            )
            found = search(name, dataclasses.replace(machine, memory=limit, reserved=0, headroom=0))
            assert [figures(each)[2:] for each in found.ranked[:3]] == [
                figures(each)[2:] for each in fitting[:3]
            ]
            assert (found.best is None) == (not fitting)
            winners |= {figures(each)[:2] for each in found.ranked[:1]}
            was_pruned |= not all(each.exact for each in found.candidates)
    assert was_pruned
    assert len(winners) > 1


@pytest.mark.parametrize("name", NAMES)
def test_no_bound_exceeds_the_truth_even_when_all_else_is_known(name, monkeypatch):
    frontiers, wrong = [], []
    monkeypatch.setattr(
        searching, "Frontier", lambda *args: frontiers.append(Frontier(*args)) or frontiers[-1]
    )
    for machine in CASES[name].machines:
        search(name, machine, keep=10**6)
        assert len(frontiers[-1].outcomes) > 10
        for choice, outcome in frontiers[-1].outcomes.items():
            seconds, size = frontiers[-1].bound(choice)
            if seconds > outcome.time.seconds * (1 + 1e-9) or size > outcome.bytes:
                excess = seconds / outcome.time.seconds, size / outcome.bytes
                wrong.append(f"{machine.name}, {choice.mesh}, {choice.label}: {excess}")
    assert not wrong, "\n".join(wrong)

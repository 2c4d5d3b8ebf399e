"""The plans of a search, built from the code that is shown for them, on real ranks."""

import pytest
import torch

import parakit as pk
from parakit.views.widget.plan_code import plan_code
from tests.sharding.search import cases

_STAGES = {"axes": {"pp": 2, "dp": None, "ep": None}, "microbatches": 2, "recompute": None}
_SPLIT = {"axes": {"cp": 2, "tp": 2}, "microbatches": 1}
_ALL = {"microbatches": (1, 2)}


def failures(build, layers, codes):
    found = []
    for code in codes:
        torch.manual_seed(0)
        names = {"model": build(layers=layers)}
        exec(code, names)
        if not (report := pk.check(names["model"], names["plan"], cases.tokens(8, 16))).ok:
            found.append(f"{code}\n{report}")
    return found


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(
    ("build", "layers", "ranks", "options"),
    [
        pytest.param(cases.llama, 2, 4, _SPLIT, id="split sequences", marks=pytest.mark.sweep),
        pytest.param(cases.mixtral, 2, 4, _STAGES, id="experts in stages"),
        pytest.param(cases.llama, 4, 4, {"microbatches": 2}, id="llama", marks=pytest.mark.sweep),
        pytest.param(cases.mixtral, 2, 4, {"microbatches": 2}, id="mixtral", marks=pytest.mark.sweep),
        pytest.param(cases.gpt2, 4, 2, _ALL, id="gpt2", marks=pytest.mark.sweep),
    ],
)
def test_every_plan_passes_the_check(run_ranks, build, layers, ranks, options):
    model = build(layers=layers)
    found = pk.search_plans(model, cases.tokens(8, 16), ranks, "h100", keep=1, progress=False, **options)
    assert [each.reason for each in found.candidates if "dry run failed" in each.reason] == []
    codes = {number: plan_code(found, number) for number, each in enumerate(found.candidates) if each.plan}
    assert len(codes) >= 4
    for number, code in codes.items():
        exec(code, names := {"model": model})
        assert names["plan"] == found.candidates[number].plan
    assert run_ranks(ranks, failures, build, layers, list(codes.values()), timeout=2000) == [[]] * ranks

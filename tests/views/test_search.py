"""A search and a dry run, as figures and as the widget's Python side."""

import dataclasses

import pytest
import torch

import parakit as pk
from parakit.geometry.text import format_bytes
from parakit.views.steps import curve_of, name_positions, parts_of, timeline_of
from parakit.views.widget.plan_code import plan_code
from tests.views.searches import crowded, search
from tests.views.test_explorer import ask
from tests.views.test_show import assert_legible, texts_of

pytestmark = pytest.mark.slow


@pytest.fixture
def found():
    return search()


def pipelined(found):
    return next(each for each in found.candidates if each.verdict != "refused" and "pp" in each.mesh.axes)


def built(code, **names):
    exec(code, names)
    return names["plan"]


def test_the_code_of_every_plan_builds_that_plan(found):
    explorer, checked = pk.explore(found), 0
    for number, candidate in enumerate(found.candidates):
        if candidate.plan is not None:
            explorer.selection = number
            assert built(explorer.code, model=found.model) == candidate.plan == explorer.plan
            checked += 1
    assert checked > 20


def test_the_code_spells_out_what_has_a_source_and_takes_the_rest_from_the_search(found):
    options = {
        "styles": {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")},
        "units": lambda module: isinstance(module, torch.nn.Linear),
        "param_dtype": torch.bfloat16,
        "notes": ("it's \n'quoted'",),
    }
    odd = dataclasses.replace(found.candidates[0], mesh=pk.Mesh(dp=2, tp=2), options=options)
    found = dataclasses.replace(found, candidates=(odd,))
    code = plan_code(found, 0)
    assert "{'*.up': pk.Colwise('tp'), '*.down': pk.Rowwise('tp')}" in code
    assert built(code, model=found.model, found=found) == pk.auto_plan(found.model, odd.mesh, **options)


def test_a_plan_or_its_number_selects_it(found):
    explorer, heard = pk.explore(found, found.candidates[2].plan), []
    assert explorer.selection == 2
    explorer.observe(lambda change: heard.append(change.new), "selection")
    explorer.selection = found.best
    assert (heard, explorer.candidate) == ([0], found.candidates[0])


@pytest.mark.parametrize("selection", [-1, 10**6, True, 1.0, "best", pk.ShardingPlan(pk.Mesh(dp=3))])
def test_a_wrong_selection_is_named_and_changes_nothing(found, selection):
    explorer = pk.explore(found)
    with pytest.raises(pk.ShardingError, match="search's plans"):
        explorer.selection = selection
    assert explorer.selection == 0


def test_opening_and_drawing_start_no_dry_run():
    found = crowded(900)
    for figure in (pk.show(found), pk.explore(found)):
        assert "900 " in str(figure)
    assert not any("run" in vars(each) for each in found.candidates[-100:])


def test_a_plan_that_is_dry_run_after_the_search_shows_its_true_figures(found):
    large = next(each for each in found.candidates if each.verdict == "too large")
    bound = dataclasses.replace(large, verdict="slower", reason="Lost.", peak_bytes=1, exact=False, fits=True)
    found = dataclasses.replace(found, candidates=(found.candidates[0], bound))
    explorer = pk.explore(found)
    assert "Memory over one step" not in texts_of(pk.show(found, bound.plan))
    figures, peak = ask(explorer, "memory", 1)[1]["figures"], large.run.peak_bytes_per_rank().max()
    assert (figures["peak"], figures["fits"], figures["verdict"]) == (peak, False, "too large")
    assert format_bytes(peak - found.hardware.usable_memory) in figures["reason"]
    assert f"peak {format_bytes(peak)}" in texts_of(pk.show(found, bound.plan))


def test_an_axis_has_one_colour_in_the_parts_of_a_step_and_in_its_timeline(found):
    run = next(each for each in found.candidates if each.plan and {"pp", "dp"} <= {*each.mesh.axes}).run
    parts = {name: colour for name, _, colour in parts_of(run.timing)}
    kinds = dict(timeline_of(run.timing, name_positions(run)).kinds)
    assert parts.keys() & kinds.keys()
    assert len({*parts.items(), *kinds.items()}) == len({*parts.values(), *kinds.values()})


def test_fifty_thousand_plans_go_in_messages_under_2_mb():
    explorer = pk.explore(crowded(50_000))
    sent, overview = ask(explorer, "overview")
    assert overview["columns"]["options"][49_999] == "variant 49999"
    assert max(len(str(message)) for message in (explorer.get_state(), *sent)) < 2_000_000


def test_a_thinned_curve_keeps_the_peak_and_both_ends(found):
    run = pipelined(found).run
    for profile in run.memory:
        totals = curve_of(run, profile).bytes.sum(axis=0)
        assert totals.max() == run.peak_bytes_per_rank()[profile.ranks[0]]
        assert (totals[0], totals[-1]) == (profile.curve[0].sum(), profile.curve[-1].sum())


def test_a_pipeline_has_a_lane_for_each_position(found):
    candidate = pipelined(found)
    run, positions = candidate.run, candidate.mesh.axes["pp"]
    lanes = dict(timeline_of(run.timing, name_positions(run)).lanes)
    microbatches = {str(number) for number in range(candidate.plan.microbatch_count)}
    for position in range(positions):
        assert {bar.mark for bar in lanes[f"pp={position}"]} - {""} == microbatches


def test_a_dry_run_is_drawn_with_its_peak_and_its_assumptions(found):
    run = pipelined(found).run
    figure, last = pk.show(run), max(run.mesh.ranks)
    assert_legible(figure)
    assert f"peak {format_bytes(run.peak_bytes_per_rank().max())}" in texts_of(figure)
    assert all(sentence in " ".join(texts_of(figure)) for sentence in run.assumptions)
    assert str(figure) == repr(run)
    assert f"peak {format_bytes(run.peak_bytes_per_rank()[last])}" in texts_of(pk.show(run, rank=last))
    with pytest.raises(pk.ShardingError, match="Rank 4 is not in"):
        pk.show(run, rank=4)


def test_a_search_is_drawn_with_its_limit_and_its_best_plan(found):
    figure = pk.show(found)
    assert_legible(figure)
    assert {"limit: 54 MB of 60 MB", f"peak {format_bytes(found.ranked[0].peak_bytes)}"} <= set(
        texts_of(figure)
    )
    assert str(figure) == repr(found)
    assert_legible(pk.show(crowded(2000)))


def test_a_search_in_which_nothing_fits_says_what_would_help():
    found = search(memory=1_000_000)
    figure = pk.show(found)
    assert_legible(figure)
    assert found.advice
    assert all(line in " ".join(texts_of(figure)) for line in ("No plan fits.", *found.advice))

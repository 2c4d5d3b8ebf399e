"""Pictures of pipelines and experts."""

import numpy as np
import pytest
import torch

import parakit as pk
from parakit.views.palette import WORK_COLOURS, rank_colour
from tests.views.test_show import assert_legible, colour_at, texts_of


def pipelined(ranks, **options):
    return pk.ShardingPlan(pk.Mesh(pp=ranks), pipeline=pk.Pipeline("pp", **options))


def bars_of(figure, kind):
    """The (left, right, top) of each bar of a kind of work, with the key's left out."""
    colour = [int(WORK_COLOURS[kind][at : at + 2], 16) / 255 for at in (1, 3, 5)]
    return [
        (path.vertices[0, 0], path.vertices[1, 0], path.vertices[0, 1])
        for shapes in figure.axes[0].collections
        if len(shapes.get_paths()) > 1
        for path, fill in zip(shapes.get_paths(), shapes.get_facecolor(), strict=False)
        if np.allclose(fill[:3], colour)
    ]


@pytest.mark.parametrize(
    ("options", "bubble"),
    [
        ({"schedule": "gpipe"}, 3 / 11),
        ({"schedule": "1f1b"}, 3 / 11),
        ({"schedule": "interleaved"}, 3 / 19),
    ],
)
def test_the_bubble_is_that_of_the_textbook(options, bubble):
    # (p - 1) / (v m + p - 1), for p ranks, m microbatches and v stages a rank.
    assert f"{bubble:.0%} of the ranks' time is bubbles" in str(
        pk.show(pipelined(4, microbatches=8, **options))
    )


def test_a_schedule_is_drawn_as_a_staircase_with_its_bubbles():
    figure = pk.show(pipelined(2, schedule="gpipe", microbatches=3))
    forward, backward = bars_of(figure, "forward"), bars_of(figure, "backward")
    origin, unit = forward[0][0], forward[0][1] - forward[0][0]
    assert [round((left - origin) / unit) for left, _, _ in forward] == [0, 1, 2, 1, 2, 3]
    assert [round((left - origin) / unit) for left, _, _ in backward] == [6, 8, 10, 4, 6, 8]
    assert "bubble" in texts_of(figure)
    assert_legible(figure)


def test_with_its_model_a_schedule_names_the_stages_and_weighs_them():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    figure = pk.show(model, pipelined(2, cuts=["3"], microbatches=2))
    assert {"stage 0: [0–2]", "stage 1: 3"} <= set(texts_of(figure))
    first, _, last, _ = (right - left for left, right, _ in bars_of(figure, "forward"))
    assert first == pytest.approx(3 * last)


def test_a_tensor_of_a_stage_is_drawn_on_that_stages_ranks():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
    plan = pk.auto_plan(model, pk.Mesh(pp=2, dp=2))
    facts = str(pk.show(model, plan, tensor="1.weight"))
    assert "rank 2: [0:2, 0:4]\n  rank 3: [2:4, 0:4]" in facts
    assert "Bytes held by rank: 32 B, 32 B, 32 B, 32 B" in facts
    assert facts.startswith("Model, 4 ranks")


@pytest.mark.parametrize(("schedule", "ranks", "microbatches"), [("zero_bubble_v", 4, 8), ("1f1b", 40, 64)])
def test_a_long_schedule_is_legible(schedule, ranks, microbatches):
    assert_legible(pk.show(pipelined(ranks, schedule=schedule, microbatches=microbatches)))


@pytest.fixture
def load():
    counts = {
        "layers.0.moe": np.full((2, 4), 5),
        "layers.1.moe": np.array([[11, 0, 13, 14], [21, 0, 23, 94]]),
    }
    computed = {"layers.0.moe": [20, 20], "layers.1.moe": [32, 144]}
    return pk.ExpertLoad(pk.Mesh(ep=2), counts, dict.fromkeys(counts, ((0,), (0,), (1,), (1,))), computed)


def test_tokens_are_drawn_by_expert_and_rank(load):
    figure = pk.show(load)
    places = {text.get_text(): text.get_position() for text in figure.axes[0].texts}
    assert places["11"][0] == places["21"][0] < places["13"][0] == places["23"][0]
    assert places["11"][1] == places["13"][1] < places["21"][1]
    assert str(figure).splitlines()[:5] == [
        "Experts of layers.1.moe, on ep=2: 176 tokens routed",
        "  expert 0 on rank 0: 32",
        "  expert 1 on rank 0: 0",
        "  expert 2 on rank 1: 36",
        "  expert 3 on rank 1: 108",
    ]
    assert str(figure).endswith("rank 0: 32\n  rank 1: 144")
    assert_legible(figure)


def test_experts_have_the_colour_of_the_rank_that_holds_them(load):
    owners = dict.fromkeys(load.counts, ((0, 2), (0, 2), (1, 3), (1, 3)))
    counts = {name: np.vstack([counts, counts]) for name, counts in load.counts.items()}
    figure = pk.show(pk.ExpertLoad(pk.Mesh(dp=2, ep=2), counts, owners, dict.fromkeys(counts, [1] * 4)))
    assert colour_at(figure, "ranks 1, 3") == rank_colour(1)


@pytest.mark.parametrize("layer", [0, -2, "layers.0.moe", "layers.0"])
def test_a_layer_is_picked_by_its_name_or_place(load, layer):
    assert str(pk.show(load, layer=layer)).startswith("Experts of layers.0.moe")


@pytest.mark.parametrize("layer", [2, "moe", "layers.7"])
def test_a_layer_that_is_not_one_is_named(load, layer):
    with pytest.raises(pk.ShardingError, match="does not pick one of the 2 layers"):
        pk.show(load, layer=layer)


def test_many_experts_without_a_token_are_legible():
    counts = {f"<b>${layer}$": np.zeros((128, 256), dtype=np.int64) for layer in range(58)}
    owners = dict.fromkeys(counts, tuple((expert // 2,) for expert in range(256)))
    assert_legible(pk.show(pk.ExpertLoad(pk.Mesh(ep=128), counts, owners, dict.fromkeys(counts, [0] * 128))))

"""The explorer's offline page in a real browser. The widget draws with the same code."""

import re

import pytest
from playwright.sync_api import expect

import parakit as pk
from parakit.geometry.text import format_bytes
from tests.views.examples import HOSTILE_NAMES, LLAMA3_8B, SMOLLM2, decoder, misfit, oddities, resharding
from tests.views.screen import (
    clashing_labels,
    cut_text,
    expected_rows,
    labels_of,
    open_tab,
    point_at,
    rows_of,
)

pytestmark = pytest.mark.slow

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def explore(offline):
    return lambda subject, **options: offline(pk.explore(subject), **options).locator(".pk-explorer")


@pytest.fixture(scope="module")
def plan():
    return resharding(pk.Mesh(dp=2, tp=2), pk.Mesh(dp=3), SMOLLM2)


def open_tensor(root, name):
    root.locator(".pk-row-name", has_text=re.compile(f"^{re.escape(name)}$")).click()
    expect(root.locator(".pk-name")).to_have_text(re.compile(f"{re.escape(name)}$"))


def names_in_tree(root):
    return root.locator(".pk-row-name").all_text_contents()


def test_hovering_lights_up_pieces_both_ways(explore, plan):
    root = explore(plan)
    assert rows_of(root, "Pieces") == expected_rows(plan, DOWN, range(3))
    point_at(root, "Target", 0.1, click=False)
    assert rows_of(root, "Pieces") == expected_rows(plan, DOWN, [0])
    frame = root.locator("[data-panel=Saved] .pk-frame").bounding_box()
    lit = [ring.bounding_box() for ring in root.locator("[data-panel=Saved] .pk-ring").all()]
    shares = [(box["width"] / frame["width"], box["height"] / frame["height"]) for box in lit]
    assert shares == [pytest.approx((1 / 2, 1 / 3), abs=0.02)] * 2
    point_at(root, "Saved", 0.9, 0.9, click=False)
    assert rows_of(root, "Pieces") == expected_rows(plan, DOWN, range(3), chunk=3)
    assert root.locator("[data-panel=Target] .pk-ring").count() == 2


def test_a_rank_has_one_colour_everywhere(explore, plan):
    root = explore(plan)
    fill = "(shape) => getComputedStyle(shape).fill"
    colours = {
        root.locator(f"[data-mesh={side}] [data-rank='2'] rect").evaluate(fill)
        for side in ("Saved", "Target")
    }
    colours.add(root.locator("[data-panel=Target] .pk-shapes rect").last.evaluate(fill))
    colours.add(
        root.locator(".pk-rank", has_text="2").first.evaluate(
            "(chip) => getComputedStyle(chip).backgroundColor"
        )
    )
    assert colours == {"rgb(68, 187, 153)"}


def test_the_tree_folds_searches_sorts_and_takes_keys(explore, plan):
    root = explore(plan)
    assert names_in_tree(root)[:5] == [
        "model",
        "embed_tokens.weight",
        "layers.[0–29]",
        "self_attn",
        "q_proj.weight",
    ]
    row = root.get_by_role("treeitem", name="q_proj")
    for fact in ("×30", "576 × 576", "float32", "dp", format_bytes(30 * 576 * 576 * 4)):
        expect(row).to_contain_text(fact)
    row.press("ArrowRight")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        root.page.keyboard.press(key)
    expect(root.locator(".pk-name")).to_have_text("model.layers.1.self_attn.q_proj.weight")
    root.page.keyboard.press("ArrowLeft")
    expect(row).to_be_focused()

    root.get_by_label("Search tensors").fill("layers.17. MLP")
    assert names_in_tree(root) == [
        "model.layers.17.mlp",
        "gate_proj.weight",
        "up_proj.weight",
        "down_proj.weight",
    ]
    root.get_by_label("Sort by").select_option("name")
    assert names_in_tree(root)[1:] == ["down_proj.weight", "gate_proj.weight", "up_proj.weight"]
    root.get_by_label("Search tensors").fill("")
    root.get_by_label("Sort by").select_option("bytes")
    assert names_in_tree(root)[:2] == [
        "model.embed_tokens.weight",
        "model.layers.[0–29].mlp.gate_proj.weight",
    ]


def test_costs_are_those_of_the_plan(explore, plan):
    root = explore(plan)
    root.get_by_role("tab", name="Tensor").press("ArrowRight")
    root.get_by_role("group", name="Bytes by rank").press("ArrowRight")
    needed, read = format_bytes(plan.bytes_per_rank()[0]), format_bytes(plan.bytes_read_per_rank()[0])
    expect(root.locator(".pk-readout").first).to_have_text(f"Rank 0: {needed} needed, {read} read")
    cells = root.locator(".pk-hot, .pk-cool").all_text_contents()
    assert cells == [format_bytes(value) for value in plan.traffic().ravel() if value]
    worst = plan.to_frame(by="tensor").loc["model.embed_tokens.weight"]
    assert rows_of(root, "Worst tensors")[0][2:4] == [f"{worst.bytes:,} bytes", f"{worst.bytes_read:,} bytes"]


def test_a_save_shows_who_writes_what_before_and_after_deduplication(explore):
    plan = pk.plan_save(decoder(pk.Mesh(dp=2, tp=2), **SMOLLM2))
    root = explore(plan)
    open_tensor(root, "embed_tokens.weight")
    assert labels_of(root, "Held") == ["ranks 0–1", "ranks 2–3"]
    writes = [(str(rank), str(w.box)) for rank in range(4) for w in plan.writes(rank) if "embed" in w.name]
    assert sorted((row[0], row[2]) for row in rows_of(root, "Boxes")) == writes
    open_tab(root, "Cost")
    assert rows_of(root, "Heaviest tensors")[0][2:] == ["226,492,416 bytes", "113,246,208 bytes", "2.00×"]


def test_odd_tensors_are_recognisable(explore):
    root = explore(oddities())
    for name, mark, labels in [
        ("uneven", "uneven: 2 to 3 in dim 0", ["rank 0", "rank 2", "rank 1", "rank 3"]),
        ("empty", "empty on rank 3", ["rank 0", "rank 1", "rank 2"]),
        ("replicated", "replicated ×2 over dp", ["ranks 0, 2", "ranks 1, 3"]),
        ("partial", "partial Σ over tp", ["Σ ranks 0–1", "Σ ranks 2–3"]),
        ("scalar", "replicated ×4", ["ranks 0–3"]),
        ("nothing", "empty on ranks 0–3", []),
        ("tall", "", ["rank 2", "rank 3", "rank 0", "rank 1"]),
        ("irregular", "empty on rank 3", ["rank 0", "rank 0", "rank 2"]),
        ("experts", "", ["rank 0", "rank 1", "rank 2", "rank 3"]),
    ]:
        open_tensor(root, name)
        assert mark in root.locator(".pk-marks").text_content()
        assert (labels_of(root, "Shards"), clashing_labels(root)) == (labels, [])
    expect(root.locator(".pk-summary")).to_contain_text("the 4 in view, of 8 shards")
    root.get_by_label("dim 0", exact=True).fill("3")
    assert root.locator(".pk-place").all_text_contents() == ["3", "0"]
    assert labels_of(root, "Shards") == ["rank 4", "rank 5", "rank 6", "rank 7"]
    root.get_by_label("Down", exact=True).select_option("0")
    assert labels_of(root, "Shards") == ["rank 0", "rank 1", "rank 4", "rank 5"]
    expect(root.locator(".pk-showing")).to_have_text("[:, 0, 0, :]")
    open_tensor(root, "empty")
    root.locator("[data-rank='3']").click(force=True)
    expect(root.locator(".pk-summary")).to_contain_text("has an empty shard")


def test_problems_come_first(explore):
    plan = misfit()
    root = explore(plan)
    assert root.locator(".pk-problems li").all_text_contents() == [
        "".join(problem) for problem in plan.problems
    ]
    assert names_in_tree(root)[-1] == "fine"
    for problem in plan.problems:
        open_tensor(root, problem.name)
        expect(root.locator(".pk-tensor-view .pk-notice")).to_contain_text(problem.detail)
        root.locator(".pk-tensor").first.press("ArrowDown")
        expect(root.locator(".pk-summary")).to_contain_text(re.compile("Rank 0.*, but nothing is read"))
        assert root.get_by_role("table", name="Pieces").count() == 0
    open_tensor(root, "fine")
    root.locator("[data-panel=Target]").press("ArrowDown")
    expect(root.locator(".pk-summary")).to_contain_text("loads [0:4, 0:4]")


def test_names_stay_text(explore):
    spec = pk.TensorSpec((8,), "float32", pk.Layout(pk.Mesh({HOSTILE_NAMES[1]: 2}), HOSTILE_NAMES[1]))
    root = explore(pk.plan_load(dict.fromkeys(HOSTILE_NAMES[1:], spec), dict.fromkeys(HOSTILE_NAMES, spec)))
    assert names_in_tree(root) == HOSTILE_NAMES
    for place, name in enumerate(HOSTILE_NAMES):
        root.get_by_role("treeitem").nth(place).click()
        root.page.wait_for_function(
            "(name) => document.querySelector('.pk-name')?.textContent === name", arg=name
        )
    for tab in ("Cost", "Code"):
        open_tab(root, tab)
    assert root.page.evaluate("window.broken") is None
    assert root.locator("img, script").count() == 0


@pytest.mark.parametrize(
    ("saved", "target", "theme", "width"),
    [
        ({"dp": 2, "tp": 2}, {"dp": 3}, "light", 720),
        ({"dp": 8, "tp": 8}, {"pp": 2, "dp": 6, "tp": 4}, "dark", 1000),
        ({"dp": 1024}, {"dp": 96, "tp": 8}, "light", 1240),
    ],
)
def test_labels_never_overlap_and_a_click_zooms_to_its_shard(explore, saved, target, theme, width):
    plan = resharding(pk.Mesh(saved), pk.Mesh(target), LLAMA3_8B)
    root = explore(plan, color_scheme=theme, viewport={"width": width, "height": 1000})
    for name in ("down_proj.weight", "up_proj.weight", "lm_head.weight"):
        open_tensor(root, name)
        assert clashing_labels(root) == []
        point_at(root, "Target", 0.43, 0.43)
        rank = int(root.locator(".pk-summary .pk-rank").text_content())
        expect(root.locator("[data-panel=Target] .pk-ring")).to_have_count(1)
        assert any(re.search(rf"\b{rank}\b", label) for label in labels_of(root, "Target"))
        assert rows_of(root, "Pieces") == expected_rows(plan, root.locator(".pk-name").text_content(), [rank])
        assert clashing_labels(root) == []
    open_tab(root, "Cost")
    root.get_by_role("group", name="Traffic").wait_for()
    assert clashing_labels(root) == []


def test_a_narrow_page_cuts_no_drawing_off(explore, plan):
    root = explore(plan, viewport={"width": 440, "height": 1000})
    frame = root.bounding_box()
    for tab, drawings in [("Tensor", 6), ("Cost", 2)]:
        open_tab(root, tab)
        boxes = [drawing.bounding_box() for drawing in root.locator(".pk-pane svg").all()]
        assert [box["x"] + box["width"] <= frame["x"] + frame["width"] for box in boxes] == [True] * drawings
        assert clashing_labels(root) == []


# A JupyterLab window of 900 px, with its file browser open, leaves an output 468 px.
@pytest.mark.parametrize("width", [468, 570, 810])
def test_no_column_or_legend_is_cut(explore, width):
    large = resharding(pk.Mesh(pp=2, dp=64, tp=8), pk.Mesh(dp=96, tp=8), LLAMA3_8B)
    experts = {"experts": oddities()["experts"]}
    for subject in (large, pk.plan_load(experts, pk.Layout(pk.Mesh(dp=3), None, "dp")), large.source):
        root = explore(subject, viewport={"width": width + 40, "height": 1000})
        assert cut_text(root) == []
        root.locator(".pk-tensor").last.press("ArrowDown")
        expect(root.locator(".pk-summary")).to_contain_text("Rank")
        assert (cut_text(root), clashing_labels(root)) == ([], [])
        open_tab(root, "Cost")
        root.get_by_role("group", name="Bytes by rank").press("ArrowRight")
        assert (cut_text(root), clashing_labels(root)) == ([], [])


def test_zooming_and_panning(explore):
    root = explore({"w": pk.TensorSpec((4096, 8), "float32", pk.Layout(pk.Mesh(dp=1024), "dp"))})
    assert labels_of(root, "Shards")[:2] == ["ranks 0–127", "ranks 128–255"]
    showing = root.locator(".pk-showing")
    root.get_by_label("Zoom in").click()
    expect(showing).to_have_text("[1024:3072, :]")
    root.locator("[data-panel=Shards]").press("+")
    expect(showing).to_have_text("[1536:2560, :]")
    point_at(root, "Shards", 0.25, click=False)
    root.page.mouse.down()
    point_at(root, "Shards", 0.75, click=False)
    root.page.mouse.up()
    assert int(showing.text_content()[1:5]) == pytest.approx(1024, abs=8)
    root.get_by_role("button", name="Fit").click()
    expect(showing).to_have_text("")

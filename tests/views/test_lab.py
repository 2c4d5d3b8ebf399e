"""The explorer in a real JupyterLab, with a real kernel."""

import pytest
from playwright.sync_api import expect

import parakit as pk
from tests.views.browser import PATIENCE, WatchedPage, run_command, run_in_kernel
from tests.views.examples import HOSTILE_NAMES, LLAMA3_8B, SMOLLM2, resharding
from tests.views.screen import enter, expected_rows, open_tab, point_at, rows_of

pytestmark = pytest.mark.slow

DOWN = "model.layers.0.mlp.down_proj.weight"
CELLS = [
    """import sys
import parakit as pk
from parakit import Layout, Mesh, TensorSpec
from tests.views.examples import *
plan = resharding(pk.Mesh(dp=2, tp=2), pk.Mesh(dp=3), SMOLLM2)
explorer = pk.explore(plan)
heard = []
explorer.observe(lambda change: heard.append(change.name), ["plan", "selection"])
explorer""",
    "pk.show(pk.Mesh(dp=2))",
    "figure = pk.show(pk.Mesh(dp=3))\npk.show(pk.Mesh(dp=4));",
    "figure",
]


def smollm2(target):
    return resharding(pk.Mesh(dp=2, tp=2), target, SMOLLM2)


@pytest.fixture(scope="module")
def notebook(browser, lab):
    watched = WatchedPage(browser, lab.origin)
    lab.open(watched.page, CELLS)
    run_command(watched.page, "notebook:run-all-cells")
    watched.page.wait_for_selector(".pk-pane[aria-busy=false]")
    yield watched
    watched.page.close()


@pytest.fixture
def root(notebook):
    """The explorer, back on its first plan."""
    run_in_kernel(notebook.page, f"explorer.plan = plan; explorer.selection = {DOWN!r}; heard.clear()")
    root = notebook.page.locator(".pk-explorer")
    expect(root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=3")
    open_tab(root, "Tensor")
    expect(root.locator(".pk-name")).to_have_text(DOWN)
    yield root
    # An edit that is still running would reach the observers during the next test.
    expect(root.locator(".pk-what-if[aria-busy=true]")).to_have_count(0)
    assert (notebook.errors, notebook.strays) == ([], [])


def wait_for_kernel(page, expression, expected):
    """Widget messages and cells reach a kernel by different roads, so either may come first."""
    for _ in range(PATIENCE * 5):
        if (found := run_in_kernel(page, f"print({expression})").strip()) == expected:
            break
        page.wait_for_timeout(200)
    assert found == expected


def test_a_clicked_shard_shows_the_reads_of_the_plan_and_reaches_python(root):
    point_at(root, "Target", 0.5)
    expect(root.locator(".pk-summary")).to_contain_text("loads [192:384, 0:1536]")
    assert rows_of(root, "Pieces") == expected_rows(smollm2(pk.Mesh(dp=3)), DOWN, [1])
    selection = {"tensor": DOWN, "side": "shard", "rank": 1, "box": 1}
    wait_for_kernel(root.page, "explorer.selection, heard", f"{selection} ['selection']")


def test_an_edited_mesh_is_replanned_and_its_code_gives_the_same_target(root):
    enter(root, "Target mesh", "dp=5")
    expect(root.locator("[data-mesh=Target] [data-rank='4']")).to_be_visible()
    point_at(root, "Target", 0.5)
    expect(root.locator(".pk-summary")).to_contain_text("Rank 2")
    wanted = smollm2(pk.Mesh(dp=5))
    assert rows_of(root, "Pieces") == expected_rows(wanted, DOWN, [2])
    wait_for_kernel(root.page, "explorer.plan, heard[0]", f"{wanted} plan")

    enter(root, "Target layout", "None, dp")
    expect(root.locator(".pk-summary")).to_contain_text("loads [0:576, 616:924]")
    open_tab(root, "Code")
    names = {}
    exec(root.locator(".pk-code").text_content(), names)
    columns = pk.TensorSpec((576, 1536), "float32", pk.Layout(pk.Mesh(dp=5), None, "dp"))
    assert names["target"] == {
        name: columns if "down_proj" in name else spec for name, spec in wanted.target.items()
    }

    root.get_by_role("button", name="Reset").click()
    wait_for_kernel(root.page, "explorer.plan is plan", "True")


def test_a_bad_entry_gets_an_inline_message_and_changes_nothing(root):
    enter(root, "Target mesh", "dp=0")
    expect(root.get_by_role("alert")).to_contain_text("Axis 'dp' needs a whole size of at least 1")
    expect(root.get_by_label("Target mesh")).to_have_attribute("aria-invalid", "true")
    enter(root, "Target mesh", "dp=3")
    enter(root, "Target layout", "<b>tp")
    expect(root.get_by_role("alert")).to_contain_text("has no axis '<b>tp'")
    assert run_in_kernel(root.page, "print(explorer.plan is plan, heard)") == "True []\n"


@pytest.mark.parametrize(
    ("left", "mistake", "entered", "text", "layout"),
    [
        ("Target layout", "nonsense(", "Target mesh", "dp=2 x tp=2", "Layout(Mesh(dp=2, tp=2), 'dp')"),
        ("Target mesh", "dp=0", "Target layout", "None, dp", "Layout(Mesh(dp=3), None, 'dp')"),
    ],
)
def test_a_mistake_left_in_one_field_does_not_block_the_other(root, left, mistake, entered, text, layout):
    enter(root, left, mistake)
    expect(root.get_by_role("alert")).to_be_visible()
    enter(root, entered, text)
    expect(root.get_by_role("alert")).to_be_hidden()
    expect(root.get_by_label(left, exact=True)).not_to_have_value(mistake)
    wait_for_kernel(root.page, f"explorer.plan.target[{DOWN!r}].layout", layout)


def test_a_layout_may_name_an_axis_of_a_mesh_that_was_typed_and_not_yet_entered(root):
    root.get_by_label("Target mesh").fill("dp=2, ep=2")
    enter(root, "Target layout", "ep, dp")
    wait_for_kernel(
        root.page, f"explorer.plan.target[{DOWN!r}].layout", "Layout(Mesh(dp=2, ep=2), 'ep', 'dp')"
    )


def test_it_also_works_inside_another_widget(root):
    shell = "jupyterapp.shell.currentWidget"
    source = "import ipywidgets; ipywidgets.VBox([explorer])"
    root.page.evaluate(f"{shell}.content.activeCellIndex = {len(CELLS) - 1}")
    run_command(root.page, "notebook:insert-cell-below")
    root.page.evaluate(f"(source) => {shell}.content.activeCell.model.sharedModel.setSource(source)", source)
    run_command(root.page, "notebook:run-cell")
    boxed = root.page.locator(".widget-vbox .pk-explorer")
    enter(boxed, "Target mesh", "dp=7")
    expect(root.locator(".pk-meshes")).to_have_text(["dp=2 × tp=2→dp=7"] * 2)
    run_command(root.page, "notebook:delete-cell")


def test_a_selection_from_python_is_drawn(root):
    name = "model.layers.7.mlp.up_proj.weight"
    run_in_kernel(root.page, f"explorer.selection = dict(tensor={name!r}, side='chunk', rank=2)")
    expect(root.locator(".pk-summary")).to_contain_text("saved [384:768, 0:576]")
    expect(root.locator(".pk-name")).to_have_text(name)
    assert rows_of(root, "Pieces") == expected_rows(smollm2(pk.Mesh(dp=3)), name, range(3), chunk=1)


def test_a_plan_that_changed_while_its_cell_was_hidden_is_drawn_when_it_is_back(root):
    hide = "(root, hidden) => { root.closest('.jp-Cell').style.display = hidden ? 'none' : '' }"
    root.evaluate(hide, True)
    run_in_kernel(root.page, "explorer.set_mesh('dp=2')")
    expect(root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=2")
    root.evaluate(hide, False)
    expect(root.locator("[data-panel=Target]").get_by_text("288 × 1,536")).to_have_count(2)


def test_keys_stay_in_the_widget(root):
    root.locator("[data-panel=Target]").focus()
    for key in ("ArrowDown", "ArrowDown", "0", "0", "d", "d"):
        root.page.keyboard.press(key)
    expect(root.locator(".pk-summary")).to_contain_text("Rank 1")
    assert root.page.locator(".jp-Dialog").count() == 0
    assert root.page.locator(".jp-Notebook .jp-Cell").count() == len(CELLS)


def test_the_notebook_keeps_one_picture_for_each_view_and_needs_no_torch_or_pyplot(root):
    loaded = run_in_kernel(root.page, "print({'torch', 'matplotlib.pyplot'} & set(sys.modules))")
    assert loaded == "set()\n"
    cells = root.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    outputs = [[output["data"] for output in cell["outputs"]] for cell in cells[: len(CELLS)]]
    assert set(outputs[0][0]) == {"image/png", "text/plain"}
    assert all("image/png" in data for cell in outputs for data in cell)
    titles = [[data["text/plain"].split(":")[0] for data in cell] for cell in outputs[1:]]
    assert titles == [["Mesh dp=2"], ["Mesh dp=3", "Mesh dp=4"], ["Mesh dp=3"]]


def test_names_stay_text(root):
    run_in_kernel(root.page, "explorer.plan = dict.fromkeys(HOSTILE_NAMES, plan.target['model.norm.weight'])")
    expect(root.locator(".pk-row-name")).to_have_count(len(HOSTILE_NAMES))
    assert root.locator(".pk-row-name").all_text_contents() == HOSTILE_NAMES
    root.get_by_role("treeitem").nth(2).click()
    wait_for_kernel(root.page, "explorer.selection['tensor']", HOSTILE_NAMES[2])
    assert root.page.evaluate("window.broken") is None


def test_16384_ranks_zoom_to_single_reads_in_small_messages(root, notebook):
    name = "lm_head.weight"
    meshes = pk.Mesh(dp=16384), pk.Mesh(dp=12288)
    run_in_kernel(root.page, f"explorer.plan = resharding(*{meshes}, LLAMA3_8B)")
    expect(root.locator(".pk-meshes")).to_have_text("dp=16384→dp=12288")
    root.get_by_role("treeitem", name=name).click()
    expect(root.locator(".pk-name")).to_have_text(name)
    enter(root, "Go to rank", "9000")
    expect(root.locator("[data-panel=Target]").get_by_text("rank 9001")).to_be_visible()
    assert rows_of(root, "Pieces") == expected_rows(resharding(*meshes, LLAMA3_8B), name, [9000])

    open_tab(root, "Cost")
    traffic = root.get_by_role("group", name="Traffic")
    for strongest in ("ranks 0–511 to ranks 0–511", "ranks 0–63 to ranks 0–63", "ranks 0–7 to ranks 0–7"):
        drawn = traffic.element_handle()
        traffic.press("ArrowRight")
        expect(root.locator(".pk-readout").last).to_contain_text(f"From {strongest}")
        traffic.press("Enter")
        drawn.wait_for_element_state("hidden")
    traffic.press("ArrowRight")
    expect(root.locator(".pk-readout").last).to_contain_text("From rank 0 to rank 0")
    assert 10_000 < max(notebook.message_sizes) < 2_000_000


def test_a_tensor_with_too_many_pieces_to_send_fetches_those_of_the_selection(root):
    saved = {"w": pk.TensorSpec((2000, 2000), "float32", pk.Layout(pk.Mesh(dp=40), "dp"))}
    target = pk.Layout(pk.Mesh(dp=2000), None, "dp")
    run_in_kernel(root.page, f"explorer.plan = pk.plan_load({saved}, {target})")
    expect(root.locator(".pk-stage")).to_contain_text("80,000 pieces")
    enter(root, "Go to rank", "1234")
    expect(root.locator(".pk-summary")).to_contain_text("in 40 pieces")
    assert rows_of(root, "Pieces") == expected_rows(pk.plan_load(saved, target), "w", [1234])


def test_it_follows_the_dark_theme(root):
    brightness = "(root) => Math.max(...getComputedStyle(root).backgroundColor.match(/\\d+/g).map(Number))"
    assert root.evaluate(brightness) == 255
    run_command(root.page, "apputils:change-theme", theme="JupyterLab Dark")
    root.page.wait_for_function(f"({brightness})(document.querySelector('.pk-explorer')) < 40")

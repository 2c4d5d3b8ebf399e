"""An explorer whose kernel is busy or has gone, and the notebook that is saved with it."""

import base64
import io

import nbformat
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import parakit as pk
from tests.views.browser import WatchedPage, run_command, run_in_kernel
from tests.views.examples import SMOLLM2, resharding
from tests.views.screen import enter, open_tab, point_at

pytestmark = pytest.mark.slow

DOWN = "model.layers.0.mlp.down_proj.weight"
CELL = f"""import pathlib, time
import parakit as pk
from tests.views.examples import *
explorer = pk.explore(resharding(pk.Mesh(dp=2, tp=2), pk.Mesh(dp=3), SMOLLM2), tensor={DOWN!r})
explorer"""
NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL = f"{NOTEBOOK}.sessionContext.session.kernel"


class Session:
    """One notebook with an explorer, open in a page."""

    def __init__(self, browser, lab):
        self.lab, self.watched = lab, WatchedPage(browser, lab.origin)
        self.page = self.watched.page
        self.file = lab.open(self.page, [CELL])
        self.root = self.page.locator(".pk-explorer")
        self.still = self.page.locator(".jp-RenderedImage img")
        self.run()

    def run(self):
        self.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = 0")
        run_command(self.page, "notebook:run-cell")
        expect(self.root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=3")

    def stay_busy(self):
        """Starts a cell that runs until the file that this returns exists."""
        signal = self.file.with_suffix(".go")
        signal.unlink(missing_ok=True)
        code = f"while not pathlib.Path({signal.name!r}).exists(): time.sleep(0.05)"
        self.page.evaluate(f"(code) => void {KERNEL}.requestExecute({{ code }}).done.catch(() => {{}})", code)
        return signal

    def click_and_wait_for_still(self, down):
        before = self.still.get_attribute("src")
        point_at(self.root, "Target", down)
        expect(self.still).not_to_have_attribute("src", before)

    def restart(self):
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")

    def save(self):
        self.page.evaluate(f"{NOTEBOOK}.context.save()")
        (output,) = nbformat.read(self.file, as_version=4).cells[0].outputs
        return output.data

    def reopen(self):
        self.lab.reopen(self.page, self.file)


@pytest.fixture(scope="module")
def opened(browser, lab):
    session = Session(browser, lab)
    yield session
    session.page.close()


@pytest.fixture
def session(opened):
    opened.run()
    yield opened
    assert [error for error in opened.watched.errors if "widget" in error or "Cannot send" in error] == []


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB"))


def assert_shows(data, mesh, rank):
    """Compares a stored picture with that of an explorer which was never edited."""
    fresh = pk.explore(resharding(pk.Mesh(dp=2, tp=2), mesh, SMOLLM2), tensor=DOWN, rank=rank)
    expected, _ = fresh._stills.picture()
    assert data["text/plain"] == expected["text/plain"]
    assert np.array_equal(pixels(data), pixels(expected))


def test_a_busy_kernel_is_named_and_the_answers_come_when_it_is_free(session):
    root, signal = session.root, session.stay_busy()
    try:
        # A small plan brings its answers along.
        open_tab(root, "Cost")
        expect(root.get_by_role("group", name="Traffic")).to_be_visible()
        root.get_by_role("treeitem", name="embed_tokens").click()
        expect(root.locator(".pk-name")).to_have_text("model.embed_tokens.weight")
        enter(root, "Target mesh", "dp=5000")
        expect(root.get_by_role("status")).to_contain_text("busy running a cell")
    finally:
        signal.touch()
    expect(root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=5000")
    expect(root.get_by_role("status")).to_be_hidden()

    signal = session.stay_busy()
    try:
        root.get_by_role("tab", name="Code").click()
        expect(root.locator(".pk-pane")).to_have_text(
            "Waiting for the kernel. If it is busy running a cell, the answer comes when that cell ends."
        )
    finally:
        signal.touch()
    expect(root.locator(".pk-code")).to_contain_text("mesh = pk.Mesh(dp=5000)")


def test_an_edit_from_a_later_cell_reaches_the_saved_picture(session):
    run_in_kernel(session.page, "explorer.set_mesh('dp=4'); explorer.selection = {'rank': 3}")
    assert_shows(session.save(), pk.Mesh(dp=4), 3)


def test_after_a_restart_it_says_so_and_reopens_as_the_picture_that_was_last_edited(session):
    root = session.root
    enter(root, "Target mesh", "dp=5")
    expect(root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=5")
    assert_shows(session.save(), pk.Mesh(dp=5), None)
    expect(root.get_by_label("Target mesh")).to_be_focused()
    session.click_and_wait_for_still(0.5)
    expect(session.still).to_be_hidden()

    session.stay_busy()
    enter(root, "Target mesh", "dp=6")
    expect(root.get_by_role("status")).to_contain_text("Waiting for the kernel")
    session.restart()
    expect(root.get_by_role("status")).to_contain_text("The kernel has gone")
    expect(root.get_by_role("alert")).to_contain_text("This needs the kernel")
    point_at(root, "Target", 0.9)
    expect(root.locator(".pk-summary")).to_contain_text("Rank 4")

    saved = session.save()
    assert set(saved) == {"image/png", "text/plain"}
    assert_shows(saved, pk.Mesh(dp=5), 2)
    session.reopen()
    expect(session.still).to_be_visible()
    assert session.still.evaluate("(image) => image.decode().then(() => image.naturalWidth)") > 1000
    assert session.page.evaluate(f"{NOTEBOOK}.model.cells.get(0).trusted")
    assert session.page.locator(".jp-OutputArea-output").all_inner_texts() == [""]


def test_a_reloaded_page_finds_the_live_explorer_and_still_stores_its_edits(session):
    session.save()
    session.reopen()
    enter(session.root, "Target mesh", "dp=2")
    session.page.wait_for_function(f"JSON.stringify({NOTEBOOK}.model.toJSON()).includes('→ dp=2')")
    session.click_and_wait_for_still(0.9)
    assert_shows(session.save(), pk.Mesh(dp=2), 1)


def test_a_closed_explorer_leaves_its_picture(session):
    run_in_kernel(session.page, "explorer.close()")
    expect(session.still).to_be_visible()
    expect(session.root).to_have_count(0)


def test_after_a_shutdown_it_says_why_it_cannot_answer(session):
    run_in_kernel(session.page, "explorer.set_mesh('dp=5000')")
    expect(session.root.locator(".pk-meshes")).to_have_text("dp=2 × tp=2→dp=5000")
    session.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")
    expect(session.root.get_by_role("status")).to_contain_text("The kernel has gone")
    open_tab(session.root, "Cost")
    expect(session.root.locator(".pk-pane")).to_contain_text("This needs the kernel, which has gone.")

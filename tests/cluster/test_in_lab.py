"""The debugger, completion and the live chart in a real JupyterLab. Screenshots go to the test's folder."""

import pytest
from playwright.sync_api import expect

from tests.views.browser import PATIENCE, WatchedPage, chromium, jupyter_lab, run_command, run_in_kernel

pytestmark = pytest.mark.slow
CELLS = {
    "start": """%load_ext parakit
import parakit as pk
cluster = pk.Cluster(2, device="cpu")
import parakit.cluster.controller.session as session
session._PROBE_SECONDS = 60""",
    "fail": """%%ranks
import time
network = torch.nn.Linear(4, 1)
def forward(width):
    batch = torch.ones(2, width)
    return network(batch)
forward(4 + rank)
dist.barrier()""",
    "debug": "%debug",
    "break": "%%ranks\nvalue = 1\ndist.breakpoint(1)\nvalue",
    "type": "%%ranks\n",
    "train": """%%ranks --no-wait
optimizer = torch.optim.SGD(network.parameters(), lr=0.003)
for step in range(10**6):
    loss = (network(torch.randn(8, 4)) - 2).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    pk.log(step=step, loss=loss, lr=optimizer.param_groups[0]["lr"])
    time.sleep(0.01)""",
    "stacks": "cluster.stacks()",
    "stop": "cluster.stop()",
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    expect.set_options(timeout=PATIENCE * 1000)
    with chromium() as browser, jupyter_lab(tmp_path_factory.mktemp("lab")) as lab:
        page = WatchedPage(browser, lab.origin).page
        lab.open(page, CELLS.values())
        run(page, "start")
        expect(run(page, "fail")).to_contain_text("rank 1 raised RuntimeError")
        yield page


def cell(page, name):
    return page.locator(".jp-CodeCell").nth(list(CELLS).index(name))


def run(page, name):
    """Starts a cell, and returns its output."""
    cell(page, name).locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell(page, name).locator(".jp-OutputArea")


def answer(output, prompt, line):
    expect(output.locator(".jp-Stdin-prompt")).to_have_text(prompt)
    field = output.locator(".jp-Stdin-input").element_handle()
    field.fill(line)
    field.press("Enter")
    field.wait_for_element_state("hidden")


def test_debug_prompts_under_its_cell(page, tmp_path):
    output = run(page, "debug")
    answer(output, "[rank 1] ipdb>", "batch.shape")
    expect(output).to_contain_text("torch.Size([2, 5])")
    answer(output, "[rank 1] ipdb>", "rank 0")
    expect(output.locator(".jp-Stdin-prompt")).to_have_text("[rank 0] ipdb>")
    page.screenshot(path=tmp_path / "debug.png")
    answer(output, "[rank 0] ipdb>", "q")


def test_a_breakpoint_prompts_and_the_cell_goes_on(page, tmp_path):
    output = run(page, "break")
    answer(output, "[rank 1] ipdb>", "value = 42")
    answer(output, "[rank 1] ipdb>", "c")
    expect(output).to_contain_text("[rank 0] 1\n[rank 1] 42")
    page.screenshot(path=tmp_path / "breakpoint.png")


def test_tab_and_shift_tab(page, tmp_path):
    cell(page, "type").locator(".cm-content").click()
    page.keyboard.press("Control+End")
    page.keyboard.type("network.named_")
    page.keyboard.press("Tab")
    expect(page.locator(".jp-Completer:visible")).to_contain_text("named_parameters")
    page.screenshot(path=tmp_path / "tab.png")
    page.keyboard.type("par")
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Tab")
    expect(page.locator(".jp-Tooltip")).to_contain_text("remove_duplicate")
    page.screenshot(path=tmp_path / "shift-tab.png")
    page.keyboard.press("Escape")


def test_the_chart_moves_while_other_cells_run_and_is_there_after_a_restart(page, tmp_path):
    chart = run(page, "train").locator("img")
    first = chart.get_attribute("src")
    expect(run(page, "stacks")).to_contain_text("running")
    expect(chart).not_to_have_attribute("src", chart.get_attribute("src"))
    assert "loss" in first
    page.screenshot(path=tmp_path / "live.png")
    expect(run(page, "stop").locator("img")).to_be_visible()
    run_in_kernel(page, "cluster.close()")
    run_command(page, "docmanager:save")
    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    for name in ("train", "stop"):
        expect(cell(page, name).locator(".jp-OutputArea img")).to_be_visible()
    cell(page, "stop").scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "reopened.png")

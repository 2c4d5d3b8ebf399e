"""The explorer in a real JupyterLab: first paint, selections, and the size of its messages.

python -m benchmarks.explorer [1024] [16384]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page

from parakit.geometry.text import format_bytes
from tests.views.browser import WatchedPage, chromium, jupyter_lab, run_command, run_in_kernel

CASES = {"1024": (1024, 768), "16384": (16384, 12288)}
REPEATS = 5

# Each waits for the frame after the one in which the page has changed, so that painting is counted.
_TIMED = """
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const timed = async (act, isDone) => {
        const start = performance.now();
        act();
        while (!isDone()) await new Promise((resolve) => setTimeout(resolve, 1));
        await frame();
        return performance.now() - start;
    };
    const find = (selector) => document.querySelector(selector);
    const isDrawn = () => find(".pk-pane[aria-busy=false] .pk-frame");
"""
_FIRST_PAINT = "() => timed(() => jupyterapp.commands.execute('notebook:run-cell'), isDrawn)"
_CLICK_SHARD = """async (down) => {
    find(".pk-joined").lastChild.click();
    await frame();
    const before = find(".pk-summary").textContent;
    const { x, y, width, height } = find("[data-panel=Target] .pk-frame").getBoundingClientRect();
    const click = new MouseEvent("click", { clientX: x + width / 3, clientY: y + height * down });
    const hasChanged = () => find(".pk-summary").textContent !== before;
    return timed(() => find("[data-panel=Target]").dispatchEvent(click), hasChanged);
}"""
_CLICK_TENSOR = """(name) => {
    const row = [...document.querySelectorAll(".pk-row-name")].find((row) => row.textContent === name);
    return timed(() => row.click(), () => isDrawn() && find(".pk-name").textContent.endsWith(name));
}"""


def timed(page: Page, script: str, argument: object = None) -> float:
    return page.evaluate(f"(argument) => {{ {_TIMED} return ({script})(argument); }}", argument)


def measure(watched: WatchedPage, saved: int, target: int) -> dict[str, list[float]]:
    page = watched.page
    times: dict[str, list[float]] = {"first paint": [], "select a shard": [], "select another tensor": []}
    for _ in range(REPEATS + 1):
        # A new plan each time, so that nothing is left over from the paint before.
        run_in_kernel(page, f"plan = resharding(pk.Mesh(dp={saved}), pk.Mesh(dp={target}), LLAMA3_8B)")
        run_command(page, "notebook:clear-all-cell-outputs")
        page.wait_for_selector(".pk-explorer", state="detached")
        times["first paint"].append(timed(page, _FIRST_PAINT))
    times = {"first paint, the kernel's first (with imports)": [times["first paint"].pop(0)], **times}
    page.locator(".pk-explorer").scroll_into_view_if_needed()
    for step in range(REPEATS * 2):
        times["select a shard"].append(timed(page, _CLICK_SHARD, (step + 0.5) / (REPEATS * 2)))
    for name in ("q_proj.weight", "k_proj.weight", "up_proj.weight", "down_proj.weight", "norm.weight"):
        times["select another tensor"].append(timed(page, _CLICK_TENSOR, name))
    page.get_by_role("tab", name="Cost").click()
    page.get_by_role("group", name="Traffic").wait_for()
    return times


def main(cases: list[str]) -> None:
    rows = ["| 291 tensors | What | Median | Worst | Target | |", "|---|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(Path(folder)) as lab, chromium() as browser:
        for saved, target in map(CASES.__getitem__, cases):
            watched, case = WatchedPage(browser, lab.origin), f"{saved:,} → {target:,} ranks"
            lab.open(watched.page, ["pk.explore(plan)"])
            run_in_kernel(watched.page, "import parakit as pk; from tests.views.examples import *")
            for what, times in measure(watched, saved, target).items():
                median, limit = statistics.median(times), 1000 if "paint" in what else 100
                verdict = (
                    f"< {limit:,} ms | {'met' if median < limit else 'missed'}" if saved == 1024 else " | "
                )
                rows.append(f"| {case} | {what} | {median:,.0f} ms | {max(times):,.0f} ms | {verdict} |")
            largest = max(watched.message_sizes)
            verdict = "met" if largest <= 2_000_000 else "missed"
            rows.append(f"| {case} | largest message | | {format_bytes(largest)} | ≤ 2 MB | {verdict} |")
            assert not watched.errors, watched.errors
            watched.page.close()
    print("\n".join(rows))


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(CASES):
        sys.exit(f"The cases are: {' '.join(CASES)}")
    main(sys.argv[1:] or list(CASES))

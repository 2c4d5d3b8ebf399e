"""What a running cell shows of ranks that print much, and of their progress bars."""

import pytest

from parakit.cluster.display.live_text import live_text
from parakit.cluster.protocol.messages import Output


def printed(lines):
    return [Output("stdout", line) for line in lines]


def test_lines_that_all_ranks_share_get_the_whole_view():
    shared = printed(f"step {n}" for n in range(100))
    _notice, *lines = live_text(dict.fromkeys(range(8), shared), {}, "").splitlines()
    assert lines == [f"[ranks 0–7] step {n}" for n in range(76, 100)]


def test_a_quiet_rank_is_not_crowded_out_by_one_long_print():
    outputs = {0: printed(["loss 3"]), 1: printed(["\n".join(["x" * 5000] * 500 + ["end"])])}
    lines = live_text(outputs, {}, "running").splitlines()
    assert (lines[0], lines[2], lines[-1]) == ("running", "[rank 0] loss 3", "[rank 1] end")
    assert len(lines) <= 25
    assert max(map(len, lines)) < 250


def test_with_more_ranks_than_lines_each_has_its_last_and_the_bars_come_first():
    outputs = {rank: printed([f"old {rank}", f"new {rank}"]) for rank in range(64)}
    bar, _notice, *lines = live_text(outputs, {0: ["50%"]}, "").splitlines()
    assert (bar, lines) == ("[rank 0] 50%", [f"[rank {rank}] new {rank}" for rank in range(64)])


def run_until(kernel, folder, source, is_shown):
    """Runs a cell up to its `pause()`, and returns the live view that it waits for, and the ended cell."""
    signal = folder / "go"
    pause = f"def pause():\n    while not os.path.exists({str(signal)!r}): time.sleep(0.05)"
    cell = kernel.start(f"%%ranks 0,1,2\nimport os, time\n{pause}\n{source}")
    try:
        live = kernel.follow(cell, lambda cell: is_shown(cell.live)).live
    finally:
        signal.touch()
        kernel.follow(cell)
    assert cell.error == ""
    return live, cell


@pytest.mark.parametrize("count", [350, 5000], ids=["much", "a flood"])
def test_each_ranks_latest_lines_and_bar_fit_one_screen(kernel, tmp_path, count):
    source = (
        "from tqdm.auto import tqdm\nbar = tqdm(total=2, desc=f'bar {rank}')\n"
        f"for n in range({count}): print(f'line {{n}} of {{rank}}', '.' * 80)\npause(); bar.close()"
    )
    wanted = [f"[rank {rank}] {text}" for rank in range(3) for text in (f"line {count - 1} of", "bar")]
    live, cell = run_until(kernel, tmp_path, source, lambda live: all(text in live for text in wanted))
    assert len(live.splitlines()) <= 25
    assert all(f"[rank {rank}] line 0 of" in cell.stdout for rank in range(3))


@pytest.mark.parametrize(
    "bar",
    [
        "from tqdm.notebook import tqdm; bar = tqdm(range(4), desc='fit', ncols='100%', disable=None)",
        "import tqdm.notebook; bar = tqdm.notebook.trange(4, desc='fit', colour=None, display=True)",
        "from tqdm.autonotebook import tqdm; bar = tqdm(range(4), desc='fit')",
    ],
)
def test_a_notebook_bar_advances_and_ends_as_any_other(kernel, tmp_path, bar):
    source = f"{bar}\nbar.update(2); bar.refresh(); pause(); bar.update(2); bar.close()"
    _, cell = run_until(kernel, tmp_path, source, lambda live: "fit:  50%" in live)
    assert (cell.stderr, cell.stdout, cell.displays) == ("[ranks 0–2] fit: 100%|██████████| 4/4\n", "", [])


def test_a_function_from_the_notebook_may_use_its_notebook_bar(kernel):
    cell = kernel.run("from tqdm.notebook import tqdm\ncluster.run(lambda: sum(tqdm(range(3))));")
    assert cell.stderr == "[ranks 0–3] 100%|██████████| 3/3\n"

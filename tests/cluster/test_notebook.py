"""What goes wrong with ranks in a notebook, through a real kernel."""

import os
import signal

import pytest

from tests.cluster.kernel import Kernel, is_gone, wait_until

SUMS = "%%ranks\ny = torch.ones(1) * 1000\ndist.all_reduce(y)\ny.item()"
RIGHT_SUMS = "[ranks 0–3] 4000.0\n"


def test_ranks_run_openmp_after_the_notebook_has_and_are_not_its_forks(kernel):
    kernel.run("import sys; sys.only_in_the_notebook = True")
    cell = kernel.run(
        "%%ranks\nimport sys\nproduct = torch.ones(512, 512) @ torch.ones(512, 512)\n"
        "product[0, 0].item(), torch.get_num_threads(), hasattr(sys, 'only_in_the_notebook')"
    )
    assert cell.stdout == "[ranks 0–3] (512.0, 2, False)\n"


def test_a_cell_sent_the_moment_the_cluster_starts_runs_on_the_newest(kernel):
    starting, first = kernel.start("second = pk.Cluster(2, device='cpu'); second"), kernel.start(SUMS)
    assert kernel.follow(starting).result == "<Cluster: 2 ranks on CPU, gloo>"
    assert kernel.follow(first).stdout == "[ranks 0–1] 2000.0\n"
    assert kernel.run("%%ranks 0,2 --on cluster\nworld_size").stdout == "[ranks 0, 2] 4\n"
    kernel.run("second.close()")
    assert kernel.run(SUMS).stdout == RIGHT_SUMS


@pytest.mark.parametrize("prefix", ["%%ranks\n", ""], ids=["on the ranks", "pushed"])
def test_a_redefined_module_is_the_current_one(kernel, prefix):
    for factor in (2, 3):
        kernel.run(
            f"{prefix}class Net(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"    def forward(self, x):\n        return x * {factor}"
        )
        if not prefix:
            kernel.run("cluster.push({'Net': Net})")
        assert kernel.run("%%ranks\nNet()(7)").stdout == f"[ranks 0–3] {7 * factor}\n"


def test_one_rank_raises_while_the_others_wait(kernel):
    error = kernel.fail(
        "%%ranks\nx = torch.ones(1)\nif rank == 2:\n    raise ValueError('bad batch')\ndist.all_reduce(x)"
    )
    assert error.startswith("RankError: rank 2 raised ValueError: bad batch\n")
    assert "-->   4      raise ValueError('bad batch')" in error
    assert "Stopped because of this: ranks 0–1, 3." in error
    assert kernel.run(SUMS).stdout == RIGHT_SUMS
    assert kernel.run("%%ranks\nx.item()").stdout == "[ranks 0–3] 1.0\n"


@pytest.mark.parametrize("head", ["%%time\n%%ranks", "%%ranks\n%%time"])
def test_a_timed_cell_fails_with_its_source(kernel, head):
    error = kernel.fail(f"{head}\nimport sys\nif rank == 1: sys.exit(2)\ndist.barrier()")
    assert error.startswith("RankError: rank 1 raised SystemExit: 2")
    assert "if rank == 1: sys.exit(2)" in [line for line in error.splitlines() if "-->" in line][-1]
    assert kernel.run(SUMS).stdout == RIGHT_SUMS


def test_a_notebook_function_fails_with_its_source(kernel):
    error = kernel.fail("def divide():\n    return 1 / rank\ncluster.run(divide)")
    assert "line 2, in divide" in error
    assert "-->   2      return 1 / rank" in error
    assert "ipykernel" not in error


def test_a_broadcast_against_all_reduces_names_each_call_and_line(kernel):
    error = kernel.fail(
        "%%ranks\nx = torch.ones(2); dist.barrier()\nif rank == 0:\n    dist.broadcast(x, 0)\n"
        "else:\n    dist.all_reduce(x)"
    )
    first, second = (line for line in error.splitlines() if line.startswith("  "))
    assert first.startswith("  rank 0: broadcast(float32[2], from rank 0) on world at In[")
    assert first.endswith("line 4: dist.broadcast(x, 0)")
    assert second.startswith("  ranks 1–3: all_reduce(float32[2], sum)")
    assert second.endswith("line 6: dist.all_reduce(x)")
    assert kernel.run(SUMS).stdout == RIGHT_SUMS


@pytest.mark.parametrize(
    "stuck",
    [
        "time.sleep(1000)",
        "while True: pass",
        "time.sleep(1000) if rank == 3 else dist.all_reduce(torch.ones(1))",
        "while True: dist.all_reduce(torch.ones(1))",
        "try: time.sleep(1000)\nexcept BaseException: time.sleep(1000)",
    ],
)
def test_an_interrupt_returns_the_prompt_and_keeps_variables(kernel, stuck):
    cell = kernel.start(f"%%ranks\nimport time\nkept = {len(stuck)}\nprint('stuck')\n{stuck}")
    kernel.follow(cell, lambda cell: "[ranks 0–3] stuck" in cell.live)
    kernel.manager.interrupt_kernel()
    assert kernel.follow(cell).error.startswith("RankError: Interrupted.")
    assert kernel.run("%%ranks\nkept").stdout == f"[ranks 0–3] {len(stuck)}\n"
    assert kernel.run(SUMS).stdout == RIGHT_SUMS


def test_a_rank_that_cannot_be_stopped_is_given_up_on_and_comes_back(kernel):
    pid = int(kernel.run("cluster.pull('__import__(\"os\").getpid()')[1]").result)
    cell = kernel.start("%%ranks\nimport time\nkept = 5\nprint('stuck')\ntime.sleep(1000)")
    kernel.follow(cell, lambda cell: "[ranks 0–3] stuck" in cell.live)
    os.kill(pid, signal.SIGSTOP)
    try:
        kernel.manager.interrupt_kernel()
        kernel.follow(cell, lambda cell: "Interrupt again" in cell.live)
        kernel.manager.interrupt_kernel()
        assert "cannot be stopped" in kernel.follow(cell).error
        assert "still running an earlier cell" in kernel.fail("cluster.pull('kept')")
    finally:
        os.kill(pid, signal.SIGCONT)
    assert "Interrupted." in kernel.fail("cluster.wait()")
    assert kernel.run("cluster.pull('kept')").result == "[5, 5, 5, 5]"


def test_a_killed_rank_is_named_with_its_signal(kernel):
    pid = int(kernel.run("cluster.pull('__import__(\"os\").getpid()')[2]").result)
    cell = kernel.start(
        "%%ranks\nkept = rank\nprint('busy')\nwhile True: dist.all_reduce(torch.ones(100_000))"
    )
    kernel.follow(cell, lambda cell: "[ranks 0–3] busy" in cell.live)
    os.kill(pid, signal.SIGKILL)
    assert kernel.follow(cell).error.startswith("RankError: rank 2 was killed by SIGKILL.")
    assert "cluster.restart()" in kernel.fail(SUMS)
    kernel.run("cluster.restart()")
    assert kernel.run(SUMS).stdout == RIGHT_SUMS


@pytest.mark.slow
def test_nothing_outlives_a_killed_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run("import parakit as pk\n%load_ext parakit\ncluster = pk.Cluster(2, device='cpu')")
        assert kernel.run("import sys; 'torch' in sys.modules").result == "False"
        # One rank waits in a collective. The other has a child, and holds the GIL for good.
        cell = kernel.start(
            "%%ranks\nimport subprocess, time\ndist.barrier()\nif rank: subprocess.Popen(['sleep', '1000'])\n"
            "print('ready')\nif rank: sum(range(10**15))\ndist.barrier()"
        )
        kernel.follow(cell, lambda cell: "[ranks 0–1] ready" in cell.live)
        descendants = kernel.process.children(recursive=True)
        assert len(descendants) == 4
        kernel.manager.signal_kernel(signal.SIGKILL)
        wait_until(lambda: all(map(is_gone, descendants)))
        assert [path for path in kernel.temporary.rglob("*") if not path.is_dir()] == []


def test_output_is_shown_as_in_a_plain_cell(kernel):
    cell = kernel.run(
        "%%ranks\nimport sys\nfrom IPython.display import HTML, display\nfrom tqdm.auto import tqdm\n"
        "print('step', 0)\nif rank == 1: sys.stderr.write(('e' * 99 + '\\n') * 1000)\n"
        "for _ in tqdm(range(3), desc='train', postfix={'loss': 2}): pass\n"
        "display(HTML(f'<b>{rank % 2}</b>'))"
    )
    assert cell.stdout == "[ranks 0–3] step 0\n[ranks 0, 2]\n[ranks 1, 3]\n"
    assert (
        cell.stderr == f"[rank 1] {'e' * 99}\n" * 1000 + "[ranks 0–3] train: 100%|██████████| 3/3, loss=2\n"
    )
    assert [data["text/html"] for data in cell.displays] == ["<b>0</b>", "<b>1</b>"]


def test_a_figure_arrives(kernel):
    cell = kernel.run("%%ranks 3\nimport matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    assert cell.stdout == "[rank 3]\n"
    assert [data["image/png"][:5] for data in cell.displays] == ["iVBOR"]


def test_a_long_cell_streams_says_who_waits_and_never_times_out(kernel, tmp_path):
    signal_file = tmp_path / "go"
    # The notebook's clock leaps an hour each time that it is read.
    kernel.run(
        "import itertools, types, parakit.cluster.controller.job as job\n"
        "hours, real_time = itertools.count(1), job.time\n"
        "job.time = types.SimpleNamespace(monotonic=lambda: 3600 * next(hours))"
    )
    try:
        cell = kernel.start(
            "%%ranks\nimport datetime, os, time\nfrom tqdm.auto import tqdm\n"
            "group = dist.new_group(timeout=datetime.timedelta(seconds=1))\n"
            "print('early', rank)\nbar = tqdm(total=2, disable=rank > 0)\n"
            f"while rank == 1 and not os.path.exists({str(signal_file)!r}): time.sleep(0.05)\n"
            "dist.barrier(group)\nbar.update(2); bar.close()"
        )
        waiting = "ranks 0, 2–3: waiting for rank 1 in barrier()"
        kernel.follow(cell, lambda cell: waiting in cell.live and "rank 1: running In[" in cell.live)
        assert "[rank 1] early 1" in cell.live
        assert "[rank 0]   0%|" in cell.live
    finally:
        signal_file.touch()
        kernel.follow(cell)
        kernel.run("job.time = real_time")
    assert (cell.error, cell.live, cell.displays) == ("", "", [])
    assert cell.stdout == "".join(f"[rank {rank}] early {rank}\n" for rank in range(4))


@pytest.mark.parametrize(
    ("line", "message"),
    [("7", "choose from 0 to 3"), ("first", "does not understand 'first'"), ("--on nothing", "no Cluster")],
)
def test_a_wrong_magic_line_fails_the_cell(kernel, line, message):
    assert message in kernel.fail(f"%%ranks {line}\npass")

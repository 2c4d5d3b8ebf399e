"""Breakpoints and input() on the ranks."""

import time

import pytest

import parakit as pk
from tests.cluster.kernel import plain, wait_until

SUM = "total = torch.tensor([value]); dist.all_reduce(total)"
DTENSOR = """
from torch.distributed.tensor import DTensor, Partial, init_device_mesh
part = DTensor.from_local(torch.tensor([rank + 0.5]), init_device_mesh("cpu", (4,)), [Partial()])
"""


@pytest.mark.parametrize("stop", ["if rank == 1: breakpoint()", "dist.breakpoint(1)"])
def test_one_rank_stops_and_the_others_wait(kernel, stop):
    source = f"%%ranks\ndef f(value):\n    {stop}\n    return value\nvalue = f(1)\n{SUM}\ntotal.item()"
    cell = kernel.converse(source, "p value + rank", "value = 100", "c")
    assert cell.prompts == ["[rank 1] ipdb> "] * 3
    assert f"----> 3     {stop}" in plain(cell.stdout)
    assert cell.stdout.endswith("[rank 1] 2\n[ranks 0–3] 103\n")


def test_an_interrupt_at_the_prompt_frees_all_ranks(kernel):
    cell = kernel.converse("%%ranks\nkept = 3\nbreakpoint()\ndist.barrier()", kernel.manager.interrupt_kernel)
    assert cell.error.startswith("RankError: Interrupted.")
    assert kernel.run(f"%%ranks\nvalue = kept\n{SUM}\ntotal.item()").stdout == "[ranks 0–3] 12\n"


def test_without_a_keyboard_a_breakpoint_ends_the_cell(kernel):
    cell = kernel.follow(kernel.start("%%ranks\nif rank == 3: breakpoint()\ndist.barrier()"))
    assert ("there is no keyboard" in cell.stdout, cell.error[:23]) == (True, "RankError: Interrupted.")


def test_input_asks_in_the_notebook(kernel):
    cell = kernel.converse("%%ranks 0,2\nprint('first')\nname = input('Who? ')\nname", "Zoë", "")
    assert cell.prompts == ["[rank 0] Who? ", "[rank 2] Who? "]
    assert cell.stdout == "[ranks 0, 2] first\n[rank 0] 'Zoë'\n[rank 2] ''\n"


def test_stopped_ranks_take_turns(cluster, typing):
    prompts = typing(*[line for rank in range(4) for line in (f"value = {10**rank}", "c")])
    cluster.execute(f"value = 0\nbreakpoint()\n{SUM}")
    assert prompts == [f"[rank {rank}] ipdb> " for rank in range(4) for _ in range(2)]
    assert cluster.pull("total.item()") == [1111] * 4


def test_the_user_can_go_to_another_rank_and_continue_all(cluster, typing):
    prompts = typing("rank 2", "value = 5", "continue all")
    cluster.execute(f"value = 0\nbreakpoint()\n{SUM}")
    assert prompts == ["[rank 0] ipdb> ", "[rank 2] ipdb> ", "[rank 2] ipdb> "]
    assert cluster.pull("total.item()") == [5] * 4


def test_stepping_over_a_collective_passes_the_turn_on(cluster, typing, capsys):
    prompts = typing("n", "n", "continue all", "p total", "c")
    cluster.execute(f"value = 1\nbreakpoint()\n{SUM}\npass")
    assert [prompt[6] for prompt in prompts] == list("00100")
    assert "[rank 0] tensor([4])" in capsys.readouterr().out


def test_the_rest_of_the_line_waits_too(cluster, typing):
    typing("value = 7", "c")
    cluster.execute(f"value = 1; dist.breakpoint(3); {SUM}")
    assert cluster.pull("total.item()") == [10] * 4


def test_stepping_ends_with_the_cell_and_never_enters_the_cluster(cluster, typing, capsys):
    prompts = typing(*["s"] * 20)
    cluster.execute("breakpoint()\nprint('shown')", ranks=0)
    asked, text = len(prompts), plain(capsys.readouterr().out)
    cluster.execute("x = 1\nx", ranks=0)
    assert (len(prompts), "shown" in text, "parakit" in text) == (asked, True, False)
    assert asked < 5, text


def test_skip_counts_the_calls(cluster, typing, capsys):
    typing("p 'at', i", "c")
    cluster.execute("for i in range(3): dist.breakpoint(rank=2, skip=2)")
    assert "[rank 2] ('at', 2)" in capsys.readouterr().out


def test_a_dtensor_prints_without_a_collective_and_gathering_is_refused(cluster, typing, capsys):
    cluster.execute(DTENSOR)
    typing("part", "print(part)", "p part.full_tensor()", "c")
    cluster.execute("if rank == 1: breakpoint()\nwhole = part.full_tensor()")
    text = capsys.readouterr().out
    assert (text.count("local_tensor=tensor([1.5000])"), "This needs a collective" in text) == (2, True)
    assert len(cluster.collectives().events) == 4
    assert cluster.pull("whole.item()") == [8] * 4


def test_quitting_stops_the_cell_before_any_rank_steps(cluster, typing, monkeypatch):
    cluster.execute("w = torch.nn.Parameter(torch.ones(1)); sgd = torch.optim.SGD([w], lr=1)")

    def think_then_quit():
        monkeypatch.setattr("parakit.cluster.controller.job._GATE_SECONDS", 1)
        wait_until(lambda: cluster.status().waits_for.get(0) == (1,))
        time.sleep(1.3)
        return "q"

    typing(think_then_quit)
    with pytest.raises(pk.RankError, match=r"^Interrupted") as caught:
        cluster.execute("w.sum().backward(); dist.all_reduce(w.grad)\nif rank == 1: breakpoint()\nsgd.step()")
    assert (caught.value.needs_restart, cluster.pull("w.item()")) == (False, [1] * 4)


def test_another_ranks_fault_waits_for_the_user(cluster, typing, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("parakit.cluster.controller.job._GRACE_SECONDS", 0)
    monkeypatch.setattr("parakit.cluster.controller.prompts._GATHERING_SECONDS", 0)

    def let_it_fail():
        (tmp_path / "go").touch()
        wait_until(lambda: cluster.status().states[1] == "finished")
        return "p 6 * 7"

    typing(let_it_fail, "c")
    wait = f"import os, time\nwhile rank and not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)"
    with pytest.raises(pk.RankError, match="rank 1 raised ZeroDivisionError"):
        cluster.execute(f"{wait}\n1 / 0 if rank else breakpoint()", ranks=[0, 1])
    assert "[rank 0] 42" in capsys.readouterr().out


def test_a_breakpoint_in_the_background_shows_in_the_status(cluster, typing):
    cluster.execute("if rank == 2: breakpoint()\ndist.barrier()", wait=False)
    wait_until(lambda: cluster.status().states[2].startswith("stopped in the debugger"))
    with pytest.raises(pk.ParakitError, match="Cannot pause while a rank waits at a prompt"):
        cluster.pause()
    prompts = typing("c")
    cluster.wait()
    assert prompts == ["[rank 2] ipdb> "]


def test_a_breakpoint_in_a_backward_hook(cluster, typing, capsys):
    typing("p gradient", "c")
    code = "def hook(gradient): breakpoint()\nv = torch.ones(1, requires_grad=True); v.register_hook(hook)"
    cluster.execute(f"{code}\n(3 * v).sum().backward()", ranks=0)
    assert "[rank 0] tensor([3.])" in capsys.readouterr().out


def test_a_rank_that_does_not_exist_is_refused(cluster):
    with pytest.raises(pk.RankError, match="Cannot stop rank 4: choose from 0 to 3"):
        cluster.execute("dist.breakpoint(4)")

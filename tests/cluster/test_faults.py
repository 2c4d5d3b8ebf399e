"""Mismatches, deadlocks and deaths are named, and never turn into a wrong sum."""

import pytest

import parakit as pk
from tests.cluster.kernel import wait_until

SET_UP = "x = torch.ones(2); pair, twin = dist.new_group([0, 1]), dist.new_group(); dist.barrier()\n"
FAULTS = {
    "shape": ("dist.all_reduce(torch.ones(2 + rank // 3))", "rank 3: all_reduce(float32[3], sum)"),
    "dtype of one size": (
        "dist.all_reduce(x.int() if rank == 1 else x)",
        "rank 1: all_reduce(int32[2], sum)",
    ),
    "reduction": ("dist.all_reduce(x, dist.ReduceOp.SUM if rank else dist.ReduceOp.MAX)", "float32[2], max"),
    "root": ("dist.broadcast(x, rank // 2)", "ranks 2–3: broadcast(float32[2], from rank 1)"),
    "ragged gather": (
        "dist.all_gather([x.clone() for _ in range(4)], x[: 1 + rank % 2])",
        "sending float32[1]",
    ),
    "splits": ("dist.all_to_all_single(torch.ones(4), torch.ones(4), [1] * 4, [4, 0, 0, 0])", "[4, 0, 0, 0]"),
    "subgroup": ("dist.all_reduce(x, group=None if rank else pair)", "on different groups"),
    "twin group": ("dist.all_reduce(x, group=None if rank else twin)", "on different groups"),
    "new group": ("dist.new_group([0, 1] if rank else [0, 2])", "rank 0: new_group(ranks [0, 2])"),
    "lone new group": ("if rank == 3: dist.new_group([3])", "ranks 0–2: finished the cell"),
    "finished": ("if rank: dist.all_reduce(x)", "rank 0: finished the cell"),
    "unwaited": ("if rank: work = dist.all_reduce(x, async_op=True)", "rank 0 will never make the call"),
    "future": ("if rank: dist.all_reduce(x, async_op=True).get_future().wait()", "rank 0: finished the cell"),
    "receive cycle": (
        "dist.recv(x, (rank + 1) % 4)",
        "rank 3: waiting for rank 0 in recv(float32[2], from rank 0)",
    ),
    "send cycle": ("dist.send(x, rank ^ 1)", "wait for each other"),
    "any source": ("dist.recv(x)", "from any rank"),
    "leftover send": ("if rank == 0: work = dist.isend(x * 7, 1)", "send(float32[2], to rank 1)"),
    "message size": (
        "dist.recv(torch.ones(3), rank - 1) if rank % 2 else dist.send(x, rank + 1)",
        "recv(float32[3]",
    ),
    "tag": ("dist.recv(x, rank - 1, tag=4) if rank % 2 else dist.send(x, rank + 1)", "tag 4"),
    "gloo refuses all": ("dist.all_reduce(x, dist.ReduceOp.BAND)", "Cannot use ReduceOp.BAND"),
    "gloo refuses one": ("dist.gather(x, None if rank else [torch.ones(5)] * 4)", "gloo failed on rank 0"),
    "exit": ("if rank == 2: raise SystemExit(3)\ndist.barrier()", "rank 2 raised SystemExit: 3"),
    "syntax": ("def broken(:", "ranks 0–3 raised SyntaxError"),
    "input": ("input('Which? ') if rank == 1 else dist.barrier()", "EOFError: Nobody can answer"),
    "others catch": ("1 / rank\ntry: dist.barrier()\nexcept Exception: x += 1", "rank 0 raised"),
}


def assert_communicates(cluster):
    cluster.execute("""
        total, fresh, received = torch.ones(2) * 1000, torch.ones(1), torch.zeros(2)
        dist.all_reduce(total)
        dist.all_reduce(fresh, group=dist.new_group())
        dist.recv(received, rank - 1) if rank % 2 else dist.send(received.fill_(3), rank + 1)
    """)
    assert cluster.pull("total.tolist(), fresh.item(), received.tolist()") == [([4000] * 2, 4, [3] * 2)] * 4


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_the_next_sums_are_right(cluster, name):
    code, message = FAULTS[name]
    with pytest.raises(pk.RankError) as caught:
        cluster.execute(SET_UP + code)
    assert message in str(caught.value)
    assert not caught.value.needs_restart
    if name != "syntax":
        assert cluster.pull("x.tolist()") == [[1, 1]] * 4
    assert_communicates(cluster)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / rank", "Stopped because of this: ranks 1–3."),
        ("rank < 2 and dist.all_reduce(torch.ones(1 + rank))", "calls do not match"),
    ],
)
def test_ranks_that_reach_no_collective_are_interrupted(cluster, monkeypatch, code, message):
    monkeypatch.setattr("parakit.cluster.controller.job._GRACE_SECONDS", 0.1)
    with pytest.raises(pk.RankError, match=message):
        cluster.execute(f"import time; {code}; time.sleep(1000)")
    assert_communicates(cluster)


@pytest.mark.parametrize("cell", ["%run -i {script}", "%%capture\n{code}", "%%time\n\n{code}"])
def test_an_error_under_a_magic_fails_the_cell(cluster, tmp_path, cell):
    code = "x = torch.ones(1)\n1 / rank\ndist.all_reduce(x)"
    (tmp_path / "script.py").write_text(code)
    with pytest.raises(pk.RankError, match="rank 0 raised ZeroDivisionError") as caught:
        cluster.execute(cell.format(code=code, script=tmp_path / "script.py"))
    assert f"-->   {4 if 'time' in cell else 2}  1 / rank" in str(caught.value)
    assert "IPython" not in str(caught.value)
    assert_communicates(cluster)


def test_the_error_of_a_cell_that_nobody_waited_for_is_not_blamed_on_the_next(cluster):
    cluster.execute("kept = 1; 1 / 0", wait=False)
    wait_until(cluster._sessions[0]._pending.result.done)
    with pytest.raises(pk.RankError, match=r"(?s)the earlier cell failed.*ZeroDivisionError"):
        cluster.execute("kept = 2")
    assert cluster.pull("kept") == [1] * 4


def test_a_collective_in_a_subset_cell_is_a_deadlock(cluster):
    with pytest.raises(pk.RankError, match="ranks 1, 3: does not run this cell"):
        cluster.execute("dist.barrier()", ranks=[0, 2])
    assert [event.completed for event in cluster.collectives().events] == [False, False]
    assert_communicates(cluster)


def test_the_handle_of_a_cancelled_collective_never_claims_success(cluster):
    with pytest.raises(pk.RankError):
        cluster.execute("if rank == 0: work = dist.all_reduce(torch.ones(1), async_op=True)")
    with pytest.raises(pk.RankError, match="This collective never ran"):
        cluster.execute("work.wait()", ranks=0)


def test_an_error_on_every_rank_is_shown_once(cluster):
    with pytest.raises(pk.RankError) as caught:
        cluster.execute("dist.barrier(); pk.Layout(pk.Mesh(dp=4), 'tp')")
    assert str(caught.value).startswith("ranks 0–3 raised ShardingError: Mesh(dp=4) has no axis 'tp'.")
    assert caught.value.ranks == (0, 1, 2, 3)
    assert "geometry/mesh.py" in caught.value.tracebacks[3]
    assert_communicates(cluster)


def test_a_slow_rank_is_waited_for_and_status_says_so(cluster, tmp_path):
    cluster.push({"go": tmp_path / "go"})
    cluster.execute(
        """
        import time
        x = torch.ones(1) * rank
        while rank == 3 and not go.exists():
            time.sleep(0.02)
        if rank < 3:
            dist.recv(x, rank + 1)
        if rank > 0:
            dist.send(x, rank - 1)
        """,
        wait=False,
    )
    try:
        wait_until(lambda: cluster.status().waits_for == {0: (1,), 1: (2,), 2: (3,)})
        wait_until(lambda: cluster.status().states[3].startswith("running cell"))
        with pytest.raises(pk.ParakitError, match="still running an earlier cell"):
            cluster.pull("x")
    finally:
        (tmp_path / "go").touch()
        cluster.wait()
    assert cluster.pull("x.item()") == [3] * 4
    assert repr(cluster.status()) == "ranks 0–3: idle"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os.abort()", r"(?s)rank 1 was killed by SIGABRT\..*last words.*line 2"),
        ("os._exit(7)", r"(?s)rank 1 exited with status 7\..*last words"),
    ],
)
def test_a_dead_rank_is_named_and_the_others_can_be_read(cluster, code, message):
    with pytest.raises(pk.RankError, match=message) as caught:
        cluster.execute(
            f"import os; kept = rank; dist.barrier()\n"
            f"if rank == 1: os.write(2, b'last words'); {code}\ndist.barrier()"
        )
    assert (caught.value.ranks, caught.value.needs_restart) == ((1,), True)
    wait_until(lambda: cluster.status().states[0] == cluster.status().states[3] == "idle")
    assert cluster.pull("kept", ranks=[0, 3]) == [0, 3]
    with pytest.raises(pk.RankError, match="pass ranks= to reach"):
        cluster.pull("kept")


@pytest.mark.slow
def test_without_the_guard_a_stuck_rank_means_a_restart():
    with pk.Cluster(2, device="cpu", guard=False) as cluster:
        assert cluster.pull("type(dist.group.WORLD) is dist.ProcessGroup") == [True, True]
        with pytest.raises(pk.RankError, match="Without the guard"):
            cluster.execute("1 / rank; dist.all_reduce(torch.ones(1))")
        with pytest.raises(pk.RankError, match="restart"):
            cluster.execute("dist.all_reduce(torch.ones(1))", ranks=0)
        cluster.restart()
        cluster.execute("x = torch.ones(1); dist.all_reduce(x)")
        assert cluster.pull("x.item()") == [2, 2]

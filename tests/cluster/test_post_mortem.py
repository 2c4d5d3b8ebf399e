"""Looking into a failed cell's frames."""

import pytest
import torch

import parakit as pk
from tests.cluster.kernel import plain

FAILING = """
import weakref
def inner(x):
    doubled = x * 2
    globals()["activation"] = weakref.ref(doubled)
    if rank == 2:
        torch.ones(2, 3) @ doubled
    dist.all_reduce(doubled)
def outer():
    lock, layer, batch = __import__("threading").Lock(), torch.nn.Linear(1, 1), torch.full((2,), 10. + rank)
    inner(batch)
outer()
"""
HELD = "activation() is not None"


@pytest.fixture
def failed(cluster):
    with pytest.raises(pk.RankError, match="rank 2 raised RuntimeError"):
        cluster.execute(FAILING)
    return cluster


def test_debug_opens_the_frame_of_the_rank_at_fault_and_then_another(kernel):
    kernel.fail(f"%%ranks{FAILING}")
    cell = kernel.converse(
        "%debug", "p doubled", "up", "p batch", "rank", "rank 0", "p doubled", "rank 9", "q"
    )
    assert cell.prompts == ["[rank 2] ipdb> "] * 5 + ["[rank 0] ipdb> "] * 3
    text = plain(cell.stdout)
    assert "----> 7         torch.ones(2, 3) @ doubled" in text
    assert "[rank 2] tensor([24., 24.])\n" in text
    assert "[rank 2] tensor([12., 12.])\n[rank 2] 2\n" in text
    assert "----> 8     dist.all_reduce(doubled)" in text
    assert "[rank 0] tensor([20., 20.])\n*** Rank 9 is not stopped" in text
    assert not cell.error


@pytest.mark.parametrize(("line", "rank"), [("", 2), ("3", 3), ("0,2", 2)])
def test_debug_in_a_ranks_cell_opens_one_rank(kernel, line, rank):
    kernel.fail(f"%%ranks{FAILING}")
    assert f"[rank {rank}] {rank}\n" in kernel.converse(f"%%ranks {line}\n%debug", "p rank", "c").stdout


def test_debug_stays_in_the_notebook_after_an_error_there(kernel):
    kernel.fail(f"%%ranks{FAILING}")
    kernel.fail("def here(secret): 1 / 0\nhere(41)")
    cell = kernel.converse("%debug", "secret + 1", "q")
    assert (cell.prompts, plain(cell.stdout).endswith("42\n")) == (["ipdb> "] * 2, True)


def test_a_shipped_function_is_shown_under_its_cells_name(kernel):
    kernel.fail("def divide(top):\n    return top / rank\ncluster.run(divide, 7)")
    text = plain(kernel.run("cluster.debug(commands=['where', 'll', 'top'])").stdout)
    assert ("> In[" in text, "ipykernel" in text, "parakit" in text) == (True, False, False)
    assert "[rank 0] 7\n" in text


def test_the_locals_can_be_pulled(failed):
    assert {name: value.tolist() for name, value in failed.pull_locals().items()} == {
        "x": [12, 12],
        "doubled": [24, 24],
    }
    caller = failed.pull_locals(1, frame=1)
    assert torch.equal(caller.pop("batch"), torch.full((2,), 11.0))
    assert caller == {"lock": "<lock, left on its rank>", "layer": "<Linear, left on its rank>"}


def test_an_expression_is_evaluated_in_each_ranks_frame(failed):
    assert failed.pull("[x[i].item() + rank for i in (0,)]", frame=0) == [[10], [12], [14], [16]]


def test_a_frame_that_is_not_there_is_refused_and_loses_none(failed):
    with pytest.raises(pk.RankError, match="no frame 3: choose from 0, the failing one, to 2"):
        failed.pull_locals(frame=3)
    assert "doubled" in failed.pull_locals()


def test_a_rank_that_did_not_fail_has_no_frames(cluster):
    with pytest.raises(pk.RankError):
        cluster.execute("1 / 0", ranks=1)
    with pytest.raises(pk.ParakitError, match=r"no frames on rank 0.*Choose from rank 1"):
        cluster.debug(0)


def test_the_debugger_starts_no_collective(failed, capsys):
    failed.debug(commands=["dist.all_reduce(doubled)", "doubled"])
    text = plain(capsys.readouterr().out)
    assert ("This needs a collective" in text, "tensor([24., 24.])" in text) == (True, True)
    failed.execute("y = torch.ones(1); dist.all_reduce(y)")
    assert failed.pull("y.item()") == [4] * 4


def test_frames_outlast_a_cell_that_only_looks(failed):
    failed.execute("with torch.no_grad(): torch.nn.Linear(1, 1)(torch.ones(1))")
    assert failed.pull(HELD) == [True] * 4


def test_frames_are_released_before_the_next_forward_needs_their_memory(failed):
    failed.execute(f"class Probe(torch.nn.Module):\n    def forward(self): return {HELD}\nheld = Probe()()")
    assert failed.pull("held") == [False] * 4
    assert failed.pull("torch.nn.Module.__call__ is torch.nn.Module._wrapped_call_impl") == [True] * 4
    with pytest.raises(pk.ParakitError, match="no frames"):
        failed.pull_locals()


def test_frames_are_released_by_a_backward(failed):
    failed.execute("torch.ones(1, requires_grad=True).sum().backward()")
    assert failed.pull(HELD) == [False] * 4


def test_frames_are_released_on_request(failed):
    failed.release_frames()
    assert failed.pull(HELD) == [False] * 4
    with pytest.raises(pk.ParakitError, match="hold no frames"):
        failed.debug()


def test_a_split_activation_is_pulled_as_its_share_and_up_skips_torch(cluster, capsys):
    code = """
        class Pair(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = torch.nn.Linear(2, 8), torch.nn.Linear(8, 2)
            def forward(self, x):
                hidden = self.up(x)
                return self.down(hidden) / (1 // (rank - 3))
        torch.manual_seed(0)
        pair = Pair()
        expected = pair.up(torch.ones(1, 2))[:, 6:].tolist()
        pk.shard(pair, pk.ShardingPlan(pk.Mesh(tp=4), {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}))
        pair(torch.ones(1, 2))
    """
    with pytest.raises(pk.RankError, match="rank 3 raised ZeroDivisionError"):
        cluster.execute(code)
    torch.testing.assert_close(cluster.pull_locals()["hidden"], torch.tensor(cluster.pull("expected")[3]))
    cluster.debug(commands=["up"])
    assert "> 13 pair(torch.ones(1, 2))" in plain(capsys.readouterr().out)


def test_frames_of_a_failed_checkpoint_leave_no_hooks_behind(cluster):
    with pytest.raises(pk.RankError):
        cluster.execute(
            "v = torch.ones(1, requires_grad=True)\n"
            "torch.utils.checkpoint.checkpoint(lambda x: x.sin() / (1 // 0), v, use_reentrant=False)"
        )
    assert cluster.pull("torch.func.grad(torch.sin)(torch.zeros(())).item()") == [1] * 4


def test_a_parameter_that_fsdp_has_freed_cannot_end_the_rank(cluster, capsys):
    code = """
        class Holder(torch.nn.Linear):
            def forward(self, x):
                gathered = self.weight
                raise ValueError
        torch.distributed.fsdp.fully_shard(Holder(400, 400))(torch.ones(400))
    """
    cluster.execute("import torch.distributed.fsdp")
    with pytest.raises(pk.RankError, match="ValueError"):
        cluster.execute(code)
    cluster.debug(commands=["p gathered.sum()", "gathered", "gathered.shape", "self.weight"])
    text = plain(capsys.readouterr().out)
    assert "Cannot read <a (400, 400) tensor whose memory has been freed" in text
    assert "[rank 0] <a (400, 400) tensor" in text
    assert ("torch.Size([400, 400])" in text, "DTensor(local_tensor=" in text) == (True, True)
    assert cluster.pull_locals()["gathered"] == "<Parameter, left on its rank>"
    cluster.release_frames()

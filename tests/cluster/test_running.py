"""Looking at a cell that runs in the background, and pausing it."""

import pytest
import torch

import parakit as pk
from tests.cluster.kernel import wait_until

SETUP = """
import time
torch.manual_seed(0)
net = torch.nn.Linear(3, 1).double()
optimizers = [torch.optim.SGD([net.weight], lr=0.01, momentum=0.9), torch.optim.SGD([net.bias], lr=0.01)]
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.999)
drawn, last = 0, 10**9
def train(rank, reduce, nap=0):
    global drawn
    while drawn < last:
        drawn += 1
        time.sleep(nap)
        sum(net(torch.full((3,), 0.1 * each + drawn % 3).double()).square() for each in rank).backward()
        for p in net.parameters():
            reduce(p.grad)
        for optimizer in optimizers:
            optimizer.step()
        schedule.step()
        net.zero_grad()
"""
TRAIN = "train([rank], dist.all_reduce, 0.002)"


@pytest.fixture
def training(cluster):
    cluster.execute(SETUP)
    return cluster


def alone(*stretches):
    """The weights of one process that trains up to each step, and then runs the code."""
    found = {"torch": torch}
    exec(SETUP, found)
    for last, code in stretches:
        exec(f"last = {last}; train(range(4), lambda _: None); {code}", found)
    return found["net"].state_dict()


def test_a_pause_changes_the_rate_saves_and_goes_on(training, tmp_path):
    training.execute(TRAIN, wait=False)
    step = training.pause()
    assert training.pull("drawn, schedule.last_epoch") == [(step, step)] * 4
    assert set(training.status().states.values()) == {f"paused after step {step}"}
    slower = "optimizers[0].param_groups[0]['lr'] = 0.002"
    training.execute(f"pk.save({str(tmp_path / 'c')!r}, {{'net': net}}); {slower}; last = drawn + 3")
    training.resume(wait=True)
    torch.testing.assert_close(training.pull("net.state_dict()")[3], alone((step, slower), (step + 3, "")))
    saved = {"net": torch.nn.Linear(3, 1).double()}
    pk.load(tmp_path / "c", saved)
    torch.testing.assert_close(saved["net"].state_dict(), alone((step, "")))


def test_ranks_that_never_meet_pause_at_the_same_step_again_and_again(training):
    training.execute("train([rank], lambda _: None, 0.002 * (1 + rank))", wait=False)
    steps = []
    for _ in range(3):
        steps.append(training.pause())
        assert training.pull("drawn") == [steps[-1]] * 4
        training.resume()
    assert steps[0] < steps[1] < steps[2] < training.stop()


def test_a_stopped_loop_leaves_no_gradient_for_the_next(training):
    training.execute(f"{TRAIN}\ndrawn = None", wait=False)
    step = training.stop()
    training.execute(f"last = drawn + 2; {TRAIN}")
    torch.testing.assert_close(training.pull("net.state_dict()")[0], alone((step + 2, "")))


def test_a_mistake_during_a_pause_costs_nothing(training):
    training.execute(TRAIN, wait=False)
    step = training.pause()
    with pytest.raises(pk.RankError, match="ZeroDivisionError"):
        training.execute("1 / rank; time.sleep(1000) if rank == 1 else dist.barrier()", ranks=[0, 2, 3])
    with pytest.raises(pk.ParakitError, match="without --no-wait"):
        training.execute("pass", wait=False)
    training.push({"last": step + 2})
    training.resume(wait=True)
    torch.testing.assert_close(training.pull("net.state_dict()")[0], alone((step + 2, "")))


def test_a_loop_without_an_optimizer_is_not_paused_and_goes_on(training, tmp_path):
    training.execute(f"import os\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)", wait=False)
    with pytest.raises(pk.ParakitError, match=r"did not all end an optimizer step within 0.1 s"):
        training.pause(0.1)
    (tmp_path / "go").touch()
    assert training.pause() is None
    with pytest.raises(pk.ParakitError, match="No cell is running"):
        training.pause()


def test_a_step_with_a_call_still_open_is_not_paused_at(training):
    code = """
        token = torch.zeros(1)
        receiving = dist.irecv(token, 1) if rank == 0 else None
        last = 30; train([rank], dist.all_reduce, 0.001)
        dist.send(token, 0) if rank == 1 else receiving and receiving.wait()
        last = 10**9; train([rank], dist.all_reduce, 0.001)
    """
    training.execute(code, wait=False)
    assert training.stop() > 30


def test_stacks_and_memory_of_a_running_cell(training, tmp_path):
    before = training.memory()
    code = f"""
        import os
        def load():
            big = torch.ones(25_000_000)
            open('{tmp_path}/loaded', 'w').close()
            while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)
        if rank == 1: load()
        dist.barrier()
    """
    training.execute(code, wait=False)
    wait_until(lambda: (tmp_path / "loaded").exists() and len(training.status().waits_for) == 3)
    stacks, grown = training.stacks(), (training.memory() - before)["host"]
    (tmp_path / "go").touch()
    training.wait()
    assert ("if rank == 1: load()" in stacks[1], ", in load" in stacks[1]) == (True, True)
    assert repr(stacks).startswith("ranks 0, 2–3: waiting for rank 1 in barrier()")
    assert stacks[0].splitlines()[2].endswith("dist.barrier()")
    assert (90e6 < grown[1] < 130e6, grown.drop(1).max() < 30e6) == (True, True)


@pytest.mark.slow
def test_without_the_guard_torch_is_left_alone_until_a_cell_can_be_paused():
    stock = """[
        not torch.optim.optimizer_hooks[0], not torch.optim.optimizer_hooks[1],
        *(f.__code__.co_filename.startswith(torch.__path__[0]) for f in (
            torch.optim.Optimizer.zero_grad, torch.nn.Module.zero_grad, torch.optim.Optimizer.add_param_group,
            torch.optim.lr_scheduler.LRScheduler.step, torch.autograd._engine_run_backward,
            torch.utils.swap_tensors, dist.distributed_c10d._new_process_group_helper))]
    """.replace("torch.optim.optimizer_hooks", "hooks")
    with pk.Cluster(2, device="cpu", guard=False) as cluster:
        cluster.execute(
            f"{SETUP}\nfrom torch.optim.optimizer import _global_optimizer_post_hooks as post\n"
            "from torch.optim.optimizer import _global_optimizer_pre_hooks as pre\nhooks = pre, post"
        )
        assert cluster.pull(stock) == [[True] * 9] * 2
        cluster.execute(TRAIN, wait=False)
        step = cluster.stop()
        assert cluster.pull("drawn") == [step] * 2
        with pytest.raises(pk.RankError) as harmless:
            cluster.execute("1 / rank")
        with pytest.raises(pk.RankError) as uneven:
            cluster.execute("net(torch.ones(3).double()).backward(); 1 / rank; optimizers[0].step()")
        assert (harmless.value.needs_restart, uneven.value.needs_restart) == (False, True)

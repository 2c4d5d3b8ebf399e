"""After a fault the next step equals a single process's, or the cluster refuses to go on."""

import os
import signal
import threading

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import parakit as pk
from tests.cluster import scenarios
from tests.cluster.kernel import wait_until
from tests.cluster.scenarios import MODELS, PLACES, Fault, seeded_fault, survive

DDP = """
torch.manual_seed(0)
net = torch.nn.Linear(2, 1, bias=False)
model = torch.nn.parallel.DistributedDataParallel(net, {options})
optimizer = torch.optim.SGD(model.parameters(), lr=1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
def backward():
    model(torch.ones(2) * rank).sum().backward()
"""


@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_fault(cluster, model):
    for seed, place in enumerate(PLACES):
        survive(
            cluster, Fault(model, place, seed % 4, seed % 3, accumulated=seed != 1), 3 * seed, fresh=seed == 0
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_fault_in_a_first_step(cluster, seed):
    survive(cluster, seeded_fault(seed), seed, fresh=True)


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="2.11 is reset without it")
def test_a_torch_that_cannot_reset_fsdp2_refuses(cluster):
    cluster.execute("""
        from torch.distributed.fsdp import FSDPModule, fully_shard
        del FSDPModule.reset_iter_state
        model = fully_shard(torch.nn.Linear(4, 4))
    """)
    with pytest.raises(pk.RankError, match="cannot reset an FSDP2 model") as caught:
        cluster.execute("model(torch.ones(3))")
    assert caught.value.needs_restart


def train_for_ever(model):
    trainer = scenarios.TRAINERS[model] = scenarios.Trainer(model)
    trainer.steps = 0
    while True:
        trainer.loss(trainer.steps).backward()
        trainer.optimizer.step()
        trainer.steps += 1
        trainer.optimizer.zero_grad()
        if trainer.steps == 2:
            open("started", "w").close()


def catch_up_and_check(model):
    trainer = scenarios.TRAINERS[model]
    for step in range(int(next(iter(trainer.optimizer.state.values()))["step"])):
        trainer.single(scenarios.batch(step)).square().mean().backward()
        trainer.single_optimizer.step()
        trainer.single_optimizer.zero_grad()
    trainer.optimizer.zero_grad()
    trainer.check_step(1000)


def interrupt_once(condition):
    threading.Thread(target=lambda: (wait_until(condition), os.kill(os.getpid(), signal.SIGINT))).start()


@pytest.mark.parametrize("model", ["fsdp_tp", "ddp"])
def test_an_interrupted_training_loop_goes_on(cluster, model, tmp_path):
    cluster.run(os.chdir, tmp_path)
    interrupt_once((tmp_path / "started").exists)
    with pytest.raises(pk.RankError, match="Interrupted") as caught:
        cluster.run(train_for_ever, model)
    assert (caught.value.interrupted, caught.value.needs_restart) == (True, False)
    cluster.run(catch_up_and_check, model)


def test_an_interrupt_lets_an_optimizer_step_end(cluster, tmp_path):
    cluster.push({"folder": tmp_path})
    interrupt_once(lambda: len(list(tmp_path.iterdir())) == 4)
    with pytest.raises(pk.RankError, match="Interrupted") as caught:
        cluster.execute("""
            import time
            weight = torch.ones(1, requires_grad=True)
            weight.grad = torch.ones(1)
            torch.optim.SGD([weight], lr=1).step(lambda: ((folder / str(rank)).touch(), time.sleep(1.5)))
            time.sleep(1000)
        """)
    assert not caught.value.needs_restart
    assert cluster.pull("weight.item()") == [0] * 4


@pytest.mark.parametrize(
    "options", ["", "find_unused_parameters=True", "static_graph=True", "gradient_as_bucket_view=True"]
)
@pytest.mark.parametrize("steps_before", [0, 1, 2])
def test_ddp_recovers_around_its_bucket_rebuild(cluster, monkeypatch, options, steps_before):
    if "static_graph" in options:  # Its first backward waits in C++, where the rank seems busy.
        monkeypatch.setattr("parakit.cluster.controller.job._GRACE_SECONDS", 1)
    cluster.execute(DDP.format(options=options) + "backward()\n" * steps_before)
    with pytest.raises(pk.RankError, match="rank 2 raised"):
        cluster.execute("1 / (rank - 2); optimizer.zero_grad(); backward()")
    cluster.execute("for _ in range(3): optimizer.zero_grad(); backward()")
    assert cluster.pull("net.weight.grad.tolist()") == [[[1.5, 1.5]]] * 4


def test_ddp_keeps_its_comm_hook_and_refuses_an_older_loss(cluster):
    cluster.execute(DDP.format(options=""))
    cluster.execute("""
        def summed(state, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])
        model.register_comm_hook(None, summed)
        loss = model(torch.ones(2) * rank).sum()
    """)
    with pytest.raises(pk.RankError, match="gradients were cleared"):
        cluster.execute("torch.nn.Linear(3, 3)(torch.ones(2))")
    with pytest.raises(pk.RankError, match="Run the forward again"):
        cluster.execute("loss.backward()")
    cluster.execute("backward()")
    assert cluster.pull("net.weight.grad.tolist()") == [[[6, 6]]] * 4


def test_gradients_that_only_some_ranks_zeroed_are_cleared_on_all(cluster):
    cluster.execute(DDP.format(options="") + "backward()")
    with pytest.raises(pk.RankError, match="gradients were cleared"):
        cluster.execute("dist.barrier(); 1 / rank; optimizer.zero_grad()")
    assert cluster.pull("net.weight.grad") == [None] * 4


def test_gradients_that_are_cleared_for_another_ranks_backward_are_explained(cluster):
    cluster.execute(DDP.format(options="") + "backward(); backward()")
    with pytest.raises(pk.RankError, match=r"gone on to change their gradients.*earlier backward passes"):
        cluster.execute("1 / rank; backward()")
    assert cluster.pull("net.weight.grad") == [None] * 4


@pytest.mark.parametrize(
    "shard", ["fully_shard(net)", "pk.shard(net, pk.ShardingPlan(pk.Mesh(dp=4), fully_shard='dp'))"]
)
@pytest.mark.parametrize("again", ["", "output = net(x); "], ids=["same forward", "new forward"])
def test_an_optimizer_made_after_a_fault_in_the_loss_trains_the_model(cluster, shard, again):
    cluster.execute(f"""
        from torch.distributed.fsdp import fully_shard
        net, x = torch.nn.Linear(4, 4, bias=False), torch.ones(2, 4) * rank
        {shard};
    """)
    before = cluster.pull("net.weight.detach()", whole=True)
    with pytest.raises(pk.RankError, match="must match the size"):
        cluster.execute("output = net(x); loss = output - torch.ones(3)")
    cluster.execute(f"optimizer = torch.optim.SGD(net.parameters(), lr=1); {again}output.sum().backward()")
    cluster.execute("optimizer.step()")
    torch.testing.assert_close(cluster.pull("net.weight.detach()", whole=True), before - 3)


@pytest.mark.parametrize("code", ["net(torch.ones(9) if rank else None)", "1 / rank; torch.randn(3)"])
def test_ranks_that_drew_alike_draw_alike_after_a_fault(cluster, code):
    cluster.execute("torch.manual_seed(5); net = torch.nn.Dropout()")
    with pytest.raises(pk.RankError):
        cluster.execute(f"dist.barrier(); {code}; dist.barrier()")
    expected = torch.rand(1, generator=torch.Generator().manual_seed(5)).item()
    assert cluster.pull("torch.rand(1).item()") == [expected] * 4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("optimizer.step(lambda: 1 / rank)", "Some ranks stepped and others did not"),
        (
            "optimizer.param_groups[0]['lr'] = 0.1 if rank else None; optimizer.step()",
            "inside an optimizer step on rank 0",
        ),
        ("optimizer.step(); 1 / rank; optimizer.step()", r"steps in this cell: 1 on rank 0; 2 on ranks 1–3"),
        ("optimizer.step(); 1 / rank; scheduler.step()", "learning-rate scheduler steps"),
        (
            "model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE); net(None)",
            "cannot be reset",
        ),
    ],
)
def test_what_cannot_be_repaired_is_refused_until_a_restart(cluster, code, message):
    cluster.execute(DDP.format(options="") + "backward()")
    with pytest.raises(pk.RankError, match=message) as caught:
        cluster.execute(code)
    assert caught.value.needs_restart
    assert "needs restart()" in repr(cluster)
    with pytest.raises(pk.RankError, match=r"refused until you call cluster.restart\(\)"):
        cluster.execute("dist.all_reduce(torch.ones(1))")
    assert cluster.pull("net.weight.shape") == [(1, 2)] * 4
    cluster.restart()
    cluster.execute("dist.barrier()")


def test_exit_ends_the_cell_and_not_the_rank(cluster):
    with pytest.raises(pk.RankError, match="rank 1 raised SystemExit"):
        cluster.execute("kept = rank\nif rank == 1: exit()\ndist.barrier()")
    assert cluster.pull("kept") == [0, 1, 2, 3]


def test_a_restart_by_another_thread_is_not_blamed_on_the_ranks(cluster, tmp_path):
    restart = threading.Thread(target=lambda: (wait_until((tmp_path / "started").exists), cluster.restart()))
    cluster.push({"folder": tmp_path})
    restart.start()
    with pytest.raises(pk.ParakitError, match="closed or restarted while this cell ran"):
        cluster.execute("import time; (folder / 'started').touch(); time.sleep(1000)")
    restart.join()
    assert cluster.pull("rank") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "edit",
    [
        "torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1, foreach=True)",
        "net.weight.grad /= 2",
        "net.weight.grad = net.weight.grad / 2",
    ],
)
def test_gradients_that_only_some_ranks_edited_are_cleared_on_all(cluster, edit):
    cluster.execute(DDP.format(options=""))
    with pytest.raises(pk.RankError, match="with their variables and gradients"):
        cluster.execute(f"backward(); {edit}; dist.barrier(); 1 / rank; optimizer.step()")
    assert None not in cluster.pull("net.weight.grad")
    with pytest.raises(pk.RankError, match="gradients were cleared"):
        cluster.execute(f"backward(); 1 / rank; {edit}; optimizer.step()")
    assert cluster.pull("net.weight.grad") == [None] * 4

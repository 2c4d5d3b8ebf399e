"""Starting and ending ranks, and moving values to and from them."""

import gc
import ipaddress
import os
import threading

import psutil
import pytest
import torch

import parakit as pk
from parakit.cluster.protocol.requests import Settings
from parakit.cluster.rank.hardware import choose
from tests.cluster.kernel import is_gone, wait_until


def processes(cluster):
    return [psutil.Process(pid) for pid in cluster.run(os.getpid)]


def test_run_push_and_pull(cluster):
    offset = 5
    assert cluster.run(lambda a, fn: a + fn + offset + torch.distributed.get_rank(), 1, fn=10) == [
        16,
        17,
        18,
        19,
    ]
    cluster.push({"weights": torch.ones(2), "double": lambda x: 2 * x})
    cluster.push({"weights": torch.zeros(2)}, ranks=[1])
    assert [each.tolist() for each in cluster.pull("double(weights)")] == [[2, 2], [0, 0], [2, 2], [2, 2]]
    large = torch.arange(5_000_000)
    cluster.push({"large": large}, ranks=3)
    assert torch.equal(cluster.pull("large", ranks=3)[0], large)


def test_pull_gives_local_parts_or_the_whole(cluster):
    cluster.execute("""
        from torch.distributed.tensor import DTensor, Partial
        source = torch.arange(21.0).reshape(7, 3)
        nested = pk.distribute(source, pk.Layout(pk.Mesh(dp=2, tp=2), ("tp", "dp")))
        few = pk.distribute(source.bfloat16(), pk.Layout(pk.Mesh(tp=2).with_ranks([1, 3]), None, "tp"))
        partial = DTensor.from_local(torch.ones(2) * rank, dist.init_device_mesh("cpu", (4,)), [Partial()])
    """)
    source = torch.arange(21.0).reshape(7, 3)
    assert [part[:, 0].tolist() for part in cluster.pull("nested")] == [[0, 3], [12, 15], [6, 9], [18]]
    whole = cluster.pull("{'a': [nested, nested], 'few': few, 'sum': partial, 'rank': rank}", whole=True)
    assert whole["a"][0] is whole["a"][1]
    assert torch.equal(whole["a"][0], source)
    assert torch.equal(whole["few"], source.bfloat16())
    assert (whole["sum"].tolist(), whole["rank"]) == ([6, 6], 0)
    with pytest.raises(pk.ParakitError, match="hold only part of it"):
        cluster.pull("nested", ranks=[0, 1], whole=True)
    with pytest.raises(pk.ParakitError, match="different DTensors"):
        cluster.pull("nested if rank else few", whole=True)


def test_specs_are_those_that_the_plan_predicts(cluster):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Linear(6, 5))

    plan = pk.ShardingPlan(
        pk.Mesh(dp=2, tp=2), {"0": pk.Colwise("tp"), "1": pk.Rowwise("tp")}, fully_shard="dp"
    )
    cluster.push({"build": build, "plan": plan})
    cluster.execute("model = pk.shard(build(), plan); stages = {f'stage{rank // 2}': torch.ones(2)}")
    assert cluster.specs("model") == plan.specs(build())
    assert cluster.specs("stages")["stage1"].bytes_per_rank().tolist() == [0, 0, 8, 8]
    with pytest.raises(pk.ParakitError, match="The ranks disagree"):
        cluster.specs("torch.ones(rank)")


def test_what_cannot_be_shipped_is_a_clear_error(cluster):
    with pytest.raises(pk.ParakitError, match=r"Cannot ship 'lock': .*_thread\.lock"):
        cluster.push({"fine": 1, "lock": threading.Lock()})
    with pytest.raises(pk.ParakitError, match="a Cluster stays in the notebook"):
        cluster.run(lambda: cluster)
    with pytest.raises(pk.RankError, match=r"Cannot ship 'dist\.group\.WORLD'"):
        cluster.pull("dist.group.WORLD")
    with pytest.raises(pk.RankError, match="NameError: name 'absent' is not defined"):
        cluster.pull("absent")
    cluster.execute("import sys, types; module = sys.modules['only_here'] = types.ModuleType('only_here')")
    with pytest.raises(pk.ParakitError, match=r"Cannot unpack 'module'.*only_here"):
        cluster.pull("module")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.execute(print), "use run"),
        (lambda c: c.run("x = 1"), "use execute"),
        (lambda c: c.push({"not a name": 1}), "variable names"),
        (lambda c: c.pull(torch.ones(1)), "in a string"),
        (lambda c: c.pull("rank", ranks=[-1]), "choose from 0 to 3"),
        (lambda c: c.pull("rank", ranks="0"), "choose from 0 to 3"),
        (lambda c: c.restart(0), "at least 1"),
        (lambda c: c.restart(16384), "too many"),
        (lambda c: pk.Cluster(2.5), "whole number"),
        (lambda c: pk.Cluster(2, device="gpu"), "'auto', 'cpu' or 'cuda'"),
        (lambda c: pk.Cluster(torch.cuda.device_count() + 1, device="cuda"), "NCCL needs one for each rank"),
    ],
)
def test_bad_input_costs_no_ranks(cluster, call, message):
    cluster.push({"kept": 1})
    with pytest.raises(pk.ParakitError, match=message):
        call(cluster)
    assert cluster.pull("kept") == [1] * 4


@pytest.mark.parametrize(
    ("options", "gpus", "expected"),
    [
        ({}, 4, ("cuda:3", "nccl")),
        ({}, 2, ("cpu", "gloo")),
        ({"device": "cpu"}, 8, ("cpu", "gloo")),
        ({"share_gpu": True}, 2, ("cuda:1", "gloo")),
        ({"share_gpu": True}, 4, ("cuda:3", "nccl")),
    ],
)
def test_the_choice_of_device(options, gpus, expected):
    assert choose(Settings(4, **options), 3, 4, gpus) == expected


def test_too_few_gpus_is_an_error_with_the_way_out():
    with pytest.raises(pk.ParakitError, match="Start 2 ranks, or pass share_gpu=True"):
        choose(Settings(4, device="cuda"), 0, 4, 2)


def test_restart_gives_fresh_ranks_in_the_current_surroundings(cluster, monkeypatch, tmp_path):
    old = processes(cluster)
    cluster.push({"stale": 1})
    monkeypatch.setenv("SOME_SETTING", "new")
    monkeypatch.chdir(tmp_path)
    cluster.restart(3)
    assert all(map(is_gone, old))
    assert repr(cluster) == "<Cluster: 3 ranks on CPU, gloo>"
    assert cluster.pull("'stale' in dir(), rank, world_size") == [(False, rank, 3) for rank in range(3)]
    assert cluster.run(lambda: (os.getcwd(), os.environ["SOME_SETTING"])) == [(str(tmp_path), "new")] * 3
    draws = cluster.pull(
        "torch.rand(1).item(), __import__('numpy').random.rand(), __import__('random').random()"
    )
    assert all(len(set(column)) == 3 for column in zip(*draws, strict=True))


def test_only_loopback_is_listened_on(cluster):
    cluster.execute("dist.barrier(); dist.barrier(dist.new_group(backend='gloo'))")
    ranks = processes(cluster)
    addresses = [
        connection.laddr.ip
        for process in (*ranks, ranks[0].parent())
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(addresses) >= 4
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


@pytest.mark.slow
def test_closing_lets_a_background_save_and_open_files_finish(tmp_path):
    with pk.Cluster(2, device="cpu") as cluster:
        ranks = processes(cluster)
        cluster.push({"folder": tmp_path})
        cluster.execute("""
            logs = [open(folder / f"log{rank}", "w")]; logs[0].write("kept")
            saving = pk.save_async(folder / "saved", {"x": torch.arange(1_000_000)})
        """)
    assert all(map(is_gone, ranks))
    assert (tmp_path / "log1").read_text() == "kept"
    assert torch.equal(pk.load(tmp_path / "saved")["x"], torch.arange(1_000_000))
    assert repr(cluster) == "<Cluster: closed>"
    with pytest.raises(pk.ParakitError, match="is closed"):
        cluster.restart()


@pytest.mark.slow
def test_two_clusters_coexist_and_a_forgotten_one_ends():
    first = pk.Cluster(2, device="cpu")
    with pk.Cluster(3, device="cpu") as second:
        for each in (first, second):
            each.execute("x = torch.ones(1); dist.all_reduce(x)", wait=False)
        first.wait(), second.wait()
        assert (first.pull("x.item()"), second.pull("x.item()")) == ([2, 2], [3, 3, 3])
        forgotten = processes(first)
        del first
        gc.collect()
        wait_until(lambda: all(map(is_gone, forgotten)))
        assert second.pull("rank") == [0, 1, 2]

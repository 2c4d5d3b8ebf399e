"""Ranks agree among themselves, and the referee steps in when they cannot."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parakit as pk
from parakit.cluster.controller.hub import on_hub
from parakit.cluster.protocol.collectives import Signature
from parakit.cluster.rank.collectives.ballots import rounds_of
from tests.cluster.kernel import PATIENCE, wait_until

NEIGHBOURS = """
import gc
from parakit.cluster.rank.collectives import neighbours
(mine,) = [each for each in gc.get_objects() if type(each) is neighbours.Neighbours]
"""


def agreed(signatures):
    """The ranks that end all their rounds, when each sends whatever it may."""
    members = tuple(range(len(signatures)))
    rounds = [rounds_of(signature, members, rank) for rank, signature in enumerate(signatures)]
    going = {rank for rank in members if rounds[rank] is not None}
    for step in range(max((len(rounds[rank]) for rank in going), default=0)):
        sent = {
            (rank, to): digest
            for rank in going
            for each in rounds[rank][step : step + 1]
            for to, digest in each.sent.items()
        }
        going = {
            rank
            for rank in going
            if all(
                sent.get((other, rank)) == digest
                for each in rounds[rank][step : step + 1]
                for other, digest in each.expected.items()
            )
        }
    return going


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 100])
def test_equal_calls_are_agreed_on(size):
    assert agreed([Signature("all_reduce", "float32[2]")] * size) == set(range(size))


@settings(max_examples=40)
@given(st.integers(2, 100), st.data())
def test_one_differing_call_stops_every_member(size, data):
    signatures = [Signature("all_reduce", "float32[2]")] * size
    signatures[data.draw(st.integers(0, size - 1))] = Signature("all_reduce", "float32[3]")
    assert agreed(signatures) == set()


@settings(max_examples=40)
@given(st.integers(2, 20), st.booleans(), st.data())
def test_an_exchange_is_agreed_on_only_if_every_pair_fits(size, is_wrong, data):
    sizes = torch.arange(size * size).view(size, size)
    expected = sizes.T.contiguous()
    expected.view(-1)[data.draw(st.integers(0, size * size - 1))] += is_wrong
    signatures = [
        Signature("all_to_all", "", 0, tuple(sizes[rank].tolist()), tuple(expected[rank].tolist()))
        for rank in range(size)
    ]
    assert agreed(signatures) == (set() if is_wrong else set(range(size)))


def test_collectives_go_on_while_the_notebook_does_not_answer(cluster, tmp_path):
    cluster.push({"folder": tmp_path})
    cluster.execute(
        """
        import time
        def talk():
            x = torch.ones(1)
            dist.all_reduce(x)
            sending = dist.isend(x, (rank + 1) % 4)
            dist.recv(torch.ones(1), (rank - 1) % 4)
            sending.wait()
            dist.all_to_all_single(torch.ones(4), torch.ones(4))
        talk()
        dist.barrier()
        (folder / f"connected {rank}").touch()
        while not (folder / "frozen").exists(): time.sleep(0.01)
        for _ in range(20): talk()
        (folder / f"done {rank}").touch()
        """,
        wait=False,
    )
    wait_until(lambda: len(list(tmp_path.glob("connected*"))) == 4)
    thaw = threading.Event()

    async def freeze():
        (tmp_path / "frozen").touch()
        thaw.wait(2 * PATIENCE)

    on_hub(freeze())
    try:
        wait_until(lambda: len(list(tmp_path.glob("done*"))) == 4)
    finally:
        thaw.set()
    cluster.wait()
    assert len(cluster.collectives().events) == 4 * (21 * 4 + 1)


@pytest.mark.parametrize("lost", [0.3, 1])
def test_lost_votes_only_cost_time(cluster, lost):
    cluster.execute(NEIGHBOURS)
    cluster.execute(f"""
        import random
        from unittest.mock import patch
        send, totals = mine.send, [torch.ones(1) * step for step in range(30)]
        with patch.object(mine, "send", lambda *vote: random.random() < {lost} or send(*vote)):
            works = [dist.all_reduce(x, async_op=step % 3 > 0) for step, x in enumerate(totals)]
            for work in filter(None, works):
                work.wait()
    """)
    assert cluster.pull("torch.cat(totals).tolist()") == [list(range(0, 120, 4))] * 4


def test_a_waiting_rank_sleeps(cluster):
    cluster.execute("""
        import time
        dist.barrier()
        began, used = time.monotonic(), time.process_time()
        time.sleep(rank == 0)
        dist.barrier()
        share = (time.process_time() - used) / (time.monotonic() - began)
    """)
    assert max(cluster.pull("share")) < 0.25


def test_a_cut_between_hosts_that_both_reach_the_notebook_is_named(cluster):
    cluster.execute(NEIGHBOURS)
    cluster.execute("""
        import time
        from parakit.cluster.rank.collectives.meetings import Meetings
        (meetings,) = [each for each in gc.get_objects() if type(each) is Meetings]
        neighbours.BEAT_SECONDS = 0.05
        mine._watched = {0: [2], 2: [0]}.get(rank, [])  # as if ranks 2 and 3 were on another host
        dist.barrier()
    """)
    with pytest.raises(pk.RankError, match="Ranks 0 and 2 both reach the notebook, but no longer") as caught:
        cluster.execute("mine.send = lambda *_: None; time.sleep(999)")
    assert caught.value.needs_restart


def test_a_destroyed_group_leaves_no_connection(cluster):
    cluster.execute("""
        import psutil
        from parakit.cluster.rank.collectives import carrier
        def use_a_group():
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group)
            dist.destroy_process_group(group)
        linger, carrier._LINGER_SECONDS = carrier._LINGER_SECONDS, 0.01
        before = psutil.Process().num_fds()
        for _ in range(5): use_a_group()
        carrier._LINGER_SECONDS = linger
    """)
    wait_until(
        lambda: max(cluster.pull("__import__('gc').collect() * 0 + psutil.Process().num_fds() - before")) < 5
    )


UNRESETTABLE = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
"""


def test_a_cluster_that_refuses_to_train_still_saves_a_sound_state(cluster, tmp_path):
    cluster.execute(UNRESETTABLE)
    with pytest.raises(pk.RankError, match=r"pk\.save still works") as caught:
        cluster.execute("model(torch.ones(3))")
    assert caught.value.needs_restart
    with pytest.raises(pk.RankError, match="refused until"):
        cluster.execute("dist.barrier()")
    cluster.execute(f"pk.save({str(tmp_path)!r}, {{'weight': model.module.weight}})")
    torch.manual_seed(0)
    assert torch.equal(pk.load(tmp_path)["weight"], torch.nn.Linear(2, 1).weight)


def test_a_half_applied_step_is_not_saved(cluster, tmp_path):
    cluster.execute(UNRESETTABLE)
    with pytest.raises(pk.RankError, match="Some ranks stepped and others did not"):
        cluster.execute("rank and optimizer.step(); dist.all_reduce(torch.ones(1 + rank))")
    with pytest.raises(pk.RankError, match="refused until"):
        cluster.execute(f"pk.save({str(tmp_path / 'ckpt')!r}, {{'model': model}})")
    assert not (tmp_path / "ckpt").exists()

"""Collectives on the user's threads and futures."""

import pytest

import parakit as pk
from tests.cluster.test_faults import assert_communicates

ADD = """
import threading
from concurrent.futures import ThreadPoolExecutor
pool, late = ThreadPoolExecutor(1), threading.Event()
def add(value, fails=False, slow=False):
    x = torch.ones(1) * value
    assert not fails
    slow and late.wait()
    dist.all_reduce(x)
    return x.item()
pool.submit(int).result();
"""


@pytest.fixture
def threads(cluster):
    cluster.execute(ADD)
    yield cluster
    cluster.execute("late.set(); pool.shutdown()")


@pytest.mark.parametrize("slow", [False, True], ids=["waiting", "not there yet"])
def test_a_failed_cells_thread_never_pairs_with_a_later_cell(threads, slow):
    with pytest.raises(pk.RankError, match="rank 0 raised AssertionError"):
        threads.execute(f"stale = pool.submit(add, 1, rank == 0, {slow}); rank or stale.result()")
    threads.execute("late.set(); rank and stale.exception(); total = add(1000)")
    assert threads.pull("total") == [4000] * 4
    assert all("has failed" in each for each in threads.pull("str(stale.exception())", ranks=[1, 2, 3]))
    threads.execute("total = pool.submit(add, 10).result()")
    assert threads.pull("total") == [40] * 4


def test_a_thread_that_a_failed_cell_started_on_some_ranks_is_cancelled(threads):
    with pytest.raises(pk.RankError, match="rank 0 raised"):
        threads.execute(
            "1 / rank; thread = threading.Thread(target=add, args=(1, False, True)); thread.start()"
        )
    threads.execute("late.set(); total = thread.join() or add(1000) if rank else add(1000)")
    assert threads.pull("total") == [4000] * 4


def test_a_thread_that_waits_for_the_cells_call_does_not_stop_the_cell(threads):
    threads.execute("""
        import time
        x = torch.ones(1) * rank
        if rank == 0:
            waiting = pool.submit(dist.irecv(x, 1).wait)
            time.sleep(0.5)
            dist.send(torch.ones(1) * 7, 1)
            waiting.result()
        elif rank == 1:
            dist.recv(x, 0)
            dist.send(x + 1, 0)
    """)
    assert threads.pull("x.item()") == [8, 7, 2, 3]


@pytest.mark.parametrize(
    "wait", ["future.wait()", "future.then(lambda f: f.value()).wait()", "torch.futures.wait_all([future])"]
)
def test_a_cycle_of_futures_is_a_deadlock(cluster, wait):
    with pytest.raises(pk.RankError, match="ranks 0–3 wait for each other"):
        cluster.execute(f"future = dist.irecv(torch.ones(1), rank ^ 1).get_future(); {wait}")
    assert_communicates(cluster)


def test_a_fork_of_a_rank_can_step_an_optimizer(cluster):
    cluster.execute("""
        import multiprocessing
        dist.barrier()
        weight = torch.ones(1).share_memory_()
        weight.grad = torch.ones(1)
        child = multiprocessing.get_context("fork").Process(target=torch.optim.SGD([weight], lr=3).step)
        child.start(); child.join(100)
    """)
    assert cluster.pull("weight.item()") == [-2] * 4


def test_threads_talk_between_cells_and_through_a_fault(cluster):
    cluster.execute("""
        import threading
        own, go, total = dist.new_group(backend="gloo"), threading.Event(), torch.ones(1)
        def talk():
            if rank == 0:
                go.wait()
            dist.all_reduce(total, group=own)
        thread = threading.Thread(target=talk)
        thread.start()
    """)
    with pytest.raises(pk.RankError, match="rank 1 raised"):
        cluster.execute("1 / (rank - 1); dist.barrier()")
    cluster.execute("go.set(); thread.join()")
    assert cluster.pull("total.item()") == [4] * 4


def test_a_thread_with_no_partner_is_freed(cluster):
    cluster.restart()
    with pytest.raises(pk.RankError, match="rank 0 raised ParakitError: Deadlock"):
        cluster.execute("""
            from concurrent.futures import ThreadPoolExecutor
            if rank == 0:
                with ThreadPoolExecutor() as pool:
                    pool.submit(dist.barrier).result()
        """)

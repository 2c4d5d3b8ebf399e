"""Threads change how fast a save or load is, and nothing else."""

import threading

import pytest
import torch

import parakit as pk
from parakit.checkpoint.io import checksums, fetching, workers
from parakit.checkpoint.stores.threads import map_in_threads
from tests.checkpoint.foreign.support import assert_same, noise
from tests.checkpoint.helpers import data_files, flip, raises

STATE = {
    "rows": noise(1201, 1000),
    "columns": noise(700, 901).T,
    "cube": noise(30, 70, 333).to(torch.bfloat16)[:, ::2],
    "empty": noise(0, 3),
    "scalar": torch.tensor(3),
}


@pytest.fixture
def cores(monkeypatch):
    """Sets the number of cores, and returns the threads that are started from then on."""
    started, start = [], threading.Thread.start
    monkeypatch.setattr(checksums, "SEGMENT_BYTES", 700_001)
    monkeypatch.setattr(fetching, "STRIPE_BYTES", 1 << 20)
    monkeypatch.setattr(workers, "_quota", lambda: 64)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))

    def use(count):
        monkeypatch.setattr(workers, "usable_cores", lambda: set(range(count)))
        started.clear()
        return started

    return use


def test_four_threads_write_the_bytes_that_one_writes(cores, tmp_path, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "a" * 2 * size)
    for count in (1, 4):
        started = cores(count)
        pk.save(tmp_path / str(count), STATE, fsync=False)
        assert len(started) == count - 1
    assert data_files(tmp_path / "1")[0].read_bytes() == data_files(tmp_path / "4")[0].read_bytes()


@pytest.mark.parametrize("count", [1, 4])
def test_a_load_has_a_thread_a_core(cores, tmp_path, count):
    pk.save(tmp_path, STATE, fsync=False)
    started, state = cores(count), {name: torch.zeros_like(tensor) for name, tensor in STATE.items()}
    assert_same(pk.load(tmp_path, state), STATE)
    assert len(started) == count - 1


def test_damage_that_a_thread_meets_is_raised(cores, tmp_path):
    pk.save(tmp_path, STATE, fsync=False)
    flip(data_files(tmp_path)[0], 6_000_000)
    started = cores(4)
    with raises("'columns' fails its checksum"):
        pk.load(tmp_path)
    assert not any(thread.is_alive() for thread in started)


def test_ranks_that_share_cores_divide_them(cores):
    cores(12)
    assert [workers.thread_count(ranks) for ranks in (1, 4, 16)] == [workers.MOST_THREADS, 3, 1]


def test_after_a_failure_no_more_items_are_begun_and_the_first_error_is_raised():
    together, begun = threading.Barrier(3), []

    def work(item):
        begun.append(item)
        together.wait(60)
        raise KeyError(item)

    with pytest.raises(KeyError, match="0"):
        map_in_threads(work, range(100), 3)
    assert sorted(begun) == [0, 1, 2]

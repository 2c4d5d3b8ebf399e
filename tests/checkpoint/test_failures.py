"""Full disks, failing and dying ranks, and saves in the background."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.checkpoint import saving
from parakit.checkpoint.agreement import store_peers
from parakit.checkpoint.formats.native.data_file import FileWriter
from parakit.checkpoint.stores.local import LocalWriter
from tests import soak_kills
from tests.checkpoint.helpers import assert_same, make_model, raises, snapshot, train


def rows(value):
    return {"w": pk.distribute(torch.full((64, 1024), value), pk.Layout(pk.Mesh(dp=2), "dp")), "value": value}


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def survive_faults(path):
    class Broken:
        def state_dict(self):
            return {"x": 1 / (1 - dist.get_rank())}

        def load_state_dict(self, state):
            raise KeyError("no")

    rank = dist.get_rank()
    pk.save(path, rows(1.0))
    before = snapshot(path)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for save in (pk.save, lambda *call, **options: pk.save_async(*call, **options).result()):
        for victim in (0, 1):
            # The kernel itself cuts a write short and refuses the next, as it does when the disk is full.
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]) if rank == victim else limits)
            with raises(
                f"On rank {victim}: Cannot write .*rank0000{victim}.*too large(.|\n)*Nothing was saved"
            ):
                save(path, rows(2.0), overwrite=True)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        for call, number, victim in (
            ("fsync", errno.ENOSPC, 1),
            ("open", errno.EROFS, 1),
            ("replace", errno.EACCES, 0),
        ):
            with pytest.MonkeyPatch.context() as patch:
                if rank == victim:
                    patch.setattr(os, call, failing(number))
                with raises(os.strerror(number)):
                    save(path, rows(2.0), overwrite=True)
        with raises("On rank 1: ZeroDivisionError"):
            save(path, {"broken": Broken()}, overwrite=True)
        with raises("a file is in the way"):
            save(path / "parakit.json" / "inner", rows(2.0))
        assert snapshot(path) == before
    with raises("rank 0 asked for save of .* rank 1 for save_async of"):
        (pk.save, pk.save_async)[rank](path, rows(2.0), overwrite=True)

    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:  # As if it wrote to a disk of its own.
            finish = LocalWriter.finish
            own = (file for file in path.glob("rank00001*") if file.name not in before)
            patch.setattr(LocalWriter, "finish", lambda writer: (finish(writer), next(own).unlink()))
        with raises("same shared folder"):
            pk.save(path, rows(2.0), overwrite=True)
    assert snapshot(path) == before
    assert pk.load(path, rows(0.0))["value"] == 1


def test_a_fault_on_one_rank_is_raised_on_all_and_loses_nothing(run_ranks, tmp_path):
    run_ranks(2, survive_faults, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path, seed):
    assert soak_kills.kill_a_save(tmp_path, seed) in ("old", "new")


def save_behind_training(folder):
    model = torch.distributed.fsdp.fully_shard(make_model())
    optimizer, manager = torch.optim.Adam(model.parameters()), pk.CheckpointManager(folder, keep=None)
    expected, futures = [], []
    for step in range(8):
        train(model, optimizer)
        expected.append(model[1].weight.full_tensor())
        futures.append(manager.save_async(step, {"model": model, "optim": optimizer}, fsync=False))
        for _ in range(10):
            dist.all_reduce(torch.ones(1))
    assert [future.result() for future in futures] == [None] * 8
    for step, weight in enumerate(expected):
        saved = pk.load(manager.path_of(step))
        assert_same(saved["model"]["1.weight"], weight)
        assert saved["optim"]["state"]["1.weight"]["step"] == step + 1

    # A slow rank is waited for, and a silent one is not.
    store_peers.SILENCE_SECONDS = 3
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            finish = LocalWriter.finish
            patch.setattr(LocalWriter, "finish", lambda writer: (time.sleep(4), finish(writer)))
        manager.save_async(8, rows(8.0)).result()
    store_peers.SILENCE_SECONDS = 0.5
    if dist.get_rank() == 1:
        saving.start_save = lambda *call: None
        manager.save_async(9, rows(9.0))
    else:
        with raises("On rank 1: It gave no sign of life"):
            manager.save_async(9, rows(9.0)).result()
    assert manager.load(rows(0.0)) == 8


def test_background_saves_never_block_trainings_collectives(run_ranks, tmp_path):
    run_ranks(2, save_behind_training, tmp_path)


def test_a_background_save_has_the_values_of_its_call(tmp_path, held_writes):
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    state = {
        "model": model,
        "optim": optimizer,
        "log": [1],
        "array": torch.ones(2).numpy(),
        "raw": bytearray(1),
    }
    state["own"] = pk.PerRank(torch.ones(2))
    held_writes.set()
    pk.save(tmp_path / "expected", state, fsync=False)
    held_writes.clear()
    future = pk.save_async(tmp_path / "behind", state, fsync=False)
    train(model, optimizer)
    state["log"][0] = state["array"][0] = state["raw"][0] = state["own"].value[0] = 9
    assert not future.done()
    held_writes.set()
    found, expected = pk.load(tmp_path / "behind"), pk.load(tmp_path / "expected")
    assert_same(found.pop("own").value, expected.pop("own").value)
    assert_same(found, expected)


def test_a_background_failure_is_logged_even_if_nobody_asks(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    assert isinstance(pk.save_async(tmp_path, {"w": torch.ones(1)}).exception(), pk.CheckpointError)
    assert "No space left" in caplog.text


@pytest.fixture
def held_writes(monkeypatch):
    """Background saves write nothing until this event is set."""
    released, write = threading.Event(), FileWriter.write
    monkeypatch.setattr(FileWriter, "write", lambda *call: released.wait(60) and write(*call))
    yield released
    released.set()


def test_threads_that_save_at_once_do_not_share_a_buffer(tmp_path, held_writes):
    held_writes.set()
    pk.save_async(tmp_path / "first", {"w": torch.ones(99)}).result()
    held_writes.clear()
    both_have_begun, futures = threading.Barrier(2), []

    class Meeting:
        def state_dict(self):
            both_have_begun.wait(60)
            return {}

        load_state_dict = print

    def save(value):
        futures.append(pk.save_async(tmp_path / str(value), {"m": Meeting(), "w": torch.full((9,), value)}))

    threads = [threading.Thread(target=save, args=(value,)) for value in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    held_writes.set()
    assert [future.result(60) for future in futures] == [None, None]
    assert [pk.load(tmp_path / str(value))["w"].tolist() for value in (1, 2)] == [[1] * 9, [2] * 9]


def test_opening_waits_for_an_overwrite_in_flight(tmp_path, held_writes):
    held_writes.set()
    pk.save(tmp_path, {"step": 1}, fsync=False)
    held_writes.clear()
    pk.save_async(tmp_path, {"step": 2}, overwrite=True, fsync=False)
    threading.Timer(0.2, held_writes.set).start()
    assert pk.open_checkpoint(tmp_path).values == {"step": 2}


LAST_SAVES = """
import asyncio, atexit, multiprocessing, os, sys, time, torch, parakit as pk
from fsspec.implementations.local import LocalFileSystem

def like_s3(*call, pipe_file=LocalFileSystem.pipe_file, **options):
    time.sleep(0.5)
    asyncio.run(asyncio.to_thread(pipe_file, *call, **options))  # as its client looks up a host

LocalFileSystem.pipe_file = like_s3
os.chdir(sys.argv[1])
pk.save("early", {"step": 1})
os.fsync = lambda descriptor: time.sleep(0.1)
pk.save_async("local", {"w": torch.ones(2)})
worker = multiprocessing.get_context("fork").Process(target=pk.load, args=("early",), daemon=True)
worker.start()
worker.join(30)
assert worker.exitcode == 0, "a forked process waits for its parent's save"
pk.save_async(f"local://{sys.argv[1]}/remote", {"w": torch.ones(2)})
if sys.version_info < (3, 12):  # Later ones refuse to start the thread.
    atexit.register(pk.save_async, "late", {"w": torch.ones(2)})
"""


@pytest.mark.slow
def test_the_program_waits_for_its_last_save_and_a_forked_one_does_not(tmp_path):
    subprocess.run([sys.executable, "-c", LAST_SAVES, tmp_path], check=True, timeout=200)
    for name in ["local", "remote"] + ["late"] * (sys.version_info < (3, 12)):
        assert pk.load(tmp_path / name)["w"].tolist() == [1, 1]

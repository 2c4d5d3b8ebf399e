"""A load beside another process that overwrites or prunes, and a save that is interrupted."""

import itertools
import os
import shutil
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.checkpoint import manager as managing
from parakit.checkpoint import saving
from parakit.checkpoint.formats.native import data_file, folder
from parakit.checkpoint.stores import local
from parakit.checkpoint.stores.storage import DamageError
from tests.checkpoint.helpers import raises, snapshot
from tests.ranks import run_ranks


def state_at(step):
    return {"a": torch.full((4,), float(step)), "b": torch.full((2,), float(step)), "step": step}


def steps_in(state):
    return {*state["a"].tolist(), *state["b"].tolist(), state["step"]}


def at_every_moment(work, event, modules):
    """Runs `work` again and again, with `event` at the next call in these modules. Yields each outcome."""
    files = {module.__file__ for module in modules}
    for moment in itertools.count():
        calls = itertools.count()

        def trace(frame, kind, argument, calls=calls, moment=moment):
            is_finaliser = frame.f_code.co_name == "close"
            if frame.f_code.co_filename in files and not is_finaliser and next(calls) == moment:
                event()

        yield lambda trace=trace: traced(trace, work)
        if next(calls) <= moment:
            assert moment > 10
            return


def traced(trace, work):
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return work()
    finally:
        sys.settrace(previous)


def test_a_load_gets_the_old_checkpoint_or_the_new_whenever_it_is_overwritten(tmp_path):
    def save(step):
        pk.save(tmp_path, state_at(step), overwrite=True, fsync=False)

    found = []
    for load in at_every_moment(lambda: pk.load(tmp_path, state_at(0)), lambda: save(2), [local]):
        save(1)
        found.append(tuple(steps_in(load())))
    assert set(found) == {(1,), (2,)}


def test_a_manager_gets_a_step_whenever_the_latest_is_pruned(tmp_path, recwarn):
    writer, steps, state = pk.CheckpointManager(tmp_path, keep=1), itertools.count(1), state_at(0)

    def save():
        writer.save(step := next(steps), state_at(step), fsync=False)

    save()
    for load in at_every_moment(lambda: pk.CheckpointManager(tmp_path).load(state), save, [local]):
        assert {load()} == steps_in(state) != {0}
    assert not recwarn


def test_a_checkpoint_that_is_deleted_under_a_load_is_whole_or_changes_nothing(tmp_path):
    messages, state = [], {}
    path = tmp_path / "ckpt"
    for load in at_every_moment(lambda: pk.load(path, state), lambda: shutil.rmtree(path), [local]):
        pk.save(path, state_at(1), overwrite=True, fsync=False)
        state.update(state_at(0))
        try:
            assert steps_in(load()) == {1}
        except pk.CheckpointError as error:
            assert (steps_in(state), isinstance(error, DamageError)) == ({0}, False)  # noqa: PT017
            messages.append(str(error))
    assert all("was replaced or deleted" in text or "no checkpoint" in text for text in messages)
    assert "was replaced or deleted" in messages[-1]


@pytest.mark.parametrize(
    "use", [lambda c: c.read("a"), lambda c: c.verify(), pk.load, lambda c: pk.load(c, state_at(0))]
)
def test_an_opened_checkpoint_that_is_overwritten_says_so(tmp_path, use):
    pk.save(tmp_path, state_at(1), fsync=False)
    opened = pk.open_checkpoint(tmp_path)
    pk.save(tmp_path, state_at(2), overwrite=True, fsync=False)
    with raises("was replaced or deleted by another process"):
        use(opened)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("is_overwrite", [False, True])
def test_an_interrupt_at_any_moment_of_a_save_leaves_no_stray_file(tmp_path, is_overwrite):
    path, found = tmp_path / "ckpt", set()
    modules = [local, folder, data_file, saving, managing]
    for save in at_every_moment(lambda: pk.save(path, state_at(2), True, False), interrupt, modules):
        shutil.rmtree(path, ignore_errors=True)
        if is_overwrite:
            pk.save(path, state_at(1), fsync=False)
        try:
            save()
        except KeyboardInterrupt:
            names = os.listdir(path) if path.exists() else []
            assert len(names) == 2 or not (names or is_overwrite), names
            found |= steps_in(pk.load(path)) if names else {None}
    assert found == {1 if is_overwrite else None, 2}


def interrupt_one_rank(path):
    """Rank 1 writes only after rank 0 has been interrupted, has cleared up and has left."""
    state = {"w": pk.distribute(torch.ones(4), pk.Layout(pk.Mesh(dp=2), "dp"), source=None)}
    pk.save(path, state)
    before, write = snapshot(path), data_file.FileWriter.write
    group = dist.new_group(timeout=timedelta(seconds=3))

    def slow_or_interrupted(*call):
        if dist.get_rank():
            dist.barrier()
        files = write(*call)
        return files if dist.get_rank() else interrupt()

    data_file.FileWriter.write = slow_or_interrupted
    with pytest.raises(pk.CheckpointError if dist.get_rank() else KeyboardInterrupt):
        pk.save(path, state, overwrite=True, group=group)
    if not dist.get_rank():
        dist.barrier()
    dist.barrier()
    return snapshot(path) == before


@pytest.mark.slow
def test_a_rank_that_writes_on_after_anothers_interrupt_takes_its_file_back(tmp_path):
    assert run_ranks(2, interrupt_one_rank, tmp_path) == [True, True]


@pytest.mark.parametrize("is_there", [False, True])
def test_an_interrupted_save_removes_its_folder_only_if_it_made_it(tmp_path, monkeypatch, is_there):
    path = tmp_path if is_there else tmp_path / "new"
    monkeypatch.setattr(data_file.FileWriter, "write", lambda *call: interrupt())
    with pytest.raises(KeyboardInterrupt):
        pk.save(path, state_at(1))
    assert path.exists() == is_there

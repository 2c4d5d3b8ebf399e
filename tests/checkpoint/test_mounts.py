"""Saving and loading on a mounted bucket and on NFS, against doubles that enforce their rules."""

import errno
import fcntl
import os
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.checkpoint.formats.native import folder
from parakit.checkpoint.stores import local
from tests.checkpoint import mounts
from tests.checkpoint.helpers import assert_same, data_files, raises
from tests.ranks import run_ranks


def state_at(step):
    return {"w": torch.arange(600_000.0).view(600, 1000).T + step, "step": step}


@pytest.fixture
def bucket(monkeypatch):
    return mounts.Bucket().install(monkeypatch)


@pytest.mark.parametrize("save", [pk.save, lambda *call, **options: pk.save_async(*call, **options).result()])
def test_a_bucket_takes_a_save_and_an_overwrite(bucket, tmp_path, save):
    for step in (1, 2):
        save(tmp_path, state_at(step), overwrite=True)
    assert_same(pk.load(tmp_path), state_at(2))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("name", ["native", "one.safetensors"])
def test_a_bucket_takes_a_conversion(bucket, tmp_path, name):
    pk.save(tmp_path / "in", {"w": state_at(1)["w"]})
    assert_same(pk.convert(tmp_path / "in", tmp_path / name).read("w"), state_at(1)["w"])
    assert sorted(os.listdir(tmp_path)) == sorted(["in", name])


@pytest.mark.parametrize("written", [0, 100])
def test_a_commit_that_is_cut_short_on_a_bucket_still_opens(bucket, tmp_path, written):
    manager = pk.CheckpointManager(tmp_path)
    manager.save(1, state_at(1))

    def cut_short(descriptor, buffers, offset):
        if not bucket._paths[descriptor].endswith("parakit.json"):
            return mounts.Bucket.pwritev(bucket, descriptor, buffers, offset)
        os.write(descriptor, buffers[0][:written])
        raise KeyboardInterrupt

    bucket.pwritev = cut_short
    with pytest.raises(KeyboardInterrupt):
        manager.save(1, state_at(2), overwrite=True)
    del bucket.pwritev
    pk.CheckpointManager(tmp_path).save(2, state_at(3))  # Its sweep must spare the temporary manifest.
    assert_same(pk.load(manager.path_of(1)), state_at(2))


def test_nfs_finds_a_checkpoint_that_it_has_looked_for_in_vain(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        host = mounts.Nfs().install(patch)
        assert pk.CheckpointManager(tmp_path / "run").load(state_at(0)) is None
    pk.CheckpointManager(tmp_path / "run").save(1, state_at(1), fsync=False)
    host.install(monkeypatch)
    assert not host.exists(tmp_path / "run")
    assert pk.CheckpointManager(tmp_path / "run").load(state_at(0)) == 1


def test_nfs_gives_the_new_checkpoint_when_open_files_go_stale(tmp_path, monkeypatch):
    pk.save(tmp_path, state_at(1), fsync=False)
    mounts.Nfs().install(monkeypatch)
    hold, later = local.LocalReader.hold, [state_at(2)]

    def overwrite_once_held(reader):
        hold(reader)
        while later:
            pk.save(tmp_path, later.pop(), overwrite=True, fsync=False)

    monkeypatch.setattr(local.LocalReader, "hold", overwrite_once_held)
    assert_same(pk.load(tmp_path, state_at(0)), state_at(2))


def test_jobs_on_two_nfs_hosts_take_turns_to_commit(tmp_path, monkeypatch):
    """Without a lock, the second would commit and delete the files that the first has just found whole."""
    pk.save(tmp_path, state_at(1), fsync=False)
    mounts.Nfs().install(monkeypatch)
    check, errors = folder._check_complete, []

    def second_job():
        with raises("no other job may save") as error:
            pk.save(tmp_path, state_at(3), overwrite=True, fsync=False)
        errors.append(error)

    second = threading.Thread(target=second_job)

    def check_slowly(storage, manifest):
        if threading.current_thread() is second:
            return check(storage, manifest)
        second.start()
        while second.is_alive() and len(data_files(tmp_path)) < 3:
            second.join(0.01)
        present = check(storage, manifest)
        second.join(0.5)
        return present

    monkeypatch.setattr(folder, "_check_complete", check_slowly)
    pk.save(tmp_path, state_at(2), overwrite=True, fsync=False)
    second.join(60)
    assert len(errors) == 1
    assert_same(pk.load(tmp_path), state_at(2))


def test_a_manifest_that_is_read_in_mid_copy_is_read_again(tmp_path, monkeypatch):
    pk.save(tmp_path, {"step": 1}, fsync=False)
    path, look = tmp_path / folder.MANIFEST, folder._interrupted_commit
    whole = path.read_bytes()
    path.write_bytes(whole[:40])
    monkeypatch.setattr(folder, "_interrupted_commit", lambda *call: path.write_bytes(whole) and look(*call))
    assert pk.load(tmp_path) == {"step": 1}


def test_every_user_may_open_the_lock(tmp_path):
    umask = os.umask(0o077)
    try:
        with local.LocalStorage(str(tmp_path)).locked("lock"):
            assert (tmp_path / "lock").stat().st_mode & 0o777 == 0o666
    finally:
        os.umask(umask)
    assert not os.listdir(tmp_path)


class OtherUser(mounts.Mount):
    """Opens files that exist only in the given modes."""

    def __init__(self, *modes):
        self._modes = modes

    def open(self, path, flags, mode=0o777):
        if os.path.isfile(path) and not flags & os.O_EXCL and flags & os.O_ACCMODE not in self._modes:
            raise mounts.refusal(errno.EACCES)
        return os.open(path, flags, mode)


def test_a_lock_that_cannot_be_written_is_still_taken(tmp_path, monkeypatch):
    (tmp_path / "lock").touch()
    OtherUser(os.O_RDONLY).install(monkeypatch)
    with (
        local.LocalStorage(str(tmp_path)).locked("lock"),
        open(tmp_path / "lock") as other,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_lock_that_cannot_be_opened_stops_the_commit_and_stays(tmp_path, monkeypatch):
    (tmp_path / folder._LOCK).touch()
    OtherUser().install(monkeypatch)
    monkeypatch.setattr(local, "_LOCK_PAUSE", 0)
    with raises("this user cannot lock"):
        pk.save(tmp_path, {"w": torch.ones(2)}, fsync=False)
    assert os.listdir(tmp_path) == [folder._LOCK]


def test_an_interrupted_wait_leaves_the_lock_to_its_holder(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        if operation == fcntl.LOCK_EX:
            raise KeyboardInterrupt
        fcntl.flock(descriptor, operation)

    storage = local.LocalStorage(str(tmp_path))
    with storage.locked("lock"):
        monkeypatch.setattr(local, "fcntl", SimpleNamespace(**vars(fcntl) | {"flock": flock}))
        with pytest.raises(KeyboardInterrupt), storage.locked("lock"):
            pass
        assert os.listdir(tmp_path) == ["lock"]
    assert not os.listdir(tmp_path)


def run_on_mounts(root):
    found = {}
    for kind in (mounts.Bucket, mounts.Nfs):
        with pytest.MonkeyPatch.context() as patch:
            host, manager = kind().install(patch), pk.CheckpointManager(root / kind.__name__, keep=1)
            state = {"w": pk.distribute(torch.zeros(9, 4), pk.Layout(pk.Mesh(dp=2), "dp"), source=None)}
            for step in (1, 2):
                assert not host.path.exists(manager.path_of(step))  # As a script does, on every host.
                dist.barrier()
                state["w"].to_local().fill_(step + dist.get_rank())
                manager.save(step, state, fsync=False)
            whole = {"w": torch.zeros(9, 4)}
            found[kind.__name__] = manager.load(whole), whole["w"][:, 0].tolist(), manager.steps()
    return found


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return run_ranks(2, run_on_mounts, tmp_path_factory.mktemp("mounts"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Bucket", "Nfs"])
def test_two_ranks_keep_a_run(on_two_ranks, kind):
    assert [found[kind] for found in on_two_ranks] == [(2, [2] * 5 + [3] * 4, [2])] * 2

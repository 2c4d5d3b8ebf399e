import os
from pathlib import Path

import pytest
import torch

import parakit as pk
from tests.checkpoint.helpers import data_files, edit_manifest, flip, raises


def state_at(step):
    return {"weight": torch.full((4,), float(step)), "step": step}


def manager_with(root, steps, keep):
    manager = pk.CheckpointManager(root, keep=keep)
    for step in steps:
        manager.save(step, state_at(step), fsync=False)
    return manager


def test_it_keeps_the_newest_and_resumes_from_the_latest(tmp_path):
    manager = manager_with(tmp_path / "run", [], 2)
    assert (manager.load(state_at(0)), manager.latest_step()) == (None, None)
    for step in (9, 10, 10**9):
        manager.save_async(step, state_at(step), fsync=False)
    state = state_at(0)
    assert (manager.load(state), state["step"], manager.steps()) == (10**9, 10**9, [10, 10**9])
    assert (manager.load(state, step=10), state["step"]) == (10, 10)
    with raises(r"no step 9. Its steps are: \[10, "):
        manager.load(state, step=9)
    with raises("overwrite=True"):
        manager.save(10, state)
    manager.save(5, state_at(5), fsync=False)
    assert manager.steps() == [5, 10, 10**9]


def test_a_damaged_step_falls_back_and_never_pushes_a_good_one_out(tmp_path):
    manager = manager_with(tmp_path, [1, 5, 6], 3)
    flip(data_files(manager.path_of(6))[0], -1)
    flip(Path(manager.path_of(5), "parakit.json"), 90)
    manager, state = pk.CheckpointManager(tmp_path, keep=2), state_at(0)
    with pytest.warns(UserWarning, match="Step [56] is damaged") as warned:
        assert manager.load(state) == 1
    assert len(warned) == 2
    assert state["weight"].tolist() == [1] * 4
    manager.save(2, state_at(2), fsync=False)
    assert manager.steps() == [1, 2, 5, 6]
    manager.save(5, state_at(5), fsync=False)
    assert manager.steps() == [2, 5, 6]


def test_only_damage_falls_back(tmp_path):
    manager = manager_with(tmp_path, [1], None)
    manager.save(2, {"weight": torch.zeros(5), "step": 2}, fsync=False)
    with raises("does not fit"):
        manager.load(state_at(0))
    edit_manifest(manager.path_of(2), lambda content: None, version=2)
    with raises("Upgrade"):
        manager.load(state_at(0))
    for step in (1, 2):
        os.truncate(Path(manager.path_of(step), "parakit.json"), 10)
    with pytest.warns(UserWarning, match="Step 2"), raises("Every checkpoint .* is damaged"):
        manager.load(state_at(0))


def test_nothing_is_deleted_until_the_next_commit_and_then_only_ours(tmp_path):
    manager = manager_with(tmp_path, [1, 2, 3, 9], None)
    Path(manager.path_of(9), "parakit.json").unlink()
    Path(manager.path_of(1), "notes.txt").write_text("mine")
    stray = Path(manager.path_of(3), f"rank00000-{'a' * 16}.safetensors")
    stray.touch()
    (tmp_path / "logs").mkdir()
    before = set(tmp_path.rglob("*"))
    manager = pk.CheckpointManager(tmp_path, keep=2)
    assert manager.load(state_at(0)) == 3
    with raises("pickle"):
        manager.save(4, {"bad": object()})
    assert set(tmp_path.rglob("*")) == before
    manager.save(4, state_at(4), fsync=False)
    assert sorted(os.listdir(tmp_path)) == ["logs", "step-00000001", "step-00000003", "step-00000004"]
    assert os.listdir(manager.path_of(1)) == ["notes.txt"]
    assert not stray.exists()


def test_bad_arguments_are_explained(tmp_path):
    with raises("keep must be at least 1"):
        pk.CheckpointManager(tmp_path, keep=0)
    with raises(r"Call save\(step, state\)"):
        pk.CheckpointManager(tmp_path).save({"a": 1}, 3)


def test_checkpoints_that_it_cannot_resume_from_are_pointed_out(tmp_path, recwarn):
    (tmp_path / "logs").mkdir()
    (tmp_path / "step-00000007").mkdir()
    assert (pk.CheckpointManager(tmp_path).load(state_at(0)), len(recwarn)) == (None, 0)
    pk.save(tmp_path / "step-100", state_at(100), fsync=False)
    for root in (tmp_path, tmp_path / "step-100"):
        with pytest.warns(UserWarning, match="Nothing is loaded.*step-100 looks like a checkpoint"):
            assert pk.CheckpointManager(root).load(state_at(0)) is None


def test_saving_below_the_latest_step_is_pointed_out(tmp_path, caplog):
    manager = manager_with(tmp_path, [10, 20], 2)
    assert not caplog.text
    manager.save(1, state_at(1), fsync=False)
    assert "Step 1 is saved" in caplog.text
    assert "also holds step 20" in caplog.text


def test_a_linked_step_is_resumed_from_and_only_its_link_is_pruned(tmp_path):
    other = manager_with(tmp_path / "other", [1], 1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step-00000001").symlink_to(other.path_of(1))
    assert manager_with(tmp_path / "run", [], 1).load(state_at(0)) == 1
    manager_with(tmp_path / "run", [2], 1)
    assert os.listdir(tmp_path / "run") == ["step-00000002"]
    assert pk.load(other.path_of(1))["weight"].tolist() == [1] * 4


def test_a_url_in_a_path_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (pk.CheckpointManager, pk.open_checkpoint, lambda path: pk.save(path, state_at(1))):
        with raises("memory:/bucket/run looks like a URL"):
            call(Path("memory://bucket") / "run")
    assert not os.listdir()


def without_manifests(root, steps):
    manager_with(root, steps, None)
    for manifest in root.rglob("parakit.json"):
        manifest.unlink()
    return set(root.rglob("*.safetensors"))


def test_a_run_that_was_copied_without_its_manifests_is_pointed_out(tmp_path):
    without_manifests(tmp_path, [100, 200])
    with pytest.warns(
        UserWarning, match="Nothing is loaded.*no parakit.json in step-00000100, step-00000200"
    ):
        assert pk.CheckpointManager(tmp_path).load(state_at(0)) is None


@pytest.mark.parametrize("steps", [[100], [100, 200]])
def test_a_fresh_start_spares_such_a_run(tmp_path, caplog, steps):
    files = without_manifests(tmp_path, steps)
    manager_with(tmp_path, [1, 2, 3], 1)
    assert all(file.exists() for file in files)
    assert caplog.text.count("They are kept") == 1


@pytest.mark.parametrize("step", [100, 101])
def test_such_a_step_is_deleted_only_with_a_warning(tmp_path, caplog, step):
    (file,) = without_manifests(tmp_path, [100])
    manager_with(tmp_path, [step], 1)
    assert not file.exists()
    assert f"Deleting 1 data file in {file.parent} that had no parakit.json" in caplog.text


def test_resuming_below_a_step_without_its_manifest_is_pointed_out(tmp_path, caplog):
    without_manifests(tmp_path, [200])
    pk.save(tmp_path / "step-00000100", state_at(100), fsync=False)
    assert pk.CheckpointManager(tmp_path).load(state_at(0)) == 100
    assert "Resuming from step 100" in caplog.text
    assert "no parakit.json in step-00000200" in caplog.text

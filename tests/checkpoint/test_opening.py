import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

import parakit as pk
from tests.checkpoint.foreign.support import assert_same, noise

STATE = {"a": noise(4, 3), "b": noise(5, seed=1)}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def write(format, path):
    torch.save(STATE, source := path.parent / "source.pt")
    config = {"config": {}, "max_file_bytes": 1} if format == "huggingface" else {}
    pk.convert(source, path, format=format, fsync=False, **config)
    source.unlink()
    return path


@pytest.mark.parametrize(
    ("format", "manifest"),
    [
        ("parakit", "parakit.json"),
        ("dcp", ".metadata"),
        ("huggingface", "model.safetensors.index.json"),
        ("safetensors", None),
        ("torch", None),
    ],
)
def test_paths_as_people_give_them(tmp_path, monkeypatch, format, manifest):
    name = "mon modèle 模型 [1]"
    path = write(format, tmp_path / name)
    (tmp_path / "link").symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    given = [path, str(path), name, f"./{name}/", f"~/{name}", f"file://{path}", "link"]
    for each in given + ([path / manifest, f"~/{name}/{manifest}"] if manifest else []):
        assert pk.open_checkpoint(each).format == format
        assert_same(pk.load(each), STATE)
    plan = pk.plan_load(pk.open_checkpoint(path), pk.Layout(pk.Mesh(dp=2), "dp"))
    assert plan.bytes_per_rank().tolist() == [36, 32]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["dcp", "huggingface", "safetensors", "torch"])
def test_the_explorer_takes_the_path(tmp_path, format):
    assert pk.explore(write(format, tmp_path / "ckpt")).to_frame().index.tolist() == ["a", "b"]


def test_hub_cache_of_symlinks(tmp_path):
    folder, snapshot = write("huggingface", tmp_path / "files"), tmp_path / "cache/snapshots/abc"
    snapshot.mkdir(parents=True)
    (tmp_path / "cache/blobs").mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"cache/blobs/{number}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    for path in (snapshot, snapshot / "model.safetensors.index.json", snapshot / "config.json"):
        assert_same(pk.load(path), STATE)
    with pytest.raises(pk.CheckpointError, match=r"such as .*snapshots/abc"):
        pk.open_checkpoint(tmp_path / "cache")


def test_sharded_pytorch_bin_beside_other_pickles(tmp_path):
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(STATE, 1)}
    for name, file in files.items():
        torch.save({name: STATE[name]}, tmp_path / file)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(pk.load(tmp_path), STATE)


def test_the_index_decides_which_files_count(tmp_path):
    folder = write("huggingface", tmp_path / "hub")
    save_file({"a": noise(4, 3, seed=9)}, folder / "consolidated.safetensors")
    assert_same(pk.load(folder), STATE)
    with pytest.warns(UserWarning, match="consolidated"):
        pk.open_checkpoint(folder).verify()


def index(folder, **weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


@pytest.mark.parametrize(
    ("format", "spoil", "message"),
    [
        (
            "parakit",
            lambda f: (f / "parakit.json").unlink(),
            "unfinished.*no parakit.json.*earlier checkpoint",
        ),
        ("dcp", lambda f: (f / ".metadata").unlink(), "unfinished.*no .metadata.*hidden file"),
        ("dcp", lambda f: (f / ".metadata.tmp").touch(), r"unfinished.*\.metadata\.tmp"),
        ("dcp", lambda f: (f / ".metadata").write_bytes(LFS), "Git LFS pointer.*git lfs pull"),
        ("dcp", lambda f: next(f.glob("*.distcp")).write_bytes(LFS), "Git LFS pointer"),
        ("huggingface", lambda f: (f / SECOND).write_bytes(LFS), f"{SECOND} is a Git LFS pointer"),
        ("huggingface", lambda f: (f / SECOND).unlink(), f"{SECOND} is missing"),
        ("huggingface", lambda f: os.truncate(f / SECOND, (f / SECOND).stat().st_size - 1), "is truncated"),
        ("huggingface", lambda f: shutil.copy(f / FIRST, f / SECOND), "'a' is in both"),
        ("huggingface", lambda f: index(f, a=FIRST, b=FIRST), f"says that 'b' is in {FIRST}, but it is not"),
        ("huggingface", lambda f: index(f, a="../x.safetensors"), "outside that folder"),
        ("huggingface", lambda f: index(f, a=1), "no Hugging Face index"),
        (
            "huggingface",
            lambda f: [(f / n).unlink() for n in (FIRST, "model.safetensors.index.json")],
            "unfinished.*1 of 2",
        ),
        ("torch", lambda f: f.write_bytes(LFS), "Git LFS pointer"),
        ("torch", lambda f: f.write_bytes(b""), "is empty"),
        (
            "torch",
            lambda f: f.write_bytes(b"GGUF\3\0\0\0"),
            "unknown format: it is a GGUF file. parakit reads",
        ),
        ("torch", lambda f: f.write_bytes(b"<html>"), "a web page"),
        ("torch", lambda f: f.write_bytes(b"hello"), "it starts with b'hello'"),
        ("torch", lambda f: os.truncate(f, 700), "no whole zip"),
        ("torch", lambda f: f.rename(f.with_name("ckpt2")), "nothing is there. Did you mean .*ckpt2"),
        ("dcp", lambda f: [file.unlink() for file in list(f.iterdir())], "the folder is empty"),
    ],
)
def test_errors_say_what_was_found(tmp_path, format, spoil, message):
    spoil(write(format, tmp_path / "ckpt"))
    with pytest.raises(pk.CheckpointError, match=message):
        pk.load(tmp_path / "ckpt")


def test_folder_of_steps_points_to_the_newest_whole_one(tmp_path):
    manager = pk.CheckpointManager(tmp_path / "run")
    for step in (9, 10, 11):
        manager.save(step, STATE)
    (tmp_path / "run/step-00000011/parakit.json").unlink()
    with pytest.raises(
        pk.CheckpointError, match=r"3 folders.*such as .*step-00000010, or .*CheckpointManager"
    ):
        pk.open_checkpoint(tmp_path / "run")
    (tmp_path / "trainer").mkdir()
    write("torch", tmp_path / "trainer/best.pt")
    for step in (500, 1000):
        write("dcp", tmp_path / f"trainer/checkpoint-{step}")
    with pytest.raises(pk.CheckpointError, match=r"such as .*checkpoint-1000\.$"):
        pk.open_checkpoint(tmp_path / "trainer")


def test_other_folders(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(pk.CheckpointError, match=r"no checkpoint of a known format, only notes\.txt"):
        pk.open_checkpoint(tmp_path)
    write("torch", tmp_path / "epoch1.pt")
    assert_same(pk.load(tmp_path), STATE)
    write("torch", tmp_path / "epoch2.pt")
    with pytest.raises(pk.CheckpointError, match="2 separate checkpoint files"):
        pk.open_checkpoint(tmp_path)
    write("torch", tmp_path / "common.pt")
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    with pytest.raises(pk.CheckpointError, match=r"Megatron-LM.*zarr"):
        pk.open_checkpoint(tmp_path)


def test_one_data_file_of_a_native_checkpoint_is_refused(tmp_path):
    file = next(write("parakit", tmp_path / "ckpt").glob("*.safetensors"))
    with pytest.raises(pk.CheckpointError, match="one data file of a parakit checkpoint"):
        pk.open_checkpoint(shutil.copy(file, tmp_path / "model.safetensors"))


@pytest.mark.parametrize("format", ["parakit", "dcp", "torch"])
def test_an_opened_checkpoint_shows_real_values_and_nothing_private(tmp_path, format):
    values = {"dtype": torch.float16, "sizes": [torch.Size([2, 3])], "log": [1]}
    pk.save(tmp_path / "ckpt", {"w": torch.eye(2), **values}, fsync=False)
    checkpoint = pickle.loads(pickle.dumps(pk.convert(tmp_path / "ckpt", tmp_path / "out", format=format)))
    assert checkpoint.values == values
    checkpoint.values["log"].append(2)
    assert pk.load(checkpoint)["log"] == [1]
    with pytest.raises(pk.ParakitError):
        checkpoint.read("w", box=pk.Box((1, 0), (2, 2)))
    public = "path format nbytes tensors ties values follows checksummed read verify chunks file_of to_frame"
    assert {name for name in dir(checkpoint) if not name.startswith("_")} == set(public.split())


def test_an_index_as_editors_leave_it(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "a.pt")
    pk.convert(tmp_path / "a.pt", tmp_path / "hub", format="huggingface", config={}, max_file_bytes=8)
    index = tmp_path / "hub/model.safetensors.index.json"
    text = index.read_text()
    index.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pk.load(tmp_path / "hub")["a"].tolist() == [1, 1]
    index.write_text(f"// mine\n{text}")
    with pytest.raises(pk.CheckpointError, match="is no Hugging Face index: JSON is malformed"):
        pk.open_checkpoint(tmp_path / "hub")

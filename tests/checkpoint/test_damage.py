import copy
import json
import os
import shutil
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parakit as pk
from parakit.checkpoint.formats.native.manifest import decode_manifest
from parakit.checkpoint.formats.safetensors.header import parse_header
from parakit.checkpoint.stores.storage import DamageError
from parakit.checkpoint.tree.limits import MAX_HEADER_BYTES, MAX_MANIFEST_BYTES
from tests.checkpoint.helpers import data_files, edit_manifest, flip, manifest_text, raises, snapshot
from tests.checkpoint.version_1 import FOLDER

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 2, 3, 7, 2**31, 2**63, 10**30, 0.5])
    | st.sampled_from(
        ["", "dp", "tp", "tensor", "dict", "tuple", "F32", "int8", "O", "../x", "model.0.weight"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["tensor", "dict", "set", "numpy", "per_rank", "dims"]), inner, max_size=1
        )
    ),
    max_leaves=4,
)


@pytest.fixture
def saved(tmp_path):
    pk.save(tmp_path, {"first": torch.ones(3000), "second": torch.arange(3000.0), "step": 7}, fsync=False)
    return tmp_path


def zeros():
    return {"first": torch.zeros(3000), "second": torch.zeros(3000), "step": 0}


def mutated(document, data):
    """A copy of a JSON document with one value, anywhere in it, replaced or removed."""
    document, places = copy.deepcopy(document), []
    pending = [document]
    while pending:
        node = pending.pop()
        keys = list(node) if isinstance(node, dict) else range(len(node))
        places += [(node, key) for key in keys]
        pending += [node[key] for key in keys if isinstance(node[key], dict | list)]
    node, key = places[data.draw(st.integers(0, 10**6)) * 7919 % len(places)]
    if data.draw(st.integers(0, 4)):
        node[key] = data.draw(JSON)
    else:
        del node[key]
    return document


def test_a_flipped_bit_names_the_tensor_and_the_file(saved):
    (file,) = data_files(saved)
    flip(file, -5000)
    named = f"{file.name} is damaged: 'second' fails its checksum"
    state = zeros()
    with raises(f"{named}(.|\n)*partly overwritten"):
        pk.load(saved, state)
    assert state["step"] == 0
    checkpoint = pk.open_checkpoint(saved)
    for use in (checkpoint.verify, lambda: checkpoint.read("second"), lambda: pk.load(saved)):
        with raises(named):
            use()
    with raises(named):
        checkpoint.read("second", box=pk.Box((1700,), (1,)))
    assert checkpoint.read("second", box=pk.Box((5,), (2,))).tolist() == [5, 6]


@pytest.mark.slow
def test_no_flipped_bit_anywhere_goes_unnoticed(tmp_path):
    pk.save(tmp_path, {"w": torch.ones(2), "step": 7}, fsync=False)
    for path in tmp_path.iterdir():
        for position in range(path.stat().st_size):
            flip(path, position, position % 8)
            with pytest.raises(DamageError, match=path.name):
                pk.load(tmp_path)
            flip(path, position, position % 8)


@pytest.mark.parametrize("fault", ["missing", "truncated", "empty", "grown", "swapped", "folder", "pipe"])
def test_a_wrong_file_is_found_before_anything_changes(saved, tmp_path_factory, fault):
    (file,) = data_files(saved)
    if fault == "swapped":
        other = tmp_path_factory.mktemp("other")
        pk.save(other, zeros(), fsync=False)
        shutil.copy(data_files(other)[0], file)
    elif fault in ("truncated", "empty", "grown"):
        os.truncate(file, {"truncated": file.stat().st_size - 1, "empty": 0, "grown": 10**5}[fault])
    else:
        file.unlink()
        {"missing": str, "folder": os.mkdir, "pipe": os.mkfifo}[fault](file)
    state = zeros()
    with raises(f"{file.name}(.|\n)*not changed"):
        pk.load(saved, state)
    assert not state["first"].any()
    with raises(file.name):
        pk.open_checkpoint(saved).verify()


def test_a_newer_version_is_refused_and_is_no_damage(saved):
    edit_manifest(saved, lambda content: content.clear(), version=2)
    with raises("parakit.json has format version 2.*Upgrade") as error:
        pk.open_checkpoint(saved)
    assert not isinstance(error.value, DamageError)


@pytest.mark.parametrize(
    "name", ["../a.safetensors", "/a.safetensors", "a/b.safetensors", "..", "a\\b.safetensors"]
)
def test_file_names_cannot_lead_outside_the_folder(saved, name):
    edit_manifest(saved, lambda content: content["files"][0].update(name=name))
    with raises("not the name of a data file inside its folder"):
        pk.open_checkpoint(saved)


def test_limits_are_applied_before_any_large_read_or_recursion(saved):
    manifest = saved / "parakit.json"
    edit_manifest(saved, lambda content: content["meshes"][0].update(axes=[["dp", 2**40]]))
    with raises("does not fit a world of 1"):
        pk.open_checkpoint(saved)
    manifest.write_bytes(b'{"format":"parakit","a":"\\"]]","b":' + b"[" * 10**6)
    with raises("nested beyond the limit"):
        pk.open_checkpoint(saved)
    os.truncate(manifest, MAX_MANIFEST_BYTES + 1)
    with raises("larger than the limit"):
        pk.open_checkpoint(saved)
    with raises("nested too deeply"):
        parse_header(bytes(8) + b'{"a":' + b"[" * 10**6, 10**7, "file")


def test_an_oversized_header_is_not_read(saved):
    (file,) = data_files(saved)
    file.write_bytes(struct.pack("<Q", MAX_HEADER_BYTES + 1))
    os.truncate(file, 2 * MAX_HEADER_BYTES)
    edit_manifest(saved, lambda content: content["files"][0].update(size=2 * MAX_HEADER_BYTES))
    with raises(f"{file.name}.*the limit is"):
        pk.load(saved)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = shutil.copytree(FOLDER, tmp_path_factory.mktemp("fuzz") / "sample")
    return folder, json.loads((folder / "parakit.json").read_text())["content"]


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("PARAKIT_FUZZ", 300)))
@given(data=st.data())
def test_any_manifest_loads_or_raises_our_error(sample, data):
    folder, content = sample
    (folder / "parakit.json").write_text(manifest_text(mutated(content, data)))
    with suppress(pk.CheckpointError):
        checkpoint = pk.open_checkpoint(folder)
        repr((checkpoint, checkpoint.values, checkpoint.follows))
        for name, spec in checkpoint.tensors.items():
            assert checkpoint.read(name).shape == spec.shape
        pk.load(checkpoint)


@settings(max_examples=100)
@given(data=st.data(), noise=st.binary(max_size=30))
def test_any_header_parses_soundly_or_raises_our_error(data, noise):
    whole = data_files(FOLDER)[1].read_bytes()
    size = struct.unpack("<Q", whole[:8])[0]
    text = json.dumps(mutated(json.loads(whole[8 : 8 + size]), data)).encode()
    cut, data_size = data.draw(st.integers(0, len(text))), len(whole) - 8 - size
    for candidate in (text, text[:cut] + noise + text[cut:]):
        with suppress(pk.CheckpointError):
            header = parse_header(bytes(8) + candidate, 8 + len(candidate) + data_size, "file")
            assert all(0 <= a <= b <= data_size for a, b in (e.data_offsets for e in header.entries.values()))
        with raises("parakit.json"):
            decode_manifest(candidate, "parakit.json")


def test_an_overwrite_must_be_asked_for_and_keeps_the_users_files(saved):
    (saved / "notes.txt").write_text("mine")
    before = snapshot(saved)
    with raises("overwrite=True"):
        pk.save(saved, zeros())
    assert snapshot(saved) == before
    pk.save(saved, zeros(), overwrite=True)
    assert set(snapshot(saved)) & set(before) == {"parakit.json", "notes.txt"}
    assert pk.load(saved)["step"] == 0


@pytest.mark.parametrize("name", ["thesis.tex", "model.safetensors", "parakit.json"])
def test_a_folder_that_is_no_checkpoint_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with raises(f"not a parakit checkpoint.*{name}"):
        pk.save(tmp_path, zeros(), overwrite=True)
    with raises("a file is in the way"):
        pk.save(tmp_path / name, zeros(), overwrite=True)
    assert snapshot(tmp_path) == {name: b"{}"}


def test_stray_files_are_reported_and_cleared_by_the_next_save(saved):
    stray = shutil.copy(data_files(saved)[0], saved / f"rank00000-{'0' * 16}.safetensors")
    with pytest.warns(UserWarning, match="stray"):
        assert pk.open_checkpoint(saved).verify().stray_files == (stray.name,)
    (saved / "parakit.json").unlink()
    pk.save(saved, zeros())
    assert len(data_files(saved)) == 1


def test_everything_is_on_disk_before_the_commit(saved, monkeypatch):
    events, replace, unlink = [], os.replace, os.unlink
    kinds = {saved.stat().st_ino: "folder"}
    monkeypatch.setattr(
        "parakit.checkpoint.stores.local._sync",
        lambda fd: events.append(kinds.get(os.fstat(fd).st_ino, "file")),
    )
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    monkeypatch.setattr(
        os, "unlink", lambda path: (events.extend(["delete"] * path.endswith(".safetensors")), unlink(path))
    )
    pk.save(saved, zeros(), overwrite=True)
    assert events == ["file", "file", "folder", "commit", "folder", "delete"]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_an_error_in_the_commit_never_deletes_what_the_manifest_names(saved, monkeypatch, is_swapped):
    replace, before = os.replace, snapshot(saved)

    def fail(*paths):
        if is_swapped:
            replace(*paths)
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "replace", fail)
    with raises("Input/output error"):
        pk.save(saved, zeros(), overwrite=True, fsync=False)
    assert pk.load(saved)["step"] == (0 if is_swapped else 7)
    assert is_swapped or snapshot(saved) == before

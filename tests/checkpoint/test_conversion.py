import collections
import itertools
import json
import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import parakit as pk
from parakit.checkpoint.formats.export import Export
from tests.checkpoint.foreign.support import assert_same, awkward_tensors, noise

FORMATS = ["parakit", "dcp", "huggingface", "safetensors", "torch"]


def convert(source, destination, format, **options):
    if format == "huggingface":
        options = {"config": {}, "max_file_bytes": 64, **options}
    return pk.convert(source, destination, format=format, fsync=False, **options)


def saved(path, state):
    pk.save(path, state, fsync=False)
    return path


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    optim = torch.optim.Adam(model.parameters())
    model(noise(2, 4)).sum().backward()
    optim.step()
    return {"model": model, "optim": optim, "step": 7}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FORMATS, repeat=2)))
def test_any_format_to_any_other(tmp_path, first, second):
    state = awkward_tensors()
    state["tied"] = state["matrix"]
    torch.save(state, tmp_path / "source.pt")
    layout = {"layout": pk.Layout(pk.Mesh(a=2, b=3), "a", "b")} if first in ("parakit", "dcp") else {}
    convert(tmp_path / "source.pt", tmp_path / "first", first, **layout)
    result = convert(tmp_path / "first", tmp_path / "second", second)
    assert result.format == second
    assert_same(pk.load(tmp_path / "second"), state)
    assert not result.verify().stray_files


def test_torch_reads_the_exported_file(tmp_path):
    tensors = awkward_tensors() | {"u16": noise(3, dtype=torch.uint16), "z": noise(2, dtype=torch.complex128)}
    values = {
        "betas": (0.9, 1e-8),
        "by_step": collections.Counter({25: 1}),
        "types": [torch.half, torch.Size([2])],
    }
    state = {
        "model": tensors,
        "also": tensors["matrix"],
        "big": 2**70,
        "text": "é",
        "pair": (noise(1), None),
        **values,
    }
    pk.convert(saved(tmp_path / "ckpt", state), tmp_path / "out.pt")
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
        assert_same(loaded, state)
        assert loaded["also"].data_ptr() == loaded["model"]["matrix"].data_ptr()
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_numpy_and_per_rank_values_go_there_and_back(tmp_path, format):
    arrays = [np.arange(6.0).reshape(2, 3), np.array(["ab", "c"]), np.array(3, np.uint8)]
    state = {"arrays": arrays, "rng": pk.PerRank(noise(3)), "pair": (noise(2), np.float32(2))}
    convert(saved(tmp_path / "ckpt", state), tmp_path / "out", format)
    convert(tmp_path / "out", tmp_path / "back", "parakit")
    loaded = pk.load(tmp_path / "back")
    assert [(a.dtype, a.tolist()) for a in loaded["arrays"]] == [(a.dtype, a.tolist()) for a in arrays]
    assert_same([*loaded["rng"].values(), loaded["pair"]], [noise(3), state["pair"]])
    assert pk.diff(tmp_path / "ckpt", tmp_path / "out").same


def test_reshard_for_a_plan(tmp_path):
    state, mesh = training_state(), pk.Mesh(dp=2, tp=2)
    specs = pk.ShardingPlan(mesh, fully_shard="dp").specs(state["model"])
    result = pk.convert(
        saved(tmp_path / "ckpt", {**state, "seen": noise(3)}), tmp_path / "out", layout={"model": specs}
    )
    assert (
        result.tensors["model.0.weight"]
        == result.tensors["optim.state.0.weight.exp_avg"]
        == specs["0.weight"]
    )
    assert (result.tensors["seen"].layout, result.ties) == (
        pk.Layout(mesh),
        {"model.1.weight": "model.0.weight"},
    )
    assert pk.diff(tmp_path / "ckpt", result).same
    with pytest.raises(pk.CheckpointError, match=r"missing: 'net\.0\.weight'"):
        pk.convert(tmp_path / "ckpt", tmp_path / "bad", layout={"net": specs})


def test_subset_renamed_and_cast(tmp_path):
    state = training_state()
    source, weights = saved(tmp_path / "ckpt", state), state["model"].state_dict()
    options = {"only": "model", "exclude": "*.0.*", "rename": {"model.": "net."}, "dtype": torch.bfloat16}
    pk.convert(source, tmp_path / "out.safetensors", **options)
    expected = {f"net.{name}": weights[name].bfloat16() for name in ("1.weight", "1.bias")}
    assert_same(load_file(tmp_path / "out.safetensors"), expected)
    tensors = pk.convert(source, tmp_path / "half", dtype="float16").tensors
    assert [tensors[f"optim.state.0.bias.{key}"].dtype for key in ("exp_avg", "step")] == [
        "float16",
        "float32",
    ]
    with pytest.warns(UserWarning, match="plain values will be left out"):
        pk.convert(source, tmp_path / "all.safetensors")


def test_cast_keeps_infinity_but_makes_none(tmp_path):
    fine = torch.tensor([1.0, torch.inf, torch.nan])
    source = saved(tmp_path / "ckpt", {"fine": fine, "ids": torch.arange(3), "large": fine * 1e5})
    with pytest.raises(pk.CheckpointError, match=r"Cannot cast 'large' to float16: it holds 1e\+05"):
        pk.convert(source, tmp_path / "out.pt", dtype=torch.float16)
    pk.convert(source, tmp_path / "out.pt", dtype=torch.float16, exclude="large")
    assert_same(torch.load(tmp_path / "out.pt"), {"fine": fine.half(), "ids": torch.arange(3)})


def test_hub_folder_gets_the_model_and_the_config(tmp_path):
    embedding, layer = noise(5, 2), noise(2, 2)
    model = {
        "embed_tokens.weight": embedding,
        "0.weight": layer,
        "1.weight": layer,
        "lm_head.weight": embedding,
    }
    source = saved(tmp_path / "ckpt", {"model": model, "step": 7})
    with pytest.warns(UserWarning, match="has no config.json"):
        pk.convert(source, tmp_path / "tied", format="huggingface")
    assert sorted(load_file(tmp_path / "tied/model.safetensors")) == [
        "0.weight",
        "1.weight",
        "embed_tokens.weight",
    ]
    config = {"tie_word_embeddings": False, "dtype": "float32"}
    pk.convert(source, tmp_path / "untied", format="huggingface", config=config)
    (tmp_path / "untied/tokenizer.json").write_text("{}")
    pk.convert(tmp_path / "untied", tmp_path / "half", format="huggingface", dtype="float16")
    assert len(load_file(tmp_path / "half/model.safetensors")) == 4
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "float16"
    assert (tmp_path / "half/tokenizer.json").exists()
    (tmp_path / "half/model.safetensors").unlink()
    with pytest.raises(pk.CheckpointError, match=r"config\.json exists"):
        pk.convert(source, tmp_path / "half", format="huggingface", config={})
    pk.convert(source, tmp_path / "half", format="huggingface")
    assert len(load_file(tmp_path / "half/model.safetensors")) == 4


def test_training_resumes_from_a_cast_and_renamed_copy(tmp_path):
    state = training_state()
    pk.convert(saved(tmp_path / "ckpt", state), tmp_path / "out", rename={"model.": "net."}, dtype="float64")
    model = training_state()["model"].double()
    optim = pk.load(tmp_path / "out", {"net": model, "optim": torch.optim.Adam(model.parameters())})["optim"]
    assert_same(
        optim.state[model[1].bias]["exp_avg"],
        state["optim"].state[state["model"][1].bias]["exp_avg"].double(),
    )


@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_large_files_are_no_longer_than_their_content(tmp_path, format):
    source = saved(tmp_path / "ckpt", {"w": (w := torch.ones(3000, 1000))})
    convert(
        source,
        tmp_path / "out/x",
        format,
        **({"layout": pk.Layout(pk.Mesh(dp=3), "dp")} if format == "dcp" else {}),
    )
    assert sum(map(len, files_under(tmp_path / "out").values())) < w.nbytes + 9000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf"}, "Use one of: parakit, dcp"),
        ({"only": "mdel"}, "Did you mean 'model'"),
        ({"exclude": ["step", "zzz"]}, "matches 'zzz'"),
        ({"only": "step", "exclude": "step"}, "Nothing .* is left"),
        ({"rename": lambda name: "x"}, "another entry has too"),
        ({"dtype": torch.int8}, "int8 is none"),
        ({"layout": pk.Mesh(dp=2)}, "layout takes a Layout"),
        ({"format": "torch", "layout": pk.Layout(pk.Mesh(dp=2))}, "holds whole tensors"),
        ({"format": "huggingface", "config": "nowhere"}, "no config.json in"),
        ({"format": "huggingface", "exclude": "model"}, "any of 'ema', 'teacher'"),
        ({"config": {}}, "config is for"),
    ],
)
def test_mistakes_write_nothing(tmp_path, options, message):
    source = saved(
        tmp_path / "ckpt", {key: {"w": noise(2)} for key in ("model", "ema", "teacher")} | {"step": 1}
    )
    with pytest.raises(pk.ParakitError, match=message):
        pk.convert(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", FORMATS)
def test_the_source_is_never_the_destination(tmp_path, format):
    path = tmp_path / "ckpt"
    convert(saved(tmp_path / "source", {"a": noise(20), "b": noise(20)}), path, format)
    (tmp_path / "link").symlink_to(path)
    before = files_under(tmp_path)
    for destination, wanted in itertools.product([path, tmp_path / "link", *path.glob("[!c]*")], FORMATS):
        with pytest.raises(pk.CheckpointError):
            convert(path, destination, wanted, only="a", overwrite=True)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("format", FORMATS)
def test_overwrite_is_all_or_nothing(tmp_path, monkeypatch, format):
    old, new = ({name: noise(20, seed=seed) for name in "abc"} for seed in (1, 2))
    convert(saved(tmp_path / "old", old), tmp_path / "out", format)
    source, before = saved(tmp_path / "new", new), files_under(tmp_path)
    with pytest.raises(pk.CheckpointError, match="overwrite=True"):
        convert(source, tmp_path / "out", format)

    def failing(self, name, box, read=Export.read):
        if name == "c":
            raise OSError(28, "No space left on device")
        return read(self, name, box)

    with monkeypatch.context() as patch:
        patch.setattr(Export, "read", failing)
        with pytest.raises(pk.CheckpointError, match="No space left"):
            convert(source, tmp_path / "out", format, overwrite=True)
    assert files_under(tmp_path) == before
    for options in ({}, {"max_file_bytes": 10**6}, {}):
        assert not convert(source, tmp_path / "out", format, overwrite=True, **options).verify().stray_files
        assert_same(pk.load(tmp_path / "out"), new)


def test_another_format_is_never_overwritten(tmp_path):
    source = saved(tmp_path / "source", {"a": noise(2)})
    for first, second in itertools.permutations(FORMATS[:3], 2):
        convert(source, tmp_path / f"{first}-{second}", first)
        with pytest.raises(pk.CheckpointError, match="even with overwrite=True"):
            convert(source, tmp_path / f"{first}-{second}", second, overwrite=True)


KILLED = """
import os, sys, parakit as pk
from parakit.checkpoint.formats.export import Export
read = Export.read
Export.read = lambda self, name, box: os.kill(os.getpid(), 9) if name == "c" else read(self, name, box)
pk.convert("new", sys.argv[1], format=sys.argv[1], max_file_bytes=64, overwrite=True)
"""


@pytest.mark.slow
def test_a_killed_conversion_leaves_the_old_checkpoint(tmp_path):
    old, new = ({name: noise(20, seed=seed) for name in "abc"} for seed in (1, 2))
    saved(tmp_path / "old", old), saved(tmp_path / "new", new)
    for format in FORMATS:
        convert(tmp_path / "old", tmp_path / format, format)
        assert (
            subprocess.run([sys.executable, "-c", KILLED, format], cwd=tmp_path).returncode == -signal.SIGKILL
        )
        assert_same(pk.load(tmp_path / format), old)
        convert(tmp_path / "new", tmp_path / format, format, overwrite=True)
        assert not list(tmp_path.rglob("*.partial"))


MEASURED = """
import torch, parakit as pk
def peak():
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
convert, diff = pk.convert, pk.diff
before = peak()
convert("big.pt", "dcp", format="dcp", layout=pk.Layout(pk.Mesh(dp=3), None, "dp"), fsync=False)
convert("dcp", "native", layout=pk.Layout(pk.Mesh(dp=2), "dp"), dtype="bfloat16", fsync=False)
convert("native", "out.safetensors", dtype="float32", fsync=False)
print(diff("big.pt", "out.safetensors").same, peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_bounded_by_less_than_one_tensor(tmp_path):
    torch.save({"w": (torch.arange(8192.0) % 100).repeat(10_000, 1).T}, tmp_path / "big.pt")
    assert os.path.getsize(tmp_path / "big.pt") > 320e6
    result = subprocess.run([sys.executable, "-c", MEASURED], cwd=tmp_path, capture_output=True, text=True)
    for path in list(tmp_path.rglob("*.*")):
        path.unlink()
    assert result.stdout.startswith("True "), result.stderr
    assert int(result.stdout.split()[1]) < 256e6


def test_hub_folder_gets_the_model_from_inside_a_wrapper(tmp_path):
    state = training_state()
    weights = state["model"].state_dict()
    for index, tree in enumerate(
        [
            {"app": state},
            {"app": state | {"rng": noise(2)}},
            weights | {"1._extra_state": {"scale": noise(1)}},
        ]
    ):
        result = convert(saved(tmp_path / f"in{index}", tree), tmp_path / f"out{index}", "huggingface")
        assert set(result.tensors) - {"1._extra_state.scale"} == set(weights)
        assert_same(result.read("1.bias"), weights["1.bias"])


def test_megatrons_values_never_become_part_of_an_export(tmp_path):
    source = saved(tmp_path / "ckpt", {"w": noise(2)})
    convert(source, tmp_path / "out", "dcp")
    torch.save({"iteration": 5}, tmp_path / "out/common.pt")
    with pytest.raises(pk.CheckpointError, match=r"common\.pt, of another checkpoint"):
        convert(source, tmp_path / "out", "dcp", overwrite=True)


@pytest.mark.parametrize("ranks", [2**21, 10**10])
@pytest.mark.parametrize("as_function", [False, True])
def test_too_many_ranks_are_refused_before_anything_is_written(tmp_path, ranks, as_function):
    pk.save(tmp_path / "a", {"w": torch.ones(4)}, fsync=False)
    layout = pk.Layout(pk.Mesh(dp=ranks), "dp")
    with pytest.raises(pk.CheckpointError, match=f"{ranks:,} ranks: the limit of a checkpoint is 1,048,576"):
        pk.convert(tmp_path / "a", tmp_path / "b", layout=(lambda *_: layout) if as_function else layout)
    assert not (tmp_path / "b").exists()

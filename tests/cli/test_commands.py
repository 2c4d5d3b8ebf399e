import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import parakit as pk
from parakit.cli import main
from tests.checkpoint.foreign.support import flip_bit_of, noise


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pk.save(
        "ckpt",
        {"model": {"w": noise(6, 4), "b": noise(6, seed=1)}, "step": 7, "best": float("inf")},
        fsync=False,
    )


@pytest.fixture
def run(capsys):
    def command(*arguments):
        code = main(arguments)
        out, err = capsys.readouterr()
        return code, json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out, err

    return command


def test_inspect(run):
    code, out, _ = run("inspect", "ckpt")
    assert (code, out.replace(str(Path.cwd()), "")) == (
        0,
        """/ckpt (parakit): 2 tensors, 120 B, from 1 rank

tensor   shape   dtype    size  chunks  layout
-------  ------  -------  ----  ------  ------
model.w  (6, 4)  float32  96 B       1  whole
model.b  (6,)    float32  24 B       1  whole

value  content
-----  -------
step   7
best   inf
""",
    )
    report = run("inspect", "ckpt", "--json")[1]
    assert (report["tensors"]["model.w"]["shape"], report["values"]) == ([6, 4], {"step": 7, "best": "inf"})


def test_names_cannot_drive_the_terminal(run):
    torch.save({"\x1b[2J[red]\nw": noise(1), "v": "\x1b[2J"}, "odd.pt")
    out = run("inspect", "odd.pt")[1]
    assert "\x1b" not in out
    assert r"\x1b[2J[red]\nw" in out


def test_verify(run):
    assert run("verify", "ckpt") == (0, "OK: 120 B in 1 file match their checksums.\n", "")
    assert "Verifying: 100%" in run("verify", "ckpt", "--progress")[2]
    file = flip_bit_of(noise(6, 4), "ckpt")
    code, report, _ = run("verify", "ckpt", "--json")
    assert (code, report["ok"]) == (1, False)
    assert f"{file.name} is damaged: 'model.w'" in report["faults"][0]
    Path("ckpt/parakit.json").write_text("{")
    assert run("verify", "ckpt")[0] == 1


def test_plan(run):
    options = ("--mesh", "dp=2,tp=2", "--layout", "dp", "--place", "*.w=None,(tp,dp)")
    report = run("plan", "ckpt", *options, "--json")[1]
    assert [row["bytes"] for row in report["ranks"]] == [24 + 12] * 4
    assert report["tensors"]["model.w"] == {
        "layout": "None,(tp,dp) on dp=2,tp=2",
        "reads": 4,
        "bytes": 96,
        "bytes_read": 384,
    }
    assert run("plan", "ckpt", "--mesh", "100")[1].startswith(
        "2 tensors from 1 rank to 100: 12 reads, 120 B needed"
    )


def test_optimizer_state_is_placed_with_its_parameter(run):
    model = torch.nn.Linear(4, 6)
    pk.save("run", {"model": model, "optim": torch.optim.Adagrad(model.parameters())}, fsync=False)
    options = ("--mesh", "tp=2", "--place", "*.weight=None,tp")
    tensors = run("plan", "run", *options, "--json")[1]["tensors"]
    assert tensors["optim.state.weight.sum"]["layout"] == "None,tp on tp=2"
    assert tensors["optim.state.bias.sum"]["layout"] == "tp on tp=2"
    assert run("convert", "run", "out", *options, "--rename", "model.=net.")[0] == 0
    assert pk.open_checkpoint("out").tensors["optim.state.weight.sum"].boxes(1) == (pk.Box((0, 2), (6, 2)),)


def test_the_keys_of_the_json_are_a_promise(run):
    torch.save({"model": {"w": noise(6, 4) / 0}}, "other.pt")
    summary, costs = "path format world_size tensor_count bytes", "reads bytes bytes_read"
    for arguments, keys in {
        "inspect ckpt": f"{summary} tensors values",
        "verify ckpt": "ok faults file_count bytes checksummed stray_files",
        "plan ckpt --mesh 2": f"source_world_size world_size {costs} ranks tensors html",
        "convert ckpt out": summary,
        "diff ckpt other.pt": "same differences non_finite tensor_count value_count",
    }.items():
        report = run(*arguments.split(), "--json")[1]
        assert set(report) == set(keys.split())
    assert report["non_finite"] == [{"name": "model.w", "checkpoint": "second", "nan": 0, "inf": 24}]
    assert set(report["differences"][0]) == {"name", "kind", "detail", "differing", "max_abs", "max_rel"}


@pytest.mark.slow
def test_plan_writes_the_explorer(run):
    assert run("plan", "ckpt", "--mesh", "3", "--html", "plan.html")[0] == 0
    assert Path("plan.html").read_text().lower().startswith("<!doctype html>")


def test_convert_and_diff(run):
    assert run("convert", "ckpt", "dcp", "--format", "dcp", "--mesh", "tp=3", "--json")[1]["world_size"] == 3
    assert run("diff", "ckpt", "dcp")[:2] == (0, "The same; compared 2 tensors and 2 values.\n")
    options = ("--only", "model", "--rename", "model.=", "--dtype", "bfloat16")
    assert run("convert", "dcp", "half.pt", *options)[0] == 0
    assert torch.equal(torch.load("half.pt")["w"], noise(6, 4).bfloat16())
    code, report, _ = run("diff", "ckpt", "half.pt", "--rename", "model.=", "--json")
    assert (code, sorted(row["kind"] for row in report["differences"])) == (
        1,
        ["dtype"] * 2 + ["only in first"] * 2,
    )
    options = ("--rename", "model.=", "--only", "[wb]", "--no-check-dtype", "--rtol")
    assert [run("diff", "ckpt", "half.pt", *options, rtol)[0] for rtol in ("0.01", "1e-6")] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect nowhere", "There is no checkpoint at"),
        ("verify nowhere", "There is no checkpoint at"),
        ("inspect nothing://x", "Cannot use nothing://x"),
        ("inspect", "Missing argument"),
        ("expect ckpt", "No such command"),
        ("plan ckpt --mesh dp", "not an axis with a size"),
        ("plan ckpt --mesh dp=2,dp=2", "comes twice"),
        ("plan ckpt --mesh 2 --layout tp", "no axis 'tp'"),
        ("plan ckpt --mesh 2 --place typo=dp", "matches no tensor"),
        ("convert ckpt out --layout dp", "need a --mesh"),
        ("convert ckpt out --dtype bf16", "Unknown dtype"),
        ("convert ckpt out --rename model", "joined by '='"),
        ("convert ckpt taken.pt", "Pass --overwrite"),
    ],
)
def test_errors_are_one_line(run, arguments, message):
    Path("taken.pt").touch()
    code, out, err = run(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("parakit: error: ")
    assert message in err
    assert message in run(*arguments.split(), "--json")[1]["error"]


@pytest.mark.slow
def test_the_installed_command_imports_no_torch():
    command = [sys.executable, "-X", "importtime", str(Path(sys.executable).with_name("parakit"))]
    for arguments, code in (
        ("inspect ckpt", 0),
        ("convert ckpt a.pt", 0),
        ("diff ckpt a.pt", 0),
        ("verify b", 2),
    ):
        result = subprocess.run(command + arguments.split(), capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert (result.returncode, "numpy" in imported) == (code, True), result.stderr[-500:]
        assert not imported & {"torch", "pandas", "matplotlib"}


def test_split_joins_the_files_of_ranks(run):
    Path("llama").mkdir()
    for rank, part in enumerate(noise(6, 4).chunk(2, dim=1)):
        torch.save({"wo": part, "norm": noise(3)}, f"llama/consolidated.0{rank}.pth")
    code, _, err = run("convert", "llama", "whole.pt")
    assert (code, "--split" in err) == (2, True)
    assert run("convert", "llama", "whole.pt", "--split", "wo=1", "--split", "*=None")[0] == 0
    assert torch.equal(torch.load("whole.pt")["wo"], noise(6, 4))


@pytest.mark.parametrize("command", [("plan", "ckpt"), ("convert", "ckpt", "out")])
def test_a_mesh_beyond_the_limit_is_refused_at_once(run, command):
    code, _, err = run(*command, "--mesh", f"dp={10**10}")
    assert (code, "10,000,000,000 ranks" in err) == (2, True)

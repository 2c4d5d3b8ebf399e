import json
import os
import subprocess
import sys

import pytest

import parakit as pk
from tests.cluster.kernel import PATIENCE
from tests.cluster.test_attach import free_port

TRAINING = [
    "import parakit as pk\n%load_ext parakit\nfrom torch import nn\ntraining = pk.Cluster(2, device='cpu')",
    "WIDTH = 4\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    "        self.up, self.down = nn.Linear(WIDTH, 6), nn.Linear(6, 1)\n"
    "    def forward(self, x):\n        return self.down(self.up(x).tanh())",
    "options = {'lr': 0.5}\noptions['lr'] /= 5\ntraining.push({'Net': Net, 'options': options})",
    "%%ranks\ntorch.manual_seed(0)\n"
    "model = pk.shard(Net(), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard='dp'))\n"
    "optimizer = torch.optim.AdamW(model.parameters(), **options)\nlosses = []\ntorch.manual_seed(rank);",
    "def train(steps):\n    for _ in range(steps):\n"
    "        loss = (model(torch.randn(8, 4)) - 1).square().mean()\n"
    "        loss.backward(); optimizer.step(); optimizer.zero_grad()\n"
    "        losses.append(loss.item()); pk.log(loss=loss)\n"
    "training.run(train, 4)",
    "%%ranks 1\nprint('losses', losses)",
    "training.close()",
]


def save_notebook(path, cells):
    cells = [cell if isinstance(cell, dict) else {"source": cell} for cell in cells]
    path.write_text(json.dumps({"cells": [{"cell_type": "code", **cell} for cell in cells]}))
    return path


@pytest.fixture
def exported(tmp_path):
    def export(*cells, **options):
        """What rank 0's variables would be after the script's own cells."""
        pk.export_script(
            save_notebook(tmp_path / "n.ipynb", cells), tmp_path / "n.py", overwrite=True, **options
        )
        body = (
            (tmp_path / "n.py")
            .read_text()
            .partition("dist.get_world_size()")[2]
            .rpartition("dist.barrier")[0]
        )
        variables = {"rank": 0}
        exec(body, variables)
        return {name: value for name, value in variables.items() if not name.startswith(("_", "rank"))}

    return export


def test_the_script_gives_the_notebooks_losses_under_torchrun(kernel, tmp_path):
    in_notebook = "".join(kernel.run(cell).stdout for cell in TRAINING).partition("[rank 1] losses")[2]
    pk.export_script(save_notebook(tmp_path / "train.ipynb", TRAINING), tmp_path / "train.py")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", str(tmp_path / "train.py")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert ended.returncode == 0, ended.stderr
    assert len(json.loads(in_notebook)) == 4
    assert json.loads(ended.stdout.partition("losses")[2].partition("]")[0] + "]") == json.loads(in_notebook)
    assert f"[rank 1] step=3 loss={json.loads(in_notebook)[3]:.6g}\n" in ended.stdout


def test_subsets_keep_their_strings_and_failed_cells_are_left_out(exported):
    assert exported(
        "%%ranks 0,2\ntext = '''a\n b'''",
        "%%ranks 1\nother = 1",
        {"source": "%%ranks\n1 / 0", "outputs": [{"output_type": "error"}]},
        {"source": "%%ranks\n%time pass", "metadata": {"tags": ["no-export"]}},
    ) == {"text": "a\n b"}


def test_pushed_values_are_as_of_the_push_and_leave_other_names_alone(exported):
    found = exported(
        "c = pk.Cluster(2)\nsizes = [1]\nsizes.append(2)\nscale = 2\nscale *= 5",
        "%%ranks\nscale = 'own'",
        "c.push({'sizes': sizes, 'big': scale})\nsizes.append(3)\nc.execute('n = len(sizes)', ranks=0)",
    )
    assert found == {"scale": "own", "sizes": [1, 2], "big": 10, "n": 2}


def test_a_computed_value_must_be_given(exported, tmp_path):
    cells = ("import tempfile\nc = pk.Cluster(2)\nfolder = tempfile.mkdtemp()", "c.push({'folder': folder})")
    with pytest.raises(pk.ParakitError, match="cell 2: 'folder' is computed in the notebook"):
        exported(*cells)
    assert exported(*cells, values={"folder": tmp_path}) == {"folder": str(tmp_path)}


def test_timed_cells_are_exported(exported):
    cells = ("%%time\n%%ranks\na = 1", "%%ranks\n%%time\nb = 2", "%time c.execute('d = 3')")
    assert exported("c = pk.Cluster(2)", *cells) == {"a": 1, "b": 2, "d": 3}


def test_a_cell_belongs_to_the_newest_open_cluster(exported):
    cells = ("c = pk.Cluster(2)", "%%ranks\na = 1", "d = pk.Cluster(3)", "%%ranks\nb = 2", "d.close()")
    assert exported(*cells, "%%ranks\ne = 3", part=0) == {"a": 1, "e": 3}


def test_a_restart_begins_another_part(exported):
    cells = ("c = pk.Cluster(4)", "%%ranks\na = 1", "c.restart(3)", "%%ranks\nb = 2")
    with pytest.raises(pk.ParakitError, match="Choose with part="):
        exported(*cells)
    assert (exported(*cells, part=0), exported(*cells, part=1)) == ({"a": 1}, {"b": 2})


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%ranks\n!ls", "cell 2 is not plain Python"),
        ("for lr in (1, 2):\n    c.push({'lr': lr})", "only as a statement of its own"),
        ("c.push({'x': torch.randn(3)})", "is computed in the notebook"),
        ("order = [1, 2]\nrandom.shuffle(order)\nc.push({'order': order})", "'order' is computed"),
        ("%timeit c.run(step)", "inside a function or a magic"),
        ("def go(ranks):\n    ranks.run(print)\ngo(c)", "inside a function"),
        ("def go():\n    c.execute('a = 1')\ndef twice():\n    go(); go()\ntwice()", "inside a function"),
        ("c.pause()\nc.push({'lr': 1})", "while an earlier cell is paused"),
        ("c.stop()", "ends a loop from outside"),
        ({"cell_type": "Code", "source": "a = 1"}, r"as a notebook: .*cells\[1\].cell_type"),
        ({"source": None}, r"as a notebook: .*cells\[1\].source"),
        ("print(1)", "runs nothing on ranks"),
    ],
)
def test_what_cannot_be_exported_is_refused(exported, cell, message):
    with pytest.raises(pk.ParakitError, match=message):
        exported("c = pk.Cluster(2)", cell)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_with_a_byte_order_mark_is_exported(tmp_path, encoding):
    cells = [{"cell_type": "code", "source": "%%ranks\nname = 'Zoë'"}]
    (tmp_path / "n.ipynb").write_text(json.dumps({"cells": cells}, ensure_ascii=False), encoding=encoding)
    pk.export_script(tmp_path / "n.ipynb", tmp_path / "n.py")
    assert "\nname = 'Zoë'\n" in (tmp_path / "n.py").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "gpus", "device", "backend", "warns"),
    [
        ("", 2, "cuda:0", "cpu:gloo,cuda:nccl", False),
        (", device='cpu'", 2, "cpu", "gloo", False),
        (", share_gpu=True", 2, "cuda:0", "cpu:gloo,cuda:nccl", False),
        (", share_gpu=True", 1, "cpu", "gloo", True),
    ],
)
def test_the_script_picks_a_backend_that_runs(
    tmp_path, monkeypatch, capsys, options, gpus, device, backend, warns
):
    notebook = save_notebook(tmp_path / "n.ipynb", [f"pk.Cluster(2{options})", "%%ranks\npass"])
    pk.export_script(notebook, tmp_path / "n.py")
    started, variables = [], {}
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    monkeypatch.setattr("torch.distributed.init_process_group", started.append)
    exec((tmp_path / "n.py").read_text().partition("rank, world_size =")[0], variables)
    assert (str(variables["device"]), started, "on the CPU" in capsys.readouterr().err) == (
        device,
        [backend],
        warns,
    )


def test_looking_around_is_left_out(exported):
    assert exported("%%ranks --no-wait\na = 1", "%%ranks\na?", "%%ranks 1\n%debug", "%debug") == {"a": 1}


def test_an_existing_script_is_kept(tmp_path):
    (tmp_path / "n.py").write_text("mine")
    with pytest.raises(pk.ParakitError, match="overwrite=True"):
        pk.export_script(save_notebook(tmp_path / "n.ipynb", ["%%ranks\npass"]), tmp_path / "n.py")
    assert (tmp_path / "n.py").read_text() == "mine"

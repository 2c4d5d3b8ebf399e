"""Lightning on a cluster's ranks, and Hugging Face's Trainer on a sharded model."""

import os
import re
import subprocess
import sys

import pytest
import torch

import parakit as pk
from parakit.integrations.lightning import _CheckpointIO
from parakit.tensors.compat.trainer import refuse_trainer
from tests.checkpoint.helpers import assert_same

SET_UP = """
import lightning as L

class Regression(L.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(3, 1).double()

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])]

def fit(seed, epochs, folder, resume=None):
    model, rows = Regression(seed), torch.arange(12.0).double().view(4, 3)
    trainer = L.Trainer(
        strategy="ddp", devices=world_size, accelerator="cpu",
        plugins=[pk.lightning_checkpoint_io(fsync=False)],
        max_epochs=epochs, default_root_dir=folder, logger=False, enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=2), ckpt_path=resume)
    return model.layer.state_dict()
"""


def plain_run(epochs):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 1).double()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    for _ in range(epochs):
        optimizer.zero_grad()
        (layer(torch.arange(12.0).double().view(4, 3)) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()
    return layer.state_dict()


@pytest.fixture(scope="module")
def lightning_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    with pk.Cluster(2) as cluster:
        cluster.execute(f"{SET_UP}\nfolder = {str(folder)!r}\nfirst = fit(0, 2, folder)")
        kept = sorted(folder.glob("checkpoints/*"))
        saved = pk.load(kept[0])
        cluster.execute(f"resumed = fit(1, 5, folder, {str(kept[0])!r})")
        return {"kept": kept, "saved": saved, **{name: cluster.pull(name) for name in ("first", "resumed")}}


@pytest.mark.slow
@pytest.mark.parametrize(("run", "epochs"), [("first", 2), ("resumed", 5)])
def test_lightnings_ddp_on_ranks_trains_and_resumes_as_one_process_does(lightning_run, run, epochs):
    torch.testing.assert_close(lightning_run[run], [plain_run(epochs)] * 2)


@pytest.mark.slow
def test_lightning_saves_parakit_checkpoints_and_removes_old_ones(lightning_run):
    assert [path.name for path in lightning_run["kept"]] == ["epoch=1-step=2.ckpt"]
    saved = lightning_run["saved"]
    assert (saved["global_step"], saved["hyper_parameters"]) == (2, {"seed": 0})
    assert_same(saved["state_dict"]["layer.weight"], lightning_run["first"][0]["weight"])


@pytest.mark.slow
def test_the_name_imports_no_lightning():
    code = "import sys, parakit as pk; pk.lightning_checkpoint_io; print([*sys.modules])"
    imported = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=200
    ).stdout
    assert "'parakit.integrations.lightning'" in imported
    assert not re.search(r"'(pytorch_)?lightning", imported)


def test_the_plugin_suits_the_older_package_and_its_files(tmp_path):
    plugins = pytest.importorskip("lightning_fabric.plugins")
    plugin, path = pk.lightning_checkpoint_io(), tmp_path / "old.ckpt"
    assert isinstance(plugin, plugins.CheckpointIO)
    plugins.TorchCheckpointIO().save_checkpoint({"epoch": 3}, path)
    assert plugin.load_checkpoint(path) == {"epoch": 3}
    plugin.remove_checkpoint(path)
    assert not path.exists()


PLUGIN = _CheckpointIO(fsync=False, allow_pickle=False)


@pytest.fixture(params=["last.ckpt", "best.ckpt/../last.ckpt"])
def link(tmp_path, request):
    PLUGIN.save_checkpoint({"epoch": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    return tmp_path / request.param


def test_the_plugin_removes_a_link_and_not_its_target(tmp_path, link):
    PLUGIN.remove_checkpoint(link)
    assert os.listdir(tmp_path) == ["best.ckpt"]
    assert pk.load(tmp_path / "best.ckpt") == {"epoch": 1}


def test_the_plugin_replaces_a_link_and_not_its_target(tmp_path, link):
    PLUGIN.save_checkpoint({"epoch": 2}, link)
    assert {path.name: pk.load(path)["epoch"] for path in tmp_path.iterdir()} == {
        "best.ckpt": 1,
        "last.ckpt": 2,
    }


def test_the_plugin_replaces_an_older_file(tmp_path):
    torch.save({"epoch": 1}, tmp_path / "last.ckpt")
    PLUGIN.save_checkpoint({"epoch": 2}, tmp_path / "last.ckpt")
    assert {path.name: pk.load(path)["epoch"] for path in tmp_path.iterdir()} == {"last.ckpt": 2}


def test_the_plugin_puts_an_older_file_back_if_the_save_fails(tmp_path, monkeypatch):
    def fail(*call, **options):
        raise OSError("the disk is full")

    torch.save({"epoch": 1}, tmp_path / "last.ckpt")
    monkeypatch.setattr("parakit.checkpoint.stores.local.LocalStorage.replace", fail)
    with pytest.raises(pk.CheckpointError, match="the disk is full"):
        PLUGIN.save_checkpoint({"w": torch.ones(2)}, tmp_path / "last.ckpt")
    assert {path.name: torch.load(path) for path in tmp_path.iterdir()} == {"last.ckpt": {"epoch": 1}}


REFUSAL = r"Trainer cannot train.*pk\.forward_backward"


def test_shard_marks_a_model_for_hugging_faces_trainer(run_ranks):
    def ask():
        model = pk.shard(torch.nn.Linear(2, 2), pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"))
        with pytest.raises(pk.ShardingError, match=REFUSAL):
            bool(model.is_distributed_loading_by_transformers)
        return True

    assert run_ranks(2, ask) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("is_pretrained", [True, False])
def test_hugging_faces_trainer_refuses_a_marked_model(tmp_path, is_pretrained):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    config = LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config) if is_pretrained else torch.nn.Linear(2, 2)
    refuse_trainer(model)
    with pytest.raises(pk.ShardingError, match=REFUSAL):
        Trainer(model, TrainingArguments(tmp_path, use_cpu=True))

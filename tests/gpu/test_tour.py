"""The tour's calls on a rank's device, with a tiny Llama in place of a model from the hub."""

import pytest
import torch

import parakit as pk
from parakit.tensors.groups import default_device
from tests.gpu.conftest import modes

transformers = pytest.importorskip("transformers")
TOKENS = torch.randint(64, (16, 12), generator=torch.Generator().manual_seed(0))


def batch_of(rows):
    tokens = TOKENS[rows].to(default_device())
    return {"input_ids": tokens, "labels": tokens}


def train_sharded(folder, mesh, steps):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "hub").to(default_device())
    plan = pk.auto_plan(plain, mesh)
    report = pk.check(plain, plan, batch_of(slice(4)))
    assert report.ok, report
    model = pk.from_pretrained(folder / "hub", plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state, losses = {"model": model, "optimizer": optimizer}, []
    if steps[0]:
        pk.load(folder / "ckpt", state)
    for step in steps:
        losses.append(pk.forward_backward(model, plan.share(batch_of(slice(4 * step, 4 * step + 4)))).item())
        optimizer.step()
        optimizer.zero_grad()
    pk.save(folder / "ckpt", state, overwrite=True)
    pk.save_pretrained(folder / f"out{steps[0]}", model)
    return losses


@modes(2, 4, ways=["nccl", "shared"])
def test_from_a_folder_to_a_run_that_resumes_on_another_mesh(ranks, mode, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    plain = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=64, num_key_value_heads=2, **sizes)
    )
    plain.save_pretrained(tmp_path / "hub")
    optimizer, expected = torch.optim.AdamW(plain.parameters(), lr=0.01), []
    for rows in TOKENS.split(4):
        expected.append((loss := plain(rows, labels=rows).loss).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    losses = ranks.run(train_sharded, tmp_path, pk.Mesh(dp=mode.size // 2, tp=2), [0, 1])[0]
    losses += ranks.run(train_sharded, tmp_path, pk.Mesh(dp=mode.size), [2, 3])[0]
    assert losses == pytest.approx(expected, rel=1e-3)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out2")
    torch.testing.assert_close(exported(TOKENS).logits, plain(TOKENS).logits, rtol=0, atol=0.02)

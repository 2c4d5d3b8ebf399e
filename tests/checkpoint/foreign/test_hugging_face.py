"""Against transformers itself."""

import pytest
import torch

import parakit as pk

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = [[504, 3575, 282, 4649, 314]]


@pytest.mark.parametrize("tied", [True, False])
def test_from_pretrained_loads_an_exported_training_state(tmp_path, tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=tied, **sizes))
    pk.save(tmp_path / "one", {"model": model, "optim": torch.optim.AdamW(model.parameters()), "step": 1})
    pk.convert(tmp_path / "one", tmp_path / "three", layout=pk.Layout(pk.Mesh(dp=3), "dp"))
    pk.convert(
        tmp_path / "three", tmp_path / "hub", format="huggingface", config=model.config, max_file_bytes=9000
    )
    assert len(list(tmp_path.glob("hub/*.safetensors"))) > 1

    loaded, report = LlamaForCausalLM.from_pretrained(tmp_path / "hub", output_loading_info=True)
    assert not any(report.values())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    tokens = torch.arange(7)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)

    model.save_pretrained(tmp_path / "theirs", max_shard_size=9000)
    assert pk.diff(tmp_path / "hub", tmp_path / "theirs").same
    other = LlamaForCausalLM(model.config)
    pk.load(tmp_path / "theirs", {"net": other}, rename={"": "net."})
    assert torch.equal(other(tokens).logits, model(tokens).logits)


def test_layers_that_share_weights_are_exported_in_full(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=8, n_embd=8, n_layer=2, n_head=2)).eval()
    model.transformer.h[1].mlp = model.transformer.h[0].mlp
    pk.save(tmp_path / "ckpt", {"model": model})
    result = pk.convert(tmp_path / "ckpt", tmp_path / "hub", format="huggingface", config=model.config)
    assert result.ties == {"lm_head.weight": "transformer.wte.weight"}
    tokens = torch.arange(7)[None]
    assert torch.equal(GPT2LMHeadModel.from_pretrained(tmp_path / "hub")(tokens).logits, model(tokens).logits)


def load_sharded(folder):
    import psutil
    from transformers import AutoConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    from tests.checkpoint.foreign.support import count_reads

    config = AutoConfig.from_pretrained(folder)
    before = psutil.Process().memory_info().rss
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    pk.shard(model, pk.ShardingPlan(pk.Mesh(dp=4), fully_shard="dp", units={LlamaDecoderLayer}))
    with pytest.MonkeyPatch.context() as patch:
        reads = count_reads(patch)
        pk.load(folder, model)
    grown = peak_memory() - before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits, sum(reads), grown


def peak_memory():
    import resource
    import sys

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def test_smollm2_loads_from_its_hub_folder_onto_four_ranks(run_ranks):
    from huggingface_hub import snapshot_download
    from transformers import LlamaForCausalLM

    folder = snapshot_download(SMOL, allow_patterns=["config.json", "*.safetensors"])
    reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor(TOKENS)).logits
    stored, whole = pk.open_checkpoint(folder).nbytes, reference.num_parameters() * 4
    for logits, read, grown in run_ranks(4, load_sharded, folder, timeout=280):
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)
        assert read < 0.26 * stored
        assert grown < 0.45 * whole  # a quarter, and what starting FSDP imports

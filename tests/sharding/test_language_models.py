"""The step, `generate` and compiled blocks on transformers' models."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import parakit as pk
from tests.sharding.oracle import assert_piece, failures_of

transformers = pytest.importorskip("transformers")

MESHES = {"FSDP": pk.Mesh(dp=2), "tensor parallelism": pk.Mesh(tp=2)}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, **sizes))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=31, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def twins(build, mesh):
    torch.manual_seed(0)
    plain = build()
    plan = pk.auto_plan(plain, mesh)
    return pk.shard(copy.deepcopy(plain), plan), plain, plan


def the_loss_is_over_all_scored_labels(build, mesh):
    model, plain, plan = twins(build, mesh)
    for rows in (5, 1):
        ids = torch.randint(3, 31, (rows, 7))
        mask = torch.arange(7) < torch.tensor([7, 6, 7, 2, 1])[:rows, None]
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
        expected = plain(**batch).loss
        expected.backward()
        assert_close(pk.forward_backward(model, plan.share(batch), microbatches=2), expected)
    for (name, param), whole in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_piece(param.grad, whole.grad, pk.spec_of(param), 1e-4, name)


def generate_between_steps(mesh):
    """Under FSDP each rank has its own prompt, and one finishes first."""
    model, plain, plan = twins(llama, mesh)
    own = dist.get_rank() * len(plan.batch_axes)
    options = {"max_new_tokens": 2 + 3 * own, "do_sample": False, "pad_token_id": 0}
    prompt, ids = torch.tensor([[5, 6 + own]]), torch.randint(31, (2, 4))
    for _ in range(2):
        assert_close(model.generate(prompt, **options), plain.generate(prompt, **options))
        batch = {"input_ids": ids, "labels": ids}
        assert_close(pk.forward_backward(model, plan.share(batch)), plain(**batch).loss)


def one_graph_for_all_blocks_under_fsdp():
    (model, plain, plan), counter = twins(llama, MESHES["FSDP"]), CompileCounter()
    for block in model.model.layers:
        block.compile(fullgraph=True, backend=counter)
    ids = torch.randint(31, (2, 4))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    for _ in range(2):
        assert_close(pk.forward_backward(model, plan.share(batch)), plain(**batch).loss)
    assert counter.frame_count == 1


CASES = {
    **{
        f"{build.__name__}, {name}": partial(the_loss_is_over_all_scored_labels, build, mesh)
        for build in (llama, t5)
        for name, mesh in MESHES.items()
    },
    **{f"generate, {name}": partial(generate_between_steps, mesh) for name, mesh in MESHES.items()},
    "compiled blocks": one_graph_for_all_blocks_under_fsdp,
}


@pytest.fixture(scope="module")
def failures(run_ranks):
    return failures_of(2, CASES)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not failures[case], failures[case]

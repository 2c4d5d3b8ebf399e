"""transformers' mixtures of experts, as they come."""

import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit import Expertwise, Mesh
from tests.sharding.mixtures import Run, seeded
from tests.sharding.oracle import Wiretap, assert_near, failures_of

TWO = Mesh(ep=2)
SIZES = {
    "vocab_size": 23,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "experts_implementation": "eager",
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
TOLERANCE = 1e-4  # Their norms, routers and losses use float32.


def mixture(family="Mixtral", **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(**{**SIZES, "num_local_experts": 4, **options})
    return getattr(transformers, f"{family}ForCausalLM")(config)


def text(step, rows=3, masked=True):
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(23, (rows, 6), generator=generator)
    is_real = torch.arange(6) < torch.randint(2, 7, (rows, 1), generator=generator)
    mask = {"attention_mask": is_real.long()} if masked else {}
    return {"input_ids": ids, "labels": ids.masked_fill(~is_real, -100), **mask}


def trains(build=mixture, mesh=TWO, batch=text, steps=2, **options):
    run = Run(build, mesh, batch, tolerance=TOLERANCE, **options).train(steps)
    assert "ep" not in mesh.axes or any(isinstance(style, Expertwise) for style in run.plan.styles.values())
    return run


def computes_with(implementation, family, **sizes):
    trains(partial(mixture, family, experts_implementation=implementation, **sizes), dtype=torch.float32)


def favouring_two_experts(**options):
    """Every token's first feature is large, and the routers look for it."""
    model = mixture(**options)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 20
        for layer in model.model.layers:
            layer.mlp.gate.weight[:2, 0] = 2
    return model


def a_rank_gets_no_token(implementation):
    build = partial(favouring_two_experts, experts_implementation=implementation)
    load = pk.expert_load(trains(build, dtype=torch.float32).model)
    assert load.received("model.layers.0.mlp.experts").tolist() == [72, 0]


def the_ranks_own_auxiliary_losses_are_another_function():
    """So the cases with an auxiliary loss would notice."""
    model, batch = seeded(partial(mixture, **BALANCED)), text(1, rows=4)
    halves = [model(**pk.apply_to_tensors(lambda x, n=n: x.chunk(2)[n], batch)).aux_loss for n in range(2)]
    router = model.model.layers[0].mlp.gate.weight
    own, whole = (torch.autograd.grad(loss, router)[0] for loss in (sum(halves) / 2, model(**batch).aux_loss))
    assert (own - whole).norm() > 0.1 * whole.norm()


def a_plain_call_has_the_global_auxiliary_loss():
    run = Run(partial(mixture, **BALANCED), Mesh(rep=2), text)
    mine = run.plan.share(text(1))
    assert_near(run.model(**mine).aux_loss.detach(), run.oracle(**text(1)).aux_loss.detach(), 1e-6, "global")
    if dist.get_rank() == 0:  # Without gradients a rank can still run alone.
        with torch.no_grad():
            assert_near(run.model(**mine).aux_loss, run.oracle(**mine).aux_loss, 1e-6, "own")


def a_plain_model_in_microbatches():
    whole, in_parts = (seeded(partial(mixture, **BALANCED)) for _ in range(2))
    whole(**text(1)).loss.backward()
    pk.forward_backward(in_parts, text(1), microbatches=3)
    for (name, found), expected in zip(in_parts.named_parameters(), whole.parameters(), strict=True):
        assert_near(found.grad, expected.grad, TOLERANCE, name)


def another_auxiliary_formula():
    from transformers.models.mixtral import modeling_mixtral

    def entropy(gate_logits, num_experts=None, top_k=2, attention_mask=None):
        chances = torch.stack(gate_logits).softmax(-1)[:, attention_mask.flatten().bool()].mean(1)
        return (chances * chances.log()).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_mixtral, "load_balancing_loss_func", entropy)
        trains(partial(mixture, **BALANCED))


def with_lora(family="Mixtral", **options):
    import peft

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
    )
    return peft.get_peft_model(mixture(family, **options), config)


def only_tokens_and_dense_parameters_travel():
    run = Run(mixture, Mesh(ep=2), text, replicate="ep")
    with torch.no_grad(), Wiretap() as tap:
        run.model(**run.plan.share(text(1)))
    assert tap.counts() == {"all_to_all": 6}


def loads_and_exports():
    import transformers

    plain, folders = seeded(mixture, torch.float32), [None]
    with tempfile.TemporaryDirectory() as folder:
        if dist.get_rank() == 0:
            plain.save_pretrained(f"{folder}/in")
            folders = [folder]
        dist.broadcast_object_list(folders)
        model = pk.from_pretrained(f"{folders[0]}/in", TWO)
        assert model.model.layers[0].mlp.experts.down_proj.to_local().shape == (2, 16, 8)
        assert_near(model(**text(0)).logits.detach(), plain(**text(0)).logits.detach(), TOLERANCE, "logits")
        pk.save_pretrained(f"{folders[0]}/out", model)
        back = transformers.MixtralForCausalLM.from_pretrained(f"{folders[0]}/out")
        torch.testing.assert_close(back.state_dict(), plain.state_dict(), rtol=0, atol=0)
        dist.barrier()


def passes_the_check():
    model = seeded(partial(mixture, **BALANCED), torch.float32)
    report = pk.check(model, pk.auto_plan(model, TWO), text(0))
    assert report.ok, report


def from_the_zoo(name, **changes):
    from tests.zoo.models import build

    model, batch = build(name)
    for attribute, value in changes.items():
        setattr(model.config, attribute, value)
    plan = pk.auto_plan(model, TWO)
    assert bool(plan.styles) == (name not in WHOLE), plan
    report = pk.check(model, plan, batch)
    assert report.ok, report


BIASED = {"head_dim": 4, "num_experts_per_tok": 2, "sliding_window": 3}
CASES = {
    "five steps": partial(trains, steps=5),
    "grouped_mm": partial(computes_with, "grouped_mm", "Mixtral"),
    "batched_mm": partial(computes_with, "batched_mm", "Mixtral"),
    "biases, transposed": partial(computes_with, "grouped_mm", "GptOss", **BIASED),
    "three experts": partial(trains, partial(mixture, num_local_experts=3)),
    "a rank gets no token, eager": partial(a_rank_gets_no_token, "eager"),
    "a rank gets no token, grouped_mm": partial(a_rank_gets_no_token, "grouped_mm"),
    "auxiliary loss": partial(trains, partial(mixture, **BALANCED)),
    "auxiliary loss along dp, no mask": partial(
        trains, partial(mixture, **BALANCED), Mesh(dp=2), partial(text, masked=False)
    ),
    "auxiliary loss, a rank without rows": partial(
        trains, partial(mixture, **BALANCED), batch=partial(text, rows=1)
    ),
    "auxiliary loss in microbatches": partial(trains, partial(mixture, **BALANCED), microbatches=2, steps=3),
    "auxiliary loss in a pipeline": partial(trains, partial(mixture, **BALANCED), Mesh(pp=2), steps=3),
    "auxiliary loss of a plain model in microbatches": a_plain_model_in_microbatches,
    "auxiliary loss of each rank": the_ranks_own_auxiliary_losses_are_another_function,
    "auxiliary loss of a plain call": a_plain_call_has_the_global_auxiliary_loss,
    "auxiliary loss by another formula": another_auxiliary_formula,
    "LoRA": partial(trains, with_lora),
    "traffic": only_tokens_and_dense_parameters_travel,
    "from_pretrained and save_pretrained": loads_and_exports,
    "check": passes_the_check,
}
WHOLE = ("llama4_text", "dbrx", "jetmoe", "doge")
SWEEP = {
    **{name: partial(from_the_zoo, name) for name in ("qwen2_moe", "deepseek_v3", "nemotron_h", *WHOLE)},
    "LoRA, transposed": partial(trains, partial(with_lora, "GptOss", **BIASED)),
    "LoRA, recomputed": partial(trains, with_lora, recompute=lambda m: "Layer" in type(m).__name__),
}
ON_FOUR = {
    "LoRA with dp": partial(trains, with_lora, Mesh(dp=2, ep=2), partial(text, rows=5)),
    "LoRA with cp": partial(trains, with_lora, Mesh(ep=2, cp=2)),
    "auxiliary loss with cp": partial(trains, partial(mixture, **BALANCED), Mesh(ep=2, cp=2)),
    "auxiliary loss with sequence": partial(
        trains, partial(mixture, **BALANCED), Mesh(ep=2, tp=2), sequence="tp"
    ),
    "LoRA with tp": partial(trains, with_lora, Mesh(ep=2, tp=2)),
    "auxiliary loss with tp": partial(trains, partial(mixture, **BALANCED), Mesh(ep=2, tp=2)),
}


@pytest.fixture(scope="module")
def failures():
    return failures_of(2, CASES)


@pytest.fixture(scope="module")
def swept():
    return failures_of(2, SWEEP) | failures_of(4, ON_FOUR)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not failures[case], failures[case]


@pytest.mark.sweep
@pytest.mark.parametrize("case", [*SWEEP, *ON_FOUR])
def test_more_models(swept, case):
    assert not swept[case], swept[case]

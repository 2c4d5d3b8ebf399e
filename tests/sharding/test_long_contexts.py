"""transformers' models with their sequences split: positions, masks and labels stay those of one process."""

import warnings
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import parakit as pk
from tests.sharding.oracle import Twins, failures_of, no_fallback
from tests.sharding.test_transformers import gpt2, is_layer, llama

pytestmark = pytest.mark.slow

CP, SP = (pk.Mesh(cp=2), {}), (pk.Mesh(tp=2), {"sequence": "tp"})
BOTH = (pk.Mesh(cp=2, tp=2), {"sequence": "tp"})
PADDING = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1]])
PACKED = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]])


def twins_of(build, split, **options):
    mesh, more = split
    plan = pk.auto_plan(build(), mesh, **more, **options)
    # Llama's norms and the loss round to float32 whatever the model's dtype.
    return Twins(
        build, plan, lambda _, generator: torch.randint(23, (2, 7), generator=generator), tolerance=2e-5
    )


def trains(build, split, options=None, **inputs):
    """The model's own loss shifts the labels, some of which are ignored."""

    def call(model, ids):
        return model(ids, labels=ids.masked_fill(ids % 5 == 0, -100), **inputs).loss.view(1)

    with no_fallback():
        twins_of(build, split, **(options or {})).train(2, call=call)


def generates(build, split):
    twins = twins_of(build, split)
    ids = torch.arange(14).view(2, 7) + 3
    options = {"attention_mask": PADDING[[1, 1]], "max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    with no_fallback():
        assert torch.equal(twins.model.generate(ids, **options), twins.oracle.generate(ids, **options))


def logits_stay_split():
    twins, ids = twins_of(llama, CP), torch.arange(14).view(2, 7)
    with torch.no_grad(), no_fallback():
        logits = twins.model(ids).logits
        assert logits.local.shape[1] < 7
        assert_close(logits.full_tensor(), twins.oracle(ids).logits, rtol=0, atol=1e-5)


def adapted():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def checkpointing(is_reentrant):
    model = llama("Qwen3", use_cache=False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Renamed within version 5.
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def cases(split):
    eager, window = partial(llama, attn_implementation="eager"), partial(llama, "Mistral", sliding_window=3)
    return {
        "default positions and shifted labels": partial(trains, llama, split),
        "learnt positions": partial(trains, gpt2, split),
        "padding": partial(trains, llama, split, attention_mask=PADDING),
        "padding, eager": partial(trains, eager, split, attention_mask=PADDING[[0, 0]]),
        "a sliding window": partial(trains, window, split, use_cache=False),
        "a sliding window with its cache": partial(trains, window, split),
        "packed documents": partial(trains, llama, split, position_ids=PACKED, use_cache=False),
        "recompute": partial(trains, llama, split, {"recompute": is_layer}, attention_mask=PADDING),
        "its own checkpointing": partial(trains, partial(checkpointing, False), split),
        "its own checkpointing, reentrant": partial(trains, partial(checkpointing, True), split),
        "LoRA": partial(trains, adapted, split),
        "generate": partial(generates, llama, split),
        "generate with a sliding window": partial(generates, window, split),
    }


CASES = {
    2: {
        **{f"cp, {name}": case for name, case in cases(CP).items()},
        **{f"sp, {name}": case for name, case in cases(SP).items()},
        "cp, logits stay split": logits_stay_split,
    },
    4: cases(BOTH),
}


@pytest.fixture(scope="module")
def failures():
    found = {}
    return lambda size: found.get(size) or found.setdefault(size, failures_of(size, CASES[size]))


@pytest.mark.parametrize("name", CASES[2])
def test_on_one_axis(failures, name):
    assert not failures(2)[name], failures(2)[name]


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES[4])
def test_on_two_axes(failures, name):
    assert not failures(4)[name], failures(4)[name]

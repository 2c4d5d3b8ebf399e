"""Pipelines of transformers' models, where stages lie, what they allocate, and what is refused."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from tests.sharding import staged
from tests.sharding.mixtures import Run, seeded
from tests.sharding.oracle import assert_near, failures_of, local
from tests.sharding.staged import Block, Language, assert_same, gradient, pair, plain_loss, text, token_loss
from tests.sharding.test_transformers import gpt2, llama

TWO = pk.Mesh(pp=2)
Tied = partial(Language, tied=True)


def plan_with(**options):
    return pk.ShardingPlan(TWO, pipeline=pk.Pipeline("pp", **options))


def padded(step):
    """Rows of unequal counts, padded on the left, so that a stage without the mask would be wrong."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(23, (5, 5 + step), generator=generator)
    mask = torch.arange(5 + step) >= torch.tensor([[0], [2], [1], [3], [0]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def trains(build, **options):
    Run(build, TWO, padded, tolerance=1e-4, **options).train(2)  # Their norms and losses use float32.


def gemma():
    """It scales its embeddings, ties its ends, and has a sliding window in its first layer only."""
    model = llama("Gemma2", sliding_window=2)
    assert len(set(model.config.layer_types)) == 2
    return model


def adapted():
    import peft

    return peft.get_peft_model(
        llama(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


def checkpointing():
    model = llama(use_cache=False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Renamed within version 5.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def a_direct_call_gives_every_rank_the_output():
    run = Run(llama, TWO, padded)
    with torch.no_grad():
        found, expected = (model(**padded(0)).logits for model in (run.model, run.oracle))
    assert_near(found, expected, 1e-6, "logits")


def generates():
    run, ids = Run(llama, TWO, padded), torch.arange(8).view(2, 4) + 3
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "use_cache": False}
    assert torch.equal(run.model.generate(ids, **options), run.oracle.generate(ids, **options))


def refuses_a_cache():
    with pytest.raises(pk.ShardingError, match="pass use_cache=False"):
        Run(llama, TWO, padded).model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2)


def two_calls_accumulate():
    plain, model = pair(Tied, plan_with(microbatches=3))
    for step in range(2):
        plain_loss(plain, text(step)).backward()
        pk.forward_backward(model, text(step), token_loss)
    assert_same(model, plain, gradient)


def goes_on_after_a_fault():
    """No loss or gradient of the failed step is left."""
    plain, model = pair(Tied, plan_with(microbatches=3))
    calls = []

    def failing(logits, batch):
        calls.append(None)
        if len(calls) == 2:
            raise KeyError("injected")
        return token_loss(logits, batch)

    with pytest.raises(KeyError if dist.get_rank() else pk.ShardingError, match="injected"):
        pk.forward_backward(model, text(0), failing)
    (expected := plain_loss(plain, text(1))).backward()
    assert_near(pk.forward_backward(model, text(1), token_loss), expected.detach(), 1e-9, "loss")
    assert_same(model, plain, gradient)


def allocates_only_its_stage():
    with torch.device("meta"):
        model = Language()
    pk.shard(model, plan_with(), init=True)
    held = {
        name.rpartition(".")[0] for name, p in model.named_parameters() if local(p).untyped_storage().nbytes()
    }
    outer = {".".join(name.split(".")[:2]) for name in held}
    assert (
        outer
        == [{"embed", "blocks.0", "blocks.1"}, {"blocks.2", "blocks.3", "norm", "head"}][dist.get_rank()]
    )


class Dropping(Block):
    def forward(self, x, mask=None):
        kept = nn.functional.dropout(torch.ones(64), 0.5)
        MASKS.append(kept.tolist())
        return super().forward(x, mask) * kept.mean()


MASKS = []


def stages_and_steps_draw_other_masks():
    _, model = pair(partial(Language, 2, block=Dropping), plan_with())
    torch.manual_seed(0)
    for step in range(2):
        pk.forward_backward(model, text(step), token_loss)
    everyone = [None, None]
    dist.all_gather_object(everyone, MASKS)
    assert len({tuple(mask) for masks in everyone for mask in masks}) == 8


def frozen_start():
    model = Language()
    for module in (model.embed, *model.blocks[:2]):
        module.requires_grad_(False)
    return model


class Gained(Block):
    def __init__(self, index):
        super().__init__(index)
        self.gain = nn.Parameter(torch.tensor(0.5 + index))

    def forward(self, x, mask=None):
        return super().forward(x, mask) * self.gain


def scalars_are_trained_and_saved(path):
    build = partial(Language, block=Gained)
    plain, model, optimizers = staged.train(build, plan_with())
    pk.save(path, {"model": model, "optimizer": optimizers[0]})
    _, resumed = pair(build, plan_with(cuts=["blocks.1"]))
    pk.load(path, {"model": resumed, "optimizer": staged.adamw(resumed)})
    assert_same(resumed, plain, torch.detach)


def compiled_blocks():
    plain, model = pair(Tied, plan_with())
    for block in model.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    plain_loss(plain, text(0)).backward()
    pk.forward_backward(model, text(0), token_loss)
    assert_same(model, plain, gradient)


def the_check_names_a_faulty_block():
    def faulty(model):
        pk.shard(model, plan_with())
        model.blocks[3].scale = 1.0
        return model

    report = pk.check(seeded(Language), faulty, text(0), token_loss)
    assert (report.ok, report.first) == (False, "blocks.3"), report


def refuses(message, call):
    with pytest.raises(pk.ShardingError, match=message):
        call(pair(Language, plan_with())[1])


class Backwards(Language):
    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for block in [*self.blocks, *self.blocks]:
            x = block(x, mask)
        return self.head(x)


def refuses_blocks_that_run_twice():
    _, model = pair(Backwards, plan_with())
    with pytest.raises(pk.ShardingError, match="does not run its blocks once in a row"):
        pk.forward_backward(model, text(0), token_loss)
    assert all(param.grad is None for param in model.parameters())


CASES = {
    "Llama with padding and ignored labels": partial(trains, llama),
    "scaled embeddings, tied ends and settings for each layer": partial(trains, gemma, dtype=torch.float32),
    "GPT-2": partial(trains, gpt2),
    "LoRA": partial(trains, adapted),
    "transformers' checkpointing": partial(trains, checkpointing),
    "a direct call": a_direct_call_gives_every_rank_the_output,
    "generate": generates,
    "generate with a cache": refuses_a_cache,
    "two calls accumulate": two_calls_accumulate,
    "a fault": goes_on_after_a_fault,
    "allocation": allocates_only_its_stage,
    "dropout": stages_and_steps_draw_other_masks,
    "a frozen stage": partial(staged.train, frozen_start, plan_with()),
    "cuts by hand": partial(staged.train, Tied, plan_with(cuts=["blocks.3"])),
    "Python's random numbers": partial(staged.train, staged.DrawsInPython, plan_with(microbatches=1)),
    "compiled blocks": compiled_blocks,
    "the check finds a fault": the_check_names_a_faulty_block,
    "a call with gradients": partial(refuses, "Train with pk.forward_backward", lambda m: m(text(0)["ids"])),
    "a block by itself": partial(
        refuses, "only within the whole model", lambda m: m.blocks[0](torch.ones(8))
    ),
    "other rows on each stage": partial(
        refuses,
        "give them the same rows",
        lambda m: pk.forward_backward(m, text(dist.get_rank()), token_loss),
    ),
    "blocks that run twice": refuses_blocks_that_run_twice,
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    path = tmp_path_factory.mktemp("pipelines") / "scalars"
    return failures_of(2, CASES | {"0-d parameters": partial(scalars_are_trained_and_saved, path)})


@pytest.mark.parametrize("case", [*CASES, "0-d parameters"])
def test_on_two_ranks(failures, case):
    assert not failures[case], failures[case]


def blocks_of(model, **options):
    return [len(stage.blocks) for stage in plan_with(**options).resolve(model).stages]


def test_a_large_head_leaves_its_stage_fewer_blocks():
    model = Language(6)
    model.head = nn.Linear(staged.WIDTH, 60)
    assert blocks_of(model) == [4, 2]


def test_a_large_embedding_costs_no_time():
    model = Language(6)
    model.embed, model.head = nn.Embedding(10_000, staged.WIDTH), nn.Linear(staged.WIDTH, 1)
    assert blocks_of(model) == [3, 3]


def test_cuts_name_the_first_block_of_a_stage():
    assert blocks_of(Language(6), schedule="interleaved", cuts=["blocks.1", "blocks.2", "blocks.5"]) == [
        1,
        1,
        3,
        1,
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "dualpipe"}, "The schedules are: 'gpipe'"),
        ({"microbatches": 0}, "at least 1"),
        ({"stages_per_rank": 2}, "'interleaved' and 'zero_bubble' take any number"),
        ({"cuts": ["blocks.1", "blocks.2"]}, "has 2 stages, but 2 cuts make 3"),
        ({"cuts": ["blocks.0"]}, "leave a stage without a block"),
        ({"cuts": ["norm"]}, "it is no block"),
        ({"cuts": ["blocks.*"]}, "Name one"),
        ({"cuts": ["block.1"]}, r"blocks\.1"),
        ({"place": {"head": 2}}, "the stages are 0 to 1"),
        ({"schedule": "interleaved", "stages_per_rank": 3}, "into 6 stages: it has 4 blocks"),
    ],
)
def test_a_bad_pipeline_is_refused(options, message):
    with pytest.raises(pk.ShardingError, match=message):
        blocks_of(Language(), **options)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(pk.ShardingError, match="Use fully_shard for this axis"):
        blocks_of(Block())

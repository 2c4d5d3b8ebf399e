"""forward_backward and plan.share, beside one process that has the whole batch."""

import copy
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import parakit as pk
from tests.sharding.models import MLP
from tests.sharding.oracle import failures_of

GRID, LINE = pk.Mesh(dp=2, tp=2), pk.Mesh(dp=4)
PAIR = {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}
PLANS = {
    "FSDP": pk.ShardingPlan(LINE, fully_shard="dp", units={MLP}),
    "FSDP over tensor parallelism, summed": pk.ShardingPlan(GRID, PAIR, fully_shard="dp", grad_reduce="sum"),
    "copies": pk.ShardingPlan(LINE, replicate="dp"),
    "rows along both axes": pk.ShardingPlan(GRID, PAIR, fully_shard="dp", batch=("dp", "tp")),
    "one batch for all": pk.ShardingPlan(pk.Mesh(tp=4), PAIR),
}


def stock_fsdp(model):
    model.gain.data = model.gain.data[None]  # It takes no 0-d parameter.
    return fully_shard(model)


BY_HAND = {
    "replicate": pk.replicate,
    "replicate, summed": partial(pk.replicate, grad_reduce="sum"),
    "DDP": nn.parallel.DistributedDataParallel,
    "fully_shard": stock_fsdp,
}


class Language(nn.Module):
    """It computes its own loss, in one of the ways that models do."""

    def __init__(self, scores="next"):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mlp, self.scores = nn.Embedding(11, 4), MLP(4, 6, 11), scores
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.double()

    def forward(self, input_ids, labels=None):
        assert len(input_ids), "Like many models, this one needs a row."
        logits = self.mlp(self.embed(input_ids)) * self.gain
        if labels is None:
            return logits
        if self.scores != "same":
            logits, labels = logits[:, :-1], labels[:, 1:]
        if self.scores == "next, by hand":
            picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
            return {"loss": -(picked * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)}
        return SimpleNamespace(loss=F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def padded(rows):
    """Rows of very different lengths. The first has no label at all."""
    ids = torch.randint(11, (rows, 6), generator=torch.Generator().manual_seed(rows))
    lengths = torch.tensor([0, 6, 2, 5, 3, 6, 1, 4, 2])[:rows] if rows > 1 else torch.tensor([4])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(6) >= lengths[:, None], -100)}


def own_loss(model, batch):
    output = model(**batch)
    return output["loss"] if isinstance(output, dict) else output.loss


def assert_same_gradients(model, plain):
    for param, whole in zip(model.parameters(), plain.parameters(), strict=True):
        found = param.grad
        if hasattr(found, "to_local"):
            found = pk.reshard(found, pk.Layout(pk.layout_of(found).mesh)).to_local()
        assert_close(found.view_as(whole), whole.grad, rtol=1e-9, atol=1e-12)


def as_one_process(parallelise, plan, scores="next"):
    """Gradients add up over the calls, as those of `backward` do."""
    plain, model = Language(scores), parallelise(Language(scores))
    for rows, microbatches in ((9, 1), (9, 3), (3, 2), (1, 1)):
        expected = own_loss(plain, padded(rows))
        expected.backward()
        found = pk.forward_backward(model, plan.share(padded(rows)), microbatches=microbatches)
        assert_close(found, expected.detach())
    assert_same_gradients(model, plain)


def planned(plan, scores="next"):
    as_one_process(partial(pk.shard, plan=plan), plan, scores)


def with_a_loss_function(kind):
    def mean(logits, batch):
        return logits.square().mean()

    def pair(logits, batch):
        labels = batch[1] if isinstance(batch, tuple) else batch["targets"]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels >= 0).sum()

    ids, labels = padded(7).values()
    batch, loss_fn = {
        "tensor": (ids, mean),
        "tuple": ((ids, labels), pair),
        "dict": ({"input_ids": ids, "targets": labels}, pair),
    }[kind]
    plain = Language() if kind == "dict" else nn.Sequential(Language())
    model = pk.shard(copy.deepcopy(plain), PLANS["FSDP"])
    expected = loss_fn(plain(ids), batch)
    expected = expected if loss_fn is mean else expected[0] / expected[1]
    expected.backward()
    assert_close(pk.forward_backward(model, PLANS["FSDP"].share(batch), loss_fn, microbatches=2), expected)
    assert_same_gradients(model, plain)


def one_reduction(plan):
    def reductions(**options):
        model = pk.shard(Language(), plan)
        with torch.profiler.profile(record_shapes=True) as profile:
            pk.forward_backward(model, plan.share(padded(9)), **options)
        sums = [e for e in profile.events() if e.name in ("gloo:all_reduce", "gloo:reduce_scatter")]
        return sum(event.input_shapes[0][0] > 20 for event in sums)

    assert reductions(microbatches=3) == reductions() == reductions(microbatches=3, reduce_once=False) / 3 > 0


def an_evaluation_set_that_does_not_divide():
    plan, data = PLANS["FSDP"], padded(9)
    model = pk.shard(Language(), plan)
    samples = [{name: rows[index] for name, rows in data.items()} for index in range(9)]
    loader = torch.utils.data.DataLoader(samples, batch_sampler=pk.Sampler(samples, plan, 7))
    with torch.no_grad():
        results = [pk.forward_backward(model, batch, return_count=True) for batch in loader]
    found = sum(loss * count for loss, count in results) / sum(count for _, count in results)
    assert_close(found, own_loss(Language(), data).detach())
    assert all(param.grad is None for param in model.parameters())


def a_gradient_scaler():
    plain, model = Language(), pk.shard(Language(), PLANS["copies"])
    expected = own_loss(plain, padded(9))
    (expected * 8).backward()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert_close(pk.forward_backward(model, PLANS["copies"].share(padded(9)), grad_scaler=scaler), expected)
    assert_same_gradients(model, plain)


def a_plain_model_stays_on_its_rank():
    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        batch = padded(dist.get_rank() + 2)
        assert_close(pk.forward_backward(Language(), batch), own_loss(Language(), batch))


def microbatches_after_no_sync_are_refused(plan):
    model = pk.shard(Language(), plan)
    model.set_requires_gradient_sync(False)
    pk.forward_backward(model, plan.share(padded(9)))
    model.set_requires_gradient_sync(True)
    with pytest.raises(pk.ShardingError, match="Pass all rows in one call"):
        pk.forward_backward(model, plan.share(padded(9)), microbatches=2)


CASES = {
    **{name: partial(planned, plan) for name, plan in PLANS.items()},
    **{name: partial(as_one_process, how, PLANS["copies"], "next, by hand") for name, how in BY_HAND.items()},
    **{f"labels: {how}": partial(planned, PLANS["copies"], how) for how in ("same", "next, by hand")},
    **{f"loss_fn on a {kind}": partial(with_a_loss_function, kind) for kind in ("tensor", "tuple", "dict")},
    **{f"one reduction, {name}": partial(one_reduction, PLANS[name]) for name in ("FSDP", "copies")},
    **{
        f"after no_sync, {name}": partial(microbatches_after_no_sync_are_refused, PLANS[name])
        for name in ("FSDP", "copies")
    },
    "evaluation": an_evaluation_set_that_does_not_divide,
    "GradScaler": a_gradient_scaler,
    "a plain model": a_plain_model_stays_on_its_rank,
}


@pytest.fixture(scope="module")
def failures(run_ranks):
    return failures_of(4, CASES)


@pytest.mark.parametrize("case", CASES)
def test_on_four_ranks(failures, case):
    assert not failures[case], failures[case]


def test_a_compiled_model_counts_its_labels():
    model, plain = Language(), Language()
    found = pk.forward_backward(torch.compile(model, backend="eager"), padded(9), microbatches=2)
    assert_close(found, own_loss(plain, padded(9)))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (padded(2)["input_ids"], {}, "returned a Tensor without a loss.*loss_fn"),
        (padded(2)["input_ids"], {"loss_fn": lambda y, _: y}, r"one number.*shape \(2, 6, 11\)"),
        (padded(2), {"microbatches": 0}, "number of parts"),
        (padded(2)["input_ids"][:0], {}, "no rows on any rank"),
        ({"text": "abc"}, {}, "no tensor with rows"),
    ],
)
def test_mistakes(batch, options, message):
    with pytest.raises(pk.ShardingError, match=message):
        pk.forward_backward(Language(), batch, **options)


def test_shares_cover_the_batch_in_order():
    plan = pk.ShardingPlan(pk.Mesh(tp=2, dp=3), fully_shard="dp")
    batch = {"x": (torch.arange(4), torch.tensor(7)), "text": list("abcd"), "use_cache": False}
    shares = [plan.share(batch, rank) for rank in range(6)]
    assert [share["x"][0].tolist() for share in shares] == [[0, 1], [2], [3]] * 2
    assert shares[1] == {"x": (torch.tensor([2]), torch.tensor(7)), "text": ["c"], "use_cache": False}


def test_tensors_of_different_lengths_cannot_be_shared():
    with pytest.raises(pk.ShardingError, match=r"first tensor has 4, but batch\['b'\] has 3"):
        PLANS["copies"].share({"a": torch.ones(4), "b": torch.ones(3)}, rank=0)


def test_a_share_needs_a_process_group():
    with pytest.raises(pk.ShardingError, match="no process group"):
        PLANS["copies"].share(torch.ones(4))

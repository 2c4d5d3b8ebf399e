"""Experts in a user's own model, beside one process in float64."""

import warnings
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from parakit import Expertwise, Mesh, ShardingPlan
from tests.sharding.mixtures import WIDTH, Layer, Mixture, Network, Run, Stacked, rows, seeded
from tests.sharding.models import MLP
from tests.sharding.oracle import assert_near, failures_of, in_order, local, partly_swept

KINDS = ("stacked", "skipping")
SPREAD = {"*.experts": Expertwise("ep")}
TWO = Mesh(dp=2, ep=2)
IN_PARTS = {"batch": partial(rows, count=7), "model": {"balance": 1.0}, "steps": 3}


def trains(loop, mesh=TWO, model=None, steps=2, step=None, **options):
    Run(partial(Network, loop, **model or {}), mesh, **options).train(steps, **step or {})


def trains_by_plan(loop, mesh, **options):
    trains(loop, ShardingPlan(mesh, SPREAD, **options))


def spreads_along(axes, mesh, **options):
    run = Run(partial(Network, "stacked", balance=1.0), mesh, lambda n: rows(n).repeat(1, 3, 1), **options)
    assert run.train(2).plan.styles["*.experts"] == Expertwise(axes)


def holds_only_its_own(loop, mesh, share):
    model = Run(partial(Network, loop), mesh).model
    sizes = [
        (local(p).numel(), p.numel())
        for name, p in model.named_parameters()
        if ".experts." in name and "norm" not in name
    ]
    everyone = [None] * 4
    dist.all_gather_object(everyone, sum(mine for mine, _ in sizes))
    total = sum(whole for _, whole in sizes)
    assert sum(everyone) == total * share * 4
    assert loop != "stacked" or max(everyone) == total * share


def counts_tokens(loop, mesh, balance=0.0, **options):
    run = Run(
        partial(Network, loop, balance=balance), mesh, partial(rows, count=8), recompute={Layer}, **options
    )
    chosen = []
    run.oracle.layers[0].mixture.router.register_forward_hook(
        lambda *call: chosen.append(call[2].topk(2).indices)
    )
    load = pk.expert_load(run.train(2).model, reset=True)
    expected = torch.cat(chosen).flatten().bincount(minlength=4).numpy()
    name = "layers.0.mixture.experts"
    assert load.counts[name].sum(0).tolist() == expected.tolist()
    for ranks in set(load.owners[name]):
        own = [owners == ranks for owners in load.owners[name]]
        copies = mesh.axes.get("tp", 1) if loop != "stacked" else 1
        assert load.received(name)[list(ranks)].sum() == expected[own].sum() * copies
    assert load.to_frame().tokens.sum() == 2 * expected.sum()
    assert not pk.expert_load(run.model).counts[name].any()


def passes_the_check(loop):
    model = seeded(partial(Network, loop))
    report = pk.check(model, pk.auto_plan(model, TWO), rows(0))
    assert report.ok, report


def resumes(loop, folder):
    build = partial(Network, loop, count=5)
    first = Run(build, TWO).train(2)
    pk.save(folder / loop, first.state)
    second = Run(build, Mesh(rep=2, ep=2))
    pk.load(folder / loop, second.state)
    second.oracle, second.oracle_optimizer, second.steps = first.oracle, first.oracle_optimizer, 2
    second.train(2)


def starts_on_meta(loop):
    def build():
        return Network(loop)

    with torch.device("meta"):
        model = build()
    torch.manual_seed(0)
    pk.shard(model, pk.auto_plan(model, TWO), init=lambda m: [p.data.fill_(0.5) for p in m.parameters(False)])
    assert all(local(p).eq(0.5).all() for p in model.parameters())


def computes_in_bfloat16(loop, mesh):
    model = seeded(partial(Network, loop, count=2), torch.float32)
    expected = model(rows(0).float())["loss"].detach()
    plan = pk.auto_plan(model, mesh, param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    seen = set()
    inner = (
        model.layers[0].mixture.experts.norm if loop == "stacked" else model.layers[0].mixture.experts[0].up
    )
    inner.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    assert_near(
        pk.forward_backward(pk.shard(model, plan), plan.share(rows(0).float())), expected, 0.1, "loss"
    )
    assert seen <= {torch.bfloat16}
    assert {p.grad.dtype for p in model.parameters() if p.grad is not None} == {torch.float32}


def evaluates_then_trains(loop):
    run = Run(partial(Network, loop), TWO)
    with torch.inference_mode():
        loss = pk.forward_backward(run.model, run.plan.share(rows(0)))
    assert_near(loss, run.oracle(rows(0))["loss"].detach(), 1e-9, "loss")
    run.train(1)


def gives_input_gradients_alone(loop):
    run = Run(partial(Network, loop), ShardingPlan(Mesh(ep=4), SPREAD, replicate="ep"))
    x = run.plan.share(rows(0, 4)).requires_grad_()
    found, expected = (torch.autograd.grad(m(x)["loss"], x)[0] for m in (run.model, run.oracle))
    assert_near(found, expected, 1e-9, "gradient")


def frozen(loop, part):
    model = Network(loop)
    for name, param in model.named_parameters():
        param.requires_grad_(("mixture.experts" in name) != (part == "experts"))
    return model


class Answers(nn.Module):
    """Takes and returns several things, and keeps a count."""

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale, *, flip=False, note=""):
        self.calls = self.calls + 1
        return {
            "y": self.layer(x.flip(-1) if flip else x) * scale * self.gain,
            "rows": len(x),
            "signs": x > 0,
        }


class TwoLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.text_experts = nn.ModuleList(Answers() for _ in range(2))
        self.image_experts = nn.ModuleDict({name: Answers() for name in "abc"})
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        results = []
        for row in x:
            experts = list(self.text_experts if row[0, 0] > 0 else self.image_experts.values())
            answer = experts[int(row[0, 1] > 0)](row, row.sum(), flip=True, note="long" * 300)
            results.append(answer["y"] * answer["signs"] / answer["rows"])
        return {"loss": self.head(torch.stack(results)).sin().mean()}


def takes_any_arguments():
    run = Run(TwoLists, TWO).train(2)
    calls = torch.tensor(float(sum(local(buffer).sum() for buffer in run.model.buffers())))
    dist.all_reduce(calls)
    assert calls == 10
    torch.testing.assert_close(pk.full_parameters(run.model), dict(run.oracle.named_parameters()))


def refuses_a_call_from_outside():
    model = Run(partial(Network, "skipping"), TWO).model
    with pytest.raises(pk.ShardingError, match=r"Expert 1 of 'layers.0.mixture.experts' was called out"):
        model.layers[0].mixture.experts[1](torch.ones(2, WIDTH))


def refuses_other_routing():
    model = pk.shard(nn.Sequential(Stacked(4)), ShardingPlan(Mesh(ep=4), {"0": Expertwise("ep")}, batch="ep"))
    with pytest.raises(pk.ShardingError, match=r"got \(2, 6\), \(2, 4\), \(2, 4\), but must take"):
        model[0](torch.ones(2, WIDTH), torch.ones(2, 4), torch.ones(2, 4))


def for_both(**cases):
    return {f"{name}, {kind}": partial(case, kind) for name, case in cases.items() for kind in KINDS}


def quietly(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        case()


CASES = {
    **for_both(
        five_steps=partial(trains, steps=5),
        only_ep=partial(trains, mesh=Mesh(ep=4)),
        ep_first=partial(trains, mesh=in_order(Mesh(ep=2, dp=2), [2, 0, 3, 1])),
        copies=partial(trains, mesh=Mesh(rep=2, ep=2)),
        tp=partial(trains, mesh=Mesh(ep=2, tp=2)),
        cp=partial(trains, mesh=Mesh(ep=2, cp=2), model={"balance": 1.0}),
        sequence=partial(trains, mesh=Mesh(ep=2, tp=2), model={"balance": 1.0}, sequence="tp"),
        sequence_with_copies=partial(
            trains, mesh=Mesh(ep=2, tp=2), sequence="tp", styles={"*.experts": Expertwise("ep")}
        ),
        no_fsdp=partial(trains_by_plan, mesh=TWO, replicate="dp", batch=("dp", "ep")),
        fsdp_on_one_axis=partial(trains_by_plan, mesh=TWO, fully_shard="dp", batch=("dp", "ep")),
        every_layer_a_unit=partial(trains, units={nn.Linear, MLP, Mixture}),
        sum=partial(trains, grad_reduce="sum"),
        sum_with_copies=partial(trains, mesh=Mesh(rep=2, ep=2), grad_reduce="sum"),
        uneven_counts=partial(trains, model={"count": 5}),
        one_expert_a_rank=partial(trains, model={"count": 2}),
        a_rank_gets_no_token=partial(trains, model={"only": [0, 1]}),
        a_rank_brings_no_row=partial(trains, batch=partial(rows, count=3), model={"balance": 1.0}),
        auxiliary_loss=partial(trains, model={"balance": 1.0}),
        microbatches=partial(trains, batch=partial(rows, count=7), step={"microbatches": 2}),
        microbatches_with_copies=partial(
            trains, mesh=Mesh(rep=2, ep=2), batch=partial(rows, count=7), step={"microbatches": 2}
        ),
        auxiliary_loss_in_microbatches=partial(trains, **IN_PARTS, step={"microbatches": 2}),
        auxiliary_loss_in_recomputed_microbatches=partial(
            trains, **IN_PARTS, recompute={Layer}, microbatches=3
        ),
        auxiliary_loss_in_a_pipeline=partial(trains, **IN_PARTS, mesh=Mesh(pp=2, ep=2)),
        counts_with_two_passes=partial(counts_tokens, mesh=TWO, balance=1.0, microbatches=2),
        counts_in_a_pipeline=partial(counts_tokens, mesh=Mesh(pp=2, ep=2)),
        recomputed_blocks=partial(trains, recompute={Layer}),
        recomputed_mixtures=partial(trains, recompute={Mixture}),
        recomputed_within=partial(trains, recompute={nn.Linear, nn.LayerNorm}),
        frozen_experts=lambda kind: Run(partial(frozen, kind, "experts"), TWO).train(2),
        only_experts_train=lambda kind: Run(partial(frozen, kind, "rest"), TWO).train(2),
        bfloat16=partial(computes_in_bfloat16, mesh=TWO),
        bfloat16_with_copies=partial(computes_in_bfloat16, mesh=Mesh(rep=2, ep=2)),
        half_with_ep_of_2=partial(holds_only_its_own, mesh=Mesh(rep=2, ep=2), share=0.5),
        no_copies_along_dp=partial(holds_only_its_own, mesh=TWO, share=0.25),
        counts=partial(counts_tokens, mesh=TWO),
        counts_with_tp=partial(counts_tokens, mesh=Mesh(ep=2, tp=2)),
        check=passes_the_check,
        meta=starts_on_meta,
        evaluation=evaluates_then_trains,
        input_gradients=gives_input_gradients_alone,
    ),
    **{
        loop: partial(trains, loop)
        for loop in ("every", "busiest_first", "token_by_token", "dense", "choosy")
    },
    "a rank calls no expert, under recompute": partial(trains, "choosy", recompute={Mixture}),
    "choices beyond the last expert": partial(trains, "stacked", model={"extra": 2}),
    "a sequence too short to split": partial(
        trains, "stacked", Mesh(ep=2, cp=2), batch=lambda n: rows(n)[:, :1]
    ),
    "along cp, without ep": partial(spreads_along, "cp", Mesh(dp=2, cp=2)),
    "along cp and the sequence, without ep": partial(
        spreads_along, ("cp", "tp"), Mesh(cp=2, tp=2), sequence="tp"
    ),
    "one batch for all ranks": partial(trains_by_plan, "stacked", Mesh(ep=4)),
    "two lists, any arguments": takes_any_arguments,
    "a call from outside": refuses_a_call_from_outside,
    "other routing": refuses_other_routing,
}


USUAL_FOR_LISTS = ("five_steps", "a_rank", "auxiliary_loss,", "counts,", "half_with", "resumes")
NAMES, launched_with = partly_swept(
    [*CASES, *for_both(resumes=resumes)],
    lambda name: (
        name.startswith(("sum", "bfloat16_with", "microbatches_with", "recomputed_mix", "counts_with"))
        or (name.endswith(", skipping") and not name.startswith(USUAL_FOR_LISTS))
    ),
)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    cases = CASES | for_both(resumes=partial(resumes, folder=tmp_path_factory.mktemp("experts")))
    return cache(lambda names: failures_of(4, {name: partial(quietly, cases[name]) for name in names}, 280))


@pytest.mark.parametrize("case", NAMES)
def test_on_four_ranks(failures, case):
    assert not failures(launched_with(case))[case], failures(launched_with(case))[case]

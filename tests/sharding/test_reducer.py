"""The bucketed reduction that `replicate=`, `batch=` and `pk.replicate` share, beside one process."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parakit as pk
from tests.sharding.oracle import failures_of

PAIR = pk.Mesh(dp=2)
WAYS = {
    "replicate=": lambda model, **options: pk.shard(model, pk.ShardingPlan(PAIR, replicate="dp", **options)),
    "batch=": lambda model, **options: pk.shard(model, pk.ShardingPlan(PAIR, batch="dp", **options)),
    "pk.replicate": pk.replicate,
    "small buckets": partial(pk.replicate, bucket_cap_mb=1e-5),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)).double()

    def forward(self, x, route=(0, 1, 2, 3), reentrant=False):
        for index in route:
            layer = self.layers[index]
            x = (checkpoint(layer, x, use_reentrant=True) if reentrant else layer(x)).tanh()
        return x


def rows(rank):
    return (torch.arange(3.0 * (rank + 2)).double().view(-1, 3).cos() + rank).requires_grad_()


def gradients(model):
    return [param.grad for param in model.parameters()]


def compare(model, plain, loss_of, divisor=2):
    for rank in range(2):
        (loss_of(plain, rank) / divisor).backward()
    loss_of(model, dist.get_rank()).backward()
    assert_close(gradients(model), gradients(plain), rtol=1e-9, atol=1e-12)


@contextmanager
def reductions():
    """Lists the all_reduces of gradients. Like NCCL, it refuses sparse ones."""
    sizes, all_reduce = [], dist.all_reduce

    def record(tensor, *args, **kwargs):
        assert not tensor.is_sparse
        sizes.extend([tensor.numel()] if tensor.is_floating_point() else [])
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", record):
        yield sizes


def one_message_for_all_parameters(way):
    for reentrant in (False, True):
        with reductions() as sizes:
            compare(way(Net()), Net(), lambda model, rank, r=reentrant: model(rows(rank), reentrant=r).sum())
        assert sum(sizes) == 48
        assert len(sizes) == (8 if isinstance(way, partial) else 1)


def modules_in_another_order_on_each_rank(way):
    compare(
        way(Net()), Net(), lambda model, rank: model(rows(rank), [(0, 1, 2, 3), (3, 1, 0, 2)][rank]).sum()
    )


def a_layer_in_two_reentrant_checkpoints(way):
    compare(way(Net()), Net(), lambda model, rank: model(rows(rank), (3, 0, 1, 2, 3), reentrant=True).sum())


def a_layer_that_no_rank_uses(way):
    compare(way(Net()), Net(), lambda model, rank: model(rows(rank), (0, 3)).sum())


def a_layer_that_one_rank_uses(way):
    def loss_of(model, rank):
        return model(rows(rank), (0, 2 + rank)).sum()

    model = way(Net())
    with pytest.raises(pk.ShardingError, match=r"Only some ranks used 'layers\.2\.weight'.*find_unused"):
        loss_of(model, dist.get_rank()).backward()
    model.zero_grad()
    compare(pk.replicate(model, find_unused_parameters=True), Net(), loss_of)


def a_gradient_penalty(way):
    def loss_of(model, rank):
        x = rows(rank)
        y = model(x).sum()
        slopes = torch.autograd.grad(y, [x, model.layers[1].weight], create_graph=True)
        return y + sum(slope.square().sum() for slope in slopes)

    compare(way(Net()), Net(), loss_of)
    compare(way(Net(), grad_reduce="sum"), Net(), loss_of, divisor=1)


def sparse_gradients(way):
    def loss_of(model, rank):
        return model(torch.tensor([[4], [2, 4, 7, 7]][rank])).square().sum()

    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 9)).double()
    model = way(copy.deepcopy(plain))
    for _ in range(2):
        (loss_of(plain, 0) / 2 + loss_of(plain, 1) / 2).backward()
        with reductions():
            loss_of(model, dist.get_rank()).backward()
    found, expected = (each[0].weight.grad.coalesce() for each in (model, plain))
    assert_close(found, expected)


def after_a_failed_backward_pass(way):
    model, x = way(Net()), rows(0) * 1
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    model.zero_grad()
    compare(model, Net(), lambda model, rank: model.forward(rows(rank)).sum())


def an_optimizer_within_the_backward_pass(way):
    def step(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    model, plain = way(Net()), Net()
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(partial(step, torch.optim.SGD([param], lr=0.1)))
    model(rows(dist.get_rank())).sum().backward()
    (plain(rows(0)).sum() / 2 + plain(rows(1)).sum() / 2).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    assert_close(model.state_dict(), plain.state_dict())
    assert gradients(model) == [None] * 8


def torchs_comm_hooks():
    for state, hook in (
        (None, default_hooks.fp16_compress_hook),
        (powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
    ):
        model, plain = pk.replicate(Net()), Net()
        model.register_comm_hook(state, hook)
        (plain(rows(0)).sum() / 2 + plain(rows(1)).sum() / 2).backward()
        for _ in range(3):
            model.zero_grad()
            model(rows(dist.get_rank())).sum().backward()
            assert_close(gradients(model), gradients(plain), rtol=2e-3, atol=2e-3)


def reduce_dtype():
    model, plain = WAYS["replicate="](Net(), reduce_dtype=torch.bfloat16), Net()
    model(rows(0)).sum().backward()
    plain(rows(0)).sum().backward()
    assert_close(gradients(model), [grad.bfloat16().double() for grad in gradients(plain)], rtol=0, atol=0)


def split_parameters_that_were_converted():
    plan = pk.ShardingPlan(pk.Mesh(dp=2, tp=1), {"layers.0": pk.Colwise("tp")}, batch="dp")
    model, plain = pk.shard(Net(), plan).float().double(), Net().float().double()
    (plain(rows(0)).sum() / 2 + plain(rows(1)).sum() / 2).backward()
    model(rows(dist.get_rank())).sum().backward()
    assert_close(model.layers[0].weight.grad.to_local(), plain.layers[0].weight.grad)


def buffers_follow_the_first_rank():
    model = pk.replicate(nn.BatchNorm1d(3).double())
    model(rows(dist.get_rank())).sum().backward()
    model.eval()(rows(0))
    assert_close(model.running_mean, rows(0).mean(0) / 10)


FOR_EACH_WAY = [
    one_message_for_all_parameters,
    modules_in_another_order_on_each_rank,
    a_layer_in_two_reentrant_checkpoints,
    a_layer_that_no_rank_uses,
    a_layer_that_one_rank_uses,
    a_gradient_penalty,
    sparse_gradients,
    after_a_failed_backward_pass,
    an_optimizer_within_the_backward_pass,
]
ONCE = [torchs_comm_hooks, reduce_dtype, split_parameters_that_were_converted, buffers_follow_the_first_rank]
CASES = {
    **{f"{case.__name__}, {name}": partial(case, WAYS[name]) for case in FOR_EACH_WAY for name in WAYS},
    **{case.__name__: case for case in ONCE},
}
del CASES["sparse_gradients, replicate="]  # A plan refuses it.


@pytest.fixture(scope="module")
def failures(run_ranks):
    return failures_of(2, CASES)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(failures, case):
    assert not failures[case], failures[case]

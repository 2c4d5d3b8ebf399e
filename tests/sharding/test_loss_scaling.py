"""GradScaler and zero_grad on sharded models, beside the plain model."""

import copy

import torch
from torch import nn

import parakit as pk
from parakit.tensors.describe import local_pieces

GRID = pk.Mesh(dp=2, tp=2)
PAIR = {"2": pk.Colwise("tp"), "3": pk.Rowwise("tp")}
TABLES = {"0": pk.Tablewise(1), "1": pk.Tablewise(2)}
PLANS = [
    pk.ShardingPlan(GRID, PAIR),
    pk.ShardingPlan(GRID, PAIR, fully_shard="dp"),
    pk.ShardingPlan(GRID, TABLES | PAIR),
]


class Net(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(8, 4), nn.Embedding(8, 4), nn.Linear(4, 8), nn.Linear(8, 4))

    def forward(self):
        ids = torch.tensor([1, 7])
        return self[3](self[2](self[0](ids) * self[1](ids)).tanh()).square().mean()


def overflow(param):
    """In the last element alone, which only some ranks hold."""
    for box, piece in local_pieces(param.grad):
        if box.ends == tuple(param.shape):
            piece[-1, -1] = torch.inf


def train(model, optimizer):
    scaler, scales = torch.amp.GradScaler("cpu"), []
    for layer in (None, 1, None, 2, None):
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(model()).backward()
        if layer:
            overflow(model[layer].weight)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def test_an_overflow_on_some_ranks_skips_the_step_on_all(run_ranks):
    def check():
        for plan in PLANS:
            plain = Net()
            model = pk.shard(copy.deepcopy(plain), plan)
            optimizer = pk.ShardedOptimizer(model.named_parameters(), torch.optim.SGD, lr=0.1, foreach=True)
            expected = train(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
            assert train(model, optimizer) == expected == [65536, 32768, 32768, 16384, 16384]
            torch.testing.assert_close(pk.full_parameters(model), dict(plain.named_parameters()))

    run_ranks(4, check)

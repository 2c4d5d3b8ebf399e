"""Models that are built on the meta device and sharded before they have values."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from tests.sharding.models import MLP, Block, Decoder, megatron
from tests.sharding.oracle import local

GRID = pk.Mesh(dp=2, tp=2)
PLAN = pk.ShardingPlan(GRID, megatron(), fully_shard="dp", units={Block})
MLP_PLAN = pk.ShardingPlan(GRID, {"*.up": pk.Colwise("tp"), "*.down": pk.Rowwise("tp")}, fully_shard="dp")
BATCH = torch.tensor([[1, 2, 3]])


def on_meta(build):
    with torch.device("meta"):
        return build()


class Scaled(MLP):
    def __init__(self):
        super().__init__(16, 32, 16)
        self.register_buffer("scale", torch.arange(16.0), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale


def test_shard_then_load(run_ranks, tmp_path):
    torch.manual_seed(0)
    plain = Decoder()
    pk.save(tmp_path / "whole", {"model": plain})
    pk.save(
        tmp_path / "part", {"model": {k: v for k, v in plain.state_dict().items() if "1.mlp.up" not in k}}
    )

    def case():
        model = on_meta(Decoder)
        specs = PLAN.specs(model)
        pk.shard(model, PLAN).to_empty(device="cpu")
        assert pk.specs_of(model) == specs
        held = sum(local(param).untyped_storage().nbytes() for param in model.parameters())
        assert held == specs.bytes_per_rank()[dist.get_rank()]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        with pytest.raises(pk.ShardingError, match=r"31 tensors never got values: 'embed\.weight'.*pk\.load"):
            model(BATCH)
        with pytest.warns(UserWarning, match="up"):
            pk.load(tmp_path / "part", {"model": model}, strict=False)
        with pytest.raises(pk.ShardingError, match=r"2 tensors never got values: 'layers\.1\.mlp\.up\.bias'"):
            model(BATCH)
        pk.load(tmp_path / "whole", {"model": model})
        assert model.head.weight is model.embed.weight
        model(BATCH).sum().backward()
        optimizer.step()
        return model(BATCH).detach()

    results = run_ranks(4, case)
    plain(BATCH).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(results, [plain(BATCH).detach()] * 4, rtol=1e-3, atol=1e-2)


def test_initialising(run_ranks):
    def stack():
        return nn.Sequential(MLP(16, 33, 16), nn.BatchNorm1d(16), MLP(16, 32, 16))

    def as_one_process():
        torch.manual_seed(0)
        plain = stack()
        torch.manual_seed(dist.get_rank())
        model = pk.shard(on_meta(stack), MLP_PLAN, init=True)
        torch.testing.assert_close(pk.full_parameters(model), dict(plain.named_parameters()), rtol=0, atol=0)
        x = torch.linspace(0, 1, 48).view(3, 16)
        torch.testing.assert_close(model.eval()(x), plain.eval()(x))

    def only_what_is_missing():
        model = stack()
        model[2] = on_meta(lambda: MLP(16, 32, 16))
        kept = model[0].up.weight.detach().clone()
        dist.broadcast(kept, 0)
        pk.shard(model, MLP_PLAN, init=lambda module: [nn.init.ones_(p) for p in module.parameters()])
        wholes = pk.full_parameters(model)
        assert torch.equal(wholes["0.up.weight"], kept)
        assert wholes["2.up.weight"].eq(1).all()

    def from_one_rank():
        torch.manual_seed(0)
        plain = Decoder()
        torch.manual_seed(0)
        model = pk.shard(on_meta(Decoder) if dist.get_rank() else Decoder(), PLAN)
        torch.testing.assert_close(model(BATCH), plain(BATCH))
        with pytest.raises(pk.ShardingError, match="Build the real model on rank 0"):
            pk.shard(Decoder() if dist.get_rank() else on_meta(Decoder), PLAN)

    def a_buffer_that_nothing_fills():
        model = pk.shard(on_meta(Scaled), MLP_PLAN, init=True)
        with pytest.raises(pk.ShardingError, match="1 tensor never got values: 'scale'"):
            model(torch.ones(16))
        model.scale = torch.arange(16.0)
        assert model(torch.ones(16)).isfinite().all()

    def after_sharding(seed, problem):
        model = pk.shard(on_meta(lambda: MLP(16, 32, 32)), MLP_PLAN).to_empty(device="cpu")
        torch.manual_seed(seed)
        model.up.reset_parameters()
        model.down.reset_parameters()
        with pytest.raises(pk.ShardingError, match=f"{problem}.*init=True"):
            model(torch.ones(16))

    def cases():
        as_one_process()
        only_what_is_missing()
        from_one_rank()
        a_buffer_that_nothing_fills()
        after_sharding(0, "repeat each other")
        after_sharding(dist.get_rank(), "copies of 'down.bias' differ")

    run_ranks(4, cases)

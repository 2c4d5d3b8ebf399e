"""Sharded tables beside replicated layers, with optimizers, clipping, checkpoints and faults."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from tests.sharding.test_embedding import arguments, assert_pieces, loss_of

STYLES = {"0": pk.Rowwise("dp"), "1": pk.Colwise("dp"), "2": pk.Tablewise(1), "3": pk.Tablewise(0)}


class Recommender(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.sparse = nn.ModuleList(nn.EmbeddingBag(13, 6, mode=mode) for mode in ("sum", "mean") * 2)
        self.dense = nn.Sequential(nn.Linear(24, 5), nn.Tanh(), nn.Linear(5, 1))
        self.double()

    def forward(self, batch, step):
        inputs = [arguments(table, batch, step) for table in self.sparse]
        return self.dense(torch.cat(pk.look_up(self.sparse, inputs), 1))


def parts_first(styles=STYLES, seed=0):
    model, mesh = Recommender(seed + dist.get_rank()), pk.Mesh(dp=dist.get_world_size())
    pk.shard(model.sparse, pk.ShardingPlan(mesh, styles, batch="dp"))
    pk.replicate(model.dense)
    return model


def whole_first():
    model, mesh = Recommender(dist.get_rank()), pk.Mesh(dp=dist.get_world_size())
    pk.shard(model, pk.ShardingPlan(mesh, {f"sparse.{name}": s for name, s in STYLES.items()}, batch="dp"))
    return pk.replicate(model, ignored_modules=[model.sparse])


def whole_first_unnamed():
    model = Recommender(dist.get_rank())
    pk.shard(model.sparse, pk.ShardingPlan(pk.Mesh(dp=dist.get_world_size()), STYLES, batch="dp"))
    return pk.replicate(model)


def train(model, optimizer, batches, steps, clip):
    """Steps on the mean loss of these batches, and returns the gradients' norms."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for batch in batches:
            (loss_of(model(batch, step)) / len(batches)).backward()
        norms.append(float(clip(model.parameters(), 0.5)))
        optimizer.step()
    return norms


def assert_same_state(model, plain):
    assert list(model.state_dict()) == list(plain.state_dict())
    for actual, whole in zip(model.parameters(), plain.parameters(), strict=True):
        assert_pieces(actual, whole.detach())


def test_both_orders_train_as_one_process_does_with_any_optimizer(run_ranks):
    def check():
        warnings.simplefilter("error")
        for build, kind, options, is_stock in [
            (parts_first, torch.optim.AdamW, {}, True),
            (whole_first, torch.optim.Adagrad, {}, True),
            (whole_first_unnamed, torch.optim.AdamW, {"foreach": True}, False),
            (parts_first, torch.optim.Adam, {"fused": True}, False),
        ]:
            model, plain = build(), Recommender()
            if is_stock:
                optimizer = kind(model.parameters(), lr=0.01, **options)
            else:
                optimizer = pk.ShardedOptimizer(model.named_parameters(), kind, lr=0.01, **options)
            norms = train(model, optimizer, [dist.get_rank()], range(5), pk.clip_grad_norm_)
            reference = kind(plain.parameters(), lr=0.01)
            assert norms == pytest.approx(
                train(plain, reference, range(4), range(5), nn.utils.clip_grad_norm_)
            )
            assert_same_state(model, plain)

    run_ranks(4, check)


def test_training_resumes_on_another_mesh_with_other_styles(run_ranks, tmp_path):
    def first_half():
        model = whole_first()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        train(model, optimizer, [dist.get_rank()], range(2), pk.clip_grad_norm_)
        pk.save(tmp_path / "saved", {"model": model, "optim": optimizer})

    def second_half():
        model = parts_first({"0": pk.Tablewise(1), "1": pk.Rowwise("dp"), "2": pk.Colwise("dp")}, seed=9)
        optimizer = pk.ShardedOptimizer(model.named_parameters(), torch.optim.AdamW, lr=0.01)
        pk.load(tmp_path / "saved", {"model": model, "optim": optimizer})
        train(model, optimizer, [dist.get_rank(), dist.get_rank() + 2], range(2, 5), pk.clip_grad_norm_)
        plain = Recommender()
        train(
            plain,
            torch.optim.AdamW(plain.parameters(), lr=0.01),
            range(4),
            range(5),
            nn.utils.clip_grad_norm_,
        )
        assert_same_state(model, plain)

    run_ranks(4, first_half)
    run_ranks(2, second_half)


@pytest.mark.slow
def test_the_step_after_a_fault_in_the_backward_pass_is_right():
    with pk.Cluster(2) as cluster:
        cluster.execute(
            "from tests.sharding.test_embedding_models import *\n"
            "model, plain = whole_first(), Recommender()\n"
            "def fail(grad):\n"
            "    assert rank == 0, 'a fault'\n"
            "hook = model.dense[0].bias.register_hook(fail)"
        )
        with pytest.raises(pk.RankError, match="a fault"):
            cluster.execute("loss_of(model(rank, 0)).backward()")
        cluster.execute(
            "hook.remove()\n"
            "for module, batches in ((model, [rank]), (plain, [0, 1])):\n"
            "    optimizer = torch.optim.SGD(module.parameters(), 0.1)\n"
            "    train(module, optimizer, batches, range(3), pk.clip_grad_norm_)\n"
            "assert_same_state(model, plain)"
        )

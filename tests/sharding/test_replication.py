import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import parakit as pk

PAIR = pk.Mesh(dp=2)


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 3)).double()


def rows(rank=None):
    rank = dist.get_rank() if rank is None else rank
    return torch.arange(3.0 * (rank + 2), dtype=torch.float64).view(-1, 3).cos() + rank


def backward(model, rank=None):
    model(rows(rank)).square().sum().backward()


def gradients(ranks, scale=None, run=backward):
    """What one process gets from these ranks' batches: by default their mean."""
    plain = layers()
    for rank in ranks:
        run(plain, rank)
    return [param.grad * (scale or 1 / len(ranks)) for param in plain.parameters()]


def assert_gradients(model, expected):
    torch.testing.assert_close([param.grad for param in model.parameters()], expected, rtol=1e-9, atol=1e-9)
    model.zero_grad()


def test_replicas_start_equal_and_reduce_however_the_backward_pass_comes(run_ranks):
    def check():
        rank, mean = dist.get_rank(), gradients([0, 1])
        for options, scale in [({}, 0.5), ({"grad_reduce": "sum", "gradient_as_bucket_view": True}, 1)]:
            model = layers(seed=rank)
            assert pk.replicate(model, bucket_cap_mb=1, **options) is model
            torch.testing.assert_close(model.state_dict(), layers().state_dict(), rtol=0, atol=0)
            backward(model)
            with model.no_sync():
                backward(model)
            backward(model)
            assert_gradients(model, gradients([0, 1] * 3, scale))

        model = pk.replicate(layers())
        with model.no_sync():
            backward(model)
            if rank == 0:  # Alone, so it must not communicate.
                with torch.no_grad():
                    model(rows())
        assert_gradients(model, gradients([rank]))
        model.forward(rows()).square().sum().backward()
        assert_gradients(model, mean)
        for loss in [model(rows()).square().sum() for _ in range(2)]:
            loss.backward()
        assert_gradients(model, gradients([0, 1] * 2, 0.5))
        for reentrant in (True, False):
            checkpoint(model, rows().requires_grad_(), use_reentrant=reentrant).square().sum().backward()
            assert_gradients(model, mean)

        compiled = torch.compile(pk.replicate(layers()), backend="eager")
        backward(compiled)
        assert_gradients(compiled, mean)

        copied = copy.deepcopy(model)
        backward(copied)
        assert_gradients(copied, mean)

        model = pk.replicate(layers().float().requires_grad_(False))
        calls = []
        model.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket))
        model.double().requires_grad_()
        backward(model)
        assert calls
        assert_gradients(model, mean)

    run_ranks(2, check)


def test_ignored_modules_and_their_children_keep_their_own_gradients(run_ranks):
    def check():
        warnings.simplefilter("error")
        mean, own = gradients([0, 1]), gradients([dist.get_rank()])
        for planned in (False, True):
            model = layers()
            if planned:
                pk.shard(model, pk.ShardingPlan(PAIR, batch="dp"))
            pk.replicate(model, ignored_modules=[model[1]])
            backward(model)
            assert_gradients(model, mean[:2] + own[2:4] + mean[4:])

        model = layers()
        pk.replicate(model[0])
        pk.replicate(model[1], grad_reduce="sum", static_graph=True)
        pk.replicate(model)
        for _ in range(3):
            backward(model)
            assert_gradients(model, mean[:2] + [grad * 2 for grad in mean[2:4]] + mean[4:])
        assert list(model.state_dict()) == list(layers().state_dict())

        norms = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)).double()
        for norm in norms:
            norm.running_mean.fill_(dist.get_rank())
        pk.replicate(norms, ignored_modules=[norms[1]])
        assert [norm.running_mean[0] for norm in norms] == [0, dist.get_rank()]

    run_ranks(2, check)


def test_replicate_along_one_axis_of_a_mesh(run_ranks):
    def check():
        rank, mesh = dist.get_rank(), pk.Mesh(dp=2, tp=2).with_ranks([3, 0, 1, 2])
        model = pk.replicate(layers(), mesh=mesh, axes="dp")
        backward(model)
        assert_gradients(model, gradients([1, 3] if rank % 2 else [0, 2]))

        mesh = pk.Mesh(dp=2, tp=2)
        for styles in ({"0.weight": pk.Layout(mesh, "tp")}, {"0": pk.Colwise("tp")}):
            model = pk.shard(layers(), pk.ShardingPlan(mesh, styles))
            with pytest.raises(pk.ShardingError, match="count it several times"):
                pk.replicate(model, grad_reduce="sum")
        pk.replicate(model, mesh=mesh, axes="dp")
        with pytest.warns(UserWarning, match=r"2 trainable parameters: '0\.weight', '0\.bias'"):
            backward(model, rank // 2)

    run_ranks(4, check)


def test_a_forgotten_parameter_gets_one_warning(run_ranks):
    def warnings_of(model, run=backward):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                run(model)
                optimizer.step()
        return [str(warning.message) for warning in caught]

    def check():
        model = layers()
        pk.replicate(model[0])
        pk.replicate(model[1])
        model[2].bias.requires_grad_(False)
        (message,) = warnings_of(model)
        assert "1 trainable parameter: '2.weight'." in message

        model = layers()
        pk.shard(model[0], pk.ShardingPlan(PAIR, {"": pk.Colwise("dp")}, batch="dp"))
        pk.replicate(model[1])
        (message,) = warnings_of(model, lambda parts: parts[2](parts[1](parts[0](rows()))).sum().backward())
        assert "one of shape (3, 3), one of shape (3,)." in message

        model = layers()
        pk.shard(model[0], pk.ShardingPlan(PAIR, fully_shard="dp"))
        pk.replicate(model[1])
        model[2] = nn.parallel.DistributedDataParallel(model[2])
        assert warnings_of(model) == []
        assert warnings_of(layers()) == []

    run_ranks(2, check)


def test_mistakes_are_errors_on_every_rank(run_ranks):
    def check():
        rank, model, tied, whole = dist.get_rank(), layers(), layers(), pk.replicate(layers())
        tied[2].weight = tied[0].weight
        by_plan = pk.shard(layers(), pk.ShardingPlan(PAIR, fully_shard="dp"))
        split = pk.shard(nn.Embedding(4, 4), pk.ShardingPlan(PAIR, {"": pk.Rowwise("dp")}))
        mistakes = [
            ("is fully sharded", fully_shard(layers()), {}),
            ("is fully sharded", by_plan, {}),
            ("is fully sharded", by_plan[0], {}),
            ("is fully sharded", split, {}),
            ("replicated already", whole[0], {}),
            ("no parameter left", model, {"ignored_modules": [model]}),
            ("is a list of modules", model, {"ignored_modules": model[1]}),
            ("not a module within", model, {"ignored_modules": [tied[0]] * rank}),
            ("Ignore both or neither", tied, {"ignored_modules": [tied[0]]}),
            ("no option 'bucket_mb'", model, {"bucket_mb": 1}),
            ("'mean' or 'sum'", model, {"grad_reduce": "avg"}),
            ("the world has 2 ranks", model, {"mesh": pk.Mesh(dp=3)}),
            ("has no values yet", nn.Linear(2, 2, device="meta"), {}),
            (r"rank 1 has weight \(3, 2\)", nn.Linear(2, 2 + rank), {}),
        ]
        for message, subject, options in mistakes:
            with pytest.raises(pk.ShardingError, match=message):
                pk.replicate(subject, **options)
        backward(pk.replicate(model))
        assert_gradients(model, gradients([0, 1]))

    run_ranks(2, check)

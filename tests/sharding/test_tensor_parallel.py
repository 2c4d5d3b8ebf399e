"""Colwise and Rowwise layers, against one process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import parakit as pk
from parakit.tensors.groups import gather_values
from tests.sharding.models import MLP, Attention, Decoder, megatron
from tests.sharding.oracle import Twins, each, features, in_order, no_fallback, ragged, tokens, train

LINE = pk.Mesh(tp=4)
STYLES = {"up": pk.Colwise("tp"), "down": pk.Rowwise("tp")}
HEADS = {**dict.fromkeys("qkv", pk.Colwise("tp")), "out": pk.Rowwise("tp")}
FUSED = {"qkv": pk.Colwise("tp"), "out": pk.Rowwise("tp")}


def widths_into(module, model, x):
    """The numbers of features that each rank holds of a module's input."""
    seen = []
    with module.register_forward_pre_hook(
        lambda _, args: seen.append(getattr(*args, "local", *args).shape[-1])
    ):
        model(x)
    return gather_values(seen[-1])


def test_megatron_mlp(run_ranks):
    def cases():
        for order in ([0, 1, 2, 3], [2, 3, 0, 1], [3, 2, 1, 0]):
            plan = pk.ShardingPlan(in_order(LINE, order), STYLES)
            for hidden, pieces in ((12, [3, 3, 3, 3]), (13, [4, 4, 4, 1]), (5, [2, 2, 1, 0])):
                model = train(partial(MLP, hidden=hidden), plan, features(6, 17)).model
                found = widths_into(model.down, model, torch.ones(2, 17).double())
                assert [found[rank] for rank in plan.mesh.ranks] == pieces
        plan = pk.ShardingPlan(LINE, STYLES)
        for shape in ((17,), (2, 3, 17), (2, 1, 4, 17), (0, 17)):
            train(MLP, plan, features(*shape))
        for dtype in (torch.float32, torch.bfloat16):
            train(MLP, plan, features(2, 3, 17), dtype=dtype)

    run_ranks(4, cases)


def test_every_rank_brings_its_own_batch(run_ranks):
    def cases():
        batches = (
            ragged((3, 17), (0, 17), (5, 17), (1, 17)),
            ragged((2, 3, 17), (1, 4, 17), (17,), (2, 2, 2, 17)),
        )
        for order, reduction in (([0, 1, 2, 3], "sum"), ([2, 3, 0, 1], "mean"), ([3, 2, 1, 0], "sum")):
            for styles in (STYLES, {"up": pk.Colwise("tp")}, {"down": pk.Rowwise("tp")}):
                plan = pk.ShardingPlan(in_order(LINE, order), styles, batch="tp", grad_reduce=reduction)
                for batch in batches:
                    train(MLP, plan, batch)
        plan = pk.ShardingPlan(LINE, STYLES, batch="tp")
        model = train(partial(MLP, hidden=5), plan, batches[0]).model
        x = torch.ones(2, 17, dtype=torch.float64, requires_grad=dist.get_rank() == 1)
        model(x).sum().backward()
        assert (x.grad is not None) == (dist.get_rank() == 1)
        with pytest.raises(pk.ShardingError, match=r"takes 17 features.*\[17, 16, 17, 17\]"):
            model(torch.ones(2, 17 - (dist.get_rank() == 1)).double())

        sequences = ragged((2, 3, 16), (1, 5, 16), (3, 2, 16), (1, 1, 16))
        train(partial(Attention, n_heads=2), pk.ShardingPlan(LINE, HEADS, batch="tp"), sequences)

    run_ranks(4, cases)


class Gated(nn.Module):
    """Gate and up in one layer, and shared values that meet the split activations."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 14), nn.Linear(7, 6)
        self.slope, self.router = nn.Parameter(torch.tensor([0.7])), nn.Linear(6, 1)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate * self.slope) * up * self.router(x).sigmoid())


class LateGate(nn.Module):
    """Its layers are not registered in the order of their calls, and its head has no partner."""

    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3, self.head = (
            nn.Linear(6, 7),
            nn.Linear(7, 6),
            nn.Linear(6, 7),
            nn.Linear(6, 7),
        )

    def forward(self, x):
        return self.head(self.w2(self.w1(x).relu_() * self.w3(x)))


def test_blocks_that_keep_their_activations_split(run_ranks):
    def check(build, styles, width, into, expected):
        model = train(build, pk.ShardingPlan(pk.Mesh(tp=2), styles), features(2, 3, width)).model
        assert widths_into(model.get_submodule(into), model, torch.ones(1, 2, width).double()) == expected

    def cases():
        column, row = pk.Colwise("tp"), pk.Rowwise("tp")
        late = {"w1": column, "w3": column, "head": column, "w2": row}
        explicit = {**FUSED, "qkv": pk.Colwise("tp", parts=(16, 8, 8))}
        encoder = partial(nn.TransformerEncoderLayer, 6, 3, 7, dropout=0, batch_first=True)
        table = {
            "grouped-query": (Attention, HEADS, 16, "out", [8, 8]),
            "fused": (partial(Attention, n_kv_heads=4, fused=True), FUSED, 16, "out", [8, 8]),
            "fused grouped-query": (partial(Attention, fused=True), FUSED, 16, "out", [8, 8]),
            "given parts": (partial(Attention, fused=True), explicit, 16, "out", [8, 8]),
            "a norm on each head": (partial(Attention, norm=True), HEADS, 16, "out", [8, 8]),
            "gated": (Gated, STYLES, 6, "down", [4, 3]),
            "late gate": (LateGate, late, 6, "w2", [4, 3]),
            "torch's encoder": (encoder, {"linear1": column, "linear2": row}, 6, "linear2", [4, 3]),
            "asked to gather": (MLP, {**STYLES, "up": pk.Colwise("tp", gather=True)}, 17, "down", [13, 13]),
            "a lone Colwise": (MLP, {"up": column}, 17, "down", [13, 13]),
            "a lone Rowwise": (MLP, {"down": row}, 17, "down", [13, 13]),
            "Rowwise first": (MLP, {"up": row, "down": column}, 17, "down", [13, 13]),
        }
        each({name: partial(check, *case) for name, case in table.items()})

        twins = Twins(encoder, pk.ShardingPlan(pk.Mesh(tp=2), {"linear1": column, "linear2": row}), None)
        with torch.inference_mode():
            x = torch.linspace(0, 1, 36, dtype=torch.float64).view(2, 3, 6)
            torch.testing.assert_close(twins.model.eval()(x), twins.oracle.eval()(x))

    run_ranks(2, cases)


def test_different_inputs_along_tp_are_refused(run_ranks):
    def case():
        rank = dist.get_rank()
        plan = pk.ShardingPlan(pk.Mesh(tp=2), megatron())
        mlp, decoder = pk.shard(MLP(), pk.ShardingPlan(plan.mesh, STYLES)), pk.shard(Decoder(), plan)
        with pytest.raises(
            pk.ShardingError, match=r"rank 0 has \[\(2, 17\)\]; rank 1 has \[\(3, 17\)\].*batch='tp'"
        ):
            mlp(torch.ones(2 + rank, 17))
        with pytest.raises(pk.ShardingError, match="differ in values"):
            mlp(torch.eye(17).roll(rank, 0))
        with pytest.raises(pk.ShardingError, match="differ in values"):
            decoder(torch.tensor([[1, 2, 3 + rank]]))
        assert mlp(torch.ones(2, 17)).shape == (2, 29)

    run_ranks(2, case)


def test_one_parameter_on_its_own(run_ranks):
    def cases():
        grid = in_order(pk.Mesh(dp=2, tp=2), [1, 3, 0, 2])
        for options in (
            {},
            {"batch": "dp"},
            {"fully_shard": "dp"},
            {"batch": ("dp", "tp"), "grad_reduce": "sum"},
        ):
            for dims in (("tp",), (None, "tp"), (("tp", "dp"),), ("dp", "tp")):
                plan = pk.ShardingPlan(grid, {"up.weight": pk.Layout(grid, *dims)}, **options)
                with no_fallback():
                    model = Twins(MLP, plan, features(3, 17)).train(2).model
                assert isinstance(model.up.weight, DTensor)
                assert isinstance(model.up.bias, DTensor) == ("fully_shard" in options)
        train(Decoder, pk.ShardingPlan(grid, {"embed.weight": pk.Layout(grid, "tp")}, batch="dp"), tokens)

    run_ranks(4, cases)


def test_outputs_in_a_given_layout(run_ranks):
    def check(styles, name, dims, batch, is_local):
        mesh, rank = in_order(pk.Mesh(dp=2, tp=2), [2, 3, 0, 1]), dist.get_rank()
        layout = pk.Layout(mesh, *dims)
        options = {"outputs": {name: layout}, "local_outputs": is_local, "grad_reduce": "sum"}
        twins = Twins(MLP, pk.ShardingPlan(mesh, styles, batch=batch, **options), None)
        whole = torch.linspace(-1, 1, 7 * 17, dtype=torch.float64).view(7, 17).sin()
        cut = 2 if is_local else 4  # Only the second is how a layout would cut 7 rows.
        found = twins.model(whole.tensor_split([cut])[mesh.coordinate(rank)["dp"]] if batch else whole)
        expected = twins.oracle(whole)
        assert isinstance(found, DTensor) != is_local
        if not is_local:
            assert pk.spec_of(found) == pk.TensorSpec((7, 29), "float64", layout)
            found = found.to_local()
        torch.testing.assert_close(found, expected[layout.local_box((7, 29), rank).slices])
        found.square().sum().backward()
        copies = 2 if is_local and batch and "dp" in layout.replicated_axes else 1
        (copies * expected.square().sum()).backward()
        twins.check_gradients()

    def cases():
        for styles, name in ((STYLES, "down"), (STYLES, ""), ({"down": pk.Colwise("tp")}, "down")):
            for dims in ((), ("dp", "tp"), (("tp", "dp"),), (None, "tp")):
                for batch, is_local in ((None, False), (None, True), ("dp", False), ("dp", True)):
                    case = (styles, name, dims, batch, is_local)
                    each({repr(case): partial(check, *case)})

    run_ranks(4, cases)


def test_a_gradient_through_all_ranks_rows_is_right_or_refused(run_ranks):
    def case():
        mesh = pk.Mesh(dp=2, tp=2)
        whole = torch.linspace(-1, 1, 8 * 17, dtype=torch.float64).view(8, 17).sin()
        mine = whole.chunk(2)[mesh.coordinate(dist.get_rank())["dp"]]

        def twins_with(name, **options):
            outputs = {name: pk.Layout(mesh, "dp")}
            return Twins(
                MLP, pk.ShardingPlan(mesh, STYLES, fully_shard="dp", outputs=outputs, **options), None
            )

        twins = twins_with("", grad_reduce="sum")
        twins.model(mine).square().mean().backward()
        twins.oracle(whole).square().mean().backward()
        twins.check_gradients()

        twins = twins_with("")
        output = twins.model(mine).full_tensor()
        torch.testing.assert_close(output, twins.oracle(whole))
        with pytest.raises(pk.ShardingError, match=r"cannot tell.*grad_reduce='sum'.*local_outputs"):
            output.sum().backward()
        with pytest.raises(pk.ShardingError, match="'down' needs this rank's own rows"):
            twins_with("up", grad_reduce="sum").model(mine)

    run_ranks(4, case)


def test_a_mesh_on_some_of_the_ranks(run_ranks):
    def case():
        mine, other = ([3, 1], [0, 2]) if dist.get_rank() % 2 else ([0, 2], [3, 1])
        with pytest.raises(pk.ShardingError, match="only on the mesh's ranks"):
            pk.shard(MLP(), pk.ShardingPlan(in_order(pk.Mesh(tp=2), other), STYLES))
        twins = train(MLP, pk.ShardingPlan(in_order(pk.Mesh(tp=2), mine), STYLES), features(3, 17))
        twins.backward()
        expected = nn.utils.clip_grad_norm_(twins.oracle.parameters(), 1)
        torch.testing.assert_close(pk.clip_grad_norm_(twins.model.parameters(), 1), expected)

    run_ranks(4, case)


@pytest.mark.gpu
def test_on_a_gpu():
    def case():
        plan = pk.ShardingPlan(pk.Mesh(dp=1, tp=dist.get_world_size()), STYLES, fully_shard="dp")
        torch.manual_seed(0)
        plain, x = MLP().cuda(), torch.randn(3, 17).cuda()
        model = pk.shard(copy.deepcopy(plain).cpu(), plan)
        for each_model in (plain, model):
            each_model(x).square().sum().backward()
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        torch.testing.assert_close(pk.clip_grad_norm_(model.parameters(), 1.0), expected)
        pk.ShardedOptimizer(model.named_parameters(), torch.optim.AdamW, fused=True).step()
        torch.optim.AdamW(plain.parameters()).step()
        torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)

    with pk.Cluster(min(2, torch.cuda.device_count()), device="cuda") as cluster:
        cluster.run(case)


def test_autocast_and_conversion(run_ranks):
    def case():
        twins = Twins(
            MLP, pk.ShardingPlan(pk.Mesh(tp=2), STYLES, batch="tp"), features(3, 17), dtype=torch.float32
        )
        with torch.autocast("cpu"), no_fallback():
            y = twins.model(torch.ones(2, 17))
        assert y.dtype == torch.bfloat16
        torch.testing.assert_close(y.double(), twins.oracle(torch.ones(2, 17).double()), atol=0.02, rtol=0.02)
        twins.model.double()
        twins.dtype = torch.float64
        twins.backward()
        twins.check_gradients()

    run_ranks(2, case)

import copy
import itertools
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parakit as pk
from parakit.sharding.parallel.embeddings.kernels import Reading
from parakit.tensors.describe import local_pieces
from tests.tensors.test_dtensor import ordered

LINE = pk.Mesh(dp=4)
RING = ordered(LINE, [2, 3, 0, 1])
GRID = pk.Mesh(dp=2, tp=2)
TABLES = [
    lambda: nn.Embedding(13, 6),
    lambda: nn.Embedding(3, 2, padding_idx=-1),  # Fewer rows and columns than ranks.
    lambda: nn.EmbeddingBag(13, 6, mode="sum", padding_idx=5),
    lambda: nn.EmbeddingBag(13, 6, mode="mean", padding_idx=5, include_last_offset=True),
    lambda: nn.EmbeddingBag(3, 2, mode="sum"),
]


def arguments(table, batch, step):
    """A ragged batch, with empty bags. Batch 2 is empty, and batch 3 is 2-D and unweighted."""
    generator = torch.Generator().manual_seed(10 * step + batch)
    lengths = torch.tensor([[3, 0, 5, 1], [0, 2, 9, 4, 4, 0], [], [3, 3]][batch], dtype=torch.int64)
    ids = torch.randint(table.num_embeddings, (int(lengths.sum()),), generator=generator)
    if batch == 3:
        return [ids.view(2, 3).int()]
    if isinstance(table, nn.Embedding):
        return [ids]
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    offsets = offsets if table.include_last_offset else offsets[:-1]
    if table.mode != "sum" or step % 2:
        return [ids, offsets]
    return [ids, offsets, torch.randn(len(ids), generator=generator, dtype=torch.float64).requires_grad_()]


def loss_of(output):
    return (output.sin() * torch.arange(output.numel()).view(output.shape)).sum()


def assert_pieces(actual, whole):
    for box, piece in local_pieces(actual):
        torch.testing.assert_close(piece, whole[box.slices], rtol=1e-9, atol=1e-9)


def own_batch(plan):
    """The number of this rank's batch, and how many there are."""
    group = next(ranks for ranks in plan.mesh.groups(plan.batch_axes) if dist.get_rank() in ranks)
    return group.index(dist.get_rank()), len(group)


def train_beside_the_plain_table(make, plan, steps=5):
    torch.manual_seed(0)
    plain = make().double()
    plain.weight.data.normal_()  # The padding row too.
    table = copy.deepcopy(plain)
    predicted = plan.specs(table)
    pk.shard(table, plan)
    assert pk.specs_of(table) == predicted
    optimizers = [torch.optim.SGD(module.parameters(), 0.01, momentum=0.5) for module in (table, plain)]
    mine, count = own_batch(plan)
    for step in range(steps):
        given = arguments(plain, mine, step)
        output = table(*given)
        loss_of(output).backward()
        for batch in range(count):
            theirs = arguments(plain, batch, step)
            expected = plain(*theirs)
            loss_of(expected).backward()
            if batch == mine:
                torch.testing.assert_close(output, expected, rtol=1e-9, atol=1e-9)
                if len(given) == 3:
                    torch.testing.assert_close(given[2].grad, theirs[2].grad, rtol=1e-9, atol=1e-9)
        plain.weight.grad /= count if plan.grad_reduce == "mean" else 1
        assert_pieces(table.weight.grad, plain.weight.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_pieces(table.weight, plain.weight.detach())


@pytest.mark.parametrize("style", [pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(1)], ids=repr)
def test_tables_train_as_one_process_does_on_ragged_batches(run_ranks, style):
    def check():
        for make in TABLES:
            train_beside_the_plain_table(make, pk.ShardingPlan(RING, {"": style}, batch="dp"))
            train_beside_the_plain_table(
                make, pk.ShardingPlan(LINE, {"": style}, batch="dp", grad_reduce="sum"), 1
            )
            train_beside_the_plain_table(make, pk.ShardingPlan(RING, {"": style}), 2)
        if not isinstance(style, pk.Rowwise):
            plan = pk.ShardingPlan(LINE, {"": style}, batch="dp")
            train_beside_the_plain_table(lambda: nn.EmbeddingBag(13, 6, mode="max"), plan, 2)

    run_ranks(4, check)


def test_tables_on_two_axes(run_ranks):
    def check():
        options = [{"batch": "dp"}, {"batch": ("dp", "tp")}, {"fully_shard": "dp", "grad_reduce": "sum"}]
        styles = [pk.Rowwise("tp"), pk.Colwise("tp"), pk.Rowwise("dp"), pk.Tablewise(3)]
        for make, style, option in itertools.product((TABLES[0], TABLES[2]), styles, options):
            train_beside_the_plain_table(make, pk.ShardingPlan(GRID, {"": style}, **option), 2)

    run_ranks(4, check)


def test_look_up_gives_what_the_tables_do_with_the_collectives_of_one(run_ranks):
    def check():
        rank, styles = dist.get_rank(), [pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(2)]
        pairs = dict(enumerate(itertools.product(TABLES, styles)))
        torch.manual_seed(0)
        plain = nn.ModuleDict({str(index): make() for index, (make, _) in pairs.items()}).double()
        plain["0"].requires_grad_(False)
        plan = pk.ShardingPlan(RING, {str(i): style for i, (_, style) in pairs.items()}, batch="dp")
        tables = pk.shard(copy.deepcopy(plain), plan)

        def inputs_of(batch):
            inputs = {name: arguments(table, batch, 0) for name, table in plain.items()}
            if batch == 1:  # More than the first round of a lookup has room for, and in another order.
                inputs = dict(reversed(inputs.items())) | {"1": torch.arange(20_000) % 13}
            return inputs

        given = inputs_of(rank)
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
            outputs = pk.look_up(tables, given)
        assert collective.call_count == 4  # Ids, more ids, weights and vectors.
        assert list(outputs) == list(given)
        sum(map(loss_of, outputs.values())).backward()
        for batch in range(4):
            theirs = inputs_of(batch)
            expected = {name: plain[name](*(x if isinstance(x, list) else [x])) for name, x in theirs.items()}
            sum(map(loss_of, expected.values())).backward()
            if batch == rank:
                torch.testing.assert_close(outputs, expected)
                torch.testing.assert_close(
                    *([x[2].grad for x in v.values() if len(x) == 3] for v in (given, theirs))
                )
        assert tables["0"].weight.grad is None
        for name in list(plain)[1:]:
            assert_pieces(tables[name].weight.grad, plain[name].weight.grad / 4)

        tables["1"].register_forward_hook(lambda *_: "hooked")
        assert pk.look_up(tables, given)["1"] == "hooked"

    run_ranks(4, check)


@pytest.mark.parametrize("mesh", [RING, GRID], ids=["ring", "grid"])
def test_tables_of_one_kind_but_any_size_and_options_are_looked_up_as_one(run_ranks, mesh):
    def build(chance):
        """Tables that differ in all but their width."""
        tables = []
        for _ in range(chance.randint(2, 9)):
            rows = chance.choice([2, 5, 13, 40])
            options = {"padding_idx": chance.choice([None, 1])}
            if chance.random() < 0.7:
                options |= {"mode": chance.choice(["sum", "sum", "mean", "max"])}
                table = nn.EmbeddingBag(rows, 3, include_last_offset=chance.random() < 0.5, **options)
            else:
                table = nn.Embedding(rows, 3, **options)
            table.weight.data.normal_()
            tables.append(table.requires_grad_(not tables or chance.random() < 0.7))
        return nn.ModuleList(tables).double()

    def run(tables, batch):
        inputs = [arguments(table, (batch + index // 2) % 4, index) for index, table in enumerate(tables)]
        outputs = [output.mul_(2) for output in pk.look_up(tables, inputs)]
        sum(map(loss_of, outputs)).backward()
        return outputs, [given[2].grad for given in inputs if len(given) == 3]

    def check():
        for seed in range(24):
            chance = random.Random(seed)
            torch.manual_seed(seed)
            plain, styles = build(chance), {}
            for name, table in plain.named_children():
                styles[name] = [pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(chance.randrange(4))][
                    seed % 3
                ]
                if getattr(table, "mode", None) == "max" and seed % 3 == 0:
                    styles[name] = pk.Colwise("dp")
            plan = pk.ShardingPlan(mesh, styles, batch="dp" if seed % 4 else None, grad_reduce="sum")
            tables = pk.shard(copy.deepcopy(plain), plan)
            mine, count = own_batch(plan)
            expected = [run(plain, batch) for batch in range(count)][mine]
            torch.testing.assert_close(run(tables, mine), expected)
            for table, whole in zip(tables, plain, strict=True):
                if whole.weight.requires_grad:
                    assert_pieces(table.weight.grad, whole.weight.grad)
                else:
                    assert table.weight.grad is None

    run_ranks(4, check)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [50, 270_000])
def test_a_pieces_gradient_is_right_for_many_ids_and_in_half_precision(device, dtype, tolerance, rows):
    rows = rows * 2 // dtype.itemsize if rows > 50 else rows  # Large pieces take another path.
    torch.manual_seed(0)
    ids, lengths = torch.randint(50, (9000,)) * (rows // 50), torch.full((900,), 10)
    piece, weights, grad = (torch.rand(shape).to(device, dtype) for shape in [(rows, 64), 9000, (900, 64)])
    exact = piece.cpu().double().requires_grad_()
    bags = F.embedding_bag(
        ids.view(-1, 10), exact, mode="sum", per_sample_weights=weights.cpu().double().view(-1, 10)
    )
    bags.backward(grad.cpu().double())
    reading = Reading(ids.numpy(), lengths.numpy(), weights, np.array([[9000]]), np.array([[900]]))
    for actual, expected in [
        (reading.vectors([piece], False), bags),
        (reading.gradient([piece], grad), exact.grad),
    ]:
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=0)


def test_tables_under_recomputation_ties_freezing_and_inference(run_ranks):
    def run(tables, batch):
        """Two tables that share a weight, and a frozen one that still passes gradients to its weights."""
        inputs = [arguments(table, batch, 0) for table in tables]
        outputs = checkpoint(lambda: [x.relu_() for x in pk.look_up(tables, inputs)], use_reentrant=False)
        sum(map(loss_of, outputs)).backward()
        return outputs, inputs[2][2].grad

    def check():
        rank = dist.get_rank()
        for style, batch in itertools.product(
            [pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(1)], ["dp", None]
        ):
            torch.manual_seed(0)
            plain = nn.ModuleList([TABLES[0](), TABLES[2](), TABLES[4]().requires_grad_(False)]).double()
            plain[1].weight = plain[0].weight
            plan = pk.ShardingPlan(pk.Mesh(dp=2), {"*": style}, batch=batch, grad_reduce="sum")
            tables = pk.shard(copy.deepcopy(plain), plan)
            mine, count = own_batch(plan)
            expected = [run(plain, number) for number in range(count)][mine]
            torch.testing.assert_close(run(tables, mine), expected)
            assert_pieces(tables[1].weight.grad, plain[0].weight.grad)
            assert tables[2].weight.grad is None
            with torch.inference_mode():
                ids = torch.tensor(rank if batch else 5)
                torch.testing.assert_close(tables[0](input=ids), plain[0](ids))

    run_ranks(2, check)


def test_look_up_refuses_inputs_that_do_not_match_its_tables():
    table, ids = nn.Embedding(2, 2), torch.tensor([1])
    with pytest.raises(pk.ShardingError, match="no table 'b'"):
        pk.look_up({"a": table}, {"b": ids})
    for tables, inputs in [([table], [ids, ids]), (table, [ids]), ({"a": table}, [ids]), ([table], ids)]:
        with pytest.raises(pk.ShardingError, match="two lists of the same length"):
            pk.look_up(tables, inputs)


def test_no_rank_allocates_a_whole_table_or_its_gradient(run_ranks):
    def check():
        for kind, style in itertools.product(
            (nn.Embedding, nn.EmbeddingBag), (pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(1))
        ):
            table = kind(100_000, 16, dtype=torch.bfloat16)
            pk.shard(table, pk.ShardingPlan(LINE, {"": style}, batch="dp"))
            share = [*pk.spec_of(table.weight).bytes_per_rank().tolist(), 0, 0]
            with torch.profiler.profile(profile_memory=True) as profile:
                output = table(torch.randint(10_000, (3, 4)))
                output.sum().backward()
            largest = max(event.self_cpu_memory_usage for event in profile.events())
            assert output.dtype == torch.bfloat16
            assert share[dist.get_rank()] <= largest < max(share[dist.get_rank()] + 10_000, 300_000)
            assert table.weight.to_local().untyped_storage().nbytes() == share[dist.get_rank()]

    run_ranks(4, check)


def test_one_ranks_bad_input_is_an_error_on_every_rank_and_the_next_lookup_works(run_ranks):
    def check():
        rank, mesh, ids = dist.get_rank(), pk.Mesh(dp=2), torch.tensor([1, 2, 3])
        good = (ids, torch.tensor([0, 1]))
        mistakes = {
            "id 9 is out of range.*0 to 8": (ids * 3, good[1]),
            "id -3 is out of range": (-ids, good[1]),
            "not torch.float32": (ids.float(), good[1]),
            "not list": ([1, 2], good[1]),
            "1-D ids without offsets": (ids,),
            r"must start at 0.*They are \[1, 2\]": (ids, ids[:2]),
            r"never pass the number of ids, 3": (ids, torch.tensor([0, 4])),
            r"never fall.*They are \[0, 2, 1\]": (ids, torch.tensor([0, 2, 1])),
            "need the ids' shape": (*good, torch.ones(2)),
        }
        for style in (pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(0)):
            torch.manual_seed(0)
            plain = nn.EmbeddingBag(9, 4, mode="sum")
            table = pk.shard(copy.deepcopy(plain), pk.ShardingPlan(mesh, {"": style}, batch="dp"))
            for message, bad in mistakes.items():
                with pytest.raises(pk.ShardingError, match=f"Rank 1 cannot look up.*{message}") as caught:
                    table(*(bad if rank else good))
                assert isinstance(caught.value, IndexError) == ("out of range" in message)
                with pytest.raises(pk.ShardingError, match=f"Rank 1 cannot look up.*{message}"):
                    pk.look_up([table] * 3, [good, bad if rank else good, good])
            torch.testing.assert_close(table(*good), plain(*good))

            tables = nn.ModuleList([nn.Embedding(9, 4), nn.Embedding(9, 4)])
            pk.shard(tables, pk.ShardingPlan(mesh, {"*": style}))
            with pytest.raises(pk.ShardingError, match="add 'dp' to the plan's batch="):
                tables[0](ids.roll(rank))
            with pytest.raises(pk.ShardingError, match=r"different ids to the Embedding\(9, 4\) '1'"):
                pk.look_up(tables, [ids, ids.roll(rank)])
            with pytest.raises(IndexError, match=r"Rank 1 cannot look up the Embedding\(9, 4\) '1': id 10 "):
                pk.look_up(tables, [ids, ids + 7 * rank])
            with pytest.raises(pk.ShardingError, match="same tables in the same order"):
                tables[rank](ids)

    run_ranks(2, check)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


@pytest.mark.parametrize(
    ("table", "style", "message"),
    [
        (nn.Embedding(4, 2, sparse=True), pk.Rowwise("dp"), "without sparse"),
        (nn.Embedding(4, 2, max_norm=1.0), pk.Colwise("dp"), "without max_norm"),
        (nn.Embedding(4, 2, scale_grad_by_freq=True), pk.Tablewise(0), "without scale_grad_by_freq"),
        (nn.EmbeddingBag(4, 2, mode="max"), pk.Rowwise("dp"), "Use Colwise or Tablewise"),
        (nn.Embedding(4, 2), pk.Colwise("dp", parts=(1, 1)), "`parts` is for linear layers"),
        (Scaled(4, 2), pk.Rowwise("dp"), "Scaled has its own forward"),
    ],
)
def test_a_table_that_would_train_differently_is_refused(table, style, message):
    with pytest.raises(pk.ShardingError, match=f"the table '0'.*{message}"):
        pk.ShardingPlan(LINE, {"0": style}).specs(nn.Sequential(table))

"""Where a sharded table could behave unlike a plain one, though its usual results are right."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn

import parakit as pk
from tests.sharding.test_embedding import GRID, assert_pieces, loss_of

STYLES = [pk.Rowwise("dp"), pk.Colwise("dp"), pk.Tablewise(1)]
IDS = torch.tensor([[1, 2], [7, 3]])


def sharded(plain, style):
    return pk.shard(copy.deepcopy(plain), pk.ShardingPlan(pk.Mesh(dp=2), {"*": style}, batch="dp"))


def test_copies_add_up_the_same_table_when_only_one_rank_learns_weights(run_ranks):
    def run(tables, batch):
        weights = torch.ones(2, 2, dtype=torch.float64, requires_grad=batch == 0)
        outputs = pk.look_up(tables, [(IDS + batch, None, weights)] * len(tables))
        sum(map(loss_of, outputs)).backward()

    def check():
        for count in range(2, 7):
            torch.manual_seed(0)
            plain = nn.ModuleList(nn.EmbeddingBag(12, 4, mode="sum") for _ in range(count)).double()
            plan = pk.ShardingPlan(GRID, {"*": pk.Colwise("tp")}, batch=("dp", "tp"), grad_reduce="sum")
            tables = pk.shard(copy.deepcopy(plain), plan)
            run(tables, dist.get_rank())
            for batch in range(4):
                run(plain, batch)
            for table, whole in zip(tables, plain, strict=True):
                assert_pieces(table.weight.grad, whole.weight.grad)

    run_ranks(4, check)


def test_an_output_can_be_changed_in_place_as_a_plain_tables_can(run_ranks):
    def run(tables, ids):
        seen, shift = [], torch.ones(4, requires_grad=True)
        first, second = pk.look_up(tables, [ids, ids])
        first.register_hook(seen.append)
        with torch.no_grad():
            fixed = tables[0](ids)
        loss_of(first.mul_(2) + second.detach_() + fixed.add_(shift)).backward()
        return seen, shift.grad, tables[0].weight.grad

    def check():
        for style, ids in itertools.product(STYLES, [IDS, IDS[0], IDS[0, 0], IDS[:, :0], IDS[None]]):
            torch.manual_seed(0)
            plain = nn.ModuleList([nn.Embedding(9, 4), nn.Embedding(9, 4)]).double()
            *actual, grad = run(sharded(plain, style), ids)
            *expected, whole = run(plain, ids)
            torch.testing.assert_close(actual, expected)
            assert_pieces(grad, whole)

    run_ranks(2, check)


def test_tables_keep_their_dtype_under_autocast_and_may_hold_integers(run_ranks):
    def run(tables):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = pk.look_up(tables, [IDS] * 3)
            if outputs[0].requires_grad:
                sum(output.sum() for output in outputs).backward()
        return outputs

    def check():
        kinds = [(nn.Embedding, torch.int64), (nn.Embedding, torch.half), (nn.EmbeddingBag, torch.half)]
        for style, (kind, dtype) in itertools.product(STYLES, kinds):
            values, is_frozen = torch.arange(108).view(3, 9, 4).to(dtype), dtype == torch.int64
            plain = nn.ModuleList(kind.from_pretrained(each.clone(), is_frozen) for each in values)
            tables = sharded(plain, style)
            torch.testing.assert_close(run(tables), run(plain), rtol=0, atol=0)
            if not is_frozen:
                assert_pieces(tables[2].weight.grad, plain[2].weight.grad)

    run_ranks(2, check)


def test_outputs_and_gradients_in_one_block_are_scaled_and_saved_each_as_its_own(run_ranks, tmp_path):
    def run(tables):
        scaler = torch.amp.GradScaler("cpu")
        outputs = pk.look_up(tables, [IDS] * 3)
        scaler.scale(sum(map(loss_of, outputs))).backward()
        scaler.unscale_(torch.optim.SGD(tables.parameters(), 0.1))
        state = {f"output{index}": output.detach() for index, output in enumerate(outputs)}
        return state | {name: weight.grad for name, weight in tables.named_parameters()}

    def check():
        for index, style in enumerate(STYLES):
            torch.manual_seed(0)
            plain = nn.ModuleList(nn.Embedding(9, 4) for _ in range(3)).double()
            pk.save(tmp_path / str(index), run(sharded(plain, style)))
            expected = run(plain)
            loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
            pk.load(tmp_path / str(index), loaded)
            torch.testing.assert_close(loaded, expected)

    run_ranks(2, check)


def test_a_torch_optimizer_skips_no_table_on_another_rank(run_ranks):
    def train(tables, **options):
        optimizer = torch.optim.Adam(tables.parameters(), 0.1, **options)
        for _ in range(2):
            sum(map(loss_of, pk.look_up(tables, [IDS] * 3))).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def check():
        torch.manual_seed(0)
        plain = nn.ModuleList(nn.Embedding(9, 4) for _ in range(3)).double()
        styles = {"0": pk.Tablewise(1), "1": pk.Tablewise(0), "2": pk.Rowwise("dp")}
        tables = pk.shard(copy.deepcopy(plain), pk.ShardingPlan(pk.Mesh(dp=2), styles, batch="dp"))
        for flavour in ("foreach", "fused"):
            train(tables, **{flavour: True})
            train(plain)
        for table, whole in zip(tables, plain, strict=True):
            assert_pieces(table.weight, whole.weight.detach())

    run_ranks(2, check)

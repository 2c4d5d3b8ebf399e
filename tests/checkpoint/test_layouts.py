"""Any layout loads into any other, through real files. The oracle is the whole tensor."""

import itertools
import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import parakit as pk
from parakit.checkpoint.formats.checkpoint import backend_of
from parakit.checkpoint.formats.native.offline import write_checkpoint
from parakit.checkpoint.io.fetching import Fetch, fetch
from parakit.checkpoint.io.memory import Sinks, as_raw
from parakit.checkpoint.stores.local import LocalReader
from parakit.checkpoint.tree.nodes import Stored
from parakit.tensors.describe import local_pieces
from tests.checkpoint.helpers import assert_same, bytes_read, raises

SMALL = [(), (0, 3), (1,), (7,), (2, 5), (13, 3), (3, 4, 5), (2, 1, 3, 2)]
# Large enough for many checksum blocks, several windows, and gaps that are worth skipping.
LARGE = [(200_003,), (301, 1031), (5, 40_000), (3, 70, 1100)]


def whole_tensor(shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 32749).reshape(shape).to(dtype)


def random_boxes(rng, shape, count):
    boxes = [pk.Box.whole(shape)]
    for _ in range(count if shape else 0):
        box, dim = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        cut = rng.randint(0, box.sizes[dim])
        for start, size in ((0, cut), (cut, box.sizes[dim] - cut)):
            offsets, sizes = list(box.offsets), list(box.sizes)
            offsets[dim], sizes[dim] = offsets[dim] + start, size
            boxes.append(pk.Box(offsets, sizes))
    return [box for box in boxes if box.numel]


def random_regular(rng, ndim, world):
    sizes = rng.choice([(a, b) for a, b in itertools.product(range(1, 5), repeat=2) if a * b <= world])
    mesh = pk.Mesh(dict(zip("ab", sizes, strict=True)))
    dims = [[] for _ in range(ndim + 1)]  # The last one stands for replication.
    for axis in rng.sample("ab", 2):
        rng.choice(dims).append(axis)
    return pk.Layout(mesh.with_ranks(rng.sample(range(world), mesh.size)), *dims[:-1])


def random_layout(rng, shape, world):
    if rng.random() < 0.6:
        return random_regular(rng, len(shape), world)
    held = {rank: [] for rank in range(world)}
    for box in random_boxes(rng, shape, rng.randint(1, 6)):
        for rank in rng.sample(range(world), rng.randint(1, min(2, world))):
            held[rank].append(box)
    return pk.Layout.from_boxes(held)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.integers(0, 2**32), st.sampled_from(SMALL + LARGE), st.sampled_from([torch.int16, torch.float32]))
def test_every_rank_gets_its_boxes_from_exactly_the_planned_bytes(seed, shape, dtype):
    rng, whole = random.Random(seed), whole_tensor(shape, dtype)
    source, target = (
        pk.TensorSpec(shape, dtype, random_layout(rng, shape, rng.randint(1, 7))) for _ in range(2)
    )
    counts, read_into = [], LocalReader.read_into
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        specs, tree = pk.ModelSpecs({"w": source}), {"w": Stored("w")}
        write_checkpoint(folder, specs, tree, lambda _, box: as_raw(whole[box.slices]), fsync=False)
        checkpoint = pk.open_checkpoint(folder)
        checkpoint.verify()
        assert_same(checkpoint.read("w"), whole)
        patch.setattr(LocalReader, "read_into", lambda *call: (counts.append(len(call[2])), read_into(*call)))
        plan = pk.plan_load(checkpoint, {"w": target})
        for rank in range(plan.world_size):
            wanted = rng.choice([dtype, dtype, torch.float64])
            shards = {box: torch.full(box.sizes, -1, dtype=wanted) for box in target.boxes(rank)}
            if rng.random() < 0.3 and len(shape) > 1:
                shards = {box: shard.mT.contiguous().mT for box, shard in shards.items()}
            counts.clear()
            sinks = {box: Sinks().into(shard, source.dtype) for box, shard in shards.items()}
            fetch(
                backend_of(checkpoint),
                [Fetch.of(plan, read, sinks[read.target]) for read in plan.reads(rank)],
            )
            assert all(torch.equal(shard, whole[box.slices].to(wanted)) for box, shard in shards.items())
            assert sum(counts) == plan.bytes_read_per_rank()[rank]


def sharded_tensor(whole, boxes_by_rank):
    from torch.distributed._shard import sharded_tensor as old

    pieces = [(rank, box) for rank, boxes in boxes_by_rank.items() for box in boxes]
    places = [
        old.ShardMetadata(list(box.offsets), list(box.sizes), f"rank:{rank}/cpu") for rank, box in pieces
    ]
    own = [
        old.Shard(whole[box.slices].clone(), place)
        for (rank, box), place in zip(pieces, places, strict=True)
        if rank == dist.get_rank()
    ]
    metadata = old.ShardedTensorMetadata(places, whole.shape, old.TensorProperties(dtype=whole.dtype))
    return old.ShardedTensor._init_from_local_shards_and_global_metadata(own, metadata)


def live_state(seed, fill):
    """Every shape several times, each in a random layout that a live tensor can have."""
    rng, world, state = random.Random(seed), dist.get_world_size(), {}
    for index, shape in enumerate(SMALL * 5 + LARGE):
        whole, kind = fill(whole_tensor(shape)), rng.random()
        if kind < 0.3 and shape and whole.numel():
            held = {}
            for box in random_boxes(rng, shape, 5):
                held.setdefault(rng.randrange(world), []).append(box)
            state[f"t{index}"] = sharded_tensor(whole, held)
        elif kind < 0.9:
            layout = random_regular(rng, len(shape), world)
            mesh = layout.mesh.with_ranks(sorted(layout.mesh.ranks))
            state[f"t{index}"] = pk.distribute(whole, pk.Layout(mesh, *layout.dims), source=None)
        else:
            state[f"t{index}"] = whole
    return state


def save_random(folder):
    pk.save(folder / "random", live_state(1, torch.clone), fsync=False)
    rank = dist.get_rank()
    for boxes, fault in (([0, 3, 3, 3], "leave a gap"), ([0, 2, 2, 2], "overlap")):
        # Each rank describes its own box, and claims that rank 0 or 1 has the rest.
        start = boxes[rank] + (rank > 0 and fault == "leave a gap")
        cut = 3 if rank == 0 else start
        held = {0: [pk.Box((0,), (cut,))], 1: [pk.Box((cut,), (8 - cut,))]}
        with raises(f"Cannot save 'w': the boxes.*{fault}"):
            pk.save(folder / "refused", {"w": sharded_tensor(torch.ones(8), held)})


def load_random(folder):
    state = pk.load(folder / "random", live_state(2, lambda tensor: tensor.fill_(-1)))
    for name, tensor in state.items():
        whole = whole_tensor(tuple(tensor.size()))
        assert all(torch.equal(local, whole[box.slices]) for box, local in local_pieces(tensor)), name


@pytest.mark.filterwarnings("ignore")
def test_live_tensors_of_any_layout_load_into_any_other(run_ranks, tmp_path):
    run_ranks(4, save_random, tmp_path)
    assert not (tmp_path / "refused").exists()
    assert_same(list(pk.load(tmp_path / "random").values()), [whole_tensor(s) for s in SMALL * 5 + LARGE])
    run_ranks(3, load_random, tmp_path)


def load_rows(folder):
    state = {"w": pk.distribute(torch.zeros(1000, 999), pk.Layout(pk.Mesh(dp=4), "dp"), source=None)}
    pk.load(folder, state)
    before = bytes_read()
    pk.load(folder, state)
    return bytes_read() - before


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of the bytes read")
def test_four_ranks_read_a_whole_tensor_about_once(run_ranks, tmp_path):
    pk.save(tmp_path, {"w": torch.ones(1000, 999)}, fsync=False)
    assert 1 <= sum(run_ranks(4, load_rows, tmp_path)) / (1000 * 999 * 4) < 1.06

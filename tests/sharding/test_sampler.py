"""The sampler gives the same global batches on any mesh, and resumes exactly."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import parakit as pk

DATA = list(range(26))
ALONE = pk.Mesh(dp=1)


def loader_of(sampler, kind=DataLoader, **options):
    if options.get("num_workers"):
        options["multiprocessing_context"] = "fork"
    return kind(DATA, batch_sampler=sampler, **options)


def take(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def epochs(count, **options):
    sampler = pk.Sampler(DATA, ALONE, 8, **options)
    return [batch for _ in range(count) for batch in sampler]


def test_each_epoch_has_every_sample_once_in_a_new_order():
    batches = epochs(2)
    first, second = (list(itertools.chain(*epoch)) for epoch in (batches[:4], batches[4:]))
    assert sorted(first) == sorted(second) == DATA != first != second
    assert epochs(1, seed=1) != batches[:4]


def test_drop_last():
    assert epochs(2, drop_last=True) == [batch for batch in epochs(2) if len(batch) == 8]
    assert len(pk.Sampler(DATA, ALONE, 8, drop_last=True)) == len(pk.Sampler(DATA, ALONE, 8)) - 1 == 3


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_the_state_is_after_the_last_batch_that_was_handed_out(options):
    sampler = pk.Sampler(DATA, ALONE, 8, seed=3)
    loader = loader_of(sampler, **options)
    states = [sampler.state_dict() for _ in range(2) for _ in loader]
    for done, state in enumerate(states[:7], 1):
        resumed = pk.Sampler(DATA, ALONE, 8)
        resumed.load_state_dict(state)
        assert [batch for _ in range(resumed.epoch, 2) for batch in resumed] == epochs(2, seed=3)[done:]


def test_a_loop_goes_on_where_the_last_one_stopped():
    loader = loader_of(pk.Sampler(DATA, ALONE, 8), num_workers=1)
    assert take(loader, 1) + take(loader) == epochs(1)


def test_set_epoch_keeps_a_position_within_that_epoch():
    sampler = pk.Sampler(DATA, ALONE, 8)
    sampler.set_epoch(1)
    next(iter(sampler))
    sampler.set_epoch(1)
    assert list(sampler) == epochs(2)[5:]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 1])
def test_within_a_stateful_loader(workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (loader_of(pk.Sampler(DATA, ALONE, 8), kind, num_workers=workers) for _ in range(2))
    before = take(first, 1)
    second.load_state_dict(first.state_dict())
    assert before + take(second) == epochs(1)


def test_a_resume_on_other_ranks_skips_and_repeats_nothing(run_ranks, tmp_path):
    def run():
        before = pk.Sampler(DATA, pk.ShardingPlan(pk.Mesh(dp=2, tp=2), fully_shard="dp"), 8)
        first = take(loader_of(before), 2)
        pk.save(tmp_path / "saved", {"data": before})
        after = pk.Sampler(DATA, pk.Mesh(dp=dist.get_world_size()), 8)
        pk.load(tmp_path / "saved", {"data": after})
        return first, take(loader_of(after))

    first, rest = zip(*run_ranks(4, run), strict=True)
    assert first[::2] == first[1::2]
    assert rest[3][-1] == []
    joined = [
        list(itertools.chain(*shares)) for part in (first[::2], rest) for shares in zip(*part, strict=True)
    ]
    assert joined == epochs(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.Sampler(iter(DATA), ALONE, 8), r"a length.*plan\.share"),
        (lambda: pk.Sampler(DATA, 8, ALONE), "ShardingPlan or a Mesh"),
        (lambda: pk.Sampler(DATA, ALONE, 0), "all ranks together"),
        (lambda: pk.Sampler(DATA, ALONE, 27, drop_last=True), "no batch of 27"),
        (
            lambda: take(loader_of(pk.Sampler(DATA, ALONE, 8), num_workers=1, in_order=False)),
            "in_order=False",
        ),
        (
            lambda: pk.Sampler(DATA, ALONE, 8).load_state_dict(
                pk.Sampler(torch.ones(3), ALONE, 8).state_dict()
            ),
            "saved for 3 samples",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(pk.ShardingError, match=message):
        call()


def test_persistent_workers_go_on_where_a_loop_broke_off():
    sampler = pk.Sampler(DATA, ALONE, batch_size=2, shuffle=False)
    loader = DataLoader(DATA, batch_sampler=sampler, num_workers=1, persistent_workers=True)
    assert torch.cat([*itertools.islice(loader, 2), *loader]).tolist() == DATA

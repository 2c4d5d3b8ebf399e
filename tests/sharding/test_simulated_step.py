"""Dry runs with a batch, against the allocator, the FLOPs and the collectives of real ranks."""

from functools import cache

import pytest

from tests.sharding.simulated_mixes import MIXES, QUICK, SWEEP, collectives_of, measured

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@cache
def measurements(is_quick):
    return measured(list(QUICK if is_quick else SWEEP))


@pytest.fixture(scope="module", params=[*QUICK, *(pytest.param(n, marks=pytest.mark.sweep) for n in SWEEP)])
def pair(request):
    return MIXES[request.param].dry_run(), measurements(request.param in QUICK)[request.param]


def test_the_peak_is_within_two_percent_of_the_allocators(pair):
    run, real = pair
    assert run.peak_bytes_per_rank().tolist() == pytest.approx([rank.peak for rank in real], rel=0.02)


def test_flops_are_exact(pair):
    run, real = pair
    assert run.flops_per_rank().tolist() == [rank.flops for rank in real]


def test_collectives_are_exact(pair):
    run, real = pair
    for traced in (*run.trace.ranks, *run.trace.others):
        assert collectives_of(traced) == real[traced.ranks[0]].collectives

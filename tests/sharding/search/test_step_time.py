"""The time model on traces that are written by hand, where arithmetic gives the answer."""

import pytest

import parakit as pk
from parakit.sharding.plan.schedules import schedule_of
from parakit.sharding.simulate import constants
from parakit.sharding.simulate.kernels import kernel_seconds
from parakit.sharding.simulate.links import collective_seconds
from parakit.sharding.simulate.timing import time_step
from parakit.sharding.simulate.trace import Collective, Compute, RankTrace, Span, Trace, Wait

# A terabyte a second through the memory, a gigabyte within a host, and a tenth of that between hosts.
GPU = pk.Hardware(
    memory=80e9,
    flops=1e12,
    memory_bandwidth=1e12 / constants.MEMORY_SHARE,
    intra_host_bandwidth=1e9 / constants.LINK_SHARE,
    inter_host_bandwidth=1e8 / constants.LINK_SHARE,
    intra_host_latency=0,
    inter_host_latency=0,
    launch_seconds=0,
    ranks_per_host=4,
)
MESH = pk.Mesh(dp=2, tp=2)


def near(value):
    return pytest.approx(value, abs=1e-3)


def work(seconds, **more):
    return Compute("add", "elementwise", 0, int(seconds * 1e12), "bfloat16", "block", **more)


def exchange(axis, seconds, is_blocking=True):
    return Collective("all_reduce", (axis,), int(seconds * 1e9), "block", is_blocking)


def timed(*events, hardware=GPU, compiled=False):
    rank = RankTrace(tuple(MESH.ranks), (), (Span("backward", 0, None, "block", events),))
    return time_step(Trace(MESH, hardware.device, (rank,), 4, 1000, ()), hardware, compiled)


@pytest.mark.parametrize(
    ("events", "compute", "exposed"),
    [
        ([work(1), exchange("tp", 2), work(1)], 2, {"tp": 2}),
        ([exchange("dp", 2, False), work(3), Wait(0)], 3, {}),
        ([exchange("dp", 5, False), work(3), Wait(0)], 3, {"dp": 2}),
        ([exchange("dp", 2, False), exchange("dp", 2, False), work(3), Wait(0)], 3, {"dp": 1}),
        ([exchange("dp", 5, False), work(1), exchange("tp", 3), Wait(1)], 1, {"tp": 3, "dp": 1}),
    ],
    ids=["blocking", "hidden", "partly hidden", "queued", "hidden behind another axis"],
)
def test_only_what_compute_waits_for_is_exposed(events, compute, exposed):
    time = timed(*events)
    assert (time.compute, time.exposed, time.bubble) == (near(compute), near(exposed), 0)
    assert time.seconds == near(compute + sum(exposed.values())) == sum(time.parts.values())
    assert max(span.end for span in time.timeline) == near(time.seconds)


def test_a_cpu_hides_no_collective():
    cpu = GPU.replace(device="cpu", memory_bandwidth=2e12, intra_host_bandwidth=1e9)
    assert timed(exchange("dp", 2, False), work(3), Wait(0), hardware=cpu).exposed == near({"dp": 2})


def test_a_gpu_waits_for_a_host_that_cannot_keep_up():
    slow_host = GPU.replace(launch_seconds=0.1)
    assert timed(work(1, calls=5), hardware=slow_host).seconds == near(1)
    assert timed(work(1, calls=30), hardware=slow_host).seconds == near(3)


def test_compiling_fuses_elementwise_kernels():
    assert timed(work(1), work(2), work(1), compiled=True).seconds == near(2)


def test_utilisation_leaves_out_what_is_recomputed_or_masked():
    product = Compute("mm", "matmul", 10**12, 0, "bfloat16", "block")
    attention = product._replace(kind="attention", is_causal=True)
    time = timed(product, product._replace(is_recomputed=True), attention)
    assert time.utilisation == pytest.approx(1.5 / time.seconds)
    assert time.tokens_per_second == pytest.approx(1000 / time.seconds)


def test_a_product_in_float32_does_without_tensor_cores():
    h100, product = pk.Hardware.preset("h100"), Compute("mm", "matmul", 2 * 8192**3, 0, "float32", "")
    assert 50e12 < product.flops / kernel_seconds(product, h100) < 67e12
    assert 550e12 < product.flops / kernel_seconds(product._replace(dtype="bfloat16"), h100) < 800e12


@pytest.mark.parametrize(
    ("operation", "mesh", "seconds"),
    [
        ("all_gather", pk.Mesh(x=4), 3 / 4),
        ("all_reduce", pk.Mesh(x=4), 2 * 3 / 4),
        ("all_to_all", pk.Mesh(x=4), 3 / 4),
        ("all_gather", pk.Mesh(y=4, x=4), 3 / 4),
        ("all_gather", pk.Mesh(x=4, y=4), 3 / 4 * 10),  # One rank on each host.
        ("all_gather", pk.Mesh(x=8), 7 / 8 * 10 / 4),  # Through four network cards.
        ("all_to_all", pk.Mesh(x=8), 4 / 8 * 10),
        ("all_gather", pk.Mesh(y=4, x=3), 2 / 3 * 10 / 1.5),  # Some groups straddle two hosts.
        ("all_reduce", pk.Mesh(x=1, y=8), 0),
    ],
)
def test_a_collective_takes_the_links_that_its_group_spans(operation, mesh, seconds):
    assert collective_seconds(operation, 1e9, mesh, ("x",), GPU) == near(seconds)


def pipeline_time(ranks, microbatches, schedule, sent=()):
    """A microbatch takes each rank a second forward and two backward."""
    plan = pk.ShardingPlan(pk.Mesh(pp=ranks), pipeline=pk.Pipeline("pp", schedule=schedule))
    order = schedule_of(plan, microbatches)
    each = ranks / len(order.positions)
    events = {"forward": (work(each), *sent), "backward": (work(2 * each), *sent)}
    traces = tuple(
        RankTrace((rank,), (), tuple(Span(kind, part, stage, "", events[kind]) for kind, stage, part in own))
        for rank, own in enumerate(order.actions)
    )
    return time_step(Trace(plan.mesh, "cuda", traces, microbatches, microbatches, ()), GPU)


@pytest.mark.parametrize(("schedule", "each"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_the_bubble_is_the_textbooks(schedule, each):
    time = pipeline_time(4, 8, schedule)
    assert (time.compute, time.bubble) == (near(8 * 3), near((4 - 1) * 3 / each))
    assert {span.position for span in time.timeline} == {0, 1, 2, 3}


def test_a_stage_waits_for_what_is_sent_to_it():
    parcel = Collective("send", ("pp",), 10**9 // 2, "", False)
    assert pipeline_time(2, 1, "gpipe", [parcel]).seconds == near(2 * 3 + 2 * 0.5)

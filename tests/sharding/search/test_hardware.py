import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from parakit.sharding.simulate import measuring
from parakit.sharding.simulate.kernels import kernel_seconds
from parakit.sharding.simulate.trace import Compute

GIB = 2**30
LINEAR = torch.nn.Linear(1000, 1000, device="meta")


def dry_run(hardware):
    plan, rows = pk.ShardingPlan(pk.Mesh(dp=2), fully_shard="dp"), torch.empty(8, 1000, device="meta")
    return plan.dry_run(LINEAR, batch=rows, loss_fn=lambda y, _: y.mean(), hardware=hardware)


@pytest.mark.parametrize(
    ("name", "gigabytes", "teraflops", "terabytes", "nvlink"),
    [("a100", 80, 312, 2.039, 600), ("H100", 80, 989, 3.35, 900), ("h200", 141, 989, 4.8, 900)],
)
def test_a_preset_has_its_makers_figures(name, gigabytes, teraflops, terabytes, nvlink):
    gpu = pk.Hardware.preset(name)
    both_ways = 2 * gpu.intra_host_bandwidth
    found = gpu.memory / GIB, gpu.flops / 1e12, gpu.memory_bandwidth / 1e12, both_ways / 1e9
    assert found == pytest.approx((gigabytes, teraflops, terabytes, nvlink))


def test_hardware_is_a_plain_value():
    gpu = pk.Hardware.preset("h100", memory=40e9)
    copies = [
        pickle.loads(pickle.dumps(gpu)),
        pk.Hardware(**dataclasses.asdict(gpu)),
        pk.Hardware.preset("h100").replace(memory=40 * 10**9),
    ]
    assert {gpu, *copies} == {gpu} != {pk.Hardware.preset("h100")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        gpu.memory = 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": "80GB"}, "`memory` is a number above 0"),
        ({"flops": 0}, "`flops` is a number above 0"),
        ({"flops": None}, "`flops` is a number above 0"),
        ({"memory_bandwidth": float("nan")}, "`memory_bandwidth` is a number"),
        ({"inter_host_latency": -1}, "`inter_host_latency` is a number at least 0"),
        ({"ranks_per_host": 2.5}, "whole number"),
        ({"headroom": 15}, "share of the memory"),
        ({"device": "tpu"}, "'cuda' or 'cpu'"),
        ({"gpus": 8}, "has no `gpus`"),
    ],
)
def test_a_bad_figure_is_refused(changes, message):
    with pytest.raises(pk.ShardingError, match=message):
        pk.Hardware.preset("h100", **changes)


@pytest.mark.parametrize("name", ["b200", 80])
def test_an_unknown_preset_names_the_known_ones(name):
    with pytest.raises(pk.ShardingError, match="'a100', 'h100', 'h200'"):
        dry_run(name)


def test_fits_leaves_the_stated_headroom():
    run = dry_run("h100")
    assert run.hardware.usable_memory == int(78 * GIB * 0.85)
    enough = 2 * GIB + run.peak_bytes_per_rank().max() / 0.85
    runs = (dataclasses.replace(run, hardware=run.hardware.replace(memory=enough + d)) for d in (-8, 8))
    assert [each.fits for each in runs] == [False, True]


def test_ranks_share_this_machine():
    threads, random_state = torch.get_num_threads(), torch.get_rng_state()
    one, four = pk.Hardware.local(), pk.Hardware.local(4)
    assert (one.device, four.memory, four.flops) == ("cpu", one.memory // 4, pytest.approx(one.flops / 4))
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(pk.ShardingError, match="how many ranks"):
        pk.Hardware.local(0)


@pytest.mark.parametrize(
    ("card", "flops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H200", 989e12),
        ("NVIDIA H100 PCIe", 1),
        ("NVIDIA RTX A1000", 1),
    ],
)
def test_only_the_board_of_a_preset_gets_its_figures(card, flops, monkeypatch):
    timed = dict.fromkeys(["flops", "memory_bandwidth", "intra_host_bandwidth", "inter_host_bandwidth"], 1)
    monkeypatch.setattr(measuring, "guess_for_gpu", lambda: timed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    properties = SimpleNamespace(name=card, total_memory=8 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    local = pk.Hardware.local(4)
    assert (local.name, local.memory, local.ranks_per_host, local.flops) == (card, 8 * GIB, 4, flops)


def test_a_measured_gpu_is_not_discounted_twice():
    reached = {"flops": 6e14, "float32_flops": 5e13, "float64_flops": 5e13, "memory_bandwidth": 2e12}
    gpu = pk.Hardware.preset("h100", **measuring.as_peaks(reached))
    product = Compute("mm", "matmul", 6 * 10**14, 10**9, "bfloat16", "")
    addition = Compute("add", "elementwise", 0, 2 * 10**12, "float32", "")
    assert [kernel_seconds(each, gpu) for each in (product, addition)] == pytest.approx([1, 1], rel=1e-3)


@pytest.mark.sweep
def test_a_device_is_timed_in_another_process():
    assert measuring.time_in_a_new_process("cpu")["float32_flops"] > 1e8


@pytest.mark.sweep
def test_a_device_that_cannot_be_timed_says_why():
    with pytest.raises(pk.ShardingError, match=r"(?s)could not be timed: .*abacus.*preset"):
        measuring.time_in_a_new_process("abacus")


def test_measuring_needs_ranks():
    with pytest.raises(pk.ShardingError, match=r"Hardware\.local"):
        pk.Hardware.measure()


def measured_on(hosts):
    measuring.socket = SimpleNamespace(gethostname=lambda: hosts[dist.get_rank()])
    return pk.Hardware.measure()


@pytest.mark.parametrize(("hosts", "beside"), [("aa", 2), pytest.param("aab", 2, marks=pytest.mark.sweep)])
def test_all_ranks_measure_the_same_hardware(run_ranks, hosts, beside):
    (hardware,) = set(run_ranks(len(hosts), measured_on, hosts))
    assert (hardware.device, hardware.ranks_per_host) == ("cpu", beside)
    has_network = hardware.inter_host_bandwidth != hardware.intra_host_bandwidth
    assert has_network == ("b" in hosts)
    assert dry_run(hardware).hardware == hardware

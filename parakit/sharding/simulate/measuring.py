"""Times this process's device, and the links between live ranks. Each result is fields of a Hardware."""

from __future__ import annotations

import functools
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parakit.errors import ShardingError
from parakit.tensors.groups import default_device, gather_values

Figures = dict[str, Any]

_DTYPES = {"flops": torch.bfloat16, "float32_flops": torch.float32, "float64_flops": torch.float64}
_CPU = {"device": "cpu", "reserved": 2**29, "headroom": 0.05}
_LINK = ("bandwidth", "latency")


def guess_for_cpu(ranks: int) -> Figures:
    """From one core's figures. Ranks share the cores, and gloo copies through a socket with them."""
    core = _time_one_core()
    cores = (psutil.cpu_count(logical=False) or 1) / ranks
    rates = {name: core[name] * cores for name in _DTYPES}
    bandwidth = core["memory_bandwidth"] * min(cores, 1) / 12
    return {
        **_CPU,
        **rates,
        "memory_bandwidth": core["memory_bandwidth"] * min(cores, cores**0.5),
        "launch_seconds": core["launch_seconds"] / min(cores, 1),
        "intra_host_bandwidth": bandwidth,
        "inter_host_bandwidth": bandwidth,
        "intra_host_latency": 1e-4,
        "inter_host_latency": 1e-4,
    }


@functools.cache
def guess_for_gpu() -> Figures:
    """With the links of PCIe 4 and of a 100 Gbit/s network."""
    figures = _on_a_new_thread(lambda: _time_device(torch.device("cuda", 0), time.perf_counter))
    return {**figures, "intra_host_bandwidth": 32e9, "inter_host_bandwidth": 12.5e9}


def measure_ranks(group: dist.ProcessGroup | None) -> Figures:
    """All ranks work at once, as in a step, and the slowest counts."""
    if not dist.is_initialized():
        raise ShardingError(
            "Hardware.measure() times live ranks, and this process has no process group. Call it on every "
            "rank, or use pk.Hardware.local() for this machine alone."
        )
    device = default_device()
    hosts = gather_values(socket.gethostname(), group)
    sharing = Counter(hosts)
    with torch.autocast(device.type, enabled=False):
        mine = _time_device(device, time.perf_counter)
    if device.type == "cuda":
        mine["memory"] = torch.cuda.get_device_properties(device).total_memory
    else:
        mine["memory"] = psutil.virtual_memory().total // sharing[socket.gethostname()]
    mine |= _time_links(hosts, device, group)
    everyone = gather_values(mine, group)
    times = ("launch_seconds", "intra_host_latency", "inter_host_latency")
    slowest = {name: (max if name in times else min)(each[name] for each in everyone) for name in mine}
    return {**(_CPU if device.type == "cpu" else {}), **slowest, "ranks_per_host": max(sharing.values())}


def _time_links(hosts: list[str], device: torch.device, group: dist.ProcessGroup | None) -> Figures:
    """Each rank sends to the next on its host, and then to its like on the next host."""
    me = dist.get_rank(group)
    homes = [[rank for rank, host in enumerate(hosts) if host == name] for name in dict.fromkeys(hosts)]
    home = next(ranks for ranks in homes if me in ranks)
    alike = [ranks[home.index(me)] for ranks in homes if home.index(me) < len(ranks)]
    found = {"intra_host": _time_ring(home, device, group), "inter_host": _time_ring(alike, device, group)}
    # A link that this cluster lacks gets the other's figures.
    other = found["intra_host"] or found["inter_host"] or (1e9, 1e-4)
    return {
        f"{k}_{part}": x for k, link in found.items() for part, x in zip(_LINK, link or other, strict=True)
    }


def _time_ring(
    ring: list[int], device: torch.device, group: dist.ProcessGroup | None
) -> tuple[float, float] | None:
    """The bandwidth and the latency of one hop."""
    size, place = dist.get_world_size(group), ring.index(dist.get_rank(group))

    def hop(count: int) -> float:
        sent, received = torch.ones(2, count, dtype=torch.uint8, device=device)
        to, source = (
            [count * (r == ring[(place + step) % len(ring)]) for r in range(size)] for step in (1, -1)
        )
        work = functools.partial(dist.all_to_all_single, received, sent, source, to, group=group)
        return _seconds(work, device, time.perf_counter)

    count = 2**28 if device.type == "cuda" else 2**23
    latency, whole = hop(8), hop(count)
    return (count / max(whole - latency, whole / 2), latency) if len(ring) > 1 else None


@functools.cache
def _time_one_core() -> Figures:
    def run() -> Figures:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:  # The thread's own clock stands still while other programs have the core.
            return _time_device(torch.device("cpu"), time.thread_time)
        finally:
            torch.set_num_threads(threads)

    return _on_a_new_thread(run)


def _on_a_new_thread(work: Callable[[], Figures]) -> Figures:
    """There it is free of the caller's autocast, default device and dispatch modes."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _time_device(device: torch.device, clock: Callable[[], float]) -> Figures:
    size, count = (8192, 2**27) if device.type == "cuda" else (512, 2**22)
    figures = {}
    for name, dtype in _DTYPES.items():
        square = torch.ones(size, size, dtype=dtype, device=device)
        figures[name] = 2 * size**3 / _seconds(functools.partial(torch.mm, square, square), device, clock)
    long, short = torch.ones(2, count, device=device), torch.ones(2, device=device)
    figures["memory_bandwidth"] = 12 * count / _seconds(lambda: long[0] + long[1], device, clock)
    figures["launch_seconds"] = _seconds(lambda: [short + short for _ in range(100)], device, clock) / 100
    return figures


def _seconds(work: Callable[[], object], device: torch.device, clock: Callable[[], float]) -> float:
    """The median of a few runs, after one that warms up."""
    runs = []
    for _ in range(6):
        start = clock()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        runs.append(clock() - start)
    return max(statistics.median(runs[1:]), 1e-9)

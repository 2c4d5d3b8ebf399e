"""Times this process's device, and the links between live ranks. Each result is fields of a Hardware."""

from __future__ import annotations

import functools
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
import torch.distributed as dist

from parakit.errors import ShardingError
from parakit.sharding.simulate import constants
from parakit.tensors.groups import default_device, gather_values

Figures = dict[str, Any]

_DTYPES = {"flops": torch.bfloat16, "float32_flops": torch.float32, "float64_flops": torch.float64}
_CPU = {"device": "cpu", "reserved": 2**29, "headroom": 0.05}
_LINK = ("bandwidth", "latency")
_TIMES = ("launch_seconds", "intra_host_latency", "inter_host_latency")  # The other figures are rates.
_TIMING = (
    "import sys; sys.path[:] = sys.argv[2:]; import json, time, torch; from {} import _time_device; "
    "print(json.dumps(_time_device(torch.device(sys.argv[1]), time.perf_counter)))"
)


def guess_for_cpu(ranks: int) -> Figures:
    """From one core's figures. Ranks share the cores and the memory, through which gloo copies too."""
    core = _time_one_core()
    cores = (psutil.cpu_count(logical=False) or 1) / ranks
    rates = {name: core[name] * cores for name in _DTYPES}
    memory_bandwidth = core["memory_bandwidth"] * (cores / ranks) ** 0.5
    bandwidth = memory_bandwidth / max(cores, 1) ** 0.5 / 12
    return {
        **_CPU,
        **rates,
        "memory_bandwidth": memory_bandwidth,
        "launch_seconds": core["launch_seconds"] / min(cores, 1),
        "intra_host_bandwidth": bandwidth,
        "inter_host_bandwidth": bandwidth,
        "intra_host_latency": 1e-3,
        "inter_host_latency": 1e-3,
    }


@functools.cache
def guess_for_gpu() -> Figures:
    """With the links of PCIe 4 and of a 100 Gbit/s network."""
    links = {"intra_host_bandwidth": 32e9, "inter_host_bandwidth": 12.5e9}
    return as_peaks(time_in_a_new_process("cuda")) | links


def time_in_a_new_process(device: str) -> Figures:
    """This one gets no CUDA context, which would keep a part of the GPU's memory for good."""
    command = [sys.executable, "-c", _TIMING.format(__name__), device, *map(str, sys.path)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise ShardingError(
            f"This machine's GPU could not be timed: {cause}\nName a preset, or a pk.Hardware."
        )
    return json.loads(done.stdout.splitlines()[-1])


def as_peaks(reached: Figures) -> Figures:
    """The makers' figures at which the time model has a GPU reach these rates."""
    peaks = {**reached, "memory_bandwidth": reached["memory_bandwidth"] / constants.MEMORY_SHARE}
    for name, dtype in _DTYPES.items():
        each, fetching = 1 / reached[name], dtype.itemsize / constants.MATMUL_TILE / peaks["memory_bandwidth"]
        peaks[name] = 1 / max(each - fetching, each / 2) / constants.TENSOR_CORE_SHARE
    return peaks | {
        name: reached[name] / constants.LINK_SHARE for name in reached if "host_bandwidth" in name
    }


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
        mine = _median_of(
            3, lambda: _time_device(device, time.perf_counter) | _time_links(hosts, device, group)
        )
    if device.type == "cuda":
        mine["memory"] = torch.cuda.get_device_properties(device).total_memory
    else:
        mine["memory"] = psutil.virtual_memory().total // sharing[socket.gethostname()]
    everyone = gather_values(as_peaks(mine) if device.type == "cuda" else mine, group)
    slowest = {name: (max if name in _TIMES else min)(each[name] for each in everyone) for name in mine}
    return {**(_CPU if device.type == "cpu" else {}), **slowest, "ranks_per_host": max(sharing.values())}


def _median_of(count: int, measure: Callable[[], Figures]) -> Figures:
    """One round may meet another program, or a core that is not yet up to speed."""
    rounds = [measure() for _ in range(count)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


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

    def hop(count: int) -> Callable[[], object]:
        sent, received = torch.ones(2, count, dtype=torch.uint8, device=device)
        to, source = (
            [count * (r == ring[(place + step) % len(ring)]) for r in range(size)] for step in (1, -1)
        )
        return functools.partial(dist.all_to_all_single, received, sent, source, to, group=group)

    count = 2**28 if device.type == "cuda" else 2**24
    whole, latency = _seconds(hop(count), device, time.perf_counter), _latency(hop(8), device)
    return (count / max(whole - latency, whole / 2), latency) if len(ring) > 1 else None


def _latency(hop: Callable[[], object], device: torch.device) -> float:
    """As in a step. A GPU's hops are queued behind a kernel, and a CPU's must wake a thread after one."""
    square, waits = torch.ones(2 * [8192 if device.type == "cuda" else 512], device=device), []
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):
            square @ square
            hop()  # The ranks' kernels end at different times.
            start.record()
            for _ in range(50):
                hop()
            end.record()
            end.synchronize()
            waits.append(start.elapsed_time(end) / 1000 / 50)
        return max(min(waits) - constants.KERNEL_SECONDS, 0.0)
    for _ in range(100):
        square @ square
        began = time.perf_counter()
        hop()
        waits.append(time.perf_counter() - began)
    return statistics.mean(sorted(waits)[:-3])


@functools.cache
def _time_one_core() -> Figures:
    def run() -> Figures:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:  # The thread's own clock stands still while other programs have the core.
            return _median_of(3, lambda: _time_device(torch.device("cpu"), time.thread_time))
        finally:
            torch.set_num_threads(threads)

    with ThreadPoolExecutor(1) as pool:  # A new thread has none of the caller's autocast or dispatch modes.
        return pool.submit(run).result()


def _time_device(device: torch.device, clock: Callable[[], float]) -> Figures:
    is_gpu, generator = device.type == "cuda", torch.Generator(device)
    count, figures = (
        (2**26 if is_gpu else 2**23) + 1040,
        {},
    )  # At a power of two, rows would share cache lines.
    for name, dtype in _DTYPES.items():
        size = 2**14 // dtype.itemsize if is_gpu else 512
        # Equal values would draw less power, and so let a GPU run faster than it does in training.
        square = torch.randn(size, size, dtype=dtype, device=device, generator=generator)
        figures[name] = 2 * size**3 / _seconds(functools.partial(torch.mm, square, square), device, clock)
    (first, second, total), short = torch.ones(3, count, device=device), torch.ones(2, device=device)
    add = functools.partial(torch.add, first, second, out=total)  # A new result would time page faults.
    figures["memory_bandwidth"] = 12 * count / _seconds(add, device, clock)
    in_a_loop = _seconds(lambda: [short + short for _ in range(100)], device, clock) / 100
    figures["launch_seconds"] = in_a_loop * constants.CALL_IN_A_MODEL[device.type]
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

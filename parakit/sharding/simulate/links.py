"""The time of a collective, from the links that its group spans."""

from __future__ import annotations

import functools
import math

import numpy as np

from parakit.geometry.mesh import Mesh
from parakit.sharding.simulate.constants import CPU_STAGING_PASSES, KERNEL_SECONDS, LINK_SHARE
from parakit.sharding.simulate.hardware import Hardware


def collective_seconds(
    operation: str, size: float, mesh: Mesh, axes: tuple[str, ...], hardware: Hardware
) -> float:
    """`size` is the bytes of an all-gather's result, and of any other collective's input."""
    ranks, hosts = spread(mesh, axes, hardware.ranks_per_host)
    if ranks == 1:
        return 0.0
    is_gpu = hardware.device == "cuda"
    share, start = (LINK_SHARE, KERNEL_SECONDS) if is_gpu else (1.0, 0.0)
    within, between = hardware.intra_host_bandwidth * share, hardware.inter_host_bandwidth * share
    near, far = hardware.intra_host_latency, hardware.inter_host_latency
    beside, hop = ranks / hosts, far if hosts > 1 else near
    if operation in ("send", "recv"):
        return start + hop + size / (between if hosts > 1 else within)
    if operation == "all_to_all":
        return start + hop + size / ranks * max((beside - 1) / within, (ranks - beside) / between)
    # Rings leave a host through the network card of each of the group's ranks on it.
    rate = min(within if beside > 1 else math.inf, beside * between if hosts > 1 else math.inf)
    around = size * (ranks - 1) / ranks / rate
    ring = (ranks - hosts) * near + (hosts - 1) * far
    tree = (beside - 1) * near + math.log2(hosts) * far
    if not is_gpu and operation in ("all_gather", "reduce_scatter"):
        start += size * CPU_STAGING_PASSES / hardware.memory_bandwidth
    if operation == "broadcast":
        return start + tree + size / rate
    if operation == "all_reduce" or (operation == "reduce_scatter" and not is_gpu):  # As gloo does it.
        return start + 2 * (around + (tree if is_gpu else ring))
    return start + around + ring


@functools.lru_cache(maxsize=2**14)
def spread(mesh: Mesh, axes: tuple[str, ...], ranks_per_host: int) -> tuple[int, int]:
    """The ranks in a group along these axes, and the most hosts that any such group lies on."""
    ranks, dims = mesh.axis_size(axes), [mesh.axis_names.index(axis) for axis in axes]
    if ranks == 1 or mesh.world_size <= ranks_per_host:
        return ranks, 1
    grid = np.arange(mesh.size).reshape(mesh.shape) if mesh.in_default_order else mesh.grid
    groups = np.moveaxis(grid, dims, range(-len(dims), 0)).reshape(-1, ranks)
    hosts = np.sort(groups // ranks_per_host, kind="stable")
    return ranks, int((np.diff(hosts) != 0).sum(axis=1).max()) + 1

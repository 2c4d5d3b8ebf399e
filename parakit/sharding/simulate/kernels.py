"""The time of one kernel on a device."""

from __future__ import annotations

from parakit.sharding.simulate import constants
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.trace import Compute

_ITEM_BYTES = {"float64": 8, "float32": 4}


def kernel_seconds(kernel: Compute, hardware: Hardware) -> float:
    """Without the host's time to launch it."""
    if hardware.device == "cpu":
        return _on_cpu(kernel, hardware)
    traffic = max(kernel.bytes, _tile_traffic(kernel))
    return constants.KERNEL_SECONDS + _gpu_seconds(kernel, traffic, hardware)


def least_seconds(kernel: Compute, hardware: Hardware) -> float:
    """A lower bound for the sum of any kernels that do this one's work in parts, or several times over."""
    if kernel.kind == "elementwise":
        return 0.0
    if hardware.device == "cpu":
        return _on_cpu(kernel._replace(bytes=0), hardware)
    return _gpu_seconds(kernel, _tile_traffic(kernel), hardware)


def needed_flops(kernel: Compute) -> float:
    """A causal mask lets attention skip half of its blocks."""
    return kernel.flops / 2 if kernel.is_causal else kernel.flops


def _gpu_seconds(kernel: Compute, traffic: float, hardware: Hardware) -> float:
    bandwidth = hardware.memory_bandwidth * (constants.MEMORY_SHARE if kernel.kind == "elementwise" else 1)
    peak = hardware.peak_flops(kernel.dtype) * constants.TENSOR_CORE_SHARE
    return needed_flops(kernel) / peak + traffic / bandwidth


def _tile_traffic(kernel: Compute) -> float:
    """A tile of side t does 2·t² FLOPs for each 2·t elements that it fetches."""
    tile = constants.ATTENTION_TILE if kernel.kind == "attention" else constants.MATMUL_TILE
    return needed_flops(kernel) * _ITEM_BYTES.get(kernel.dtype.removeprefix("torch."), 2) / tile


def _on_cpu(kernel: Compute, hardware: Hardware) -> float:
    peak = hardware.peak_flops(kernel.dtype)
    share = constants.CPU_ATTENTION_SHARE if kernel.kind == "attention" else 1
    return needed_flops(kernel) / peak / share + kernel.bytes / hardware.memory_bandwidth

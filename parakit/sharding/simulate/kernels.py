"""The time of one kernel on a device."""

from __future__ import annotations

from parakit.sharding.simulate import constants
from parakit.sharding.simulate.hardware import Hardware
from parakit.sharding.simulate.trace import Compute

_ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


def kernel_seconds(kernel: Compute, hardware: Hardware) -> float:
    """Without the host's time to launch it."""
    return (_on_cpu if hardware.device == "cpu" else _on_gpu)(kernel, hardware)


def needed_flops(kernel: Compute) -> float:
    """A causal mask lets attention skip half of its blocks."""
    return kernel.flops / 2 if kernel.is_causal else kernel.flops


def _on_gpu(kernel: Compute, hardware: Hardware) -> float:
    if kernel.kind == "elementwise":
        return constants.KERNEL_SECONDS + kernel.bytes / (hardware.memory_bandwidth * constants.MEMORY_SHARE)
    # A tile of side t does 2·t² FLOPs for each 2·t elements that it fetches. A thin product has no full tile,
    # and then its operands themselves are the traffic.
    flops = needed_flops(kernel)
    tile = constants.ATTENTION_TILE if kernel.kind == "attention" else constants.MATMUL_TILE
    traffic = max(kernel.bytes, flops / tile * _ITEM_BYTES.get(kernel.dtype, 1))
    peak = hardware.peak_flops(kernel.dtype) * constants.TENSOR_CORE_SHARE
    return constants.KERNEL_SECONDS + flops / peak + traffic / hardware.memory_bandwidth


def _on_cpu(kernel: Compute, hardware: Hardware) -> float:
    moving, is_half = kernel.bytes / hardware.memory_bandwidth, _ITEM_BYTES.get(kernel.dtype) == 2
    if kernel.kind == "matmul":
        return moving + kernel.flops / hardware.peak_flops(kernel.dtype)
    # Only matrix products gain from a narrow dtype. Other kernels compute in float32.
    if kernel.kind == "elementwise":
        if slowness := constants.CPU_SLOW_KERNELS.get(kernel.operation):
            return moving * slowness * (2 if is_half else 1)
        is_cached = kernel.bytes < constants.CPU_CACHED_BYTES and not kernel.is_data_parallel
        return moving / (constants.CPU_CACHE_GAIN if is_cached else 1)
    keys = max(kernel.shapes[2][-2], 1)  # The values' forward, and the keys' backward.
    unmasked = min(1, (keys + constants.CPU_KEY_BLOCK) / (2 * keys)) if kernel.is_causal else 1
    peak = hardware.peak_flops("float32" if is_half else kernel.dtype) * constants.CPU_ATTENTION_SHARE
    return kernel.flops * unmasked * (1 + constants.CPU_FEW_KEYS / keys) / peak

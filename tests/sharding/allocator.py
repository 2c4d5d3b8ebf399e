"""Measures a real step on a real rank, with none of the dry run's code: the oracle of its tests."""

import gc
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, _ExperimentalConfig, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import parakit as pk

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "recv")
aten = torch.ops.aten
# Torch counts attention only under the names of its GPU kernels, and grouped products not at all.
FORMULAS = {
    **flop_registry,
    aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[aten._scaled_dot_product_flash_attention],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        aten._scaled_dot_product_flash_attention_backward
    ],
    aten._grouped_mm: lambda a, b, *_, out_val, **__: 2 * math.prod(a.shape[-2:]) * b.shape[-1],
}


class Measured(NamedTuple):
    peak: int
    flops: int
    collectives: list  # Each a kind, the axes along which its ranks differ, and its bytes.


def measure(build, plan, batch, loss_fn=None, optimizer=torch.optim.AdamW):
    """The peak of the second step by the allocator's own events, and the work of the third."""

    def step():
        pk.forward_backward(model, mine, loss_fn)
        stepper.step()
        model.zero_grad()

    gc.collect()
    gc.disable()
    everywhere = _ExperimentalConfig(profile_all_threads=True)  # Gloo's threads free tensors too.
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, experimental_config=everywhere
    ) as run:
        torch.manual_seed(0)
        model = pk.shard(build(), plan)
        mine = pk.apply_to_tensors(torch.clone, plan.share(batch))
        stepper = optimizer([param for param in model.parameters() if param.requires_grad])
        step()
        gc.collect()
        dist.barrier()
        with record_function("the measured step"):
            step()
    gc.enable()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "the measured step")
    live = peak = 0
    for event in events:
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live) if event.start_ns() >= start else live
    with Tally(plan.mesh) as tally:
        step()
    return Measured(peak, tally.flops, tally.collectives)


class Tally(TorchDispatchMode):
    """Counts FLOPs, and lists collectives, beneath every tensor subclass."""

    def __init__(self, mesh):
        super().__init__()
        self.mesh, self.flops, self.collectives = mesh, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if (
            func.namespace == "aten"
            and func.overloadpacket not in FORMULAS
            and func.name() in ("aten::linear", "aten::matmul")
        ):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if formula := FORMULAS.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        name = func.__name__.replace("_", "")
        kind = next((kind for kind in KINDS if kind.replace("_", "") in name), None)
        if kind and func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            ranks = dist.get_process_group_ranks(group)
            ranks = [dist.get_rank(), ranks[args[2]]] if kind in ("send", "recv") else ranks
            self._note(kind, ranks, args[kind in ("reduce_scatter", "all_to_all")])
        elif kind and func.namespace == "_c10d_functional":
            group = (
                dist.distributed_c10d._resolve_process_group(args[-1])
                if isinstance(args[-1], str)
                else args[-1]
            )
            self._note(kind, dist.get_process_group_ranks(group), result if kind == "all_gather" else args[0])
        return result

    def _note(self, kind, ranks, buffers):
        places, sizes = [self.mesh.coordinate(rank) for rank in ranks], []
        axes = tuple(axis for axis in self.mesh.axis_names if len({place[axis] for place in places}) > 1)
        pk.apply_to_tensors(lambda buffer: sizes.append(buffer.nbytes), buffers)
        self.collectives.append((kind, axes, sum(sizes)))

"""A description of how to shard a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import nn

from parakit.errors import ShardingError
from parakit.geometry.spec import ModelSpecs
from parakit.planning.dry_run import DryRun
from parakit.sharding.plan.applied import plan_of
from parakit.sharding.plan.batches import share_of
from parakit.sharding.plan.estimate import estimate
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.resolution import resolve
from parakit.sharding.plan.rules import Rules
from parakit.sharding.simulate.hardware import Hardware, hardware_of
from parakit.sharding.simulate.job import MakeOptimizer
from parakit.sharding.simulate.result import SimulatedRun, simulated
from parakit.sharding.simulate.simulator import Simulator
from parakit.sharding.training.losses import LossFn
from parakit.tensors.describe import specs_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class ShardingPlan(PlanOptions):
    """How to shard a model over a mesh. It is a plain value: `shard` applies it.

    Args:
        mesh: The ranks.
        styles: A style for each pattern of module names, or a Layout for each pattern of parameter names.
            `*` stands for any text, dots included.
        fully_shard: The axis, or axes, along which FSDP splits parameters, gradients and optimizer state.
        units: The modules that FSDP gathers one at a time: classes, a size or a predicate. The root is one.
        replicate: A data-parallel axis with whole copies. Beside `fully_shard` it gives HSDP.
        batch: The axes along which ranks bring different inputs. By default, the two above.
        grad_reduce: "mean" or "sum" of the ranks' gradients, over the batch axes.
        outputs: A Layout for each pattern of module names. Those modules return DTensors.
        local_outputs: The patterns of `outputs` that return the local tensor instead, or True for all.
        param_dtype: The dtype to gather and compute in, under `fully_shard` or `replicate`.
        reduce_dtype: The dtype to reduce gradients in. By default, `param_dtype`.
        recompute: The modules whose activations are recomputed in the backward pass, chosen as `units` are.
        sequence: The axis of Colwise and Rowwise, to split the activations between them along the sequence.
        context: An axis along which activations, attention and the loss are split along the sequence.
        pipeline: A Pipeline, which gives each rank along its axis some of the model's blocks.
        microbatches: The parts in which `forward_backward` runs a rank's rows.
        reduce_once: False has `forward_backward` reduce gradients after each part, which saves FSDP memory.
        notes: What `auto_plan` left whole, and why. They change nothing.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    >>> styles = {"0": pk.Colwise("tp"), "2": pk.Rowwise("tp")}
    >>> plan = pk.ShardingPlan(pk.Mesh(dp=2, tp=2), styles, fully_shard="dp")
    >>> plan.specs(mlp)["0.weight"].layout
    Layout(Mesh(dp=2, tp=2), ('tp', 'dp'))
    """

    def resolve(self, model: nn.Module) -> Rules:
        """The immutable rule that `shard` will apply to each module, by name. It needs no processes.

        It raises the ShardingError that `shard` would, if the plan does not fit the model.
        """
        return resolve(model, self).rules

    def share(self, batch: Any, rank: int | None = None) -> Any:
        """This rank's rows of a global batch, or another's. The shares differ by at most one row."""
        return share_of(batch, self.mesh, self.batch_axes, rank)

    def specs(self, model: nn.Module) -> ModelSpecs:
        """What `shard` will do to each tensor of the state dict. The model may be on the meta device."""
        if isinstance(model, nn.Module) and plan_of(model) == self:
            return specs_of(model)
        return resolve(model, self).specs()

    @overload
    def dry_run(
        self, model: nn.Module, *, optimizer: MakeOptimizer | None = ..., tokens: int | None = None
    ) -> DryRun: ...

    @overload
    def dry_run(
        self,
        model: nn.Module,
        *,
        batch: Any,
        loss_fn: LossFn | None = None,
        hardware: Hardware | str | None = None,
        optimizer: MakeOptimizer | None = ...,
        compiled: bool = False,
    ) -> SimulatedRun: ...

    def dry_run(
        self,
        model: nn.Module,
        *,
        batch: Any = None,
        loss_fn: LossFn | None = None,
        hardware: Hardware | str | None = None,
        optimizer: MakeOptimizer | None = torch.optim.AdamW,
        compiled: bool = False,
        tokens: int | None = None,
    ) -> DryRun:
        """What a training step will cost each rank. It needs no ranks, and leaves the model as it is.

        With a batch it runs `forward_backward` and the optimizer on fake tensors, and returns a SimulatedRun.
        Without one it counts only parameters, gradients and optimizer state, and the bytes that are sent.

        Args:
            model: A plain model. It may be on the meta device, and so may the batch.
            batch: The global batch of one step.
            loss_fn: As for `forward_backward`.
            hardware: A Hardware, or "a100", "h100" or "h200". By default, this machine.
            optimizer: Makes one from a list of parameters: a class, or a `partial` of one with its options.
            compiled: Whether the time is that of blocks under torch.compile. The memory is always eager's.
            tokens: Without a batch, the rows that one rank brings, on which tensor-parallel traffic depends.
        """
        if not isinstance(model, nn.Module):
            raise ShardingError(f"dry_run takes a model, not a {type(model).__name__}.")
        if batch is None:
            if loss_fn is not None or hardware is not None or compiled:
                raise ShardingError(
                    "Whether a step fits, and how long it takes, depends on its batch. Pass batch= too: the "
                    "global batch, which may be on the meta device."
                )
            return estimate(resolve(model, self), optimizer, tokens)
        if tokens is not None:
            raise ShardingError("A batch says how many tokens there are. Leave out tokens=.")
        resolved, hardware = resolve(model, self), hardware_of(hardware, self.mesh.size)
        with Simulator(model, batch, loss_fn, optimizer) as simulator:
            trace = simulator.trace(self, hardware.device)
        return simulated(resolved, trace, hardware, optimizer, compiled)

    def to_frame(self) -> pd.DataFrame:
        """One row a pattern, with what it does. For the tensors of a model, see `specs`."""
        import pandas as pd

        rows = [(pattern, "styles", repr(style)) for pattern, style in self.styles.items()]
        rows += [(pattern, "outputs", repr(layout)) for pattern, layout in self.outputs.items()]
        return pd.DataFrame(rows, columns=["pattern", "option", "value"])

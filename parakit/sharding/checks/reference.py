"""The plain model's side of a check: what it computes, and how much rounding can move that."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.checks.distance import relative_error
from parakit.sharding.checks.tracing import LOSS, Key, LossFunction, Trace, trace_step
from parakit.sharding.plan.patterns import modules_by_name
from parakit.tensors.groups import default_device
from parakit.tensors.nested import apply_to_tensors


@dataclass
class Reference:
    """Runs fresh copies of a plain model, so that no run sees what another left behind."""

    model: nn.Module
    loss_fn: LossFunction
    cast: torch.dtype | None = None  # Of parameters and inputs, as FSDP's mixed precision casts them.
    silenced: list[str] = field(default_factory=list)

    def silence(self, model: nn.Module) -> nn.Module:
        """Turns dropout off, by taking only the modules that draw random numbers out of training mode."""
        modules = modules_by_name(model)
        for module in (modules[name] for name in self.silenced):
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
                module.dropout = 0.0
            else:
                module.training = False
        return model

    def settle(self, batch: Any) -> Trace:
        """Finds the modules to silence, and returns a step without them."""
        while True:
            trace, modules = self.run(batch, watch=True), modules_by_name(self.model)
            found = [name for name in trace.drawing if name not in self.silenced and modules[name].training]
            if not found:
                break
            self.silenced += found
        if not trace.values[LOSS].isfinite().all():
            raise ShardingError(
                f"The plain model's loss on this batch is {trace.values[LOSS].item()}, so there is nothing "
                "to compare with. Check the weights, and that the batch has labels."
            )
        return trace

    def run(
        self,
        batch: Any,
        *,
        seed: int = 0,
        nudge: tuple[float, int] | None = None,
        watch: bool = False,
        scale: float = 1.0,
    ) -> Trace:
        """One step. `nudge` is a size and a seed, by which every weight moves at random."""
        device = default_device()
        model = self.silence(copy.deepcopy(self.model).to(device))
        weights = [param for param in model.parameters() if param.is_floating_point()]
        if self.cast is not None:
            for param in weights:
                param.data = param.data.to(self.cast)
            model.register_forward_pre_hook(self._cast_inputs, with_kwargs=True)
        if nudge is not None:
            generator = torch.Generator(device).manual_seed(nudge[1])
            for weight in (param.data for param in weights):
                weight.addcmul_(
                    weight, torch.empty_like(weight).uniform_(-1, 1, generator=generator), value=nudge[0]
                )
        return trace_step(model, batch, self.loss_fn, seed=seed, watch=watch, scale=scale)

    def noise(self, batch: Any, plain: Trace, size: float, draw: int) -> dict[Key, float]:
        """How far each tensor moves when the weights are rounded another way, and all after them too."""
        # Of two opposite nudges, one crosses any threshold that is near.
        nudged = self.run(batch, nudge=(-size if draw % 2 else size, draw // 2)).values
        return {
            key: relative_error(nudged[key], value) for key, value in plain.values.items() if key in nudged
        }

    def backward_noise(self, batch: Any, plain: Trace) -> dict[Key, float]:
        """How far gradients move if the loss has another weight, as on a rank or in a microbatch.

        A weight of 2 changes no rounding. What that moves too is a backward pass that is not linear.
        """

        def errors(scale: float) -> dict[Key, float]:
            scaled = self.run(batch, scale=scale).values
            keys = [key for key in plain.values if key.kind.endswith("gradient") and key in scaled]
            return {key: relative_error(scaled[key].double() / scale, plain.values[key]) for key in keys}

        exact, rounded = errors(2.0), errors(1.3)
        return {key: error for key, error in rounded.items() if exact.get(key, error) < error / 10}

    def _cast_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(self.cast) if tensor.is_floating_point() else tensor

        return apply_to_tensors(cast, (args, kwargs))

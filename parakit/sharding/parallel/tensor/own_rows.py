"""The forward pass of a linear layer whose weight is split, on ranks that each bring their own rows."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.sharding.parallel.activations.edges import whole
from parakit.sharding.parallel.collectives import Axis, chunk_sizes
from parakit.sharding.parallel.pieces import working_piece
from parakit.sharding.parallel.tensor.linear import needs_own_rows
from parakit.sharding.plan.layers import is_transposed, widths
from parakit.sharding.plan.options import PlanOptions
from parakit.sharding.plan.rules import LayerRule
from parakit.sharding.plan.styles import AlongAxis, Colwise
from parakit.tensors.groups import host_group


class OwnRowsLinear:
    """Each rank gets all features of its own rows back, so any code around the layer sees a plain tensor."""

    def __init__(self, module: nn.Module, rule: LayerRule, plan: PlanOptions) -> None:
        assert isinstance(rule.style, AlongAxis)
        self._module: Any = module
        self._name, self._axis, self._dtype = rule.name, Axis(plan.mesh, rule.style.axis), plan.param_dtype
        self._is_colwise, self._is_transposed = isinstance(rule.style, Colwise), is_transposed(module)
        self._inputs, self._outputs = widths(module)
        self._sizes = chunk_sizes(self._outputs if self._is_colwise else self._inputs, self._axis.size)

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, DTensor):
            raise needs_own_rows(self._name)
        axis, bias, shape = self._axis, self._module.bias, (*input.shape[:-1], self._outputs)
        x, counts = self._count_rows(whole(input))
        weight = self._piece(self._module.weight)
        weight = weight.T if self._is_transposed else weight
        if self._is_colwise:
            y = F.linear(axis.gather(x, 0, counts), weight, None if bias is None else self._piece(bias))
            return axis.exchange(y, 0, counts, 1, self._sizes).view(shape)
        y = F.linear(axis.exchange(x, 1, self._sizes, 0, counts), weight)
        y = axis.sum_scatter(y, 0, counts).view(shape)
        return y if bias is None else y + bias.to(y.dtype)

    def _piece(self, param: Tensor) -> Tensor:
        """Its gradient is the mean over the ranks' rows, as `layer_scale` says."""
        return working_piece(param, 1 / self._axis.size, self._dtype)

    def _count_rows(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """This rank's input as a matrix, and the sizes of all. Collectives of unequal sizes would abort."""
        facts = [x.shape[:-1].numel(), x.shape[-1] if x.ndim else 0, x.itemsize, x.requires_grad]
        table = torch.empty(self._axis.size, len(facts), dtype=torch.int64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(facts), group=host_group(self._axis.group))
        counts, found, itemsizes, needs_grad = table.T.tolist()
        if set(found) != {self._inputs} or len(set(itemsizes)) > 1:
            raise ShardingError(
                f"{self._name!r} takes {self._inputs} features of one dtype, but the ranks bring {found} "
                f"features of {itemsizes} bytes each. Only the other dims may differ between ranks."
            )
        if any(needs_grad) and not x.requires_grad:  # Every rank has to take part in sending gradients back.
            x = x.detach().requires_grad_()
        return x.reshape(counts[self._axis.index], self._inputs), counts

"""Private parts of torch that a dry run needs. They are used only in its own process."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from parakit.tensors.compat.subclasses import Operation, group_named, is_composite, name_of

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_CPU = torch.device("cpu")
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_KEYS = torch._C.DispatchKey
_OWN_KERNELS = (_KEYS.CPU, _KEYS.CompositeExplicitAutograd, _KEYS.CompositeExplicitAutogradNonFunctional)

Handler = Callable[[Operation, Any, dict[str, Any]], Any]


class Interceptor(TorchDispatchMode):
    """Calls `handle(operation, args, kwargs)` in the place of each kernel on plain tensors.

    Subclasses and composite operations are first taken apart. DTensor's own shape inference passes unseen.
    """

    def __init__(self, handle: Handler, on_subclass: Callable[[], None]) -> None:
        super().__init__()
        self._handle, self._on_subclass = handle, on_subclass

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against it would double the cost of a view.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch._C._get_dispatch_mode(_FAKE) is not None:
            return func(*args, **(kwargs or {}))
        if types and any(kind is not Tensor for kind in types):
            self._on_subclass()
            return NotImplemented
        if not _has_no_kernel(func):
            return self._handle(func, args, kwargs or {})
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func._op_dk(_KEYS.CompositeImplicitAutograd, *args, **(kwargs or {}))
        finally:
            torch._C._pop_torch_dispatch_stack(None)


@cache
def _has_no_kernel(operation: Operation) -> bool:
    if not torch._C._dispatch_has_kernel(operation.name()) or name_of(operation).startswith("_fused_rms"):
        return False
    return is_composite(operation) and not any(map(operation.has_kernel_for_dispatch_key, _OWN_KERNELS))


def without_memory(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, nbytes: int) -> Tensor:
    """An ordinary CPU tensor with no memory behind it. No kernel may touch it."""
    storage = torch._C._construct_storage_from_data_pointer(0, _CPU, nbytes)
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)


@cache
def shape_inference() -> fake_tensor.FakeTensorMode:
    """Within it, operations only work out the shapes of their results."""
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # The caller keeps the results, and needs to see which of them are views.
    return mode


def has_out_argument(operation: Operation) -> bool:
    return any(argument.is_out for argument in operation._schema.arguments)


def count_results(operation: Operation) -> int:
    return len(operation._schema.returns)


def counted_flops(operation: Operation, args: Any, kwargs: dict[str, Any], results: Any) -> int | None:
    """What torch's FlopCounterMode counts for a call, if it knows the operation."""
    from torch.utils.flop_counter import flop_registry

    formula = flop_registry.get(operation.overloadpacket)
    return None if formula is None else int(formula(*args, **kwargs, out_val=results))


def next_node_number() -> int:
    """The number that autograd will give to its next node."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """That of the node which the backward pass is at: -1 if it fills a `.grad`, and None if there is none."""
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return None
    return -1 if type(node).__name__ == "AccumulateGrad" else node._sequence_nr()


def leaf_of_running_node() -> Tensor | None:
    """The parameter to which the node that the backward pass is at hands its first result, if it is one."""
    node: Any = torch._C._current_autograd_node()
    return getattr(node.next_functions[0][0], "variable", None) if node and node.next_functions else None


def plainly() -> Any:
    """A context in which no function mode sees what is asked of a tensor."""
    return torch._C.DisableTorchFunction()


@contextmanager
def fake_world(rank: int, size: int) -> Iterator[None]:
    """Makes this process one rank of a world that has no other."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


class CollectiveArguments(NamedTuple):
    """What the operations of c10d and their functional twins have in common."""

    group: dist.ProcessGroup
    inputs: Any
    outputs: Any  # None if it works in place, or returns its result.
    is_sum: bool
    peer: int | None  # Within the group.


def collective_arguments(named: Mapping[str, Any]) -> CollectiveArguments:
    def first(*prefixes: str) -> Any:
        return next((value for name, value in named.items() if name.startswith(prefixes)), None)

    group, reduction = first("process_group", "group_name"), named.get("reduce_op")
    if isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    if isinstance(reduction, torch.ScriptObject):
        reduction = "sum" if reduction.op() == int(dist.ReduceOp.SUM) else "other"  # type: ignore[attr-defined, call-overload]
    group = group_named(group) if isinstance(group, str) else group
    outputs = next((named[name] for name in named if name.startswith("out") and "split" not in name), None)
    return CollectiveArguments(
        group, first("input", "tensor"), outputs, reduction == "sum", first("src", "dst")
    )


class Handle(dist.Work):
    """The Work of a collective, which reports that it is waited for. It must be kept alive until then."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        super().__init__()
        self._on_wait = on_wait

    def wait(self, timeout: object = None) -> bool:
        self._on_wait()
        return True

    def is_completed(self) -> bool:
        return True


@contextmanager
def replaced_composites(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Redefines operations of aten that choose among kernels, wherever they are called from."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradCPU")
        yield


def foreach_by_default() -> Any:
    """A context in which optimizers choose their implementation as they do on a GPU."""
    module = importlib.import_module("torch.optim.optimizer")
    return patch.object(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def flash_attention(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(*args, **kwargs)[0]


def efficient_attention(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(*args, **kwargs)[0]


def math_attention(*args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


class FusedRmsNorm(torch.autograd.Function):
    """The pair of kernels that `rms_norm` has on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            result, scale = torch.ops.aten._fused_rms_norm(x, shape, weight, eps)
        ctx.shape = shape
        ctx.save_for_backward(x, scale, weight)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, scale, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        of_x, of_weight = torch.ops.aten._fused_rms_norm_backward(grad, x, ctx.shape, scale, weight, wanted)
        return of_x, None, of_weight, None

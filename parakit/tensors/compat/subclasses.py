"""Private parts of torch that a tensor subclass needs: dispatch, tracing and traceable collectives."""

from __future__ import annotations

import functools
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._guards import TracingContext
from torch.distributed import _functional_collectives  # noqa: F401  Registers the operations for tracing.
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import _disable_current_modes

Operation = torch._ops.OpOverload
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_COLLECTIVES = torch.ops._c10d_functional


def make_wrapper(kind: type, shape: Sequence[int], strides: Sequence[int], offset: int, like: Tensor) -> Any:
    """An instance of a subclass that has no memory of its own."""
    wrapper: Any = Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=like.dtype, device=like.device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # An outside kernel would follow a null pointer.
    return wrapper


def restride(wrapper: Tensor, like: Tensor) -> None:
    """Gives a wrapper the shape and strides of another, in place."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_.default(wrapper, like.shape, like.stride(), like.storage_offset())


def outside_modes() -> AbstractContextManager[Any]:
    """Runs operations for real, and unseen, also while torch is tracing."""
    return _disable_current_modes()


def example_of(number: Any) -> Any:
    """The present value of a symbolic number, without tying the compiled code to it."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def traced_stack() -> traceback.StackSummary:
    """The frames of the code that torch.compile is reading. Empty at any other time."""
    return TracingContext.extract_stack()


def is_retracing() -> bool:
    """Whether torch.compile is running a graph of code that it has read already."""
    return TracingContext.try_get() is not None and not traced_stack()


def is_tracing() -> bool:
    """Whether torch.compile is running this code on stand-ins."""
    return TracingContext.try_get() is not None


def name_of(operation: Operation) -> str:
    """Such as "add_" for aten.add_.Tensor."""
    return operation.overloadpacket.__name__


def overload_of(operation: Operation) -> str:
    """Such as "Tensor" for aten.add_.Tensor."""
    return operation._overloadname


def by_name(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of a call, defaults too."""
    names, defaults, _ = _signature(operation)
    return {**defaults, **dict(zip(names, args, strict=False)), **kwargs}


def written_names(operation: Operation) -> tuple[str, ...]:
    """The arguments that an operation writes to."""
    return _signature(operation)[2]


def is_composite(operation: Operation) -> bool:
    """Whether torch defines it by other operations. Under inference mode such a one arrives in one piece."""
    return operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


@functools.cache
def _signature(operation: Operation) -> tuple[tuple[str, ...], dict[str, Any], tuple[str, ...]]:
    arguments = operation._schema.arguments
    return (
        tuple(argument.name for argument in arguments),
        {argument.name: argument.default_value for argument in arguments if argument.has_default_value()},
        tuple(
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ),
    )


def hook_gradient(tensor: Tensor, key: str, hook: Callable[[Any], Any]) -> None:
    """As `register_hook`, but once for each key, and ahead of the tensor's other hooks."""
    hooks: Any = tensor._backward_hooks
    if (node := tensor.grad_fn) is not None:
        # In a dict of its own: a tensor's dict stays with the node that it had when the dict was made.
        marks: Any = node.metadata
        if (key, tensor.output_nr) not in marks:
            marks[key, tensor.output_nr] = True
            tensor._backward_hooks = OrderedDict({0: hook})
            node._register_hook_dict(tensor)
            tensor._backward_hooks = hooks
    elif hooks is None:
        tensor._backward_hooks = OrderedDict({key: hook})  # type: ignore[dict-item]
    if hooks is not None and key not in hooks:
        later = dict(hooks)
        hooks.clear()
        hooks.update({key: hook, **later})


def gradient_hook(leaf: Tensor, key: str) -> Any:
    """The hook that was set with this key, or None."""
    hooks: Any = leaf._backward_hooks
    return None if hooks is None else hooks.get(key)


def replace_gradient_hook(leaf: Tensor, key: str, hook: Callable[[Any], Any]) -> None:
    """As `hook_gradient`, but in place of an earlier hook with this key."""
    hook_gradient(leaf, key, hook)
    leaf._backward_hooks[key] = hook  # type: ignore[index]


def group_named(name: str) -> dist.ProcessGroup:
    """The process group with this `group_name`."""
    return _resolve_process_group(name)  # type: ignore[arg-type]


def all_reduce(x: Tensor, reduction: str, group: str) -> Tensor:
    """Out of place and traceable, as are the next three."""
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.all_reduce(x.contiguous(), reduction, group))


def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    """The ranks' tensors, joined along dim 0."""
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.all_gather_into_tensor(x.contiguous(), size, group))


def reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    """This rank's chunk, along dim 0, of the sum of the ranks' tensors."""
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.reduce_scatter_tensor(x.contiguous(), "sum", size, group))


def all_to_all(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    """Sends runs of dim 0 to the ranks, and joins those that arrive."""
    return _COLLECTIVES.wait_tensor(_COLLECTIVES.all_to_all_single(x.contiguous(), received, sent, group))

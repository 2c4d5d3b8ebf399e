"""Private parts of autograd, FSDP2 and DDP, for watching a training step and dropping a broken one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ParakitError

FORWARD_CODE = nn.Module._call_impl.__code__
BACKWARD_CODE = torch.autograd.backward.__code__
STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_tracing() -> bool:
    """Whether a compiler, a transform or a dispatch mode would see the tensor operations made here."""
    transformed = torch._C._are_functorch_transforms_active()
    return torch.compiler.is_compiling() or transformed or torch._C._len_torch_dispatch_stack() > 0


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor keeps no count.
        return 0


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether this is a dense tensor with memory behind it. FSDP frees that of its gathered parameters."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
    return plain and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a tensor has elements but no memory, like FSDP's gathered parameters between their uses."""
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and torch._C._has_storage(tensor)
    return plain and not tensor.is_meta and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def end_broken_checkpoints(frames: Iterable[FrameType]) -> None:
    """Older versions of torch leave a failed `checkpoint`'s hooks active for as long as its frame lives."""
    for frame in frames:
        if frame.f_globals is vars(torch.utils.checkpoint):
            for value in frame.f_locals.values():
                if inspect.isgenerator(value) and value.gi_code.co_filename == frame.f_code.co_filename:
                    value.close()


def after_backward(callback: Callable[[], Any]) -> None:
    """Runs `callback` when the current backward pass ends, before those queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def around_backward(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Runs every backward pass of this process inside `context()`."""
    run = torch.autograd._engine_run_backward

    @functools.wraps(run)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return run(*args, **kwargs)

    torch.autograd._engine_run_backward = wrapped


def reshard_fsdp(modules: list[FSDPModule]) -> None:
    """Puts FSDP2 units' sharded parameters back, without a collective. A backward can still follow."""
    for module in modules:
        if module._get_fsdp_state()._is_root is not None:
            module.reshard()


def reset_fsdp(modules: list[FSDPModule], *, keep_gradients: bool) -> None:
    """Returns FSDP2 units to their state between steps, without a collective."""
    started = [module for module in modules if module._get_fsdp_state()._is_root is not None]
    if started and not hasattr(FSDPModule, "reset_iter_state"):
        raise ParakitError(f"torch {torch.__version__} cannot reset an FSDP2 model; 2.13 can.")
    groups = [group for module in started for group in module._get_fsdp_state()._fsdp_param_groups]
    unreduced = [group._partial_reduce_output for group in groups]
    for group in groups:
        group._all_gather_result = None  # The reset would wait for it, and it may have been cancelled.
    for module in started:
        if module._get_fsdp_state()._is_root:
            module.reset_iter_state()
    for group, partial in zip(groups, unreduced, strict=True):
        group._partial_reduce_output = partial if keep_gradients else None
        for param in group.fsdp_params:
            if not keep_gradients:
                param.unsharded_accumulated_grad = None
            # A unit that was stopped while it changed state may claim the wrong one.
            param.to_sharded()


def reset_ddp(ddp: Any) -> None:
    """Gives a DistributedDataParallel a new reducer, without a collective."""
    if not hasattr(ddp, "_lazy_init_ran"):  # Its construction was cut short.
        return
    optimizes = any(hasattr(param, "_in_backward_optimizers") for param in ddp._module_parameters)
    builtin_hook = not ddp._comm_hooks and ddp._get_ddp_logging_data().get("comm_hook")
    if ddp.mixed_precision or ddp._delay_all_reduce_params or optimizes or builtin_hook:
        raise ParakitError(
            "DDP with mixed_precision, delayed reductions, a built-in hook or an optimizer in backward "
            "keeps state that cannot be reset."
        )
    ddp._remove_autograd_hooks()
    params, expect_sparse = ddp._build_params_for_reducer()
    static = ddp.static_graph
    ddp._ddp_init_helper(params, expect_sparse, ddp._build_debug_param_to_name_mapping(params), static)
    ddp.require_forward_param_sync, ddp._has_rebuilt_buckets = True, False
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    if static:
        ddp.static_graph = False
        ddp._set_static_graph()
    _refuse_backward_until_forward(ddp, params)


def _refuse_backward_until_forward(ddp: DistributedDataParallel, params: list[nn.Parameter]) -> None:
    """The new reducer knows nothing of an older forward, whose gradients it would leave unsynchronised."""

    def refuse(_: torch.Tensor) -> None:
        raise ParakitError(
            "This loss is from before the fault, which reset its model. Run the forward again."
        )

    def allow(*_: Any) -> None:
        for handle in handles:
            handle.remove()

    handles = [param.register_hook(refuse) for param in params]
    handles += [module.register_forward_pre_hook(allow) for module in ddp.module.modules()]

"""Private parts of FSDP2 and DDP, for dropping a broken training step."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from parakit.errors import ParakitError


def reshard_fsdp(modules: list[FSDPModule]) -> None:
    """Puts FSDP2 units' sharded parameters back, without a collective. A backward can still follow."""
    for module in modules:
        if module._get_fsdp_state()._is_root is not None:
            module.reshard()


def reset_fsdp(modules: list[FSDPModule], *, keep_gradients: bool) -> None:
    """Returns FSDP2 units to their state between steps, without a collective."""
    started = [module for module in modules if module._get_fsdp_state()._is_root is not None]
    states = [module._get_fsdp_state() for module in started]
    is_2_11 = all(hasattr(state._comm_ctx, "reduce_scatter_state") for state in states)
    if not (hasattr(FSDPModule, "reset_iter_state") or is_2_11):
        raise ParakitError(f"torch {torch.__version__} cannot reset an FSDP2 model; 2.11 and 2.13 can.")
    groups = [group for state in states for group in _groups_of(state)]
    unreduced = [group._partial_reduce_output for group in groups]
    for group in groups:
        group._all_gather_result = None  # The reset would wait for it, and it may have been cancelled.
    for module in started:
        if not hasattr(module, "reset_iter_state"):
            _reset_unit_of_2_11(module._get_fsdp_state())
        elif module._get_fsdp_state()._is_root:
            module.reset_iter_state()
    for group, partial in zip(groups, unreduced, strict=True):
        group._partial_reduce_output = partial if keep_gradients else None
        for param in group.fsdp_params:
            if not keep_gradients:
                param.unsharded_accumulated_grad = None
            # A unit that was stopped while it changed state may claim the wrong one.
            param.to_sharded()


def _groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _reset_unit_of_2_11(state: Any) -> None:
    """The device must be idle, so that no event needs waiting for."""
    step, streams, idle = state._state_ctx, state._comm_ctx, type(state._training_state).IDLE
    step.iter_forward_root, step.post_backward_final_callback_queued = None, False
    streams.all_gather_state = streams.reduce_scatter_state = None
    streams.post_forward_order = []
    state._training_state, state._modules_to_run_forward = idle, set()
    for group in _groups_of(state):
        group._post_reduce_event = group._reshard_after_forward_event = group._all_reduce_state = None
        group._training_state, group._post_forward_indices = idle, []
        group._to_sharded()


def can_reset_ddp(ddp: Any) -> bool:
    if not hasattr(ddp, "_lazy_init_ran"):
        return True
    optimizes = any(hasattr(param, "_in_backward_optimizers") for param in ddp._module_parameters)
    builtin_hook = not ddp._comm_hooks and ddp._get_ddp_logging_data().get("comm_hook")
    return not (ddp.mixed_precision or ddp._delay_all_reduce_params or optimizes or builtin_hook)


def reset_ddp(ddp: Any) -> None:
    """Gives a DistributedDataParallel a new reducer, without a collective."""
    if not hasattr(ddp, "_lazy_init_ran"):  # Its construction was cut short.
        return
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

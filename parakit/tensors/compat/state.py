"""Private parts of modules, their wrappers and the default store, as checkpoints need them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d

# What torch.compile, activation checkpointing and FSDP1 call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped_names(module: nn.Module, keys: Iterable[str]) -> list[str]:
    """The keys of a module's state_dict as they would be without any wrapper."""
    # DDP's is simply "module", which a model may also call a child of its own.
    parallel = {
        tuple(part for part in name.split(".") if part and part not in _WRAPPED)
        for name, child in module.named_modules(remove_duplicate=False)
        if isinstance(child, nn.parallel.DistributedDataParallel | nn.DataParallel)
    }

    def unwrap(key: str) -> str:
        parts = tuple(part for part in key.split(".") if part not in _WRAPPED)
        return ".".join(
            part for at, part in enumerate(parts) if part != "module" or parts[:at] not in parallel
        )

    return [unwrap(key) if "mod" in key else key for key in keys]


def customises_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` does more to this module than to copy tensors."""
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        child._load_state_dict_pre_hooks
        or child._load_state_dict_post_hooks
        or type(child)._load_from_state_dict is not nn.Module._load_from_state_dict
        for child in module.modules()
    )


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that wraps other tensors, or otherwise computes its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def default_store() -> dist.Store:
    """The key-value store of the default process group."""
    return distributed_c10d._get_default_store()


def caches_plans(planner: object) -> bool:
    """Whether a DCP planner reuses its plan from save to save, with all that a writer has put into it."""
    return bool(getattr(planner, "_enable_plan_caching", False))

"""What `replicate` attaches to a module, so that nothing wraps the module."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parakit.sharding.parallel.data.buckets import BUCKET_MB, Member
from parakit.sharding.parallel.data.reducer import Reducer
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.ddp import broadcast_together
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import group_of
from parakit.tensors.nested import apply_to_tensors

Place = tuple[nn.Module, str]  # A module, and the name of one of its own parameters.

_ATTRIBUTE = "_parakit_replica"
_LIVE: weakref.WeakSet[Replica] = weakref.WeakSet()


def replica_of(module: nn.Module) -> Replica | None:
    """What `replicate` attached to this very module."""
    return vars(module).get(_ATTRIBUTE)


class Replica:
    """Keeps a module's parameters and buffers in step. Making one attaches it to the module."""

    def __init__(
        self,
        module: nn.Module,
        owners: list[nn.Module],
        places: list[Place],
        ignored: list[nn.Module],
        ranks: tuple[int, ...],
        group: dist.ProcessGroup,
        grad_reduce: str,
        options: dict[str, Any],
    ) -> None:
        self.module, self.owners, self.ignored, self.ranks = module, owners, ignored, ranks
        self.grad_reduce, self._places, self._options = grad_reduce, places, options
        self._comm_hook: Callable[..., Any] | None = None
        self._group: dist.ProcessGroup | None = group
        self._reducer: Reducer | None = None
        self._has_trained = True  # Since the buffers were last sent.
        self._started()
        self._module_hooks = [
            module.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            module.register_forward_hook(self._after_forward),
        ]
        vars(module).update(self._attributes())
        _LIVE.add(self)

    @staticmethod
    def all() -> list[Replica]:
        """Those of every replicated module in this process."""
        return list(_LIVE)

    @staticmethod
    def covering(module: nn.Module) -> Replica | None:
        """The one that keeps this module's own parameters in step."""
        return next((replica for replica in _LIVE if module in replica.owners), None)

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group or group_of(self.ranks)

    def params(self) -> list[nn.Parameter]:
        """The parameters that it keeps in step, each once."""
        return list(self._places_by_param())

    def owns(self, reducer: Reducer) -> bool:
        return reducer is self._reducer

    def no_sync(self) -> AbstractContextManager[None]:
        """Within it nothing is sent. The next pass outside it reduces all that has accumulated."""
        return self._started().no_sync()

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        """As in DistributedDataParallel. The hook should average, also under grad_reduce="sum"."""
        self._comm_hook = self._started().comm_hook = partial(hook, state)

    def remove(self) -> None:
        """Leaves the module as it was before it was replicated."""
        if self._reducer is not None:
            self._reducer.release()
        for handle in self._module_hooks:
            handle.remove()
        for name in self._attributes():
            vars(self.module).pop(name, None)
        _LIVE.discard(self)

    def _attributes(self) -> dict[str, Any]:
        return {_ATTRIBUTE: self, "no_sync": self.no_sync, "register_comm_hook": self.register_comm_hook}

    def _places_by_param(self) -> dict[nn.Parameter, list[Place]]:
        found: dict[nn.Parameter, list[Place]] = {}
        for place in self._places:
            if isinstance(param := getattr(*place, None), nn.Parameter) and not is_distributed(param):
                found.setdefault(param, []).append(place)
        return found

    def _buffers(self) -> list[Tensor]:
        options = self._options
        if (is_sent := options.get("forward_sync_buffers")) is None:
            is_sent = options.get("broadcast_buffers") is not False
        return self._all_buffers() if is_sent else []

    def _all_buffers(self) -> list[Tensor]:
        found = dict.fromkeys(buffer for owner in self.owners for buffer in owner.buffers(recurse=False))
        return [buffer for buffer in found if not is_distributed(buffer)]

    def _started(self) -> Reducer:
        if self._reducer is not None:
            return self._reducer
        group, options, places = self.group, self._options, self._places_by_param()
        if options.get("init_sync", True):
            buffers = [] if options.get("broadcast_buffers") is False else self._all_buffers()
            broadcast_together([*places, *buffers], group)
        names = {param: name for name, param in self.module.named_parameters()}
        scale = len(self.ranks) if self.grad_reduce == "sum" else 1
        members = [
            Member(names[param], owners, group, scale)
            for param, owners in places.items()
            if param.is_floating_point() or param.is_complex()
        ]
        may_differ = bool(options.get("find_unused_parameters"))
        megabytes = options.get("bucket_cap_mb")
        self._reducer = Reducer(
            self.module,
            members,
            group,
            overlap=not may_differ,
            may_differ=may_differ,
            megabytes=BUCKET_MB if megabytes is None else megabytes,
        )
        self._reducer.comm_hook = self._comm_hook
        return self._reducer

    @torch.compiler.disable
    def _before_forward(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not in_backward() and (torch.is_grad_enabled() or self._reducer is not None):
            reducer = self._started()
            reducer.attach()
            if reducer.is_syncing:
                if self._has_trained:
                    broadcast_together(self._buffers(), self.group)
                self._has_trained = torch.is_grad_enabled()
        if device_ids := self._options.get("device_ids"):
            return apply_to_tensors(
                lambda tensor: tensor.to(device_ids[0], non_blocking=True), (args, kwargs)
            )
        return args, kwargs

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._reducer is not None:
            self._reducer.watch_output(module, args, output)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, such as a moving average, starts its own reductions if it is ever trained.
        return {**vars(self), "_group": None, "_reducer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _LIVE.add(self)

"""Runs DistributedDataParallel from a module's hooks, so that nothing wraps the module."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from parakit.errors import ShardingError
from parakit.geometry.text import format_count
from parakit.tensors import recovery
from parakit.tensors.compat import ddp as compat
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.describe import is_distributed
from parakit.tensors.groups import group_of

_ATTRIBUTE = "_parakit_replica"
_LIVE: weakref.WeakSet[Replica] = weakref.WeakSet()


def replica_of(module: nn.Module) -> Replica | None:
    """What `replicate` attached to this very module."""
    return vars(module).get(_ATTRIBUTE)


class Replica:
    """A replicated module's DDP. Making one attaches it to the module."""

    def __init__(
        self,
        module: nn.Module,
        owners: list[nn.Module],
        places: list[tuple[nn.Module, str]],
        ignored: list[nn.Module],
        ranks: tuple[int, ...],
        group: dist.ProcessGroup,
        grad_reduce: str,
        options: dict[str, Any],
    ) -> None:
        self.module, self.owners, self.ignored, self.ranks = module, owners, ignored, ranks
        self._places, self._grad_reduce, self._options = places, grad_reduce, options
        self._comm_hooks: list[tuple[Any, Callable[..., Any]]] = []
        self._start(group)
        self._build()
        self._module_hooks = [
            module.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            module.register_forward_hook(self._after_forward),
        ]
        vars(module).update(self._attributes())

    def _start(self, group: dist.ProcessGroup | None) -> None:
        """Sets all that a copy of the module must not inherit."""
        self._group = group
        self._ddp: DistributedDataParallel | None = None
        self._built_for: list[Any] = []
        self._param_hooks: list[RemovableHandle] = []
        self._syncing = True
        # The parameters that have had a gradient since DDP last got ready for one; None if it is not ready.
        self._reached: set[int] | None = None
        _LIVE.add(self)
        recovery.register(self)
        _guard_optimizers()

    @staticmethod
    def all() -> list[Replica]:
        """Those of every replicated module in this process."""
        return list(_LIVE)

    @staticmethod
    def covering(module: nn.Module) -> Replica | None:
        """The one that keeps this module's own parameters in step."""
        return next((replica for replica in _LIVE if module in replica.owners), None)

    def params(self) -> list[nn.Parameter]:
        """The parameters that it keeps in step, each once."""
        current = (getattr(owner, name, None) for owner, name in self._places)
        return list(
            {id(p): p for p in current if isinstance(p, nn.Parameter) and not is_distributed(p)}.values()
        )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it nothing is sent. The next pass outside it reduces all that has accumulated."""
        before = self._syncing
        self._set_syncing(False)
        try:
            yield
        finally:
            self._set_syncing(before)

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        """As in DistributedDataParallel. The hook should average, also under grad_reduce="sum"."""
        if self._ddp is not None:
            self._ddp.register_comm_hook(state, hook)
        self._comm_hooks.append((state, hook))

    def remove(self) -> None:
        """Leaves the module as it was before it was replicated."""
        self._retire()
        for handle in self._module_hooks:
            handle.remove()
        for name in self._attributes():
            vars(self.module).pop(name, None)
        _LIVE.discard(self)

    def reset_after_fault(self) -> None:
        """Forgets the pass in progress."""
        self._reached = None

    def check_reduced(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuses a step that would move the copies apart."""
        if self._ddp is None or not compat.awaits_gradients(self._ddp):
            return
        params = {id(param) for param in self.params() if param.requires_grad}
        if any(id(param) in params for group in optimizer.param_groups for param in group["params"]):
            unused = params - (self._reached or set())
            names = [repr(name) for name, param in self.module.named_parameters() if id(param) in unused]
            raise ShardingError(
                f"The gradients of this {type(self.module).__name__} were not reduced, because "
                f"{format_count(len(names), 'parameter')} got none: {', '.join(names[:5])}. Freeze them, "
                "or call pk.replicate again with find_unused_parameters=True."
            )

    def _attributes(self) -> dict[str, Any]:
        return {_ATTRIBUTE: self, "no_sync": self.no_sync, "register_comm_hook": self.register_comm_hook}

    def _set_syncing(self, syncing: bool) -> None:
        self._syncing = syncing
        if self._ddp is not None:
            self._ddp.require_backward_grad_sync = syncing

    def _fingerprint(self) -> list[Any]:
        return [(id(param), param.requires_grad, param.dtype, param.device) for param in self.params()]

    def _build(self) -> None:
        self._retire()
        params = self.params()
        self._group = self._group or group_of(self.ranks)
        subject = compat.stand_in(self.module, {id(param) for param in params}, set(self.owners))
        if any(param.requires_grad for param in params):
            self._ddp = DistributedDataParallel(subject, process_group=self._group, **self._options)
            self._set_syncing(self._syncing)
            for state, hook in self._comm_hooks:
                self._ddp.register_comm_hook(state, hook)
        elif self._options.get("init_sync", True):  # DDP refuses a module that is wholly frozen.
            for tensor in (*params, *subject.buffers()):
                dist.broadcast(tensor.detach(), self.ranks[0], self._group)
        for param in params:
            if param.requires_grad:
                # Weakly: the garbage collector cannot see through a tensor's hooks.
                notify = partial(_call_if_alive, weakref.WeakMethod(self._on_gradient))
                self._param_hooks.append(param.register_post_accumulate_grad_hook(notify))
                if self._grad_reduce == "sum":
                    # Scaled before it accumulates: summing afterwards would count earlier passes again.
                    self._param_hooks.append(param.register_hook(partial(_times, len(self.ranks))))
        self._built_for = self._fingerprint()

    def _retire(self) -> None:
        if self._ddp is not None:
            compat.retire(self._ddp)
        for handle in self._param_hooks:
            handle.remove()
        self._ddp, self._param_hooks, self._reached = None, [], None

    def _active_ddp(self) -> DistributedDataParallel | None:
        return None if in_backward() or not (self._syncing or torch.is_grad_enabled()) else self._ddp

    @torch.compiler.disable
    def _before_forward(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        # DDP silently misses a parameter that was since unfrozen, converted or replaced.
        if torch.is_grad_enabled() and not in_backward() and self._fingerprint() != self._built_for:
            self._build()
        ddp = self._active_ddp()
        return (args, kwargs) if ddp is None else compat.before_forward(ddp, args, kwargs)

    @torch.compiler.disable
    def _after_forward(self, _: nn.Module, __: Any, output: Any) -> Any:
        if (ddp := self._active_ddp()) is None:
            return output
        if torch.is_grad_enabled():
            self._reached = set()
        return compat.after_forward(ddp, output)

    def _on_gradient(self, param: Tensor) -> None:
        """DDP reduces one backward pass for each call of its module, and silently skips any other."""
        ddp = self._ddp
        if ddp is None or not hasattr(ddp, "reducer") or (ddp.static_graph and self._reached is not None):
            return
        if self._syncing and (self._reached is None or id(param) in self._reached):
            if ddp.find_unused_parameters or ddp.static_graph or compat.awaits_gradients(ddp):
                raise ShardingError(
                    "This backward pass does not follow a call of the replicated "
                    f"{type(self.module).__name__}, so its gradients cannot be reduced. Call the module "
                    "itself, once for each backward pass, or replicate the parts that you call separately."
                )
            compat.expect_backward(ddp)
            self._reached = set()
        if self._reached is not None:
            self._reached.add(id(param))

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, such as a moving average, makes its own DDP if it is ever trained.
        left_out = {"_group", "_ddp", "_built_for", "_param_hooks", "_syncing", "_reached"}
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(None)


def _times(factor: int, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad * factor


def _call_if_alive(reference: weakref.WeakMethod[Callable[[Tensor], None]], param: Tensor) -> None:
    if (method := reference()) is not None:
        method(param)


@cache
def _guard_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for replica in Replica.all():
            replica.check_reduced(optimizer)

    register_optimizer_step_pre_hook(check)

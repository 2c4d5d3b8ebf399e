"""Averages gradients over the ranks that hold copies of a parameter: for plans and for `replicate` alike.

Every rank sends the same buckets in the same order, whichever gradients it has and whenever they arrive: a
bucket leaves only after all earlier ones, and the rest leave at the end of the backward pass, with zeros for
what is missing. Only then do the hosts compare what they had.

A gradient is averaged where it has accumulated. What was averaged before is equal on all ranks, so it stays.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from parakit.errors import ShardingError
from parakit.sharding.parallel.data.buckets import BUCKET_MB, Bucket, CommHook, Member, fill_buckets
from parakit.sharding.parallel.data.sparse import sum_sparse
from parakit.sharding.stale import trained_parameter
from parakit.tensors import recovery
from parakit.tensors.compat import autograd
from parakit.tensors.compat.patches import before_steps
from parakit.tensors.groups import host_group
from parakit.tensors.nested import tensors_in

_HOOKED = "_parakit_reduced"
_IN_FLIGHT = 2  # Buckets. Each is a second copy of its gradients.
# In the order of their making, which is the same on all ranks.
_LIVE: weakref.WeakKeyDictionary[Reducer, None] = weakref.WeakKeyDictionary()


@dataclass
class _Pass:
    """The progress of one backward pass."""

    awaited: list[set[Member]]  # By bucket.
    has_arrivals: bool = False
    sent: int = 0
    in_flight: deque[Bucket] = field(default_factory=deque)
    outdated: set[int] = field(default_factory=set)  # Buckets with a gradient that grew after they had left.
    lacking: set[Member] = field(default_factory=set)


class Reducer:
    """Hooks a module and its members. `group` has all ranks that any of them is averaged with.

    With `overlap`, buckets leave during the backward pass. That is safe if no other collective of that pass
    joins ranks with different batches, or if all ranks use the same parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        members: list[Member],
        group: dist.ProcessGroup | None,
        *,
        overlap: bool,
        may_differ: bool = False,
        megabytes: float = BUCKET_MB,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.module, self.members = module, members
        self.is_syncing, self.has_unreduced = True, False
        self.comm_hook: CommHook | None = None
        self._group = group and host_group(group)
        self._overlap, self._may_differ, self._megabytes, self._dtype = overlap, may_differ, megabytes, dtype
        self._token, self._planned_for = object(), list[Any]()
        self._released: set[Member] = set()
        self.reset_after_fault()
        self.attach()
        _LIVE[self] = None
        recovery.register(self)
        before_steps(_before_step)

    @staticmethod
    def within(module: nn.Module) -> list[Reducer]:
        """Those that reduce any of this module's parameters."""
        inner = set(module.modules())
        return [each for each in _LIVE if any(member.owners[0][0] in inner for member in each.members)]

    @torch.compiler.disable
    def attach(self, *_: object) -> None:
        """A forward pre-hook. Converting a model, or loading with assign=True, makes unhooked parameters."""
        for member in self.members:
            member.param = param = trained_parameter(getattr(*member.owners[0]))
            if self._token not in (tokens := vars(param).get(_HOOKED, ())) and not param.is_inference():
                vars(param)[_HOOKED] = (*tokens, self._token)
                # Weakly: the garbage collector cannot see through a tensor's hooks.
                hooks = (_weakly(method, member) for method in (self._before_arrival, self._after_arrival))
                autograd.hook_accumulation(param, *hooks)

    @torch.compiler.disable
    def watch_output(self, _: nn.Module, __: object, output: Any) -> None:
        """A forward hook. Passes that reentrant checkpoints start then count as part of the outer one."""
        for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_output_gradient)

    def release(self, owners: set[tuple[nn.Module, str]] | None = None) -> None:
        """Leaves the gradients of the parameters in these places as they are from now on; by default, all."""
        self._released.update(m for m in self.members if owners is None or not owners.isdisjoint(m.owners))
        self.members = [member for member in self.members if member not in self._released]

    def set_syncing(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """While this is off nothing is sent. The next pass with it on reduces all that has accumulated."""
        self.is_syncing = requires_gradient_sync

    def flush(self) -> None:
        """Reduces what earlier passes left, if the last one reached none of the members."""
        if self.is_syncing and self.has_unreduced:
            self._plan_buckets()
            self._finish(_Pass([], has_arrivals=True))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it nothing is sent. The next pass outside it reduces all that has accumulated."""
        before, self.is_syncing = self.is_syncing, False
        try:
            yield
        finally:
            self.is_syncing = before

    def reset_after_fault(self) -> None:
        """Forgets the pass in progress."""
        self._pass: _Pass | None = None
        self._callback: Callable[[], Any] = lambda: None

    def _current_pass(self) -> _Pass | None:
        # Autograd drops the callback of a pass that fails.
        return self._pass if self._callback() is not None else None

    def _begin(self) -> _Pass:
        if (current := self._current_pass()) is None:
            self._plan_buckets()
            current = self._pass = _Pass([set(bucket) for bucket in self._buckets])
            # Queued once more from the end of the pass, so that it comes after FSDP's callback.
            callback = partial(autograd.after_backward, partial(self._finish, current))
            self._callback = weakref.ref(callback)
            autograd.after_backward(callback)
        return current

    def _plan_buckets(self) -> None:
        trained = [m for m in reversed(self.members) if m.group is not None and m.param.requires_grad]
        if (key := [(m, m.param.dtype, m.param.device) for m in trained]) != self._planned_for or not key:
            self._planned_for, self._trained = key, trained
            self._buckets = fill_buckets((m for m in trained if not m.expects_sparse), self._megabytes)
            self._bucket_of = {m: index for index, bucket in enumerate(self._buckets) for m in bucket}

    def _on_output_gradient(self, _: Tensor) -> None:
        if self.is_syncing:
            self._begin()

    def _before_arrival(self, member: Member, grad: Tensor | None) -> Tensor | None:
        if grad is None or member in self._released:
            return None
        current = self._current_pass()
        if current is not None and (index := self._bucket_of.get(member, current.sent)) < current.sent:
            self._receive(current, leave=0)
            current.outdated.add(index)
        return grad * member.scale if member.scale != 1 and autograd.will_accumulate(member.param) else None

    def _after_arrival(self, member: Member, _: Tensor) -> None:
        if member.group is None or member in self._released:
            return
        self.has_unreduced = True
        if not self.is_syncing:
            return
        current = self._begin()
        current.has_arrivals = True
        current.lacking.discard(member)
        if self._overlap and member in self._bucket_of:
            current.awaited[self._bucket_of[member]].discard(member)
            while current.sent < len(self._buckets) and not current.awaited[current.sent]:
                self._send(current, current.sent)
                current.sent += 1

    @torch.no_grad()
    def _send(self, current: _Pass, index: int, members: list[Member] | None = None) -> None:
        self._receive(current, leave=_IN_FLIGHT - 1)
        bucket = Bucket(members or self._buckets[index], index, index == len(self._buckets) - 1, self._dtype)
        bucket.send(None if members else self.comm_hook)
        current.in_flight.append(bucket)

    @torch.no_grad()
    def _receive(self, current: _Pass, leave: int) -> None:
        while len(current.in_flight) > leave:
            current.lacking.update(current.in_flight.popleft().receive())

    def _finish(self, current: _Pass) -> None:
        self.reset_after_fault()
        if not current.has_arrivals:
            return
        for index in range(current.sent, len(self._buckets)):
            self._send(current, index)
        self._receive(current, leave=0)

        trained = self._trained
        grads = [None if member in current.lacking else member.param.grad for member in trained]
        some_have, some_lack, some_dense, outdated = self._anywhere(
            [grad is not None for grad in grads],
            [grad is None for grad in grads],
            [grad is not None and not grad.is_sparse for grad in grads],
            [index in current.outdated for index in range(len(self._buckets))],
        )
        for index in np.flatnonzero(outdated).tolist():
            self._send(current, index)
        for member, is_used, is_dense in zip(trained, some_have, some_dense, strict=True):
            if is_used and member not in self._bucket_of:
                self._reduce_alone(current, member, is_dense)
        self._receive(current, leave=0)
        for member, is_used in zip(trained, some_have, strict=True):
            if not is_used:
                member.param.grad = None
        self.has_unreduced = False
        if not self._may_differ and (odd := np.flatnonzero(some_have & some_lack)[::-1][:6]).size:
            raise ShardingError(
                f"Only some ranks used {', '.join(repr(trained[index].name) for index in odd)}. Have every "
                "rank call the same modules, with an empty batch where it has nothing for one; or, if only "
                "plain parameters differ, call pk.replicate(model, find_unused_parameters=True)."
            )

    def _anywhere(self, *flags: list[bool]) -> list[Any]:
        """For each flag, whether any rank has set it. This involves only the hosts."""
        merged = np.concatenate(flags).astype(np.uint8)
        dist.all_reduce(torch.from_numpy(merged), dist.ReduceOp.MAX, group=self._group)
        return np.split(merged.astype(bool), np.cumsum([len(each) for each in flags[:-1]]))

    @torch.no_grad()
    def _reduce_alone(self, current: _Pass, member: Member, is_dense: bool) -> None:
        assert member.group is not None
        if is_dense:
            self._send(current, 0, [member])
        else:
            member.param.grad = (
                sum_sparse(member.param, member.param.grad, member.group) / member.group.size()
            )

    def reduce_now(self, params: set[Tensor]) -> None:
        """For an optimizer that steps within the backward pass, and so cannot wait for a bucket."""
        if (current := self._current_pass()) is not None:
            for member in self._trained:
                if member.param in params and member.param.grad is not None:
                    self._receive(current, leave=0)
                    self._reduce_alone(current, member, not member.param.grad.is_sparse)
                    self._receive(current, leave=0)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if autograd.in_backward():
        params = {param for group in optimizer.param_groups for param in group["params"]}
        for reducer in list(_LIVE):
            reducer.reduce_now(params)


def _weakly(method: Callable[[Member, Any], Any], member: Member) -> Callable[[Any], Any]:
    weak_method, weak_member = weakref.WeakMethod(method), weakref.ref(member)

    def hook(tensor: Any) -> Any:
        call, subject = weak_method(), weak_member()
        return None if call is None or subject is None else call(subject, tensor)

    return hook

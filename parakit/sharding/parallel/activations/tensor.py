"""The tensor that has an activation's whole shape while this rank holds a share of it.

It works beneath autograd, which sees only whole tensors. So hooks, custom functions and gradients of any
order need nothing of their own: each is a series of operations, and each operation either has a rule or
gathers first.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from parakit.errors import ShardingError
from parakit.sharding.parallel.activations import gathers
from parakit.sharding.parallel.activations.gradients import keep_gradient_plain
from parakit.sharding.parallel.activations.layouts import Cut, Spread, Terms
from parakit.sharding.parallel.activations.memory import Memory, Step
from parakit.sharding.parallel.activations.rules.call import Declined
from parakit.sharding.parallel.activations.rules.table import apply_rule, rule_for
from parakit.sharding.parallel.activations.rules.views import VIEW_RULES, reshaped_cut
from parakit.sharding.parallel.activations.share import (
    Piece,
    Share,
    dense_strides,
    leaves,
    map_leaves,
    whole_share,
)
from parakit.tensors.compat import subclasses
from parakit.tensors.compat.autograd import in_backward
from parakit.tensors.compat.subclasses import Operation

aten = torch.ops.aten
_ALIASES = (aten.detach.default, aten.alias.default)
# Views that only set a flag, which the operations on a share would not see.
_FLAG_VIEWS = {aten._conj.default: aten.conj_physical.default, aten._neg_view.default: aten.neg.default}
_VIEWS_IN_PLACE = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.as_strided_.default: aten.as_strided.default,
}


class SplitTensor(Spread):
    """An activation that acts as the whole tensor. Every rank of its axis must do the same with it."""

    __torch_function__ = subclasses.NO_TORCH_FUNCTION
    _memory: Memory
    _steps: tuple[Step, ...]
    _known: tuple[Share, Share] | None  # A view's share, after the memory's base from which it came.
    _derived: tuple[object, tuple[Any, ...], Tensor] | None = None

    @staticmethod
    def __new__(cls: type, memory: Memory, steps: tuple[Step, ...], share: Share) -> SplitTensor:  # type: ignore[misc]
        tensor = subclasses.make_wrapper(cls, share.shape, share.strides, share.offset, share.local)
        tensor._memory, tensor._steps, tensor._known = memory, steps, (memory.base, share) if steps else None
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def share(self) -> Share:
        memory = self._memory
        if self._known is None:
            return memory.base
        if self._known[0] is not memory.base:
            while (share := memory.view(self._steps)) is None:
                gathers.report(
                    subclasses.name_of(self._steps[-1].operation), memory.base.shape, memory.base.layout.peers
                )
                memory.make_whole()
            self._known = memory.base, share
        return self._known[1]

    @property
    def local(self) -> Tensor:
        """What this rank holds, outside autograd."""
        return self.share().local

    @local.setter
    def local(self, local: Tensor) -> None:
        """Compiled code gives a gradient's share the strides that it expects."""
        self._memory = Memory(self.share()._replace(local=local), is_fixed=True)
        self._steps, self._known = (), None

    def full_tensor(self) -> Tensor:
        """A plain copy of the whole, through which gradients flow. Every rank of the axis calls this."""
        return _Relaid.apply(self, None, None)

    def bare(self, cut: Cut | None = None) -> Tensor:
        return local_under(self, cut, is_quiet=True)

    def remember(self, key: object, derived: Tensor) -> None:
        """Keeps what was computed from this tensor, for as long as that stays right."""
        self._derived = (key, self._state(), derived)

    def recall(self, key: object) -> Tensor | None:
        if self._derived is not None and self._derived[:2] == (key, self._state()):
            return self._derived[2]
        return None

    def forget(self) -> None:
        self._derived = None

    @property
    def writes(self) -> int:
        """How often its memory has been written to."""
        return self._memory.writes

    def _state(self) -> tuple[Any, ...]:
        memory, mode = self._memory, (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        layout = memory.base.layout
        return (
            memory,
            memory.writes,
            layout,
            self.shape,
            self.stride(),
            self.requires_grad,
            self.grad_fn,
            mode,
        )

    @classmethod
    def __torch_dispatch__(cls, operation: Operation, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if DTensor in types:
            raise ShardingError(
                f"`{subclasses.name_of(operation)}` got a split activation and a DTensor, such as the "
                "weight of a split layer that is read without calling the layer. Leave that layer out of "
                "the plan."
            )
        return _dispatch(cls, operation, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        # It must not communicate: a debugger prints on one rank.
        layout = self._memory.base.layout
        where = "gathered" if layout is None else f"split over {layout.peers.size} ranks"
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {where})"

    # What follows would reach the wrapper's own memory, of which it has none.

    def tolist(self) -> Any:
        return _whole_for("tolist", self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return _whole_for("numpy", self).detach().requires_grad_(self.requires_grad).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            "A split activation has no memory that a kernel outside torch could read. Use Colwise(axis, "
            "local=True) if the kernel is right on a share, such as some heads, or else gather=True."
        )

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            _refuse("Setting .data to another shape, dtype or device")
        self._become(torch.empty_like(self.detach()).copy_(values.detach()))

    def _become(self, other: Tensor) -> None:
        if not isinstance(other, type(self)):
            other = wrap(whole_share(other), type(self))
        subclasses.restride(self, other)
        self._memory, self._steps, self._known = other._memory, other._steps, other._known

    # What torch.compile needs where a split activation enters or leaves a graph.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["local"], self.share().layout

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], layout: Any, shape: Any, strides: Any
    ) -> SplitTensor:
        share = Share(inner["local"], layout, tuple(shape), tuple(strides))
        return cls(Memory(share, is_fixed=True), (), share)

    def __coerce_same_metadata_as_tangent__(self, layout: Any, kind: type | None = None) -> Any:
        return (
            relaid(self, None) if kind is Tensor else as_expected_gradient(self, layout, kind or type(self))
        )


class ContextTensor(SplitTensor):
    """One that is split along a context axis. Its share may be a SplitTensor along the tensor axis.

    As a subclass it gets an operation first, and takes the SplitTensors among the operands for plain ones.
    """

    is_outer = True


def _kind_for(layout: Cut | Terms | None) -> type[SplitTensor]:
    return ContextTensor if layout is not None and layout.peers.is_outer else SplitTensor


def wrap(share: Share, kind: type[SplitTensor] | None = None) -> Any:
    """A tensor on new memory. One with no elements needs no layout."""
    if isinstance(share.local, Share):
        share = share._replace(local=wrap(share.local))
    if 0 in share.shape:
        return share.local.new_empty(share.shape)
    return (kind or _kind_for(share.layout))(Memory(share), (), share)


def local_under(x: Tensor, layout: Cut | None, *, is_quiet: bool = False) -> Tensor:
    """This rank's share of any tensor, or with None the whole. It may be `x`'s own memory."""
    if isinstance(x, _kind_for(layout)):
        share = x.share()
        old = share.layout
        if old is None:
            return local_under(share.local, layout, is_quiet=is_quiet)
        if old == layout:
            return share.local
        if isinstance(old, Cut) and layout is not None:
            if (old.peers, old.dim) == (layout.peers, layout.dim):
                return share.under(layout)
            if not is_quiet:
                gathers.report("linear", share.shape, old.peers)
        elif layout is not None and layout.peers.splits_sequence and old.peers.name == layout.peers.name:
            return layout.take_sum(share.local)
        x = old.join(share.local, share.shape)
    return x if layout is None else layout.take(x)


def layout_along(x: Tensor, kind: type[SplitTensor]) -> Any:
    """The layout of a tensor of exactly this kind, and None for any other."""
    return x.share().layout if isinstance(x, kind) and type(x) is kind else None


def relaid(x: Tensor, layout: Cut | None, inner: Cut | None = None) -> Tensor:
    """A copy in another layout, outside autograd. `inner` is that of the share along a context axis."""
    local = local_under(x, layout, is_quiet=layout is not None and layout.peers.splits_sequence).detach()
    old = x.share().layout if isinstance(x, SplitTensor) else None
    if layout is None:
        return local.clone() if old is None else local
    local = relaid(local, inner) if layout.peers.is_outer else local.clone()
    return wrap(Piece(local, layout, x.shape[layout.dim]).as_share())


def in_layout(x: Tensor, layout: Cut | None, inner: Cut | None = None) -> Tensor:
    """As `relaid`, but gradients flow through it."""
    if layout is not None and torch.is_grad_enabled():
        for cut in filter(None, (layout, inner)):
            keep_gradient_plain(x, is_outer=cut.peers.is_outer)
    return _Relaid.apply(x, layout, inner)


def as_expected_gradient(grad: Tensor, layout: Any, kind: type | None = None) -> Tensor | None:
    """Compiled code expects the gradient of a split result, even an unused one, in that result's layout."""
    if kind not in (SplitTensor, ContextTensor):
        return None
    return relaid(grad, layout) if layout is not None else wrap(whole_share(relaid(grad, None)), kind)


class _Relaid(torch.autograd.Function):
    """Autograd sees whole values, so for it another layout changes nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Cut | None, inner: Cut | None) -> Tensor:
        old = x.share().layout if isinstance(x, SplitTensor) else None
        ctx.sequence = old if layout is None and isinstance(old, Cut) and old.peers.splits_sequence else None
        return relaid(x, layout, inner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # A whole gradient would be right too, but every rank would go on with all positions.
        return grad if ctx.sequence is None else in_layout(grad, ctx.sequence), None, None


def _dispatch(kind: type[SplitTensor], operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    if operation in _ALIASES:
        return _view_on(args[0], args[0]._steps, args[0].share())
    tensors = leaves(Tensor, (*args, *kwargs.values()))
    if torch.is_grad_enabled() or not in_backward():
        for tensor in tensors:
            if tensor.requires_grad:
                keep_gradient_plain(tensor, is_outer=kind.is_outer)
    if operation in VIEW_RULES:
        return _view(operation, args, kwargs)
    if rule_for(operation) is None:
        if subclasses.is_composite(operation):
            return operation.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in operation.tags:
            return _view_in_place(operation, args, kwargs)
        if operation.is_view and isinstance(args[0], kind):
            return _view(operation, args, kwargs)
    return _compute(operation, args, kwargs, [x for x in tensors if isinstance(x, kind)])


def _compute(operation: Operation, args: Any, kwargs: dict[str, Any], split: list[SplitTensor]) -> Any:
    kind, written = type(split[0]), []
    if names := subclasses.written_names(operation):
        arguments = subclasses.by_name(operation, args, kwargs)
        written = leaves(Tensor, [arguments[name] for name in names])
        for x in leaves(kind, written):
            if x._memory.is_copied:
                _refuse("A write after a view that needed a copy (`conj`, or one outside its compiled graph)")
            x._memory.writes += 1
    for x in split:
        x.share()  # An outdated view may make its memory whole, which must not happen between two operands.
    if any(x.share().layout is not None for x in split):
        try:
            operands = [map_leaves(_operand, kind, arg) for arg in args]
            options = {name: map_leaves(_operand, kind, arg) for name, arg in kwargs.items()}
            results = apply_rule(operation, operands, options, map_leaves(_operand, kind, written))
            return written[0] if written else map_leaves(wrap, Share, results)
        except Declined:
            pass
    return _compute_whole(operation, args, kwargs, split, written)


def _operand(x: SplitTensor) -> Share | Tensor:
    share = x.share()
    return share.local if share.layout is None else share


def _compute_whole(
    operation: Operation, args: Any, kwargs: dict[str, Any], split: list[SplitTensor], written: list[Tensor]
) -> Any:
    # Collectives and outside operations do not always declare what they write to.
    may_write = bool(written) or operation.namespace != "aten"
    name = subclasses.name_of(operation)
    wholes = {id(x): _whole_for(name, x, keep=may_write) for x in {id(x): x for x in split}.values()}

    def whole(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [whole(entry) for entry in value]
        return wholes.get(id(value), value)

    results = operation(*map(whole, args), **{name: whole(arg) for name, arg in kwargs.items()})
    if not may_write:
        return results
    for x in split:
        x._memory.writes += 1
        if wholes[id(x)].shape != x.shape:
            _refuse("Resizing")
        is_written = operation.namespace == "c10d" or any(x is target for target in written)
        if is_written and (share := x.share()).layout is not None:
            share.local.copy_(share.layout.take(wholes[id(x)]))
    originals = {id(wholes[id(x)]): x for x in split}
    return map_leaves(lambda result: originals.get(id(result), result), Tensor, results)


def _whole_for(name: str, x: SplitTensor, *, keep: bool = False) -> Tensor:
    """Where it can, the memory itself becomes whole: later operations then need no gather of their own."""
    share, memory = x.share(), x._memory
    if share.layout is None:
        return share.local
    if share.is_private:
        raise ShardingError(
            f"`{name}` would gather what attention with dropout has saved for its backward pass, which could "
            "then not draw the same masks. Use recompute= in place of saved-tensor hooks."
        )
    is_a_part = math.prod(share.shape) < math.prod(memory.base.shape)
    is_copy = memory.is_fixed or (is_a_part and not keep)
    # A few positions, such as the last, cost nothing to speak of.
    if isinstance(cut := share.layout, Cut) and not (is_copy and cut.peers.splits_sequence and 0 in cut.held):
        gathers.report(name, share.shape if is_copy else memory.base.shape, share.layout.peers)
    if is_copy:
        return share.layout.join(share.local, share.shape)
    memory.make_whole()
    return x.local


def _view(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if operation in _FLAG_VIEWS:
        return _as_copy(x, _compute(_FLAG_VIEWS[operation], (x,), {}, [x]))
    step = Step(operation, tuple(args[1:]), kwargs)
    found = step.results(x.share())
    if found is None or isinstance(found, Cut):
        if x._memory.is_fixed:
            return _view(operation, (_as_copy(x, aten.clone.default(x)), *args[1:]), kwargs)
        if found is not None and (cut := _cut_of_base(x, found)) is not None:
            x._memory.recut(cut)
            found = step.results(x.share())
    if found is None or isinstance(found, Cut):
        _whole_for(subclasses.name_of(operation), x, keep=True)
        found = step.results(x.share())
    if isinstance(found, Share):
        return _view_on(x, (*x._steps, step), found)
    return [_view_on(x, (*x._steps, step._replace(choice=i)), share) for i, share in enumerate(found)]


def _view_on(x: SplitTensor, steps: tuple[Step, ...], share: Share) -> Tensor:
    if torch.is_inference_mode_enabled() and not x.is_inference():  # A view is of its base's kind.
        with torch.inference_mode(False):
            return _view_on(x, steps, share)
    return wrap(share) if 0 in share.shape else type(x)(x._memory, steps, share)


def _as_copy(x: SplitTensor, copy: Any) -> SplitTensor:
    copy = copy if isinstance(copy, type(x)) else wrap(whole_share(copy), type(x))
    x._memory.is_copied = copy._memory.is_copied = True
    return copy


def _cut_of_base(x: SplitTensor, cut: Cut) -> Cut | None:
    """The cut of the memory under which a view that is only a reshape of it has this cut."""
    base, share = x._memory.base, x.share()
    if x._steps and any(s.strides != dense_strides(s.shape) for s in (base, share)):
        return None
    if math.prod(base.shape) != math.prod(share.shape):
        return None
    found = reshaped_cut(cut, share.shape, base.shape) if x._steps else cut
    return found if found is not None and found.dim == base.layout.dim else None


def _view_in_place(operation: Operation, args: Any, kwargs: dict[str, Any]) -> Tensor:
    x, name = args[0], subclasses.name_of(operation)
    if name == "resize_" and tuple(args[1]) == x.shape:
        return x
    if operation not in _VIEWS_IN_PLACE:
        _refuse(f"`{name}`")
    x._become(_view(_VIEWS_IN_PLACE[operation], args, kwargs))
    return x


def _refuse(what: str) -> NoReturn:
    raise ShardingError(
        f"{what} is not possible on a split activation. Work on its .full_tensor(), or use Colwise(axis, "
        "gather=True) on the layer before it."
    )

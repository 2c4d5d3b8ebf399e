"""The process group that every collective on a rank goes through."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parakit.cluster.protocol.collectives import Signature
from parakit.cluster.rank.collectives.operations import Operations
from parakit.cluster.rank.collectives.rehearsal import STAND_IN
from parakit.cluster.rank.collectives.staging import leaves
from parakit.cluster.rank.collectives.transfers import DeviceTransfer, HostTransfer, Start, Transfer
from parakit.cluster.rank.interrupts import atomic
from parakit.errors import ParakitError
from parakit.geometry.text import format_ranks
from parakit.tensors.compat import c10d

# Gloo's handles of the others ignore a time limit, or close the connection at it.
_HEED_A_TIME_LIMIT = {"allreduce", "broadcast", "allgather", "all_gather_single", "all_to_all_single"}
_REDUCTIONS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_Facts = tuple[torch.Size, torch.dtype, bool, torch.device]


def install(operations: Operations, device: torch.device, world_size: int) -> None:
    """Makes every process group of this rank, from the default one on, a GuardedGroup."""
    everyone = ("new groups", tuple(range(world_size)), "world")

    @atomic
    def announce(request: c10d.GroupRequest) -> None:
        # All ranks make the group or none does. Otherwise their counters, and all later names, drift.
        if request.numbered:
            c10d.set_group_count(int(request.name))
            signature = Signature("new_group", f"ranks {list(request.members)}")
            operations.submit(signature, everyone, None, [], blocking=True).wait()
            c10d.set_group_count(int(request.name) + 1)

    c10d.intercept_groups(announce, lambda request: GuardedGroup(operations, request, device, world_size))
    c10d.reroute_native_collectives()
    operations.meetings.open(operations.rank, one_host=int(os.environ["LOCAL_WORLD_SIZE"]) == world_size)


class GuardedGroup(c10d.PythonGroup):
    """Describes each call, and has it carried out once all members agree."""

    def __init__(
        self, operations: Operations, request: c10d.GroupRequest, device: torch.device, world_size: int
    ) -> None:
        members = request.members
        devices = ["cpu"] if device.type == "cpu" else ["cuda", "cpu"]
        super().__init__(members.index(operations.rank), len(members), request.backend, devices)
        self._operations, self._request = operations, request
        self._device, self._has_nccl = device, "nccl" in request.backend
        self._is_world = members == tuple(range(world_size))

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors, opts = _listed(tensors), _reduce_options(dist.AllreduceOptions(), opts)
        return self._collective("allreduce", _same("all_reduce", tensors, _op(opts)), tensors, tensors, opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        opts = _reduce_options(dist.AllreduceCoalescedOptions(), opts)
        signature = _same("all_reduce", tensors, _op(opts), "coalesced")
        return self._collective("allreduce_coalesced", signature, tensors, tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        tensors, opts = _listed(tensors), _root_options(dist.BroadcastOptions(), opts)
        signature = _same("broadcast", tensors, f"from {self._root(opts)}")
        return self._collective("broadcast", signature, tensors, tensors, opts)

    def reduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        opts = opts or dist.ReduceOptions()
        signature = _same("reduce", tensors, _op(opts), f"to {self._root(opts)}")
        return self._collective("reduce", signature, tensors, tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, *opts: Any) -> Any:  # type: ignore[override]
        signature = self._exchange("all_gather", list(inputs) * self.size(), outputs[0], _bytes(inputs))
        return self._collective("allgather", signature, outputs, outputs, inputs, *opts)

    def allgather_coalesced(self, outputs: Any, inputs: Any, *opts: Any) -> Any:  # type: ignore[override]
        signature = _same("all_gather", inputs, "into lists")
        return self._collective("allgather_coalesced", signature, outputs, outputs, inputs, *opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, *opts: Any) -> Any:  # type: ignore[override]
        signature = _same("all_gather", [tensor], f"into {_shape(output)}")
        return self._collective("all_gather_single", signature, [output], output, tensor, *opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *opts: Any) -> Any:  # type: ignore[override]
        signature = _same("all_gather", inputs, f"into {_shapes(outputs)}", "coalesced")
        return self._collective("all_gather_single_coalesced", signature, outputs, outputs, inputs, *opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        opts = opts or dist.GatherOptions()
        signature = _same("gather", inputs, f"to {self._root(opts)}")
        return self._collective("gather", signature, outputs, outputs, inputs, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        signature = _same("gather", [tensor], f"to {self._root(opts)}", "into one tensor")
        return self._collective("gather_single", signature, [output], output, tensor, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        opts = opts or dist.ScatterOptions()
        signature = _same("scatter", outputs, f"from {self._root(opts)}")
        return self._collective("scatter", signature, outputs, outputs, inputs, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        opts = _reduce_options(dist.ReduceScatterOptions(), opts)
        signature = self._exchange("reduce_scatter", inputs[0], list(outputs) * self.size(), _bytes(inputs))
        signature = signature._replace(detail=_op(opts))
        return self._collective("reduce_scatter", signature, outputs, outputs, inputs, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        opts = _reduce_options(dist.ReduceScatterOptions(), opts)
        signature = _same("reduce_scatter", [tensor], _op(opts), f"into {_shape(output)}")
        return self._collective("reduce_scatter_single", signature, [output], output, tensor, opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        opts = _reduce_options(dist.ReduceScatterOptions(), opts)
        signature = _same("reduce_scatter", inputs, _op(opts), f"into {_shapes(outputs)}", "coalesced")
        return self._collective("reduce_scatter_single_coalesced", signature, outputs, outputs, inputs, opts)

    def alltoall(self, outputs: Any, inputs: Any, *opts: Any) -> Any:  # type: ignore[override]
        signature = self._exchange("all_to_all", inputs, outputs, _bytes(inputs))
        return self._collective("alltoall", signature, outputs, outputs, inputs, *opts)

    def all_to_all_single(  # type: ignore[override]
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int], *opts: Any
    ) -> Any:
        detail = " as ".join(dict.fromkeys(_kind(each.dtype, each.device) for each in (tensor, output)))
        sizes = self._split(tensor, input_splits), self._split(output, output_splits)
        signature = Signature("all_to_all", detail, _bytes([tensor]), *sizes)
        arguments = (output, tensor, output_splits, input_splits, *opts)
        return self._collective("all_to_all_single", signature, [output], *arguments)

    def barrier(self, opts: Any = None, timeout: Any = None) -> Any:  # type: ignore[override]
        # All members have arrived when they have met, but earlier operations may still be in flight.
        if self._has_nccl:
            self._operations.await_launches()
            torch.get_device_module(self._device).synchronize(self._device)
        transfer = HostTransfer(_after_earlier_ones, (), [], is_quick=True)
        return self._submit(Signature("barrier"), transfer, [], _is_blocking(opts))

    def shutdown(self) -> None:
        self._operations.disconnect(self._request.name)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return self._point_to_point("send", tensors, peer, tag)

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Any:
        return self._point_to_point("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        return self._point_to_point("recv", tensors, None, tag)

    @torch.compiler.disable
    def _collective(self, method: str, signature: Signature, written: Any, *arguments: Any) -> Any:
        results, opts = leaves(written), arguments[-1]
        blocking = _is_blocking(opts)
        if hasattr(opts, "asyncOp"):
            opts.asyncOp = True  # Otherwise NCCL gives no handle, and orders the call by the wrong stream.

        def start(group: dist.ProcessGroup, *staged: Any) -> Any:
            return c10d.method_of(group, method)(*staged)

        transfer: Transfer
        if self._goes_by_nccl(arguments):
            transfer = self._on_device(start, arguments, results, is_quick=True)
        else:
            transfer = HostTransfer(start, arguments, results, method in _HEED_A_TIME_LIMIT)
        return self._submit(signature, transfer, results, blocking)

    @torch.compiler.disable
    def _point_to_point(self, operation: str, tensors: list[Tensor], peer: int | None, tag: int) -> Any:
        members = self._request.members
        if peer is not None and (peer == self.rank() or not 0 <= peer < len(members)):
            raise ValueError(
                f"Rank {self.rank()} of a group of {len(members)} cannot {operation} with {peer}."
            )
        signature = _same(operation, tensors)._replace(peer=None if peer is None else members[peer], tag=tag)
        written = tensors if operation == "recv" else []
        by_nccl = self._goes_by_nccl(tensors) and not tag  # NCCL has no tags.
        if by_nccl and peer is None and self._device.type == "cuda":
            raise ParakitError("NCCL cannot receive from any rank. Give `src`, or send a CPU tensor.")

        def start(pair: dist.ProcessGroup, staged: list[Tensor]) -> Any:
            return getattr(pair, operation)(staged, 1 - pair.rank(), tag)

        transfer: Transfer
        if by_nccl:
            transfer = self._on_device(start, (tensors,), written, is_quick=self._device.type == "cuda")
        else:
            transfer = HostTransfer(start, (tensors,), written, is_quick=False)
        return self._submit(signature, transfer, list(tensors), False)

    def _goes_by_nccl(self, arguments: Any) -> bool:
        """NCCL refuses sparse tensors, which therefore pass through host memory."""
        return self._has_nccl and all(
            tensor.device.type == self._device.type and not tensor.is_sparse for tensor in leaves(arguments)
        )

    def _on_device(self, start: Start, arguments: Any, written: list[Tensor], *, is_quick: bool) -> Transfer:
        backend = "nccl" if self._device.type == "cuda" else STAND_IN
        device = leaves(arguments)[0].device
        return DeviceTransfer(start, arguments, written, is_quick, backend, device)

    def _submit(self, signature: Signature, transfer: Transfer, results: list[Tensor], blocking: bool) -> Any:
        group = (self._request.name, self._request.members, self._axis)
        return self._note_started(
            self._operations.submit(signature, group, transfer, results, blocking=blocking)
        )

    @functools.cached_property
    def _axis(self) -> str:
        if (description := self.getGroupDesc()).startswith("mesh_"):
            return description.removeprefix("mesh_")
        if not self._is_world:
            return format_ranks(self._request.members)
        return "world" if self is dist.group.WORLD else f"world (group {self._request.name[:8]})"

    def _root(self, opts: Any) -> str:
        members = self._request.members
        if not 0 <= opts.rootRank < len(members):
            raise ValueError(f"A group of {len(members)} ranks has no rank {opts.rootRank}.")
        return f"rank {members[opts.rootRank]}"

    def _exchange(
        self, operation: str, sent: Sequence[Tensor], got: Sequence[Tensor], size: int
    ) -> Signature:
        if not len(sent) == len(got) == self.size():
            raise ValueError(f"{operation} needs a list with one tensor for each of {self.size()} ranks.")
        return Signature(operation, "", size, tuple(map(_shape, sent)), tuple(map(_shape, got)))

    def _split(self, tensor: Tensor, rows: list[int]) -> tuple[int, ...]:
        """The number of elements for each rank."""
        total, size = len(tensor), self.size()
        rows = list(rows) or [total // size] * size
        if len(rows) != size or sum(rows) != total or min(rows) < 0:
            raise ValueError(f"all_to_all_single cannot split {total} rows as {rows} among {size} ranks.")
        row = math.prod(tensor.shape[1:])
        return tuple(int(count) * row for count in rows)


def _after_earlier_ones(group: dist.ProcessGroup) -> None:
    """A carrier keeps its order, so reaching this is all that a barrier needs."""


def _same(operation: str, tensors: Sequence[Tensor], *details: str) -> Signature:
    return _signature(operation, tuple(map(_facts, tensors)), details)


@functools.lru_cache(maxsize=4096)
def _signature(operation: str, tensors: tuple[_Facts, ...], details: tuple[str, ...]) -> Signature:
    nbytes = sum(shape.numel() * dtype.itemsize for shape, dtype, *_ in tensors)
    return Signature(operation, ", ".join([" ".join(map(_in_words, tensors)), *details]), nbytes)


def _facts(tensor: Tensor) -> _Facts:
    return tensor.shape, tensor.dtype, tensor.is_sparse, tensor.device


@functools.lru_cache(maxsize=4096)
def _in_words(facts: _Facts) -> str:
    shape, dtype, is_sparse, device = facts
    return f"{'sparse ' * is_sparse}{_kind(dtype, device)}{list(shape)}"


def _shapes(tensors: Sequence[Tensor]) -> str:
    return " ".join(map(_shape, tensors))


def _shape(tensor: Tensor) -> str:
    return _in_words(_facts(tensor))


def _kind(dtype: torch.dtype, device: torch.device) -> str:
    return ("" if device.type == "cpu" else f"{device.type} ") + str(dtype).removeprefix("torch.")


def _bytes(tensors: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(tensors))


def _op(opts: Any) -> str:
    return _REDUCTIONS[opts.reduceOp.op.value]


def _reduce_options(default: Any, given: Any) -> Any:
    """A group's own methods also take a bare ReduceOp."""
    if hasattr(given, "reduceOp"):
        return given
    if given is not None:
        default.reduceOp = given
    return default


def _root_options(default: Any, given: Any) -> Any:
    """They also take a bare root."""
    if hasattr(given, "rootRank"):
        return given
    default.rootRank = given or 0
    return default


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _is_blocking(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)

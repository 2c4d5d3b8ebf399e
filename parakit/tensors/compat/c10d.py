"""Private parts of c10d that a process group written in Python needs."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from parakit.tensors.compat.meshes import named_group

# A rank may wait as long as it likes for a slow one. Deadlocks are found without a clock.
NO_TIMEOUT = timedelta(days=20)
_PLUGIN = "parakit_guard"
_splits: Counter[tuple[int, ...]] = Counter()

# The names of a method before and after torch 2.13.
_FORMER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


class GroupRequest(NamedTuple):
    """A group that torch is about to make. `numbered` ones are named by a counter that all ranks advance."""

    name: str
    members: tuple[int, ...]
    backend: str
    numbered: bool


class PythonGroup(dist.ProcessGroup):
    """A base that answers to every name under which torch's versions call a process group."""

    supports_coalescing = False

    def __init__(self, rank: int, size: int, backend: str, devices: list[str]) -> None:
        super().__init__(rank, size)  # type: ignore[arg-type, call-arg]
        self._backend_name, self._devices = backend, [torch.device(device) for device in devices]
        self._name = self._description = ""
        self._coalesced: list[dist.Work] | None = None

    def __init_subclass__(cls) -> None:
        for name, former in _FORMER_NAMES.items():
            setattr(cls, former, getattr(cls, name))

    def getBackendName(self) -> str:
        return _PLUGIN  # Under gloo's name, DDP's logger would look for gloo's options.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return self  # torch 2.14 asks it whether sends can be batched.

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _note_started(self, work: dist.Work) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return _AllOf(works)

    def _get_backend_name(self) -> str:
        return self._backend_name

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices


class PythonWork(dist.Work):
    """A base for the handle of a collective."""

    def _source_rank(self) -> int:
        return self.source_rank()


class _AllOf(dist.Work):
    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        return all([work.wait(timeout) for work in self._works])  # noqa: C419

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def wait_first(future: Any, wait: Callable[[], None]) -> None:
    """Has Python code call `wait` before it waits for this future, or for one that is made from it.

    torch waits for a future in C++, where nothing can see it or interrupt it.
    """
    _watch_futures()[future] = [wait]


@functools.cache
def _watch_futures() -> weakref.WeakKeyDictionary[Any, list[Callable[[], None]]]:
    waits: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()
    core: Any = torch._C
    stock_wait, stock_then, stock_collect = core.Future.wait, core.Future.then, core._collect_all

    def made_from(sources: list[Any], future: Any) -> Any:
        waits[future] = [each for source in sources if source is not None for each in waits.get(source, ())]
        return future

    def wait(future: Any) -> Any:
        for each in () if future.done() else waits.get(future, ()):
            each()
        return stock_wait(future)

    core.Future.wait = wait
    core.Future.then = lambda future, callback: made_from([future], stock_then(future, callback))
    core._collect_all = lambda futures: made_from(futures, stock_collect(futures))
    return waits


def method_of(group: dist.ProcessGroup, name: str) -> Callable[..., Any]:
    """A stock group's method, by its newest name."""
    return getattr(group, name, None) or getattr(group, _FORMER_NAMES[name])


def stock_group(backend: str, store: dist.Store, rank: int, size: int) -> dist.ProcessGroup:
    """A gloo or NCCL group that torch's tables do not know. All its members must make it together."""
    group = dist.ProcessGroup(store, rank, size)
    inner: Any
    if backend == "nccl":
        options = native.ProcessGroupNCCL.Options()
        options._timeout = NO_TIMEOUT
        device, kind = "cuda", dist.ProcessGroup.BackendType.NCCL
        inner = native.ProcessGroupNCCL(store, rank, size, options)
    else:
        device, kind = "cpu", dist.ProcessGroup.BackendType.GLOO
        inner = native.ProcessGroupGloo(store, rank, size, NO_TIMEOUT)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, inner)
    return group


def intercept_groups(
    announce: Callable[[GroupRequest], None], make: Callable[[GroupRequest], PythonGroup]
) -> None:
    """From now on every gloo or NCCL group comes from `make`, and still goes by its backend's name.

    `announce` is called first, on the ranks outside the group too.
    """
    stock_helper = distributed_c10d._new_process_group_helper
    parameters = inspect.signature(stock_helper)
    requests: dict[str, GroupRequest] = {}
    dist.Backend.register_backend(
        _PLUGIN,
        lambda options, _: make(requests[options.group_id]),
        extended_api=True,
        devices=["cpu", "cuda"],
    )

    @functools.wraps(stock_helper)
    def helper(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        backend, name = given["backend"], given["group_name"]
        if "gloo" not in backend and "nccl" not in backend:
            return stock_helper(**given)
        members = tuple(given["global_ranks_in_group"] or range(given["group_size"]))
        requests[name] = GroupRequest(name, members, backend, name.isdigit() and dist.is_initialized())
        try:
            announce(requests[name])
            given.update(backend=dist.Backend(_PLUGIN), device_id=None)
            group, store = stock_helper(**given)
        finally:
            del requests[name]
        if isinstance(group, PythonGroup):
            distributed_c10d._world.pg_map[group] = (backend, store)
            distributed_c10d._world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(backend))
        return group, store

    distributed_c10d._new_process_group_helper = helper
    dist.split_group = distributed_c10d.split_group = _split_group  # type: ignore[assignment]


def _split_group(
    parent_pg: dist.ProcessGroup | None = None,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> dist.ProcessGroup | None:
    """Torch's own splits an NCCL communicator, which a group in Python does not have."""
    if not split_ranks or not all(split_ranks):
        raise ValueError("split_ranks takes one or more lists of ranks, none of them empty.")
    members, place = dist.get_process_group_ranks(parent_pg), dist.get_rank(parent_pg)
    for places in split_ranks:
        if place in places:
            ranks = tuple(members[each] for each in sorted(places))
            _splits[ranks] += 1  # Only the members count it, so the name needs no other rank.
            backend = backend or dist.get_backend(parent_pg)
            return named_group(ranks, f"split {_splits[ranks]}", backend=backend, group_desc=group_desc)
    return None


@functools.cache
def reroute_native_collectives() -> torch.library.Library:
    """Some functional collectives, which Inductor emits, reach a backend in C++ past a group in Python."""
    library = torch.library.Library("_c10d_functional", "IMPL")

    def resolve(group: Any) -> Any:
        return group if isinstance(group, dist.ProcessGroup) else native._resolve_process_group(group)

    def gather_out(tensor: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        native._register_work(out, method_of(resolve(group), "all_gather_single")(out, tensor.contiguous()))
        return out

    def scatter_out(
        tensor: torch.Tensor, op: str, size: int, group: Any, *, out: torch.Tensor
    ) -> torch.Tensor:
        options = dist.ReduceScatterOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        scatter = method_of(resolve(group), "reduce_scatter_single")
        native._register_work(out, scatter(out, tensor.contiguous(), options))
        return out

    for name, kernel in (
        ("all_gather_into_tensor_out", gather_out),
        ("reduce_scatter_tensor_out", scatter_out),
    ):
        if hasattr(torch.ops._c10d_functional, name):
            for key in ("CPU", "CUDA"):
                library.impl(name, kernel, key)
    return library


def set_group_count(count: int) -> None:
    """Sets the counter that names the next group."""
    distributed_c10d._world.group_count = count

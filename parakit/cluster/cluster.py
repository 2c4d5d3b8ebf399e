"""Ranks that stay alive from cell to cell."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import os
import textwrap
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from parakit.cluster.controller.diagnosis import ClusterStatus
from parakit.cluster.controller.session import Session
from parakit.cluster.launching.launcher import Launcher
from parakit.cluster.launching.local import LocalLauncher
from parakit.cluster.protocol.cell_names import current_cell
from parakit.cluster.protocol.record import CollectiveRecord
from parakit.cluster.protocol.requests import CallFunction, Execute, Pull, Push, Request, Settings, Specs
from parakit.cluster.protocol.shipping import pack
from parakit.errors import ParakitError
from parakit.geometry.text import format_count

if TYPE_CHECKING:
    from parakit.geometry.spec import ModelSpecs

Device = Literal["auto", "cpu", "cuda"]
Ranks = int | Iterable[int] | None

_open: weakref.WeakValueDictionary[int, Cluster] = weakref.WeakValueDictionary()
_serials = itertools.count()
# `%%ranks` needs no variable, so the newest cluster is kept. Any other closes when nothing refers to it.
_newest: list[Cluster] = []


def newest_cluster() -> Cluster:
    """The newest cluster that is still open."""
    for _, cluster in sorted(_open.items(), reverse=True):
        return cluster
    raise ParakitError("There are no ranks to run this on. Start some first: cluster = pk.Cluster(4)")


class Cluster:
    """Processes in one process group that keep their variables from cell to cell, and survive mistakes.

    On each of them `torch`, `dist`, `pk`, `rank`, `world_size` and `device` are defined. `device="auto"`
    means CUDA and NCCL if there is a GPU for every rank, else the CPU and gloo. `share_gpu=True` puts ranks
    on too few GPUs, over gloo. `guard=False` gives torch's plain backend, with no checks, record or recovery.
    `threads` is each rank's number of compute threads: by default, its share of the cores.

    >>> with pk.Cluster(2) as cluster:
    ...     cluster.execute("x = torch.ones(2, device=device) * rank; dist.all_reduce(x); x.tolist()")
    ...     cluster.pull("rank * 10")
    [ranks 0–1] [1.0, 1.0]
    [0, 10]
    """

    _settings: Settings
    _serial: int
    _finalizer: Callable[[], object]

    def __init__(
        self,
        world_size: int,
        *,
        device: Device = "auto",
        share_gpu: bool = False,
        guard: bool = True,
        threads: int | None = None,
    ) -> None:
        self._start(LocalLauncher(), _settings(world_size, device, share_gpu, guard, threads))

    @classmethod
    def attach(
        cls,
        world_size: int,
        address: str = "127.0.0.1:29600",
        *,
        secret_file: str | os.PathLike[str] | None = None,
        timeout: float = 600,
        device: Device = "auto",
        share_gpu: bool = False,
        guard: bool = True,
        threads: int | None = None,
    ) -> Self:
        """Listens at `address` for ranks that `torchrun ... -m parakit.cluster ADDRESS` starts on any hosts.

        Both sides prove that they hold the secret in `secret_file`, which by default is
        `~/.config/parakit/secret` and is made on first use. Either side may start first.
        """
        from parakit.cluster.launching.remote import RemoteLauncher

        settings = _settings(world_size, device, share_gpu, guard, threads)
        cluster = cls.__new__(cls)
        cluster._start(RemoteLauncher(address, secret_file, timeout), settings)
        return cluster

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._settings.world_size

    def execute(self, code: str, *, ranks: Ranks = None, wait: bool = True) -> None:
        """Runs code on the ranks, as `%%ranks` does, and shows their output and the last expression.

        With `wait=False` it returns at once; `status()` then tells how it is going, and `wait()` ends it.
        """
        if not isinstance(code, str):
            raise ParakitError(f"execute() takes code as text, not {code!r}. For a function, use run().")
        self._live().submit(self._chosen(ranks), Execute(textwrap.dedent(code), self._name_cell()))
        if wait:
            self.wait()

    def wait(self) -> None:
        """Shows the output of a cell that is still running until it ends, and raises its error."""
        self._live().wait()

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a function on every rank, and returns its results by rank.

        The notebook's globals that it uses go with it. Any other name is looked up on the rank.
        """
        from parakit.cluster.controller.results import local_value

        if not callable(fn):
            raise ParakitError(f"run() takes a function, not {fn!r}. For code as text, use execute().")
        parcel = pack((fn, args, kwargs), f"{getattr(fn, '__name__', 'the function')} and its arguments")
        return list(map(local_value, self._ask(None, CallFunction(parcel))))

    def push(self, values: Mapping[str, Any], *, ranks: Ranks = None) -> None:
        """Sets variables on the ranks to copies of these values, functions and classes."""
        names = list(values) if isinstance(values, Mapping) else [None]
        if not all(isinstance(name, str) and name.isidentifier() for name in names):
            raise ParakitError("push() takes a dict of variable names and values, such as {'lr': 0.1}.")
        try:
            parcel = pack(dict(values), ", ".join(map(repr, values)))
        except ParakitError:
            for name, value in values.items():  # Name the one at fault.
                pack(value, repr(name))
            raise
        self._ask(ranks, Push(parcel))

    def pull(self, expression: str, *, ranks: Ranks = None, whole: bool = False) -> Any:
        """The value of a variable or an expression, as a list by rank. A DTensor gives its local part.

        With `whole=True` it is one value instead: the lowest rank's, with each DTensor in it assembled.
        """
        from parakit.cluster.controller.results import local_value, whole_value

        parcels = self._ask(ranks, Pull(_expression(expression), whole))
        return whole_value(parcels) if whole else list(map(local_value, parcels))

    def specs(self, expression: str) -> ModelSpecs:
        """The specs of a model, a tensor or a nested state on the ranks, for `pk.show` and `pk.explore`."""
        from parakit.cluster.controller.results import merge_specs

        return merge_specs(self._ask(None, Specs(_expression(expression))))

    def collectives(self) -> CollectiveRecord:
        """The collectives of the last cell or `run`, whether it went well or not."""
        if not self._settings.guard:
            raise ParakitError("It is the guard that records collectives, and this cluster has guard=False.")
        return self._live().record

    def status(self) -> ClusterStatus:
        """What each rank is doing, and who waits for whom. Any thread may ask, at any time."""
        return self._live().status()

    def restart(self, world_size: int | None = None) -> None:
        """Replaces the ranks by fresh ones, with no variables: as many as before, or `world_size`."""
        if self._closed:
            self._live()
        size = self.world_size if world_size is None else _count(world_size, "world_size")
        self._launcher.check(size)
        self._end_session()
        self._settings = dataclasses.replace(self._settings, world_size=size)
        self._sessions.append(Session(self._launcher, self._settings))

    def close(self) -> None:
        """Ends the ranks. Idle ones may first finish their threads, such as a background save."""
        self._closed = True
        _open.pop(self._serial, None)
        _newest[:] = [cluster for cluster in _newest if cluster is not self]
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Cluster stays in the notebook")

    def __repr__(self) -> str:
        if not self._sessions:
            return "<Cluster: closed>" if self._closed else "<Cluster: no ranks; needs restart()>"
        session = self._sessions[0]
        notes = "" if self._settings.guard else "; unguarded"
        notes += "; needs restart()" if session.hub.refusal else ""
        return f"<Cluster: {format_count(self.world_size, 'rank')} on {session.hardware}{notes}>"

    def _start(self, launcher: Launcher, settings: Settings) -> None:
        self._launcher, self._settings, self._closed = launcher, settings, False
        self._sessions: list[Session] = []  # At most one. The finalizer shares the list.
        self._cells: dict[str | None, int] = {}
        self._serial = next(_serials)
        self._finalizer = weakref.finalize(self, _shut_down, launcher, self._sessions, os.getpid())
        try:
            self._sessions.append(Session(launcher, settings))
        except BaseException:
            self._finalizer()
            raise
        _open[self._serial] = self
        _newest[:] = [self]

    def _end_session(self) -> None:
        if self._sessions:
            self._sessions.pop().close().result()

    def _live(self) -> Session:
        if self._closed:
            raise ParakitError("This cluster is closed. Start a new one with pk.Cluster(n).")
        if not self._sessions:
            raise ParakitError("The last restart failed, so there are no ranks. Call cluster.restart(n).")
        return self._sessions[0]

    def _ask(self, ranks: Ranks, request: Request) -> list[Any]:
        session = self._live()
        session.submit(self._chosen(ranks), request)
        return session.wait()

    def _chosen(self, ranks: Ranks) -> tuple[int, ...]:
        everyone = range(self.world_size)
        if ranks is None:
            return tuple(everyone)
        try:
            chosen = set(map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks]))
        except TypeError:
            chosen = set()
        if not chosen or not chosen <= set(everyone):
            raise ParakitError(f"Cannot run on ranks {ranks!r}: choose from 0 to {self.world_size - 1}.")
        return tuple(sorted(chosen))

    def _name_cell(self) -> str:
        """A name for tracebacks that no earlier cell has, so that old functions keep their source."""
        prompt = current_cell()
        count = self._cells[prompt] = self._cells.get(prompt, 0) + 1
        if prompt is None:
            return f"cell {count}"
        return prompt if count == 1 else f"{prompt} #{count}"


def _settings(world_size: int, device: str, share_gpu: bool, guard: bool, threads: int | None) -> Settings:
    if device not in ("auto", "cpu", "cuda"):
        raise ParakitError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}.")
    if share_gpu and device == "cpu":
        raise ParakitError("share_gpu=True contradicts device='cpu'. Leave one out.")
    threads = None if threads is None else _count(threads, "threads")
    return Settings(_count(world_size, "world_size"), device, share_gpu, guard, threads)


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ParakitError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return operator.index(value)


def _expression(text: str) -> str:
    if not isinstance(text, str):
        raise ParakitError(
            f"Name the ranks' value in a string, as in 'model', not by a {type(text).__name__}."
        )
    return text.strip()


def _shut_down(launcher: Launcher, sessions: list[Session], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A fork of the notebook has no say over its ranks.
        return
    launcher.close()
    while sessions:
        closing = sessions.pop().close()
        if threading.current_thread().name != "parakit-hub":  # The collector can run there too.
            closing.result()

"""Ranks that stay alive from cell to cell."""

from __future__ import annotations

import dataclasses
import itertools
import os
import textwrap
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from parakit.cluster.arguments import Ranks, chosen_ranks, expression_of, settings_of, whole_number
from parakit.cluster.controller.conversation import Keyboard
from parakit.cluster.controller.diagnosis import ClusterStatus
from parakit.cluster.controller.hub import is_on_hub
from parakit.cluster.controller.probes import Stacks
from parakit.cluster.controller.session import Session
from parakit.cluster.display.metrics import Metrics
from parakit.cluster.launching.launcher import Launcher
from parakit.cluster.launching.local import LocalLauncher
from parakit.cluster.protocol.cell_names import current_cell
from parakit.cluster.protocol.record import CollectiveRecord
from parakit.cluster.protocol.requests import (
    CallFunction,
    Execute,
    Pull,
    PullLocals,
    Push,
    ReleaseFrames,
    Request,
    Resume,
    Settings,
    Specs,
)
from parakit.cluster.protocol.shipping import pack
from parakit.errors import ParakitError
from parakit.geometry.text import format_count

if TYPE_CHECKING:
    import pandas as pd

    from parakit.geometry.spec import ModelSpecs

Device = Literal["auto", "cpu", "cuda"]

_open: weakref.WeakValueDictionary[int, Cluster] = weakref.WeakValueDictionary()
_serials = itertools.count()
# `%%ranks` needs no variable, so the newest cluster is kept. Any other closes when nothing refers to it.
_newest: list[Cluster] = []


def newest_cluster() -> Cluster:
    """The newest cluster that is still open."""
    for _, cluster in sorted(_open.items(), reverse=True):
        return cluster
    raise ParakitError("There are no ranks to run this on. Start some first: cluster = pk.Cluster(4)")


def last_failed_cluster() -> Cluster | None:
    """The open cluster whose ranks hold the frames of the latest failure."""
    failed = [each for each in _open.values() if each._sessions and session_of(each).failed_cell.ranks]
    return max(failed, key=lambda each: session_of(each).failed_cell.when, default=None)


def session_of(cluster: Cluster) -> Session:
    return cluster._live()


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
        self._start(LocalLauncher(), settings_of(world_size, device, share_gpu, guard, threads))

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

        settings = settings_of(world_size, device, share_gpu, guard, threads)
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
        request = Execute(textwrap.dedent(code), self._name_cell(), pausable=not wait)
        self._live().submit(chosen_ranks(ranks, self.world_size), request, in_background=not wait)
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

    def pull(
        self, expression: str, *, ranks: Ranks = None, whole: bool = False, frame: int | None = None
    ) -> Any:
        """The value of a variable or an expression, as a list by rank. A DTensor gives its local part.

        With `whole=True` it is one value instead: the lowest rank's, with each DTensor in it assembled.
        With `frame=0` it is evaluated where the last failed cell broke off, and with 1 in the caller of that.
        """
        from parakit.cluster.controller.results import local_value, whole_value

        if frame is not None:
            frame, ranks = whole_number(frame, "frame", 0), chosen_ranks(ranks, self.world_size)
            for rank in ranks:
                self._live().failed_cell.choose((rank,))
        parcels = self._ask(ranks, Pull(expression_of(expression), whole, frame))
        return whole_value(parcels) if whole else list(map(local_value, parcels))

    def specs(self, expression: str) -> ModelSpecs:
        """The specs of a model, a tensor or a nested state on the ranks, for `pk.show` and `pk.explore`."""
        from parakit.cluster.controller.results import merge_specs

        return merge_specs(self._ask(None, Specs(expression_of(expression))))

    def collectives(self) -> CollectiveRecord:
        """The collectives of the last cell or `run`, whether it went well or not."""
        if not self._settings.guard:
            raise ParakitError("It is the guard that records collectives, and this cluster has guard=False.")
        return self._live().record

    def status(self) -> ClusterStatus:
        """What each rank is doing, and who waits for whom. Any thread may ask, at any time."""
        return self._live().status()

    def debug(self, rank: Ranks = None, *, commands: Iterable[str] | None = None) -> None:
        """Opens IPython's debugger where the last failed cell broke off, as `%debug` does.

        `rank` defaults to the one at fault, and `rank 2` at the prompt goes to another. `commands` are typed
        in your place.
        """
        keyboard = Keyboard(commands.splitlines() if isinstance(commands, str) else commands)
        self._live().debug(chosen_ranks(rank, self.world_size), keyboard)

    def pull_locals(self, rank: Ranks = None, *, frame: int = 0) -> dict[str, Any]:
        """The variables of the frame where the last failed cell broke off, on the rank at fault or another.

        `frame=1` is its caller. A model, an optimizer and whatever cannot be pickled come as a short text.
        """
        from parakit.cluster.controller.results import local_value

        chosen = self._live().failed_cell.choose(chosen_ranks(rank, self.world_size))
        found = self._ask(chosen, PullLocals(whole_number(frame, "frame", 0)))[0]
        return {name: each if isinstance(each, str) else local_value(each) for name, each in found.items()}

    def release_frames(self) -> None:
        """Frees what the last failure's frames hold. The next forward or backward that trains does so too."""
        self._ask(self._live().reachable(), ReleaseFrames())

    def metrics(self, *, clear: bool = False) -> pd.DataFrame:
        """What `pk.log` has recorded: a row a call, with its `run` (the cell), `step`, `rank` and `time`.

        It can be read while a cell runs, and outlasts `restart()`. `clear=True` then empties the log.
        """
        return self._metrics.to_frame(clear=clear)

    def stacks(self) -> Stacks:
        """Where each rank and its threads are right now, as text by rank. It does not disturb a cell."""
        return self._live().stacks()

    def memory(self) -> pd.DataFrame:
        """Each rank's bytes now: `host` and `host_peak`; on GPUs `gpu`, `gpu_peak` and `gpu_reserved`."""
        import pandas as pd

        found = self._live().memory()
        return pd.DataFrame(list(found.values()), index=pd.Index(found, name="rank"), dtype="Int64")

    def pause(self, timeout: float = 600) -> int | None:
        """Holds a `--no-wait` cell on all its ranks after the same optimizer step, and lets other cells run.

        It returns how many steps the cell has taken, or None if it ended first.
        """
        return self._live().pause(timeout)

    def resume(self, *, wait: bool = False) -> None:
        """Lets a paused cell go on: in the background again, or with `wait=True` until it ends."""
        if paused := tuple(self._live().hub.paused):
            self._live().submit(paused, Resume(go_on=True), in_background=not wait)
        if wait:
            self.wait()

    def stop(self, timeout: float = 600) -> int | None:
        """Ends a `--no-wait` cell without an error, where `pause` holds it. It returns what `pause` does."""
        if (step := self.pause(timeout)) is not None:
            self._ask(tuple(self._live().hub.paused), Resume(go_on=False))
        return step

    def restart(self, world_size: int | None = None) -> None:
        """Replaces the ranks by fresh ones, with no variables: as many as before, or `world_size`."""
        if self._closed:
            self._live()
        size = self.world_size if world_size is None else whole_number(world_size, "world_size")
        self._launcher.check(size)
        self._end_session()
        self._settings = dataclasses.replace(self._settings, world_size=size)
        self._sessions.append(Session(self._launcher, self._settings, self._metrics))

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
        self._metrics = Metrics()
        self._serial = next(_serials)
        self._finalizer = weakref.finalize(self, _shut_down, launcher, self._sessions, os.getpid())
        try:
            self._sessions.append(Session(launcher, settings, self._metrics))
        except BaseException:
            self._finalizer()
            raise
        _open[self._serial] = self
        _newest[:] = [self]

    def _end_session(self) -> None:
        if self._sessions:
            session = self._sessions.pop()
            session.close().result()
            self._launcher.note_lost(session.hub.lost_hosts)

    def _live(self) -> Session:
        if self._closed:
            raise ParakitError("This cluster is closed. Start a new one with pk.Cluster(n).")
        if not self._sessions:
            raise ParakitError("The last restart failed, so there are no ranks. Call cluster.restart(n).")
        return self._sessions[0]

    def _ask(self, ranks: Ranks, request: Request) -> list[Any]:
        session = self._live()
        session.submit(chosen_ranks(ranks, self.world_size), request)
        return session.wait()

    def _name_cell(self) -> str:
        """A name for tracebacks that no earlier cell has, so that old functions keep their source."""
        prompt = current_cell()
        count = self._cells[prompt] = self._cells.get(prompt, 0) + 1
        if prompt is None:
            return f"cell {count}"
        return prompt if count == 1 else f"{prompt} #{count}"


def _shut_down(launcher: Launcher, sessions: list[Session], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # A fork of the notebook has no say over its ranks.
        return
    launcher.close()
    while sessions:
        closing = sessions.pop().close()
        if not is_on_hub():  # The collector can run there too.
            closing.result()

"""The headers and the data of a load, read once for all ranks. Each rank still checks what it gets."""

from __future__ import annotations

from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.agreement.relay import Key, relay
from parakit.checkpoint.formats.native.native_checkpoint import NativeCheckpoint
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.io.fetching import Fetching, Parts, Stripe
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.stores.ranges import Ranges
from parakit.checkpoint.stores.storage import DamageError

_LOCAL_READERS = 4  # On a network file system, threads wait more than they compute.


def share_headers(peers: GroupPeers, checkpoint: Backend, chunks: list[tuple[str, int]]) -> None:
    """Gives a native checkpoint the headers that this rank and another need for these chunks."""
    if not isinstance(checkpoint, NativeCheckpoint):
        relay(peers, dict, lambda key, ranges: [], lambda key, parts: None, 1)  # The others' may be.
        return
    tensor_in: dict[str, str] = {}

    def wanted() -> dict[Key, Ranges]:
        tensor_in.update(checkpoint.unopened(chunks))
        return {(file, 0): [(0, checkpoint.header_size(file))] for file in tensor_in}

    def read(key: Key, ranges: Ranges) -> Parts:
        file = key[0]
        with checkpoint.watched():
            try:
                data = checkpoint.read_header(file)
                if len(data) != ranges[0][1]:
                    path = checkpoint.storage.path_of(file)
                    raise DamageError(f"{path} is damaged, or was swapped: its header has another size.")
            except DamageError as error:
                raise DamageError(f"{error} It holds {tensor_in[file]!r}.") from None
        return [(0, data)]

    def deliver(key: Key, parts: Parts) -> None:
        checkpoint.accept_header(key[0], bytes(parts[0][1]))

    relay(peers, wanted, read, deliver, _readers(checkpoint))


def share_stripes(peers: GroupPeers, checkpoint: Backend, fetching: Fetching, bar: Progress) -> list[Stripe]:
    """Carries out the stripes that another rank needs too, and returns the rest."""
    by_key = {(stripe.file, stripe.number): stripe for stripe in fetching.stripes}

    def read(key: Key, ranges: Ranges) -> Parts:
        with checkpoint.watched():
            return fetching.get(by_key[key], ranges)

    done = relay(
        peers,
        lambda: {key: stripe.ranges() for key, stripe in by_key.items()},
        read,
        lambda key, parts: fetching.finish(by_key[key], parts, bar),
        _readers(checkpoint),
    )
    shared = {id(by_key[key]) for key in done}
    return [stripe for stripe in fetching.stripes if id(stripe) not in shared]


def _readers(checkpoint: Backend) -> int:
    return _LOCAL_READERS if checkpoint.storage.is_local else checkpoint.storage.concurrency

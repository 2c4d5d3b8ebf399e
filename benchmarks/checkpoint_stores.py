"""Checkpoints in a distant store, beside the release: round trips, a limit on each connection, bytes read.

python -m benchmarks.checkpoint_stores [trips] [bandwidth] [once] [--without-release]

The store is the tests' double of S3 on loopback, reached through the real client.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

import parakit as pk
from benchmarks import checkpoint_peers as peers
from benchmarks.checkpoint import peak_bytes, shapes_of
from tests.checkpoint import distant, s3_double
from tests.ranks import run_ranks

DELAY = 0.03
CONNECTION_BYTES_PER_SECOND = 25e6
MEMORY_LIMIT_MB = 256
RELEASE_LAYERS = 0  # Its upload has one connection, so it gets only a quarter of the model.


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def round_trips(folder: str, with_release: bool) -> None:
    print(f"| At {DELAY * 1000:g} ms a request | Round trips in series | Target | | Seconds | Release |")
    print("|---" * 6 + "|")
    with s3_double.running() as store:
        distant.fill_store(store, Path(folder))
        pk.load("s3://bucket/run/step-00000000")
        objects = dict(store.objects)
        for name, (_, most) in distant.cases(pk).items():

            def work(package: Any, name: str = name) -> Any:
                store.objects = dict(objects)
                return distant.cases(package)[name][0]()

            store.delay = 0
            count = store.round_trips(lambda: work(pk))
            store.delay = DELAY
            ours = timed(lambda: work(pk))
            is_compared = with_release and name in distant.COMPARED
            before = f"{timed(lambda: work(peers.release(folder))):.2f}" if is_compared else ""
            print(
                f"| {name} | {count} | ≤ {most} | {verdict(count <= most)} | {ours:.2f} | {before} |",
                flush=True,
            )


def transfer(port: int, folder: str, is_release: bool) -> dict[str, tuple[float, float]]:
    """Bytes a second, and the rise of peak memory in MB."""
    s3_double.point_at(port, pytest.MonkeyPatch())
    package, url = peers.release(folder) if is_release else pk, f"s3://bucket/{is_release}"
    shapes = shapes_of("decoder", RELEASE_LAYERS if is_release else 12)
    state = {name: torch.full(shape, float(index)) for index, (name, shape) in enumerate(shapes.items())}
    package.save(f"{url}/first", {"w": torch.ones(1)})
    package.load(f"{url}/first")
    found, nbytes = {}, sum(tensor.nbytes for tensor in state.values())
    Path("/proc/self/clear_refs").write_text("5")
    start = peak_bytes()  # Of both together: the heap that the save leaves would hide a rise in the load.
    for verb in ("save", "load"):
        seconds = timed(lambda verb=verb: getattr(package, verb)(f"{url}/large", state))  # type: ignore[misc]
        found[verb] = nbytes / seconds, (peak_bytes() - start) / 1e6
        for index, tensor in enumerate(state.values()):
            assert tensor.min() == tensor.max() == index
            tensor.fill_(-1)
    return found


def bandwidth(folder: str, with_release: bool) -> None:
    limit = CONNECTION_BYTES_PER_SECOND
    with s3_double.running(delay=DELAY, bytes_per_second=limit) as store:
        (ours,) = run_ranks(1, transfer, store.server_port, folder, False)
        (before,) = run_ranks(1, transfer, store.server_port, folder, True) if with_release else [{}]
    title = f"1.08 GB at {limit / 1e6:g} MB/s a connection"
    print(f"\n| {title} | Times one connection (≥ 6×) | Extra MB (≤ 256) | | Release, on 273 MB |")
    print("|---" * 5 + "|")
    for verb, (rate, rise) in ours.items():
        is_met = rate >= 6 * limit and rise <= MEMORY_LIMIT_MB
        other = f"{before[verb][0] / limit:.1f}×" if before else ""
        print(f"| {verb} | {rate / limit:.1f}× | {rise:.0f} | {verdict(is_met)} | {other} |", flush=True)


def load_everywhere(port: int, folder: str, layouts: list[pk.Layout], with_release: bool) -> None:
    s3_double.point_at(port, pytest.MonkeyPatch())
    for layout in layouts:
        for package in [pk, *[peers.release(folder)] * with_release]:
            wholes = distant.small_model()
            state = {name: pk.distribute(whole * 0, layout, source=None) for name, whole in wholes.items()}
            package.load("s3://bucket/from8", state)
            (box,) = layout.boxes(wholes["t99"].shape, dist.get_rank())
            assert torch.equal(state["t99"].to_local(), wholes["t99"][box.slices])
            s3_double.mark()


def read_once(folder: str, with_release: bool) -> None:
    mesh = pk.Mesh(rep=4, dp=2)
    layouts = {
        "8 replicas": pk.Layout(mesh),
        "HSDP, 4 × 2": pk.Layout(mesh, "dp"),
        "rows into 8 columns": pk.Layout(mesh, None, ("rep", "dp")),
    }
    with s3_double.running() as store:
        pk.save(f"{folder}/once", distant.small_model(), fsync=False)
        pk.convert(f"{folder}/once", "s3://bucket/from8", layout=pk.Layout(pk.Mesh(dp=8), "dp"))
        size = sum(map(len, store.objects.values()))
        store.sent.clear()
        run_ranks(8, load_everywhere, store.server_port, folder, list(layouts.values()), with_release)
    print("\n| Loading 6.5 MB from a URL | Times read (≤ 1.1×) | | Release |\n" + "|---" * 4 + "|")
    times = iter(sent / size for sent in store.sent_by_mark)
    for name in layouts:
        ours, before = next(times), f"{next(times):.2f}×" if with_release else ""
        print(f"| {name} | {ours:.2f}× | {verdict(ours <= 1.1)} | {before} |")


def main() -> None:
    sections = {"trips": round_trips, "bandwidth": bandwidth, "once": read_once}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(sections)}; all by default")
    parser.add_argument("--without-release", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        peers.unpack_release(folder)
        for name in arguments.sections or sections:
            sections[name](folder, not arguments.without_release)


if __name__ == "__main__":
    from benchmarks import checkpoint_stores

    checkpoint_stores.main()  # By its module's name, so that the ranks can import what they run.

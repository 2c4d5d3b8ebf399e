"""Steps with and without `pk.log` take turns on the same ranks, while a real kernel draws the chart.

python -m benchmarks.log
"""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import parakit as pk
from benchmarks.cluster import kernel, row

_ROUNDS, _STEPS, _CALLS = 8, 150, 2000


def compare(folder: str) -> None:
    """Writes the seconds of a step that logs, of one that does not, and of one call."""
    net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    optimizer, batch = torch.optim.AdamW(net.parameters()), torch.randn(64, 256)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for logs in [True, False] * _ROUNDS:
        started = time.perf_counter()
        for _ in range(_STEPS):
            loss = net(batch).square().mean()
            loss.backward()
            dist.all_reduce(net[0].bias.grad)
            optimizer.step()
            optimizer.zero_grad()
            if logs:
                pk.log(loss=loss, lr=1e-3)
        seconds[logs].append((time.perf_counter() - started) / _STEPS)
    started = time.thread_time()
    for _ in range(_CALLS):
        pk.log(loss=loss, lr=1e-3)
    found = [*map(statistics.median, seconds.values()), (time.thread_time() - started) / _CALLS]
    Path(folder, str(dist.get_rank())).write_text(" ".join(map(str, found)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, kernel() as run:
        run("import parakit as pk\n%load_ext parakit\ncluster = pk.Cluster(2, device='cpu', threads=1)")
        run(f"%%ranks --no-wait\nfrom benchmarks.log import compare\ncompare({folder!r})")
        run("cluster.wait()")
        logged, plain, call = map(float, Path(folder, "0").read_text().split())
    print("| Work | parakit | Peer | Peer's time | Ratio | Target | |\n|---|---|---|---|---|---|---|")
    row("a small training step with pk.log", logged, "without", plain, 1.03)
    print(f"| one pk.log of a tensor and a number, in CPU time | {call * 1e6:.1f} µs | | | | | |")


if __name__ == "__main__":
    main()

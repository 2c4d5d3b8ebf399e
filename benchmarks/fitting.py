"""How long a dry run and a search take."""

import argparse
import subprocess
import sys
import time

import psutil
import torch

import parakit as pk
from benchmarks.published_steps import llama, tokens

# The model, the ranks, the rows of 8,192 tokens, and the target in seconds.
JOBS = {
    "dry run": ("Llama 3 8B", 8, 16, 5),
    "search": ("Llama 3 8B", 64, 512, 60),
    "large search": ("Llama 3 405B", 16384, 2048, 300),
}
MOST_BYTES = 2e9


def work(job: str) -> None:
    """Prints its seconds, and what it found."""
    name, ranks, rows, _ = JOBS[job]
    model, batch, start = llama(name), tokens(rows, 8192), time.perf_counter()
    if job == "dry run":
        plan = pk.auto_plan(model, pk.Mesh(dp=ranks), param_dtype=torch.bfloat16)
        run = plan.dry_run(model, batch=batch, hardware="h100")
        outcome = f"{run.peak_bytes_per_rank().max() / 1e9:.0f} GB, {run.step_seconds:.2f} s a step"
    else:
        found = pk.search_plans(model, batch, ranks=ranks, hardware="h100", param_dtype=torch.bfloat16)
        outcome = f"{len(found.candidates):,} plans; {found.candidates[0]}"
    print(time.perf_counter() - start, outcome)


def watch(job: str) -> tuple[float, int, str]:
    """In a new process. Its memory includes that of the process which traces, and shared pages once."""
    command, peak = [sys.executable, "-m", "benchmarks.fitting", "--job", job], 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            try:
                sizes = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
            except psutil.Error:  # One has just ended.
                continue
            peak = max(peak, sum(getattr(size, "pss", size.rss) for size in sizes))
            time.sleep(0.5)
        if process.returncode:
            raise SystemExit(f"The {job} failed.")
        seconds, outcome = process.stdout.read().splitlines()[-1].split(" ", 1)
    return float(seconds), peak, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, help="run only this one, in this process")
    if job := parser.parse_args().job:
        return work(job)
    print("## Dry runs and searches\n\n| Work | Time | Memory | Result | Target |\n|---|---|---|---|---|")
    for job, (name, ranks, rows, target) in JOBS.items():
        seconds, peak, outcome = watch(job)
        verdict = "met" if seconds <= target and peak <= MOST_BYTES else "missed"
        print(
            f"| {job}, {name}, {ranks:,} H100s, {rows:,} rows | {seconds:.1f} s | {peak / 1e9:.2f} GB "
            f"| {outcome} | ≤ {target} s and 2 GB: {verdict} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""`make test-gpu`: runs the GPU tests and timings, or rehearses them on the CPU, and writes one report."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import parakit as pk

ROOT = Path(__file__).resolve().parents[2]
REPORT = ROOT / "build" / "gpu-report.md"
CLUSTERS = {
    "nccl1": "One rank over NCCL",
    "nccl2": "Two ranks over NCCL",
    "nccl4": "Four ranks over NCCL",
    "shared2": "Two ranks that share a GPU, over gloo",
    "shared4": "Four ranks that share a GPU, over gloo",
}
REHEARSALS = {"rehearsal2": "Two ranks on NCCL's paths", "rehearsal4": "Four ranks on NCCL's paths"}
TEST_SECONDS, TIMING_SECONDS, CORES_A_PART = 330, 120, 2


def run(arguments, seconds):
    """Whether a Python command succeeded, and what it printed."""
    with tempfile.TemporaryFile("w+") as output:
        try:
            command = [sys.executable, *arguments]
            code = subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, timeout=seconds).returncode
            ending = ""
        except subprocess.TimeoutExpired:
            code, ending = 1, f"\nStopped after {seconds:.0f} s."
        output.seek(0)
        return code == 0, (output.read() + ending).strip()


def run_tests(selection, deadline):
    options = ["-q", "--tb=short", "--timeout=150", "--disable-warnings", "-p", "no:cacheprovider"]
    with tempfile.TemporaryDirectory() as folder:
        return run(
            ["-m", "pytest", *options, f"--basetemp={folder}", *selection],
            max(1, deadline - time.monotonic()),
        )


def parts(gpus):
    if not gpus:
        return {title: ["tests/gpu", "-k", name] for name, title in REHEARSALS.items()}
    # Naming the files spares the imports of the others, such as a browser's driver.
    marked = [str(path) for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    found = {title: ["tests/gpu", "-k", name] for name, title in CLUSTERS.items()}
    return found | {"The other GPU tests": [*marked, "-m", "gpu", "-k", f"not ({' or '.join(CLUSTERS)})"]}


def machine(gpus):
    versions = f"parakit {pk.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    lines = [f"{versions}, {platform.system()} {platform.release()}, {os.cpu_count()} cores."]
    if not gpus:
        return [*lines, "**No GPU was found. This is a rehearsal on the CPU, and shows nothing about GPUs.**"]
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines.append(f"{gpus} × {torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}, NCCL {nccl}.")
    if gpus < 4:
        lines.append("Where ranks outnumber the GPUs, NCCL takes each for a host, and uses loopback sockets.")
    return lines


def main():
    started, gpus = time.monotonic(), torch.cuda.device_count()
    selections = parts(gpus)
    with ThreadPoolExecutor(max(1, os.cpu_count() // CORES_A_PART)) as pool:
        outcomes = pool.map(lambda each: run_tests(each, started + TEST_SECONDS), selections.values())
        results = dict(zip(selections, outcomes, strict=True))
    is_timed, timings = run(["-m", "benchmarks.gpu"], TIMING_SECONDS)
    lines = ["# GPU report", "", *machine(gpus), "", "| Tests | Result |", "|---|---|"]
    lines += [f"| {title} | {output.splitlines()[-1]} |" for title, (_, output) in results.items()]
    lines += ["", timings, "", f"It took {time.monotonic() - started:.0f} s."]
    summary = "\n".join(lines)
    failures = [
        f"## {title}\n\n```\n{output}\n```" for title, (passed, output) in results.items() if not passed
    ]
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text("\n\n".join([summary, *failures]) + "\n", encoding="utf-8")
    print(f"{summary}\n\nThe report, with any failures, is {REPORT}")
    return 0 if is_timed and not failures else 1


if __name__ == "__main__":
    sys.exit(main())

"""Kills a rank with SIGKILL at a seeded line of a save, and checks what is left.

python -m tests.soak_kills [--kills 200] [--first-seed 0]
"""

import argparse
import os
import random
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

import parakit as pk
from parakit import checkpoint
from parakit.checkpoint import manager as managing
from parakit.checkpoint.agreement import peers
from parakit.checkpoint.formats.native import folder, run_folder
from parakit.checkpoint.stores import local
from tests.ranks import run_ranks

WORLD_SIZE = 2
SURVIVORS_SECONDS = 0.3


def whole_state(step):
    numbers = torch.arange(300 * 1000.0).view(300, 1000) + step
    return {"rows": numbers, "replicated": -numbers, "step": step}


def sharded_state(step):
    state = whole_state(step) | {"own": pk.PerRank(torch.tensor([step, dist.get_rank()]))}
    return state | {
        "rows": pk.distribute(state["rows"], pk.Layout(pk.Mesh(dp=WORLD_SIZE), "dp"), source=None)
    }


class LineCounter:
    """Counts the lines that run in some files, in any thread, and kills the process at one of them."""

    def __init__(self, files, fatal_line=None):
        self.count, self._files, self._fatal_line = 0, files, fatal_line

    def trace(self, frame, event, argument):
        if not any(part in frame.f_code.co_filename for part in self._files):
            return None
        self.count += 1
        if self.count == self._fatal_line:
            die()
        return self.trace

    def run(self, work):
        threading.settrace(self.trace)
        sys.settrace(self.trace)
        work()
        sys.settrace(None)
        return self.count


def die():
    # The launcher ends all ranks once this one's pipe closes. Holding it open lets them react first.
    pipes = []
    for descriptor in range(3, 256):
        with suppress(OSError):
            pipes += [descriptor] * stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    subprocess.Popen(["sleep", str(SURVIVORS_SECONDS)], pass_fds=pipes)
    os.kill(os.getpid(), signal.SIGKILL)


def save_until_killed(root, seed):
    rng = random.Random(seed)
    victim, is_overwrite, is_async = rng.choice([0, 0, 1]), rng.random() < 0.6, rng.random() < 0.3
    # Most kills fall among the lines that touch the disk or commit, where they could do harm.
    touching = [local.__file__, folder.__file__, managing.__file__, run_folder.__file__]
    files = rng.choice([touching, touching, [peers.__file__, local.__file__], checkpoint.__path__])
    manager = pk.CheckpointManager(root, keep=1)

    def save(step):
        call = (0 if is_overwrite else step, sharded_state(step))
        if is_async:
            manager.save_async(*call, overwrite=is_overwrite).result()
        else:
            manager.save(*call, overwrite=is_overwrite)

    save(0)
    lines = LineCounter(files).run(lambda: save(1))
    fatal_line = rng.randint(1, lines) if dist.get_rank() == victim else None
    with suppress(pk.CheckpointError):
        LineCounter(files, fatal_line).run(lambda: save(2))
    if dist.get_rank() == victim:
        die()


def kill_a_save(root, seed):
    """Returns which checkpoint was left, "old" or "new", after checking that it is whole."""
    assert run_ranks(WORLD_SIZE, save_until_killed, root, seed, allow_death=True) is None
    manager = pk.CheckpointManager(root, keep=1)
    state = whole_state(-1) | {"own": pk.PerRank(on_resize="gather")}
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # No committed step may need a fall-back.
        assert manager.load(state) is not None
    step, own = state["step"], state.pop("own").value
    torch.testing.assert_close(state, whole_state(step), rtol=0, atol=0)
    assert [tensor.tolist() for tensor in own] == [[step, rank] for rank in range(WORLD_SIZE)]
    for committed in manager.steps():
        pk.load(manager.path_of(committed))

    manager.save(3, {"step": 3}, fsync=False)
    assert len([path for path in Path(root).rglob("*") if path.is_file()]) == 2, "leftovers were not cleared"
    return {1: "old", 2: "new"}[step]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments, found = parser.parse_args(), Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.kills):
        with tempfile.TemporaryDirectory() as root:
            print(f"seed {seed}: ", end="", flush=True)
            outcome = kill_a_save(root, seed)
        print(outcome)
        found[outcome] += 1
    print(f"{found.total()} kills: {found['old']} left the old checkpoint and {found['new']} the new.")


if __name__ == "__main__":
    from tests import soak_kills

    soak_kills.main()  # By its module's name, so that the ranks can import what they run.

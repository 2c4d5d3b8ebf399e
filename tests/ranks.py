"""Runs a function on real ranks in a plain gloo process group, as torchrun would."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle

# Forking from a server that has already imported these starts four ranks in a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch", "torch.distributed.fsdp", "torch.distributed.tensor", "torch._dynamo", "pytest", "hypothesis"]
)


def run_ranks(world_size, fn, *args, timeout=180, allow_death=False):
    """Returns `fn(*args)` from each of `world_size` new processes, as a list by rank.

    The first rank to raise fails the test. So does one that dies, unless `allow_death` is set: then the
    others are killed too, as a launcher would, and the result is None.
    """
    job = cloudpickle.dumps((fn, args))
    with tempfile.TemporaryDirectory() as folder:
        processes, pending = [], {}
        try:
            for rank in range(world_size):
                reader, writer = _CONTEXT.Pipe(duplex=False)
                process = _CONTEXT.Process(target=_serve, args=(rank, world_size, folder, job, writer))
                process.start()
                writer.close()
                processes.append(process)
                pending[reader] = rank
            return _collect(pending, time.monotonic() + timeout, allow_death)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pending, deadline, allow_death):
    results = {}
    while pending:
        ready = wait(list(pending), max(0, deadline - time.monotonic()))
        assert ready, f"ranks {sorted(pending.values())} hang"
        for reader in ready:
            rank = pending.pop(reader)
            try:
                failure, results[rank] = cloudpickle.loads(reader.recv_bytes())
            except EOFError:
                assert allow_death, f"rank {rank} died"
                return None
            assert failure is None, f"rank {rank} raised:\n{failure}"
    return [results[rank] for rank in sorted(results)]


def _serve(rank, world_size, folder, job, writer):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=5)
        )
        fn, args = cloudpickle.loads(job)
        reply = cloudpickle.dumps((None, fn(*args)))
    except BaseException:
        reply = cloudpickle.dumps((traceback.format_exc(), None))
    sys.stdout.flush()
    writer.send_bytes(reply)
    # Leaving early would break connections that slower ranks still use. The parent ends this process.
    multiprocessing.parent_process().join()

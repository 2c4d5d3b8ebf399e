"""Which device and backend a rank uses, and the state in which it starts."""

from __future__ import annotations

import ctypes
import os
import random
import signal
import sys

import numpy as np
import torch

from parakit.cluster.protocol.requests import Settings
from parakit.cluster.rank.collectives import rehearsal
from parakit.errors import ParakitError
from parakit.geometry.text import format_count
from parakit.tensors.groups import compute_on

_PR_SET_PDEATHSIG = 1


def choose(settings: Settings, local_rank: int, local_ranks: int, gpus: int) -> tuple[str, str]:
    """The device and the backend for one of a host's ranks."""
    without_nccl = "nccl" if settings.guard and rehearsal.is_rehearsing() else "gloo"
    if settings.device == "cpu":
        return "cpu", without_nccl
    if gpus >= local_ranks:
        return f"cuda:{local_rank}", "nccl"
    if settings.share_gpu and gpus:
        return f"cuda:{local_rank % gpus}", without_nccl
    if settings.device == "cuda" or settings.share_gpu:
        way_out = (
            f"Start {format_count(gpus, 'rank')}, or pass share_gpu=True" if gpus else "Pass device='cpu'"
        )
        raise ParakitError(
            f"Cannot put {format_count(local_ranks, 'rank')} on CUDA: "
            f"torch sees {format_count(gpus, 'GPU')} here, and NCCL needs one for each rank. {way_out}."
        )
    return "cpu", without_nccl


def set_up(settings: Settings, rank: int) -> tuple[torch.device, str]:
    """Gives a fresh fork the notebook's surroundings, its own random numbers and its device."""
    if settings.environment is not None:
        os.environ.clear()
        os.environ.update(settings.environment, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(settings.world_size)))
        os.chdir(settings.folder or ".")
        sys.path[:] = settings.path
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    random.seed()
    np.random.seed()
    torch.default_generator.seed()
    local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    if settings.threads or "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(settings.threads or max(1, torch.get_num_threads() // local_ranks))
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    name, backend = choose(settings, local_rank, local_ranks, gpus)
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if backend == "nccl" and gpus < local_ranks:
        rehearsal.prepare(device, rank)
    compute_on(device)
    return device, backend


def die_with_parent() -> None:
    """Covers a rank that holds the GIL while its keeper is killed, and so cannot notice anything itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

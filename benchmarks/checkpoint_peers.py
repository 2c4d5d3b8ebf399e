"""The checkpoint benchmark's peers: the last release, torch's DCP, torch-checkpointing, and the floor."""

from __future__ import annotations

import importlib.util
import inspect
import io
import os
import re
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash

State = dict[str, Any]

RELEASE_COMMIT = "3342c3f"
BLOCK = 512 << 10
HAS_TORCH_CHECKPOINTING = importlib.util.find_spec("torch_checkpointing") is not None


def unpack_release(folder: str) -> None:
    """Puts the release into a folder as `parakit_release`, so that both can take turns in one process."""
    command = ["git", "archive", f"{RELEASE_COMMIT}:parakit"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(package := Path(folder, "parakit_release"), filter="data")
    for file in package.rglob("*.py"):
        file.write_text(re.sub(r"\b(from|import) parakit\b", r"\1 parakit_release", file.read_text()))


def release(folder: str) -> Any:
    sys.path.append(folder)
    return importlib.import_module("parakit_release")


def local_tensors(state: State) -> list[torch.Tensor]:
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in state.values()]


def _blocks(state: State) -> list[memoryview]:
    views = [tensor.view(-1).view(torch.uint8).numpy().data for tensor in local_tensors(state)]
    return [view[start : start + BLOCK] for view in views for start in range(0, len(view), BLOCK)]


def floor_save(path: str, state: State, fsync: bool) -> None:
    """Each rank writes and hashes its bytes, and nothing else."""
    os.makedirs(path, exist_ok=True)
    with open(f"{path}/{dist.get_rank()}", "wb", buffering=0) as file:
        for block in _blocks(state):
            file.write(block)
            xxhash.xxh3_64_digest(block)
        if fsync:
            os.fsync(file.fileno())


def floor_load(path: str, state: State) -> None:
    with open(f"{path}/{dist.get_rank()}", "rb", buffering=0) as file:
        for block in _blocks(state):
            file.readinto(block)
            xxhash.xxh3_64_digest(block)


def dcp_save(path: str, state: State, fsync: bool) -> None:
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=fsync))


def dcp_save_async(path: str, state: State) -> Any:
    return dcp.async_save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False))


def dcp_load(path: str, state: State) -> None:
    dcp.load(state, checkpoint_id=path)


def dcp_load_safetensors(path: str, state: State) -> None:
    """Reads parakit's own files, without their checksums."""
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(path))


class TorchCheckpointing:
    """Its synchronous manager with the default resharder, on buffered I/O.

    Its metadata gather names "cuda" twice; this runs the same function with the CPU in those places.
    A manager writes the metadata for resharding only in its first save, so each save gets a new one.
    It has no fsync, so each rank syncs the files that it wrote afterwards.
    """

    def __init__(self) -> None:
        from torch_checkpointing import CheckpointManager, metadata_manager
        from torch_checkpointing.default_resharder import DefaultResharder
        from torch_checkpointing.schema import ItemSpec
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        _run_on_cpu(metadata_manager.DefaultMetadataManager)
        self._config = CheckpointManager.Config.with_sync_save()
        self._config.items = {"model": ItemSpec(resharder=DefaultResharder())}
        self._config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)

    def save(self, path: str, state: State, fsync: bool) -> None:
        self._config.build().save(path, {"model": state})
        if fsync:
            dist.barrier()
            with open(f"{path}/model_{dist.get_rank()}.pt", "rb") as file:
                os.fsync(file.fileno())

    def load(self, path: str, state: State) -> None:
        self._config.build().load(path, into={"model": state})


def _run_on_cpu(owner: type) -> None:
    for name, method in list(vars(owner).items()):
        is_original = inspect.isfunction(method) and method.__code__.co_filename != "<string>"
        source = textwrap.dedent(inspect.getsource(method)) if is_original else ""
        if ".cuda()" in source:
            scope = dict(vars(sys.modules[owner.__module__]))
            exec(source.replace('device="cuda"', 'device="cpu"').replace(".cuda()", ""), scope)
            setattr(owner, name, scope[name])

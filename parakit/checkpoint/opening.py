"""Recognises the format of a checkpoint, and opens it."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

import msgspec

from parakit.checkpoint.formats.checkpoint import Checkpoint, backend_of
from parakit.checkpoint.formats.dcp import reader as dcp
from parakit.checkpoint.formats.dcp.uncoordinated import RANK_METADATA, UncoordinatedDcpCheckpoint
from parakit.checkpoint.formats.diagnosis import (
    PEEK_BYTES,
    describe_folder,
    is_lfs_pointer,
    refuse_folder_of_checkpoints,
    unknown_file,
)
from parakit.checkpoint.formats.native.folder import MANIFEST, is_ours
from parakit.checkpoint.formats.native.native_checkpoint import NativeCheckpoint
from parakit.checkpoint.formats.paths import MEGATRON_VALUES, require_inside, split
from parakit.checkpoint.formats.reader import Backend
from parakit.checkpoint.formats.safetensors.candidates import is_hub_file, is_index, main_file
from parakit.checkpoint.formats.safetensors.reader import SHARD_NAME, SafetensorsCheckpoint
from parakit.checkpoint.formats.torch_save.archive import LEGACY_MAGIC
from parakit.checkpoint.formats.torch_save.folders import open_rank_files, warn_of_other_ranks
from parakit.checkpoint.formats.torch_save.rank_files import SplitDims
from parakit.checkpoint.formats.torch_save.reader import TorchSaveCheckpoint
from parakit.checkpoint.formats.torch_save.series import TORCH_SUFFIXES
from parakit.checkpoint.formats.torch_save.zips import MAGIC
from parakit.checkpoint.io.in_flight import wait_for_saves
from parakit.checkpoint.stores.storage import DamageError, Entry, PathLike, Storage, reading, storage_for
from parakit.checkpoint.tree.limits import MAX_HEADER_BYTES, is_too_deep
from parakit.errors import CheckpointError

_STAND_FOR_THEIR_FOLDER = (MANIFEST, dcp.METADATA, "metadata.json", "config.json")
_NUMBERED = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.\w+)")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def open_checkpoint(path: PathLike | Checkpoint, *, split_dims: SplitDims | None = None) -> Checkpoint:
    """Opens a checkpoint of any format, by its path or fsspec URL. It reads only the metadata.

    The formats are parakit's own, torch's DCP (Megatron-LM's too), safetensors (a file, a Hugging Face folder
    or DCP's shards) and `torch.save` (a file, or a folder with one for each rank: DTensors, DeepSpeed's
    ZeRO). No code from a checkpoint is ever run.

    If the ranks' files hold plain parts of tensors, `split_dims` says how they join. It maps `*` patterns of
    names to a dim, or to None for what every rank has whole; the first pattern that matches applies.

    >>> torch.save({"model": {"weight": torch.eye(2)}, "step": 7}, "state.pt")
    >>> checkpoint = pk.open_checkpoint("state.pt")
    >>> checkpoint
    <Checkpoint (torch): 1 tensor, 16 B, from 1 rank>
    >>> checkpoint.read("model.weight").tolist(), checkpoint.values
    ([[1.0, 0.0], [0.0, 1.0]], {'step': 7})
    """
    if split_dims is None:
        return Checkpoint(open_backend(path), getattr(path, "_opened_with", None))
    return Checkpoint(_open_split(path, split_dims), {"split_dims": dict(split_dims)})


def _open_split(path: PathLike | Checkpoint, split_dims: SplitDims) -> Backend:
    storage = storage_for(path.path if isinstance(path, Checkpoint) else path)
    with reading(storage.location), suppress(NotADirectoryError):
        if joined := open_rank_files(storage, storage.entries(), split_dims):
            return joined
    raise CheckpointError(
        f"split_dims is for a folder with a torch.save file for each rank, and {storage.location} is none."
    )


def open_backend(path: PathLike | Checkpoint) -> Backend:
    wait_for_saves()
    if isinstance(path, Checkpoint):
        return backend_of(path)
    storage = storage_for(path)
    with reading(storage.location):
        try:
            entries = storage.entries()
        except NotADirectoryError:
            return _open_named_file(*split(storage))
    return _open_folder(storage, entries)


def _open_named_file(folder: Storage, name: str) -> Backend:
    if name in _STAND_FOR_THEIR_FOLDER:
        return _open_folder(folder, folder.entries())
    if SHARD_NAME.fullmatch(name) or name.endswith(dcp.SUFFIX):
        raise CheckpointError(
            f"{folder.path_of(name)} is one file of a sharded checkpoint, and holds only parts of tensors. "
            f"Open its folder, {folder.location}."
        )
    warn_of_other_ranks(folder, name)
    return _open_file(folder, name, as_folder=False)


def _open_folder(storage: Storage, entries: dict[str, Entry]) -> Backend:
    files = sorted(name for name, entry in entries.items() if not entry.is_folder)
    if MANIFEST in files:
        return NativeCheckpoint(storage)
    if any(map(is_ours, files)):
        raise _unfinished(storage, f"parakit's data files, but no {MANIFEST}")
    return (
        _open_dcp(storage, files, entries)
        or _open_weights(storage, files, entries)
        or describe_folder(storage, entries)
    )


def _open_dcp(storage: Storage, files: list[str], entries: dict[str, Entry]) -> Backend | None:
    data_files = [name for name in files if name.endswith(dcp.SUFFIX)]
    if temporary := next((name for name in files if name.endswith(f"{dcp.METADATA}.tmp")), None):
        raise _unfinished(storage, f"DCP's {temporary}, which a save renames as its last step")
    # Git may keep a small .metadata as it is, and only the large files as pointers.
    for name in (dcp.METADATA, *data_files):
        if name in files and entries[name].size < PEEK_BYTES and is_lfs_pointer(head := _head(storage, name)):
            raise unknown_file(storage.path_of(name), head)
    if dcp.METADATA in files:
        return dcp.DcpCheckpoint(storage, is_megatron=MEGATRON_VALUES in files)
    if any(map(RANK_METADATA.fullmatch, files)):
        ranks = (dcp.rank_of(name) for name in files if dcp.OWN_FILES.fullmatch(name))
        return UncoordinatedDcpCheckpoint(storage, max(ranks) + 1)
    if MEGATRON_VALUES in files and "metadata.json" in files and not data_files:
        raise CheckpointError(
            f"{storage.location} is a Megatron-LM checkpoint without DCP's files, probably in the zarr "
            "format. Save it again from Megatron-LM, with --ckpt-format torch_dist."
        )
    if data_files:
        hint = " If it was copied, copy the hidden file too."
        raise _unfinished(storage, f"DCP's {dcp.SUFFIX} files, but no {dcp.METADATA}", hint)
    return None


def _open_weights(storage: Storage, files: list[str], entries: dict[str, Entry]) -> Backend | None:
    """A folder whose files each hold tensors by name."""
    visible = [name for name in files if not name.startswith(".")]
    if main := main_file(files):
        return _open_file(storage, main, as_folder=True)
    has_weights = any(".safetensors" in name or ".index." in name for name in visible)
    if not has_weights and (joined := open_rank_files(storage, entries, None)):
        return joined
    refuse_folder_of_checkpoints(storage, entries)  # rather than open some best.pt that lies beside them
    indexes = [name for name in visible if name.endswith((".safetensors.index.json", ".bin.index.json"))]
    weights = [name for name in visible if name.endswith(".safetensors")]
    found = indexes or weights or [name for name in visible if name.endswith(TORCH_SUFFIXES)]
    if weights and not indexes and all(map(SHARD_NAME.fullmatch, weights)):
        return _open_files(storage, weights, as_folder=True)
    series = [_NUMBERED.fullmatch(name) for name in found]
    if found and all(series) and len({part.group(1, 3, 4) for part in series if part}) == 1:
        if len(found) != (count := int(series[0][3])):  # type: ignore[index]
            raise _unfinished(storage, f"{len(found)} of {count} numbered files, and no index")
        return _open_files(storage, found, as_folder=True)
    if len(found) > 1:
        raise CheckpointError(
            f"{storage.location} holds {len(found)} separate checkpoint files, from {found[0]} to "
            f"{found[-1]}. Give the path of one, such as {storage.path_of(found[-1])}. If each is one rank's "
            "part of a model, say how they join with pk.open_checkpoint(folder, split_dims=...)."
        )
    return _open_file(storage, found[0], as_folder=False) if found else None


def _open_file(storage: Storage, name: str, *, as_folder: bool) -> Backend:
    if not is_index(name):
        return _open_files(storage, [name], as_folder=as_folder)
    path = storage.path_of(name)
    with reading(path), storage.open(name) as reader:
        text = reader.read(0, min(reader.size(), MAX_HEADER_BYTES)).removeprefix(codecs.BOM_UTF8)
    if not text or is_lfs_pointer(text) or is_too_deep(text):
        raise unknown_file(path, text[:PEEK_BYTES])
    try:
        weight_map = msgspec.json.decode(text, type=_Index).weight_map
    except (ValueError, msgspec.MsgspecError) as error:
        raise CheckpointError(f"{path} is no Hugging Face index: {error}.") from None
    if not weight_map:
        raise CheckpointError(f"{path} lists no tensors.")
    checkpoint = _open_files(storage, sorted(set(weight_map.values())), as_folder=True)
    for tensor, file in weight_map.items():
        if tensor not in checkpoint.tensors:
            raise DamageError(
                f"{path} says that {tensor!r} is in {file}, but it is not. The files are from different "
                "saves."
            )
    return checkpoint


def _open_files(storage: Storage, files: list[str], *, as_folder: bool) -> Backend:
    kinds: set[type[SafetensorsCheckpoint | TorchSaveCheckpoint]] = set()
    for name in files:
        head = _head(storage, name)
        if head.startswith(MAGIC) or LEGACY_MAGIC in head[:24]:
            kinds.add(TorchSaveCheckpoint)
        elif head[8:9] == b"{" and not any(head[5:8]):
            kinds.add(SafetensorsCheckpoint)
        else:
            raise unknown_file(storage.path_of(name), head)
    if len(kinds) > 1:
        raise CheckpointError(f"The index of {storage.location} mixes safetensors and torch.save files.")
    checkpoint = kinds.pop()(storage, files, as_folder=as_folder)
    if as_folder and all(map(is_hub_file, files)):
        checkpoint.format = "huggingface"
    return checkpoint


def _head(storage: Storage, name: str) -> bytes:
    require_inside(storage, name)
    with reading(storage.path_of(name)), storage.open(name) as reader:
        return reader.read(0, min(reader.size(), PEEK_BYTES))


def _unfinished(storage: Storage, found: str, hint: str = "") -> DamageError:
    return DamageError(
        f"{storage.location} is an unfinished checkpoint: it has {found}. If a save or a download is under "
        f"way, wait for it; if it died, use an earlier checkpoint.{hint}"
    )

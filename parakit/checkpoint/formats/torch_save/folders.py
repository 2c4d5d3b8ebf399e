"""Recognises the folders in which each rank has a `torch.save` file."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress

from parakit.checkpoint.formats.torch_save.files import TorchFiles
from parakit.checkpoint.formats.torch_save.rank_files import RankFilesCheckpoint, SplitDims, has_shares
from parakit.checkpoint.formats.torch_save.series import (
    TORCH_SUFFIXES,
    names_a_rank,
    numbered_series,
    rank_series,
)
from parakit.checkpoint.formats.torch_save.zero import OPTIMIZER_FILE, ZeroCheckpoint
from parakit.checkpoint.stores.storage import DamageError, Entry, Storage
from parakit.errors import CheckpointError

_MEGATRON_RANK = re.compile(r"mp_rank_\d+(_\d+)*")


def open_rank_files(
    storage: Storage, entries: dict[str, Entry], split_dims: SplitDims | None
) -> TorchFiles | None:
    """The folder as one checkpoint, if its names, its DTensors or `split_dims` say that ranks wrote it."""
    files = sorted(name for name, entry in entries.items() if not entry.is_folder)
    if any(map(OPTIMIZER_FILE.fullmatch, files)) and split_dims is None:
        return ZeroCheckpoint(storage, files)
    if any(name.startswith("zero_pp_rank_") for name in files) and split_dims is None:
        raise DamageError(
            f"{storage.location} is a DeepSpeed ZeRO-3 checkpoint without its *_optim_states.pt files. Those "
            "hold the weights; the model files have only empty tensors in their place."
        )
    files += _megatron_files(storage, entries)
    series = rank_series(files)
    if not series and (series := numbered_series(files)) and split_dims is None:
        try:
            series = [one for one in series if has_shares(storage, one.files[0])]
        except CheckpointError:  # Then these are no rank's files, as far as anyone can tell.
            return None
    if not series:
        return None
    checkpoint = RankFilesCheckpoint(storage, series, split_dims)
    joined = {file for one in series for file in one.files}
    if others := [name for name in files if name.endswith(TORCH_SUFFIXES) and name not in joined]:
        warnings.warn(
            f"The ranks' files in {storage.location} are joined, but {others[0]} is none of those. Open it "
            "by its own path.",
            stacklevel=2,
        )
    return checkpoint


def warn_of_other_ranks(folder: Storage, name: str) -> None:
    """For a file that is opened alone."""
    series = []
    if names_a_rank(name):
        with suppress(OSError):  # A file may be readable where its folder cannot be listed.
            series = rank_series(folder.entries())
    own = next((one for one in series if name in one.files and not any(one.numbers[0])), None)
    if own or _MEGATRON_RANK.fullmatch(folder.location.rstrip("/").rpartition("/")[2]):
        warnings.warn(
            f"{folder.path_of(name)} is the file of one rank, and may hold only parts of tensors. For whole "
            "ones, open the folder that has the files of all ranks.",
            stacklevel=2,
        )


def _megatron_files(storage: Storage, entries: dict[str, Entry]) -> list[str]:
    """Megatron-LM's legacy format has a folder for each rank."""
    folders = sorted(name for name, entry in entries.items() if entry.is_folder)
    matches = [match for match in map(_MEGATRON_RANK.fullmatch, folders) if match]
    if any(match[1] for match in matches):
        raise CheckpointError(
            f"{storage.location} is a legacy Megatron-LM checkpoint with pipeline or expert parallelism, "
            "whose ranks each number their layers from 0. Save it again with --ckpt-format torch_dist."
        )
    return [f"{match[0]}/{name}" for match in matches for name in storage.child(match[0]).entries()]

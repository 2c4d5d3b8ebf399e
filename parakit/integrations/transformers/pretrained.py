"""`from_pretrained` and `save_pretrained` for sharded models."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from parakit.checkpoint.agreement.members import Group
from parakit.checkpoint.agreement.peers import GroupPeers
from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.safetensors.hub_export import destination_for, write_hub_folder
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.state.trainable import Selection
from parakit.checkpoint.stores.storage import PathLike, storage_for
from parakit.errors import CheckpointError, ShardingError
from parakit.geometry.mesh import Mesh
from parakit.integrations.transformers.loading import load
from parakit.integrations.transformers.planning import auto_plan
from parakit.sharding.apply.shard import shard
from parakit.sharding.apply.start_values import overwritten
from parakit.sharding.sharding_plan import ShardingPlan
from parakit.tensors.collector import collector_paused


@collector_paused()
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh_or_plan: Mesh | ShardingPlan | Callable[[Any], ShardingPlan],
    dtype: torch.dtype | str | None = "auto",
    *,
    model_class: type | None = None,
    adapter: Any = None,
    variant: str | None = None,
    group: Group = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """A transformers model from the hub or a folder, sharded, in eval mode. Every rank calls it.

    The model is built on the meta device and sharded, and then each rank reads its own share. A mesh gets
    `auto_plan`; a function is given the meta model, and returns its plan. `dtype` is that of the weights, by
    default the config's. `model_class` is a model or Auto class, by default the one that the config names.
    A head that the folder lacks is initialised, with a warning.

    `adapter` makes it a peft model that is ready to train: it is a peft config for a new adapter, or the
    folder or hub name of a saved one. `variant` and all other `options` are those of transformers:
    `revision`, `token`, `attn_implementation`, `ignore_mismatched_sizes`, fields of the config and so on.
    If the mesh has only some of the ranks, pass their `group`, as to `load`.

    >>> import os
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2)).save_pretrained("tiny")
    >>> def share(folder):
    ...     model = pk.from_pretrained(folder, pk.Mesh(dp=2), dtype=torch.bfloat16)
    ...     return tuple(model.transformer.wpe.weight.to_local().shape)
    >>> with pk.Cluster(2) as cluster:
    ...     cluster.run(share, os.path.abspath("tiny"))
    [(512, 8), (512, 8)]
    """
    if not isinstance(mesh_or_plan, Mesh | ShardingPlan) and not callable(mesh_or_plan):
        raise ShardingError(
            "from_pretrained takes a name or a folder, and then a pk.Mesh, a pk.ShardingPlan or a function "
            f"that makes one, not a {type(mesh_or_plan).__name__}."
        )
    from parakit.integrations.transformers.preparing import Prepared

    prepare = partial(Prepared, os.fspath(name_or_folder), dtype, model_class, adapter, variant, options)
    prepared, _ = GroupPeers(group).compare(prepare, lambda _: None)
    model = shard(prepared.model, _plan_for(prepared.model, mesh_or_plan), init=overwritten)
    pretrained = Selection(model, lambda name, _: name in prepared.weights.tensors)
    load(Checkpoint(prepared.weights), pretrained, group=group, cast=True, progress=progress)
    if prepared.adapter_file is not None:
        load(prepared.adapter_file, model, group=group, cast=True, progress=progress)
    return model


def _plan_for(model: nn.Module, given: Any) -> ShardingPlan:
    if isinstance(given, ShardingPlan):
        return given
    return auto_plan(model, given) if isinstance(given, Mesh) else given(model)


def save_pretrained(
    folder: PathLike,
    model: nn.Module,
    *,
    merge: bool = False,
    group: Group = None,
    max_shard_size: int | str = "50GB",
    strict: bool = True,
    overwrite: bool = False,
    fsync: bool = True,
    progress: bool | None = None,
) -> None:
    """Writes the folder that `model.save_pretrained` would write in one process. Every rank calls it.

    The first rank writes, and fetches a few megabytes at a time from the others. Of a peft model it writes
    the active adapter; with `merge`, the whole model with the adapter merged in. The model stays as it is.
    A model whose tensors no longer fit its config is refused, unless `strict` is False. The other
    options are as in `save`.

    >>> import os
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> pk.save_pretrained("tiny", GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2)))
    >>> sorted(os.listdir("tiny"))
    ['config.json', 'generation_config.json', 'model.safetensors']
    """
    from transformers.utils.hub import convert_file_size_to_int

    from parakit.integrations.transformers.saving import LiveModel

    peers = GroupPeers(group)
    live, kinds = peers.compare(partial(LiveModel, model, peers), LiveModel.outline)
    if len(kinds) > 1:
        raise CheckpointError(
            "The ranks have models with different tensors. Pass the same model on every rank."
        )

    def write() -> None:
        storage, file_bytes = storage_for(folder), convert_file_size_to_int(max_shard_size)
        contents = live.folder(merge=merge, strict=strict)
        try:
            destination = destination_for(storage, is_adapter=contents.is_adapter, fsync=fsync)
            destination.check(None, overwrite=overwrite, is_folder=True)
            with Progress("Writing", contents.export.nbytes, progress) as contents.export.progress:
                write_hub_folder(contents, destination, file_bytes)
        except OSError as error:
            raise CheckpointError(f"Cannot write {storage.location}: {error.strerror or error}.") from error

    peers.share(lambda: live.gathering.run(write))

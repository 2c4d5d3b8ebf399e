"""Converts a checkpoint to another format, layout or dtype, in one process and in bounded memory."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from parakit.checkpoint.formats.checkpoint import Checkpoint
from parakit.checkpoint.formats.dcp import reader as dcp
from parakit.checkpoint.formats.dcp.export import write_dcp
from parakit.checkpoint.formats.destination import Destination, same_path
from parakit.checkpoint.formats.elements import is_float
from parakit.checkpoint.formats.export import Export
from parakit.checkpoint.formats.native.folder import is_ours
from parakit.checkpoint.formats.native.offline import write_checkpoint
from parakit.checkpoint.formats.paths import split
from parakit.checkpoint.formats.safetensors import hub_export
from parakit.checkpoint.formats.torch_save.export import write_torch_file
from parakit.checkpoint.io.progress import Progress
from parakit.checkpoint.opening import TORCH_SUFFIXES, open_backend, open_checkpoint
from parakit.checkpoint.stores.storage import PathLike, Storage, storage_for
from parakit.checkpoint.tools.contents import Contents, Patterns, require_matches
from parakit.checkpoint.tools.optimizers import cast_parameters
from parakit.checkpoint.tree.limits import MAX_RANKS
from parakit.checkpoint.tree.nodes import (
    SEQUENCES,
    Foreign,
    Pickled,
    SavedPerRank,
    Stored,
    StoredArray,
    children,
    describe,
    followers,
    is_subclass,
    join,
    rebuild,
    stored_in,
)
from parakit.checkpoint.tree.renaming import Rename
from parakit.checkpoint.tree.tagged_json import encode
from parakit.errors import CheckpointError, ShardingError
from parakit.geometry.box import Box
from parakit.geometry.dtypes import dtype_name
from parakit.geometry.layout import Layout
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.planning.load_plan import plan_load
from parakit.planning.save_plan import plan_save

Format = Literal["parakit", "dcp", "huggingface", "safetensors", "torch"]
Target = Layout | Mapping[str, object] | Callable[[str, TensorSpec], Layout] | None

_NEVER_CAST = re.compile(r"(^|\.)(step(~\d+)?(@rank\d+)?$|param_groups\.)")


def convert(
    source: PathLike | Checkpoint,
    destination: PathLike,
    *,
    format: Format | None = None,
    layout: Target = None,
    only: Patterns = None,
    exclude: Patterns = None,
    rename: Rename | None = None,
    dtype: object = None,
    config: Any = None,
    max_file_bytes: int = 5_000_000_000,
    overwrite: bool = False,
    fsync: bool = True,
    progress: bool | None = None,
) -> Checkpoint:
    """Writes a checkpoint of any format anew, without processes and in bounded memory. Returns it, opened.

    `format` is "parakit", "dcp", "huggingface", "safetensors" or "torch"; by default it goes by the suffix of
    `destination`, and is "parakit" without one. `layout` reshards the first two: it is a target as in
    `plan_load`, or a function of a tensor's name and spec that gives its Layout.

    `only` and `exclude` choose among the saved dotted names, by prefixes or `*` patterns; `rename` then works
    as in `load`. `dtype` casts the floating-point tensors, except optimizers' step counts and options.

    A Hugging Face folder gets the model alone, in files of at most `max_file_bytes`, and its `config`: a
    model, a config object, a dict or a folder to copy it from; by default, the source's. The tensors are
    written as `save_pretrained` would write them, and must fit the config. peft's gives an adapter's folder.

    >>> pk.save("ckpt", {"model": torch.nn.Linear(4, 6), "step": 7})
    >>> pk.convert("ckpt", "on-3-ranks", layout=pk.Layout(pk.Mesh(dp=3), "dp"))
    <Checkpoint (parakit): 2 tensors, 120 B, from 3 ranks>
    >>> _ = pk.convert("on-3-ranks", "model.pt", only="model", rename={"model.": ""}, dtype=torch.bfloat16)
    >>> {name: tensor.dtype for name, tensor in torch.load("model.pt").items()}
    {'weight': torch.bfloat16, 'bias': torch.bfloat16}
    """
    checkpoint, storage = open_backend(source), storage_for(destination)
    format = _format_of(storage, format, layout, config)
    wanted_dtype = None if dtype is None else dtype_name(dtype)
    if wanted_dtype and not is_float(wanted_dtype):
        raise CheckpointError(
            f"dtype casts floating-point tensors to another such type, and {wanted_dtype} is none."
        )
    if same_path(storage, checkpoint.path) and format != "huggingface":
        raise CheckpointError(f"{storage.location} is the source itself. Convert to another path.")

    contents = Contents(checkpoint)
    require_matches(only, exclude, contents.narrow(only, exclude), checkpoint)
    path = ""
    if rename is not None:
        contents.rename(rename)
    elif format == "huggingface":
        path, contents.tree = _model_of(contents.tree, "")
    contents.tree = _storable(contents.tree, path, format)
    if not contents.tree:
        raise CheckpointError(
            f"Nothing of {checkpoint.path} is left to convert. Check only, exclude and rename."
        )
    specs = _laid_out(contents.specs(), layout, contents.tree)
    if wanted_dtype:
        specs, contents.tree = (
            _cast(specs, contents.tree, wanted_dtype),
            cast_parameters(contents.tree, wanted_dtype),
        )
    export = Export(contents, specs)

    if format == "parakit":
        write_checkpoint(
            storage,
            export.specs,
            export.tree,
            export.read,
            overwrite=overwrite,
            fsync=fsync,
            progress=progress,
            before_commit=export.finish_reading,
            expect=contents.expect,
        )
        return open_checkpoint(storage.location)
    contents.expect((name, Box.whole(spec.shape)) for name, spec in export.specs.untied().items())
    try:
        with Progress("Writing", export.nbytes, progress) as export.progress:
            if format == "huggingface":
                hub_export.convert_to_hub_folder(
                    export,
                    checkpoint,
                    storage,
                    config,
                    wanted_dtype,
                    file_bytes=max_file_bytes,
                    overwrite=overwrite,
                    fsync=fsync,
                )
                return open_checkpoint(storage.location)
            place, name = _destination(storage, format, fsync)
            place.check(checkpoint, overwrite=overwrite, is_folder=not name)
            if format == "torch":
                write_torch_file(export, place, name)
            elif format == "dcp":
                write_dcp(export, place)
            else:
                hub_export.write_safetensors_file(export, place, name)
    except OSError as error:
        raise CheckpointError(f"Cannot write {storage.location}: {error.strerror or error}.") from error
    return open_checkpoint(storage.location)


def _destination(storage: Storage, format: Format, fsync: bool) -> tuple[Destination, str]:
    """The folder to write into, and the name of the file if the format is a single one."""
    if format == "dcp":
        return Destination(storage, dcp.OWN_FILES, fsync=fsync), ""
    folder, name = split(storage)
    if is_ours(name):
        raise CheckpointError(f"{storage.location} is named as a data file. Choose another path.")
    return Destination(folder, re.compile(re.escape(name)), fsync=fsync), name


def _format_of(storage: Storage, format: Format | None, layout: Target, config: Any) -> Format:
    if format is None:
        format = "torch" if storage.location.endswith(TORCH_SUFFIXES) else "parakit"
        format = "safetensors" if storage.location.endswith(".safetensors") else format
    if format not in get_args(Format):
        raise CheckpointError(f"The format {format!r} is unknown. Use one of: {', '.join(get_args(Format))}.")
    if layout is not None and format not in ("parakit", "dcp"):
        raise CheckpointError(
            f"The format {format!r} holds whole tensors. For a layout, use 'parakit' or 'dcp'."
        )
    if config is not None and format != "huggingface":
        raise CheckpointError(f"config is for format='huggingface', but the format here is {format!r}.")
    return format


def _model_of(tree: dict[Any, Any], path: str) -> tuple[str, dict[Any, Any]]:
    """The model in a training state, and its path. `from_pretrained` ignores names with a further prefix."""
    holders = {
        key: branch
        for key, branch in tree.items()
        if isinstance(branch, dict)
        and not isinstance(branch, SavedPerRank)
        and "param_groups" not in branch
        and not str(key).endswith("_extra_state")
        and any(stored_in(branch))
    }
    if "model" in holders or len(holders) == 1:
        key = "model" if "model" in holders else next(iter(holders))
        path, branch = join(path, key), holders[key]
        # A module's own entries are flat. Any other branch only wraps it, as DCP's {"app": {...}} does.
        return (path, branch) if _is_flat(branch) else _model_of(branch, path)
    if holders:
        raise CheckpointError(
            f"A Hugging Face folder holds one model, and any of {', '.join(map(repr, holders))} could be it. "
            f"Choose with only={join(path, next(iter(holders)))!r}, or give the names that you want with "
            "rename."
        )
    return path, tree


def _is_flat(branch: dict[Any, Any]) -> bool:
    has_tensors = any(isinstance(child, Stored) for child in branch.values())
    return has_tensors and not isinstance(branch.get("model"), dict)


def _storable(node: Any, path: str, format: Format) -> Any:
    """The tree with inert data for unknown objects. Raises for a value that the format cannot hold."""
    if format in ("huggingface", "safetensors") and isinstance(node, Foreign | Pickled):
        if not (isinstance(node, Foreign) and node.is_tensor):
            return node  # It is left out, as all plain values are.
    elif isinstance(node, Foreign) and node.content is not None:
        warnings.warn(
            f"{path!r} is a {node.type_name}; it is converted to a plain dict of its data.", stacklevel=1
        )
        node = node.content
    if isinstance(node, dict):
        return rebuild(
            node, ((key, _storable(child, join(path, key), format)) for key, child in node.items())
        )
    if isinstance(node, SEQUENCES):
        return rebuild(node, (_storable(child, join(path, key), format) for key, child in children(node)))
    try:
        if isinstance(node, Foreign) or (isinstance(node, Pickled) and format != "parakit"):
            raise TypeError
        if format == "parakit":
            encode(node)
    except TypeError:
        raise CheckpointError(
            f"Cannot convert {path!r}: it is a {describe(node)}, which only running a pickle would restore. "
            f"Leave it out with exclude={path!r}."
        ) from None
    return node


def _laid_out(specs: ModelSpecs, layout: Target, tree: dict[Any, Any]) -> ModelSpecs:
    if layout is None:
        return specs
    if callable(layout):
        layout = {
            name: TensorSpec(spec.shape, spec.dtype, layout(name, spec)) for name, spec in specs.items()
        }
    elif not isinstance(layout, Layout | Mapping):
        raise ShardingError(
            f"layout takes a Layout, such as Layout(mesh, 'dp'), or specs, not a {type(layout).__name__}."
        )
    _require_few_ranks(layout)
    saved = plan_save(specs)
    saved.follows = dict(followers(tree))
    plan = plan_load(saved, layout, cast=True)
    plan.check()
    # What the target does not mention, such as a sampler's state, is whole on every rank.
    whole = Layout(next(iter(plan.target.values())).layout.mesh) if plan.target else None
    laid_out = ModelSpecs(ties=specs.ties)
    for name, spec in specs.items():
        wanted = plan.target.get(specs.ties.get(name, name))
        laid_out[name] = TensorSpec(spec.shape, spec.dtype, wanted.layout if wanted else whole or spec.layout)
    return laid_out


def _require_few_ranks(target: Any) -> None:
    """Refuses what no reader would open, before any time goes into planning it."""
    if isinstance(target, Mapping):
        for inner in target.values():
            _require_few_ranks(inner)
    elif isinstance(target, Layout | TensorSpec):
        mesh = (target if isinstance(target, Layout) else target.layout).mesh
        if (ranks := mesh.size) > MAX_RANKS or (ranks := mesh.world_size) > MAX_RANKS:
            raise CheckpointError(
                f"Cannot convert for {ranks:,} ranks: the limit of a checkpoint is {MAX_RANKS:,}. Use a "
                "smaller mesh; a load reshards from any."
            )


def _cast(specs: ModelSpecs, tree: dict[Any, Any], dtype: str) -> ModelSpecs:
    # bfloat16 cannot count past 256, and a numpy array's dtype is part of its value.
    kept = {
        node.name
        for node in stored_in(tree)
        if isinstance(node, StoredArray) or _NEVER_CAST.search(node.name)
    }
    kept |= _inside_subclasses(tree)
    cast = {
        name: TensorSpec(spec.shape, dtype, spec.layout)
        if is_float(spec.dtype) and specs.ties.get(name, name) not in kept
        else spec
        for name, spec in specs.items()
    }
    return ModelSpecs(cast, ties=specs.ties)


def _inside_subclasses(node: Any) -> set[str]:
    """The inner tensors of tensor subclasses, whose dtypes are the class's own business."""
    if is_subclass(node):
        return {stored.name for stored in stored_in(node)}
    return set().union(*(_inside_subclasses(child) for _, child in children(node)))

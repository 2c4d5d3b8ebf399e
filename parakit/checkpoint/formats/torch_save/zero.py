"""Reads the folders of DeepSpeed's ZeRO, stages 1 to 3, as a whole model and a whole optimizer.

ZeRO lays the parameters of a group end to end. Stages 1 and 2 then give each rank a stretch of that; stage 3
gives it a stretch of every parameter. The float32 weights and the optimizer's state are cut alike.
"""

from __future__ import annotations

import math
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

from parakit.checkpoint.formats.foreign_checkpoint import Piece
from parakit.checkpoint.formats.torch_save.files import Dense, TorchFiles
from parakit.checkpoint.stores.storage import DamageError, Storage, UnsupportedError
from parakit.checkpoint.tree.nodes import Stored, TorchValue, children, join, rebuild
from parakit.errors import CheckpointError
from parakit.geometry.text import format_count
from parakit.planning.chunks import boxes_of_range

OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,7})_mp_rank_(\d+)_optim_states\.pt")
_UNJOINED = re.compile(r"(layer|expp_rank)_\d+.*_states\.pt|.*mp_rank_0*[1-9]\d*_\w+_states\.pt")
_BOOKKEEPING = (
    "module",
    "optimizer",
    "buffer_names",
    "param_shapes",
    "shared_params",
    "frozen_param_shapes",
    "frozen_param_fragments",
)

Shape = tuple[int, ...]
Stretch = tuple[int, int, int]
"""A rank, a start in that rank's flat tensor, and a count."""


class ZeroCheckpoint(TorchFiles):
    """The tree has "model", "optimizer", and whatever else the engine and its client saved."""

    def __init__(self, storage: Storage, files: Collection[str]) -> None:
        super().__init__(storage, None, (storage, files))
        if other := next(filter(_UNJOINED.fullmatch, sorted(files)), None):
            raise CheckpointError(
                f"{self.path} is a DeepSpeed checkpoint with pipeline, tensor or expert parallelism beside "
                f"ZeRO ({other}), whose files do not say how they join. DeepSpeed's own tools convert it."
            )
        by_rank = {int(match[1]): match[0] for match in map(OPTIMIZER_FILE.fullmatch, files) if match}
        some_file = by_rank[min(by_rank)]
        parsed = {rank: self._parse_rank(file, rank) for rank, file in by_rank.items()}
        with self._parsing(some_file):
            count = parsed[min(by_rank)]["optimizer_state_dict"]["partition_count"]
            self._world_size = max(count) if isinstance(count, list) else count
            if sorted(by_rank) != list(range(self._world_size)):
                raise DamageError(
                    f"{self.path} was saved by ZeRO on {format_count(self._world_size, 'rank')}, but has the "
                    f"optimizer files of {len(by_rank)}. If a save or a copy is under way, wait for it."
                )
            self._ranks = [parsed[rank]["optimizer_state_dict"] for rank in sorted(by_rank)]
            self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
        engine = self._engine_state(0)
        with self._parsing(some_file):
            self.tree = self._whole_state(engine)

    def _engine_state(self, rank: int) -> dict[Any, Any]:
        return self._parse_rank(
            f"zero_pp_rank_{rank}_" * self._is_stage_3 + "mp_rank_00_model_states.pt", rank
        )

    def _whole_state(self, engine: dict[Any, Any]) -> dict[Any, Any]:
        if any("autoep" in key and value for key, value in engine.items()):
            raise UnsupportedError(
                "its experts are split by expert parallelism, which DeepSpeed's tools undo"
            )
        groups = [{name: _shape(size) for name, size in group.items()} for group in engine["param_shapes"]]
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        weights = self._frozen(engine) if self._is_stage_3 else {}
        for index, shapes in enumerate(groups):
            weights |= self._unflatten(
                index, shapes, [state[key][index] for state in self._ranks], "model.{}"
            )
        model = OrderedDict[str, Any]()
        for name, value in (engine["module"] | weights).items():
            if (shared := engine.get("shared_params", {}).get(name)) in weights and name not in weights:
                model[name] = Stored(self._names.keep(f"model.{name}"))
                self._tie(model[name].name, weights[shared].name)
            elif name in weights:
                model[name] = value
            elif self._is_stage_3 and _is_placeholder(name, value, engine):
                raise UnsupportedError(f"it has no values for {name!r}, which the optimizer did not hold")
            else:
                model[name] = self._plain(value, f"model.{name}")
        rest = {key: self._plain(value, str(key)) for key, value in engine.items() if key not in _BOOKKEEPING}
        return {"model": model, **self._optimizer(groups), **rest}

    def _frozen(self, engine: dict[Any, Any]) -> dict[str, Stored]:
        shapes = engine.get("frozen_param_shapes") or {}
        ranks = [engine, *map(self._engine_state, range(1, self._world_size))] if shapes else []
        weights: dict[str, Stored] = {}
        for name, size in shapes.items():
            flats = [state["frozen_param_fragments"][name] for state in ranks]
            weights |= self._unflatten(0, {name: _shape(size)}, flats, "model.{}")
        return weights

    def _optimizer(self, groups: list[dict[str, Shape]]) -> dict[str, Any]:
        """In the form of torch's `get_state_dict`, with the parameters' names for keys."""
        key = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        packed = [state.get(key) for state in self._ranks]
        if not all(isinstance(one, dict) and "param_groups" in one for one in packed):
            return {}  # It was stripped, or is in the elastic form, which has no options.
        state: dict[str, dict[str, Any]] = {}
        for index, entries in packed[0]["state"].items():
            for kind, value in entries.items():
                template = f"optimizer.state.{{}}.{kind}"
                if isinstance(value, Dense) and kind != "step" and value.view.shape:
                    flats = [one["state"][index][kind] for one in packed]
                    found = self._unflatten(index, groups[index], flats, template)
                else:
                    found = {name: self._plain(value, template.format(name)) for name in groups[index]}
                for name, node in found.items():
                    state.setdefault(name, {})[kind] = node
        options = [
            self._plain(group, f"optimizer.param_groups.{at}")
            | {"params": [name for index in group["params"] for name in groups[index]]}
            for at, group in enumerate(packed[0]["param_groups"])
        ]
        return {"optimizer": {"state": state, "param_groups": options}}

    def _unflatten(
        self, index: int, shapes: dict[str, Shape], flats: list[Dense], template: str
    ) -> dict[str, Stored]:
        """The tensors of one group, from the flat tensor that each rank has of it."""
        if any(len(flat.view.shape) != 1 for flat in flats):
            raise UnsupportedError("its optimizer has state that is not cut as the weights are")
        lengths, counts = [flat.view.shape[0] for flat in flats], list(map(math.prod, shapes.values()))
        if self._is_stage_3:
            cuts = _cut_each(counts, lengths)
        else:
            paddings = self._ranks[0].get("param_alignment_paddings")
            cuts = _cut_all(counts, paddings[index] if paddings else [0] * len(counts), lengths)
        return {
            name: self._store(
                template.format(name),
                flats[0].view.dtype,
                shape,
                list(_pieces(shape, stretches, flats)),
                self._world_size,
            )
            for (name, shape), stretches in zip(shapes.items(), cuts, strict=True)
        }

    def _plain(self, node: Any, path: str) -> Any:
        if isinstance(node, Dense):
            if path.startswith("optimizer."):  # Each parameter counts its steps in a tensor of its own.
                self._first_names.pop((node.view.shape, node.piece()), None)
            return self._store_whole(path, node, self._world_size)
        pairs = [(key, self._plain(child, join(path, key))) for key, child in children(node)]
        return rebuild(node, pairs if isinstance(node, dict) else dict(pairs).values()) if pairs else node


def _shape(size: Any) -> Shape:
    return tuple(map(int, size.value if isinstance(size, TorchValue) else size))


def _is_placeholder(name: str, value: Any, engine: dict[Any, Any]) -> bool:
    """Stage 3 leaves an empty tensor in the place of each parameter."""
    return isinstance(value, Dense) and value.view.shape == (0,) and name not in engine["buffer_names"]


def _cut_each(counts: list[int], lengths: list[int]) -> list[list[Stretch]]:
    """Stage 3: every parameter is padded, and dealt out evenly."""
    cuts, start = [], 0
    for count in counts:
        share = -(-count // len(lengths))
        cuts.append([(rank, start, min(share, count - rank * share)) for rank in range(len(lengths))])
        start += share
    if set(lengths) != {start}:
        raise ValueError(f"a rank has {lengths[0]:,} elements of a group, but its shapes make {start:,}")
    return cuts


def _cut_all(counts: list[int], paddings: list[int], lengths: list[int]) -> list[list[Stretch]]:
    """Stages 1 and 2: the ranks' tensors, end to end, are the group. Its end is padded."""
    cuts, start, rank, passed = [], 0, 0, 0
    for count, padding in zip(counts, paddings, strict=True):
        stretches, stop = [], start + count
        while start < stop:
            while start >= passed + lengths[rank]:
                passed, rank = passed + lengths[rank], rank + 1
            taken = min(stop, passed + lengths[rank]) - start
            stretches.append((rank, start - passed, taken))
            start += taken
        cuts.append(stretches)
        start += padding
    if sum(lengths) - start >= 2 * len(lengths):
        raise ValueError(
            f"the ranks have {sum(lengths):,} elements of a group, but its shapes make {start:,}"
        )
    return cuts


def _pieces(shape: Shape, stretches: list[Stretch], flats: list[Dense]) -> Iterator[Piece]:
    """The boxes of a tensor whose elements, in row-major order, are these stretches."""
    done, strides = 0, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    for rank, start, count in stretches:
        flat, position = flats[rank], start
        (step,) = flat.view.strides
        boxes = boxes_of_range(shape, done, done + count) if shape else [((), ())] * (count > 0)
        for offsets, sizes in boxes:
            view = flat.view._replace(
                offset=flat.view.offset + position * step,
                shape=sizes,
                strides=tuple(s * step for s in strides),
            )
            yield Piece(offsets, sizes, rank, flat.file, view)
            position += math.prod(sizes)
        done += max(count, 0)

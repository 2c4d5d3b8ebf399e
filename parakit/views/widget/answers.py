"""What the front end draws, worked out from a survey and packed for the wire."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from parakit.geometry.box_array import BoxArray
from parakit.geometry.mesh import Mesh
from parakit.planning.save_plan import SavePlan
from parakit.planning.transfer import Transfer
from parakit.views import palette, text
from parakit.views.folding import Fold
from parakit.views.mesh_grid import mesh_grid
from parakit.views.scene import Scene, Side, name_layout, name_mesh, name_shape
from parakit.views.survey import LoadSurvey, Survey, main_mesh
from parakit.views.widget.code import code_of

PALETTE = {"ranks": palette.RANK_COLOURS, "many": palette.MANY_RANKS}

_TRAFFIC_BINS, _WORST = 32, 12
_FEW_RANKS, _FEW_SCENES = 64, 24


def pack(answer: Any) -> str:
    """Deflated JSON in base64. Arrays travel as differences, which regular layouts make almost free."""

    def differences(array: np.ndarray) -> dict[str, list[int]]:
        return {"$steps": np.diff(array, prepend=0).tolist()}

    encoded = json.dumps(answer, default=differences, separators=(",", ":")).encode()
    return base64.b64encode(zlib.compress(encoded, 3)).decode()


class Answers:
    """Each public method answers one request. A scene with over `most_pieces` leaves them to `pieces`."""

    def __init__(self, survey: Survey, *, most_pieces: int) -> None:
        self._survey, self._most_pieces = survey, most_pieces

    def overview(self) -> dict[str, Any]:
        survey = self._survey
        mesh = main_mesh(survey.plan.target.values()) if isinstance(survey, LoadSurvey) else None
        return {
            "kind": survey.kind,
            "title": survey.title,
            "meshes": survey.meshes,
            "facts": survey.facts,
            "palette": PALETTE,
            "targetMesh": name_mesh(mesh).replace(" × ", ", ") if mesh else "",
            "problems": [problem._asdict() for problem in survey.problems],
            "folds": list(map(self._fold, survey.folds)),
        }

    def scene(self, number: int) -> dict[str, Any]:
        scene = self._scene(number)
        count = len(scene.transfer.pieces) if scene.transfer else 0
        files: dict[str, int] = {}
        file_of = [files.setdefault(file, len(files)) for file in self._files(scene.stored_name)]
        everything = scene.transfer is not None and count <= self._most_pieces
        return {
            "facts": text.tensor_facts(scene, " · "),
            "sides": [_side(scene, side) for side in scene.sides],
            "files": list(files),
            "fileOf": np.array(file_of, dtype=np.int64),
            "isRead": scene.transfer is not None,
            "pieceCount": count,
            "pieces": _pieces(scene.transfer, np.arange(count)) if scene.transfer and everything else None,
        }

    def pieces(self, number: int, role: str, boxes: Sequence[int]) -> dict[str, Any] | None:
        transfer = self._scene(number).transfer
        if transfer is None:
            return None
        owners = transfer.chunk_of if role == "chunk" else transfer.shard_of
        return _pieces(transfer, np.flatnonzero(np.isin(owners, boxes)))

    def costs(self) -> dict[str, Any]:
        survey = self._survey
        return {
            "series": list(survey.bytes_by_rank.items()),
            "worst": [
                {"label": folded.label, "name": folded.names[0], "bytes": sizes}
                for folded, sizes in survey.worst(_WORST)
            ],
            "traffic": self.traffic()
            if isinstance(survey, LoadSurvey) and survey.plan.stored_names
            else None,
        }

    def traffic(self, *within: Sequence[int]) -> dict[str, Any]:
        assert isinstance(self._survey, LoadSurvey)
        window = (range(*within[0]), range(*within[1])) if within else None
        matrix, bins = self._survey.traffic(_TRAFFIC_BINS, window)
        return {"bytes": matrix.tolist(), "bins": [(ranks.start, ranks.stop, ranks.step) for ranks in bins]}

    def code(self) -> str:
        return code_of(self._survey)

    def at_first(self, tensor: str) -> dict[str, Any]:
        """The answers that go with the widget, by question. They need no kernel, which may be busy."""
        survey, numbers = self._survey, [self.scene_numbers[tensor]]
        answers: dict[str, Any] = {"overview": self.overview()}
        ranks = max(spec.layout.mesh.world_size for spec in survey.specs.values())
        if isinstance(survey, LoadSurvey):
            ranks = max(ranks, survey.plan.source_world_size)
        if ranks <= _FEW_RANKS:
            answers |= {"costs": self.costs(), "code": self.code()}
            numbers += [self.scene_numbers[folded.names[0]] for folded in survey.folds]
        return answers | {f"scene {n}": self.scene(n) for n in list(dict.fromkeys(numbers))[:_FEW_SCENES]}

    @cached_property
    def scene_numbers(self) -> dict[str, int]:
        """Tensors that look the same, down to their files, share a scene: that of the first of them."""
        survey, source = self._survey, self._survey.source
        # In parakit's own format, a chunk's file follows from its writer and its place among the chunks.
        own_files = isinstance(source, SavePlan) or getattr(source, "format", None) == "parakit"
        first: dict[Hashable, int] = {}
        numbers = {}
        for number, name in enumerate(survey.specs):
            stored_name = survey.stored_name(name)
            chunks = source.chunks(stored_name) if source and stored_name is not None else None
            files = () if own_files else tuple(self._files(stored_name))
            numbers[name] = first.setdefault((survey.likeness(name), chunks, files), number)
        return numbers

    def _scene(self, number: int) -> Scene:
        return self._survey.scene(list(self._survey.specs)[number])

    def _files(self, stored_name: str | None) -> list[str]:
        source = self._survey.source
        if source is None or stored_name is None:
            return []
        return [source.file_of(stored_name, chunk) for chunk in range(len(source.chunks(stored_name)))]

    def _fold(self, folded: Fold) -> dict[str, Any]:
        survey, first = self._survey, folded.names[0]
        spec = survey.specs[first]
        saved = survey.saved_spec(first) if isinstance(survey, LoadSurvey) else None
        wanted = not isinstance(survey, LoadSurvey) or first in survey.plan.target
        return {
            "path": folded.path,
            "names": folded.names,
            "scenes": [self.scene_numbers[name] for name in folded.names],
            "ties": [survey.ties[name] for name in folded.names if name in survey.ties],
            "shape": name_shape(spec.shape),
            "dtype": spec.dtype,
            "bytes": spec.nbytes,
            "savedLayout": name_layout(saved.layout) if saved else None,
            "layout": name_layout(spec.layout) if wanted else None,
        }


def _columns(array: np.ndarray) -> list[np.ndarray]:
    return list(array.T)


def _boxes(boxes: BoxArray) -> dict[str, Any]:
    return {"count": len(boxes), "offsets": _columns(boxes.offsets), "sizes": _columns(boxes.sizes)}


def _mesh(mesh: Mesh) -> dict[str, Any]:
    grid = mesh_grid(mesh)
    return {**vars(grid), "size": grid.size, "ranks": mesh.grid.ravel(), "axes": list(mesh.axes.items())}


def _side(scene: Scene, side: Side) -> dict[str, Any]:
    return {
        **_boxes(side.shards.boxes),
        "role": side.role,
        "title": side.title,
        "note": text.side_facts(side),
        "shape": side.spec.shape,
        "itemsize": side.spec.itemsize,
        "dims": scene.telling_dims(side.spec.shape),
        "marks": list(side.marks.values()),
        "partial": side.is_partial,
        "mesh": _mesh(side.spec.layout.mesh),
        "holders": side.shards.ranks,
        "firstHolder": np.append(side.shards.first_holders, len(side.shards.ranks)),
    }


def _pieces(transfer: Transfer, chosen: np.ndarray) -> dict[str, Any]:
    return {
        **_boxes(transfer.pieces.take(chosen)),
        "chunk": transfer.chunk_of[chosen],
        "shard": transfer.shard_of[chosen],
        "inChunk": _columns(transfer.in_chunk.offsets[chosen]),
        "inShard": _columns(transfer.in_shard.offsets[chosen]),
        "needed": transfer.bytes_needed[chosen],
        "read": transfer.bytes_read[chosen],
    }

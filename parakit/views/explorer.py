"""`explore`: the widget that browses a model, a checkpoint or a plan."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import traitlets

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.planning.targets import own_rank
from parakit.views import text
from parakit.views.search_explorer import SearchExplorer
from parakit.views.subjects import Subject, is_a, resolve
from parakit.views.survey import survey_of
from parakit.views.widget.answers import Answers, pack
from parakit.views.widget.entries import read_layout, read_mesh
from parakit.views.widget.live import Handlers, LiveView
from parakit.views.widget.selection import complete
from parakit.views.widget.stills import Bundle, Captions
from parakit.views.widget.what_if import WhatIf

if TYPE_CHECKING:
    import pandas as pd

    from parakit.sharding.search.result import SearchResult
    from parakit.sharding.sharding_plan import ShardingPlan

Scope = Literal["tensor", "layers", "all"]

_MOST_PIECES_SENT, _MOST_PIECES_IN_A_PAGE = 40_000, 1_000_000
_QUESTIONS = ("overview", "scene", "pieces", "costs", "traffic", "code")


class Explorer(LiveView):
    """The widget that `explore` returns. `plan` and `selection` can be read, set and `observe`d.

    `plan` is what is shown: the subject, and after an edit the load plan for the edited target.
    `selection` is a dict of `tensor`, `side` ("chunk" as saved, "shard" as held), `rank`, and `box`, the
    index of one of that side's boxes. Keys that are left out are filled in.

    >>> saved = {"w": pk.TensorSpec((120,), "float32", pk.Layout(pk.Mesh(dp=4), "dp"))}
    >>> explorer = pk.explore(saved)
    >>> explorer.set_mesh(pk.Mesh(dp=3))
    >>> [read.sizes for read in explorer.plan.reads(1)]
    [(20,), (20,)]
    >>> explorer.selection = {"tensor": "w", "rank": 1}
    >>> explorer.selection
    {'tensor': 'w', 'side': 'shard', 'rank': 1, 'box': None}
    >>> explorer.set_layout("w", "None")
    >>> explorer.to_frame()["bytes_needed"].tolist()
    [1440]
    >>> "target = pk.Layout(mesh)" in explorer.code
    True
    >>> explorer.reset()
    >>> explorer.plan == saved
    True
    """

    plan = traitlets.Any()
    selection = traitlets.Any().tag(sync=True)
    _app = traitlets.Unicode("tensors").tag(sync=True)
    _captions = Captions(
        "A still of the explorer. Run the cell to browse every tensor and to try other meshes.",
        'A still, since a rank has no browser. In a plain cell: pk.explore(cluster.specs("model"))',
    )

    def __init__(self, subject: Any, *, tensor: str | None = None, rank: int | None = None) -> None:
        self._what_if = WhatIf(resolve(subject))
        self._study(self._what_if.original)
        selection = complete(self._survey, {"tensor": tensor, "rank": rank})
        super().__init__(self._open(selection), plan=self._subject, selection=selection)
        self.observe(self._redraw, "plan")

    @property
    def code(self) -> str:
        """Python that builds what is on show: its `target`, and for a plan also `plan`."""
        return self._answers.code()

    def set_mesh(self, mesh: Mesh | str) -> None:
        """Plans a load on this mesh, which may be text such as "dp=4, tp=2".

        Each layout keeps the axes that the mesh has. One with no axis in common is split by rows.
        """
        self._apply(self._with_mesh(self._what_if, mesh))

    def set_layout(self, tensor: str, layout: Layout | str, *, scope: Scope = "tensor") -> None:
        """Plans a load with this layout, which may be text such as "(tp, dp), None".

        `scope` is this `"tensor"`, its like in all `"layers"`, or `"all"` tensors.
        """
        self._apply(self._with_layout(self._what_if, tensor, layout, scope))

    def reset(self) -> None:
        """Drops every edit."""
        self._apply(WhatIf(self._what_if.original))

    def to_frame(self) -> pd.DataFrame:
        """One row a tensor, with the bytes that it costs all ranks."""
        import pandas as pd

        survey = self._survey
        rows = [
            (spec.shape, spec.dtype, repr(spec.layout), *survey.bytes_of(name))
            for name, spec in survey.specs.items()
        ]
        columns = ["shape", "dtype", "layout", *(f"bytes_{what}" for what in survey.bytes_by_rank)]
        return pd.DataFrame(rows, pd.Index(list(survey.specs), name="name"), columns)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Writes one page that browses the plan with no kernel and no network, and returns its path."""
        answers = Answers(self._survey, most_pieces=_MOST_PIECES_IN_A_PAGE)
        packed = {question: pack(getattr(answers, question)()) for question in ("overview", "costs", "code")}
        packed |= {f"scene {n}": pack(answers.scene(n)) for n in sorted(set(answers.scene_numbers.values()))}
        title = f"{self._survey.title}: {' → '.join(self._survey.meshes)}"
        lacking = "This page does not hold that much detail. pk.explore in a notebook does."
        return self._write_page(path, title, packed, lacking)

    @traitlets.validate("plan")
    def _resolve_plan(self, proposal: Any) -> Subject:
        if proposal.value is not self._subject:
            before = self._subject
            self._study(resolve(proposal.value))
            self._what_if = WhatIf(self._subject)
            if self._subject == before:
                # traitlets reports no change, yet equal specs can differ in their order and their ties.
                self._redraw(None)
        return self._subject

    @traitlets.validate("selection")
    def _complete_selection(self, proposal: Any) -> dict[str, Any]:
        return complete(self._survey, proposal.value, self.selection and self.selection["tensor"])

    def _study(self, subject: Subject) -> None:
        survey = survey_of(subject)
        survey.find(None)
        self._subject, self._survey = subject, survey
        self._answers = Answers(survey, most_pieces=_MOST_PIECES_SENT)

    def _redraw(self, _change: Any) -> None:
        tensor, side, rank = (self.selection[key] for key in ("tensor", "side", "rank"))
        try:
            selection = complete(self._survey, {"tensor": tensor, "side": side, "rank": rank})
        except ShardingError:
            selection = complete(self._survey, {"tensor": tensor if tensor in self._survey.specs else None})
        # The picture goes first, so that a plan on the screen is one that a save would store.
        with self.hold_sync():
            self._opening = self._open(selection)
            self.selection = selection
            self._stills.refresh()

    def _open(self, selection: dict[str, Any]) -> dict[str, Any]:
        return self._opening_of(self._answers.at_first(selection["tensor"]), edited=self._what_if.is_edited)

    def _with_mesh(self, what_if: WhatIf, mesh: Mesh | str) -> WhatIf:
        return what_if.with_mesh(mesh if isinstance(mesh, Mesh) else read_mesh(mesh))

    def _with_layout(self, what_if: WhatIf, tensor: str, layout: Layout | str, scope: str) -> WhatIf:
        name, specs = self._survey.find(tensor), what_if.specs
        if not isinstance(layout, Layout):
            layout = read_layout(layout, what_if.mesh_for(name))
        if scope == "all":
            return what_if.with_layout(specs, layout)
        if scope not in ("tensor", "layers"):
            raise ShardingError(f"scope={scope!r} is unknown. Use 'tensor', 'layers' or 'all'.")
        if name not in specs:
            raise ShardingError(f"{name!r} is not in the target, so it has no layout to change.")
        if own_rank(name) is not None:
            raise ShardingError(f"{name!r} is a PerRank value, which stays whole on its own rank.")
        layout.check(specs[name].shape)
        return what_if.with_layout(what_if.layers_like(name) if scope == "layers" else [name], layout)

    def _apply(self, what_if: WhatIf) -> None:
        subject = what_if.plan() if what_if.is_edited else what_if.original
        self._study(subject)
        self._what_if = what_if
        self.plan = subject

    def _edit(self, entered: str, mesh: str | None, tensor: str, layout: str | None, scope: str) -> None:
        """Both fields at once, since a new layout may name an axis of a new mesh.

        Only the field that was `entered` can fail: a mistake that was left in the other is dropped.
        """

        def unless_entered(field: str) -> AbstractContextManager[None]:
            return nullcontext() if field == entered else suppress(ShardingError)

        what_if = self._what_if
        with unless_entered("mesh"):
            what_if = what_if if mesh is None else self._with_mesh(what_if, mesh)
        with unless_entered("layout"):
            if layout is not None:
                return self._apply(self._with_layout(what_if, tensor, layout, scope))
        return self._apply(what_if)

    def _questions(self) -> Handlers:
        return {name: getattr(self._answers, name) for name in _QUESTIONS}

    def _actions(self) -> Handlers:
        return {"edit": self._edit, "reset": self.reset}

    def _draw_still(self, caption: str) -> Bundle:
        from parakit.views.figures.pages import Focus, survey_page
        from parakit.views.figures.picture import bundle

        focus = Focus(rank=self.selection["rank"], role=self.selection["side"])
        return bundle(survey_page(self._survey, self.selection["tensor"], focus, still=caption))

    def __repr__(self) -> str:
        return text.printable(f"<Explorer: {text.headline(self._survey)}>")


@overload
def explore(subject: SearchResult, plan: ShardingPlan | None = None) -> SearchExplorer: ...  # type: ignore[overload-overlap]
@overload
def explore(
    subject: Any, plan: ShardingPlan | None = None, *, tensor: str | None = None, rank: int | None = None
) -> Explorer: ...
def explore(
    subject: Any, plan: ShardingPlan | None = None, *, tensor: str | None = None, rank: int | None = None
) -> Explorer | SearchExplorer:
    """A widget that browses a subject's tensors, their boxes and their costs. It reads only metadata.

    The subject is a load plan, a save plan, a checkpoint or its path, a mapping of specs, or a model with
    the `plan` that would shard it. For a model on the ranks, pass `cluster.specs("model")`. `tensor` and
    `rank` are what is selected at first.

    For the result of `search_plans` it returns a `SearchExplorer`, which compares the plans. `plan` is
    then the one that is selected at first.

    >>> saved = {"w": pk.TensorSpec((120,), "float32", pk.Layout(pk.Mesh(dp=4), "dp"))}
    >>> explorer = pk.explore(pk.plan_load(saved, pk.Layout(pk.Mesh(dp=3), "dp")))
    >>> explorer
    <Explorer: Load plan, dp=4 → dp=3: 1 tensor, 480 B needed, 720 B read, 240 B on the busiest rank>
    >>> explorer.to_html("plan.html").name
    'plan.html'
    """
    if is_a(subject, "SearchResult"):
        if tensor is not None or rank is not None:
            raise ShardingError("tensor= and rank= do not apply to a search. Its Layouts tab has both.")
        return SearchExplorer(subject, plan)
    return Explorer(resolve(subject, plan), tensor=tensor, rank=rank)

"""The widget that compares the plans of a search."""

from __future__ import annotations

import os
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import traitlets

from parakit.errors import ShardingError
from parakit.views import searches, text
from parakit.views.subjects import is_a
from parakit.views.widget.answers import pack
from parakit.views.widget.live import Handlers, LiveView
from parakit.views.widget.search_answers import DETAILS, SearchAnswers
from parakit.views.widget.stills import Bundle, Captions

if TYPE_CHECKING:
    import pandas as pd

    from parakit.sharding.search.result import Candidate, SearchResult
    from parakit.sharding.sharding_plan import ShardingPlan

_PLANS_IN_A_PAGE, _MOST_CODE_IN_A_PAGE = 5, 5000


class SearchExplorer(LiveView):
    """The widget that `explore` returns for the result of `search_plans`.

    `selection` is the place of the selected plan in `found.candidates`, and so its row of `to_frame()`. It
    can be read, set and `observe`d. Setting it to one of the search's plans selects that plan.

    >>> mlp = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    >>> rows, mean = torch.zeros(8, 64), lambda output, batch: output.mean()
    >>> found = pk.search_plans(mlp, rows, ranks=2, hardware="h100", loss_fn=mean)
    >>> explorer = pk.explore(found)
    >>> explorer.selection, explorer.plan == found.best
    (0, True)
    >>> "plan = pk.auto_plan(model, mesh" in explorer.code
    True
    """

    selection = traitlets.Any().tag(sync=True)
    _app = traitlets.Unicode("search").tag(sync=True)
    _captions = Captions(
        "A still of the explorer. Run the cell to click through the plans.",
        "A still, since a rank has no browser. A search needs no ranks, so run it in a plain cell.",
    )

    def __init__(
        self, found: SearchResult, plan: ShardingPlan | None = None, *, model_code: str | None = None
    ) -> None:
        if not found.candidates:
            raise ShardingError(
                f"There is nothing to draw: this search has no plans. {' '.join(found.advice)}"
            )
        self._found, self._answers = found, SearchAnswers(found, model_code)
        number = 0 if plan is None else searches.number_of(found, plan)
        answers = {"overview": self._answers.overview()}
        if searches.as_known(found, number).exact:
            answers |= self._details(number, ("memory", "timeline", "code"))
        super().__init__(self._opening_of(answers), selection=number)

    @property
    def candidate(self) -> Candidate:
        """The selected entry of `found.candidates`, with its figures, its `reason` and its `run`."""
        return self._found.candidates[self.selection]

    @property
    def plan(self) -> ShardingPlan | None:
        """The selected plan, or None if it was refused."""
        return self.candidate.plan

    @property
    def code(self) -> str:
        """Python that builds the selected plan from `model`."""
        return self._answers.code(self.selection)

    def to_frame(self) -> pd.DataFrame:
        """One row a plan, as the search gives it."""
        return self._found.to_frame()

    def to_html(self, path: str | os.PathLike[str], *, details: int = _PLANS_IN_A_PAGE) -> Path:
        """Writes one page that needs no kernel and no network, and returns its path.

        It lists and plots every plan, and has the curve and the timeline of each that was dry-run. The first
        `details` plans and the selected one have their layouts too, and are dry-run now if they were not.
        """
        if not isinstance(details, Integral) or details < 0:
            raise ShardingError(f"`details` is a number of plans, such as 20, not {details!r}.")
        packed = {}
        for number, candidate in enumerate(searches.all_as_known(self._found)):
            if number < details or number == self.selection:
                questions: tuple[str, ...] = DETAILS
            else:
                questions = ("memory", "timeline") * candidate.exact
                questions += ("code",) * (candidate.exact or number < _MOST_CODE_IN_A_PAGE)
            packed |= {key: pack(answer) for key, answer in self._details(number, questions).items()}
        packed["overview"] = pack(self._answers.overview())
        packed |= {f"scene {n}": pack(self._answers.scene(n)) for n in range(self._answers.scene_count)}
        lacking = (
            f"This page has all details of only the first {details:,} plans. Write it with a larger "
            "details= or --details, or use pk.explore in a notebook."
        )
        return self._write_page(
            path, f"{searches.TITLE} for {searches.name_machines(self._found)}", packed, lacking
        )

    def _details(self, number: int, questions: tuple[str, ...]) -> dict[str, Any]:
        answers = {}
        for question in questions * (self._found.candidates[number].verdict != "refused"):
            # A plan that the search passed over may yet be refused. It then has no details.
            with suppress(ShardingError):
                answers[f"{question} {number}"] = getattr(self._answers, question)(number)
        return answers

    @traitlets.validate("selection")
    def _check_selection(self, proposal: Any) -> int:
        value, count = proposal.value, len(self._found.candidates)
        if is_a(value, "ShardingPlan"):
            return searches.number_of(self._found, value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < count:
            raise ShardingError(
                f"A selection is one of the search's plans, or its number from 0 to {count - 1:,}, "
                f"not {value!r}."
            )
        return int(value)

    def _questions(self) -> Handlers:
        return {name: getattr(self._answers, name) for name in ("overview", "scene", *DETAILS)}

    def _state(self) -> tuple[int, str]:
        # The still gains a curve once the selected plan has had its dry run.
        return self._revision, repr((self.selection, searches.as_known(self._found, self.selection).exact))

    def _draw_still(self, caption: str) -> Bundle:
        from parakit.views.figures.picture import bundle
        from parakit.views.figures.search_page import search_page

        return bundle(search_page(self._found, self.selection, still=caption))

    def __repr__(self) -> str:
        facts = ", ".join(f"{value} {what}" for value, what in searches.facts_of(self._found))
        return text.printable(f"<SearchExplorer: {searches.name_machines(self._found)}: {facts}>")

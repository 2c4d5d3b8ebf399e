"""What the front end draws of a search. A plan's details are worked out when they are asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from parakit.errors import ShardingError
from parakit.geometry.spec import ModelSpecs, TensorSpec
from parakit.views import searches
from parakit.views.palette import MEMORY_COLOURS
from parakit.views.scene import name_mesh
from parakit.views.steps import Curve, curve_of, name_limit, name_positions, parts_of, timeline_of
from parakit.views.survey import ModelSurvey
from parakit.views.widget.answers import PALETTE, Answers

if TYPE_CHECKING:
    from parakit.sharding.search.result import Candidate, SearchResult
    from parakit.sharding.simulate.result import SimulatedRun

DETAILS = ("memory", "timeline", "layouts", "code")


class SearchAnswers:
    """Each public method answers one request. Plans go by their place in `found.candidates`."""

    def __init__(self, found: SearchResult, model_code: str | None = None) -> None:
        self._found, self._model_code = found, model_code
        # Plans share most of their specs, and so their scenes.
        self._scenes: dict[TensorSpec, int] = {}

    def overview(self) -> dict[str, Any]:
        found, candidates = self._found, searches.all_as_known(self._found)
        names = {mesh: name_mesh(mesh) for mesh in {each.mesh for each in candidates}}
        return {
            "title": searches.TITLE,
            "meshes": [searches.name_machines(found)],
            "facts": searches.facts_of(found),
            "palette": PALETTE,
            "advice": searches.advice_of(found),
            "tokens": found.tokens,
            **self._limit(),
            "columns": {
                "mesh": [names[each.mesh] for each in candidates],
                "options": [each.label for each in candidates],
                "verdict": [each.verdict for each in candidates],
                "reason": [each.reason for each in candidates],
                "peak": [None if each.peak_bytes is None else int(each.peak_bytes) for each in candidates],
                "seconds": [each.step_seconds and float(f"{each.step_seconds:.6g}") for each in candidates],
                "fits": [bool(each.fits) for each in candidates],
                "exact": [bool(each.exact) for each in candidates],
            },
        }

    def memory(self, number: int) -> dict[str, Any]:
        run = self._run(number)
        return {
            "kinds": list(MEMORY_COLOURS.items()),
            "curves": [_curve(curve_of(run, profile)) for profile in run.memory],
            "fullest": next(place for place, profile in enumerate(run.memory) if profile is run.fullest),
            "notes": run.assumptions,
            "figures": self._figures(number),
            **self._limit(),
        }

    def timeline(self, number: int) -> dict[str, Any]:
        run = self._run(number)
        time = run.timing
        timeline = timeline_of(time, name_positions(run))
        note = f"{time.tokens_per_second:,.0f} tokens a second, at {time.utilisation:.0%} of the peak FLOP/s."
        return {
            "figures": self._figures(number),
            "seconds": timeline.length,
            "parts": parts_of(time),
            "kinds": timeline.kinds,
            "lanes": [{"name": name, "spans": bars} for name, bars in timeline.lanes],
            "notes": [f"{note} These times come from a model of the hardware, not from a measurement."],
        }

    def layouts(self, number: int) -> dict[str, Any]:
        candidate = self._found.candidates[number]
        if candidate.plan is None:
            raise ShardingError(_why_not(candidate))
        survey = ModelSurvey(candidate.plan.specs(self._found.model))
        answers = Answers(survey, most_pieces=0)
        answers.scene_numbers = {
            name: self._scenes.setdefault(spec, len(self._scenes)) for name, spec in survey.specs.items()
        }
        return {"folds": answers.overview()["folds"], "first": survey.find(None)}

    def scene(self, number: int) -> dict[str, Any]:
        spec = list(self._scenes)[number]
        return Answers(ModelSurvey(ModelSpecs({"tensor": spec})), most_pieces=0).scene(0)

    def code(self, number: int) -> str:
        from parakit.views.widget.plan_code import GIVEN_MODEL, plan_code

        return plan_code(self._found, number, self._model_code or GIVEN_MODEL)

    @property
    def scene_count(self) -> int:
        """How many scenes the layouts so far have named."""
        return len(self._scenes)

    def _limit(self) -> dict[str, Any]:
        return {"limit": self._found.hardware.usable_memory, "limitName": name_limit(self._found.hardware)}

    def _figures(self, number: int) -> dict[str, Any]:
        known = searches.as_known(self._found, number)
        figures = {
            "peak": int(known.peak_bytes or 0),
            "seconds": known.step_seconds,
            "fits": bool(known.fits),
        }
        return {**figures, "verdict": known.verdict, "reason": known.reason}

    def _run(self, number: int) -> SimulatedRun:
        candidate = self._found.candidates[number]
        if candidate.run is None:
            raise ShardingError(_why_not(candidate))
        return candidate.run


def _why_not(candidate: Candidate) -> str:
    if candidate.verdict == "refused":
        return f"This plan cannot run. {candidate.reason}"
    return "The search passed this plan over, and it turns out that it cannot run. Run its code to see why."


def _curve(curve: Curve) -> dict[str, Any]:
    return {**vars(curve), "bytes": list(curve.bytes), "peakBytes": curve.peak_bytes}

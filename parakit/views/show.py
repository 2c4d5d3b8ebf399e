"""`show`: any parakit object as a figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from parakit.errors import ShardingError
from parakit.geometry.layout import Layout
from parakit.geometry.mesh import Mesh
from parakit.geometry.spec import TensorSpec
from parakit.planning.dry_run import DryRun
from parakit.views import text
from parakit.views.figures.check_page import check_page
from parakit.views.figures.dry_run_page import dry_run_page
from parakit.views.figures.experts_page import experts_page
from parakit.views.figures.pages import Focus, mesh_page, survey_page, tensor_page
from parakit.views.figures.picture import show_once
from parakit.views.figures.schedule_page import schedule_page
from parakit.views.figures.search_page import search_page
from parakit.views.figures.step_page import step_page
from parakit.views.figures.timeline_page import timeline_page
from parakit.views.scene import Scene, Side, name_shape
from parakit.views.searches import number_of
from parakit.views.subjects import is_a, resolve, single_spec
from parakit.views.survey import survey_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from parakit.sharding.sharding_plan import ShardingPlan


def show(
    subject: Any,
    plan: ShardingPlan | None = None,
    *,
    tensor: str | None = None,
    shape: Sequence[int] | None = None,
    dims: Sequence[int] | None = None,
    index: Mapping[int, int] | None = None,
    rank: int | None = None,
    layer: str | int | None = None,
    display: bool = True,
) -> Figure:
    """Draws a subject as a matplotlib Figure, whose `str` holds the same facts. It starts no collective.

    The subject is a Mesh, a Layout (of a tensor of `shape`), a TensorSpec, a DTensor, a mapping of specs,
    a model (with the `plan` that would shard it), a save plan, a checkpoint or its path, a load plan, a dry
    run, a search's result, an expert load, a check's report or a record of collectives. A notebook shows it
    at once, unless `display` is False.

    A plan with a pipeline gives its schedule, and with its model also its stages, unless a `tensor` is asked
    for. `layer` picks a layer of an expert load by its name or place; by default, the most uneven one.

    `tensor` picks one of many by its name, or by the end of it. Of an N-D tensor, the two `dims` are drawn,
    at `index` ({dim: place}) in the others. `rank` lights up one rank's part, and centres on it where the
    boxes are too many to draw all. Of a dry run with a batch, it picks whose memory is drawn.

    >>> figure = pk.show(pk.Layout(pk.Mesh(dp=4), "dp"), shape=(5, 2), display=False)
    >>> print(figure)
    Layout: of a tensor of 5 × 2
    Shards: 3 shards · dp on dp=4; uneven: 1 to 2 in dim 0; empty on rank 3
      rank 0: [0:2, 0:2]
      rank 1: [2:4, 0:2]
      rank 2: [4:5, 0:2]
    >>> figure.savefig("layout.pdf")
    """
    focus = Focus(dims, index, rank)
    given = {"plan": plan, "tensor": tensor, "shape": shape, "dims": dims, "index": index, "rank": rank}
    given["layer"] = layer

    def allow(*options: str) -> None:
        for option, value in given.items():
            if value is not None and option not in options:
                hint = " Give a Layout its shape as shape=." if isinstance(subject, Layout) else ""
                raise ShardingError(f"{option}= does not apply to a {type(subject).__name__}.{hint}")

    if isinstance(subject, Mesh):
        allow()
        figure = mesh_page(subject)
    elif is_a(subject, "CheckReport"):
        allow()
        figure = check_page(subject)
    elif is_a(subject, "SearchResult"):
        allow("plan")
        figure = search_page(subject, 0 if plan is None else number_of(subject, plan))
    elif is_a(subject, "SimulatedRun"):
        allow("rank")
        figure = step_page(subject, rank)
    elif is_a(subject, "ExpertLoad"):
        allow("layer")
        figure = experts_page(subject, layer)
    elif _has_pipeline(subject):
        allow()
        figure = schedule_page(subject)
    elif plan and _has_pipeline(plan) and is_a(subject, "Module") and (tensor, focus) == (None, Focus()):
        allow("plan")
        figure = schedule_page(plan, plan.resolve(subject).stages)
    elif isinstance(subject, DryRun):
        allow()
        figure = dry_run_page(subject)
    elif is_a(subject, "CollectiveRecord"):
        allow()
        figure = timeline_page(subject)
    elif isinstance(subject, Layout):
        allow("shape", "dims", "index", "rank")
        spec = single_spec(subject, shape)
        scene = Scene("Layout", (Side.held("Shards", spec),))
        figure = tensor_page(scene, f"of a tensor of {name_shape(spec.shape)}", focus)
    elif isinstance(subject, TensorSpec) or is_a(subject, "Tensor"):
        allow("dims", "index", "rank")
        scene = Scene("Tensor", (Side.held("Shards", single_spec(subject)),))
        figure = tensor_page(scene, text.tensor_facts(scene), focus)
    else:
        allow("plan", "tensor", "dims", "index", "rank")
        survey = survey_of(resolve(subject, plan))
        figure = survey_page(survey, survey.find(tensor), focus)
    if display:
        show_once(figure)
    return figure


def _has_pipeline(plan: Any) -> bool:
    return is_a(plan, "ShardingPlan") and plan.pipeline is not None

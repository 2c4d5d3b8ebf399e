"""What the commands print."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from parakit.cli.output import jsonable, print_line, print_table
from parakit.cli.targets import describe_layout
from parakit.geometry.text import format_bytes, format_count
from parakit.planning.load_plan import transfer_of

if TYPE_CHECKING:
    from parakit.checkpoint.formats.reader import Backend
    from parakit.checkpoint.tools.comparison import Diff
    from parakit.planning.load_plan import LoadPlan

_MOST_RANKS, _MOST_TENSORS, _WIDEST_VALUE = 16, 10, 70


def summary_of(checkpoint: Backend) -> dict[str, Any]:
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "world_size": checkpoint.world_size,
        "tensor_count": len(checkpoint.tensors) - len(checkpoint.ties),
        "bytes": checkpoint.nbytes,
    }


def contents_of(checkpoint: Backend) -> dict[str, Any]:
    tensors = {
        name: {
            "shape": spec.shape,
            "dtype": spec.dtype,
            "bytes": spec.nbytes,
            "chunks": len(checkpoint.chunks(name)),
            "layout": describe_layout(spec),
            "tied_to": checkpoint.ties.get(name),
        }
        for name, spec in checkpoint.tensors.items()
    }
    return {**summary_of(checkpoint), "tensors": tensors, "values": checkpoint.values}


def print_contents(checkpoint: Backend) -> None:
    contents = contents_of(checkpoint)
    print_line(f"{checkpoint.path} {checkpoint.headline()}")
    rows = [
        (
            name,
            row["shape"],
            row["dtype"],
            format_bytes(row["bytes"]),
            row["chunks"],
            f"tied to {row['tied_to']}" if row["tied_to"] else row["layout"],
        )
        for name, row in contents["tensors"].items()
    ]
    print_table(["tensor", "shape", "dtype", "size", "chunks", "layout"], rows, right=("size", "chunks"))
    texts = {name: str(jsonable(value)) for name, value in contents["values"].items()}
    print_table(["value", "content"], [(name, _cut(text)) for name, text in texts.items()])


def _cut(text: str) -> str:
    return text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 3]}..."


def costs_of(plan: LoadPlan) -> dict[str, Any]:
    """Reads, bytes needed and bytes read: in all, by rank and by tensor."""
    columns = ("reads", "bytes", "bytes_read")
    transfers = {name: transfer_of(plan, name) for name in plan.stored_names}
    tables = {
        transfer: np.stack(
            [
                transfer.sum_by_rank(cost, plan.world_size)
                for cost in (np.ones_like(transfer.chunk_of), transfer.bytes_needed, transfer.bytes_read)
            ],
            axis=1,
        )
        for transfer in set(transfers.values())
    }
    by_rank = np.zeros((plan.world_size, len(columns)), np.int64)
    for transfer, count in Counter(transfers.values()).items():
        by_rank += tables[transfer] * count

    def named(row: np.ndarray) -> dict[str, int]:
        return dict(zip(columns, row.tolist(), strict=True))

    return {
        "source_world_size": plan.source_world_size,
        "world_size": plan.world_size,
        **named(by_rank.sum(axis=0)),
        "ranks": [{"rank": rank, **named(row)} for rank, row in enumerate(by_rank)],
        "tensors": {
            name: {"layout": describe_layout(plan.target[name]), **named(tables[transfer].sum(axis=0))}
            for name, transfer in transfers.items()
        },
    }


def print_costs(plan: LoadPlan) -> None:
    costs = costs_of(plan)

    def cells(row: dict[str, Any]) -> tuple[str, ...]:
        return f"{row['reads']:,}", format_bytes(row["bytes"]), format_bytes(row["bytes_read"])

    reads, needed, read = cells(costs)
    print_line(
        f"{format_count(len(costs['tensors']), 'tensor')} from "
        f"{format_count(plan.source_world_size, 'rank')} to {plan.world_size:,}: {reads} reads, {needed} "
        f"needed, {read} read"
    )
    numbers = ("reads", "needed", "read")
    ranks, title = costs["ranks"], "rank"
    if len(ranks) > _MOST_RANKS:
        ranks, title = sorted(ranks, key=lambda row: -row["bytes_read"])[:_MOST_RANKS], "busiest ranks"
    print_table([title, *numbers], [(row["rank"], *cells(row)) for row in ranks], right=(title, *numbers))
    tensors = sorted(costs["tensors"].items(), key=lambda item: -item[1]["bytes_read"])
    title = "costliest tensors" if len(tensors) > _MOST_TENSORS else "tensor"
    rows = [(name, row["layout"], *cells(row)) for name, row in tensors[:_MOST_TENSORS]]
    print_table([title, "new layout", *numbers], rows, right=numbers)


def print_diff(result: Diff) -> None:
    print_line(result.summary)
    print_table(["name", "difference"], [(row.name, row.detail or row.kind) for row in result.differences])
    rows = [(row.name, row.checkpoint, f"{row.nan:,}", f"{row.inf:,}") for row in result.non_finite]
    print_table(["not finite", "in", "NaN", "infinite"], rows, right=("NaN", "infinite"))

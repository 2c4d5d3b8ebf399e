"""The commands and their options."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import parakit as pk
from parakit.checkpoint.formats.checkpoint import backend_of
from parakit.checkpoint.stores.storage import DamageError
from parakit.checkpoint.tree.renaming import renamer
from parakit.cli import reports
from parakit.cli.output import print_json, print_line
from parakit.cli.targets import Placement, pair_of
from parakit.errors import ShardingError
from parakit.planning.targets import laid_out, without_gaps

NEGATIVE = 1
"""The exit code of a command that worked, and whose answer is no."""

app = typer.Typer(
    help="Inspect, verify, plan, convert and compare checkpoints: parakit, DCP, safetensors, Hugging Face "
    "and torch.save. Find the plans under which a model fits.\n\nExit codes: 0 fine; 1 damaged, different "
    "or too large; 2 the command could not be carried out.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Checkpoint = Annotated[str, typer.Argument(help="A path or an fsspec URL.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Html = Annotated[str | None, typer.Option(metavar="FILE", help="Write the explorer as one offline page.")]
Bar = Annotated[
    bool | None, typer.Option("--progress/--no-progress", help="Default: a bar for long work, on a terminal.")
]
Only = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Keep only these names: a prefix or a * pattern.")
]
Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Leave out these names.")]
Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Replace a prefix of the (first) checkpoint's names."),
]
Dims = Annotated[
    str | None,
    typer.Option(
        metavar="DIMS",
        help="The axes that split each dim, as in 'None,tp' or '(tp,dp)'. Default: dim 0 over all axes.",
    ),
]
Place = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN=DIMS", help="Another layout for these names; the first match wins."),
]
Split = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN=DIM",
        help="For a folder of one torch.save file a rank: the dim along which these names join, or None, "
        "first or each. The first match wins.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print_line(f"parakit {pk.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def inspect(path: Checkpoint, split: Split = None, as_json: Json = False) -> None:
    """List a checkpoint's tensors and plain values."""
    checkpoint = backend_of(_open(path, split))
    if as_json:
        print_json(reports.contents_of(checkpoint))
    else:
        reports.print_contents(checkpoint)


@app.command()
def verify(path: Checkpoint, as_json: Json = False, progress: Bar = None) -> int:
    """Read every byte and check it. Exits with 1 if the checkpoint is damaged or unfinished."""
    report: dict[str, Any]
    try:
        result = pk.open_checkpoint(path).verify(progress=progress)
        report, lines = {"ok": True, "faults": [], **asdict(result)}, [f"OK: {repr(result)[1:-1]}."]
        report["bytes"] = report.pop("nbytes")
    except DamageError as error:
        lines = str(error).split("\n")
        report = {"ok": False, "faults": [line.strip() for line in lines[1:] or lines]}
    if as_json:
        print_json(report)
    else:
        for line in lines:
            print_line(line)
    return 0 if report["ok"] else NEGATIVE


@app.command()
def plan(
    path: Checkpoint,
    mesh: Annotated[str, typer.Option(metavar="AXES", help="The target mesh, as in dp=2,tp=4.")],
    layout: Dims = None,
    place: Place = None,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Show what each rank would read to load a checkpoint on a mesh. Nothing is loaded."""
    placement, checkpoint = Placement(mesh, layout, place or ()), pk.open_checkpoint(path)
    placement.fit(list(checkpoint.tensors), checkpoint.follows)
    specs = {
        name: laid_out(name, spec, placement.rule_for(checkpoint.ties.get(name, name)))
        for name, spec in checkpoint.tensors.items()
    }
    load_plan = pk.plan_load(checkpoint, without_gaps(specs, checkpoint.ties))
    if html:
        pk.explore(load_plan).to_html(html)
    if as_json:
        print_json({**reports.costs_of(load_plan), "html": html})
    else:
        reports.print_costs(load_plan)
        _announce(html)


@app.command()
def convert(
    source: Checkpoint,
    destination: Checkpoint,
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="parakit, dcp, huggingface, safetensors or torch. Default: by suffix.",
        ),
    ] = None,
    mesh: Annotated[
        str | None, typer.Option(metavar="AXES", help="Reshard for this mesh, as in dp=2,tp=4.")
    ] = None,
    layout: Dims = None,
    place: Place = None,
    only: Only = None,
    exclude: Exclude = None,
    rename: Rename = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Cast floating-point tensors, as to bfloat16.")
    ] = None,
    split: Split = None,
    config: Annotated[
        str | None, typer.Option(metavar="PATH", help="For huggingface: a config.json, or its folder.")
    ] = None,
    max_file_bytes: Annotated[
        int, typer.Option(min=1, help="For huggingface: the most in one file.")
    ] = 5_000_000_000,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint at the destination.")
    ] = False,
    fsync: Annotated[bool, typer.Option(help="Wait until the files are on disk.")] = True,
    as_json: Json = False,
    progress: Bar = None,
) -> None:
    """Write a checkpoint in another format, layout or dtype."""
    if mesh is None and (layout is not None or place):
        raise ShardingError("--layout and --place need a --mesh.")
    placement = None if mesh is None else Placement(mesh, layout, place or ())
    checkpoint, renamed = _open(source, split), _prefixes(rename)
    if placement:
        new_name = renamer(renamed)
        new = {name: new_name(name) or name for name in checkpoint.tensors}
        follows = {new[name]: new.get(parameter, parameter) for name, parameter in checkpoint.follows.items()}
        placement.fit(list(new.values()), follows)
    written = pk.convert(
        checkpoint,
        destination,
        format=format,  # type: ignore[arg-type]
        layout=placement,
        only=only or None,
        exclude=exclude,
        rename=renamed,
        dtype=dtype,
        config=config,
        max_file_bytes=max_file_bytes,
        overwrite=overwrite,
        fsync=fsync,
        progress=progress,
    )
    if as_json:
        print_json(reports.summary_of(backend_of(written)))
    else:
        print_line(f"Wrote {written.path} {backend_of(written).headline()}")


@app.command()
def diff(
    first: Checkpoint,
    second: Checkpoint,
    rtol: Annotated[float, typer.Option(help="The relative tolerance.")] = 0.0,
    atol: Annotated[float, typer.Option(help="The absolute tolerance.")] = 0.0,
    check_dtype: Annotated[bool, typer.Option(help="Count different dtypes as a difference.")] = True,
    only: Only = None,
    exclude: Exclude = None,
    rename: Rename = None,
    as_json: Json = False,
    progress: Bar = None,
) -> int:
    """Compare the values of two checkpoints. Exits with 1 if they differ."""
    result = pk.diff(
        first,
        second,
        rtol=rtol,
        atol=atol,
        check_dtype=check_dtype,
        only=only or None,
        exclude=exclude,
        rename=_prefixes(rename),
        progress=progress,
    )
    if as_json:
        print_json({"same": result.same, **asdict(result)})
    else:
        reports.print_diff(result)
    return 0 if result.same else NEGATIVE


@app.command()
def fit(
    config: Annotated[
        str, typer.Argument(help="A config.json, its folder, or a hub name.", show_default=False)
    ],
    ranks: Annotated[int, typer.Option(min=1, help="How many devices there are.")],
    batch_size: Annotated[int, typer.Option(min=1, help="The sequences of one step, over all ranks.")],
    length: Annotated[int, typer.Option(min=1, help="The tokens of one sequence.")],
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help="a100, h100 or h200. Default: this machine.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="FIELD=VALUE", help="Change a figure of the hardware, as memory=94GiB."
        ),
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="NAME", help="That of the weights and the optimizer's state.")
    ] = "float32",
    param_dtype: Annotated[
        str, typer.Option(metavar="NAME", help="The dtype to gather and compute in.")
    ] = "bfloat16",
    axes: Annotated[
        str | None,
        typer.Option(
            "--axes", metavar="AXES", help="Try only these, as in dp,tp=8. Default: rep,dp,tp,cp,ep,pp."
        ),
    ] = None,
    compiled: Annotated[bool, typer.Option("--compiled", help="Assume torch.compile.")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many plans the table lists.")] = 10,
    html: Html = None,
    details: Annotated[int, typer.Option(min=0, help="How many plans the page has all details of.")] = 5,
    as_json: Json = False,
    progress: Bar = None,
) -> int:
    """Rank the plans under which a language model's training step fits. Exits with 1 if none does."""
    from parakit.cli import configs, fitting

    if html and not Path(html).expanduser().parent.is_dir():
        raise ShardingError(f"Cannot write {html}, since its folder does not exist.")
    if html and Path(html).expanduser().is_dir():
        raise ShardingError(f"Cannot write {html}, since it is a folder. Name a file, such as plans.html.")
    roles = fitting.read_axes(axes)
    machines = fitting.read_hardware(hardware, changes or (), ranks)
    stored, computed = fitting.read_dtype(dtype, "--dtype"), fitting.read_dtype(param_dtype, "--param-dtype")
    model, model_code = configs.model_from(config, stored, length)
    options: dict[str, Any] = {} if computed == stored else {"param_dtype": computed}
    batch = configs.batch_of(batch_size, length)
    progress = sys.stderr.isatty() if progress is None else progress
    found = pk.search_plans(
        model, batch, ranks, machines, axes=roles, compiled=compiled, progress=progress, **options
    )
    if html:
        pk.SearchExplorer(found, model_code=model_code).to_html(html, details=details)
    report = fitting.report_of(found, model_code)
    if as_json:
        print_json({**report, "html": html})
    else:
        fitting.print_report(found, report, top)
        _announce(html)
    if not found.is_complete:
        raise typer.Abort
    return 0 if report["fits"] else NEGATIVE


def _announce(html: str | None) -> None:
    if html:
        print_line()
        print_line(f"Wrote the explorer to {html}.")


def _prefixes(rename: list[str] | None) -> dict[str, str] | None:
    return dict(pair_of(text, "--rename", "module.=model.") for text in rename) if rename else None


def _open(path: str, split: list[str] | None) -> "pk.Checkpoint":
    rules: dict[str, Any] = {}
    for pattern, rule in (pair_of(text, "--split", "'*.wq.weight=0'") for text in split or ()):
        is_dim = rule.removeprefix("-").isdecimal()
        rules.setdefault(pattern, int(rule) if is_dim else None if rule == "None" else rule)
    return pk.open_checkpoint(path, split_dims=rules or None)

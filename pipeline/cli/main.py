"""The `prestomap` command, and those of its subcommands that run a job."""

import io
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated

import typer

from prestomap import pipeline
from prestomap.pipeline.cli import analysis, change, labels
from prestomap.pipeline.cli.printing import EXIT_UNFINISHED, AsJson, JobFile, reporting, show
from prestomap.pipeline.errors import JobError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

# What a stage makes, with the latest stage first.
_MADE = {
    "report": "report.html",
    "map": "maps.zarr",
    "fit": "heads",
    "metatrain": "metatrain/meteor.safetensors",
    "pretrain": "pretrain/encoder.safetensors",
    "samples": "samples",
    "cube": "cube.zarr",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"prestomap {metadata.version('prestomap')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Wall-to-wall maps from Sentinel pixel timeseries, with Presto on Ray."""


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("prestomap-demo"), as_json: AsJson = False
) -> None:
    """Map a synthetic landscape from end to end, with no network or files."""
    with reporting(as_json):
        from prestomap.pipeline.benchmarks.demo.run import run_demo

        show(run_demo(folder), as_json)


@app.command()
def init(path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("job.yaml")) -> None:
    """Write a commented job file to start from."""
    with reporting():
        if path.is_dir():
            path /= "job.yaml"
        if path.exists():
            raise JobError(f"{path} exists already. Name another file: `prestomap init other.yaml`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((resources.files("prestomap.pipeline.job") / "template.yaml").read_bytes())
    print(f"Wrote {path}. Edit it, then check it with `prestomap plan {path}`.")


@app.command()
def doctor(job: JobFile, as_json: AsJson = False) -> None:
    """Try each source with one search and one block, then the output, the weights and Ray."""
    with reporting(as_json):
        checks = pipeline.doctor(job)
    healthy = all(check.ok for check in checks)
    show(
        {"ok": healthy, "checks": [asdict(check) for check in checks]} if as_json else "\n".join(map(str, checks)),
        as_json,
    )
    raise typer.Exit(0 if healthy else EXIT_UNFINISHED)


@app.command()
def plan(
    job: JobFile,
    price: Annotated[
        float | None, typer.Option(min=0, help="Of a core for an hour, in place of `compute.price`.")
    ] = None,
    search: Annotated[bool, typer.Option(help="Ask the providers. Without, assume their usual passes.")] = True,
    as_json: AsJson = False,
) -> None:
    """Check the job, search its sources and estimate its cost, without reading a scene."""
    with reporting(as_json):
        from prestomap.pipeline.operations.estimate_text import describe

        loaded = pipeline.load_job(job)
        compute = loaded.compute if price is None else loaded.compute.model_copy(update={"price": price})
        result = pipeline.plan(loaded.model_copy(update={"compute": compute}), search)
    show(result if as_json else describe(result.stages["plan"]), as_json)


def _show_result(result: "pipeline.Result", as_json: bool) -> None:
    last = next(stage for stage in _MADE if stage in result.stages)
    made = result.stages[last].get("store") if last == "map" else None
    headlines = result.stages.get("map", {}).get("headlines", {}).values()
    summary = "\n".join([*headlines, f"Done in {result.seconds:.0f} s: {made or f'{result.output}/{_MADE[last]}'}"])
    show(result if as_json else summary, as_json)


@app.command()
def run(
    job: JobFile,
    redo: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Do this stage again although it is current, and all after it.")
    ] = None,
    month: Annotated[str | None, typer.Option(help="With --redo cube, only this month, such as 2021-07.")] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every stored file, and make again what is lost.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run every stage that the job needs and that is not current."""
    with reporting(as_json):
        result = pipeline.run(job, redo, month, verify)
    _show_result(result, as_json)


def _stage(name: str) -> Callable[[Path, bool], None]:
    def command(job: JobFile, as_json: AsJson = False) -> None:
        with reporting(as_json):
            result = getattr(pipeline, name)(job)
        _show_result(result, as_json)

    return command


for _name, _help in {
    "cube": "Build the cube of monthly composites.",
    "samples": "Build a pre-training set, from the region or from scattered sites.",
    "pretrain": "Pre-train Presto on the job's samples.",
    "metatrain": "Meta-train METEOR on the cube's land cover, or on a folder of chips.",
    "fit": "Fit each map's head to its labels.",
    "map": "Make the maps, from the scenes that the last search found.",
    "report": "Bring the maps up to date, and write their report as one HTML file.",
}.items():
    app.command(_name, help=_help)(_stage(_name))


@app.command()
def submit(
    job: JobFile,
    address: Annotated[
        str, typer.Option(help="The cluster's dashboard, such as http://127.0.0.1:8265.", show_default=False)
    ],
    options: Annotated[
        list[str] | None, typer.Argument(help="The command's own options, after --.", show_default=False)
    ] = None,
    follow: Annotated[bool, typer.Option(help="Show the job's log until it ends. Ctrl-C leaves it running.")] = False,
    command: Annotated[str, typer.Option(help="A stage, or export or assess.")] = "run",
    env: Annotated[
        list[str] | None, typer.Option(help="The name of a variable to pass on. Repeat it for more.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Send the job and its local files to a Ray cluster."""
    with reporting(as_json):
        show(pipeline.submit(job, address, command, follow, env or (), options or ()), as_json)


@app.command()
def status(
    job: Annotated[str, typer.Argument(help="The job file, or its output.", show_default=False)],
    as_json: AsJson = False,
) -> None:
    """Show progress, failures and what is out of date. The exit code is 0 only if the job has nothing left to do."""
    with reporting(as_json):
        standing = pipeline.status(job)
    show(standing, as_json)
    raise typer.Exit(0 if standing.complete else EXIT_UNFINISHED)


app.add_typer(labels.app)
app.add_typer(analysis.app)
app.add_typer(change.app)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # How schedulers say Ctrl-C.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(app())

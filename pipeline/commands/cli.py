"""The command line. It parses, calls and prints."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated, Any

import typer

from prestomap import pipeline
from prestomap.pipeline.errors import BAD_INPUT, JobError, UnfinishedError
from prestomap.pipeline.progress import console

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else on standard output.")]

EXIT_UNFINISHED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130


class _Printer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            console.print(message)
        elif message not in self.warned:
            self.warned.add(message)
            console.print(f"warning: {message}", style="yellow")


@contextmanager
def _reporting(as_json: bool = False) -> Iterator[None]:
    """Show progress on standard error, and turn what the user can mend into a message and an exit code."""
    logger, printer = logging.getLogger("prestomap"), _Printer()
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    except (*BAD_INPUT, UnfinishedError, OSError, KeyboardInterrupt) as error:
        message, code = str(error), EXIT_BAD_INPUT if isinstance(error, BAD_INPUT) else EXIT_UNFINISHED
        if isinstance(error, KeyboardInterrupt):
            message, code = (
                "Interrupted. Finished tiles are saved, and running the job again carries on.",
                EXIT_INTERRUPTED,
            )
        elif isinstance(error, OSError):
            message = f"{error}. Mend that, and run the job again."
        console.print(f"error: {message}", style="red")
        if as_json:
            partial = getattr(error, "result", None)
            _print_json((asdict(partial) if partial else {}) | {"complete": False, "error": message})
        raise typer.Exit(code) from None
    finally:
        logger.removeHandler(printer)


def _print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, default=str))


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


def _stage(name: str, made: str) -> Callable[[Path, bool], None]:
    def command(job: JobFile, as_json: AsJson = False) -> None:
        with _reporting(as_json):
            result = getattr(pipeline, name)(job)
        if as_json:
            _print_json(asdict(result))
        else:
            what = made or ("maps.zarr" if "map" in result.stages else "cube.zarr")
            print(f"Done in {result.seconds:.0f} s: {result.output}/{what}")

    return command


for _name, _made, _help in (
    ("run", "", "Run every stage that the job needs and that is not done yet."),
    ("plan", "plan", "Check the job and search its sources, without reading a pixel."),
    ("cube", "", "Build the cube of monthly composites."),
    ("fit", "heads", "Fit each map's head to its labels."),
    ("map", "", "Make the maps, from the scenes that the last search found."),
):
    app.command(_name, help=_help)(_stage(_name, _made))


@app.command()
def doctor(job: JobFile, as_json: AsJson = False) -> None:
    """Try each source with one search and one block, then the output, the weights and Ray."""
    with _reporting(as_json):
        checks = pipeline.doctor(job)
    healthy = all(check.ok for check in checks)
    if as_json:
        _print_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    else:
        print(*checks, sep="\n")
    raise typer.Exit(0 if healthy else EXIT_UNFINISHED)


@app.command()
def init(path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("job.yaml")) -> None:
    """Write a commented job file to start from."""
    with _reporting():
        if (path := path / "job.yaml" if path.is_dir() else path).exists():
            raise JobError(f"{path} exists already. Name another file: `prestomap init other.yaml`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((resources.files("prestomap.pipeline.job") / "template.yaml").read_bytes())
    print(f"Wrote {path}. Edit it, then check it with `prestomap plan {path}`.")


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("prestomap-demo"), as_json: AsJson = False
) -> None:
    """Map a synthetic landscape from end to end, with no network or files."""
    with _reporting(as_json):
        from prestomap.pipeline.demo.run import run_demo

        report = run_demo(folder)
    _print_json(asdict(report)) if as_json else print(report)


def main() -> None:
    sys.exit(app())

"""The subcommand that holds a map against that of an earlier period."""

from typing import Annotated

import typer

from prestomap import pipeline
from prestomap.pipeline.cli.analysis import AsStored
from prestomap.pipeline.cli.printing import AsJson, JobFile, reporting, show

app = typer.Typer()


@app.command()
def change(
    job: JobFile,
    since: Annotated[
        str,
        typer.Option(
            metavar="PERIOD",
            help="Such as 2022-11_2023-10, its first month or its year. Or another job's file or output.",
            show_default=False,
        ),
    ],
    name: Annotated[str | None, typer.Option("--map", help="The map, if the job has several.")] = None,
    to: Annotated[str | None, typer.Option(help="A folder or URL. Else change/ in the job's output.")] = None,
    as_stored: AsStored = False,
    as_json: AsJson = False,
) -> None:
    """Map what has changed since an earlier period, and tell it from the two maps' errors."""
    with reporting(as_json):
        from prestomap.pipeline.results.change.text import describe

        result = pipeline.change(job, name, since=since, to=to, as_stored=as_stored)
        show(result if as_json else describe(result), as_json)

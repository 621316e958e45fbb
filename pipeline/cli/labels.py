"""The subcommands that judge parcels, labels and fits."""

from pathlib import Path
from typing import Annotated

import typer

from prestomap import pipeline
from prestomap.pipeline.cli.printing import AsJson, JobFile, reporting, show

app = typer.Typer()

MapName = Annotated[str | None, typer.Option("--map", help="The map, if the job has several.")]
Target = Annotated[Path, typer.Option(help="The file to write: .gpkg, .geojson, .parquet or .csv.", show_default=False)]


@app.command()
def parcels(
    job: JobFile,
    parcels: Annotated[Path, typer.Option(help="A file of polygons.", show_default=False)],
    to: Target,
    name: MapName = None,
    declared: Annotated[str | None, typer.Option(help="The column of declared classes, to check.")] = None,
    layer: Annotated[str | None, typer.Option(help="Of the parcels, if their file has several.")] = None,
    crs: Annotated[str | None, typer.Option(help="Of the parcels, if their file does not say.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of the parcels, such as gbk.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give each parcel a class, and flag those that do not look like what was declared."""
    with reporting(as_json):
        settings = {"layer": layer, "crs": crs, "encoding": encoding}
        result = pipeline.parcels(job, name, parcels=parcels, declared=declared, to=to, **settings)
    show(result.to_json() if as_json else result, as_json)


@app.command()
def review(job: JobFile, to: Target, name: MapName = None, as_json: AsJson = False) -> None:
    """List each label beside the prediction of a head that never saw it, with the most doubtful first."""
    with reporting(as_json):
        result = pipeline.review(job, name, to=to)
    show(result.to_json() if as_json else result, as_json)


@app.command()
def compare(
    job: JobFile,
    name: MapName = None,
    last: Annotated[int, typer.Option(min=1, max=50, help="How many of the latest fits.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Score a map's fits on the same folds, and say whether the latest is better."""
    with reporting(as_json):
        show(pipeline.compare(job, name, last=last), as_json)

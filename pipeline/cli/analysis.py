"""The subcommands that measure models and maps, and hand maps on."""

from pathlib import Path
from typing import Annotated

import typer

from prestomap import pipeline
from prestomap.pipeline.cli.printing import AsJson, JobFile, listed, reporting, show
from prestomap.pipeline.errors import JobError

app = typer.Typer()

AsStored = Annotated[bool, typer.Option("--as-stored", help="Take the maps as they are, even if they are out of date.")]


@app.command()
def evaluate(
    task: Annotated[
        str,
        typer.Argument(
            help="fuel-moisture, algae-blooms, corsica, east-africa, eurosat, cropharvest, treesatai, s2-agri100, "
            "eurosat-5shot, or few-shot for your own chips.",
            show_default=False,
        ),
    ],
    weights: Annotated[
        str, typer.Option(help="Presto's: `presto`, a file, or `random` for an untrained encoder.")
    ] = "presto",
    data: Annotated[
        Path | None, typer.Option(help="The folder of a task that you downloaded, or of your chips.")
    ] = None,
    methods: Annotated[str | None, typer.Option(help="Only these, with commas between.")] = None,
    months: Annotated[int | None, typer.Option(help="Keep only the first so many steps.")] = None,
    drop: Annotated[str | None, typer.Option(help="Sources to leave out: s1, s2, weather, dem, landcover.")] = None,
    meteor: Annotated[Path | None, typer.Option(help="Few-shot: METEOR's weights.")] = None,
    protonet: Annotated[Path | None, typer.Option(help="Few-shot: a prototypical network's weights.")] = None,
    shots: Annotated[str | None, typer.Option(help="Few-shot: examples of a class, such as 1,5,15. Else 5.")] = None,
    draws: Annotated[
        int | None, typer.Option(min=2, max=1000, help="Few-shot: 20, or fewer for a large network.")
    ] = None,
    classes: Annotated[str | None, typer.Option(help="Few-shot: only these classes.")] = None,
    bands: Annotated[str | None, typer.Option(help="Few-shot: the chips' bands in order, if they do not say.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score methods on a benchmark, beside the paper's figures."""
    with reporting(as_json):
        is_few_shot = task in ("eurosat-5shot", "few-shot")
        of_series = {"months": months, "drop": drop}
        of_chips = {
            "meteor": meteor,
            "protonet": protonet,
            "shots": shots,
            "draws": draws,
            "classes": classes,
            "bands": bands,
        }
        unused = [option for option, value in (of_series if is_few_shot else of_chips).items() if value]
        if unused:
            raise JobError(f"--{unused[0]} does not apply to {task}. Leave it out.")
        if not is_few_shot:
            return show(pipeline.evaluate(task, weights, data, listed(methods), months, listed(drop)), as_json)
        counts = listed(shots or "5")
        if not all(map(str.isdecimal, counts)):
            raise JobError(f"--shots is {shots}. Give numbers with commas between, such as 1,5,15.")
        result = pipeline.evaluate_few_shot(
            task,
            data,
            weights=weights,
            meteor=meteor,
            protonet=protonet,
            methods=listed(methods),
            shots=list(map(int, counts)),
            draws=draws,
            classes=listed(classes),
            bands=listed(bands),
        )
        return show(result, as_json)


@app.command()
def assess(
    job: JobFile,
    name: Annotated[str | None, typer.Option("--map", help="The map, if the job has several.")] = None,
    reference: Annotated[
        Path | None,
        typer.Option(help="A labelled sample, for estimates of accuracy and area; or other labels, for a test score."),
    ] = None,
    design: Annotated[
        str | None,
        typer.Option(
            help="How a reference was drawn elsewhere: `simple` (at random) or `stratified` (at random within this "
            "map's classes). `relabelled` is for a sample of another period that you have labelled again."
        ),
    ] = None,
    legend: Annotated[
        str | None,
        typer.Option(help="Whether a reference has the `map`'s classes or the `labels`' values, if unclear."),
    ] = None,
    zones: Annotated[Path | None, typer.Option(help="Polygons to sum the map by.")] = None,
    zone_column: Annotated[str | None, typer.Option(help="The column that names them.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Of the reference or the zones, such as gbk.")] = None,
    suggest: Annotated[int | None, typer.Option(min=1, max=2000, help="Suggest so many points to label next.")] = None,
    size: Annotated[int, typer.Option(min=2, max=20_000, help="Points in the sample.")] = 500,
    seed: Annotated[int, typer.Option(min=0, help="Of the sample.")] = 0,
    out: Annotated[
        str | None, typer.Option(help="The CSV to write, or its URL. Else it goes beside the job file.")
    ] = None,
    as_stored: AsStored = False,
    as_json: AsJson = False,
) -> None:
    """Draw a stratified random sample of a map to label; or do what one of the options asks."""
    with reporting(as_json):
        result = pipeline.assess(
            job,
            name,
            reference=reference,
            design=design,
            legend=legend,
            zones=zones,
            zone_column=zone_column,
            encoding=encoding,
            suggest=suggest,
            size=size,
            seed=seed,
            out=out,
            as_stored=as_stored,
        )
        from prestomap.pipeline.results.assessment.text import describe

        show(result if as_json else describe(result), as_json)


@app.command()
def export(
    job: JobFile,
    to: Annotated[str | None, typer.Option(help="A folder or URL. Else export/ in the job's output.")] = None,
    layers: Annotated[str | None, typer.Option(help="Only these layers, with commas between.")] = None,
    crs: Annotated[str | None, typer.Option(help="Merge all zones into this CRS, such as EPSG:4326.")] = None,
    as_stored: AsStored = False,
    as_json: AsJson = False,
) -> None:
    """Write the maps as cloud-optimised GeoTIFFs, with a STAC collection of them and their models."""
    with reporting(as_json):
        show(pipeline.export(job, to, listed(layers), crs, as_stored), as_json)


@app.command()
def bench(
    only: Annotated[
        str | None,
        typer.Option(
            help="Some of encoder, pretraining, loader, ingest, traffic, exact, fast, commands, meteor, "
            "feeding and gpu."
        ),
    ] = None,
    side: Annotated[
        int, typer.Option(min=64, max=4096, help="Pixels across the landscape. Fast mode's is twice that.")
    ] = 1024,
    weights: Annotated[str, typer.Option(help="`presto`, a file, or `random`.")] = "presto",
    folder: Annotated[Path | None, typer.Option(help="Keep the synthetic landscapes here, to use them again.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure speed against plain baselines on this machine. It takes about an hour on two cores."""
    with reporting(as_json):
        import yaml

        from prestomap.pipeline.benchmarks.speed.run import bench

        figures = bench(listed(only), side, weights, folder)
    show(figures if as_json else yaml.safe_dump(figures, sort_keys=False), as_json)

"""The subcommands that measure models and maps, and hand maps on."""

from pathlib import Path
from typing import Annotated

import typer

from prestomap import pipeline
from prestomap.pipeline.commands.printing import AsJson, listed, reporting, show

app = typer.Typer()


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
    as_json: AsJson = False,
) -> None:
    """Score methods on a benchmark, beside the paper's figures."""
    with reporting(as_json):
        show(pipeline.evaluate(task, weights, data, listed(methods), months, listed(drop)), as_json)


@app.command()
def bench(
    only: Annotated[
        str | None, typer.Option(help="Some of encoder, pretraining, ingest, exact, fast and meteor.")
    ] = None,
    side: Annotated[
        int, typer.Option(min=64, max=4096, help="Pixels across the landscape. Fast mode's is twice that.")
    ] = 1024,
    weights: Annotated[str, typer.Option(help="`presto`, a file, or `random`.")] = "presto",
    folder: Annotated[Path | None, typer.Option(help="Keep the synthetic landscapes here, to use them again.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure speed against plain baselines on this machine. It takes about a quarter of an hour on two cores."""
    with reporting(as_json):
        import yaml

        from prestomap.pipeline.bench.run import bench

        figures = bench(listed(only), side, weights, folder)
    show(figures if as_json else yaml.safe_dump(figures, sort_keys=False), as_json)

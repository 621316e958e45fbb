"""Gather what the report says, and write it."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata, resources
from itertools import islice
from typing import Any

import jinja2

from prestomap.pipeline import wording
from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.job.layer_names import COVERAGE
from prestomap.pipeline.results.assessment.census import census
from prestomap.pipeline.results.assessment.text import hectares_style, with_margin
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.results.reporting.headlines import Headline, headlines
from prestomap.pipeline.results.reporting.sections import map_section
from prestomap.pipeline.results.reporting.sources import reads_whole_series, source_rows, without_folders
from prestomap.pipeline.results.reporting.views import Canvas, views_of
from prestomap.pipeline.runtime.journal import past_runs
from prestomap.pipeline.storage import names

log = logging.getLogger(__name__)

_RUNS_READ = 100
_PACKAGE = "prestomap.pipeline.results.reporting"
_ASSETS = resources.files(_PACKAGE) / "assets"


def write_report(maps: PublishedMaps, findings: Mapping[str, Findings]) -> None:
    """As the latest, as the period's, and under the name of the maps' version."""
    run = maps.run
    map_headlines = headlines(maps)
    run.outcome("map").details["headlines"] = {name: str(headline) for name, headline in map_headlines.items()}
    template = _environment().get_template("report.html")
    page = template.render(**_contents(maps, findings, map_headlines)).encode()
    content = maps.store.manifest.attributes["content"]
    for name in (names.version_report(maps.period, content), names.period_report(maps.period), names.REPORT):
        run.output.write(name, page)
    log.info("report: %s", run.output.url(names.REPORT))
    run.result.stages["report"] = {"file": run.output.url(names.REPORT), "bytes": len(page)}


def _environment() -> jinja2.Environment:
    """It escapes every value, so that users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["as"] = format
    environment.filters["margin"] = lambda figure, style: with_margin(figure, style, "±")
    environment.filters["transposed"] = lambda rows: list(zip(*rows, strict=True))
    return environment


def _contents(
    maps: PublishedMaps, findings: Mapping[str, Findings], map_headlines: Mapping[str, Headline]
) -> dict[str, Any]:
    """The template's variables."""
    job = maps.job
    areas = census(maps)
    canvas = Canvas(maps)
    months = job.period.each_month
    sections = [map_section(name, maps, areas, map_headlines[name]) for name in maps.names]
    return {
        "asset": lambda name: _ASSETS.joinpath(*name.split("/")).read_text("utf-8"),
        "period": wording.period(months[0], len(months)),
        "months": [month.start.strftime("%b") for month in months],
        "place": _place(maps),
        "coverage": areas[COVERAGE],
        "region_hectares": maps.grid.hectares,
        "ha": hectares_style(areas[COVERAGE]["hectares"]),
        "canvas": {"frame": canvas.frame, "views": [asdict(view) for view in views_of(maps, canvas)]},
        "metres": canvas.metres,
        "resolution": maps.grid.metres,
        "maps": sections,
        "sources": source_rows(job, findings, [section.meteor for section in sections if section.meteor]),
        "satellites": [source.sensor for source in job.sources.active().values() if source.sensor.is_imagery],
        "reads_whole_series": reads_whole_series(job),
        "job": job,
        "encoder": maps.store.manifest.encoder,
        "timings": _timings(maps),
        "warnings": [without_folders(warning) for warning in maps.run.result.warnings],
        "version": metadata.version("prestomap"),
        "today": datetime.now(UTC).strftime("%d %B %Y").lstrip("0"),
    }


def _place(maps: PublishedMaps) -> str:
    middle = maps.grid.region.representative_point()
    return f"{abs(middle.y):.3f}° {'N' if middle.y >= 0 else 'S'}, {abs(middle.x):.3f}° {'E' if middle.x >= 0 else 'W'}"


def _timings(maps: PublishedMaps) -> dict[str, float]:
    """Seconds that each step worked, over all the runs for this period."""
    maps.run.save_journal()
    seconds: Counter[str] = Counter()
    for _, account in reversed(list(islice(past_runs(maps.output), _RUNS_READ))):
        if "_".join(account["stages"].get("plan", {}).get("period", ())) == maps.period:
            seconds.update({step: tally["seconds"] for step, tally in account["progress"].items() if tally["made"]})
    return dict(seconds)

"""Gather what the report says, and write it."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata, resources
from itertools import islice
from typing import Any

import jinja2
import numpy as np

from prestomap.pipeline import wording
from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.job.layer_names import COVERAGE
from prestomap.pipeline.results.assessment.census import census
from prestomap.pipeline.results.assessment.saved import latest_result
from prestomap.pipeline.results.assessment.text import hectares_style, with_margin
from prestomap.pipeline.results.colours import class_colours
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.results.reporting.headlines import Headline, gaps_of, headlines
from prestomap.pipeline.results.reporting.views import Canvas, explanation, views_of
from prestomap.pipeline.runtime.journal import past_runs
from prestomap.pipeline.storage import names
from prestomap.stac.settings import Source

log = logging.getLogger(__name__)

_RUNS_READ = 100
_ASSETS = resources.files("prestomap.pipeline.results.reporting") / "assets"


def write_report(maps: PublishedMaps, findings: Mapping[str, Findings]) -> None:
    """As the latest, as the period's, and under the name of the maps' version."""
    run = maps.run
    map_headlines = headlines(maps)
    run.outcome("map").details["headlines"] = {name: str(headline) for name, headline in map_headlines.items()}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"margin": lambda figure, style: with_margin(figure, style, "±"), "as": format}
    template = environment.from_string((_ASSETS / "report.html").read_text("utf-8"))
    page = template.render(**_contents(maps, findings, map_headlines)).encode()
    content = maps.store.manifest.attributes["content"]
    for name in (names.version_report(maps.period, content), names.period_report(maps.period), names.REPORT):
        run.output.write(name, page)
    log.info("report: %s", run.output.url(names.REPORT))
    run.result.stages["report"] = {"file": run.output.url(names.REPORT), "bytes": len(page)}


def _contents(
    maps: PublishedMaps, findings: Mapping[str, Findings], map_headlines: Mapping[str, Headline]
) -> dict[str, Any]:
    """The template's variables."""
    job = maps.job
    areas = census(maps)
    canvas = Canvas(maps)
    months = job.period.each_month
    layers = [maps.layer(name) for name in maps.names]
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
        "maps": [_section(name, maps, areas, map_headlines[name]) for name in maps.names],
        "fast": {layer.product: layer.attributes["audit"] for layer in layers if "audit" in layer.attributes},
        "sources": [_source(source, findings[name]) for name, source in job.sources.active().items()],
        "job": job,
        "encoder": maps.store.manifest.encoder,
        "timings": _timings(maps),
        "warnings": [_without_folders(warning) for warning in maps.run.result.warnings],
        "version": metadata.version("prestomap"),
        "today": datetime.now(UTC).strftime("%d %B %Y").lstrip("0"),
    }


def _source(source: Source, findings: Findings) -> dict[str, Any]:
    sensor = source.sensor
    return findings.model_dump() | {
        "name": sensor.title[0].upper() + sensor.title[1:],
        "credit": sensor.credit,
        "origin": _without_folders(findings.origin),
        "lacks": findings.lacks,
        "unit": "month" if sensor.has_own_grid else "scene",
    }


def _without_folders(text: str) -> str:
    """A report is handed on, and the layout of its maker's disk is nobody's business."""
    return " ".join(word.rpartition("/")[2] if word.startswith("/") else word for word in text.split(" "))


def _place(maps: PublishedMaps) -> str:
    middle = maps.grid.region.representative_point()
    return f"{abs(middle.y):.3f}° {'N' if middle.y >= 0 else 'S'}, {abs(middle.x):.3f}° {'E' if middle.x >= 0 else 'W'}"


def _section(name: str, maps: PublishedMaps, areas: dict[str, Any], headline: Headline) -> dict[str, Any]:
    card = maps.card(name)
    pictures = maps.places(name)
    classes = list(areas[name].get("classes", ()))
    ndvi = card.labels.ndvi if card.labels else {}
    applicable = maps.store.layer(name, "applicable")
    explained = []
    for index, label in enumerate(card.classes):
        if f"occlusion{index}" in pictures:
            falls = pictures[f"occlusion{index}"]
            explained.append((label, *explanation(pictures[f"chip{index}"], falls), float(falls.max())))
    return {
        "name": name,
        "card": card,
        "area": areas[name],
        "applicable": areas[applicable.name] if applicable else None,
        "colours": dict(zip(classes, class_colours(classes), strict=True)),
        "headline": headline,
        "assessment": latest_result(maps, name, "estimate"),
        "test": latest_result(maps, name, "test"),
        "labels": wording.label_periods(card.labels.starts, card.inputs.months) if card.labels and card.inputs else "",
        "gaps": gaps_of(name, card, maps),
        "profiles": {label: _profile(ndvi[label]) for label in classes if label in ndvi},
        "explained": explained,
        "smooth": maps.store.manifest.entries[name].smoothing,
    }


def _profile(quartiles: Sequence[Sequence[float | None]]) -> dict[str, Any]:
    """SVG points in a box of 200 by 100, for NDVI from -0.2 to 1. Months without a clear image are left out."""
    heights = 100 * (1 - np.array(quartiles, float).clip(-0.2, 1)) / 1.2
    across = (np.arange(heights.shape[1]) + 0.5) * 200 / heights.shape[1]
    low, middle, high = [
        [(round(x, 1), round(y, 1)) for x, y in zip(across.tolist(), row, strict=True) if not math.isnan(y)]
        for row in heights.tolist()
    ]
    return {"band": low + high[::-1], "line": middle}


def _timings(maps: PublishedMaps) -> dict[str, float]:
    """Seconds that each step worked, over all the runs for this period."""
    maps.run.save_journal()
    seconds: Counter[str] = Counter()
    for _, account in reversed(list(islice(past_runs(maps.output), _RUNS_READ))):
        if "_".join(account["stages"].get("plan", {}).get("period", ())) == maps.period:
            seconds.update({step: tally["seconds"] for step, tally in account["progress"].items() if tally["made"]})
    return dict(seconds)

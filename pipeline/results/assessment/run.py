"""`assess`: draw a sample, estimate from its labels, score held-out labels, sum by polygons, or suggest points."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import geopandas as gpd
import numpy as np
import pandas as pd
from pydantic import ValidationError

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.fields import VectorFile, lower
from prestomap.pipeline.job.schema import check_output_url
from prestomap.pipeline.labels import tables
from prestomap.pipeline.labels.region import polygons_of
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import read_features
from prestomap.pipeline.results import user_files
from prestomap.pipeline.results.assessment import census, estimators, points, saved
from prestomap.pipeline.results.assessment.design import POINT, SAMPLE, STRATUM, WEIGHT, Design, Point, Stratum
from prestomap.pipeline.results.assessment.estimates import Stated, estimates
from prestomap.pipeline.results.assessment.held_out import held_out_score
from prestomap.pipeline.results.assessment.legend import Written
from prestomap.pipeline.results.assessment.reference import DOUBT, read_reference
from prestomap.pipeline.results.assessment.subject import Subject
from prestomap.pipeline.results.assessment.suggestions import suggestions
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.storage.output import Output


@dataclass(frozen=True)
class Request:
    """The options of `assess`."""

    reference: str | Path | None
    design: str | None
    legend: str | None
    zones: str | Path | None
    zone_column: str | None
    encoding: str | None
    suggest: int | None
    size: int
    seed: int
    out: str | Path | None

    def __post_init__(self) -> None:
        modes = [mode for mode in (self.reference, self.zones, self.suggest) if mode is not None]
        if len(modes) > 1 or (self.zone_column and not self.zones):
            raise JobError("Give at most one of --reference, --zones and --suggest. --zone-column goes with --zones.")
        suffixes = (".csv",) if self.zones else (".csv", ".gpkg")
        if self.out and (self.reference or Path(self.out).suffix.lower() not in suffixes):
            raise JobError(
                f"--out is {self.out}. It names a .csv file of points or sums, or a .gpkg of points; for estimates, "
                "use --json."
            )
        try:
            check_output_url(str(self.out))
        except ValueError as error:
            raise JobError(f"--out: {error}.") from None
        if self.encoding and not (self.reference or self.zones):
            raise JobError("--encoding goes with --reference or --zones. Leave it out.")
        for option, value, choices in (
            ("design", self.design, get_args(Stated)),
            ("legend", self.legend, get_args(Written)),
        ):
            if value and (not self.reference or lower(value) not in choices):
                raise JobError(f"--{option} is {value}. It goes with --reference, and is one of {', '.join(choices)}.")

    @property
    def file_settings(self) -> VectorFile:
        """Of the reference or the zones."""
        try:
            return VectorFile(encoding=self.encoding)
        except ValidationError:
            raise JobError(f"--encoding is {self.encoding}. Give one such as utf-8, windows-1251 or gbk.") from None


def assess_map(maps: PublishedMaps, name: str, request: Request) -> dict[str, Any]:
    def path_of(kind: str) -> str:
        return str(request.out or maps.job.locate(f"{name}-{kind}.csv"))

    subject = Subject(maps, maps.layer(name))
    if request.reference:
        result = _against(
            subject, Path(request.reference), request.file_settings, lower(request.design), lower(request.legend)
        )
    elif request.zones:
        result = _by_zone(subject, Path(request.zones), request.file_settings, request.zone_column, path_of("zones"))
    elif request.suggest:
        result = _suggested(subject, request.suggest, path_of("suggestions"))
    else:
        result = _draw(subject, request.size, request.seed, path_of("sample"))
    return {"map": name, "period": maps.period} | result


def _draw(subject: Subject, size: int, seed: int, path: str) -> dict[str, Any]:
    """The file does not show the map's answer, which would sway whoever labels it: strata have shuffled numbers."""
    subject.check_one_value_a_pixel()
    maps = subject.maps
    summary = subject.summary
    names = subject.layer.class_names or {0: "all"}
    sizes = list(summary.get("classes", {"all": summary}).values())
    counts = estimators.allocate(size, np.array([stratum["pixels"] for stratum in sizes]))
    drawn = points.stratified_sample(maps, subject.layer, dict(zip(names, counts.tolist(), strict=True)), seed)

    order = np.random.default_rng(seed).permutation(len(names)).tolist()
    codes = [list(names)[index] for index in order]
    design = Design(
        period=maps.period,
        legend=subject.legend,
        strata=tuple(
            Stratum(name=names[code], hectares=sizes[index]["hectares"], pixels=sizes[index]["pixels"])
            for code, index in zip(codes, order, strict=True)
        ),
        points=tuple(Point(lon=row.lon, lat=row.lat, stratum=codes.index(row.stratum)) for row in drawn.itertuples()),
    )
    table = design.table().reset_index()
    kept = {STRATUM: table[STRATUM] + 1, WEIGHT: table[WEIGHT].map("{:.8g}".format), SAMPLE: design.name}
    # The map's own column keeps its name, as the output has the design too.
    kept = {key: column for key, column in kept.items() if key != tables.plain(subject.column)}
    design.save(maps.output)
    files = _write_points(table[[POINT, "lon", "lat"]].assign(**{subject.column: ""}, **kept), path, maps.output)
    return {
        "sample": path,
        "files": files,
        "column": subject.column,
        "points": len(table),
        "classes": subject.legend.classes,
        "strata": {name: int((drawn["stratum"] == code).sum()) for code, name in names.items()},
    }


def _against(
    subject: Subject, path: Path, settings: VectorFile, stated: Stated | None, written: Written | None
) -> dict[str, Any]:
    subject.check_one_value_a_pixel()
    reference = read_reference(path, settings.encoding, subject, written)
    kind: saved.Kind = "estimate" if reference.design or stated else "test"
    if kind == "estimate":
        figures = estimates(reference, subject, stated)
    else:
        figures = held_out_score(reference, subject.legend.classes)
        figures["training_known"] = bool(len(subject.training_pixels))
    result = {"kind": kind, "reference": path.name} | figures
    subject.maps.check_unchanged()
    saved.save_result(subject.maps, subject.name, kind, result)
    return result


def _suggested(subject: Subject, count: int, path: str) -> dict[str, Any]:
    suggested = suggestions(subject.maps, subject.layer, subject.training_pixels, count)
    table = pd.DataFrame({POINT: np.arange(len(suggested)) + 1, "lon": suggested["lon"], "lat": suggested["lat"]})
    table = table.assign(**{subject.column: "", DOUBT: suggested["doubt"].astype(float).round(3)})
    if not subject.layer.extra_dim:
        names = subject.layer.class_names
        predicted = suggested["value"].map(names) if names else suggested["value"].astype(float)
        table[user_files.free_name("predicted", table.columns)] = predicted
    files = _write_points(table, path, subject.maps.output)
    return {"suggestions": path, "files": files, "column": subject.column, "points": len(table)}


def _write_points(table: pd.DataFrame, path: str, output: Output) -> list[str]:
    """As CSV and as GeoPackage, under one name."""
    stem, _, suffix = path.rpartition(".")
    as_csv = path if suffix.lower() == "csv" else f"{stem}.csv"
    as_package = path if suffix.lower() == "gpkg" else f"{stem}.gpkg"
    user_files.check_writable(as_package, output, "--out")
    user_files.write_table(table, as_csv, output)
    places = gpd.points_from_xy(table["lon"], table["lat"], crs=4326)
    user_files.write_features(gpd.GeoDataFrame(table, geometry=places), as_package, output, "--out")
    return [as_csv, as_package]


def _by_zone(subject: Subject, zones: Path, settings: VectorFile, column: str | None, path: str) -> dict[str, Any]:
    features = read_features(zones, settings)
    column = column and find_column(features, column, zones)
    keys = features[column].astype(object).fillna("").map(str) if column else features.index.map(str)
    polygons = {str(key): polygons_of(shapes) for key, shapes in features.geometry.groupby(keys, sort=False)}
    sums = census.by_polygon(subject.maps, subject.layer, polygons)
    if not any(zone["pixels"] for zone in sums.values()):
        raise JobError(f"No polygon of {zones} holds a mapped pixel. Name a file of polygons that overlap the region.")
    rows = [
        {column or "feature": key, "mapped (ha)": round(zone["hectares"], 4)}
        | {f"{name} (ha)": round(size["hectares"], 4) for name, size in zone.get("classes", {}).items()}
        | {figure: zone[figure] for figure in ("mean", "deviation") if figure in zone}
        for key, zone in sums.items()
    ]
    user_files.write_table(pd.DataFrame(rows), path, subject.maps.output, replaceable=True)
    return {"table": path, "zones": sums}

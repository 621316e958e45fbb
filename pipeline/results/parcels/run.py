"""The user's parcels, each with its class, and with whether that disputes its declaration."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from prestomap.pipeline import wording
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import PIXEL
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.labels.blanks import are_blank
from prestomap.pipeline.labels.pixels import pixel_centres
from prestomap.pipeline.labels.placing import bounds_text
from prestomap.pipeline.labels.region import on_the_globe
from prestomap.pipeline.labels.spelling import tidy
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import read_as_stored, to_degrees
from prestomap.pipeline.methods.pixel.doubts import judged
from prestomap.pipeline.results import user_files
from prestomap.pipeline.results.assessment.subject import Subject
from prestomap.pipeline.results.parcels.sums import sum_parcels
from prestomap.pipeline.storage.fits import FitFiles
from prestomap.pipeline.storage.products import thresholds_of
from prestomap.stac import footprint

log = logging.getLogger(__name__)

MOST_PARCELS = 20_000_000
_FEWEST_PIXELS = 4

JUDGED = "ok"
_NO_POLYGON = "no polygon"
_OUTSIDE = "outside"
_MOSTLY_OUTSIDE = "mostly outside"
_TOO_SMALL = "too small"
_CLOUDY = "cloudy"
_TAUGHT = "taught the model"
_UNDECLARED = "not declared"
_IGNORED = "ignored class"
_UNKNOWN = "unknown class"
_ALONE = "class has no other example"


class Request(NamedTuple):
    parcels: Path
    settings: VectorFile
    declared: str | None
    to: Path | None


@dataclass(frozen=True)
class Parcels:
    """`table` has the file's rows. `held_out` counts those that were judged by a head that never saw them."""

    map: str
    period: str
    file: str | None
    parcels: int
    statuses: dict[str, int]
    classes: dict[str, int]
    mismatches: int | None
    held_out: int
    caution: str | None
    table: gpd.GeoDataFrame = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "table"}

    def __str__(self) -> str:
        lines = [f"{self.map} in {self.parcels:,} parcels"]
        lines += [f"  {name}: {count:,}" for name, count in self.classes.items()]
        not_judged = [f"{count:,} {status}" for status, count in self.statuses.items() if status != JUDGED]
        if not_judged:
            lines.append(f"Not judged: {', '.join(not_judged)}.")
        if self.held_out:
            lines.append(f"{self.held_out:,} taught the head, and were judged by heads that never saw them.")
        if self.mismatches is not None:
            lines.append(f"{self.mismatches:,} do not look like what was declared. They come first.")
            lines += [self.caution] if self.caution else []
        return "\n".join([*lines, f"Wrote {self.file}."] if self.file else lines)


def class_of_parcels(subject: Subject, request: Request, cube_of_job: Callable[[], Cube]) -> Parcels:
    maps = subject.maps
    _check(subject, request)
    features = read_as_stored(request.parcels, request.settings, with_identifiers=True)
    shapes = _polygons(features, request.parcels)
    declared = _declared(features, request, subject)
    probability = maps.store.layer(subject.name, "probability")

    has_taught = _hold_a_label(shapes, subject)
    can_be_refitted = (
        FitFiles(subject.name, maps.period, maps.card(subject.name).fingerprint).read(maps.output) is not None
    )
    counts, sums, sample = sum_parcels(maps, probability or subject.layer, shapes, has_taught & can_be_refitted)
    status = _status_by_pixels(counts, shapes, subject, request.parcels)
    outputs = sums / counts["weight"].replace(0, np.nan).to_numpy(np.float32)[:, None]
    is_held_out = np.zeros(len(shapes), bool)
    has_learnt = np.ones(outputs.shape, bool)
    if len(sample):
        from prestomap.pipeline.results.parcels.unseen import judge_unseen

        unseen = judge_unseen(maps, subject.name, cube_of_job(), shapes, sample)
        outputs[unseen.outputs.index] = unseen.outputs
        has_learnt[unseen.outputs.index] = unseen.has_learnt
        is_held_out[unseen.outputs.index] = True
    status[(status == JUDGED) & has_taught & ~is_held_out] = _TAUGHT

    if probability:
        thresholds = thresholds_of(subject.layer, probability)
        ours = _classes(outputs, thresholds, subject.legend.classes, declared, has_learnt, status)
    else:
        ours = pd.DataFrame({"value": outputs[:, 0].astype(float), "status": status})
    caution = _caution(subject)
    held_out = pd.Series(pd.NA if caution else is_held_out, ours.index, "boolean")
    ours = ours.assign(**counts[["pixels", "inner_pixels"]].astype(int), held_out=held_out, row=features.index)
    table = user_files.with_columns(features, ours.set_axis(features.index))
    if declared is not None:
        table = table.sort_values(["mismatch", "doubt"], ascending=False, kind="stable")
    if request.to:
        user_files.write_features(table, request.to, maps.output, "--to")
    return Parcels(
        map=subject.name,
        period=maps.period,
        file=str(request.to) if request.to else None,
        parcels=len(table),
        statuses=_counted(ours["status"]),
        classes=_counted(ours["class"]) if probability else {},
        mismatches=None if declared is None else int(ours["mismatch"].sum()),
        held_out=int(is_held_out.sum()),
        caution=caution,
        table=table,
    )


def _counted(values: pd.Series) -> dict[str, int]:
    return {str(value): int(count) for value, count in values.value_counts().items()}


def _check(subject: Subject, request: Request) -> None:
    if subject.layer.extra_dim:
        raise JobError(f"{subject.name} has several classes a pixel. Sum it by parcel with `assess --zones`.")
    if request.declared and not subject.legend.classes:
        raise JobError(f"{subject.name} has values, and --declared names a column of classes. Leave it out.")
    if request.to:
        user_files.check_writable(request.to, subject.maps.output, "--to")


def _caution(subject: Subject) -> str | None:
    if len(subject.training_pixels):
        return None
    return f"The labels of {subject.name} are not known. If these parcels taught it, it confirms false ones too."


def _polygons(features: gpd.GeoDataFrame, path: Path) -> gpd.GeoSeries:
    """Valid, in longitude and latitude, and numbered from 0. None for a row that has no polygon."""
    if len(features) > MOST_PARCELS:
        raise JobError(f"{path} has {len(features):,} parcels, and the limit is {MOST_PARCELS:,}. Split it.")
    in_degrees = to_degrees(features[["geometry"]], path)
    if in_degrees.attrs["mended"]:
        log.warning("%s: invalid polygons, mended for reading: %d.", path.name, in_degrees.attrs["mended"])
    shapes = np.array(in_degrees.geometry.to_numpy(), object)
    for position in np.flatnonzero(shapely.get_type_id(shapes) == shapely.GeometryType.GEOMETRYCOLLECTION):
        shapes[position] = footprint.polygonal(shapes[position])
    shapes[~(shapely.area(shapes) > 0)] = None
    if pd.isna(shapes).all():
        raise JobError(f"{path} has no polygons. Give the parcels' outlines; for points, use `assess --reference`.")
    return on_the_globe(gpd.GeoSeries(shapes))


def _declared(features: gpd.GeoDataFrame, request: Request, subject: Subject) -> pd.DataFrame | None:
    """For each row, its `class` in the map's spelling, or else the `status` that says why it has none."""
    if request.declared is None:
        return None
    path = request.parcels
    legend = subject.legend
    try:
        cells = features[find_column(features, request.declared, path)]
    except JobError as error:
        raise JobError(str(error).replace("Set `column`", "Set --declared")) from None
    typed = cells.astype(object).where(cells.notna(), "").map(str).map(tidy)
    classes = typed.map({value: legend.of_label(value) for value in typed.unique()})
    is_known = classes.isin(legend.classes)
    status = pd.Series(
        np.select([is_known, are_blank(typed), classes.isna()], [JUDGED, _UNDECLARED, _IGNORED], _UNKNOWN)
    )
    unknown = typed[(status == _UNKNOWN).to_numpy()]
    choices = f"The map has {', '.join(legend.classes)}; its `classes` can rename others."
    if not is_known.any():
        raise JobError(f"{path}: no `{cells.name}` is a class of the map, not even {typed.iloc[0]!r}. {choices}")
    if len(unknown):
        names = wording.some([f"`{name}`" for name in unknown.unique()])
        where = f"{len(unknown):,} parcels, from {cells.index.name} {unknown.index[0]} on"
        log.warning("%s: `%s` is %s in %s. They are not judged. %s", path.name, cells.name, names, where, choices)
    return pd.DataFrame({"class": classes.where(is_known).to_numpy(), "status": status})


def _hold_a_label(shapes: gpd.GeoSeries, subject: Subject) -> NDArray[np.bool_]:
    centres = pixel_centres(pd.DataFrame(subject.training_pixels, columns=PIXEL), subject.maps.grid.metres)
    _, parcels = shapes.sindex.query(shapely.points(centres[["lon", "lat"]].to_numpy()), "intersects")
    return np.isin(np.arange(len(shapes)), parcels)


def _status_by_pixels(counts: pd.DataFrame, shapes: gpd.GeoSeries, subject: Subject, path: Path) -> pd.Series:
    """Whether the map says enough of each parcel."""
    region = subject.maps.grid.region
    is_outside = ~shapely.intersects(region, shapes.to_numpy()) | ((counts["centres"] > 0) & (counts["in_region"] == 0))
    if is_outside.all():
        would_fit = shapely.intersects(region, shapely.transform(shapes.to_numpy(), np.fliplr)).any()
        remedy = "They fit if lon and lat are swapped" if would_fit else "Check their CRS, which --crs can state"
        raise JobError(
            f"No parcel of {path} holds a pixel of the map. They span {bounds_text(shapes.total_bounds)}, and the "
            f"region {bounds_text(region.bounds)}. {remedy}."
        )
    months = counts["months"] / counts["pixels"]
    is_cloudy = (2 * counts["pixels"] < counts["in_region"]) | (2 * months < months.median())
    if counts["clear"].any():
        is_cloudy |= 2 * counts["clear"] < counts["in_region"]
    conditions = {
        _NO_POLYGON: shapes.isna(),
        _OUTSIDE: is_outside,
        _MOSTLY_OUTSIDE: 2 * (counts["in_region"] + _FEWEST_PIXELS) < counts["area"],
        _CLOUDY: is_cloudy,
        _TOO_SMALL: (counts["pixels"] < _FEWEST_PIXELS) | (counts["inner_pixels"] == 0),
    }
    return pd.Series(np.select(list(conditions.values()), list(conditions), JUDGED), dtype=object)


def _classes(
    outputs: NDArray[np.float32],
    thresholds: NDArray[np.float32],
    classes: tuple[str, ...],
    declared: pd.DataFrame | None,
    has_learnt: NDArray[np.bool_],
    status: pd.Series,
) -> pd.DataFrame:
    """Only a parcel whose status stays `JUDGED` gets a `doubt` and a `mismatch`."""
    declarations = pd.Series("", status.index)
    if declared is not None:
        declarations = declared["class"].fillna("")
        status = status.where(status != JUDGED, declared["status"])
        is_unlearnt = (~has_learnt & (declarations.to_numpy(str)[:, None] == np.array(classes))).any(1)
        status = status.mask((status == JUDGED) & is_unlearnt, _ALONE)
    is_mapped = ~np.isnan(outputs[:, 0])
    verdicts = judged(outputs[is_mapped], declarations[is_mapped], "classification", classes, thresholds)
    verdicts = verdicts.astype({"confidence": float, "doubt": float, "mismatch": "boolean"}).reindex(status.index)
    is_checked = (status == JUDGED) & (declared is not None)
    return pd.DataFrame(
        {
            "class": verdicts["predicted"],
            "confidence": verdicts["confidence"].round(4),
            "mismatch": verdicts["mismatch"].where(is_checked),
            "doubt": verdicts["doubt"].round(4).where(is_checked),
            "status": status,
        }
    )

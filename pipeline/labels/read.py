"""One map's labels, checked and placed on the grid."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.schema import Map
from prestomap.pipeline.job.vectors import read_features
from prestomap.pipeline.labels.pixels import PIXEL, label_pixels, scatter
from prestomap.pipeline.labels.values import class_order, label_values

log = logging.getLogger(__name__)

MOST_CLASSES = 250
MOST_PIXELS = 200_000
_POINT_GROUP_PIXELS = 16


@dataclass(frozen=True)
class Labels:
    """Labelled pixels in the grid's order, whatever the order of the file.

    `pixels` has the columns `epsg`, `east` and `north` (pixels from the zone's origin), `value` (a class name or a
    number), and `group`, which is shared by the pixels of one polygon and by points that are close together.
    """

    task: str
    pixels: pd.DataFrame

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.pixels["value"]), key=class_order)) if self.task == "classification" else ()

    def fingerprint(self) -> str:
        return hashlib.sha256(
            f"{self.task}\n{self.pixels.to_csv(index=False, lineterminator=';')}".encode()
        ).hexdigest()

    def check_learnable(self, name: str, which: str = "label in the region") -> None:
        distinct = self.pixels["value"].unique()
        if len(distinct) < 2:
            found = f"every {which} is `{distinct[0]}`" if len(distinct) else f"there is no {which}"
            needed = (
                "two classes; add labels of another, such as `other`"
                if self.task == "classification"
                else "values that differ"
            )
            raise JobError(f"{name}: {found}. A {self.task} needs at least {needed}.")
        if len(self.classes) > MOST_CLASSES:
            raise JobError(
                f"{name} has {len(distinct)} classes, and the limit is {MOST_CLASSES}. "
                "Merge some with `classes`, or use `task: regression` if they are measurements."
            )


def read_labels(path: Path, spec: Map, grid: Grid) -> Labels:
    features = read_features(path, spec)
    values = label_values(features, spec, path)
    shapes = features.geometry[values.index]
    placed = ~(shapes.isna() | shapes.is_empty | shapes.geom_type.str.contains("Line", na=False))
    if not placed.any():
        raise JobError(f"{path} has no labelled points or polygons. Give each row a location, and buffer any lines.")
    if not placed.all():
        log.warning("%s: %d labels have no point or polygon, and are left out.", path.name, (~placed).sum())

    pixels = label_pixels(shapes[placed], grid)
    _report_outside(shapes[placed], pixels["feature"].nunique(), grid, path)
    pixels = _grouped(pixels.assign(value=values[pixels["feature"]].to_numpy()))
    labels = Labels(spec.task, _thinned(_one_label_each(pixels, spec, path), spec, path))
    labels.check_learnable(str(path))
    if lost := sorted(set(values) - set(labels.classes)) if labels.classes else []:
        log.warning(
            "%s: no pixel of the region is labelled %s, so the map will not have it.", path.name, ", ".join(lost)
        )
    return labels


def _report_outside(shapes: gpd.GeoSeries, inside: int, grid: Grid, path: Path) -> None:
    if inside == len(shapes):
        return
    message = f"{len(shapes) - inside} of {len(shapes)} labels fall outside the region"
    swapped = shapely.intersects(grid.region, shapely.transform(shapes.to_numpy(), np.fliplr)).sum()
    if swapped > max(2 * inside, len(shapes) / 2):
        raise JobError(f"{path}: {message}; they fit if lon and lat are swapped.")
    if not inside:
        spans = [", ".join(f"{edge:.6g}" for edge in box) for box in (shapes.total_bounds, grid.region.bounds)]
        raise JobError(
            f"{path}: {message}. They span [{spans[0]}], and it spans [{spans[1]}]. Mend the region or the labels."
        )
    log.warning("%s: %s, and are left out.", path.name, message)


def _grouped(pixels: pd.DataFrame) -> pd.DataFrame:
    """Name groups by place, so that the names do not depend on the order of the file."""
    east, north = pixels["east"].to_numpy(), pixels["north"].to_numpy()
    own = pd.Series(scatter(east, north), index=pixels.index).groupby(pixels["feature"]).transform("min")
    near = scatter(east // _POINT_GROUP_PIXELS, north // _POINT_GROUP_PIXELS)
    return pixels.assign(group=np.where(pixels["polygon"], own, near))


def _one_label_each(pixels: pd.DataFrame, spec: Map, path: Path) -> pd.DataFrame:
    by_pixel = pixels.sort_values("value").groupby(PIXEL)
    merged = by_pixel.agg(value=("value", "mean" if spec.task == "regression" else "first"), group=("group", "min"))
    if spec.task == "classification" and (clash := by_pixel["value"].nunique() > 1).any():
        log.warning("%s: %d pixels are labelled as two classes, and are left out.", path.name, clash.sum())
        merged = merged[~clash]
    return merged.reset_index()


def _thinned(pixels: pd.DataFrame, spec: Map, path: Path) -> pd.DataFrame:
    """At most about `MOST_PIXELS`, in which every class keeps its share and at least one pixel."""
    if len(pixels) <= MOST_PIXELS:
        return pixels
    log.info("%s labels %d pixels. A fixed sample of %d is used.", path.name, len(pixels), MOST_PIXELS)
    order = pd.Series(scatter(pixels["north"].to_numpy(), pixels["east"].to_numpy()))
    strata = order.groupby(pixels["value"] if spec.task == "classification" else np.zeros(len(pixels)))
    return pixels[strata.rank() <= np.ceil(strata.transform("size") * MOST_PIXELS / len(pixels))].reset_index(drop=True)

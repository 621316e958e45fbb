"""Labels, checked and placed on the grid."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.labels.placing import PlacedLabels, place_labels
from prestomap.pipeline.labels.values import SEVERAL, class_order

log = logging.getLogger(__name__)

MOST_CLASSES = 250

# Keys of `Labels.notes`, in the words that the report shows.
NO_VALUE = "without a value"
OUTSIDE = "outside the region"
_IGNORED = "ignored by `classes`"
_NO_PLACE = "without a point or polygon"
_MENDED = "invalid polygons, mended"
_DUPLICATES = "duplicates, counted once"
_CONFLICTS = "pixels with conflicting labels"
_WARNED = (NO_VALUE, _NO_PLACE, OUTSIDE, _MENDED, _CONFLICTS)


@dataclass(frozen=True)
class Labels:
    """Labelled pixels in the grid's order, whatever the order of the file.

    Attributes:
        spec: The map, as if it had only their file.
        pixels: A table with these columns.
            `epsg`, `east`, `north`: the pixel, counted from its zone's origin.
            `value`: a number, or class names.
            `group`: shared by the pixels of one polygon, and by points that are close together.
            `polygon`: whether it comes from one.
            `area`: the land that it stands for.
            `date`: in months from the year 0, or NaN. `with_starts` puts `start` in its place.
        notes: What was counted and mended on the way, for the report.
        read_fingerprint: The fingerprint of the labels as they were read.
        ready_made: The series that came with some of them.
        files: If they are all of a map's, those of each file.
        test: The map's held-out labels.
    """

    spec: Map
    pixels: pd.DataFrame
    notes: dict[str, Any]
    read_fingerprint: str = ""
    ready_made: LocatedSeries | None = None
    files: tuple["Labels", ...] = ()
    test: "Labels | None" = None

    @property
    def task(self) -> str:
        return self.spec.task

    @property
    def to_read(self) -> pd.DataFrame:
        """The pixels whose series must come from scenes."""
        return self.pixels[self.ready_made.rows_of(self.pixels) < 0] if self.ready_made else self.pixels

    @property
    def with_test(self) -> pd.DataFrame:
        """`to_read`, and the pixels of the test."""
        return pd.concat([self.to_read, self.test.pixels], ignore_index=True) if self.test else self.to_read

    @property
    def classes(self) -> tuple[str, ...]:
        if self.task == "regression":
            return ()
        names = set(self.pixels["value"])
        if self.task == "multilabel":
            names = {name for value in names for name in value.split(SEVERAL) if name}
        return tuple(sorted(names, key=class_order))

    def targets(self) -> NDArray[Any]:
        values = self.pixels["value"]
        if self.task == "multilabel":
            return np.asarray(values.str.get_dummies(SEVERAL)[list(self.classes)])
        return np.asarray(values, float if self.task == "regression" else str)

    def with_starts(self, starts: NDArray[Any]) -> "Labels":
        """Labels of one pixel whose dates fall in one period become one, or if they conflict, none."""
        merged = merging.merge_repeats(self.pixels.assign(start=starts), "start", self.task)
        counts = {
            _DUPLICATES: self.notes.get(_DUPLICATES, 0) + merged.duplicates,
            _CONFLICTS: self.notes.get(_CONFLICTS, 0) + merged.conflicts,
        }
        return replace(self, pixels=merged.pixels, notes=self.notes | counts)

    def fingerprint(self) -> str:
        """Of the places and values. Areas differ in their last digits from machine to machine, so they are apart."""
        table = self.pixels.drop(columns="area").to_csv(index=False, lineterminator=";")
        return hashlib.sha256(f"{self.task}\n{table}".encode()).hexdigest()

    def areas(self) -> dict[str, str]:
        """The land under each value, or for a regression under all, to six digits."""
        totals = self.pixels["area"].groupby(merging.strata(self.pixels, self.task)).sum()
        return {str(value): f"{area:.6g}" for value, area in totals.items()}

    def check_learnable(self, name: str, which: str = "usable label") -> None:
        distinct = self.pixels["value"].unique()
        if len(distinct) < 2:
            problem = f"every {which} is `{distinct[0]}`" if len(distinct) else f"there is no {which}"
            if self.task == "regression":
                needed = "values that differ"
            else:
                needed = "two classes; add labels of another, such as `other`"
            raise JobError(f"{name}: {problem}. A {self.task} needs at least {needed}.")
        if len(self.classes) > MOST_CLASSES:
            raise JobError(
                f"{name} has {len(distinct)} classes, and the limit is {MOST_CLASSES}. "
                "Merge some with `classes`, or use `task: regression` if they are measurements."
            )


def read_labels(path: Path, spec: Map, grid: Grid) -> Labels:
    """Those of one file that lie in the region."""
    return labels_of(place_labels(path, spec, grid, anywhere=False), path, spec)


def labels_of(placed: PlacedLabels, path: Path, spec: Map, time_column: str = "date") -> Labels:
    merged = merging.merge_repeats(placed.pixels, time_column, spec.task)
    pixels = merged.pixels
    if len(pixels) > merging.MOST_PIXELS:
        log.info("%s labels %d pixels. A fixed sample of %d is used.", path.name, len(pixels), merging.MOST_PIXELS)
        pixels = merging.thinned(pixels, spec.task)

    parsed = placed.parsed
    notes = {
        "file": path.name,
        "rows": len(placed.features),
        _MENDED: placed.features.attrs.get("mended", 0),
        NO_VALUE: parsed.blank,
        _IGNORED: parsed.ignored,
        "spellings": parsed.spellings,
        _NO_PLACE: len(parsed.values) - len(placed.shapes),
        OUTSIDE: len(placed.shapes) - placed.pixels["feature"].nunique(),
        _DUPLICATES: merged.duplicates,
        _CONFLICTS: merged.conflicts,
    }
    if spec.task == "regression":
        del notes["spellings"]
    _warn_of_counts(notes, path)

    labels = Labels(spec, pixels, notes)
    if spec.task == "classification":
        _warn_of_lost_classes(parsed.values, labels, path)
    return replace(labels, read_fingerprint=labels.fingerprint())


def _warn_of_counts(notes: dict[str, Any], path: Path) -> None:
    for note in _WARNED:
        if notes[note]:
            log.warning("%s: %s: %d.", path.name, note, notes[note])


def _warn_of_lost_classes(values_in_file: pd.Series, labels: Labels, path: Path) -> None:
    lost = sorted(set(values_in_file) - set(labels.classes))
    if lost:
        log.warning("%s: no usable pixel is labelled %s, so nothing is learnt of it there.", path.name, ", ".join(lost))

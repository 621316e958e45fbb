"""A map's labels from all of its files, each with the first month of its series."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import shapely

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import KEY, LocatedSeries
from prestomap.pipeline.labels.periods import with_periods
from prestomap.pipeline.labels.pixels import pixel_centres
from prestomap.pipeline.labels.placing import PlacedLabels, place_labels
from prestomap.pipeline.labels.priors import check_priors
from prestomap.pipeline.labels.read import Labels, labels_of
from prestomap.pipeline.labels.ready_made import place_series
from prestomap.pipeline.labels.spelling import class_key
from prestomap.pipeline.labels.values import SEVERAL
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.wording import some

log = logging.getLogger(__name__)

IN_TRAINING = "fields or points that also teach the head"


class LabelledFile(NamedTuple):
    """One file's rows as they were placed, and the labels that they come to."""

    path: Path
    placed: PlacedLabels
    labels: Labels


def labels_of_map(name: str, job: Job, grid: Grid, output: Output | None) -> Labels:
    """Without an `output`, labels are not held against the periods that they taught before."""
    spec = job.maps[name]
    files = list(training_files(name, job, grid, output))
    labels = _joined([file.labels for file in files])
    if spec.task != "change":
        labels.check_learnable(str(files[0].path) if len(files) == 1 else f"maps.{name}")
    check_priors(name, spec, labels)
    if not spec.test:
        return labels
    test_files = [_labelled_file(name, file, job, grid, None) for file in spec.each_file("test")]
    test = _joined([_unseen(file, files, grid) for file in test_files], like=labels)
    if test.pixels.empty:
        raise JobError(f"maps.{name}: every label of `test` also teaches the head. Give labels of other fields.")
    unknown = [test_class for test_class in test.classes if test_class not in labels.classes]
    if unknown and len(unknown) == len(test.classes):
        raise JobError(
            f"maps.{name}: `test` has classes such as {unknown[0]}, and none of the labels': {some(labels.classes)}. "
            "Use the same names, or rename them with `classes`."
        )
    if unknown:
        log.warning("%s: only the test has %s. Those labels count as errors.", name, some(unknown))
    return replace(labels, test=test)


def training_files(name: str, job: Job, grid: Grid, output: Output | None) -> Iterator[LabelledFile]:
    spec = job.maps[name]
    for file in spec.each_file("labels"):
        yield _labelled_file(name, file, job, grid, output)
    for file in spec.each_file("series"):
        path = Path(job.locate(str(file.labels)))
        placed, series = place_series(path, file, job, grid, needs_groups=not spec.labels)
        labels = labels_of(placed, path, file, "start")
        yield LabelledFile(path, placed, replace(labels, ready_made=series))


def _labelled_file(name: str, spec: Map, job: Job, grid: Grid, output: Output | None) -> LabelledFile:
    path = Path(job.locate(str(spec.labels)))
    placed = place_labels(path, spec, grid, spec.takes_outside_labels)
    return LabelledFile(path, placed, with_periods(name, labels_of(placed, path, spec), job, output))


def _joined(parts: Sequence[Labels], like: Labels | None = None) -> Labels:
    """A class has one spelling: as in `like`, or else as in the first file that has it."""
    if len(parts) == 1 and like is None:
        return replace(parts[0], files=tuple(parts))
    task = parts[0].task
    pixels = pd.concat([part.pixels for part in parts], ignore_index=True)
    if task != "regression":
        names = [name for labels in (like, *parts) if labels for name in labels.classes]
        spellings = {class_key(name): name for name in reversed(names)}

        def respelt(value: str) -> str:
            entries = value.split(SEVERAL) if task == "multilabel" else [value]
            return SEVERAL.join(sorted(spellings[class_key(entry)] for entry in entries if entry))

        pixels["value"] = pixels["value"].map(respelt)
    ready_made = [part.ready_made for part in parts if part.ready_made]
    joined = Labels(
        parts[0].spec,
        pixels,
        _joined_notes([part.notes for part in parts]),
        ready_made=LocatedSeries.concatenate(ready_made) if ready_made else None,
        files=tuple(parts),
    ).with_starts(pixels["start"].to_numpy())
    if len(joined.pixels) > merging.MOST_PIXELS:
        return replace(joined, pixels=merging.thinned(joined.pixels, task))
    return joined


def _joined_notes(notes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {"file": ", ".join(of_file["file"] for of_file in notes)}
    for of_file in notes:
        for key, value in of_file.items():
            if key == "spellings":
                joined[key] = joined.get(key, {}) | value
            elif key != "file":
                joined[key] = joined.get(key, 0) + value
    return joined


def _unseen(test: LabelledFile, training: Sequence[LabelledFile], grid: Grid) -> Labels:
    """Without the fields that share ground or a group with a label of the same year that teaches."""
    pixels = test.labels.pixels
    centres = _centres(pixels, grid)
    is_seen = np.zeros(len(pixels), bool)
    for file in training:
        taught = file.labels.pixels[file.labels.pixels["start"].isin(pixels["start"])]
        if taught.empty:
            continue
        is_seen |= pd.MultiIndex.from_frame(pixels[KEY]).isin(pd.MultiIndex.from_frame(taught[KEY]))
        is_seen[file.placed.shapes.sindex.query(centres, "within")[0]] = True
        holding_a_label = test.placed.shapes.sindex.query(_centres(taught, grid), "within")[1]
        fields = test.placed.pixels[test.placed.pixels["feature"].isin(test.placed.shapes.index[holding_a_label])]
        is_seen |= pixels["group"].isin(fields["group"][fields["polygon"]]).to_numpy()
        if test.labels.spec.group_column:
            is_seen |= pixels["group"].isin(taught["group"]).to_numpy()

    field = merging.fields(pixels)
    is_seen = field.isin(field[is_seen]).to_numpy()
    count = field[is_seen].nunique()
    if count:
        log.warning("%s: %s: %d. They are left out of the test.", test.path.name, IN_TRAINING, count)
    return replace(test.labels, pixels=pixels[~is_seen], notes=test.labels.notes | {IN_TRAINING: count})


def _centres(pixels: pd.DataFrame, grid: Grid) -> np.ndarray:
    return np.asarray(shapely.points(pixel_centres(pixels, grid.metres)[["lon", "lat"]].to_numpy()))

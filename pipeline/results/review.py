"""`review`: each label beside what a head that never saw it predicts, with the most doubtful first."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import KEY
from prestomap.pipeline.labels.of_map import LabelledFile, training_files
from prestomap.pipeline.labels.periods import starts_of
from prestomap.pipeline.labels.values import same_class
from prestomap.pipeline.methods.pixel.doubts import judged
from prestomap.pipeline.methods.pixel.examples import Examples
from prestomap.pipeline.results import user_files
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage.fits import present_fit, read_kept

JUDGED = "ok"
_UNUSED = "blank, ignored or without a place"
_NOT_LEARNT = "not learnt from"
_ALONE = "cannot be validated"
_SHOWN = 10


@dataclass(frozen=True)
class Review:
    """`table` has the rows of the label files. `statuses` counts them, and `mismatches` those that are disputed."""

    map: str
    file: str | None
    labels: int
    mismatches: int
    statuses: dict[str, int]
    table: gpd.GeoDataFrame = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        worst = self.table[self.table["mismatch"].fillna(False)].head(_SHOWN)
        summary = {key: value for key, value in vars(self).items() if key != "table"}
        return summary | {"worst": worst[["file", "row", "label", "predicted", "doubt"]].to_dict("records")}

    def __str__(self) -> str:
        lines = [f"Of {self.labels:,} labels of {self.map}, a head that never saw them disputes {self.mismatches:,}."]
        for row in self.to_json()["worst"]:
            label, predicted = (
                f"{row[key]:.4g}" if isinstance(row[key], float) else row[key] for key in ("label", "predicted")
            )
            lines.append(f"  {row['file']}, row {row['row']}: {label}, but it looks like {predicted}")
        lines += [f"  {status}: {count:,}" for status, count in self.statuses.items() if status != JUDGED]
        return "\n".join([*lines, f"Wrote {self.file}."] if self.file else lines)


def review_labels(run: Run, name: str, to: Path | None) -> Review:
    from prestomap.models.heads.head import Head

    if to:
        user_files.check_writable(to, run.output, "--to")
    files = present_fit(run.output, str(run.job.period), name)
    head = Head.from_bytes(read_kept(run.output, files.head), files.head)
    examples = Examples.read(run.output, files.labels)
    if not examples.out_of_fold.size:
        raise JobError(f"No label of {name} can be judged by a head that never saw it. {head.card.why_no_accuracy}")

    outputs_by_key = pd.DataFrame(examples.out_of_fold, pd.MultiIndex.from_frame(examples.pixels[KEY]))
    tables = []
    for file in map(_by_field, training_files(name, run.job, run.grid, run.output)):
        by_feature = _outputs_by_feature(file, outputs_by_key, name, run)
        outputs = by_feature.mean().dropna()
        values = file.placed.parsed.values
        if head.task == "classification":
            values = values.map({value: same_class(value, head.classes) for value in values.unique()})
        ours = judged(outputs.to_numpy(np.float32), values[outputs.index], head.task, head.classes, head.thresholds)
        tables.append(_rows_of(file, ours, values, by_feature.size()))

    table = pd.concat(tables, ignore_index=True).sort_values(["mismatch", "doubt"], ascending=False, kind="stable")
    table = table.reset_index(drop=True)
    if to:
        user_files.write_features(table, to, run.output, "--to")
    statuses = {str(status): int(count) for status, count in table["status"].value_counts().items()}
    return Review(name, str(to) if to else None, len(table), int(table["mismatch"].sum()), statuses, table)


def _by_field(file: LabelledFile) -> LabelledFile:
    """Of the samples that were extracted from one polygon, the first stands for all."""
    if not file.labels.ready_made:
        return file
    placed = file.placed
    pixels = placed.pixels
    first = (
        pixels["feature"].groupby(merging.fields(pixels)).transform("min").where(pixels["polygon"], pixels["feature"])
    )
    others = pixels["feature"][pixels["feature"] != first]
    kept = {"features": placed.features.drop(others), "shapes": placed.shapes.drop(others)}
    return file._replace(placed=replace(placed, pixels=pixels.assign(feature=first), **kept))


def _outputs_by_feature(file: LabelledFile, outputs_by_key: pd.DataFrame, name: str, run: Run) -> Any:
    """The out-of-fold outputs of each feature's pixels that taught the head, grouped."""
    pixels = file.placed.pixels
    if "start" not in pixels:
        pixels = pixels.assign(start=starts_of(pixels["date"], name, file.labels, run.job, run.output))
    rows = outputs_by_key.index.get_indexer(pd.MultiIndex.from_frame(pixels[KEY]))
    return outputs_by_key.iloc[rows[rows >= 0]].groupby(pixels["feature"].to_numpy()[rows >= 0])


def _rows_of(file: LabelledFile, verdicts: pd.DataFrame, values: pd.Series, pixels: pd.Series) -> gpd.GeoDataFrame:
    features = file.placed.features
    ours = verdicts.astype({"mismatch": "boolean"}).reindex(features.index)
    ours = ours.astype(dict.fromkeys(ours.select_dtypes("floating"), float)).round({"confidence": 4, "doubt": 4})
    ours.insert(0, "label", values)
    status = pd.Series(_UNUSED, features.index)
    status[file.placed.shapes.index] = _NOT_LEARNT
    status[pixels.index] = _ALONE
    status[verdicts.index] = JUDGED
    pixels = pixels.reindex(features.index, fill_value=0)
    ours = ours.assign(pixels=pixels, status=status, file=file.path.name, row=features.index)
    return user_files.with_columns(features, ours)

"""A head confirms the labels that it learnt, right or wrong. So parcels that taught it are judged by other heads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from prestomap.models.encoder import Encoder, Precision
from prestomap.models.heads.blocks import FOLDS
from prestomap.models.heads.head import Head
from prestomap.models.heads.refit import FoldHeads, fold_heads
from prestomap.pipeline.cube import sampling
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.mask import NO_MASK
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import pixel_hash
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.methods.pixel.encoders import saved_encoder
from prestomap.pipeline.methods.pixel.examples import Examples, targets_of
from prestomap.pipeline.methods.pixel.radar import with_known_radar
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.fits import FitFiles, read_kept

_PIXELS_AT_ONCE = 8192


class Unseen(NamedTuple):
    """By parcel, the mean `outputs` of a head that never saw it, and whether that head `has_learnt` each class."""

    outputs: pd.DataFrame
    has_learnt: NDArray[np.bool_]


class _Judges(NamedTuple):
    reader: CubeReader
    encoder: Encoder
    precision: Precision
    heads: FoldHeads
    radar_directions: tuple[str, ...]


@dataclass(frozen=True)
class _RefitTask(Task[Encoder, FoldHeads]):
    head: Head
    examples: Examples
    left_out: list[NDArray[np.bool_]]
    precision: Precision
    seed: int
    estimator: Any

    def describe(self, result: str) -> str:
        return "Fitting heads without the parcels"

    def run(self, shared: Encoder) -> FoldHeads:
        targets = targets_of(self.examples.with_series()["value"], self.head.task, self.head.classes)
        encoder = shared.on(self.precision, "cpu")
        series = self.examples.series.series
        return fold_heads(self.head, encoder, series, targets, self.left_out, self.seed, self.estimator)


@dataclass(frozen=True)
class _JudgeTask(Task[_Judges, pd.DataFrame]):
    """It returns, by parcel, the weighted sums of its pixels' outputs, and in the last column their weight."""

    sample: sampling.TileSample

    def describe(self, result: str) -> str:
        return f"Judging the parcels of {self.sample.tile}"

    def run(self, shared: _Judges) -> pd.DataFrame:
        pixels = self.sample.pixels
        source = shared.reader.contents.tile(self.sample.clipped).source
        data = shared.reader.read(source, *pixels[["east", "north"]].to_numpy(np.int64).T)
        encoder = shared.encoder.on(shared.precision, "cpu")
        parts = []
        for start in range(0, len(pixels), _PIXELS_AT_ONCE):
            part = slice(start, start + _PIXELS_AT_ONCE)
            located = LocatedSeries(pixels[part], data.series(part), data.descending[part].astype(np.int8))
            series = with_known_radar(located, shared.radar_directions)
            parts.append(shared.heads.outputs(series, pixels["fold"].to_numpy()[part], encoder))
        outputs = np.column_stack([np.vstack(parts), np.ones(len(pixels))]) * pixels[["weight"]].to_numpy()
        return pd.DataFrame(outputs, pixels["parcel"]).dropna().groupby("parcel").sum()


def judge_unseen(maps: PublishedMaps, name: str, cube: Cube, shapes: gpd.GeoSeries, sample: pd.DataFrame) -> Unseen:
    """The parcels of a `sample` of pixels are dealt into folds. Each fold's head learns from no pixel within them."""
    run = maps.run
    files = FitFiles(name, maps.period, maps.card(name).fingerprint)
    head = Head.from_bytes(read_kept(run.output, files.head), files.head)
    examples = Examples.read(run.output, files.labels)
    encoder = saved_encoder(head.card.encoder, run.job, run.output)
    if encoder is None:
        raise JobError(f"The encoder of {name} is lost. Run the job again.")

    folds = _folds(sample, len(shapes))
    example, parcel = shapes.sindex.query(shapely.points(examples.series.series.latlon[:, ::-1]), "intersects")
    left_out = [np.isin(np.arange(len(examples.series)), example[folds[parcel] == fold]) for fold in range(FOLDS)]
    if any(unseen.all() for unseen in left_out):
        raise JobError(f"Every label of {name} lies in one of a few parcels, so no other head can judge those.")
    spec = run.job.maps[name]
    precision = run.job.inference.precision
    refit = _RefitTask(head, examples, left_out, precision, spec.seed, spec.head)
    refitted: list[FoldHeads] = []
    run_tasks(run, Step("refit", 1, "sets of heads"), [refit], encoder, collect=lambda _, heads: refitted.append(heads))

    pixels = sample.assign(fold=folds[sample["parcel"]])
    tasks = [_JudgeTask(tile_sample) for tile_sample in sampling.tile_samples(cube, NO_MASK, pixels)]
    judges = _Judges(cube.reader, encoder, precision, refitted[0], head.card.radar_directions)
    parts: list[pd.DataFrame] = []
    run_tasks(run, Step("judge", len(tasks), "tiles"), tasks, judges, collect=lambda _, sums: parts.append(sums))
    sums = pd.concat(parts).groupby("parcel").sum()
    outputs = sums.iloc[:, :-1].div(sums.iloc[:, -1], axis="index")
    return Unseen(outputs, refitted[0].has_learnt[folds[outputs.index]])


def _folds(sample: pd.DataFrame, parcels: int) -> NDArray[np.intp]:
    """Each parcel's, whatever the order of the file. It is -1 for one that is not in the sample."""
    draws = pd.Series(pixel_hash(sample["north"].to_numpy(), sample["east"].to_numpy()), sample["parcel"].to_numpy())
    in_order = draws.groupby(level=0).min().sort_values().index
    folds = np.full(parcels, -1)
    folds[in_order] = np.arange(len(in_order)) % FOLDS
    return folds

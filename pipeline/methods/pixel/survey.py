"""Which months and sources the mapped period has, at random pixels of the region. Heads are fitted to match."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models import gaps, tensor_file
from prestomap.pipeline.cube import sampling
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.mask import NO_MASK, MaskFiles
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.grid import Tile, random_pixels
from prestomap.pipeline.methods.pixel.radar import radar_kept
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records

_PIXELS = 2048
# A larger region is surveyed round this many places.
_LARGE_REGION = 2**22
_PLACES = 128
_REACH = 16


@dataclass(frozen=True)
class Survey:
    """Each pixel's `observed` cells, and whether its radar is of descending passes."""

    cells: gaps.Cells
    descending: NDArray[np.bool_]

    def fingerprint(self) -> str:
        return hashlib.sha256(self.cells.tobytes() + self.descending.tobytes()).hexdigest()[:20]

    def for_directions(self, directions: Collection[str]) -> gaps.Cells:
        """The cells, without radar of another direction than a head learns from, if it is tied to any."""
        return self.cells & radar_kept(self.cells, self.descending, directions) if directions else self.cells


class _Part(NamedTuple):
    """Some of the pixels, with their `order` in the draw."""

    order: NDArray[np.int64]
    survey: Survey


@dataclass(frozen=True)
class _SurveyTask(Task[tuple[CubeReader, MaskFiles], list[_Part]]):
    sample: sampling.TileSample

    def describe(self, result: str) -> str:
        return f"{self.sample.tile} survey"

    def run(self, shared: tuple[CubeReader, MaskFiles]) -> list[_Part]:
        sampled = self.sample.read(*shared)
        if sampled is None:
            return []
        survey = Survey(gaps.observed(sampled.data.series()), sampled.data.descending)
        return [_Part(sampled.pixels["order"].to_numpy(), survey)]


def _fingerprints(cube: Cube, tiles: Sequence[Tile]) -> list[str]:
    """In the order of the grid."""
    start = str(cube.run.job.period.start)
    answers = cube.look_up("gaps", {tile: [start] for tile in tiles})
    return [answer.fingerprints[tile.name][start] for block, answer in answers for tile in block.each_tile()]


def survey_of(cube: Cube) -> Survey:
    """It is saved until the pixels under it change. A tile that cannot be read is left out: its map will fail too."""
    run = cube.run
    mask = cube.mask if cube.mask.share >= sampling.SMALLEST_MASK_SHARE else NO_MASK
    places = int(_PLACES / mask.share) if run.grid.pixels > _LARGE_REGION else None
    pixels = random_pixels(run.grid, int(_PIXELS / mask.share), places, _REACH, np.random.default_rng(0))
    tasks = [_SurveyTask(sample) for sample in sampling.tile_samples(cube, mask, pixels)]
    inputs = {
        "`region`": run.grid.region.wkb_hex,
        "`mask`": mask.of_region(),
        "the scenes": _fingerprints(cube, [task.sample.tile for task in tasks]),
    }
    records = Records(run.output, names.MODEL_RECORDS)
    results = records.expect(f"{run.job.period}/gaps", Provenance.of(inputs))
    file = names.gaps(run.job.period)
    if not run.is_due("fit", "The survey of gaps", results):
        return records.load(results.key, file, lambda content: Survey(**tensor_file.unpack("gaps", content, file)[0]))

    by_tile: list[list[_Part]] = []
    step = Step("gaps", len(tasks), "sampled tiles", may_fail=True, quiet=True)
    failures = run_tasks(run, step, tasks, (cube.reader, mask.files), collect=lambda _, parts: by_tile.append(parts))
    parts = [part for tile_parts in by_tile for part in tile_parts]
    if not parts:
        raise UnfinishedError(f"No head was fitted, as no pixel of the period could be read. {' '.join(failures[:1])}")
    order = np.argsort(np.concatenate([part.order for part in parts]))
    cells = np.concatenate([part.survey.cells for part in parts], axis=-1)
    descending = np.concatenate([part.survey.descending for part in parts])
    survey = Survey(cells[..., order], descending[order])
    if not failures:
        results.save(file, tensor_file.pack("gaps", vars(survey), {}))
    return survey

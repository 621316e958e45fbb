"""How much there is of everything that a job's cost follows from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.cube.mask_survey import MaskShares
from prestomap.pipeline.cube.places import are_inside
from prestomap.pipeline.grid import DEFAULT_METRES, Grid, tiles_across_sheet
from prestomap.pipeline.grid.tiles import SHEETS_ACROSS_SPREAD
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.located import KEY
from prestomap.stac.sensor import Sensor

# The side of a provider's blocks. A window also pulls in those that its edges cut.
_BLOCK = 512


@dataclass(frozen=True)
class Reading:
    """One sensor over a period: its `composites` of each pixel, and the `passes` that are read for them."""

    sensor: Sensor
    composites: int
    passes: float
    is_remote: bool

    @classmethod
    def all_of(cls, job: Job, months: int, findings: Mapping[str, Findings] | None = None) -> list["Reading"]:
        """Without `findings`, satellites are taken to pass as often as they usually do."""
        readings = []
        for source in job.sources.active().values():
            sensor = source.sensor
            composites = months if sensor.is_monthly else 1
            typical = sensor.cost.typical_passes
            passes = findings[sensor.name].passes if findings and typical else composites * (typical or 1)
            if not sensor.has_own_grid:
                readings.append(cls(sensor, composites, passes, is_remote="://" in (source.location or "://")))
        return readings


class Ingest(NamedTuple):
    """What is read from scenes: all `bytes`, those that are `remote`, and the core-seconds of each."""

    bytes: float = 0
    remote_bytes: float = 0
    seconds: float = 0
    remote_seconds: float = 0

    @classmethod
    def of(cls, readings: list[Reading], windows: float, side: float, metres: int) -> "Ingest":
        """For so many squares of this side. It follows the area on the ground, and overviews can only lower it."""
        fetched_pixels = windows * (side * metres / DEFAULT_METRES + _BLOCK) ** 2
        total = cls()
        for reading in readings:
            read_bytes = reading.passes * fetched_pixels * reading.sensor.cost.read_bytes
            seconds = reading.passes * fetched_pixels / 1e6 * reading.sensor.cost.seconds
            total = total.plus(cls(read_bytes, read_bytes * reading.is_remote, seconds, seconds * reading.is_remote))
        return total

    def plus(self, other: "Ingest") -> "Ingest":
        return Ingest(*(own + more for own, more in zip(self, other, strict=True)))

    def times(self, share: float) -> "Ingest":
        return Ingest(*(own * share for own in self))


class LabelledTiles(NamedTuple):
    """The tiles with labels: those of the job's own region and period, and the `others`."""

    own: int = 0
    others: int = 0


def labelled_tiles(job: Job, grid: Grid, tables: Sequence[pd.DataFrame]) -> LabelledTiles:
    """From tables of pixels. A tile counts once for each period that its labels have."""
    if not tables:
        return LabelledTiles()
    pixels = pd.concat([table[KEY] for table in tables], ignore_index=True)
    is_own = are_inside(pixels, grid) & (pixels["start"] == str(job.period.start))
    tiles = pixels.assign(east=pixels["east"] // grid.size, north=pixels["north"] // grid.size)
    return LabelledTiles(len(tiles[is_own].drop_duplicates()), len(tiles[~is_own].drop_duplicates()))


@dataclass(frozen=True)
class Workload:
    """`mask` is None if the job has none, or if it has not been looked at."""

    job: Job
    grid: Grid
    readings: list[Reading]
    mask: MaskShares | None
    labelled: LabelledTiles

    @property
    def mapped_pixels(self) -> float:
        return self.grid.pixels * (self.mask.pixels if self.mask else 1)

    @property
    def mapped_tiles(self) -> float:
        return len(self.grid) * (self.mask.tiles if self.mask else 1)

    @property
    def share_read(self) -> float:
        """A tile is read whole if the mask keeps any of it. Chips reach beyond the mask."""
        return self.mask.tiles if self.mask and not self.job.reads_chips else 1

    @property
    def sheets(self) -> int:
        return sum(int(block.sheets[-1]) + 1 for block in self.grid.blocks)

    def ingest(self, keeps_cube: bool) -> Ingest:
        """Of the region."""
        grid = self.grid
        pixels = grid.pixels * self.share_read
        window = grid.size * tiles_across_sheet(grid.size) * (SHEETS_ACROSS_SPREAD if keeps_cube else 1)
        side = min(window, pixels**0.5)
        return Ingest.of(self.readings, pixels / side**2, side, grid.metres)

    def ingest_of_labels(self, keeps_cube: bool) -> Ingest:
        """Of those that the cube does not have. They are taken to lie close together in each tile."""
        tiles = self.labelled.others + (0 if keeps_cube else self.labelled.own)
        return Ingest.of(self.readings, tiles, 0, self.grid.metres)

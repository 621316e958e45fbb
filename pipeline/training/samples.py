"""Samples: a grid of pixels from each site, as series to pre-train on."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prestomap.models.series import CHANNELS, NO_LANDCOVER, Series
from prestomap.pipeline.cube.contents import TileSource
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records
from prestomap.pipeline.training import shards
from prestomap.pipeline.training.sample_set import MANIFEST, SampleSet, sample_set_of
from prestomap.pipeline.training.sites import PAPER_SIZE, Site, choose_sites, grid_of_sites
from prestomap.stac.settings import BUILT_IN_SOURCES

log = logging.getLogger(__name__)

_SITES_IN_A_SMALL_REGION = 64


class _SitePixels(NamedTuple):
    """Where a site is read from, and the fingerprint of that."""

    site: Site
    source: TileSource
    fingerprint: str


def make_samples(cube: Cube) -> SampleSet:
    """From scattered sites, between which nothing is searched or read; or else from all over the region."""
    run = cube.run
    samples = _of_sites(run) if run.job.samples.sites else _of_region(cube)
    run.outcome("samples").details = samples.summary()
    return samples


def _of_sites(run: Run) -> SampleSet:
    sites = choose_sites(run)
    wanted = run.job.samples.sites or 0
    if len(sites) < wanted:
        log.warning(
            "samples: only %d of the %d sites were found. The region is small, or mostly sea.", len(sites), wanted
        )
    return _from_scenes(
        run, run.job.sample_period, grid_of_sites([site.tile for site in sites], run.grid.region), sites
    )


def _of_region(cube: Cube) -> SampleSet:
    """Its squares are the sites."""
    run = cube.run
    cube.build()
    fitting = int(np.clip(math.sqrt(run.grid.pixels / _SITES_IN_A_SMALL_REGION), 8, PAPER_SIZE))
    grid = run.grid.with_tiles_of(run.job.samples.site_size or fitting)
    squares = [clipped for block in grid.blocks for clipped in block.clipped_tiles() if cube.mask.keeps(clipped.tile)]
    if cube.store is None:
        return _from_scenes(run, run.job.period, grid, [Site(square.tile) for square in squares])
    if cube.failed_tiles:
        raise UnfinishedError("No samples were taken, as the cube is not complete.")
    sites = [
        _SitePixels(
            Site(square.tile),
            TileSource(square),
            fingerprint(square.outline_text, cube.fingerprints.of_box(square.tile.zone, square.tile.box)),
        )
        for square in squares
    ]
    return _write(run, run.job.period, cube.reader, sites, len(sites))


def _from_scenes(run: Run, period: Period, grid: Grid, sites: Sequence[Site]) -> SampleSet:
    cube = Cube(run.aside(run.job.only(run.job.sources, period), run.output.below(names.SAMPLES), grid), "never")
    cube.build()
    by_tile = {site.tile: site for site in sites}
    pixels = (_SitePixels(by_tile[tile.tile], tile.source, cube.fingerprint(tile)) for tile in cube.tiles(by_tile))
    try:
        samples = _write(run, period, cube.reader, pixels, len(sites))
    except UnfinishedError:
        cube.scenes.searches.mark_failed()
        raise
    cube.tell_dropped()
    return samples


def _write(run: Run, period: Period, reader: CubeReader, sites: Iterable[_SitePixels], total: int) -> SampleSet:
    folder = run.output.below(names.SAMPLES)
    records = Records(folder, names.SITE_RECORDS)
    settings = run.job.samples
    fingerprints = {}

    def tasks() -> Iterator[_SiteTask]:
        for site, source, pixels in sites:
            inputs = {"its scenes": pixels, "`samples.pixels`": settings.pixels, "`period`": str(period)}
            provenance = Provenance.of(inputs, redone=run.redo.mark("samples"))
            fingerprints[site] = provenance.fingerprint
            yield _SiteTask(site, source, settings.pixels, results=records.expect(site.name, provenance))

    step = Step("samples", total, "sites", "samples", may_fail=True)
    run_tasks(run, step, tasks(), reader, before_first=lambda: folder.remove_file(MANIFEST))
    run.stop_if_stale("samples")
    failed = run.outcome("samples").failed
    if failed:
        raise UnfinishedError(f"{failed} of {total} sites failed.")
    return sample_set_of(run, period, records, fingerprints)


@dataclass(frozen=True)
class _SiteTask(Task[CubeReader, None]):
    site: Site
    source: TileSource
    pixels: int

    def describe(self, result: str) -> str:
        return f"site {self.site.tile}"

    def run(self, shared: CubeReader) -> None:
        series = self._observed_series(shared)
        file = f"shards/{self.site.name}.parquet"
        with self.recorded.writing() as writer:
            writer.write(file, shards.to_parquet(series) if series else None)
            writer.details()["rows"] = len(series) if series else 0
            if series:
                writer.details().update(file=file, gaps=_gaps(series), latlon=series.latlon.mean(0).round(4).tolist())

    def _observed_series(self, reader: CubeReader) -> Series | None:
        """Of an even lattice of pixels."""
        tile = self.site.tile
        across = min(tile.size, math.isqrt(self.pixels - 1) + 1)
        on_line = np.isin(np.arange(tile.size), ((np.arange(across) + 0.5) * tile.size / across).astype(int))
        east, north = tile.pixels(self.source.clipped.mask() & on_line & on_line[:, None])
        if not len(east):
            return None
        series = reader.read(self.source, east[: self.pixels], north[: self.pixels]).series()
        return series[reader.observed_months(series) > 0]


def _gaps(series: Series) -> dict[str, list[int]]:
    """By source, how many pixels have nothing of it in each month."""
    gaps = {}
    for sensor in (source.sensor for source in BUILT_IN_SOURCES):
        channels = tuple(variable.name for variable in sensor.variables if variable.name in CHANNELS)
        is_missing = np.isnan(series.channels(channels)).all(-1) if channels else series.landcover == NO_LANDCOVER
        gaps[sensor.name] = is_missing.sum(0).tolist()
    return gaps

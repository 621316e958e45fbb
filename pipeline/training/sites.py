"""Choose scattered sites, in equal numbers from each land cover of each zone."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
import shapely
from pydantic import BaseModel

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.mask_origins import read_landcover
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import DEFAULT_METRES, Grid, Tile, Zone, divide_up, locate, random_points
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.job.schema import Job, Sources
from prestomap.pipeline.labels.region import polygons_of
from prestomap.pipeline.labels.values import find_column
from prestomap.pipeline.labels.vectors import read_features
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.stac import footprint
from prestomap.stac.errors import SourceError
from prestomap.stac.settings import LandcoverSource, Network

PAPER_SIZE = 510
_CANDIDATES_PER_SITE = 4
_CHOICE = "sites.json"


@dataclass(frozen=True)
class Site:
    """`zone` is the user's, and `cover` its commonest land cover. Both are "" where sites are not chosen by them."""

    tile: Tile
    zone: str = ""
    cover: str = ""

    @property
    def name(self) -> str:
        return f"{self.tile}s{self.tile.size}"


class _Choice(BaseModel):
    """
    Attributes:
        question: The fingerprint of all that sites are chosen by, but for how many were `asked` for.
        sites: Each one's EPSG code, column, row, zone and cover.
        covers: Of every candidate so far, by its tile. None is for one without land cover, as at sea.
    """

    question: str
    asked: int | None = None
    sites: list[tuple[int, int, int, str, str]] = []
    covers: dict[str, str | None] = {}


def grid_of_sites(tiles: Collection[Tile], region: shapely.Geometry) -> Grid:
    """A grid that has these tiles, and little else."""
    boxes = shapely.union_all([tile.zone.degrees(*tile.bounds) for tile in tiles])
    first = next(iter(tiles))
    return Grid(footprint.polygonal(boxes.intersection(region)), first.size, metres=first.zone.metres)


def choose_sites(run: Run) -> list[Site]:
    """Sites that were chosen before stay, so asking for more extends the set."""
    job = run.job
    settings = job.samples
    wanted = settings.sites or 0
    size = settings.site_size or PAPER_SIZE
    metres = run.grid.metres
    zones = _zones(job, run.grid.region)
    source = _landcover(job)
    inputs = {
        "zones": {name: area.wkb_hex for name, area in zones.items()},
        "size": size,
        "seed": settings.seed,
        "source": source,
    }
    question = Provenance.of(inputs, optional={"resolution": None if metres == DEFAULT_METRES else metres}).fingerprint

    folder = run.output.below(names.SAMPLES)
    choice = folder.load(_CHOICE, _Choice.model_validate_json)
    if choice is None or choice.question != question:
        choice = _Choice(question=question)
    sites = [Site(Tile(Zone(epsg, metres=metres), x, y, size), zone, cover) for epsg, x, y, zone, cover in choice.sites]
    if len(sites) >= wanted or choice.asked == wanted:
        return sites[:wanted]
    run.must_make("samples", "The samples: their sites have not been chosen as the job now asks")

    candidates = _candidates(zones, _CANDIDATES_PER_SITE * wanted, size, metres, settings.seed)
    unknown = [tile for tile in candidates if str(tile) not in choice.covers]
    if source and unknown:
        choice.covers |= _covers(run, source, unknown)
    sites += _in_turns(candidates, choice.covers, sites)[: wanted - len(sites)]
    if len(sites) < 2:
        raise JobError(
            f"The region has {len(sites)} sites of {size} pixels with land cover. "
            "Lower `samples.site_size`, or widen the region."
        )
    choice.asked = wanted
    choice.sites = [(site.tile.zone.epsg, site.tile.column, site.tile.row, site.zone, site.cover) for site in sites]
    folder.write(_CHOICE, choice.model_dump_json().encode())
    return sites


def _landcover(job: Job) -> LandcoverSource | None:
    if "landcover" in job.samples.model_fields_set:
        return job.samples.landcover
    return job.sources.landcover or job.samples.landcover


def _in_turns(candidates: Mapping[Tile, str], covers: Mapping[str, str | None], chosen: Sequence[Site]) -> list[Site]:
    """The candidates that are still free, in the order that keeps the strata most nearly equal."""
    taken = {site.tile for site in chosen}
    strata = defaultdict(list)
    for tile, zone in candidates.items():
        cover = covers.get(str(tile), "")
        if tile not in taken and cover is not None:
            strata[zone, cover].append(Site(tile, zone, cover))
    counts = Counter((site.zone, site.cover) for site in chosen)
    turns = {site: counts[stratum] + rank for stratum, sites in strata.items() for rank, site in enumerate(sites)}
    return sorted(turns, key=lambda site: (turns[site], fingerprint(str(site.tile))))


def _zones(job: Job, region: shapely.Geometry) -> dict[str, shapely.Geometry]:
    if not job.samples.zones:
        return {"": region}
    path = Path(job.locate(job.samples.zones))
    features = read_features(path, VectorFile())
    column = job.samples.zone_column
    keys = features[find_column(features, column, path)] if column else features.index
    zones = {
        str(name): footprint.polygonal(polygons_of(shapes).intersection(region))
        for name, shapes in features.geometry.groupby(keys)
    }
    inside = {name: area for name, area in zones.items() if area.area}
    if not inside:
        raise JobError(f"No polygon of {path} overlaps the region. Mend one or the other.")
    return inside


def _candidates(
    zones: Mapping[str, shapely.Geometry], count: int, size: int, metres: int, seed: int
) -> dict[Tile, str]:
    """Each with its zone, from one zone after another in turn."""
    by_zone = []
    for number, (name, area) in enumerate(zones.items()):
        lon, lat = random_points(area, divide_up(count, len(zones)), np.random.default_rng([seed, number])).T
        places = np.column_stack(locate(lon, lat, None, metres)).tolist()
        by_zone.append(
            [(Tile(Zone(epsg, metres=metres), east // size, north // size, size), name) for epsg, east, north in places]
        )
    return dict(candidate for turn in zip_longest(*by_zone) for candidate in turn if candidate)


@dataclass(frozen=True)
class _CoverTask(Task[Network, str | None]):
    """A tile's commonest land cover."""

    composite: Composite

    def describe(self, result: str) -> str:
        return f"The land cover of {self.composite.tile}"

    def run(self, shared: Network) -> str | None:
        codes = read_landcover(self.composite, shared)[self.composite.clipped.mask()]
        known = codes[np.isfinite(codes)].astype(int)
        [variable] = self.composite.sensor.variables
        return variable.classes[np.bincount(known).argmax()] if len(known) else None


def _covers(run: Run, source: LandcoverSource, tiles: list[Tile]) -> dict[str, str | None]:
    job = run.job.only(Sources.of_landcover(source), run.job.period.model_copy(update={"months": 1}))
    grid = grid_of_sites(tiles, run.grid.region)
    try:
        scenes = SceneIndex(run.aside(job, run.output.below(f"{names.SAMPLES}/strata"), grid), "never")
    except SourceError as error:
        raise SourceError(
            f"Sites are chosen by land cover; `samples: {{landcover: null}}` does without. {error}"
        ) from None
    composites = (composite for [composite] in scenes.composites(tiles))
    covers: dict[str, str | None] = dict.fromkeys(map(str, tiles))
    run_tasks(
        run,
        Step("strata", len(tiles), "candidate sites"),
        (_CoverTask(composite) for composite in composites if composite.scenes),
        job.network,
        collect=lambda task, cover: covers.update({str(task.composite.tile): cover}),
    )
    return covers

"""The cube's units of work: which scenes go into each tile and month, and the fingerprint of that."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Grid, Patch, Tile, Zone, bounding_window
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.stages.search import CELL_METRES, Searches, cell_area, cells
from prestomap.pipeline.stores.cube import LAYERS
from prestomap.stac.bands import Kind
from prestomap.stac.errors import SourceError
from prestomap.stac.months import Month
from prestomap.stac.raster import Pixels, Target
from prestomap.stac.scene import Axes, Scene
from prestomap.stac.settings import Network
from prestomap.stac.sources import landcover, optical, radar, terrain, weather_grid

log = logging.getLogger(__name__)

Directions = dict[tuple[int, int], str]


@dataclass(frozen=True)
class Unit:
    """One source's composite for one tile and month. Terrain has no month."""

    kind: Kind
    patch: Patch
    month: Month | None
    scenes: tuple[Scene, ...]
    fingerprint: str
    cloud_buffer: float = 0
    directions: Directions = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.patch.tile} {self.kind}" + (f" {self.month}" if self.month else "")

    def compute(self, network: Network) -> dict[str, NDArray[np.generic]]:
        """The source's layers for the whole tile, packed. Only the box round the region's pixels is read."""
        tile, mask = self.patch.tile, self.patch.mask()
        packed = {layer.name: layer.blank(*mask.shape) for layer in LAYERS[self.kind]}
        if mask.any():
            window = bounding_window(*mask.nonzero())
            values = self._composite(tile.target(*window), network)
            for layer in LAYERS[self.kind]:
                packed[layer.name][window] = layer.pack(np.where(mask[window], values[layer.name], np.nan))
        return packed

    def _composite(self, target: Target, network: Network) -> dict[str, Pixels]:
        if self.kind == "s2":
            return optical.composite(self.scenes, target, network, self.cloud_buffer)
        if self.kind == "s1":
            masks: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(target.shape, bool))
            for (column, row), direction in self.directions.items():
                masks[direction] |= np.outer(target.y // CELL_METRES == row, target.x // CELL_METRES == column)
            return radar.composite(self.scenes, target, network, masks)
        composite = terrain.composite if self.kind == "dem" else landcover.composite
        return composite(self.scenes, target, network)


@dataclass(frozen=True)
class WeatherUnit:
    """One month of weather for the whole job."""

    month: Month
    scenes: tuple[Scene, ...]
    fingerprint: str

    def __str__(self) -> str:
        return f"weather {self.month}"


class Units:
    """Deals the saved searches out to tiles.

    `directions` holds the radar direction of each 100 km square: those that the cube keeps, and new choices as they
    are made.
    """

    def __init__(self, job: Job, grid: Grid, searches: Searches, directions: dict[str, str]) -> None:
        self.job, self.grid, self.searches, self.directions = job, grid, searches, directions
        self.months = job.period.each_month
        self.kinds: tuple[Kind, ...] = tuple(kind for kind in job.sources.active() if kind != "weather")

    @property
    def per_tile(self) -> int:
        return sum(1 if kind == "dem" else len(self.months) for kind in self.kinds)

    def of_block(self, block: Block, only: Collection[Tile] | None = None) -> Iterator[tuple[Patch, list[Unit]]]:
        scenes = {kind: self.searches.load(kind, block).scenes for kind in self.kinds}
        trees = {kind: shapely.STRtree([scene.reach for scene in own]) for kind, own in scenes.items()}
        digests = {(kind, scene.id): self._digest(kind, scene) for kind, own in scenes.items() for scene in own}
        covers = {month: landcover.for_month(scenes.get("landcover", ()), month) for month in self.months}
        directions = self._choose_directions(block, scenes.get("s1", ()))
        cloud_buffer = self.job.sources.s2.cloud_buffer if self.job.sources.s2 else 0

        for patch in block.patches(only):
            own = {cell: directions[cell] for cell in cells(patch.tile.bounds) if cell in directions}
            units = []
            for kind in self.kinds:
                area = patch.area(terrain.HALO_METRES if kind == "dem" else 0)
                near = [scenes[kind][index] for index in np.sort(trees[kind].query(area, predicate="intersects"))]
                if kind == "s1":
                    near = [scene for scene in near if scene.direction in own.values()]
                setting = {"s2": cloud_buffer, "s1": sorted(own.items())}.get(kind)
                for month, used in self._by_month(kind, near, covers).items():
                    made_from = fingerprint(kind, patch.identity, setting, [digests[kind, scene.id] for scene in used])
                    units.append(Unit(kind, patch, month, tuple(used), made_from, cloud_buffer, own))
            yield patch, units

    def _by_month(
        self, kind: Kind, near: list[Scene], covers: dict[Month, list[Scene]]
    ) -> dict[Month | None, list[Scene]]:
        if kind == "dem":
            return {None: near}
        if kind == "landcover":
            ids = {scene.id for scene in near}
            return {month: [scene for scene in covers[month] if scene.id in ids] for month in self.months}
        by_month: dict[Month | None, list[Scene]] = {month: [] for month in self.months}
        for scene in near:
            by_month[scene.month].append(scene)
        return by_month

    def _choose_directions(self, block: Block, scenes: tuple[Scene, ...]) -> Directions:
        if (source := self.job.sources.s1) is None:
            return {}
        chosen, zone = {}, block.extent.zone
        for cell in cells(block.extent.bounds):
            key = f"{zone.name}/{cell[0]}_{cell[1]}"
            if source.direction != "auto":
                self.directions[key] = source.direction
            elif key not in self.directions and (
                best := radar.better_direction(scenes, cell_area(zone, cell, self.grid))
            ):
                self.directions[key] = best
            if key in self.directions:
                chosen[cell] = self.directions[key]
        if scenes and not any(scene.direction in chosen.values() for scene in scenes):
            log.warning(
                "s1: no scene of %s is %s, the direction in use there, so it has no radar. "
                "To change, set `direction: %s`.",
                block.name, " or ".join(sorted(set(chosen.values()))), scenes[0].direction,
            )  # fmt: skip
        return chosen

    @cached_property
    def weather_cells(self) -> dict[Zone, Axes]:
        """The cells that each zone needs. A zone beyond the source's grid has none."""
        if self.job.sources.weather is None or (axes := (found := self.searches.load("weather")).axes) is None:
            return {}
        around = {zone: weather_grid.around(axes, self.grid.parts[zone].bounds) for zone in self.grid.extents}
        if not (covered := {zone: cells for zone, cells in around.items() if cells.latitude and cells.longitude}):
            raise SourceError(
                f"sources.weather: {found.origin} has no cell near the region. Use another, or `weather: null`."
            )
        return covered

    @cached_property
    def weather(self) -> list[WeatherUnit]:
        scenes = self.searches.load("weather").scenes if self.weather_cells else ()
        units = []
        for month in self.months if scenes else ():
            own = tuple(scene for scene in scenes if scene.month == month)
            units.append(WeatherUnit(month, own, fingerprint([self._digest("weather", scene) for scene in own])))
        return units

    def pixels_fingerprint(self, patch: Patch, units: list[Unit]) -> str:
        """Of everything that a tile's series are read from."""
        return fingerprint(
            patch.identity, [unit.fingerprint for unit in units], [unit.fingerprint for unit in self.weather]
        )

    @cached_property
    def _spellings(self) -> dict[Kind, tuple[str, str]]:
        """Each local source's folder, and how the job file writes it."""
        spellings = {}
        for kind, source in self.job.sources.active().items():
            written = next(filter(None, (getattr(source, key, None) for key in ("catalog", "zarr", "pattern"))), "://")
            if "://" not in written:
                spellings[kind] = posixpath.dirname(self.job.locate(written)) + "/", f"{written}/../"
        return spellings

    def _digest(self, kind: Kind, scene: Scene) -> str:
        """Local hrefs count as the job file writes them, so that moving a job with its data redoes nothing."""
        text = scene.model_dump_json()
        return fingerprint(text.replace(*self._spellings[kind]) if kind in self._spellings else text)

"""Which scenes go into each tile and month, and the provenance of that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import shapely

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.directions import Choice, Directions, Square, described, directions_in
from prestomap.pipeline.cube.listing import Listing, Listings
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import DEFAULT_METRES, ClippedTile, block_name
from prestomap.pipeline.storage.arrays import STATIC
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.stac.months import Month
from prestomap.stac.scene import Scene
from prestomap.stac.settings import Source


class SensorMonth(NamedTuple):
    """`month` is None for a sensor that is not monthly."""

    sensor: str
    month: Month | None

    def __str__(self) -> str:
        return f"{self.sensor}/{self.month or STATIC}"


class Recipe(NamedTuple):
    """A `Composite` without its tile. Neighbouring tiles mostly share one."""

    source: Source
    month: Month | None
    scenes: tuple[Scene, ...]
    provenance: Provenance
    fingerprint: str
    gone: frozenset[str]
    directions: Mapping[Square, Choice]

    def at(self, clipped: ClippedTile, stored: Provenance | None = None) -> Composite:
        """With the provenance of what is `stored`, if that is to be used."""
        return Composite(
            self.source,
            clipped,
            self.month,
            self.scenes,
            stored or self.provenance,
            stored.fingerprint if stored else self.fingerprint,
            self.gone,
            self.directions,
            is_stored=stored is not None,
        )


@dataclass(frozen=True)
class Dealer:
    """All that any process needs in order to deal the saved searches out to tiles.

    Attributes:
        sensors: The names of those that are composited on the grid, which is all but the weather.
        months: The period's.
        redone: The marks of `--redo cube`, by month.
    """

    listings: Listings
    sensors: Sequence[str]
    months: Sequence[Month]
    directions: Directions
    redone: Mapping[Month | None, str | None]

    def source(self, sensor: str) -> Source:
        return self.listings.files[sensor].source

    def sensor_months(self, months: Sequence[Month] = ()) -> list[SensorMonth]:
        """A tile's composites, for the period or for other `months`."""
        wanted = []
        for sensor in self.sensors:
            steps = (months or self.months) if self.source(sensor).sensor.is_monthly else [None]
            wanted += [SensorMonth(sensor, month) for month in steps]
        return wanted

    def fingerprint(self) -> str:
        """Of all that goes into a recipe, but for its scenes, tile and directions."""
        sources = []
        for name in self.sensors:
            source = self.source(name)
            sensor = source.sensor
            origins = self.listings.files[name].origins
            of_sensor = [sensor.version, sensor.settings(source), sensor.halo_metres]
            sources.append([source.model_dump(), origins, self.listings.spellings.get(name), of_sensor])
        return fingerprint(sources, self.months, list(self.redone.items()))


class _Place(NamedTuple):
    """What a tile's recipes for one sensor depend on. `described` is its directions, for a fingerprint."""

    outlines: frozenset[str]
    outline_text: str
    described: tuple[tuple[object, ...], ...]


class _Places(NamedTuple):
    """The different places of some tiles, each with its directions; and each tile's number among those."""

    directions: dict[_Place, dict[Square, Choice]]
    of_tiles: list[int]


class Deal:
    """The recipes of some tiles of one block."""

    def __init__(self, dealer: Dealer, tiles: Sequence[ClippedTile]) -> None:
        self.tiles = tiles
        self._dealer = dealer
        self._block = block_name(tiles[0].tile)
        self._areas: dict[float, list[shapely.Geometry]] = {}
        self._places: dict[str, _Places] = {}
        self._listings: dict[str, Listing] = {}

    def listing(self, sensor: str) -> Listing:
        if sensor not in self._listings:
            self._listings[sensor] = self._dealer.listings.of(sensor, self._block)
        return self._listings[sensor]

    def composites(self, months: Sequence[Month] = ()) -> list[list[Composite]]:
        """Each tile's, as if nothing were stored."""
        columns = [self.recipes(sensor_month) for sensor_month in self._dealer.sensor_months(months)]
        return [[recipes[index].at(clipped) for recipes in columns] for index, clipped in enumerate(self.tiles)]

    def recipes(self, sensor_month: SensorMonth) -> list[Recipe]:
        """One for each tile."""
        listing = self.listing(sensor_month.sensor)
        of_month = listing.of_month(sensor_month.month)
        places = self._places_for(listing)
        known: dict[object, Recipe] = {}
        by_place = []
        for place, directions in places.directions.items():
            scenes = [scene for scene in of_month if scene.outline in place.outlines]
            key = tuple(map(id, scenes)), place.outline_text, place.described
            if key not in known:
                known[key] = self._recipe(listing, sensor_month.month, scenes, place, directions)
            by_place.append(known[key])
        return [by_place[number] for number in places.of_tiles]

    def _places_for(self, listing: Listing) -> _Places:
        sensor = listing.source.sensor
        if sensor.name in self._places:
            return self._places[sensor.name]
        if sensor.halo_metres not in self._areas:
            self._areas[sensor.halo_metres] = [clipped.area(sensor.halo_metres) for clipped in self.tiles]
        places = _Places({}, [])
        numbers: dict[_Place, int] = {}
        for clipped, area in zip(self.tiles, self._areas[sensor.halo_metres], strict=True):
            tile = clipped.tile
            directions = directions_in(self._dealer.directions, tile.zone, tile.bounds) if sensor.has_directions else {}
            place = _Place(listing.touching(area), clipped.outline_text, tuple(described(directions, tile)))
            places.directions.setdefault(place, directions)
            places.of_tiles.append(numbers.setdefault(place, len(numbers)))
        self._places[sensor.name] = places
        return places

    def _recipe(
        self,
        listing: Listing,
        month: Month | None,
        scenes: Sequence[Scene],
        place: _Place,
        directions: Mapping[Square, Choice],
    ) -> Recipe:
        source = listing.source
        sensor = source.sensor
        settings = sensor.settings(source)
        if sensor.has_directions:
            in_use = {direction for choice in directions.values() for direction in choice.in_use}
            scenes = [scene for scene in scenes if scene.direction in in_use]
            settings = place.described if settings is None else [settings, place.described]

        def provenance_with(used: Sequence[Scene]) -> Provenance:
            inputs = {
                "the sensor": sensor.name,
                "`region`": place.outline_text,
                "the source's settings": settings,
                "its scenes or their files": listing.fingerprints(used),
            }
            metres = self.tiles[0].tile.zone.metres
            resolution = {"`grid.resolution`": None if metres == DEFAULT_METRES else metres}
            return Provenance.of(inputs, sensor.version, self._dealer.redone[month], resolution)

        listed = listing.listed(scenes)
        provenance = provenance_with(listed)
        with_all = provenance if len(listed) == len(scenes) else provenance_with(scenes)
        return Recipe(source, month, tuple(listed), provenance, with_all.fingerprint, listing.gone(scenes), directions)

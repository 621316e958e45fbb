"""What the cube has of some tiles, and what it should have. Any process can find that out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.keeping import KeptMonths
from prestomap.pipeline.cube.recipes import Deal, Dealer, Recipe, SensorMonth
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import ClippedTile, Tile, Zone
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Record
from prestomap.stac.months import Month


@dataclass(frozen=True)
class TileSource:
    """A tile to read. It has `composites` if that must be from the scenes, and None if the cube has all of it."""

    clipped: ClippedTile
    composites: Sequence[Composite] | None = None

    @property
    def tile(self) -> Tile:
        return self.clipped.tile


@dataclass(frozen=True)
class CubeTile:
    """A tile with its composites for some months."""

    clipped: ClippedTile
    composites: Sequence[Composite]

    @property
    def tile(self) -> Tile:
        return self.clipped.tile

    @property
    def source(self) -> TileSource:
        is_stored = all(composite.is_stored for composite in self.composites)
        return TileSource(self.clipped, None if is_stored else self.composites)

    def fingerprint(self, months: Sequence[Month], weather: Mapping[Month, str]) -> str:
        """Of everything that its series of some of the months are read from."""
        wanted = {None, *months}
        composites = [composite.fingerprint for composite in self.composites if composite.month in wanted]
        return tile_fingerprint(self.clipped, composites, [data for month, data in weather.items() if month in wanted])


def tile_fingerprint(clipped: ClippedTile, composites: Iterable[str], weather: Iterable[str]) -> str:
    return fingerprint(clipped.outline_text, [*composites, *weather])


class SheetMonth(NamedTuple):
    """One record of the cube, with those of its tiles that were asked for: their `rows` in the deal, and their recipes.

    `stored` has for each the provenance of what the cube has, if that is to be used.
    """

    key: str
    record: Record
    rows: range
    recipes: Sequence[Recipe]
    stored: Sequence[Provenance | None]


class SheetsInCube:
    """Holds the recipes of some tiles of one block against the records. The tiles must come sheet by sheet."""

    def __init__(self, deal: Deal, arrays: ZoneArrays) -> None:
        self.kept = KeptMonths()
        self.names = [clipped.tile.name for clipped in deal.tiles]
        self._deal = deal
        self._arrays = arrays
        self._sheets: list[range] = []
        for _, tiles in groupby(deal.tiles, lambda clipped: clipped.tile.sheet()):
            start = self._sheets[-1].stop if self._sheets else 0
            self._sheets.append(range(start, start + len(list(tiles))))

    def look_up(self, wanted: Mapping[SensorMonth, Sequence[Recipe]]) -> list[SheetMonth]:
        """Sheet by sheet, for each sensor and month in turn."""
        asked = [(sensor_month, rows) for sensor_month in wanted for rows in self._sheets]
        keys = [self._key(sensor_month, rows) for sensor_month, rows in asked]
        records = self._arrays.records.output.each(self._arrays.records.read, keys)
        sheets = []
        for (sensor_month, rows), key, record in zip(asked, keys, records, strict=True):
            recipes = wanted[sensor_month][rows.start : rows.stop]
            sheets.append(SheetMonth(key, record, rows, recipes, self._stored(sensor_month, rows, recipes, record)))
        return sheets

    def _key(self, sensor_month: SensorMonth, rows: range) -> str:
        shard = Shard(self._deal.tiles[rows.start].tile.box, sensor_month.month)
        return self._arrays.record_key(sensor_month.sensor, shard)

    def _stored(
        self, sensor_month: SensorMonth, rows: range, recipes: Sequence[Recipe], record: Record
    ) -> list[Provenance | None]:
        listing = self._deal.listing(sensor_month.sensor)
        stored: list[Provenance | None] = []
        for row, recipe in zip(rows, recipes, strict=True):
            entry = record.entries.get(self.names[row])
            if entry and self.kept.use_stored(entry, recipe.provenance, listing, sensor_month.month):
                stored.append(entry.provenance)
            else:
                stored.append(None)
        return stored


@dataclass(frozen=True)
class Contents:
    """`zones` is empty if the job keeps no cube."""

    dealer: Dealer
    zones: Mapping[Zone, ZoneArrays]

    def tiles(self, tiles: Sequence[ClippedTile], months: Sequence[Month] = ()) -> list[CubeTile]:
        """Some of one block, in its order, for the job's period or for other `months`."""
        deal = Deal(self.dealer, tiles)
        if not self.zones:
            return list(map(CubeTile, tiles, deal.composites(months)))
        composites: list[list[Composite]] = [[] for _ in tiles]
        recipes = {sensor_month: deal.recipes(sensor_month) for sensor_month in self.dealer.sensor_months(months)}
        for sheet in SheetsInCube(deal, self.zones[tiles[0].tile.zone]).look_up(recipes):
            for row, recipe, stored in zip(sheet.rows, sheet.recipes, sheet.stored, strict=True):
                composites[row].append(recipe.at(tiles[row], stored))
        return list(map(CubeTile, tiles, composites))

    def tile(self, clipped: ClippedTile, months: Sequence[Month] = ()) -> CubeTile:
        return self.tiles([clipped], months)[0]

"""The job's pixels, as the driver knows them: which scenes they come from, what is stored, and their fingerprints."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from prestomap.pipeline.cube import growth, retention
from prestomap.pipeline.cube.composite import Composite, product_of
from prestomap.pipeline.cube.dropped import DroppedScene, DroppedScenes
from prestomap.pipeline.cube.ingest import CompositeTask, in_bundles
from prestomap.pipeline.cube.keeping import KeptMonths
from prestomap.pipeline.cube.mask import NO_MASK, Mask, make_mask
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.cube.search import LabelMonths, Refresh
from prestomap.pipeline.cube.series import CubeReader, TileSource
from prestomap.pipeline.cube.weather import Weather
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, ClippedTile, Grid, Tile, TileFingerprints
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import Shard
from prestomap.pipeline.storage.grid_file import remember_grid
from prestomap.pipeline.storage.records import Record, TaskResults
from prestomap.pipeline.storage.store import Store
from prestomap.stac.months import Month

log = logging.getLogger(__name__)

_DROPPED_NAMED = 20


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


class Cube:
    """Nothing is searched or read until it is asked for. A job that keeps no cube reads its scenes through this too."""

    def __init__(
        self, run: Run, refresh: Refresh, label_months: LabelMonths | None = None, main: "Cube | None" = None
    ) -> None:
        self.run = run
        self._main = main
        self._beyond: list[Cube] = []
        self._refresh = refresh
        self._label_months = label_months
        self._kept = KeptMonths()
        self._built: set[Tile] | None = None
        self._is_whole = False
        self._has_told_dropped = False

    @cached_property
    def scenes(self) -> SceneIndex:
        return SceneIndex(self.run, self._refresh, self._label_months, self._main.scenes if self._main else None)

    def beyond(self, grid: Grid, period: Period, folder: str) -> "Cube":
        """For labels outside the region: the same sources, with searches of its own in a folder, and no store."""
        run = self.run
        aside = run.aside(run.job.only(run.job.sources, period), run.output.below(folder), grid)
        aside.redo = run.redo
        self._beyond.append(Cube(aside, self._refresh, main=self))
        return self._beyond[-1]

    @cached_property
    def weather(self) -> Weather:
        return Weather(self.run, self.scenes, self._kept)

    @cached_property
    def mask(self) -> Mask:
        return make_mask(self.run)

    @cached_property
    def store(self) -> Store | None:
        if self.run.job.cube.keep == "none":
            return None
        products = [product_of(source.sensor) for source in self.scenes.sources]
        source = self.scenes.weather_source
        weather = product_of(source.sensor) if source and self.weather.cells else None
        store = growth.with_room_for(self.run, products, weather, self.weather.cells)
        retention.finish_deleting(self.run, store)
        return store

    @cached_property
    def reader(self) -> CubeReader:
        sensors = [source.sensor for source in self.scenes.sources]
        layers = [layer for sensor in sensors for layer in product_of(sensor).layers]
        imagery = [variable for sensor in sensors if sensor.is_imagery for variable in sensor.variables]
        return CubeReader(
            self.run.output,
            self.store.zones if self.store else {},
            self.scenes.months,
            {layer.name: layer for layer in layers},
            tuple(variable.name for variable in imagery if not variable.is_count),
            self.weather.cells,
            self.run.job.network,
            self.scenes.directions,
        )

    @property
    def failed_tiles(self) -> set[Tile]:
        return self.run.outcome("cube").failed_tiles

    def build(self, only: Collection[Tile] | None = None) -> None:
        """Bring the cube up to date, or `only` some of its tiles. A tile that fails does not stop the others.

        A job that keeps no cube gets only its weather here.
        """
        if self._is_whole or (self._built is not None and only is not None and self._built.issuperset(only)):
            return
        self.run.outcome("cube")
        remember_grid(self.run.output, self.run.grid)
        searches = self.scenes.searches
        mask = self.mask
        try:
            self.weather.reduce()
            if self.store:
                self.weather.copy_into(self.store)
                self._composite(self.store, NO_MASK if self.run.job.reads_chips else mask, only)
        except Exception:
            searches.mark_failed()
            raise
        self._kept.tell()
        self._built = set(only or ())
        self._is_whole = only is None
        vars(self).pop("fingerprints", None)
        if self.failed_tiles:
            searches.mark_failed()
        elif self._is_whole:
            searches.mark_built()
        if self._is_whole and self.store:
            directed = [source.kind for source in self.scenes.sources if source.sensor.has_directions]
            by_square = {square: choice.direction for square, choice in self.scenes.directions.items()}
            directions = {f"{name}_directions": by_square for name in directed}
            self.store.change(complete=not self.failed_tiles, attributes=self.store.manifest.attributes | directions)

    def dropped_scenes(self) -> list[DroppedScene]:
        """Those that the job's months do without. A scene that has been mended or excluded since is forgotten."""
        notes = DroppedScenes(self.run.output)
        blocks = {block.name: block for block in self.run.grid.blocks}
        sensors = {source.kind for source in self.scenes.sources}
        standing = []
        for note in notes.of_months(self.scenes.all_months):
            if note.sensor in sensors and note.block in blocks:
                listing = self.scenes.listing(note.sensor, blocks[note.block])
                stamps = {scene.id: scene.stamp for scene in listing.listed(listing.scenes)}
                if stamps.get(note.id) == note.stamp:
                    standing.append(note)
                else:
                    notes.forget([note])
        return standing

    def tell_dropped(self) -> None:
        """After all that reads scenes."""
        if self._has_told_dropped or "scenes" not in vars(self):
            return
        self._has_told_dropped = True
        for cube in self._beyond:
            cube.tell_dropped()
        dropped = self.dropped_scenes()
        for note in dropped[:_DROPPED_NAMED]:
            log.warning("%s: %s is left out of %s: %s.", note.sensor, note.id, note.month, note.reason)
        if dropped:
            log.warning(
                "In all, %s cannot be used, each named in %s/. If one is mended, give `--redo cube --month MONTH`.",
                counted(len(dropped), "scene"),
                names.DROPPED,
            )
            self.run.outcome("cube").details["dropped"] = {note.id: note.reason for note in dropped}

    def drop_other_months(self) -> None:
        """The last step of a run, so that one that fails deletes nothing."""
        if self._is_whole and self.store and not self.run.has_failures and not self.run.only_checks:
            self.run.outcome("cube").details["deleted_months"] = retention.drop_other_months(self.run, self.store)

    def tiles(self, only: Collection[Tile] | None = None, months: Sequence[Month] = ()) -> Iterator[CubeTile]:
        """For the job's period, or for other `months`."""
        for _, tiles, _ in self._sheets(only, months):
            yield from tiles

    def tile_sources(self) -> Iterator[TileSource]:
        """Of every tile, once the cube is built."""
        if self.store is None:
            return (tile.source for tile in self.tiles())
        return (TileSource(clipped) for block in self.run.grid.blocks for clipped in block.clipped_tiles())

    def fingerprint(self, tile: CubeTile, months: Sequence[Month] = ()) -> str:
        """Of everything that a tile's series are read from, in the job's period or in other `months`."""
        wanted = {None, *(months or self.scenes.months)}
        composites = [composite.fingerprint for composite in tile.composites if composite.month in wanted]
        weather = [data for month, data in self.weather.fingerprints.items() if month in wanted]
        return fingerprint(tile.clipped.outline_text, composites + weather)

    @cached_property
    def fingerprints(self) -> TileFingerprints:
        """Of every tile, in the job's period."""
        fingerprints = TileFingerprints(self.run.grid)
        for tile in self.tiles():
            fingerprints[tile.tile] = self.fingerprint(tile)
        return fingerprints

    def _composite(self, store: Store, mask: Mask, only: Collection[Tile] | None) -> None:
        tiles = sum(map(mask.keeps, self.run.grid.each_tile() if only is None else only))
        total = tiles * self.scenes.composites_per_tile
        step = Step("cube", total, "composites", "cube", may_fail=True, cpus=self.scenes.cpus, is_thread_safe=True)

        def note_gone(task: CompositeTask, gone: list[str]) -> None:
            if gone:
                self._kept.note(task.first.sensor.name, task.first.month, gone, is_stale=True)

        run_tasks(
            self.run,
            step,
            self._tasks(store, mask, only),
            self.run.job.network,
            regroup=in_bundles,
            collect=note_gone,
            before_first=lambda: store.change(complete=False),
        )

    def _tasks(self, store: Store, mask: Mask, only: Collection[Tile] | None) -> Iterator[CompositeTask]:
        for block, tiles, records in self._sheets(only, ()):
            by_record: defaultdict[str, dict[str, Composite]] = defaultdict(dict)
            for tile in tiles:
                if mask.keeps(tile.tile):
                    for composite in tile.composites:
                        by_record[self._record_key(store, composite)][tile.tile.name] = composite
            for key, composites in by_record.items():
                wanted = {name: composite.provenance for name, composite in composites.items()}
                origins = self.scenes.searches.files[next(iter(composites.values())).source.kind].origins
                results = TaskResults(store.records, key, wanted, records[key])
                yield CompositeTask(composites, origins, store.zones[block.extent.zone], results=results)

    def _sheets(
        self, only: Collection[Tile] | None, months: Sequence[Month]
    ) -> Iterator[tuple[Block, list[CubeTile], dict[str, Record]]]:
        """Each sheet's tiles, and its records by their keys."""
        grid = self.run.grid
        blocks = grid.blocks if only is None else grid.blocks_holding(only)
        for block in blocks:
            for _, pairs in groupby(self.scenes.composites(block, only, months), lambda pair: pair[0].tile.sheet()):
                tiles = [CubeTile(clipped, composites) for clipped, composites in pairs]
                if self.store is None:
                    yield block, tiles, {}
                    continue
                keys = [self._record_key(self.store, composite) for composite in tiles[0].composites]
                records = dict(zip(keys, self.run.output.each(self.store.records.read, keys), strict=True))
                yield block, [self._as_stored(tile, block, list(records.values())) for tile in tiles], records

    def _as_stored(self, tile: CubeTile, block: Block, records: Sequence[Record]) -> CubeTile:
        """With the provenance of what the cube has, for each composite of which that is to be used."""
        composites = []
        for composite, record in zip(tile.composites, records, strict=True):
            entry = record.entries.get(tile.tile.name)
            listing = self.scenes.listing(composite.source.kind, block)
            if entry and self._kept.use_stored(entry, composite.provenance, listing, composite.month):
                stored = entry.provenance
                composites.append(replace(composite, provenance=stored, fingerprint=stored.fingerprint, is_stored=True))
            else:
                composites.append(composite)
        return CubeTile(tile.clipped, composites)

    @staticmethod
    def _record_key(store: Store, composite: Composite) -> str:
        shard = Shard(composite.tile.box, composite.month)
        return store.zones[composite.tile.zone].record_key(composite.sensor.name, shard)

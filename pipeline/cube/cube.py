"""The job's pixels, as the driver knows them: which scenes they come from, what is stored, and their fingerprints."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from prestomap.pipeline.cube import growth, retention
from prestomap.pipeline.cube.block_search import LabelMonths
from prestomap.pipeline.cube.composite import product_of
from prestomap.pipeline.cube.contents import Contents, CubeTile
from prestomap.pipeline.cube.dropped import DroppedScene, DroppedScenes
from prestomap.pipeline.cube.ingest import IngestContext
from prestomap.pipeline.cube.keeping import KeptMonths
from prestomap.pipeline.cube.lookups import LookedUp, LookUpTask
from prestomap.pipeline.cube.mask import NO_MASK, Mask, make_mask
from prestomap.pipeline.cube.review import CubeReview, CubeVerdict, ReviewContext
from prestomap.pipeline.cube.scene_index import SceneIndex
from prestomap.pipeline.cube.search import Refresh
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.cube.weather import Weather
from prestomap.pipeline.fingerprint import digest
from prestomap.pipeline.grid import Block, Grid, Tile, TileFingerprints
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.reviews import review, reviewed_again, run_due
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step
from prestomap.pipeline.runtime.summarising import inputs_of, planning, summarise
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.grid_file import remember_grid
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.summaries import Summaries
from prestomap.stac.months import Month

log = logging.getLogger(__name__)

_DROPPED_NAMED = 20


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
        self._fingerprints: TileFingerprints | None = None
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

    @property
    def contents(self) -> Contents:
        return Contents(self.scenes.dealer, self.store.zones if self.store else {})

    @cached_property
    def reader(self) -> CubeReader:
        sensors = [source.sensor for source in self.scenes.sources]
        layers = [layer for sensor in sensors for layer in product_of(sensor).layers]
        imagery = [variable for sensor in sensors if sensor.is_imagery for variable in sensor.variables]
        return CubeReader(
            self.run.output,
            self.contents,
            {layer.name: layer for layer in layers},
            tuple(variable.name for variable in imagery if not variable.is_count),
            self.weather.cells,
            self.run.job.network,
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
        self.mask  # noqa: B018  (its faults are none of the search's)
        self._fingerprints = None
        try:
            self.weather.reduce()
            if self.store:
                self.weather.copy_into(self.store)
                self._composite(self.store, only)
        except Exception:
            searches.mark_failed()
            raise
        self._kept.tell()
        self._built = set(only or ())
        self._is_whole = only is None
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
        blocks = {block.name for block in self.run.grid.blocks}
        sensors = {source.kind for source in self.scenes.sources}
        of_months = notes.of_months(self.scenes.all_months)
        own = [note for note in of_months if note.sensor in sensors and note.block in blocks]
        standing = self.scenes.still_listed(own)
        notes.forget(set(own) - set(standing))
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

    def has_stored(self, tile: Tile) -> bool:
        """Whether a tile is known to be in the store, for all of the period."""
        is_built = self._is_whole or tile in (self._built or ())
        is_wanted = self._stored_mask.keeps(tile) and tile not in self.failed_tiles
        return self.store is not None and is_built and is_wanted and not self.run.only_checks

    def tiles(self, only: Collection[Tile]) -> Iterator[CubeTile]:
        """Of a few scattered tiles, for the job's period. The driver itself finds them."""
        for block in self.run.grid.blocks_cut_to(only):
            yield from self.contents.tiles(list(block.clipped_tiles()))

    def fingerprint(self, tile: CubeTile) -> str:
        return tile.fingerprint(self.scenes.months, self.weather.fingerprints)

    @property
    def fingerprints(self) -> TileFingerprints:
        """Of everything that each tile's series of the job's period are read from."""
        if self._fingerprints is None:
            self._fingerprints = self._table(self._review(self._reviews(None)))
        return self._fingerprints

    def look_up(self, name: str, starts: Mapping[Tile, Collection[str]]) -> list[tuple[Block, LookedUp]]:
        """The same for some tiles, and for the series from each of their `starts`. Each asker has a `name`."""
        weather = self.weather.fingerprints
        whole_blocks = {block.name: block for block in self.run.grid.blocks}
        tasks = []
        for block in self.run.grid.blocks_cut_to(starts):
            asked = {tile.name: sorted(starts[tile]) for tile in block.each_tile()}
            task = LookUpTask(
                summaries=self._summaries,
                name=f"{name}/{block.name}",
                inputs=inputs_of(self.scenes.fingerprint(whole_blocks[block.name]), list(weather.items()), asked),
                is_saved=not self.run.is_small,
                block=block,
                starts=asked,
            )
            tasks.append(task)
        answers = summarise(self.run, planning(name), tasks, ReviewContext(self.contents, weather))
        return [(task.block, answer) for task, answer in zip(tasks, answers, strict=True)]

    @property
    def _stored_mask(self) -> Mask:
        """Chips reach beyond the job's mask."""
        return NO_MASK if self.run.job.reads_chips else self.mask

    @property
    def _summaries(self) -> Summaries:
        return self.store.records.summaries if self.store else Summaries(self.run.output, names.PLANS)

    def _composite(self, store: Store, only: Collection[Tile] | None) -> None:
        run = self.run
        reviews = self._reviews(only)
        verdicts = self._review(reviews)
        step = Step("cube", 0, "composites", "cube", may_fail=True, cpus=self.scenes.cpus, is_thread_safe=True)
        context = IngestContext(self.contents, run.job.network)
        failed_before = run.outcome("cube").failed
        run_due(run, step, reviews, verdicts, context, before_first=lambda: store.change(complete=False))
        if not run.only_checks:
            failed = run.outcome("cube").failed - failed_before
            verdicts = reviewed_again(run, "cube", reviews, verdicts, self._review_context, failed)
        for verdict in verdicts:
            for kept in verdict.kept_months:
                self._kept.note(kept.sensor, kept.month, kept.gone, kept.is_stale)
        if only is None:
            self._fingerprints = self._table(verdicts)

    def _reviews(self, only: Collection[Tile] | None) -> list[CubeReview]:
        grid = self.run.grid
        whole_blocks = {block.name: block for block in grid.blocks}
        weather = list(self._weather_of_period.values())
        reviews = []
        for block in grid.blocks if only is None else grid.blocks_cut_to(only):
            whole = whole_blocks[block.name]
            wanted = digest(self._stored_mask.keeps_in(whole).tobytes())
            block_review = CubeReview(
                summaries=self._summaries,
                name=f"cube/{block.name}",
                inputs=inputs_of(self.scenes.fingerprint(whole), weather, wanted),
                is_saved=not self.run.is_small,
                block=block,
                wanted=self._stored_mask.keeps_in(block),
                sensor_months=self.scenes.dealer.sensor_months(),
                whole=only is None,
            )
            reviews.append(block_review)
        return reviews

    def _review(self, reviews: Sequence[CubeReview]) -> list[CubeVerdict]:
        return review(self.run, "cube", reviews, self._review_context)

    @property
    def _review_context(self) -> ReviewContext:
        return ReviewContext(self.contents, self._weather_of_period)

    @property
    def _weather_of_period(self) -> dict[Month, str]:
        return {month: data for month, data in self.weather.fingerprints.items() if month in self.scenes.months}

    def _table(self, verdicts: Sequence[CubeVerdict]) -> TileFingerprints:
        fingerprints = TileFingerprints(self.run.grid.extents)
        for block, verdict in zip(self.run.grid.blocks, verdicts, strict=True):
            fingerprints.set_block(block, verdict.fingerprints)
        return fingerprints

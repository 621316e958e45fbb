"""A job's scenes as the driver knows them: by block, and only by their fingerprints."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from prestomap.pipeline.cube.block_search import LabelMonths
from prestomap.pipeline.cube.choosing_directions import choose_directions
from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.directions import Directions, SavedDirections, of_block, remember_directions
from prestomap.pipeline.cube.dropped import DroppedScene
from prestomap.pipeline.cube.holes import Holes
from prestomap.pipeline.cube.listing import Listings
from prestomap.pipeline.cube.recipes import Deal, Dealer
from prestomap.pipeline.cube.search import Refresh, Searches
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Tile
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.summarising import SummaryTask, planning, summarise
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import STATIC
from prestomap.pipeline.storage.summaries import Summary


class SceneIndex:
    """
    Attributes:
        sources: Those that are composited on the grid, which is all but the weather.
        all_months: The period's and the labels'.
        main: The job's own, if these are the scenes of labels outside its region. A source may then have none.
    """

    def __init__(
        self, run: Run, refresh: Refresh, label_months: LabelMonths | None = None, main: "SceneIndex | None" = None
    ) -> None:
        self.run = run
        self.main = main
        self.searches = Searches.of(run, refresh, label_months or {}, may_be_empty=main is not None)
        self.months = run.job.period.each_month
        further = [month for months in self.searches.label_months.values() for month in months]
        self.all_months = tuple(sorted({*self.months, *further}))
        every_source = [files.source for files in self.searches.files.values()]
        self.sources = [source for source in every_source if not source.sensor.has_own_grid]
        self.weather_source = next((source for source in every_source if source.sensor.has_own_grid), None)
        spellings = (run.output.read_json(names.ADOPTED_SCENES) or {}).get("spellings", {})
        self.listings = Listings(self.searches.files, self.all_months, spellings, self.searches.private_hrefs)
        self._fingerprints = self.searches.fingerprints(self.listings)
        self._directed = next((source for source in self.sources if source.sensor.has_directions), None)
        if main is None:
            findings = self.searches.findings
            if self._directed:  # Only the scenes of the direction in use at a place cover it.
                _, holes = self._chosen
                self.searches.findings = findings | {
                    self._directed.kind: findings[self._directed.kind].with_holes(holes)
                }
            for source in every_source:
                self.searches.findings[source.kind].tell(source)

    @property
    def cpus(self) -> float:
        """For a task that reads scenes. Two share a core where they would wait for a network."""
        return 1 if all(self.searches.files[source.kind].local_folder for source in self.sources) else 0.5

    @cached_property
    def directions(self) -> Directions:
        """Once they are used, the output keeps to them."""
        directions, _ = self._chosen
        if self._directed:
            remember_directions(self.run.output, self._directed, directions)
        return directions

    @cached_property
    def _chosen(self) -> tuple[Directions, Holes]:
        source = self._directed
        if source is None:
            return {}, Holes()
        of_map = self.main._chosen[0] if self.main else {}
        return choose_directions(self.run, source, self.listings, self._fingerprints[source.kind], of_map)

    @cached_property
    def dealer(self) -> Dealer:
        redone = {month: self.run.redo.mark("cube", month or STATIC) for month in (None, *self.all_months)}
        return Dealer(self.listings, [source.kind for source in self.sources], self.months, self.directions, redone)

    def fingerprint(self, block: Block) -> str:
        """Of all that the recipes of a block's tiles are made from."""
        scenes = [self._fingerprints[source.kind][block.name] for source in self.sources]
        directions = SavedDirections.of(of_block(self.directions, block)).model_dump()
        return fingerprint(self._dealer_fingerprint, block.fingerprint, scenes, directions)

    @cached_property
    def _dealer_fingerprint(self) -> str:
        return self.dealer.fingerprint()

    def composites(self, tiles: Collection[Tile]) -> Iterator[list[Composite]]:
        """Of a few scattered tiles. The driver itself finds them."""
        for block in self.run.grid.blocks_cut_to(tiles):
            yield from Deal(self.dealer, list(block.clipped_tiles())).composites()

    def still_listed(self, notes: Sequence[DroppedScene]) -> list[DroppedScene]:
        """Those whose scenes the catalogue still has, with the same files."""
        by_search = defaultdict(list)
        for note in notes:
            by_search[f"{note.sensor}/{note.block}"].append(note)
        tasks = [_DroppedTask(name=name, notes=of_search) for name, of_search in by_search.items()]
        summaries = summarise(self.run, planning("dropped scenes"), tasks, self.listings)
        listed = {note for summary in summaries for note in summary.notes}
        return [note for note in notes if note in listed]


class _StillListed(Summary):
    notes: list[DroppedScene]


@dataclass(frozen=True, kw_only=True)
class _DroppedTask(SummaryTask[Listings, _StillListed]):
    kind = _StillListed

    notes: Sequence[DroppedScene]

    def summarise(self, shared: Listings, earlier: _StillListed | None) -> _StillListed:
        listing = shared.of(self.notes[0].sensor, self.notes[0].block)
        stamps = {scene.id: scene.stamp for scene in listing.listed(listing.scenes)}
        return _StillListed(notes=[note for note in self.notes if stamps.get(note.id) == note.stamp])

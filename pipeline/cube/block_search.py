"""What a worker does to search one source in one block."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import shapely
from pydantic import Field

from prestomap.pipeline.cube.directions import area_of_squares
from prestomap.pipeline.cube.findings import BlockFindings
from prestomap.pipeline.cube.listing import Listings, LostSearchError
from prestomap.pipeline.cube.saved_scenes import SceneFiles, private_hrefs_of
from prestomap.pipeline.errors import StaleError
from prestomap.pipeline.fingerprint import digest, fingerprint
from prestomap.pipeline.grid import Block, Zone
from prestomap.pipeline.runtime.summarising import SummaryTask, inputs_of
from prestomap.pipeline.storage.summaries import Summary
from prestomap.stac import inventory
from prestomap.stac.months import Month
from prestomap.stac.scene import Inventory
from prestomap.stac.settings import Network
from prestomap.stac.stamps import local_stamp

# By the name of a block, the months outside the period that its labels need.
LabelMonths = Mapping[str, Collection[Month]]


class BlockSearch(Summary):
    """Its `inputs` are the id of the search, so that one that was cut short goes on where it was.

    Attributes:
        answer: The fingerprint of what was asked and listed. While that stays the same, so does all the rest.
        saved: That of the saved scenes, which take `size` bytes.
        private_hrefs: Those that hold secrets, and are never saved.
    """

    answer: str
    saved: str
    size: int
    has_local_files: bool
    findings: BlockFindings
    private_hrefs: str = Field(default="", exclude=True, repr=False)


@dataclass(frozen=True)
class SearchContext:
    """`parts` has the `region` by zone."""

    region: shapely.Geometry
    parts: Mapping[Zone, shapely.Geometry]
    period: Sequence[Month]
    label_months: LabelMonths
    network: Network


@dataclass(frozen=True, kw_only=True)
class SearchTask(SummaryTask[SearchContext, BlockSearch]):
    """A source with a grid of its own has no `block`."""

    kind = BlockSearch

    files: SceneFiles
    block: Block | None

    @property
    def block_name(self) -> str | None:
        return self.block.name if self.block else None

    def describe(self, result: str) -> str:
        return f"The search of {self.files.name(self.block_name)}"

    def summarise(self, shared: SearchContext, earlier: BlockSearch | None) -> BlockSearch:
        blocks = [self.block.name] if self.block else list(shared.label_months)
        further = {month for name in blocks for month in shared.label_months.get(name, ())}
        months = sorted({*shared.period, *further})
        area = self._area(shared)
        source = self.files.source
        listed = inventory.search(source, area, months, shared.network)

        asked = [source.model_dump(), self.files.origins, area.wkb_hex, self.block and self.block.fingerprint]
        answer = inputs_of(asked, shared.period, months, _fingerprint(listed))
        if earlier and earlier.answer == answer and earlier.size == self.files.size(self.block_name):
            search = earlier
        else:
            if earlier:
                self.withdraw()
            search = self._merged(listed, area, months, shared.period, answer)
        private_hrefs = private_hrefs_of(listed)
        return search.model_copy(
            update={"inputs": "" if private_hrefs else self.inputs, "private_hrefs": private_hrefs}
        )

    def _merged(
        self, listed: Inventory, area: shapely.Geometry, months: Sequence[Month], period: Sequence[Month], answer: str
    ) -> BlockSearch:
        """Put what the source has now into what is saved."""
        source = self.files.source
        scenes = self.files.updated(self.block_name, listed, area.buffer(source.sensor.halo_degrees), months)
        content = self.files.save(scenes, self.block_name)
        return BlockSearch(
            answer=answer,
            saved=digest(content),
            size=len(content),
            has_local_files=any(local_stamp(scene) != "" for scene in scenes.scenes),
            findings=BlockFindings.of(source, period, scenes, self.block),
        )

    def _area(self, shared: SearchContext) -> shapely.Geometry:
        if self.block is None:
            return shared.region
        if self.files.source.sensor.has_directions:  # A square's is chosen from all its scenes, whichever block asks.
            return area_of_squares(self.block, shared.parts[self.block.extent.zone])
        return self.block.region


def _fingerprint(listed: Inventory) -> str:
    scenes = "".join(f"{scene.description()}{scene.stamp} {local_stamp(scene)}" for scene in listed.scenes)
    return fingerprint(listed.origin, listed.left_out, listed.axes, digest(scenes.encode()))


class Look(Summary):
    """`scenes` is the fingerprint of a saved search, and of its local files as they are now."""

    scenes: str


@dataclass(frozen=True, kw_only=True)
class LookTask(SummaryTask[tuple[SearchContext, Listings], Look]):
    """Look at the local files of a saved search. If that is lost, `search` again."""

    kind = Look

    search: SearchTask

    def summarise(self, shared: tuple[SearchContext, Listings], earlier: Look | None) -> Look:
        context, listings = shared
        files = self.search.files
        block = self.search.block_name
        try:
            listing = listings.of(files.source.kind, block)
        except LostSearchError:
            if files.output.read_only:
                raise StaleError(f"{files.output.url(files.name(block))} is lost") from None
            self.search.withdraw()
            files.output.remove_file(files.name(block))
            self.search.run(context)
            listing = listings.of(files.source.kind, block)
        return Look(scenes=fingerprint(digest(files.output.read(files.name(block)) or b""), listing.fingerprint()))

"""The fingerprints of the series in some tiles, in any months. Workers find them, block by block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prestomap.pipeline.cube.review import ReviewContext
from prestomap.pipeline.grid import Block
from prestomap.pipeline.runtime.summarising import SummaryTask
from prestomap.pipeline.storage.summaries import Summary
from prestomap.stac.months import Month

# So many tiles' composites are in memory at a time.
_TILES_AT_ONCE = 512


class LookedUp(Summary):
    """
    Attributes:
        fingerprints: By the name of a tile, and the first month of a series.
        cut_off: The sensors and months that the cube lacks, and of which scenes are gone; and `gone` those scenes.
    """

    fingerprints: dict[str, dict[str, str]] = {}  # noqa: RUF012  (pydantic copies it)
    cut_off: set[str] = set()  # noqa: RUF012
    gone: set[str] = set()  # noqa: RUF012


@dataclass(frozen=True, kw_only=True)
class LookUpTask(SummaryTask[ReviewContext, LookedUp]):
    """`block` has only the tiles that are asked for, and `starts` the first months of each one's series."""

    kind = LookedUp

    block: Block
    starts: Mapping[str, Sequence[str]]

    def summarise(self, shared: ReviewContext, earlier: LookedUp | None) -> LookedUp:
        """Where scenes are gone the answer depends on what is stored, so it is not used again."""
        length = len(shared.contents.dealer.months)
        periods = {start: Month.parse(start).onwards(length) for starts in self.starts.values() for start in starts}
        months = sorted({month for period in periods.values() for month in period})
        clipped = list(self.block.clipped_tiles())
        answer = LookedUp(inputs=self.inputs)
        for first in range(0, len(clipped), _TILES_AT_ONCE):
            for tile in shared.contents.tiles(clipped[first : first + _TILES_AT_ONCE], months):
                starts = self.starts[tile.tile.name]
                fingerprints = {start: tile.fingerprint(periods[start], shared.weather) for start in starts}
                answer.fingerprints[tile.tile.name] = fingerprints
                for composite in tile.composites:
                    if composite.gone:
                        answer.inputs = ""
                    if composite.gone and not composite.is_stored:
                        answer.cut_off.add(f"{composite.sensor.name} {composite.month or ''}".strip())
                        answer.gone |= composite.gone
        return answer

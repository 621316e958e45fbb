"""What a worker finds out about one block of the cube: what is due there, and each tile's fingerprint."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.cube.contents import Contents, SheetMonth, SheetsInCube, tile_fingerprint
from prestomap.pipeline.cube.ingest import CompositeBatch, SpreadMonth
from prestomap.pipeline.cube.keeping import KeptMonth
from prestomap.pipeline.cube.recipes import Deal, Recipe, SensorMonth
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, joined
from prestomap.pipeline.runtime.reviews import Review, Verdict
from prestomap.stac.months import Month


class CubeVerdict(Verdict):
    """A piece of work is one sensor and month of a spread, and a unit is a composite.

    Attributes:
        fingerprints: Of every tile in the job's period, `joined`.
        settled: Each sensor and month that is stored just as it should be, with the fingerprint of its recipes.
            While those stay the same, its records are not read again.
    """

    fingerprints: str = ""
    settled: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)
    kept_months: list[KeptMonth] = []  # noqa: RUF012


class ReviewContext(NamedTuple):
    """`weather` has the fingerprint of each month."""

    contents: Contents
    weather: Mapping[Month, str]


@dataclass(frozen=True, kw_only=True)
class CubeReview(Review[ReviewContext, CubeVerdict]):
    """Of the tiles of a `block`, or if it is not `whole` of some. Those are to be stored that are `wanted`."""

    kind = CubeVerdict

    block: Block
    wanted: NDArray[np.bool_]
    sensor_months: Sequence[SensorMonth]
    whole: bool

    def standing(self) -> CubeVerdict | None:
        """A verdict on the whole block holds for any part of it."""
        verdict = super().standing()
        return verdict and verdict.model_copy(update={"kept": self._composites})

    @property
    def _composites(self) -> int:
        return int(self.wanted.sum()) * len(self.sensor_months)

    def summarise(self, shared: ReviewContext, earlier: CubeVerdict | None) -> CubeVerdict:
        deal = Deal(shared.contents.dealer, list(self.block.clipped_tiles()))
        verdict = CubeVerdict()
        if shared.contents.zones:
            in_cube = SheetsInCube(deal, shared.contents.zones[self.block.extent.zone])
            columns = self._held_against_records(deal, in_cube, earlier.settled if earlier else {}, verdict)
            verdict.kept_months = in_cube.kept.all()
        else:
            columns = [_fingerprints(deal.recipes(sensor_month)) for sensor_month in self.sensor_months]
        if self.whole:
            verdict.inputs = "" if verdict.due else self.inputs
            verdict.fingerprints = joined(
                tile_fingerprint(clipped, [column[row] for column in columns], shared.weather.values())
                for row, clipped in enumerate(deal.tiles)
            )
        return verdict

    def _held_against_records(
        self, deal: Deal, in_cube: SheetsInCube, settled: Mapping[str, str], verdict: CubeVerdict
    ) -> list[list[str]]:
        """Fill in the verdict, and return for each sensor and month the fingerprint of every tile's composite."""
        sizes: Counter[int] = Counter()
        columns = []
        for number, sensor_month in enumerate(self.sensor_months):
            name = str(sensor_month)
            recipes = deal.recipes(sensor_month)
            column = _fingerprints(recipes)
            columns.append(column)
            wanted = fingerprint(self.block.fingerprint, self.wanted.tobytes().hex(), column)
            is_plain = not any(recipe.gone for recipe in recipes)
            if is_plain and settled.get(name) == wanted:
                verdict.settled[name] = wanted
                continue
            due = []
            for sheet in in_cube.look_up({sensor_month: recipes}):
                due += self._due_in(sheet, deal, column, verdict)
            sizes.update(self._spreads[row] * len(self.sensor_months) + number for row in due)
            if due:
                continue
            if self.whole and is_plain and not in_cube.kept.has(*sensor_month):
                verdict.settled[name] = wanted
            elif not self.whole and name in settled:
                verdict.settled[name] = settled[name]
        verdict.due = sorted(sizes)
        verdict.sizes = [sizes[piece] for piece in verdict.due]
        verdict.kept = self._composites - sizes.total()
        return columns

    def _due_in(self, sheet: SheetMonth, deal: Deal, column: list[str], verdict: CubeVerdict) -> list[int]:
        """The rows of the tiles that are due. The others get the fingerprint of what is stored."""
        due = []
        for row, recipe, stored in zip(sheet.rows, sheet.recipes, sheet.stored, strict=True):
            if stored:
                column[row] = stored.fingerprint
            elif self.wanted[row]:
                due.append(row)
                if not verdict.reason:
                    composite = recipe.at(deal.tiles[row])
                    verdict.reason = f"{composite}: {sheet.record.why_stale(composite.tile.name, recipe.provenance)}"
        return due

    @cached_property
    def _spreads(self) -> list[int]:
        return list(self.block.spreads.tolist())

    def batch(self, pieces: Sequence[int], sizes: Sequence[int]) -> CompositeBatch:
        spreads, numbers = np.divmod(pieces, len(self.sensor_months))
        rows = np.flatnonzero(self.wanted & (spreads[0] <= self.block.spreads) & (self.block.spreads <= spreads[-1]))
        firsts = np.searchsorted(self.block.spreads, spreads).tolist()
        spread_months = [
            SpreadMonth(self.block.tile(first).spread(), self.sensor_months[number])
            for first, number in zip(firsts, numbers.tolist(), strict=True)
        ]
        return CompositeBatch(spread_months, sizes, self.block.part(rows))


def _fingerprints(recipes: Sequence[Recipe]) -> list[str]:
    return [recipe.fingerprint for recipe in recipes]

"""What the period's maps are to be, as the driver knows them: their layers, and their patches."""

from collections.abc import Sequence
from dataclasses import dataclass

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.fingerprint import combined
from prestomap.pipeline.grid import TileFingerprints, joined
from prestomap.pipeline.mapping.patches import OverviewPatch, Patch, PredictedPatch, SmoothedPatch, TilePatch
from prestomap.pipeline.mapping.provenances import Provenances
from prestomap.pipeline.mapping.smoothing import Smoothing
from prestomap.pipeline.methods.protocols import FittedMap
from prestomap.pipeline.runtime.summarising import SummaryTask, planning, summarise
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.layout import ArrayLayout
from prestomap.pipeline.storage.summaries import Summaries, Summary


class MapPlan:
    """
    Attributes:
        maps: By name.
        predicted: The patches of the predictions; `smoothed` and `overviews` follow, the last level by level.
    """

    def __init__(self, cube: Cube, maps: Sequence[FittedMap]) -> None:
        run = cube.run
        self.cube = cube
        self.maps = {fitted.product.name: fitted for fitted in maps}
        self.layouts = {zone: ArrayLayout.of_maps(extent) for zone, extent in run.grid.extents.items()}
        products = {name: fitted.product for name, fitted in self.maps.items()}
        smoothings = {}
        for name, fitted in self.maps.items():
            if fitted.origin.smoothing:
                smoothing = Smoothing.of(fitted.product, fitted.origin.smoothing, run.grid.metres)
                products[name] = smoothing.raw
                smoothings[smoothing.smoothed.name] = smoothing
        halos = {name: fitted.halo for name, fitted in self.maps.items()}
        self.provenances = Provenances(
            cube.fingerprints, cube.mask, self.layouts, products, halos, smoothings, run.redo.mark("map")
        )
        self.products = self.provenances.products

        self.predicted = [PredictedPatch(block) for block in run.grid.blocks]
        self.smoothed = [SmoothedPatch(block) for block in run.grid.blocks if smoothings]
        self._find_fingerprints(self.predicted)
        self._find_fingerprints(self.smoothed)
        levels = max((layout.overview_levels for layout in self.layouts.values()), key=len)
        self.overviews = [self._overviews(level) for level in levels]

    def _overviews(self, level: int) -> list[OverviewPatch]:
        layouts = [layout for layout in self.layouts.values() if level in layout.overview_levels]
        return [patch for layout in layouts for patch in OverviewPatch.all_of(layout, level)]

    @property
    def patches(self) -> list[Sequence[Patch]]:
        """Every one. No two in one of these lists share a record."""
        return [self.predicted, self.smoothed, [patch for level in self.overviews for patch in level]]

    def _find_fingerprints(self, patches: Sequence[TilePatch]) -> None:
        run = self.cube.run
        tasks = [
            _FingerprintTask(
                summaries=Summaries(run.output, names.PLANS),
                name=patch.name,
                inputs=patch.inputs(self.provenances),
                is_saved=not run.is_small,
                patch=patch,
            )
            for patch in patches
        ]
        tables: dict[str, TileFingerprints] = {}
        for patch, summary in zip(patches, summarise(run, planning("the maps"), tasks, self.provenances), strict=True):
            for name, fingerprints in summary.by_product.items():
                if name not in tables:
                    tables[name] = TileFingerprints(run.grid.extents)
                tables[name].set_block(patch.block, fingerprints)
        self.provenances.fingerprints.update(tables)

    def version(self, name: str) -> str:
        """Of one map: it changes whenever any of its pixels may have."""
        smoothed = [key for key, smoothing in self.provenances.smoothings.items() if smoothing.raw.name == name]
        return combined(self.provenances.fingerprints[smoothed[0] if smoothed else name])


class _Fingerprints(Summary):
    """Those of a block's tiles, `joined`."""

    by_product: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class _FingerprintTask(SummaryTask[Provenances, _Fingerprints]):
    kind = _Fingerprints

    patch: TilePatch

    def summarise(self, shared: Provenances, earlier: _Fingerprints | None) -> _Fingerprints:
        wanted = [planned.wanted for planned in self.patch.plans(shared)]
        by_product = {name: joined(of_tile[name].fingerprint for of_tile in wanted) for name in wanted[0]}
        return _Fingerprints(inputs=self.inputs, by_product=by_product)

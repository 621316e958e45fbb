"""Land cover, as Dynamic World's classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prestomap.stac import coarse
from prestomap.stac.bands import LANDCOVER
from prestomap.stac.errors import SourceError
from prestomap.stac.item import Item
from prestomap.stac.months import Month
from prestomap.stac.parts import in_parts
from prestomap.stac.providers import LEGENDS
from prestomap.stac.raster import PixelGrid, Pixels, read_nearest
from prestomap.stac.scene import Scene
from prestomap.stac.sensor import CompositeRequest, Cost, Sensor, Variable
from prestomap.stac.settings import LandcoverSource, Network
from prestomap.stac.sources.passes import naming

CLASSES = ("water", "trees", "grass", "flooded vegetation", "crops", "shrub and scrub", "built", "bare", "snow and ice")


class LandcoverSensor(Sensor):
    name = "landcover"
    title = "land cover"
    credit = "WorldCover is by ESA, and the annual land use map by Impact Observatory."
    variables = (Variable(LANDCOVER, "uint8", attributes={"long_name": "land cover"}, classes=CLASSES),)
    is_timeless = True
    for_holes = "The sea has none. For land, try `collection: io-lulc-annual-v02` or `esa-worldcover`."
    cost = Cost(stored_bytes=0.1, read_bytes=0.1, seconds=0.02)

    def harmonise(self, item: Item, source: LandcoverSource) -> Scene:
        collection = str(item.json.get("collection") or source.collection)
        legend = source.classes or _legend_of(collection)
        known = {code: meaning for code, meaning in legend.items() if meaning < len(CLASSES)}
        asset = item.mapped_assets(source)[LANDCOVER].model_copy(update={"legend": known, "scale": 1.0, "offset": 0.0})
        # A yearly item can end at the first instant of the next year, so only its start says which year it is.
        return item.scene({LANDCOVER: asset}, time=item.span[0])

    def scenes_for(self, scenes: Sequence[Scene], month: Month | None) -> list[Scene]:
        return for_month(scenes, month) if month else []

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        # The first scene with a class counts, so their order must not be the caller's.
        request = replace(request, scenes=self.scenes_for(request.scenes, request.month))
        return in_parts(request, lambda part: composite(part.scenes, part.grid, part.network))


SENSOR = LandcoverSensor()


def _legend_of(collection: str) -> dict[int, int]:
    for prefix, legend in LEGENDS.items():
        if collection.startswith(prefix):
            return legend
    raise SourceError(
        f"The classes of `{collection}` are not known. Map them to Dynamic World's, as in `classes: {{10: 1, 40: 4}}`."
    )


def for_month(scenes: Sequence[Scene], month: Month) -> list[Scene]:
    """The scenes of the month's year, or of the nearest year that there is. Those nearest in time come first."""
    years = {scene.time.year for scene in scenes}
    nearest_year = min(years, key=lambda year: (abs(year - month.year), year), default=None)
    of_year = [scene for scene in scenes if scene.time.year == nearest_year]
    return sorted(of_year, key=lambda scene: (abs(scene.month - month), scene.id))


def composite(scenes: Sequence[Scene], grid: PixelGrid, network: Network) -> dict[str, Pixels]:
    """Class codes, and NaN where no scene has a class that Dynamic World knows. The first scene with one counts.

    Overviews are never read: a file does not say whether they hold the commonest code, or a meaningless mean of codes.
    """
    fine = grid.finest
    classes = np.full(fine.shape, np.nan, np.float32)
    for scene in scenes:
        asset = scene.assets[LANDCOVER]
        to_fill = np.isnan(classes) & fine.within(scene.reach)
        if to_fill.any():
            with naming(scene):
                codes = read_nearest(asset, fine, network)
            for code, meaning in (asset.legend or {}).items():
                classes[to_fill & (codes == code)] = meaning
    if grid.is_coarse:
        classes = coarse.block_commonest(classes, len(CLASSES), grid.factor)
    return {LANDCOVER: classes}

"""What the rest of the program knows about a kind of data. Each module of `sources` that names one implements it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol

import shapely

from prestomap.stac import providers
from prestomap.stac.item import Item
from prestomap.stac.months import Month
from prestomap.stac.raster import Mask, PixelGrid, Pixels
from prestomap.stac.scene import Inventory, Scene
from prestomap.stac.search import Search, harmonise
from prestomap.stac.settings import Network, Source

# A sensor is only ever given the subclass of `Source` that names it, so its methods may ask for that subclass.
SensorSource = Any


class ValidRange(NamedTuple):
    """Limits far beyond anything real, so that ice, cities and calm water pass. `remedy` ends the error message."""

    lowest: float
    highest: float
    unit: str = ""
    remedy: str = "Check the source's `scale` and `offset`."


@dataclass(frozen=True)
class Variable:
    """One array of a composite, and how a cube packs it.

    Attributes:
        dtype: The type that it is stored as.
        scale: The physical value of one stored unit, or None if it is stored as it is.
        attributes: CF's `long_name`, `standard_name` and `units`.
        classes: The names of the codes 0, 1, 2..., if it holds classes.
        is_count: Whether it counts observations, and so is no input to a model.
    """

    name: str
    dtype: str
    scale: float | None = None
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    classes: tuple[str, ...] = ()
    valid_range: ValidRange | None = None
    is_count: bool = False


@dataclass(frozen=True)
class Cost:
    """What a sensor costs at 10 m, for estimates.

    Attributes:
        stored_bytes: In the cube, for a pixel and month.
        read_bytes: From the provider, for a pixel and pass.
        seconds: Core-seconds for a million pixels of one pass.
        typical_passes: In a month, for a satellite.
        scene_pixels: The size of one scene, for a satellite.
    """

    stored_bytes: float
    read_bytes: float
    seconds: float
    typical_passes: float | None = None
    scene_pixels: float | None = None


@dataclass(frozen=True)
class CompositeRequest:
    """One composite to make. `month` is None for a sensor that is not monthly.

    `directions` has, for each pass direction, a (y, x) mask of the pixels that use it.
    """

    source: Source
    scenes: Sequence[Scene]
    month: Month | None
    grid: PixelGrid
    network: Network
    directions: Mapping[str, Mask] = field(default_factory=dict)


class Sensor(Protocol):
    """A kind of data, from its catalogue to its composites.

    A new one inherits from this class, and gives `name`, `title`, `variables` and `composite`. The defaults suit
    monthly rasters in a STAC catalogue.

    Attributes:
        name: Its key under `sources`.
        title: Its name within a sentence.
        credit: The sentence that its licence asks for.
        version: Raised when a change to compositing changes results, so that stored composites are made again.
        is_monthly: Whether it has a composite for each month, or one for all time.
        is_timeless: Whether it is searched without dates, as for a map that is dated when it was made.
        is_imagery: Whether a value counts as an observation of the pixel.
        has_own_grid: Whether it is searched once for the whole region, and kept on its own cells.
        has_directions: Whether a pixel must keep to one pass direction.
        halo_metres: How far beyond a grid a scene can still matter.
        halo_degrees: How far beyond a region to search, so that the halo is covered at any latitude.
        window_pixels: The side of the largest grid that should be composited at once.
        for_holes: What a user can do where the source has no scene.
        refused_collections: The collections that cannot be used, with the reason for each.
    """

    name: str
    title: str
    variables: tuple[Variable, ...]
    credit: str = ""
    version: int = 1
    is_monthly: bool = True
    is_timeless: bool = False
    is_imagery: bool = False
    has_own_grid: bool = False
    has_directions: bool = False
    halo_metres: float = 0
    halo_degrees: float = 0
    window_pixels: int = 1024
    cost: Cost = Cost(stored_bytes=0, read_bytes=0, seconds=0)
    for_holes: str = "Heads learn without it."
    refused_collections: Mapping[str, str] = {}

    @property
    def alternatives(self) -> str:
        """What a user can do when the source fails."""
        return f"To do without this source, set `{self.name}: null`."

    # Searching.

    def default_provider(self, last_month: Month) -> str:
        return providers.DEFAULT

    def find(self, search: Search) -> Inventory:
        """Everything usable that the source has for a region and some months."""
        listing = search.list_items()
        source = search.source.model_copy(update={"collection": listing.collection})
        scenes, left_out = harmonise(listing.items, source)
        return search.inventory(listing, scenes, left_out)

    def time_span(self, item: Item) -> tuple[datetime, datetime]:
        """The first and last moment that an item holds data for."""
        return item.time, item.time

    def harmonise(self, item: Item, source: SensorSource) -> Scene:
        """An item as a scene. `UnusableItemError` leaves the item out, and `SourceError` stops the job."""
        return item.scene(item.mapped_assets(source))

    def superseded(self, items: Sequence[Item]) -> dict[str, str]:
        """The ids of items that are older processings of another, each with the id that replaces it."""
        return {}

    # Dealing scenes out to composites.

    def scenes_for(self, scenes: Sequence[Scene], month: Month | None) -> list[Scene]:
        """Which of a block's scenes serve a month."""
        return [scene for scene in scenes if month is None or scene.month == month]

    def settings(self, source: SensorSource) -> object:
        """The settings that change a composite of the same scenes, for its fingerprint."""
        return None

    def fixed_direction(self, source: SensorSource) -> str | None:
        """The pass direction that the job forces, if any."""
        return None

    def better_direction(self, scenes: Sequence[Scene], area: shapely.Geometry) -> str | None:
        """The pass direction to use in an area of longitude and latitude, or None if no scene touches it."""
        return None

    # Reading.

    def composite(self, request: CompositeRequest) -> dict[str, Pixels]:
        """Each of `variables` as (y, x) in physical units, with NaN where there is no value.

        The grid may be coarser than the files: `coarse.read_mean` reads one at any resolution.
        """

    def probe_request(self, request: CompositeRequest, inventory: Inventory) -> CompositeRequest:
        """The request that tries a source out, from one for a single scene and a few pixels."""
        return request

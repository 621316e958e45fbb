"""Items after harmonising: all that a worker needs in order to read them, and nothing secret in what is saved."""

from datetime import datetime
from functools import cached_property
from typing import Any

import shapely
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, field_serializer

from prestomap.stac.months import Month

# Footprints are simplified, so pixels count up to this share of a scene's width beyond its footprint.
_FOOTPRINT_SLACK = 0.01


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Asset(Frozen):
    """One variable of a scene. Its physical value is number x scale + offset; where those are None, the file's hold.

    Attributes:
        href: A local path or a URL without query or password.
        private_href: The URL with them, if it had any. It is never saved.
        variable: The array's name, in a Zarr store.
        legend: Source classes to Dynamic World's, for land cover.
    """

    href: str
    private_href: str | None = Field(default=None, exclude=True, repr=False)
    band: int = 1
    variable: str | None = None
    scale: float | None = None
    offset: float | None = None
    nodata: float | None = None
    units: str | None = None
    legend: dict[int, int] | None = None

    def below(self, name: str) -> "Asset":
        """A file within it, if it is a folder."""
        folder, mark, query = (self.private_href or "").partition("?")
        private = f"{folder.rstrip('/')}/{name}{mark}{query}" if self.private_href else None
        return Asset(href=f"{self.href.rstrip('/')}/{name}", private_href=private)


class Scene(Frozen):
    """One item.

    Attributes:
        outline: The footprint in longitude and latitude, split at the antimeridian, as WKT.
        direction: The pass direction, for radar.
        step_days: The time that one value covers, for weather.
        revision: Changes when a store gains values for the scene's month.
        stamp: Changes when a remote file is replaced; see `stamps`. Only an `Inventory` saves it.
    """

    id: str
    time: datetime
    outline: str
    assets: dict[str, Asset]
    epsg: int | None = None
    platform: str = ""
    direction: str = ""
    step_days: float | None = None
    revision: str = ""
    stamp: str = Field(default="", exclude=True)

    def description(self) -> str:
        """The scene as JSON, without its stamp. Stored cubes are fingerprinted by this text, so it must not change."""
        return self.model_dump_json()

    @property
    def month(self) -> Month:
        return Month.of(self.time)

    @cached_property
    def footprint(self) -> shapely.Geometry:
        return shapely.from_wkt(self.outline)

    @cached_property
    def reach(self) -> shapely.Geometry:
        """Where the scene's pixels count. This, and not the tile that asks, decides, so tile size changes nothing."""
        return self.footprint.buffer(_FOOTPRINT_SLACK * self.footprint.area**0.5, join_style="mitre")


class Axes(Frozen):
    """The cell centres of a weather grid, in degrees."""

    latitude: tuple[float, ...]
    longitude: tuple[float, ...]


class Inventory(Frozen):
    """The result of searching one source.

    Attributes:
        origin: The collection and the catalogue, in words. Of a private catalogue's URL it has only the host.
        left_out: The ids of items that were listed and are not used, with the reason for each.
        axes: The source's grid, for weather.
        settings: The caller's own note of what was asked.
    """

    kind: str
    origin: str
    scenes: tuple[Scene, ...]
    left_out: dict[str, str] = {}
    axes: Axes | None = None
    settings: str = ""

    @field_serializer("scenes", mode="wrap")
    def _with_stamps(self, scenes: tuple[Scene, ...], serialise: SerializerFunctionWrapHandler) -> list[Any]:
        saved_scenes = zip(serialise(scenes), scenes, strict=True)
        return [saved | {"stamp": scene.stamp} for saved, scene in saved_scenes]

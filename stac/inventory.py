"""Search one source, and harmonise what it has for a region and a period."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import shapely

from prestomap.stac import footprint
from prestomap.stac.access import check_credentials
from prestomap.stac.bands import WEATHER
from prestomap.stac.catalog import Catalog, Span
from prestomap.stac.errors import ReadError, SourceError, UnusableItemError
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.privacy import public_site
from prestomap.stac.providers import DEFAULT, ERA5_PDS_LAST_MONTH, PROVIDERS, Provider, default_provider
from prestomap.stac.scene import Inventory, Scene
from prestomap.stac.settings import Network, OpticalSource, Source, WeatherSource
from prestomap.stac.sources import landcover, optical, radar, terrain, weather_scenes

_READERS: dict[str, Any] = {"s2": optical, "s1": radar, "dem": terrain, "landcover": landcover}
_REFUSED_COLLECTIONS = {"sentinel-1-grd": radar.UNCALIBRATED, "sentinel-2-l1c": optical.LEVEL_1C}
# These maps are dated when they were made, which has nothing to do with the job's period.
TIMELESS = ("dem", "landcover")
# Slope at the region's edge needs the terrain just beyond it, at any latitude.
_TERRAIN_MARGIN_DEGREES = 0.015

EXCLUDED = "the job excludes it"
TOO_CLOUDY = "it is cloudier than `max_cloud_cover`"
SUPERSEDED = "a newer processing replaces it"
ROUTINE_REASONS = (EXCLUDED, TOO_CLOUDY, SUPERSEDED)

WEATHER_ALTERNATIVES = (
    f"The alternatives are `weather: planetary-computer` (until {ERA5_PDS_LAST_MONTH}), `weather: agera5`, "
    "`weather: arco-era5`, `weather: {zarr: PATH}`, and `weather: null` to do without."
)


def search(source: Source, region: shapely.Geometry, months: Sequence[Month], network: Network) -> Inventory:
    """Everything usable that a source has for some ascending months, which may be nothing.

    An error says what to do instead.
    """
    try:
        inventory = _search(source, region, months, network)
        for asset in inventory.scenes[0].assets.values() if inventory.scenes else ():
            check_credentials(asset, network)
    except ReadError as error:
        raise ReadError(f"sources.{source.kind}: {error}. {alternatives(source)}", error.status) from None
    except SourceError as error:
        raise SourceError(f"sources.{source.kind}: {error} {alternatives(source)}") from None
    return inventory


def harmonise(items: Sequence[Item], source: Source) -> tuple[list[Scene], dict[str, str]]:
    """The usable items as scenes, and the reason why each of the others is left out."""
    scenes, left_out = {}, {}
    for item in items:
        if item.id in source.exclude:
            left_out[item.id] = EXCLUDED
        elif (
            isinstance(source, OpticalSource) and (item.properties.get("eo:cloud_cover") or 0) > source.max_cloud_cover
        ):
            left_out[item.id] = TOO_CLOUDY
        else:
            try:
                scenes[item.id] = _READERS[source.kind].harmonise(item, source)
            except UnusableItemError as error:
                left_out[item.id] = str(error)
    if isinstance(source, OpticalSource):
        twins = optical.superseded([item for item in items if item.id in scenes])
        left_out |= {old: f"{SUPERSEDED}: {new}" for old, new in twins.items()}
    return [scene for name, scene in scenes.items() if name not in left_out], left_out


def _search(source: Source, region: shapely.Geometry, months: Sequence[Month], network: Network) -> Inventory:
    provider = _provider(source, months)
    axes, left_out = None, dict[str, str]()
    if isinstance(source, WeatherSource) and (source.pattern or source.zarr or provider.form != "catalog"):
        location = source.pattern or source.zarr or provider.url
        origin = public_site(location)
        if source.pattern or (provider.form == "pattern" and not source.zarr):
            scenes, axes = weather_scenes.from_pattern(location, source, months, network)
        else:
            scenes, axes = weather_scenes.from_zarr([("zarr", asset_at(location), WEATHER)], source, months, network)
        left_out = {scene.id: EXCLUDED for scene in scenes if scene.id in source.exclude}
        scenes = [scene for scene in scenes if scene.id not in left_out]
    else:
        collection = source.collection or provider.collections[source.kind][0]
        if collection in _REFUSED_COLLECTIONS:
            raise SourceError(f"`{collection}` cannot be used. {_REFUSED_COLLECTIONS[collection]}")
        catalog = Catalog(source.catalog or provider.url, network, provider.page_size)
        origin = f"{collection} in {public_site(catalog.location)}"
        items, left_out = _items(catalog, collection, source, region, months)
        if isinstance(source, WeatherSource):
            left_out |= {item.id: EXCLUDED for item in items if item.id in source.exclude}
            stores = weather_scenes.stores_of([item for item in items if item.id not in left_out], source)
            if items and not stores and not left_out:
                raise SourceError(f"The items of {origin} have no Zarr asset.")
            scenes, axes = weather_scenes.from_zarr(stores, source, months, network)
        else:
            scenes, unusable = harmonise(items, source.model_copy(update={"collection": collection}))
            left_out |= unusable
    ordered = tuple(sorted(scenes, key=lambda scene: (scene.time, scene.id, *scene.assets)))
    return Inventory(kind=source.kind, origin=origin, scenes=ordered, left_out=left_out, axes=axes)


def _provider(source: Source, months: Sequence[Month]) -> Provider:
    """The named provider, else the one at the catalogue's address, else the default, whose names then serve."""
    if source.provider:
        return PROVIDERS[source.provider]
    if not (source.catalog or source.collection):
        return PROVIDERS[default_provider(source.kind, months[-1])]
    known = (each for each in PROVIDERS.values() if each.url == (source.catalog or "").rstrip("/"))
    return next((each for each in known if source.kind in each.collections), PROVIDERS[DEFAULT])


def _items(
    catalog: Catalog, collection: str, source: Source, region: shapely.Geometry, months: Sequence[Month]
) -> tuple[list[Item], dict[str, str]]:
    """The items that touch the region and the period, whatever else the catalogue returns, and the unreadable ones."""
    if source.kind == "dem":
        region = footprint.wrap(region.buffer(_TERRAIN_MARGIN_DEGREES, join_style="mitre"))
    runs = [list(run) for _, run in groupby(months, lambda month: month - months[0] - months.index(month))]
    spans = [(run[0].start, run[-1].end) for run in runs]
    asked: Sequence[Span | None] = [None] if source.kind in TIMELESS else spans
    shapely.prepare(region)
    items, unreadable = [], {}
    for item in {item.id: item for span in asked for item in catalog.items(collection, region, span)}.values():
        try:
            first, last = item.span if source.kind == "weather" else (item.time, item.time)
            timely = source.kind in TIMELESS or any(first < end and last >= start for start, end in spans)
            if timely and region.intersects(item.footprint):
                items.append(item)
        except UnusableItemError as error:
            unreadable[item.id] = str(error)
    return sorted(items, key=lambda item: item.id), unreadable


def nothing_usable(
    source: Source,
    origin: str,
    left_out: Mapping[str, Sequence[str]],
    region: shapely.Geometry,
    months: Sequence[Month],
) -> SourceError:
    """The error for a source without one usable scene. `left_out` has some ids for each reason."""
    if left_out:
        finding = f"No item of {origin} can be used. " + " ".join(f"{ids[0]}: {why}." for why, ids in left_out.items())
    else:
        box = ", ".join(f"{edge:.6g}" for edge in region.bounds)
        period = "" if source.kind in TIMELESS else f" from {months[0]} to {months[-1]}"
        finding = (
            f"There are no scenes of {origin} for the region [{box}]{period}. "
            "Check the period, and that the region is west, south, east, north."
        )
    return SourceError(f"sources.{source.kind}: {finding} {alternatives(source)}")


def alternatives(source: Source) -> str:
    return (
        WEATHER_ALTERNATIVES if source.kind == "weather" else f"To do without this source, set `{source.kind}: null`."
    )

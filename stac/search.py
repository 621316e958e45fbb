"""The steps of a search that sensors share: choosing the provider, listing its items and harmonising them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import shapely

from prestomap.stac import footprint
from prestomap.stac.catalog import Catalog
from prestomap.stac.errors import SourceError, UnusableItemError
from prestomap.stac.item import Item
from prestomap.stac.item_search import Span
from prestomap.stac.months import Month
from prestomap.stac.privacy import public_site
from prestomap.stac.providers import DEFAULT, PROVIDERS, Provider, provider_at
from prestomap.stac.scene import Axes, Inventory, Scene
from prestomap.stac.settings import Network, Source
from prestomap.stac.stamps import with_remote_stamps

# Reasons to leave an item out that need no warning.
EXCLUDED = "the job excludes it"
TOO_CLOUDY = "it is cloudier than `max_cloud_cover`"
SUPERSEDED = "a newer processing replaces it"


@dataclass(frozen=True)
class Listing:
    """What was found at a location. A store or a file pattern has no collection and no items.

    Attributes:
        items: Those that touch the region and the months, in the order of their ids.
        unreadable: The ids of items without a usable date or footprint, with the reason for each.
    """

    location: str = field(repr=False)
    collection: str | None = None
    items: Sequence[Item] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        site = public_site(self.location)
        return f"{self.collection} in {site}" if self.collection else site


@dataclass(frozen=True)
class Search:
    """One source, asked for a region of longitude and latitude and some ascending months."""

    source: Source
    region: shapely.Geometry
    months: Sequence[Month]
    network: Network

    @property
    def provider(self) -> Provider:
        """The named provider, else the one at the catalogue's address, else the default, whose names then serve."""
        source = self.source
        if source.provider:
            return PROVIDERS[source.provider]
        if not (source.catalog or source.collection):
            return PROVIDERS[source.sensor.default_provider(self.months[-1])]
        provider = provider_at(source.catalog or "")
        if provider and source.kind in provider.collections:
            return provider
        return PROVIDERS[DEFAULT]

    def list_items(self) -> Listing:
        """The items that touch the region and the months, whatever else the catalogue returns."""
        sensor = self.source.sensor
        collection = self._collection()
        location = self.source.catalog or self.provider.url
        catalog = Catalog(location, self.network, self.provider.page_size, self._asset_keys(location))
        region = self.region
        if sensor.halo_degrees:
            region = footprint.wrap(region.buffer(sensor.halo_degrees, join_style="mitre"))
        shapely.prepare(region)

        spans = _unbroken_spans(self.months)
        asked_spans: Sequence[Span | None] = [None] if sensor.is_timeless else spans
        returned = {item.id: item for span in asked_spans for item in catalog.items(collection, region, span)}

        items = []
        unreadable = {}
        for item in returned.values():
            if item.id in self.source.exclude and item.fault:
                unreadable[item.id] = EXCLUDED
                continue
            try:
                item.check()
                first, last = sensor.time_span(item)
                is_timely = sensor.is_timeless or any(first < end and last >= start for start, end in spans)
                if is_timely and region.intersects(item.footprint):
                    items.append(item)
            except UnusableItemError as error:
                unreadable[item.id] = str(error)
        return Listing(catalog.location, collection, sorted(items, key=lambda item: item.id), unreadable)

    def inventory(
        self, listing: Listing, scenes: Sequence[Scene], left_out: Mapping[str, str], axes: Axes | None = None
    ) -> Inventory:
        """The result of the search, from the scenes that a sensor made of a listing."""
        scenes = sorted(scenes, key=lambda scene: (scene.time, scene.id, *scene.assets))
        # The built-in providers give a scene a new id when they process it again.
        ask_servers = provider_at(listing.location) is None
        scenes = with_remote_stamps(scenes, listing.items, self.network, ask_servers)
        return Inventory(
            kind=self.source.kind,
            origin=listing.origin,
            scenes=tuple(scenes),
            left_out={**listing.unreadable, **left_out},
            axes=axes,
        )

    def _asset_keys(self, location: str) -> list[str]:
        """Those that are needed, if they are known for certain: from a built-in provider, in its own layout."""
        provider = provider_at(location)
        is_known = provider and all(variable in provider.assets for variable in self.source.variables)
        if not (provider and is_known) or self.source.assets:
            return []
        return [key for variable in self.source.variables for key in provider.assets[variable]]

    def _collection(self) -> str:
        offered = self.provider.collections.get(self.source.kind, ())
        if not (self.source.collection or offered):
            raise SourceError("No provider is known for it. Give its `catalog` and `collection`.")
        collection = self.source.collection or offered[0]
        refusal = self.source.sensor.refused_collections.get(collection)
        if refusal:
            raise SourceError(f"`{collection}` cannot be used. {refusal}")
        return collection


def harmonise(items: Sequence[Item], source: Source) -> tuple[list[Scene], dict[str, str]]:
    """The usable items as scenes, and the reason why each of the others is left out."""
    scenes = {}
    left_out = {}
    for item in items:
        if item.id in source.exclude:
            left_out[item.id] = EXCLUDED
            continue
        try:
            scenes[item.id] = source.sensor.harmonise(item, source)
        except UnusableItemError as error:
            left_out[item.id] = str(error)
    usable_items = [item for item in items if item.id in scenes]
    for old_id, new_id in source.sensor.superseded(usable_items).items():
        left_out[old_id] = f"{SUPERSEDED}: {new_id}"
    return [scene for item_id, scene in scenes.items() if item_id not in left_out], left_out


def _unbroken_spans(months: Sequence[Month]) -> list[Span]:
    """The start and end of each run of consecutive months."""
    spans: list[Span] = []
    for month in months:
        if spans and spans[-1][1] == month.start:
            spans[-1] = (spans[-1][0], month.end)
        else:
            spans.append((month.start, month.end))
    return spans

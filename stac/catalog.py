"""Finding items in a STAC API or a static catalogue."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

import shapely

from prestomap.stac.access import is_local
from prestomap.stac.documents import Documents, Json, has_href, links
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.footprint import boxes_across_the_antimeridian, search_boxes
from prestomap.stac.item import Item, absolute_href
from prestomap.stac.item_search import Query, SearchEndpoint, Span
from prestomap.stac.privacy import public_site, redact
from prestomap.stac.settings import Network

MISSING_ITEM = "the catalogue links to it, and it is not found (404)"
_SEARCHES_AT_ONCE = 4
_DOCUMENTS_AT_ONCE = 16


@dataclass
class _Walk:
    """A walk through a static catalogue: the collection that is wanted, and the hrefs and collections met so far."""

    wanted: str
    visited: set[str]
    collections: set[str] = field(default_factory=set)


class Catalog:
    """A catalogue at a path or URL. Its results may hold more than was asked for, but never less.

    Args:
        asset_keys: If given, an API that can leave the other assets out is asked to.
    """

    def __init__(self, location: str, network: Network, page_size: int = 100, asset_keys: Sequence[str] = ()) -> None:
        if is_local(location) and Path(location).is_dir():
            location = str(Path(location, "catalog.json"))
        self.location = location
        self.network = network
        self.page_size = page_size
        self._asset_keys = asset_keys
        self._documents = Documents(location, network)

    def items(self, collection: str, region: shapely.Geometry, span: Span | None) -> list[Item]:
        """A collection's items near the region, from the start of `span` to its end, each id once."""
        root = self._documents.read(self.location)
        if any(map(has_href, links(root, "search"))):
            items = self._search(root, collection, region, span)
        else:
            walk = _Walk(collection, visited={self.location})
            items = list(self._walk(walk, root, self.location, parent_collection=None))
            if collection not in walk.collections:
                raise self._no_collection(collection, walk.collections)
        return list({item.id: item for item in items}.values())

    def _search(self, root: Json, collection: str, region: shapely.Geometry, span: Span | None) -> list[Item]:
        link = max(filter(has_href, links(root, "search")), key=lambda link: link.get("method") == "POST")
        endpoint = SearchEndpoint(self.location, link, self.network)
        asset_keys = self._asset_keys if "item-search#fields" in str(root.get("conformsTo")) else ()
        boxes = [*search_boxes(region), *boxes_across_the_antimeridian(region)]
        queries = [Query(collection, box, span, self.page_size, asset_keys) for box in boxes]
        with ThreadPoolExecutor(_SEARCHES_AT_ONCE) as pool:
            items = [item for listed in pool.map(endpoint.items, queries) for item in listed]
        if not items:
            self._check_listed(root, collection)
        return items

    def _walk(self, walk: _Walk, node: Json, href: str, parent_collection: str | None) -> Iterator[Item]:
        """The wanted items at or below a node of a static catalogue."""
        if node.get("type") in ("Feature", "FeatureCollection"):
            yield from self._features(walk, node, href, parent_collection)
            return
        if node.get("type") == "Collection" or "extent" in node:
            walk.collections.add(str(node.get("id")))
            if parent_collection != walk.wanted:  # Whatever lies below the wanted collection belongs to it.
                parent_collection = str(node.get("id"))

        relations = ("child", "item") if parent_collection in (None, walk.wanted) else ("child",)
        relation_of = {}
        for position, link in enumerate(links(node, *relations)):
            if has_href(link):
                relation_of[absolute_href(link["href"], href)] = link["rel"]
            else:
                yield Item.unusable(f"link {position + 1} of {_short_name(href)}", "the link has no href")
        child_hrefs = [child_href for child_href in relation_of if child_href not in walk.visited]
        walk.visited.update(child_hrefs)

        def read_child(child_href: str) -> Json | Item:
            try:
                return self._documents.read(child_href)
            except ReadError as error:
                if not (error.is_for_good and relation_of[child_href] == "item"):
                    raise
                return Item.unusable(_short_name(child_href), MISSING_ITEM if error.is_gone else "it is not JSON")

        with ThreadPoolExecutor(_DOCUMENTS_AT_ONCE) as pool:
            children = list(pool.map(read_child, child_hrefs))
        for child, child_href in zip(children, child_hrefs, strict=True):
            if isinstance(child, Item):
                yield child
            elif relation_of[child_href] == "item":
                yield from self._features(walk, child, child_href, parent_collection)
            else:
                yield from self._walk(walk, child, child_href, parent_collection)

    @staticmethod
    def _features(walk: _Walk, node: Json, href: str, parent_collection: str | None) -> Iterator[Item]:
        features = node.get("features")
        for position, feature in enumerate(features if isinstance(features, list) else [node]):
            item = Item.of(feature, href, f"item {position + 1} of {_short_name(href)}")
            collection = str(item.json.get("collection") or parent_collection or walk.wanted)
            walk.collections.add(collection)
            if walk.wanted in (collection, parent_collection):
                yield item

    def _check_listed(self, root: Json, collection: str) -> None:
        """APIs answer a misspelt collection with an empty list, which would read as a region without scenes."""
        for link in filter(has_href, links(root, "data")):
            listing = self._documents.read(absolute_href(link["href"], self.location))
            entries = listing.get("collections")
            if isinstance(entries, list) and not links(listing, "next"):
                known = {str(entry.get("id")) for entry in entries if isinstance(entry, dict)}
                if collection not in known:
                    raise self._no_collection(collection, known)

    def _no_collection(self, collection: str, known: set[str]) -> SourceError:
        offered = ", ".join(get_close_matches(collection, known, n=8, cutoff=0)) or "none"
        return SourceError(
            f"{public_site(self.location)} has no collection `{collection}`. Set `collection`; it has {offered}."
        )


def _short_name(href: str) -> str:
    """A document's folder and file."""
    path = href if is_local(href) else href.partition("?")[0]
    return redact("/".join(path.split("/")[-2:]))

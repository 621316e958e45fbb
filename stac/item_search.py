"""Asking a STAC API for every item in a box, however it pages, limits or falters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from pystac import Link
from pystac_client import ItemSearch

from prestomap.stac.documents import Documents, Json, has_href, links
from prestomap.stac.errors import ReadError
from prestomap.stac.footprint import Box
from prestomap.stac.item import Item, absolute_href
from prestomap.stac.settings import Network

Span = tuple[datetime, datetime]

_SMALLEST_PAGE = 10
_SHORTEST_SPAN = timedelta(days=1)
_MOST_IDLE_PAGES = 20
# What servers answer, or a time-out counts as, when a search is too much for them.
_TOO_MUCH = (413, 500, 502, 504)
_NOT_UNDERSTOOD = (400, 422)
# The Planetary Computer gives up after 30 s, and its answer to that is worth waiting for.
_TIMEOUTS_OF_A_SEARCH = 2
_ALWAYS_NEEDED = ("id", "type", "collection", "geometry", "bbox", "properties")


@dataclass(frozen=True)
class Query:
    """With `asset_keys`, no other asset and no link is asked for."""

    collection: str
    box: Box
    span: Span | None
    page_size: int
    asset_keys: Sequence[str] = ()

    def halves(self) -> list["Query"]:
        """Only itself, if its span cannot be split."""
        if self.span is None or self.span[1] - self.span[0] <= _SHORTEST_SPAN:
            return [self]
        start, end = self.span
        middle = start + (end - start) / 2
        return [replace(self, span=(start, middle)), replace(self, span=(middle, end))]


class _Pages(NamedTuple):
    """The items of every page of one search.

    Attributes:
        matched: How many the server says that there are, or 0 if it does not say.
        ends_full: Whether the last page was as long as a page may be.
    """

    items: list[Item]
    matched: int
    ends_full: bool


class SearchEndpoint:
    def __init__(self, location: str, link: Json, network: Network) -> None:
        self._url = absolute_href(link["href"], location)
        self._method = "POST" if link.get("method") == "POST" else "GET"
        network = network.model_copy(update={"timeout": _TIMEOUTS_OF_A_SEARCH * network.timeout})
        self._hasty = Documents(location, network, asks_less_after=_TOO_MUCH)
        self._patient = Documents(location, network)
        for documents in (self._hasty, self._patient):
            documents.session.has_been_answered = True  # The landing page has named this endpoint.

    def items(self, query: Query) -> list[Item]:
        can_ask_less = query.page_size > _SMALLEST_PAGE
        try:
            items, matched, ends_full = self._pages(query, self._hasty if can_ask_less else self._patient)
        except ReadError as error:
            if error.status in _NOT_UNDERSTOOD and query.asset_keys:
                return self.items(replace(query, asset_keys=()))
            if error.status not in _TOO_MUCH or not can_ask_less:
                raise
            smaller = replace(query, page_size=max(query.page_size // 4, _SMALLEST_PAGE))
            return [item for half in smaller.halves() for item in self.items(half)]
        if query.asset_keys and items and not any(item.assets and item.properties for item in items):
            return self.items(replace(query, asset_keys=()))  # It has not taken `fields` as it was meant.

        is_short = len(items) < matched
        # A full last page may be the end, or a server's silent cap. Shorter spans tell which.
        may_be_capped = ends_full and not matched
        halves = query.halves()
        if (is_short or may_be_capped) and len(halves) > 1:
            return items + [item for half in halves for item in self.items(half)]
        if is_short:
            raise ReadError(
                f"{self._url} returned {len(items)} items of {query.collection}, but says that {matched} match"
            )
        return items

    def _pages(self, query: Query, documents: Documents) -> _Pages:
        """pystac-client's loop would stop at an empty page that has a next link, and never leave a repeating one."""
        url = self._url
        fields = [*_ALWAYS_NEEDED, *(f"assets.{key}" for key in query.asset_keys)] if query.asset_keys else None
        search = ItemSearch(
            url,
            method=self._method,
            collections=[query.collection],
            bbox=query.box,
            datetime=query.span,
            limit=query.page_size,
            fields=fields,
        )
        parameters = search.get_parameters()
        page = documents.read(url, method=self._method, parameters=parameters)
        matched = _matched(page)

        items: dict[str, Item] = {}
        followed: list[Json] = []
        idle_pages = 0
        while True:
            features = page.get("features")
            if not isinstance(features, list):
                raise ReadError(f"{url} answered a search without a list of features")
            count_before = len(items)
            for position, feature in enumerate(features):
                item = Item.of(feature, url, f"item {position + 1} of page {len(followed) + 1}")
                items[item.id] = item
            idle_pages = 0 if len(items) > count_before else idle_pages + 1

            next_links = links(page, "next")
            if not next_links:
                break
            link = next_links[0]
            if link in followed or idle_pages > _MOST_IDLE_PAGES:
                if not features:  # Some servers end on an empty page that links to another.
                    break
                raise ReadError(f"{url} keeps repeating a page of {query.collection}, so its results are incomplete")
            followed.append(link)
            page = documents.read(self._next(link), parameters=parameters)
        return _Pages(list(items.values()), matched, ends_full=len(features) >= query.page_size)

    def _next(self, link: Json) -> Link:
        is_usable = has_href(link) and all(isinstance(link.get(key) or {}, dict) for key in ("body", "headers"))
        if not is_usable:
            raise ReadError(f"{self._url} gave a link to the next page that cannot be followed")
        request = {key: link[key] for key in ("body", "headers", "merge") if link.get(key)}
        method = "POST" if link.get("method") == "POST" else "GET"
        return Link("next", absolute_href(link["href"], self._url), extra_fields=request | {"method": method})


def _matched(page: Json) -> int:
    context = page.get("context")
    stated = page.get("numberMatched") or (context.get("matched") if isinstance(context, dict) else None)
    return int(str(stated)) if str(stated).isdecimal() else 0

"""Reading a STAC item's JSON, in the several spellings that providers use."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse, urlunparse

import numpy as np
import shapely
from pystac.utils import make_absolute_href
from shapely.errors import ShapelyError

from prestomap.stac import footprint
from prestomap.stac.errors import UnusableItemError
from prestomap.stac.providers import asset_keys, is_blob
from prestomap.stac.scene import Asset, Scene
from prestomap.stac.settings import AssetMap, Source
from prestomap.stac.signing import container_of

_LONGEST_SHOWN = 40


def absolute_href(href: str, base: str) -> str:
    """A local path is no URL, and may hold any character. A blob shares the token of one in the same container."""
    if href.startswith("file://"):
        return unquote(urlparse(href).path)
    if "://" not in href and "://" not in base:
        return os.path.normpath(Path(base).absolute().parent / href)
    url = href if "://" in href else make_absolute_href(href, base)
    token = urlparse(base).query
    is_beside = is_blob(base) and is_blob(url) and container_of(url) == container_of(base)
    return f"{url}?{token}" if token and is_beside and "?" not in url else url


def asset_at(href: str, **fields: Any) -> Asset:
    """An asset whose href has been parted from any secret in it."""
    if "://" not in href:
        return Asset(href=href, **fields)
    parts = urlparse(href)
    public = urlunparse(parts._replace(netloc=parts.netloc.rpartition("@")[2], query=""))
    return Asset(href=public, private_href=href if public != href else None, **fields)


@dataclass(frozen=True)
class Item:
    """An item's JSON, and the location that its relative hrefs start from. One with a `fault` is only to be listed."""

    json: Mapping[str, Any]
    base: str
    fault: str = ""

    @classmethod
    def of(cls, feature: object, base: str, place: str) -> "Item":
        """From whatever a catalogue has at a `place`, which names it if it has no id."""
        if not isinstance(feature, dict) or not isinstance(feature.get("id"), str | int):
            return cls.unusable(place, "it has no id")
        try:
            json.dumps(feature, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            return cls.unusable(place, "it holds text that is not valid Unicode")
        return cls(feature, base)

    @classmethod
    def unusable(cls, name: str, fault: str) -> "Item":
        return cls({"id": name}, "", fault)

    def check(self) -> None:
        if self.fault:
            raise UnusableItemError(self.fault)

    @property
    def id(self) -> str:
        return str(self.json["id"])

    @property
    def properties(self) -> Mapping[str, Any]:
        return _mapping(self.json.get("properties"))

    @cached_property
    def assets(self) -> Mapping[str, Mapping[str, Any]]:
        return {key: _mapping(entry) for key, entry in _mapping(self.json.get("assets")).items()}

    def text(self, *keys: str) -> str:
        """The first of these properties that it has, or nothing."""
        return next((str(self.properties[key]) for key in keys if self.properties.get(key)), "")

    def number(self, key: str) -> float | None:
        return _number(self.properties.get(key), key)

    @property
    def time(self) -> datetime:
        return self._moment("datetime", "start_datetime")

    @property
    def span(self) -> tuple[datetime, datetime]:
        return self._moment("start_datetime", "datetime"), self._moment("end_datetime", "datetime")

    @cached_property
    def footprint(self) -> shapely.Geometry:
        area = self._area()
        if not area.area > 0:
            raise UnusableItemError("its geometry has no area in longitude and latitude")
        return area

    def _area(self) -> shapely.Geometry:
        try:
            geometry = self.json.get("geometry")
            if geometry and geometry["type"] in ("Polygon", "MultiPolygon"):
                return footprint.from_geojson(geometry)
            box = np.asarray_chkfinite(self.json["bbox"], float)
            upper_corner = box[len(box) // 2 :]  # Each corner may have a height too.
            return footprint.from_box(*box[:2], *upper_corner[:2])
        except (KeyError, IndexError, TypeError, ValueError, OverflowError, ShapelyError) as error:
            raise UnusableItemError("it has no readable geometry or bbox") from error

    def find(self, keys: Iterable[str]) -> str | None:
        """The first of these asset keys that the item has, in whatever letter case."""
        spelling = {key.lower(): key for key in self.assets}
        return next((spelling[key.lower()] for key in keys if key.lower() in spelling), None)

    def key_of(self, variable: str, mapping: AssetMap) -> str:
        key = self.find([mapping.name] if mapping.name else asset_keys(variable))
        if key is None:
            raise UnusableItemError(
                f"it has no asset for {mapping.name or variable}, only {', '.join(self.assets) or 'none'}; "
                "name the right one under `assets`"
            )
        return key

    def asset(self, variable: str, mapping: AssetMap) -> Asset:
        """A variable as the item declares it, except where the user's `mapping` says otherwise."""
        key = self.key_of(variable, mapping)
        given = mapping.model_dump(exclude={"name"}, exclude_none=True)
        return asset_at(self.href(key), **self.declared(key, mapping.band) | given)

    def href(self, key: str) -> str:
        entry = self.assets[key]
        if not isinstance(entry.get("href"), str) or not entry["href"].strip():
            raise UnusableItemError(f"its asset {key} has no href")
        try:
            href = absolute_href(entry["href"], self.base)
            scheme = urlparse(href).scheme
        except ValueError:
            raise UnusableItemError(f"the href of its asset {key} is no URL") from None
        opening = _mapping(entry.get("xarray:open_kwargs"))
        options = _mapping(entry.get("xarray:storage_options") or opening.get("storage_options"))
        if scheme in ("abfs", "az") and "account_name" in options:
            return f"https://{options['account_name']}.blob.core.windows.net/{href.removeprefix(f'{scheme}://')}"
        return href

    def declared(self, key: str, band: int = 1) -> dict[str, Any]:
        """An asset's scale, offset, nodata and units. STAC 1.0 keeps them in `raster:bands`, 1.1 on asset or band."""
        entry = self.assets[key]
        stated = {**entry}
        for listing in ("bands", "raster:bands"):
            bands = entry.get(listing)
            if isinstance(bands, list) and band <= len(bands):
                stated |= _mapping(bands[band - 1])
        scale = _number(stated.get("raster:scale", stated.get("scale")), "scale")
        if scale == 0:
            raise UnusableItemError("its scale is 0")
        nodata = stated.get("nodata")
        is_never_data = str(nodata).lower().lstrip("-") in ("nan", "inf")
        return {
            "scale": scale,
            "offset": _number(stated.get("raster:offset", stated.get("offset")), "offset"),
            "nodata": None if is_never_data else _number(nodata, "nodata"),
            "units": None if stated.get("unit") is None else str(stated["unit"]),
        }

    def mapped_assets(self, source: Source) -> dict[str, Asset]:
        mappings = {variable: source.mapping(variable) for variable in source.variables}
        return {variable: self.asset(variable, mapping) for variable, mapping in mappings.items() if mapping}

    def scene(self, assets: dict[str, Asset], **fields: Any) -> Scene:
        common = {
            "id": self.id,
            "time": self.time,
            "outline": shapely.to_wkt(self.footprint, rounding_precision=7),
            "epsg": self._epsg(),
            "platform": self.text("platform").lower(),
        }
        return Scene(assets=assets, **common | fields)

    def _epsg(self) -> int | None:
        for fields in (*self.assets.values(), self.properties):
            code = str(fields.get("proj:epsg") or fields.get("proj:code")).removeprefix("EPSG:")
            if code.isdecimal():
                return int(code)
        return None

    def _moment(self, *keys: str) -> datetime:
        text = self.text(*keys)
        try:
            moment = datetime.fromisoformat(text)
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        except (ValueError, OverflowError):
            raise UnusableItemError(f"its {keys[0]} is {text[:_LONGEST_SHOWN]!r}, which is not a date") from None
        return moment


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _number(value: Any, name: str) -> float | None:
    """One that is written as text counts too."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(value)):
            return float(value)
    raise UnusableItemError(f"its {name} is {str(value)[:_LONGEST_SHOWN]!r}, which is not a number")
